#include "server/listeners/metrics_listener.h"

#include "base/log.h"

#include <errno.h>

static bool open_or_retry(struct metrics_listener *listener) {
    struct loop *loop = listener->runtime->control;
    listener->is_open =
        tcp_listener_open(&listener->tcp_listener, loop, &listener->address, &listener->problem);
    if (listener->is_open)
        timer_cancel(loop, &listener->retry);
    else
        timer_start(loop, &listener->retry, RETRY_NS);
    return listener->is_open;
}

static void retry(struct timer *timer) {
    struct metrics_listener *listener = container_of(timer, struct metrics_listener, retry);
    if (open_or_retry(listener))
        log_info("now serving metrics on %s", address_text(&listener->address).text);
}

void metrics_listener_close_unless_at(struct metrics_listener *listener,
                                      const struct address *address) {
    if (!listener->is_wanted || (address && address_same_host(address, &listener->address) &&
                                 address_port(address) == address_port(&listener->address)))
        return;
    tcp_listener_close(&listener->tcp_listener);
    timer_cancel(listener->runtime->control, &listener->retry);
    listener->is_wanted = listener->is_open = false;
}

bool metrics_listener_set(struct metrics_listener *listener, const struct address *address,
                          struct error *error) {
    metrics_listener_close_unless_at(listener, address);
    if (!address || listener->is_wanted)
        return true;
    listener->is_wanted = true;
    listener->address = *address;
    listener->retry.expired = retry;
    if (open_or_retry(listener))
        return true;
    int code = listener->problem.code;
    if (!listener->runtime->retries || (code != EADDRNOTAVAIL && code != EAFNOSUPPORT))
        return fail(error, code == EINVAL ? EIO : code, "metrics: %s", listener->problem.message);
    log_warning("metrics will be retried: %s", listener->problem.message);
    return true;
}

bool metrics_listener_covers(const struct metrics_listener *listener, int fd) {
    struct address local;
    return listener->is_open && socket_local_address(fd, &local) &&
           address_covers(&listener->address, &local);
}
