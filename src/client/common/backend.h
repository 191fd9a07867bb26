/* The interface between a handle and what it has opened: a disk, or a file on NFS.
 *
 * The handle checks each request's range, alignment and flags, and passes on no empty one. The back
 * end queues, splits, resends and keeps the timeout. It calls no handler and ends no request from
 * inside its `submit`, its `close` or its open function. A request's end may submit another.
 */
#pragma once

#include "base/event/loop.h"
#include "base/net/address.h"
#include "base/vector.h"
#include "client/common/url.h"

#include <penstock.h>

enum { CLIENT_PATHS_MAX = 16 };

/* ---- Requests ---- */

enum client_operation {
    OPERATION_READ,
    OPERATION_WRITE,
    OPERATION_FLUSH,
    OPERATION_DISCARD,       /* only with `can_discard` */
    OPERATION_ZERO,          /* always: a back end with no better way writes zeros */
    OPERATION_EXTENT,        /* only with `knows_extents`; the length runs to the end of the disk */
    OPERATION_COMMAND,       /* a raw command of the disk's own protocol */
    OPERATION_REFRESH,       /* brings the facts up to date */
    OPERATION_READ_PAST_END, /* only of a file: one byte, which fails unless the file has grown */
};

static inline bool operation_changes_data(enum client_operation operation) {
    return operation == OPERATION_WRITE || operation == OPERATION_ZERO ||
           operation == OPERATION_DISCARD;
}

static inline bool operation_moves_data(enum client_operation operation) {
    return operation == OPERATION_READ || operation == OPERATION_WRITE;
}

struct client_request {
    enum client_operation operation;
    unsigned flags; /* PENSTOCK_DURABLE, PENSTOCK_NO_HOLE */
    uint64_t offset_bytes, length_bytes;
    /* The data. For a read or a write it adds up to the length. A raw command has one element. */
    const struct iovec *vector;
    void *raw_command; /* for SCSI, a struct penstock_scsi */

    /* The submitter's. It runs once, when the buffers are out of every peer's reach. The back end
     * does not touch the request afterwards. */
    void (*end)(struct client_request *request);

    /* Results. */
    int failure_code;      /* an errno value once client_request_fail has been called */
    char *failure_text;    /* the submitter frees it; NULL if there was no memory for it */
    uint64_t extent_bytes; /* for OPERATION_EXTENT: from 1 block to `length_bytes` */
    bool extent_is_zero;

    /* The back end's own, zero on submission. It splits the request into child requests. */
    bool ends_with_flush; /* a flush must follow its children, to make them durable */
    uint32_t unfinished_children;
    struct list_node node;
    uint64_t queued_ns;
    uint64_t split_bytes; /* how much of the length has been given to children */
    size_t vector_index, vector_skip_bytes;

    /* The handle's. */
    struct penstock *handle;
    struct iovec single;
    uint64_t *extent_length;
    penstock_done *done;
    void *context;
};

/* Records why a request will fail, and takes it off the back end's list, so that no more of it is
 * started. The first reason stands. */
void client_request_fail(struct client_request *request, const struct error *why);

/* Where the data of the request's next child starts. */
static inline struct vector_cursor client_request_cursor(const struct client_request *request) {
    return (struct vector_cursor){request->vector + request->vector_index,
                                  request->vector_skip_bytes};
}

/* Counts a new child, which covers the next `length_bytes` of the request. */
static inline void client_request_add_child(struct client_request *request, uint64_t length_bytes) {
    request->unfinished_children++;
    request->split_bytes += length_bytes;
    if (request->split_bytes == request->length_bytes || !operation_moves_data(request->operation))
        return;
    struct vector_cursor next = client_request_cursor(request);
    next.skip_bytes += length_bytes;
    vector_peek(&next);
    request->vector_index = (size_t)(next.element - request->vector);
    request->vector_skip_bytes = next.skip_bytes;
}

/* ---- Back ends ---- */

/* Known from `opened` on. Text is empty where there is none. */
/* From the best to the worst. On the last two, a path describes the disk but takes no I/O. */
enum path_access { PATH_OPTIMIZED, PATH_NON_OPTIMIZED, PATH_CHANGING, PATH_INACCESSIBLE };

struct backend_facts {
    uint64_t size_bytes;
    uint32_t block_bytes;        /* 1 for a file */
    uint32_t transfer_bytes_max; /* of one command or call */
    bool is_file, takes_scsi_commands, read_only, can_discard, knows_extents;
    bool holds_no_blocks;  /* a tape or a controller: it takes only raw commands */
    bool serial_is_shared; /* it names a subsystem, and may differ between paths to one disk */
    char vendor[16], product[48], revision[16], serial[256];
    char identity[256];    /* equal for two URLs of one disk or file */
    char lun_identity[40]; /* of a Penstock namespace: the identity that its disk has as a LUN */
    char transport[96];    /* for people: "iSER on rxe0" */
    const struct url *url; /* of the path in use */
    enum path_access access;
    char origin[32];  /* names a Penstock server, and the storage that it serves the disk from */
    char version[64]; /* of a file when it was opened or refreshed: any change alters it */
};

struct backend {
    const struct backend_operations *operations;
    struct backend_facts facts;
};

struct backend_operations {
    void (*submit)(struct backend *backend, struct client_request *request);
    /* Only between turns of the event loop. The request ends, now or as soon as its buffers are out
     * of the peer's reach. */
    void (*cancel)(struct backend *backend, struct client_request *request,
                   const struct error *why);
    /* In any state, once. Ends every request with ECANCELED, logs out for a second or two at most,
     * frees the back end and then calls `closed`. No `opened` follows. */
    void (*close)(struct backend *backend);
};

struct backend_handler {
    void (*opened)(void *owner, const struct error *error); /* after an error, call `close` */
    void (*notice)(void *owner, const char *text);
    void (*found)(void *owner, const char *url); /* discovery's results, before `opened` */
    void (*closed)(void *owner);
};

struct provider;
struct nfs_path_operation;

struct backend_path {
    struct url url;
    struct address address;
    struct provider *provider; /* NULL for TCP */
};

/* An open function takes this, copies it, and returns a back end or NULL with an error. What it
 * points to lasts until `closed`. */
struct backend_setup {
    struct loop *loop;
    const struct backend_path *paths; /* all to one disk, or all to one file */
    size_t path_count;
    const struct backend_handler *handler;
    void *owner;
    struct nfs_path_operation *path_operation; /* NULL to open a file for I/O */
};

/* ---- What every back end does alike ---- */

#define LOGOUT_WAIT_NS (2 * SECOND_NS)

/* The longest that a request may go unanswered. */
static inline uint64_t backend_timeout_ns(const struct backend_setup *setup) {
    return setup->paths[0].url.options.timeout_ns;
}

/* Gives the user the notice "EVENT DETAIL". */
void backend_notify(const struct backend_setup *setup, const char *event, const char *detail);

/* The pause before a reconnection, which doubles with each `attempt` from 0 up to a limit. */
uint64_t backend_backoff_ns(size_t attempt);

/* Puts the path's URL before a cause. `error` may be the cause itself. */
void backend_blame_path(struct error *error, const struct backend_path *path,
                        const struct error *cause);

/* Adds what to check to the error of a path on which nothing has answered. `tcp_server` is what
 * should have, as in "an iSCSI target". */
void backend_advise_on_silence(struct error *error, const struct backend_path *path,
                               const char *tcp_server);

/* Copies a target's text field. Trims the padding, and keeps the text printable. */
void backend_copy_field(char *to, size_t capacity_bytes, const uint8_t *field, size_t field_bytes);

/* The errors for a target that sent nothing for `waited_ns`, and for a request that timed out. */
void backend_describe_silence(struct error *error, uint64_t waited_ns);
void backend_describe_timeout(struct error *error, const struct backend_setup *setup,
                              const char *cause);
