/* The host table: which connections each host has, and which of them wait for which. */
#include "block/host.h"

#include "base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void host_table_init(struct host_table *table, const struct catalog *catalog) {
    table->catalog = catalog;
    pthread_mutex_init(&table->lock, NULL);
    list_init(&table->hosts);
}

void host_table_destroy(struct host_table *table) {
    pthread_mutex_destroy(&table->lock);
}

static struct host_connection *connection_at(struct list_node *node) {
    return container_of(node, struct host_connection, node);
}

/* ---- Messages, as they reach a connection's shard ---- */

/* False if the connection left while the message was on its way. It may then have been freed. */
static bool accept_message(struct host_connection *connection) {
    pthread_mutex_lock(&connection->table->lock);
    bool was_last = --connection->posted_count == 0;
    pthread_mutex_unlock(&connection->table->lock);
    if (connection->host)
        return true;
    if (was_last)
        connection->operations->left(connection);
    return false;
}

static void deliver_eviction(struct message *message) {
    struct host_connection *connection = container_of(message, struct host_connection, eviction);
    if (accept_message(connection))
        connection->peer->close(connection->peer, connection->eviction_reason);
}

static void deliver_resumption(struct message *message) {
    struct host_connection *connection = container_of(message, struct host_connection, resumption);
    if (accept_message(connection))
        connection->operations->resume(connection);
}

/* ---- With the table's lock held ---- */

static void evict(struct host_connection *connection, const char *reason) {
    if (connection->eviction_reason)
        return;
    connection->eviction_reason = reason;
    connection->is_waiting = false;
    connection->posted_count++;
    connection->eviction.deliver = deliver_eviction;
    loop_post(connection->loop, &connection->eviction);
}

static void resume(struct host_connection *connection) {
    connection->is_waiting = false;
    connection->posted_count++;
    connection->resumption.deliver = deliver_resumption;
    loop_post(connection->loop, &connection->resumption);
}

/* Targets compare by name, because the two connections may point into different catalogs. */
static bool is_same_target(const struct host_connection *a, const struct host_connection *b) {
    return strcasecmp(a->access.target->name, b->access.target->name) == 0;
}

/* For two connections of one host. */
static bool is_same_nexus(const struct host_connection *a, const struct host_connection *b) {
    return a->target_port == b->target_port &&
           memcmp(a->port_id, b->port_id, sizeof a->port_id) == 0 && is_same_target(a, b);
}

/* Returns NULL without memory. */
static struct block_host *find_or_add_host(struct host_table *table, const char *name) {
    list_each (node, &table->hosts) {
        struct block_host *host = container_of(node, struct block_host, node);
        if (strcasecmp(host->name, name) == 0)
            return host;
    }
    struct block_host *host = calloc(1, sizeof *host);
    if (!host)
        return NULL;
    text_copy(host->name, sizeof host->name, name);
    list_init(&host->connections);
    list_append(&table->hosts, &host->node);
    return host;
}

static void free_host_if_unused(struct block_host *host) {
    if (!list_is_empty(&host->connections))
        return;
    list_remove(&host->node);
    free(host);
}

static enum host_join_status add_connection(struct block_host *host,
                                            struct host_connection *connection, bool replaces,
                                            unsigned connections_max, unsigned *other_count) {
    bool must_wait = false;
    list_each (node, &host->connections) {
        struct host_connection *older = connection_at(node);
        if (!is_same_nexus(older, connection))
            continue;
        if (!older->eviction_reason)
            ++*other_count;
        if (replaces)
            evict(older, "a new login replaced it");
        if (older->eviction_reason)
            must_wait = true;
        else
            connection->queue_depth = max32(connection->queue_depth, older->queue_depth);
    }
    if (*other_count >= connections_max) {
        free_host_if_unused(host);
        return HOST_NEXUS_IS_FULL;
    }
    connection->host = host;
    connection->is_waiting = must_wait;
    list_append(&host->connections, &connection->node);
    return must_wait ? HOST_MUST_WAIT : HOST_JOINED;
}

/* Resumes the connections of the nexus that no evicted one precedes any longer. */
static void resume_successors(struct block_host *host, const struct host_connection *removed) {
    list_each (node, &host->connections) {
        struct host_connection *other = connection_at(node);
        if (!is_same_nexus(other, removed))
            continue;
        if (other->eviction_reason)
            return;
        if (other->is_waiting)
            resume(other);
    }
}

static void remove_connection(struct host_connection *connection) {
    struct block_host *host = connection->host;
    connection->host = NULL;
    list_remove(&connection->node);
    if (connection->eviction_reason)
        resume_successors(host, connection);
    free_host_if_unused(host);
}

/* ---- Joining and leaving ---- */

static enum host_join_status join(struct host_connection *connection, bool replaces,
                                  unsigned connections_max, unsigned *other_count) {
    struct host_table *table = connection->table;
    enum host_join_status status = HOST_OUT_OF_MEMORY;
    *other_count = 0;
    pthread_mutex_lock(&table->lock);
    struct block_host *host = find_or_add_host(table, connection->name);
    if (host)
        status = add_connection(host, connection, replaces, connections_max, other_count);
    pthread_mutex_unlock(&table->lock);
    return status;
}

enum host_join_status host_replace_nexus(struct host_connection *connection,
                                         unsigned *other_count) {
    return join(connection, true, UINT_MAX, other_count);
}

enum host_join_status host_join_nexus(struct host_connection *connection, unsigned connections_max,
                                      unsigned *other_count) {
    return join(connection, false, connections_max, other_count);
}

void host_evict(struct host_connection *connection, const char *reason) {
    pthread_mutex_lock(&connection->table->lock);
    evict(connection, reason);
    pthread_mutex_unlock(&connection->table->lock);
}

bool host_is_evicted(const struct host_connection *connection) {
    pthread_mutex_lock(&connection->table->lock);
    bool is_evicted = connection->eviction_reason != NULL;
    pthread_mutex_unlock(&connection->table->lock);
    return is_evicted;
}

void host_evict_others(struct host_connection *connection, const char *reason) {
    struct host_table *table = connection->table;
    pthread_mutex_lock(&table->lock);
    list_each (host_node, &table->hosts) {
        list_each (node, &container_of(host_node, struct block_host, node)->connections) {
            struct host_connection *other = connection_at(node);
            if (other != connection && is_same_target(other, connection))
                evict(other, reason);
        }
    }
    pthread_mutex_unlock(&table->lock);
}

void host_leave(struct host_connection *connection) {
    pthread_mutex_lock(&connection->table->lock);
    if (connection->host)
        remove_connection(connection);
    bool awaits_message = connection->posted_count > 0;
    pthread_mutex_unlock(&connection->table->lock);
    if (!awaits_message)
        connection->operations->left(connection);
}
