/* A Linux SCSI generic device, for pass-through disks. It has the interface of a store, so that the
 * block layer queues, drains and aborts its commands as it does any other disk's requests. */
#pragma once

#include "store/store.h"

#include <scsi/sg.h>

/* One SCSI command. A store request's `buffer` points at it, and the request's offset and length
 * are ignored. The caller fills in `header`, except for its timeout, and finds the result there.
 * The other fields are the device's. */
struct sg_command {
    struct sg_io_hdr header;
    struct store_request *request;
    struct loop *loop;
    struct list_node node;
    struct message message;
    int code;
};

struct sg_limits {
    uint32_t transfer_bytes_max;
    _Atomic uint32_t block_bytes; /* from the latest READ CAPACITY; 0 before the first */
};

struct sg_limits *sg_device_limits(struct store_queue *queue);

/* Opens /dev/sgN, which may block, as the store of a pass-through disk. Close it as any other. */
struct store *sg_device_open(const char *path, struct error *error);
