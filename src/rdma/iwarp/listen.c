/* Waits for the MPA request of each accepted socket. Not a byte beyond the request is read, so that
 * the new pair can move to another thread. */
#include "base/log.h"
#include "base/memory/budget.h"
#include "base/net/socket.h"
#include "rdma/iwarp/pair.h"
#include "rdma/strict/strict.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct mpa_recipient {
    struct provider *provider, *wrapper;
    struct loop *loop;
    incoming_function *incoming;
    void *context;
};

struct mpa_handshake {
    struct mpa_recipient recipient;
    struct shard *shard; /* or NULL, and `peer.node` is on a listener's list */
    struct peer peer;
    struct memory_account account;
    struct watch watch;
    struct timer deadline;
    size_t received_bytes, wanted_bytes;
    uint8_t bytes[MPA_FRAME_BYTES_MAX];
};

struct iwarp_listener {
    struct provider_listener listener;
    struct mpa_recipient recipient;
    struct tcp_listener tcp_listener;
    struct list handshakes;
};

bool iwarp_is_mpa(const uint8_t *first_bytes, size_t length_bytes) {
    static const char start[] = "MPA ID Req Frame";
    return length_bytes && !memcmp(first_bytes, start, min_size(length_bytes, sizeof start - 1));
}

static void release(struct mpa_handshake *handshake) {
    loop_unwatch(handshake->recipient.loop, &handshake->watch);
    timer_cancel(handshake->recipient.loop, &handshake->deadline);
    if (handshake->watch.fd >= 0)
        close(handshake->watch.fd);
    memory_close(&handshake->account);
    if (handshake->shard)
        shard_remove_peer(handshake->shard, &handshake->peer);
    else
        list_remove(&handshake->peer.node);
    free(handshake);
}

static void refuse(struct mpa_handshake *handshake, const char *reason) {
    struct address local, remote;
    if (socket_addresses(handshake->watch.fd, &local, &remote))
        log_warning("refused an iWARP connection from %s: %s", address_text(&remote).text, reason);
    release(handshake);
}

static void deadline_passed(struct timer *timer) {
    struct mpa_handshake *handshake = container_of(timer, struct mpa_handshake, deadline);
    if (handshake->watch.registered)
        refuse(handshake, "its MPA request did not come in time");
    else
        release(handshake);
}

static void close_peer(struct peer *peer, UNUSED const char *reason) {
    struct mpa_handshake *handshake = container_of(peer, struct mpa_handshake, peer);
    loop_unwatch(handshake->recipient.loop, &handshake->watch);
    timer_start(handshake->recipient.loop, &handshake->deadline, 0);
}

static void take_request(struct mpa_handshake *handshake) {
    struct mpa_recipient recipient = handshake->recipient;
    struct mpa_frame request = mpa_decode(handshake->bytes);
    int fd = handshake->watch.fd;
    if (request.wants_markers || !request.revision) {
        struct mpa_frame reply = {.is_reply = true, .rejects = true, .revision = 1};
        send(fd, handshake->bytes, mpa_encode(handshake->bytes, &reply), MSG_NOSIGNAL);
        refuse(handshake, request.revision ? "it needs MPA markers" : "it speaks MPA revision 0");
        return;
    }
    loop_unwatch(recipient.loop, &handshake->watch);
    handshake->watch.fd = -1;
    struct queue_pair *pair = iwarp_create_incoming(recipient.provider, fd, &request);
    release(handshake);
    if (pair && recipient.wrapper)
        pair = strict_wrap_incoming(recipient.wrapper, pair);
    if (pair)
        recipient.incoming(recipient.context, pair);
}

static void read_request(struct watch *watch, UNUSED uint32_t events) {
    struct mpa_handshake *handshake = container_of(watch, struct mpa_handshake, watch);
    while (handshake->received_bytes < handshake->wanted_bytes) {
        ssize_t result = recv(watch->fd, handshake->bytes + handshake->received_bytes,
                              handshake->wanted_bytes - handshake->received_bytes, MSG_DONTWAIT);
        if (result <= 0) {
            if (result == 0 || (errno != EAGAIN && errno != EINTR))
                release(handshake);
            return;
        }
        handshake->received_bytes += (size_t)result;
        if (handshake->received_bytes == MPA_HEADER_BYTES)
            handshake->wanted_bytes = mpa_frame_bytes(handshake->bytes, false);
    }
    if (handshake->wanted_bytes)
        take_request(handshake);
    else
        refuse(handshake, "it sent no valid MPA request");
}

static struct mpa_handshake *await_request(const struct mpa_recipient *recipient, int fd) {
    struct mpa_handshake *handshake = malloc(sizeof *handshake);
    if (handshake) {
        *handshake = (struct mpa_handshake){
            .recipient = *recipient,
            .peer.close = close_peer,
            .watch = {.ready = read_request, .fd = fd},
            .deadline.expired = deadline_passed,
            .wanted_bytes = MPA_HEADER_BYTES,
        };
        if (loop_watch(recipient->loop, &handshake->watch, EPOLLIN)) {
            timer_start(recipient->loop, &handshake->deadline, IWARP_HANDSHAKE_NS);
            return handshake;
        }
    }
    free(handshake);
    close(fd);
    return NULL;
}

void iwarp_adopt_socket(struct provider *provider, struct provider *wrapper, struct shard *shard,
                        int fd, incoming_function *incoming, void *context) {
    struct mpa_handshake *handshake = await_request(
        &(struct mpa_recipient){provider, wrapper, shard->loop, incoming, context}, fd);
    if (!handshake)
        return;
    handshake->shard = shard;
    shard_add_peer(shard, &handshake->peer);
    struct address local, remote;
    struct error error;
    if (!socket_addresses(fd, &local, &remote))
        release(handshake);
    else if (!memory_open(&handshake->account, shard, &handshake->peer, &remote, 1,
                          sizeof *handshake, &error))
        refuse(handshake, error.message);
}

static void accepted(struct tcp_listener *tcp_listener, int fd) {
    struct iwarp_listener *listener =
        container_of(tcp_listener, struct iwarp_listener, tcp_listener);
    struct mpa_handshake *handshake = await_request(&listener->recipient, fd);
    if (handshake)
        list_append(&listener->handshakes, &handshake->peer.node);
}

static void close_listener(struct provider_listener *base) {
    struct iwarp_listener *listener = container_of(base, struct iwarp_listener, listener);
    tcp_listener_close(&listener->tcp_listener);
    list_each (node, &listener->handshakes)
        release(container_of(node, struct mpa_handshake, peer.node));
    free(listener);
}

struct provider_listener *iwarp_listen(struct provider *provider, struct loop *loop,
                                       const struct address *address, incoming_function *incoming,
                                       void *context, struct error *error) {
    struct iwarp_listener *listener = calloc(1, sizeof *listener);
    if (!listener) {
        fail_errno(error, "cannot listen on %s", address_text(address).text);
        return NULL;
    }
    listener->recipient = (struct mpa_recipient){provider, NULL, loop, incoming, context};
    listener->tcp_listener.accepted = accepted;
    list_init(&listener->handshakes);
    if (!tcp_listener_open(&listener->tcp_listener, loop, address, error)) {
        free(listener);
        return NULL;
    }
    listener->listener = (struct provider_listener){.close = close_listener,
                                                    .address = listener->tcp_listener.address};
    return &listener->listener;
}
