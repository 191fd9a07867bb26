/* Imports LIO's storage objects as disks, with the identities and ALUA groups that hosts know. */
#include "base/path.h"
#include "config/import/lio.h"

#include <ctype.h>
#include <string.h>

enum { ALIAS_CHARACTERS = 15, NAA_DIGITS = 32 };

static json_t *size_value(json_int_t size_bytes) {
    json_int_t mib = (json_int_t)MIB;
    return size_bytes % mib ? json_integer(size_bytes)
                            : json_sprintf("%" JSON_INTEGER_FORMAT "M", size_bytes / mib);
}

static void set_identity(struct lio *lio, json_t *disk, const json_t *saved, const char *product) {
    const char *name = json_text_at(saved, "name"), *wwn = json_text_at(saved, "wwn");
    if (lio_attribute(saved, "emulate_model_alias", 0))
        product = import_format(lio->import, "%.*s", ALIAS_CHARACTERS, name);
    import_set_text(disk, "vendor", "LIO-ORG");
    import_set_text(disk, "product", product);
    import_set_text(disk, "revision", "4.0");
    if (!*wwn) {
        import_warn(lio->import, &lio->place, "disk %s has no wwn, so it gets a new identity",
                    name);
        return;
    }
    char naa[NAA_DIGITS + 1] = "60014050000000000000000000000000";
    size_t digits = strlen("6001405");
    for (const char *next = wwn; *next && digits < NAA_DIGITS; next++)
        if (isxdigit((unsigned char)*next))
            naa[digits++] = (char)tolower((unsigned char)*next);
    const char *t10 = import_format(lio->import, "LIO-ORG %s:%s", product, wwn);
    import_set_text(disk, "serial", wwn);
    json_object_set_new(disk, "serial_nul", json_true());
    json_object_set_new(disk, "designators",
                        json_pack("[{s:s}, {s:s, s:I}, {s:i}]", "naa", naa, "t10", t10, "bytes",
                                  (json_int_t)strlen(t10) + 1, "lu_group", 0));
}

/* fileio goes through the page cache even on a device, where it ignores the size. */
static void set_file(json_t *disk, const json_t *saved, json_int_t size_bytes) {
    const char *path = json_text_at(saved, "dev");
    bool is_direct = saved_number(saved, "aio", 0);
    import_set_text(disk, "path", path);
    if (!is_device_path(path) && size_bytes > 0)
        json_object_set_new(disk, "capacity", size_value(size_bytes));
    if (is_direct || is_device_path(path))
        json_object_set_new(disk, "direct", json_boolean(is_direct));
    if (!saved_number(saved, "write_back", 0)) /* targetcli sets it unless it is told not to */
        json_object_set_new(disk, "write_cache", json_false());
}

/* Fills in where the content is, and returns LIO's product name; NULL if we have no such disk. */
static const char *set_source(struct lio *lio, json_t *disk, const json_t *saved,
                              json_int_t block_bytes) {
    const char *plugin = json_text_at(saved, "plugin");
    json_int_t size_bytes = saved_number(saved, "size", 0);
    if (block_bytes > 0)
        size_bytes -= size_bytes % block_bytes;
    if (strcmp(plugin, "block") == 0) {
        import_set_text(disk, "path", json_text_at(saved, "dev"));
        return "IBLOCK";
    }
    if (strcmp(plugin, "fileio") == 0) {
        set_file(disk, saved, size_bytes);
        return "FILEIO";
    }
    if (strcmp(plugin, "ramdisk") != 0 || size_bytes <= 0 || saved_number(saved, "nullio", 0))
        return NULL;
    json_object_set_new(disk, "ram", size_value(size_bytes));
    import_warn(lio->import, &lio->place, "the RAM disk %s starts empty, under its old identity",
                json_text_at(saved, "name"));
    return "RAMDISK-MCP";
}

static json_t *emulated_disk(struct lio *lio, const json_t *saved) {
    const char *name = json_text_at(saved, "name");
    json_int_t block_bytes = lio_attribute(saved, "block_size", 0);
    json_t *disk = json_object();
    const char *product = set_source(lio, disk, saved, block_bytes ? block_bytes : 512);
    if (!product) {
        import_omit(lio->import, &lio->place,
                    "disk %s and its LUNs: this %s backstore is not served", name,
                    saved_number(saved, "nullio", 0) ? "nullio" : json_text_at(saved, "plugin"));
        json_decref(disk);
        return NULL;
    }
    if (block_bytes)
        json_object_set_new(disk, "block_size", json_integer(block_bytes));
    /* Only a block backstore passes on its device's physical blocks. A file has none here either.
     */
    if (block_bytes && strcmp(json_text_at(saved, "plugin"), "fileio") == 0 &&
        is_device_path(json_text_at(saved, "dev")))
        json_object_set_new(disk, "physical_block_size", json_integer(block_bytes));
    if (saved_number(saved, "readonly", 0))
        json_object_set_new(disk, "read_only", json_true());
    if (lio_attribute(saved, "pi_prot_type", 0))
        import_omit(lio->import, &lio->place, "the protection information of disk %s", name);
    set_identity(lio, disk, saved, product);
    return disk;
}

static json_t *passthrough_disk(struct lio *lio, const json_t *saved) {
    const char *path = json_text_at(saved, "dev");
    if (path[0] == '/' && strncmp(path, "/dev/sg", strlen("/dev/sg")) != 0)
        import_omit(lio->import, &lio->place,
                    "the device of disk %s, which stays offline until you replace %s with its "
                    "/dev/sgN from 'lsscsi -g'",
                    json_text_at(saved, "name"), path);
    return json_pack("{s:s}", "passthrough", path);
}

static const char *state_name(struct lio *lio, const json_t *saved, const json_t *group) {
    static const char *const names[] = {"optimized", "nonoptimized", "standby", "unavailable"};
    json_int_t state = saved_number(group, "alua_access_state", 0);
    if (state >= 0 && state <= PORT_UNAVAILABLE)
        return names[state];
    if (state == PORT_TRANSITIONING)
        return "transitioning";
    import_omit(lio->import, &lio->place,
                "the ALUA state of group %s of disk %s, which becomes unavailable",
                json_text_at(group, "name"), json_text_at(saved, "name"));
    return "unavailable";
}

/* Returns the groups that need an entry, by LIO's names for them. */
static json_t *set_port_groups(struct lio *lio, json_t *disk, const json_t *saved) {
    static const char *const modes[] = {"none", "implicit", "explicit", "both"};
    json_t *by_name = json_object(), *group, *groups = json_object_get(saved, "alua_tpgs");
    json_int_t mode = json_array_size(groups) ? 0 : 3;
    size_t index;
    json_array_foreach(groups, index, group) {
        json_int_t id = saved_number(group, "tg_pt_gp_id", 0);
        bool is_preferred = saved_number(group, "preferred", 0);
        mode |= saved_number(group, "alua_access_type", 3) & 3;
        if (id == 0 && !is_preferred && saved_number(group, "alua_access_state", 0) == 0)
            continue;
        json_t *ours =
            json_pack("{s:I, s:s, s:o*}", "id", id, "state", state_name(lio, saved, group),
                      "preferred", is_preferred ? json_true() : NULL);
        json_array_append_new(import_list_in(disk, "port_groups"), ours);
        if (id != 0)
            json_object_set(by_name, json_text_at(group, "name"), ours);
    }
    if (mode != 3)
        import_set_text(disk, "alua", modes[mode]);
    return by_name;
}

void lio_import_disk(struct lio *lio, const json_t *saved) {
    const char *plugin = json_text_at(saved, "plugin"), *name = json_text_at(saved, "name");
    bool is_passthrough = strcmp(plugin, "pscsi") == 0;
    json_t *disk = is_passthrough ? passthrough_disk(lio, saved) : emulated_disk(lio, saved);
    if (!disk)
        return;
    json_t *groups = is_passthrough ? json_object() : set_port_groups(lio, disk, saved);
    const char *ours = import_add_disk(lio->import, &lio->place, *name ? name : "disk", disk);
    json_object_set_new(lio->disks, import_format(lio->import, "/backstores/%s/%s", plugin, name),
                        json_pack("{s:s*, s:o}", "name", ours, "groups", groups));
}

static json_t *find_disk(struct lio *lio, const json_t *lun) {
    return json_object_get(lio->disks, json_text_at(lun, "storage_object"));
}

const char *lio_disk_name(struct lio *lio, const json_t *lun) {
    return json_string_value(json_object_get(find_disk(lio, lun), "name"));
}

void lio_join_port_group(struct lio *lio, const json_t *lun, json_int_t relative_port) {
    json_t *group = json_object_get(json_object_get(find_disk(lio, lun), "groups"),
                                    json_text_at(lun, "alua_tg_pt_gp_name"));
    if (!group)
        return;
    json_t *ports = import_list_in(group, "relative_ports");
    if (json_integer_value(json_array_get(ports, json_array_size(ports) - 1)) != relative_port)
        json_array_append_new(ports, json_integer(relative_port));
}
