/* What the server asks of a connection from outside: who it is, and whether a new catalog still
 * admits it. */
#include "srp/target/connection.h"

void srp_service_set_catalog(struct srp_service *service, const struct catalog *catalog) {
    service->catalog = catalog;
}

bool srp_connection_describe(const struct peer *peer, struct peer_report *report) {
    const struct srp_connection *connection = container_of(peer, struct srp_connection, peer);
    if (connection->is_closing || !connection->channel)
        return false;
    *report = (struct peer_report){
        .protocol = "srp",
        .scsi_protocol = PROTOCOL_SRP,
        .host_name = connection->host_name,
        .target_name = connection->target->name,
        .local = channel_pair(connection->channel)->local,
        .remote = connection->remote,
        .command_count = connection->command_count,
        .session = connection->session,
        .channel = connection->channel,
    };
    return true;
}

/* Returns NULL, or why the host may not stay. */
static const char *rebind(struct srp_connection *connection, const struct catalog *catalog) {
    const char *refusal = "its target or portal was removed or renumbered";
    const struct catalog_target *target = catalog_find_target(catalog, connection->target->name);
    if (!target || target->guid != connection->target->guid)
        return refusal;
    const struct catalog_portal *portal =
        catalog_find_portal(target, &channel_pair(connection->channel)->local, PROTOCOL_SRP);
    if (!portal || portal->relative_port != connection->portal->relative_port)
        return refusal;
    const struct host_rule *rule =
        catalog_admit(target, portal, connection->host_name, &connection->remote,
                      scsi_cannot_authenticate(PROTOCOL_SRP), &refusal);
    if (!rule)
        return refusal;
    /* Other shards compare these when a host logs in. */
    pthread_mutex_lock(&connection->service->lock);
    connection->target = target;
    connection->portal = portal;
    pthread_mutex_unlock(&connection->service->lock);
    connection->rule = rule;
    return NULL;
}

bool srp_connection_reconsider(struct peer *peer) {
    struct srp_connection *connection = container_of(peer, struct srp_connection, peer);
    if (connection->is_closing || !connection->channel)
        return false;
    const char *refusal = rebind(connection, connection->service->catalog);
    if (!refusal && connection->session)
        refusal = block_session_check_map(connection->session, &connection->rule->map);
    if (refusal) {
        srp_connection_close(connection, refusal);
        return false;
    }
    return !connection->session || block_session_remap(connection->session, connection->target,
                                                       connection->portal, &connection->rule->map);
}
