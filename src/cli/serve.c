/* `penstock serve`: builds a configuration from options or a file, and runs the server on it. */
#include "base/memory/budget.h"
#include "cli/cli.h"
#include "config/load/flags.h"
#include "config/load/load.h"
#include "config/validate/validate.h"
#include "server/runtime/handover.h"
#include "server/server.h"
#include "server/takeover_check.h"

#include <errno.h>

enum {
    /* Those that both forms take. */
    OPTION_THREADS = OPTION_FIRST_OWN,
    OPTION_STATE,
    OPTION_CONFIG,
    OPTION_METRICS,
    OPTION_MEMORY,
    OPTION_FAILOVER,
    OPTION_FALLBACK,
    /* Those that a configuration file replaces. */
    OPTION_LISTEN,
    OPTION_ALLOW,
    OPTION_NAME,
    OPTION_PORT,
    OPTION_ISER_PORT,
    OPTION_SRP_PORT,
    OPTION_SRP_GUID,
    OPTION_NVME_PORT,
    OPTION_NQN,
    OPTION_EXPORT,
    OPTION_NFS_PORT,
    OPTION_NFS_RDMA_PORT,
    OPTION_NO_ROOT_SQUASH,
    OPTION_INSECURE,
};

static const struct option options[] = {
    {"threads", required_argument, NULL, OPTION_THREADS},
    {"state", required_argument, NULL, OPTION_STATE},
    {"config", required_argument, NULL, OPTION_CONFIG},
    {"metrics", required_argument, NULL, OPTION_METRICS},
    {"memory", required_argument, NULL, OPTION_MEMORY},
    {"failover", no_argument, NULL, OPTION_FAILOVER},
    {"fallback", no_argument, NULL, OPTION_FALLBACK},
    {"listen", required_argument, NULL, OPTION_LISTEN},
    {"allow", required_argument, NULL, OPTION_ALLOW},
    {"name", required_argument, NULL, OPTION_NAME},
    {"port", required_argument, NULL, OPTION_PORT},
    {"iser-port", required_argument, NULL, OPTION_ISER_PORT},
    {"srp-port", required_argument, NULL, OPTION_SRP_PORT},
    {"srp-guid", required_argument, NULL, OPTION_SRP_GUID},
    {"nvme-port", required_argument, NULL, OPTION_NVME_PORT},
    {"nqn", required_argument, NULL, OPTION_NQN},
    {"export", required_argument, NULL, OPTION_EXPORT},
    {"nfs-port", required_argument, NULL, OPTION_NFS_PORT},
    {"nfs-rdma-port", required_argument, NULL, OPTION_NFS_RDMA_PORT},
    {"no-root-squash", no_argument, NULL, OPTION_NO_ROOT_SQUASH},
    {"insecure", no_argument, NULL, OPTION_INSECURE},
    RDMA_OPTIONS,
    LAST_OPTIONS,
};

struct invocation {
    struct serve_flags flags;
    struct server_options server;
    bool has_flags; /* some option that a configuration file replaces */
};

static uint16_t port_option(const char *flag) {
    return (uint16_t)number_option(flag, optarg, 1, UINT16_MAX);
}

static void add_word(struct words *words, const char *word) {
    words->items[words->count++] = word;
}

static void take_option(struct invocation *invocation, int option) {
    struct serve_flags *flags = &invocation->flags;
    invocation->has_flags |= option >= OPTION_LISTEN;
    switch (option) {
    case OPTION_CONFIG:
        if (invocation->server.config_path)
            exit_with_usage_error("--config is given twice; join files with 'include'");
        invocation->server.config_path = optarg;
        break;
    case OPTION_THREADS:
        invocation->server.threads = (unsigned)number_option("--threads", optarg, 1, SHARDS_MAX);
        break;
    case OPTION_STATE:
        if (optarg[0] == '\0')
            exit_with_usage_error("--state is empty; give a directory");
        invocation->server.state_directory = optarg;
        break;
    case OPTION_METRICS:
        invocation->server.has_metrics = true;
        if (!address_parse(&invocation->server.metrics_address, optarg, 0) ||
            address_port(&invocation->server.metrics_address) == 0)
            exit_with_usage_error(
                "--metrics is '%s', but must be an address and a port, such as 127.0.0.1:9287",
                optarg);
        break;
    case OPTION_MEMORY:
        invocation->server.memory_bytes = size_option("--memory", optarg);
        if (invocation->server.memory_bytes < MEMORY_LIMIT_BYTES_MIN)
            exit_with_usage_error("--memory is '%s', but must be at least 16M", optarg);
        break;
    case OPTION_FAILOVER:
        invocation->server.may_fail_over = true;
        break;
    case OPTION_FALLBACK:
        invocation->server.falls_back = true;
        break;
    case OPTION_LISTEN:
        add_word(&flags->listen, optarg);
        break;
    case OPTION_ALLOW:
        add_word(&flags->allow, optarg);
        break;
    case OPTION_NAME:
        flags->name = optarg;
        break;
    case OPTION_PORT:
        flags->port = port_option("--port");
        break;
    case OPTION_ISER_PORT:
        flags->iser_port = port_option("--iser-port");
        break;
    case OPTION_SRP_PORT:
        flags->srp_port = port_option("--srp-port");
        break;
    case OPTION_SRP_GUID:
        flags->srp_guid = optarg;
        break;
    case OPTION_NVME_PORT:
        flags->nvme_port = port_option("--nvme-port");
        break;
    case OPTION_NQN:
        flags->nqn = optarg;
        break;
    case OPTION_EXPORT:
        add_word(&flags->exports, optarg);
        break;
    case OPTION_NFS_PORT:
        flags->nfs_port = optarg;
        break;
    case OPTION_NFS_RDMA_PORT:
        flags->nfs_rdma_port = optarg;
        break;
    case OPTION_NO_ROOT_SQUASH:
        flags->no_root_squash = true;
        break;
    case OPTION_INSECURE:
        flags->insecure = true;
        break;
    default:
        take_rdma_option(&invocation->server.rdma, option, optarg);
    }
}

static struct config *configure(struct invocation *invocation, struct arena *arena,
                                struct error *error) {
    const char **path = &invocation->server.config_path;
    if (*path) {
        const char *absolute = absolute_path(arena, *path, error);
        *path = absolute ? absolute : *path;
        return absolute ? config_load(*path, error) : NULL;
    }
    struct config *config = config_create();
    if (!config)
        fail_for_memory(error);
    else if (config_from_flags(config, &invocation->flags, error) && config_validate(config, error))
        return config;
    config_destroy(config);
    return NULL;
}

/* For a running server that is asked to restart. An invalid file fails even with --fallback. */
static int check_takeover(struct invocation *invocation, struct arena *arena) {
    struct error error;
    struct config *config = configure(invocation, arena, &error);
    bool is_ready = config && takeover_check(config, &invocation->server, &error);
    config_destroy(config);
    return takeover_answer(is_ready ? NULL : &error);
}

static int serve(struct arena *arena, json_t *handover, int argc, char **argv) {
    struct invocation invocation = {.server = {.arguments = argv, .handover = handover}};
    struct serve_flags *flags = &invocation.flags;
    struct words *lists[] = {&flags->disks, &flags->exports, &flags->listen, &flags->allow};
    for (size_t index = 0; index < array_length(lists); index++) {
        lists[index]->items = arena_array(arena, (size_t)argc, sizeof(char *));
        if (!lists[index]->items)
            return report_failure(EXIT_FAILURE, "there is not enough memory");
    }
    for (int option; (option = next_option(&serve_command, argc, argv, options)) != OPTION_END;)
        take_option(&invocation, option);
    while (optind < argc)
        add_word(&flags->disks, argv[optind++]);
    if (invocation.server.config_path && (invocation.has_flags || flags->disks.count > 0))
        return report_failure(EXIT_USAGE, "with --config, disks, exports, addresses, ports and "
                                          "access rules go in the file; move them there");
    if (invocation.server.falls_back && !invocation.server.config_path)
        return report_failure(EXIT_USAGE, "--fallback needs --config FILE");
    if (handover_is_check(handover))
        return check_takeover(&invocation, arena);

    struct error error;
    struct config *config = configure(&invocation, arena, &error);
    if (!config && (!invocation.server.falls_back || error.code == ENOMEM)) {
        handover_return(handover, argv, &error);
        return report_failure(EXIT_USAGE, "%s", error.message);
    }
    invocation.server.config_error = config ? NULL : &error;
    enum server_outcome outcome = server_run(config, &invocation.server);
    if (outcome == SERVER_MISCONFIGURED)
        return EXIT_USAGE;
    return outcome == SERVER_STOPPED ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run(int argc, char **argv) {
    /* These are static, because a usage error exits. */
    static struct arena *arena;
    static json_t *handover;
    struct error error;
    if (!handover_receive(&handover, &error))
        return report_failure(EXIT_FAILURE, "%s", error.message);
    arena = arena_create();
    if (!arena)
        return report_failure(EXIT_FAILURE, "there is not enough memory");
    int status = serve(arena, handover, argc, argv);
    json_decref(handover);
    arena_destroy(arena);
    return status;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "serve disks and directories",
    .help =
        "Usage: penstock serve [DISK]... [--export DIR]... [OPTION]...\n"
        "       penstock serve --config FILE [OPTION]...\n"
        "Serves each DISK (a file, a block device or ram:SIZE) as LUN 0, 1, ... of one target,\n"
        "and with --nvme-port also as namespace 1, 2, ... of one NVMe subsystem.\n"
        "Prints a URL for each disk and protocol, then 'ready'. SIGTERM flushes and stops it.\n"
        "\n"
        "  --listen ADDRESS           may repeat; any address but 127.0.0.1 needs --allow\n"
        "  --allow WHO                an initiator name, a host's NQN, a network or 'all'; may\n"
        "                             repeat. Without it, only you and root get in; 127.0.0.1\n"
        "                             admits every local user\n"
        "  --name IQN                 the target's name (" DEFAULT_TARGET_NAME ")\n"
        "  --port PORT                for iSCSI and iSER (3260)\n"
        "  --iser-port PORT           moves iSER to its own port, which an iWARP adapter needs\n"
        "  --srp-port PORT            turns SRP on\n"
        "  --srp-guid DIGITS          16 hexadecimal digits that name the target to SRP hosts\n"
        "  --nvme-port PORT           turns NVMe on, over RDMA and TCP; hosts expect 4420\n"
        "  --nqn NAME                 the subsystem's name (" DEFAULT_SUBSYSTEM_NAME ")\n"
        "  --export DIR               serves a directory over NFS; may repeat\n"
        "  --nfs-port PORT            for NFS and MOUNT on TCP (2049)\n"
        "  --nfs-rdma-port PORT       for NFS/RDMA (20049)\n"
        "  --no-root-squash           lets NFS clients act as root\n"
        "  --insecure                 with --allow, root's exports admit only ports below 1024 "
        "and\n"
        "                             RDMA adapters; this admits any port, on the built-in iWARP "
        "too\n"
        "\n"
        "With --config, only these:\n"
        "  --fallback                 if FILE is invalid, starts the last good configuration\n"
        "  --threads N                threads that serve connections (one for each core)\n"
        "  --memory SIZE              the most that connections may use (half of RAM, or two\n"
        "                             thirds of the cgroup's limit)\n"
        "  --failover                 for a store that another machine may take over: keeps every\n"
        "                             reservation, and caches no write unless write_cache is true\n"
        "  --metrics ADDRESS:PORT     serves Prometheus metrics at /metrics\n"
        "  --state DIR                keeps identities and reservations (/var/lib/penstock for\n"
        "                             root, and otherwise "
        "~/.local/state/penstock)\n" RDMA_OPTIONS_HELP,
    .run = run,
};
