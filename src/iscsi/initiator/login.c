/* The initiator's login (RFC 7143 section 6.3): authentication, and then the operational keys in
 * one offer. */
#include "iscsi/initiator/session.h"

#include "base/text.h"

#include <errno.h>

enum { LOGIN_ROUNDS_MAX = 32, ISID_RANDOM_FORMAT = 0x80, LENGTH_KEY_MIN = 512 };

#define FIRST_BURST_BYTES (256U * 1024)
#define MAX_BURST_BYTES (16U * 1024 * 1024 - 4096)
#define TCP_SEGMENT_BYTES (1024U * 1024)

static bool is_discovery(const struct iscsi_session *session) {
    return session->options.found != NULL;
}

static const char *response_value(const struct iscsi_initiator_login *login, const char *name) {
    return keys_find(login->response.bytes, login->response.length_bytes, name);
}

static bool response_has(const struct iscsi_initiator_login *login, const char *name,
                         const char *value) {
    const char *given = response_value(login, name);
    return given && strcmp(given, value) == 0;
}

/* The ISID is folded from the port id, so it is the same at each login. With a TSIH of 0, that
 * reinstates any earlier session (RFC 7143 section 6.3.5). */
static void send_request(struct iscsi_session *session, bool transits) {
    struct iscsi_initiator_login *login = &session->login;
    if (login->request.failed || login->request.length_bytes > KEYS_LOGIN_SEGMENT_BYTES) {
        iscsi_session_fail(session, ENOMEM, "no room for the login request");
        return;
    }
    unsigned next_stage =
        login->stage == ISCSI_STAGE_SECURITY ? ISCSI_STAGE_OPERATIONAL : ISCSI_STAGE_FULL_FEATURE;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_LOGIN | ISCSI_IMMEDIATE,
                       login->stage << 2 | (transits ? ISCSI_TRANSIT | next_stage : 0),
                       CONTROL_TAG(CONTROL_SESSION));
    header[ISCSI_ISID] = ISID_RANDOM_FORMAT;
    for (size_t i = 0; i < SCSI_PORT_ID_BYTES; i++)
        header[ISCSI_ISID + 1 + i % (SCSI_ISID_BYTES - 1)] ^= session->request.port_id[i];
    session->mover->send_control(session, CONTROL_SESSION, header, login->request.bytes,
                                 (uint32_t)login->request.length_bytes);
}

void iscsi_session_start_login(struct iscsi_session *session) {
    const struct iscsi_initiator_options *options = &session->options;
    struct keys_text *request = &session->login.request;
    keys_add(request, "InitiatorName", "%s", options->initiator_name);
    keys_add(request, "SessionType", "%s", is_discovery(session) ? "Discovery" : "Normal");
    if (!is_discovery(session))
        keys_add(request, "TargetName", "%s", session->request.target_name);
    keys_add(request, "AuthMethod", "%s", *options->user ? "CHAP,None" : "None");
    send_request(session, !*options->user);
}

/* ---- Security ---- */

static void choose_method(struct iscsi_session *session) {
    const struct iscsi_initiator_options *options = &session->options;
    struct iscsi_initiator_login *login = &session->login;
    if (*options->user && response_has(login, "AuthMethod", "CHAP")) {
        login->security = AWAITS_CHALLENGE;
        const char *problem = chap_offer(options->chap_algorithm, &login->request);
        if (problem)
            iscsi_session_fail(session, EACCES, "CHAP failed: %s", problem);
        /* Some targets read only the first of a list, and then refuse or hang up. */
        else if (!options->chap_algorithm && chap_can_use(CHAP_MD5))
            session->initiator.advice = LOGIN_TRY_MD5;
    } else if (response_value(login, "AuthMethod") && !response_has(login, "AuthMethod", "None")) {
        iscsi_session_fail(session, EACCES, "login refused: the target wants %s",
                           *options->user ? "a method other than CHAP"
                                          : "CHAP, so put USER%SECRET@ before the host");
    } else if (*options->target_user) {
        iscsi_session_fail(session, EACCES, "mutual CHAP failed: the target does not use CHAP");
    } else {
        login->security = AUTHENTICATED;
    }
}

static void report_no_shared_hash(struct iscsi_session *session) {
    const char *cure = "enable another on the target, or change chap_algorithm";
    if (!chap_can_use(CHAP_MD5))
        cure = "it may have only MD5, which this system's OpenSSL does not allow, as in FIPS mode; "
               "enable SHA-256 on the target, or name its hash with chap_algorithm";
    iscsi_session_fail(session, EACCES,
                       "CHAP failed: the target has none of the offered hashes; %s", cure);
}

static void answer_challenge(struct iscsi_session *session) {
    const struct iscsi_initiator_options *options = &session->options;
    struct iscsi_initiator_login *login = &session->login;
    const char *algorithm = response_value(login, "CHAP_A");
    if (!algorithm || chap_choose(&login->chap, algorithm) != NULL ||
        (options->chap_algorithm && login->chap.algorithm != options->chap_algorithm)) {
        report_no_shared_hash(session);
        return;
    }
    session->initiator.advice = LOGIN_NO_ADVICE;
    const char *refusal =
        chap_respond(&login->chap, login->response.bytes, login->response.length_bytes,
                     options->user, options->secret, &login->request);
    if (refusal)
        iscsi_session_fail(session, EACCES, "CHAP failed: the target is not trusted, for %s",
                           refusal);
    else if (*options->target_user)
        chap_challenge(&login->chap, &login->request);
    login->security = AWAITS_RESULT;
}

static void check_result(struct iscsi_session *session) {
    const struct iscsi_initiator_options *options = &session->options;
    struct iscsi_initiator_login *login = &session->login;
    /* A target could send our own challenge back, and use our response to it as its proof. */
    if (response_value(login, "CHAP_C"))
        iscsi_session_fail(
            session, EACCES,
            "CHAP failed: the target sent a second challenge, perhaps our own reflected");
    else if (*options->target_user &&
             !chap_check(&login->chap, login->response.bytes, login->response.length_bytes,
                         options->target_user, options->target_secret))
        iscsi_session_fail(
            session, EACCES,
            "mutual CHAP failed: the target did not prove that it has target_user and "
            "target_secret");
    login->security = AUTHENTICATED;
}

static void authenticate(struct iscsi_session *session) {
    if (session->login.security == AWAITS_METHOD)
        choose_method(session);
    else if (session->login.security == AWAITS_CHALLENGE)
        answer_challenge(session);
    else if (session->login.security == AWAITS_RESULT)
        check_result(session);
}

/* ---- Operational keys ---- */

static uint32_t receive_segment_bytes(const struct iscsi_session *session) {
    return session->mover->is_iser ? KEYS_LOGIN_SEGMENT_BYTES : TCP_SEGMENT_BYTES;
}

static const char *digest_offer(const struct iscsi_session *session, bool required) {
    if (session->mover->is_iser)
        return "None";
    return required && !is_discovery(session) ? "CRC32C,None" : "None,CRC32C";
}

static void offer_parameters(struct iscsi_session *session) {
    struct keys_text *request = &session->login.request;
    keys_add(request, "HeaderDigest", "%s", digest_offer(session, session->options.header_digest));
    keys_add(request, "DataDigest", "%s", digest_offer(session, session->options.data_digest));
    keys_add(request, "DefaultTime2Wait", "0");
    keys_add(request, "DefaultTime2Retain", "0");
    keys_add(request, "IFMarker", "No");
    keys_add(request, "OFMarker", "No");
    keys_add(request, "ErrorRecoveryLevel", "0");
    if (is_discovery(session) || !session->mover->is_iser)
        keys_add(request, "MaxRecvDataSegmentLength", "%u", receive_segment_bytes(session));
    if (is_discovery(session))
        return;
    keys_add(request, "InitialR2T", "Yes");
    keys_add(request, "ImmediateData", "Yes");
    keys_add(request, "MaxBurstLength", "%u", MAX_BURST_BYTES);
    keys_add(request, "FirstBurstLength", "%u", FIRST_BURST_BYTES);
    keys_add(request, "MaxOutstandingR2T", "1");
    keys_add(request, "MaxConnections", "1");
    keys_add(request, "DataPDUInOrder", "Yes");
    keys_add(request, "DataSequenceInOrder", "Yes");
    if (session->mover->is_iser) {
        keys_add(request, "RDMAExtensions", "Yes");
        keys_add(request, "InitiatorRecvDataSegmentLength", "%u", receive_segment_bytes(session));
        keys_add(request, "TargetRecvDataSegmentLength", "%u", KEYS_LOGIN_SEGMENT_BYTES);
    }
}

/* A word such as Irrelevant leaves the default. */
static void take_length(struct iscsi_session *session, const char *value, uint32_t limit_bytes,
                        uint32_t *length_bytes) {
    uint32_t number;
    if (!keys_parse_number(value, &number))
        return;
    if (number < LENGTH_KEY_MIN)
        iscsi_session_fail_protocol(session, "a login key with a length under 512");
    else
        *length_bytes = min32(number, limit_bytes);
}

static bool needs_no_answer(const struct iscsi_key *key) {
    static const char *const names[] = {
        "TargetAlias",
        "TargetAddress",
        "TargetName",
        "TargetPortalGroupTag",
        "DefaultTime2Wait",
        "DefaultTime2Retain",
        "IFMarker",
        "OFMarker",
        "ErrorRecoveryLevel",
        "InitialR2T",
        "MaxOutstandingR2T",
        "MaxConnections",
        "DataPDUInOrder",
        "DataSequenceInOrder",
        "InitiatorRecvDataSegmentLength",
        "MaxOutstandingUnexpectedPDUs",
        "X#NodeArchitecture",
    };
    static const char *const refusals[] = {"NotUnderstood", "Irrelevant", "Reject"};
    return keys_choose(key->name, names, array_length(names)) >= 0 ||
           keys_choose(key->value, refusals, array_length(refusals)) >= 0;
}

/* The answer to a key that the target proposed and we did not offer. */
static const char *answer_to_proposal(const struct iscsi_key *key) {
    static const char *const reporting[] = {"RFC3720"};
    if (strcmp(key->name, "IFMarkInt") == 0 || strcmp(key->name, "OFMarkInt") == 0)
        return "Reject";
    if (strcmp(key->name, "TaskReporting") == 0)
        return keys_choose(key->value, reporting, 1) == 0 ? reporting[0] : "Reject";
    if (strcmp(key->name, "iSCSIProtocolLevel") == 0)
        return strcmp(key->value, "0") == 0 ? "0" : "1";
    return "NotUnderstood";
}

static void take_parameter(struct iscsi_session *session, const struct iscsi_key *key) {
    struct iscsi_parameters *parameters = &session->parameters;
    const char *name = key->name, *value = key->value;
    if (strcmp(name, "HeaderDigest") == 0)
        parameters->header_digest = strcmp(value, "CRC32C") == 0;
    else if (strcmp(name, "DataDigest") == 0)
        parameters->data_digest = strcmp(value, "CRC32C") == 0;
    else if (strcmp(name, "ImmediateData") == 0)
        parameters->immediate_data = strcmp(value, "Yes") == 0;
    else if (strcmp(name, "RDMAExtensions") == 0)
        session->login.rdma_extensions = strcmp(value, "Yes") == 0;
    else if (strcmp(name, "FirstBurstLength") == 0)
        take_length(session, value, FIRST_BURST_BYTES, &parameters->first_burst_bytes);
    else if (strcmp(name, "MaxBurstLength") == 0)
        take_length(session, value, MAX_BURST_BYTES, &parameters->max_burst_bytes);
    else if (strcmp(name, "MaxRecvDataSegmentLength") == 0 ||
             strcmp(name, "TargetRecvDataSegmentLength") == 0)
        take_length(session, value, receive_segment_bytes(session),
                    &parameters->send_segment_bytes);
    else if (!needs_no_answer(key))
        keys_add(&session->login.request, name, "%s", answer_to_proposal(key));
}

static void take_parameters(struct iscsi_session *session) {
    const struct keys_text *response = &session->login.response;
    struct iscsi_key key;
    for (size_t offset_bytes = 0;
         keys_next(response->bytes, response->length_bytes, &offset_bytes, &key);)
        take_parameter(session, &key);
}

/* What the session needs and the target did not agree to, or NULL. */
static const char *missing_feature(const struct iscsi_session *session) {
    const struct iscsi_initiator_options *options = &session->options;
    const struct iscsi_parameters *parameters = &session->parameters;
    if (is_discovery(session))
        return NULL;
    if (session->mover->is_iser)
        return session->login.rdma_extensions ? NULL : "iSER";
    if ((options->header_digest && !parameters->header_digest) ||
        (options->data_digest && !parameters->data_digest))
        return "the digests that the options ask for";
    return NULL;
}

static void finish(struct iscsi_session *session) {
    struct iscsi_parameters *parameters = &session->parameters;
    const char *missing = missing_feature(session);
    if (missing) {
        iscsi_session_fail(session, EPROTONOSUPPORT, "the target will not use %s", missing);
        return;
    }
    parameters->receive_segment_bytes = receive_segment_bytes(session);
    parameters->first_burst_bytes =
        min32(parameters->first_burst_bytes, parameters->max_burst_bytes);
    session->initiator.reinstated = true;
    session->mover->logged_in(session);
    if (is_discovery(session)) {
        iscsi_session_start_discovery(session);
    } else {
        session->state = SESSION_READY;
        session->request.handler->ready(session->request.owner);
    }
}

/* ---- Responses ---- */

static void report_move(struct iscsi_session *session, bool is_permanent) {
    struct initiator *initiator = &session->initiator;
    const char *portal = response_value(&session->login, "TargetAddress");
    if (!portal) {
        iscsi_session_fail(session, EREMOTE, "the target has moved, and does not say where");
        return;
    }
    initiator->advice = is_permanent ? LOGIN_MOVED_FOR_GOOD : LOGIN_MOVED_FOR_NOW;
    text_copy(initiator->new_portal, sizeof initiator->new_portal, portal);
    initiator->new_portal[strcspn(initiator->new_portal, ",")] = '\0';
    iscsi_session_fail(session, EREMOTE, "the target has moved to %.100s", initiator->new_portal);
}

static void report_refusal(struct iscsi_session *session, unsigned status) {
    const char *initiator_name = session->options.initiator_name;
    const struct iscsi_initiator_login *login = &session->login;
    bool is_vague = status == ISCSI_LOGIN_INITIATOR_ERROR;
    if ((is_vague || status == ISCSI_LOGIN_AUTHENTICATION_FAILED) &&
        login->security == AWAITS_CHALLENGE)
        report_no_shared_hash(session); /* no secret has been used yet */
    else if (is_vague && login->security == AWAITS_RESULT && login->chap.algorithm == CHAP_SHA256)
        iscsi_session_fail(
            session, EACCES,
            "CHAP failed: the target chose SHA-256 and cannot read it, like tgt; such "
            "a target needs MD5, so use neither FIPS mode nor chap_algorithm");
    else if (status == ISCSI_LOGIN_AUTHENTICATION_FAILED)
        iscsi_session_fail(session, EACCES, "login refused: authentication failed, so %s",
                           *session->options.user ? "check the CHAP users, secrets and hash"
                                                  : "put USER%SECRET@ before the host for CHAP");
    else if (status == ISCSI_LOGIN_NOT_AUTHORISED)
        iscsi_session_fail(
            session, EACCES,
            "login refused: the target does not admit the initiator %s from this address",
            initiator_name);
    else if (status == ISCSI_LOGIN_NOT_FOUND)
        iscsi_session_fail(session, ENOENT,
                           "login refused: there is no such target, or none for the initiator %s; "
                           "'penstock info' on the host alone lists the targets",
                           initiator_name);
    else if (status == ISCSI_LOGIN_MOVED_TEMPORARILY || status == ISCSI_LOGIN_MOVED_PERMANENTLY)
        report_move(session, status == ISCSI_LOGIN_MOVED_PERMANENTLY);
    else if (status >= ISCSI_LOGIN_TARGET_ERROR)
        iscsi_session_fail(session, EBUSY,
                           "login refused: the target cannot serve now (status 0x%04x)", status);
    else
        iscsi_session_fail(session, ECONNREFUSED, "login refused with status 0x%04x", status);
}

static void take_response(struct iscsi_session *session, const uint8_t *header) {
    struct iscsi_initiator_login *login = &session->login;
    const char *port = response_value(login, "TargetPortalGroupTag");
    if (port)
        keys_parse_number(port, &session->initiator.target_port);
    bool transits = header[ISCSI_FLAGS] & ISCSI_TRANSIT;
    bool in_security = login->stage == ISCSI_STAGE_SECURITY;
    if (in_security)
        authenticate(session);
    else
        take_parameters(session);
    unsigned next_stage = in_security ? ISCSI_STAGE_OPERATIONAL : ISCSI_STAGE_FULL_FEATURE;
    if (transits && (login->security != AUTHENTICATED || iscsi_next_stage(header) != next_stage))
        iscsi_session_fail_protocol(session, "a login response that skips a step");
    if (session->state == SESSION_CLOSING)
        return;
    if (transits && !in_security) {
        finish(session);
        return;
    }
    if (transits) {
        login->stage = ISCSI_STAGE_OPERATIONAL;
        offer_parameters(session);
    }
    send_request(session, login->security >= AWAITS_RESULT);
}

void iscsi_session_receive_login(struct iscsi_session *session, const uint8_t *header,
                                 const uint8_t *data, uint32_t data_bytes) {
    struct iscsi_initiator_login *login = &session->login;
    unsigned status = get_be16(header + ISCSI_LOGIN_STATUS);
    login->request.length_bytes = 0;
    keys_append(&login->response, data, data_bytes);
    bool continues = !status && header[ISCSI_FLAGS] & ISCSI_CONTINUE;
    bool readable = !login->response.failed &&
                    keys_are_well_formed(login->response.bytes, login->response.length_bytes);
    if (!readable && !continues)
        login->response.length_bytes = 0;
    if (status)
        report_refusal(session, status);
    else if (++login->rounds > LOGIN_ROUNDS_MAX)
        iscsi_session_fail_protocol(session, "login responses without end");
    else if (continues)
        send_request(session, false);
    else if (!readable)
        iscsi_session_fail_protocol(session, "malformed login text");
    else
        take_response(session, header);
    if (!continues)
        login->response.length_bytes = 0;
}
