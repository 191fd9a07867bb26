#include "config/schema.h"

#include "config/config.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments name members */
#define SCALAR(type, key, flags)                                                         \
    CYAML_FIELD_STRING_PTR(#key, CYAML_FLAG_POINTER | (flags), struct type, key.text, 0, \
                           CYAML_UNLIMITED)
#define REQUIRED(type, key) SCALAR(type, key, CYAML_FLAG_DEFAULT)
#define OPTIONAL(type, key) SCALAR(type, key, CYAML_FLAG_OPTIONAL)
/* libcyaml reads it as any other scalar: the style only matters to writing, and marks it for us. */
#define FLAG(type, key) SCALAR(type, key, CYAML_FLAG_OPTIONAL | CYAML_FLAG_SCALAR_PLAIN)
#define NAMED_LIST(type, key, member, entry)                                                      \
    CYAML_FIELD_SEQUENCE(key, CYAML_FLAG_POINTER_NULL | CYAML_FLAG_OPTIONAL, struct type, member, \
                         &(entry), 0, CYAML_UNLIMITED)
#define LIST(type, key, entry) NAMED_LIST(type, #key, key, entry)
#define SECTION(type, key, member, fields) \
    CYAML_FIELD_MAPPING_PTR(key, CYAML_FLAG_OPTIONAL, struct type, member, fields)
#define ENTRY(type, fields) \
    { CYAML_VALUE_MAPPING(CYAML_FLAG_DEFAULT, struct type, fields) }
/* NOLINTEND(bugprone-macro-parentheses) */

static const cyaml_schema_value_t scalar = {
    CYAML_VALUE_STRING(CYAML_FLAG_POINTER, char, 0, CYAML_UNLIMITED)};

static const cyaml_schema_field_t designator_fields[] = {
    OPTIONAL(config_designator, naa),
    OPTIONAL(config_designator, t10),
    OPTIONAL(config_designator, bytes),
    OPTIONAL(config_designator, lu_group),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t designator = ENTRY(config_designator, designator_fields);

static const cyaml_schema_field_t port_group_fields[] = {
    REQUIRED(config_port_group, id),
    OPTIONAL(config_port_group, state),
    FLAG(config_port_group, preferred),
    LIST(config_port_group, relative_ports, scalar),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t port_group = ENTRY(config_port_group, port_group_fields);

static const cyaml_schema_field_t disk_fields[] = {
    REQUIRED(config_disk, name),
    OPTIONAL(config_disk, path),
    OPTIONAL(config_disk, ram),
    OPTIONAL(config_disk, passthrough),
    OPTIONAL(config_disk, rbd),
    OPTIONAL(config_disk, ceph_config),
    OPTIONAL(config_disk, ceph_user),
    OPTIONAL(config_disk, size),
    OPTIONAL(config_disk, capacity),
    FLAG(config_disk, create),
    OPTIONAL(config_disk, block_size),
    OPTIONAL(config_disk, physical_block_size),
    FLAG(config_disk, read_only),
    FLAG(config_disk, write_cache),
    FLAG(config_disk, direct),
    OPTIONAL(config_disk, vendor),
    OPTIONAL(config_disk, product),
    OPTIONAL(config_disk, revision),
    OPTIONAL(config_disk, serial),
    FLAG(config_disk, serial_nul),
    OPTIONAL(config_disk, naa),
    LIST(config_disk, designators, designator),
    OPTIONAL(config_disk, alua),
    LIST(config_disk, port_groups, port_group),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t disk = ENTRY(config_disk, disk_fields);

static const cyaml_schema_field_t portal_fields[] = {
    REQUIRED(config_portal, listen),
    LIST(config_portal, protocols, scalar),
    OPTIONAL(config_portal, tag),
    OPTIONAL(config_portal, rdma),
    OPTIONAL(config_portal, relative_port),
    OPTIONAL(config_portal, port_group),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t portal = ENTRY(config_portal, portal_fields);

static const cyaml_schema_field_t lun_fields[] = {
    REQUIRED(config_lun, lun),
    REQUIRED(config_lun, disk),
    FLAG(config_lun, read_only),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t lun = ENTRY(config_lun, lun_fields);

static const cyaml_schema_field_t account_fields[] = {
    REQUIRED(config_account, user),
    OPTIONAL(config_account, secret),
    OPTIONAL(config_account, secret_file),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t account = ENTRY(config_account, account_fields);

static const cyaml_schema_field_t discovery_fields[] = {
    SECTION(config_authentication, "chap", chap, account_fields),
    LIST(config_authentication, more_chap, account),
    FLAG(config_authentication, chap_optional),
    SECTION(config_authentication, "mutual_chap", mutual_chap, account_fields),
    CYAML_FIELD_END,
};

static const cyaml_schema_field_t initiator_fields[] = {
    OPTIONAL(config_initiator, name),
    LIST(config_initiator, names, scalar),
    LIST(config_initiator, from, scalar),
    LIST(config_initiator, tags, scalar),
    SECTION(config_initiator, "chap", authentication.chap, account_fields),
    NAMED_LIST(config_initiator, "more_chap", authentication.more_chap, account),
    NAMED_FLAG(config_initiator, "chap_optional", authentication.chap_optional),
    SECTION(config_initiator, "mutual_chap", authentication.mutual_chap, account_fields),
    LIST(config_initiator, luns, lun),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t initiator = ENTRY(config_initiator, initiator_fields);

static const cyaml_schema_field_t target_fields[] = {
    REQUIRED(config_target, name),
    OPTIONAL(config_target, srp_guid),
    LIST(config_target, portals, portal),
    LIST(config_target, luns, lun),
    LIST(config_target, initiators, initiator),
    CYAML_FIELD_END,
};
static const cyaml_schema_value_t target = ENTRY(config_target, target_fields);

static const cyaml_schema_field_t client_fields[] = {
    REQUIRED(config_client, from),    FLAG(config_client, read_only),
    FLAG(config_client, root_squash), FLAG(config_client, all_squash),
    OPTIONAL(config_client, anonuid), OPTIONAL(config_client, anongid),
    FLAG(config_client, secure),      CYAML_FIELD_END,
};
static const cyaml_schema_value_t client = ENTRY(config_client, client_fields);

static const cyaml_schema_field_t export_fields[] = {
    REQUIRED(config_export, path),        LIST(config_export, listen, scalar),
    OPTIONAL(config_export, fsid),        FLAG(config_export, crossmnt),
    LIST(config_export, clients, client), CYAML_FIELD_END,
};
static const cyaml_schema_value_t export = ENTRY(config_export, export_fields);

static const cyaml_schema_field_t nfs_fields[] = {
    OPTIONAL(config_nfs, port),
    OPTIONAL(config_nfs, rdma_port),
    OPTIONAL(config_nfs, rdma),
    CYAML_FIELD_END,
};

static const cyaml_schema_field_t config_fields[] = {
    OPTIONAL(config, version),
    OPTIONAL(config, include),
    LIST(config, disks, disk),
    LIST(config, targets, target),
    SECTION(config, "discovery", discovery, discovery_fields),
    LIST(config, exports, export),
    SECTION(config, "nfs", nfs, nfs_fields),
    CYAML_FIELD_END,
};

const cyaml_schema_value_t config_schema = {
    CYAML_VALUE_MAPPING(CYAML_FLAG_POINTER, struct config, config_fields)};

bool schema_holds_secret(const cyaml_schema_value_t *schema) {
    return schema->mapping.fields == account_fields;
}

bool schema_is_flag(const cyaml_schema_field_t *field) {
    return field->value.flags & CYAML_FLAG_SCALAR_PLAIN;
}
