#include "config/schema.h"

#include "config/config.h"

#include <ctype.h>
#include <strings.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments name members */
#define FIELD(type, name, member, ...) \
    { .key = name, .offset_bytes = offsetof(struct type, member), __VA_ARGS__ }
#define REQUIRED(type, key) FIELD(type, #key, key, .kind = FIELD_SCALAR, .is_required = true)
#define OPTIONAL(type, key) FIELD(type, #key, key, .kind = FIELD_SCALAR)
#define PATH(type, key) FIELD(type, #key, key, .kind = FIELD_SCALAR, .is_path = true)
#define NAMED_FLAG(type, key, member) \
    FIELD(type, key, member, .kind = FIELD_SCALAR, .is_flag = true)
#define FLAG(type, key) NAMED_FLAG(type, #key, key)
#define NAMED_LIST(type, key, member, entry)                       \
    FIELD(type, key, member, .kind = FIELD_LIST, .schema = &entry, \
          .count_offset_bytes = offsetof(struct type, member##_count))
#define LIST(type, key, entry) NAMED_LIST(type, #key, key, entry)
#define SECTION(type, key, member, fields)          \
    FIELD(type, key, member, .kind = FIELD_SECTION, \
          .schema = &(const struct schema){fields, sizeof *((struct type *)NULL)->member})
#define ENTRY(type, fields) \
    { fields, sizeof(struct type) }
#define LAST_FIELD \
    { .key = NULL }
/* NOLINTEND(bugprone-macro-parentheses) */

static const struct schema scalar = ENTRY(setting, NULL);

static const struct field designator_fields[] = {
    OPTIONAL(config_designator, naa),
    OPTIONAL(config_designator, t10),
    OPTIONAL(config_designator, bytes),
    OPTIONAL(config_designator, lu_group),
    LAST_FIELD,
};
static const struct schema designator = ENTRY(config_designator, designator_fields);

static const struct field port_group_fields[] = {
    REQUIRED(config_port_group, id),
    OPTIONAL(config_port_group, state),
    FLAG(config_port_group, preferred),
    LIST(config_port_group, relative_ports, scalar),
    LAST_FIELD,
};
static const struct schema port_group = ENTRY(config_port_group, port_group_fields);

static const struct field disk_fields[] = {
    REQUIRED(config_disk, name),
    PATH(config_disk, path),
    OPTIONAL(config_disk, ram),
    PATH(config_disk, passthrough),
    OPTIONAL(config_disk, rbd),
    PATH(config_disk, ceph_config),
    OPTIONAL(config_disk, ceph_user),
    OPTIONAL(config_disk, size),
    OPTIONAL(config_disk, capacity),
    FLAG(config_disk, create),
    OPTIONAL(config_disk, block_size),
    OPTIONAL(config_disk, physical_block_size),
    FLAG(config_disk, read_only),
    FLAG(config_disk, write_cache),
    FLAG(config_disk, direct),
    FLAG(config_disk, share_blocks),
    OPTIONAL(config_disk, max_iops),
    OPTIONAL(config_disk, max_mib_per_s),
    OPTIONAL(config_disk, vendor),
    OPTIONAL(config_disk, product),
    OPTIONAL(config_disk, revision),
    OPTIONAL(config_disk, serial),
    FLAG(config_disk, serial_nul),
    OPTIONAL(config_disk, naa),
    LIST(config_disk, designators, designator),
    OPTIONAL(config_disk, uuid),
    OPTIONAL(config_disk, nguid),
    OPTIONAL(config_disk, eui64),
    OPTIONAL(config_disk, alua),
    LIST(config_disk, port_groups, port_group),
    LAST_FIELD,
};
static const struct schema disk = ENTRY(config_disk, disk_fields);

static const struct field portal_fields[] = {
    REQUIRED(config_portal, listen),
    LIST(config_portal, protocols, scalar),
    OPTIONAL(config_portal, tag),
    OPTIONAL(config_portal, rdma),
    OPTIONAL(config_portal, relative_port),
    OPTIONAL(config_portal, port_group),
    LAST_FIELD,
};
static const struct schema portal = ENTRY(config_portal, portal_fields);

static const struct field lun_fields[] = {
    REQUIRED(config_lun, lun),
    REQUIRED(config_lun, disk),
    FLAG(config_lun, read_only),
    LAST_FIELD,
};
static const struct schema lun = ENTRY(config_lun, lun_fields);

static const struct field account_fields[] = {
    REQUIRED(config_account, user),
    OPTIONAL(config_account, secret),
    PATH(config_account, secret_file),
    FLAG(config_account, withheld),
    LAST_FIELD,
};
static const struct schema account = ENTRY(config_account, account_fields);

static const struct field discovery_fields[] = {
    SECTION(config_authentication, "chap", chap, account_fields),
    LIST(config_authentication, more_chap, account),
    FLAG(config_authentication, chap_optional),
    SECTION(config_authentication, "mutual_chap", mutual_chap, account_fields),
    LAST_FIELD,
};

static const struct field initiator_fields[] = {
    OPTIONAL(config_initiator, name),
    LIST(config_initiator, names, scalar),
    LIST(config_initiator, from, scalar),
    LIST(config_initiator, tags, scalar),
    SECTION(config_initiator, "chap", authentication.chap, account_fields),
    NAMED_LIST(config_initiator, "more_chap", authentication.more_chap, account),
    NAMED_FLAG(config_initiator, "chap_optional", authentication.chap_optional),
    SECTION(config_initiator, "mutual_chap", authentication.mutual_chap, account_fields),
    LIST(config_initiator, luns, lun),
    FLAG(config_initiator, join),
    LAST_FIELD,
};
static const struct schema initiator = ENTRY(config_initiator, initiator_fields);

static const struct field target_fields[] = {
    REQUIRED(config_target, name),
    OPTIONAL(config_target, srp_guid),
    LIST(config_target, portals, portal),
    LIST(config_target, luns, lun),
    LIST(config_target, initiators, initiator),
    LAST_FIELD,
};
static const struct schema target = ENTRY(config_target, target_fields);

static const struct field nvme_portal_fields[] = {
    REQUIRED(config_portal, listen),     LIST(config_portal, protocols, scalar),
    OPTIONAL(config_portal, rdma),       OPTIONAL(config_portal, relative_port),
    OPTIONAL(config_portal, port_group), LAST_FIELD,
};
static const struct schema nvme_portal = ENTRY(config_portal, nvme_portal_fields);

static const struct field namespace_fields[] = {
    FIELD(config_lun, "nsid", lun, .kind = FIELD_SCALAR, .is_required = true),
    REQUIRED(config_lun, disk),
    FLAG(config_lun, read_only),
    LAST_FIELD,
};
static const struct schema namespace = ENTRY(config_lun, namespace_fields);

static const struct field dhchap_fields[] = {
    OPTIONAL(config_account, secret),
    PATH(config_account, secret_file),
    FLAG(config_account, withheld),
    LAST_FIELD,
};

static const struct field host_fields[] = {
    OPTIONAL(config_initiator, name),
    LIST(config_initiator, names, scalar),
    LIST(config_initiator, from, scalar),
    SECTION(config_initiator, "dhchap", authentication.chap, dhchap_fields),
    SECTION(config_initiator, "mutual_dhchap", authentication.mutual_chap, dhchap_fields),
    NAMED_LIST(config_initiator, "namespaces", luns, namespace),
    FLAG(config_initiator, join),
    LAST_FIELD,
};
static const struct schema host = ENTRY(config_initiator, host_fields);

static const struct field subsystem_fields[] = {
    REQUIRED(config_target, name),
    OPTIONAL(config_target, serial),
    OPTIONAL(config_target, model),
    OPTIONAL(config_target, firmware),
    OPTIONAL(config_target, ieee_oui),
    OPTIONAL(config_target, first_controller_id),
    OPTIONAL(config_target, last_controller_id),
    LIST(config_target, portals, nvme_portal),
    NAMED_LIST(config_target, "namespaces", luns, namespace),
    NAMED_LIST(config_target, "hosts", initiators, host),
    LAST_FIELD,
};
static const struct schema subsystem = ENTRY(config_target, subsystem_fields);

static const struct field client_fields[] = {
    FIELD(config_client, "from", from, .kind = FIELD_LIST, .schema = &scalar,
          .count_offset_bytes = offsetof(struct config_client, from_count), .is_required = true,
          .may_be_single = true),
    FLAG(config_client, read_only),
    FLAG(config_client, root_squash),
    FLAG(config_client, all_squash),
    OPTIONAL(config_client, anonuid),
    OPTIONAL(config_client, anongid),
    FLAG(config_client, secure),
    LAST_FIELD,
};
static const struct schema client = ENTRY(config_client, client_fields);

static const struct field export_fields[] = {
    REQUIRED(config_export, path),        OPTIONAL(config_export, name),
    LIST(config_export, listen, scalar),  OPTIONAL(config_export, fsid),
    FLAG(config_export, crossmnt),        FLAG(config_export, trust_inode_numbers),
    FLAG(config_export, manage_gids),     FLAG(config_export, sync),
    LIST(config_export, clients, client), LAST_FIELD,
};
static const struct schema export = ENTRY(config_export, export_fields);

static const struct field nfs_fields[] = {
    OPTIONAL(config_nfs, port),
    OPTIONAL(config_nfs, rdma_port),
    OPTIONAL(config_nfs, rdma),
    LAST_FIELD,
};

static const struct field config_fields[] = {
    OPTIONAL(config, version),
    OPTIONAL(config, include),
    OPTIONAL(config, memory),
    OPTIONAL(config, metrics),
    FLAG(config, private_disks),
    FLAG(config, private_exports),
    LIST(config, disks, disk),
    LIST(config, targets, target),
    LIST(config, subsystems, subsystem),
    SECTION(config, "discovery", discovery, discovery_fields),
    LIST(config, exports, export),
    SECTION(config, "nfs", nfs, nfs_fields),
    LAST_FIELD,
};

const struct schema config_schema = ENTRY(config, config_fields);

bool schema_holds_secret(const struct schema *schema) {
    return schema->fields == account_fields || schema->fields == dhchap_fields;
}

const struct field *schema_find(const struct schema *schema, const char *key) {
    for (const struct field *field = schema->fields; field->key; field++)
        if (field->key[0] == tolower((unsigned char)key[0]) && strcasecmp(field->key, key) == 0)
            return field;
    return NULL;
}

const char *field_text(const struct field *field, const struct setting *setting) {
    struct error error;
    bool flag = false;
    if (field->is_flag && setting_flag(setting, &flag, &error))
        return flag ? "true" : "false";
    return setting->text;
}
