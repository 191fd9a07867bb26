/* The trailer of a PDU is what follows its data: the padding, and then the data digest. */
#include "base/net/pdu_stream.h"

static size_t trailer_bytes(const struct pdu_shape *shape) {
    return shape->padding_bytes + (shape->has_digest ? CRC32C_BYTES : 0);
}

static bool trailer_matches(const struct pdu_shape *shape, const uint8_t *trailer,
                            uint32_t data_crc) {
    return crc32c_matches(trailer + shape->padding_bytes,
                          crc32c_add(data_crc, trailer, shape->padding_bytes));
}

/* Points the stream at the place for the next data of a partial PDU, or moves on past its data. */
static void place_next(struct pdu_stream *pdus) {
    uint32_t data_bytes = pdus->shape.data_bytes;
    if (pdus->placed_bytes < data_bytes) {
        struct iovec *placement = &pdus->placement;
        *placement = pdus->handler->destination(pdus->owner, pdus->placed_bytes);
        size_t remaining_bytes = data_bytes - pdus->placed_bytes;
        if (!placement->iov_base || placement->iov_len > remaining_bytes)
            placement->iov_len = remaining_bytes;
        stream_place(pdus->stream, placement->iov_base, placement->iov_len);
    } else if (trailer_bytes(&pdus->shape)) {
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
    else if (pdus->shape.has_digest)
        pdus->crc = crc32c_add(pdus->crc, pdus->placement.iov_base, pdus->placement.iov_len);
    pdus->placed_bytes += (uint32_t)pdus->placement.iov_len;
    place_next(pdus);
}

static size_t receive_trailer(struct pdu_stream *pdus, const uint8_t *bytes, size_t length_bytes) {
    size_t needed_bytes = trailer_bytes(&pdus->shape);
    if (length_bytes < needed_bytes)
        return 0;
    bool is_good = !pdus->shape.has_digest || !pdus->crc_covers_all ||
                   trailer_matches(&pdus->shape, bytes, pdus->crc);
    pdus->phase = PDU_AWAITS_HEADER;
    pdus->handler->end(pdus->owner, pdus->header, is_good);
    return needed_bytes;
}

static void begin_partial(struct pdu_stream *pdus, const uint8_t *header) {
    memcpy(pdus->header, header, min_size(pdus->shape.header_bytes, sizeof pdus->header));
    pdus->phase = PDU_AWAITS_DATA;
    pdus->placed_bytes = 0;
    pdus->crc = CRC32C_START;
    pdus->crc_covers_all = true;
    pdus->handler->begin(pdus->owner, pdus->header, pdus->shape.data_bytes);
    place_next(pdus);
}

static size_t received(void *owner, const uint8_t *bytes, size_t length_bytes) {
    struct pdu_stream *pdus = owner;
    const struct pdu_shape *shape = &pdus->shape;
    if (pdus->phase == PDU_AWAITS_TRAILER)
        return receive_trailer(pdus, bytes, length_bytes);
    if (!pdus->measure(pdus, bytes, length_bytes, &pdus->shape))
        return 0;
    const uint8_t *data = bytes + shape->header_bytes;
    size_t whole_bytes = (size_t)shape->header_bytes + shape->data_bytes + trailer_bytes(shape);
    if (length_bytes >= whole_bytes &&
        (!shape->has_digest ||
         trailer_matches(shape, data + shape->data_bytes,
                         crc32c_add(CRC32C_START, data, shape->data_bytes)))) {
        pdus->handler->whole(pdus->owner, bytes, data, shape->data_bytes);
        return whole_bytes;
    }
    /* A whole PDU with a wrong data digest goes this way too, so that `end` can report it. */
    begin_partial(pdus, bytes);
    return shape->header_bytes;
}

void pdu_stream_abandon(struct pdu_stream *pdus) {
    pdus->placement.iov_base = NULL;
    if (pdus->stream)
        stream_abandon_placement(pdus->stream);
}

uint32_t pdu_stream_send_vector(struct pdu_stream *pdus, const struct iovec *vector,
                                size_t skip_bytes, uint32_t data_bytes) {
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
    return crc;
}

static void closed(void *owner, int code) {
    struct pdu_stream *pdus = owner;
    const char *reason = code ? errno_text(code) : "the peer closed the connection";
    pdus->handler->closed(pdus->owner, code, pdus->fault ? pdus->fault : reason);
}

bool pdu_stream_start(struct pdu_stream *pdus, struct loop *loop, int fd, pdu_measure *measure,
                      const struct pdu_handler *handler, void *owner) {
    static const struct stream_handler stream_handler = {received, placed, closed};
    *pdus = (struct pdu_stream){.measure = measure, .handler = handler, .owner = owner};
    pdus->stream = stream_create(loop, fd, &stream_handler, pdus);
    return pdus->stream != NULL;
}

void pdu_stream_destroy(struct pdu_stream *pdus) {
    stream_destroy(pdus->stream);
    pdus->stream = NULL;
}
