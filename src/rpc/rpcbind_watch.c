/* There are three kinds of event. rpcbind and statd each make a file in /run when they start. A
 * connection ends when rpcbind does, even if systemd keeps its socket. And the kernel's lockd
 * replaces NLM's entries at the first NFS version 3 mount, and removes them after the last. */
#include "rpc/rpcbind_watch.h"

#include "base/log.h"
#include "rpc/rpcbind.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

/* Each event comes a little before the change that it stands for, so the owner looks several
 * times. */
static const uint64_t delays_ns[] = {0, 200 * MILLISECOND_NS, SECOND_NS, 4 * SECOND_NS};

static void call_owner(struct timer *timer) {
    struct rpcbind_watch *watch = container_of(timer, struct rpcbind_watch, timer);
    if (++watch->call_count < array_length(delays_ns))
        timer_start(watch->loop, timer, delays_ns[watch->call_count]);
    watch->changed(watch);
}

static void start_calls(struct rpcbind_watch *watch, unsigned first) {
    watch->call_count = first;
    timer_start(watch->loop, &watch->timer, delays_ns[first]);
}

static void files_changed(struct watch *files, uint32_t events UNUSED) {
    _Alignas(struct inotify_event) char buffer[4096];
    ssize_t length_bytes = read(files->fd, buffer, sizeof buffer);
    for (ssize_t offset_bytes = 0; offset_bytes < length_bytes;) {
        const struct inotify_event *event = (const void *)(buffer + offset_bytes);
        if (!event->len || strcmp(event->name, "rpcbind.sock") == 0 ||
            strcmp(event->name, "rpc.statd.pid") == 0)
            start_calls(container_of(files, struct rpcbind_watch, files), 0);
        offset_bytes += (ssize_t)(sizeof *event + event->len);
    }
}

static void mounts_changed(struct watch *mounts, uint32_t events UNUSED) {
    start_calls(container_of(mounts, struct rpcbind_watch, mounts), 0);
}

static void close_watch(struct loop *loop, struct watch *watch) {
    if (watch->fd < 0)
        return;
    loop_unwatch(loop, watch);
    close(watch->fd);
    watch->fd = -1;
}

static void connection_changed(struct watch *connection, uint32_t events UNUSED) {
    struct rpcbind_watch *watch = container_of(connection, struct rpcbind_watch, connection);
    close_watch(watch->loop, connection);
    start_calls(watch, 1);
}

void rpcbind_watch_connection(struct rpcbind_watch *watch, int fd) {
    close_watch(watch->loop, &watch->connection);
    watch->connection.fd = fd;
    if (fd >= 0)
        loop_watch(watch->loop, &watch->connection, EPOLLIN);
}

void rpcbind_watch_start(struct rpcbind_watch *watch, struct loop *loop) {
    watch->loop = loop;
    watch->timer.expired = call_owner;
    watch->connection = (struct watch){.ready = connection_changed, .fd = -1};
    watch->files = (struct watch){files_changed, .fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
    if (watch->files.fd < 0 || inotify_add_watch(watch->files.fd, "/run", IN_CREATE) < 0 ||
        !loop_watch(loop, &watch->files, EPOLLIN))
        log_warning("cannot watch /run (%s); if rpcbind starts later, " RPCBIND_REGISTER_CURE,
                    errno_text(errno));
    watch->mounts =
        (struct watch){mounts_changed, .fd = open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC)};
    if (watch->mounts.fd < 0 || !loop_watch(loop, &watch->mounts, EPOLLPRI))
        log_warning("cannot watch the mounts (%s); after this machine mounts NFS version "
                    "3, " RPCBIND_REGISTER_CURE,
                    errno_text(errno));
}

void rpcbind_watch_stop(struct rpcbind_watch *watch) {
    timer_cancel(watch->loop, &watch->timer);
    close_watch(watch->loop, &watch->files);
    close_watch(watch->loop, &watch->mounts);
    close_watch(watch->loop, &watch->connection);
}
