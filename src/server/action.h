/* The commands that change a running server. Each is logged, and they run one at a time. */
#pragma once

#include "server/running.h"

enum { ACTION_FAILED = 1, ACTION_REFUSED = 2 }; /* the client's exit status */

struct action {
    struct server *server;
    const json_t *request;
    json_t *lines; /* for the client's output */
    int failure_status;
    struct error error;
};

void action_say(struct action *action, const char *format, ...) PRINTF_LIKE(2);

/* change.c */
bool apply_action(struct action *action);

/* Frees earlier editions once nothing points into them, and otherwise tries again later. */
void reclaim_editions(struct server *server);

/* harm.c: says who would lose a disk, and fails with EBUSY if anybody would. */
bool change_is_harmless(struct action *action, const struct edition *next);

/* maintenance.c */
bool offline_action(struct action *action);
bool online_action(struct action *action);
bool accept_action(struct action *action);
bool flush_action(struct action *action);
bool disconnect_action(struct action *action);
bool reservations_action(struct action *action);

/* action.c */
void actions_receive(void *context, struct request *request); /* `context` is the server */
void actions_run(struct server *server);                      /* until the server is told to stop */
