/* Moving bytes at either end of a copy. */
#include "cli/copy/job.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#define WRITEBACK_BYTES (32 * MIB)

/* The library's message has a URL only if the fault is a path's. */
bool copy_check_remote(struct copy_end *end, int result) {
    if (result >= 0)
        return true;
    const char *message = penstock_error(end->remote);
    if (strstr(message, end->name))
        return copy_fail(end->job, -result, "%s", message);
    return copy_fail(end->job, -result, "%.200s: %.300s", end->name, message);
}

/* A request is cancelled only by the closing of its handle, which is no failure of the copy. */
static void request_done(void *context, int result) {
    struct copy_requests *requests = context;
    requests->unfinished--;
    requests->end->unfinished--;
    if (result != -ECANCELED)
        copy_check_remote(requests->end, result);
}

static void count_queued(struct copy_requests *requests, int result) {
    requests->unfinished += result == 0;
    requests->end->unfinished += result == 0;
    copy_check_remote(requests->end, result);
}

void copy_read(struct copy_requests *requests, uint8_t *buffer, size_t length_bytes,
               uint64_t offset_bytes) {
    struct copy_end *end = requests->end;
    if (end->remote) {
        count_queued(requests, penstock_queue_read(end->remote, buffer, length_bytes, offset_bytes,
                                                   request_done, requests));
        return;
    }
    for (size_t done_bytes = 0; done_bytes < length_bytes && copy_may_continue(end->job);) {
        ssize_t result = pread(end->fd, buffer + done_bytes, length_bytes - done_bytes,
                               (off_t)(offset_bytes + done_bytes));
        if (result < 0)
            copy_fail_errno(end, "read");
        else if (result == 0)
            copy_fail(end->job, EIO, "%s changed while it was being read: it shrank", end->name);
        else
            done_bytes += (size_t)result;
    }
}

size_t copy_read_stream(struct copy_end *end, uint8_t *buffer, size_t length_bytes) {
    size_t done_bytes = 0;
    while (done_bytes < length_bytes && copy_may_continue(end->job)) {
        if (end->awaits_input && !copy_wait(end->job, LOOP_FOREVER, end->fd, POLLIN))
            continue;
        end->awaits_input = true;
        ssize_t result = read(end->fd, buffer + done_bytes, length_bytes - done_bytes);
        if (result == 0)
            break;
        if (result > 0)
            done_bytes += (size_t)result;
        else if (errno != EAGAIN)
            copy_fail_errno(end, "read");
    }
    end->size_bytes += done_bytes;
    return done_bytes;
}

static void write_locally(struct copy_end *end, const uint8_t *buffer, size_t length_bytes,
                          uint64_t offset_bytes) {
    for (size_t done_bytes = 0; done_bytes < length_bytes && copy_may_continue(end->job);) {
        if (end->is_stream && !copy_wait(end->job, LOOP_FOREVER, end->fd, POLLOUT))
            continue;
        const uint8_t *rest = buffer + done_bytes;
        size_t rest_bytes = length_bytes - done_bytes;
        ssize_t result =
            end->is_stream ? write(end->fd, rest, rest_bytes)
                           : pwrite(end->fd, rest, rest_bytes, (off_t)(offset_bytes + done_bytes));
        if (result >= 0)
            done_bytes += (size_t)result;
        else if (errno != EAGAIN)
            copy_fail_errno(end, "write");
    }
}

/* Starting writeback early lets the disk work during the copy, and leaves little for the flush. */
static void start_writeback(struct copy_end *end, uint64_t end_bytes) {
    if (end->is_stream || end_bytes < end->written_back_bytes + WRITEBACK_BYTES)
        return;
    (void)sync_file_range(end->fd, (off_t)end->written_back_bytes,
                          (off_t)(end_bytes - end->written_back_bytes), SYNC_FILE_RANGE_WRITE);
    end->written_back_bytes = end_bytes;
}

void copy_write(struct copy_requests *requests, const uint8_t *buffer, size_t length_bytes,
                uint64_t offset_bytes) {
    struct copy_end *end = requests->end;
    if (end->remote) {
        count_queued(requests, penstock_queue_write(end->remote, buffer, length_bytes, offset_bytes,
                                                    0, request_done, requests));
    } else {
        write_locally(end, buffer, length_bytes, offset_bytes);
        start_writeback(end, offset_bytes + length_bytes);
    }
}

/* Asking costs a round trip, which only a large hole repays. */
static bool is_hole_already(struct copy_end *end, uint64_t length_bytes, uint64_t offset_bytes) {
    end->extent_end_bytes = 0;
    return end->remote && length_bytes >= 64 * MIB && offset_bytes < end->size_bytes &&
           copy_hole_bytes(end, offset_bytes) >= length_bytes;
}

void copy_zero(struct copy_requests *requests, uint64_t length_bytes, uint64_t offset_bytes) {
    static uint8_t zeros[256 * KIB];
    struct copy_end *end = requests->end;
    if (end->is_partial || is_hole_already(end, length_bytes, offset_bytes))
        return;
    if (end->remote) {
        count_queued(requests, penstock_queue_zero(end->remote, length_bytes, offset_bytes, 0,
                                                   request_done, requests));
        return;
    }
    /* A block device refuses this unless it then reads as zeros. */
    if (!end->is_stream && fallocate(end->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                     (off_t)offset_bytes, (off_t)length_bytes) == 0)
        return;
    for (uint64_t done_bytes = 0; done_bytes < length_bytes && copy_may_continue(end->job);
         done_bytes += sizeof zeros)
        copy_write(requests, zeros, min64(sizeof zeros, length_bytes - done_bytes),
                   offset_bytes + done_bytes);
}

bool copy_flush(struct copy_end *end) {
    if (!copy_drain(end))
        return false;
    if (end->remote)
        return copy_check_remote(end, penstock_flush(end->remote));
    return fsync(end->fd) == 0 || (end->is_stream && errno == EINVAL) ||
           copy_fail_errno(end, "flush");
}

/* Whether the run of bytes at the offset is a hole. It ends at `end_bytes`. */
static bool find_extent(struct copy_end *end, uint64_t offset_bytes, uint64_t *end_bytes) {
    if (end->remote) {
        uint64_t length_bytes = 1;
        int result = penstock_extent(end->remote, offset_bytes, &length_bytes);
        copy_check_remote(end, result);
        *end_bytes = offset_bytes + length_bytes;
        return result == 1;
    }
    off_t data = lseek(end->fd, (off_t)offset_bytes, SEEK_DATA);
    bool is_hole = data < 0 ? errno == ENXIO : (uint64_t)data > offset_bytes;
    off_t next = is_hole ? data : lseek(end->fd, (off_t)offset_bytes, SEEK_HOLE);
    *end_bytes = next < 0 ? UINT64_MAX : (uint64_t)next;
    return is_hole;
}

uint64_t copy_hole_bytes(struct copy_end *end, uint64_t offset_bytes) {
    if (offset_bytes >= end->extent_end_bytes)
        end->extent_is_hole = find_extent(end, offset_bytes, &end->extent_end_bytes);
    return end->extent_is_hole ? end->extent_end_bytes - offset_bytes : 0;
}
