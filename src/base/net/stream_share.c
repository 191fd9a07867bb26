#include "base/net/stream_share.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>

/* It came with Linux 5.15. An older kernel refuses it, and a socket then keeps its last size. */
#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#endif

#define COPIES_BYTES_MAX (4 * MIB)
#define SOCKET_BYTES_MIN (64 * KIB) /* each way; less would not hold one segment on loopback */
/* A socket is given at most 1 MiB that it has not sent, and is read as data arrives, so with this
 * share Linux may size its buffers. A size that is set cannot exceed `net.core.wmem_max`. */
#define AUTOTUNED_BYTES_MIN (2 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t stream_count, all_copies_bytes = SIZE_MAX, all_sockets_bytes = SIZE_MAX;
static _Atomic size_t copies_share_bytes = COPIES_BYTES_MAX;
static _Atomic size_t socket_share_bytes; /* each way, or 0 where the kernel decides */

/* A socket's share is a power of two, so that it seldom changes. */
static void divide(void) {
    size_t count = max_size(stream_count, 1);
    size_t socket_bytes = max_size(all_sockets_bytes / count / 2, SOCKET_BYTES_MIN);
    copies_share_bytes =
        min_size(max_size(all_copies_bytes / count, STREAM_SHARE_BYTES_MIN), COPIES_BYTES_MAX);
    socket_share_bytes =
        socket_bytes >= AUTOTUNED_BYTES_MIN ? 0 : (size_t)1 << (63 - __builtin_clzll(socket_bytes));
}

void streams_limit_memory(size_t copies_bytes, size_t sockets_bytes) {
    pthread_mutex_lock(&lock);
    all_copies_bytes = copies_bytes;
    all_sockets_bytes = sockets_bytes;
    divide();
    pthread_mutex_unlock(&lock);
}

void stream_share_join(void) {
    pthread_mutex_lock(&lock);
    stream_count++;
    divide();
    pthread_mutex_unlock(&lock);
}

void stream_share_leave(void) {
    pthread_mutex_lock(&lock);
    stream_count--;
    divide();
    pthread_mutex_unlock(&lock);
}

size_t stream_share_copies_bytes(void) {
    return atomic_load_explicit(&copies_share_bytes, memory_order_relaxed);
}

/* Linux doubles the size that it is given, and stops tuning that buffer until it is unlocked. */
void stream_share_fit_socket(int fd, size_t *applied_bytes) {
    size_t share_bytes = atomic_load_explicit(&socket_share_bytes, memory_order_relaxed);
    if (share_bytes == *applied_bytes)
        return;
    *applied_bytes = share_bytes;
    int half_bytes = (int)(share_bytes / 2);
    if (share_bytes) {
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &half_bytes, sizeof half_bytes);
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &half_bytes, sizeof half_bytes);
    } else {
        setsockopt(fd, SOL_SOCKET, SO_BUF_LOCK, &(int){0}, sizeof(int));
    }
}
