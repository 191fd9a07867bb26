/* Takes a new connection from the main thread to a shard, and there to its protocol. */
#pragma once

#include "iscsi/target.h"
#include "nfs/server.h"
#include "server/disks.h"
#include "srp/target.h"

struct services {
    struct crew *crew;
    struct disks *disks;
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct nfs_server *nfs; /* NULL until there is an export */
};

/* One for each endpoint. It outlives the shards' peers. */
struct entrance {
    const struct services *services;
    unsigned uses;
    bool is_private; /* for the server's own user and root; only the main thread uses this */
};

/* Both take the connection over. `builtin` serves MPA on this port, and is NULL if nothing does. */
void entrance_admit_socket(const struct entrance *entrance, const struct rdma_choice *builtin,
                           int fd);
void entrance_admit_pair(void *entrance, struct queue_pair *pair);
