#include "server/entrance.h"

#include "base/log.h"
#include "base/net/socket.h"
#include "base/net/socket_owner.h"
#include "rdma/iwarp/iwarp.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* How long a connection to an iSCSI port may wait before it sends its first byte. */
#define FIRST_BYTE_NS (10 * SECOND_NS)

/* Enough for one more connection, and for the threads and buffers that the others may yet need. */
#define SPARE_MEMORY_BYTES (128 * MIB)

/* A connection whose protocol has not taken it yet. It is a peer only while it is awaited. */
struct newcomer {
    struct arrival arrival;
    const struct entrance *entrance;
    const struct rdma_choice *builtin;
    struct queue_pair *pair;
    struct address local, remote;
    struct watch watch;
    struct timer deadline;
    struct deferred dismissal;
    struct peer peer;
};

/* The built-in iWARP reports a pair on the shard that adopted its socket, which is this thread's.
 */
static _Thread_local struct shard *this_shard;

static void serve_pair(void *context, struct queue_pair *pair) {
    const struct entrance *entrance = context;
    if (entrance->uses == USE_SRP)
        srp_serve_queue_pair(entrance->services->srp, this_shard, pair);
    else if (entrance->uses == USE_NFS_RDMA)
        rpc_serve_queue_pair(nfs_server_service(entrance->services->nfs), this_shard, pair);
    else
        iscsi_serve_queue_pair(entrance->services->iscsi, this_shard, pair);
}

static void serve_socket(const struct newcomer *newcomer, bool speaks_mpa) {
    const struct entrance *entrance = newcomer->entrance;
    int fd = newcomer->watch.fd;
    if (entrance->uses == USE_NFS_TCP) {
        rpc_serve_socket(nfs_server_service(entrance->services->nfs), this_shard, fd,
                         &newcomer->local, &newcomer->remote);
    } else if (!speaks_mpa) {
        iscsi_serve_socket(entrance->services->iscsi, this_shard, fd, &newcomer->local,
                           &newcomer->remote);
    } else if (newcomer->builtin) {
        rdma_adopt_socket(newcomer->builtin, this_shard, fd, serve_pair, (void *)entrance);
    } else {
        log_warning("refused a connection from %s: it speaks iWARP, which %s does not serve",
                    address_text(&newcomer->remote).text, address_text(&newcomer->local).text);
        close(fd);
    }
}

static void stop_waiting(struct newcomer *newcomer) {
    loop_unwatch(this_shard->loop, &newcomer->watch);
    timer_cancel(this_shard->loop, &newcomer->deadline);
}

static void forget(struct newcomer *newcomer) {
    shard_remove_peer(this_shard, &newcomer->peer);
    free(newcomer);
}

static void dismiss(struct deferred *dismissal) {
    struct newcomer *newcomer = container_of(dismissal, struct newcomer, dismissal);
    close(newcomer->watch.fd);
    forget(newcomer);
}

static void close_newcomer(struct peer *peer, const char *reason UNUSED) {
    struct newcomer *newcomer = container_of(peer, struct newcomer, peer);
    stop_waiting(newcomer);
    loop_defer(this_shard->loop, &newcomer->dismissal);
}

static void give_up(struct timer *deadline) {
    struct newcomer *newcomer = container_of(deadline, struct newcomer, deadline);
    log_warning("dropped a connection from %s: it sent nothing for %u seconds",
                address_text(&newcomer->remote).text, (unsigned)(FIRST_BYTE_NS / SECOND_NS));
    close_newcomer(&newcomer->peer, NULL);
}

static void peek(struct watch *watch, uint32_t events UNUSED) {
    struct newcomer *newcomer = container_of(watch, struct newcomer, watch);
    uint8_t first_byte;
    ssize_t length_bytes = recv(watch->fd, &first_byte, 1, MSG_PEEK);
    if (length_bytes > 0) {
        stop_waiting(newcomer);
        serve_socket(newcomer, iwarp_is_mpa(&first_byte, 1));
        forget(newcomer);
    } else if (length_bytes == 0 || (errno != EAGAIN && errno != EINTR)) {
        close_newcomer(&newcomer->peer, NULL);
    }
}

static void await_first_byte(struct newcomer *newcomer) {
    newcomer->watch.ready = peek;
    newcomer->deadline.expired = give_up;
    newcomer->dismissal.run = dismiss;
    newcomer->peer.close = close_newcomer;
    shard_add_peer(this_shard, &newcomer->peer);
    timer_start(this_shard->loop, &newcomer->deadline, FIRST_BYTE_NS);
    if (!loop_watch(this_shard->loop, &newcomer->watch, EPOLLIN))
        close_newcomer(&newcomer->peer, NULL);
}

static void arrive(struct arrival *arrival) {
    struct newcomer *newcomer = container_of(arrival, struct newcomer, arrival);
    unsigned uses = newcomer->entrance->uses;
    this_shard = arrival->shard;
    if (newcomer->pair) {
        serve_pair((void *)newcomer->entrance, newcomer->pair);
    } else if (!socket_addresses(newcomer->watch.fd, &newcomer->local, &newcomer->remote)) {
        close(newcomer->watch.fd); /* it has gone already */
    } else if (uses & USE_ISCSI) {
        await_first_byte(newcomer);
        return;
    } else {
        serve_socket(newcomer, uses != USE_NFS_TCP);
    }
    free(newcomer);
}

/* No page is touched, so this meets only `ulimit -v` and a kernel that does not overcommit. */
static bool has_spare_memory(void) {
    void *trial = mmap(NULL, SPARE_MEMORY_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial != MAP_FAILED && munmap(trial, SPARE_MEMORY_BYTES) == 0;
}

static bool send_to_shard(const struct newcomer *model) {
    const struct services *services = model->entrance->services;
    struct newcomer *newcomer = has_spare_memory() ? malloc(sizeof *newcomer) : NULL;
    if (!newcomer) {
        log_warning("refused a connection: there is not enough memory; add some, or raise the "
                    "limit (ulimit -v, LimitAS)");
        return false;
    }
    *newcomer = *model;
    newcomer->arrival.arrived = arrive;
    disks_check_soon(services->disks);
    crew_assign(services->crew, &newcomer->arrival);
    return true;
}

static bool is_own_user_or_root(int fd) {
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
    return false;
}

void entrance_admit_socket(const struct entrance *entrance, const struct rdma_choice *builtin,
                           int fd) {
    if ((entrance->is_private && !is_own_user_or_root(fd)) ||
        !send_to_shard(
            &(struct newcomer){.entrance = entrance, .builtin = builtin, .watch.fd = fd}))
        close(fd);
}

void entrance_admit_pair(void *entrance, struct queue_pair *pair) {
    if (send_to_shard(&(struct newcomer){.entrance = entrance, .pair = pair}))
        return;
    pair->operations->reject(pair, NULL, 0);
    pair->operations->destroy(pair);
}
