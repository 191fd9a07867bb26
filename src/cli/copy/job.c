/* What belongs to a job as a whole: its failure, signals, waiting, and closing its ends. */
#include "cli/copy/job.h"
#include "base/text.h"
#include "store/claim.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* So that progress shows, and a signal that comes just before a wait is not missed for long. */
#define WAIT_NS_MAX (200 * MILLISECOND_NS)

static const int ending_signals[] = {SIGINT,  SIGTERM, SIGHUP,  SIGQUIT,
                                     SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU};
static volatile sig_atomic_t caught_signal;
static struct copy_job *_Atomic running_job;

/* ---- Failure ---- */

static bool record(struct copy_job *job, int status, int code, const char *format,
                   va_list arguments) {
    if (!copy_may_continue(job))
        return false;
    job->error.code = code ? code : EIO;
    job->failure_status = status;
    (void)vsnprintf(job->error.message, sizeof job->error.message, format, arguments);
    return false;
}

bool copy_fail(struct copy_job *job, int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(job, EXIT_FAILURE, code, format, arguments);
    va_end(arguments);
    return false;
}

bool copy_refuse(struct copy_job *job, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(job, EXIT_USAGE, EINVAL, format, arguments);
    va_end(arguments);
    return false;
}

bool copy_fail_errno(struct copy_end *end, const char *action) {
    return copy_fail(end->job, errno, "cannot %s %s: %s", action, end->name, errno_text(errno));
}

bool copy_may_continue(struct copy_job *job) {
    if (caught_signal && !job->error.code)
        fail(&job->error, EINTR, "interrupted by SIG%s at byte %ju of %s",
             sigabbrev_np(caught_signal), (uintmax_t)job->done_bytes,
             *job->from.name ? job->from.name : "the source");
    return !job->error.code;
}

/* ---- Signals ---- */

static void note_signal(int number) {
    struct copy_job *job = running_job;
    caught_signal = number;
    struct penstock *remotes[] = {job ? job->from.remote : NULL, job ? job->to.remote : NULL};
    for (size_t i = 0; i < array_length(remotes); i++)
        if (remotes[i])
            penstock_interrupt(remotes[i]);
}

/* A signal that is ignored, as under nohup, stays ignored. SIGINT is the exception: a shell makes
 * all its background jobs ignore it, so whoever sends it to one wants the copy to end. */
static void catch_signals(void) {
    for (size_t i = 0; i < array_length(ending_signals); i++) {
        struct sigaction before;
        sigaction(ending_signals[i], NULL, &before);
        if (before.sa_handler != SIG_IGN || ending_signals[i] == SIGINT)
            sigaction(ending_signals[i], &(struct sigaction){.sa_handler = note_signal}, NULL);
    }
}

bool copy_block_signals(struct copy_job *job) {
    sigset_t held;
    sigemptyset(&held);
    for (size_t i = 0; i < array_length(ending_signals); i++)
        sigaddset(&held, ending_signals[i]);
    pthread_sigmask(SIG_BLOCK, &held, NULL);
    if (copy_may_continue(job))
        return true;
    pthread_sigmask(SIG_UNBLOCK, &held, NULL);
    return false;
}

void copy_reraise_signal(void) {
    if (caught_signal && signal(caught_signal, SIG_DFL) != SIG_ERR)
        (void)raise(caught_signal);
}

/* ---- Waiting ---- */

bool copy_wait(struct copy_job *job, uint64_t wait_ns, int fd, short events) {
    struct penstock *remotes[] = {job->from.remote, job->to.remote};
    struct pollfd descriptors[] = {{-1, POLLIN, 0}, {-1, POLLIN, 0}, {fd, events, 0}};
    for (size_t i = 0; i < array_length(remotes); i++)
        if (remotes[i])
            descriptors[i].fd = penstock_descriptor(remotes[i]);
    ppoll(descriptors, array_length(descriptors),
          &(struct timespec){.tv_nsec = (long)min64(wait_ns, WAIT_NS_MAX)}, NULL);
    for (size_t i = 0; i < array_length(remotes); i++)
        if (descriptors[i].revents)
            penstock_poll(remotes[i], 0);
    copy_show_progress(job);
    return descriptors[2].revents;
}

bool copy_drain(struct copy_end *end) {
    while (copy_may_continue(end->job) && end->unfinished)
        copy_wait(end->job, LOOP_FOREVER, -1, 0);
    return copy_may_continue(end->job);
}

/* ---- Lifetime ---- */

void copy_job_init(struct copy_job *job) {
    *job = (struct copy_job){.failure_status = EXIT_FAILURE, .start_ns = monotonic_ns()};
    job->from = job->to = (struct copy_end){
        .job = job, .operand_count = 1, .fd = -1, .old_fd = -1, .directory_fd = -1};
    running_job = job;
    catch_signals();
}

/* The pointer is cleared first, so that the signal handler cannot interrupt a freed handle. */
void copy_close_remote(struct copy_end *end) {
    penstock_destroy(atomic_exchange(&end->remote, NULL));
}

static void close_end(struct copy_end *end) {
    copy_close_remote(end);
    const int descriptors[] = {end->fd, end->old_fd, end->directory_fd};
    if (end->old_fd >= 0)
        claim_release(&end->status);
    for (size_t i = 0; i < array_length(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
}

void copy_job_close(struct copy_job *job) {
    close_end(&job->from);
    close_end(&job->to);
    running_job = NULL;
}
