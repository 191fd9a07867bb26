/* Connect: admits a host, makes or finds its controller, and takes the queue through authentication
 * to its first command. */
#include "base/log.h"
#include "base/text.h"
#include "nvme/target/admin/admin.h"
#include "nvme/target/authentication.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <strings.h>

/* A host may connect a queue again before this end has seen it close. */
#define CLAIM_WAIT_NS SECOND_NS
#define CLAIM_RETRY_NS (10 * MILLISECOND_NS)

/* ---- Refusals: each returns false ---- */

static bool refuse_with(struct nvme_command *command, uint16_t status, const char *reason) {
    command->status = status;
    nvme_queue_refuse(command->queue, reason);
    return false;
}

static bool refuse(struct nvme_command *command, enum nvme_status status, const char *reason) {
    return refuse_with(command, nvme_final(status), reason);
}

/* Linux deletes a controller for good if it is told not to retry. */
static bool refuse_for_now(struct nvme_command *command, const char *reason) {
    return refuse_with(command, NVME_CONNECT_BUSY, reason);
}

static bool refuse_parameter(struct nvme_command *command, uint32_t place, const char *reason) {
    command->result = place;
    return refuse(command, NVME_CONNECT_INVALID_PARAMETERS, reason);
}

static bool refuse_data(struct nvme_command *command, uint32_t offset_bytes, const char *reason) {
    return refuse_parameter(command, NVME_CONNECT_FAULT_IS_IN_DATA | offset_bytes, reason);
}

/* ---- Admission ---- */

static bool has_nqn(const uint8_t *field) {
    return field[0] && memchr(field, 0, NAME_BYTES_MAX);
}

/* spdk_nvme_perf sends no NQN unless it is given one. Such a host gets the usual name for its id.
 */
static void take_host_name(struct host_connection *host, const uint8_t *data) {
    text_copy(host->name, sizeof host->name, (const char *)data + NVME_CONNECT_HOST_NQN);
    if (host->name[0])
        return;
    struct hexadecimal_text id = hexadecimal_text(data + NVME_CONNECT_HOST_ID, NVME_HOST_ID_BYTES);
    (void)snprintf(host->name, sizeof host->name,
                   "nqn.2014-08.org.nvmexpress:uuid:%.8s-%.4s-%.4s-%.4s-%.12s", id.text,
                   id.text + 8, id.text + 12, id.text + 16, id.text + 20);
}

static bool check_form(struct nvme_command *command, const uint8_t *data) {
    if (command->data_bytes != NVME_CONNECT_DATA_BYTES)
        return refuse(command, NVME_SGL_LENGTH_INVALID, "its Connect had the wrong length");
    if (get_le16(command->entry + NVME_CONNECT_FORMAT))
        return refuse(command, NVME_CONNECT_INCOMPATIBLE_FORMAT, "its Connect had another format");
    if (!memchr(data + NVME_CONNECT_HOST_NQN, 0, NAME_BYTES_MAX))
        return refuse_data(command, NVME_CONNECT_HOST_NQN, "its NQN was too long");
    if (!has_nqn(data + NVME_CONNECT_SUBSYSTEM_NQN))
        return refuse_data(command, NVME_CONNECT_SUBSYSTEM_NQN, "it named no subsystem");
    return true;
}

static bool admit(struct nvme_command *command, const char *subsystem_name) {
    struct nvme_queue *queue = command->queue;
    struct host_access *access = &queue->host.access;
    queue->catalog = queue->service->hosts.catalog;
    queue->is_discovery = strcasecmp(subsystem_name, NVME_DISCOVERY_NQN) == 0;
    if (queue->is_discovery)
        return true;
    const struct catalog_target *target = catalog_find_target(queue->catalog, subsystem_name);
    access->portal =
        target ? catalog_find_portal(target, &queue->host.local, queue->host.protocol) : NULL;
    if (!access->portal) {
        struct error why;
        fail(&why, ENOENT, "this portal serves no subsystem named %s", subsystem_name);
        return refuse_data(command, NVME_CONNECT_SUBSYSTEM_NQN, why.message);
    }
    access->target = target;
    const char *refusal = host_admit(&queue->host);
    return !refusal || refuse(command, NVME_CONNECT_INVALID_HOST, refusal);
}

/* ---- The queue and its controller ---- */

static bool open_queue(struct nvme_command *command, uint32_t entries_max) {
    struct nvme_queue *queue = command->queue;
    uint32_t entries = get_le16(command->entry + NVME_CONNECT_QUEUE_SIZE) + 1U;
    if (entries < 2 || entries > entries_max)
        return refuse_parameter(command, NVME_CONNECT_QUEUE_SIZE, "its queue had a wrong size");
    queue->entries = (uint16_t)entries;
    queue->has_flow_control =
        !(command->entry[NVME_CONNECT_ATTRIBUTES] & NVME_CONNECT_NO_FLOW_CONTROL);
    struct error error;
    if (queue->mover->open(queue, &error))
        return true;
    return error.code == EINVAL ? refuse_parameter(command, NVME_CONNECT_QUEUE_SIZE, error.message)
                                : refuse_for_now(command, error.message);
}

static bool open_admin_queue(struct nvme_command *command, uint16_t controller_id) {
    struct nvme_queue *queue = command->queue;
    if (controller_id != NVME_ANY_CONTROLLER)
        return refuse_data(command, NVME_CONNECT_CONTROLLER_ID, "it asked for a static controller");
    if (!open_queue(command, NVME_QUEUE_ENTRIES_MAX))
        return false;
    const char *refusal = nvme_controller_create(
        queue, queue->is_discovery ? NVME_DISCOVERY_NQN : queue->host.access.target->name);
    if (refusal)
        return refuse_for_now(command, refusal);
    queue->controller->admin.keep_alive_ms = nvme_dword(command, NVME_CONNECT_KEEP_ALIVE_MS);
    return true;
}

/* The controller may have been lost since its admin queue connected, so the host may try again. */
static bool open_io_queue(struct nvme_command *command, uint16_t controller_id) {
    struct nvme_queue *queue = command->queue;
    if (queue->is_discovery)
        return refuse_parameter(command, NVME_CONNECT_QUEUE_ID, "discovery has no I/O queues");
    if (!nvme_controller_find(queue, controller_id)) {
        command->result = NVME_CONNECT_FAULT_IS_IN_DATA | NVME_CONNECT_CONTROLLER_ID;
        return refuse_with(command, NVME_CONNECT_INVALID_PARAMETERS,
                           "it named a controller that it does not have");
    }
    queue->capsule_bytes = queue->controller->plan.capsule_bytes;
    return open_queue(command, queue->controller->plan.entries);
}

/* ---- Logging in ---- */

/* Anyone may use discovery, so its account stays among those that the budget may drop. */
static bool log_in(struct nvme_queue *queue) {
    if (!queue->is_discovery && !nvme_session_open(queue))
        return false;
    queue->phase = QUEUE_CONNECTED; /* first, because an admin queue may close as it starts */
    if (!queue->id && !nvme_admin_start(queue))
        return false;
    if (!queue->is_discovery)
        memory_log_in(&queue->account);
    queue->has_logged_in = true;
    timer_cancel(queue->shard->loop, &queue->timer);
    if (!queue->id && !queue->is_discovery)
        log_info("%s from %s connected to %s over %s, as controller %u with up to %u queue%s of %u",
                 queue->host.name, address_text(&queue->host.remote).text,
                 queue->controller->subsystem_name, queue->mover->name, queue->controller->id,
                 queue->controller->plan.queue_count,
                 queue->controller->plan.queue_count == 1 ? "" : "s",
                 queue->controller->plan.entries);
    return true;
}

static bool must_authenticate(const struct nvme_queue *queue) {
    return !queue->is_discovery && nvme_must_authenticate(queue->host.access.rule);
}

static void refuse_claim(struct nvme_command *command, enum nvme_claim claim) {
    if (claim == CLAIM_ID_IN_USE)
        refuse(command, NVME_SEQUENCE_ERROR, "its controller already has a queue of that id");
    else if (claim == CLAIM_NO_SUCH_ID)
        refuse_parameter(command, NVME_CONNECT_QUEUE_ID, "it was not granted a queue of that id");
    else
        refuse_with(command, NVME_SEQUENCE_ERROR, "its controller is not enabled");
}

static void accept_queue(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    command->result = queue->controller->id;
    if (must_authenticate(queue)) {
        command->result |= NVME_CONNECT_MUST_AUTHENTICATE;
        queue->phase = QUEUE_AUTHENTICATING;
        timer_start(queue->shard->loop, &queue->timer, NVME_CONNECT_TIMEOUT_NS);
    } else if (!log_in(queue)) {
        refuse_for_now(command, "the server is out of memory");
    }
}

/* False if the command must wait. */
static bool complete(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    struct loop *loop = queue->shard->loop;
    enum nvme_claim claim = nvme_controller_claim(queue, must_authenticate(queue));
    if (!queue->claim_deadline_ns)
        queue->claim_deadline_ns = loop_now_ns(loop) + CLAIM_WAIT_NS;
    if (claim == CLAIM_ID_IN_USE && loop_now_ns(loop) < queue->claim_deadline_ns) {
        timer_start(loop, &queue->timer, CLAIM_RETRY_NS);
        return false;
    }
    if (claim == CLAIM_GRANTED)
        accept_queue(command);
    else
        refuse_claim(command, claim);
    return true;
}

void nvme_connect_resume(struct nvme_queue *queue) {
    struct nvme_command *command = queue->connect;
    if (queue->phase != QUEUE_CONNECTING || !complete(command))
        return;
    queue->connect = NULL;
    nvme_respond(command);
}

/* All of a host's queues at a subsystem are one nexus, whichever ports they use. So this one waits
 * for every queue of the host's lost controllers. False if the command must wait. */
static bool join(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    unsigned other_count;
    enum host_join_status status =
        queue->is_discovery ? HOST_JOINED : host_join_nexus(&queue->host, UINT_MAX, &other_count);
    if (status != HOST_JOINED && status != HOST_MUST_WAIT)
        return !refuse_for_now(command, "the server is out of memory");
    queue->phase = QUEUE_CONNECTING;
    if (status == HOST_JOINED && complete(command))
        return true;
    queue->connect = command;
    return false;
}

bool nvme_serve_connect(struct nvme_command *command, uint8_t *data) {
    struct nvme_queue *queue = command->queue;
    if (queue->phase != QUEUE_AWAITS_CONNECT)
        return nvme_refuse(command, NVME_SEQUENCE_ERROR);
    if (!check_form(command, data))
        return true;
    queue->id = get_le16(command->entry + NVME_CONNECT_QUEUE_ID);
    take_host_name(&queue->host, data);
    text_copy(queue->subsystem_nqn, sizeof queue->subsystem_nqn,
              (char *)data + NVME_CONNECT_SUBSYSTEM_NQN);
    memcpy(queue->host.port_id, data + NVME_CONNECT_HOST_ID, NVME_HOST_ID_BYTES);
    uint16_t controller_id = get_le16(data + NVME_CONNECT_CONTROLLER_ID);
    bool is_open = admit(command, queue->subsystem_nqn) &&
                   (queue->id ? open_io_queue(command, controller_id)
                              : open_admin_queue(command, controller_id));
    return !is_open || join(command);
}

static void accept_authenticated(struct nvme_command *command) {
    enum nvme_claim claim = nvme_controller_claim(command->queue, false);
    if (claim != CLAIM_GRANTED)
        refuse_claim(command, claim);
    else if (!log_in(command->queue))
        refuse_with(command, NVME_INTERNAL_ERROR, "the server is out of memory");
}

bool nvme_serve_authentication(struct nvme_command *command, uint8_t *data) {
    struct nvme_queue *queue = command->queue;
    if (queue->is_discovery)
        return nvme_refuse(command, NVME_INVALID_OPCODE);
    const char *refusal = NULL;
    enum nvme_authentication_outcome outcome = nvme_authenticate(command, data, &refusal);
    if (outcome == AUTHENTICATION_FAILED)
        nvme_queue_refuse(queue, refusal);
    else if (outcome == AUTHENTICATION_SUCCEEDED && queue->phase == QUEUE_AUTHENTICATING)
        accept_authenticated(command);
    return true;
}
