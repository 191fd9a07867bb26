#include "server/disks/medium.h"

#include "base/bytes.h"
#include "base/json.h"
#include "base/log.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { RECORD_VERSION = 1, BLOCK_BYTES_MIN = 512 };
#define RECORD_BYTES_MAX (64 * KIB)
#define RECORD_FORMAT "{sisIsisssIs[II]}"

static struct state_path record_path(const struct state *state,
                                     const struct derived_identity *identity) {
    return state_path(state, "media/%s", naa_text(identity->naa).text);
}

static bool parse(json_t *file, const char *path, struct medium_record *record,
                  struct error *error) {
    int version = 0, block_bytes = 0;
    json_int_t size_bytes = 0, path_digest = 0, replacement[2] = {0};
    const char *device_id = "";
    if (json_integer_at(file, "version") > RECORD_VERSION)
        return fail(error, EINVAL,
                    "%s was written by a later version of Penstock; run that version", path);
    if (json_unpack(file, RECORD_FORMAT, "version", &version, "size_bytes", &size_bytes,
                    "block_bytes", &block_bytes, "device", &device_id, "path_digest", &path_digest,
                    "replacement", &replacement[0], &replacement[1]) != 0 ||
        version != RECORD_VERSION || size_bytes < 0 ||
        (block_bytes != 0 && (block_bytes < BLOCK_BYTES_MIN || block_bytes & (block_bytes - 1))) ||
        !text_copy(record->device_id, sizeof record->device_id, device_id))
        return fail(error, EMEDIUMTYPE, "its record %.200s is damaged", path);
    record->size_bytes = (uint64_t)size_bytes;
    record->block_bytes = (uint32_t)block_bytes;
    record->path_digest = (uint64_t)path_digest;
    record->replacement_inode = replacement[0];
    record->replacement_ns = replacement[1];
    return true;
}

bool medium_load(const struct state *state, const struct derived_identity *identity,
                 struct medium_record *record, struct error *error) {
    struct state_path path = record_path(state, identity);
    size_t length_bytes = 0;
    *record = (struct medium_record){0};
    char *text = state_file_read(path.text, RECORD_BYTES_MAX, &length_bytes, error);
    if (!text)
        return error->code == ENOENT;
    json_t *file = json_loadb(text, length_bytes, JSON_REJECT_DUPLICATES, NULL);
    bool is_parsed = parse(file, path.text, record, error);
    json_decref(file);
    free(text);
    return is_parsed;
}

bool medium_save(const struct state *state, const struct derived_identity *identity,
                 const struct medium_record *record) {
    json_t *file =
        json_pack(RECORD_FORMAT, "version", RECORD_VERSION, "size_bytes",
                  (json_int_t)record->size_bytes, "block_bytes", (int)record->block_bytes, "device",
                  record->device_id, "path_digest", (json_int_t)record->path_digest, "replacement",
                  (json_int_t)record->replacement_inode, (json_int_t)record->replacement_ns);
    char *text = json_dumps(file, 0);
    struct error error;
    bool is_saved = false;
    if (!text)
        fail_for_memory(&error);
    else if (make_private_directory(state_path(state, "media").text, &error))
        is_saved =
            state_file_replace(record_path(state, identity).text, text, strlen(text), &error);
    if (!is_saved)
        log_warning("%s; until it can, a change to that disk may go unnoticed", error.message);
    free(text);
    json_decref(file);
    return is_saved;
}

static bool take_as_replacement(struct medium_record *record, const char *path) {
    struct stat file;
    if (stat(path, &file) != 0)
        return false;
    record->replacement_inode = (int64_t)file.st_ino;
    record->replacement_ns =
        (int64_t)((uint64_t)file.st_mtim.tv_sec * SECOND_NS + (uint64_t)file.st_mtim.tv_nsec);
    return true;
}

void medium_forget(const struct state *state, const struct derived_identity *identity) {
    state_file_discard(record_path(state, identity).text);
}

void medium_note_replacement(const struct state *state, const struct derived_identity *identity,
                             const struct config_disk *config) {
    struct medium_record record;
    struct error ignored;
    if (medium_load(state, identity, &record, &ignored) &&
        take_as_replacement(&record, config->location))
        medium_save(state, identity, &record);
}

bool medium_check_not_replaced(const struct medium_record *known, const struct config_disk *config,
                               struct error *error) {
    struct medium_record found;
    if (!known->replacement_inode || !take_as_replacement(&found, config->location))
        return true;
    if (found.replacement_inode != known->replacement_inode ||
        found.replacement_ns != known->replacement_ns)
        return true;
    return fail(error, EMEDIUMTYPE, "%.200s took the place of the file that was being served",
                config->location);
}

uint64_t medium_path_digest(const char *path) {
    uint8_t digest[DIGEST_BYTES];
    derive_digest(digest, "path", NULL, path);
    return get_be32(digest);
}

struct medium_record medium_of(const struct config_disk *config, const struct store *store) {
    struct medium_record found = {.size_bytes = store->size_bytes};
    if (config->kind != DISK_PASSTHROUGH)
        found.block_bytes = config->options.block_bytes
                                ? config->options.block_bytes
                                : max32(store->block_bytes, BLOCK_BYTES_MIN);
    if (store->device_id)
        text_copy(found.device_id, sizeof found.device_id, store->device_id);
    if (*found.device_id || config->may_create)
        found.path_digest = medium_path_digest(config->location);
    return found;
}

uint64_t medium_least_bytes(const struct medium_record *known, const struct config_disk *config) {
    /* A partial block at the end was never served. */
    uint64_t seen_bytes = known->size_bytes - known->size_bytes % max32(known->block_bytes, 1);
    return config->capacity.text ? min64(seen_bytes, config->size_bytes) : seen_bytes;
}

bool medium_check_unchanged(const struct medium_record *known, const struct medium_record *found,
                            const struct config_disk *config, struct error *error) {
    if (*known->device_id && *found->device_id && known->path_digest == found->path_digest &&
        strcmp(known->device_id, found->device_id) != 0)
        return fail(error, EMEDIUMTYPE, "%.80s is now the device '%.110s', and was '%.110s'",
                    config->location, found->device_id, known->device_id);
    if (config->kind == DISK_PASSTHROUGH)
        return true;
    if (known->block_bytes && known->block_bytes != found->block_bytes)
        return fail(error, EMEDIUMTYPE,
                    "its blocks would have %u bytes, and hosts have stored data in blocks of %u",
                    found->block_bytes, known->block_bytes);
    if (found->size_bytes < medium_least_bytes(known, config))
        return fail(error, EMEDIUMTYPE, "it has %ju bytes, and hosts last saw %ju",
                    (uintmax_t)found->size_bytes, (uintmax_t)known->size_bytes);
    return true;
}
