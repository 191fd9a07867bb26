/* Store requests as librbd's asynchronous calls. Nothing is cached, so a completed write is durable
 * and a flush has nothing to do. */
#include "base/log.h"
#include "store/ceph/gateway.h"
#include "store/ceph/image.h"

#include <errno.h>

/* Without an object map, each object in the range costs a request. */
#define MAP_BYTES_MAX (256 * MIB)

struct image_work {
    struct image_queue *queue;
    int code;
    uint64_t mismatch_bytes;
    struct admission_request admission;
    union {
        struct message message;
        struct job job;
    };
};
_Static_assert(sizeof(struct image_work) <= sizeof((struct store_request *)0)->workspace,
               "it must fit");

static struct store_request *request_of(struct image_work *work) {
    return container_of(work, struct store_request, workspace);
}

static void finish(struct image_work *work) {
    struct store_request *request = request_of(work);
    if (request->action == STORE_COMPARE_AND_WRITE && work->code == EILSEQ)
        request->miscompare_bytes = (uint32_t)(work->mismatch_bytes % request->length_bytes);
    else if (work->code)
        log_error("cannot %s %s at byte %llu: %s", request->action == STORE_READ ? "read" : "write",
                  work->queue->image->name, (unsigned long long)request->offset_bytes,
                  work->code == ESHUTDOWN ? "this gateway is fenced" : errno_text(work->code));
    request->done(request, work->code);
}

static void deliver(struct message *message) {
    finish(container_of(message, struct image_work, message));
}

static void post_result(struct image_work *work, int code) {
    work->code = code;
    work->message.deliver = deliver;
    loop_post(work->queue->loop, &work->message);
}

static void completed(rbd_completion_t completion, void *context) {
    struct image_work *work = context;
    const struct store_request *request = request_of(work);
    ssize_t result = ceph.rbd_aio_get_return_value(completion);
    ceph.rbd_aio_release(completion);
    if (request->action == STORE_READ && result >= 0 && (uint64_t)result < request->length_bytes)
        result = -EIO; /* the image has shrunk */
    admission_leave(&work->queue->image->admission, &work->admission);
    post_result(work, result < 0 ? (int)-result : 0);
}

static ssize_t start(struct image_work *work, rbd_completion_t completion) {
    const struct store_request *request = request_of(work);
    rbd_image_t rbd = work->queue->image->rbd;
    uint64_t offset_bytes = request->offset_bytes, length_bytes = request->length_bytes;
    char *buffer = (char *)request->buffer;
    switch (request->action) {
    case STORE_READ:
        return ceph.rbd_aio_read(rbd, offset_bytes, length_bytes, buffer, completion);
    case STORE_WRITE:
        return ceph.rbd_aio_write(rbd, offset_bytes, length_bytes, buffer, completion);
    case STORE_WRITE_SAME:
        return ceph.rbd_aio_writesame(rbd, offset_bytes, length_bytes, buffer,
                                      request->pattern_bytes, completion, 0);
    case STORE_COMPARE_AND_WRITE:
        return ceph.rbd_aio_compare_and_write(rbd, offset_bytes, length_bytes, buffer,
                                              buffer + length_bytes, completion,
                                              &work->mismatch_bytes, 0);
    default: /* librbd's own discard may leave the old data in part of an object */
        return ceph.rbd_aio_write_zeroes(
            rbd, offset_bytes, length_bytes, completion,
            request->action == STORE_ZERO ? RBD_WRITE_ZEROES_FLAG_THICK_PROVISION : 0, 0);
    }
}

/* Where data first occurs, and how far it runs unbroken from the start. Both count from
 * `start_bytes`. */
struct extent_scan {
    uint64_t start_bytes, first_data_bytes, run_bytes;
};

static int note_extent(uint64_t offset_bytes, size_t length_bytes, int exists, void *context) {
    struct extent_scan *scan = context;
    if (!exists || offset_bytes + length_bytes <= scan->start_bytes)
        return 0;
    uint64_t gap_bytes = max64(offset_bytes, scan->start_bytes) - scan->start_bytes;
    scan->first_data_bytes = min64(scan->first_data_bytes, gap_bytes);
    if (gap_bytes <= scan->run_bytes)
        scan->run_bytes = max64(scan->run_bytes, offset_bytes + length_bytes - scan->start_bytes);
    return 0;
}

static void map_extent(struct job *job) {
    struct image_work *work = container_of(job, struct image_work, job);
    struct store_request *request = request_of(work);
    uint64_t length_bytes = min64(request->length_bytes, MAP_BYTES_MAX);
    struct extent_scan scan = {request->offset_bytes, length_bytes, 0};
    work->code = -ceph.rbd_diff_iterate2(work->queue->image->rbd, NULL, request->offset_bytes,
                                         length_bytes, true, false, note_extent, &scan);
    request->extent_is_mapped = scan.run_bytes > 0;
    request->extent_bytes =
        scan.run_bytes ? min64(scan.run_bytes, length_bytes) : scan.first_data_bytes;
}

static void extent_mapped(struct job *job) {
    finish(container_of(job, struct image_work, job));
}

static void send_to_ceph(struct message *message) {
    struct image_work *work = container_of(message, struct image_work, message);
    rbd_completion_t completion;
    loop_give_way(work->queue->loop);
    ceph.rbd_aio_create_completion(work, completed, &completion);
    ssize_t result = start(work, completion);
    if (result >= 0)
        return;
    ceph.rbd_aio_release(completion);
    admission_leave(&work->queue->image->admission, &work->admission);
    post_result(work, (int)-result);
}

static void resume(struct admission_request *admission, int code) {
    struct image_work *work = container_of(admission, struct image_work, admission);
    if (code) {
        post_result(work, code);
        return;
    }
    work->message.deliver = send_to_ceph;
    loop_post(work->queue->loop, &work->message);
}

static void request_admission(struct image_work *work, const struct store_request *request) {
    struct ceph_image *image = work->queue->image;
    work->admission = (struct admission_request){.is_write = request->action != STORE_READ,
                                                 .offset_bytes = request->offset_bytes,
                                                 .length_bytes = request->length_bytes,
                                                 .received_ns = request->received_ns,
                                                 .resume = resume};
    enum admission_verdict verdict = admission_enter(&image->admission, &work->admission);
    if (verdict == ADMISSION_SEND)
        send_to_ceph(&work->message);
    else if (verdict == ADMISSION_HELD)
        gateway_request_heartbeat(image->base.cluster);
    else if (verdict == ADMISSION_REFUSED)
        post_result(work, ESHUTDOWN);
}

static void submit(struct store_queue *base, struct store_request *request) {
    struct image_work *work = (void *)request->workspace;
    *work = (struct image_work){.queue = container_of(base, struct image_queue, base)};
    if (request->action == STORE_FLUSH) {
        post_result(work, 0);
    } else if (request->action == STORE_MAP_EXTENT) {
        work->job = (struct job){.run = map_extent, .done = extent_mapped};
        job_submit(&work->queue->image->work_queue, work->queue->loop, &work->job);
    } else {
        request_admission(work, request);
    }
}

struct store_queue *image_queue(struct store *store, struct shard *shard) {
    struct ceph_image *image = container_of(store, struct ceph_image, base);
    struct image_queue *queue = &image->queues[shard->index];
    if (!queue->image)
        *queue = (struct image_queue){{submit}, image, shard->loop};
    return &queue->base;
}
