/* The store on a file or a block device. Reads and writes go through file_io.h, flushes through
 * group_sync.h, and the other requests to workers. A durable write takes one of three ways:
 *
 * - A direct write to a device has RWF_DSYNC, which is the device's own FUA.
 * - A cached write is followed by a sync of its range, where backing_sync.h can do that.
 * - Any other joins the next flush.
 *
 * Another program can truncate, delete or replace a file while it is served. The store watches for
 * that, and then fails every request, so that hosts never get zeros in place of their data.
 */
#include "store/file.h"

#include "base/crc32c.h"
#include "base/log.h"
#include "base/text.h"
#include "store/backing_sync.h"
#include "store/group_sync.h"
#include "store/image_format.h"
#include "store/sysfs.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct file_store;

struct file_store_queue {
    struct store_queue base;
    struct file_store *store;
    struct file_queue transfers;
    struct group_sync_queue syncs;
    uint64_t measured_ns;
    uint8_t padding[CACHE_LINE_BYTES]; /* the next queue is another shard's */
};

struct file_store {
    struct store base;
    struct backing backing;
    char *path;
    struct file_io *io;
    struct work_queue work_queue;
    struct backing_sync sync;
    struct group_sync flushes;
    _Atomic enum file_fault fault; /* only the first is kept */
    _Atomic uint64_t served_bytes;
    bool needs_workers;
    char device_id[STORE_DEVICE_ID_BYTES];
    struct file_store_queue queues[];
};

struct file_store_work {
    struct file_store_queue *queue;
    int code;
    union {
        struct file_request transfer;
        struct job job;
        struct group_sync_request sync;
    };
};
_Static_assert(sizeof(struct file_store_work) <= sizeof((struct store_request *)0)->workspace,
               "it must fit");

static struct store_request *request_of(struct file_store_work *work) {
    return container_of(work, struct store_request, workspace);
}

static int note_fault(struct file_store *store, enum file_fault fault) {
    atomic_compare_exchange_strong(&store->fault, &(enum file_fault){FILE_HEALTHY}, fault);
    return EMEDIUMTYPE;
}

enum file_fault file_store_fault(struct store *base, struct error *cause) {
    struct file_store *store = container_of(base, struct file_store, base);
    enum file_fault fault = store->fault;
    if (fault == FILE_SYNC_FAILED)
        fail(cause, EMEDIUMTYPE, "a flush of %.200s failed (%s), so cached writes may be lost",
             store->path, errno_text(store->sync.failure));
    else if (fault == FILE_TRUNCATED)
        fail(cause, EMEDIUMTYPE, "%.200s was cut to less than its %s while it was served",
             store->path, size_text(store->served_bytes).text);
    else if (fault == FILE_PATH_LOST)
        fail(cause, EMEDIUMTYPE, "%.200s was deleted, moved or replaced while it was served",
             store->path);
    return fault;
}

/* Returns 0 or an errno value. */
static int inspect(struct file_store *store, uint64_t *size_bytes) {
    uint64_t served_bytes = store->served_bytes; /* first, since it may grow meanwhile */
    int code = backing_measure(&store->backing, size_bytes);
    if (!backing_has_name(&store->backing, store->path))
        return note_fault(store, FILE_PATH_LOST);
    if (!code && *size_bytes < served_bytes)
        return note_fault(store, FILE_TRUNCATED);
    return code;
}

static int check_medium(struct file_store *store) {
    uint64_t size_bytes;
    return inspect(store, &size_bytes) == EMEDIUMTYPE ? EMEDIUMTYPE : 0;
}

static int note_sync(struct file_store *store, int code) {
    if (code && store->fault != FILE_SYNC_FAILED) {
        note_fault(store, FILE_SYNC_FAILED);
        log_error("cannot sync %s: %s", store->path, errno_text(code));
    }
    return code;
}

static int sync_backing(struct group_sync *group, UNUSED bool only_data) {
    struct file_store *store = container_of(group, struct file_store, flushes);
    return store->base.read_only ? 0 : note_sync(store, backing_sync_all(&store->sync));
}

/* A sync succeeds on a file that has been truncated or deleted, but makes nothing durable. */
static int check_synced_medium(struct file_store *store) {
    return store->base.read_only ? 0 : check_medium(store);
}

int file_store_sync(struct store *base) {
    struct file_store *store = container_of(base, struct file_store, base);
    int code = group_sync_now(&store->flushes, true);
    return code ? code : check_synced_medium(store);
}

static int sync_range(struct file_store *store, uint64_t offset_bytes, uint64_t length_bytes) {
    int code = note_sync(store, backing_sync_range(&store->sync, offset_bytes, length_bytes));
    return code ? code : check_synced_medium(store);
}

static void write_back_runs(struct backing_sync *sync, const struct file_request *first,
                            void (*write_back)(struct backing_sync *, uint64_t, uint64_t)) {
    for (struct file_run run; first; first = run.next) {
        run = file_run_from(first);
        write_back(sync, first->offset_bytes, run.length_bytes);
    }
}

/* Syncs these writes, and nothing else that is in the cache. They go to the device together, and
 * share one flush of its cache. */
static int sync_writes(struct file_queue *transfers, const struct file_request *first) {
    struct file_store *store = container_of(transfers, struct file_store_queue, transfers)->store;
    struct file_run run = file_run_from(first);
    if (run.next) {
        write_back_runs(&store->sync, first, backing_sync_start_write_back);
        write_back_runs(&store->sync, run.next, backing_sync_write_back);
    }
    return sync_range(store, first->offset_bytes, run.length_bytes);
}

static void after_sync(struct group_sync_queue *syncs, struct list *batch) {
    int code = check_synced_medium(container_of(syncs->group, struct file_store, flushes));
    list_each (node, batch)
        group_sync_request_at(node)->code = code;
}

static void synced(struct group_sync_request *sync, int code) {
    struct store_request *request = request_of(container_of(sync, struct file_store_work, sync));
    request->done(request, code);
}

static void await_sync(struct file_store_work *work) {
    work->sync = (struct group_sync_request){.only_data = true, .done = synced};
    group_sync_add(&work->queue->syncs, &work->sync);
    group_sync_start(&work->queue->syncs);
}

/* Hosts do not flush a device that has no write cache. But it may be given one while it is served,
 * so all its writes are made durable, which costs nothing until then. */
static bool is_durable(const struct file_store *store, const struct store_request *request) {
    return (request->durable || !store->base.has_write_cache) && action_writes(request->action);
}

static void finish(struct file_store_work *work, int code, bool needs_sync) {
    struct store_request *request = request_of(work);
    if (code && code != EMEDIUMTYPE)
        log_error("cannot %s %s at byte %llu: %s", request->action == STORE_READ ? "read" : "write",
                  work->queue->store->path, (unsigned long long)request->offset_bytes,
                  errno_text(code));
    if (needs_sync && !code)
        await_sync(work);
    else
        request->done(request, code);
}

static void finish_transfer(struct file_request *transfer, int code) {
    struct file_store_work *work = container_of(transfer, struct file_store_work, transfer);
    /* Another program has truncated the file. Zeros would pass for the data that was there. */
    if (!code && transfer->transferred_bytes < transfer->length_bytes)
        code = note_fault(work->queue->store, FILE_TRUNCATED);
    finish(work, code, is_durable(work->queue->store, request_of(work)) && !transfer->durable);
}

/* Its durable writes need no sync. */
static bool is_direct_device(const struct backing *backing) {
    return backing->is_device && backing->is_direct;
}

static void start_transfer(struct file_store_work *work, const struct store_request *request) {
    const struct file_store *store = work->queue->store;
    const struct backing *backing = &store->backing;
    struct file_request *transfer = &work->transfer;
    transfer->fd = backing->fd;
    transfer->is_write = request->action == STORE_WRITE;
    transfer->is_direct = backing->is_direct;
    transfer->durable =
        is_durable(store, request) && (store->sync.takes_ranges || is_direct_device(backing));
    transfer->buffer = request->buffer;
    transfer->offset_bytes = request->offset_bytes;
    transfer->length_bytes = (uint32_t)request->length_bytes;
    transfer->done = finish_transfer;
    file_submit(&work->queue->transfers, transfer);
}

static bool is_intact(struct file_store *store) {
    return !store->fault && check_medium(store) == 0;
}

/* Sharing writes back both ranges. Unlike a sync it does not consume a failure of that, so the next
 * flush still gets it. */
static bool share_range(struct file_store *store, const struct store_request *request) {
    struct file_store *source = container_of(request->source, struct file_store_queue, base)->store;
    return is_intact(source) && is_intact(store) &&
           backing_share(&store->backing, request->offset_bytes, request->length_bytes,
                         &source->backing, request->source_offset_bytes) == 0 &&
           is_intact(source);
}

int file_store_share_with(struct store *base, int fd, uint64_t offset_bytes,
                          uint64_t length_bytes) {
    const struct file_store *store = container_of(base, struct file_store, base);
    return backing_share(&(struct backing){.fd = fd}, offset_bytes, length_bytes, &store->backing,
                         offset_bytes);
}

/* The file is checked after an extent is mapped, because a part that was truncated looks like a
 * hole. */
static int do_range(struct file_store *store, struct store_request *request) {
    const struct backing *backing = &store->backing;
    if (request->action == STORE_FLUSH)
        return sync_range(store, request->offset_bytes, request->length_bytes);
    if (request->action == STORE_MAP_EXTENT)
        request->extent_bytes = backing_map_extent(
            backing, request->offset_bytes, request->length_bytes, &request->extent_is_mapped);
    if (request->action == STORE_SHARE)
        request->was_shared = share_range(store, request);
    int code = store->fault ? EMEDIUMTYPE : check_medium(store);
    if (!code && request->action == STORE_DISCARD)
        return backing_discard(backing, request->offset_bytes, request->length_bytes);
    if (!code && request->action == STORE_ZERO)
        return backing_zero(backing, request->offset_bytes, request->length_bytes);
    return code;
}

static void run_range_job(struct job *job) {
    struct file_store_work *work = container_of(job, struct file_store_work, job);
    work->code = do_range(work->queue->store, request_of(work));
}

static void finish_range_job(struct job *job) {
    struct file_store_work *work = container_of(job, struct file_store_work, job);
    const struct store_request *request = request_of(work);
    if (!work->code && request->action == STORE_WRITE)
        start_transfer(work, request);
    else
        finish(work, work->code, is_durable(work->queue->store, request));
}

/* A write beyond a truncation would turn the lost part into a hole, which reads as zeros. So the
 * file's length is checked once in each turn of the loop, on the file systems where that cannot
 * block. */
static bool looks_truncated(struct file_store_queue *queue) {
    struct file_store *store = queue->store;
    uint64_t now_ns = loop_now_ns(queue->transfers.shard->loop), served_bytes = store->served_bytes,
             size_bytes;
    if (store->needs_workers || queue->measured_ns == now_ns)
        return false;
    queue->measured_ns = now_ns;
    if (backing_measure(&store->backing, &size_bytes) != 0 || size_bytes >= served_bytes)
        return false;
    note_fault(store, FILE_TRUNCATED);
    return true;
}

/* Whether a read or a write must first have the file checked on a worker. */
static bool needs_check(struct file_store_queue *queue, const struct store_request *request) {
    const struct file_store *store = queue->store;
    if (store->fault != FILE_HEALTHY)
        return true;
    if (request->action != STORE_WRITE || store->backing.is_device)
        return false;
    /* A write of the last block would give a truncated file its length back, and so hide the loss
     * for good. */
    return request->offset_bytes + request->length_bytes >= store->served_bytes ||
           looks_truncated(queue);
}

static void submit(struct store_queue *base, struct store_request *request) {
    struct file_store_queue *queue = container_of(base, struct file_store_queue, base);
    struct file_store_work *work = (void *)request->workspace;
    work->queue = queue;
    if ((request->action == STORE_READ || request->action == STORE_WRITE) &&
        !needs_check(queue, request)) {
        start_transfer(work, request);
    } else if (request->action == STORE_FLUSH &&
               !(request->length_bytes && queue->store->sync.takes_ranges)) {
        await_sync(work);
    } else {
        work->job = (struct job){.run = run_range_job, .done = finish_range_job};
        job_submit(&queue->store->work_queue, queue->transfers.shard->loop, &work->job);
    }
}

static struct store_queue *queue_of(struct store *base, struct shard *shard) {
    struct file_store *store = container_of(base, struct file_store, base);
    struct file_store_queue *queue = &store->queues[shard->index];
    if (!queue->store) {
        queue->base.submit = submit;
        queue->store = store;
        group_sync_queue_init(&queue->syncs, &store->flushes, &store->work_queue, shard->loop,
                              after_sync);
        file_queue_init(&queue->transfers, store->io, shard, &store->work_queue,
                        store->needs_workers);
        queue->transfers.sync_writes = sync_writes;
    }
    return &queue->base;
}

static void close_store(struct store *base) {
    struct file_store *store = container_of(base, struct file_store, base);
    group_sync_destroy(&store->flushes);
    backing_sync_destroy(&store->sync);
    backing_close(&store->backing);
    free(store->path);
    free(store);
}

bool file_store_was_replaced(struct store *base) {
    const struct file_store *store = container_of(base, struct file_store, base);
    return store->fault == FILE_PATH_LOST && !backing_has_name(&store->backing, store->path);
}

int64_t file_store_allocated_bytes(struct store *base) {
    return backing_allocated_bytes(&container_of(base, struct file_store, base)->backing);
}

int file_store_measure(struct store *base, uint64_t limit_bytes, uint64_t *size_bytes) {
    struct file_store *store = container_of(base, struct file_store, base);
    int code = store->fault ? EMEDIUMTYPE : inspect(store, size_bytes);
    if (!code)
        store->served_bytes = *size_bytes = min64(*size_bytes, limit_bytes);
    return code;
}

static bool find_size(const struct backing *backing, const struct file_store_options *options,
                      uint64_t *size_bytes, struct error *error) {
    const char *path = options->path;
    int code = backing_measure(backing, size_bytes);
    if (code)
        return fail(error, code, "cannot measure %s: %s", path, errno_text(code));
    if (*size_bytes < options->known_bytes)
        return fail(error, EMEDIUMTYPE, "%.200s has %ju bytes, and hosts last saw %ju", path,
                    (uintmax_t)*size_bytes, (uintmax_t)options->known_bytes);
    if (*size_bytes == 0 && !options->may_create)
        return fail(error, ENODATA, "the disk %s is empty; %s", path,
                    backing->is_device ? "load or attach its medium"
                                       : "restore it, or give it a size with 'truncate -s SIZE'");
    if (options->is_capped)
        *size_bytes = min64(*size_bytes, options->least_bytes);
    if (*size_bytes >= options->least_bytes)
        return true;
    if (backing->is_device || backing->is_read_only)
        return fail(error, ENOSPC, "%s has only %s and cannot be extended; lower or remove 'size'",
                    path, size_text(*size_bytes).text);
    if (*size_bytes > 0)
        log_info("extending %s from %s to its 'size'", path, size_text(*size_bytes).text);
    *size_bytes = options->least_bytes;
    code = backing_extend(backing, *size_bytes);
    return !code || fail(error, code, "cannot extend %s to %s: %s", path,
                         size_text(*size_bytes).text, errno_text(code));
}

bool file_store_extend(struct store *base, uint64_t least_bytes, struct error *error) {
    const struct file_store *store = container_of(base, struct file_store, base);
    struct file_store_options options = {
        .path = store->path, .least_bytes = least_bytes, .known_bytes = store->served_bytes};
    uint64_t size_bytes = 0;
    return find_size(&store->backing, &options, &size_bytes, error);
}

static struct store *make_store(const struct backing *backing, uint64_t size_bytes,
                                const struct file_store_options *options, struct error *error) {
    static const struct store_operations operations = {.queue = queue_of, .close = close_store};
    struct file_store *store =
        calloc(1, sizeof *store + options->shard_count * sizeof(struct file_store_queue));
    char *path = strdup(options->path);
    if (!store || !path) {
        free(store);
        free(path);
        fail(error, ENOMEM, "no memory for the disk %s", options->path);
        return NULL;
    }
    store->base = (struct store){.operations = &operations,
                                 .size_bytes = size_bytes,
                                 .block_bytes = options->block_bytes ? options->block_bytes
                                                                     : backing->usual_block_bytes,
                                 .device_id = store->device_id,
                                 .physical_block_bytes = backing->physical_block_bytes,
                                 .is_block_device = backing->is_device,
                                 .layout = backing->layout,
                                 .read_only = backing->is_read_only,
                                 .is_thin = backing->is_thin,
                                 .is_sparse = backing->is_sparse,
                                 .is_rotational = backing->is_rotational,
                                 .has_write_cache = !is_direct_device(backing) ||
                                                    !sysfs_writes_through(backing->file.st_rdev),
                                 .syncs_durable_writes = !is_direct_device(backing)};
    if (!options->never_shares)
        store->base.sharing = backing_sharing(backing, store->base.block_bytes);
    store->backing = *backing;
    store->path = path;
    store->io = options->io;
    store->served_bytes = size_bytes;
    store->needs_workers = !backing->is_device && file_needs_workers(backing->fd);
    if (backing->is_device)
        sysfs_identify_block(backing->file.st_rdev, path, store->device_id);
    store->base.file_digest =
        backing->is_device ? crc32c_add(CRC32C_START, store->device_id, strlen(store->device_id))
                           : backing_digest(backing);
    work_queue_init(&store->work_queue, options->workers, FILE_STORE_THREADS_MAX);
    backing_sync_init(&store->sync, backing, !store->needs_workers);
    group_sync_init(&store->flushes, sync_backing, store->sync.may_overlap);
    return &store->base;
}

/* Refuses a file that starts like a hypervisor's image, but only if it has never been served.
 * Otherwise a host may have written those bytes itself. */
static bool check_image_format(const struct backing *backing,
                               const struct file_store_options *options, struct error *error) {
    _Alignas(PAGE_BYTES) uint8_t page[PAGE_BYTES] = {0};
    const char *format = pread(backing->fd, page, PAGE_BYTES, 0) > 0 ? image_format_of(page) : NULL;
    if (format && options->history == FILE_NEVER_SERVED && !backing->is_device)
        return fail(error, ENOEXEC,
                    "%.200s is a %s image, and hosts would see its format in place of its data; "
                    "convert it with 'qemu-img convert -O raw'",
                    options->path, format);
    if (format)
        log_warning("%s starts as a %s image does, and is served as plain bytes", options->path,
                    format);
    return true;
}

static bool choose_block_size(struct backing *backing, const struct file_store_options *options,
                              struct error *error) {
    uint32_t block_bytes = options->block_bytes ? options->block_bytes : backing->usual_block_bytes;
    if (!options->block_bytes && backing->has_reflinks && options->history == FILE_PERHAPS_SERVED)
        return fail(
            error, EINVAL,
            "%.150s has shared blocks with a copy, so an earlier version may have served it in "
            "blocks of %u or of %u bytes; set 'block_size' to the one that its hosts show",
            options->path, block_bytes, backing->block_bytes);
    if (block_bytes < backing->block_bytes) {
        log_warning("%s is served through the page cache, because its blocks have %u bytes and "
                    "direct I/O needs %u",
                    options->path, block_bytes, backing->block_bytes);
        backing_use_page_cache(backing);
    }
    return true;
}

struct store *file_store_open(const struct file_store_options *options, struct error *error) {
    struct backing backing;
    if ((options->may_create && !backing_create(options->path, options->location, error)) ||
        !backing_open(&backing, options->path, options->location, options->read_only,
                      options->direct, error))
        return NULL;
    uint64_t size_bytes = 0;
    struct store *store = NULL;
    if (check_image_format(&backing, options, error) &&
        choose_block_size(&backing, options, error) &&
        find_size(&backing, options, &size_bytes, error))
        store = make_store(&backing, size_bytes, options, error);
    if (!store)
        backing_close(&backing);
    return store;
}
