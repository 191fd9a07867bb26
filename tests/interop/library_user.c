/* library_user URL LOAD...: uses libpenstock as a program would, and checks what it gets. Every
 * load overwrites the disk, and `scatter` needs 256 MiB of it. LIGHT_LOAD suits emulation. */
#include "base/random.h"

#include <errno.h>
#include <glob.h>
#include <penstock.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

static struct penstock *disk;
static const char *url;
static uint8_t *noise;
static size_t noise_bytes = 24 * MIB;
static struct seeded generator;
static unsigned unfinished;

#define require(condition) require_at(condition, #condition, __LINE__)
static void require_at(bool holds, const char *text, int line) {
    if (holds)
        return;
    fprintf(stderr, "line %d: not so: %s\nlast error: %s\n", line, text, penstock_error(disk));
    _Exit(EXIT_FAILURE);
}

static void succeeded(void *context, int result) {
    require(result == 0);
    unfinished--;
}

static void await_all(void) {
    while (unfinished)
        require(penstock_poll(disk, -1) > 0);
}

/* 64 writes of 4 MiB at once, each from 1,024 pages that lie apart, and read back likewise. */
static void scatter(void) {
    enum { DEPTH = 64, PAGES = 1024, READ_STRIDE = PAGE_BYTES + 24 };
    static struct iovec sources[DEPTH][PAGES], sinks[PAGES];
    for (size_t i = 0; i < DEPTH; i++) {
        for (size_t page = 0; page < PAGES; page++) {
            size_t at = seeded_below(&generator, noise_bytes - PAGE_BYTES);
            sources[i][page] = (struct iovec){noise + (i % 2 ? at : at & -PAGE_BYTES), PAGE_BYTES};
        }
        unfinished++;
        require(penstock_queue_writev(disk, sources[i], PAGES, i * 4 * MIB, 0, succeeded, NULL) ==
                0);
    }
    await_all();
    uint8_t *room = malloc(PAGES * READ_STRIDE);
    for (size_t page = 0; page < PAGES; page++)
        sinks[page] = (struct iovec){room + (PAGES - 1 - page) * READ_STRIDE, PAGE_BYTES};
    for (size_t i = 0; i < DEPTH; i++) {
        require(penstock_readv(disk, sinks, PAGES, i * 4 * MIB) == 0);
        for (size_t page = 0; page < PAGES; page++)
            require(memcmp(sinks[page].iov_base, sources[i][page].iov_base, PAGE_BYTES) == 0);
    }
    free(room);
}

/* Cuts the bytes at any places, into allocations of their own, some of them empty. */
static size_t cut(struct iovec *vector, size_t count_max, const uint8_t *bytes,
                  size_t length_bytes) {
    size_t count = 1 + seeded_below(&generator, count_max);
    for (size_t i = 0; i < count; i++) {
        size_t part =
            i + 1 == count ? length_bytes : seeded_below(&generator, length_bytes / 2 + 1);
        vector[i] = (struct iovec){memcpy(malloc(part), bytes, part), part};
        bytes += part;
        length_bytes -= part;
    }
    return count;
}

static void one_shape(uint8_t *model, size_t length_bytes, size_t offset_bytes, unsigned kind) {
    struct iovec vector[40];
    const uint8_t *data = noise + seeded_below(&generator, noise_bytes - length_bytes + 1);
    size_t count = cut(vector, array_length(vector), data, length_bytes);
    unsigned flags = seeded_below(&generator, 8) ? 0 : PENSTOCK_DURABLE;
    if (kind == 0) {
        flags |= seeded_below(&generator, 2) ? PENSTOCK_NO_HOLE : 0;
        require(penstock_zero(disk, length_bytes, offset_bytes, flags) == 0);
        memset(model + offset_bytes, 0, length_bytes);
    } else if (kind <= 2) {
        require(penstock_writev(disk, vector, count, offset_bytes, flags) == 0);
        memcpy(model + offset_bytes, data, length_bytes);
    } else {
        require(penstock_readv(disk, vector, count, offset_bytes) == 0);
        for (size_t i = 0; i < count; offset_bytes += vector[i++].iov_len)
            require(memcmp(vector[i].iov_base, model + offset_bytes, vector[i].iov_len) == 0);
    }
    for (size_t i = 0; i < count; i++)
        free(vector[i].iov_base);
}

/* Any size, place, alignment and scatter, against a model. The ends are larger than any command. */
static void shapes(void) {
    size_t block_bytes = penstock_block_size(disk), blocks = noise_bytes / block_bytes;
    uint8_t *model = malloc(noise_bytes);
    one_shape(model, noise_bytes, 0, 1);
    for (int round = 0; round < 6 * noise_bytes / MIB; round++) {
        size_t count =
            seeded_below(&generator, (512U << seeded_below(&generator, 13)) / block_bytes + 2);
        one_shape(model, count * block_bytes,
                  seeded_below(&generator, blocks - count) * block_bytes,
                  seeded_below(&generator, 5));
    }
    one_shape(model, noise_bytes, 0, 3);
    require(penstock_flush(disk) == 0);
    free(model);
}

static void holes(void) {
    uint64_t length_bytes;
    require(penstock_discard(disk, penstock_size(disk), 0) == 0);
    require(penstock_write(disk, noise, 8 * MIB, 4 * MIB, 0) == 0);
    require(penstock_zero(disk, 4 * MIB, 8 * MIB, 0) == 0);
    require(penstock_extent(disk, 0, &length_bytes) == 1 && length_bytes == 4 * MIB);
    require(penstock_extent(disk, 4 * MIB, &length_bytes) == 0 && length_bytes == 4 * MIB);
    require(penstock_extent(disk, 8 * MIB, &length_bytes) == 1 && length_bytes >= 4 * MIB);
}

static void raw_commands(void) {
    uint8_t data[255];
    struct penstock_scsi inquiry = {
        .cdb = {0x12, [4] = sizeof data}, .data = data, .length = sizeof data};
    require(penstock_command(disk, &inquiry) == 0 && inquiry.status == 0);
    require(inquiry.transferred == data[4] + 5U && inquiry.transferred < sizeof data);
    require(memcmp(data + 8, penstock_property(disk, "vendor"), 3) == 0);

    struct penstock_scsi unknown = {.cdb = {0x7d}};
    require(penstock_command(disk, &unknown) == 0 && unknown.status == 2);
    require(unknown.sense_length >= 14 && unknown.sense[2] == 5 && unknown.sense[12] == 0x20);

    uint32_t block_bytes = penstock_block_size(disk);
    struct penstock_scsi write = {
        .cdb = {0x2a, [8] = 1}, .data = noise, .length = block_bytes, .writes = 1};
    require(penstock_command(disk, &write) == 0 && write.status == 0);
    require(penstock_read(disk, data, 0, 0) == 0);
    uint8_t *block = malloc(block_bytes);
    require(penstock_read(disk, block, block_bytes, 0) == 0 &&
            memcmp(block, noise, block_bytes) == 0);
    free(block);
}

static void try_to_block(void *context, int result) {
    require(penstock_flush(disk) == -EDEADLK && penstock_poll(disk, 0) == -EDEADLK);
    succeeded(context, result);
}

static bool is_refused(int result, int code, const char *words) {
    return result == -code && strstr(penstock_error(disk), words);
}

static void misuse(void) {
    uint64_t size_bytes = penstock_size(disk), length_bytes;
    struct iovec endless[] = {{noise, SIZE_MAX}, {noise, 4097}};
    require(is_refused(penstock_read(disk, noise, 100, 0), EINVAL, "whole blocks"));
    require(is_refused(penstock_write(disk, noise, 4096, 1, 0), EINVAL, "whole blocks"));
    require(is_refused(penstock_read(disk, noise, 8192, size_bytes - 4096), EINVAL, "the end"));
    require(is_refused(penstock_zero(disk, 8192, -4096ULL, 0), EINVAL, "the end"));
    require(is_refused(penstock_readv(disk, endless, 2, 0), EINVAL, "the end"));
    require(is_refused(penstock_extent(disk, size_bytes, &length_bytes), EINVAL, "the end"));
    require(is_refused(penstock_write(disk, noise, 4096, 0, 64), EINVAL, "flags"));
    require(is_refused(penstock_read(disk, NULL, 4096, 0), EINVAL, "buffer"));
    require(is_refused(penstock_queue_flush(disk, NULL, NULL), EINVAL, "function"));
    require(is_refused(penstock_open(disk, url), EISCONN, "already open"));
    require(is_refused(penstock_set_option(disk, "timeout", "5"), EISCONN, "before opening"));
    unfinished++;
    require(penstock_queue_flush(disk, try_to_block, NULL) == 0);
    await_all();
    struct penstock *closed = penstock_create();
    require(penstock_flush(closed) == -ENOTCONN && !penstock_property(closed, "url"));
    penstock_destroy(closed);
}

/* The descriptor alone drives far more requests than any queue holds, and then falls quiet. */
static void own_loop(void) {
    struct pollfd descriptor = {penstock_descriptor(disk), POLLIN, 0};
    for (; unfinished < noise_bytes / (12 * KIB); unfinished++)
        require(penstock_queue_write(disk, noise, 4096, unfinished * 4096, 0, succeeded, NULL) ==
                0);
    while (unfinished) {
        require(poll(&descriptor, 1, 60000) == 1);
        require(penstock_poll(disk, 0) >= 0);
    }
    for (int turns = 0; poll(&descriptor, 1, 0) == 1; turns++)
        require(turns < 100 && penstock_poll(disk, 0) == 0);
}

static void keep_result(void *result, int value) {
    *(int *)result = value;
}

/* A second handle, opened without blocking and only for reading. */
static void reader(void) {
    char version[32];
    sprintf(version, "%d.%d.%d", PENSTOCK_VERSION_MAJOR, PENSTOCK_VERSION_MINOR,
            PENSTOCK_VERSION_PATCH);
    require(strcmp(version, penstock_version()) == 0 && PENSTOCK_VERSION_AT_LEAST(0, 2));
    require(penstock_zero(disk, 2 * MIB, 0, 0) == 0 &&
            penstock_write(disk, noise, MIB, MIB, 0) == 0);
    struct penstock *other = penstock_create();
    int result = 7, results[2];
    uint64_t lengths[2];
    require(penstock_set_option(other, "read_only", "on") == 0);
    require(penstock_queue_open(other, &url, 1, keep_result, &result) == 0 && result == 7);
    require(penstock_poll(other, -1) == 1 && result == 0);
    require(strcmp(penstock_property(other, "read_only"), "yes") == 0);
    require(penstock_write(other, noise, MIB, 0, 0) == -EROFS);
    require(penstock_zero(other, MIB, MIB, 0) == -EROFS);
    for (size_t i = 0; i < 2; i++)
        require(penstock_queue_extent(other, i * MIB, &lengths[i], keep_result, &results[i]) == 0);
    for (int ended = 0; ended < 2;)
        ended += penstock_poll(other, -1);
    require(results[0] == 1 && lengths[0] == MIB && results[1] == 0 && lengths[1] >= MIB);
    penstock_destroy(other);
}

static void growth(void) {
    uint64_t size_bytes = penstock_size(disk);
    uint8_t bytes[8];
    require(penstock_read(disk, bytes, 1, size_bytes) == -EINVAL);
    require(penstock_write(disk, "tail", 4, size_bytes + 4, 0) == 0);
    require(penstock_read(disk, bytes, 8, size_bytes) == 0 &&
            memcmp(bytes, "\0\0\0\0tail", 8) == 0);
    require(penstock_zero(disk, 3 * MIB, size_bytes, PENSTOCK_DURABLE) == 0);
    require(penstock_refresh(disk) == 0 && penstock_size(disk) == size_bytes + 3 * MIB);
    require(penstock_read(disk, bytes, 8, size_bytes) == 0 &&
            memcmp(bytes, &(uint64_t){0}, 8) == 0);
}

static struct penstock *interrupted;

static void on_alarm(int number) {
    if (interrupted)
        penstock_interrupt(interrupted);
}

static bool has_stopped(pid_t process) {
    char pattern[64], state;
    glob_t threads;
    (void)sprintf(pattern, "/proc/%d/task/*/stat", process);
    require(glob(pattern, 0, NULL, &threads) == 0);
    bool has = true;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *file = fopen(threads.gl_pathv[i], "r");
        has &= file && fscanf(file, "%*[^)]) %c", &state) == 1 && state == 'T';
        if (file)
            (void)fclose(file);
    }
    globfree(&threads);
    return has;
}

/* With the server, whose id is in SERVER, stopped. Only a signal or the timeout ends a call. */
static void interruption(void) {
    pid_t server = strtol(getenv("SERVER"), NULL, 10);
    struct penstock *plain = penstock_create(), *heeding = penstock_create(),
                    *late = penstock_create();
    require(penstock_set_option(plain, "timeout", "2") == 0 && penstock_open(plain, url) == 0);
    require(penstock_set_option(heeding, "interruptible", "on") == 0 &&
            penstock_open(heeding, url) == 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
    require(kill(server, SIGSTOP) == 0);
    while (!has_stopped(server))
        continue;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100000}, {0, 100000}}, NULL);
    require(penstock_read(plain, noise + MIB, MIB, 0) == -ETIMEDOUT);
    require(penstock_write(heeding, noise + MIB, MIB, 0, 0) == -EINTR);
    require(penstock_poll(heeding, 60000) == -EINTR);
    interrupted = late;
    require(penstock_open(late, url) == -EINTR);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    require(kill(server, SIGCONT) == 0);
    penstock_interrupt(plain);
    require(penstock_flush(plain) == -EINTR);
    require(penstock_write(heeding, noise, MIB, 0, 0) == 0);
    require(penstock_read(heeding, noise + MIB, MIB, 0) == 0 &&
            memcmp(noise, noise + MIB, MIB) == 0);
    penstock_destroy(plain);
    penstock_destroy(heeding);
    penstock_destroy(late);
}

static void refuse_notice(void *context, const char *text) {
    require_at(false, text, __LINE__);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } loads[] = {{"scatter", scatter},  {"shapes", shapes}, {"holes", holes},
                 {"raw", raw_commands}, {"misuse", misuse}, {"own_loop", own_loop},
                 {"reader", reader},    {"growth", growth}, {"interruption", interruption}};
    disk = penstock_create();
    require(argc > 2);
    url = argv[1];
    if (getenv("LIGHT_LOAD"))
        noise_bytes = 5 * MIB;
    noise = aligned_alloc(PAGE_BYTES, noise_bytes);
    for (size_t i = 0; i < noise_bytes / sizeof(uint64_t); i++)
        ((uint64_t *)noise)[i] = seeded_next(&generator);
    /* A reconnection would hide a fault. */
    penstock_on_notice(disk, refuse_notice, NULL);
    require(penstock_open(disk, url) == 0);
    for (int word = 2; word < argc; word++) {
        size_t i = 0;
        while (strcmp(loads[i].name, argv[word]) != 0)
            require(++i < array_length(loads));
        loads[i].run();
    }
    penstock_destroy(disk);
    free(noise);
    return EXIT_SUCCESS;
}
