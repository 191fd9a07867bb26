#include "sim/tcp.h"

#include "base/net/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CLIENT_SIDE, SERVER_SIDE, SIDE_COUNT };
#define PIECE_BYTES_MAX (256 * KIB)

/* The far end of the client's or the server's socket. It sends on what it reads. */
struct tcp_side {
    struct tcp_link *link;
    struct tcp_side *other;
    struct watch watch; /* its `fd` is -1 once it is closed */
    struct timer step;
};

struct tcp_link {
    struct list_node node;
    struct tcp_side sides[SIDE_COUNT];
    struct address address;
    int unaccepted_fd; /* the server's socket, or -1 once it has it */
    bool is_silent;
};

static struct {
    struct sim_world *world;
    struct list links;
    tcp_accept_function *accept;
    void *context;
    uint32_t cut_one_in;
} tcp;

static void close_side(struct tcp_side *side) {
    timer_cancel(tcp.world->loop, &side->step);
    loop_unwatch(tcp.world->loop, &side->watch);
    if (side->watch.fd >= 0)
        close(side->watch.fd);
    side->watch.fd = -1;
}

static void close_link(struct tcp_link *link) {
    close_side(&link->sides[CLIENT_SIDE]);
    close_side(&link->sides[SERVER_SIDE]);
    if (link->unaccepted_fd >= 0)
        close(link->unaccepted_fd);
    list_remove(&link->node);
    free(link);
}

/* One end hears of it at once. The other may first get bytes that were already on their way. */
static void cut_link(struct tcp_link *link) {
    struct tcp_side *side = &link->sides[seeded_below(&tcp.world->random, SIDE_COUNT)];
    if (link->is_silent || side->watch.fd < 0 || world_one_in(tcp.world, 2))
        close_link(link);
    else
        shutdown(side->watch.fd, SHUT_RDWR);
}

static void step_later(struct tcp_side *side) {
    const struct loopback_provider_options *network = &tcp.world->plan->network;
    bool leads_to_server = side == &side->link->sides[CLIENT_SIDE];
    uint64_t lag_ns = leads_to_server ? network->listener_lag_ns : network->dialler_lag_ns;
    if (side->watch.fd >= 0 && !side->step.running)
        timer_start(tcp.world->loop, &side->step,
                    world_spread(tcp.world, network->delay_ns_max + lag_ns));
}

/* Half of the pieces are as long as they can be, and the others end anywhere, even in a header. */
static size_t choose_piece_bytes(size_t waiting_bytes) {
    return world_one_in(tcp.world, 2) ? waiting_bytes
                                      : max64(world_spread(tcp.world, waiting_bytes), 1);
}

/* False once the side's own peer has gone, and all that it sent has been passed on. */
static bool pass_piece(struct tcp_side *side) {
    static uint8_t piece[PIECE_BYTES_MAX];
    ssize_t waiting_bytes = recv(side->watch.fd, piece, sizeof piece, MSG_PEEK);
    if (waiting_bytes <= 0)
        return waiting_bytes < 0 && errno == EAGAIN;
    ssize_t sent_bytes =
        send(side->other->watch.fd, piece, choose_piece_bytes(waiting_bytes), MSG_NOSIGNAL);
    if (sent_bytes < 0 && errno == EAGAIN)
        return true;
    size_t taken_bytes = sent_bytes < 0 ? waiting_bytes : sent_bytes;
    check(recv(side->watch.fd, piece, taken_bytes, 0) == taken_bytes, "a socket lost its bytes");
    step_later(side);
    return true;
}

static void accept_link(struct tcp_link *link) {
    struct address remote;
    address_parse(&remote, "127.0.0.3", 50000);
    int fd = link->unaccepted_fd;
    link->unaccepted_fd = -1;
    if (tcp.accept)
        tcp.accept(tcp.context, fd, &link->address, &remote);
    else
        close(fd);
}

static void take_step(struct timer *timer) {
    struct tcp_side *side = container_of(timer, struct tcp_side, step);
    struct tcp_link *link = side->link;
    if (link->unaccepted_fd >= 0)
        accept_link(link);
    if (link->is_silent)
        return;
    if (!pass_piece(side))
        close_link(link);
    else if (world_one_in(tcp.world, tcp.cut_one_in))
        cut_link(link);
}

static void side_is_ready(struct watch *watch, uint32_t events) {
    struct tcp_side *side = container_of(watch, struct tcp_side, watch);
    if (!side->link->is_silent) {
        step_later(side);
        step_later(side->other);
    } else if (events & EPOLLHUP) {
        close_side(side);
        if (side->other->watch.fd < 0 || side->link->unaccepted_fd >= 0)
            close_link(side->link);
    }
}

static void watch_side(struct tcp_side *side, uint32_t events) {
    check(loop_watch(tcp.world->loop, &side->watch, events | EPOLLET), "cannot watch a socket");
}

/* Returns the near end. A small buffer makes the sender wait for the network. */
static int open_side(struct tcp_link *link, unsigned index) {
    int fds[2], buffer_bytes = world_one_in(tcp.world, 4) ? 8 * KIB : 96 * KIB;
    check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) == 0,
          "the simulator is out of sockets");
    for (size_t i = 0; i < array_length(fds); i++)
        setsockopt(fds[i], SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
    link->sides[index] = (struct tcp_side){.link = link,
                                           .other = &link->sides[!index],
                                           .watch = {.ready = side_is_ready, .fd = fds[0]},
                                           .step.expired = take_step};
    watch_side(&link->sides[index], EPOLLIN | EPOLLOUT);
    return fds[1];
}

__typeof__(socket_connect) __wrap_socket_connect;

int __wrap_socket_connect(const struct address *address, const struct origin *origin,
                          struct error *error) {
    struct tcp_link *link = allocate(1, sizeof *link);
    tcp.world->statistics->connections++;
    tcp.world->statistics->tcp_connections++;
    link->address = *address;
    link->unaccepted_fd = open_side(link, SERVER_SIDE);
    list_append(&tcp.links, &link->node);
    return open_side(link, CLIENT_SIDE);
}

void tcp_start(struct sim_world *world) {
    tcp.world = world;
    tcp.cut_one_in = 0;
    list_init(&tcp.links);
}

void tcp_listen(tcp_accept_function *accept, void *context) {
    tcp.accept = accept;
    tcp.context = context;
}

size_t tcp_connection_count(void) {
    size_t count = 0;
    list_each (node, &tcp.links)
        count++;
    return count;
}

static struct tcp_link *link_at(size_t index) {
    struct list_node *node = list_first(&tcp.links);
    while (index--)
        node = node->next;
    return container_of(node, struct tcp_link, node);
}

void tcp_cut(size_t index) {
    cut_link(link_at(index));
}

/* Changing a watch reports again a socket that has already closed. */
void tcp_silence(size_t index) {
    struct tcp_link *link = link_at(index);
    for (unsigned i = 0; i < SIDE_COUNT && !link->is_silent; i++)
        watch_side(&link->sides[i], 0);
    link->is_silent = true;
}

void tcp_set_cut_rate(uint32_t cut_one_in) {
    tcp.cut_one_in = cut_one_in;
}
