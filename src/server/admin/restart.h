/* `penstock restart`, up to the point from which it cannot be refused. server/replacement.h goes on
 * from there. */
#pragma once

#include "server/admin/action.h"

/* If it succeeds, the server's `successor` is set, and the new program answers the request. */
bool restart_action(struct action *action);

/* restart_check.c: has the program at `path` say whether it could take over. */
bool restart_check_program(struct action *action, const char *path);

/* restart_risks.c */

/* Fails if a restart would cut some work short or, unless it is forced, lose something. The last
 * check follows restart_check_stores, and lists what a forced restart loses. */
bool restart_check_losses(struct action *action, bool is_last);

/* Flushes the disks and exports while they are still served, which shortens the hosts' pause. Fails
 * if a disk or an export does not answer, since no program can replace one that waits for it. */
bool restart_check_stores(struct action *action);

static inline bool restart_is_forced(const struct action *action) {
    return json_is_true(json_object_get(action->request, "force"));
}
