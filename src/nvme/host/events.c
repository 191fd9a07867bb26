#include "nvme/host/events.h"

#include <errno.h>

static struct nvme_event_watch *watch_of(struct nvme_request *request) {
    return container_of(request, struct nvme_event_watch, request);
}

/* The controller holds back further events until the log is read, so a change that it made
 * meanwhile is announced by this answer alone. */
static void log_read(struct nvme_request *request) {
    struct nvme_event_watch *watch = watch_of(request);
    nvme_event_watch_start(watch);
    watch->namespaces_changed(watch->owner);
}

static void event_came(struct nvme_request *request) {
    struct nvme_event_watch *watch = watch_of(request);
    if (nvme_request_status(request) != NVME_SUCCESS)
        return;
    if ((uint32_t)request->result == NVME_EVENT_PERSISTENT_ERROR) {
        nvme_host_queue_fail(watch->admin, ECONNRESET, "the controller asked to be reset");
        return;
    }
    if ((uint32_t)request->result != NVME_EVENT_NAMESPACES) {
        nvme_event_watch_start(watch);
        return;
    }
    nvme_request_log(request, NVME_LOG_CHANGED_NAMESPACES, 0, watch->log, sizeof watch->log);
    put_le32(request->entry + NVME_NSID, NVME_ALL_NAMESPACES);
    request->answered = log_read;
    nvme_host_queue_submit(watch->admin, request);
    watch->namespaces_changed(watch->owner);
}

void nvme_event_watch_start(struct nvme_event_watch *watch) {
    nvme_request_prepare(&watch->request, NVME_EVENT_REQUEST, NULL, 0);
    watch->request.answered = event_came;
    nvme_host_queue_submit(watch->admin, &watch->request);
}
