#include "nvme/host/association.h"

#include <errno.h>
#include <stdlib.h>

#define READY_POLL_NS (10 * MILLISECOND_NS)
#define KEEP_ALIVE_UNIT_MS 100U /* of KAS */

enum {
    CAP_PAGE_SHIFT = 48,
    CC_PAGE_SHIFT = 7,
    IO_QUEUE_ID = 1,
    SLOTS_TO_WATCH_EVENTS = 2, /* one for the request, and one for every other command */
};

static struct nvme_association *association_of(struct nvme_request *request) {
    return container_of(request, struct nvme_association, request);
}

/* ---- Ending ---- */

void nvme_association_close(struct nvme_association *association, const struct error *why) {
    if (!association->has_error)
        association->error = association->admin->is_closing ? association->admin->error : *why;
    association->has_error = true;
    const struct error *error = &association->error;
    nvme_host_queue_fail(association->admin, error->code, "%s", error->message);
    if (association->io)
        nvme_host_queue_fail(association->io, error->code, "%s", error->message);
}

static void explain_end(struct nvme_association *association, struct error *error) {
    bool was_ended_by_target = error->code == ECONNRESET || error->code == EPIPE;
    if (was_ended_by_target && nvme_keep_alive_is_late(&association->keep_alive))
        fail(error, ECONNRESET,
             "the controller expired, because the program did not call the library within the "
             "%.3g s of the option keep_alive",
             association->setup.credentials.keep_alive_ms / 1000.0);
    nvme_login_explain(&association->login, error);
}

static void queue_closed(struct nvme_host_queue *queue) {
    struct nvme_association *association = queue->setup.owner;
    struct loop *loop = association->setup.route.loop;
    nvme_association_close(association, &queue->error);
    if (!association->admin->is_closed || (association->io && !association->io->is_closed))
        return;
    struct error error = association->error;
    explain_end(association, &error);
    timer_cancel(loop, &association->keep_alive.timer);
    timer_cancel(loop, &association->poll);
    if (association->io)
        nvme_host_queue_drop_waiting(association->io);
    nvme_host_queue_drop_waiting(association->admin);
    association->setup.handler->closed(association->setup.owner, &error);
}

void nvme_association_destroy(struct nvme_association *association) {
    if (association->io)
        association->io->mover->destroy(association->io);
    association->admin->mover->destroy(association->admin);
    explicit_bzero(&association->login, sizeof association->login);
    free(association);
}

/* ---- The queues ---- */

static void queue_established(struct nvme_host_queue *queue) {
    struct nvme_association *association = queue->setup.owner;
    nvme_login_start(&association->login, queue);
}

static struct nvme_host_queue *dial(struct nvme_association *association,
                                    struct nvme_host_queue_setup *setup, struct error *error) {
    setup->route = &association->setup.route;
    setup->established = queue_established;
    setup->closed = queue_closed;
    setup->owner = association;
    return setup->route->provider ? nvme_dial_rdma(setup, error) : nvme_dial_tcp(setup, error);
}

/* Data that must start at an offset is not put in a capsule. On RDMA it takes a kind of descriptor
 * that the controller may lack. */
static uint32_t capsule_bytes(const struct nvme_association *association) {
    const uint8_t *identity = association->identity;
    uint64_t total_bytes = (uint64_t)get_le32(identity + NVME_CTRL_IOCCSZ) * 16;
    if (total_bytes <= NVME_ENTRY_BYTES || get_le16(identity + NVME_CTRL_ICDOFF) ||
        (association->setup.route.provider &&
         !(get_le32(identity + NVME_CTRL_SGLS) & NVME_SGLS_OFFSETS)))
        return 0;
    return (uint32_t)min64(total_bytes - NVME_ENTRY_BYTES, NVME_HOST_TRANSFER_BYTES_MAX);
}

static void open_io_queue(struct nvme_association *association) {
    uint32_t entries = (uint16_t)association->capabilities + 1U;
    struct nvme_host_queue_setup setup = {
        .id = IO_QUEUE_ID,
        .controller_id = association->controller_id,
        .entries = (uint16_t)min32(entries, NVME_HOST_ENTRIES_MAX),
        .capsule_bytes = capsule_bytes(association),
    };
    struct error error;
    association->keep_alive.io = association->io = dial(association, &setup, &error);
    if (!association->io)
        nvme_association_close(association, &error);
}

static void limit_io_queue(struct nvme_association *association) {
    struct nvme_host_queue *io = association->io;
    uint16_t commands_max = get_le16(association->identity + NVME_CTRL_MAXCMD);
    if (commands_max)
        io->commands_max = min32(io->commands_max, commands_max);
    association->transfer_bytes_max = (uint32_t)min64(
        nvme_association_limit_bytes(association, association->identity[NVME_CTRL_MDTS]),
        io->transfer_bytes_max);
}

/* ---- From Connect to `ready` ---- */

/* A step's `prepare` returns false to skip it. Its `take` reads a good answer, and returns false if
 * the next step must not follow. */
struct start_step {
    const char *name;
    bool (*prepare)(struct nvme_association *association);
    bool (*take)(struct nvme_association *association, uint64_t result);
    bool is_optional;
};

static bool refuse(struct nvme_association *association, int code, const char *reason) {
    nvme_host_queue_fail(association->admin, code, "%s", reason);
    return false;
}

static void prepare_property(struct nvme_association *association, enum nvme_fabrics_type type,
                             enum nvme_property property) {
    nvme_request_fabrics(&association->request, type, NULL, 0);
    association->request.entry[NVME_PROPERTY_IS_WIDE] = property == NVME_CAP;
    put_le32(association->request.entry + NVME_PROPERTY_OFFSET, property);
}

static uint32_t page_exponent(const struct nvme_association *association) {
    return association->capabilities >> CAP_PAGE_SHIFT & 0xf;
}

static bool ask_capabilities(struct nvme_association *association) {
    prepare_property(association, NVME_PROPERTY_GET, NVME_CAP);
    return true;
}

static bool take_capabilities(struct nvme_association *association, uint64_t result) {
    association->capabilities = result;
    association->page_bytes = (uint32_t)PAGE_BYTES << page_exponent(association);
    return (uint16_t)result || refuse(association, EPROTO, "the controller's queues hold nothing");
}

static bool enable(struct nvme_association *association) {
    prepare_property(association, NVME_PROPERTY_SET, NVME_CC);
    put_le32(association->request.entry + NVME_PROPERTY_VALUE,
             NVME_CC_ENABLE | NVME_CC_ENTRY_SIZES | page_exponent(association) << CC_PAGE_SHIFT);
    return true;
}

static bool ask_status(struct nvme_association *association) {
    prepare_property(association, NVME_PROPERTY_GET, NVME_CSTS);
    return true;
}

static bool take_status(struct nvme_association *association, uint64_t result) {
    if (result & NVME_CSTS_FATAL)
        return refuse(association, EIO, "the controller reports a fatal error");
    if (!(result & NVME_CSTS_READY))
        timer_start(association->setup.route.loop, &association->poll, READY_POLL_NS);
    return result & NVME_CSTS_READY;
}

static bool ask_identity(struct nvme_association *association) {
    nvme_request_identify(&association->request, NVME_IDENTIFY_CONTROLLER, 0,
                          association->identity);
    return association->setup.has_io_queue;
}

/* This is the specification's rule for a host that has lost a controller. One that counts any
 * traffic as a Keep Alive may take a further timeout to notice that there is none. */
static bool take_keep_alive(struct nvme_association *association, uint64_t result) {
    const uint8_t *identity = association->identity;
    uint64_t unit_ms = (uint64_t)get_le16(identity + NVME_CTRL_KAS) * KEEP_ALIVE_UNIT_MS;
    uint64_t asked_ms = association->setup.credentials.keep_alive_ms;
    uint64_t timeout_ms = max64((asked_ms + unit_ms - 1) / unit_ms * unit_ms, (uint32_t)result);
    uint64_t timeouts = get_le32(identity + NVME_CTRL_CTRATT) & NVME_CTRATT_TRAFFIC_KEEPS ? 3 : 2;
    association->quiesce_ns =
        (timeouts * timeout_ms + get_le16(identity + NVME_CTRL_CQT)) * MILLISECOND_NS;
    return true;
}

static bool take_identity(struct nvme_association *association, UNUSED uint64_t result) {
    if (!get_le16(association->identity + NVME_CTRL_KAS))
        return refuse(association, EPROTONOSUPPORT,
                      "the controller has no keep-alive timer, so it could carry out a lost write "
                      "at any later time");
    nvme_keep_alive_start(&association->keep_alive);
    return take_keep_alive(association, 0);
}

static bool prepare_feature(struct nvme_association *association, enum nvme_admin_opcode opcode,
                            enum nvme_feature feature, uint32_t value) {
    nvme_request_prepare(&association->request, (uint8_t)opcode, NULL, 0);
    put_le32(association->request.entry + NVME_DWORD_10, feature);
    put_le32(association->request.entry + NVME_DWORD_11, value);
    return association->setup.has_io_queue;
}

static bool ask_keep_alive(struct nvme_association *association) {
    return prepare_feature(association, NVME_GET_FEATURES, NVME_FEATURE_KEEP_ALIVE, 0);
}

static bool ask_for_one_queue(struct nvme_association *association) {
    return prepare_feature(association, NVME_SET_FEATURES, NVME_FEATURE_QUEUE_COUNT, 0);
}

static bool enable_events(struct nvme_association *association) {
    return get_le32(association->identity + NVME_CTRL_OAES) & NVME_EVENTS_NAMESPACES &&
           association->admin->commands_max >= SLOTS_TO_WATCH_EVENTS &&
           prepare_feature(association, NVME_SET_FEATURES, NVME_FEATURE_EVENTS,
                           NVME_EVENTS_NAMESPACES);
}

static bool watch_events(struct nvme_association *association, UNUSED uint64_t result) {
    nvme_event_watch_start(&association->events);
    return true;
}

static const struct start_step steps[] = {
    {"give its capabilities", ask_capabilities, take_capabilities, false},
    {"be enabled", enable, NULL, false},
    {"give its status", ask_status, take_status, false},
    {"identify itself", ask_identity, take_identity, false},
    {"give its keep-alive timeout", ask_keep_alive, take_keep_alive, true},
    {"grant an I/O queue", ask_for_one_queue, NULL, false},
    {"send events", enable_events, watch_events, true},
};

static void send_step(struct nvme_association *association) {
    if (association->admin->is_closing)
        return;
    while (association->step < array_length(steps) &&
           !steps[association->step].prepare(association))
        association->step++;
    if (association->step < array_length(steps))
        nvme_host_queue_submit(association->admin, &association->request);
    else if (association->setup.has_io_queue)
        open_io_queue(association);
    else
        association->setup.handler->ready(association->setup.owner);
}

static void step_answered(struct nvme_request *request) {
    struct nvme_association *association = association_of(request);
    const struct start_step *step = &steps[association->step];
    enum nvme_status status = nvme_request_status(request);
    if (status != NVME_SUCCESS && !step->is_optional) {
        nvme_host_queue_fail(association->admin, EPROTO, "the controller would not %s (status %#x)",
                             step->name, status);
    } else if (status != NVME_SUCCESS || !step->take || step->take(association, request->result)) {
        association->step++;
        send_step(association);
    }
}

static void poll_again(struct timer *timer) {
    send_step(container_of(timer, struct nvme_association, poll));
}

static void logged_in(struct nvme_login *login) {
    struct nvme_association *association = container_of(login, struct nvme_association, login);
    if (login->queue == association->admin) {
        association->controller_id = login->controller_id;
        send_step(association);
    } else if (!association->io->is_closing) {
        limit_io_queue(association);
        association->setup.handler->ready(association->setup.owner);
    }
}

struct nvme_association *nvme_associate(const struct nvme_association_setup *setup,
                                        struct error *error) {
    struct nvme_association *association = calloc(1, sizeof *association);
    if (!association) {
        fail_errno(error, "cannot connect");
        return NULL;
    }
    association->setup = *setup;
    association->admin = dial(association,
                              &(struct nvme_host_queue_setup){.controller_id = NVME_ANY_CONTROLLER,
                                                              .entries = NVME_ADMIN_ENTRIES},
                              error);
    if (!association->admin) {
        free(association);
        return NULL;
    }
    association->login.credentials = &association->setup.credentials;
    association->login.succeeded = logged_in;
    association->keep_alive.loop = setup->route.loop;
    association->keep_alive.timeout_ns = setup->credentials.keep_alive_ms * MILLISECOND_NS;
    association->keep_alive.admin = association->events.admin = association->admin;
    association->events.namespaces_changed = setup->handler->namespaces_changed;
    association->events.owner = setup->owner;
    association->request.answered = step_answered;
    association->poll.expired = poll_again;
    return association;
}
