#include "iscsi/pdu_stream.h"

#include "iscsi/keys.h"

#include <errno.h>

static bool refuse(struct pdu_stream *pdus, const char *fault) {
    pdus->fault = fault;
    stream_close(pdus->stream, EPROTO);
    return false;
}

static bool measure(struct pdu_stream *pdus, const uint8_t *bytes, size_t length_bytes,
                    struct pdu_shape *shape) {
    if (length_bytes < ISCSI_HEADER_BYTES)
        return false;
    uint32_t covered_bytes = ISCSI_HEADER_BYTES + (uint32_t)iscsi_ahs_bytes(bytes);
    uint32_t data_bytes = iscsi_data_bytes(bytes);
    *shape = (struct pdu_shape){
        .header_bytes = covered_bytes + (pdus->header_digest ? CRC32C_BYTES : 0),
        .data_bytes = data_bytes,
        .padding_bytes = iscsi_padding_bytes(data_bytes),
        .has_digest = pdus->data_digest && data_bytes,
    };
    if (data_bytes > pdus->receive_segment_bytes)
        return refuse(pdus, "the peer sent a PDU longer than was agreed");
    if (length_bytes < shape->header_bytes)
        return false;
    if (pdus->header_digest &&
        !crc32c_matches(bytes + covered_bytes, crc32c_add(CRC32C_START, bytes, covered_bytes)))
        return refuse(pdus, "a header digest was wrong");
    return true;
}

bool pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd,
                     const struct pdu_handler *handler, void *owner) {
    bool is_open = pdu_stream_start(pdus, loop, fd, measure, handler, owner);
    pdus->receive_segment_bytes = KEYS_LOGIN_SEGMENT_BYTES;
    return is_open;
}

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
    uint32_t padding_bytes = iscsi_padding_bytes(data_bytes);
    size_t length_bytes = padding_bytes + (pdus->data_digest && data_bytes ? CRC32C_BYTES : 0);
    if (!length_bytes)
        return;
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
    send_trailer(pdus, data_bytes, pdu_stream_send_vector(pdus, vector, skip_bytes, data_bytes));
}
