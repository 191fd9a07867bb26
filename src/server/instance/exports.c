#include "server/instance/exports.h"

#include "base/log.h"
#include "nfs/nlm/server.h"
#include "nfs/server.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

/* The arguments and result of a call that runs on a worker, because it touches the file system. */
struct exports_call {
    struct server *server;
    const struct config *config;
    struct nfs_server *nfs;
    struct error *error;
    bool succeeded;
};

bool exports_check_directory(const char *path, struct error *error) {
    struct stat found;
    if (stat(path, &found) != 0)
        return fail(error, errno, "cannot export %.300s: %s; check the path", path,
                    errno_text(errno));
    return S_ISDIR(found.st_mode) ||
           fail(error, ENOTDIR, "%.300s is not a directory; serve a file or device as a disk",
                path);
}

static bool are_directories(const struct config *config, struct error *error) {
    for (size_t index = 0; index < config->exports_count; index++)
        if (!exports_check_directory(config->exports[index].nfs.path, error))
            return false;
    return true;
}

static void create(void *context) {
    struct exports_call *call = context;
    const struct runtime *runtime = &call->server->runtime;
    struct state_path directory = state_path(&runtime->state, "nfs");
    struct nfs_server_options options = {.files = {.state_directory = directory.text,
                                                   .workers = runtime->workers,
                                                   .io = runtime->io},
                                         .loop = runtime->control};
    if (!runtime->retries && !are_directories(call->server->generation->base, call->error))
        return;
    if (!make_private_directory(directory.text, call->error))
        log_warning("%s", call->error->message);
    call->nfs = nfs_server_create(&options, call->error);
}

bool exports_prepare(struct server *server, const struct config *config, struct error *error) {
    struct exports_call call = {.server = server, .config = config, .error = error};
    if (config->exports_count == 0 || server->services.nfs)
        return true;
    server_run_blocking(server, create, &call);
    server->services.nfs = call.nfs;
    return call.nfs != NULL;
}

static void set(void *context) {
    struct exports_call *call = context;
    const struct config *config = call->config;
    struct export_description *exports = calloc(config->exports_count + 1, sizeof *exports);
    if (!exports) {
        fail_for_memory(call->error);
        return;
    }
    for (size_t index = 0; index < config->exports_count; index++)
        exports[index] = config->exports[index].nfs;
    call->succeeded =
        nfs_server_set_exports(call->nfs, exports, config->exports_count, call->error);
    free(exports);
}

static void register_listeners(struct nfs_server *nfs, const struct config *config) {
    struct address *listeners = calloc(config->endpoint_count + 1, sizeof *listeners);
    size_t count = 0;
    if (!listeners)
        return;
    for (size_t index = 0; index < config->endpoint_count; index++)
        if (config->endpoints[index].uses == USE_NFS_TCP)
            listeners[count++] = config->endpoints[index].address;
    nfs_server_register(nfs, listeners, count);
    free(listeners);
}

bool exports_set(struct server *server, const struct config *config, struct error *error) {
    struct exports_call call = {
        .server = server, .config = config, .nfs = server->services.nfs, .error = error};
    if (!call.nfs)
        return true;
    server_run_blocking(server, set, &call);
    if (call.succeeded && !server->options.embedding)
        register_listeners(call.nfs, config);
    return call.succeeded;
}

/* An embedded server is spared, because it cannot exit while a check runs. */
void exports_check_soon(struct server *server) {
    if (server->services.nfs && !server->must_stop && !server->options.embedding)
        file_layer_check_exports(nfs_server_files(server->services.nfs), server->runtime.control);
}

bool exports_are_being_checked(const struct server *server) {
    return server->services.nfs && file_layer_is_checking(nfs_server_files(server->services.nfs));
}

static void note_done(struct message *message) {
    container_of(message, struct exports_stop, message)->is_done = true;
}

static void shard_stopped(void *context, bool synced) {
    struct exports_stop *stop = context;
    if (!synced)
        stop->has_failed = true;
    if (atomic_fetch_sub(&stop->pending_count, 1) == 1)
        loop_post(stop->control, &stop->message);
}

static void stop_shard(void *context, struct shard *shard) {
    struct exports_stop *stop = context;
    file_layer_stop_shard(stop->layer, shard, shard_stopped, stop);
}

void exports_stop(struct server *server, struct exports_stop *stop) {
    stop->is_done = !server->services.nfs;
    if (stop->is_done)
        return;
    stop->control = server->runtime.control;
    stop->layer = nfs_server_files(server->services.nfs);
    stop->pending_count = reactors_count(server->runtime.reactors);
    stop->message.deliver = note_done;
    server_for_each_shard(server, stop_shard, stop);
    /* A version 3 client asks rpcbind when it reconnects, so a restart leaves the entries there. */
    if (server->successor)
        nlm_listen_on_udp(nfs_server_nlm(server->services.nfs), NULL, 0);
    else
        nfs_server_register(server->services.nfs, NULL, 0);
}
