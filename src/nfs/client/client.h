/* One file on an NFS server, in version 3, 4.1 or 4.2: opening it, opening it again after a
 * connection or the server's state was lost, and single calls on its content.
 *
 * The owner keeps the time, and decides when to connect and what to resend. No callback runs from
 * inside one of these functions.
 */
#pragma once

#include "nfs/client/path_operation.h"
#include "rpc/client.h"

enum { NFS_IO_MESSAGE_BYTES = 512 };

struct nfs_client;

enum nfs_action {
    NFS_READ,
    NFS_WRITE,
    NFS_COMMIT,
    NFS_REFRESH,    /* of the facts' size and version */
    NFS_SEEK,       /* only with `has_holes` */
    NFS_DEALLOCATE, /* the same */
};

enum nfs_outcome {
    NFS_DONE,
    NFS_FAILED,
    NFS_LATER, /* the server is busy: send it again after a pause */
    NFS_LOST,  /* send it again after the next `up` */
};

/* The caller fills in the first part and keeps the structure, zeroed at first, until `done`. */
struct nfs_io {
    enum nfs_action action;
    bool is_durable; /* a write that needs no COMMIT */
    uint64_t offset_bytes;
    uint32_t length_bytes;
    struct vector_cursor data;
    uint32_t xid; /* 0, or what it was after NFS_LOST, which lets the server spot a duplicate */
    /* `why` is for NFS_FAILED and NFS_LATER. */
    void (*done)(struct nfs_io *io, enum nfs_outcome outcome, const struct error *why);

    /* Results. */
    uint32_t moved_bytes; /* may be short, but is 0 only for a read at the end of the file */
    bool at_end;
    uint64_t verifier;         /* of a write or a commit */
    bool is_hole;              /* NFS_SEEK: the run of bytes at the offset, */
    uint64_t extent_end_bytes; /* which ends here, perhaps past the end of the file */

    /* The client's. */
    struct nfs_client *client;
    uint32_t status, session_slot;
    uint64_t least_size_bytes; /* of the file, when the call left */
    struct rpc_request request;
    uint8_t message[NFS_IO_MESSAGE_BYTES];
};

/* What it points to lasts until the first `up`, or the `down` without one. */
struct nfs_open_options {
    const char *path; /* absolute; it lasts as long as the client */
    unsigned version; /* 3, 41 or 42; 4 for the newer of those two; 0 for whichever has the path */
    struct address first_address; /* of the server: a part of the identity, on whichever path */
    uint16_t mount_port;          /* 0 to find it */
    bool may_seek_port;           /* if the NFS port refuses, rpcbind may know another */
    bool read_only;
    bool creates; /* if it is missing; and either way extends it, at the first opening */
    uint64_t size_bytes;
    struct nfs_path_operation *operation; /* or NULL */
};

/* Known from `up` on. */
struct nfs_file_info {
    uint64_t size_bytes; /* the largest that has been seen */
    bool read_only, has_holes, has_lease;
    uint16_t port;
    uint32_t transfer_bytes, calls_max;
    char identity[128], transport[96];
    char version[64]; /* it differs after any change to the file */
};

struct nfs_client_handler {
    void (*up)(void *owner); /* also when an errand is done */
    void (*listed)(void *owner, const char *path);
    /* Once for each connection, after every `done`. `is_refusal` means that the server answered,
     * and that asking again will not help. The client may be destroyed from here. */
    void (*down)(void *owner, const struct error *why, bool is_refusal);
    void (*waiting)(void *owner, const struct error *why); /* the server put an opening off */
};

struct nfs_client *nfs_client_create(struct loop *loop, const struct nfs_open_options *options,
                                     const struct nfs_client_handler *handler, void *owner);
void nfs_client_destroy(struct nfs_client *client); /* while it is down */

/* While it is down. `provider` is NULL for TCP. `down` follows, with or without `up` before it. */
void nfs_client_connect(struct nfs_client *client, const struct address *address,
                        struct provider *provider);

const struct nfs_file_info *nfs_client_file_info(const struct nfs_client *client);

/* Between `up` and the first sign of trouble. At most `calls_max` may be out. */
bool nfs_client_is_up(const struct nfs_client *client);
void nfs_client_submit(struct nfs_client *client, struct nfs_io *io);

/* Each brings `down`, unless that has come already. A goodbye first has the server forget this
 * client, if no call is out. */
void nfs_client_drop(struct nfs_client *client, const struct error *why);
void nfs_client_close(struct nfs_client *client);
