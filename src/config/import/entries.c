/* Builds disks, LUNs and accounts for any importer, and leaves out what the server would refuse. */
#include "base/random.h"
#include "config/import/builder.h"

#include <string.h>

json_t *import_list_in(json_t *object, const char *key) {
    if (!json_object_get(object, key))
        json_object_set_new(object, key, json_array());
    return json_object_get(object, key);
}

void import_set_text(json_t *object, const char *key, const char *text) {
    if (text && *text)
        json_object_set_new(object, key, json_string(text));
}

static bool is_printable(const char *text) {
    while (*text >= ' ' && *text <= '~')
        text++;
    return !*text;
}

static void keep_usable_text(struct import *import, const struct place *place, json_t *disk) {
    static const struct {
        const char *key;
        size_t characters_max;
    } fields[] = {{"vendor", DISK_VENDOR_CHARACTERS},
                  {"product", DISK_PRODUCT_CHARACTERS},
                  {"revision", DISK_REVISION_CHARACTERS},
                  {"serial", DISK_SERIAL_CHARACTERS_MAX}};
    for (size_t index = 0; index < array_length(fields); index++) {
        const char *text = json_text_at(disk, fields[index].key);
        if (is_printable(text) && strlen(text) <= fields[index].characters_max)
            continue;
        import_omit(import, place, "the %s of disk %s, which is too long or not printable ASCII",
                    fields[index].key, json_text_at(disk, "name"));
        json_object_del(disk, fields[index].key);
    }
}

static void keep_own_identity(struct import *import, const struct place *place, json_t *disk) {
    const char *name = json_text_at(disk, "name"), *serial = json_text_at(disk, "serial");
    if (*serial && !import_claim(import, "serial", serial)) {
        import_omit(import, place, "the serial of disk %s, because another disk has it too", name);
        json_object_del(disk, "serial");
    }
    json_t *designators = json_object_get(disk, "designators");
    bool has_naa = false;
    for (size_t index = json_array_size(designators); index-- > 0;) {
        json_t *designator = json_array_get(designators, index);
        const char *naa = json_text_at(designator, "naa");
        if (is_printable(json_text_at(designator, "t10")) &&
            (!*naa || import_claim(import, "naa", naa))) {
            has_naa |= *naa != '\0';
            continue;
        }
        import_omit(import, place, "a designator of disk %s, %s; hosts will see another identity",
                    name, *naa ? "because another disk has it too" : "which is not ASCII");
        json_array_remove(designators, index);
    }
    if (!has_naa)
        json_object_del(disk, "designators");
}

const char *import_add_disk(struct import *import, const struct place *place, const char *name,
                            json_t *disk) {
    const char *path = json_text_at(disk, json_object_get(disk, "path") ? "path" : "passthrough");
    json_t *block_size = json_object_get(disk, "block_size");
    json_int_t block_bytes = json_is_integer(block_size) ? json_integer_value(block_size) : 512;
    const char *obstacle = NULL;
    if (block_bytes != 512 && block_bytes != 4096)
        obstacle = "its block size is neither 512 nor 4096";
    else if (!json_object_get(disk, "ram") && path[0] != '/')
        obstacle = "it has no absolute path";
    else if (*path && !import_claim(import, "path", path))
        obstacle = "another disk has the same path";
    if (obstacle) {
        import_omit(import, place, "disk %s and its %s: %s", name, import->mappings_noun, obstacle);
        json_decref(disk);
        return NULL;
    }

    json_t *disks = import_list_in(import->config, "disks");
    const char *unique = import_format(import, "%s", name);
    while (!import_claim(import, "disk", unique))
        unique = import_format(import, "%s-%zu", unique, json_array_size(disks) + 1);
    json_t *named = json_pack("{s:s}", "name", unique);
    json_object_update_new(named, disk);
    keep_usable_text(import, place, named);
    keep_own_identity(import, place, named);
    json_array_append_new(disks, named);
    return unique;
}

json_t *import_lun(json_int_t number, const char *disk_name, bool read_only) {
    return json_pack("{s:I, s:s, s:o*}", "lun", number, "disk", disk_name, "read_only",
                     read_only ? json_true() : NULL);
}

json_t *import_account(const char *user, const char *secret) {
    if (!*user || !*secret || strlen(user) > CONFIG_CHAP_BYTES_MAX ||
        strlen(secret) > CONFIG_CHAP_BYTES_MAX)
        return NULL;
    return json_pack("{s:s, s:s}", "user", user, "secret", secret);
}

json_t *import_unknown_account(void) {
    unsigned long long halves[2];
    random_secret(halves, sizeof halves);
    return json_pack("{s:s, s:o}", "user", "nobody", "secret",
                     json_sprintf("%016llx%016llx", halves[0], halves[1]));
}

static bool accepts_secret(const json_t *entry, const char *secret) {
    size_t index;
    json_t *account;
    json_array_foreach(json_object_get(entry, "more_chap"), index, account) {
        if (strcmp(json_text_at(account, "secret"), secret) == 0)
            return true;
    }
    return strcmp(json_text_at(json_object_get(entry, "chap"), "secret"), secret) == 0;
}

void import_add_mutual(struct import *import, const struct place *place, const char *owner,
                       json_t *entry, json_t *account) {
    if (!account)
        return;
    if (!json_object_get(entry, "chap"))
        import_omit(import, place, "mutual CHAP for %s, which asks hosts for no CHAP", owner);
    else if (accepts_secret(entry, json_text_at(account, "secret")))
        import_omit(import, place, "mutual CHAP for %s: both directions have the same secret",
                    owner);
    else
        json_object_set(entry, "mutual_chap", account);
    json_decref(account);
}
