/* The configuration: what to serve.
 *
 * Most structures here have two parts. The first is the settings, as text, which the command line
 * or a YAML file fills in. config_validate checks those and fills in the second part, which is what
 * the server reads. */
#pragma once

#include "block/catalog.h"
#include "block/disk.h"
#include "config/setting.h"
#include "nfs/files/export.h"
#include "nvme/protocol.h"
#include "rdma/select.h"
#include "scsi/protocol.h"
#include "store/backing.h"

enum {
    CONFIG_DISKS_MAX = 16384,
    CONFIG_TARGETS_MAX = 1024,    /* and as many subsystems */
    CONFIG_PORTALS_MAX = 64,      /* of one target */
    CONFIG_INITIATORS_MAX = 4096, /* of one target */
    CONFIG_PORT_GROUPS_MAX = 64,  /* of one disk */
    CONFIG_DESIGNATORS_MAX = 4,   /* of one disk */
    CONFIG_ACCOUNTS_MAX = 64,     /* of one initiator, beyond the first */
    CONFIG_CLIENTS_MAX = 1024,    /* of one export */
    CONFIG_ENDPOINTS_MAX = 1024,
    CONFIG_CHAP_BYTES_MAX = 255, /* of a user or a secret */
    ISCSI_DEFAULT_PORT = 3260,
    NFS_DEFAULT_PORT = 2049,
    NFS_DEFAULT_RDMA_PORT = 20049,
};

#define CONFIG_TEXT_BYTES_MAX (16 * MIB) /* of all the files together */

struct config_port_group {
    struct place place;
    struct setting id, state, preferred, *relative_ports;
    size_t relative_ports_count;
};

struct config_designator {
    struct place place;
    struct setting naa, t10, bytes, lu_group;
};

enum disk_kind { DISK_FILE, DISK_RAM, DISK_PASSTHROUGH, DISK_RBD };

extern const struct choice disk_kind_choices[], access_state_choices[];

struct config_disk {
    struct place place;
    struct setting name, path, ram, passthrough, rbd, ceph_config, ceph_user;
    struct setting size, capacity, create, block_size, read_only, write_cache, direct;
    struct setting physical_block_size, share_blocks, max_iops, max_mib_per_s;
    struct setting vendor, product, revision, serial, serial_nul, naa, alua;
    struct setting uuid, nguid, eui64;
    struct config_designator *designators;
    struct config_port_group *port_groups;
    size_t designators_count, port_groups_count;

    struct config *owner;
    enum disk_kind kind;
    const char *location;            /* the path to open, if there is one */
    const char *normalized_location; /* the same, made absolute for finding duplicates */
    uint64_t size_bytes;             /* the least size; with `capacity`, also the most */
    bool may_create, never_shares;
    bool is_provisioned; /* by a command, and not by the file */
    const char
        *staged_path; /* a finished file that is still to be renamed to `location`, or NULL */
    const struct config_target *subsystem; /* the first that has it as a namespace, or NULL */
    enum direct_io direct_io;
    struct block_disk_options options; /* `serial` is NULL and `naa` zero unless they were set */
};

struct config_portal {
    struct place place;
    struct setting listen, tag, rdma, relative_port, port_group;
    struct setting *protocols;
    size_t protocols_count;

    struct catalog_portal catalog_entry;
};

/* A LUN, or a namespace, whose `lun` is its NSID. */
struct config_lun {
    struct place place;
    struct setting lun, disk, read_only;

    uint16_t number;
    size_t disk_index;
    bool is_read_only;
};

/* A LUN without its settings. */
struct host_lun {
    uint16_t number;
    bool is_read_only;
    uint32_t disk_index;
};

struct config_account {
    struct place place;
    struct setting user, secret, secret_file, withheld;
};

struct config_authentication {
    struct place place;
    struct config_account *chap, *mutual_chap, *more_chap;
    size_t more_chap_count;
    struct setting chap_optional;

    struct catalog_account account, mutual_account;
};

/* An initiator of a target, or a host of a subsystem, whose accounts are DH-HMAC-CHAP secrets. */
struct config_initiator {
    struct place place;
    struct setting name, *names, *from, *tags, join;
    size_t names_count, from_count, tags_count;
    struct config_authentication authentication;
    struct config_lun *luns; /* NULL takes the target's; an empty list is not NULL */
    size_t luns_count;

    struct host_rule rule; /* all but its LUN map */
    /* For a host that has mapped disks: those and the file's, in order, in place of `luns`. */
    const struct host_lun *all_luns;
    size_t all_lun_count;
};

/* A SCSI target or an NVMe subsystem. Validation sorts every list of LUNs by number. */
struct config_target {
    struct place place;
    struct setting name, srp_guid;
    struct setting serial, model, firmware, ieee_oui, first_controller_id, last_controller_id;
    struct config_portal *portals;
    struct config_lun *luns;
    struct config_initiator *initiators;
    size_t portals_count, luns_count, initiators_count;

    uint64_t guid; /* 0 unless it was set */
    bool is_subsystem;
    struct nvme_subsystem nvme;
};

struct config_client {
    struct place place;
    struct setting *from, read_only, root_squash, all_squash, anonuid, anongid, secure;
    size_t from_count;
};

struct config_export {
    struct place place;
    struct setting path, name, fsid, crossmnt, trust_inode_numbers, manage_gids, sync, *listen;
    struct config_client *clients;
    size_t listen_count, clients_count;

    struct export_description nfs;
};

struct config_nfs {
    struct place place;
    struct setting port, rdma_port, rdma;
};

enum endpoint_use {
    USE_ISCSI = PROTOCOL_ISCSI,
    USE_ISER = PROTOCOL_ISER,
    USE_SRP = PROTOCOL_SRP,
    USE_NFS_TCP = 8,
    USE_NFS_RDMA = 16,
    USE_NVME_RDMA = PROTOCOL_NVME_RDMA,
    USE_NVME_TCP = PROTOCOL_NVME_TCP,
    USES_OF_NVME = USE_NVME_RDMA | USE_NVME_TCP,
    TCP_USES = USE_ISCSI | USE_NFS_TCP | USE_NVME_TCP,
    RDMA_USES = USE_ISER | USE_SRP | USE_NFS_RDMA | USE_NVME_RDMA,
};

/* An address to listen on, for all the portals and exports that it covers. */
struct config_endpoint {
    struct address address;
    unsigned uses;
    bool has_rdma_mode; /* otherwise --rdma decides */
    enum rdma_mode rdma_mode;
    struct place place; /* of one portal or export that it covers */
};

struct config {
    struct place place;
    struct setting version, include, memory, metrics;
    struct setting private_disks, private_exports;
    struct config_disk *disks;
    struct config_target *targets, *subsystems;
    struct config_export *exports;
    size_t disks_count, targets_count, subsystems_count, exports_count;
    struct config_authentication *discovery;
    struct config_nfs *nfs;

    struct arena *arena; /* holds all of this */
    struct config_endpoint *endpoints;
    size_t endpoint_count;
    uint64_t memory_bytes;          /* 0 for the default */
    struct address metrics_address; /* if `metrics` is set */
    uint16_t nfs_port, nfs_rdma_port;
    unsigned private_uses; /* endpoints with these admit only the server's own user and root */
    size_t withheld_count; /* of its secrets */
    struct place withheld_place; /* of the last of those */
    struct setting_set disk_names;
    const struct outline **outlines; /* its parsed files, in order of digest */
    size_t outline_count;
    unsigned reference_count;

    /* These are set only in the result of config_merge. */
    struct config *base;
    struct provisions *provisions;
    void (*release_provisions)(struct provisions *provisions);
    const char **problems; /* why some of what commands have provisioned is not being served */
    size_t problem_count;
};

/* An empty configuration, or NULL without memory. */
struct config *config_create(void);
/* Drops a reference, and frees it with the last. Only one thread may count its references. */
void config_destroy(struct config *config);
struct config *config_retain(struct config *config);

/* NULL if there is none. `likely_index` is tried first, and may be any number. */
const struct config_disk *config_find_disk(const struct config *config, const char *name,
                                           size_t likely_index);
