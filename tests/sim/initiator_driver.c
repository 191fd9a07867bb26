/* Carries requests through a bare SCSI initiator. The library aborts only what is overdue; this
 * aborts commands at any moment, above all while their data is moving. With two paths it fails
 * over as multipath does: it resends on the other path with no reset, and trusts the server. */
#include "client/scsi/login.h"
#include "client/scsi/status.h"
#include "scsi/wire.h"
#include "sim/driver.h"
#include "sim/faults.h"
#include "sim/server.h"

#include <errno.h>
#include <stdlib.h>

enum { OVERDUE_TICKS = 4, SILENT_TICKS_MAX = 12 };
#define TICK_NS SECOND_NS

struct initiator_driver {
    struct sim_driver driver;
    struct sim_world *world;
    struct sim_host *host;
    const struct host_plan *plan;
    struct backend_path path;
    struct login_history history;
    struct initiator *initiator;
    bool is_ready, is_leaving;
    unsigned number, connection_count;

    struct list waiting, sent;
    uint32_t sent_count;
    bool is_aborting;
    struct timer tick, random_abort, connecting;
    uint64_t ticks, received_count, received_tick;
};

struct sim_command {
    struct list_node node;
    struct initiator_driver *owner;
    struct sim_request *request;
    uint32_t done_bytes; /* a large request takes several commands, one after another */
    uint64_t sent_tick;
    bool is_unwanted, may_still_land;
    struct initiator_command scsi;
};

static struct sim_command *command_at(struct list_node *node) {
    return container_of(node, struct sim_command, node);
}

static void end_command(struct sim_command *command, int code, const char *reason) {
    struct sim_request *request = command->request;
    enum ending ending = code ? ENDING_ABORTED : ENDING_DONE;
    if (command->may_still_land)
        ending = ENDING_LOST;
    free(command);
    host_end_request(request, code, ending, reason);
}

static void send_command(struct initiator_driver *owner, struct sim_command *command) {
    const struct sim_request *request = command->request;
    struct initiator_command *scsi = &command->scsi;
    uint32_t block_bytes = owner->world->plan->disks[owner->plan->disk].block_bytes;
    scsi->skip_bytes = command->done_bytes;
    scsi->length_bytes =
        min32(request->length_bytes - command->done_bytes, owner->initiator->transfer_bytes_max);
    put_be64(scsi->cdb + 2, (request->offset_bytes + command->done_bytes) / block_bytes);
    put_be32(scsi->cdb + 10, scsi->length_bytes / block_bytes);
    command->sent_tick = owner->ticks;
    list_append(&owner->sent, &command->node);
    owner->sent_count++;
    owner->initiator->operations->submit(owner->initiator, scsi);
    if (!owner->random_abort.running && request->number < owner->plan->request_count &&
        world_one_in(owner->world, owner->plan->abort_one_in))
        timer_start(owner->world->loop, &owner->random_abort, world_moment_ns(owner->world));
}

static void send_commands(struct initiator_driver *owner) {
    while (owner->is_ready && owner->sent_count < owner->initiator->commands_max &&
           !list_is_empty(&owner->waiting))
        send_command(owner, command_at(list_pop(&owner->waiting)));
}

static void take_status(struct initiator_driver *owner, struct sim_command *command) {
    struct error error;
    enum driver_status status = status_classify(&command->scsi, &error);
    if (status == DRIVER_GOOD) {
        check(command->scsi.transferred_bytes == command->scsi.length_bytes,
              "a good command moved %u of its %u bytes", command->scsi.transferred_bytes,
              command->scsi.length_bytes);
        command->done_bytes += command->scsi.length_bytes;
    }
    if (command->done_bytes == command->request->length_bytes)
        end_command(command, 0, "");
    else if (status == DRIVER_GOOD || status == DRIVER_RETRY)
        list_prepend(&owner->waiting, &command->node);
    else
        end_command(command, error.code, error.message);
}

static void command_done(struct initiator_command *scsi, enum initiator_outcome outcome) {
    struct sim_command *command = container_of(scsi, struct sim_command, scsi);
    struct initiator_driver *owner = command->owner;
    list_remove(&command->node);
    owner->sent_count--;
    owner->is_ready &= outcome == OUTCOME_ANSWERED || outcome == OUTCOME_ABORTED;
    owner->world->statistics->aborted_commands += outcome == OUTCOME_ABORTED;
    command->may_still_land |= outcome == OUTCOME_LOST;
    if (outcome == OUTCOME_ANSWERED)
        take_status(owner, command);
    else if (outcome == OUTCOME_ABORTED && command->is_unwanted)
        end_command(command, ECANCELED, "aborted");
    else
        list_append(&owner->waiting, &command->node);
    send_commands(owner);
}

static void submit(struct sim_driver *driver, struct sim_request *request) {
    struct initiator_driver *owner = container_of(driver, struct initiator_driver, driver);
    struct sim_command *command = allocate(1, sizeof *command);
    bool writes = request->type == WRITE;
    command->owner = owner;
    command->request = request;
    command->scsi = (struct initiator_command){
        .lun = scsi_lun_encode(owner->plan->disk),
        .cdb = {writes ? SCSI_OP_WRITE_16 : SCSI_OP_READ_16, request->durable ? SCSI_CDB_FUA : 0},
        .direction = writes ? SCSI_DATA_OUT : SCSI_DATA_IN,
        .vector = request->buffer.vector,
        .done = command_done,
    };
    list_append(&owner->waiting, &command->node);
    send_commands(owner);
}

/* ---- Aborts ---- */

static void abort_command(struct initiator_driver *owner, struct sim_command *command) {
    trace("aborting %u", command->request->number);
    owner->is_aborting = true;
    owner->initiator->operations->manage(owner->initiator, SCSI_ABORT_TASK, command->scsi.lun,
                                         &command->scsi);
}

/* The oldest commands are the likeliest to be moving data. */
static void abort_at_random(struct timer *timer) {
    struct initiator_driver *owner = container_of(timer, struct initiator_driver, random_abort);
    if (!owner->is_ready || owner->is_aborting || !owner->sent_count)
        return;
    struct list_node *node = list_first(&owner->sent);
    for (uint64_t place = world_spread(owner->world, owner->sent_count); place > 1; place--)
        node = node->next;
    if (command_at(node)->request->number >= owner->plan->request_count)
        return;
    if (world_one_in(owner->world, 4))
        owner->initiator->operations->ping(owner->initiator);
    command_at(node)->is_unwanted = true;
    abort_command(owner, command_at(node));
}

static void managed(void *context, bool succeeded) {
    check(succeeded, "the target would not abort a command");
    ((struct initiator_driver *)context)->is_aborting = false;
}

static void tick(struct timer *timer) {
    struct initiator_driver *owner = container_of(timer, struct initiator_driver, tick);
    struct initiator *initiator = owner->initiator;
    owner->ticks++;
    timer_start(owner->world->loop, timer, TICK_NS);
    if (initiator->messages_received != owner->received_count ||
        (owner->is_ready && !owner->sent_count && !owner->is_aborting)) {
        owner->received_count = initiator->messages_received;
        owner->received_tick = owner->ticks;
    }
    struct list_node *oldest = list_first(&owner->sent);
    if (owner->ticks - owner->received_tick > SILENT_TICKS_MAX) {
        owner->is_ready = false;
        login_time_out(initiator, SILENT_TICKS_MAX * TICK_NS);
    } else if (owner->is_ready && oldest) {
        initiator->operations->ping(initiator);
        if (!owner->is_aborting && owner->ticks - command_at(oldest)->sent_tick > OVERDUE_TICKS)
            abort_command(owner, command_at(oldest));
    }
}

/* ---- Connecting and leaving ---- */

static void ready(void *context) {
    struct initiator_driver *owner = context;
    owner->is_ready = !owner->is_leaving;
    if (owner->initiator->reinstated || owner->plan->path_count > 1)
        list_each (node, &owner->waiting)
            command_at(node)->may_still_land = false;
    send_commands(owner);
}

static void closed(void *context, const struct error *error) {
    struct initiator_driver *owner = context;
    trace("the initiator closed: %s", error->message);
    check(!owner->sent_count, "an initiator closed before it had ended its commands");
    bool reconnects_at_once = owner->plan->path_count == 1 && owner->initiator->commands_max &&
                              !world_one_in(owner->world, 4);
    owner->initiator->operations->destroy(owner->initiator);
    owner->initiator = NULL;
    owner->is_ready = owner->is_aborting = false;
    timer_cancel(owner->world->loop, &owner->tick);
    timer_start(owner->world->loop, &owner->connecting,
                reconnects_at_once ? world_moment_ns(owner->world) : TICK_NS);
}

static void finish_leaving(struct initiator_driver *owner) {
    for (struct list_node *node; (node = list_pop(&owner->waiting));)
        end_command(command_at(node), ECANCELED, "the host left");
    timer_cancel(owner->world->loop, &owner->random_abort);
    host_has_left(owner->host);
    free(owner);
}

static void choose_path(struct initiator_driver *owner) {
    unsigned path = owner->connection_count++ % owner->plan->path_count;
    if (owner->connection_count > 1 && owner->plan->path_count == 1)
        return;
    struct client_options options;
    client_options_init(&options);
    memset(options.port_id, (int)(owner->number + 1 + 16 * path), sizeof options.port_id);
    struct url *url = &owner->path.url;
    struct error error;
    check(url_parse(url,
                    sim_server_url(owner->plan->transports[path], path, owner->plan->disk).text,
                    &options, &error),
          "%s", error.message);
    address_parse(&owner->path.address, url->host, url->port);
}

static void connect_or_finish(struct timer *timer) {
    static const struct initiator_handler handler = {ready, managed, closed};
    struct initiator_driver *owner = container_of(timer, struct initiator_driver, connecting);
    if (owner->is_leaving) {
        finish_leaving(owner);
        return;
    }
    struct error error;
    choose_path(owner);
    owner->history = (struct login_history){.path = &owner->path};
    owner->initiator =
        login_connect(owner->world->loop, &owner->history, &handler, NULL, owner, &error);
    check(owner->initiator, "%s", error.message);
    owner->received_count = 0;
    owner->received_tick = owner->ticks;
    timer_start(owner->world->loop, &owner->tick, TICK_NS);
}

static void leave(struct sim_driver *driver) {
    struct initiator_driver *owner = container_of(driver, struct initiator_driver, driver);
    struct initiator *initiator = owner->initiator;
    bool logs_out = owner->is_ready && !owner->sent_count;
    owner->is_leaving = true;
    owner->is_ready = false;
    if (logs_out)
        initiator->operations->logout(initiator);
    else if (initiator)
        initiator->operations->close(initiator, ECANCELED, "the host left");
}

struct sim_driver *initiator_driver_create(struct sim_world *world, struct sim_host *host,
                                           unsigned number) {
    const struct host_plan *plan = &world->plan->hosts[number];
    struct initiator_driver *owner = allocate(1, sizeof *owner);
    *owner = (struct initiator_driver){
        .driver = {submit, leave, 1U << READ | 1U << WRITE},
        .world = world,
        .host = host,
        .plan = plan,
        .number = number,
        .path.provider = world->client_provider,
        .tick.expired = tick,
        .random_abort.expired = abort_at_random,
        .connecting.expired = connect_or_finish,
    };
    list_init(&owner->waiting);
    list_init(&owner->sent);
    connect_or_finish(&owner->connecting);
    return &owner->driver;
}
