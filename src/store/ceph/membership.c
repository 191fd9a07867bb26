/* Converts the membership to and from its stored JSON. */
#include "store/ceph/membership.h"

#include "base/text.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { FORMAT_VERSION = 1 };
#define ENTRY_FORMAT "{s:s, s:s, s:s, s:I}"

static bool decode_entry(json_t *item, struct member *entry) {
    const char *id, *name, *address;
    json_int_t instance;
    if (json_unpack(item, ENTRY_FORMAT, "id", &id, "name", &name, "address", &address, "instance",
                    &instance) != 0)
        return false;
    entry->instance = (uint64_t)instance;
    return text_copy(entry->id, sizeof entry->id, id) &&
           text_copy(entry->name, sizeof entry->name, name) &&
           text_copy(entry->address, sizeof entry->address, address);
}

static bool decode(const struct cluster_record *record, struct membership *members) {
    json_t *whole = json_loadb((const char *)record->bytes, record->length_bytes, 0, NULL);
    json_t *list = json_object_get(whole, "gateways");
    bool is_valid = json_integer_value(json_object_get(whole, "version")) == FORMAT_VERSION &&
                    json_is_array(list) && json_array_size(list) <= CLUSTER_GATEWAYS_MAX;
    for (; is_valid && members->count < json_array_size(list); members->count++)
        is_valid =
            decode_entry(json_array_get(list, members->count), &members->entries[members->count]);
    json_decref(whole);
    return is_valid;
}

int membership_load(rados_ioctx_t pool, const char *object, struct membership *members) {
    struct cluster_record record;
    int code = record_load(pool, object, &record);
    members->generation = record.generation;
    members->count = 0;
    if (!code && record.generation && !decode(&record, members))
        code = EBADMSG;
    free(record.bytes);
    return code;
}

int membership_swap(rados_ioctx_t pool, const char *object, const struct membership *members) {
    json_t *list = json_array();
    for (const struct member *entry = members->entries; entry < members->entries + members->count;
         entry++)
        json_array_append_new(list, json_pack(ENTRY_FORMAT, "id", entry->id, "name", entry->name,
                                              "address", entry->address, "instance",
                                              (json_int_t)entry->instance));
    bool is_whole = json_array_size(list) == members->count;
    json_t *whole = json_pack("{s:i, s:o}", "version", FORMAT_VERSION, "gateways", list);
    char *text = is_whole ? json_dumps(whole, JSON_COMPACT) : NULL;
    json_decref(whole);
    if (!text)
        return ENOMEM;
    int code = record_swap(
        pool, object, &(struct cluster_record){members->generation, (uint8_t *)text, strlen(text)});
    free(text);
    return code;
}

int membership_remove(rados_ioctx_t pool, const char *object, uint64_t instance) {
    struct membership members;
    int code;
    do {
        code = membership_load(pool, object, &members);
        for (size_t number = 0; !code && number < members.count; number++) {
            if (members.entries[number].instance == instance) {
                members.entries[number].instance = 0;
                code = membership_swap(pool, object, &members);
            }
        }
    } while (code == ESTALE);
    return code;
}
