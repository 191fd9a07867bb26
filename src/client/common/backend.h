/* Between a handle and what it has opened: a SCSI disk or an NFS file.
 *
 * The handle checks each request's range, alignment and flags, and passes on no empty one. The back
 * end queues, splits, resends and keeps the timeout. It calls no handler and ends no request from
 * inside one of its own operations or its open function; a request's end may submit another.
 */
#pragma once

#include "base/address.h"
#include "base/loop.h"
#include "client/common/url.h"

#include <penstock.h>

enum { CLIENT_PATHS_MAX = 16 };

enum client_operation {
    OPERATION_READ,
    OPERATION_WRITE,
    OPERATION_FLUSH,
    OPERATION_DISCARD, /* only with `can_discard` */
    OPERATION_ZERO,    /* always: a back end with no better way writes zeros */
    OPERATION_EXTENT,  /* only with `knows_extents`; the length runs to the end of the disk */
    OPERATION_COMMAND, /* only with `is_scsi` */
    OPERATION_REFRESH, /* brings the facts up to date */
};

static inline bool operation_changes(enum client_operation operation) {
    return operation == OPERATION_WRITE || operation == OPERATION_ZERO ||
           operation == OPERATION_DISCARD;
}

struct client_request {
    enum client_operation operation;
    unsigned flags; /* PENSTOCK_DURABLE, PENSTOCK_NO_HOLE */
    uint64_t offset_bytes, length_bytes;
    const struct iovec *vector; /* reads and writes: it adds up to the length */
    size_t vector_count;
    struct penstock_scsi *command;

    uint64_t extent_bytes; /* the answer to OPERATION_EXTENT: 1 block to `length_bytes` */
    bool extent_is_zero;

    /* The back end's own, zero on submission. */
    struct list_node node;
    uint64_t queued_ns, started_bytes;
    size_t vector_index, vector_skip_bytes;
    uint32_t pieces_out, stage;

    /* The handle's. */
    int failure_code; /* an errno value once client_request_fail has been called */
    char *failure_text;
    struct penstock *handle;
    struct iovec single;
    uint64_t *extent_answer;
    penstock_done *done;
    void *context;
};

/* Records why a request will fail. The first reason stands. */
void client_request_fail(struct client_request *request, int code, const char *format, ...)
    PRINTF_LIKE(3);

/* Once, when its buffers are out of every peer's reach. The request is gone afterwards. */
void client_request_end(struct client_request *request);

/* Known from `opened` on. Text is empty where there is none. */
struct backend_facts {
    uint64_t size_bytes;
    uint32_t block_bytes;        /* 1 for a file */
    uint32_t transfer_bytes_max; /* of one command or call */
    bool is_scsi, read_only, can_discard, knows_extents;
    bool holds_no_blocks; /* a tape or a controller: it takes only raw commands */
    char vendor[16], product[24], revision[8], serial[256];
    char identity[256];    /* equal for two URLs of one disk or file */
    char transport[96];    /* for people: "iSER on rxe0" */
    const struct url *url; /* of the path in use */
    char origin[32];       /* where Penstock serves a disk from: see SCSI_ORIGIN_MARK */
    char version[64];      /* of a file: it differs after any change */
};

struct backend {
    const struct backend_operations *operations;
    struct backend_facts facts;
};

struct backend_operations {
    void (*submit)(struct backend *backend, struct client_request *request);
    /* From outside a turn. The request ends, now or as soon as its buffers are out of reach. */
    void (*cancel)(struct backend *backend, struct client_request *request,
                   const struct error *why);
    /* In any state, once. Ends every request with ECANCELED, says goodbye for a second or two at
     * most, frees the back end and then calls `closed`. No `opened` follows. */
    void (*close)(struct backend *backend);
};

struct backend_handler {
    void (*opened)(void *owner, const struct error *error); /* NULL for success; else `close` */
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
    const struct backend_path *paths; /* all SCSI or all NFS */
    size_t path_count;
    const struct backend_handler *handler;
    void *owner;
    struct nfs_path_operation *errand; /* NULL to open a file for I/O */
};
