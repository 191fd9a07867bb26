#include "client/scsi/login.h"

#include "iscsi/chap.h"
#include "iscsi/initiator/connect.h"
#include "srp/initiator/connect.h"

#include <errno.h>
#include <string.h>

enum { REDIRECTS_MAX = 8 };

struct initiator *login_connect(struct loop *loop, struct login_history *history,
                                const struct initiator_handler *handler, portal_function *found,
                                void *owner, struct error *error) {
    const struct backend_path *path = history->path;
    const struct client_options *options = &path->url.options;
    if (!history->is_retrying) {
        history->next = history->has_new_home ? history->home : path->address;
        history->has_moved_temporarily = false;
        history->redirect_count = 0;
    }
    struct initiator_request request = {
        .loop = loop,
        .provider = path->provider,
        .address = history->next,
        .origin = options->origin,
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

void login_time_out(struct initiator *initiator, uint64_t waited_ns) {
    struct error error;
    backend_describe_silence(&error, waited_ns);
    initiator->operations->close(initiator, error.code, error.message);
}

static bool follow_redirect(struct login_history *history, const struct initiator *initiator,
                            struct error *error) {
    struct url portal;
    if (++history->redirect_count > REDIRECTS_MAX)
        return fail(error, EREMOTE, "the login was redirected more than %d times, last to %.100s",
                    REDIRECTS_MAX, initiator->new_portal);
    if (!url_parse_portal(&portal, initiator->new_portal))
        return fail(error, EREMOTE, "the target has moved to '%.100s', which is no address",
                    initiator->new_portal);
    if (!address_resolve(&history->next, portal.host, portal.port, error))
        return false;
    history->has_moved_temporarily |= initiator->advice == LOGIN_MOVED_FOR_NOW;
    if (!history->has_moved_temporarily) {
        history->home = history->next;
        history->has_new_home = true;
    }
    return true;
}

static bool apply_advice(struct login_history *history, const struct initiator *initiator,
                         struct error *error) {
    if (!initiator || !initiator->advice || error->code == ECANCELED || error->code == ETIMEDOUT)
        return false;
    if (initiator->advice != LOGIN_TRY_MD5)
        return follow_redirect(history, initiator, error);
    history->offers_md5 = true;
    return true;
}

bool login_ended(struct login_history *history, const struct initiator *initiator,
                 struct error *error) {
    history->is_retrying = apply_advice(history, initiator, error);
    if (history->is_retrying)
        return true;
    /* An SRP login is refused while connecting, so that refusal is not counted as a message. */
    bool has_replied = initiator && (initiator->messages_received || error->code == EACCES ||
                                     error->code == ENOENT);
    /* MD5 is offered alone next time only if this login has succeeded with it. */
    history->offers_md5 &= initiator && initiator->reinstated;
    /* If the new address is silent, the URL's own may know of a later move. */
    history->has_new_home &= has_replied;
    struct error cause = *error;
    if (!has_replied && history->redirect_count)
        fail(error, cause.code, "the target has moved to %s, which fails: %.200s",
             address_text(&history->next).text, cause.message);
    else if (!has_replied)
        backend_advise_on_silence(error, history->path, "an iSCSI target");
    backend_blame_path(error, history->path, error);
    return false;
}
