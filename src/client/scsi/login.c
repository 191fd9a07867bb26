#include "client/scsi/login.h"

#include "iscsi/initiator/connect.h"
#include "srp/initiator/connect.h"

#include <errno.h>
#include <string.h>

enum { MOVES_MAX = 8, CHAP_MD5 = 5 };

struct initiator *login_connect(struct loop *loop, struct login_history *history,
                                const struct initiator_handler *handler, portal_function *found,
                                void *owner, struct error *error) {
    const struct backend_path *path = history->path;
    const struct client_options *options = &path->url.options;
    if (!history->is_following) {
        history->next = history->has_new_home ? history->home : path->address;
        history->has_moved_for_now = false;
        history->moves = 0;
    }
    struct initiator_request request = {
        .loop = loop,
        .provider = path->provider,
        .address = history->next,
        .target_name = path->url.target,
        .handler = handler,
        .owner = owner,
    };
    memcpy(request.port_id, options->port_id, sizeof request.port_id);
    if (path->url.scheme == URL_SRP)
        return srp_initiator_connect(&request, error);
    struct iscsi_initiator_options iscsi = {
        .initiator_name = options->initiator_name,
        .user = options->user,
        .secret = options->secret,
        .target_user = options->target_user,
        .target_secret = options->target_secret,
        .chap_algorithm = history->offers_md5 ? CHAP_MD5 : options->chap_algorithm,
        .header_digest = options->header_digest,
        .data_digest = options->data_digest,
        .found = found,
    };
    return iscsi_initiator_connect(&request, &iscsi, error);
}

void login_give_up(struct initiator *initiator, uint64_t waited_ns) {
    struct error error;
    fail(&error, ETIMEDOUT, "timed out: the target gave no answer for %.3g s",
         (double)waited_ns / (double)SECOND_NS);
    initiator->operations->close(initiator, error.code, error.message);
}

void login_explain(struct error *error, const struct backend_path *path,
                   const struct error *cause) {
    struct error copy = *cause;
    fail(error, copy.code ? copy.code : ECONNRESET, "%.200s: %.300s", path->url.text, copy.message);
}

static bool follow_move(struct login_history *history, const struct initiator *initiator,
                        struct error *error) {
    struct url portal;
    if (++history->moves > MOVES_MAX)
        return fail(error, EREMOTE, "the login was redirected more than %d times, last to %.100s",
                    MOVES_MAX, initiator->new_portal);
    if (!url_parse_portal(&portal, initiator->new_portal))
        return fail(error, EREMOTE, "the target has moved to '%.100s', which is no address",
                    initiator->new_portal);
    if (!address_resolve(&history->next, portal.host, portal.port, error))
        return false;
    history->has_moved_for_now |= initiator->advice == LOGIN_MOVED_FOR_NOW;
    if (!history->has_moved_for_now) {
        history->home = history->next;
        history->has_new_home = true;
    }
    return true;
}

static bool take_advice(struct login_history *history, const struct initiator *initiator,
                        struct error *error) {
    if (!initiator || !initiator->advice || error->code == ECANCELED || error->code == ETIMEDOUT)
        return false;
    if (initiator->advice != LOGIN_TRY_MD5)
        return follow_move(history, initiator, error);
    history->offers_md5 = true;
    return true;
}

bool login_ended(struct login_history *history, const struct initiator *initiator,
                 struct error *error) {
    history->is_following = take_advice(history, initiator, error);
    if (history->is_following)
        return true;
    /* SRP's refusals are no messages, but say their own cure. */
    bool was_heard = initiator && (initiator->messages_received || error->code == EACCES ||
                                   error->code == ENOENT);
    history->offers_md5 &= initiator && initiator->reinstated; /* only if that login worked */
    history->has_new_home &= was_heard; /* the first address may know of a later move */
    struct error cause = *error;
    if (!was_heard && history->moves)
        fail(error, cause.code, "the target has moved to %s, which fails: %.200s",
             address_text(&history->next).text, cause.message);
    else if (!was_heard)
        fail(error, cause.code, "%.200s; check that %s", cause.message,
             history->path->provider
                 ? "this protocol is served there, on the same kind of RDMA as this end uses"
                 : "an iSCSI target listens there");
    login_explain(error, history->path, error);
    return false;
}
