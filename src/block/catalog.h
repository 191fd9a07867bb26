/* What is served, where, and to whom. The server builds a catalog; it does not change, and it
 * outlives every connection. Every transport asks these functions, so that all give one answer. */
#pragma once

#include "base/address.h"

enum { NAME_BYTES_MAX = 224, SCSI_LUN_MAX = 16383 }; /* a name's size counts its terminator */
enum scsi_protocol { PROTOCOL_ISCSI = 1, PROTOCOL_ISER = 2, PROTOCOL_SRP = 4 };

struct block_disk;

struct disk_mapping {
    uint16_t number;
    bool read_only;
    struct block_disk *disk;
};

struct disk_map {
    struct disk_mapping *entries; /* in order of number */
    size_t count;
};

const struct disk_mapping *disk_map_find(const struct disk_map *map, uint16_t number); /* or NULL */

struct chap_account {
    const char *user, *secret;       /* both NULL for none */
    const struct chap_account *next; /* another that is accepted in its place */
    bool is_optional;                /* of the first: a host may also log in without CHAP */
};

struct catalog_portal {
    struct address address;
    unsigned protocols;
    uint16_t tag;           /* iSCSI's portal group */
    uint16_t relative_port; /* of the SCSI target port that it belongs to */
    uint16_t port_group;    /* ALUA */
};

struct host_rule {
    const char **names; /* "*" is anyone; an SRP host is "ib." and 32 hex digits */
    size_t name_count;
    struct network *networks; /* none means anywhere */
    size_t network_count;
    const uint16_t *tags; /* the portal groups in which the rule exists; none means all */
    size_t tag_count;
    struct chap_account chap, mutual_chap;
    struct disk_map map;
};

struct catalog_target {
    const char *name;
    uint64_t srp_guid;
    struct catalog_portal *portals;
    size_t portal_count;
    struct host_rule *rules;
    size_t rule_count;
};

struct catalog {
    struct catalog_target *targets;
    size_t target_count;
    struct chap_account discovery_chap, discovery_mutual_chap;
};

/* Names compare without regard to letter case. Each returns NULL if there is none. */
const struct catalog_target *catalog_find_target(const struct catalog *catalog, const char *name);
const struct catalog_portal *catalog_find_portal(const struct catalog_target *target,
                                                 const struct address *local,
                                                 enum scsi_protocol protocol);

/* The rule that admits a host, or NULL with `refusal` saying why not. An exact name beats "*",
 * even when its networks then refuse. A rule with CHAP never admits SRP. */
const struct host_rule *catalog_admit(const struct catalog_target *target,
                                      const struct catalog_portal *portal, const char *host_name,
                                      const struct address *remote, enum scsi_protocol protocol,
                                      const char **refusal);

/* Whether the rule's hosts may write every disk of the target, and so disturb any host of it. */
bool host_rule_writes_all(const struct catalog_target *target, const struct host_rule *rule);
