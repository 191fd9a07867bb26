/* Finds two disks that hosts would take for one. */
#include "base/bytes.h"
#include "server/generation/generation.h"

#include <stdlib.h>
#include <string.h>

static int compare_serials(const void *a, const void *b) {
    return strcmp((*(struct disk *const *)a)->identity.serial,
                  (*(struct disk *const *)b)->identity.serial);
}

static int compare_naas(const void *a, const void *b) {
    return memcmp((*(struct disk *const *)a)->identity.naa,
                  (*(struct disk *const *)b)->identity.naa, DISK_NAA_BYTES_MAX);
}

/* Disks that lack an identifier do not repeat each other's. */
static int compare_unique_ids(const uint8_t *a, const uint8_t *b, size_t id_bytes) {
    if (is_all_zero(a, id_bytes) && is_all_zero(b, id_bytes))
        return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
    return memcmp(a, b, id_bytes);
}

static int compare_uuids(const void *a, const void *b) {
    const struct disk_unique_ids *first = &(*(struct disk *const *)a)->identity.unique_ids,
                                 *second = &(*(struct disk *const *)b)->identity.unique_ids;
    return compare_unique_ids(first->uuid, second->uuid, sizeof first->uuid);
}

static int compare_nguids(const void *a, const void *b) {
    const struct disk_unique_ids *first = &(*(struct disk *const *)a)->identity.unique_ids,
                                 *second = &(*(struct disk *const *)b)->identity.unique_ids;
    return compare_unique_ids(first->nguid, second->nguid, sizeof first->nguid);
}

static bool has_configured_identity(const struct config_disk *disk) {
    return disk->serial.text || disk->naa.text || disk->uuid.text || disk->nguid.text;
}

/* Validation cannot see a configured identity that repeats a derived one. */
static bool refuse_duplicate_identities(const struct generation *generation,
                                        int (*compare)(const void *, const void *),
                                        const char *keys, struct error *error) {
    size_t count = generation->config->disks_count;
    struct disk **sorted = arena_array(generation->arena, count, sizeof *sorted);
    if (!sorted)
        return fail_for_memory(error);
    memcpy((void *)sorted, (void *)generation->disks, count * sizeof *sorted);
    qsort((void *)sorted, count, sizeof *sorted, compare);
    for (size_t index = 1; index < count; index++) {
        if (compare(&sorted[index - 1], &sorted[index]) != 0)
            continue;
        const struct disk *first = sorted[index - 1], *second = sorted[index];
        const struct config_disk *culprit =
            has_configured_identity(first->config) ? first->config : second->config;
        const struct config_disk *other = culprit == first->config ? second->config : first->config;
        return fail_at(
            error, &culprit->place,
            "the disks '%.80s' and '%.80s'%s have a duplicate identity; change the %s of one",
            culprit->name.text, other->name.text, place_text(&other->place).text, keys);
    }
    return true;
}

bool generation_check_identities(const struct generation *generation, struct error *error) {
    return refuse_duplicate_identities(generation, compare_serials, "serial or naa", error) &&
           refuse_duplicate_identities(generation, compare_naas, "serial or naa", error) &&
           refuse_duplicate_identities(generation, compare_uuids, "uuid", error) &&
           refuse_duplicate_identities(generation, compare_nguids, "nguid", error);
}
