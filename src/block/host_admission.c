/* Admits a connection by the catalog's rules: at its login, and again after each change of
 * configuration. */
#include "block/host.h"

static const char *find_rule(const struct host_connection *connection, struct host_access *access) {
    const char *refusal = NULL;
    access->rule = catalog_admit(access->target, access->portal, connection->name,
                                 &connection->remote, connection->cannot_authenticate, &refusal);
    return refusal;
}

const char *host_admit(struct host_connection *connection) {
    return find_rule(connection, &connection->access);
}

/* Reservations and the host's own record of its paths name the target port, so a connection cannot
 * outlive a change of that port's identity. */
static bool find_same_port(const struct host_connection *connection, struct host_access *next) {
    const struct host_access *current = &connection->access;
    next->target = catalog_find_target(connection->table->catalog, current->target->name);
    if (!next->target)
        return false;
    next->portal = catalog_find_portal(next->target, &connection->local, connection->protocol);
    return next->portal && next->portal->relative_port == current->portal->relative_port &&
           connection->operations->is_same_port(current, next);
}

const char *host_readmit(struct host_connection *connection) {
    struct host_access next;
    if (!find_same_port(connection, &next))
        return "its target or portal was removed or renumbered";
    const char *refusal = find_rule(connection, &next);
    if (!refusal && connection->operations->recheck_account)
        refusal = connection->operations->recheck_account(connection, next.rule);
    if (refusal)
        return refusal;
    /* Other shards read the target's name when a host logs in. */
    pthread_mutex_lock(&connection->table->lock);
    connection->access = next;
    pthread_mutex_unlock(&connection->table->lock);
    return NULL;
}
