/* One connection of an NVMe host: an admin queue or an I/O queue. This is what the host's engine
 * and its two data movers, TCP and RDMA, have in common.
 *
 * No callback runs from inside nvme_host_queue_submit or nvme_host_queue_fail.
 */
#pragma once

#include "base/event/loop.h"
#include "base/net/address.h"
#include "nvme/host/request.h"

enum { NVME_HOST_ENTRIES_MAX = 128 };

/* Linux's target states no limit on TCP, but refuses anything longer. */
#define NVME_HOST_TRANSFER_BYTES_MAX (4U * 1024 * 1024)

struct provider;
struct nvme_host_queue;

/* How to reach a portal. */
struct nvme_route {
    struct loop *loop;
    struct provider *provider; /* NULL for TCP */
    struct address address;
    struct origin origin;
    bool header_digest, data_digest;
};

struct nvme_host_queue_setup {
    const struct nvme_route *route; /* lasts as long as the queue */
    uint16_t id, controller_id;
    uint16_t entries;       /* 2 to NVME_HOST_ENTRIES_MAX; the mover may lower it */
    uint32_t capsule_bytes; /* the most in-capsule data of an I/O command */
    void (*established)(struct nvme_host_queue *queue);
    /* Once, after the end of every request that had a slot. The reason is in `error`. */
    void (*closed)(struct nvme_host_queue *queue);
    void *owner;
};

/* A request's place in the queue. A mover keeps its own state in an array, by `index`. */
struct nvme_slot {
    struct nvme_request *request; /* NULL while it is free */
    uint16_t index;
    uint16_t command_id;  /* the index, under a generation that shows up a repeated answer */
    uint32_t moved_bytes; /* the mover sets this and the next */
    bool is_sent;
    bool is_answered, is_ending;
    struct list_node node;
};

struct nvme_host_mover {
    /* Sends the slot's request, whose entry lacks only its descriptor. */
    void (*start)(struct nvme_host_queue *queue, struct nvme_slot *slot);
    /* Takes the buffers back. If it returns false, nvme_slot_finish follows before `closed`. */
    bool (*release)(struct nvme_host_queue *queue, struct nvme_slot *slot);
    void (*close)(struct nvme_host_queue *queue); /* nvme_host_queue_closed follows */
    void (*destroy)(struct nvme_host_queue *queue);
    /* Whether the network is losing what is sent. NULL if the mover cannot tell. */
    bool (*is_cut_off)(struct nvme_host_queue *queue);
};

/* A mover embeds this in its own connection, zeroed. */
struct nvme_host_queue {
    struct nvme_host_queue_setup setup;
    const struct nvme_host_mover *mover;

    /* The mover sets these before `established`. The owner may lower the first. */
    uint32_t commands_max;
    uint32_t transfer_bytes_max;
    char transport[96]; /* for people: "NVMe/RDMA on rxe0" */

    uint64_t messages_received;
    bool is_paused; /* requests wait, and are not sent */
    bool is_closing, is_closed;
    struct error error; /* why it is closing; the code is 0 for an orderly end */

    uint32_t busy_count;
    struct list free_slots, waiting;
    struct nvme_slot slots[NVME_HOST_ENTRIES_MAX - 1];
};

/* ---- For the owner ---- */

struct nvme_host_queue *nvme_dial_tcp(const struct nvme_host_queue_setup *setup,
                                      struct error *error);
struct nvme_host_queue *nvme_dial_rdma(const struct nvme_host_queue_setup *setup,
                                       struct error *error);

/* From `established` on. The request waits while the queue is full, paused or closing. */
void nvme_host_queue_submit(struct nvme_host_queue *queue, struct nvme_request *request);

void nvme_host_queue_resume(struct nvme_host_queue *queue);

/* Ends the connection without waiting for the target. It may repeat, and the first reason stands.
 */
void nvme_host_queue_fail(struct nvme_host_queue *queue, int code, const char *format, ...)
    PRINTF_LIKE(3);

/* After `closed`: ends the requests that were never sent. */
void nvme_host_queue_drop_waiting(struct nvme_host_queue *queue);

/* ---- For the movers ---- */

void nvme_host_queue_init(struct nvme_host_queue *queue, const struct nvme_host_mover *mover,
                          const struct nvme_host_queue_setup *setup);

void nvme_host_queue_fail_protocol(struct nvme_host_queue *queue, const char *what);
void nvme_host_queue_closed(struct nvme_host_queue *queue, int code, const char *reason);

/* The slot of a command in flight. For any other id it fails the queue, and returns NULL. */
struct nvme_slot *nvme_slot_find(struct nvme_host_queue *queue, uint16_t command_id);

/* `completion` is NULL for a success that came with the data. */
void nvme_slot_answer(struct nvme_host_queue *queue, struct nvme_slot *slot,
                      const uint8_t *completion);
void nvme_slot_finish(struct nvme_host_queue *queue, struct nvme_slot *slot);
