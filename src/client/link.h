/* Logs in along one path, with whichever initiator its scheme needs. */
#pragma once

#include "client/backend.h"
#include "scsi/initiator.h"

typedef void portal_function(void *owner, const char *target_name, const char *portal);

/* What earlier logins on a path have taught. Zeroed at first, but for `path`. */
struct link_history {
    const struct backend_path *path;
    struct address home, next; /* where a login starts, and where the one after a move goes */
    bool has_new_home, is_following, has_moved_for_now, offers_md5;
    unsigned moves;
};

/* `found` is NULL, except for an iSCSI discovery session. */
struct initiator *link_connect(struct loop *loop, struct link_history *history,
                               const struct initiator_handler *handler, portal_function *found,
                               void *owner, struct error *error);

/* For each connection that has closed, or with NULL for one that could not start. True if the login
 * should be repeated at once, at another address or with another hash. Otherwise `error`, which
 * holds why the connection ended, is reworded for the user. */
bool link_ended(struct link_history *history, const struct initiator *initiator,
                struct error *error);

/* Ends a connection whose target has been silent for `waited_ns`. */
void link_give_up(struct initiator *initiator, uint64_t waited_ns);

/* Puts the URL before a cause. */
void link_explain(struct error *error, const struct backend_path *path, const struct error *cause);

#define LINK_LOGOUT_NS (2 * SECOND_NS)
