/* Imports LIO's file as a whole, and its targets and portals. */
#include "config/import/lio.h"

#include "base/text.h"
#include "config/names.h"

#include <string.h>

#define SRP_LISTEN "0.0.0.0:5555"
enum { GUID_DIGITS = 16 };

static void add_portal(struct lio *lio, json_t *target, const char *listen, json_t *protocols,
                       const json_t *group) {
    if (!import_claim(lio->import, json_text_at(target, "name"), listen)) {
        json_decref(protocols);
        return;
    }
    json_array_append_new(import_list_in(target, "portals"),
                          json_pack("{s:s, s:o, s:I, s:I}", "listen", listen, "protocols",
                                    protocols, "tag", saved_number(group, "tag", 1),
                                    "relative_port", lio->last_relative_port));
}

static void add_iscsi_portal(struct lio *lio, json_t *target, const json_t *group,
                             const json_t *saved, const char *label) {
    const char *host = json_text_at(saved, "ip_address");
    json_int_t port = saved_number(saved, "port", ISCSI_DEFAULT_PORT);
    struct address address;
    if (port < 1 || port > UINT16_MAX || !address_parse(&address, host, (uint16_t)port)) {
        import_omit(lio->import, &lio->place, "the portal %s, port %lld, of %s: it is no address",
                    host, port, label);
        return;
    }
    if (saved_number(saved, "offload", 0))
        import_omit(lio->import, &lio->place, "iSCSI offload on the portal %s of %s", host, label);
    json_t *protocols =
        json_pack("[s, s*]", "iscsi", saved_number(saved, "iser", 0) ? "iser" : NULL);
    /* In LIO the IPv6 wildcard covers IPv4 too. */
    if (address_is_wildcard(&address) && address.any.sa_family == AF_INET6)
        add_portal(lio, target, import_format(lio->import, "0.0.0.0:%lld", port),
                   json_incref(protocols), group);
    add_portal(lio, target, address_text(&address).text, protocols, group);
}

static void note_parameters(struct lio *lio, const json_t *group, const char *label) {
    const json_t *parameters = json_object_get(group, "parameters");
    static const char *const digests[] = {"HeaderDigest", "DataDigest"};
    if (saved_number(parameters, "MaxConnections", 1) > 1)
        import_omit(lio->import, &lio->place, "MaxConnections of %s; use multipath instead", label);
    if (saved_number(parameters, "ErrorRecoveryLevel", 0) > 0)
        import_omit(lio->import, &lio->place, "ErrorRecoveryLevel of %s, which becomes 0", label);
    for (size_t index = 0; index < array_length(digests); index++)
        if (strcmp(json_text_at(parameters, digests[index]), "CRC32C") == 0)
            import_omit(lio->import, &lio->place, "the demand for a %s in %s; hosts now choose",
                        digests[index], label);
}

/* False if it adds no portal. */
static bool add_portal_group(struct lio *lio, json_t *target, const json_t *group, bool is_srp,
                             const char *label) {
    size_t index, portals_before = json_array_size(json_object_get(target, "portals"));
    json_t *item;
    if (!saved_number(group, "enable", 1)) {
        import_omit(lio->import, &lio->place, "%s, which is disabled", label);
        return false;
    }
    /* LIO does not save these numbers, but gives them out in the file's order when it restores. */
    lio->last_relative_port++;
    if (is_srp)
        add_portal(lio, target, SRP_LISTEN, json_pack("[s]", "srp"), group);
    else
        json_array_foreach(json_object_get(group, "portals"), index, item) {
            add_iscsi_portal(lio, target, group, item, label);
        }
    if (json_array_size(json_object_get(target, "portals")) == portals_before) {
        import_omit(lio->import, &lio->place, "%s, which has no portal", label);
        return false;
    }
    note_parameters(lio, group, label);
    json_array_foreach(json_object_get(group, "luns"), index, item) {
        lio_join_port_group(lio, item, lio->last_relative_port);
    }
    return true;
}

/* Leaves out of each entry whatever it has in common with the whole target. */
static void set_initiators(json_t *target, json_t *initiators, size_t group_count) {
    const char *key;
    json_t *entry;
    json_object_foreach(initiators, key, entry) {
        if (json_array_size(json_object_get(entry, "tags")) == group_count)
            json_object_del(entry, "tags");
        if (json_equal(json_object_get(entry, "luns"), json_object_get(target, "luns")))
            json_object_del(entry, "luns");
        json_array_append(import_list_in(target, "initiators"), entry);
    }
}

/* LIO names an SRP target after a port, and keeps its address and GUID outside the file. */
static json_t *srp_target(struct lio *lio, const char *wwn) {
    size_t length = strlen(wwn);
    const char *guid = wwn + length - min_size(length, GUID_DIGITS);
    import_warn(lio->import, &lio->place,
                "the SRP target %s now listens on " SRP_LISTEN ", on every port of this machine, "
                "with the GUID %s; set its portal, and set srp_guid to the old srpt_service_guid",
                wwn, guid);
    return json_pack("{s:s+, s:s}", "name", "iqn.2026-12.local.penstock:", wwn, "srp_guid", guid);
}

static void import_target(struct lio *lio, const json_t *saved) {
    const char *fabric = json_text_at(saved, "fabric"), *wwn = json_text_at(saved, "wwn");
    bool is_srp = strcmp(fabric, "srpt") == 0, is_served = is_srp || strcmp(fabric, "iscsi") == 0;
    if (!is_served || !(is_srp ? is_srp_host_name(wwn) : is_iscsi_name(wwn))) {
        import_omit(lio->import, &lio->place, "the %s target %s: %s", fabric, wwn,
                    is_served ? "its name is not valid" : "that fabric is not served");
        return;
    }
    json_t *target = is_srp ? srp_target(lio, wwn) : json_pack("{s:s}", "name", wwn);
    json_t *initiators = json_object(), *group;
    size_t index, group_count = 0;
    json_array_foreach(json_object_get(saved, "tpgs"), index, group) {
        const char *label =
            import_format(lio->import, "%.230s tpg%lld", wwn, saved_number(group, "tag", 1));
        if (!add_portal_group(lio, target, group, is_srp, label))
            continue;
        json_t *luns = lio_import_access(lio, label, group, is_srp, initiators);
        if (group_count++ == 0)
            json_object_set(target, "luns", luns);
        json_decref(luns);
    }
    set_initiators(target, initiators, group_count);
    if (group_count > 0)
        json_array_append(import_list_in(lio->import->config, "targets"), target);
    else if (index == 0)
        import_omit(lio->import, &lio->place, "the target %s, which has no portal group", wwn);
    json_decref(initiators);
    json_decref(target);
}

static void import_discovery(struct lio *lio, const json_t *module) {
    bool is_demanded = saved_number(module, "discovery_enable_auth", 0);
    json_t *account = lio_account(lio, module, "discovery_");
    if (!account && !is_demanded)
        return;
    if (!account) {
        import_omit(lio->import, &lio->place,
                    "discovery, which needs CHAP but has no secret; replace the random one");
        account = import_unknown_account();
    }
    json_t *discovery = json_pack("{s:o, s:o*}", "chap", account, "chap_optional",
                                  is_demanded ? NULL : json_true());
    import_add_mutual(lio->import, &lio->place, "discovery", discovery,
                      lio_account(lio, module, "discovery_mutual_"));
    json_object_set_new(lio->import->config, "discovery", discovery);
}

bool import_targetcli(struct import *import, const char *path) {
    static const struct saved_format format = {
        .command = "targetcli saveconfig",
        .main_lists = {"storage_objects", "targets"},
        .objects = " attributes ",
        .object_lists = " storage_objects targets fabric_modules tpgs luns portals node_acls "
                        "mapped_luns alua_tpgs ",
        .numbers = " enable readonly write_protect write_back authentication generate_node_acls "
                   "demo_mode_write_protect size block_size discovery_enable_auth index tpg_lun "
                   "tag port ",
        .texts = "",
        .text_lists = "",
    };
    struct lio lio = {.import = import, .place.file = path};
    json_t *saved = saved_read(import, path, &format), *item;
    size_t index;
    if (!saved)
        return false;
    lio.disks = json_object();
    json_array_foreach(json_object_get(saved, "storage_objects"), index, item) {
        lio_import_disk(&lio, item);
    }
    json_array_foreach(json_object_get(saved, "targets"), index, item) {
        import_target(&lio, item);
    }
    json_array_foreach(json_object_get(saved, "fabric_modules"), index, item) {
        import_discovery(&lio, item);
    }
    import_warn_of_reservations(import);
    import_warn(import, NULL,
                "SRP hosts that rely on srp_daemon will not find this server; attach them by "
                "address, through add_target");
    json_decref(lio.disks);
    json_decref(saved);
    return true;
}
