/* Keeps one Asynchronous Event Request at a controller, to hear of changes to its namespaces. */
#pragma once

#include "nvme/host/queue.h"

enum { NVME_CHANGED_LOG_BYTES = 4096 };

struct nvme_event_watch {
    /* The owner sets these three. */
    struct nvme_host_queue *admin;
    void (*namespaces_changed)(void *owner);
    void *owner;

    struct nvme_request request;
    uint8_t log[NVME_CHANGED_LOG_BYTES];
};

/* After the event has been enabled. It holds one of the admin queue's slots from then on. */
void nvme_event_watch_start(struct nvme_event_watch *watch);
