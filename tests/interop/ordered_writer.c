/* Shows whether a copy of a disk is that disk at one moment.
 *
 *   ordered_writer write STOP_FILE URL...
 *       Writes 1, 2, 3 and so on to pages all over the disk, each after the last has completed, and
 *       by each URL in turn. Prints "busy" early on and, once STOP_FILE exists, the last number.
 *   ordered_writer check FILE
 *       Prints the highest number in FILE, if it holds exactly the writes up to that one. A page
 *       that none of them has reached must be all zeros or all ones.
 */
#include "base/bytes.h"
#include "base/common.h"
#include "penstock.h"

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { URLS_MAX = 4, STRIDE_PAGES = 1000003 /* a prime, so every page gets its turn */ };

static uint64_t offset_of(uint64_t number, uint64_t size_bytes) {
    return number * STRIDE_PAGES % (size_bytes / PAGE_BYTES) * PAGE_BYTES;
}

static void fill_page(uint8_t *page, uint64_t number) {
    for (size_t offset = 0; offset < PAGE_BYTES; offset += sizeof number)
        put_be64(page + offset, number);
}

static void write_in_order(const char *stop_file, char **urls, unsigned url_count) {
    struct penstock *disks[URLS_MAX];
    uint8_t page[PAGE_BYTES];
    uint64_t number = 0;
    for (unsigned i = 0; i < url_count; i++)
        if (penstock_open(disks[i] = penstock_create(), urls[i]) < 0)
            errx(1, "%s", penstock_error(disks[i]));
    while (access(stop_file, F_OK) != 0) {
        struct penstock *disk = disks[++number % url_count];
        fill_page(page, number);
        if (penstock_write(disk, page, PAGE_BYTES, offset_of(number, penstock_size(disk)), 0) < 0)
            errx(1, "%s", penstock_error(disk));
        if (number == 20)
            puts("busy");
    }
    printf("%" PRIu64 "\n", number);
    for (unsigned i = 0; i < url_count; i++)
        penstock_destroy(disks[i]);
}

static uint64_t number_at(const uint8_t *page) {
    if (memcmp(page, page + sizeof(uint64_t), PAGE_BYTES - sizeof(uint64_t)) != 0)
        errx(1, "a page is torn");
    return get_be64(page) == UINT64_MAX ? 0 : get_be64(page);
}

static void check_order(const char *path) {
    int fd = open(path, O_RDONLY);
    uint64_t size_bytes = (uint64_t)lseek(fd, 0, SEEK_END), last = 0, numbered_count = 0;
    const uint8_t *bytes = mmap(NULL, size_bytes, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        err(1, "%s", path);
    for (uint64_t offset = 0; offset < size_bytes; offset += PAGE_BYTES) {
        uint64_t number = number_at(bytes + offset);
        last = max64(last, number);
        numbered_count += number != 0;
    }
    uint64_t expected_count = min64(last, size_bytes / PAGE_BYTES);
    for (uint64_t number = last; number > last - expected_count; number--)
        if (number_at(bytes + offset_of(number, size_bytes)) != number)
            errx(1, "%s has write %" PRIu64 ", but not %" PRIu64, path, last, number);
    if (numbered_count != expected_count)
        errx(1, "%s has pages that were never written", path);
    printf("%" PRIu64 "\n", last);
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    if (argc >= 4 && argc <= 3 + URLS_MAX && strcmp(argv[1], "write") == 0)
        write_in_order(argv[2], argv + 3, (unsigned)argc - 3);
    else if (argc == 3 && strcmp(argv[1], "check") == 0)
        check_order(argv[2]);
    else
        errx(2, "usage: see the top of ordered_writer.c");
    return 0;
}
