/* Runs a fixed range of seeds for each scenario, and checks that they reach the hard cases. */
#include "sim/runner.h"
#include "support/test.h"

enum { SEEDS = 400 };

static void seeds_pass_and_reach_the_hard_cases(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, SEEDS, &(struct choices){0}, false, &statistics), 0);
    for (unsigned fault = 0; fault < FAULT_KINDS; fault++)
        assert_true(statistics.faults[fault] > 0);
    assert_true(statistics.sectors_checked > 0 && statistics.failed_requests > 0);
}

static void aborts_cut_transfers_short(void **state) {
    struct sim_statistics statistics = {0};
    struct choices choices = {.scenario = "aborts", .transport = *state};
    assert_int_equal(run_seeds(0, 40, &choices, false, &statistics), 0);
    assert_true(statistics.aborted_commands > 0 && statistics.aborted_transfers > 0);
}

static void a_small_server_offers_only_what_fits(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, 20, &(struct choices){"crowded"}, false, &statistics), 0);
    assert_true(statistics.sectors_checked > 0);
}

static void a_reset_fences_writes_that_the_server_has_yet_to_read(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, 100, &(struct choices){"failover"}, false, &statistics), 0);
    assert_true(statistics.faults[FAULT_PORTAL] > 0);
}

static void an_old_write_never_lands_on_one_from_another_path(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, 100, &(struct choices){"multipath"}, false, &statistics), 0);
    assert_true(statistics.faults[FAULT_STALL] > 0 && statistics.faults[FAULT_SILENCE] > 0);
}

/* The adapter on which Linux's NFS client wrapped its send queue. */
static void rpc_runs_on_mlx4(void **state) {
    struct sim_statistics statistics = {0};
    struct choices choices = {.transport = "rpc", .profile = "mlx4"};
    assert_int_equal(run_seeds(0, 40, &choices, false, &statistics), 0);
    assert_true(statistics.sectors_checked > 0);
}

static void a_seed_replays_exactly(void **state) {
    struct sim_statistics first = {0}, second = {0};
    run_seeds(0, 20, &(struct choices){0}, false, &first);
    for (uint64_t seed = 0; seed < 20; seed++)
        run_seeds(seed, 1, &(struct choices){0}, false, &second);
    assert_true(first.requests > 0);
    assert_memory_equal(&first, &second, sizeof first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(seeds_pass_and_reach_the_hard_cases),
        {"aborts_cut_iser_transfers_short", aborts_cut_transfers_short, .initial_state = "iser"},
        {"aborts_cut_srp_transfers_short", aborts_cut_transfers_short, .initial_state = "srp"},
        cmocka_unit_test(a_small_server_offers_only_what_fits),
        cmocka_unit_test(a_reset_fences_writes_that_the_server_has_yet_to_read),
        cmocka_unit_test(an_old_write_never_lands_on_one_from_another_path),
        cmocka_unit_test(rpc_runs_on_mlx4),
        cmocka_unit_test(a_seed_replays_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
