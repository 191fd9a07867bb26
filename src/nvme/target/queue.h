/* A queue is one connection, on one shard: a controller's admin queue or one of its I/O queues.
 * This is what the engine and its two data movers, TCP and RDMA, have in common.
 *
 * A mover takes a command for each capsule, checks its descriptor and submits it. The engine then
 * asks the mover to move the data, one window at a time and in order of offset, and to respond. */
#pragma once

#include "block/host.h"
#include "block/task/lifecycle.h"
#include "nvme/target/service.h"
#include "nvme/wire.h"

enum {
    NVME_QUEUE_ENTRIES_MAX = 128,
    NVME_IO_QUEUES_MAX = 128, /* of one controller */
    NVME_REASON_BYTES = 160,
};

/* From the accept until the queue is connected and authenticated. Linux opens all of a controller's
 * connections before it sends Connect on the first. */
#define NVME_CONNECT_TIMEOUT_NS (30 * SECOND_NS)

/* A mover embeds this first in its own command, which is zeroed once and then reused. */
struct nvme_command {
    uint8_t entry[NVME_ENTRY_BYTES];
    struct nvme_queue *queue;

    /* nvme_command_take clears these three, and the mover then sets them. */
    uint32_t data_bytes; /* what its descriptor covers */
    uint16_t status;     /* anything but success refuses the command, before it has any effect */
    bool is_in_capsule;

    /* The engine's own. */
    bool is_put_off;     /* its task has ended, and its status is still to be sent */
    bool is_in_step;     /* of a fused pair */
    uint8_t pair_result; /* the worst step_result of the pair's present step */
    uint16_t slot;       /* its index in the queue's `slots` */
    uint64_t result;
    void (*step_done)(struct nvme_command *command, enum step_result result);
    struct block_task *task;
    uint8_t *capsule_buffer;     /* see nvme_command_buffer */
    struct nvme_command *paired; /* the other half of a fused pair */
    struct listed_write parked;  /* see nvme_task_start */
    struct list_node node;
};

/* What a controller promises its host for each I/O queue, before any of them has connected. */
struct nvme_queue_plan {
    uint16_t queue_count;   /* 1 to NVME_IO_QUEUES_MAX */
    uint16_t entries;       /* 2 to NVME_QUEUE_ENTRIES_MAX */
    uint32_t capsule_bytes; /* of in-capsule data: 0, or a multiple of a page */
};

struct nvme_mover {
    enum nvme_protocol protocol;
    const char *name;     /* for status */
    size_t command_bytes; /* of its own command */
    uint32_t sgl_support; /* the NVME_SGLS bits for its kinds of descriptor */

    /* For an admin queue that has just been opened. */
    struct nvme_queue_plan (*plan)(struct nvme_queue *admin);
    /* Connect has set the queue's `id`, `entries` and `capsule_bytes`. This checks them against the
     * connection, reserves the memory for them, and sets `pool` and `tasks_max`. The engine then
     * logs the account in. EINVAL blames the host, and any other code lets it try again. */
    bool (*open)(struct nvme_queue *queue, struct error *error);

    /* These three are steps. A command has one at a time, and the mover ends each with
     * nvme_step_done, which it may call from inside the step. The memory is in the queue's pool if
     * it has one, or for `send` in a RAM disk. No step passes `data_bytes`, and `receive` is never
     * for in-capsule data. A step that carries the status calls nvme_write_completion once. */
    void (*receive)(struct nvme_command *command, uint8_t *buffer, uint32_t offset_bytes,
                    uint32_t length_bytes);
    void (*send)(struct nvme_command *command, const uint8_t *data, uint32_t offset_bytes,
                 uint32_t length_bytes, bool with_status);
    void (*respond)(struct nvme_command *command);

    /* Asks that the step in progress end soon. nvme_step_done follows, but not from inside this
     * call. True if the step's status, if it has one, will not reach the host. The engine may go on
     * to `respond`, unless the step ends with STEP_LOST. */
    bool (*cancel)(struct nvme_command *command);
    bool (*allows_zero_copy)(struct nvme_queue *queue, uint8_t *memory, uint64_t memory_bytes,
                             uint64_t offset_bytes, uint32_t length_bytes);

    /* These three may be NULL. */
    void (*command_freed)(struct nvme_queue *queue); /* nvme_command_take had returned NULL */
    bool (*tick)(struct nvme_queue *queue); /* each second while it is busy; true if it still is */
    void (*trim)(struct nvme_queue *queue); /* it has become idle */

    /* Ends the connection at once. Every step then ends, and the mover calls
     * nvme_queue_mover_closed, though never from inside this call. It may repeat. */
    void (*close)(struct nvme_queue *queue);
    void (*destroy)(struct nvme_queue *queue); /* the last call; it closes `account` and frees */
};

enum nvme_queue_phase {
    QUEUE_AWAITS_CONNECT,
    QUEUE_CONNECTING, /* its Connect waits for older queues to end */
    QUEUE_AUTHENTICATING,
    QUEUE_CONNECTED,
    QUEUE_REFUSED, /* its host has a moment to read why */
    QUEUE_CLOSING,
};

/* Serves a command that is no task. `data` has its `data_bytes`, and is zeroed if they go to the
 * host. It sets any status but success. False if it keeps the command, to answer it later. */
typedef bool nvme_server(struct nvme_command *command, uint8_t *data);

/* The data of such commands, which move it one after another: see transfer.c. */
struct nvme_transfer {
    struct list commands; /* that wait for their turn */
    struct nvme_command *command;
    nvme_server *serve;
    uint8_t *data, *window;
    uint32_t moved_bytes, window_bytes;
    struct pool_waiter waiter;
    struct deferred proceed;
    struct timer retry; /* runs while the first of `commands` waits for memory */
};

/* For the health log. Only the queue's shard writes it, and the admin queue's reads it. */
struct nvme_traffic {
    _Atomic uint64_t reads, writes, read_bytes, written_bytes, media_errors;
};

/* A mover embeds this in its own connection, zeroed. */
struct nvme_queue {
    /* The mover opens the account, with `peer`, and sets `host.local` and `host.remote`. It sets
     * the other three before the start, or in its `open`. */
    struct memory_account account;
    struct peer peer;
    struct host_connection host;
    const struct channel *channel; /* for status; NULL on TCP */
    struct pool *pool;
    uint32_t tasks_max; /* in the block layer at once; with in-capsule data, at least `entries` */

    /* The mover may read these. */
    const struct nvme_mover *mover;
    struct nvme_service *service;
    struct shard *shard;
    enum nvme_queue_phase phase;
    uint16_t id, entries;
    uint32_t capsule_bytes; /* the most in-capsule data of an I/O command */
    bool has_flow_control;
    struct nvme_command *slots[NVME_QUEUE_ENTRIES_MAX]; /* NULL until used, and after a trim */

    /* The engine's own. */
    struct nvme_controller *controller;
    struct block_session *session;
    const struct catalog *catalog; /* that `host.access` points into */
    uint16_t head, slot_count, taken_count;
    uint32_t task_count;
    struct list free_commands;
    struct list parked_commands; /* waiting for one of `tasks_max` */
    struct deferred unpark;
    struct list put_off_commands;
    struct timer put_off_timer;
    struct nvme_command *fused_first; /* waiting for its second half */
    uint64_t fused_since_ns;
    uint8_t *control_capsule; /* see nvme_command_buffer */
    struct nvme_transfer transfer;
    struct nvme_authentication *authentication; /* see authentication.c */
    struct nvme_command *connect;               /* while it waits */
    uint64_t command_count, claim_deadline_ns;
    struct nvme_traffic traffic;
    bool was_active, is_command_awaited, has_logged_in, is_discovery;
    bool has_multipath; /* its host had read the ANA log by its login, which Linux does only then */
    bool has_wound_down, has_mover_closed, has_left_table, was_closed_by_fault;
    struct timer timer;
    struct deferred wind_down;
    char close_reason[NVME_REASON_BYTES];
    char subsystem_nqn[NAME_BYTES_MAX]; /* as Connect spelled it, which authentication covers */
};

/* ---- For the movers ---- */

/* What the engine needs of a queue's reservation, which the mover makes. */
size_t nvme_queue_bytes(const struct nvme_mover *mover, bool is_admin, uint32_t entries,
                        uint32_t tasks_max, uint32_t capsule_bytes);

/* How many I/O queues a host may have if memory allows, given the least that suits the mover. */
uint16_t nvme_queue_count(const struct nvme_queue *admin, uint16_t least_count);

void nvme_queue_start(struct nvme_queue *queue, const struct nvme_mover *mover,
                      struct nvme_service *service, struct shard *shard);

/* Each may repeat, and the first reason stands. A fault is logged as a warning. */
void nvme_queue_close(struct nvme_queue *queue, const char *reason);
void nvme_queue_fail(struct nvme_queue *queue, const char *reason);

/* Once, after the last nvme_step_done. From then on, each new step must end at once as lost. */
void nvme_queue_mover_closed(struct nvme_queue *queue, int code, const char *reason);

/* NULL if the queue is full or closing. A taken command must be submitted, if need be with a
 * `status`, and is the engine's from then on. */
struct nvme_command *nvme_command_take(struct nvme_queue *queue, const uint8_t *entry);

/* The most in-capsule data that this command may have. */
uint32_t nvme_command_capsule_bytes_max(const struct nvme_command *command);

/* Room in which to collect in-capsule data that arrives in parts, for one command at a time. NULL,
 * with the command's `status` set, if there is none. */
uint8_t *nvme_command_buffer(struct nvme_command *command);

/* `capsule_data` has the command's `data_bytes` if it `is_in_capsule`. It may have any alignment,
 * and is needed only during the call. */
void nvme_command_submit(struct nvme_command *command, const uint8_t *capsule_data);

static inline uint16_t nvme_final(enum nvme_status status) {
    return (uint16_t)(status | NVME_DO_NOT_RETRY);
}

/* Sets a status that the host must not retry. Returns true, as an nvme_server then does. */
static inline bool nvme_refuse(struct nvme_command *command, enum nvme_status status) {
    command->status = nvme_final(status);
    return true;
}

static inline void nvme_step_done(struct nvme_command *command, enum step_result result) {
    command->step_done(command, result);
}

/* Call it when the response takes its place among the others, since it moves the queue's head. */
static inline void nvme_write_completion(struct nvme_command *command, uint8_t *completion) {
    struct nvme_queue *queue = command->queue;
    if (++queue->head >= queue->entries)
        queue->head = 0;
    put_le64(completion + NVME_COMPLETION_RESULT, command->result);
    put_le16(completion + NVME_COMPLETION_QUEUE_HEAD,
             queue->has_flow_control ? queue->head : NVME_NO_QUEUE_HEAD);
    put_le16(completion + NVME_COMPLETION_QUEUE_ID, queue->id);
    memcpy(completion + NVME_COMPLETION_COMMAND_ID, command->entry + NVME_COMMAND_ID, 2);
    put_le16(completion + NVME_COMPLETION_STATUS, (uint16_t)(command->status << 1));
}
