/* The settings of `penstock serve` that are not part of the configuration, and last until exit. */
#pragma once

#include "rdma/select.h"

struct server_options {
    const char *state_directory; /* NULL for the default */
    unsigned threads;            /* 0 for one on each core */
    struct rdma_options rdma;
    bool has_metrics;
    struct address metrics_address;
    const char *config_path; /* absolute; NULL if the command line is the configuration */
};
