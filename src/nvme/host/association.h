/* A host's association with one controller: an admin queue, and at most one I/O queue. It only
 * carries commands. Its owner does the splitting, retries, timeouts and failover.
 *
 * No callback runs from inside a function here, and every callback may call any of them but
 * nvme_association_destroy.
 */
#pragma once

#include "nvme/host/events.h"
#include "nvme/host/keep_alive.h"
#include "nvme/host/login.h"

struct nvme_association_handler {
    void (*ready)(void *owner);
    void (*namespaces_changed)(void *owner); /* only with an I/O queue */
    /* Once, last of all, after the end of every request. Codes: EACCES for a refused host, ENOENT
     * for an unknown subsystem, and EPROTO for a malformed reply. */
    void (*closed)(void *owner, const struct error *error);
};

struct nvme_association_setup {
    struct nvme_route route;
    struct nvme_credentials credentials;
    bool has_io_queue;
    const struct nvme_association_handler *handler;
    void *owner;
};

struct nvme_association {
    struct nvme_association_setup setup;
    struct nvme_host_queue *admin, *io; /* admin commands may be submitted from `ready` on */

    /* From `ready` on. */
    uint16_t controller_id;
    uint8_t identity[NVME_IDENTIFY_BYTES]; /* Identify Controller */
    uint32_t page_bytes;                   /* the unit of the controller's limits */
    uint32_t transfer_bytes_max;           /* of an I/O command */
    /* For how long after the association has ended the controller may still carry out commands. */
    uint64_t quiesce_ns;

    struct nvme_login login;
    struct nvme_keep_alive keep_alive;
    struct nvme_event_watch events;
    struct nvme_request request; /* of the steps before `ready` */
    size_t step;
    uint64_t capabilities;
    struct timer poll;
    bool has_error;
    struct error error;
};

struct nvme_association *nvme_associate(const struct nvme_association_setup *setup,
                                        struct error *error);

static inline void nvme_association_submit(struct nvme_association *association,
                                           struct nvme_request *request) {
    nvme_keep_alive_guard(&association->keep_alive);
    nvme_host_queue_submit(association->io, request);
}

static inline uint64_t nvme_association_messages(const struct nvme_association *association) {
    return association->admin->messages_received +
           (association->io ? association->io->messages_received : 0);
}

/* A limit that the controller gives as a power of two of its pages, or as 0 if it has none. */
static inline uint64_t nvme_association_limit_bytes(const struct nvme_association *association,
                                                    uint8_t exponent) {
    return exponent && exponent < 32 ? (uint64_t)association->page_bytes << exponent : UINT64_MAX;
}

/* Does not wait for the target. It may repeat, and the first reason stands, whose code is 0 for an
 * orderly end. The controller is not shut down first, because that would flush every namespace. */
void nvme_association_close(struct nvme_association *association, const struct error *why);

void nvme_association_destroy(struct nvme_association *association); /* from `closed` or later */
