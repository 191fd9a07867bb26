/* NFS versions 4.1 and 4.2 (RFC 8881, RFC 7862). */
#pragma once

#include "nfs/locks/manager.h"
#include "nfs/wire/v4.h"

enum { NFS4_LEASE_SECONDS = 90 };

struct nfs4_server;

struct nfs4_options {
    struct file_layer *layer;
    struct workers *workers;
    const char *state_directory; /* may be the file layer's */
    uint32_t lease_seconds;      /* also the longest grace period; 0 for NFS4_LEASE_SECONDS */
    uint64_t (*now_ns)(void);    /* monotonic, for any thread; NULL for the system's clock */
    struct lock_manager *locks;
};

/* It blocks, to read which clients may reclaim. The server has no timers: leases and the grace
 * period are checked when a call depends on them. */
struct nfs4_server *nfs4_create(const struct nfs4_options *options, struct error *error);

/* Whether nfs4_create could read this file of clients. It blocks, and changes nothing. */
bool nfs4_records_check(const char *path, struct error *error);

/* Takes away the lock stateids of files whose exports are no longer served, so that their clients
 * learn that the locks are gone. Opens with deny modes go too, since nobody could close them. It
 * never blocks. */
void nfs4_revoke_unexported_locks(struct nfs4_server *server);

/* With no call in flight, after lock_manager_stop. */
void nfs4_destroy(struct nfs4_server *server);

struct rpc_program nfs4_program(struct nfs4_server *server);

struct nfs4_client_report {
    uint64_t id, lease_left_ns;
    struct address address;
    uint32_t minor_version, session_count, open_count, name_bytes;
    bool has_back_channel;
    uint8_t name[NFS4_OPAQUE_BYTES_MAX];
};

/* On any thread. Describes the next confirmed client from `position`, which starts at 0. */
bool nfs4_next_client(struct nfs4_server *server, size_t *position,
                      struct nfs4_client_report *report);
