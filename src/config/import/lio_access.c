/* Whom a portal group of LIO admits, and what each of them sees. */
#include "config/import/lio.h"
#include "config/names.h"

#include <stdlib.h>
#include <string.h>

struct lio_portal_group {
    struct lio *lio;
    const json_t *saved;
    const char *label;
    json_t *disk_names; /* by LUN */
    json_t *initiators;
    bool is_srp;
    const char *unnamed_host; /* one with an ACL that no entry can name */
};

static int compare_luns(const void *a, const void *b) {
    json_int_t first = saved_number(*(json_t *const *)a, "lun", 0);
    json_int_t second = saved_number(*(json_t *const *)b, "lun", 0);
    return (first > second) - (first < second);
}

/* `saved` lists LUNs by "index", and `source_key` names the portal group's LUN behind each. They
 * come back in order, so that equal maps compare equal. */
static json_t *map_luns(struct lio_portal_group *group, const json_t *saved, const char *source_key,
                        bool read_only) {
    struct import *import = group->lio->import;
    json_t **luns = import_array(import, json_array_size(saved), sizeof *luns), *lun;
    size_t index, count = 0;
    json_array_foreach(saved, index, lun) {
        json_int_t number = saved_number(lun, "index", -1);
        const char *disk = json_text_at(
            group->disk_names, import_format(import, "%lld", saved_number(lun, source_key, -1)));
        if (*disk && number >= 0 && number <= SCSI_LUN_MAX)
            luns[count++] =
                import_lun(number, disk, read_only || saved_number(lun, "write_protect", 0));
        else if (!read_only)
            import_omit(import, &group->lio->place, "%s %lld of %s: %s",
                        strcmp(source_key, "index") == 0 ? "LUN" : "mapped LUN", number,
                        group->label,
                        *disk ? "its number is outside 0 to 16383" : "its disk is not imported");
    }
    qsort(luns, count, sizeof *luns, compare_luns);
    json_t *list = json_array();
    for (index = 0; index < count; index++)
        json_array_append_new(list, luns[index]);
    return list;
}

/* An empty list is LIO's default, which has both methods. */
static bool offers_method(const struct lio_portal_group *group, const char *method) {
    const char *methods = json_text_at(json_object_get(group->saved, "parameters"), "AuthMethod");
    return !*methods || strstr(methods, method);
}

/* Stored secrets alone demand nothing. An ACL's setting of -1 inherits the portal group's. */
static bool demands_chap(const struct lio_portal_group *group, const json_t *holder) {
    json_int_t own = holder == group->saved ? -1 : lio_attribute(holder, "authentication", -1);
    if (own >= 0)
        return own;
    return lio_attribute(group->saved, "authentication", 1) || !offers_method(group, "None");
}

/* Sets the entry's CHAP keys. False if LIO could never have admitted this host. A host that LIO
 * does not require to use CHAP may still do so. */
static bool set_chap(struct lio_portal_group *group, const json_t *holder, json_t *entry) {
    struct lio *lio = group->lio;
    if (group->is_srp)
        return true;
    const char *owner =
        import_format(lio->import, "%s in %s", json_text_at(entry, "name"), group->label);
    bool is_demanded = demands_chap(group, holder), is_offered = offers_method(group, "CHAP");
    json_t *account = is_offered ? lio_account(lio, holder, "chap_") : NULL;
    if (!account) {
        if (is_demanded)
            import_omit(lio->import, &lio->place, "access for %s, which needs CHAP but %s", owner,
                        is_offered ? "has no secret" : "has an AuthMethod without it");
        return !is_demanded;
    }
    json_object_set_new(entry, "chap", account);
    if (!is_demanded) {
        json_object_set_new(entry, "chap_optional", json_true());
        import_warn(lio->import, &lio->place,
                    "%s may log in without its CHAP secret, as in LIO with authentication=0; "
                    "remove 'chap_optional' to demand it",
                    owner);
    }
    import_add_mutual(lio->import, &lio->place, owner, entry,
                      lio_account(lio, holder, "chap_mutual_"));
    return true;
}

static void add_entry(struct lio_portal_group *group, json_t *entry, json_t *luns) {
    json_object_set_new(entry, "luns", luns);
    char *key = json_dumps(entry, JSON_COMPACT);
    if (!json_object_get(group->initiators, key))
        json_object_set(group->initiators, key, entry);
    json_array_append_new(import_list_in(json_object_get(group->initiators, key), "tags"),
                          json_integer(saved_number(group->saved, "tag", 1)));
    free(key);
    json_decref(entry);
}

static bool admits_anyone(const struct lio_portal_group *group) {
    return !group->is_srp && lio_attribute(group->saved, "generate_node_acls", 0);
}

static void add_host(struct lio_portal_group *group, const json_t *acl) {
    struct lio *lio = group->lio;
    const char *name = json_text_at(acl, "node_wwn");
    if (group->is_srp && strncasecmp(name, "0x", 2) == 0)
        name = import_format(lio->import, "ib.%s", name + 2);
    if (!(group->is_srp ? is_srp_host_name(name) : is_iscsi_name(name))) {
        import_omit(lio->import, &lio->place, "access for %s to %s: that is not %s", name,
                    group->label, group->is_srp ? "an SRP port id" : "an iSCSI name");
        group->unnamed_host = name;
        return;
    }
    json_t *entry = json_pack("{s:s}", "name", name);
    if (set_chap(group, acl, entry))
        add_entry(group, entry,
                  map_luns(group, json_object_get(acl, "mapped_luns"), "tpg_lun", false));
    else if (admits_anyone(group))
        add_entry(group, entry, json_array()); /* or it would count as anyone */
    else
        json_decref(entry);
}

static void add_anyone(struct lio_portal_group *group, json_t *luns) {
    if (group->unnamed_host) {
        import_omit(group->lio->import, &group->lio->place,
                    "access for anyone to %s, which would give %s more than its ACL does",
                    group->label, group->unnamed_host);
        return;
    }
    json_t *entry = json_pack("{s:s}", "name", "*");
    if (!set_chap(group, group->saved, entry))
        json_decref(entry);
    else if (lio_attribute(group->saved, "demo_mode_write_protect", 1))
        add_entry(group, entry,
                  map_luns(group, json_object_get(group->saved, "luns"), "index", true));
    else
        add_entry(group, entry, json_incref(luns));
}

json_t *lio_import_access(struct lio *lio, const char *label, const json_t *saved, bool is_srp,
                          json_t *initiators) {
    struct lio_portal_group group = {.lio = lio,
                                     .saved = saved,
                                     .label = label,
                                     .disk_names = json_object(),
                                     .initiators = initiators,
                                     .is_srp = is_srp};
    size_t index;
    json_t *item;
    json_array_foreach(json_object_get(saved, "luns"), index, item) {
        import_set_text(group.disk_names,
                        import_format(lio->import, "%lld", saved_number(item, "index", -2)),
                        lio_disk_name(lio, item));
    }
    json_t *luns = map_luns(&group, json_object_get(saved, "luns"), "index", false);
    json_array_foreach(json_object_get(saved, "node_acls"), index, item) {
        add_host(&group, item);
    }
    if (admits_anyone(&group))
        add_anyone(&group, luns);
    json_decref(group.disk_names);
    return luns;
}
