/* Starts, changes and stops the NFS service, which exists from the first export on. */
#pragma once

#include "server/instance/instance.h"

#include <stdatomic.h>

bool exports_check_directory(const char *path, struct error *error); /* it blocks */

/* Creates the service if `config` has the first export. Call it before any NFS port is opened. */
bool exports_prepare(struct server *server, const struct config *config, struct error *error);

/* Replaces the exports with those of `config`. On failure they stay as they were. */
bool exports_set(struct server *server, const struct config *config, struct error *error);

/* Starts a check of the exports' directories, for a later report. The service must not be destroyed
 * while one runs. */
void exports_check_soon(struct server *server);
bool exports_are_being_checked(const struct server *server);

/* Once the shards have no peers: syncs what was written. The caller awaits `is_done`. */
struct exports_stop {
    struct loop *control;
    struct file_layer *layer;
    atomic_uint pending_count;
    atomic_bool has_failed;
    bool is_done;
    struct message message;
};

void exports_stop(struct server *server, struct exports_stop *stop);
