#include "config/provision/merge_parts.h"
#include "config/validate/parts.h"

#include <errno.h>
#include <stdlib.h>

/* ---- Disks ---- */

static bool repeats_record(const struct config_disk *written, const struct config_disk *recorded) {
    return written->kind == DISK_FILE && written->serial.text &&
           strcmp(written->serial.text, recorded->serial.text) == 0 &&
           strcmp(written->normalized_location, recorded->normalized_location) == 0;
}

/* The provisioned disks follow the file's, in order of name, as config_find_disk expects. */
static bool merge_disks(struct config_merge *merge) {
    struct config *config = merge->config;
    const struct config *base = config->base;
    size_t count = merge->provisions->counts[PROVISION_DISK];
    config->disks = merge_copy(merge, base->disks, base->disks_count, count, sizeof *base->disks);
    if (!config->disks)
        return false;
    for (size_t index = 0; index < config->disks_count; index++)
        config->disks[index].owner = config;
    for (size_t index = 0; index < count; index++) {
        const struct config_disk *disk = merge->provisions->lists[PROVISION_DISK][index]->disk;
        const struct config_disk *written = config_find_disk(base, disk->name.text, SIZE_MAX);
        if (written && !repeats_record(written, disk))
            return fail_at(merge->error, &written->place,
                           "'penstock disk create' has made another disk named '%.200s'; give this "
                           "one another name",
                           disk->name.text);
        if (written)
            continue;
        config->disks[config->disks_count] = *disk;
        config->disks[config->disks_count++].owner = config;
    }
    return config->disks_count <= CONFIG_DISKS_MAX ||
           fail(merge->error, EINVAL,
                "there would be more than %d disks, which is the limit; delete some",
                CONFIG_DISKS_MAX);
}

/* The second of two disks on one file would not open, but which is the second would be chance. */
static bool check_paths(const struct config *config, struct error *error) {
    struct setting_set paths = {.compare = compare_disk_paths};
    bool is_valid = true;
    for (size_t index = config->disks_count; is_valid && index-- > 0;) {
        const struct config_disk *disk = &config->disks[index];
        const struct setting *taken =
            disk->path.text ? setting_set_find(&paths, &disk->path) : NULL;
        if (taken)
            is_valid =
                fail_at(error, &disk->place,
                        "%.200s is the disk '%.200s', which 'penstock disk create' made; "
                        "give this one another path",
                        disk->location, container_of(taken, struct config_disk, path)->name.text);
        else if (disk->is_provisioned)
            is_valid = setting_set_add(&paths, &disk->path, error);
    }
    setting_set_clear(&paths);
    return is_valid;
}

/* ---- Exports ---- */

bool has_same_addresses(const struct export_description *a, const struct export_description *b) {
    size_t same_count = 0;
    for (size_t first = 0; first < a->listen_count; first++)
        for (size_t second = 0; second < b->listen_count; second++)
            same_count += address_covers(&a->listen[first], &b->listen[second]) &&
                          address_covers(&b->listen[second], &a->listen[first]);
    return same_count >= max_size(a->listen_count, b->listen_count);
}

/* The key by which an export would serve other files, handles or addresses, or NULL. */
static const char *difference_between(const struct export_description *a,
                                      const struct export_description *b) {
    if (!has_same_addresses(a, b))
        return "listen";
    if (a->crossmnt != b->crossmnt)
        return "crossmnt";
    if (strcmp(a->name, b->name) != 0)
        return "name";
    return strcmp(a->fsid ? a->fsid : "", b->fsid ? b->fsid : "") != 0 ? "fsid" : NULL;
}

static bool add_clients(struct config_merge *merge, struct config_export *export,
                        const struct provision *record) {
    const struct config_export *recorded = record->export;
    const char *key =
        record->extends_file ? NULL : difference_between(&export->nfs, &recorded->nfs);
    export->clients = merge_copy(merge, export->clients, export->clients_count,
                                 recorded->clients_count, sizeof *export->clients);
    for (size_t index = 0; export->clients && index < recorded->clients_count; index++) {
        const struct export_client *client = &recorded->nfs.clients[index];
        if (find_export_client(&export->nfs, client))
            continue;
        if (key)
            return fail_at(merge->error, &export->place,
                           "'penstock export add' gave %.200s to %.100s with another '%s'; make "
                           "them agree, or use 'penstock export remove'",
                           record->key.name, export_client_text(client).text, key);
        export->clients[export->clients_count++] = recorded->clients[index];
    }
    return export->clients != NULL;
}

static bool merge_export(struct config_merge *merge, const struct provision *record) {
    struct config *config = merge->config;
    for (size_t index = 0; index < config->base->exports_count; index++)
        if (strcmp(config->exports[index].path.text, record->key.name) == 0)
            return add_clients(merge, &config->exports[index], record);
    if (record->extends_file)
        return merge_note_problem(
            merge, json_sprintf("'penstock export add' gave clients to %s, which the configuration "
                                "lacks; put it back, or use 'penstock export remove'",
                                record->key.name));
    config->exports[config->exports_count++] = *record->export;
    return true;
}

/* Exports are few, and validating them reads no file, so that is done again for all together. */
static bool merge_exports(struct config_merge *merge) {
    struct config *config = merge->config;
    size_t count = merge->provisions->counts[PROVISION_EXPORT];
    if (count == 0)
        return true;
    config->exports =
        merge_copy(merge, config->exports, config->exports_count, count, sizeof *config->exports);
    config->endpoints =
        merge_copy(merge, config->endpoints, config->endpoint_count, 0, sizeof *config->endpoints);
    if (!config->exports || !config->endpoints)
        return false;
    for (size_t index = 0; index < count; index++)
        if (!merge_export(merge, merge->provisions->lists[PROVISION_EXPORT][index]))
            return false;
    return validate_exports(&(struct validation){.config = config, .error = merge->error});
}

/* ---- The whole ---- */

static bool list_problems(struct config_merge *merge) {
    struct config *config = merge->config;
    const char *path;
    json_t *reason;
    json_object_foreach(merge->provisions->damaged, path, reason) {
        if (!merge_note_problem(merge, json_incref(reason)))
            return false;
    }
    config->problem_count = json_array_size(merge->problems);
    config->problems =
        (const char **)arena_array(config->arena, config->problem_count, sizeof(char *));
    bool is_listed = config->problems != NULL;
    for (size_t index = 0; is_listed && index < config->problem_count; index++) {
        config->problems[index] = arena_format(
            config->arena, "%s", json_string_value(json_array_get(merge->problems, index)));
        is_listed = config->problems[index] != NULL;
    }
    return is_listed || fail_for_memory(merge->error);
}

static bool is_empty(const struct provisions *provisions) {
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++)
        if (provisions->counts[kind] > 0)
            return false;
    return json_object_size(provisions->damaged) == 0;
}

struct config *config_merge_again(struct config *base, struct provisions *provisions,
                                  struct error *error) {
    if (is_empty(provisions))
        return config_retain(base);
    struct config *config = config_create();
    if (!config) {
        fail_for_memory(error);
        return NULL;
    }
    struct arena *arena = config->arena;
    *config = *base;
    config->arena = arena;
    config->reference_count = 1;
    config->disk_names.root = NULL;
    config->base = config_retain(base);
    config->provisions = provisions_retain(provisions);
    config->release_provisions = provisions_release;

    struct config_merge merge = {config, provisions, error, json_array(), 0};
    bool is_merged = merge_disks(&merge) && merge_hosts(&merge) && merge_exports(&merge) &&
                     list_problems(&merge);
    json_decref(merge.problems);
    if (is_merged)
        return config;
    config_destroy(config);
    return NULL;
}

struct config *config_merge(struct config *base, struct provisions *provisions,
                            struct error *error) {
    struct config *config = config_merge_again(base, provisions, error);
    if (!config || config == base || check_paths(config, error))
        return config;
    config_destroy(config);
    return NULL;
}
