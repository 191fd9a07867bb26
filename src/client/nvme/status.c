#include "client/nvme/status.h"

#include <errno.h>

enum { EXACT = NVME_STATUS_MASK, ANY_CODE = NVME_STATUS_TYPE_MASK, RETRY_DELAY_MASK = 0x1800 };

/* The first row that matches applies. A path that has become inaccessible is checked rather than
 * dropped at once, so that its other commands are answered and none has to be fenced. */
static const struct {
    uint16_t status, mask;
    enum driver_status meaning;
    bool needs_check;
    int code;
    const char *text;
} meanings[] = {
    {NVME_INVALID_OPCODE, EXACT, DRIVER_UNSUPPORTED, false, EOPNOTSUPP,
     "the disk lacks the command"},
    {NVME_INVALID_FIELD, EXACT, DRIVER_UNSUPPORTED, false, EINVAL, "the disk refused the command"},
    {NVME_INVALID_NAMESPACE, EXACT, DRIVER_FAILED, true, ENXIO,
     "the subsystem has no such namespace"},
    {NVME_ABORT_REQUESTED, EXACT, DRIVER_RETRY, false, EIO, "the target aborted the command"},
    {NVME_ABORTED_BY_PREEMPT, EXACT, DRIVER_RETRY, false, EIO,
     "another host keeps aborting the command"},
    {NVME_TRANSIENT_TRANSPORT_ERROR, EXACT, DRIVER_RETRY, false, EBADMSG,
     "the data keeps being damaged on its way"},
    {NVME_INTERRUPTED, EXACT, DRIVER_BUSY, false, EBUSY, "the disk stayed busy"},
    {NVME_NAMESPACE_NOT_READY, EXACT, DRIVER_OTHER_PATH, false, ENODEV, "the disk is offline"},
    {NVME_WRITE_PROTECTED, EXACT, DRIVER_FAILED, false, EROFS, "the disk is write-protected"},
    {NVME_LBA_OUT_OF_RANGE, EXACT, DRIVER_FAILED, false, EINVAL, "it passes the end of the disk"},
    {NVME_CAPACITY_EXCEEDED, EXACT, DRIVER_FAILED, false, ENOSPC,
     "the storage behind the disk is full"},
    {NVME_RESERVATION_CONFLICT, EXACT, DRIVER_FAILED, false, EBADE,
     "another host has reserved the disk"},
    {NVME_WRITE_FAULT, ANY_CODE, DRIVER_FAILED, false, EIO, "the disk reported a medium error"},
    {NVME_ANA_PERSISTENT_LOSS, EXACT, DRIVER_RETRY, true, ENODEV, "this path has lost the disk"},
    {NVME_ANA_INACCESSIBLE, EXACT, DRIVER_RETRY, true, ENODEV,
     "the disk is offline, or inaccessible on this path"},
    {NVME_ANA_TRANSITION, EXACT, DRIVER_BUSY, false, EBUSY, "the path is changing state"},
    {NVME_INTERNAL_PATH_ERROR, ANY_CODE, DRIVER_OTHER_PATH, false, ENODEV, "this path has failed"},
    {0, 0, DRIVER_FAILED, false, EIO, "the disk reported an error"},
};

struct driver_result nvme_status_classify(const struct nvme_request *request, bool is_penstock,
                                          struct error *error) {
    enum nvme_status status = nvme_request_status(request);
    size_t i = 0;
    while ((status ^ meanings[i].status) & meanings[i].mask)
        i++;
    fail(error, meanings[i].code, "%s (NVMe status %#x)", meanings[i].text, status);
    struct driver_result result = {
        .status = meanings[i].meaning, .disk_may_differ = meanings[i].needs_check, .error = error};
    /* Penstock says this when it is busy, because Linux sets no limit on retries of it. */
    if (is_penstock && status == NVME_INTERNAL_PATH_ERROR &&
        !(request->status & NVME_DO_NOT_RETRY)) {
        fail(error, EBUSY, "the disk stayed busy (NVMe status %#x)", status);
        result.status = DRIVER_BUSY;
    }
    /* Only a status that asks for a pause, and does not forbid it, has a failure tried again. */
    if (result.status == DRIVER_FAILED && request->status & RETRY_DELAY_MASK &&
        !(request->status & NVME_DO_NOT_RETRY))
        result.status = DRIVER_BUSY;
    return result;
}
