/* Carries requests through a handle of the client library. */
#include "client/embedded.h"
#include "sim/driver.h"
#include "sim/faults.h"
#include "sim/server.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct library_driver {
    struct sim_driver driver;
    struct sim_world *world;
    struct sim_host *host;
    const struct host_plan *plan;
    struct penstock *disk;
    struct timer opening;
    struct list waiting; /* for the disk to open */
    bool is_open, is_leaving;
};

struct library_call {
    struct list_node node;
    struct library_driver *library;
    struct sim_request *request;
};

static void call_done(void *context, int result) {
    struct library_call *call = context;
    struct sim_request *request = call->request;
    const char *reason = result ? penstock_error(call->library->disk) : "";
    free(call);
    enum ending ending = result ? ENDING_FAILED : ENDING_DONE;
    /* Nobody is left to fence off the writes of a handle that was destroyed. */
    if (result == -ECANCELED)
        ending = ENDING_LOST;
    host_end_request(request, -result, ending, reason);
}

static int queue_call(struct penstock *disk, struct library_call *call) {
    const struct sim_request *request = call->request;
    const struct buffer *buffer = &request->buffer;
    uint64_t offset_bytes = request->offset_bytes;
    unsigned flags = request->durable ? PENSTOCK_DURABLE : 0;
    switch (request->type) {
    case READ:
        return penstock_queue_readv(disk, buffer->vector, buffer->count, offset_bytes, call_done,
                                    call);
    case WRITE:
        return penstock_queue_writev(disk, buffer->vector, buffer->count, offset_bytes, flags,
                                     call_done, call);
    case ZERO:
        return penstock_queue_zero(disk, request->length_bytes, offset_bytes,
                                   flags | (request->number % 2 ? PENSTOCK_NO_HOLE : 0), call_done,
                                   call);
    case DISCARD:
        return penstock_queue_discard(disk, request->length_bytes, offset_bytes, call_done, call);
    default:
        return penstock_queue_flush(disk, call_done, call);
    }
}

static void queue_waiting_calls(struct library_driver *library) {
    for (struct list_node *node; library->is_open && (node = list_pop(&library->waiting));)
        check(queue_call(library->disk, container_of(node, struct library_call, node)) == 0,
              "the library refused a request: %s", penstock_error(library->disk));
}

static void submit(struct sim_driver *driver, struct sim_request *request) {
    struct library_driver *library = container_of(driver, struct library_driver, driver);
    struct library_call *call = allocate(1, sizeof *call);
    *call = (struct library_call){.library = library, .request = request};
    list_append(&library->waiting, &call->node);
    queue_waiting_calls(library);
}

static void opened(void *context, int result) {
    struct library_driver *library = context;
    if (library->is_leaving)
        return;
    library->is_open = result == 0;
    queue_waiting_calls(library);
    if (library->is_open)
        return;
    trace("cannot open: %s", penstock_error(library->disk));
    check(faults_were_injected(library->world->faults), "cannot open the disk: %s",
          penstock_error(library->disk));
    timer_start(library->world->loop, &library->opening, SECOND_NS);
}

static void open_disk(struct timer *timer) {
    struct library_driver *library = container_of(timer, struct library_driver, opening);
    const struct host_plan *plan = library->plan;
    struct sim_server_url urls[PATHS_MAX];
    const char *texts[PATHS_MAX];
    for (unsigned path = 0; path < plan->path_count; path++) {
        urls[path] = sim_server_url(plan->transports[path], path, plan->disk);
        texts[path] = urls[path].text;
    }
    check(penstock_queue_open(library->disk, texts, plan->path_count, opened, library) == 0, "%s",
          penstock_error(library->disk));
}

static void destroyed(void *context, int result) {
    struct library_driver *library = context;
    for (struct list_node *node; (node = list_pop(&library->waiting));) {
        struct library_call *call = container_of(node, struct library_call, node);
        host_end_request(call->request, ECANCELED, ENDING_ABORTED, "the disk was never open");
        free(call);
    }
    host_has_left(library->host);
    free(library);
}

static void leave(struct sim_driver *driver) {
    struct library_driver *library = container_of(driver, struct library_driver, driver);
    library->is_leaving = true;
    timer_cancel(library->world->loop, &library->opening);
    client_start_destroy(library->disk, destroyed, library);
}

static void trace_notice(void *context, const char *text) {
    trace("notice: %s", text);
}

static void set_number(struct penstock *disk, const char *name, int digits, unsigned value) {
    char text[40];
    (void)snprintf(text, sizeof text, "%0*u", digits, value);
    check(penstock_set_option(disk, name, text) == 0, "%s", penstock_error(disk));
}

struct sim_driver *library_driver_create(struct sim_world *world, struct sim_host *host,
                                         unsigned number) {
    struct library_driver *library = allocate(1, sizeof *library);
    *library = (struct library_driver){
        .driver = {submit, leave, (1U << REQUEST_TYPES) - 1},
        .world = world,
        .host = host,
        .plan = &world->plan->hosts[number],
        .disk = client_create_embedded(world->loop, world->client_provider),
        .opening.expired = open_disk,
    };
    check(library->disk, "the simulator is out of memory");
    list_init(&library->waiting);
    penstock_on_notice(library->disk, trace_notice, NULL);
    set_number(library->disk, "timeout", 1, library->plan->timeout_seconds);
    set_number(library->disk, "port_id", 32, (number + 1) * 101010101);
    open_disk(&library->opening);
    return &library->driver;
}
