/* DH-HMAC-CHAP on one queue, as the controller. The queue's rule has the secrets. */
#pragma once

#include "nvme/target/queue.h"

/* How long a connected queue has to authenticate again, once its host's secret is changed. */
#define NVME_NEW_SECRET_TIMEOUT_NS (60 * SECOND_NS)

/* Whether a host that this rule admits must authenticate on each queue. */
static inline bool nvme_must_authenticate(const struct host_rule *rule) {
    return rule->account.user != NULL;
}

enum nvme_authentication_outcome {
    AUTHENTICATION_GOES_ON,
    AUTHENTICATION_SUCCEEDED,
    AUTHENTICATION_FAILED, /* the queue ends once this command has been answered */
};

/* Authentication Send or Receive, on a queue that is authenticating or connected. `data` has the
 * command's `data_bytes`, and for a Receive is zeroed. Sets the command's `status` if it is not
 * success, and after a failure `refusal`, for the log. */
enum nvme_authentication_outcome nvme_authenticate(struct nvme_command *command, uint8_t *data,
                                                   const char **refusal);

/* The queue's `recheck_account`: see struct host_operations. */
const char *nvme_recheck_account(struct host_connection *host, const struct host_rule *rule);

void nvme_authentication_free(struct nvme_queue *queue); /* harmless if it never began */
