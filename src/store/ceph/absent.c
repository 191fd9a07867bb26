/* Stands in for the rest of this folder in a build without Ceph's headers. */
#include "store/rbd.h"

#include <errno.h>

struct store *rbd_store_open(const struct rbd_store_options *options, struct error *error) {
    fail(error, ENOTSUP, "this build cannot serve the RBD image %s; install librbd-dev and rebuild",
         options->image);
    return NULL;
}

bool rbd_stores_are_closing(void) {
    return false;
}
