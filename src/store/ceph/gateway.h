/* This server as one of an image's gateways: store/cluster.h on RADOS. */
#pragma once

#include "store/ceph/probe.h"
#include "store/cluster.h"

struct gateway_options {
    rados_t client;
    rados_ioctx_t pool;
    rbd_image_t image;
    struct admission *admission;
    struct osd_probe *probe;
    const char *image_name, *image_id, *gateway_id;
    uint64_t size_bytes;
    bool must_be_alone; /* joining fails with EBUSY if another gateway is serving */
};

/* Both block. What the options point to, but for the ids, must last until gateway_leave returns. */
struct cluster *gateway_join(const struct gateway_options *options, struct error *error);
void gateway_leave(struct cluster *cluster);

/* Asks for a heartbeat soon, for a bid or for a write that is held. It does not block. */
void gateway_request_heartbeat(struct cluster *cluster);
