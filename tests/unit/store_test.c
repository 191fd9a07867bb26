/* Every kind of store against a model in memory, and the ways in which a file can fail. */
#include "base/random.h"
#include "store/file.h"
#include "store/ram.h"
#include "store/state_file.h"
#include "support/test.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DISK_BYTES (8 * MIB)

static struct {
    char directory[64], path[80];
    struct shard shard;
    struct workers *workers;
    struct file_io *ring, *no_ring;
    unsigned pending_count;
} rig;

static atomic_int sync_count, range_sync_count, next_sync_failure;
static atomic_bool holds_syncs;

/* These two stand in for the C library's, which the store would otherwise call. */
int fdatasync(int __fildes) {
    sync_count++;
    while (holds_syncs)
        usleep(200);
    errno = atomic_exchange(&next_sync_failure, 0);
    return errno ? -1 : (int)syscall(SYS_fdatasync, __fildes);
}

int msync(void *__addr, size_t __len, int __flags) {
    range_sync_count++;
    errno = atomic_exchange(&next_sync_failure, 0);
    return errno ? -1 : (int)syscall(SYS_msync, __addr, __len, __flags);
}

static int start(void **state) {
    struct error error;
    strcpy(rig.directory, "/var/tmp/penstock-store.XXXXXX");
    assert_non_null(mkdtemp(rig.directory));
    (void)snprintf(rig.path, sizeof rig.path, "%s/disk", rig.directory);
    shard_init(&rig.shard, 0, loop_create(&error));
    sync_count = range_sync_count = 0;
    rig.workers = workers_create(&error);
    rig.ring = file_io_create(true, &error);
    rig.no_ring = file_io_create(false, &error);
    return 0;
}

static int stop(void **state) {
    file_io_destroy(rig.ring);
    file_io_destroy(rig.no_ring);
    workers_destroy(rig.workers);
    loop_destroy(rig.shard.loop);
    unlink(rig.path);
    return rmdir(rig.directory);
}

static struct file_store_options file_options(void) {
    return (struct file_store_options){.path = rig.path,
                                       .least_bytes = DISK_BYTES,
                                       .may_create = true,
                                       .shard_count = 1,
                                       .io = rig.ring,
                                       .workers = rig.workers};
}

static struct store *open_file(struct file_store_options options) {
    struct error error;
    struct store *store = file_store_open(&options, &error);
    if (!store)
        fail_msg("%s", error.message);
    return store;
}

struct call {
    struct store_request request;
    int code;
};

static void done(struct store_request *request, int code) {
    container_of(request, struct call, request)->code = code;
    rig.pending_count--;
}

static void submit(struct store *store, struct call *call) {
    struct store_queue *queue = store->operations->queue(store, &rig.shard);
    unsigned expected_count = ++rig.pending_count;
    call->request.done = done;
    queue->submit(queue, &call->request);
    assert_int_equal(rig.pending_count, expected_count);
}

static void await_all(void) {
    while (rig.pending_count > 0)
        loop_turn(rig.shard.loop, LOOP_FOREVER);
}

static struct call perform(struct store *store, struct store_request request) {
    static _Alignas(PAGE_BYTES) uint8_t page[PAGE_BYTES] = {1};
    struct call call = {.request = request};
    if (!request.buffer)
        call.request.buffer = page;
    submit(store, &call);
    await_all();
    return call;
}

static struct call act(struct store *store, enum store_action action, uint64_t offset_bytes,
                       uint64_t length_bytes) {
    return perform(store, (struct store_request){.action = action,
                                                 .offset_bytes = offset_bytes,
                                                 .length_bytes = length_bytes});
}

/* Each round makes more requests at once than a queue passes on, each in a slice of its own. */
static void follows_the_model(struct store *store) {
    enum { SLICES = 2 * FILE_QUEUE_DEPTH, ROUNDS = 6 };
    static const enum store_action actions[] = {STORE_WRITE, STORE_WRITE,   STORE_READ,
                                                STORE_ZERO,  STORE_DISCARD, STORE_FLUSH};
    static struct call calls[SLICES];
    uint8_t *model = calloc(1, DISK_BYTES), *buffers = aligned_alloc(PAGE_BYTES, DISK_BYTES);
    uint32_t slice_bytes = DISK_BYTES / SLICES, blocks = slice_bytes / store->block_bytes;
    struct seeded random = {7};
    for (unsigned round = 0; round <= ROUNDS; round++) {
        for (uint32_t slice = 0; slice < SLICES; slice++) {
            bool is_last = round == ROUNDS;
            uint32_t first = is_last ? 0 : seeded_below(&random, blocks);
            uint32_t count = is_last ? blocks : 1 + seeded_below(&random, blocks - first);
            struct store_request *request = &calls[slice].request;
            *request = (struct store_request){
                .action = is_last ? STORE_READ : actions[seeded_below(&random, 6)],
                .durable = seeded_below(&random, 32) == 0,
                .offset_bytes = slice * slice_bytes + first * store->block_bytes,
                .length_bytes = count * store->block_bytes,
                .buffer = buffers + slice * slice_bytes};
            memset(request->buffer, 1 + (int)seeded_below(&random, 255), slice_bytes);
            if (request->action != STORE_READ && request->action != STORE_FLUSH)
                memset(model + request->offset_bytes,
                       request->action == STORE_WRITE ? request->buffer[0] : 0,
                       request->length_bytes);
            submit(store, &calls[slice]);
        }
        await_all();
        for (const struct call *call = calls; call < calls + SLICES; call++) {
            assert_int_equal(call->code, 0);
            if (call->request.action == STORE_READ)
                assert_true(memcmp(call->request.buffer, model + call->request.offset_bytes,
                                   call->request.length_bytes) == 0);
        }
    }
    free(model);
    free(buffers);
    store->operations->close(store);
}

static void ram_follows_the_model(void **state) {
    struct error error;
    follows_the_model(ram_store_open(DISK_BYTES, 1, &error));
}

static void files_follow_the_model_on_every_path(void **state) {
    for (unsigned way = 0; way < 4; way++) {
        struct file_store_options options = file_options();
        options.io = way & 1 ? rig.ring : rig.no_ring;
        options.direct = way & 2 ? DIRECT_ON : DIRECT_OFF;
        unlink(rig.path);
        follows_the_model(open_file(options));
    }
}

/* Together their queues hold more than the ring, which takes 1,024 requests. */
static void many_busy_disks_overflow_the_ring_and_lose_nothing(void **state) {
    enum { DISKS = 9, REQUESTS = FILE_QUEUE_DEPTH + 1 };
    static _Alignas(PAGE_BYTES) uint8_t pages[DISKS][REQUESTS][PAGE_BYTES];
    static struct call calls[DISKS * REQUESTS];
    struct store *stores[DISKS];
    struct file_store_options options = file_options();
    options.direct = DIRECT_ON;
    for (size_t disk = 0; disk < DISKS; disk++) {
        stores[disk] = open_file(options);
        unlink(rig.path);
    }
    memset(pages, 0xff, sizeof pages);
    for (size_t i = 0; i < array_length(calls); i++) {
        calls[i] = (struct call){{.action = STORE_READ,
                                  .offset_bytes = i % REQUESTS * PAGE_BYTES,
                                  .length_bytes = PAGE_BYTES,
                                  .buffer = pages[i / REQUESTS][i % REQUESTS]},
                                 .code = -1};
        submit(stores[i / REQUESTS], &calls[i]);
    }
    await_all();
    for (size_t i = 0; i < array_length(calls); i++)
        assert_int_equal(calls[i].code, 0);
    assert_null(memchr(pages, 0xff, sizeof pages));
    for (size_t disk = 0; disk < DISKS; disk++)
        stores[disk]->operations->close(stores[disk]);
}

static void a_discard_leaves_a_hole(void **state) {
    struct store *store = open_file(file_options());
    assert_int_equal(act(store, STORE_WRITE, MIB, PAGE_BYTES).code, 0);
    struct store_request extent = act(store, STORE_MAP_EXTENT, 0, DISK_BYTES).request;
    assert_false(extent.extent_is_mapped);
    assert_int_equal(extent.extent_bytes, MIB);
    assert_true(act(store, STORE_MAP_EXTENT, MIB, MIB).request.extent_is_mapped);
    assert_int_equal(act(store, STORE_DISCARD, 0, DISK_BYTES).code, 0);
    extent = act(store, STORE_MAP_EXTENT, 0, DISK_BYTES).request;
    assert_false(extent.extent_is_mapped);
    assert_int_equal(extent.extent_bytes, DISK_BYTES);
    store->operations->close(store);
}

static const struct store_request durable_write = {
    .action = STORE_WRITE, .durable = true, .length_bytes = PAGE_BYTES};

static void only_durable_requests_sync(void **state) {
    for (enum direct_io direct = DIRECT_ON; direct <= DIRECT_OFF; direct++) {
        struct file_store_options options = file_options();
        options.direct = direct;
        struct store *store = open_file(options);
        sync_count = range_sync_count = 0;
        assert_int_equal(act(store, STORE_WRITE, 0, PAGE_BYTES).code, 0);
        assert_int_equal(sync_count + range_sync_count, 0);
        assert_int_equal(perform(store, durable_write).code, 0);
        assert_int_equal(sync_count + range_sync_count, 1);
        assert_int_equal(act(store, STORE_FLUSH, 0, PAGE_BYTES).code, 0);
        assert_int_equal(sync_count + range_sync_count, 2);
        sync_count = 0;
        assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, 0);
        assert_int_equal(sync_count, 1);
        store->operations->close(store);
    }
}

static void skip_unless_ranges_are_synced(void) {
    struct statfs system;
    assert_int_equal(statfs(rig.directory, &system), 0);
    if (system.f_type != EXT4_SUPER_MAGIC && system.f_type != XFS_SUPER_MAGIC)
        skip();
}

/* Writes page `i` of `pages`, which is filled with i + 1, to page `places[i]` of the disk. */
static void submit_writes(struct store *store, struct call *calls, const unsigned *places,
                          size_t count, bool durable) {
    static _Alignas(PAGE_BYTES) uint8_t pages[8][PAGE_BYTES];
    for (size_t i = 0; i < count; i++) {
        calls[i].request =
            (struct store_request){.action = STORE_WRITE,
                                   .durable = durable,
                                   .offset_bytes = places[i] * PAGE_BYTES,
                                   .length_bytes = PAGE_BYTES,
                                   .buffer = memset(pages[i], (int)i + 1, PAGE_BYTES)};
        submit(store, &calls[i]);
    }
}

static void durable_writes_share_a_sync_and_pass_a_stalled_flush(void **state) {
    skip_unless_ranges_are_synced();
    static const unsigned places[] = {9, 3, 4, 700};
    struct call flush = {{.action = STORE_FLUSH}}, writes[array_length(places)];
    struct store *store = open_file(file_options());
    holds_syncs = true;
    submit(store, &flush);
    submit_writes(store, writes, places, array_length(places), true);
    for (uint64_t end_ns = monotonic_ns() + 20 * SECOND_NS;
         rig.pending_count > 1 && monotonic_ns() < end_ns;)
        loop_turn(rig.shard.loop, SECOND_NS);
    unsigned held_count = rig.pending_count;
    holds_syncs = false;
    await_all();
    assert_int_equal(held_count, 1);
    assert_int_equal(range_sync_count, 1);
    for (size_t i = 0; i < array_length(writes); i++)
        assert_int_equal(writes[i].code, 0);
    store->operations->close(store);
}

/* Linux would set that time while it holds a lock that every thread of the server needs. */
static void a_durable_write_does_not_set_the_access_time(void **state) {
    skip_unless_ranges_are_synced();
    struct store *store = open_file(file_options());
    struct stat status;
    assert_int_equal(utimensat(AT_FDCWD, rig.path, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    assert_int_equal(perform(store, durable_write).code, 0);
    assert_int_equal(range_sync_count, 1);
    assert_int_equal(stat(rig.path, &status), 0);
    assert_int_equal(status.st_atime, 1);
    store->operations->close(store);
}

static void a_failed_durable_write_fails_its_batch_and_every_later_flush(void **state) {
    static const unsigned places[] = {1, 5};
    struct call writes[array_length(places)];
    struct store *store = open_file(file_options());
    next_sync_failure = ENOSPC;
    submit_writes(store, writes, places, array_length(places), true);
    await_all();
    assert_int_equal(writes[0].code, ENOSPC);
    assert_int_equal(writes[1].code, ENOSPC);
    assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, ENOSPC);
    assert_int_equal(act(store, STORE_FLUSH, 0, PAGE_BYTES).code, ENOSPC);
    assert_int_equal(file_store_fault(store, &(struct error){0}), FILE_SYNC_FAILED);
    store->operations->close(store);
}

static void a_failed_sync_fails_every_later_one(void **state) {
    struct store *store = open_file(file_options());
    next_sync_failure = ENOSPC;
    assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, ENOSPC);
    assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, ENOSPC);
    assert_int_equal(perform(store, durable_write).code, EMEDIUMTYPE);
    assert_int_equal(act(store, STORE_READ, 0, PAGE_BYTES).code, EMEDIUMTYPE);
    assert_int_equal(file_store_sync(store), ENOSPC);
    store->operations->close(store);
}

static void a_read_past_a_cut_fails(void **state) {
    struct store *store = open_file(file_options());
    assert_int_equal(truncate(rig.path, MIB + 512), 0);
    assert_int_equal(act(store, STORE_READ, MIB, PAGE_BYTES).code, EMEDIUMTYPE);
    store->operations->close(store);
}

static void a_file_is_served_once_and_never_cut(void **state) {
    struct error error;
    struct file_store_options options = file_options();
    struct store *store = open_file(options);
    assert_null(file_store_open(&options, &error));
    assert_int_equal(error.code, EBUSY);
    store->operations->close(store);
    options.least_bytes = MIB;
    store = open_file(options);
    assert_int_equal(store->size_bytes, DISK_BYTES);
    store->operations->close(store);
}

static void an_image_that_qemu_has_open_is_not_written(void **state) {
    struct error error;
    struct file_store_options options = file_options();
    struct flock qemus_lock = {.l_type = F_RDLCK, .l_start = 100, .l_len = 1};
    int fd = open(rig.path, O_RDWR | O_CREAT, 0600);
    assert_int_equal(ftruncate(fd, DISK_BYTES), 0);
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &qemus_lock), 0);
    assert_null(file_store_open(&options, &error));
    assert_int_equal(error.code, EBUSY);
    options.read_only = true;
    struct store *store = open_file(options);
    store->operations->close(store);
    close(fd);
}

static void a_state_file_is_private_and_bounded(void **state) {
    struct error error;
    struct stat file;
    size_t length_bytes = 0;
    assert_null(state_file_read(rig.path, 8, &length_bytes, &error));
    assert_int_equal(error.code, ENOENT);
    assert_true(state_file_replace(rig.path, "a longer one", 12, &error));
    assert_null(state_file_read(rig.path, 8, &length_bytes, &error));
    assert_int_equal(error.code, EFBIG);
    assert_true(state_file_replace(rig.path, "short", 5, &error));
    char *text = state_file_read(rig.path, 8, &length_bytes, &error);
    assert_string_equal(text, "short");
    free(text);
    assert_int_equal(stat(rig.path, &file), 0);
    assert_int_equal(file.st_mode & 0777, 0600);
}

/* As on a full disk, writes beyond this size fail. */
static void limit_files_to(rlim_t size_bytes) {
    struct rlimit limit;
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = min64(size_bytes, limit.rlim_max);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static void expect_error(bool succeeded, const struct error *error, int code, const char *words) {
    assert_false(succeeded);
    assert_int_equal(error->code, code);
    assert_non_null(strstr(error->message, words));
}

static void refused_writes_and_zeros_are_errors(void **state) {
    struct file_store_options options = file_options();
    options.io = rig.no_ring;
    struct store *store = open_file(options);
    limit_files_to(MIB + 512);
    int codes[] = {act(store, STORE_WRITE, MIB, PAGE_BYTES).code,
                   act(store, STORE_ZERO, MIB, PAGE_BYTES).code};
    limit_files_to(RLIM_INFINITY);
    assert_int_equal(codes[0], EFBIG);
    assert_int_equal(codes[1], EFBIG);
    assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, 0);
    store->operations->close(store);
}

static void adjacent_writes_keep_their_own_data_and_errors(void **state) {
    static const unsigned places[] = {0, 1, 2, 254, 255, 256, 257, 1};
    static const int codes[] = {0, 0, 0, 0, 0, EFBIG, EFBIG, 0};
    static const uint8_t contents[] = {1, 8, 3, 4, 5};
    struct call writes[array_length(places)];
    struct store *store = open_file(file_options());
    limit_files_to(MIB + 512);
    submit_writes(store, writes, places, array_length(places), false);
    await_all();
    limit_files_to(RLIM_INFINITY);
    for (size_t i = 0; i < array_length(writes); i++)
        assert_int_equal(writes[i].code, codes[i]);
    for (size_t i = 0; i < array_length(contents); i++) {
        const uint8_t *page =
            act(store, STORE_READ, places[i] * PAGE_BYTES, PAGE_BYTES).request.buffer;
        assert_int_equal(page[0], contents[i]);
        assert_int_equal(page[PAGE_BYTES - 1], contents[i]);
    }
    store->operations->close(store);
}

static void a_disk_that_cannot_be_made_or_extended_is_named(void **state) {
    struct error error;
    char path[100];
    struct file_store_options options = file_options();
    (void)snprintf(path, sizeof path, "%s/absent/disk", rig.directory);
    options.path = path;
    expect_error(file_store_open(&options, &error), &error, ENOENT, "check its directory");

    options = file_options();
    limit_files_to(DISK_BYTES - 1);
    struct store *store = file_store_open(&options, &error);
    limit_files_to(RLIM_INFINITY);
    expect_error(store, &error, EFBIG, "cannot extend");

    assert_int_equal(truncate(rig.path, MIB), 0);
    options.read_only = true;
    expect_error(file_store_open(&options, &error), &error, ENOSPC, "cannot be extended");
    options.least_bytes = MIB;
    store = open_file(options); /* no failed attempt has kept the lock */
    next_sync_failure = EIO;
    assert_int_equal(act(store, STORE_FLUSH, 0, 0).code, 0);
    next_sync_failure = 0;
    store->operations->close(store);
}

static void a_failed_replacement_keeps_the_old_state_file(void **state) {
    struct error error;
    size_t length_bytes;
    assert_true(state_file_replace(rig.path, "old", 3, &error));
    limit_files_to(4);
    bool replaced = state_file_replace(rig.path, "the new one", 11, &error);
    limit_files_to(RLIM_INFINITY);
    expect_error(replaced, &error, EFBIG, "cannot write");
    char *text = state_file_read(rig.path, 100, &length_bytes, &error);
    assert_string_equal(text, "old");
    free(text); /* and `stop` finds no draft left in the directory */
}

static void a_bad_state_path_is_named(void **state) {
    struct error error;
    size_t length_bytes;
    char path[PATH_MAX + 1] = {0};
    memset(path, 'a', PATH_MAX);
    expect_error(state_file_replace(path, "", 0, &error), &error, ENAMETOOLONG, "too long");
    expect_error(make_private_directory(path, &error), &error, ENAMETOOLONG, "too long");
    expect_error(sync_parent_directory(path, &error), &error, ENAMETOOLONG, "too long");
    (void)snprintf(path, sizeof path, "%s/below", rig.path);
    expect_error(state_file_remove(path, &error), &error, ENOENT, "cannot open the directory");
    assert_int_equal(mkdir(rig.path, 0700), 0);
    expect_error(state_file_read(rig.path, 8, &length_bytes, &error), &error, EISDIR,
                 "cannot read");
    expect_error(state_file_replace(rig.path, "", 0, &error), &error, EISDIR, "cannot replace");
    expect_error(state_file_remove(rig.path, &error), &error, EISDIR, "cannot remove");
    assert_int_equal(rmdir(rig.path), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(ram_follows_the_model),
        TEST(files_follow_the_model_on_every_path),
        TEST(many_busy_disks_overflow_the_ring_and_lose_nothing),
        TEST(a_discard_leaves_a_hole),
        TEST(only_durable_requests_sync),
        TEST(durable_writes_share_a_sync_and_pass_a_stalled_flush),
        TEST(a_durable_write_does_not_set_the_access_time),
        TEST(a_failed_durable_write_fails_its_batch_and_every_later_flush),
        TEST(a_failed_sync_fails_every_later_one),
        TEST(a_read_past_a_cut_fails),
        TEST(a_file_is_served_once_and_never_cut),
        TEST(an_image_that_qemu_has_open_is_not_written),
        TEST(a_state_file_is_private_and_bounded),
        TEST(refused_writes_and_zeros_are_errors),
        TEST(adjacent_writes_keep_their_own_data_and_errors),
        TEST(a_disk_that_cannot_be_made_or_extended_is_named),
        TEST(a_failed_replacement_keeps_the_old_state_file),
        TEST(a_bad_state_path_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
