/* The group sync, over a sync that the test can hold up and make fail. */
#include "store/group_sync.h"
#include "support/pair_rig.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum { PENDING = -1 };

struct waiter {
    struct group_sync_request request;
    int result;
};

static struct loop *loop;
static struct workers *workers;
static struct work_queue work_queue;
static struct group_sync group;
static struct group_sync_queue queues[3]; /* as three shards would have */

/* The first `allowed_count` syncs may return, and the rest wait. Like Linux, it fails only once. */
static atomic_int started_count, allowed_count, running_count, next_failure;
static atomic_bool has_overlapped, was_only_data;

static int sync_file(struct group_sync *syncing, bool only_data) {
    if (++running_count > 1)
        has_overlapped = true;
    was_only_data = only_data;
    int number = ++started_count;
    while (number > allowed_count)
        usleep(200);
    running_count--;
    return atomic_exchange(&next_failure, 0);
}

static int set_up(void **state) {
    struct error error;
    loop = loop_create(&error);
    workers = workers_create(&error);
    work_queue_init(&work_queue, workers, 4);
    group_sync_init(&group, sync_file, false);
    for (size_t index = 0; index < array_length(queues); index++)
        group_sync_queue_init(&queues[index], &group, &work_queue, loop, NULL);
    started_count = next_failure = 0;
    allowed_count = INT32_MAX;
    has_overlapped = false;
    return 0;
}

static int tear_down(void **state) {
    allowed_count = INT32_MAX;
    workers_destroy(workers);
    loop_destroy(loop);
    group_sync_destroy(&group);
    return 0;
}

static void note_result(struct group_sync_request *request, int code) {
    container_of(request, struct waiter, request)->result = code;
}

static void add(struct group_sync_queue *queue, struct waiter *waiter) {
    waiter->result = PENDING;
    waiter->request.done = note_result;
    group_sync_add(queue, &waiter->request);
}

static void submit(struct group_sync_queue *queue, struct waiter *waiter) {
    add(queue, waiter);
    group_sync_start(queue);
}

static int await_result(struct waiter *waiter) {
    turn_until(loop, waiter->result != PENDING);
    return waiter->result;
}

static int flush(struct group_sync_queue *queue, struct group_sync_request request) {
    struct waiter waiter = {request};
    submit(queue, &waiter);
    return await_result(&waiter);
}

static const struct group_sync_request plain;

static void a_running_sync_covers_no_later_request(void **state) {
    static struct waiter first, later[3];
    allowed_count = 0;
    submit(&queues[0], &first);
    turn_until(loop, started_count == 1);
    for (size_t index = 0; index < array_length(later); index++)
        submit(&queues[0], &later[index]);
    allowed_count = 1;
    assert_int_equal(await_result(&first), 0);
    for (size_t index = 0; index < array_length(later); index++)
        assert_int_equal(later[index].result, PENDING);
    allowed_count = INT32_MAX;
    for (size_t index = 0; index < array_length(later); index++)
        assert_int_equal(await_result(&later[index]), 0);
    assert_int_equal(started_count, 2);
}

static void a_batch_syncs_metadata_if_any_request_needs_it(void **state) {
    static struct waiter data = {{.only_data = true}}, metadata;
    assert_int_equal(flush(&queues[0], data.request), 0);
    assert_true(was_only_data);
    add(&queues[0], &metadata);
    submit(&queues[0], &data);
    assert_int_equal(await_result(&data), 0);
    assert_int_equal(metadata.result, 0);
    assert_false(was_only_data);
    assert_int_equal(started_count, 2);
}

static size_t count_callers(void) {
    size_t count = 0;
    pthread_mutex_lock(&group.lock);
    list_each (node, &group.callers)
        count++;
    pthread_mutex_unlock(&group.lock);
    return count;
}

static void shards_that_wait_together_share_one_sync_and_its_failure(void **state) {
    static struct waiter first, data = {{.only_data = true}}, metadata;
    allowed_count = 0;
    submit(&queues[0], &first);
    turn_until(loop, started_count == 1);
    submit(&queues[1], &data);
    submit(&queues[2], &metadata);
    turn_until(loop, count_callers() == 2);
    allowed_count = 1;
    assert_int_equal(await_result(&first), 0);
    next_failure = ENOSPC;
    allowed_count = INT32_MAX;
    assert_int_equal(await_result(&data), ENOSPC);
    assert_int_equal(await_result(&metadata), ENOSPC);
    assert_false(was_only_data || has_overlapped);
    assert_int_equal(started_count, 2);
}

static void syncs_that_may_overlap_do_not_wait_for_each_other(void **state) {
    static struct waiter first, second;
    group.may_overlap = true;
    allowed_count = 0;
    submit(&queues[0], &first);
    submit(&queues[1], &second);
    turn_until(loop, started_count == 2);
    allowed_count = INT32_MAX;
    assert_int_equal(await_result(&first), 0);
    assert_int_equal(await_result(&second), 0);
    assert_true(has_overlapped);
}

static void a_write_fails_if_another_sync_took_its_failure(void **state) {
    struct group_sync_request write = {.checks_failures = true};
    write.failures_before_write = group_sync_failure_count(&group);
    next_failure = ENOSPC;
    assert_int_equal(flush(&queues[1], plain), ENOSPC);
    assert_int_equal(flush(&queues[0], write), EIO);
    assert_int_equal(flush(&queues[0], plain), 0);
    write.failures_before_write = group_sync_failure_count(&group);
    assert_int_equal(flush(&queues[0], write), 0);
}

static void fail_the_first(struct group_sync_queue *queue, struct list *batch) {
    group_sync_request_at(list_first(batch))->code = ESTALE;
}

static void the_hook_follows_only_a_success_and_may_fail_a_request(void **state) {
    static struct waiter first, second;
    queues[0].after_sync = fail_the_first;
    add(&queues[0], &first);
    submit(&queues[0], &second);
    assert_int_equal(await_result(&first), ESTALE);
    assert_int_equal(await_result(&second), 0);
    next_failure = EIO;
    assert_int_equal(flush(&queues[0], plain), EIO);
}

static struct group_sync_queue *own_queue;

static void free_queue(struct group_sync_request *request, int code) {
    free(own_queue);
    note_result(request, code);
}

/* ASan reports any later use of the queue. */
static void the_last_request_may_free_the_queue(void **state) {
    static struct waiter waiter;
    own_queue = malloc(sizeof *own_queue);
    group_sync_queue_init(own_queue, &group, &work_queue, loop, NULL);
    add(own_queue, &waiter);
    waiter.request.done = free_queue;
    group_sync_start(own_queue);
    assert_int_equal(await_result(&waiter), 0);
}

#define test(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        test(a_running_sync_covers_no_later_request),
        test(a_batch_syncs_metadata_if_any_request_needs_it),
        test(shards_that_wait_together_share_one_sync_and_its_failure),
        test(syncs_that_may_overlap_do_not_wait_for_each_other),
        test(a_write_fails_if_another_sync_took_its_failure),
        test(the_hook_follows_only_a_success_and_may_fail_a_request),
        test(the_last_request_may_free_the_queue),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
