/* iSCSI PDUs over TCP, for both ends: framing, padding and digests. */
#pragma once

#include "base/net/pdu_stream.h"
#include "iscsi/wire.h"

/* Owns `fd`, even on failure. Additional Header Segments are skipped. */
bool pdu_stream_open(struct pdu_stream *pdus, struct loop *loop, int fd,
                     const struct pdu_handler *handler, void *owner);

/* Each fills in the header's DataSegmentLength and queues the PDU. The data of a zero-copy send
 * must stay valid until a later marker of the stream is reached, and with data digests it must not
 * change either. */
void pdu_send_copy(struct pdu_stream *pdus, const uint8_t *header, const void *data,
                   uint32_t data_bytes);
void pdu_send_zero_copy(struct pdu_stream *pdus, const uint8_t *header, const struct iovec *vector,
                        size_t skip_bytes, uint32_t data_bytes);
