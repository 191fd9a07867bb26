/* nvme_user URL growth|absence: holds a disk open with libpenstock, as a program would. It prints
 * "open", and then each notice. */
#include <penstock.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK_BYTES = 4096, GROWTH_READS_MAX = 600, ABSENCE_SECONDS = 3 };

static char block[BLOCK_BYTES];

static void print_notice(void *context, const char *text) {
    puts(text);
}

/* The reads are too close together for the library to check the disk of its own accord. */
static int await_growth(struct penstock *disk) {
    uint64_t size_bytes = penstock_size(disk);
    for (int reads = 0; reads < GROWTH_READS_MAX && penstock_size(disk) == size_bytes; reads++) {
        usleep(50000);
        if (penstock_read(disk, block, sizeof block, 0) < 0)
            return -1;
    }
    return penstock_write(disk, block, sizeof block, size_bytes, PENSTOCK_DURABLE);
}

static int write_after_absence(struct penstock *disk) {
    sleep(ABSENCE_SECONDS);
    memset(block, 'x', sizeof block);
    return penstock_write(disk, block, sizeof block, 0, PENSTOCK_DURABLE);
}

int main(int argc, char **argv) {
    struct penstock *disk = penstock_create();
    penstock_on_notice(disk, print_notice, NULL);
    int result = argc == 3 ? penstock_open(disk, argv[1]) : -1;
    if (result == 0) {
        puts("open");
        (void)fflush(stdout);
        result = strcmp(argv[2], "growth") == 0 ? await_growth(disk) : write_after_absence(disk);
    }
    if (result < 0)
        (void)fprintf(stderr, "%s\n", penstock_error(disk));
    penstock_destroy(disk);
    return result < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
