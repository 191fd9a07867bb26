/* LOG SENSE. The counters start at zero with the process. */
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"

enum {
    PAGE_LIST = 0x00,
    PAGE_WRITE_ERRORS = 0x02,
    PAGE_READ_ERRORS = 0x03,
    PAGE_EXCEPTIONS = 0x2f,
    ALL_SUBPAGES = 0xff,
    SPF = 0x40,
    CUMULATIVE_VALUES = 1,
    UNCORRECTED_ERRORS = 6,
};

static size_t list_pages(uint8_t *body, bool with_subpages) {
    static const uint8_t codes[] = {PAGE_LIST, PAGE_WRITE_ERRORS, PAGE_READ_ERRORS,
                                    PAGE_EXCEPTIONS};
    static const uint8_t pairs[][2] = {{PAGE_LIST},
                                       {PAGE_LIST, ALL_SUBPAGES},
                                       {PAGE_WRITE_ERRORS},
                                       {PAGE_READ_ERRORS},
                                       {PAGE_EXCEPTIONS}};
    size_t length_bytes = with_subpages ? sizeof pairs : sizeof codes;
    memcpy(body, with_subpages ? (const void *)pairs : codes, length_bytes);
    return length_bytes;
}

static size_t put_error_count(uint8_t *parameter, uint64_t count) {
    put_be16(parameter, UNCORRECTED_ERRORS);
    parameter[2] = 0x20; /* TSD: it is never saved */
    parameter[3] = sizeof count;
    put_be64(parameter + 4, count);
    return 4 + sizeof count;
}

/* The Informational Exceptions page predicts no failure, and knows no temperature. */
static size_t put_exceptions(uint8_t *parameter) {
    static const uint8_t none[] = {0, 0, 0x23, 4, 0, 0, 0xff, 0};
    memcpy(parameter, none, sizeof none);
    return sizeof none;
}

/* 0 if there is no such page. Thresholds and defaults are all zero. */
static size_t write_body(const struct block_task *task, unsigned code, uint8_t *body) {
    const struct block_disk *disk = task->path->disk;
    bool is_cumulative = cdb_of(task)[2] >> 6 == CUMULATIVE_VALUES;
    switch (code) {
    case PAGE_LIST:
        return list_pages(body, cdb_of(task)[3]);
    case PAGE_WRITE_ERRORS:
        return put_error_count(body, is_cumulative ? atomic_load(&disk->write_errors) : 0);
    case PAGE_READ_ERRORS:
        return put_error_count(body, is_cumulative ? atomic_load(&disk->read_errors) : 0);
    case PAGE_EXCEPTIONS:
        return put_exceptions(body);
    default:
        return 0;
    }
}

void serve_log_sense(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    uint8_t code = cdb[2] & 0x3f, *page = task_buffer(task, PAGE_BYTES);
    if (!page)
        return;
    size_t body_bytes = write_body(task, code, page + 4);
    page[0] = cdb[3] ? SPF | code : code;
    page[1] = cdb[3];
    put_be16(page + 2, (uint16_t)body_bytes);
    if (!body_bytes)
        task_fail_cdb_bit(task, 2, 5);
    else if (cdb[3] && (code != PAGE_LIST || cdb[3] != ALL_SUBPAGES))
        task_fail_cdb(task, 3);
    else if (code != PAGE_LIST && get_be16(cdb + 5) > get_be16(page + 4))
        task_fail_cdb(task, 5); /* beyond the page's only parameter */
    else
        task_reply(task, 4 + body_bytes, get_be16(cdb + 7));
}
