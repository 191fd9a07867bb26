/* A file layer over a temporary directory, which is the working directory while the rig is up. It
 * holds "state" and the exported "export". */
#pragma once

#include "nfs/files/data.h"
#include "support/pair_rig.h"

extern struct export_rig {
    char top[64], path[80];
    struct loop *loop;
    struct shard shards[2]; /* both on the one loop */
    struct file_layer_options options;
    struct file_layer *layer;

    /* A test may change these, and then call export_rig_apply. */
    struct export_client client; /* anyone, not squashed */
    struct export_description export;

    struct rpc_origin origin;
    struct rpc_credential credential; /* root */
    struct file_caller caller;
} export_rig;

void export_rig_start(bool never_open_by_handle);
void export_rig_stop(void);
void export_rig_apply(void);

/* Returns whether everything that was written got synced. */
bool export_rig_restart(void);

void write_local(const char *path, const char *text);

static inline struct xdr_bytes bytes_of(const char *text) {
    return (struct xdr_bytes){(const uint8_t *)text, (uint32_t)strlen(text)};
}
