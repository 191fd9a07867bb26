#include "rdma/iwarp/port_mapper.h"

#include "base/net/kept.h"
#include "rdma/iwarp/port_wire.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_served(const struct port_mapper *mapper, const struct address *address) {
    list_each (node, &mapper->ports)
        if (address_covers(&container_of(node, struct mapped_port, node)->address, address))
            return true;
    return false;
}

/* Returns the address that a datagram was sent to, and makes it the source of the answer. The
 * kernel sends nothing from a broadcast or multicast address, so those get no answer. */
static struct address answer_from_destination(struct cmsghdr *header) {
    struct address destination = {.v6 = {0}};
    if (header->cmsg_level == IPPROTO_IPV6) {
        destination.v6.sin6_family = AF_INET6;
        destination.v6.sin6_addr = ((struct in6_pktinfo *)(void *)CMSG_DATA(header))->ipi6_addr;
    } else {
        struct in_pktinfo *info = (void *)CMSG_DATA(header);
        destination.v4.sin_family = AF_INET;
        destination.v4.sin_addr = info->ipi_addr;
        *info = (struct in_pktinfo){.ipi_spec_dst = info->ipi_addr};
    }
    return destination;
}

/* Nothing is remembered and nothing is sent again, so a forged request gains only one datagram that
 * is no longer than itself. The peer repeats its request if the answer is lost. */
static void answer(struct watch *watch, UNUSED uint32_t events) {
    const struct port_mapper *mapper = container_of(watch, struct mapped_port, watch)->mapper;
    uint8_t bytes[PORT_MESSAGE_BYTES_MAX];
    _Alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(struct in6_pktinfo))] = {0};
    struct address sender;
    struct iovec vector = {bytes, sizeof bytes};
    struct msghdr datagram = {.msg_name = &sender,
                              .msg_namelen = sizeof sender,
                              .msg_iov = &vector,
                              .msg_iovlen = 1,
                              .msg_control = control,
                              .msg_controllen = sizeof control};
    struct port_message message;
    ssize_t length_bytes = recvmsg(watch->fd, &datagram, MSG_TRUNC);
    if (length_bytes < 0 || !CMSG_FIRSTHDR(&datagram) ||
        !port_message_decode(&message, bytes, (size_t)length_bytes) || message.type != PORT_REQUEST)
        return;
    struct address destination = answer_from_destination(CMSG_FIRSTHDR(&datagram));
    if (!address_same_host(&destination, &message.accepting) ||
        !is_served(mapper, &message.accepting))
        return;
    message.type = PORT_ACCEPT;
    vector.iov_len = port_message_encode(bytes, &message);
    sendmsg(watch->fd, &datagram, 0);
}

static bool turn_on(int fd, int level, int option) {
    return setsockopt(fd, level, option, &(int){1}, sizeof(int)) == 0;
}

static bool set_options(int fd, sa_family_t family) {
    if (family == AF_INET)
        return turn_on(fd, IPPROTO_IP, IP_PKTINFO);
    return turn_on(fd, IPPROTO_IPV6, IPV6_V6ONLY) && turn_on(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO);
}

/* The port may be iwpmd's, another server's, or already held for another of our listeners. */
static void try_to_open_socket(struct mapped_port *port) {
    struct address address = port->address;
    address_set_port(&address, PORT_MAPPER_UDP_PORT);
    int fd = kept_duplicate(SOCK_DGRAM, &address);
    bool is_bound = fd >= 0;
    if (!is_bound)
        fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return;
    port->watch = (struct watch){.ready = answer, .fd = fd};
    if (!set_options(fd, address.any.sa_family) ||
        (!is_bound && bind(fd, &address.any, address_bytes(&address)) != 0) ||
        !loop_watch(port->mapper->loop, &port->watch, EPOLLIN))
        close(fd);
}

static void close_socket(struct mapped_port *port) {
    if (!port->watch.registered)
        return;
    loop_unwatch(port->mapper->loop, &port->watch);
    kept_add_or_close(port->watch.fd);
}

/* Any socket answers for every listener. A socket on one address would keep a wildcard from being
 * bound, so all are opened afresh, in the list's order, which has the wildcards first. */
static void reopen_sockets(struct port_mapper *mapper) {
    list_each (node, &mapper->ports)
        close_socket(container_of(node, struct mapped_port, node));
    list_each (node, &mapper->ports)
        try_to_open_socket(container_of(node, struct mapped_port, node));
}

bool port_mapper_is_installed(void) {
    static const char *const paths[] = {"/usr/sbin/iwpmd", "/usr/bin/iwpmd", "/sbin/iwpmd",
                                        "/usr/local/sbin/iwpmd"};
    for (size_t index = 0; index < array_length(paths); index++) {
        struct stat status;
        if (stat(paths[index], &status) == 0 && S_ISREG(status.st_mode))
            return true;
    }
    return false;
}

void port_mapper_init(struct port_mapper *mapper, struct loop *loop) {
    mapper->loop = loop;
    list_init(&mapper->ports);
}

/* No adapter connects through loopback, so a listener there leaves the port to others. */
void port_mapper_add(struct port_mapper *mapper, struct mapped_port *port,
                     const struct address *address) {
    if (list_is_linked(&port->node) || address_is_loopback(address))
        return;
    *port = (struct mapped_port){.mapper = mapper, .address = *address};
    if (address_is_wildcard(address))
        list_prepend(&mapper->ports, &port->node);
    else
        list_append(&mapper->ports, &port->node);
    reopen_sockets(mapper);
}

void port_mapper_remove(struct mapped_port *port) {
    if (!list_is_linked(&port->node))
        return;
    close_socket(port);
    list_remove(&port->node);
    reopen_sockets(port->mapper);
}
