/* An action is a command that changes a running server. Each is logged, and they run one at a time.
 */
#pragma once

#include "base/json.h"
#include "server/instance/instance.h"

enum { ACTION_FAILED = 1, ACTION_REFUSED = 2 }; /* the client's exit status */

struct action {
    struct server *server;
    const json_t *request;
    struct control_request *origin; /* NULL for SIGHUP */
    json_t *lines;                  /* for the client's output */
    json_t *result;                 /* of a command that lists something, or NULL */
    int failure_status;
    struct error error;
};

typedef bool action_function(struct action *action);

/* Adds a line to the client's output. */
void action_print(struct action *action, const char *format, ...) PRINTF_LIKE(2);
