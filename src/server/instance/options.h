/* The settings of `penstock serve` that are not part of the configuration, and last until exit. */
#pragma once

#include "rdma/select.h"

/* For a server that is one thread of another command. It leaves signals, the log's sink and the
 * process's exit to that command, and announces itself to nobody: not on standard output, not to
 * systemd and not to rpcbind. */
struct server_embedding {
    int stop_fd; /* the server stops when this is readable */
    void (*ready)(struct server_embedding *embedding);
    struct error error; /* why it did not start */
};

struct server_options {
    const char *state_directory; /* NULL for the default */
    unsigned threads;            /* 0 for one on each core */
    uint64_t memory_bytes;       /* 0 to follow the configuration */
    struct rdma_options rdma;
    bool may_fail_over;               /* see `struct runtime` */
    bool falls_back;                  /* to the last good configuration, if the file is invalid */
    const struct error *config_error; /* why the file could not be loaded, or NULL */
    bool has_metrics;
    struct address metrics_address;
    const char *config_path; /* absolute; NULL if the command line is the configuration */
    char *const *arguments;  /* from "serve" on, for a restart */
    struct json_t *handover; /* from the program that this one replaces, or NULL */
    struct server_embedding *embedding; /* NULL for `penstock serve` */
};
