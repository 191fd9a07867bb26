/* NVMe as a driver of the client's block engine. A connection is one association. */
#include "client/nvme/driver.h"

#include "client/block/remote_disk.h"
#include "client/nvme/fence.h"
#include "client/nvme/path.h"
#include "client/nvme/probe.h"
#include "client/nvme/status.h"

#include <errno.h>
#include <stdlib.h>

_Static_assert((int)NVME_HOST_ENTRIES_MAX <= (int)DRIVER_COMMANDS_MAX,
               "a queue's limit is passed on as it is");

struct nvme_driver_command {
    struct nvme_request request;
    struct nvme_driver *nvme;
    struct driver_command *source;
    struct deferred local_answer;
    uint8_t range[NVME_RANGE_BYTES];
};

struct nvme_driver {
    struct driver driver;
    struct backend_setup setup;
    const struct url *url; /* of the path in use */
    size_t path_index;
    struct nvme_association *association; /* NULL between connections */

    uint32_t writes_in_flight;
    bool has_lost_writes;
    struct driver_command *overdue; /* the owner has asked to abort it */
    struct nvme_fence fence;

    /* Commands are submitted only after the engine has accepted what the last probe found, so they
     * are encoded for the probe's own copy of it. */
    struct nvme_probe probe;
    struct nvme_driver_command commands[DRIVER_COMMANDS_MAX]; /* by tag */
};

static struct nvme_driver *nvme_of(const struct driver *driver) {
    return container_of(driver, struct nvme_driver, driver);
}

/* ---- Commands ---- */

static void encode_range(struct nvme_driver_command *command, enum nvme_io_opcode opcode,
                         uint16_t control) {
    const struct driver_command *source = command->source;
    unsigned shift = command->nvme->probe.block_shift;
    struct nvme_request *request = &command->request;
    nvme_request_prepare(request, (uint8_t)opcode, NULL, 0);
    put_le64(request->entry + NVME_IO_LBA, source->offset_bytes >> shift);
    put_le16(request->entry + NVME_IO_BLOCKS, (uint16_t)((source->length_bytes >> shift) - 1));
    put_le16(request->entry + NVME_IO_CONTROL, control);
    if (opcode == NVME_WRITE_ZEROES)
        return;
    request->data = source->data;
    request->data_bytes = source->length_bytes;
}

static void encode_discard(struct nvme_driver_command *command) {
    unsigned shift = command->nvme->probe.block_shift;
    put_le32(command->range + NVME_RANGE_BLOCKS, command->source->length_bytes >> shift);
    put_le64(command->range + NVME_RANGE_LBA, command->source->offset_bytes >> shift);
    nvme_request_prepare(&command->request, NVME_DATASET_MANAGEMENT, command->range,
                         sizeof command->range);
    command->request.entry[NVME_DWORD_11] = NVME_DATASET_DEALLOCATE;
}

/* False for an action that needs no command: the probe has just tested whether the disk is ready.
 */
static bool encode(struct nvme_driver_command *command) {
    enum driver_action action = command->source->action;
    if (action == DRIVER_READ)
        encode_range(command, NVME_READ, 0);
    else if (action == DRIVER_WRITE)
        encode_range(command, NVME_WRITE, command->source->is_fua ? NVME_IO_FUA : 0);
    else if (action == DRIVER_FLUSH)
        nvme_request_prepare(&command->request, NVME_FLUSH, NULL, 0);
    else if (action == DRIVER_DISCARD)
        encode_discard(command);
    else if (action == DRIVER_ZERO || action == DRIVER_ZERO_DEALLOCATE)
        encode_range(command, NVME_WRITE_ZEROES, action == DRIVER_ZERO ? 0 : NVME_IO_DEALLOCATE);
    else
        return false;
    put_le32(command->request.entry + NVME_NSID, command->nvme->url->lun);
    return true;
}

static void submit(struct driver *driver, struct driver_command *source) {
    struct nvme_driver *nvme = nvme_of(driver);
    struct nvme_driver_command *command = &nvme->commands[source->tag];
    command->source = source;
    nvme->writes_in_flight += driver_action_writes(source->action);
    if (encode(command))
        nvme_association_submit(nvme->association, &command->request);
    else
        loop_defer(nvme->setup.loop, &command->local_answer);
}

static void finish(struct nvme_driver_command *command, const struct driver_result *result) {
    struct nvme_driver *nvme = command->nvme;
    struct driver_command *source = command->source;
    bool was_overdue = nvme->overdue == source;
    if (driver_action_writes(source->action)) {
        nvme->writes_in_flight--;
        nvme->has_lost_writes |= result->status == DRIVER_LOST;
    }
    if (was_overdue)
        nvme->overdue = NULL;
    source->done(source, result);
    if (was_overdue && driver_status_is_answer(result->status))
        nvme->driver.handler->aborted(nvme->driver.owner, true);
}

static void answered(struct nvme_request *request) {
    struct nvme_driver_command *command =
        container_of(request, struct nvme_driver_command, request);
    struct driver_result result = {.status = DRIVER_GOOD, .is_short = request->is_short};
    struct error error;
    if (nvme_request_status(request) != NVME_SUCCESS)
        result =
            nvme_status_classify(request, nvme_probe_found_penstock(&command->nvme->probe), &error);
    /* A change may outlast the timeout, so the check moves on if there is another path. */
    if (nvme_request_status(request) == NVME_ANA_TRANSITION)
        result.disk_may_differ = command->nvme->setup.path_count > 1;
    finish(command, &result);
}

static void unanswered(struct nvme_request *request, bool was_sent) {
    finish(container_of(request, struct nvme_driver_command, request),
           &(struct driver_result){.status = was_sent ? DRIVER_LOST : DRIVER_UNSENT});
}

static void answer_locally(struct deferred *deferred) {
    finish(container_of(deferred, struct nvme_driver_command, local_answer),
           &(struct driver_result){.status = DRIVER_GOOD});
}

/* A target may ignore NVMe's Abort, and Linux's always does, so it takes a new controller to send a
 * command again. But a target other than Penstock cannot fence a write that is stuck in its disk,
 * so while it has any, the command is left to run. */
static void abort_command(struct driver *driver, struct driver_command *command) {
    struct nvme_driver *nvme = nvme_of(driver);
    nvme->overdue = command;
    if (!nvme->writes_in_flight || nvme_probe_found_penstock(&nvme->probe))
        nvme_association_close(nvme->association,
                               &(struct error){ETIMEDOUT, "timed out: a command is overdue"});
}

/* ---- What the association, the probe and the fence report ---- */

static void ready(void *owner) {
    struct nvme_driver *nvme = owner;
    struct driver *driver = &nvme->driver;
    driver->commands_max = nvme->association->io->commands_max;
    driver->transfer_bytes_max = nvme->association->transfer_bytes_max;
    driver->transport = nvme->association->io->transport;
    driver->handler->logged_in(driver->owner);
}

static void namespaces_changed(void *owner) {
    struct nvme_driver *nvme = owner;
    if (nvme->probe.association)
        nvme->probe.is_outdated = true;
    else
        nvme->driver.handler->may_differ(nvme->driver.owner);
}

static void closed(void *owner, const struct error *error) {
    struct nvme_driver *nvme = owner;
    nvme_probe_stop(&nvme->probe);
    nvme_fence_stop(&nvme->fence);
    for (size_t tag = 0; tag < array_length(nvme->commands); tag++) {
        struct nvme_driver_command *command = &nvme->commands[tag];
        if (list_is_linked(&command->local_answer.node)) {
            deferred_cancel(&command->local_answer);
            unanswered(&command->request, false);
        }
    }
    nvme->driver.handler->disconnected(nvme->driver.owner, error);
}

static void probed(struct nvme_probe *probe, const struct error *error) {
    struct driver *driver = &container_of(probe, struct nvme_driver, probe)->driver;
    driver->handler->identified(driver->owner, error ? NULL : &probe->description, error, false);
}

static void fenced(struct nvme_fence *fence) {
    struct driver *driver = &container_of(fence, struct nvme_driver, fence)->driver;
    driver->handler->fenced(driver->owner, true);
}

/* ---- The other operations ---- */

static bool connect_path(struct driver *driver, size_t path_index, struct error *error) {
    static const struct nvme_association_handler handler = {ready, namespaces_changed, closed};
    struct nvme_driver *nvme = nvme_of(driver);
    nvme->path_index = path_index;
    nvme->url = &nvme->setup.paths[path_index].url;
    nvme->association = nvme_path_connect(&nvme->setup, path_index, &handler, nvme, error);
    return nvme->association;
}

static bool release(struct driver *driver, struct error *error) {
    struct nvme_driver *nvme = nvme_of(driver);
    if (nvme->has_lost_writes)
        nvme_fence_note_loss(&nvme->fence, nvme->url, nvme->association, &nvme->probe.description);
    nvme->has_lost_writes = false;
    nvme_path_release(&nvme->setup.paths[nvme->path_index], nvme->association, error);
    nvme->association = NULL;
    return false;
}

static void identify(struct driver *driver) {
    struct nvme_driver *nvme = nvme_of(driver);
    nvme_probe_start(&nvme->probe, nvme->association, nvme->url->lun, driver->access_wait_ns);
}

static void fence(struct driver *driver) {
    struct nvme_driver *nvme = nvme_of(driver);
    driver->fence_wait_ns =
        nvme_fence_start(&nvme->fence, nvme->url, nvme->association, &nvme->probe.description);
}

static void ping(struct driver *driver) {
    nvme_keep_alive_send(&nvme_of(driver)->association->keep_alive);
}

static void log_out(struct driver *driver) {
    nvme_association_close(nvme_of(driver)->association, &(struct error){0, "logged out"});
}

static void disconnect(struct driver *driver, const struct error *why) {
    nvme_association_close(nvme_of(driver)->association, why);
}

/* The admin queue shows that a target is alive while its disk is slow. But it has a connection of
 * its own, so it says nothing for an I/O queue that the network has cut off. */
static uint64_t messages_received(const struct driver *driver) {
    const struct nvme_association *association = nvme_of(driver)->association;
    struct nvme_host_queue *io = association->io;
    if (io && io->mover->is_cut_off && io->mover->is_cut_off(io))
        return io->messages_received;
    return nvme_association_messages(association);
}

static void destroy(struct driver *driver) {
    free(nvme_of(driver));
}

static const struct driver_operations operations = {
    .connect = connect_path,
    .release = release,
    .identify = identify,
    .submit = submit,
    .abort = abort_command,
    .fence = fence,
    .ping = ping,
    .logout = log_out,
    .disconnect = disconnect,
    .messages_received = messages_received,
    .destroy = destroy,
};

struct backend *nvme_driver_open(const struct backend_setup *setup, struct error *error) {
    struct nvme_driver *nvme = calloc(1, sizeof *nvme);
    if (!nvme) {
        fail(error, ENOMEM, "no memory to open a disk");
        return NULL;
    }
    nvme->driver.operations = &operations;
    nvme->setup = *setup;
    nvme->probe.loop = setup->loop;
    nvme->probe.done = probed;
    nvme->fence = (struct nvme_fence){.setup = &nvme->setup, .done = fenced};
    for (size_t tag = 0; tag < array_length(nvme->commands); tag++)
        nvme->commands[tag] = (struct nvme_driver_command){
            .request = {.answered = answered, .unanswered = unanswered},
            .nvme = nvme,
            .local_answer.run = answer_locally,
        };
    return remote_disk_open(setup, &nvme->driver, error);
}
