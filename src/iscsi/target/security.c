/* The security stage of a login: admits the host to the target that it names, and authenticates it
 * with CHAP (RFC 7143 section 12.1.3). */
#include "iscsi/target/connection.h"

#include "base/text.h"

const struct catalog_account iscsi_no_chap_account = {0};

static enum iscsi_login_status identify_target(struct iscsi_connection *connection) {
    struct iscsi_login *login = &connection->login;
    struct host_connection *host = &connection->host;
    struct host_access *access = &host->access;
    const char *name = iscsi_connection_find_key(connection, "TargetName");
    if (!name)
        return login_refusal(login, ISCSI_LOGIN_MISSING_PARAMETER, "it gave no TargetName");
    access->target = catalog_find_target(connection->service->hosts.catalog, name);
    if (!access->target)
        return login_refusal(login, ISCSI_LOGIN_NOT_FOUND, "there is no such target");
    access->portal = catalog_find_portal(access->target, &host->local, host->protocol);
    if (!access->portal)
        return login_refusal(login, ISCSI_LOGIN_NOT_FOUND,
                             "the target has no portal for this address and protocol");
    const char *refusal = host_admit(host);
    if (refusal)
        return login_refusal(login, ISCSI_LOGIN_NOT_AUTHORISED, refusal);
    host->target_port = access->portal->tag;
    login->account = &access->rule->account;
    login->mutual_account = &access->rule->mutual_account;
    keys_add(&connection->text_out, "TargetPortalGroupTag", "%u", access->portal->tag);
    return ISCSI_LOGIN_OK;
}

enum iscsi_login_status iscsi_security_identify(struct iscsi_connection *connection) {
    struct iscsi_login *login = &connection->login;
    const char *name = iscsi_connection_find_key(connection, "InitiatorName"),
               *type = iscsi_connection_find_key(connection, "SessionType");
    if (!name || !*name)
        return login_refusal(login, ISCSI_LOGIN_MISSING_PARAMETER, "it gave no InitiatorName");
    if (!text_copy(connection->host.name, sizeof connection->host.name, name))
        return login_refusal(login, ISCSI_LOGIN_INITIATOR_ERROR,
                             "its name is longer than 223 bytes");
    if (!type || strcmp(type, "Normal") == 0)
        return identify_target(connection);
    if (strcmp(type, "Discovery") != 0)
        return login_refusal(login, ISCSI_LOGIN_UNSUPPORTED_SESSION_TYPE,
                             "its SessionType is unknown");
    connection->is_discovery = true;
    login->account = &connection->service->hosts.catalog->discovery_account;
    login->mutual_account = &connection->service->hosts.catalog->discovery_mutual_account;
    return ISCSI_LOGIN_OK;
}

/* Each step returns NULL, or why the host is refused. */

static const char *choose_method(struct iscsi_connection *connection, bool wants_transit) {
    struct iscsi_login *login = &connection->login;
    static const char *const methods[] = {"None", "CHAP"};
    const char *offer = iscsi_connection_find_key(connection, "AuthMethod");
    if (!offer && !wants_transit && login->stage == ISCSI_STAGE_SECURITY)
        return NULL;
    /* Where CHAP is optional, the host gets the method that it lists first. */
    if (login->account->is_optional &&
        (!offer || keys_choose(offer, methods, array_length(methods)) == 0))
        login->account = &iscsi_no_chap_account;
    bool needs_chap = login->account->secret != NULL;
    const char *method = methods[needs_chap];
    bool offers_method = offer && keys_choose(offer, &method, 1) >= 0;
    if (needs_chap && (!offers_method || login->stage != ISCSI_STAGE_SECURITY))
        return "it must log in with CHAP, and did not offer to";
    if (offer && !offers_method)
        return "it insists on authentication, and no CHAP secret is configured for it";
    if (offer)
        keys_add(&connection->text_out, "AuthMethod", "%s", method);
    login->authentication = needs_chap ? AUTH_AWAITS_ALGORITHM : AUTH_DONE;
    return NULL;
}

static const char *send_challenge(struct iscsi_connection *connection) {
    struct iscsi_login *login = &connection->login;
    const char *offer = iscsi_connection_find_key(connection, "CHAP_A");
    const char *refusal = chap_choose(&login->chap, offer ? offer : "");
    if (refusal)
        return refusal;
    keys_add(&connection->text_out, "CHAP_A", "%u", login->chap.algorithm);
    chap_challenge(&login->chap, &connection->text_out);
    login->authentication = AUTH_AWAITS_RESPONSE;
    return NULL;
}

static const char *check_response(struct iscsi_connection *connection) {
    struct iscsi_login *login = &connection->login;
    const struct keys_text *text = &connection->text_in;
    const struct catalog_account *mutual = login->mutual_account;
    while (login->account && !chap_check(&login->chap, text->bytes, text->length_bytes,
                                         login->account->user, login->account->secret))
        login->account = login->account->next;
    if (!login->account)
        return "its CHAP user or secret is wrong";
    login->authentication = AUTH_DONE;
    if (!iscsi_connection_find_key(connection, "CHAP_C") &&
        !iscsi_connection_find_key(connection, "CHAP_I"))
        return NULL;
    if (!mutual->secret)
        return "it asked for mutual CHAP, and no mutual_chap is configured for it";
    if (strcmp(mutual->secret, login->account->secret) == 0)
        return "mutual CHAP needs a different secret in each direction";
    return chap_respond(&login->chap, text->bytes, text->length_bytes, mutual->user, mutual->secret,
                        &connection->text_out);
}

enum iscsi_login_status iscsi_security_authenticate(struct iscsi_connection *connection,
                                                    bool wants_transit) {
    struct iscsi_login *login = &connection->login;
    const char *refusal = NULL;
    if (login->authentication == AUTH_UNDECIDED)
        refusal = choose_method(connection, wants_transit);
    else if (login->authentication == AUTH_AWAITS_ALGORITHM)
        refusal = send_challenge(connection);
    else if (login->authentication == AUTH_AWAITS_RESPONSE)
        refusal = check_response(connection);
    return refusal ? login_refusal(login, ISCSI_LOGIN_AUTHENTICATION_FAILED, refusal)
                   : ISCSI_LOGIN_OK;
}
