/* The sessions of all shards, for reinstatement (RFC 7143 section 6.3.5).
 *
 * A login with the name and ISID of a live session ends that session, and is answered only when the
 * old one can no longer write to a disk. Logins that pile up form a chain, each waiting for the one
 * before it. */
#include "iscsi/target/connection.h"

#include <stdlib.h>
#include <strings.h>

struct iscsi_service *iscsi_service_create(struct block_server *server,
                                           const struct catalog *catalog, struct error *error) {
    struct iscsi_service *service = calloc(1, sizeof *service);
    if (!service) {
        fail_errno(error, "cannot start the iSCSI target");
        return NULL;
    }
    service->server = server;
    service->catalog = catalog;
    pthread_mutex_init(&service->lock, NULL);
    list_init(&service->sessions);
    return service;
}

void iscsi_service_destroy(struct iscsi_service *service) {
    if (service)
        pthread_mutex_destroy(&service->lock);
    free(service);
}

uint16_t iscsi_service_next_tsih(struct iscsi_service *service) {
    pthread_mutex_lock(&service->lock);
    service->last_tsih = (uint16_t)(service->last_tsih % UINT16_MAX + 1);
    uint16_t tsih = service->last_tsih;
    pthread_mutex_unlock(&service->lock);
    return tsih;
}

static void deliver_eviction(struct message *message) {
    struct iscsi_connection *connection =
        container_of(message, struct iscsi_connection, listing.evict);
    pthread_mutex_lock(&connection->service->lock);
    const char *reason = connection->listing.eviction_reason;
    connection->listing.evict_is_posted = false;
    pthread_mutex_unlock(&connection->service->lock);
    iscsi_connection_close(connection, reason);
    connection_reap_soon(connection);
}

/* With the lock held. */
static void evict(struct iscsi_connection *connection, const char *reason) {
    struct listing *listing = &connection->listing;
    if (listing->evict_is_posted)
        return;
    listing->evict_is_posted = true;
    listing->eviction_reason = reason;
    listing->evict.deliver = deliver_eviction;
    loop_post(connection->shard->loop, &listing->evict);
}

static void deliver_resumption(struct message *message) {
    struct iscsi_connection *connection =
        container_of(message, struct iscsi_connection, listing.resume);
    connection->listing.awaits_resume = false;
    if (connection->phase == PHASE_REINSTATING)
        iscsi_login_complete(connection);
    connection_reap_soon(connection);
}

/* By name, because the two may point into different catalogs. */
static bool is_same_target(const struct iscsi_connection *a, const struct iscsi_connection *b) {
    return strcasecmp(a->target->name, b->target->name) == 0;
}

static bool is_same_session(const struct iscsi_connection *a, const struct iscsi_connection *b) {
    return is_same_target(a, b) && a->portal->tag == b->portal->tag &&
           memcmp(a->isid, b->isid, sizeof a->isid) == 0 &&
           strcasecmp(a->host_name, b->host_name) == 0;
}

bool sessions_claim(struct iscsi_connection *connection) {
    struct iscsi_service *service = connection->service;
    pthread_mutex_lock(&service->lock);
    list_each (node, &service->sessions) {
        struct iscsi_connection *older = container_of(node, struct iscsi_connection, listing.node);
        if (!older->listing.successor && is_same_session(older, connection)) {
            older->listing.successor = connection;
            connection->listing.awaits_resume = true;
            connection->listing.resume.deliver = deliver_resumption;
            evict(older, "a new login replaced it");
            break;
        }
    }
    list_append(&service->sessions, &connection->listing.node);
    pthread_mutex_unlock(&service->lock);
    return !connection->listing.awaits_resume;
}

bool sessions_leave(struct iscsi_connection *connection) {
    struct listing *listing = &connection->listing;
    pthread_mutex_lock(&connection->service->lock);
    bool may_leave = !listing->awaits_resume && !listing->evict_is_posted;
    if (may_leave) {
        list_remove(&listing->node);
        if (listing->successor)
            loop_post(listing->successor->shard->loop, &listing->successor->listing.resume);
    }
    pthread_mutex_unlock(&connection->service->lock);
    return may_leave;
}

void sessions_evict_others(struct iscsi_connection *connection, const char *reason) {
    pthread_mutex_lock(&connection->service->lock);
    list_each (node, &connection->service->sessions) {
        struct iscsi_connection *other = container_of(node, struct iscsi_connection, listing.node);
        if (other != connection && is_same_target(other, connection))
            evict(other, reason);
    }
    pthread_mutex_unlock(&connection->service->lock);
}
