#include "server/listeners/acceptor.h"

#include "base/log.h"
#include "base/login_failures.h"
#include "base/memory/budget.h"
#include "base/net/socket.h"
#include "base/net/socket_owner.h"
#include "rdma/iwarp/iwarp.h"
#include "server/listeners/spare_memory.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* How long a connection to an iSCSI or NVMe/TCP port may wait before it sends its first byte. */
#define FIRST_BYTE_NS (10 * SECOND_NS)

/* A connection that no protocol has taken yet. While it waits for its first byte it is listed as a
 * peer of its shard, so that a stop closes it. */
struct pending_connection {
    struct shard_assignment assignment;
    const struct acceptor *acceptor;
    const struct rdma_choice *builtin;
    struct queue_pair *pair;
    struct address local, remote;
    struct watch watch;
    struct timer deadline;
    struct deferred deferred_close;
    struct peer peer;
    struct memory_account account;
};

/* The shard of this thread. The built-in iWARP's callback is not given one, but it runs on the
 * shard that adopted the socket. */
static _Thread_local struct shard *this_shard;

static void serve_pair(void *context, struct queue_pair *pair) {
    const struct acceptor *acceptor = context;
    services_serve_queue_pair(acceptor->services, acceptor->uses, this_shard, pair);
}

static void serve_socket(const struct pending_connection *pending, bool speaks_mpa) {
    const struct acceptor *acceptor = pending->acceptor;
    int fd = pending->watch.fd;
    if (address_is_loopback(&pending->remote))
        socket_stop_pacing(fd);
    if (!speaks_mpa) {
        services_serve_socket(acceptor->services, acceptor->uses, this_shard, fd, &pending->local,
                              &pending->remote);
    } else if (pending->builtin) {
        rdma_adopt_socket(pending->builtin, this_shard, fd, serve_pair, (void *)acceptor);
    } else {
        log_warning("refused a connection from %s: it speaks iWARP, which %s does not serve",
                    address_text(&pending->remote).text, address_text(&pending->local).text);
        close(fd);
    }
}

static void stop_waiting(struct pending_connection *pending) {
    loop_unwatch(this_shard->loop, &pending->watch);
    timer_cancel(this_shard->loop, &pending->deadline);
}

static void free_pending(struct pending_connection *pending) {
    memory_close(&pending->account);
    shard_remove_peer(this_shard, &pending->peer);
    free(pending);
}

static void finish_closing(struct deferred *deferred_close) {
    struct pending_connection *pending =
        container_of(deferred_close, struct pending_connection, deferred_close);
    close(pending->watch.fd);
    free_pending(pending);
}

static void close_pending(struct peer *peer, const char *reason UNUSED) {
    struct pending_connection *pending = container_of(peer, struct pending_connection, peer);
    stop_waiting(pending);
    loop_defer(this_shard->loop, &pending->deferred_close);
}

static void time_out(struct timer *deadline) {
    struct pending_connection *pending =
        container_of(deadline, struct pending_connection, deadline);
    log_warning("dropped a connection from %s: it sent nothing for %u seconds",
                address_text(&pending->remote).text, (unsigned)(FIRST_BYTE_NS / SECOND_NS));
    close_pending(&pending->peer, NULL);
}

static void peek(struct watch *watch, uint32_t events UNUSED) {
    struct pending_connection *pending = container_of(watch, struct pending_connection, watch);
    uint8_t first_byte;
    ssize_t length_bytes = recv(watch->fd, &first_byte, 1, MSG_PEEK);
    if (length_bytes > 0) {
        stop_waiting(pending);
        memory_close(&pending->account);
        serve_socket(pending, iwarp_is_mpa(&first_byte, 1));
        free_pending(pending);
    } else if (length_bytes == 0 || (errno != EAGAIN && errno != EINTR)) {
        close_pending(&pending->peer, NULL);
    }
}

/* A protocol uses one port for TCP and the built-in iWARP, and the first byte tells them apart. */
static void await_first_byte(struct pending_connection *pending) {
    pending->watch.ready = peek;
    pending->deadline.expired = time_out;
    pending->deferred_close.run = finish_closing;
    pending->peer.close = close_pending;
    shard_add_peer(this_shard, &pending->peer);
    timer_start(this_shard->loop, &pending->deadline, FIRST_BYTE_NS);
    struct error error;
    bool is_admitted = memory_open(&pending->account, this_shard, &pending->peer, &pending->remote,
                                   1, sizeof *pending, &error);
    if (!is_admitted)
        log_warning("refused a connection from %s: %s", address_text(&pending->remote).text,
                    error.message);
    if (!is_admitted || !loop_watch(this_shard->loop, &pending->watch, EPOLLIN))
        close_pending(&pending->peer, NULL);
}

static void take_on_shard(struct shard_assignment *assignment) {
    struct pending_connection *pending =
        container_of(assignment, struct pending_connection, assignment);
    unsigned uses = pending->acceptor->uses;
    this_shard = assignment->shard;
    if (pending->pair) {
        serve_pair((void *)pending->acceptor, pending->pair);
    } else if (!socket_addresses(pending->watch.fd, &pending->local, &pending->remote)) {
        close(pending->watch.fd); /* it has gone already */
    } else if (uses & (USE_ISCSI | USE_NVME_TCP)) {
        await_first_byte(pending);
        return;
    } else {
        serve_socket(pending, uses != USE_NFS_TCP);
    }
    free(pending);
}

static bool send_to_shard(const struct pending_connection *model) {
    const struct acceptor *acceptor = model->acceptor;
    struct pending_connection *pending = has_spare_memory() ? malloc(sizeof *pending) : NULL;
    if (!pending) {
        log_warning("refused a connection: there is not enough memory; add some, or raise the "
                    "limit (ulimit -v, LimitAS)");
        return false;
    }
    *pending = *model;
    pending->assignment.assigned = take_on_shard;
    disks_check_soon(acceptor->disks);
    reactors_assign(acceptor->reactors, &pending->assignment,
                    pending->pair ? pending->pair->numa_node : NUMA_NO_NODE);
    return true;
}

/* Before a connection's first byte, a port that serves both TCP and RDMA is taken for TCP. */
static enum login_protocol likely_protocol(unsigned uses) {
    if (uses & (USE_ISCSI | USE_ISER))
        return uses & USE_ISCSI ? LOGIN_OVER_ISCSI : LOGIN_OVER_ISER;
    if (uses & USES_OF_NVME)
        return uses & USE_NVME_TCP ? LOGIN_OVER_NVME_TCP : LOGIN_OVER_NVME_RDMA;
    if (uses & USE_SRP)
        return LOGIN_OVER_SRP;
    return uses & USE_NFS_TCP ? LOGIN_OVER_NFS_TCP : LOGIN_OVER_NFS_RDMA;
}

static bool is_own_user_or_root(const struct acceptor *acceptor, int fd) {
    uid_t owner = 0;
    struct error why;
    if (socket_peer_owner(fd, &owner, &why)) {
        if (owner == 0 || owner == geteuid())
            return true;
        fail(&why, EACCES, "it belongs to user %u", owner);
    }
    struct address local, remote;
    if (socket_addresses(fd, &local, &remote))
        log_warning("refused a connection from %s to %s: %s; only root and the server's own user "
                    "are admitted, unless you add --allow 127.0.0.1 (for root's exports, with "
                    "--insecure)",
                    address_text(&remote).text, address_text(&local).text, why.message);
    login_failure_add(likely_protocol(acceptor->uses));
    return false;
}

/* An NVMe host gives up for good on a subsystem that it does not find, but dials again if it cannot
 * connect. A disk that is still opening is no reason to wait: its namespace is inaccessible. */
static bool is_ready(const struct acceptor *acceptor) {
    return acceptor->has_catalog || !(acceptor->uses & USES_OF_NVME);
}

void acceptor_admit_socket(const struct acceptor *acceptor, const struct rdma_choice *builtin,
                           int fd) {
    if ((acceptor->is_private && !is_own_user_or_root(acceptor, fd)) || !is_ready(acceptor) ||
        !send_to_shard(
            &(struct pending_connection){.acceptor = acceptor, .builtin = builtin, .watch.fd = fd}))
        close(fd);
}

void acceptor_admit_pair(void *acceptor, struct queue_pair *pair) {
    if (is_ready(acceptor) &&
        send_to_shard(&(struct pending_connection){.acceptor = acceptor, .pair = pair}))
        return;
    pair->operations->reject(pair, NULL, 0);
    pair->operations->destroy(pair);
}
