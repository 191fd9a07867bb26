/* The host's side of DH-HMAC-CHAP on one queue. It moves no data and holds no memory, so an
 * exchange may be abandoned at any step. */
#pragma once

#include "base/error.h"
#include "nvme/dhchap.h"
#include "nvme/dhchap_wire.h"

enum { DHCHAP_BUFFER_BYTES = 4096 };

/* The caller sets the first four, and zeroes the rest, for each exchange. */
struct dhchap_host {
    const char *host_nqn, *subsystem_nqn; /* as in Connect */
    const char *secret;
    const char *controller_secret; /* NULL unless the controller must authenticate too */

    enum {
        DHCHAP_HOST_STARTS,
        DHCHAP_HOST_SENT_NEGOTIATE,
        DHCHAP_HOST_AWAITS_CHALLENGE,
        DHCHAP_HOST_SENT_REPLY,
        DHCHAP_HOST_AWAITS_SUCCESS,
        DHCHAP_HOST_SENT_SUCCESS,
        DHCHAP_HOST_SENT_FAILURE,
    } state;
    uint16_t transaction;
    uint8_t hash_bytes;
    uint8_t expected_response[DHCHAP_HASH_BYTES_MAX];
    const char *failure;
};

enum dhchap_action {
    DHCHAP_SEND,    /* Authentication Send, of the buffer's first `length_bytes` */
    DHCHAP_RECEIVE, /* Authentication Receive, into the buffer's first `length_bytes` */
    DHCHAP_SUCCEEDED,
    DHCHAP_FAILED, /* with EACCES in `error`; close the queue */
};

/* Says what to do next. Call it to start, and again each time that the command it asked for has
 * succeeded, always with the same buffer of DHCHAP_BUFFER_BYTES. See dhchap_write_command.
 *
 * A controller may end the connection as soon as it hears of a failure. So if a command fails while
 * `failure` is set, that text is the cause. */
enum dhchap_action dhchap_host_step(struct dhchap_host *host, uint8_t *buffer,
                                    uint32_t *length_bytes, struct error *error);
