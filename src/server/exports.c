#include "server/exports.h"

#include "base/log.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

struct errand {
    struct server *server;
    const struct config *config;
    struct nfs_server *nfs;
    struct error *error;
    bool succeeded;
};

static bool are_directories(const struct config *config, struct error *error) {
    for (size_t index = 0; index < config->exports_count; index++) {
        const char *path = config->exports[index].nfs.path;
        struct stat found;
        if (stat(path, &found) != 0)
            return fail(error, errno, "cannot export %s: %s; check the path", path,
                        errno_text(errno));
        if (!S_ISDIR(found.st_mode))
            return fail(error, ENOTDIR, "%s is not a directory; serve a file as a disk", path);
    }
    return true;
}

static void create(void *context) {
    struct errand *errand = context;
    const struct runtime *runtime = &errand->server->runtime;
    struct state_path directory = state_path(&runtime->state, "nfs");
    struct nfs_server_options options = {.files = {.state_directory = directory.text,
                                                   .workers = runtime->workers,
                                                   .io = runtime->io}};
    if (!runtime->retries && !are_directories(errand->config, errand->error))
        return;
    if (!make_private_directory(directory.text, errand->error))
        log_warning("%s", errand->error->message);
    errand->nfs = nfs_server_create(&options, errand->error);
}

bool exports_prepare(struct server *server, const struct config *config, struct error *error) {
    struct errand errand = {.server = server, .config = config, .error = error};
    if (config->exports_count == 0 || server->services.nfs)
        return true;
    server_block(server, create, &errand);
    server->services.nfs = errand.nfs;
    return errand.nfs != NULL;
}

static void set(void *context) {
    struct errand *errand = context;
    const struct config *config = errand->config;
    struct export_description *exports = calloc(config->exports_count + 1, sizeof *exports);
    if (!exports) {
        fail_for_memory(errand->error);
        return;
    }
    for (size_t index = 0; index < config->exports_count; index++)
        exports[index] = config->exports[index].nfs;
    errand->succeeded = file_layer_set_exports(nfs_server_files(errand->nfs), exports,
                                               config->exports_count, errand->error);
    free(exports);
    if (!errand->succeeded)
        return;
    const struct address *listening[2] = {NULL, NULL};
    for (size_t index = config->endpoint_count; index-- > 0;) {
        const struct config_endpoint *endpoint = &config->endpoints[index];
        if (endpoint->uses == USE_NFS_TCP)
            listening[endpoint->address.any.sa_family == AF_INET6] = &endpoint->address;
    }
    nfs_server_register(errand->nfs, listening[0], listening[1]);
}

bool exports_set(struct server *server, const struct config *config, struct error *error) {
    struct errand errand = {.config = config, .nfs = server->services.nfs, .error = error};
    if (!errand.nfs)
        return true;
    server_block(server, set, &errand);
    return errand.succeeded;
}

static void note_done(struct message *message) {
    container_of(message, struct exports_stop, message)->is_done = true;
}

static void shard_stopped(void *context, bool synced) {
    struct exports_stop *stop = context;
    if (!synced)
        stop->has_failed = true;
    if (atomic_fetch_sub(&stop->pending_count, 1) == 1)
        loop_post(stop->home, &stop->message);
}

static void stop_shard(void *context, struct shard *shard) {
    struct exports_stop *stop = context;
    file_layer_stop_shard(stop->layer, shard, shard_stopped, stop);
}

void exports_stop(struct server *server, struct exports_stop *stop) {
    stop->is_done = !server->services.nfs;
    if (stop->is_done)
        return;
    stop->home = server->runtime.control;
    stop->layer = nfs_server_files(server->services.nfs);
    stop->pending_count = crew_size(server->runtime.crew);
    stop->message.deliver = note_done;
    server_visit(server, stop_shard, stop);
    nfs_server_register(server->services.nfs, NULL, NULL);
}
