/* The server's procedures of the program that rpc_program.h describes. */
#include "sim/rpc_program.h"

#include "sim/medium.h"

#include <stdlib.h>

/* A call's workspace. */
struct program_job {
    struct store_request request;
    struct rpc_call *call;
    struct store *store;
    struct timer delay;
    struct xdr_bytes data; /* of a write; it must last as long as the call */
    uint8_t *room;         /* for a read */
};

static void stored(struct store_request *request, int code) {
    struct program_job *job = container_of(request, struct program_job, request);
    struct rpc_call *call = job->call;
    uint32_t length_bytes = code ? 0 : request->length_bytes;
    xdr_put32(&call->results, code);
    if (request->action == STORE_READ)
        rpc_put_payload(call, memcpy(job->room, request->buffer, length_bytes), length_bytes);
    else
        xdr_put32(&call->results, length_bytes);
    free(request->buffer);
    rpc_reply(call);
}

static void submit(struct timer *timer) {
    struct program_job *job = container_of(timer, struct program_job, delay);
    struct store_request *request = &job->request;
    request->length_bytes -= request->length_bytes % job->store->block_bytes;
    check(request->length_bytes || request->action == STORE_FLUSH, "a call has room for no block");
    request->buffer = aligned_alloc(PAGE_BYTES, round_up(request->length_bytes + 1, PAGE_BYTES));
    if (request->action == STORE_WRITE)
        memcpy(request->buffer, job->data.bytes, request->length_bytes);
    struct store_queue *queue = job->store->operations->queue(job->store, job->call->origin->shard);
    queue->submit(queue, request);
}

static void submit_later(struct rpc_call *call) {
    struct sim_world *world = call->context;
    timer_start(world->loop, &((struct program_job *)call->workspace)->delay,
                world_spread(world, world->plan->network.delay_ns_max));
}

static void room_granted(struct rpc_call *call) {
    struct program_job *job = call->workspace;
    uint32_t length_bytes = job->request.length_bytes;
    job->room = rpc_payload_room(call, XDR_UNIT_BYTES, 0, &length_bytes);
    job->request.length_bytes = length_bytes;
    submit_later(call);
}

static void serve(struct rpc_call *call) {
    struct sim_world *world = call->context;
    struct xdr_reader *arguments = &call->arguments;
    struct program_job *job = call->workspace;
    uint32_t disk = xdr_get_at_most(arguments, world->plan->disk_count - 1);
    *job = (struct program_job){
        .request = {.action = STORE_FLUSH, .offset_bytes = xdr_get64(arguments), .done = stored},
        .call = call,
        .store = medium_store(world->media[disk]),
        .delay.expired = submit,
    };
    struct store_request *request = &job->request;
    if (call->header.procedure == PROCEDURE_READ) {
        request->action = STORE_READ;
        request->length_bytes = xdr_get32(arguments);
    } else if (call->header.procedure == PROCEDURE_WRITE) {
        request->action = STORE_WRITE;
        request->durable =
            xdr_get_bool(arguments) || world->plan->disks[disk].write_cache == WRITE_CACHE_OFF;
        job->data = xdr_get_payload(arguments);
        request->length_bytes = job->data.length_bytes;
    }
    check(!arguments->failed, "a call's arguments were damaged on the way");
    if (request->action == STORE_READ)
        rpc_reserve(call, request->length_bytes + 2 * XDR_UNIT_BYTES, room_granted);
    else
        submit_later(call);
}

struct rpc_program simulated_program(struct sim_world *world) {
    return (struct rpc_program){
        PROGRAM_NUMBER, PROGRAM_VERSION, PROCEDURE_COUNT, sizeof(struct program_job), serve, world};
}
