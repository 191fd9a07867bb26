/* The connections of all shards, for logins that replace a host's older channels.
 *
 * A host that reconnects sends its unanswered writes again, and an old copy must not land after
 * them. So a connection takes no command while an evicted one of its nexus is still listed. */
#include "srp/target/connection.h"

#include <stdlib.h>

struct srp_service *srp_service_create(struct block_server *server, const struct catalog *catalog,
                                       struct error *error) {
    struct srp_service *service = calloc(1, sizeof *service);
    if (!service) {
        fail_errno(error, "cannot start the SRP target");
        return NULL;
    }
    service->server = server;
    service->catalog = catalog;
    pthread_mutex_init(&service->lock, NULL);
    list_init(&service->connections);
    return service;
}

void srp_service_destroy(struct srp_service *service) {
    if (service)
        pthread_mutex_destroy(&service->lock);
    free(service);
}

/* The node's connection, or NULL if that is of another nexus. */
static struct srp_connection *sibling(const struct srp_connection *connection,
                                      struct list_node *node) {
    struct srp_connection *other = container_of(node, struct srp_connection, listing.node);
    bool is_same = !strcasecmp(other->target->name, connection->target->name) &&
                   other->portal->relative_port == connection->portal->relative_port &&
                   !memcmp(other->host_port_id, connection->host_port_id, SRP_PORT_ID_BYTES) &&
                   !strcmp(other->host_name, connection->host_name);
    return is_same ? other : NULL;
}

static void note_delivery(struct srp_connection *connection, bool *is_posted) {
    pthread_mutex_lock(&connection->service->lock);
    *is_posted = false;
    pthread_mutex_unlock(&connection->service->lock);
    srp_connection_reap_soon(connection);
}

static void deliver_eviction(struct message *message) {
    struct srp_connection *connection = container_of(message, struct srp_connection, listing.evict);
    note_delivery(connection, &connection->listing.evict_is_posted);
    srp_connection_close(connection, "a new login replaced it");
}

static void deliver_resumption(struct message *message) {
    struct srp_connection *connection =
        container_of(message, struct srp_connection, listing.resume);
    note_delivery(connection, &connection->listing.resume_is_posted);
    srp_connection_open_session(connection);
}

static void evict(struct srp_connection *connection) {
    struct srp_listing *listing = &connection->listing;
    listing->is_evicted = listing->evict_is_posted = true;
    listing->evict.deliver = deliver_eviction;
    loop_post(connection->shard->loop, &listing->evict);
}

static void resume(struct srp_connection *connection) {
    struct srp_listing *listing = &connection->listing;
    listing->is_waiting = false;
    listing->resume_is_posted = true;
    listing->resume.deliver = deliver_resumption;
    loop_post(connection->shard->loop, &listing->resume);
}

bool srp_nexus_join(struct srp_connection *connection, bool is_only_channel,
                    struct srp_admission *admission) {
    struct srp_service *service = connection->service;
    unsigned live_count = 0;
    *admission = (struct srp_admission){0};
    pthread_mutex_lock(&service->lock);
    list_each (node, &service->connections) {
        struct srp_connection *older = sibling(connection, node);
        if (!older)
            continue;
        live_count += !older->listing.is_evicted;
        if (is_only_channel && !older->listing.is_evicted)
            evict(older);
        admission->must_wait |= older->listing.is_evicted;
    }
    bool has_room = is_only_channel || live_count < SRP_NEXUS_CHANNELS_MAX;
    connection->listing.is_waiting = admission->must_wait;
    if (has_room)
        list_append(&service->connections, &connection->listing.node);
    pthread_mutex_unlock(&service->lock);
    if (live_count)
        admission->others = is_only_channel ? SRP_OTHERS_ENDED : SRP_OTHERS_KEPT;
    return has_room;
}

/* A login evicts all that are older than it, so the evicted come first in their nexus. */
static void resume_successors(const struct srp_connection *connection) {
    list_each (node, &connection->service->connections) {
        struct srp_connection *other = sibling(connection, node);
        if (other && other->listing.is_evicted)
            return;
        if (other && other->listing.is_waiting)
            resume(other);
    }
}

bool srp_nexus_leave(struct srp_connection *connection) {
    struct srp_listing *listing = &connection->listing;
    pthread_mutex_lock(&connection->service->lock);
    bool may_leave = !listing->evict_is_posted && !listing->resume_is_posted;
    if (may_leave)
        list_remove(&listing->node);
    if (may_leave && listing->is_evicted)
        resume_successors(connection);
    pthread_mutex_unlock(&connection->service->lock);
    return may_leave;
}
