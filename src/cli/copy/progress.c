/* Progress, as one line that a terminal redraws or as lines of JSON. */
#include "base/json.h"
#include "cli/copy/job.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define TERMINAL_INTERVAL_NS (200 * MILLISECOND_NS)
#define JSON_INTERVAL_NS (500 * MILLISECOND_NS)

double copy_seconds(const struct copy_job *job) {
    return (double)(monotonic_ns() - job->start_ns) / (double)SECOND_NS;
}

/* This bypasses stdio, whose errors fail the program at its exit. A reader of the progress that has
 * gone away must not turn a good copy into a failure. */
static void print_json(const struct copy_job *job, const char *state) {
    bool knows_size = *job->from.name && (!job->from.is_stream || strcmp(state, "copying") != 0);
    json_t *line =
        json_pack("{ss so sI sI sf}", "state", state, "size",
                  knows_size ? json_integer((json_int_t)job->from.size_bytes) : json_null(),
                  "done_bytes", (json_int_t)job->done_bytes, "data_bytes",
                  (json_int_t)job->data_bytes, "seconds", copy_seconds(job));
    if (job->error.code)
        json_set_text(line, "error", job->error.message);
    char *text = json_dumps(line, JSON_REAL_PRECISION(6));
    if (text)
        dprintf(job->to.is_output ? STDERR_FILENO : STDOUT_FILENO, "%s\n", text);
    free(text);
    json_decref(line);
}

static void draw_line(const struct copy_job *job) {
    uint64_t size_bytes = job->from.size_bytes;
    char percent[16] = "";
    if (!job->from.is_stream)
        (void)snprintf(percent, sizeof percent, "%.0f%% of ",
                       size_bytes ? 100 * (double)job->done_bytes / (double)size_bytes : 100);
    (void)fprintf(stderr, "\r%s: %s%s, %.0f MiB/s\033[K", job->activity, percent,
                  size_text(size_bytes).text,
                  (double)job->data_bytes / (double)MIB / copy_seconds(job));
}

void copy_begin_activity(struct copy_job *job, const char *activity) {
    job->activity = activity;
    job->printed_ns = monotonic_ns();
    if (job->progress == PROGRESS_IN_JSON)
        print_json(job, activity);
    else if (job->progress == PROGRESS_ON_TERMINAL)
        draw_line(job);
}

void copy_show_progress(struct copy_job *job) {
    uint64_t interval_ns =
        job->progress == PROGRESS_IN_JSON ? JSON_INTERVAL_NS : TERMINAL_INTERVAL_NS;
    if (job->activity && monotonic_ns() - job->printed_ns >= interval_ns)
        copy_begin_activity(job, job->activity);
}

void copy_end_progress(struct copy_job *job) {
    if (job->progress == PROGRESS_IN_JSON)
        print_json(job, job->error.code ? "failed" : "done");
    else if (job->progress == PROGRESS_ON_TERMINAL && job->activity)
        (void)fputs("\r\033[K", stderr);
    job->activity = NULL;
}
