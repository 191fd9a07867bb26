/* Logs in along one path, with whichever initiator its scheme needs, and follows redirections. */
#pragma once

#include "client/common/backend.h"
#include "scsi/initiator.h"

typedef void portal_function(void *owner, const char *target_name, const char *portal);

/* What earlier logins on a path have shown. It is zeroed at first, except for `path`. */
struct login_history {
    const struct backend_path *path;
    struct address home; /* with `has_new_home`, where the target has moved permanently */
    struct address next; /* where the login in progress goes, or its repetition will */
    bool has_new_home;
    bool is_retrying; /* the next login repeats the last one, as the target has advised */
    bool has_moved_temporarily, offers_md5;
    unsigned redirect_count;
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
void login_time_out(struct initiator *initiator, uint64_t waited_ns);
