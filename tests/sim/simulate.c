/* The simulator's command line. tests/sim/run builds it and describes it. */
#include "sim/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool parse_count(const char *text, uint64_t *count) {
    char *end;
    *count = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

static void print_statistics(const struct sim_statistics *statistics) {
    uint64_t faults = 0;
    for (unsigned i = 0; i < FAULT_KINDS; i++)
        faults += statistics->faults[i];
    printf(
        "%lu requests (%lu failed with cause), %lu sectors checked, %lu connections, %lu faults, "
        "%lu commands aborted, %lu transfers cut short\n",
        statistics->requests, statistics->failed_requests, statistics->sectors_checked,
        statistics->connections, faults, statistics->aborted_commands,
        statistics->aborted_transfers);
}

int main(int argc, char **argv) {
    struct choices choices = {0};
    bool verbose = false, is_usable = true;
    for (int option; (option = getopt(argc, argv, "avs:t:p:")) != -1;) {
        verbose |= option == 'v';
        choices.is_on_adapters |= option == 'a';
        is_usable &= option != '?';
        if (option == 's')
            choices.scenario = optarg;
        else if (option == 't')
            choices.transport = optarg;
        else if (option == 'p')
            choices.profile = optarg;
    }
    uint64_t first_seed, count = 1;
    if (!is_usable || optind == argc || argc - optind > 2 ||
        !parse_count(argv[optind], &first_seed) ||
        (argv[optind + 1] && !parse_count(argv[optind + 1], &count)) ||
        !plan_make(&(struct plan){0}, 0, &choices)) {
        (void)fputs(
            "usage: tests/sim/run [-O] [-v] [-a] [-s SCENARIO] "
            "[-t iser|srp|rpc|nvme|nvme-rdma|nvme-tcp] [-p PROFILE|none] FIRST_SEED [COUNT]\n",
            stderr);
        return 2;
    }
    struct sim_statistics statistics = {0};
    unsigned failures = run_seeds(first_seed, count, &choices, verbose, &statistics);
    print_statistics(&statistics);
    printf("%s%u of %lu seeds failed\n", failures == FAILURES_MAX ? "at least " : "", failures,
           count);
    return failures != 0;
}
