/* What is served, where, and to whom. The server builds a catalog; it does not change, and it
 * outlives every connection. Every transport asks these functions, so that all give one answer. */
#pragma once

#include "base/address.h"

enum { SCSI_NAME_BYTES_MAX = 224, SCSI_LUN_MAX = 16383 }; /* a name's size counts its terminator */
enum scsi_protocol { PROTOCOL_ISCSI = 1, PROTOCOL_ISER = 2, PROTOCOL_SRP = 4 };

struct scsi_disk;

struct scsi_lun {
    uint16_t number;
    bool read_only;
    struct scsi_disk *disk;
};

struct scsi_lun_map {
    struct scsi_lun *luns; /* in order of number */
    size_t count;
};

const struct scsi_lun *lun_map_find(const struct scsi_lun_map *map, uint16_t number); /* or NULL */

struct chap_account {
    const char *user, *secret;       /* both NULL for none */
    const struct chap_account *next; /* another that is accepted in its place */
    bool is_optional;                /* of the first: a host may also log in without CHAP */
};

struct scsi_portal {
    struct address address;
    unsigned protocols;
    uint16_t tag;           /* iSCSI's portal group */
    uint16_t relative_port; /* of the SCSI target port that it belongs to */
    uint16_t port_group;    /* ALUA */
};

struct scsi_host_rule {
    const char **names; /* "*" is anyone; an SRP host is "ib." and 32 hex digits */
    size_t name_count;
    struct network *networks; /* none means anywhere */
    size_t network_count;
    const uint16_t *tags; /* the portal groups in which the rule exists; none means all */
    size_t tag_count;
    struct chap_account chap, mutual_chap;
    struct scsi_lun_map luns;
};

struct scsi_target {
    const char *name;
    uint64_t srp_guid;
    struct scsi_portal *portals;
    size_t portal_count;
    struct scsi_host_rule *rules;
    size_t rule_count;
};

struct scsi_catalog {
    struct scsi_target *targets;
    size_t target_count;
    struct chap_account discovery_chap, discovery_mutual_chap;
};

/* Names compare without regard to letter case. Each returns NULL if there is none. */
const struct scsi_target *scsi_find_target(const struct scsi_catalog *catalog, const char *name);
const struct scsi_portal *scsi_find_portal(const struct scsi_target *target,
                                           const struct address *local,
                                           enum scsi_protocol protocol);

/* The rule that admits a host, or NULL with `refusal` saying why not. An exact name beats "*",
 * even when its networks then refuse. A rule with CHAP never admits SRP. */
const struct scsi_host_rule *scsi_admit(const struct scsi_target *target,
                                        const struct scsi_portal *portal, const char *host_name,
                                        const struct address *remote, enum scsi_protocol protocol,
                                        const char **refusal);

/* Whether the rule's hosts may write every disk of the target, and so disturb any host of it. */
bool scsi_rule_writes_all(const struct scsi_target *target, const struct scsi_host_rule *rule);
