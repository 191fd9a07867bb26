/* The log. Each call writes one line, from any thread. Control characters are escaped, so that text
 * from a peer cannot forge a line or drive a terminal. Each call site may write LOG_BURST_LINES a
 * second; the rest are counted and reported. */
#pragma once

#include "base/common.h"

enum { LOG_BURST_LINES = 100 };
enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO };

struct log_site {
    uint64_t second;
    uint32_t lines, dropped_lines;
};

#define log_at(level, ...)                   \
    do {                                     \
        static struct log_site site;         \
        log_line(&site, level, __VA_ARGS__); \
    } while (0)

#define log_error(...) log_at(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_at(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_at(LOG_LEVEL_INFO, __VA_ARGS__)

void log_line(struct log_site *site, enum log_level level, const char *format, ...) PRINTF_LIKE(3);

/* Until this is called nothing is logged, as befits a library. `line` has no newline, and calls
 * never overlap. */
void log_set_sink(void (*sink)(enum log_level level, const char *line));
void log_to_standard_error(enum log_level level, const char *line); /* may block */

/* If standard error is systemd's journal, makes each line there start with its priority, and
 * returns true. Call it before any thread starts. */
bool log_detect_journal(void);

/* A line on standard error starts with its priority, which is empty except in the journal, and then
 * its prefix. */
const char *log_priority(enum log_level level);
const char *log_prefix(enum log_level level);
