#include "base/log.h"

#include "base/clock.h"
#include "base/text.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { LINE_BYTES_MAX = 2048 };

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER; /* for the sink and every site */
static void (*log_sink)(enum log_level level, const char *line);

void log_set_sink(void (*sink)(enum log_level level, const char *line)) {
    pthread_mutex_lock(&log_lock);
    log_sink = sink;
    pthread_mutex_unlock(&log_lock);
}

const char *log_prefix(enum log_level level) {
    static const char *const prefixes[] = {[LOG_LEVEL_ERROR] = "penstock: error: ",
                                           [LOG_LEVEL_WARNING] = "penstock: warning: ",
                                           [LOG_LEVEL_INFO] = "penstock: "};
    return prefixes[level];
}

void log_to_standard_error(enum log_level level, const char *line) {
    (void)fprintf(stderr, "%s%s\n", log_prefix(level), line);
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
