/* Encodes and decodes the RPC-over-RDMA header and its chunk lists (RFC 8166, sections 4.2 and
 * 4.3), and the private data. */
#include "rpc/chunks.h"

#define FORMAT_IDENTIFIER UINT32_C(0xf6ab0e18)
enum { PRIVATE_DATA_VERSION = 1, REMOTE_INVALIDATION = 1 };
enum { SEGMENT_BYTES = 16 };

static void clear_chunk(struct rpc_chunk *chunk) {
    chunk->present = false;
    chunk->segment_count = chunk->length_bytes = 0;
}

void rpc_rdma_clear_chunks(struct rpc_rdma_header *header) {
    header->read_position = header->long_call_segments = header->long_call_bytes = 0;
    clear_chunk(&header->read);
    clear_chunk(&header->write);
    clear_chunk(&header->reply);
}

static void get_segment(struct xdr_reader *reader, struct rpc_chunk *chunk) {
    struct remote_segment segment;
    segment.key = xdr_get32(reader);
    segment.length_bytes = xdr_get_at_most(reader, UINT32_MAX - chunk->length_bytes);
    segment.address = xdr_get64(reader);
    bool wraps = segment.length_bytes && segment.length_bytes - 1 > UINT64_MAX - segment.address;
    if (wraps || chunk->segment_count == RPC_RDMA_SEGMENTS_MAX) {
        xdr_reject(reader);
        return;
    }
    chunk->segments[chunk->segment_count++] = segment;
    chunk->length_bytes += segment.length_bytes;
}

static void move_last_segment_to_long_call(struct rpc_rdma_header *header) {
    struct remote_segment *place = &header->read.segments[header->long_call_segments++];
    size_t later_count = header->read.segment_count - header->long_call_segments;
    struct remote_segment segment = place[later_count];
    memmove(place + 1, place, later_count * sizeof *place);
    *place = segment;
    header->long_call_bytes += segment.length_bytes;
}

static void get_read_list(struct xdr_reader *reader, struct rpc_rdma_header *header) {
    while (xdr_get_bool(reader)) {
        uint32_t position = xdr_get32(reader);
        if (position % XDR_UNIT_BYTES ||
            (position && header->read_position && position != header->read_position))
            xdr_reject(reader);
        header->read.present = true;
        get_segment(reader, &header->read);
        if (position)
            header->read_position = position;
        else if (!reader->failed)
            move_last_segment_to_long_call(header);
    }
}

static void get_optional_chunk(struct xdr_reader *reader, struct rpc_chunk *chunk) {
    chunk->present = xdr_get_bool(reader);
    uint32_t count = chunk->present ? xdr_get_at_most(reader, RPC_RDMA_SEGMENTS_MAX) : 0;
    for (uint32_t index = 0; index < count; index++)
        get_segment(reader, chunk);
}

enum rpc_rdma_error rpc_rdma_get_header(struct xdr_reader *reader, struct rpc_rdma_header *header) {
    rpc_rdma_clear_chunks(header);
    header->xid = xdr_get32(reader);
    header->version = xdr_get32(reader);
    header->credits = xdr_get32(reader);
    uint32_t kind = xdr_get32(reader);
    header->kind = RDMA_MSG;
    header->error = RDMA_ERR_NONE;
    if (reader->failed)
        return RDMA_ERR_CHUNK;
    if (header->version != RPC_RDMA_VERSION)
        return RDMA_ERR_VERS;
    if (kind != RDMA_MSG && kind != RDMA_NOMSG && kind != RDMA_DONE && kind != RDMA_ERROR)
        return RDMA_ERR_CHUNK;
    header->kind = (enum rpc_rdma_kind)kind;
    if (kind == RDMA_ERROR)
        header->error = xdr_get32(reader) == RDMA_ERR_VERS ? RDMA_ERR_VERS : RDMA_ERR_CHUNK;
    if (kind == RDMA_ERROR || kind == RDMA_DONE)
        return RDMA_ERR_NONE;

    get_read_list(reader, header);
    get_optional_chunk(reader, &header->write);
    if (header->write.present)
        xdr_get_at_most(reader, 0); /* the list must end here */
    get_optional_chunk(reader, &header->reply);
    return reader->failed ? RDMA_ERR_CHUNK : RDMA_ERR_NONE;
}

static void put_segment(struct xdr_writer *writer, const struct remote_segment *segment) {
    xdr_put32(writer, segment->key);
    xdr_put32(writer, segment->length_bytes);
    xdr_put64(writer, segment->address);
}

static void put_optional_chunk(struct xdr_writer *writer, const struct rpc_chunk *chunk) {
    xdr_put_bool(writer, chunk->present);
    if (chunk->present)
        xdr_put32(writer, chunk->segment_count);
    for (uint32_t index = 0; index < chunk->segment_count; index++)
        put_segment(writer, &chunk->segments[index]);
}

void rpc_rdma_put_header(struct xdr_writer *writer, const struct rpc_rdma_header *header) {
    xdr_put32(writer, header->xid);
    xdr_put32(writer, header->version);
    xdr_put32(writer, header->credits);
    xdr_put32(writer, header->kind);
    if (header->kind == RDMA_ERROR) {
        xdr_put32(writer, header->error);
        if (header->error == RDMA_ERR_VERS) {
            xdr_put32(writer, RPC_RDMA_VERSION);
            xdr_put32(writer, RPC_RDMA_VERSION);
        }
        return;
    }
    for (uint32_t index = 0; index < header->read.segment_count; index++) {
        xdr_put_bool(writer, true);
        xdr_put32(writer, header->read_position);
        put_segment(writer, &header->read.segments[index]);
    }
    xdr_put_bool(writer, false);
    put_optional_chunk(writer, &header->write);
    if (header->write.present)
        xdr_put_bool(writer, false);
    put_optional_chunk(writer, &header->reply);
}

size_t rpc_rdma_reply_header_bytes(const struct rpc_rdma_header *call) {
    size_t segment_count = (size_t)call->write.segment_count + call->reply.segment_count;
    return RPC_RDMA_HEADER_BYTES_MIN + segment_count * SEGMENT_BYTES +
           (call->write.present ? 2 * XDR_UNIT_BYTES : 0) +
           (call->reply.present ? XDR_UNIT_BYTES : 0);
}

void rpc_chunk_set_used(struct rpc_chunk *chunk, uint32_t used_bytes) {
    chunk->length_bytes = used_bytes;
    for (uint32_t index = 0; index < chunk->segment_count; index++) {
        struct remote_segment *segment = &chunk->segments[index];
        segment->length_bytes = min32(segment->length_bytes, used_bytes);
        used_bytes -= segment->length_bytes;
    }
}

/* RFC 8797 lets this message start at any offset, behind private data of a lower layer. */
struct rpc_rdma_private_data rpc_rdma_get_private_data(const uint8_t *private_data,
                                                       size_t length_bytes) {
    for (size_t start = 0; start + RPC_RDMA_PRIVATE_BYTES <= length_bytes; start++) {
        const uint8_t *data = private_data + start;
        if (get_be32(data) == FORMAT_IDENTIFIER && data[4] == PRIVATE_DATA_VERSION)
            return (struct rpc_rdma_private_data){.invalidates =
                                                      (data[5] & REMOTE_INVALIDATION) != 0,
                                                  .send_bytes = (data[6] + 1U) * (uint32_t)KIB,
                                                  .receive_bytes = (data[7] + 1U) * (uint32_t)KIB};
    }
    return (struct rpc_rdma_private_data){.send_bytes = RPC_RDMA_DEFAULT_INLINE_BYTES,
                                          .receive_bytes = RPC_RDMA_DEFAULT_INLINE_BYTES};
}

void rpc_rdma_put_private_data(uint8_t private_data[RPC_RDMA_PRIVATE_BYTES],
                               struct rpc_rdma_private_data data) {
    put_be32(private_data, FORMAT_IDENTIFIER);
    private_data[4] = PRIVATE_DATA_VERSION;
    private_data[5] = data.invalidates ? REMOTE_INVALIDATION : 0;
    private_data[6] = (uint8_t)(data.send_bytes / KIB - 1);
    private_data[7] = (uint8_t)(data.receive_bytes / KIB - 1);
}
