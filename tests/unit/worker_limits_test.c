/* How many worker threads one export or one file can hold. */
#include "store/file.h"
#include "support/export_rig.h"
#include "support/gate.h"

#include <fcntl.h>

#define rig export_rig

static struct gate gate;
static unsigned done_count;

static int set_up(void **state) {
    gate = (struct gate){0};
    done_count = 0;
    export_rig_start(true);
    return 0;
}

static int tear_down(void **state) {
    export_rig_stop();
    return 0;
}

static void run_job(struct job *job) {
    gate_pass(&gate);
}

static void count_job(struct job *job) {
    done_count++;
}

static void a_17th_call_of_an_export_waits(void **state) {
    static struct job jobs[16 + 1];
    struct file file;
    const char *rest;
    assert_int_equal(file_admit_path(&file, &rig.caller, rig.export.path, &rest), 0);
    for (size_t i = 0; i < array_length(jobs); i++) {
        jobs[i] = (struct job){.run = run_job, .done = count_job};
        job_submit(file_work_queue(&file), rig.loop, &jobs[i]);
    }
    unsigned held_count = gate_release(&gate, rig.loop, 16);
    turn_until(rig.loop, done_count == array_length(jobs));
    file_close(&file);
    assert_int_equal(held_count, 16);
}

static atomic_bool all_are_submitted;

static void run_slowly(struct job *job) {
    do
        usleep(5000);
    while (!all_are_submitted);
}

/* Each slow job that ends makes room for one more thread. */
static void slow_calls_raise_an_exports_workers_to_128_for_a_while(void **state) {
    enum { SLOW_JOBS = 150 };
    static struct job jobs[SLOW_JOBS + 128 + 1];
    struct file file;
    const char *rest;
    assert_int_equal(file_admit_path(&file, &rig.caller, rig.export.path, &rest), 0);
    struct work_queue *queue = file_work_queue(&file);
    for (size_t i = 0; i < array_length(jobs); i++) {
        jobs[i] = (struct job){.run = i < SLOW_JOBS ? run_slowly : run_job, .done = count_job};
        job_submit(queue, rig.loop, &jobs[i]);
    }
    all_are_submitted = true;
    unsigned held_count = gate_release(&gate, rig.loop, 128);
    turn_until(rig.loop, done_count == array_length(jobs));
    assert_int_equal(held_count, 128);
    for (int attempt = 0; queue->threads_max != 16; attempt++) {
        assert_true(attempt < 100); /* on a busy machine, even this job can be slow */
        queue->last_slow_job_ns -= SECOND_NS;
        done_count = 0;
        job_submit(queue, rig.loop, &jobs[SLOW_JOBS]);
        turn_until(rig.loop, done_count == 1);
    }
}

static bool holds_discards;

/* Takes the place of the C library's. */
int fallocate(int fd, int mode, off_t offset, off_t len) {
    if (holds_discards)
        gate_pass(&gate);
    return 0;
}

static void count_request(struct store_request *request, int code) {
    done_count += code == 0;
}

static void a_33rd_blocking_request_of_a_file_waits(void **state) {
    static struct store_request requests[32 + 1];
    struct error error;
    write_local("disk", "");
    assert_int_equal(truncate("disk", MIB), 0);
    struct store *store = file_store_open(
        &(struct file_store_options){
            .path = "disk", .shard_count = 1, .io = rig.options.io, .workers = rig.options.workers},
        &error);
    assert_non_null(store);
    struct store_queue *queue = store->operations->queue(store, &rig.shards[0]);
    holds_discards = true;
    for (size_t i = 0; i < array_length(requests); i++) {
        requests[i] = (struct store_request){
            .action = STORE_DISCARD, .length_bytes = MIB, .done = count_request};
        queue->submit(queue, &requests[i]);
    }
    unsigned held_count = gate_release(&gate, rig.loop, 32);
    turn_until(rig.loop, done_count == array_length(requests));
    store->operations->close(store);
    assert_int_equal(held_count, 32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_17th_call_of_an_export_waits, set_up, tear_down),
        cmocka_unit_test_setup_teardown(slow_calls_raise_an_exports_workers_to_128_for_a_while,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_33rd_blocking_request_of_a_file_waits, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
