/* The catalog says which disks are served, at which addresses, and to which hosts.
 *
 * The server builds a catalog and never changes it: a new configuration gets a new one. Every
 * protocol admits hosts through these functions, so that all follow the same rules. A protocol is
 * only a bit here, and the front ends define the bits. */
#pragma once

#include "base/net/address.h"

enum { NAME_BYTES_MAX = 224 }; /* of a host's or a target's name, with its terminator */

struct block_disk;

struct disk_mapping {
    uint16_t number; /* by which the host addresses the disk */
    bool read_only;
    struct block_disk *disk;
};

/* The disks that a host sees. */
struct disk_map {
    struct disk_mapping *entries; /* in order of number */
    size_t count;
};

const struct disk_mapping *disk_map_find(const struct disk_map *map, uint16_t number); /* or NULL */

/* The name and secret with which one end of a connection authenticates itself. */
struct catalog_account {
    const char *user, *secret;          /* both NULL for none */
    const struct catalog_account *next; /* another that is accepted in its place */
    bool is_optional;                   /* of the first: a host may also skip authentication */
};

/* An address at which a target is served. */
struct catalog_portal {
    struct address address;
    unsigned protocols;     /* one bit for each */
    uint16_t tag;           /* names a group of portals, to which a rule can be confined */
    uint16_t relative_port; /* numbers the target port that the portal belongs to */
    uint16_t port_group;    /* all ports of a group have the same access state */
};

/* Admits some hosts to a target, and says which disks they see. */
struct host_rule {
    const char **names; /* "*" is anyone */
    size_t name_count;
    struct network *networks; /* none means anywhere */
    size_t network_count;
    const uint16_t *tags; /* of the portals at which the rule applies; none means all */
    size_t tag_count;
    struct catalog_account account;        /* the host's */
    struct catalog_account mutual_account; /* the target's, for a host that challenges it */
    struct disk_map map;
};

bool host_rule_has_name(const struct host_rule *rule, const char *name); /* "*" is only itself */
bool host_rule_has_portal(const struct host_rule *rule, const struct catalog_portal *portal);
/* Whether `rule` admits every address that `other` does. */
bool host_rule_covers_networks(const struct host_rule *rule, const struct host_rule *other);

struct catalog_target {
    const char *name;
    uint64_t guid;        /* for protocols whose hosts choose a target by number */
    const void *settings; /* for a protocol that has more to say of a target; otherwise NULL */
    struct catalog_portal *portals;
    size_t portal_count;
    struct host_rule *rules;
    size_t rule_count;
};

struct catalog {
    struct catalog_target *targets;
    size_t target_count;
    struct catalog_account discovery_account, discovery_mutual_account;
};

/* Returns NULL if there is none. Names compare without regard to letter case. */
const struct catalog_target *catalog_find_target(const struct catalog *catalog, const char *name);

/* The portal that serves `protocol` at an address, or NULL. An exact address beats a wildcard. */
const struct catalog_portal *catalog_find_portal(const struct catalog_target *target,
                                                 const struct address *local, unsigned protocol);

/* The address at which a host that has reached `local` can reach the portal. False if there is
 * none: the portal lacks its address family, or is on loopback while the host is not. */
bool catalog_portal_address(const struct catalog_portal *portal, const struct address *local,
                            struct address *address);

/* Returns the rule that admits a host, or NULL with `refusal` saying why not. A rule that names the
 * host beats "*", even if that rule then refuses it.
 *
 * `cannot_authenticate` is NULL if the host's protocol has authentication. Otherwise a rule with an
 * account does not admit the host, and this text is the refusal. */
const struct host_rule *catalog_admit(const struct catalog_target *target,
                                      const struct catalog_portal *portal, const char *host_name,
                                      const struct address *remote, const char *cannot_authenticate,
                                      const char **refusal);

/* Whether the rule's hosts may write every disk of the target, and so disturb any host of it. */
bool host_rule_writes_all(const struct catalog_target *target, const struct host_rule *rule);
