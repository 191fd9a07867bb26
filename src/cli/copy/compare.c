/* `penstock compare`. It reads both ends as a copy reads its source. */
#include "base/text.h"
#include "cli/copy/reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

enum { EXIT_DIFFERENT = 1, EXIT_TROUBLE = 2 };
enum { OPTION_RATE = OPTION_FIRST_AFTER_CLIENT };

static void parse(struct copy_job *job, int argc, char **argv) {
    static const struct option options[] = {
        {"rate", required_argument, NULL, OPTION_RATE}, CLIENT_OPTIONS, LAST_OPTIONS};
    for (int option; (option = next_option(&compare_command, argc, argv, options)) != OPTION_END;) {
        if (option == OPTION_RATE)
            job->rate_bytes = rate_option(optarg);
        else
            take_client_option(&job->flags, option, optarg);
    }
    if (argc - optind != 2)
        exit_with_usage_error("compare takes two things: see 'penstock compare --help'");
    job->from.operands[0] = argv[optind];
    job->to.operands[0] = argv[optind + 1];
    if (strcmp(argv[optind], "-") == 0 && strcmp(argv[optind + 1], "-") == 0)
        exit_with_usage_error("only one of the two can be standard input");
}

static void print_difference(const struct copy_job *job, uint64_t offset_bytes) {
    const struct copy_end *shorter =
        job->from.size_bytes < job->to.size_bytes ? &job->from : &job->to;
    char name[4 * sizeof shorter->name];
    text_escape(name, sizeof name, shorter->name);
    if (offset_bytes == shorter->size_bytes)
        printf("they differ at byte %" PRIu64 ", where %s ends\n", offset_bytes, name);
    else
        printf("they differ at byte %" PRIu64 "\n", offset_bytes);
}

static int compare(struct copy_job *job, struct copy_reader *readers) {
    if (!copy_open_source(&job->from) || !copy_open_source(&job->to) || !copy_choose_granule(job) ||
        !reader_init(&readers[0], &job->from) || !reader_init(&readers[1], &job->to))
        return EXIT_TROUBLE;
    reader_seek(&readers[0], 0, job->from.size_bytes);
    reader_seek(&readers[1], 0, job->to.size_bytes);
    copy_begin_activity(job, "comparing");
    uint64_t offset_bytes;
    bool differs = readers_differ(&readers[0], &readers[1], &offset_bytes);
    copy_end_progress(job);
    if (!copy_source_is_unchanged(&job->from) || !copy_source_is_unchanged(&job->to))
        return EXIT_TROUBLE;
    if (differs)
        print_difference(job, offset_bytes);
    return differs ? EXIT_DIFFERENT : EXIT_SUCCESS;
}

static int run(int argc, char **argv) {
    static struct copy_job job;
    static struct copy_reader readers[2];
    copy_job_init(&job);
    parse(&job, argc, argv);
    job.progress = isatty(STDERR_FILENO) ? PROGRESS_ON_TERMINAL : PROGRESS_NONE;
    int status = compare(&job, readers);
    if (status == EXIT_TROUBLE)
        report_notice("%s", job.error.message);
    copy_job_close(&job);
    reader_free(&readers[0]);
    reader_free(&readers[1]);
    copy_reraise_signal();
    return status;
}

const struct command compare_command = {
    .name = "compare",
    .summary = "compare two files, devices or remote disks",
    .help = "Usage: penstock compare [OPTION]... A B\n"
            "Compares two files, block devices or URLs, of which one may be - for standard input.\n"
            "Exits 0 if they are equal, 1 with the first offset at which they differ, and 2 on\n"
            "trouble. Holes are not read, and nothing is written.\n\n"
            "  --rate SIZE                read at most this much in a second\n" CLIENT_OPTIONS_HELP,
    .run = run,
};
