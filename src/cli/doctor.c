#include "base/text.h"
#include "cli/cli.h"
#include "config/load/load.h"
#include "iscsi/target/service.h"
#include "rdma/channel_report.h"
#include "rdma/verbs/verbs.h"
#include "server/admin/control.h"

#include <errno.h>
#include <liburing.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { OPTION_CONFIG = OPTION_FIRST_OWN, OPTION_STATE };
enum verdict { VERDICT_OK, VERDICT_WARNING, VERDICT_PROBLEM };

struct examination {
    unsigned adapter_count, problem_count;
    bool server_is_running;
};

PRINTF_LIKE(3)
static void say(struct examination *examination, enum verdict verdict, const char *format, ...) {
    static const char *const words[] = {"ok", "warning", "problem"};
    char line[1024], escaped[4 * sizeof line];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    text_escape(escaped, sizeof escaped, line);
    printf("%-8s %s\n", words[verdict], escaped);
    examination->problem_count += verdict == VERDICT_PROBLEM;
}

static void examine_depth(struct examination *examination, const char *name,
                          const struct device_limits *limits) {
    struct channel_budget budget;
    struct error error;
    if (!channel_predict(name, limits, &iser_demand, &budget, &error))
        say(examination, VERDICT_PROBLEM, "%s; use --rdma builtin", error.message);
    else if (budget.shortage)
        say(examination, VERDICT_WARNING,
            "%s: queue depth %u of %u, because of %s; raise that limit, or add connections", name,
            budget.credits, iser_demand.credits, budget.shortage);
    else
        say(examination, VERDICT_OK, "%s: queue depth %u", name, budget.credits);
}

static void examine_adapter(void *context, const struct verbs_adapter_info *adapter) {
    struct examination *examination = context;
    const struct device_limits *limits = &adapter->limits;
    examination->adapter_count++;
    if (adapter->code) {
        say(examination, VERDICT_PROBLEM,
            "adapter %s cannot be used: %s; check the permissions of /dev/infiniband",
            adapter->name, errno_text(adapter->code));
        return;
    }
    say(examination, VERDICT_OK,
        "adapter %s: %u send slots, %u receives, %u completion entries, %u READs and %u regions "
        "for a connection",
        adapter->name, limits->send_slots, limits->receive_slots, limits->completion_entries,
        limits->reads_out, limits->regions);
    if (!adapter->has_active_port)
        say(examination, VERDICT_WARNING,
            "adapter %s has no active port; check its cable, its link and any subnet manager",
            adapter->name);
    if (limits->is_iwarp)
        say(examination, VERDICT_WARNING,
            "adapter %s is iWARP, and cannot share a port with TCP; give iSER its own with "
            "--iser-port",
            adapter->name);
    examine_depth(examination, adapter->name, limits);
}

static void examine_adapters(struct examination *examination) {
    verbs_for_each_adapter(examine_adapter, examination);
    if (examination->adapter_count == 0)
        say(examination, VERDICT_OK,
            "no RDMA adapter, so the built-in iWARP serves, at queue depth %u; if one is fitted, "
            "install ibverbs-providers and load its driver and rdma_ucm",
            iser_demand.credits);
    else if (access("/dev/infiniband/rdma_cm", R_OK | W_OK) != 0)
        say(examination, VERDICT_PROBLEM,
            "cannot use /dev/infiniband/rdma_cm: %s; run 'modprobe rdma_ucm', and check its "
            "permissions",
            errno_text(errno));
}

static void examine_locked_memory(struct examination *examination) {
    static const char cure[] = "raise it with 'ulimit -l unlimited' or LimitMEMLOCK=infinity";
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    limit.rlim_cur = limit.rlim_max; /* as the server does */
    setrlimit(RLIMIT_MEMLOCK, &limit);
    if (verbs_locked_quota_bytes() == UINT64_MAX)
        say(examination, VERDICT_OK, "locked memory: unlimited");
    else if (limit.rlim_cur < CHANNEL_LOCKED_BYTES_MIN)
        say(examination, VERDICT_WARNING,
            "locked memory: %s is too little for any connection through an adapter; %s",
            size_text(limit.rlim_cur).text, cure);
    else
        say(examination, VERDICT_WARNING,
            "locked memory: %s, so through an adapter at most %ju connections fit and RAM disks "
            "are copied; %s",
            size_text(limit.rlim_cur).text, (uintmax_t)limit.rlim_cur / CHANNEL_LOCKED_BYTES_MIN,
            cure);
}

static void examine_io_uring(struct examination *examination) {
    struct io_uring ring;
    int code = -io_uring_queue_init(1, &ring, 0);
    if (code) {
        say(examination, VERDICT_WARNING,
            "io_uring is not available (%s), so slower worker threads carry file data; allow it in "
            "the container's seccomp profile or with sysctl kernel.io_uring_disabled=0",
            errno_text(code));
        return;
    }
    io_uring_queue_exit(&ring);
    say(examination, VERDICT_OK, "io_uring is available");
}

/* It binds without listening, so no host can connect meanwhile. */
static void examine_port(struct examination *examination, const struct address *address,
                         enum verdict verdict) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    int code = 0;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
    if (fd < 0 || bind(fd, &address->any, address_bytes(address)) != 0)
        code = errno;
    if (fd >= 0)
        close(fd);
    struct address_text text = address_text(address);
    if (code == 0)
        say(examination, VERDICT_OK, "port %s is free", text.text);
    else if (code == EADDRINUSE && examination->server_is_running)
        say(examination, VERDICT_OK, "port %s is in use, and Penstock is running", text.text);
    else if (code == EADDRINUSE)
        say(examination, verdict,
            "port %s is in use; stop what holds it (LIO, tgt or nfsd: see 'ss -ltnp'), or choose "
            "another port",
            text.text);
    else
        say(examination, verdict,
            "port %s cannot be used: %s; choose an address of this machine, and a port above 1023",
            text.text, errno_text(code));
}

static void examine_ports(struct examination *examination, const struct config *config) {
    static const uint16_t ports[] = {ISCSI_DEFAULT_PORT, NFS_DEFAULT_PORT, NFS_DEFAULT_RDMA_PORT};
    struct address address;
    for (size_t index = 0; config && index < config->endpoint_count; index++)
        examine_port(examination, &config->endpoints[index].address, VERDICT_PROBLEM);
    for (size_t index = 0; !config && index < array_length(ports); index++)
        if (address_parse(&address, "127.0.0.1", ports[index]))
            examine_port(examination, &address, VERDICT_WARNING);
}

static int run(int argc, char **argv) {
    static const struct option options[] = {{"config", required_argument, NULL, OPTION_CONFIG},
                                            {"state", required_argument, NULL, OPTION_STATE},
                                            LAST_OPTIONS};
    const char *config_path = NULL, *state_directory = NULL;
    for (int option; (option = next_option(&doctor_command, argc, argv, options)) != OPTION_END;)
        *(option == OPTION_CONFIG ? &config_path : &state_directory) = optarg;
    if (optind < argc)
        exit_with_usage_error("doctor takes no operand; give a file with --config");
    struct error error;
    struct config *config = config_path ? config_load(config_path, &error) : NULL;
    if (config_path && !config)
        return report_failure(EXIT_USAGE, "%s", error.message);
    int fd = control_connect(state_directory, &error);
    struct examination examination = {.server_is_running = fd >= 0};
    if (fd >= 0)
        close(fd);
    examine_locked_memory(&examination);
    examine_adapters(&examination);
    examine_io_uring(&examination);
    examine_ports(&examination, config);
    config_destroy(config);
    return examination.problem_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "check this machine's adapters, limits and ports",
    .help =
        "Usage: penstock doctor [--config FILE] [--state DIR]\n"
        "Checks adapters and the queue depth that they allow, locked memory, io_uring and\n"
        "ports, and gives each finding's cure. It exits 1 for a problem, and 0 for warnings.\n\n"
        "  --config FILE              check this file's addresses, not the default ports\n"
        "  --state DIR                of a server that may be holding those ports\n",
    .run = run,
};
