/* The stages of a login (RFC 7143 section 6.3). */
#include "iscsi/target/connection.h"

#include "base/log.h"
#include "base/login_failures.h"

enum { LOGIN_REQUESTS_MAX = 32 };

static void respond(struct iscsi_connection *connection, enum iscsi_login_status status,
                    bool transits) {
    const uint8_t *request = connection->login.request;
    unsigned flags = iscsi_current_stage(request) << 2 |
                     (transits ? ISCSI_TRANSIT | iscsi_next_stage(request) : 0);
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_LOGIN_RESPONSE, status ? 0 : flags,
                       get_be32(request + ISCSI_TASK_TAG));
    memcpy(header + ISCSI_ISID, request + ISCSI_ISID, SCSI_ISID_BYTES);
    put_be16(header + ISCSI_TSIH, connection->tsih);
    put_be16(header + ISCSI_LOGIN_STATUS, (uint16_t)status);
    connection->mover->send(connection, header, connection->text_out.bytes,
                            status ? 0 : (uint32_t)connection->text_out.length_bytes);
    keys_free(&connection->text_out);
}

/* What the host tried to log in to, for the log. */
static const char *wanted_name(const struct iscsi_connection *connection) {
    const struct keys_text *text = &connection->text_in;
    if (connection->is_discovery)
        return "discovery";
    if (connection->host.access.target)
        return connection->host.access.target->name;
    const char *name = NULL;
    if (keys_are_well_formed(text->bytes, text->length_bytes))
        name = iscsi_connection_find_key(connection, "TargetName");
    return name ? name : "any target";
}

static void refuse(struct iscsi_connection *connection, enum iscsi_login_status status,
                   const char *reason) {
    log_warning("refused %s from %s access to %.223s: %s",
                *connection->host.name ? connection->host.name : "a host",
                address_text(&connection->host.remote).text, wanted_name(connection), reason);
    login_failure_add(connection->mover->protocol == PROTOCOL_ISER ? LOGIN_OVER_ISER
                                                                   : LOGIN_OVER_ISCSI);
    respond(connection, status, false);
    iscsi_connection_finish(connection, reason);
}

static bool open_session(struct iscsi_connection *connection, struct error *error) {
    struct scsi_session_options options = {
        .shard = connection->shard,
        .peer = &connection->peer,
        .transport = &connection->mover->transport,
        .pool = connection->mover->pool(connection),
        .account = &connection->account,
        .commands_max = connection->command_window + ISCSI_SPARE_TASKS,
        .first_data_bytes_max = iscsi_first_data_bytes_max(&connection->parameters),
        .target = connection->host.access.target,
        .portal = connection->host.access.portal,
        .luns = &connection->host.access.rule->map,
        .protocol = connection->mover->protocol,
        .host_name = connection->host.name,
    };
    memcpy(options.host_port_id, connection->host.port_id, SCSI_ISID_BYTES);
    if (!options.pool)
        return fail_errno(error, "no memory for its buffers");
    connection->session = scsi_session_open(connection->service->server, &options, error);
    return connection->session != NULL;
}

void iscsi_login_complete(struct iscsi_connection *connection) {
    struct error error;
    if (!connection->is_discovery &&
        !(iscsi_reserve_session(connection, &error) && open_session(connection, &error))) {
        refuse(connection, ISCSI_LOGIN_OUT_OF_RESOURCES, error.message);
        return;
    }
    connection->tsih = iscsi_service_next_tsih(connection->service);
    respond(connection, ISCSI_LOGIN_OK, true);
    connection->phase = PHASE_FULL_FEATURE;
    connection->logged_in = true;
    timer_cancel(connection->shard->loop, &connection->timer);
    iscsi_connection_note_activity(connection);
    if (connection->mover->enter_full_feature)
        connection->mover->enter_full_feature(connection);
    if (!connection->is_discovery)
        log_info("%s from %s logged in to %s over %s", connection->host.name,
                 address_text(&connection->host.remote).text, connection->host.access.target->name,
                 connection->description);
}

/* A login with the name, ISID and portal group of a live session reinstates it (RFC 7143 section
 * 6.3.5). The old session ends, and the last login response waits until it can no longer write. */
static void start_session(struct iscsi_connection *connection) {
    unsigned other_count;
    enum host_join_status status = host_replace_nexus(&connection->host, &other_count);
    if (status == HOST_JOINED)
        iscsi_login_complete(connection);
    else if (status == HOST_MUST_WAIT)
        connection->phase = PHASE_REINSTATING;
    else
        refuse(connection, ISCSI_LOGIN_OUT_OF_RESOURCES, "the server is out of memory");
}

static void note_first_request(struct iscsi_connection *connection, const uint8_t *header) {
    memcpy(connection->host.port_id, header + ISCSI_ISID, SCSI_ISID_BYTES);
    connection->cid = get_be16(header + ISCSI_CID);
    connection->exp_cmd_sn = get_be32(header + ISCSI_CMD_SN);
    connection->stat_sn = get_be32(header + ISCSI_EXP_STAT_SN);
    connection->login.stage = iscsi_current_stage(header);
}

/* CSG must be the stage that the login is in. With the T bit, NSG must be a later stage and the
 * text must be complete (RFC 7143 section 11.12). */
static bool stages_are_valid(const struct iscsi_login *login, const uint8_t *header) {
    unsigned stage = iscsi_current_stage(header), next = iscsi_next_stage(header);
    if (stage != login->stage || stage > ISCSI_STAGE_OPERATIONAL)
        return false;
    if (!(header[ISCSI_FLAGS] & ISCSI_TRANSIT))
        return true;
    if (header[ISCSI_FLAGS] & ISCSI_CONTINUE)
        return false;
    return next > stage && (next == ISCSI_STAGE_OPERATIONAL || next == ISCSI_STAGE_FULL_FEATURE);
}

static enum iscsi_login_status check_request(struct iscsi_connection *connection,
                                             const uint8_t *header) {
    struct iscsi_login *login = &connection->login;
    if (header[ISCSI_VERSION_MIN] != 0)
        return login_refusal(login, ISCSI_LOGIN_UNSUPPORTED_VERSION,
                             "it does not speak iSCSI version 0");
    if (get_be16(header + ISCSI_TSIH) != 0)
        return login_refusal(login, ISCSI_LOGIN_NO_SUCH_SESSION,
                             "it tried to join a session, and a session has one connection");
    if (login->request_count > LOGIN_REQUESTS_MAX)
        return login_refusal(login, ISCSI_LOGIN_INITIATOR_ERROR,
                             "its login took too many requests");
    if (!stages_are_valid(login, header) ||
        memcmp(header + ISCSI_ISID, connection->host.port_id, SCSI_ISID_BYTES) != 0)
        return login_refusal(login, ISCSI_LOGIN_INITIATOR_ERROR,
                             "its login stages are out of order");
    return ISCSI_LOGIN_OK;
}

static enum iscsi_login_status answer_keys(struct iscsi_connection *connection,
                                           bool wants_transit) {
    struct iscsi_login *login = &connection->login;
    enum iscsi_login_status status =
        login->identified ? ISCSI_LOGIN_OK : iscsi_security_identify(connection);
    login->identified = true;
    if (status == ISCSI_LOGIN_OK)
        status = iscsi_security_authenticate(connection, wants_transit);
    if (status != ISCSI_LOGIN_OK)
        return status;
    iscsi_plan_first_data(connection);
    iscsi_negotiate(connection);
    if (connection->text_out.failed)
        return login_refusal(login, ISCSI_LOGIN_OUT_OF_RESOURCES, "the server is out of memory");
    if (connection->text_out.length_bytes > KEYS_LOGIN_SEGMENT_BYTES)
        return login_refusal(login, ISCSI_LOGIN_INITIATOR_ERROR, "it sent too many keys");
    keys_free(&connection->text_in);
    return ISCSI_LOGIN_OK;
}

void iscsi_login_interrupt(struct iscsi_connection *connection) {
    refuse(connection, ISCSI_LOGIN_INVALID_REQUEST, "it sent another kind of PDU inside its login");
}

void iscsi_login_receive(struct iscsi_connection *connection, const uint8_t *header,
                         const uint8_t *data, uint32_t data_bytes) {
    struct iscsi_login *login = &connection->login;
    bool wants_transit = header[ISCSI_FLAGS] & ISCSI_TRANSIT;
    if (login->request_count++ == 0)
        note_first_request(connection, header);
    memcpy(login->request, header, ISCSI_HEADER_BYTES);

    enum iscsi_login_status status = check_request(connection, header);
    if (status == ISCSI_LOGIN_OK &&
        !iscsi_connection_gather_text(connection, header, data, data_bytes))
        status = login_refusal(login, ISCSI_LOGIN_INITIATOR_ERROR,
                               "its login keys are malformed or too long");
    if (status == ISCSI_LOGIN_OK && !(header[ISCSI_FLAGS] & ISCSI_CONTINUE))
        status = answer_keys(connection, wants_transit);

    if (status != ISCSI_LOGIN_OK) {
        refuse(connection, status, login->refusal);
    } else if (!wants_transit || login->authentication != AUTH_DONE) {
        respond(connection, status, false);
    } else if (iscsi_next_stage(header) != ISCSI_STAGE_FULL_FEATURE) {
        login->stage = iscsi_next_stage(header);
        respond(connection, status, true);
    } else if (connection->is_discovery) {
        iscsi_login_complete(connection);
    } else {
        start_session(connection);
    }
}
