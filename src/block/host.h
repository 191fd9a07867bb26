/* Hosts and their connections, for every block protocol.
 *
 * A protocol's target has one host table, which all shards use. A host is in it, by name, for as
 * long as it has a connection. The connections between one port of the host and one port of a
 * target form a nexus.
 *
 * A host that reconnects sends its unanswered writes again, and an old copy of a write must not
 * land after the new one. So a login that replaces a nexus evicts the older connections, and no
 * connection takes a command until every evicted one before it in its nexus has left the table. A
 * connection leaves only when none of its writes can still reach a disk, or land after a newer one.
 *
 * Every function that takes a connection, and every callback, runs on that connection's shard.
 */
#pragma once

#include "base/event/shard.h"
#include "block/registrant.h"
#include "block/session.h"

#include <pthread.h>

struct host_table {
    const struct catalog *_Atomic catalog; /* the newest; any thread may read or replace it */
    pthread_mutex_t lock;
    struct list hosts;
};

void host_table_init(struct host_table *table, const struct catalog *catalog);
void host_table_destroy(struct host_table *table); /* once every connection has left */

/* What a host's connections have in common. The table's lock guards it. */
struct block_host {
    struct list_node node;
    struct list connections; /* oldest first */
    char name[NAME_BYTES_MAX];
};

/* The entries of a catalog through which a connection reaches its disks. */
struct host_access {
    const struct catalog_target *target;
    const struct catalog_portal *portal;
    const struct host_rule *rule;
};

struct host_connection;

struct host_operations {
    /* The connections that this one had to wait for have left, so it may take commands. It may have
     * begun to close in the meantime. */
    void (*resume)(struct host_connection *connection);
    /* The last call, which host_leave leads to. The protocol may free the connection. */
    void (*left)(struct host_connection *connection);

    /* Whether a host would take the target and portal of `next` for the port that it logged in to.
     * Their relative ports are already known to be equal. */
    bool (*is_same_port)(const struct host_access *current, const struct host_access *next);
    /* Checks the way in which the host authenticated itself against a new rule. Returns NULL, or
     * why it must log in again. NULL for a protocol that has no authentication. */
    const char *(*recheck_account)(struct host_connection *connection,
                                   const struct host_rule *rule);
};

/* A protocol embeds this in its own connection, zeroed. */
struct host_connection {
    /* The protocol sets these when it accepts the connection. */
    const struct host_operations *operations;
    struct host_table *table;
    struct loop *loop;
    struct peer *peer;               /* an eviction closes it */
    unsigned protocol;               /* its bit in a portal's `protocols` */
    const char *cannot_authenticate; /* see catalog_admit */
    struct address local, remote;

    /* It sets these during the login, before it joins. From then on other shards read them, and
     * only host_readmit may change `access`. */
    char name[NAME_BYTES_MAX];
    uint8_t port_id[REGISTRANT_ID_BYTES]; /* the host's port, padded with zeros */
    uint16_t target_port;                 /* in the protocol's own numbering */
    struct host_access access;

    /* The protocol sets this once it has offered the host a queue depth. host_join_nexus starts it
     * at the most that the nexus's other connections have. */
    _Atomic uint32_t queue_depth;

    /* The rest belongs to host.c, and the table's lock guards it. */
    struct block_host *host; /* from joining until leaving */
    struct list_node node;
    const char *eviction_reason; /* NULL unless it was evicted */
    bool is_waiting;
    struct message eviction, resumption;
    unsigned posted_count; /* of those two messages: how many are on their way */
};

/* ---- Admission ---- */

/* Finds the rule that admits the host at `access.target` and `access.portal`, and sets
 * `access.rule`. Returns NULL, or why the host is refused. */
const char *host_admit(struct host_connection *connection);

/* Moves an admitted connection to the table's newest catalog. Returns NULL, or why the connection
 * must end, in which case `access` still points into the older catalog. */
const char *host_readmit(struct host_connection *connection);

/* Does host_readmit, and gives the connection's session its new map, or closes the connection.
 * `session` is NULL until the login has opened one. It returns as a peer's `reconfigure` does. */
bool host_reconfigure(struct host_connection *connection, struct block_session *session);

/* ---- Joining and leaving ---- */

enum host_join_status {
    HOST_JOINED,
    HOST_MUST_WAIT, /* joined, and `resume` follows unless it is evicted or leaves first */
    HOST_NEXUS_IS_FULL,
    HOST_OUT_OF_MEMORY,
};

/* Adds an admitted connection to its nexus, and evicts the connections that were there.
 * `other_count` is set to how many of them had not been evicted before. */
enum host_join_status host_replace_nexus(struct host_connection *connection, unsigned *other_count);

/* Adds it beside the others, unless there are `connections_max` that have not been evicted. */
enum host_join_status host_join_nexus(struct host_connection *connection, unsigned connections_max,
                                      unsigned *other_count);

/* Evicts a connection that has joined and has not left, from any thread. `reason` must last. */
void host_evict(struct host_connection *connection, const char *reason);
bool host_is_evicted(const struct host_connection *connection);

/* Evicts every other connection to the same target, whichever host it belongs to. `reason` must
 * last until they have left. */
void host_evict_others(struct host_connection *connection, const char *reason);

/* Call it once, whether or not the connection ever joined, when its session has closed or has at
 * least aborted its tasks, which makes newer writes wait for those in a store. `left` follows: at
 * once, or after a message from another shard that is still on its way. */
void host_leave(struct host_connection *connection);
