#include "nfs/v4/compound.h"

#include "base/random.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORK_QUEUE_THREADS_MAX = 8 };

struct nfs4_server *nfs4_create(const struct nfs4_options *options, struct error *error) {
    struct nfs4_server *server = calloc(1, sizeof *server);
    if (!server || asprintf(&server->records_path, "%s/v4-clients", options->state_directory) < 0) {
        free(server);
        fail(error, ENOMEM, "no memory for the NFS server");
        return NULL;
    }
    server->layer = options->layer;
    server->lease_seconds = options->lease_seconds ? options->lease_seconds : NFS4_LEASE_SECONDS;
    server->now_ns = options->now_ns ? options->now_ns : monotonic_ns;
    clock_gettime(CLOCK_REALTIME, &server->started);
    while (server->boot_id == 0 || server->boot_id == UINT32_MAX) /* special stateids have these */
        random_secret(&server->boot_id, sizeof server->boot_id);
    work_queue_init(&server->work_queue, options->workers, WORK_QUEUE_THREADS_MAX);
    pthread_mutex_init(&server->lock, NULL);
    pthread_mutex_init(&server->saving_lock, NULL);
    list_init(&server->reclaimers);
    for (size_t index = 0; index < NFS4_FILE_BUCKETS; index++)
        list_init(&server->files[index]);
    if (nfs4_records_load(server, error))
        return server;
    nfs4_destroy(server);
    return NULL;
}

void nfs4_destroy(struct nfs4_server *server) {
    /* The next start need not wait for a client that has nothing to reclaim. */
    for (size_t index = 0; index < NFS4_CLIENTS_MAX && server->clients[index]; index++)
        if (server->clients[index]->state_count == 0)
            nfs4_forget_held(server, server->clients[index]);
    nfs4_records_save(server);
    for (size_t index = 0; index < NFS4_CLIENTS_MAX && server->clients[index]; index++) {
        struct nfs4_client *client = server->clients[index];
        nfs4_client_destroy(server, client);
        pthread_mutex_destroy(&client->lock);
        free(client);
    }
    nfs4_records_free(server);
    pthread_mutex_destroy(&server->saving_lock);
    pthread_mutex_destroy(&server->lock);
    free(server->records_path);
    free(server);
}

struct rpc_program nfs4_program(struct nfs4_server *server) {
    return (struct rpc_program){.number = NFS4_PROGRAM,
                                .version = NFS4_VERSION,
                                .procedure_count = NFS4_PROCEDURE_COMPOUND + 1,
                                .workspace_bytes = sizeof(struct nfs4_compound),
                                .serve = nfs4_serve,
                                .context = server};
}
