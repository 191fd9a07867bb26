/* Cuts a TCP stream into iSCSI PDUs, and queues PDUs on it. The trailer of a PDU is what follows
 * its data: the padding, and then the data digest. */
#include "iscsi/pdu_stream.h"

#include "iscsi/keys.h"

#include <errno.h>

/* ---- Receiving ---- */

static size_t refuse(struct pdu_stream *pdus, const char *fault) {
    pdus->fault = fault;
    stream_close(pdus->stream, EPROTO);
    return 0;
}

static size_t trailer_bytes(const struct pdu_stream *pdus, uint32_t data_bytes) {
    return iscsi_padding_bytes(data_bytes) + (pdus->data_digest && data_bytes ? CRC32C_BYTES : 0);
}

/* The digest covers the padding too. */
static bool trailer_matches(const uint8_t *trailer, uint32_t data_bytes, uint32_t data_crc) {
    uint32_t padding_bytes = iscsi_padding_bytes(data_bytes);
    return crc32c_matches(trailer + padding_bytes, crc32c_add(data_crc, trailer, padding_bytes));
}

/* Points the stream at the place for the next data of a partial PDU, or moves on past its data. */
static void place_next(struct pdu_stream *pdus) {
    uint32_t data_bytes = iscsi_data_bytes(pdus->header);
    if (pdus->placed_bytes < data_bytes) {
        struct iovec *placement = &pdus->placement;
        *placement = pdus->handler->destination(pdus->owner, pdus->placed_bytes);
        size_t remaining_bytes = data_bytes - pdus->placed_bytes;
        if (!placement->iov_base || placement->iov_len > remaining_bytes)
            placement->iov_len = remaining_bytes;
        stream_place(pdus->stream, placement->iov_base, placement->iov_len);
    } else if (trailer_bytes(pdus, data_bytes)) {
        pdus->phase = PDU_AWAITS_TRAILER;
    } else {
        pdus->phase = PDU_AWAITS_HEADER;
        pdus->handler->end(pdus->owner, pdus->header, true);
    }
}

static void placed(void *owner) {
    struct pdu_stream *pdus = owner;
    if (!pdus->placement.iov_base)
        pdus->crc_covers_all = false;
    else if (pdus->data_digest)
        pdus->crc = crc32c_add(pdus->crc, pdus->placement.iov_base, pdus->placement.iov_len);
    pdus->placed_bytes += (uint32_t)pdus->placement.iov_len;
    place_next(pdus);
}

static size_t receive_trailer(struct pdu_stream *pdus, const uint8_t *bytes, size_t length_bytes) {
    uint32_t data_bytes = iscsi_data_bytes(pdus->header);
    size_t needed_bytes = trailer_bytes(pdus, data_bytes);
    if (length_bytes < needed_bytes)
        return 0;
    bool is_good = !pdus->data_digest || !pdus->crc_covers_all ||
                   trailer_matches(bytes, data_bytes, pdus->crc);
    pdus->phase = PDU_AWAITS_HEADER;
    pdus->handler->end(pdus->owner, pdus->header, is_good);
    return needed_bytes;
}

static void begin_partial(struct pdu_stream *pdus, const uint8_t *header) {
    memcpy(pdus->header, header, ISCSI_HEADER_BYTES);
    pdus->phase = PDU_AWAITS_DATA;
    pdus->placed_bytes = 0;
    pdus->crc = CRC32C_START;
    pdus->crc_covers_all = true;
    pdus->handler->begin(pdus->owner, pdus->header, iscsi_data_bytes(header));
    place_next(pdus);
}

static size_t received(void *owner, const uint8_t *bytes, size_t length_bytes) {
    struct pdu_stream *pdus = owner;
    if (pdus->phase == PDU_AWAITS_TRAILER)
        return receive_trailer(pdus, bytes, length_bytes);
    if (length_bytes < ISCSI_HEADER_BYTES)
        return 0;
    size_t covered_bytes = ISCSI_HEADER_BYTES + iscsi_ahs_bytes(bytes);
    size_t header_bytes = covered_bytes + (pdus->header_digest ? CRC32C_BYTES : 0);
    uint32_t data_bytes = iscsi_data_bytes(bytes);
    if (data_bytes > pdus->receive_segment_bytes)
        return refuse(pdus, "the peer sent a PDU longer than was agreed");
    if (length_bytes < header_bytes)
        return 0;
    if (pdus->header_digest &&
        !crc32c_matches(bytes + covered_bytes, crc32c_add(CRC32C_START, bytes, covered_bytes)))
        return refuse(pdus, "a header digest was wrong");

    const uint8_t *data = bytes + header_bytes;
    size_t whole_bytes = header_bytes + data_bytes + trailer_bytes(pdus, data_bytes);
    if (length_bytes >= whole_bytes &&
        (!pdus->data_digest || !data_bytes ||
         trailer_matches(data + data_bytes, data_bytes,
                         crc32c_add(CRC32C_START, data, data_bytes)))) {
        pdus->handler->whole(pdus->owner, bytes, data, data_bytes);
        return whole_bytes;
    }
    /* A whole PDU with a wrong data digest goes this way too, so that `end` can report it. */
    begin_partial(pdus, bytes);
    return header_bytes;
}

void pdu_stream_abandon(struct pdu_stream *pdus) {
    pdus->placement.iov_base = NULL;
    if (pdus->stream)
        stream_abandon_placement(pdus->stream);
}

/* ---- Sending ---- */

static void send_header(struct pdu_stream *pdus, const uint8_t *header, uint32_t data_bytes) {
    uint8_t *queued =
        stream_append(pdus->stream, ISCSI_HEADER_BYTES + (pdus->header_digest ? CRC32C_BYTES : 0));
    memcpy(queued, header, ISCSI_HEADER_BYTES);
    put_be24(queued + ISCSI_DATA_LENGTH, data_bytes);
    if (pdus->header_digest)
        crc32c_store(queued + ISCSI_HEADER_BYTES,
                     crc32c_add(CRC32C_START, queued, ISCSI_HEADER_BYTES));
}

static void send_trailer(struct pdu_stream *pdus, uint32_t data_bytes, uint32_t data_crc) {
    size_t length_bytes = trailer_bytes(pdus, data_bytes);
    if (!length_bytes)
        return;
    uint32_t padding_bytes = iscsi_padding_bytes(data_bytes);
    uint8_t *queued = memset(stream_append(pdus->stream, length_bytes), 0, length_bytes);
    if (pdus->data_digest)
        crc32c_store(queued + padding_bytes, crc32c_add(data_crc, queued, padding_bytes));
}

void pdu_send_copy(struct pdu_stream *pdus, const uint8_t *header, const void *data,
                   uint32_t data_bytes) {
    send_header(pdus, header, data_bytes);
    if (!data_bytes)
        return;
    stream_copy(pdus->stream, data, data_bytes);
    send_trailer(pdus, data_bytes,
                 pdus->data_digest ? crc32c_add(CRC32C_START, data, data_bytes) : 0);
}

void pdu_send_zero_copy(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                        size_t skip_bytes, uint32_t data_bytes) {
    send_header(pdus, header, data_bytes);
    uint32_t crc = CRC32C_START;
    for (size_t remaining_bytes = data_bytes; remaining_bytes; vector++) {
        size_t skipped_bytes = min_size(skip_bytes, vector->iov_len);
        size_t length_bytes = min_size(vector->iov_len - skipped_bytes, remaining_bytes);
        skip_bytes -= skipped_bytes;
        if (!length_bytes)
            continue;
        const uint8_t *start = (const uint8_t *)vector->iov_base + skipped_bytes;
        stream_send_zero_copy(pdus->stream, start, length_bytes);
        if (pdus->data_digest)
            crc = crc32c_add(crc, start, length_bytes);
        remaining_bytes -= length_bytes;
    }
    send_trailer(pdus, data_bytes, crc);
}

/* ---- Lifetime ---- */

static void closed(void *owner, int code) {
    struct pdu_stream *pdus = owner;
    const char *reason = code ? errno_text(code) : "the peer closed the connection";
    pdus->handler->closed(pdus->owner, code, pdus->fault ? pdus->fault : reason);
}

bool pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd,
                     const struct pdu_handler *handler, void *owner) {
    static const struct stream_handler stream_handler = {received, placed, closed};
    *pdus = (struct pdu_stream){
        .receive_segment_bytes = KEYS_LOGIN_SEGMENT_BYTES, .handler = handler, .owner = owner};
    pdus->stream = stream_create(loop, fd, &stream_handler, pdus);
    return pdus->stream != NULL;
}

void pdu_stream_destroy(struct pdu_stream *pdus) {
    stream_destroy(pdus->stream);
    pdus->stream = NULL;
}
