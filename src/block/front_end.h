/* Between the block layer and a front end, which is the code for one command set.
 *
 * A front end opens a session for each connection, and starts a task for each command
 * (task/lifecycle.h). When the task's turn comes, `dispatch` decodes the command and hands the task
 * to one of the operations in block/io or block/control. The block layer then asks the front end to
 * move the data, one window at a time and in order of offset, and to send the result.
 *
 * The block layer may make these calls from inside any of its own functions. */
#pragma once

#include "base/memory/budget.h"
#include "base/pool.h"
#include "block/observe.h"
#include "block/range.h"
#include "block/registrant.h"
#include "block/result.h"

#define FIRST_DATA_BYTES_MAX POOL_ROW_BYTES
#define WINDOW_BYTES_MAX MIB

struct block_task;

/* What a management function came to: see session/management.h. */
enum function_result {
    FUNCTION_COMPLETE,
    FUNCTION_FOUND,        /* a query found what it asked about */
    FUNCTION_NO_SUCH_TASK, /* it is unknown, or its status has already gone out */
    FUNCTION_NO_SUCH_DISK,
    FUNCTION_NOT_SUPPORTED,
    FUNCTION_FAILED,
};

/* Why the block layer ends a connection, for the log, in the protocol's own words. */
struct disconnect_reasons {
    const char *other_disk; /* one of its numbers now leads to another disk */
    const char *other_file; /* one of its disks came back online with another file */
    const char *no_memory_for_map;
};

struct block_front_end {
    void (*dispatch)(struct block_task *task);

    /* These three are steps. A task has one step at a time, and the front end ends each with
     * task_step_done, which it may call from inside the step. */

    /* Fills a buffer of the session's pool. The first window starts where the first data ended. */
    void (*receive)(struct block_task *task, uint8_t *buffer, uint32_t offset_bytes,
                    uint32_t length_bytes);
    /* Sends from the pool, or from a RAM disk. `with_status` adds success, and ends the command. */
    void (*send)(struct block_task *task, const uint8_t *data, uint32_t offset_bytes,
                 uint32_t length_bytes, bool with_status);
    void (*respond)(struct block_task *task); /* sends the task's `result` */

    /* Asks that the step in progress end soon. task_step_done follows, but not from inside this
     * call. True if the step's status, if it has one, will not reach the host. */
    bool (*cancel)(struct block_task *task);
    /* Whether `send` may be given these bytes of a RAM disk, which can change as they are sent. */
    bool (*allows_zero_copy)(struct block_task *task, uint8_t *memory, uint64_t memory_bytes,
                             uint64_t offset_bytes, uint32_t length_bytes);
    /* The last call for a command, answered or aborted. The command may be reused at once. */
    void (*release)(struct block_session *session, void *command);

    /* For a task that has not been dispatched: what its command could overwrite, unchecked. False
     * if the host sends no data with it. */
    bool (*written_range)(const struct block_task *task, struct byte_range *range);
    /* Whether a command that waits for a limit or a thaw may get BLOCK_QUEUE_FULL, to free its
     * credit. Its host must then send it again for as long as that takes. NULL means always. */
    bool (*may_refuse)(const struct block_task *task);
    /* Fills in the parts of a trace record that only the front end knows. */
    void (*describe)(const struct block_task *task, struct block_trace_record *record);
    void (*function_done)(void *request, enum function_result result);

    struct disconnect_reasons reasons;
};

/* Sessions with the same host identity, target and target port are one nexus. */
struct block_session_options {
    const struct block_front_end *front_end;
    const void *context; /* the front end's own */
    struct shard *shard;
    struct peer *peer; /* closed when the block layer must end the connection; may be NULL */
    struct pool *pool; /* the connection's; it must last until the session has closed */
    struct memory_account *account; /* the same, or NULL */
    uint32_t commands_max;          /* the front end never has more started and not released */
    uint32_t first_data_bytes_max;
    bool is_stream; /* this shard copies what it receives, as from a socket */
    const struct catalog_target *target;
    const struct catalog_portal *portal;
    const struct disk_map *map;

    /* The host's identity: see struct registrant. The name is copied. */
    enum registrant_kind host_kind;
    uint8_t host_id[REGISTRANT_ID_BYTES];
    const char *host_name;

    /* For a host that gives up several sessions together, and at once sends their writes again
     * through others of the same nexus, this numbers each such group. Otherwise it is 0. The front
     * end's `written_range` must then know of every command that writes. */
    uint32_t route;
};

struct block_session *block_session_open(struct block_server *server,
                                         const struct block_session_options *options); /* or NULL */
