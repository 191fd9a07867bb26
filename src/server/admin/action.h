/* The commands that change a running server. Each is logged, and they run one at a time. */
#pragma once

#include "server/instance/instance.h"

enum { ACTION_FAILED = 1, ACTION_REFUSED = 2 }; /* the client's exit status */

struct action {
    struct server *server;
    const json_t *request;
    json_t *lines; /* for the client's output */
    int failure_status;
    struct error error;
};

void action_print(struct action *action, const char *format, ...) PRINTF_LIKE(2);

/* change.c */
bool apply_action(struct action *action);

/* Frees earlier editions once nothing points into them, and otherwise tries again later. */
void server_reclaim_generations(struct server *server);

/* harm.c: says who would lose a disk, and fails with EBUSY if anybody would. */
bool apply_check_impact(struct action *action, const struct generation *next);

/* maintenance.c */
bool offline_action(struct action *action);
bool online_action(struct action *action);
bool accept_action(struct action *action);
bool flush_action(struct action *action);
bool disconnect_action(struct action *action);
bool reservations_action(struct action *action);

/* action.c */
void actions_receive(void *context, struct control_request *request); /* `context` is the server */
void actions_run(struct server *server);                      /* until the server is told to stop */
