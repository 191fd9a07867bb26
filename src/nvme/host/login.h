/* Sends Connect on one queue, and authenticates it. A failure ends the queue. */
#pragma once

#include "nvme/dhchap_host.h"
#include "nvme/host/queue.h"

/* The text lasts as long as the association. */
struct nvme_credentials {
    const char *subsystem_nqn, *host_nqn;
    uint8_t host_id[NVME_HOST_ID_BYTES];
    const char *secret, *controller_secret; /* each is NULL if there is none */
    uint32_t keep_alive_ms;                 /* 0 for a discovery controller */
};

struct nvme_login {
    /* The owner sets these two. */
    const struct nvme_credentials *credentials;
    void (*succeeded)(struct nvme_login *login);

    struct nvme_host_queue *queue;
    uint16_t controller_id; /* once the admin queue has logged in */
    bool is_authenticating;
    struct nvme_request request;
    struct dhchap_host dhchap;
    uint8_t data[DHCHAP_BUFFER_BYTES];
};

static inline bool nvme_is_discovery(const struct nvme_credentials *credentials) {
    return strcmp(credentials->subsystem_nqn, NVME_DISCOVERY_NQN) == 0;
}

void nvme_login_start(struct nvme_login *login, struct nvme_host_queue *queue);

/* Replaces the reason for which the queue ended, if it was authentication. */
void nvme_login_explain(const struct nvme_login *login, struct error *error);
