/* Queued requests. Each is checked, passed to the back end, and reported to its caller. */
#include "client/handle.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

static void describe_failure(struct client_request *request) {
    static const char *const names[] = {
        [OPERATION_READ] = "read",          [OPERATION_WRITE] = "write",
        [OPERATION_FLUSH] = "flush",        [OPERATION_DISCARD] = "discard",
        [OPERATION_ZERO] = "zeroing",       [OPERATION_EXTENT] = "extent query",
        [OPERATION_COMMAND] = "command",    [OPERATION_REFRESH] = "refresh",
        [OPERATION_READ_PAST_END] = "read",
    };
    int code = request->failure_code;
    const char *name = names[request->operation];
    const char *cause = request->failure_text ? request->failure_text : errno_text(code);
    if (request->length_bytes)
        handle_fail(request->handle, code, "%s of %" PRIu64 " bytes at %" PRIu64 " failed: %s",
                    name, request->length_bytes, request->offset_bytes, cause);
    else
        handle_fail(request->handle, code, "%s failed: %s", name, cause);
    free(request->failure_text);
}

static void end_request(struct client_request *request) {
    struct penstock *disk = request->handle;
    int result = -request->failure_code;
    if (result) {
        describe_failure(request);
    } else if (request->operation == OPERATION_EXTENT) {
        *request->extent_length = request->extent_bytes;
        result = request->extent_is_zero;
    }
    disk->unfinished_count--;
    disk->ended_count++;
    list_prepend(&disk->spare_requests, &request->node);
    request->done(request->context, result);
}

void handle_end_empty_requests(struct penstock *disk) {
    /* Those that a callback adds wait for the next turn. */
    struct list round;
    list_init(&round);
    list_splice(&round, &disk->empty_requests);
    for (struct list_node *node; (node = list_pop(&round));)
        end_request(container_of(node, struct client_request, node));
}

static int check_range(struct penstock *disk, const struct client_request *request) {
    const struct backend_facts *facts = &disk->backend->facts;
    uint64_t offset_bytes = request->offset_bytes, length_bytes = request->length_bytes;
    bool may_grow = facts->is_file &&
                    (request->operation == OPERATION_WRITE || request->operation == OPERATION_ZERO);
    uint64_t end_bytes = may_grow ? INT64_MAX : facts->size_bytes;
    if (facts->holds_no_blocks)
        return handle_fail(disk, ENOTBLK, "%s is not a disk", facts->url->text);
    if (offset_bytes > end_bytes || length_bytes > end_bytes - offset_bytes)
        return handle_fail(disk, EINVAL,
                           "%" PRIu64 " bytes at %" PRIu64 " pass the end, which is at %" PRIu64,
                           length_bytes, offset_bytes, end_bytes);
    if (offset_bytes % facts->block_bytes || length_bytes % facts->block_bytes)
        return handle_fail(disk, EINVAL,
                           "%" PRIu64 " bytes at %" PRIu64
                           " are not whole blocks: use multiples of %u",
                           length_bytes, offset_bytes, facts->block_bytes);
    return 0;
}

static int check_command(struct penstock *disk, const struct penstock_scsi *command) {
    const struct backend_facts *facts = &disk->backend->facts;
    if (!facts->takes_scsi_commands)
        return handle_fail(disk, EOPNOTSUPP, "%s takes no SCSI commands",
                           facts->is_file ? "a file" : "an NVMe namespace");
    if (disk->is_read_only && command->writes && command->length)
        return handle_fail(disk, EROFS, "the handle is read-only");
    if (command->length > facts->transfer_bytes_max || (command->length && !command->data))
        return handle_fail(disk, EINVAL, "a raw command needs a buffer of at most %u bytes",
                           facts->transfer_bytes_max);
    return 0;
}

static int check(struct penstock *disk, const struct client_request *request) {
    enum client_operation operation = request->operation;
    if (disk->state != HANDLE_OPEN)
        return handle_fail(disk, ENOTCONN, "the handle is not open");
    if (!request->done)
        return handle_fail(disk, EINVAL, "a queued request needs a function to call");
    unsigned allowed_flags =
        PENSTOCK_DURABLE | (operation == OPERATION_ZERO ? PENSTOCK_NO_HOLE : 0U);
    if (request->flags & ~allowed_flags)
        return handle_fail(disk, EINVAL, "this request does not take the flags %#x",
                           request->flags);
    if (operation_moves_data(operation) && request->length_bytes && !request->vector &&
        !request->single.iov_base)
        return handle_fail(disk, EINVAL, "the buffer is NULL");
    if (operation == OPERATION_COMMAND)
        return check_command(disk, request->raw_command);
    if (operation == OPERATION_FLUSH || operation == OPERATION_REFRESH ||
        operation == OPERATION_READ_PAST_END)
        return 0;
    const struct backend_facts *facts = &disk->backend->facts;
    if (disk->is_read_only && operation_changes_data(operation))
        return handle_fail(disk, EROFS, "the handle is read-only");
    if (facts->read_only && operation_changes_data(operation))
        return handle_fail(disk, EROFS, "%s is read-only", facts->url->text);
    if (operation == OPERATION_DISCARD && !facts->can_discard)
        return handle_fail(disk, EOPNOTSUPP, "%s cannot discard: write zeroes instead",
                           facts->url->text);
    return check_range(disk, request);
}

static bool needs_backend(const struct penstock *disk, const struct client_request *request) {
    if (request->operation == OPERATION_EXTENT)
        return disk->backend->facts.knows_extents;
    return request->length_bytes || request->operation == OPERATION_FLUSH ||
           request->operation == OPERATION_COMMAND || request->operation == OPERATION_REFRESH;
}

/* A request that has no vector of its caller's uses its own `single`. */
static int queue(struct penstock *disk, const struct client_request *wanted) {
    int result = check(disk, wanted);
    if (result < 0)
        return result;
    struct list_node *spare = list_pop(&disk->spare_requests);
    struct client_request *request =
        spare ? container_of(spare, struct client_request, node) : malloc(sizeof *request);
    if (!request)
        return handle_fail(disk, ENOMEM, "no memory for another request");
    *request = *wanted;
    request->handle = disk;
    request->end = end_request;
    if (!request->vector)
        request->vector = &request->single;
    disk->unfinished_count++;
    if (!disk->is_turning)
        loop_update_clock(disk->loop);
    disk->latest_request = NULL;
    if (needs_backend(disk, request)) {
        disk->latest_request = request;
        disk->backend->operations->submit(disk->backend, request);
    } else {
        list_append(&disk->empty_requests, &request->node);
        loop_defer(disk->loop, &disk->deferred_work);
    }
    handle_request_turn(disk);
    return 0;
}

/* A sum that overflows is refused as passing the end. */
static uint64_t vector_bytes(const struct iovec *vector, size_t count) {
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(total_bytes, vector[i].iov_len, &total_bytes))
            return UINT64_MAX;
    return total_bytes;
}

#define REQUEST(kind, length, ...)                                                       \
    &(struct client_request) {                                                           \
        .operation = (kind), .length_bytes = (length), .done = done, .context = context, \
        __VA_ARGS__                                                                      \
    }

int penstock_queue_read(struct penstock *disk, void *buffer, size_t length, uint64_t offset,
                        penstock_done *done, void *context) {
    return queue(
        disk, REQUEST(OPERATION_READ, length, .offset_bytes = offset, .single = {buffer, length}));
}

int penstock_queue_readv(struct penstock *disk, const struct iovec *vector, size_t count,
                         uint64_t offset, penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_READ, vector_bytes(vector, count), .offset_bytes = offset,
                               .vector = vector));
}

int penstock_queue_write(struct penstock *disk, const void *buffer, size_t length, uint64_t offset,
                         unsigned flags, penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_WRITE, length, .offset_bytes = offset, .flags = flags,
                               .single = {(void *)buffer, length}));
}

int penstock_queue_writev(struct penstock *disk, const struct iovec *vector, size_t count,
                          uint64_t offset, unsigned flags, penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_WRITE, vector_bytes(vector, count), .offset_bytes = offset,
                               .flags = flags, .vector = vector));
}

int penstock_queue_zero(struct penstock *disk, uint64_t length, uint64_t offset, unsigned flags,
                        penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_ZERO, length, .offset_bytes = offset, .flags = flags));
}

int penstock_queue_discard(struct penstock *disk, uint64_t length, uint64_t offset,
                           penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_DISCARD, length, .offset_bytes = offset));
}

int penstock_queue_flush(struct penstock *disk, penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_FLUSH, 0));
}

int penstock_queue_command(struct penstock *disk, struct penstock_scsi *command,
                           penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_COMMAND, 0, .raw_command = command,
                               .single = {command->data, command->length}));
}

int penstock_queue_refresh(struct penstock *disk, penstock_done *done, void *context) {
    return queue(disk, REQUEST(OPERATION_REFRESH, 0));
}

int penstock_queue_extent(struct penstock *disk, uint64_t offset, uint64_t *length,
                          penstock_done *done, void *context) {
    uint64_t size_bytes = penstock_size(disk);
    /* An offset at or past the end gets a length that the check of the range refuses. */
    uint64_t rest_bytes = offset < size_bytes ? size_bytes - offset : 1;
    return queue(disk, REQUEST(OPERATION_EXTENT, rest_bytes, .offset_bytes = offset,
                               .extent_bytes = rest_bytes, .extent_length = length));
}

int handle_queue_read_past_end(struct penstock *disk, uint8_t *byte, penstock_done *done,
                               void *context) {
    return queue(disk, REQUEST(OPERATION_READ_PAST_END, 1, .offset_bytes = penstock_size(disk),
                               .single = {byte, 1}));
}
