/* iSCSI PDUs over TCP, for both ends: framing, padding and digests. */
#pragma once

#include "base/crc32c.h"
#include "base/net/stream.h"
#include "iscsi/wire.h"

#include <sys/uio.h>

struct pdu_handler {
    /* A PDU whose data is all here, with good digests. Both are valid only during the call. Extra
     * header segments are skipped. */
    void (*whole)(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes);

    /* Any other PDU comes in three steps, with a header that stays valid throughout. `begin` is
     * told of it. `room` says where the data from `offset_bytes` goes: at least one byte, of which
     * no more than the PDU has is used, or a NULL base for nowhere. `end` follows the last byte. */
    void (*begin)(void *owner, const uint8_t *header, uint32_t data_bytes);
    struct iovec (*destination)(void *owner, uint32_t offset_bytes);
    void (*end)(void *owner, const uint8_t *header, bool digest_is_good);

    /* As a stream's. `reason` is never NULL. The owner then calls pdu_stream_destroy. */
    void (*closed)(void *owner, int code, const char *reason);
};

struct pdu_stream {
    struct stream *stream; /* for markers, closing and finishing */
    /* The owner sets these three, between PDUs. */
    bool header_digest, data_digest;
    uint32_t receive_segment_bytes; /* a PDU with more data ends the connection */

    const struct pdu_handler *handler;
    void *owner;
    const char *fault;
    enum { PDU_AWAITS_HEADER, PDU_AWAITS_DATA, PDU_AWAITS_TRAILER } phase;
    uint8_t header[ISCSI_HEADER_BYTES];
    uint32_t placed_bytes, crc;
    struct iovec placement;
    bool crc_covers_all; /* no data went nowhere */
};

/* Owns `fd`, even on failure. */
bool pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd,
                     const struct pdu_handler *handler, void *owner);
void pdu_stream_destroy(struct pdu_stream *pdus);

/* The room last given is free at once: the rest of it goes nowhere. `room` and `end` still follow.
 */
void pdu_stream_abandon(struct pdu_stream *pdus);

/* Each fills in the header's data length and queues the PDU. Lent data must stay, and with data
 * digests stay unchanged, until a later marker fires. */
void pdu_send_copy(struct pdu_stream *pdus, const uint8_t *header, const void *data,
                   uint32_t data_bytes);
void pdu_send_zero_copy(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                        size_t skip_bytes, uint32_t data_bytes);
