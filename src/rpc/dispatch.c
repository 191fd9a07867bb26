/* A call's way to its program, and its results' way back. */
#include "rpc/connection.h"

#include <errno.h>

static struct rpc_slot *slot_of(struct rpc_call *call) {
    return container_of(call, struct rpc_slot, call);
}

static void send_results(struct rpc_slot *slot, enum rpc_status status) {
    struct xdr_writer *results = &slot->call.results;
    uint8_t *message = results->start - RPC_REPLY_HEADER_BYTES;
    struct xdr_writer header = xdr_writer(message, RPC_REPLY_HEADER_BYTES);
    rpc_put_reply(&header, slot->call.header.xid, status);
    rpc_buffer_give(&slot->long_call);
    slot->connection->counts.refused_calls += status != RPC_SUCCESS;
    slot->connection->transport->send(slot, message,
                                      xdr_written_bytes(&header) + xdr_written_bytes(results));
}

void rpc_reply(struct rpc_call *call) {
    if (call->results.failed)
        rpc_fail(call, RPC_SYSTEM_ERROR);
    else
        send_results(slot_of(call), RPC_SUCCESS);
}

void rpc_fail(struct rpc_call *call, enum rpc_status status) {
    xdr_rewind(&call->results, 0);
    send_results(slot_of(call), status);
}

void rpc_hang_up(struct rpc_call *call, const char *reason) {
    struct rpc_connection *connection = slot_of(call)->connection;
    connection->transport->close(connection, ECONNABORTED, reason);
}

static void refuse_program(struct rpc_slot *slot) {
    const struct rpc_service *service = slot->connection->service;
    uint32_t lowest = UINT32_MAX, highest = 0;
    for (size_t index = 0; index < service->program_count; index++) {
        if (service->programs[index].number == slot->call.header.program) {
            lowest = min32(lowest, service->programs[index].version);
            highest = max32(highest, service->programs[index].version);
        }
    }
    if (lowest > highest) {
        rpc_fail(&slot->call, RPC_PROGRAM_UNAVAILABLE);
        return;
    }
    xdr_put32(&slot->call.results, lowest);
    xdr_put32(&slot->call.results, highest);
    send_results(slot, RPC_PROGRAM_MISMATCH);
}

static const struct rpc_program *find_program(const struct rpc_service *service,
                                              const struct rpc_header *header) {
    for (size_t index = 0; index < service->program_count; index++) {
        const struct rpc_program *program = &service->programs[index];
        if (program->number == header->program && program->version == header->version)
            return program;
    }
    return NULL;
}

void rpc_slot_dispatch(struct rpc_slot *slot, size_t reply_bytes_max) {
    struct rpc_call *call = &slot->call;
    call->call_bytes = xdr_unread_bytes(&call->arguments);
    call->results =
        xdr_writer(slot->short_reply + RPC_RESULTS_OFFSET_BYTES,
                   min_size(reply_bytes_max, RPC_INLINE_BYTES) - RPC_REPLY_HEADER_BYTES);
    enum rpc_status status = rpc_get_call(&call->arguments, &call->header);
    const struct rpc_program *program = find_program(slot->connection->service, &call->header);
    if (status == RPC_MALFORMED) {
        slot->connection->transport->refuse(slot);
    } else if (status != RPC_SUCCESS) {
        rpc_fail(call, status);
    } else if (!program) {
        refuse_program(slot);
    } else if (call->header.procedure == 0) {
        rpc_reply(call);
    } else if (call->header.procedure >= program->procedure_count) {
        rpc_fail(call, RPC_PROCEDURE_UNAVAILABLE);
    } else {
        call->context = program->context;
        program->serve(call);
    }
}

void rpc_slot_move_results(struct rpc_slot *slot, uint8_t *buffer, size_t size_bytes) {
    struct xdr_writer *results = &slot->call.results;
    size_t written_bytes = xdr_written_bytes(results);
    results->start = memcpy(buffer + RPC_RESULTS_OFFSET_BYTES, results->start, written_bytes);
    results->next = results->start + written_bytes;
    results->end = buffer + size_bytes;
}

void rpc_reserve(struct rpc_call *call, size_t results_bytes,
                 void (*granted)(struct rpc_call *call)) {
    struct rpc_slot *slot = slot_of(call);
    if (results_bytes <= (size_t)(call->results.end - call->results.start)) {
        granted(call);
        return;
    }
    slot->granted = granted;
    slot->connection->transport->reserve(slot, min_size(results_bytes, RPC_MESSAGE_BYTES_MAX));
}

bool rpc_payload_is_apart(const struct rpc_call *call) {
    return call->results.chunk_position != 0;
}

static bool goes_apart(const struct rpc_slot *slot) {
    return slot->apart && !rpc_payload_is_apart(&slot->call);
}

uint8_t *rpc_payload_room(struct rpc_call *call, size_t before_bytes, size_t after_bytes,
                          uint32_t *length_bytes) {
    struct rpc_slot *slot = slot_of(call);
    if (goes_apart(slot)) {
        *length_bytes = min32(*length_bytes, slot->apart_capacity_bytes);
        return slot->apart;
    }
    size_t room_bytes = xdr_room_bytes(&call->results);
    size_t around_bytes = before_bytes + XDR_UNIT_BYTES + after_bytes;
    if (room_bytes < around_bytes) {
        *length_bytes = 0;
        return call->results.next;
    }
    size_t fitting_bytes = (room_bytes - around_bytes) & ~(XDR_UNIT_BYTES - 1);
    *length_bytes = (uint32_t)min_size(*length_bytes, fitting_bytes);
    return call->results.next + before_bytes + XDR_UNIT_BYTES;
}

void rpc_put_payload(struct rpc_call *call, const uint8_t *bytes, uint32_t length_bytes) {
    struct rpc_slot *slot = slot_of(call);
    struct xdr_writer *results = &call->results;
    size_t room_bytes = xdr_room_bytes(results);
    bool apart = goes_apart(slot);
    if (room_bytes < XDR_UNIT_BYTES + (apart ? 0 : xdr_padded(length_bytes)) ||
        (apart && length_bytes > slot->apart_capacity_bytes)) {
        results->failed = true;
        return;
    }
    /* The bytes move first: they may lie where the length or the padding is about to go. */
    uint8_t *place = apart ? slot->apart : results->next + XDR_UNIT_BYTES;
    if (length_bytes && place != bytes)
        memmove(place, bytes, length_bytes);
    xdr_put32(results, length_bytes);
    if (apart) {
        results->chunk_position = xdr_written_bytes(results);
        slot->apart_bytes = length_bytes;
    } else {
        xdr_reserve(results, length_bytes);
    }
}
