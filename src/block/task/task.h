/* A task is one command in progress.
 *
 * It is driven by `advance`, which is called after anything that the task may have waited for. That
 * function looks at where things stand, starts what it can and returns, so an extra call is
 * harmless. Calls never nest: an event that arrives during one only causes another.
 *
 * Once the task is ending, lifecycle.c takes over. It awaits whatever is in flight, sends the
 * status, and frees all that the task holds. So a command that fails, or is aborted, cleans up
 * nothing itself.
 *
 * A task works in two directions at once: its wire side moves data to or from the host, and its
 * store side moves data to or from the store. The enums below list every state of each. */
#pragma once

#include "block/task/path.h"

#define TRANSFER_BYTES_MAX GIB /* of one command */
/* Commands other than plain reads and writes work in chunks of this size. */
#define CHUNK_BYTES (256 * KIB)
/* The most that one request discards, zeroes or shares, so that aborts and barriers need not wait
 * long. */
#define SLICE_BYTES (64 * MIB)

enum { TASK_ACCESSES_MAX = 4 }; /* the store requests that one task may have at once */

typedef void task_step(struct block_task *task);

/* Whether a task's command, taken as a whole, writes to any of this range. Other shards call it
 * while the task is late, so it may read only what the operation never changes. */
typedef bool task_range_test(const struct block_task *task, const struct block_disk *disk,
                             struct byte_range range);

/* ---- The task as a whole ---- */

enum task_phase {
    TASK_ACTIVE,   /* `advance` drives it */
    TASK_ENDING,   /* it has its result, and starts nothing more */
    TASK_RELEASED, /* its command is gone; it is free, or an orphan that is still referenced */
};

enum task_run { RUN_ASLEEP, RUN_RUNNING, RUN_AGAIN /* it was woken while it ran */ };

/* How the host wants the task ordered among the other tasks of its path. */
enum task_order { ORDER_SIMPLE, ORDER_ORDERED, ORDER_HEAD_OF_QUEUE };

/* Its place among those tasks: see quota.c. */
enum task_turn {
    TURN_DORMANT,  /* it has not been dispatched */
    TURN_ENABLED,  /* it runs beside the others */
    TURN_BLOCKING, /* later tasks stay dormant until it has ended */
};

enum task_kind { TASK_OTHER, TASK_READ, TASK_WRITE }; /* for the counters */

/* ---- The wire side ---- */

/* The step that the front end is working on. Each returns to WIRE_IDLE in task_step_done. */
enum wire_state {
    WIRE_IDLE,
    WIRE_RECEIVING,
    WIRE_SENDING_DATA, /* the last data may carry the status too */
    WIRE_SENDING_STATUS,
};

/* DUE leads to GIVEN. An abort or a lost step leads from either to SUPPRESSED, and an abort that
 * comes too late leads from GIVEN to ESCAPED. */
enum status_state {
    STATUS_DUE,        /* it has yet to be sent */
    STATUS_GIVEN,      /* the front end has been asked to send it */
    STATUS_SUPPRESSED, /* the host will get none */
    STATUS_ESCAPED,    /* the task was aborted, but the host may get its status all the same */
};

/* A buffer of the session's pool, and the part of the transfer that it holds. */
struct window {
    uint8_t *bytes;        /* NULL until the pool grants it */
    uint32_t length_bytes; /* not zero from the moment that it is asked for */
    bool is_filled;        /* it holds data, or a step is filling it */
};

/* ---- The store side ---- */

enum store_state {
    STORE_STATE_IO, /* it makes ordinary accesses, or none; a task starts here */

    /* In this order, and then back to IO: see task_barrier.c. An abort is put off while inside. */
    STORE_STATE_ENTERING_BARRIER,
    STORE_STATE_IN_BARRIER,
    STORE_STATE_LEAVING_BARRIER,

    /* In this order, and then back to IO: see control/task_change.c. An abort is put off while
     * changing. */
    STORE_STATE_CHANGE_QUEUED,
    STORE_STATE_CHANGING,

    /* The last state of a compare and write. An abort is put off once the store has the write. */
    STORE_STATE_COMMITTING,
};

/* IDLE leads to IN_STORE, COMPLETED and back, or to ZERO_COPY or SOURCE and back. */
enum access_state {
    ACCESS_IDLE,
    ACCESS_IN_STORE,
    ACCESS_COMPLETED, /* the store has answered, and the task has yet to retire it */
    ACCESS_ZERO_COPY, /* the front end is sending straight from a RAM disk's memory */
    ACCESS_SOURCE,    /* the task's STORE_SHARE, perhaps at another disk, is reading the range */
};

/* One use of a range of a disk: a request to its store, or a zero-copy send. */
struct access {
    enum access_state state;
    bool blocks_barrier; /* the active barrier is waiting for it */
    bool blocks_lock;    /* its shard has learned that a range lock is waiting for it */
    struct block_task *task;
    struct path *path;
    struct window window;  /* its data, if that is in the pool */
    struct list_node node; /* in its I/O channel */

    /* See range_lock.c. Other shards read this part, under the I/O channel's `tracked_lock`. */
    struct {
        struct list_node node;
        struct byte_range range;
        bool is_memory_read, is_awaited;
    } tracked;

    struct store_request request;
};

/* A task's place in its disk's queue of range locks: see range_lock.c. */
struct range_claim {
    enum {
        CLAIM_NONE,
        CLAIM_ACCESS_WAITING,  /* an ordinary access waits for a lock ahead of it */
        CLAIM_ACCESS_RETRYING, /* the task has been woken to try that access again */
        CLAIM_LOCK_WAITING,
        CLAIM_LOCK_HELD,
    } state;
    atomic_bool is_wake_posted; /* `wake` is on its way, so the task must not be freed */
    struct message wake;
    struct io_channel *io_channel;

    /* Under the queue's lock. */
    struct list_node node;
    struct byte_range range;
    bool is_exclusive;
};

/* See late_writes.c. All but `disk` is under that disk's `late_lock`. */
struct late_write {
    struct block_disk *disk; /* NULL unless the task is late */
    struct list_node node;
    struct byte_range range;
    task_range_test *writes_to; /* a copy of the task's */
    bool is_in_store, is_superseded;
    uint64_t running_since_ns; /* its `received_ns` while it is under way here, and otherwise 0 */
};

/* See routes.c. */
struct listed_write {
    bool is_listed;
    bool is_parked;         /* it has no task yet, and others overtake it rather than wait */
    atomic_bool is_awaited; /* by a write of another route */
    uint64_t active_ns;     /* when it was last seen to be waiting for the disk, not for its host */

    /* Other shards read these, under the nexus's `route_lock`. */
    struct list_node node;
    const struct block_disk *disk; /* NULL stands for every range of every disk */
    struct byte_range range;
    uint64_t sequence;
};

/* A task's place among those that wait for a disk's limit: see throttle.c. */
struct ticket {
    struct path *path; /* NULL unless the task has a ticket */
    uint64_t taken_ns;

    /* Under the throttle's lock. */
    enum { TICKET_NEW, TICKET_PARTLY_SERVED, TICKET_GRANTED, TICKET_EXPIRED } state;
    struct list_node node;
    uint64_t owed_bytes, deadline_ns;
    bool is_indivisible, takes_turns;
};

struct task_trace {
    enum wait_reason state;
    uint64_t since_ns, state_ns[WAIT_REASONS];
};

struct block_task {
    /* ---- This part is zeroed for each command. ---- */
    void *command; /* the front end's; NULL once it is released */
    struct path *path;
    task_step *advance;
    task_step *conclude; /* may be NULL; runs once the task has ended, before its status is sent */
    task_range_test *writes_to; /* set by an operation that may write in several requests */

    enum task_phase phase;
    enum task_run run;
    enum task_order order;
    enum task_turn turn;
    enum task_kind kind;
    enum wire_state wire_state;
    enum status_state status_state;
    enum store_state store_state;
    enum block_result result;
    uint32_t detail; /* for the results that say so */

    const uint8_t *first_data; /* came with the command; NULL once it has been used */
    uint8_t *first_buffer;     /* the session's, once the task has one for its first data */
    uint32_t first_bytes;
    uint32_t total_bytes;  /* of the transfer */
    uint32_t moved_bytes;  /* given to the front end to move, or received as first data */
    uint32_t stored_bytes; /* given to the store */
    uint64_t start_bytes;  /* where the transfer starts on the disk */

    unsigned stopped_by;                   /* the conditions that refuse its next access */
    uint32_t medium_serial;                /* of the store that its ranges were checked against */
    unsigned reported_resets, reset_count; /* see gate.c */
    struct block_disk *held_disk; /* not NULL while a write of `held_range` is kept waiting */

    /* `accesses` is a ring. Those in the store or completed start at `oldest_access`. */
    uint8_t oldest_access, access_count, in_store_count;
    uint8_t window_count; /* held or asked for */

    bool is_durable;       /* its writes must reach stable storage before it ends */
    bool syncs_at_end;     /* one flush makes them all durable, so none need be so by itself */
    bool uses_other_paths; /* it is a copy */
    bool has_written;      /* to a disk, so it is too late to refuse it */
    bool has_passed_limit; /* of a disk, at least once */
    bool is_traced;

    /* ---- Ending a command leaves this part clear for the next. ---- */
    struct window wire_window;  /* the one that the front end is filling or sending */
    struct window store_window; /* the one that a read has asked for, for its next access */
    struct list_node wait_node;
    struct pool_waiter pool_waiter;
    uint8_t *buffer; /* for parameters, a reply or a chunk: see buffers.h */
    uint32_t reserved_heap_bytes, borrowed_heap_bytes; /* for `buffer` and `work` */
    void *work; /* an operation's own state, freed with the task */
    struct task_barrier *barrier;
    struct token_pin *pin; /* lasts as long as its ACCESS_SOURCE */
    struct range_claim claim;
    struct late_write late;
    struct listed_write listed;
    struct ticket ticket;

    /* ---- This part is set before it is read. ---- */
    struct block_session *session;
    struct block_task *next_free;
    uint64_t tag;    /* by which the host names the command */
    task_step *next; /* follows the wait that `advance` is in, such as task_receive or task_io */
    const struct list *waits_in;
    struct window *awaited_window;
    struct byte_range held_range;
    uint64_t arrival_ns;
    uint64_t received_ns; /* when its host last sent any of it */
    uint64_t progress_ns; /* when the store last answered it; only while it is late */
    struct task_trace trace;
    struct access accesses[TASK_ACCESSES_MAX];
};

static inline bool task_is_ending(const struct block_task *task) {
    return task->phase != TASK_ACTIVE;
}

/* Whether it was aborted with no status, or its connection was lost. */
static inline bool task_is_silent(const struct block_task *task) {
    return task->status_state >= STATUS_SUPPRESSED;
}

static inline bool task_is_aborted(const struct block_task *task) {
    return task_is_silent(task) || task->result == BLOCK_ABORTED;
}

/* Whether the store has a request of the task's, or a range lock's message is on its way to it. */
static inline bool task_is_referenced(const struct block_task *task) {
    return task->in_store_count || atomic_load(&task->claim.is_wake_posted);
}

static inline struct byte_range access_range(const struct access *access) {
    return (struct byte_range){access->request.offset_bytes, access->request.length_bytes};
}

/* The accesses that a task has at one time all have the same action. */
static inline bool task_has_write_in_store(const struct block_task *task) {
    return task->in_store_count &&
           action_writes(task->accesses[task->oldest_access].request.action);
}

static inline bool task_waits_in(const struct block_task *task, const struct list *list) {
    return list_is_linked(&task->wait_node) && task->waits_in == list;
}

/* ---- Waiting and waking ---- */

void task_wake(struct block_task *task);

/* A task waits in one list at a time, and leaves it when it is woken for any reason. */
void task_wait_in(struct block_task *task, struct list *list);
void task_wake_all(struct list *list); /* not those that join meanwhile */

/* Makes `step` the task's `advance`. If the task is running, that step runs next. */
static inline void task_then(struct block_task *task, task_step *step) {
    task->advance = step;
    if (task->run == RUN_RUNNING)
        task->run = RUN_AGAIN;
}

/* ---- Ending ---- */

/* Ends the task with the result that it has, which is BLOCK_OK unless someone has set another. */
void task_finish(struct block_task *task);

/* The first result stands: a task that is ending already keeps its own. Both return false. */
bool task_end(struct block_task *task, enum block_result result);
bool task_end_with_detail(struct block_task *task, enum block_result result, uint32_t detail);

/* Ends the task with BLOCK_ABORTED, or if `silently` with no status. Wake it afterwards. */
void task_abort(struct block_task *task, bool silently);

/* These abort and wake the tasks of a session: those of one path, or with NULL of all paths; and
 * those that `is_chosen` picks. */
void session_abort_tasks(struct block_session *session, const struct path *path, bool silently);
void session_abort_chosen(struct block_session *session,
                          bool (*is_chosen)(const struct block_task *, const void *context),
                          const void *context, bool silently);
