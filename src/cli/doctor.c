/* `penstock doctor`: checks this machine's adapters, limits and ports. */
#include "base/hash/digest.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/print.h"
#include "config/load/load.h"
#include "iscsi/chap.h"
#include "iscsi/target/service.h"
#include "nfs/wire/nlm.h"
#include "nfs/wire/v3.h"
#include "nvme/target/service.h"
#include "rdma/channel_report.h"
#include "rdma/verbs/verbs.h"
#include "rpc/callout.h"
#include "rpc/rpcbind.h"
#include "server/admin/control.h"
#include "store/file_io.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { OPTION_CONFIG = OPTION_FIRST_OWN, OPTION_STATE };
enum severity { SEVERITY_OK, SEVERITY_WARNING, SEVERITY_PROBLEM };

struct findings {
    const struct config *config; /* NULL without --config */
    unsigned adapter_count, problem_count;
    bool server_is_running;
};

static void begin_finding(struct findings *findings, enum severity severity) {
    static const char *const words[] = {"ok", "warning", "problem"};
    printf("%-8s ", words[severity]);
    findings->problem_count += severity == SEVERITY_PROBLEM;
}

#define report_finding(findings, severity, ...) \
    (begin_finding(findings, severity), print_line(__VA_ARGS__))

static void check_depth(struct findings *findings, const char *name,
                        const struct device_limits *limits) {
    struct channel_budget budget;
    struct error error;
    if (!channel_predict(name, limits, &iser_demand, &budget, &error))
        report_finding(findings, SEVERITY_PROBLEM, "%s; " BUILTIN_CURE, error.message);
    else if (budget.shortage)
        report_finding(
            findings, SEVERITY_WARNING,
            "%s: queue depth %u of %u, because of %s; raise that limit, or add connections", name,
            budget.credits, iser_demand.credits, budget.shortage);
    else
        report_finding(findings, SEVERITY_OK, "%s: queue depth %u", name, budget.credits);
    uint32_t nvme_depth = nvme_rdma_depth(name, limits);
    if (nvme_depth > 0)
        report_finding(findings, SEVERITY_OK, "%s: NVMe queue depth %u", name, nvme_depth);
}

static void check_iwarp_ports(struct findings *findings, const char *name) {
    const struct config *config = findings->config;
    if (!config)
        report_finding(findings, SEVERITY_WARNING,
                       "adapter %s is iWARP, and cannot share a port with TCP; " OWN_PORT_CURE,
                       name);
    for (size_t index = 0; config && index < config->endpoint_count; index++) {
        const struct config_endpoint *endpoint = &config->endpoints[index];
        if (endpoint->uses & TCP_USES && endpoint->uses & RDMA_USES)
            report_finding(findings, SEVERITY_WARNING,
                           "adapter %s is iWARP, and cannot share %s with TCP; give RDMA a port of "
                           "its own, with " OWN_PORT_PORTAL_TEXT,
                           name, address_text(&endpoint->address).text);
    }
}

static void check_adapter(void *context, const struct verbs_adapter_info *adapter) {
    struct findings *findings = context;
    const struct device_limits *limits = &adapter->limits;
    findings->adapter_count++;
    if (adapter->code) {
        report_finding(findings, SEVERITY_PROBLEM,
                       "adapter %s cannot be used: %s; check the permissions of /dev/infiniband",
                       adapter->name, errno_text(adapter->code));
        return;
    }
    report_finding(
        findings, SEVERITY_OK,
        "adapter %s: %u send slots, %u receives, %u completion entries, %u READs and %u regions "
        "for a connection",
        adapter->name, limits->send_slots, limits->receive_slots, limits->completion_entries,
        limits->reads_out, limits->regions);
    if (!adapter->node_guid)
        report_finding(findings, SEVERITY_PROBLEM, "adapter %s " VERBS_ZERO_GUID_TEXT,
                       adapter->name);
    if (!adapter->has_active_port)
        report_finding(
            findings, SEVERITY_WARNING,
            "adapter %s has no active port; check its cable, its link and any subnet manager",
            adapter->name);
    if (limits->is_iwarp)
        check_iwarp_ports(findings, adapter->name);
    check_depth(findings, adapter->name, limits);
}

static void check_adapters(struct findings *findings) {
    verbs_for_each_adapter(check_adapter, findings);
    if (findings->adapter_count == 0)
        report_finding(
            findings, SEVERITY_OK,
            "no RDMA adapter, so the built-in iWARP serves, at queue depth %u; if one is fitted, "
            "install ibverbs-providers and load its driver and rdma_ucm",
            iser_demand.credits);
    else if (access("/dev/infiniband/rdma_cm", R_OK | W_OK) != 0)
        report_finding(
            findings, SEVERITY_PROBLEM,
            "cannot use /dev/infiniband/rdma_cm: %s; run 'modprobe rdma_ucm', and check its "
            "permissions",
            errno_text(errno));
}

static void check_locked_memory(struct findings *findings) {
    static const char advice[] = "raise it with 'ulimit -l unlimited' or LimitMEMLOCK=infinity";
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    limit.rlim_cur = limit.rlim_max; /* as the server does */
    setrlimit(RLIMIT_MEMLOCK, &limit);
    if (verbs_locked_quota_bytes() == UINT64_MAX)
        report_finding(findings, SEVERITY_OK, "locked memory: unlimited");
    else if (limit.rlim_cur < CHANNEL_LOCKED_BYTES_MIN)
        report_finding(findings, SEVERITY_WARNING,
                       "locked memory: %s is too little for any connection through an adapter; %s",
                       size_text(limit.rlim_cur).text, advice);
    else
        report_finding(
            findings, SEVERITY_WARNING,
            "locked memory: %s, so through an adapter at most %ju connections fit and RAM disks "
            "are copied; %s",
            size_text(limit.rlim_cur).text, (uintmax_t)limit.rlim_cur / CHANNEL_LOCKED_BYTES_MIN,
            advice);
}

static void check_io_uring(struct findings *findings) {
    struct error error;
    if (file_io_check_io_uring(&error))
        report_finding(findings, SEVERITY_OK, "io_uring is available");
    else
        report_finding(findings, SEVERITY_WARNING, "%s", error.message);
}

static void check_openssl(struct findings *findings) {
    if (!chap_can_use(CHAP_SHA256))
        report_finding(findings, SEVERITY_WARNING,
                       "OpenSSL does not allow SHA-256, so hosts cannot authenticate" OPENSSL_CURE);
    else if (!chap_can_use(CHAP_MD5))
        report_finding(findings, SEVERITY_WARNING,
                       "OpenSSL does not allow MD5, as in FIPS mode; have CHAP hosts offer SHA-256 "
                       "(in open-iscsi, node.session.auth.chap_algs)");
    else
        report_finding(findings, SEVERITY_OK, "OpenSSL allows MD5 and SHA-256 for CHAP");
}

/* It binds without listening, so no host can connect meanwhile. */
static void check_port(struct findings *findings, const struct address *address,
                       enum severity severity) {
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
        report_finding(findings, SEVERITY_OK, "port %s is free", text.text);
    else if (code == EADDRINUSE && findings->server_is_running)
        report_finding(findings, SEVERITY_OK, "port %s is in use, and Penstock is running",
                       text.text);
    else if (code == EADDRINUSE)
        report_finding(findings, severity,
                       "port %s is in use; stop what holds it (LIO, tgt, nvmet or nfsd: see "
                       "'ss -ltnp'), or choose another port",
                       text.text);
    else
        report_finding(
            findings, severity,
            "port %s cannot be used: %s; choose an address of this machine, and a port above 1023",
            text.text, errno_text(code));
}

static void check_ports(struct findings *findings, const struct config *config) {
    static const uint16_t ports[] = {ISCSI_DEFAULT_PORT, NVME_DEFAULT_PORT, NFS_DEFAULT_PORT,
                                     NFS_DEFAULT_RDMA_PORT};
    struct address address;
    for (size_t index = 0; config && index < config->endpoint_count; index++)
        check_port(findings, &config->endpoints[index].address, SEVERITY_PROBLEM);
    for (size_t index = 0; !config && index < array_length(ports); index++)
        if (address_parse(&address, "127.0.0.1", ports[index]))
            check_port(findings, &address, SEVERITY_WARNING);
}

static void note_answer(struct rpc_callout *callout UNUSED, struct xdr_reader *results UNUSED) {
}

/* The port on which this machine's rpcbind lists a program, or 0 unless it answers there. */
static uint16_t listed_port(struct loop *loop, const struct address *host, uint32_t program,
                            uint32_t version) {
    struct rpc_dialer dialer;
    struct rpc_callee callee;
    struct rpc_callout ping = {.timeout_ns = 2 * SECOND_NS, .done = note_answer};
    rpc_dialer_init(&dialer, loop);
    rpc_callee_init(&callee, &dialer, host, host, program, version);
    callee.is_udp = false;
    loop_update_clock(loop);
    rpc_callout_start(&callee, &ping);
    while (rpc_callout_is_pending(&ping))
        loop_turn(loop, LOOP_FOREVER);
    uint16_t port = ping.code ? 0 : callee.port;
    rpc_callee_close(&callee);
    return port;
}

static void check_registration(struct findings *findings, struct loop *loop,
                               const struct address *listener) {
    struct address host = *listener;
    if (address_is_wildcard(&host))
        address_parse(&host, host.any.sa_family == AF_INET ? "127.0.0.1" : "::1", 0);
    if (listed_port(loop, &host, NFS3_PROGRAM, NFS3_VERSION) != address_port(listener))
        report_finding(findings, SEVERITY_WARNING,
                       "rpcbind does not lead NFS version 3 clients to %s; stop any other NFS "
                       "server (see 'rpcinfo -p'), and " RPCBIND_REGISTER_CURE,
                       address_text(listener).text);
    else if (listed_port(loop, &host, NLM_PROGRAM, NLM_VERSION) != address_port(listener))
        report_finding(findings, SEVERITY_WARNING,
                       "rpcbind lists another lock service, so NFS version 3 clients cannot lock; "
                       "run Penstock as root, and " RPCBIND_REGISTER_CURE);
    else
        report_finding(findings, SEVERITY_OK, "rpcbind lists Penstock's NFS and lock services");
}

static void check_rpc_services(struct findings *findings, struct loop *loop,
                               const struct config *config) {
    struct address loopback;
    address_parse(&loopback, "127.0.0.1", 0);
    if (!listed_port(loop, &loopback, RPCBIND_PROGRAM, PORTMAP_VERSION)) {
        report_finding(findings, SEVERITY_WARNING,
                       "rpcbind does not answer, so NFS version 3 clients can neither find the "
                       "server nor lock; install rpcbind and nfs-common, and run 'systemctl start "
                       "rpcbind rpc-statd'");
        return;
    }
    if (listed_port(loop, &loopback, NSM_PROGRAM, NSM_VERSION))
        report_finding(findings, SEVERITY_OK, "rpcbind and statd are running");
    else
        report_finding(findings, SEVERITY_WARNING,
                       "statd does not answer, so an NFS version 3 client that crashes keeps its "
                       "locks; install nfs-common, and run 'systemctl restart rpc-statd'");
    for (size_t index = 0; config && findings->server_is_running && index < config->endpoint_count;
         index++) {
        if (config->endpoints[index].uses == USE_NFS_TCP) {
            check_registration(findings, loop, &config->endpoints[index].address);
            return;
        }
    }
}

static void check_nfs(struct findings *findings, const struct config *config) {
    struct error error;
    if (config && !config->exports_count)
        return;
    struct loop *loop = loop_create(&error);
    if (loop)
        check_rpc_services(findings, loop, config);
    else
        report_finding(findings, SEVERITY_WARNING, "cannot check rpcbind: %s", error.message);
    loop_destroy(loop);
}

static int run(int argc, char **argv) {
    static const struct option options[] = {{"config", required_argument, NULL, OPTION_CONFIG},
                                            {"state", required_argument, NULL, OPTION_STATE},
                                            LAST_OPTIONS};
    const char *config_path = NULL, *state_directory = NULL;
    for (int option; (option = next_option(&doctor_command, argc, argv, options)) != OPTION_END;) {
        if (option == OPTION_CONFIG)
            config_path = optarg;
        else
            state_directory = optarg;
    }
    if (optind < argc)
        exit_with_usage_error("doctor takes no operand; give a file with --config");
    struct error error;
    struct config *config = config_path ? config_load(config_path, &error) : NULL;
    if (config_path && !config)
        return report_failure(EXIT_USAGE, "%s", error.message);
    int fd = control_connect(state_directory, &error);
    struct findings findings = {.config = config, .server_is_running = fd >= 0};
    if (fd >= 0)
        close(fd);
    check_locked_memory(&findings);
    check_adapters(&findings);
    check_io_uring(&findings);
    check_openssl(&findings);
    check_ports(&findings, config);
    check_nfs(&findings, config);
    config_destroy(config);
    return findings.problem_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "check this machine's adapters, limits and ports",
    .help =
        "Usage: penstock doctor [--config FILE] [--state DIR]\n"
        "Checks adapters and the queue depth that they allow, locked memory, io_uring, OpenSSL,\n"
        "ports, rpcbind and statd, and gives each finding's cure. It exits 1 for a problem, and 0\n"
        "for warnings.\n\n"
        "  --config FILE              check this file's addresses, not the default ports\n"
        "  --state DIR                of a server that may be holding those ports\n",
    .run = run,
};
