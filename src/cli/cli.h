/* What all subcommands have in common. Each is declared here, and listed in main.c's table. */
#pragma once

#include "base/error.h"
#include "rdma/select.h"

#include <getopt.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2 }; /* bad usage or configuration; any other failure is EXIT_FAILURE */

struct command {
    const char *name;
    const char *summary; /* one line of `penstock --help` */
    const char *help;    /* all of `penstock NAME --help` */
    /* `argv[0]` is the subcommand's name. Returns the exit status. */
    int (*run)(int argc, char **argv);
};

extern const struct command info_command, copy_command, compare_command, bench_command;
extern const struct command serve_command, check_command, doctor_command, selftest_command;
extern const struct command disk_command, export_command;
extern const struct command restart_command;
extern const struct command import_command, clients_command, locks_command;
extern const struct command config_command;
extern const struct command status_command, top_command, trace_command, apply_command;
extern const struct command offline_command, online_command, accept_command, flush_command,
    disconnect_command, reservations_command;

/* A subcommand numbers its own options from OPTION_FIRST_OWN. */
enum {
    OPTION_END = -1,
    OPTION_HELP = 'h',
    OPTION_RDMA = 256,
    OPTION_RDMA_PROFILE,
    OPTION_MPA_CRC,
    OPTION_FIRST_OWN,
};

/* Ends every table of options. */
#define LAST_OPTIONS                            \
    {"help", no_argument, NULL, OPTION_HELP}, { \
    }

#define RDMA_OPTIONS                                                      \
    {"rdma", required_argument, NULL, OPTION_RDMA},                       \
        {"rdma-profile", required_argument, NULL, OPTION_RDMA_PROFILE}, { \
        "mpa-crc", required_argument, NULL, OPTION_MPA_CRC                \
    }

#define RDMA_OPTIONS_HELP                                                                         \
    "  --rdma auto|verbs|builtin  an adapter, the built-in iWARP, or whichever fits (auto)\n"     \
    "  --rdma-profile NAME        enforce an adapter's limits: cxgb4, mlx4, mlx5, x722 or tiny\n" \
    "  --mpa-crc on|off           whether the built-in iWARP asks for checksums (on)\n"

/* getopt_long: the value is in `optarg`, and after OPTION_END the operands start at `optind`. It
 * answers --help, an unknown option and a missing value itself, by exiting. An abbreviation is
 * unknown, because a later option could make it ambiguous. */
int next_option(const struct command *command, int argc, char **argv, const struct option *options);

/* Takes one of RDMA_OPTIONS. */
void take_rdma_option(struct rdma_options *rdma, int option, const char *value);

/* These exit with a usage error if the value is bad. `flag` is spelt out, as in "--port". */
uint64_t number_option(const char *flag, const char *value, uint64_t least, uint64_t most);
uint64_t size_option(const char *flag, const char *value);
size_t choice_option(const char *flag, const char *value, const char *const *choices, size_t count);

/* Both write "penstock: MESSAGE" to standard error, with control characters escaped. */
_Noreturn void exit_with_usage_error(const char *format, ...) PRINTF_LIKE(1);
int report_failure(int exit_status, const char *format, ...)
    PRINTF_LIKE(2); /* returns the status */
