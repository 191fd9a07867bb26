#include "base/net/socket.h"

#include "base/log.h"
#include "base/net/kept.h"
#include "base/random.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    ACCEPTS_PER_TURN = 32,
    PRIVILEGED_PORT_MIN = 665, /* as Linux's NFS client, which leaves lower ones to services */
    /* A peer that vanishes is noticed after a minute, whatever the protocol. */
    KEEPALIVE_IDLE_SECONDS = 30,
    KEEPALIVE_INTERVAL_SECONDS = 10,
    KEEPALIVE_PROBES = 3,
    UNACKNOWLEDGED_MS_MAX = 60000,
    /* Data that waits in the socket goes cold in the cache before it is sent. But with much less
     * than this, large reads lose a third of their speed where TCP paces its output, as BBR does.
     */
    UNSENT_BYTES_MAX = 1024 * 1024,
};
#define ACCEPT_PAUSE_NS (100 * MILLISECOND_NS)

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Accepted sockets inherit these options from their listener. */
static int open_socket(const struct address *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES_MAX);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS_MAX);
    return fd;
}

/* Reno is the one algorithm that every kernel has, and lets any user choose. */
void socket_stop_pacing(int fd) {
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno" - 1);
}

/* To any address if `source` is NULL, and to any port if `port` is 0. */
static bool bind_source(int fd, sa_family_t family, const struct address *source, uint16_t port) {
    struct address local = {.v6 = {0}};
    local.any.sa_family = family;
    if (source)
        local = *source;
    else if (!port)
        return true;
    address_set_port(&local, port);
    /* Otherwise each connection would keep one of these few ports for a minute after its end. */
    if (port)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    return bind(fd, &local.any, address_bytes(&local)) == 0;
}

static bool set_traffic_class(int fd, sa_family_t family, int traffic_class) {
    bool is_v6 = family == AF_INET6;
    return setsockopt(fd, is_v6 ? IPPROTO_IPV6 : IPPROTO_IP, is_v6 ? IPV6_TCLASS : IP_TOS,
                      &traffic_class, sizeof traffic_class) == 0;
}

static const char *source_failure_advice(int code) {
    switch (code) {
    case EADDRNOTAVAIL:
        return "; choose a source address of this machine, as 'ip address' lists them";
    case EINVAL:
    case EAFNOSUPPORT:
    case ENETUNREACH:
        return "; choose a source address that has a route there";
    default:
        return "";
    }
}

/* From any port, if `source_port` is 0. */
static int start_connection(const struct address *address, const struct origin *origin,
                            uint16_t source_port, struct error *error) {
    sa_family_t family = address->any.sa_family;
    const struct address *source = origin_source(origin);
    int fd = open_socket(address);
    if (fd >= 0 && bind_source(fd, family, source, source_port) &&
        (!origin || !origin->has_traffic_class ||
         set_traffic_class(fd, family, origin->traffic_class)) &&
        (connect(fd, &address->any, address_bytes(address)) == 0 || errno == EINPROGRESS))
        return fd;
    int code = errno;
    if (source)
        fail(error, code, "cannot connect to %s from %s: %s%s", address_text(address).text,
             address_host_text(source).text, errno_text(code), source_failure_advice(code));
    else
        fail(error, code, "cannot connect to %s: %s", address_text(address).text, errno_text(code));
    if (fd >= 0)
        close(fd);
    return -1;
}

int socket_connect(const struct address *address, const struct origin *origin,
                   struct error *error) {
    return start_connection(address, origin, 0, error);
}

/* The search starts at a random port, because the server may still hold a connection from the last
 * one. */
int socket_connect_privileged(const struct address *address, const struct origin *origin,
                              struct error *error) {
    enum { PORT_COUNT = IPPORT_RESERVED - PRIVILEGED_PORT_MIN };
    uint16_t first;
    random_secret(&first, sizeof first);
    for (unsigned tried = 0; tried < PORT_COUNT; tried++) {
        uint16_t port = (uint16_t)(PRIVILEGED_PORT_MIN + (first + tried) % PORT_COUNT);
        int fd = start_connection(address, origin, port, error);
        if (fd >= 0)
            return fd;
        if (error->code != EADDRINUSE && error->code != EADDRNOTAVAIL)
            break;
    }
    return socket_connect(address, origin, error);
}

void socket_reset_at_close(int fd) {
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
}

bool socket_is_retransmitting(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_retransmits > 0;
}

bool socket_local_address(int fd, struct address *local) {
    struct address raw = {.v6 = {0}};
    socklen_t length = sizeof raw;
    if (getsockname(fd, &raw.any, &length) != 0)
        return false;
    *local = address_from(&raw.any);
    return true;
}

bool socket_addresses(int fd, struct address *local, struct address *remote) {
    struct address raw = {.v6 = {0}};
    socklen_t length = sizeof raw;
    if (getpeername(fd, &raw.any, &length) != 0)
        return false;
    *remote = address_from(&raw.any);
    return socket_local_address(fd, local);
}

static void resume_accepting(struct timer *timer) {
    struct tcp_listener *listener = container_of(timer, struct tcp_listener, pause);
    loop_watch(listener->loop, &listener->watch, EPOLLIN);
}

/* Refuses a connection once two thirds of the descriptors are in use. The rest are kept for the
 * files, rings and control requests that existing connections depend on. The kernel gives out the
 * lowest free descriptor, so the new one's number tells how many are in use. */
static void admit(struct tcp_listener *listener, int fd) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || (rlim_t)fd < limit.rlim_cur / 3 * 2) {
        listener->accepted(listener, fd);
        return;
    }
    log_warning("refused a connection on %s: two thirds of the %ju descriptors are in use; raise "
                "the limit (ulimit -n, LimitNOFILE)",
                address_text(&listener->address).text, (uintmax_t)limit.rlim_cur);
    close(fd);
}

static void accept_waiting(struct watch *watch, UNUSED uint32_t events) {
    struct tcp_listener *listener = container_of(watch, struct tcp_listener, watch);
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        int code = errno;
        if (fd >= 0) {
            admit(listener, fd);
            continue;
        }
        if (code == EMFILE || code == ENFILE || code == ENOMEM || code == ENOBUFS) {
            log_warning(
                "cannot accept connections on %s: %s; raise the limit (ulimit -n, LimitNOFILE)",
                address_text(&listener->address).text, errno_text(code));
            loop_watch(listener->loop, watch, 0);
            timer_start(listener->loop, &listener->pause, ACCEPT_PAUSE_NS);
        }
        return;
    }
}

static const char *listen_failure_advice(int code) {
    switch (code) {
    case EADDRINUSE:
        return "; stop the program that has the port, or choose another port";
    case EADDRNOTAVAIL:
        return "; choose an address of this machine";
    case EACCES:
        return "; choose a port above 1023";
    default:
        return "";
    }
}

static bool bind_and_listen(int fd, const struct address *address) {
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->any.sa_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    return bind(fd, &address->any, address_bytes(address)) == 0 && listen(fd, SOMAXCONN) == 0;
}

bool tcp_listener_open(struct tcp_listener *listener, struct loop *loop,
                       const struct address *address, struct error *error) {
    int kept_fd = kept_duplicate(SOCK_STREAM, address);
    int fd = kept_fd >= 0 ? kept_fd : open_socket(address);
    listener->loop = loop;
    listener->watch = (struct watch){.ready = accept_waiting, .fd = fd};
    listener->pause = (struct timer){.expired = resume_accepting};
    if (fd >= 0 && (kept_fd >= 0 || bind_and_listen(fd, address)) &&
        socket_local_address(fd, &listener->address) && loop_watch(loop, &listener->watch, EPOLLIN))
        return true;
    int code = errno;
    if (fd >= 0)
        close(fd);
    return fail(error, code, "cannot listen on %s: %s%s", address_text(address).text,
                errno_text(code), listen_failure_advice(code));
}

void tcp_listener_close(struct tcp_listener *listener) {
    if (!listener->watch.registered)
        return;
    timer_cancel(listener->loop, &listener->pause);
    loop_unwatch(listener->loop, &listener->watch);
    kept_add_or_close(listener->watch.fd);
}
