/* The rules that an adapter enforces, checked for each request before it is passed on. */
#include "rdma/provider/key_table.h"
#include "rdma/strict/pair.h"

static struct strict_region *find_region(const struct strict_pair *pair, uint32_t local_key,
                                         const uint8_t *local, uint32_t length_bytes,
                                         unsigned access) {
    list_each (node, &pair->regions) {
        struct strict_region *region = container_of(node, struct strict_region, node);
        if (region->region.local_key == local_key && (region->access & access) == access &&
            range_covers(region->memory, region->length_bytes, (uintptr_t)local, length_bytes))
            return region;
    }
    return NULL;
}

/* When a connection fails, every request completes, signalled or not. */
static bool completions_are_full(const struct queued_pair *queued) {
    return queued->sends_posted - queued->sends_reported + queued->receives_posted -
               queued->receives_reported >=
           queued->sizes.completion_entries;
}

static enum strict_violation admit_buffer(struct strict_pair *pair,
                                          const struct work_request *request) {
    const struct device_limits *limits = &pair->queued.pair.limits;
    bool reads = request->kind == REQUEST_READ;
    if (request->tail.iov_len) /* it has no key */
        return VIOLATION_BAD_KEY;
    if (request->is_inline)
        return reads || request->length_bytes > limits->inline_bytes ? VIOLATION_INLINE_TOO_LARGE
                                                                     : VIOLATION_NONE;
    if (!request->length_bytes)
        return VIOLATION_NONE;
    struct strict_region *region =
        find_region(pair, request->local_key, request->local, request->length_bytes,
                    reads ? ACCESS_LOCAL_WRITE : 0);
    if (!region)
        return VIOLATION_BAD_KEY;
    if (reads && limits->is_iwarp && !(region->access & ACCESS_REMOTE_WRITE))
        return VIOLATION_READ_SINK_NOT_WRITABLE;
    region->sends_end = pair->queued.sends_posted + 1;
    return VIOLATION_NONE;
}

static enum strict_violation admit_bind(struct strict_pair *pair,
                                        const struct work_request *request) {
    struct strict_memory_window *memory_window =
        container_of(request->memory_window, struct strict_memory_window, memory_window);
    unsigned access =
        ACCESS_BIND | (request->access & ACCESS_REMOTE_WRITE ? ACCESS_LOCAL_WRITE : 0);
    const struct strict_region *region = find_region(pair, request->region->local_key,
                                                     request->local, request->length_bytes, access);
    if (!region || memory_window->bound_to)
        return VIOLATION_BAD_KEY;
    memory_window->bound_to = region;
    memory_window->bound_key = memory_window->memory_window.remote_key = request->remote_key;
    return VIOLATION_NONE;
}

/* An adapter can invalidate a memory window, but not a region that was registered from user space.
 */
enum strict_violation strict_admit_invalidation(struct strict_pair *pair, uint32_t key) {
    list_each (node, &pair->memory_windows) {
        struct strict_memory_window *memory_window =
            container_of(node, struct strict_memory_window, node);
        if (memory_window->bound_to && memory_window->bound_key == key) {
            memory_window->bound_to = NULL;
            return VIOLATION_NONE;
        }
    }
    return VIOLATION_BAD_KEY;
}

enum strict_violation strict_admit_send(struct strict_pair *pair,
                                        const struct work_request *request) {
    uint32_t run_max = pair->strict->profile->unsignalled_run_max;
    if (queued_sends_are_full(&pair->queued))
        return VIOLATION_SEND_QUEUE_OVERFLOW;
    if (completions_are_full(&pair->queued))
        return VIOLATION_COMPLETION_QUEUE_OVERFLOW;
    pair->unsignalled_run = request->signalled ? 0 : pair->unsignalled_run + 1;
    if (run_max && pair->unsignalled_run > run_max)
        return VIOLATION_UNSIGNALLED_RUN;
    if (request->kind == REQUEST_READ && ++pair->reads_out > pair->reads_out_max)
        return VIOLATION_TOO_MANY_READS;
    if (request->kind == REQUEST_BIND)
        return admit_bind(pair, request);
    if (request->kind == REQUEST_INVALIDATE)
        return strict_admit_invalidation(pair, request->remote_key);
    return admit_buffer(pair, request);
}

enum strict_violation strict_admit_receive(struct strict_pair *pair,
                                           const struct receive_request *request) {
    const struct queued_pair *queued = &pair->queued;
    if (queued_receives_are_full(queued))
        return VIOLATION_RECEIVE_QUEUE_OVERFLOW;
    if (completions_are_full(queued))
        return VIOLATION_COMPLETION_QUEUE_OVERFLOW;
    if (!request->length_bytes)
        return VIOLATION_NONE;
    for (uint64_t number = queued->receives_reported; number < queued->receives_posted; number++)
        if (queued_receive(queued, number)->request.local == request->local)
            return VIOLATION_RECEIVE_POSTED_TWICE;
    struct strict_region *region = find_region(pair, request->local_key, request->local,
                                               request->length_bytes, ACCESS_LOCAL_WRITE);
    if (!region)
        return VIOLATION_BAD_KEY;
    region->receives_end = queued->receives_posted + 1;
    return VIOLATION_NONE;
}

bool strict_region_is_busy(const struct strict_pair *pair, const struct strict_region *region) {
    list_each (node, &pair->memory_windows)
        if (container_of(node, struct strict_memory_window, node)->bound_to == region)
            return true;
    return region->sends_end > pair->queued.sends_reported ||
           region->receives_end > pair->queued.receives_reported;
}
