/* The state of an RBD store, for image.c and image_io.c. */
#pragma once

#include "store/ceph/probe.h"
#include "store/rbd.h"

struct image_queue {
    struct store_queue base;
    struct ceph_image *image;
    struct loop *loop;
};

/* Each image has a Ceph client of its own, because a fence shuts out a whole client. */
struct ceph_image {
    struct store base;
    char *name;
    rados_t client;
    rados_ioctx_t pool;
    rbd_image_t rbd;
    struct work_queue work_queue;
    struct admission admission;
    struct osd_probe probe;
    struct image_queue queues[];
};

struct store_queue *image_queue(struct store *store, struct shard *shard);
