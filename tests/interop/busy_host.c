/* A host that keeps a disk busy, and checks what it reads.
 *
 *   busy_host count URL TIMES
 *       Counts up in block 0 that many times, by COMPARE AND WRITE, and prints the last number.
 *   busy_host rewrite STOP_FILE TIMEOUT URL...
 *       Writes and reads back the first 128 KiB until STOP_FILE exists, then fills it with "Z".
 *       Prints "busy" early on, and at the end the longest wait in milliseconds.
 */
#include "base/bytes.h"
#include "base/event/loop.h"
#include "penstock.h"

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCK_BYTES = 512, PAGES = 32, COMPARE_AND_WRITE = 0x89, MISCOMPARE = 0x0e, ATTENTION = 6 };

static struct penstock *disk;

static void must(int result) {
    if (result < 0)
        errx(1, "%s", penstock_error(disk));
}

static void count(long times) {
    uint8_t blocks[2 * BLOCK_BYTES];
    while (times > 0) {
        must(penstock_read(disk, blocks, BLOCK_BYTES, 0));
        put_be64(memcpy(blocks + BLOCK_BYTES, blocks, BLOCK_BYTES), get_be64(blocks) + 1);
        struct penstock_scsi command = {.cdb = {COMPARE_AND_WRITE, [13] = 1},
                                        .data = blocks,
                                        .length = sizeof blocks,
                                        .writes = 1};
        must(penstock_command(disk, &command));
        if (command.status && command.sense[2] != MISCOMPARE && command.sense[2] != ATTENTION)
            errx(1, "status %d, sense key %d", command.status, command.sense[2]);
        times -= command.status == 0;
    }
    printf("%" PRIu64 "\n", get_be64(blocks + BLOCK_BYTES));
}

static struct page {
    uint64_t generation, started_ns;
    uint8_t written[PAGE_BYTES], read[PAGE_BYTES];
} pages[PAGES];

static const char *stop_file;
static unsigned running = PAGES;
static uint64_t longest_ns;

static void write_next(struct page *page);

static void check_page(void *context, int result) {
    struct page *page = context;
    must(result);
    if (memcmp(page->read, page->written, PAGE_BYTES) != 0)
        errx(1, "page %td has generation %" PRIu64 ", not %" PRIu64, page - pages,
             get_be64(page->read), page->generation);
    longest_ns = max64(longest_ns, monotonic_ns() - page->started_ns);
    if (page == pages && page->generation == 3)
        puts("busy");
    if (page->written[0] == 'Z')
        running--;
    else
        write_next(page);
}

static void read_back(void *context, int result) {
    struct page *page = context;
    must(result);
    must(penstock_queue_read(disk, page->read, PAGE_BYTES, (page - pages) * PAGE_BYTES, check_page,
                             page));
}

static void write_next(struct page *page) {
    put_be64(page->written, ++page->generation);
    if (access(stop_file, F_OK) == 0)
        memset(page->written, 'Z', PAGE_BYTES);
    page->started_ns = monotonic_ns();
    must(penstock_queue_write(disk, page->written, PAGE_BYTES, (page - pages) * PAGE_BYTES, 0,
                              read_back, page));
}

static void show_notice(void *context, const char *text) {
    warnx("%s", text);
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    disk = penstock_create();
    penstock_on_notice(disk, show_notice, NULL);
    if (argc == 4 && strcmp(argv[1], "count") == 0) {
        must(penstock_open(disk, argv[2]));
        count(strtol(argv[3], NULL, 10));
    } else if (argc >= 5 && strcmp(argv[1], "rewrite") == 0) {
        stop_file = argv[2];
        must(penstock_set_option(disk, "timeout", argv[3]));
        must(penstock_open_paths(disk, (const char *const *)argv + 4, argc - 4));
        for (int i = 0; i < PAGES; i++)
            write_next(&pages[i]);
        while (running)
            must(penstock_poll(disk, -1));
        printf("%" PRIu64 "\n", longest_ns / MILLISECOND_NS);
    } else {
        errx(2, "usage: see the top of busy_host.c");
    }
    penstock_destroy(disk);
    return 0;
}
