/* What all the parts of a running server use: its threads, its state directory and its options. It
 * outlives them. */
#pragma once

#include "config/config.h"
#include "server/runtime/reactors.h"
#include "server/runtime/state.h"
#include "store/file_io.h"

/* How often something that is missing is tried again. */
#define RETRY_NS (2 * SECOND_NS)

struct runtime {
    struct rdma_options rdma;
    bool retries;     /* a missing disk, address or adapter is awaited instead of being an error */
    bool is_embedded; /* it runs inside another command, and takes no well-known port */
    /* Another machine may take the store over at any moment, while hosts carry on. They cannot know
     * what this machine had only in memory, so writes and reservations are stored at once. */
    bool may_fail_over;
    struct state state;
    struct loop *control; /* the main thread's, for signals, listeners and the disks' states */
    struct reactors *reactors;
    struct workers *workers;
    struct memory_budget *budget;
    /* Linux refuses RDMA/CM calls from a thread that has ever changed its credentials, as the
     * common workers do for NFS. So adapters' queues are made by workers of their own. */
    struct workers *setup_workers;
    struct work_queue setup_queue;
    struct file_io *io;
    struct block_server *block;
};
