/* `penstock bench`: its options and its report. bench_load.c runs the load. */
#include "base/json.h"
#include "cli/bench_load.h"
#include "cli/client.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

enum { DEPTH_MAX = 65536, SECONDS_MAX = 1000000 };
#define BUFFER_BYTES_MAX (4 * GIB)

enum {
    OPTION_RW = OPTION_FIRST_AFTER_CLIENT,
    OPTION_BS,
    OPTION_DEPTH,
    OPTION_SECONDS,
    OPTION_VERIFY,
    OPTION_JSON,
    OPTION_READ_PERCENT,
    OPTION_OFFSET,
    OPTION_SIZE,
};

/* fio's names: the three kinds in order, and then the same three at random. */
static const char *const patterns[] = {"read", "write", "rw", "randread", "randwrite", "randrw"};
enum { KIND_READ, KIND_WRITE, KIND_MIXED, KINDS };

struct bench {
    struct load_plan plan;
    struct client_flags flags;
    size_t pattern;
    const char *read_percent; /* NULL unless it was given */
    bool in_json;
};

static uint64_t seconds_option(const char *value) {
    char *rest;
    double seconds = strtod(value, &rest);
    if (*rest || !(seconds >= 0.001 && seconds <= SECONDS_MAX))
        exit_with_usage_error("--seconds takes a number from 0.001 to %d, not '%s'", SECONDS_MAX,
                              value);
    return (uint64_t)(seconds * (double)SECOND_NS);
}

static void take_option(struct bench *bench, int option, const char *value) {
    struct load_plan *plan = &bench->plan;
    if (option == OPTION_RW) {
        bench->pattern = choice_option("--rw", value, patterns, array_length(patterns));
    } else if (option == OPTION_READ_PERCENT) {
        bench->read_percent = value;
    } else if (option == OPTION_OFFSET) {
        plan->offset_bytes = size_option("--offset", value);
    } else if (option == OPTION_SIZE) {
        if (!(plan->range_bytes = size_option("--size", value)))
            exit_with_usage_error("--size must be at least --bs");
    } else if (option == OPTION_BS) {
        plan->request_bytes = size_option("--bs", value);
    } else if (option == OPTION_DEPTH) {
        plan->depth = (uint32_t)number_option("--depth", value, 1, DEPTH_MAX);
    } else if (option == OPTION_SECONDS) {
        plan->duration_ns = seconds_option(value);
    } else if (option == OPTION_VERIFY) {
        plan->verifies = true;
    } else if (option == OPTION_JSON) {
        bench->in_json = true;
    } else {
        take_client_option(&bench->flags, option, value);
    }
}

static void choose_mix(struct bench *bench) {
    static const unsigned read_percents[] = {
        [KIND_READ] = 100, [KIND_WRITE] = 0, [KIND_MIXED] = 50};
    size_t kind = bench->pattern % KINDS;
    bench->plan.is_random = bench->pattern / KINDS;
    bench->plan.read_percent = read_percents[kind];
    if (bench->read_percent && kind != KIND_MIXED)
        exit_with_usage_error("--rwmixread needs --rw rw or randrw");
    if (bench->read_percent)
        bench->plan.read_percent =
            (unsigned)number_option("--rwmixread", bench->read_percent, 0, 100);
}

static void parse(struct bench *bench, int argc, char **argv) {
    static const struct option options[] = {
        {"rw", required_argument, NULL, OPTION_RW},
        {"rwmixread", required_argument, NULL, OPTION_READ_PERCENT},
        {"offset", required_argument, NULL, OPTION_OFFSET},
        {"size", required_argument, NULL, OPTION_SIZE},
        {"bs", required_argument, NULL, OPTION_BS},
        {"depth", required_argument, NULL, OPTION_DEPTH},
        {"seconds", required_argument, NULL, OPTION_SECONDS},
        {"verify", no_argument, NULL, OPTION_VERIFY},
        {"json", no_argument, NULL, OPTION_JSON},
        CLIENT_OPTIONS,
        LAST_OPTIONS,
    };
    for (int option; (option = next_option(&bench_command, argc, argv, options)) != OPTION_END;)
        take_option(bench, option, optarg);
    choose_mix(bench);
    const struct load_plan *plan = &bench->plan;
    if (optind == argc)
        exit_with_usage_error("bench needs a URL: see 'penstock bench --help'");
    if (!plan->request_bytes || plan->request_bytes > BUFFER_BYTES_MAX / plan->depth)
        exit_with_usage_error("--bs times --depth must be from 1 byte to %s",
                              size_text(BUFFER_BYTES_MAX).text);
    if (plan->verifies && plan->request_bytes % STAMP_BYTES)
        exit_with_usage_error("--verify needs a --bs that is a multiple of %d", STAMP_BYTES);
}

static double in_microseconds(uint64_t time_ns) {
    return (double)time_ns / (double)MICROSECOND_NS;
}

static void print_result(const struct bench *bench, const struct load_result *result,
                         const char *transport) {
    const struct load_plan *plan = &bench->plan;
    const char *pattern = patterns[bench->pattern];
    double seconds = (double)result->elapsed_ns / (double)SECOND_NS;
    double iops = (double)result->requests / seconds;
    double mib_per_s = iops * (double)plan->request_bytes / (double)MIB;
    if (!bench->in_json) {
        printf("%s of %s at depth %u for %.1f s, over %s\n"
               "%.0f IOPS, %.1f MiB/s\nlatency: median %.1f us, 99%% %.1f us, longest %.1f us\n",
               pattern, size_text(plan->request_bytes).text, plan->depth, seconds, transport, iops,
               mib_per_s, in_microseconds(result->p50_ns), in_microseconds(result->p99_ns),
               in_microseconds(result->longest_ns));
        if (bench->pattern % KINDS == KIND_MIXED)
            printf("reads: %" PRIu64 ", writes: %" PRIu64 "\n", result->reads,
                   result->requests - result->reads);
        if (plan->verifies)
            printf("verified: %s\n", size_text(result->verified_bytes).text);
        printf("errors: %" PRIu64 "\n", result->errors);
        return;
    }
    json_t *object = json_pack(
        "{ss sI si sf ss? sI sf sf sf sf sf sI sI}", "rw", pattern, "bs",
        (json_int_t)plan->request_bytes, "depth", (int)plan->depth, "seconds", seconds, "transport",
        transport, "requests", (json_int_t)result->requests, "iops", iops, "mib_per_s", mib_per_s,
        "p50_us", in_microseconds(result->p50_ns), "p99_us", in_microseconds(result->p99_ns),
        "max_us", in_microseconds(result->longest_ns), "verified_bytes",
        (json_int_t)result->verified_bytes, "errors", (json_int_t)result->errors);
    json_set_count(object, "reads", result->reads);
    json_set_count(object, "writes", result->requests - result->reads);
    json_set_count(object, "offset", plan->offset_bytes);
    json_set_count(object, "size", plan->range_bytes);
    json_dumpf(object, stdout, JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(object);
}

static int fit_range(struct load_plan *plan, const struct penstock *disk) {
    const char *url = penstock_property(disk, "url");
    uint64_t size_bytes = penstock_size(disk);
    if (plan->offset_bytes > size_bytes || plan->range_bytes > size_bytes - plan->offset_bytes)
        return report_failure(EXIT_USAGE, "--offset and --size pass the end of %s, which holds %s",
                              url, size_text(size_bytes).text);
    if (!plan->range_bytes)
        plan->range_bytes = size_bytes - plan->offset_bytes;
    if (plan->request_bytes > plan->range_bytes)
        return report_failure(EXIT_USAGE, "--bs is larger than %s%s, which holds %s",
                              plan->range_bytes < size_bytes ? "the range of " : "", url,
                              size_text(plan->range_bytes).text);
    uint32_t block_bytes = penstock_block_size(disk);
    if (plan->request_bytes % block_bytes || plan->offset_bytes % block_bytes)
        return report_failure(EXIT_USAGE, "%s must be a multiple of %u, the block size of %s",
                              plan->request_bytes % block_bytes ? "--bs" : "--offset", block_bytes,
                              url);
    return EXIT_SUCCESS;
}

static int measure(struct penstock *disk, struct bench *bench) {
    const struct load_plan *plan = &bench->plan;
    const char *url = penstock_property(disk, "url");
    if (fit_range(&bench->plan, disk) != EXIT_SUCCESS)
        return EXIT_USAGE;
    if (load_writes(plan) && strcmp(penstock_property(disk, "read_only"), "yes") == 0)
        return report_failure(EXIT_FAILURE, "%s is read-only: use --rw read or randread", url);
    if (load_writes(plan))
        report_notice("this will overwrite the data on %s", url);
    struct load_result result;
    if (!load_run(disk, plan, &result))
        return report_failure(EXIT_FAILURE, "no memory for the buffers: lower --bs or --depth");
    if (result.blank_bytes)
        report_notice("%s read as zeros and went unverified: --rw write fills the disk",
                      size_text(result.blank_bytes).text);
    print_result(bench, &result, penstock_property(disk, "transport"));
    return result.errors ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int run(int argc, char **argv) {
    struct bench bench = {
        .pattern = KINDS + KIND_READ,
        .plan = {.request_bytes = 4 * KIB, .depth = 32, .duration_ns = 5 * SECOND_NS}};
    parse(&bench, argc, argv);
    struct penstock *disk = create_client(&bench.flags);
    if (!load_writes(&bench.plan))
        penstock_set_option(disk, "read_only", "on");
    int result =
        penstock_open_paths(disk, (const char *const *)argv + optind, (size_t)(argc - optind));
    int status = result < 0 ? report_open_failure(disk, result) : measure(disk, &bench);
    penstock_destroy(disk);
    return status;
}

const struct command bench_command = {
    .name = "bench",
    .summary = "measure a remote disk or file",
    .help =
        "Usage: penstock bench [OPTION]... URL...\n"
        "Measures a disk or file. A write load will overwrite its data.\n"
        "Several URLs are paths to one disk.\n\n"
        "  --rw PATTERN               read, write, rw, randread, randwrite or randrw (randread)\n"
        "  --rwmixread PERCENT        the share of reads in rw and randrw (50)\n"
        "  --offset SIZE              where the load's range starts (0)\n"
        "  --size SIZE                how long that range is (to the end)\n"
        "  --bs SIZE                  the size of each request (4k)\n"
        "  --depth N                  requests in flight (32)\n"
        "  --seconds N                how long to run (5)\n"
        "  --verify                   writes: read the data back, and check content and position\n"
        "                             reads: check the data that an earlier write load left\n"
        "  --json                     print JSON\n" CLIENT_OPTIONS_HELP,
    .run = run,
};
