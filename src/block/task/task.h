/* A task is one command in progress.
 *
 * It is driven by `advance`, which is called after anything that the task may have waited for,
 * looks at where things stand, starts what it can and returns. Calls never nest: an event that
 * arrives during one only causes another. Once the task is `ending`, task.c takes over: it awaits
 * whatever is in flight, sends the status, and frees all that the task holds. So a command that
 * fails, or is aborted, cleans up nothing itself. */
#pragma once

#include "block/task/path.h"

#define TRANSFER_BYTES_MAX GIB  /* of one command */
#define CHUNK_BYTES (256 * KIB) /* the pieces in which rare commands work */
/* The most that one request discards or zeroes, so that aborts and barriers need not wait long. */
#define SLICE_BYTES (64 * MIB)

struct block_task;
typedef void task_step(struct block_task *task);

/* A buffer of the session's pool, and the part of the transfer that it holds. */
struct window {
    uint8_t *bytes;
    uint32_t length_bytes; /* not zero from the moment that it is asked for */
    bool in_use;           /* the store or the transport has been given it */
};

enum access_state { ACCESS_IDLE, ACCESS_IN_STORE, ACCESS_LENT };

/* A request to a store, or a loan of a RAM disk's memory. */
struct access {
    enum access_state state;
    bool awaited; /* by the barrier */
    struct path *path;
    struct list_node node;
    struct store_request request;
};

struct byte_range {
    uint64_t offset_bytes, length_bytes;
};

/* See late_writes.c. All but `disk` is under that disk's `late_lock`. */
struct late_write {
    struct block_disk *disk; /* NULL unless the task is late */
    struct list_node node;
    struct byte_range range;
    bool is_in_store, is_superseded;
    uint64_t running_since_ns; /* its `received_ns` while it is under way here, and otherwise 0 */
};

enum task_kind { TASK_OTHER, TASK_READ, TASK_WRITE };

struct task_trace {
    enum wait_reason state;
    uint64_t since_ns, state_ns[WAIT_REASONS];
};

struct block_task {
    /* Cleared for each command. */
    struct scsi_command *command; /* NULL once released */
    struct path *path;
    task_step *advance;
    task_step *conclude; /* may be NULL; runs once it has ended, before its status is sent */
    const uint8_t *first_data;
    uint8_t *first_buffer;
    uint64_t wanted_bytes; /* by the CDB */
    uint64_t start_bytes;  /* on the disk */
    uint32_t first_bytes;
    uint32_t total_bytes, moved_bytes; /* for the transport to move, and given to it so far */
    uint32_t stored_bytes;             /* given to the store so far */
    unsigned stopped_by;               /* the conditions that refuse its next access */
    uint32_t medium_serial;            /* the store that its ranges were checked against */
    enum task_kind kind;
    enum { CHANGE_NONE, CHANGE_QUEUED, CHANGE_INDIVISIBLE } change; /* see state_change.c */
    bool running, again, is_traced;
    bool enabled, barring;                 /* see share.c */
    unsigned reported_resets, reset_count; /* see attention.c */
    bool durable, reaches_other_paths;
    bool stepping, answered; /* the transport has a step; it has been given the status */
    bool ending, silent;     /* a silent task ends with no status */
    bool cancelled, status_escaped;
    struct block_disk *held_disk; /* while a write of `held_range` has yet to go to the store */

    /* Clear between commands. */
    struct window wire, disk; /* at the transport's end, and at the store's */
    struct list_node wait_node;
    struct pool_waiter waiter;
    struct window *awaited_window;
    uint8_t *buffer; /* a rare command's parameters or reply */
    void *work;      /* and its own state, freed with it */
    struct task_barrier *barrier;
    struct late_write late;

    struct block_session *session;
    struct block_task *next_free;
    task_step *next; /* follows task_receive, task_io and the barrier's steps */
    uint64_t arrival_ns;
    const struct list *waits_in;
    struct byte_range held_range;
    uint64_t received_ns; /* when its host last sent any of it */
    uint64_t progress_ns; /* when the store last answered it; only while it is late */
    struct access access;
    struct task_trace trace;
};

/* task.c: driving and ending. */

void task_wake(struct block_task *task);

/* A task waits in one list at a time, and leaves it when it is woken for any reason. */
void task_wait_in(struct block_task *task, struct list *list);
void task_wake_all(struct list *list); /* not those that join meanwhile */

static inline void task_then(struct block_task *task, task_step *step) {
    task->advance = step;
    task->again = true;
}

/* Wake it afterwards. */
void task_abort(struct block_task *task, bool silently);

/* Copies the first data, which is otherwise the transport's, into an aligned buffer. */
void task_keep_first_data(struct block_task *task);

/* The transport's steps. Sending the last byte ends the task with GOOD status. */
void task_send_step(struct block_task *task, const uint8_t *data, uint32_t length_bytes);
void task_receive_step(struct block_task *task, uint8_t *buffer, uint32_t length_bytes);

/* Declares how much the CDB wants moved, and sets `total_bytes` to as much of it as the host
 * expects. False, with the task ended, if the host expects to receive what it must send. */
bool task_want(struct block_task *task, enum scsi_direction direction, uint64_t wanted_bytes);

/* sense.c: each ends the task, unless it is ending already, and returns false. */

void task_finish(struct block_task *task); /* with GOOD status */
bool task_end(struct block_task *task, enum scsi_status status);
bool task_fail(struct block_task *task, enum scsi_sense_code code);
bool task_fail_cdb(struct block_task *task, unsigned byte);
bool task_fail_cdb_bit(struct block_task *task, unsigned byte, unsigned bit);
bool task_fail_parameter(struct block_task *task, size_t byte);
bool task_fail_field(struct block_task *task, enum scsi_sense_code code, bool in_cdb, size_t byte);
bool task_miscompare(struct block_task *task, uint32_t offset_bytes);
bool task_refuse(struct block_task *task, unsigned conditions);
bool task_refuse_path(struct block_task *task, const struct path *path, unsigned conditions);

/* Writes sense data with no further fields, and returns its length. */
uint8_t sense_encode(uint8_t *sense, bool descriptor_format, enum scsi_sense_code code);

/* attention.c */

/* The first unit attention, or SENSE_NONE. The task must report it to the host. */
enum scsi_sense_code task_take_event(struct block_task *task);
void task_reset_delivered(struct block_task *task);

/* share.c: the pool. */

/* Gives `window` a buffer for up to `remaining_bytes`. If there is none yet, it returns false, and
 * the task is woken when it should ask again. */
bool window_take(struct block_task *task, struct window *window, uint32_t remaining_bytes);
void window_give(struct block_task *task, struct window *window);

/* access.c: the way to a store, past the barrier. */

/* If the barrier holds this access back, the task is woken when it no longer does. */
bool access_is_held(struct block_task *task, struct path *path, enum store_action action,
                    uint64_t offset_bytes, uint64_t length_bytes);

/* True if the access must now be made, by one of the next two or by a plain copy. Otherwise the
 * task is held, or has ended because of a condition in `stopped_by`. */
bool access_admit(struct block_task *task, struct path *path, enum store_action action,
                  uint64_t offset_bytes, uint64_t length_bytes);
void access_submit(struct block_task *task, uint8_t *buffer); /* a failure ends the task */
void access_lend(struct block_task *task);
void access_end(struct access *access);

static inline bool action_writes(enum store_action action) {
    return action != STORE_READ && action != STORE_FLUSH && action != STORE_MAP_EXTENT;
}

/* All of that in one: makes a request of the store, and goes on to `next` if it succeeds. */
void task_io(struct block_task *task, struct path *path, enum store_action action,
             uint64_t offset_bytes, uint64_t length_bytes, uint8_t *buffer, task_step *next);
void task_flush(struct block_task *task, task_step *next);

/* late_writes.c */

/* True if a write must not go to the store now: its task then waits, or has been ended. */
bool late_writes_stop(struct block_task *task, const struct path *path, struct byte_range range);
void late_write_note(struct block_task *task); /* lists its access, if that is a write */
void late_write_end(struct block_task *task);
/* For a write that must first wait for something else. It may become late meanwhile. */
void late_write_expect(struct block_task *task, struct block_disk *disk, struct byte_range range);

/* buffer.c: parameters and replies. They live on the heap, because a peer may be able to write the
 * pool, and because a task that waits for the barrier must hold none of it. */

/* Both are zeroed, and NULL, with the task ended, without memory. The buffer is page-aligned. */
uint8_t *task_buffer(struct block_task *task, size_t size_bytes);
void *task_work(struct block_task *task, size_t size_bytes);

/* Sends the start of the buffer and ends the task. */
void task_reply(struct block_task *task, size_t length_bytes, uint32_t allocation_bytes);

/* Receives the transfer's next bytes into the start of the buffer. */
void task_receive(struct block_task *task, uint32_t length_bytes, task_step *next);

/* Receives a whole parameter list into a new buffer of at least `size_bytes`. */
void task_receive_list(struct block_task *task, uint32_t length_bytes, size_t size_bytes,
                       task_step *next);
