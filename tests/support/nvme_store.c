/* The store that nvme_store.h describes. */
#include "support/nvme_store.h"

#include "store/ram.h"
#include "support/test.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct watched_request {
    struct store_request copy, *original;
    struct watched_queue *queue;
    struct list_node node;
    struct message start;
};

static void finish(struct store_request *copy, int code) {
    struct watched_request *request = container_of(copy, struct watched_request, copy);
    struct watched_store *store = request->queue->store;
    struct store_request *original = request->original;
    original->extent_bytes = copy->extent_bytes;
    original->extent_is_mapped = copy->extent_is_mapped;
    free(request);
    original->done(original, code);
    store->running_count--;
}

static void start(struct message *message) {
    struct watched_request *request = container_of(message, struct watched_request, start);
    struct watched_store *store = request->queue->store;
    struct store_queue *inner =
        store->inner->operations->queue(store->inner, request->queue->shard);
    int failure = store->failure;
    if (failure)
        finish(&request->copy, failure);
    else
        inner->submit(inner, &request->copy);
}

static void let_go(struct watched_request *request) {
    request->queue->store->running_count++;
    loop_post(request->queue->shard->loop, &request->start);
}

static void submit(struct store_queue *base, struct store_request *original) {
    struct watched_queue *queue = container_of(base, struct watched_queue, queue);
    struct watched_store *store = queue->store;
    assert_int_equal((uintptr_t)original->buffer % PAGE_BYTES, 0);
    assert_int_equal((original->offset_bytes | original->length_bytes) % 512, 0);
    assert_true(original->offset_bytes + original->length_bytes <= store->inner->size_bytes);
    struct watched_request *request = malloc(sizeof *request);
    *request = (struct watched_request){*original, original, queue, .start.deliver = start};
    request->copy.done = finish;
    store->counts[original->action]++;
    store->durable_count += original->durable;
    pthread_mutex_lock(&store->lock);
    if (store->is_held) {
        list_append(&store->held, &request->node);
        store->held_count++;
    } else {
        let_go(request);
    }
    pthread_mutex_unlock(&store->lock);
}

static void release_locked(struct watched_store *store, unsigned index) {
    struct list_node *node = list_first(&store->held);
    while (index--)
        node = node->next;
    list_remove(node);
    store->held_count--;
    let_go(container_of(node, struct watched_request, node));
}

void watched_store_release_one(struct watched_store *store, unsigned index) {
    assert_true(index < store->held_count);
    pthread_mutex_lock(&store->lock);
    release_locked(store, index);
    pthread_mutex_unlock(&store->lock);
}

void watched_store_release(struct watched_store *store) {
    pthread_mutex_lock(&store->lock);
    store->is_held = false;
    while (store->held_count)
        release_locked(store, 0);
    pthread_mutex_unlock(&store->lock);
}

static struct store_queue *queue_of(struct store *base, struct shard *shard) {
    struct watched_store *store = container_of(base, struct watched_store, store);
    struct watched_queue *queue = &store->queues[shard->index];
    if (!queue->shard)
        *queue = (struct watched_queue){{submit}, store, shard};
    return &queue->queue;
}

static void open_file(struct watched_store *store, const struct file_store_options *options) {
    struct error error;
    store->inner = file_store_open(options, &error);
    if (!store->inner)
        fail_msg("%s", error.message);
    int fd = open(options->path, O_RDWR);
    store->bytes = mmap(NULL, options->least_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(store->bytes, MAP_FAILED);
    close(fd);
}

void watched_store_open(struct watched_store *store, enum watched_kind kind,
                        const struct file_store_options *options) {
    static const struct store_operations operations = {.queue = queue_of};
    struct error error;
    *store = (struct watched_store){.lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&store->held);
    if (kind == WATCHED_FILE) {
        open_file(store, options);
    } else {
        store->inner = ram_store_open(options->least_bytes, WATCHED_SHARDS, &error);
        assert_non_null(store->inner);
        store->bytes = store->inner->memory;
    }
    store->store = *store->inner;
    store->store.operations = &operations;
    store->store.sharing.unit_bytes = 0;
    if (kind == WATCHED_BUFFERED) {
        store->store.memory = NULL;
        store->store.is_thin = store->store.has_write_cache = true;
    }
}

void watched_store_close(struct watched_store *store) {
    size_t size_bytes = store->inner->size_bytes;
    store->inner->operations->close(store->inner);
    munmap(store->bytes, size_bytes); /* a closed RAM disk keeps its addresses */
}
