#include "base/log.h"

#include "base/clock.h"
#include "base/text.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINE_BYTES_MAX = 2048 };

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER; /* for the sink and every site */
static void (*log_sink)(enum log_level level, const char *line);
static bool is_journal;

void log_set_sink(void (*sink)(enum log_level level, const char *line)) {
    pthread_mutex_lock(&log_lock);
    log_sink = sink;
    pthread_mutex_unlock(&log_lock);
}

/* The variable is inherited by programs whose standard error has been redirected since, so it
 * counts only if it names the stream that is there now. */
bool log_detect_journal(void) {
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat file;
    char stream[48];
    if (!journal || fstat(STDERR_FILENO, &file) != 0)
        return false;
    (void)snprintf(stream, sizeof stream, "%ju:%ju", (uintmax_t)file.st_dev,
                   (uintmax_t)file.st_ino);
    is_journal = strcmp(stream, journal) == 0;
    return is_journal;
}

/* These are syslog's numbers: see sd-daemon(3). */
const char *log_priority(enum log_level level) {
    static const char *const priorities[] = {
        [LOG_LEVEL_ERROR] = "<3>", [LOG_LEVEL_WARNING] = "<4>", [LOG_LEVEL_INFO] = "<6>"};
    return is_journal ? priorities[level] : "";
}

const char *log_prefix(enum log_level level) {
    static const char *const prefixes[] = {[LOG_LEVEL_ERROR] = "penstock: error: ",
                                           [LOG_LEVEL_WARNING] = "penstock: warning: ",
                                           [LOG_LEVEL_INFO] = "penstock: "};
    return prefixes[level];
}

void log_to_standard_error(enum log_level level, const char *line) {
    (void)fprintf(stderr, "%s%s%s\n", log_priority(level), log_prefix(level), line);
}

static bool site_admits_line(struct log_site *site) {
    uint64_t second = monotonic_ns() / SECOND_NS;
    if (second != site->second) {
        site->second = second;
        site->lines = 0;
    }
    if (site->lines == LOG_BURST_LINES) {
        site->dropped_lines++;
        return false;
    }
    site->lines++;
    return true;
}

void log_line(struct log_site *site, enum log_level level, const char *format, ...) {
    pthread_mutex_lock(&log_lock);
    if (log_sink && site_admits_line(site)) {
        char raw[LINE_BYTES_MAX], line[LINE_BYTES_MAX];
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(raw, sizeof raw, format, arguments);
        va_end(arguments);
        text_escape(line, sizeof line, raw);
        log_sink(level, line);
        if (site->dropped_lines) {
            (void)snprintf(line, sizeof line, "%u earlier lines like the last were left out",
                           site->dropped_lines);
            log_sink(level, line);
            site->dropped_lines = 0;
        }
    }
    pthread_mutex_unlock(&log_lock);
}
