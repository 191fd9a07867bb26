#include "nvme/pdu_stream.h"

#include <errno.h>

static const struct pdu_form {
    uint8_t header_bytes; /* 0 for a type that does not exist */
    bool takes_digests, takes_data;
} forms[] = {
    [NVME_PDU_INITIALIZE_REQUEST] = {NVME_PDU_INITIALIZE_BYTES, false, false},
    [NVME_PDU_INITIALIZE_RESPONSE] = {NVME_PDU_INITIALIZE_BYTES, false, false},
    [NVME_PDU_HOST_TERMINATE] = {NVME_PDU_SHORT_BYTES, false, true},
    [NVME_PDU_CONTROLLER_TERMINATE] = {NVME_PDU_SHORT_BYTES, false, true},
    [NVME_PDU_COMMAND] = {NVME_PDU_COMMON_BYTES + NVME_ENTRY_BYTES, true, true},
    [NVME_PDU_RESPONSE] = {NVME_PDU_SHORT_BYTES, true, false},
    [NVME_PDU_HOST_DATA] = {NVME_PDU_SHORT_BYTES, true, true},
    [NVME_PDU_CONTROLLER_DATA] = {NVME_PDU_SHORT_BYTES, true, true},
    [NVME_PDU_R2T] = {NVME_PDU_SHORT_BYTES, true, false},
};

static uint8_t digest_flags(const struct pdu_stream *pdus, const struct pdu_form *form,
                            bool has_data) {
    if (!form->takes_digests)
        return 0;
    return (pdus->header_digest ? NVME_PDU_HAS_HEADER_DIGEST : 0) |
           (pdus->data_digest && has_data ? NVME_PDU_HAS_DATA_DIGEST : 0);
}

/* ---- Sending ---- */

void nvme_pdu_send(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                   size_t skip_bytes, uint32_t data_bytes) {
    const struct pdu_form *form = &forms[header[NVME_PDU_TYPE]];
    uint8_t flags = digest_flags(pdus, form, data_bytes);
    uint32_t padding_at = form->header_bytes + (flags & NVME_PDU_HAS_HEADER_DIGEST ? 4U : 0U);
    uint32_t start_bytes = padding_at, alignment_bytes = pdus->send_alignment_bytes;
    if (data_bytes && alignment_bytes > 4)
        start_bytes = (padding_at + alignment_bytes - 1) / alignment_bytes * alignment_bytes;
    uint32_t trailer_bytes = flags & NVME_PDU_HAS_DATA_DIGEST ? CRC32C_BYTES : 0;

    uint8_t *queued = stream_append(pdus->stream, start_bytes);
    memcpy(queued, header, form->header_bytes);
    queued[NVME_PDU_FLAGS] |= flags;
    queued[NVME_PDU_HEADER_LENGTH] = form->header_bytes;
    queued[NVME_PDU_DATA_START] = data_bytes ? (uint8_t)start_bytes : 0;
    put_le32(queued + NVME_PDU_LENGTH, start_bytes + data_bytes + trailer_bytes);
    if (flags & NVME_PDU_HAS_HEADER_DIGEST)
        crc32c_store(queued + form->header_bytes,
                     crc32c_add(CRC32C_START, queued, form->header_bytes));
    if (!data_bytes)
        return;
    memset(queued + padding_at, 0, start_bytes - padding_at);
    uint32_t crc = pdu_stream_send_vector(pdus, vector, skip_bytes, data_bytes);
    if (trailer_bytes)
        crc32c_store(stream_append(pdus->stream, trailer_bytes), crc);
}

/* ---- Fatal errors ---- */

/* The PDU quotes the start of the one that was wrong. */
static bool terminate(struct pdu_stream *pdus, const uint8_t *quoted, uint32_t quoted_bytes,
                      enum nvme_fatal_status status, uint32_t detail, const char *fault) {
    uint8_t pdu[NVME_PDU_SHORT_BYTES + PDU_HEADER_BYTES_MAX] = {
        [NVME_PDU_TYPE] = pdus->is_client ? NVME_PDU_HOST_TERMINATE : NVME_PDU_CONTROLLER_TERMINATE,
        [NVME_PDU_HEADER_LENGTH] = NVME_PDU_SHORT_BYTES};
    put_le32(pdu + NVME_PDU_LENGTH, NVME_PDU_SHORT_BYTES + quoted_bytes);
    put_le16(pdu + NVME_PDU_FATAL_STATUS, (uint16_t)status);
    put_le32(pdu + NVME_PDU_FATAL_DETAIL, detail);
    memcpy(pdu + NVME_PDU_SHORT_BYTES, quoted, quoted_bytes);
    if (!pdus->fault)
        pdus->fault = fault;
    stream_copy(pdus->stream, pdu, NVME_PDU_SHORT_BYTES + quoted_bytes);
    stream_write_and_close(pdus->stream, EPROTO);
    return false;
}

void nvme_pdu_terminate(struct pdu_stream *pdus, const uint8_t *header,
                        enum nvme_fatal_status status, uint32_t detail, const char *fault) {
    terminate(pdus, header, header[NVME_PDU_HEADER_LENGTH], status, detail, fault);
}

/* ---- Receiving ---- */

static bool refuse_field(struct pdu_stream *pdus, const uint8_t *header, uint32_t offset_bytes,
                         const char *fault) {
    return terminate(pdus, header, NVME_PDU_COMMON_BYTES, NVME_FATAL_INVALID_FIELD, offset_bytes,
                     fault);
}

/* Linux leaves the start of the data at 0 in some PDUs, where it then follows the header. */
static bool find_data(struct pdu_stream *pdus, const uint8_t *header, const struct pdu_form *form,
                      struct pdu_shape *shape) {
    uint32_t pdu_bytes = get_le32(header + NVME_PDU_LENGTH);
    uint32_t least_bytes =
        form->header_bytes + (form->takes_digests && pdus->header_digest ? 4U : 0);
    bool has_data = pdu_bytes > least_bytes;
    uint8_t flags = digest_flags(pdus, form, has_data);
    uint8_t checked = NVME_PDU_HAS_HEADER_DIGEST | (has_data ? NVME_PDU_HAS_DATA_DIGEST : 0);
    if (form->takes_digests && (header[NVME_PDU_FLAGS] & checked) != flags)
        return refuse_field(pdus, header, NVME_PDU_FLAGS, "a PDU's digests were not those agreed");
    uint32_t start_bytes = has_data && form->takes_digests && header[NVME_PDU_DATA_START]
                               ? header[NVME_PDU_DATA_START]
                               : least_bytes;
    uint32_t overhead_bytes = start_bytes + (flags & NVME_PDU_HAS_DATA_DIGEST ? CRC32C_BYTES : 0);
    if (start_bytes < least_bytes)
        return refuse_field(pdus, header, NVME_PDU_DATA_START, "a PDU's data began in its header");
    if (pdu_bytes < overhead_bytes + has_data || (has_data && !form->takes_data))
        return refuse_field(pdus, header, NVME_PDU_LENGTH, "a PDU's length was impossible");
    *shape = (struct pdu_shape){.header_bytes = start_bytes,
                                .data_bytes = pdu_bytes - overhead_bytes,
                                .has_digest = flags & NVME_PDU_HAS_DATA_DIGEST};
    if (shape->data_bytes > max32(pdus->receive_segment_bytes, PDU_HEADER_BYTES_MAX))
        return terminate(pdus, header, NVME_PDU_COMMON_BYTES, NVME_FATAL_LIMIT_EXCEEDED, 0,
                         "the peer sent a PDU longer than was agreed");
    return true;
}

static bool measure(struct pdu_stream *pdus, const uint8_t *bytes, size_t length_bytes,
                    struct pdu_shape *shape) {
    if (length_bytes < NVME_PDU_COMMON_BYTES)
        return false;
    uint8_t type = bytes[NVME_PDU_TYPE];
    if (type >= array_length(forms) || !forms[type].header_bytes)
        return refuse_field(pdus, bytes, NVME_PDU_TYPE, "the peer sent a PDU of no known type");
    const struct pdu_form *form = &forms[type];
    if (bytes[NVME_PDU_HEADER_LENGTH] != form->header_bytes)
        return refuse_field(pdus, bytes, NVME_PDU_HEADER_LENGTH,
                            "a PDU's header had the wrong length");
    if (!find_data(pdus, bytes, form, shape) || length_bytes < shape->header_bytes)
        return false;
    const uint8_t *digest = bytes + form->header_bytes;
    if (form->takes_digests && pdus->header_digest &&
        !crc32c_matches(digest, crc32c_add(CRC32C_START, bytes, form->header_bytes)))
        return terminate(pdus, bytes, form->header_bytes, NVME_FATAL_HEADER_DIGEST,
                         get_le32(digest), "a header digest was wrong");
    return true;
}

bool nvme_pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd, bool is_host,
                          const struct pdu_handler *handler, void *owner) {
    bool is_open = pdu_stream_start(pdus, loop, fd, measure, handler, owner);
    pdus->is_client = is_host;
    return is_open;
}
