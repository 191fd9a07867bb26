/* `disk freeze` and `disk clone`. Each starts as an action, pins its disk, keeps its request, and
 * goes on beside the other actions. */
#pragma once

#include "server/admin/control.h"
#include "server/instance/action.h"

action_function freeze_action, clone_action;

/* Ends a freeze. It is not an action, so that a slow one cannot keep the disk frozen. */
void freeze_thaw(struct server *server, struct control_request *request);

/* ---- source.c: what the two share ---- */

/* How often each calls backup_may_go_on. */
#define BACKUP_CHECK_NS (50 * MILLISECOND_NS)

struct backup_source {
    struct server *server;
    struct control_request *request;
    struct disk *disk;
    struct store *store;
};

/* Pins the disk that the request names, and keeps the request. */
bool backup_begin(struct backup_source *source, struct action *action, const char *pinned_for);

/* Fails if the client has gone, the server is stopping, or the disk can no longer be held. */
bool backup_may_go_on(const struct backup_source *source, struct error *error);

void backup_refuse(struct control_request *request, const struct error *error);
