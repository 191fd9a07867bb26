#include "client/common/backend.h"

#include <errno.h>
#include <stdio.h>

enum { BACKOFF_DOUBLINGS_MAX = 6 };
#define BACKOFF_FIRST_NS (15 * MILLISECOND_NS)

void client_request_fail(struct client_request *request, const struct error *why) {
    list_remove(&request->node);
    if (request->failure_code)
        return;
    request->failure_code = why->code ? why->code : EIO;
    request->failure_text = strdup(why->message);
}

void backend_notify(const struct backend_setup *setup, const char *event, const char *detail) {
    char text[1280];
    (void)snprintf(text, sizeof text, "%s %s", event, detail);
    setup->handler->notice(setup->owner, text);
}

uint64_t backend_backoff_ns(size_t attempt) {
    return BACKOFF_FIRST_NS << min_size(attempt, BACKOFF_DOUBLINGS_MAX);
}

void backend_blame_path(struct error *error, const struct backend_path *path,
                        const struct error *cause) {
    struct error copy = *cause;
    fail(error, copy.code ? copy.code : ECONNRESET, "%.200s: %.300s", path->url.text, copy.message);
}

void backend_advise_on_silence(struct error *error, const struct backend_path *path,
                               const char *tcp_server) {
    struct error cause = *error;
    if (cause.code == EADDRNOTAVAIL) /* which is a fault at this end */
        return;
    if (path->provider)
        fail(error, cause.code,
             "%.200s; check that this protocol is served there, on the same kind of RDMA as this "
             "end uses, and what the server has logged",
             cause.message);
    else
        fail(error, cause.code, "%.200s; check that %s listens there", cause.message, tcp_server);
}

void backend_copy_field(char *to, size_t capacity_bytes, const uint8_t *field, size_t field_bytes) {
    for (; field_bytes && *field == ' '; field_bytes--)
        field++;
    size_t length_bytes = strnlen((const char *)field, min_size(field_bytes, capacity_bytes - 1));
    while (length_bytes && field[length_bytes - 1] == ' ')
        length_bytes--;
    for (size_t i = 0; i < length_bytes; i++)
        to[i] = (char)(field[i] >= ' ' && field[i] <= '~' ? field[i] : '?');
    to[length_bytes] = '\0';
}

void backend_describe_silence(struct error *error, uint64_t waited_ns) {
    fail(error, ETIMEDOUT, "timed out: the target gave no answer for %.3g s",
         (double)waited_ns / (double)SECOND_NS);
}

void backend_describe_timeout(struct error *error, const struct backend_setup *setup,
                              const char *cause) {
    fail(error, ETIMEDOUT, "gave up after the timeout of %.4g s: %.400s",
         (double)backend_timeout_ns(setup) / (double)SECOND_NS, cause);
}
