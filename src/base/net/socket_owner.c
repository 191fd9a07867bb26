/* TCP has no SO_PEERCRED, so the peer's socket is looked up by its addresses: see sock_diag(7). */
#include "base/net/socket_owner.h"

#include "base/net/socket.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    LOOPBACK_INDEX = 1, /* in every network namespace; it finds sockets bound to that device too */
    OVERFLOW_UID = 65534,
};

struct sock_diag_request {
    struct nlmsghdr header;
    struct inet_diag_req_v2 body;
};

/* Attributes follow, and are cut off unread. */
struct sock_diag_reply {
    struct nlmsghdr header;
    union {
        struct inet_diag_msg socket;
        struct nlmsgerr failure;
    };
};

static void put_end(const struct address *address, uint16_t *port, uint32_t host[4]) {
    *port = htons(address_port(address));
    if (address->any.sa_family == AF_INET6)
        memcpy(host, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    else
        host[0] = address->v4.sin_addr.s_addr;
}

/* Returns 0 or an errno value. The kernel queues its reply during the send, so nothing waits. */
static int look_up(const struct address *source, const struct address *destination,
                   struct sock_diag_reply *reply) {
    struct sock_diag_request request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                   .nlmsg_flags = NLM_F_REQUEST},
        .body = {.sdiag_family = (uint8_t)source->any.sa_family,
                 .sdiag_protocol = IPPROTO_TCP,
                 .id = {.idiag_if = LOOPBACK_INDEX,
                        .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    struct inet_diag_sockid *id = &request.body.id;
    put_end(source, &id->idiag_sport, id->idiag_src);
    put_end(destination, &id->idiag_dport, id->idiag_dst);
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return errno;
    int code = 0;
    if (send(fd, &request, sizeof request, 0) < 0 || recv(fd, reply, sizeof *reply, 0) < 0)
        code = errno;
    else if (reply->header.nlmsg_type == NLMSG_ERROR)
        code = -reply->failure.error;
    close(fd);
    return code;
}

/* A closed socket lingers with no inode, and may then be reported as root's. Once it has gone, the
 * lookup falls back on any listener that has its port. The last two states follow shutdown(2). */
static bool is_open_connection(const struct inet_diag_msg *socket) {
    return socket->idiag_inode != 0 &&
           (socket->idiag_state == TCP_ESTABLISHED || socket->idiag_state == TCP_FIN_WAIT1 ||
            socket->idiag_state == TCP_FIN_WAIT2);
}

static bool namespace_maps_every_user(void) {
    char line[64];
    FILE *map = fopen("/proc/self/uid_map", "re");
    bool maps_all = map && fgets(line, sizeof line, map) && strstr(line, " 4294967295\n");
    if (map)
        (void)fclose(map);
    return maps_all;
}

bool socket_peer_owner(int fd, uid_t *owner, struct error *error) {
    struct address local, remote;
    struct sock_diag_reply reply = {0};
    int code = socket_addresses(fd, &local, &remote) ? look_up(&remote, &local, &reply) : ENOTCONN;
    if (code == ENOENT)
        return fail(error, ENOTCONN,
                    "its socket is gone or not on this machine, or the kernel lacks tcp_diag");
    if (code && code != ENOTCONN)
        return fail(error, code, "the kernel does not say whose it is (sock_diag: %s)",
                    errno_text(code));
    /* Another socket can take the peer's addresses only after ours has been reset. So if ours is
     * still connected now, the socket that was found is its peer. */
    if (code || !is_open_connection(&reply.socket) || !socket_addresses(fd, &local, &remote))
        return fail(error, ENOTCONN, "its socket has already closed");
    /* All the users that a user namespace does not map are shown as this one. */
    if (reply.socket.idiag_uid == OVERFLOW_UID && !namespace_maps_every_user())
        return fail(error, EPERM, "its user is not known in the server's user namespace");
    *owner = reply.socket.idiag_uid;
    return true;
}
