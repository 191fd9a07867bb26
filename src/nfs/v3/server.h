/* NFS version 3 and MOUNT (RFC 1813), and NFSACL. */
#pragma once

#include "nfs/files/layer.h"
#include "rpc/reply_cache.h"

struct nfs3_server {
    struct file_layer *layer;
    struct reply_cache *replies;
};

struct rpc_program nfs3_program(struct nfs3_server *server);
struct rpc_program nfsacl_program(struct nfs3_server *server);
struct rpc_program mount_program(struct file_layer *layer);
