#include "nvme/host/login.h"

#include "base/text.h"

#include <errno.h>

static struct nvme_login *login_of(struct nvme_request *request) {
    return container_of(request, struct nvme_login, request);
}

/* ---- Authentication ---- */

static void authenticate(struct nvme_login *login) {
    uint32_t length_bytes;
    struct error error;
    enum dhchap_action action =
        dhchap_host_step(&login->dhchap, login->data, &length_bytes, &error);
    if (action == DHCHAP_FAILED) {
        nvme_host_queue_fail(login->queue, error.code, "%s", error.message);
    } else if (action == DHCHAP_SUCCEEDED) {
        login->is_authenticating = false;
        login->succeeded(login);
    } else {
        if (action == DHCHAP_RECEIVE)
            memset(login->data, 0, sizeof login->data);
        nvme_request_prepare(&login->request, NVME_FABRICS, login->data, length_bytes);
        dhchap_write_command(login->request.entry,
                             action == DHCHAP_SEND ? NVME_AUTHENTICATION_SEND
                                                   : NVME_AUTHENTICATION_RECEIVE,
                             length_bytes);
        nvme_host_queue_submit(login->queue, &login->request);
    }
}

static void authentication_answered(struct nvme_request *request) {
    struct nvme_login *login = login_of(request);
    if (nvme_request_status(request) == NVME_SUCCESS)
        authenticate(login);
    else
        nvme_host_queue_fail(login->queue, EACCES,
                             "the target refused to authenticate (status %#x): check the secrets",
                             nvme_request_status(request));
}

static void start_authentication(struct nvme_login *login) {
    const struct nvme_credentials *credentials = login->credentials;
    login->dhchap = (struct dhchap_host){.host_nqn = credentials->host_nqn,
                                         .subsystem_nqn = credentials->subsystem_nqn,
                                         .secret = credentials->secret,
                                         .controller_secret = credentials->controller_secret};
    login->is_authenticating = true;
    login->request.answered = authentication_answered;
    authenticate(login);
}

void nvme_login_explain(const struct nvme_login *login, struct error *error) {
    if (login->dhchap.failure && error->code != ECANCELED && error->code != EINTR)
        fail(error, EACCES, "DH-HMAC-CHAP failed: %s", login->dhchap.failure);
    else if (login->dhchap.state == DHCHAP_HOST_AWAITS_SUCCESS && login->is_authenticating &&
             error->code == ECONNRESET)
        fail(error, ECONNRESET,
             "DH-HMAC-CHAP failed: the target ended the connection, as Linux's may for a wrong "
             "secret; check the host's secret");
}

/* ---- Connect ---- */

static void explain_refusal(struct nvme_login *login) {
    struct nvme_host_queue *queue = login->queue;
    enum nvme_status status = nvme_request_status(&login->request);
    uint32_t fault = (uint32_t)login->request.result;
    if (status == NVME_CONNECT_INVALID_HOST || status == NVME_AUTHENTICATION_REQUIRED)
        nvme_host_queue_fail(queue, EACCES,
                             "the target does not admit the host %s: add it to the subsystem's "
                             "hosts, or set the option host_nqn",
                             login->credentials->host_nqn);
    else if (status == NVME_CONNECT_INVALID_PARAMETERS && !queue->setup.id &&
             fault == (NVME_CONNECT_FAULT_IS_IN_DATA | NVME_CONNECT_SUBSYSTEM_NQN))
        nvme_host_queue_fail(queue, ENOENT,
                             "the target has no such subsystem: 'penstock info' on the host alone "
                             "lists them");
    else if (status == NVME_CONNECT_BUSY)
        nvme_host_queue_fail(queue, EBUSY, "the target has no room for another connection");
    else
        nvme_host_queue_fail(queue, ECONNREFUSED,
                             "the target refused to connect queue %u (status %#x, result %#x)",
                             queue->setup.id, status, fault);
}

/* A target may ask for authentication on the admin queue alone. The host may start it anywhere, and
 * does if it has to check the target. Discovery is not authenticated by Linux or by Penstock. */
static void connect_answered(struct nvme_request *request) {
    struct nvme_login *login = login_of(request);
    const struct nvme_credentials *credentials = login->credentials;
    struct nvme_host_queue *queue = login->queue;
    if (nvme_request_status(request) != NVME_SUCCESS) {
        explain_refusal(login);
        return;
    }
    if (!queue->setup.id)
        login->controller_id = (uint16_t)request->result;
    bool is_asked = request->result & NVME_CONNECT_MUST_AUTHENTICATE;
    bool checks_target = credentials->controller_secret && !nvme_is_discovery(credentials);
    if (request->result & NVME_CONNECT_MUST_SECURE)
        nvme_host_queue_fail(queue, EPROTONOSUPPORT,
                             "the target requires TLS, which this client lacks");
    else if (is_asked && !credentials->secret)
        nvme_host_queue_fail(queue, EACCES,
                             "the target requires DH-HMAC-CHAP: give the host's secret with the "
                             "option secret_file");
    else if (!is_asked && checks_target && !queue->setup.id)
        nvme_host_queue_fail(queue, EACCES,
                             "the target did not offer to authenticate, so it has not proved that "
                             "it knows target_secret: give it the secrets of the host %s",
                             credentials->host_nqn);
    else if (is_asked || checks_target)
        start_authentication(login);
    else
        login->succeeded(login);
}

/* The host counts its commands, and so has no use for the target's queue head. Saying so lets a
 * target on TCP answer a read with its data alone. */
void nvme_login_start(struct nvme_login *login, struct nvme_host_queue *queue) {
    const struct nvme_credentials *credentials = login->credentials;
    const struct nvme_host_queue_setup *setup = &queue->setup;
    uint8_t *data = memset(login->data, 0, NVME_CONNECT_DATA_BYTES), *entry = login->request.entry;
    login->queue = queue;
    memcpy(data + NVME_CONNECT_HOST_ID, credentials->host_id, NVME_HOST_ID_BYTES);
    put_le16(data + NVME_CONNECT_CONTROLLER_ID, setup->controller_id);
    text_copy((char *)data + NVME_CONNECT_SUBSYSTEM_NQN, NVME_NQN_FIELD_BYTES,
              credentials->subsystem_nqn);
    text_copy((char *)data + NVME_CONNECT_HOST_NQN, NVME_NQN_FIELD_BYTES, credentials->host_nqn);

    nvme_request_fabrics(&login->request, NVME_CONNECT, data, NVME_CONNECT_DATA_BYTES);
    put_le16(entry + NVME_CONNECT_QUEUE_ID, setup->id);
    put_le16(entry + NVME_CONNECT_QUEUE_SIZE, setup->entries - 1);
    entry[NVME_CONNECT_ATTRIBUTES] = NVME_CONNECT_NO_FLOW_CONTROL;
    put_le32(entry + NVME_CONNECT_KEEP_ALIVE_MS, setup->id ? 0 : credentials->keep_alive_ms);
    login->request.answered = connect_answered;
    nvme_host_queue_submit(queue, &login->request);
}
