/* Cuts a TCP stream into PDUs, each a header and then perhaps data, padding and a CRC32C digest.
 * A protocol says how its headers are measured. */
#pragma once

#include "base/crc32c.h"
#include "base/net/stream.h"

#include <sys/uio.h>

enum { PDU_HEADER_BYTES_MAX = 128 };

struct pdu_handler {
    /* A PDU that has arrived whole, with good digests. The header and the data are valid only
     * during the call. */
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

struct pdu_shape {
    uint32_t header_bytes; /* all that comes before the data */
    uint32_t data_bytes, padding_bytes;
    bool has_digest; /* of the data and the padding */
};

struct pdu_stream;

/* True if the bytes start with a whole, good header. Otherwise more must arrive, or it has set the
 * `fault` and closed the stream. */
typedef bool pdu_measure(struct pdu_stream *pdus, const uint8_t *bytes, size_t length_bytes,
                         struct pdu_shape *shape);

struct pdu_stream {
    struct stream *stream; /* for markers, closing and finishing */
    /* The owner sets these, between PDUs. */
    bool is_client, header_digest, data_digest;
    uint32_t receive_segment_bytes; /* a PDU with more data ends the connection */
    uint32_t send_alignment_bytes;  /* of the data within a PDU, if the protocol has any */

    pdu_measure *measure;
    const struct pdu_handler *handler;
    void *owner;
    const char *fault;
    enum { PDU_AWAITS_HEADER, PDU_AWAITS_DATA, PDU_AWAITS_TRAILER } phase;
    struct pdu_shape shape;
    uint32_t placed_bytes, crc;
    struct iovec placement;
    bool crc_covers_all; /* false once any data was discarded */
    uint8_t header[PDU_HEADER_BYTES_MAX];
};

/* Owns `fd`, even on failure. */
bool pdu_stream_start(struct pdu_stream *pdus, struct loop *loop, int fd, pdu_measure *measure,
                      const struct pdu_handler *handler, void *owner);
void pdu_stream_destroy(struct pdu_stream *pdus);

/* Frees the last destination at once: the data that was meant for it is discarded. Calls of
 * `destination` and `end` still follow. */
void pdu_stream_abandon(struct pdu_stream *pdus);

/* Queues data without copying it, from `skip_bytes` into the vector. Returns its CRC if the stream
 * has data digests. */
uint32_t pdu_stream_send_vector(struct pdu_stream *pdus, const struct iovec *vector,
                                size_t skip_bytes, uint32_t data_bytes);
