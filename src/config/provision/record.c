#include "config/provision/record.h"

#include "config/schema.h"
#include "config/validate/parts.h"
#include "config/validate/validate.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

/* The schema bounds the depth of the recursion here. */
/* NOLINTBEGIN(misc-no-recursion) */

struct record_source {
    struct arena *arena;
    struct error *error;
};

static bool fill_mapping(const struct record_source *source, const struct schema *schema,
                         json_t *object, uint8_t *structure);

static bool fill_value(const struct record_source *source, const struct field *field, json_t *value,
                       void *member) {
    if (field->schema && field->schema->fields)
        return fill_mapping(source, field->schema, value, member);
    *(struct setting *)member = (struct setting){json_string_value(value), field->key, {0}};
    return json_string_length(value) > 0 ||
           fail(source->error, EINVAL, "%s needs a value", field->key);
}

static bool fill_field(const struct record_source *source, const struct field *field, json_t *value,
                       uint8_t *structure) {
    void *member = structure + field->offset_bytes;
    if (field->kind == FIELD_SCALAR)
        return fill_value(source, field, value, member);
    bool is_list = field->kind == FIELD_LIST && json_is_array(value);
    size_t count = is_list ? json_array_size(value) : 1, entry_bytes = field->schema->size_bytes;
    uint8_t *entries = *(void **)member = arena_array(source->arena, count, entry_bytes);
    if (!entries)
        return fail_for_memory(source->error);
    if (field->kind == FIELD_LIST)
        *(size_t *)(void *)(structure + field->count_offset_bytes) = count;
    for (size_t index = 0; index < count; index++)
        if (!fill_value(source, field, is_list ? json_array_get(value, index) : value,
                        entries + index * entry_bytes))
            return false;
    return true;
}

static bool fill_mapping(const struct record_source *source, const struct schema *schema,
                         json_t *object, uint8_t *structure) {
    const char *key;
    json_t *value;
    for (const struct field *field = schema->fields; field->key; field++)
        if (field->is_required && !json_object_get(object, field->key))
            return fail(source->error, EINVAL, "%s is missing", field->key);
    json_object_foreach(object, key, value) {
        const struct field *field = schema_find(schema, key);
        if (!field)
            return fail(source->error, EINVAL, "%.80s does not apply here", key);
        if (!fill_field(source, field, value, structure))
            return false;
    }
    return true;
}

/* NOLINTEND(misc-no-recursion) */

/* Makes `object` the one entry of the list `key` in `structure`. */
static bool fill_entry(struct provision *record, const struct schema *schema, const char *key,
                       json_t *object, void *structure, struct error *error) {
    if (!json_is_object(object))
        return fail(error, EINVAL, "it has no settings");
    return fill_field(&(struct record_source){record->part->arena, error}, schema_find(schema, key),
                      object, structure);
}

static bool is_good_disk_name(const char *name) {
    char escaped[PROVISIONED_NAME_BYTES_MAX + 1];
    text_escape(escaped, sizeof escaped, name);
    return strcmp(escaped, name) == 0;
}

static bool read_disk(struct provision *record, struct error *error) {
    struct config *part = record->part;
    if (!fill_entry(record, &config_schema, "disks", json_object_get(record->document, "disk"),
                    part, error) ||
        !config_validate(part, error))
        return false;
    struct config_disk *disk = part->disks;
    if (!is_good_disk_name(disk->name.text))
        return fail(error, EINVAL,
                    "a disk's name may have at most %d bytes, and no control character",
                    PROVISIONED_NAME_BYTES_MAX);
    if (!disk->serial.text || disk->kind != DISK_FILE || disk->location[0] != '/')
        return fail(error, EINVAL, "the disk needs a serial number and an absolute path");
    disk->is_provisioned = true;
    disk->staged_path = json_string_value(json_object_get(record->document, "staged_path"));
    record->disk = disk;
    record->key.name = disk->name.text;
    return true;
}

static bool read_luns(struct provision *record, struct error *error) {
    const json_t *luns = json_object_get(record->document, "luns");
    json_int_t least = record->is_for_subsystem,
               most = record->is_for_subsystem ? NVME_NSID_MAX : SCSI_LUN_MAX;
    if (!json_is_array(luns) || !json_is_array(json_object_get(record->document, "freed")))
        return fail(error, EINVAL, "its list of disks is missing");
    record->lun_count = json_array_size(luns);
    record->luns = arena_array(record->part->arena, record->lun_count, sizeof *record->luns);
    if (!record->luns)
        return fail_for_memory(error);
    for (size_t index = 0; index < record->lun_count; index++) {
        const json_t *lun = json_array_get(luns, index), *number = json_object_get(lun, "number"),
                     *read_only = json_object_get(lun, "read_only");
        const char *disk = json_text_at(lun, "disk");
        if (!json_is_integer(number) || json_integer_value(number) < least ||
            json_integer_value(number) > most || !json_is_boolean(read_only) || !*disk)
            return fail(error, EINVAL, "entry %zu of its list of disks is wrong", index + 1);
        record->luns[index] = (struct provisioned_lun){(uint16_t)json_integer_value(number),
                                                       json_is_true(read_only), disk};
        least = json_integer_value(number) + 1;
    }
    return true;
}

static bool read_host(struct provision *record, struct error *error) {
    json_t *document = record->document;
    record->is_for_subsystem = json_is_true(json_object_get(document, "is_subsystem"));
    record->extends_anyone = json_is_true(json_object_get(document, "extends_anyone"));
    record->key.target = json_text_at(document, "target");
    struct config_target target = {.name.text = record->key.target,
                                   .is_subsystem = record->is_for_subsystem};
    const struct field *list =
        schema_find(&config_schema, target.is_subsystem ? "subsystems" : "targets");
    if (!fill_entry(record, list->schema, target.is_subsystem ? "hosts" : "initiators",
                    json_object_get(document, "host"), &target, error) ||
        !validate_initiators(&(struct validation){.config = record->part, .error = error}, &target))
        return false;
    record->host = target.initiators;
    record->key.name = record->host->name.text;
    if (!record->key.name || strcmp(record->key.name, "*") == 0)
        return fail(error, EINVAL, "name one host; only the configuration file can admit anyone");
    return read_luns(record, error);
}

static bool read_export(struct provision *record, struct error *error) {
    struct config *part = record->part;
    if (!fill_entry(record, &config_schema, "exports", json_object_get(record->document, "export"),
                    part, error) ||
        !config_validate(part, error))
        return false;
    struct config_export *export = part->exports;
    export->place.file = export->path.place.file = export->name.place.file =
        export->fsid.place.file = "penstock export add";
    record->export = export;
    record->key.name = export->path.text;
    return export->nfs.client_count == export->clients_count ||
           fail(error, EINVAL, "each of its clients needs an entry of its own");
}

struct provision *provision_create(enum provision_kind kind, json_t *document,
                                   struct error *error) {
    static bool (*const readers[])(struct provision *,
                                   struct error *) = {[PROVISION_DISK] = read_disk,
                                                      [PROVISION_HOST] = read_host,
                                                      [PROVISION_EXPORT] = read_export};
    struct config *part = document ? config_create() : NULL;
    struct provision *record = part ? arena_array(part->arena, 1, sizeof *record) : NULL;
    if (!record) {
        config_destroy(part);
        json_decref(document);
        fail_for_memory(error);
        return NULL;
    }
    *record =
        (struct provision){.key = {.kind = kind, .target = ""},
                           .document = document,
                           .reference_count = 1,
                           .part = part,
                           .extends_file = json_is_true(json_object_get(document, "extends_file"))};
    if (readers[kind](record, error))
        return record;
    provision_release(record);
    return NULL;
}

void provision_release(struct provision *record) {
    if (!record || --record->reference_count > 0)
        return;
    json_t *document = record->document;
    config_destroy(record->part);
    json_decref(document);
}

const struct provisioned_lun *provision_find_lun(const struct provision *host, const char *disk) {
    for (size_t index = 0; host && index < host->lun_count; index++)
        if (strcmp(host->luns[index].disk, disk) == 0)
            return &host->luns[index];
    return NULL;
}

int provision_compare_keys(const struct provision_key *a, const struct provision_key *b) {
    if (a->kind != PROVISION_HOST)
        return strcmp(a->name, b->name);
    int order = strcasecmp(a->target, b->target);
    return order ? order : strcasecmp(a->name, b->name);
}
