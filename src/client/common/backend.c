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

void backend_describe_silence(struct error *error, uint64_t waited_ns) {
    fail(error, ETIMEDOUT, "timed out: the target gave no answer for %.3g s",
         (double)waited_ns / (double)SECOND_NS);
}

void backend_describe_timeout(struct error *error, const struct backend_setup *setup,
                              const char *cause) {
    fail(error, ETIMEDOUT, "gave up after the timeout of %.4g s: %.400s",
         (double)backend_timeout_ns(setup) / (double)SECOND_NS, cause);
}
