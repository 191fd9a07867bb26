/* NLM on UDP, which statd uses for its callback and BSD's clients for their locks. */
#include "nfs/nlm/private.h"

#include "base/log.h"
#include "base/net/kept.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum { DATAGRAM_BYTES_MAX = 5120, DATAGRAMS_PER_TURN = 32 };

struct nlm_socket {
    struct nlm_server *server;
    struct list_node node;
    struct address address;
    struct watch watch; /* its descriptor is -1 once it is closed */
    size_t use_count;
};

struct nlm_datagram {
    struct nlm_call call;
    struct nlm_socket *socket;
    struct rpc_origin origin;
    struct rpc_header header;
    _Alignas(struct cmsghdr) uint8_t info[CMSG_SPACE(sizeof(struct in6_pktinfo))];
    size_t info_bytes;
    uint8_t bytes[DATAGRAM_BYTES_MAX];
};

static void end_use(struct nlm_socket *udp) {
    if (--udp->use_count == 0)
        free(udp);
}

/* Passing the packet's own information back makes the reply leave from the address that the client
 * called. */
static void send_reply(struct nlm_datagram *datagram) {
    const struct nlm_call *call = &datagram->call;
    uint8_t bytes[RPC_REPLY_HEADER_BYTES + NLM_RESULTS_BYTES_MAX];
    struct xdr_writer writer = xdr_writer(bytes, sizeof bytes);
    rpc_put_reply(&writer, datagram->header.xid, call->rpc_status);
    if (call->rpc_status == RPC_PROGRAM_MISMATCH) {
        xdr_put32(&writer, NLM_VERSION);
        xdr_put32(&writer, NLM_VERSION);
    } else if (call->rpc_status == RPC_SUCCESS && call->procedure && !call->is_message) {
        nlm_put_results(&writer, call);
    }
    struct msghdr message = {.msg_name = &datagram->origin.remote,
                             .msg_namelen = address_bytes(&datagram->origin.remote),
                             .msg_iov = &(struct iovec){bytes, xdr_written_bytes(&writer)},
                             .msg_iovlen = 1,
                             .msg_control = datagram->info,
                             .msg_controllen = datagram->info_bytes};
    sendmsg(datagram->socket->watch.fd, &message, 0);
}

static void reply(struct nlm_call *call) {
    struct nlm_datagram *datagram = container_of(call, struct nlm_datagram, call);
    if (!call->is_dropped && call->rpc_status != RPC_MALFORMED && datagram->socket->watch.fd >= 0)
        send_reply(datagram);
    call->server->udp_call_count--;
    end_use(datagram->socket);
    free(datagram);
}

static void note_destination(struct cmsghdr *info, struct address *local) {
    if (info && local->any.sa_family == AF_INET) {
        struct in_pktinfo *packet = (void *)CMSG_DATA(info);
        local->v4.sin_addr = packet->ipi_spec_dst;
        packet->ipi_ifindex = 0; /* the reply may leave by another route */
    } else if (info) {
        struct in6_pktinfo *packet = (void *)CMSG_DATA(info);
        local->v6.sin6_addr = packet->ipi6_addr;
        if (!IN6_IS_ADDR_LINKLOCAL(&packet->ipi6_addr))
            packet->ipi6_ifindex = 0;
        local->v6.sin6_scope_id = packet->ipi6_ifindex;
    }
}

static ssize_t receive(struct nlm_socket *udp, struct nlm_datagram *datagram) {
    struct rpc_origin *origin = &datagram->origin;
    struct msghdr message = {.msg_name = &origin->remote,
                             .msg_namelen = sizeof origin->remote,
                             .msg_iov = &(struct iovec){datagram->bytes, sizeof datagram->bytes},
                             .msg_iovlen = 1,
                             .msg_control = datagram->info,
                             .msg_controllen = sizeof datagram->info};
    ssize_t length_bytes = recvmsg(udp->watch.fd, &message, 0);
    if (length_bytes < 0)
        return length_bytes;
    datagram->info_bytes = message.msg_controllen;
    origin->local = udp->address;
    note_destination(CMSG_FIRSTHDR(&message), &origin->local);
    origin->is_privileged = address_port(&origin->remote) < IPPORT_RESERVED;
    return length_bytes;
}

static void serve(struct nlm_socket *udp, struct nlm_datagram *datagram, size_t length_bytes) {
    struct xdr_reader reader = xdr_reader(datagram->bytes, length_bytes);
    struct nlm_call *call = &datagram->call;
    struct rpc_header *header = &datagram->header;
    *call = (struct nlm_call){udp->server, &datagram->origin, header, .reply = reply};
    datagram->socket = udp;
    udp->use_count++;
    call->is_dropped = ++udp->server->udp_call_count > NLM_UDP_CALLS_MAX;
    call->rpc_status = rpc_get_call(&reader, header);
    if (call->rpc_status == RPC_SUCCESS && header->program != NLM_PROGRAM)
        call->rpc_status = RPC_PROGRAM_UNAVAILABLE;
    else if (call->rpc_status == RPC_SUCCESS && header->version != NLM_VERSION)
        call->rpc_status = RPC_PROGRAM_MISMATCH;
    if (!call->is_dropped && call->rpc_status == RPC_SUCCESS && header->procedure != NLM_NULL &&
        nlm_accept(call, &reader))
        nlm_serve(call);
    else
        reply(call);
}

static void socket_ready(struct watch *watch, uint32_t events UNUSED) {
    struct nlm_socket *udp = container_of(watch, struct nlm_socket, watch);
    for (unsigned count = 0; count < DATAGRAMS_PER_TURN; count++) {
        struct nlm_datagram *datagram = calloc(1, sizeof *datagram);
        if (!datagram) {
            recv(watch->fd, NULL, 0, 0); /* which drops one */
            return;
        }
        ssize_t length_bytes = receive(udp, datagram);
        if (length_bytes < 0) {
            free(datagram);
            return;
        }
        serve(udp, datagram, (size_t)length_bytes);
    }
}

/* It binds even to an address that the machine does not have yet. */
static bool open_socket(struct nlm_socket *udp) {
    const struct address *address = &udp->address;
    int on = 1;
    udp->watch = (struct watch){.ready = socket_ready, .fd = kept_duplicate(SOCK_DGRAM, address)};
    if (udp->watch.fd >= 0)
        return loop_watch(udp->server->loop, &udp->watch, EPOLLIN);
    int fd = socket(address->any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    udp->watch.fd = fd;
    if (fd < 0)
        return false;
    setsockopt(fd, IPPROTO_IP, IP_FREEBIND, &on, sizeof on);
    if (address->any.sa_family == AF_INET) {
        setsockopt(fd, IPPROTO_IP, IP_PKTINFO, &on, sizeof on);
    } else {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
        setsockopt(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, &on, sizeof on);
    }
    return bind(fd, &address->any, address_bytes(address)) == 0 &&
           loop_watch(udp->server->loop, &udp->watch, EPOLLIN);
}

static void close_socket(struct nlm_socket *udp) {
    loop_unwatch(udp->server->loop, &udp->watch);
    if (udp->watch.fd >= 0)
        kept_add_or_close(udp->watch.fd);
    udp->watch.fd = -1;
    list_remove(&udp->node);
    end_use(udp);
}

void nlm_listen_on_udp(struct nlm_server *server, const struct address *addresses, size_t count) {
    list_each (node, &server->udp_sockets)
        close_socket(container_of(node, struct nlm_socket, node));
    for (size_t index = 0; index < count; index++) {
        struct nlm_socket *udp = malloc(sizeof *udp);
        if (!udp)
            return;
        *udp = (struct nlm_socket){.server = server, .address = addresses[index], .use_count = 1};
        list_append(&server->udp_sockets, &udp->node);
        if (open_socket(udp))
            continue;
        log_warning("NFS: cannot serve locks on UDP port %s: %s; stop what holds it (see "
                    "'ss -lunp'), or statd cannot report a client's reboot",
                    address_text(&addresses[index]).text, errno_text(errno));
        close_socket(udp);
    }
}
