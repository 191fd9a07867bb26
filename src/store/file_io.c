/* Chooses between io_uring, a read that cannot block, and a worker for each request, and finishes
 * short transfers. */
#include "store/file_io.h"

#include "base/log.h"

#include <errno.h>
#include <liburing.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <sys/vfs.h>

enum {
    RING_SUBMISSIONS = 128,
    RING_COMPLETIONS = 1024,
    JOB_WRITES_MAX = 64,
    /* With a few at once, a write need not wait for the sync of those before it. With many, each
     * write would have a sync to itself. */
    DURABLE_JOBS_MAX = 4,
    /* A device completes a batch all at once, and would be idle while a whole queue's worth was
     * reaped and submitted again. */
    DIRECT_BATCH_MAX = 4,
};
#define JOB_BYTES_MAX MIB
#define RESUBMIT_DELAY_NS MILLISECOND_NS

struct file_ring {
    struct io_uring uring;
    struct loop *loop;
    unsigned requests; /* never more than RING_COMPLETIONS, so that none overflows */
    bool has_failed;   /* it takes no more requests */
    struct deferred submit;
    struct timer resubmit;
    struct poller poller;
    struct watch watch;
};

struct file_io {
    atomic_bool may_use_io_uring;
    struct file_ring *rings[SHARDS_MAX];
    struct workers *writers[SHARDS_MAX];
};

static struct iovec remainder_of(const struct file_request *request) {
    return (struct iovec){request->buffer + request->transferred_bytes,
                          request->length_bytes - request->transferred_bytes};
}

static off_t position_of(const struct file_request *request) {
    return (off_t)(request->offset_bytes + request->transferred_bytes);
}

static int flags_of(const struct file_request *request) {
    return request->is_direct && request->durable ? RWF_DSYNC : 0;
}

/* Takes the result of one system call: a count, or a negated errno value. Returns true if the
 * request has finished. */
static bool account(struct file_request *request, ssize_t result) {
    if (result == -EINTR)
        return false;
    if (result < 0)
        request->code = (int)-result;
    else if (result == 0 && request->is_write && request->length_bytes > 0)
        request->code = EIO;
    else
        request->transferred_bytes += (uint32_t)result;
    return result <= 0 || request->transferred_bytes == request->length_bytes;
}

static ssize_t transfer(const struct file_request *request, int flags) {
    struct iovec remainder = remainder_of(request);
    ssize_t result = request->is_write
                         ? pwritev2(request->fd, &remainder, 1, position_of(request), flags)
                         : preadv2(request->fd, &remainder, 1, position_of(request), flags);
    return result < 0 ? -errno : result;
}

static void transfer_rest(struct file_request *request) {
    while (!account(request, transfer(request, flags_of(request))))
        continue;
}

struct file_run file_run_from(const struct file_request *first) {
    struct file_run run = {.length_bytes = first->length_bytes, .next = first->next_in_job};
    for (; run.next && run.next->offset_bytes == first->offset_bytes + run.length_bytes &&
           run.next->fd == first->fd;
         run.next = run.next->next_in_job)
        run.length_bytes += run.next->length_bytes;
    return run;
}

/* Writes a run with one system call. Whatever that leaves is tried again by itself, so that each
 * write gets its own error. Returns the next write of the chain. */
static struct file_request *write_run(struct file_request *first) {
    struct iovec parts[JOB_WRITES_MAX];
    int count = 0;
    struct file_request *end = file_run_from(first).next;
    for (struct file_request *request = first; request != end; request = request->next_in_job)
        parts[count++] = remainder_of(request);
    ssize_t result =
        count > 1 ? pwritev(first->fd, parts, count, position_of(first))
                  : pwrite(first->fd, first->buffer, first->length_bytes, position_of(first));
    size_t written_bytes = result > 0 ? (size_t)result : 0;
    for (struct file_request *request = first; request != end; request = request->next_in_job) {
        request->transferred_bytes = (uint32_t)min_size(written_bytes, request->length_bytes);
        written_bytes -= request->transferred_bytes;
        if (request->transferred_bytes < request->length_bytes)
            transfer_rest(request);
    }
    return end;
}

static void run_transfer(struct job *job) {
    transfer_rest(container_of(job, struct file_request, job));
}

static void run_cached_writes(struct job *job) {
    for (struct file_request *next = container_of(job, struct file_request, job); next;)
        next = write_run(next);
}

static void run_durable_writes(struct job *job) {
    struct file_request *request = container_of(job, struct file_request, job);
    run_cached_writes(job);
    int code = request->queue->sync_writes(request->queue, request);
    for (; request; request = request->next_in_job)
        if (!request->code)
            request->code = code;
}

static void finish_job(struct job *job) {
    struct file_request *next = container_of(job, struct file_request, job);
    while (next) {
        struct file_request *request = next;
        next = request->next_in_job;
        request->done(request, request->code);
    }
}

static void finish_durable_writes(struct job *job) {
    struct file_queue *queue = container_of(job, struct file_request, job)->queue;
    queue->durable_jobs--;
    if (!list_is_empty(&queue->durable_writes))
        loop_defer(queue->shard->loop, &queue->dispatch);
    finish_job(job);
}

static void submit_job(struct work_queue *work_queue, struct file_request *first,
                       void (*run)(struct job *), void (*done)(struct job *)) {
    first->job = (struct job){.run = run, .done = done};
    job_submit(work_queue, first->queue->shard->loop, &first->job);
}

static void give_to_worker(struct file_request *request) {
    submit_job(request->queue->work_queue, request, run_transfer, finish_job);
}

static void complete_from_ring(struct file_ring *ring, struct file_request *request, int result) {
    struct file_queue *queue = request->queue;
    ring->requests--;
    queue->requests_in_ring--;
    if (!list_is_empty(&queue->waiting))
        loop_defer(ring->loop, &queue->dispatch);
    /* io_uring may give up on a call that would block, or when it cannot start a thread. Some file
     * systems refuse its first try, which must not block, and older kernels pass that on. */
    if (result == -EAGAIN || result == -ECANCELED || result == -EOPNOTSUPP ||
        !account(request, result))
        give_to_worker(request);
    else
        request->done(request, request->code);
}

static bool reap(struct poller *poller) {
    struct file_ring *ring = container_of(poller, struct file_ring, poller);
    struct io_uring_cqe *completion;
    bool found = false;
    while (io_uring_cq_ready(&ring->uring) > 0 &&
           io_uring_peek_cqe(&ring->uring, &completion) == 0) {
        struct file_request *request = io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&ring->uring, completion);
        complete_from_ring(ring, request, result);
        found = true;
    }
    return found;
}

static void ring_ready(struct watch *watch, uint32_t events UNUSED) {
    struct file_ring *ring = container_of(watch, struct file_ring, watch);
    loop_add_poller(ring->loop, &ring->poller);
    reap(&ring->poller);
}

/* The kernel reads the submission queue only inside the call, so what it left can be taken back. */
static void abandon_ring(struct file_ring *ring, int code) {
    struct io_uring_sq *entries = &ring->uring.sq;
    log_warning("io_uring has failed (%s): worker threads carry file data", errno_text(code));
    ring->has_failed = true;
    for (unsigned index = *entries->khead; index != entries->sqe_tail; index++) {
        uint64_t address = entries->sqes[index & *entries->kring_mask].user_data;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): io_uring keeps pointers as numbers
        complete_from_ring(ring, (struct file_request *)(uintptr_t)address, -ECANCELED);
    }
    *entries->ktail = entries->sqe_head = entries->sqe_tail = *entries->khead;
}

/* The kernel leaves entries behind when it is short of memory. */
static void enter_kernel(struct file_ring *ring) {
    int code = ring->has_failed ? 0 : -io_uring_submit(&ring->uring);
    if (code > 0 && code != EAGAIN && code != EBUSY && code != EINTR && code != ENOMEM)
        abandon_ring(ring, code);
    else if (io_uring_sq_ready(&ring->uring) > 0)
        timer_start(ring->loop, &ring->resubmit, RESUBMIT_DELAY_NS);
}

static void submit_ring(struct deferred *deferred) {
    struct file_ring *ring = container_of(deferred, struct file_ring, submit);
    enter_kernel(ring);
    reap(&ring->poller); /* cached reads have finished already */
    if (ring->requests > 0)
        loop_add_poller(ring->loop, &ring->poller);
}

static void resubmit_ring(struct timer *timer) {
    submit_ring(&container_of(timer, struct file_ring, resubmit)->submit);
}

static int create_ring(struct io_uring *uring, unsigned flags) {
    struct io_uring_params parameters = {.flags = IORING_SETUP_CQSIZE | flags,
                                         .cq_entries = RING_COMPLETIONS};
    return -io_uring_queue_init_params(RING_SUBMISSIONS, uring, &parameters);
}

static bool open_uring(struct io_uring *uring, struct error *error) {
    /* A running loop enters the kernel on every turn, so a completion need not interrupt it. */
    int code = create_ring(uring, IORING_SETUP_COOP_TASKRUN);
    if (code == EINVAL) /* before Linux 5.19 */
        code = create_ring(uring, 0);
    /* By default all files share a few threads, and one stalled disk would take them all. With this
     * limit lifted, the queues' own depths are the only one. Linux 5.15 was the first to allow
     * that. */
    unsigned threads_max[2] = {RING_COMPLETIONS, RING_COMPLETIONS};
    if (!code && (code = -io_uring_register_iowq_max_workers(uring, threads_max)))
        io_uring_queue_exit(uring);
    if (!code)
        return true;
    const char *cure =
        "allow it in the container's seccomp profile or with sysctl kernel.io_uring_disabled=0";
    if (code == EINVAL)
        cure = "it takes Linux 5.15 or later";
    else if (code == ENOMEM || code == EMFILE)
        cure = "raise the limits on locked memory and open files";
    return fail(error, code,
                "io_uring is not available (%s), so slower worker threads carry file data; %s",
                errno_text(code), cure);
}

bool file_io_check_io_uring(struct error *error) {
    struct io_uring uring;
    if (!open_uring(&uring, error))
        return false;
    io_uring_queue_exit(&uring);
    return true;
}

static bool open_ring(struct file_ring *ring, struct loop *loop, struct error *error) {
    if (!open_uring(&ring->uring, error))
        return false;
    ring->loop = loop;
    ring->submit.run = submit_ring;
    ring->resubmit.expired = resubmit_ring;
    ring->poller.poll = reap;
    ring->watch = (struct watch){.ready = ring_ready, .fd = ring->uring.ring_fd};
    if (loop_watch(loop, &ring->watch, EPOLLIN))
        return true;
    io_uring_queue_exit(&ring->uring);
    return false;
}

static struct file_ring *ring_of(const struct file_queue *queue) {
    struct file_io *io = queue->io;
    struct file_ring **entry = &io->rings[queue->shard->index];
    if (*entry || !atomic_load_explicit(&io->may_use_io_uring, memory_order_relaxed))
        return *entry;
    struct file_ring *ring = calloc(1, sizeof *ring);
    struct error error = {ENOMEM,
                          "there is no memory for io_uring, so worker threads carry file data"};
    if (ring && open_ring(ring, queue->shard->loop, &error))
        return *entry = ring;
    free(ring);
    if (atomic_exchange(&io->may_use_io_uring, false))
        log_info("%s", error.message);
    return NULL;
}

static bool give_to_ring(struct file_ring *ring, struct file_request *request) {
    if (ring->requests == RING_COMPLETIONS)
        return false;
    if (io_uring_sq_space_left(&ring->uring) == 0)
        enter_kernel(ring);
    struct io_uring_sqe *entry = ring->has_failed ? NULL : io_uring_get_sqe(&ring->uring);
    if (!entry)
        return false;
    io_uring_prep_rw(request->is_write ? IORING_OP_WRITE : IORING_OP_READ, entry, request->fd,
                     request->buffer, request->length_bytes, request->offset_bytes);
    entry->rw_flags = flags_of(request);
    io_uring_sqe_set_data(entry, request);
    ring->requests++;
    request->queue->requests_in_ring++;
    if (request->is_direct && io_uring_sq_ready(&ring->uring) >= DIRECT_BATCH_MAX)
        enter_kernel(ring);
    loop_defer(ring->loop, &ring->submit);
    return true;
}

static bool read_from_cache(struct file_request *request) {
    if (request->is_write || request->is_direct || request->queue->needs_workers)
        return false;
    ssize_t result = transfer(request, RWF_NOWAIT);
    return result > 0 && account(request, result);
}

static struct list *list_for(struct file_queue *queue, const struct file_request *request) {
    if (!request->is_write || request->is_direct)
        return &queue->waiting;
    return request->durable ? &queue->durable_writes : &queue->cached_writes;
}

/* One thread, because a file system takes a file's cached writes one at a time. A block device
 * would take more, but normally has direct I/O. */
static struct work_queue *write_queue_of(struct file_queue *queue) {
    struct workers **writers = &queue->io->writers[queue->shard->index];
    if (!*writers)
        *writers = workers_create(&(struct error){0});
    if (!queue->write_queue.workers)
        work_queue_init(&queue->write_queue, *writers, 1);
    return *writers ? &queue->write_queue : queue->work_queue;
}

/* Most file systems cannot write to the page cache without a thread. io_uring would run such writes
 * one at a time for each of 64 hash values of the inode, so that one stalled file could stop
 * another. Instead one job carries a run of them, which pay for its two thread switches together.
 */
static struct file_request *chain_writes(struct list *writes) {
    struct file_request *first = container_of(list_pop(writes), struct file_request, node);
    struct file_request *last = first;
    size_t total_bytes = first->length_bytes;
    for (unsigned count = 1;
         count < JOB_WRITES_MAX && total_bytes < JOB_BYTES_MAX && !list_is_empty(writes); count++) {
        last->next_in_job = container_of(list_pop(writes), struct file_request, node);
        last = last->next_in_job;
        total_bytes += last->length_bytes;
    }
    return first;
}

static void start_cached_writes(struct file_queue *queue) {
    while (!list_is_empty(&queue->cached_writes))
        submit_job(write_queue_of(queue), chain_writes(&queue->cached_writes), run_cached_writes,
                   finish_job);
    for (; !list_is_empty(&queue->durable_writes) && queue->durable_jobs < DURABLE_JOBS_MAX;
         queue->durable_jobs++)
        submit_job(queue->work_queue, chain_writes(&queue->durable_writes), run_durable_writes,
                   finish_durable_writes);
}

static void dispatch(struct deferred *deferred) {
    struct file_queue *queue = container_of(deferred, struct file_queue, dispatch);
    start_cached_writes(queue);
    struct list finished;
    list_init(&finished);
    while (!list_is_empty(&queue->waiting) && queue->requests_in_ring < FILE_QUEUE_DEPTH) {
        struct file_request *request =
            container_of(list_pop(&queue->waiting), struct file_request, node);
        bool suits_ring = !queue->needs_workers && (!request->is_write || request->is_direct);
        struct file_ring *ring = suits_ring ? ring_of(queue) : NULL;
        if (ring && give_to_ring(ring, request))
            continue;
        if (read_from_cache(request))
            list_append(&finished, &request->node);
        else
            give_to_worker(request);
    }
    /* Last, because the final `done` may free the queue. */
    for (struct list_node *node; (node = list_pop(&finished));) {
        struct file_request *request = container_of(node, struct file_request, node);
        request->done(request, 0);
    }
}

void file_submit(struct file_queue *queue, struct file_request *request) {
    request->queue = queue;
    request->code = 0;
    request->transferred_bytes = 0;
    request->next_in_job = NULL;
    list_append(list_for(queue, request), &request->node);
    loop_defer(queue->shard->loop, &queue->dispatch);
}

bool file_needs_workers(int fd) {
    static const __fsword_t local_types[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                             F2FS_SUPER_MAGIC, TMPFS_MAGIC};
    struct statfs found;
    if (fstatfs(fd, &found) != 0)
        return true;
    for (size_t index = 0; index < array_length(local_types); index++)
        if (found.f_type == local_types[index])
            return false;
    return true;
}

void file_queue_init(struct file_queue *queue, struct file_io *io, struct shard *shard,
                     struct work_queue *work_queue, bool needs_workers) {
    *queue = (struct file_queue){.io = io,
                                 .shard = shard,
                                 .work_queue = work_queue,
                                 .dispatch.run = dispatch,
                                 .needs_workers = needs_workers};
    list_init(&queue->waiting);
    list_init(&queue->cached_writes);
    list_init(&queue->durable_writes);
}

struct file_io *file_io_create(bool may_use_io_uring, struct error *error) {
    struct file_io *io = calloc(1, sizeof *io);
    if (!io) {
        fail(error, ENOMEM, "no memory for file I/O");
        return NULL;
    }
    atomic_init(&io->may_use_io_uring, may_use_io_uring);
    return io;
}

void file_io_destroy(struct file_io *io) {
    for (size_t index = 0; index < array_length(io->rings); index++) {
        struct file_ring *ring = io->rings[index];
        workers_destroy(io->writers[index]);
        if (!ring)
            continue;
        deferred_cancel(&ring->submit);
        timer_cancel(ring->loop, &ring->resubmit);
        loop_remove_poller(ring->loop, &ring->poller);
        loop_unwatch(ring->loop, &ring->watch);
        io_uring_queue_exit(&ring->uring);
        free(ring);
    }
    free(io);
}
