/* Takes a new connection from the main thread to a shard, and there to its protocol. */
#pragma once

#include "iscsi/target/service.h"
#include "nfs/server.h"
#include "server/disks/disks.h"
#include "srp/target/service.h"

struct services {
    struct reactors *reactors;
    struct disks *disks;
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct nfs_server *nfs; /* NULL until there is an export */
};

/* One for each endpoint. It outlives the shards' peers. */
struct acceptor {
    const struct services *services;
    unsigned uses;
    bool is_private; /* for the server's own user and root; only the main thread uses this */
};

/* Both take the connection over. `builtin` serves MPA on this port, and is NULL if nothing does. */
void acceptor_admit_socket(const struct acceptor *acceptor, const struct rdma_choice *builtin,
                           int fd);
void acceptor_admit_pair(void *acceptor, struct queue_pair *pair);
