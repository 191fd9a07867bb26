/* Turns requests into FPDUs. A message is queued whole, so segments of two never interleave. */
#include "base/crc32c.h"
#include "rdma/iwarp/pair.h"

#include <stdlib.h>
#include <sys/socket.h>

struct rdmap_message {
    enum rdmap_opcode opcode;
    uint32_t key;
    uint64_t tagged_offset;
    enum ddp_queue queue;
    const uint8_t *payload;
    uint32_t length_bytes; /* with the tail */
    struct iovec tail;     /* the end of a payload that is in two parts */
    uint8_t *stage;        /* if not NULL, the payload is copied here and sent from here */
};

static uint32_t header_bytes_of(const struct rdmap_message *message) {
    return message->opcode == RDMAP_WRITE || message->opcode == RDMAP_READ_RESPONSE
               ? FPDU_TAGGED_HEADER_BYTES
               : FPDU_UNTAGGED_HEADER_BYTES;
}

static void put_header(struct iwarp_pair *pair, uint8_t *header,
                       const struct rdmap_message *message, uint32_t offset_bytes,
                       uint32_t payload_bytes) {
    uint32_t header_bytes = header_bytes_of(message);
    bool is_tagged = header_bytes == FPDU_TAGGED_HEADER_BYTES;
    bool is_last = offset_bytes + payload_bytes == message->length_bytes;
    put_be16(header, (uint16_t)(header_bytes - FPDU_LENGTH_BYTES + payload_bytes));
    header[FPDU_DDP_CONTROL] =
        DDP_VERSION | (is_tagged ? DDP_TAGGED : 0) | (is_last ? DDP_LAST : 0);
    header[FPDU_RDMAP_CONTROL] = (uint8_t)(RDMAP_VERSION | message->opcode);
    put_be32(header + FPDU_STAG, message->key);
    if (is_tagged) {
        put_be64(header + FPDU_TO, message->tagged_offset + offset_bytes);
        return;
    }
    put_be32(header + FPDU_QN, message->queue);
    put_be32(header + FPDU_MSN, pair->sent_msn[message->queue] + 1);
    put_be32(header + FPDU_MO, offset_bytes);
    pair->sent_msn[message->queue] += is_last;
}

/* Where the CRC starts. Without one, its field is still sent, as zero. */
static uint32_t padded_bytes_of(const struct rdmap_message *message) {
    return header_bytes_of(message) + message->length_bytes +
           fpdu_padding_bytes(message->length_bytes);
}

static void put_short_message(struct iwarp_pair *pair, uint8_t *fpdu,
                              const struct rdmap_message *message) {
    uint32_t padded_bytes = padded_bytes_of(message);
    memset(fpdu + padded_bytes - 4, 0, 4 + FPDU_CRC_BYTES);
    put_header(pair, fpdu, message, 0, message->length_bytes);
    if (message->length_bytes)
        memcpy(fpdu + header_bytes_of(message), message->payload, message->length_bytes);
    if (pair->uses_crc)
        crc32c_store(fpdu + padded_bytes, crc32c_add(CRC32C_START, fpdu, padded_bytes));
}

/* Each chunk's checksum is computed while the next chunk is being prefetched. */
static uint32_t copy_with_crc(uint32_t crc, uint8_t *to, const uint8_t *from, size_t length_bytes) {
    enum { CHUNK_BYTES = 2048 };
    for (size_t start = 0, end; start < length_bytes; start = end) {
        end = min_size(start + CHUNK_BYTES, length_bytes);
        memcpy(to + start, from + start, end - start);
        for (size_t ahead = end; ahead < min_size(end + CHUNK_BYTES, length_bytes);
             ahead += CACHE_LINE_BYTES)
            __builtin_prefetch(from + ahead);
        crc = crc32c_add(crc, to + start, end - start);
    }
    return crc;
}

static void queue_bytes(struct iwarp_pair *pair, const struct rdmap_message *message,
                        const uint8_t *bytes, uint32_t length_bytes, uint32_t *crc) {
    if (message->stage) {
        uint8_t *copy = message->stage + (bytes - message->payload);
        *crc = copy_with_crc(*crc, copy, bytes, length_bytes);
        bytes = copy;
    } else if (pair->uses_crc) {
        *crc = crc32c_add(*crc, bytes, length_bytes);
    }
    if (message->length_bytes <= IWARP_INLINE_BYTES)
        stream_copy(pair->stream, bytes, length_bytes);
    else
        stream_send_zero_copy(pair->stream, bytes, length_bytes);
}

/* Queues a range of the payload, from whichever parts it lies in, and adds it to the CRC. */
static void queue_payload(struct iwarp_pair *pair, const struct rdmap_message *message,
                          uint32_t start_byte, uint32_t end_byte, uint32_t *crc) {
    uint32_t head_bytes = message->length_bytes - (uint32_t)message->tail.iov_len;
    uint32_t split_byte = min32(max32(start_byte, head_bytes), end_byte);
    const uint8_t *tail = message->tail.iov_base;
    if (start_byte < split_byte)
        queue_bytes(pair, message, message->payload + start_byte, split_byte - start_byte, crc);
    if (split_byte < end_byte)
        queue_bytes(pair, message, tail + (split_byte - head_bytes), end_byte - split_byte, crc);
}

static void queue_segment(struct iwarp_pair *pair, const struct rdmap_message *message,
                          uint32_t offset_bytes, uint32_t payload_bytes, bool ends_segment) {
    uint32_t header_bytes = header_bytes_of(message), end_byte = offset_bytes + payload_bytes;
    uint32_t padding_bytes = fpdu_padding_bytes(payload_bytes);
    uint32_t odd_bytes = ends_segment ? payload_bytes % 4 : 0;
    uint8_t *header = stream_append(pair->stream, header_bytes);
    put_header(pair, header, message, offset_bytes, payload_bytes);
    uint32_t crc = pair->uses_crc ? crc32c_add(CRC32C_START, header, header_bytes) : 0;
    queue_payload(pair, message, offset_bytes, end_byte - odd_bytes, &crc);
    if (ends_segment) {
        stream_end_segment(pair->stream);
        queue_payload(pair, message, end_byte - odd_bytes, end_byte, &crc);
    }
    uint8_t *trailer = stream_append(pair->stream, padding_bytes + FPDU_CRC_BYTES);
    memset(trailer, 0, padding_bytes + FPDU_CRC_BYTES);
    if (pair->uses_crc)
        crc32c_store(trailer + padding_bytes, crc32c_add(crc, trailer, padding_bytes));
}

static void queue_message(struct iwarp_pair *pair, const struct rdmap_message *message) {
    uint32_t offset_bytes = 0;
    do {
        struct fpdu_plan plan =
            segmenter_plan(&pair->segmenter, pair->stream, header_bytes_of(message),
                           message->length_bytes, offset_bytes);
        if (message->length_bytes > IWARP_INLINE_BYTES || message->tail.iov_len ||
            plan.trailer_starts_segment)
            queue_segment(pair, message, offset_bytes, plan.payload_bytes,
                          plan.trailer_starts_segment);
        else
            put_short_message(
                pair, stream_append(pair->stream, padded_bytes_of(message) + FPDU_CRC_BYTES),
                message);
        offset_bytes += plan.payload_bytes;
    } while (offset_bytes < message->length_bytes);
}

void iwarp_send_empty_write(struct iwarp_pair *pair) {
    queue_message(pair, &(struct rdmap_message){.opcode = RDMAP_WRITE, .key = EMPTY_WRITE_KEY});
}

/* Writes to the socket directly, because the stream is about to close. A Terminate cannot follow
 * half an FPDU, so it is left out while anything is unwritten, as siw does. */
void iwarp_send_terminate(struct iwarp_pair *pair, enum terminate_cause cause) {
    uint8_t control[TERMINATE_CONTROL_BYTES] = {0};
    uint8_t fpdu[FPDU_UNTAGGED_HEADER_BYTES + sizeof control + FPDU_CRC_BYTES];
    if (stream_unwritten_bytes(pair->stream))
        return;
    put_be16(control, (uint16_t)cause);
    put_short_message(pair, fpdu,
                      &(struct rdmap_message){.opcode = RDMAP_TERMINATE,
                                              .queue = DDP_QUEUE_TERMINATE,
                                              .payload = control,
                                              .length_bytes = sizeof control});
    send(pair->fd, fpdu, sizeof fpdu, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* ---- The peer's READs ---- */

static void response_written(struct stream_marker *marker, UNUSED bool written) {
    container_of(marker, struct iwarp_marker, marker)->pair->responses_written++;
}

void iwarp_send_read_response(struct iwarp_pair *pair, const uint8_t *request,
                              const uint8_t *source) {
    queue_message(pair, &(struct rdmap_message){.opcode = RDMAP_READ_RESPONSE,
                                                .key = get_be32(request + READ_SINK_STAG),
                                                .tagged_offset = get_be64(request + READ_SINK_TO),
                                                .payload = source,
                                                .length_bytes = get_be32(request + READ_LENGTH)});
    struct iwarp_marker *response = &pair->responses[pair->responses_queued++ % IWARP_READS_MAX];
    *response = (struct iwarp_marker){.marker.reached = response_written,
                                      .pair = pair,
                                      .source_key = get_be32(request + READ_SOURCE_STAG)};
    stream_mark(pair->stream, &response->marker);
}

/* ---- The send queue ---- */

void iwarp_finish_sends(struct iwarp_pair *pair) {
    uint64_t end = pair->sends_written;
    if (pair->reads_completed != pair->reads_sent)
        end = min64(end, pair->read_numbers[pair->reads_completed % IWARP_READS_MAX]);
    if (end > pair->queued.sends_finished && !pair->queued.has_ended) {
        pair->queued.sends_finished = end;
        queued_report_soon(&pair->queued);
    }
}

static void request_written(struct stream_marker *base, bool written) {
    struct iwarp_marker *marker = container_of(base, struct iwarp_marker, marker);
    if (!written)
        return;
    marker->pair->sends_written = marker->sends_end;
    iwarp_finish_sends(marker->pair);
}

/* The sink is named by offsets from 0, so the peer learns no address and reaches no region. */
static void queue_read(struct iwarp_pair *pair, const struct work_request *request) {
    uint8_t payload[READ_REQUEST_BYTES];
    put_be32(payload + READ_SINK_STAG, pair->sink_stag);
    put_be64(payload + READ_SINK_TO, 0);
    put_be32(payload + READ_LENGTH, request->length_bytes);
    put_be32(payload + READ_SOURCE_STAG, request->remote_key);
    put_be64(payload + READ_SOURCE_TO, request->remote_address);
    queue_message(pair, &(struct rdmap_message){.opcode = RDMAP_READ_REQUEST,
                                                .queue = DDP_QUEUE_READ,
                                                .payload = payload,
                                                .length_bytes = sizeof payload});
    pair->read_numbers[pair->reads_sent++ % IWARP_READS_MAX] = pair->sends_encoded;
}

static void stage_written(struct stream_marker *marker, bool written) {
    struct iwarp_pair *pair = container_of(marker, struct iwarp_pair, stage_marker);
    pair->staged_bytes = 0;
    if (written)
        iwarp_transmit(pair);
}

/* Unregistered memory is a RAM disk's, which may change between the checksum and the send. So it is
 * copied first, a little at a time, to stay in the cache. Each part is a WRITE of its own, which
 * lets READ responses come between. True once the last is queued. */
static bool stage_write(struct iwarp_pair *pair, const struct work_request *request) {
    uint32_t done_bytes = pair->staged_request_bytes;
    uint32_t length_bytes =
        min32(request->length_bytes - done_bytes, IWARP_STAGE_BYTES - pair->staged_bytes);
    if (!pair->stage)
        pair->stage = aligned_alloc(CACHE_LINE_BYTES, IWARP_STAGE_BYTES);
    if (!pair->stage)
        iwarp_end(pair, ENOMEM, "no memory for a message");
    if (!pair->stage || !length_bytes)
        return false;
    queue_message(pair,
                  &(struct rdmap_message){.opcode = RDMAP_WRITE,
                                          .key = request->remote_key,
                                          .tagged_offset = request->remote_address + done_bytes,
                                          .payload = request->local + done_bytes,
                                          .length_bytes = length_bytes,
                                          .stage = pair->stage + pair->staged_bytes});
    pair->staged_bytes += length_bytes;
    pair->staged_request_bytes = (done_bytes + length_bytes) % request->length_bytes;
    list_remove(&pair->stage_marker.node);
    pair->stage_marker.reached = stage_written;
    stream_mark(pair->stream, &pair->stage_marker);
    return !pair->staged_request_bytes;
}

static bool needs_staging(const struct iwarp_pair *pair, const struct work_request *request) {
    return pair->uses_crc && request->kind == REQUEST_WRITE && !request->local_key &&
           request->length_bytes > IWARP_INLINE_BYTES;
}

static void queue_request(struct iwarp_pair *pair, const struct work_request *request) {
    struct rdmap_message message = {.key = request->remote_key,
                                    .tagged_offset = request->remote_address,
                                    .payload = request->local,
                                    .length_bytes =
                                        request->length_bytes + (uint32_t)request->tail.iov_len,
                                    .tail = request->tail};
    switch (request->kind) {
    case REQUEST_SEND:
        message.opcode = RDMAP_SEND;
        message.key = 0;
        break;
    case REQUEST_SEND_INVALIDATE:
        message.opcode = RDMAP_SEND_INVALIDATE;
        break;
    case REQUEST_WRITE:
        message.opcode = RDMAP_WRITE;
        break;
    case REQUEST_READ:
        queue_read(pair, request);
        return;
    case REQUEST_BIND:
    case REQUEST_INVALIDATE:
        iwarp_end(pair, EOPNOTSUPP, "the built-in iWARP has no memory windows");
        return;
    }
    queue_message(pair, &message);
}

void iwarp_transmit(struct iwarp_pair *pair) {
    struct queued_pair *queued = &pair->queued;
    while (pair->sends_encoded < queued->sends_posted && pair->state == IWARP_RUNNING &&
           !queued->has_ended) {
        const struct work_request *request = queued_send(queued, pair->sends_encoded);
        if (request->kind == REQUEST_READ &&
            pair->reads_sent - pair->reads_completed >= pair->reads_out_max) {
            if (!pair->reads_out_max)
                iwarp_end(pair, EOPNOTSUPP, "the peer takes no READ");
            return;
        }
        if (!needs_staging(pair, request))
            queue_request(pair, request);
        else if (!stage_write(pair, request))
            return;
        struct iwarp_marker *marker =
            &pair->send_markers[pair->sends_encoded++ & queued->send_mask];
        if (!request->signalled)
            continue;
        marker->marker.reached = request_written;
        marker->pair = pair;
        marker->sends_end = pair->sends_encoded;
        stream_mark(pair->stream, &marker->marker);
    }
}

static void keep_inline_data(struct iwarp_pair *pair, uint64_t number) {
    struct work_request *request = queued_send(&pair->queued, number);
    if (!request->is_inline || !request->length_bytes)
        return;
    if (!pair->inline_data)
        pair->inline_data = malloc(((size_t)pair->queued.send_mask + 1) * IWARP_INLINE_BYTES);
    if (pair->inline_data)
        request->local = memcpy(pair->inline_data[number & pair->queued.send_mask], request->local,
                                request->length_bytes);
    else
        iwarp_end(pair, ENOMEM, "no memory for a message");
}

void iwarp_post_sends(struct queue_pair *base, const struct work_request *requests, size_t count) {
    struct iwarp_pair *pair = iwarp_pair_of(base);
    struct queued_pair *queued = &pair->queued;
    uint64_t first = queued->sends_posted;
    for (size_t i = 0; i < count; i++)
        if (requests[i].is_inline && requests[i].length_bytes > IWARP_INLINE_BYTES)
            iwarp_end(pair, EINVAL, "the inline data is too long");
    if (queued_post_sends(queued, requests, count) < count)
        iwarp_end(pair, ENOSPC, "the send queue is full");
    iwarp_transmit(pair);
    for (uint64_t number = max64(first, pair->sends_encoded);
         number < queued->sends_posted && !queued->has_ended; number++)
        keep_inline_data(pair, number);
}
