/* Checks each FPDU's header, places its payload, and acts on it once its trailer has come. */
#include "base/crc32c.h"
#include "rdma/iwarp/pair.h"

#include <stdio.h>

/* Points the segment at memory that `key` allows, or terminates with the reason why not. */
static bool set_destination(struct iwarp_pair *pair, uint32_t key, uint64_t address,
                            unsigned access) {
    struct iwarp_segment *segment = &pair->segment;
    if (!segment->payload_bytes)
        return true;
    segment->destination = key_translate(&pair->keys, key, address, segment->payload_bytes, access);
    segment->destination_key = key;
    if (segment->destination)
        return true;
    const struct memory_key *found = key_find(&pair->keys, key);
    if (!found)
        return iwarp_terminate(pair, TERMINATE_TAGGED_STAG);
    return iwarp_terminate(pair,
                           found->access & access ? TERMINATE_TAGGED_BOUNDS : TERMINATE_ACCESS);
}

/* A response can only continue our oldest READ, and must fill it exactly. */
static bool begin_response(struct iwarp_pair *pair, const uint8_t *header) {
    const struct iwarp_segment *segment = &pair->segment;
    if (pair->reads_completed == pair->reads_sent)
        return iwarp_terminate(pair, TERMINATE_OPCODE);
    const struct work_request *read =
        queued_send(&pair->queued, pair->read_numbers[pair->reads_completed % IWARP_READS_MAX]);
    uint32_t left_bytes = read->length_bytes - pair->response_bytes;
    if (get_be32(header + FPDU_STAG) != pair->sink_stag)
        return iwarp_terminate(pair, TERMINATE_TAGGED_STAG);
    if (get_be64(header + FPDU_TO) != pair->response_bytes || segment->payload_bytes > left_bytes ||
        (segment->is_last && segment->payload_bytes != left_bytes))
        return iwarp_terminate(pair, TERMINATE_TAGGED_BOUNDS);
    return set_destination(pair, read->local_key, (uintptr_t)read->local + pair->response_bytes,
                           ACCESS_LOCAL_WRITE);
}

static bool begin_tagged(struct iwarp_pair *pair, const uint8_t *header) {
    if (pair->segment.opcode == RDMAP_READ_RESPONSE)
        return begin_response(pair, header);
    if (pair->segment.opcode != RDMAP_WRITE)
        return iwarp_terminate(pair, TERMINATE_OPCODE);
    return set_destination(pair, get_be32(header + FPDU_STAG), get_be64(header + FPDU_TO),
                           ACCESS_REMOTE_WRITE);
}

static bool begin_send(struct iwarp_pair *pair, const uint8_t *header) {
    struct queued_pair *queued = &pair->queued;
    struct iwarp_segment *segment = &pair->segment;
    if (pair->expects_rtr_send)
        return (segment->is_last && !segment->payload_bytes) ||
               iwarp_terminate(pair, TERMINATE_TOO_LONG);
    if (queued->receives_finished == queued->receives_posted)
        return iwarp_terminate(pair, TERMINATE_NO_BUFFER);
    const struct receive_request *receive =
        &queued_receive(queued, queued->receives_finished)->request;
    if (segment->payload_bytes > receive->length_bytes - pair->message_bytes)
        return iwarp_terminate(pair, TERMINATE_TOO_LONG);
    segment->invalidate_key = get_be32(header + FPDU_STAG);
    return set_destination(pair, receive->local_key,
                           (uintptr_t)receive->local + pair->message_bytes, ACCESS_LOCAL_WRITE);
}

static enum ddp_queue queue_of(enum rdmap_opcode opcode) {
    if (opcode == RDMAP_READ_REQUEST)
        return DDP_QUEUE_READ;
    return opcode == RDMAP_TERMINATE ? DDP_QUEUE_TERMINATE : DDP_QUEUE_SEND;
}

/* Checks the QN, MSN and MO before anything is placed (RFC 5040 section 7.2). */
static bool begin_untagged(struct iwarp_pair *pair, const uint8_t *header) {
    struct iwarp_segment *segment = &pair->segment;
    if (segment->opcode == RDMAP_WRITE || segment->opcode == RDMAP_READ_RESPONSE ||
        segment->opcode > RDMAP_TERMINATE)
        return iwarp_terminate(pair, TERMINATE_OPCODE);
    enum ddp_queue queue = queue_of(segment->opcode);
    if (get_be32(header + FPDU_QN) != queue)
        return iwarp_terminate(pair, TERMINATE_QN);
    segment->destination = pair->control_payload;
    if (queue == DDP_QUEUE_TERMINATE)
        return (segment->payload_bytes >= TERMINATE_CONTROL_BYTES &&
                segment->payload_bytes <= sizeof pair->control_payload) ||
               iwarp_terminate(pair, TERMINATE_UNSPECIFIED);
    if (get_be32(header + FPDU_MSN) != pair->received_msn[queue] + 1)
        return iwarp_terminate(pair, TERMINATE_MSN);
    if (get_be32(header + FPDU_MO) != (queue == DDP_QUEUE_SEND ? pair->message_bytes : 0))
        return iwarp_terminate(pair, TERMINATE_MO);
    if (queue == DDP_QUEUE_SEND)
        return begin_send(pair, header);
    return (segment->is_last && segment->payload_bytes == READ_REQUEST_BYTES) ||
           iwarp_terminate(pair, TERMINATE_UNSPECIFIED);
}

static bool begin_segment(struct iwarp_pair *pair, const uint8_t *header, uint32_t payload_bytes) {
    uint8_t control = header[FPDU_DDP_CONTROL];
    pair->segment = (struct iwarp_segment){
        .opcode = header[FPDU_RDMAP_CONTROL] & RDMAP_OPCODE_MASK,
        .is_last = control & DDP_LAST,
        .payload_bytes = payload_bytes,
    };
    if ((control & DDP_VERSION_MASK) != DDP_VERSION)
        return iwarp_terminate(pair, control & DDP_TAGGED ? TERMINATE_TAGGED_VERSION
                                                          : TERMINATE_UNTAGGED_VERSION);
    if ((header[FPDU_RDMAP_CONTROL] & RDMAP_VERSION_MASK) != RDMAP_VERSION)
        return iwarp_terminate(pair, TERMINATE_RDMAP_VERSION);
    return control & DDP_TAGGED ? begin_tagged(pair, header) : begin_untagged(pair, header);
}

/* ---- Once a segment is complete and has passed its CRC ---- */

/* Send with Invalidate may name only a valid STag of this connection (RFC 5040 section 7.2). */
static bool invalidate(struct iwarp_pair *pair, uint32_t value) {
    struct memory_key *key = key_find(&pair->keys, value);
    if (!key || !(key->access & (ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE)))
        return iwarp_terminate(pair, TERMINATE_CANNOT_INVALIDATE);
    key->is_valid = false;
    return true;
}

static void finish_send(struct iwarp_pair *pair) {
    const struct iwarp_segment *segment = &pair->segment;
    pair->message_bytes += segment->payload_bytes;
    if (!segment->is_last)
        return;
    pair->received_msn[DDP_QUEUE_SEND]++;
    if (pair->expects_rtr_send)
        return;
    bool invalidates = segment->opcode == RDMAP_SEND_INVALIDATE ||
                       segment->opcode == RDMAP_SEND_SOLICITED_INVALIDATE;
    if (invalidates && !invalidate(pair, segment->invalidate_key))
        return;
    struct completion completion = {.length_bytes = pair->message_bytes,
                                    .invalidated = invalidates,
                                    .invalidated_key = invalidates ? segment->invalidate_key : 0};
    pair->message_bytes = 0;
    if (segment->unplaced) {
        if (queued_receive_in_place(&pair->queued, segment->unplaced, &completion) ||
            pair->queued.has_ended)
            return;
        memcpy(segment->destination, segment->unplaced, segment->payload_bytes);
    }
    struct posted_receive *receive =
        queued_receive(&pair->queued, pair->queued.receives_finished++);
    receive->received_bytes = completion.length_bytes;
    receive->invalidated = completion.invalidated;
    receive->invalidated_key = completion.invalidated_key;
    queued_report_soon(&pair->queued);
}

static void finish_response(struct iwarp_pair *pair) {
    pair->response_bytes += pair->segment.payload_bytes;
    if (!pair->segment.is_last)
        return;
    pair->response_bytes = 0;
    pair->reads_completed++;
    iwarp_finish_sends(pair);
    iwarp_transmit(pair);
}

static void finish_read_request(struct iwarp_pair *pair) {
    const uint8_t *request = pair->control_payload;
    uint32_t key = get_be32(request + READ_SOURCE_STAG), length = get_be32(request + READ_LENGTH);
    const uint8_t *source = key_translate(&pair->keys, key, get_be64(request + READ_SOURCE_TO),
                                          length, ACCESS_REMOTE_READ);
    const struct memory_key *found = key_find(&pair->keys, key);
    pair->received_msn[DDP_QUEUE_READ]++;
    if (pair->responses_queued - pair->responses_written == IWARP_READS_MAX)
        iwarp_terminate(pair, TERMINATE_NO_BUFFER);
    else if (source || !length)
        iwarp_send_read_response(pair, request, source);
    else if (!found)
        iwarp_terminate(pair, TERMINATE_READ_STAG);
    else if (found->access & ACCESS_REMOTE_READ)
        iwarp_terminate(pair, TERMINATE_READ_BOUNDS);
    else
        iwarp_terminate(pair, TERMINATE_ACCESS);
}

static void finish_terminate(struct iwarp_pair *pair) {
    uint16_t cause = get_be16(pair->control_payload);
    char reason[sizeof pair->queued.end_reason];
    snprintf(reason, sizeof reason, "the peer terminated the connection for %s (0x%04x)",
             terminate_cause_text(cause), cause);
    iwarp_end(pair, ECONNRESET, reason);
}

static void finish_segment(struct iwarp_pair *pair) {
    enum rdmap_opcode opcode = pair->segment.opcode;
    if (opcode == RDMAP_READ_RESPONSE)
        finish_response(pair);
    else if (opcode == RDMAP_READ_REQUEST)
        finish_read_request(pair);
    else if (opcode == RDMAP_TERMINATE)
        finish_terminate(pair);
    else if (opcode != RDMAP_WRITE)
        finish_send(pair);
    pair->segment.destination_key = 0;
    pair->has_received = true;
    if (pair->state == IWARP_AWAITING_FPDU) {
        pair->state = IWARP_RUNNING;
        pair->expects_rtr_send = false;
        iwarp_transmit(pair);
    }
}

/* ---- Framing ---- */

void iwarp_placed(void *owner) {
    struct iwarp_pair *pair = owner;
    struct iwarp_segment *segment = &pair->segment;
    if (pair->uses_crc)
        segment->crc = crc32c_add(segment->crc, segment->destination, segment->payload_bytes);
}

static size_t take_trailer(struct iwarp_pair *pair, const uint8_t *bytes, size_t length_bytes) {
    struct iwarp_segment *segment = &pair->segment;
    size_t padding_bytes = fpdu_padding_bytes(segment->payload_bytes);
    if (length_bytes < padding_bytes + FPDU_CRC_BYTES)
        return 0;
    segment->awaits_trailer = false;
    if (pair->uses_crc &&
        !crc32c_matches(bytes + padding_bytes, crc32c_add(segment->crc, bytes, padding_bytes)))
        iwarp_terminate(pair, TERMINATE_CRC);
    else
        finish_segment(pair);
    return padding_bytes + FPDU_CRC_BYTES;
}

static bool is_whole_send(const struct iwarp_pair *pair) {
    const struct iwarp_segment *segment = &pair->segment;
    return segment->opcode >= RDMAP_SEND && segment->opcode < RDMAP_TERMINATE && segment->is_last &&
           !pair->message_bytes;
}

/* For an FPDU that has arrived whole: its CRC is checked before its header is used. */
static void take_whole(struct iwarp_pair *pair, const uint8_t *bytes, uint32_t header_bytes,
                       uint32_t payload_bytes, size_t padded_bytes) {
    if (pair->uses_crc &&
        !crc32c_matches(bytes + padded_bytes, crc32c_add(CRC32C_START, bytes, padded_bytes))) {
        iwarp_terminate(pair, TERMINATE_CRC);
    } else if (begin_segment(pair, bytes, payload_bytes)) {
        if (payload_bytes && is_whole_send(pair))
            pair->segment.unplaced = bytes + header_bytes;
        else if (payload_bytes)
            memcpy(pair->segment.destination, bytes + header_bytes, payload_bytes);
        finish_segment(pair);
    }
}

/* For an FPDU that has not all arrived: its payload is placed as it comes, and the CRC is checked
 * last. */
static void take_header(struct iwarp_pair *pair, const uint8_t *bytes, uint32_t header_bytes,
                        uint32_t payload_bytes) {
    if (!begin_segment(pair, bytes, payload_bytes))
        return;
    pair->segment.awaits_trailer = true;
    if (pair->uses_crc)
        pair->segment.crc = crc32c_add(CRC32C_START, bytes, header_bytes);
    if (payload_bytes)
        stream_place(pair->stream, pair->segment.destination, payload_bytes);
}

size_t iwarp_receive(struct iwarp_pair *pair, const uint8_t *bytes, size_t length_bytes) {
    if (pair->segment.awaits_trailer)
        return take_trailer(pair, bytes, length_bytes);
    if (length_bytes < FPDU_TAGGED_HEADER_BYTES)
        return 0;
    uint32_t header_bytes = bytes[FPDU_DDP_CONTROL] & DDP_TAGGED ? FPDU_TAGGED_HEADER_BYTES
                                                                 : FPDU_UNTAGGED_HEADER_BYTES;
    uint32_t unpadded_bytes = (uint32_t)get_be16(bytes) + FPDU_LENGTH_BYTES;
    if (unpadded_bytes < header_bytes)
        return iwarp_terminate(pair, TERMINATE_UNSPECIFIED);
    uint32_t payload_bytes = unpadded_bytes - header_bytes;
    size_t padded_bytes = round_up(unpadded_bytes, 4);
    if (length_bytes >= padded_bytes + FPDU_CRC_BYTES) {
        take_whole(pair, bytes, header_bytes, payload_bytes, padded_bytes);
        return padded_bytes + FPDU_CRC_BYTES;
    }
    if (length_bytes < header_bytes)
        return 0;
    take_header(pair, bytes, header_bytes, payload_bytes);
    return header_bytes;
}
