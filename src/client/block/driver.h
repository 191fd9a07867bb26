/* What a block protocol supplies, so that the client can use a disk through it.
 *
 * A driver serves one open disk. It has at most one connection, on one of the disk's paths. It
 * turns the commands below into its protocol's, and its protocol's statuses into results. It never
 * splits, resends or times out a command, and never chooses a path: the rest of this folder does.
 *
 * No callback runs from inside an operation, and every callback may call any operation but
 * `destroy`.
 */
#pragma once

#include "client/common/backend.h"

enum { DRIVER_COMMANDS_MAX = 128 };

/* ---- Commands ---- */

enum driver_action {
    DRIVER_READ,
    DRIVER_WRITE,
    DRIVER_FLUSH,
    DRIVER_DISCARD,         /* frees the range, and leaves its content undefined */
    DRIVER_ZERO,            /* makes the range read as zeros, and keeps it allocated */
    DRIVER_ZERO_DEALLOCATE, /* the same, but the disk may free it */
    DRIVER_GET_EXTENT,      /* asks whether the blocks at the offset are allocated */
    DRIVER_TEST_READY,      /* does nothing, but fails if the disk cannot be used */
    DRIVER_RAW,
};

/* A raw command is not known to write. */
static inline bool driver_action_writes(enum driver_action action) {
    return action == DRIVER_WRITE || action == DRIVER_DISCARD || action == DRIVER_ZERO ||
           action == DRIVER_ZERO_DEALLOCATE;
}

enum driver_status {
    /* The target has answered. */
    DRIVER_GOOD,        /* also any answer to a raw command, whose status the caller interprets */
    DRIVER_RETRY,       /* it was not carried out, or was cut short: send it again */
    DRIVER_BUSY,        /* the same, after a pause */
    DRIVER_OTHER_PATH,  /* another path may reach the disk */
    DRIVER_UNSUPPORTED, /* EOPNOTSUPP if the disk lacks the action; EINVAL if it refuses this use */
    DRIVER_FAILED,

    /* There is no answer. */
    DRIVER_ABORTED, /* the target has confirmed that it will not carry the command out later */
    DRIVER_UNSENT,  /* the connection ended before the target could learn of it */
    DRIVER_LOST,    /* the connection ended, and the target may still carry it out */
};

static inline bool driver_status_is_answer(enum driver_status status) {
    return status < DRIVER_ABORTED;
}

struct driver_result {
    enum driver_status status;
    bool is_short;        /* a good read or write moved less data than its length */
    bool disk_may_differ; /* the path may now lead to another disk, or its size may have changed */
    bool was_powered_on;  /* so its write cache may be lost; only with `disk_may_differ` */
    const struct error *error; /* for an answer that is not good; it lasts for the callback */
};

struct driver_command {
    uint32_t tag; /* below DRIVER_COMMANDS_MAX, and unique among the commands in flight */
    enum driver_action action;
    bool is_fua; /* the write must be durable when it is answered; only with `honours_fua` */
    uint64_t offset_bytes;
    uint32_t length_bytes;     /* of the disk: whole blocks, and within the description's limit */
    struct vector_cursor data; /* of a read, a write or a raw command */
    void *raw_command;

    /* The driver sets these with a good answer to DRIVER_GET_EXTENT. The extent starts at the
     * offset, and its length is 0 if the answer said nothing about that. */
    uint64_t extent_bytes;
    bool extent_is_zero;

    /* Once. The buffers are out of the peer's reach, and the command may be submitted again. */
    void (*done)(struct driver_command *command, const struct driver_result *result);
};

/* ---- The disk ---- */

struct driver_description {
    struct backend_facts facts; /* all but the transport and the URL */
    size_t origin_server_bytes; /* the start of `facts.origin` that names the server */
    bool honours_fua;
    bool has_zero_deallocate;
    uint32_t discard_blocks_max; /* for one command */
    uint32_t zero_blocks_max;    /* the same; 0 if zeros must be sent as data */
};

struct driver_handler {
    void (*logged_in)(void *owner);
    /* The answer to `identify`: a description, or else an error. `was_powered_on` means that the
     * disk reported a power-on or a reset meanwhile. */
    void (*identified)(void *owner, const struct driver_description *description,
                       const struct error *error, bool was_powered_on);
    /* The target has announced, apart from any command, what `disk_may_differ` would say. */
    void (*may_differ)(void *owner);
    /* After a successful abort the command gets its `done`, before or after this. */
    void (*aborted)(void *owner, bool succeeded);
    void (*fenced)(void *owner, bool succeeded);
    /* Once for each connection, after every command's `done`, and in place of any of the above that
     * is still due. These codes mean that trying again will not help: EACCES for a refused login,
     * and EPROTONOSUPPORT. ENOENT is an unknown target, EPROTO a malformed reply, and 0 follows a
     * logout. The owner then calls `release`. */
    void (*disconnected)(void *owner, const struct error *error);
};

struct driver {
    const struct driver_operations *operations;
    const struct driver_handler *handler; /* the owner sets these two before the first `connect` */
    void *owner;

    /* Of the connection, from `logged_in` on. */
    uint32_t commands_max;       /* 1 to DRIVER_COMMANDS_MAX; the owner never submits more */
    uint32_t transfer_bytes_max; /* at least a block */
    const char *transport;       /* for people: "iSER on rxe0" */
    /* The login confirms that the target has ended this path's earlier sessions with `target_port`,
     * and all their commands. That fences the writes that they lost. */
    bool is_reinstated;
    uint32_t target_port; /* tells apart the target's ports that one path may reach */

    /* The owner sets it before `identify`: how long to wait for a path that is inaccessible. */
    uint64_t access_wait_ns;
    uint64_t fence_wait_ns; /* `fence` may set it: how long it has to wait, beside any answer */
};

struct driver_operations {
    /* While there is no connection. `disconnected` follows, with or without `logged_in` before it.
     * After false there is no callback, but the owner still calls `release`. */
    bool (*connect)(struct driver *driver, size_t path_index, struct error *error);

    /* Frees a connection that has ended, for the reason in `error`. True if the path should be
     * tried again at once, as after a redirection. Otherwise rewords `error` for the user. */
    bool (*release)(struct driver *driver, struct error *error);

    /* These need `logged_in`. */
    void (*identify)(struct driver *driver); /* with no command in flight */
    void (*submit)(struct driver *driver, struct driver_command *command);
    void (*abort)(struct driver *driver, struct driver_command *command); /* one at a time */

    /* With no command in flight, after `identified`: makes the target end every command that this
     * client has left on the disk, on whichever path. */
    void (*fence)(struct driver *driver);
    const char *fence_refusal; /* if it can fail: "the target refused a LUN RESET" */

    /* Draws some message from a live target, even if its disks are stalled. */
    void (*ping)(struct driver *driver);

    /* With no command in flight. `disconnected` follows if the target answers. */
    void (*logout)(struct driver *driver);

    /* These need only a connection. `disconnect` does not wait for the target, and may repeat:
     * `disconnected` follows, with the first reason given. */
    void (*disconnect)(struct driver *driver, const struct error *why);
    uint64_t (*messages_received)(const struct driver *driver);

    /* Whether a raw command needs fencing if it is lost. NULL if the driver takes none. */
    bool (*raw_may_write)(const void *raw_command);

    void (*destroy)(struct driver *driver); /* while there is no connection */
};
