/* The store in RAM. It carries out each request on the shard, after the current batch of events. */
#include "store/ram.h"

#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A long range is zeroed in slices, so that the loop's other connections are served meanwhile. */
#define ZERO_SLICE_BYTES (256 * KIB)

struct ram_queue {
    struct store_queue queue;
    struct store *store;
    struct loop *loop;
};

struct ram_store {
    struct store store;
    struct ram_queue queues[];
};

struct ram_work {
    struct deferred step;
    struct ram_queue *queue;
    uint64_t zeroed_bytes;
};

/* Pages that are zero already are left alone, so that they do not become resident. */
static void zero_memory(uint8_t *memory, size_t length_bytes) {
    static const uint8_t zeros[PAGE_BYTES];
    for (size_t offset = 0; offset < length_bytes; offset += PAGE_BYTES) {
        size_t part_bytes = min_size(PAGE_BYTES, length_bytes - offset);
        if (memcmp(memory + offset, zeros, part_bytes) != 0)
            memset(memory + offset, 0, part_bytes);
    }
}

static void take_step(struct deferred *step) {
    struct ram_work *work = container_of(step, struct ram_work, step);
    struct store_request *request = container_of(work, struct store_request, workspace);
    uint8_t *memory = work->queue->store->memory + request->offset_bytes;
    switch (request->action) {
    case STORE_READ:
        memcpy(request->buffer, memory, request->length_bytes);
        break;
    case STORE_WRITE:
        memcpy(memory, request->buffer, request->length_bytes);
        break;
    case STORE_DISCARD:
    case STORE_ZERO: {
        size_t slice_bytes = min64(ZERO_SLICE_BYTES, request->length_bytes - work->zeroed_bytes);
        zero_memory(memory + work->zeroed_bytes, slice_bytes);
        work->zeroed_bytes += slice_bytes;
        if (work->zeroed_bytes == request->length_bytes)
            break;
        loop_defer(work->queue->loop, step);
        return;
    }
    case STORE_MAP_EXTENT:
        request->extent_bytes = request->length_bytes;
        request->extent_is_mapped = true;
        break;
    default: /* a flush */
        break;
    }
    request->done(request, 0);
}

static void submit(struct store_queue *base, struct store_request *request) {
    struct ram_queue *queue = container_of(base, struct ram_queue, queue);
    struct ram_work *work = (void *)request->workspace;
    *work = (struct ram_work){.step.run = take_step, .queue = queue};
    loop_defer(queue->loop, &work->step);
}

static struct store_queue *queue_of(struct store *store, struct shard *shard) {
    struct ram_queue *queue = &container_of(store, struct ram_store, store)->queues[shard->index];
    if (!queue->store)
        *queue = (struct ram_queue){.queue.submit = submit, .store = store, .loop = shard->loop};
    return &queue->queue;
}

/* The memory is freed, but its addresses are never used again: a connection may still have them
 * registered, and would send the old pages in place of a later disk's. */
static void close_store(struct store *store) {
    (void)mmap(store->memory, store->size_bytes, PROT_NONE,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    free(container_of(store, struct ram_store, store));
}

struct store *ram_store_open(uint64_t size_bytes, unsigned shard_count, struct error *error) {
    static const struct store_operations operations = {.queue = queue_of, .close = close_store};
    struct ram_store *ram = calloc(1, sizeof *ram + shard_count * sizeof ram->queues[0]);
    void *memory =
        ram ? mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
            : MAP_FAILED;
    if (memory == MAP_FAILED) {
        free(ram);
        fail(error, ENOMEM,
             "there is not enough memory for a RAM disk of %s; choose a smaller size, or a file",
             size_text(size_bytes).text);
        return NULL;
    }
    /* Both are only advice. Huge pages spare random I/O most of its TLB misses. */
    madvise(memory, size_bytes, MADV_HUGEPAGE);
    madvise(memory, size_bytes, MADV_DONTDUMP);
    ram->store = (struct store){.operations = &operations,
                                .size_bytes = size_bytes,
                                .block_bytes = 512,
                                .physical_block_bytes = 512,
                                .memory = memory};
    return &ram->store;
}
