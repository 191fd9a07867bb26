/* The iSCSI initiator: over TCP, or over iSER when the request has a provider. */
#pragma once

#include "scsi/initiator.h"

/* Text is empty when unset, and lasts as long as the initiator. */
struct iscsi_initiator_options {
    const char *initiator_name;
    const char *user, *secret;
    const char *target_user, *target_secret; /* for mutual CHAP */
    unsigned chap_algorithm;                 /* the one CHAP_A to offer, or 0 for all */
    bool header_digest, data_digest;         /* if set, required; not for iSER */

    /* Set for a discovery session, which takes no commands. Called before `ready` for each portal
     * of each target. `portal` is "HOST:PORT", or NULL for the one that was asked. */
    void (*found)(void *owner, const char *target_name, const char *portal);
};

struct initiator *iscsi_initiator_connect(const struct initiator_request *request,
                                          const struct iscsi_initiator_options *options,
                                          struct error *error);
