/* What the two files of the TCP data mover have in common. */
#pragma once

#include "base/memory/growth.h"
#include "nvme/pdu_stream.h"
#include "nvme/target/queue.h"

#define NVME_TCP_HOST_DATA_BYTES MIB /* the most in one H2CData PDU */

struct nvme_tcp_command {
    struct nvme_command command;
    struct stream_marker sent; /* queued while the stream may still read the data of a send */
    bool sends_status;

    /* What its R2T asked for, and has yet to arrive. */
    struct list_node node; /* in `receiving` or `cancelled` */
    uint8_t *buffer;       /* for `next_offset_bytes` */
    uint32_t next_offset_bytes, end_offset_bytes;
    uint16_t transfer_tag;
    bool is_corrupt;
    uint64_t progress_ns;
};

struct nvme_tcp_queue {
    struct nvme_queue queue;
    struct pdu_stream pdus;
    struct pool_growth growth;
    bool is_initialized;
    struct list receiving; /* commands that await H2CData */
    struct list cancelled; /* commands whose steps `end_cancelled` is about to end */
    struct deferred end_cancelled;

    /* The PDU whose data is still arriving. That goes to `destination`, or is discarded if that is
     * NULL. */
    struct nvme_tcp_command *incoming;
    uint8_t *destination;
};

static inline struct nvme_tcp_queue *nvme_tcp_queue_of(struct nvme_queue *queue) {
    return container_of(queue, struct nvme_tcp_queue, queue);
}

static inline struct nvme_tcp_command *nvme_tcp_command_of(struct nvme_command *command) {
    return container_of(command, struct nvme_tcp_command, command);
}

/* tcp_receive.c */
extern const struct pdu_handler nvme_tcp_pdu_handler;
void nvme_tcp_receive(struct nvme_command *base, uint8_t *buffer, uint32_t offset_bytes,
                      uint32_t length_bytes);
void nvme_tcp_stop_receiving(struct nvme_tcp_command *command);
