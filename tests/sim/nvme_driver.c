/* Carries requests through a bare NVMe association. When that ends, it does what Linux does: it
 * sends its writes again through the next controller, without waiting for the old one to expire,
 * and trusts the server. */
#include "nvme/host/association.h"
#include "sim/driver.h"
#include "sim/network.h"
#include "sim/server.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEEP_ALIVE_MS = 5000, SILENT_TICKS_MAX = 12 };
#define TICK_NS SECOND_NS

struct bare_host {
    struct sim_driver driver;
    struct sim_world *world;
    struct sim_host *host;
    const struct host_plan *plan;
    char name[64];
    struct nvme_association *association;
    bool is_ready, is_leaving;
    unsigned number, connection_count;

    struct list waiting, sent;
    struct list refused; /* to send again at the next tick */
    uint32_t sent_count, silent_ticks;
    struct timer tick, unplugging, connecting;
};

struct bare_command {
    struct list_node node;
    struct bare_host *owner;
    struct sim_request *request;
    uint32_t done_bytes; /* a large request takes several commands, one after another */
    bool may_still_land;
    struct nvme_request nvme;
};

static struct bare_command *command_at(struct list_node *node) {
    return container_of(node, struct bare_command, node);
}

static void end_command(struct bare_command *command, int code, const char *reason) {
    struct sim_request *request = command->request;
    enum ending ending = code ? ENDING_ABORTED : ENDING_DONE;
    /* The lost copy of a write that then failed may be in the store still. */
    if (code && command->may_still_land)
        ending = command->owner->is_leaving ? ENDING_LOST : ENDING_FAILED;
    free(command);
    host_end_request(request, code, ending, reason);
}

static void send_command(struct bare_host *owner, struct bare_command *command) {
    const struct sim_request *request = command->request;
    struct nvme_request *nvme = &command->nvme;
    uint32_t block_bytes = owner->world->plan->disks[owner->plan->disk].block_bytes;
    uint32_t length_bytes =
        min32(request->length_bytes - command->done_bytes,
              owner->association->transfer_bytes_max / block_bytes * block_bytes);
    nvme_request_prepare(nvme, request->type == WRITE ? NVME_WRITE : NVME_READ, NULL, length_bytes);
    nvme->data = (struct vector_cursor){request->buffer.vector, command->done_bytes};
    put_le32(nvme->entry + NVME_NSID, owner->plan->disk + 1);
    put_le64(nvme->entry + NVME_IO_LBA,
             (request->offset_bytes + command->done_bytes) / block_bytes);
    put_le16(nvme->entry + NVME_IO_BLOCKS, length_bytes / block_bytes - 1);
    put_le16(nvme->entry + NVME_IO_CONTROL, request->durable ? NVME_IO_FUA : 0);
    list_append(&owner->sent, &command->node);
    owner->sent_count++;
    nvme_association_submit(owner->association, nvme);
    if (!owner->unplugging.running && request->number < owner->plan->request_count &&
        world_one_in(owner->world, owner->plan->unplug_one_in))
        timer_start(owner->world->loop, &owner->unplugging, world_moment_ns(owner->world));
}

static void send_commands(struct bare_host *owner) {
    while (owner->is_ready && owner->sent_count < owner->association->io->commands_max &&
           !list_is_empty(&owner->waiting))
        send_command(owner, command_at(list_pop(&owner->waiting)));
}

static struct bare_command *take_back(struct nvme_request *nvme) {
    struct bare_command *command = container_of(nvme, struct bare_command, nvme);
    list_remove(&command->node);
    command->owner->sent_count--;
    return command;
}

static void answered(struct nvme_request *nvme) {
    struct bare_command *command = take_back(nvme);
    struct bare_host *owner = command->owner;
    enum nvme_status status = nvme_request_status(nvme);
    owner->silent_ticks = 0;
    check(status || !nvme->is_short, "a good command moved too few of its bytes");
    command->done_bytes += status ? 0 : nvme->data_bytes;
    if (command->done_bytes == command->request->length_bytes) {
        end_command(command, 0, "");
    } else if (status == NVME_SUCCESS) {
        list_prepend(&owner->waiting, &command->node);
    } else if (status == NVME_WRITE_FAULT || status == NVME_READ_ERROR ||
               status == NVME_CAPACITY_EXCEEDED) {
        end_command(command, EIO, "the medium failed");
    } else {
        check(!(nvme->status & NVME_DO_NOT_RETRY), "a command failed with status %#x", status);
        list_append(&owner->refused, &command->node);
    }
    send_commands(owner);
}

static void unanswered(struct nvme_request *nvme, bool was_sent) {
    struct bare_command *command = take_back(nvme);
    command->owner->is_ready = false;
    command->may_still_land |= was_sent;
    command->owner->world->statistics->lost_writes += was_sent && command->request->type == WRITE;
    list_append(&command->owner->waiting, &command->node);
}

static void submit(struct sim_driver *driver, struct sim_request *request) {
    struct bare_host *owner = container_of(driver, struct bare_host, driver);
    struct bare_command *command = allocate(1, sizeof *command);
    *command = (struct bare_command){.owner = owner,
                                     .request = request,
                                     .nvme = {.answered = answered, .unanswered = unanswered}};
    list_append(&owner->waiting, &command->node);
    send_commands(owner);
}

static void unplug(struct timer *timer) {
    struct bare_host *owner = container_of(timer, struct bare_host, unplugging);
    trace("fault: the host's link goes down");
    for (size_t i = 0; i < network_connection_count(owner->world); i++)
        network_silence(owner->world, i);
    owner->is_ready = false;
    nvme_association_close(owner->association, &(struct error){ENETDOWN, "its link went down"});
}

static void tick(struct timer *timer) {
    struct bare_host *owner = container_of(timer, struct bare_host, tick);
    timer_start(owner->world->loop, timer, TICK_NS);
    owner->silent_ticks = owner->is_ready && !owner->sent_count ? 0 : owner->silent_ticks + 1;
    if (owner->silent_ticks > SILENT_TICKS_MAX) {
        owner->is_ready = false;
        nvme_association_close(owner->association, &(struct error){ETIMEDOUT, "it timed out"});
    }
    list_splice(&owner->waiting, &owner->refused);
    send_commands(owner);
}

/* ---- Connecting and leaving ---- */

static void ready(void *context) {
    struct bare_host *owner = context;
    owner->is_ready = !owner->is_leaving;
    owner->silent_ticks = 0;
    send_commands(owner);
}

static void ignore_change(void *context) {
}

static void closed(void *context, const struct error *error) {
    struct bare_host *owner = context;
    trace("the association closed: %s", error->message);
    check(!owner->sent_count, "an association closed before it had ended its commands");
    check(error->code != EPROTO && (owner->world->plan->faults || owner->is_leaving),
          "an association ended for no cause: %s", error->message);
    bool reconnects_at_once = owner->association->io && !world_one_in(owner->world, 4);
    nvme_association_destroy(owner->association);
    owner->association = NULL;
    owner->is_ready = false;
    owner->silent_ticks = 0;
    list_splice(&owner->waiting, &owner->refused);
    timer_cancel(owner->world->loop, &owner->tick);
    timer_cancel(owner->world->loop, &owner->unplugging);
    timer_start(owner->world->loop, &owner->connecting,
                reconnects_at_once ? world_moment_ns(owner->world) : TICK_NS);
}

static void finish_leaving(struct bare_host *owner) {
    for (struct list_node *node; (node = list_pop(&owner->waiting));)
        end_command(command_at(node), ECANCELED, "the host left");
    host_has_left(owner->host);
    free(owner);
}

static void connect_or_finish(struct timer *timer) {
    static const struct nvme_association_handler handler = {ready, ignore_change, closed};
    struct bare_host *owner = container_of(timer, struct bare_host, connecting);
    struct sim_world *world = owner->world;
    if (owner->is_leaving) {
        finish_leaving(owner);
        return;
    }
    unsigned path = owner->connection_count++ % owner->plan->path_count;
    enum transport transport = owner->plan->transports[path];
    struct nvme_association_setup setup = {
        .route = {.loop = world->loop,
                  .provider = transport == TRANSPORT_NVME_RDMA ? world->client_provider : NULL,
                  .address = sim_server_address(transport, path),
                  .header_digest = world_one_in(world, 2),
                  .data_digest = world_one_in(world, 2)},
        .credentials = {.subsystem_nqn = SIM_SUBSYSTEM_NAME,
                        .host_nqn = owner->name,
                        .host_id = {owner->number + 1},
                        .keep_alive_ms = KEEP_ALIVE_MS},
        .has_io_queue = true,
        .handler = &handler,
        .owner = owner,
    };
    struct error error;
    owner->association = nvme_associate(&setup, &error);
    check(owner->association, "%s", error.message);
    timer_start(world->loop, &owner->tick, TICK_NS);
}

static void leave(struct sim_driver *driver) {
    struct bare_host *owner = container_of(driver, struct bare_host, driver);
    owner->is_leaving = true;
    owner->is_ready = false;
    if (owner->association)
        nvme_association_close(owner->association, &(struct error){ECANCELED, "the host left"});
}

struct sim_driver *nvme_driver_create(struct sim_world *world, struct sim_host *host,
                                      unsigned number) {
    struct bare_host *owner = allocate(1, sizeof *owner);
    *owner = (struct bare_host){
        .driver = {submit, leave, 1U << READ | 1U << WRITE},
        .world = world,
        .host = host,
        .plan = &world->plan->hosts[number],
        .number = number,
        .tick.expired = tick,
        .unplugging.expired = unplug,
        .connecting.expired = connect_or_finish,
    };
    (void)snprintf(owner->name, sizeof owner->name, "nqn.2026-12.invalid.penstock:host%u", number);
    list_init(&owner->waiting);
    list_init(&owner->sent);
    list_init(&owner->refused);
    connect_or_finish(&owner->connecting);
    return &owner->driver;
}
