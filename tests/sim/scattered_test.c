/* Scattered 4 MiB writes at depth 64, under which Linux's SRP initiator ran out of regions. */
#include "sim/runner.h"
#include "support/test.h"

enum { DEPTH = 64, REQUEST_SECTORS = 4 * MIB / SECTOR_BYTES };

static void every_write_is_read_back(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, 1, *state, false, &statistics), 0);
    assert_int_equal(statistics.failed_requests, 0);
    assert_int_equal(statistics.connections, 1);
    assert_true(statistics.sectors_checked >= DEPTH * REQUEST_SECTORS);
}

static void the_regions_run_dry(void **state) {
    struct sim_statistics statistics = {0};
    assert_int_equal(run_seeds(0, 1, *state, false, &statistics), 1);
    assert_int_equal(statistics.violation, VIOLATION_TOO_MANY_REGIONS);
}

#define CASE(function, scenario, transport, profile)                                \
    {                                                                               \
        scenario " " transport " on " profile ": " #function, function, NULL, NULL, \
            &(struct choices){scenario, transport, profile},                        \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(every_write_is_read_back, "scattered", "iser", "tiny"),
        CASE(every_write_is_read_back, "scattered", "iser", "x722"),
        CASE(every_write_is_read_back, "scattered", "iser", "mlx5"),
        CASE(every_write_is_read_back, "scattered", "srp", "tiny"),
        CASE(every_write_is_read_back, "scattered", "srp", "x722"),
        CASE(every_write_is_read_back, "scattered", "srp", "mlx5"),
        CASE(the_regions_run_dry, "estimated", "srp", "tiny"),
        CASE(the_regions_run_dry, "estimated", "srp", "x722"),
        CASE(the_regions_run_dry, "estimated", "srp", "mlx5"),
        /* The same client, where its estimate is right. */
        CASE(every_write_is_read_back, "estimated-whole", "srp", "tiny"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
