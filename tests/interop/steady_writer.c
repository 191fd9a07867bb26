/* steady_writer FILE STOP_FILE: four threads write, and read back, 4 KiB blocks of the first 512
 * KiB with direct I/O, until STOP_FILE exists. Every block must then hold what was last written to
 * it.
 *
 * It prints "busy" once it is. After each SIGUSR1 it waits until every thread has done some more,
 * and prints the longest that any read or write has taken since the last time, in milliseconds. */
#include "base/clock.h"
#include "base/common.h"

#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 4, BLOCKS = 32, WORDS = PAGE_BYTES / sizeof(uint64_t), SOME_WRITES = 4 };
enum { REST_US = 20000 };

static struct writer {
    _Alignas(PAGE_BYTES) uint64_t block[WORDS];
    pthread_t thread;
    _Atomic uint64_t count, longest_ns;
} writers[THREADS];
static int fd;
static atomic_bool must_stop;

static uint64_t word_of(const struct writer *writer, uint64_t number) {
    return number * THREADS + (uint64_t)(writer - writers) + 1;
}

static void transfer(struct writer *writer, uint64_t number, bool writes) {
    off_t offset_bytes = (off_t)((word_of(writer, number % BLOCKS) - 1) * PAGE_BYTES);
    for (size_t index = 0; index < WORDS; index++)
        writer->block[index] = writes ? word_of(writer, number) : 0;
    uint64_t start_ns = monotonic_ns();
    if ((writes ? pwrite(fd, writer->block, PAGE_BYTES, offset_bytes)
                : pread(fd, writer->block, PAGE_BYTES, offset_bytes)) != PAGE_BYTES)
        err(1, "cannot %s", writes ? "write" : "read");
    writer->longest_ns = max64(writer->longest_ns, monotonic_ns() - start_ns);
    for (size_t index = 0; index < WORDS; index++)
        if (writer->block[index] != word_of(writer, number))
            errx(1, "write %ju was lost", (uintmax_t)number);
}

static void *write_steadily(void *context) {
    struct writer *writer = context;
    for (; !must_stop; writer->count++) {
        transfer(writer, writer->count, true);
        transfer(writer, writer->count, false);
        usleep(REST_US);
    }
    for (uint64_t age = 1; age <= min64(BLOCKS, writer->count); age++)
        transfer(writer, writer->count - age, false);
    return NULL;
}

static uint64_t take_longest_ns(void) {
    uint64_t longest_ns = 0;
    for (struct writer *writer = writers; writer < writers + THREADS; writer++) {
        for (uint64_t enough = writer->count + SOME_WRITES; writer->count < enough;)
            usleep(REST_US);
        longest_ns = max64(longest_ns, atomic_exchange(&writer->longest_ns, 0));
    }
    return longest_ns;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    fd = open(argv[1], O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC, 0666);
    if (fd < 0)
        err(1, "cannot open %s", argv[1]);
    for (struct writer *writer = writers; writer < writers + THREADS; writer++)
        if (pthread_create(&writer->thread, NULL, write_steadily, writer) != 0)
            errx(1, "cannot start a thread");
    take_longest_ns();
    puts("busy");
    while (access(argv[2], F_OK) != 0)
        if (sigtimedwait(&signals, NULL, &(struct timespec){.tv_nsec = 50000000}) == SIGUSR1)
            printf("%ju\n", (uintmax_t)(take_longest_ns() / MILLISECOND_NS));
    must_stop = true;
    for (struct writer *writer = writers; writer < writers + THREADS; writer++)
        pthread_join(writer->thread, NULL);
    return 0;
}
