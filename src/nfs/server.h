/* The whole NFS service: versions 3, 4.1 and 4.2, MOUNT and NLM, over one file layer.
 *
 * To start: create it, call nfs_server_set_exports, and pass connections with its
 * service to rpc_serve_socket and rpc_serve_queue_pair. To stop: unregister, close the shards'
 * peers, call file_layer_stop_shard on each shard, and destroy it on its loop's thread.
 */
#pragma once

#include "nfs/locks/manager.h"
#include "rpc/server.h"

struct nfs_server;

struct nfs_server_options {
    struct file_layer_options files;
    uint32_t lease_seconds; /* of version 4, and its longest grace period; 0 for the default */
    struct loop *loop;      /* for timers, and for work that belongs to no connection */
};

struct nfs_server *nfs_server_create(const struct nfs_server_options *options, struct error *error);
void nfs_server_destroy(struct nfs_server *server);

/* Whether a server could start on these records. It blocks, and changes nothing. */
bool nfs_check_records(const char *state_directory, struct error *error);

/* As file_layer_set_exports. Locks that were taken through a removed export are released. */
bool nfs_server_set_exports(struct nfs_server *server, const struct export_description *exports,
                            size_t count, struct error *error);

struct lock_manager *nfs_server_locks(struct nfs_server *server);
struct nlm_server *nfs_server_nlm(struct nfs_server *server);
struct nfs4_server *nfs_server_v4(struct nfs_server *server);
struct file_layer *nfs_server_files(struct nfs_server *server);
const struct rpc_service *nfs_server_service(const struct nfs_server *server);

/* Keeps these TCP listeners registered with this machine's rpcbind: see nfs_listing_set. */
void nfs_server_register(struct nfs_server *server, const struct address *listeners, size_t count);
