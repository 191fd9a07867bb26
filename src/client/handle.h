/* The inside of a handle, shared by the files that implement penstock.h. */
#pragma once

#include "client/common/backend.h"
#include "client/embedded.h"
#include "client/extras.h"
#include "rdma/select.h"

#include <stdatomic.h>

enum handle_state { HANDLE_CLOSED, HANDLE_OPENING, HANDLE_OPEN, HANDLE_CLOSING };

struct waiter {
    penstock_done *done;
    void *context;
};

struct penstock {
    struct loop *loop;
    struct provider *provider; /* only for an embedded handle, whose loop is not its own */
    enum handle_state state;
    struct backend *backend;
    struct error error;

    struct list spare_requests;
    struct list empty_requests; /* they end on the next turn, without the back end */
    struct deferred settle;
    size_t unfinished_count, ended_count;
    struct client_request *latest_request; /* of a blocking call, its own */
    atomic_bool is_interrupted;
    bool turning;
    bool is_polled_outside, turn_is_due; /* for penstock_descriptor */

    struct client_options options;
    bool is_read_only, ignores_create;
    struct nfs_path_operation *path_operation;
    struct backend_path *paths;
    struct rdma_choice choices[CLIENT_PATHS_MAX];
    size_t path_count;
    struct waiter opener, destroyer, embedder;
    int open_result;
    bool destroying;
    penstock_listener *notice, *found;
    void *notice_context, *found_context;
    char transfer_text[16];
};

/* Sets the handle's error, and returns the negative code. */
int handle_fail(struct penstock *disk, int code, const char *format, ...) PRINTF_LIKE(3);

/* A blocking call passes outcome_done and an outcome to its queued form, then waits. */
struct outcome {
    struct penstock *disk;
    bool ended;
    int result;
    struct error error; /* another request may fail later in the same turn */
};

void outcome_done(void *context, int result);
bool outcome_begin(struct outcome *outcome, struct penstock *disk); /* false: it may not block */
int outcome_await(struct outcome *outcome, int queued_result);

void handle_ask_for_turn(struct penstock *disk);
void handle_end_empty_requests(struct penstock *disk);
void handle_cancel_open(struct penstock *disk, const struct error *why);
