/* A Linux SCSI generic device. It poses as a store, so that its commands are held, drained and
 * aborted as any other disk's are. */
#pragma once

#include "store/store.h"

#include <scsi/sg.h>

/* A request's `buffer` points at one of these. Its range is ignored. */
struct sg_command {
    struct sg_io_hdr header; /* the device sets the timeout */
    struct store_request *request;
    struct loop *loop;
    struct list_node node;
    struct message message;
    int code;
};

struct sg_limits {
    uint32_t transfer_bytes_max;
    _Atomic uint32_t block_bytes; /* as the device last told a host; 0 until then */
};

struct sg_limits *sg_device_limits(struct store_queue *queue);

/* Opens /dev/sgN, which may block, as the store of a pass-through disk. Close it as any other. */
struct store *sg_device_open(const char *path, struct error *error);
