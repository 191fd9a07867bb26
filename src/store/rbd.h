/* A Ceph RBD image, which other gateways may serve at the same time. */
#pragma once

#include "base/event/workers.h"
#include "store/store.h"

struct rbd_store_options {
    const char *image;       /* POOL/IMAGE or POOL/NAMESPACE/IMAGE */
    const char *ceph_config; /* NULL for Ceph's default files */
    const char *ceph_user;   /* NULL for "admin" */
    const char *gateway_id;  /* names this server for good */
    bool read_only;
    unsigned shard_count;
    struct workers *workers;
};

/* Blocks. A cluster that does not answer fails it after RBD_CONNECT_SECONDS. */
enum { RBD_CONNECT_SECONDS = 10 };
struct store *rbd_store_open(const struct rbd_store_options *options, struct error *error);

/* Whether an image is still being closed in the background. If so, the process must not run the
 * libraries' exit handlers, which would free what that uses. */
bool rbd_stores_are_closing(void);
