/* Logs in along one path, with whichever initiator its scheme needs. */
#pragma once

#include "client/common/backend.h"
#include "scsi/initiator.h"

typedef void portal_function(void *owner, const char *target_name, const char *portal);

/* What earlier logins on a path have taught. Zeroed at first, but for `path`. */
struct login_history {
    const struct backend_path *path;
    struct address home, next; /* where a login starts, and where the one after a move goes */
    bool has_new_home, is_following, has_moved_for_now, offers_md5;
    unsigned moves;
};

/* `found` is NULL, except for an iSCSI discovery session. */
struct initiator *login_connect(struct loop *loop, struct login_history *history,
                                const struct initiator_handler *handler, portal_function *found,
                                void *owner, struct error *error);

/* For each connection that has closed, or with NULL for one that could not start. True if the login
 * should be repeated at once, at another address or with another hash. Otherwise `error`, which
 * holds why the connection ended, is reworded for the user. */
bool login_ended(struct login_history *history, const struct initiator *initiator,
                 struct error *error);

/* Ends a connection whose target has been silent for `waited_ns`. */
void login_give_up(struct initiator *initiator, uint64_t waited_ns);

/* Puts the URL before a cause. */
void login_explain(struct error *error, const struct backend_path *path, const struct error *cause);

#define LOGOUT_WAIT_NS (2 * SECOND_NS)
