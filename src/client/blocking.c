/* The blocking form of each call: its queued form, and then a wait for the result. */
#include "client/handle.h"

#include <errno.h>

/* Calls a queued form with the given arguments, and waits for its result. */
#define RETURN_AWAITED(queue_function, ...) \
    struct awaited_call call;               \
    if (!awaited_call_begin(&call, disk))   \
        return call.result;                 \
    return awaited_call_wait(&call, queue_function(__VA_ARGS__, awaited_call_done, &call))

int penstock_read(struct penstock *disk, void *buffer, size_t length, uint64_t offset) {
    RETURN_AWAITED(penstock_queue_read, disk, buffer, length, offset);
}

int penstock_readv(struct penstock *disk, const struct iovec *vector, size_t count,
                   uint64_t offset) {
    RETURN_AWAITED(penstock_queue_readv, disk, vector, count, offset);
}

int penstock_write(struct penstock *disk, const void *buffer, size_t length, uint64_t offset,
                   unsigned flags) {
    RETURN_AWAITED(penstock_queue_write, disk, buffer, length, offset, flags);
}

int penstock_writev(struct penstock *disk, const struct iovec *vector, size_t count,
                    uint64_t offset, unsigned flags) {
    RETURN_AWAITED(penstock_queue_writev, disk, vector, count, offset, flags);
}

int penstock_zero(struct penstock *disk, uint64_t length, uint64_t offset, unsigned flags) {
    RETURN_AWAITED(penstock_queue_zero, disk, length, offset, flags);
}

int penstock_discard(struct penstock *disk, uint64_t length, uint64_t offset) {
    RETURN_AWAITED(penstock_queue_discard, disk, length, offset);
}

int penstock_flush(struct penstock *disk) {
    RETURN_AWAITED(penstock_queue_flush, disk);
}

int penstock_command(struct penstock *disk, struct penstock_scsi *command) {
    RETURN_AWAITED(penstock_queue_command, disk, command);
}

int penstock_extent(struct penstock *disk, uint64_t offset, uint64_t *length) {
    RETURN_AWAITED(penstock_queue_extent, disk, offset, length);
}

int penstock_refresh(struct penstock *disk) {
    RETURN_AWAITED(penstock_queue_refresh, disk);
}

static int read_past_end(struct penstock *disk) {
    uint8_t byte;
    RETURN_AWAITED(handle_queue_read_past_end, disk, &byte);
}

bool client_file_is_longer(struct penstock *disk) {
    return read_past_end(disk) == 0;
}

/* ---- Opening ---- */

int penstock_open_paths(struct penstock *disk, const char *const *urls, size_t url_count) {
    RETURN_AWAITED(penstock_queue_open, disk, urls, url_count);
}

int penstock_open(struct penstock *disk, const char *url) {
    return penstock_open_paths(disk, &url, 1);
}

int penstock_discover(struct penstock *disk, const char *url, penstock_listener *found,
                      void *context) {
    if (disk->state != HANDLE_CLOSED || !found)
        return handle_fail(disk, EINVAL,
                           "discovery needs a listener, and a handle that is not open");
    disk->found = found;
    disk->found_context = context;
    int result =
        client_run_path_operation(disk, &url, 1, &(struct nfs_path_operation){.intent = NFS_LIST});
    disk->found = NULL;
    return result;
}

int client_run_path_operation(struct penstock *disk, const char *const *urls, size_t url_count,
                              struct nfs_path_operation *path_operation) {
    disk->path_operation = path_operation;
    int result = penstock_open_paths(disk, urls, url_count);
    disk->path_operation = NULL;
    return result;
}
