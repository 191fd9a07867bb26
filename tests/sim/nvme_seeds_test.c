/* Runs seeds and scenarios in which every host speaks NVMe, over RDMA, TCP or one path of each. */
#include "adapters/adapters.h"
#include "sim/runner.h"
#include "support/test.h"

static struct sim_statistics run(uint64_t first_seed, uint64_t count, struct choices choices) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(first_seed, count, &choices, false, &statistics), 0);
    assert_true(statistics.sectors_checked > 0);
    return statistics;
}

static void seeds_pass_and_reach_the_hard_cases(void **state) {
    struct sim_statistics statistics = run(0, 150, (struct choices){.transport = *state});
    for (unsigned fault = 0; fault < FAULT_KINDS; fault++)
        assert_true(statistics.faults[fault] > 0);
    assert_true(statistics.failed_requests > 0 && statistics.lost_writes > 0);
}

static void no_write_of_a_lost_controller_lands_late(void **state) {
    struct sim_statistics statistics = run(0, 100, (struct choices){*state, "nvme"});
    assert_true(statistics.faults[FAULT_CUT] > 0 && statistics.faults[FAULT_SILENCE] > 0);
    assert_true(statistics.lost_writes > 100);
    assert_in_range(statistics.tcp_connections, 1, statistics.connections - 1);
}

static void the_library_fences_writes_that_the_server_has_yet_to_read(void **state) {
    assert_true(run(0, 50, (struct choices){"failover", "nvme"}).faults[FAULT_PORTAL] > 0);
}

static void a_small_server_offers_only_what_fits(void **state) {
    run(0, 20, (struct choices){"crowded", "nvme-rdma"});
}

static void every_model_of_adapter_carries_it(void **state) {
    for (size_t model = 0; adapter_model_at(model); model++)
        run(4 * model, 4, (struct choices){NULL, "nvme-rdma", adapter_model_at(model)->name, true});
}

static void the_loads_of_the_five_failures_pass(void **state) {
    static const char *const loads[][2] = {{"huge", "cxgb4"},    {"huge", "tiny"},
                                           {"backlog", "cxgb4"}, {"scattered", "mlx5-ib"},
                                           {"deep", "mlx4"},     {"immediate", "mlx5"}};
    for (size_t i = 0; i < array_length(loads); i++) {
        struct sim_statistics statistics =
            run(0, 1, (struct choices){loads[i][0], "nvme-rdma", loads[i][1], true});
        assert_true(statistics.adapter_writes > 0 && !statistics.failed_requests);
    }
}

static void a_seed_replays_exactly(void **state) {
    struct choices choices = {.transport = "nvme"};
    struct sim_statistics first = run(0, 20, choices), second = {0};
    for (uint64_t seed = 0; seed < 20; seed++)
        run_seeds(seed, 1, &choices, false, &second);
    assert_memory_equal(&first, &second, sizeof first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"seeds_pass_on_rdma", seeds_pass_and_reach_the_hard_cases, .initial_state = "nvme-rdma"},
        {"seeds_pass_on_tcp", seeds_pass_and_reach_the_hard_cases, .initial_state = "nvme-tcp"},
        {"no_write_of_a_lost_controller_lands_after_a_stall",
         no_write_of_a_lost_controller_lands_late, .initial_state = "multipath"},
        {"no_write_of_a_lost_controller_lands_after_a_quick_return",
         no_write_of_a_lost_controller_lands_late, .initial_state = "reconnect"},
        cmocka_unit_test(the_library_fences_writes_that_the_server_has_yet_to_read),
        cmocka_unit_test(a_small_server_offers_only_what_fits),
        cmocka_unit_test(every_model_of_adapter_carries_it),
        cmocka_unit_test(the_loads_of_the_five_failures_pass),
        cmocka_unit_test(a_seed_replays_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
