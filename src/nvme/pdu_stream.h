/* NVMe/TCP's PDUs, for both ends: framing, alignment and digests.
 *
 * A handler gets only PDUs of a known type, whose lengths and digest flags are consistent. Whether
 * that type may come now, and from this peer, is for the handler to check. */
#pragma once

#include "base/net/pdu_stream.h"
#include "nvme/wire.h"

/* Owns `fd`, even on failure. The owner sets `receive_segment_bytes` before it expects data. */
bool nvme_pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd, bool is_host,
                          const struct pdu_handler *handler, void *owner);

/* Queues a PDU. The caller has set the header's type, its own flags and all that follows the common
 * part. The data starts `skip_bytes` into the vector, which may be NULL if there is none. It must
 * stay valid until a later marker of the stream is reached, and with data digests it must not
 * change either. */
void nvme_pdu_send(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                   size_t skip_bytes, uint32_t data_bytes);

/* Tells the peer of a fatal error in the PDU with this whole header, and closes the stream with
 * EPROTO. `fault` is for the log, and must last. */
void nvme_pdu_terminate(struct pdu_stream *pdus, const uint8_t *header,
                        enum nvme_fatal_status status, uint32_t detail, const char *fault);
