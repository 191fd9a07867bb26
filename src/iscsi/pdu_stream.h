/* iSCSI PDUs over TCP, for both ends: framing, padding and digests. */
#pragma once

#include "base/crc32c.h"
#include "base/net/stream.h"
#include "iscsi/wire.h"

#include <sys/uio.h>

struct pdu_handler {
    /* A PDU that has arrived whole, with good digests. The header and the data are valid only
     * during the call. Additional Header Segments are skipped. */
    void (*whole)(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes);

    /* Any other PDU is delivered in three steps, and its header stays valid throughout. `begin`
     * announces it. `destination` returns the memory for the data from `offset_bytes` on: at least
     * one byte, or a NULL base to discard the rest. It may be longer than the PDU needs. `end`
     * follows the last byte. */
    void (*begin)(void *owner, const uint8_t *header, uint32_t data_bytes);
    struct iovec (*destination)(void *owner, uint32_t offset_bytes);
    void (*end)(void *owner, const uint8_t *header, bool digest_is_good);

    /* The stream has closed. `reason` is never NULL. The owner then calls pdu_stream_destroy. */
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
    bool crc_covers_all; /* false once any data was discarded */
};

/* Owns `fd`, even on failure. */
bool pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd,
                     const struct pdu_handler *handler, void *owner);
void pdu_stream_destroy(struct pdu_stream *pdus);

/* Frees the last destination at once: the data that was meant for it is discarded. Calls of
 * `destination` and `end` still follow. */
void pdu_stream_abandon(struct pdu_stream *pdus);

/* Each fills in the header's DataSegmentLength and queues the PDU. The data of a zero-copy send
 * must stay valid until a later marker of the stream is reached, and with data digests it must not
 * change either. */
void pdu_send_copy(struct pdu_stream *pdus, const uint8_t *header, const void *data,
                   uint32_t data_bytes);
void pdu_send_zero_copy(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                        size_t skip_bytes, uint32_t data_bytes);
