/* What the server asks of a connection from outside: who it is, and whether a new catalog still
 * admits it. */
#include "iscsi/target/connection.h"

#include <string.h>

void iscsi_service_set_catalog(struct iscsi_service *service, const struct catalog *catalog) {
    service->catalog = catalog;
}

bool iscsi_connection_describe(const struct peer *peer, struct peer_report *report) {
    struct iscsi_connection *connection = container_of(peer, struct iscsi_connection, peer);
    const struct iscsi_mover *mover = connection->mover;
    if (!connection->logged_in || connection->phase != PHASE_FULL_FEATURE)
        return false;
    *report = (struct peer_report){
        .protocol = mover->protocol == PROTOCOL_ISER ? "iser" : "iscsi",
        .scsi_protocol = mover->protocol,
        .host_name = connection->host_name,
        .target_name = connection->target ? connection->target->name : NULL,
        .local = connection->local,
        .remote = connection->remote,
        .command_count = connection->command_count,
        .session = connection->session,
        .channel = mover->channel ? mover->channel(connection) : NULL,
    };
    return true;
}

/* A host that has proved its user stays while that user is accepted, so a secret can be changed
 * under it. Returns NULL, or why it must log in again. */
static const char *rebind_accounts(struct iscsi_login *login, const struct catalog_account *account,
                                   const struct catalog_account *mutual_account) {
    if (login->authentication == AUTH_DONE && account->secret) {
        const char *user = login->account->user;
        bool is_optional = account->is_optional;
        while (account && (!user || strcmp(account->user, user) != 0))
            account = account->next;
        if (!account && is_optional)
            account = &iscsi_no_chap_account;
        if (!account)
            return "it must now log in with another CHAP account";
    } else if (login->authentication != AUTH_DONE && !account->secret != !login->account->secret) {
        return "its CHAP settings changed while it logged in";
    }
    login->account = account;
    login->mutual_account = mutual_account;
    return NULL;
}

static const char *rebind(struct iscsi_connection *connection, const struct catalog *catalog) {
    enum scsi_protocol protocol = connection->mover->protocol;
    if (connection->is_discovery)
        return rebind_accounts(&connection->login, &catalog->discovery_account,
                               &catalog->discovery_mutual_account);
    const char *refusal = "its target or portal was removed or renumbered";
    const struct catalog_target *target = catalog_find_target(catalog, connection->target->name);
    const struct catalog_portal *portal =
        target ? catalog_find_portal(target, &connection->local, protocol) : NULL;
    if (!portal || portal->tag != connection->portal->tag ||
        portal->relative_port != connection->portal->relative_port)
        return refusal;
    const struct host_rule *rule =
        catalog_admit(target, portal, connection->host_name, &connection->remote, NULL, &refusal);
    if (!rule ||
        (refusal = rebind_accounts(&connection->login, &rule->account, &rule->mutual_account)))
        return refusal;
    /* Other shards compare these when a host logs in. */
    pthread_mutex_lock(&connection->service->lock);
    connection->target = target;
    connection->portal = portal;
    pthread_mutex_unlock(&connection->service->lock);
    connection->rule = rule;
    return NULL;
}

bool iscsi_connection_reconfigure(struct peer *peer) {
    struct iscsi_connection *connection = container_of(peer, struct iscsi_connection, peer);
    if (connection->phase == PHASE_LOGGING_OUT || connection->phase == PHASE_CLOSING)
        return false;
    if (!connection->login.account)
        return true; /* it has not said yet what it wants */
    const char *refusal = rebind(connection, connection->service->catalog);
    if (!refusal && connection->session)
        refusal = block_session_check_map(connection->session, &connection->rule->map);
    if (refusal) {
        iscsi_connection_close(connection, refusal);
        return false;
    }
    return !connection->session || block_session_remap(connection->session, connection->target,
                                                       connection->portal, &connection->rule->map);
}
