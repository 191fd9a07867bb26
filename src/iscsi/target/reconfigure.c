/* What the server asks of a connection from outside: who it is, and whether a new catalog still
 * admits it. */
#include "iscsi/target/connection.h"

#include "scsi/reconfigure.h"

#include <string.h>

bool iscsi_connection_describe(const struct peer *peer, struct peer_report *report) {
    struct iscsi_connection *connection = container_of(peer, struct iscsi_connection, peer);
    const struct iscsi_mover *mover = connection->mover;
    if (!connection->logged_in || connection->phase != PHASE_FULL_FEATURE)
        return false;
    *report = (struct peer_report){
        .protocol = mover->protocol == PROTOCOL_ISER ? "iser" : "iscsi",
        .scsi_protocol = mover->protocol,
        .host_name = connection->host.name,
        .target_name = connection->host.access.target ? connection->host.access.target->name : NULL,
        .local = connection->host.local,
        .remote = connection->host.remote,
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

const char *iscsi_recheck_account(struct host_connection *host, const struct host_rule *rule) {
    return rebind_accounts(&iscsi_connection_of(host)->login, &rule->account,
                           &rule->mutual_account);
}

bool iscsi_is_same_port(const struct host_access *current, const struct host_access *next) {
    return current->portal->tag == next->portal->tag;
}

static bool reconfigure_discovery(struct iscsi_connection *connection) {
    const struct catalog *catalog = connection->service->hosts.catalog;
    const char *refusal = rebind_accounts(&connection->login, &catalog->discovery_account,
                                          &catalog->discovery_mutual_account);
    if (refusal)
        iscsi_connection_close(connection, refusal);
    return !refusal;
}

bool iscsi_connection_reconfigure(struct peer *peer) {
    struct iscsi_connection *connection = container_of(peer, struct iscsi_connection, peer);
    if (connection->phase == PHASE_LOGGING_OUT || connection->phase == PHASE_CLOSING)
        return false;
    if (!connection->login.account)
        return true; /* it has not said yet what it wants */
    if (connection->is_discovery)
        return reconfigure_discovery(connection);
    return scsi_reconfigure_connection(&connection->host, connection->session);
}
