/* SCSI as a driver of the client's block engine. A connection is one login of an initiator, a disk
 * is identified by the probe, and lost writes are fenced with a LOGICAL UNIT RESET. */
#include "client/scsi/driver.h"

#include "client/block/remote_disk.h"
#include "client/scsi/command.h"
#include "client/scsi/login.h"

#include <errno.h>
#include <stdlib.h>

_Static_assert((int)INITIATOR_COMMANDS_MAX <= (int)DRIVER_COMMANDS_MAX,
               "an initiator's limit is passed on as it is");

struct scsi_driver {
    struct driver driver;
    struct loop *loop;
    struct initiator *initiator;   /* NULL between connections */
    struct login_history *history; /* of the path in use */
    bool is_fencing;               /* the task management function in flight is not an abort */

    /* Commands are submitted only after the engine has accepted what the last probe found, so they
     * are encoded for the probe's own copy of it. */
    struct scsi_probe probe;

    struct login_history histories[CLIENT_PATHS_MAX];
    struct encoded_command commands[DRIVER_COMMANDS_MAX]; /* by tag */
};

static struct scsi_driver *scsi_of(const struct driver *driver) {
    return container_of(driver, struct scsi_driver, driver);
}

/* ---- What the initiator and the probe report ---- */

static void ready(void *owner) {
    struct scsi_driver *scsi = owner;
    struct driver *driver = &scsi->driver;
    driver->commands_max = scsi->initiator->commands_max;
    driver->transfer_bytes_max = scsi->initiator->transfer_bytes_max;
    driver->transport = scsi->initiator->transport;
    driver->is_reinstated = scsi->initiator->reinstated;
    driver->target_port = scsi->initiator->target_port;
    driver->handler->logged_in(driver->owner);
}

static void managed(void *owner, bool succeeded) {
    struct scsi_driver *scsi = owner;
    if (scsi->is_fencing)
        scsi->driver.handler->fenced(scsi->driver.owner, succeeded);
    else
        scsi->driver.handler->aborted(scsi->driver.owner, succeeded);
}

static void closed(void *owner, const struct error *error) {
    struct scsi_driver *scsi = owner;
    scsi_probe_stop(&scsi->probe);
    scsi->driver.handler->disconnected(scsi->driver.owner, error);
}

static void probed(struct scsi_probe *probe, const struct error *error) {
    struct driver *driver = &container_of(probe, struct scsi_driver, probe)->driver;
    driver->handler->identified(driver->owner, error ? NULL : &probe->unit.description, error,
                                probe->saw_power_on);
}

/* ---- Operations ---- */

static bool connect_path(struct driver *driver, size_t path_index, struct error *error) {
    static const struct initiator_handler handler = {ready, managed, closed};
    struct scsi_driver *scsi = scsi_of(driver);
    scsi->history = &scsi->histories[path_index];
    scsi->initiator = login_connect(scsi->loop, scsi->history, &handler, NULL, scsi, error);
    return scsi->initiator;
}

static bool release(struct driver *driver, struct error *error) {
    struct scsi_driver *scsi = scsi_of(driver);
    bool tries_again = login_ended(scsi->history, scsi->initiator, error);
    if (scsi->initiator)
        scsi->initiator->operations->destroy(scsi->initiator);
    scsi->initiator = NULL;
    return tries_again;
}

static void identify(struct driver *driver) {
    struct scsi_driver *scsi = scsi_of(driver);
    scsi_probe_start(&scsi->probe, scsi->initiator, (uint16_t)scsi->history->path->url.lun);
}

static void submit(struct driver *driver, struct driver_command *command) {
    struct scsi_driver *scsi = scsi_of(driver);
    struct encoded_command *encoded = &scsi->commands[command->tag];
    encoded_command_fill(encoded, command);
    scsi->initiator->operations->submit(scsi->initiator, &encoded->scsi);
}

static void abort_task(struct driver *driver, struct driver_command *command) {
    struct scsi_driver *scsi = scsi_of(driver);
    scsi->is_fencing = false;
    scsi->initiator->operations->manage(scsi->initiator, SCSI_ABORT_TASK, scsi->probe.unit.lun,
                                        &scsi->commands[command->tag].scsi);
}

static void reset_lun(struct driver *driver) {
    struct scsi_driver *scsi = scsi_of(driver);
    scsi->is_fencing = true;
    scsi->initiator->operations->manage(scsi->initiator, SCSI_LUN_RESET, scsi->probe.unit.lun,
                                        NULL);
}

static void ping(struct driver *driver) {
    struct initiator *initiator = scsi_of(driver)->initiator;
    initiator->operations->ping(initiator);
}

static void log_out(struct driver *driver) {
    struct initiator *initiator = scsi_of(driver)->initiator;
    initiator->operations->logout(initiator);
}

static void disconnect(struct driver *driver, const struct error *why) {
    struct initiator *initiator = scsi_of(driver)->initiator;
    initiator->operations->close(initiator, why->code, why->message);
}

static uint64_t messages_received(const struct driver *driver) {
    return scsi_of(driver)->initiator->messages_received;
}

static void destroy(struct driver *driver) {
    free(scsi_of(driver));
}

static const struct driver_operations operations = {
    .connect = connect_path,
    .release = release,
    .identify = identify,
    .submit = submit,
    .abort = abort_task,
    .fence = reset_lun,
    .fence_refusal = "the target refused a LUN RESET",
    .ping = ping,
    .logout = log_out,
    .disconnect = disconnect,
    .messages_received = messages_received,
    .raw_may_write = raw_scsi_may_write,
    .destroy = destroy,
};

struct backend *scsi_driver_open(const struct backend_setup *setup, struct error *error) {
    struct scsi_driver *scsi = calloc(1, sizeof *scsi);
    if (!scsi) {
        fail(error, ENOMEM, "no memory to open a disk");
        return NULL;
    }
    scsi->driver.operations = &operations;
    scsi->loop = setup->loop;
    scsi_probe_init(&scsi->probe, setup->loop, probed);
    for (size_t i = 0; i < setup->path_count; i++)
        scsi->histories[i].path = &setup->paths[i];
    for (size_t tag = 0; tag < array_length(scsi->commands); tag++)
        encoded_command_init(&scsi->commands[tag], &scsi->probe.unit);
    return remote_disk_open(setup, &scsi->driver, error);
}
