/* Prints the simulator's trace and its failed checks. */
#include "sim/check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const struct loop *clock_source;
static bool is_verbose;

static void print_line(const char *label, const char *format, va_list arguments) {
    double seconds = clock_source ? (double)loop_now_ns(clock_source) / SECOND_NS : 0;
    (void)fprintf(stderr, "%13.9f %s", seconds, label);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
}

void check_failed(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("check failed: ", format, arguments);
    va_end(arguments);
    _exit(1);
}

void trace(const char *format, ...) {
    if (!is_verbose)
        return;
    va_list arguments;
    va_start(arguments, format);
    print_line("", format, arguments);
    va_end(arguments);
}

void trace_start(const struct loop *loop, bool verbose) {
    clock_source = loop;
    is_verbose = verbose;
}

void *allocate(size_t count, size_t size_bytes) {
    void *memory = calloc(max_size(count, 1), size_bytes);
    check(memory, "the simulator is out of memory");
    return memory;
}
