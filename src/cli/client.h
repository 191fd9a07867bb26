/* What info, copy, compare and bench have in common: options, and opening a disk. */
#pragma once

#include "cli/cli.h"

#include <penstock.h>

enum {
    OPTION_TIMEOUT = OPTION_FIRST_OWN,
    OPTION_SOURCE_ADDRESS,
    OPTION_TRAFFIC_CLASS,
    OPTION_FIRST_AFTER_CLIENT,
};

#define CLIENT_OPTIONS                                                                \
    RDMA_OPTIONS, {"source-address", required_argument, NULL, OPTION_SOURCE_ADDRESS}, \
        {"traffic-class", required_argument, NULL, OPTION_TRAFFIC_CLASS}, {           \
        "timeout", required_argument, NULL, OPTION_TIMEOUT                            \
    }

#define CLIENT_OPTIONS_HELP                                                                      \
    "  --timeout SECONDS          how long a request may go unanswered (30)\n"                   \
    "  --source-address ADDRESS   connect from this address of this machine\n"                   \
    "  --traffic-class NUMBER     the packets' class: 4 times the DSCP\n" RDMA_OPTIONS_HELP "\n" \
    "URLs:\n"                                                                                    \
    "  iscsi://[USER%SECRET@]HOST[:PORT]/IQN/LUN    iser://...the same...\n"                     \
    "  srp://HOST:PORT/GUID/LUN\n"                                                               \
    "  nvme+rdma://HOST[:PORT]/NQN/NSID             nvme+tcp://...the same...\n"                 \
    "  nfs://HOST[:PORT]/EXPORT/FILE?proto=rdma|tcp&version=3|4.1|4.2\n"

/* Each is NULL until it is given. */
struct client_flags {
    const char *rdma, *rdma_profile, *mpa_crc, *timeout, *source_address, *traffic_class;
};

/* Takes one of CLIENT_OPTIONS. */
void take_client_option(struct client_flags *flags, int option, const char *value);

uint64_t rate_option(const char *value); /* of --rate */

/* A handle with those options, whose notices go to standard error. Exits on failure. */
struct penstock *create_client(const struct client_flags *flags);

/* Whether an open failed because of how the command was written, as with a bad URL. */
bool open_result_is_misuse(int result);

/* Reports why an open or a discovery returned `result`, and returns the exit status. */
int report_open_failure(const struct penstock *disk, int result);

/* "penstock: MESSAGE" on standard error. */
#define report_notice(...) ((void)report_failure(EXIT_SUCCESS, __VA_ARGS__))
