/* The inside of a handle, shared by the files that implement penstock.h. */
#pragma once

#include "client/common/backend.h"
#include "client/embedded.h"
#include "client/extras.h"
#include "rdma/select.h"

#include <stdatomic.h>

enum handle_state { HANDLE_CLOSED, HANDLE_OPENING, HANDLE_OPEN, HANDLE_CLOSING };

struct handle_callback {
    penstock_done *done;
    void *context;
};

struct penstock {
    struct loop *loop;
    struct provider *provider; /* only for an embedded handle, whose event loop is not its own */
    enum handle_state state;
    struct backend *backend;
    struct error error;

    /* Requests. */
    struct list spare_requests;
    struct list empty_requests;    /* they end on the next turn, without the back end */
    struct deferred deferred_work; /* ends those, and finishes a close */
    size_t unfinished_count;       /* an open counts as a request */
    size_t ended_count;            /* since penstock_poll began */
    /* The last one queued, which an interrupted call cancels. NULL if the back end lacks it. */
    struct client_request *latest_request;

    /* Turns of the event loop. */
    atomic_bool is_interrupted;
    bool is_turning;
    bool is_polled_outside; /* the caller has asked for penstock_descriptor */
    bool turn_is_due;       /* that descriptor has been made readable */

    /* What is open, or is being opened. */
    struct client_options options;
    bool is_read_only, ignores_create;
    struct nfs_path_operation *path_operation;
    struct backend_path *paths;
    struct rdma_choice choices[CLIENT_PATHS_MAX];
    size_t path_count;
    int open_result;
    bool is_destroying;
    char transfer_text[16]; /* the property "max_transfer" */

    struct handle_callback open_callback, destroy_callback;
    struct handle_callback
        embedded_callback; /* of client_start_destroy, once the handle is freed */
    penstock_listener *notice, *found;
    void *notice_context, *found_context;
};

/* Each file below calls only those that come before it, and blocking.c comes last. */

/* ---- handle.c ---- */

/* Both set the handle's error, and return the negative code. */
int handle_fail(struct penstock *disk, int code, const char *format, ...) PRINTF_LIKE(3);
int handle_adopt_error(struct penstock *disk, const struct error *error);

/* Makes penstock_descriptor readable, so that a caller with its own event loop will poll. */
void handle_request_turn(struct penstock *disk);

/* ---- queue.c ---- */

void handle_end_empty_requests(struct penstock *disk);

/* Queues a read of the byte that would follow a file's known end. */
int handle_queue_read_past_end(struct penstock *disk, uint8_t *byte, penstock_done *done,
                               void *context);

/* ---- lifetime.c ---- */

void handle_cancel_open(struct penstock *disk, const struct error *why);

/* In any state. After `done` the handle may be freed, which leaves its event loop alone. */
void handle_begin_destroy(struct penstock *disk, penstock_done *done, void *context);
void handle_free(struct penstock *disk);

/* ---- waiting.c ---- */

/* A blocking call passes awaited_call_done and one of these to its queued form, then waits. */
struct awaited_call {
    struct penstock *disk;
    bool has_ended;
    int result;
    struct error error; /* a copy, because another request may fail later in the same turn */
};

/* False, with the result set, inside a callback or on an embedded handle. */
bool awaited_call_begin(struct awaited_call *call, struct penstock *disk);
void awaited_call_done(void *context, int result);
int awaited_call_wait(struct awaited_call *call, int queued_result);
