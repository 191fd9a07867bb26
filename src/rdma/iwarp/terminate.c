/* Ends the connection for something that the peer sent, and tells the peer why in a Terminate
 * message (RFC 5040 section 5.4). */
#include "rdma/iwarp/pair.h"

static int code_for(enum terminate_cause cause) {
    switch (cause) {
    case TERMINATE_READ_STAG:
    case TERMINATE_READ_BOUNDS:
    case TERMINATE_ACCESS:
    case TERMINATE_CANNOT_INVALIDATE:
    case TERMINATE_TAGGED_STAG:
    case TERMINATE_TAGGED_BOUNDS:
        return ENDED_BAD_KEY;
    case TERMINATE_NO_BUFFER:
        return ENDED_NO_RECEIVE;
    case TERMINATE_CRC:
        return EBADMSG;
    default:
        return EPROTO;
    }
}

bool iwarp_terminate(struct iwarp_pair *pair, enum terminate_cause cause) {
    /* A payload that was placed under a damaged header may have landed on the data of work that
     * has finished, so that work must not be reported as a success. */
    if (cause == TERMINATE_CRC)
        iwarp_fail_unreported(pair);
    iwarp_send_terminate(pair, cause);
    iwarp_close_socket(pair);
    queued_end(&pair->queued, code_for(cause), "the peer sent %s", terminate_cause_text(cause));
    return false;
}
