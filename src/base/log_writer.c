#include "base/log_writer.h"

#include "base/log.h"
#include "base/thread.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FLUSH_TIMEOUT_SECONDS = 5, NOTE_BYTES = 128 };

/* Lines collect in one buffer while the thread writes the other. The lock is free meanwhile. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t lines_arrived = PTHREAD_COND_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static char buffers[2][LOG_BACKLOG_BYTES + NOTE_BYTES];
static unsigned collecting;
static size_t collected_bytes, dropped_lines;
static bool is_writing;

static void collect(enum log_level level, const char *line) {
    pthread_mutex_lock(&lock);
    size_t room_bytes = LOG_BACKLOG_BYTES - collected_bytes;
    size_t length_bytes =
        (size_t)snprintf(buffers[collecting] + collected_bytes, room_bytes, "%s%s%s\n",
                         log_priority(level), log_prefix(level), line);
    /* Once a line has been dropped, later ones are too, even if they would fit. The note that
     * counts them then stands exactly where the gap is. */
    if (dropped_lines || length_bytes >= room_bytes)
        dropped_lines++;
    else
        collected_bytes += length_bytes;
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&lines_arrived);
}

/* A write is whole lines of at most PIPE_BUF bytes, so a pipe does not mix it with another
 * writer's. */
static size_t next_write_bytes(const char *text, size_t length_bytes) {
    length_bytes = min_size(length_bytes, PIPE_BUF);
    const char *last_newline = memrchr(text, '\n', length_bytes);
    return last_newline ? (size_t)(last_newline + 1 - text) : length_bytes;
}

static void write_text(const char *text, size_t length_bytes) {
    while (length_bytes) {
        ssize_t result = write(STDERR_FILENO, text, next_write_bytes(text, length_bytes));
        if (result > 0) {
            text += result;
            length_bytes -= (size_t)result;
            pthread_cond_broadcast(&progressed);
        } else if (result < 0 && errno == EAGAIN) { /* another process may have set O_NONBLOCK */
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else {
            return;
        }
    }
}

static void *write_lines(UNUSED void *context) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!collected_bytes)
            pthread_cond_wait(&lines_arrived, &lock);
        char *text = buffers[collecting];
        size_t length_bytes = collected_bytes;
        if (dropped_lines)
            length_bytes += (size_t)snprintf(
                text + length_bytes, NOTE_BYTES,
                "%s%s%zu lines were left out, because the log was not read\n",
                log_priority(LOG_LEVEL_WARNING), log_prefix(LOG_LEVEL_WARNING), dropped_lines);
        collecting = !collecting;
        collected_bytes = dropped_lines = 0;
        is_writing = true;
        pthread_mutex_unlock(&lock);
        write_text(text, length_bytes);
        pthread_mutex_lock(&lock);
        is_writing = false;
        pthread_cond_broadcast(&progressed);
    }
    return NULL;
}

bool log_writer_start(struct error *error) {
    pthread_t thread;
    int code = thread_start(&thread, 0, write_lines, NULL);
    if (code)
        return fail(error, code, "cannot start the log's thread: %s", errno_text(code));
    pthread_setname_np(thread, "log");
    pthread_detach(thread);
    log_set_sink(collect);
    return true;
}

void log_writer_flush(void) {
    pthread_mutex_lock(&lock);
    while (collected_bytes || is_writing) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += FLUSH_TIMEOUT_SECONDS;
        if (pthread_cond_clockwait(&progressed, &lock, CLOCK_MONOTONIC, &until) == ETIMEDOUT)
            break;
    }
    pthread_mutex_unlock(&lock);
}
