/* MODE SENSE and MODE SELECT. Settings bind all hosts, and none is saved. */
#include "block/control/task_change.h"
#include "block/task/access.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"

enum page_control { CURRENT_VALUES, CHANGEABLE_VALUES, DEFAULT_VALUES, SAVED_VALUES };

enum {
    PAGE_ERROR_RECOVERY = 0x01,
    PAGE_CACHING = 0x08,
    PAGE_CONTROL = 0x0a,
    PAGE_EXCEPTIONS = 0x1c,
    ALL_PAGES = 0x3f,
    ALL_SUBPAGES = 0xff,
    MODE_PAGE_BYTES_MAX = 20,
    SHORT_DESCRIPTOR_BYTES = 8,
    LONG_DESCRIPTOR_BYTES = 16,

    WCE = 0x04,     /* caching, byte 2 */
    D_SENSE = 0x04, /* control, byte 2 */
    SWP = 0x08,     /* control, byte 4 */
};

/* What never changes. The control page says: a task set for each nexus (TST), simple tasks in any
 * order, TASK ABORTED for those that another host aborts (TAS), and no limit on being busy. */
static const uint8_t templates[][MODE_PAGE_BYTES_MAX] = {
    {PAGE_ERROR_RECOVERY, 10},
    {PAGE_CACHING, 18},
    {PAGE_CONTROL, 10, 0x22, 0x10, 0x00, 0x40, 0, 0, 0xff, 0xff},
    {PAGE_EXCEPTIONS, 10, 0x08},
};

/* A host asks only once, so a disk that is offline must assume that its store will have a cache. So
 * must a disk whose cache is set on, since it does not wait for a flush before it uses one. */
static bool has_write_cache(const struct path *path) {
    if (path->disk->write_cache != WRITE_CACHE_AFTER_FLUSH)
        return path->disk->write_cache == WRITE_CACHE_ON;
    return path->medium.has_write_cache || path->conditions & STOP_OFFLINE;
}

/* Into zeroed memory. Returns the length, or 0 if there is no such page. */
static size_t write_page(const struct path *path, unsigned code, enum page_control control,
                         uint8_t *page) {
    struct host_settings settings =
        control == CURRENT_VALUES ? path->settings : (struct host_settings){0};
    if (control == CHANGEABLE_VALUES)
        settings.extended_errors = settings.write_protected = true;
    for (size_t i = 0; i < array_length(templates); i++) {
        if (templates[i][0] != code)
            continue;
        size_t length_bytes = 2U + templates[i][1];
        memcpy(page, templates[i], control == CHANGEABLE_VALUES ? 2 : length_bytes);
        if (code == PAGE_CACHING && has_write_cache(path) && !settings.cache_disabled)
            page[2] |= WCE;
        if (code == PAGE_CONTROL && settings.extended_errors)
            page[2] |= D_SENSE;
        if (code == PAGE_CONTROL && settings.write_protected)
            page[4] |= SWP;
        return length_bytes;
    }
    return 0;
}

static void write_block_descriptor(const struct path *path, uint8_t *descriptor, bool is_long) {
    if (is_long) {
        put_be64(descriptor, path->medium.block_count);
        put_be32(descriptor + 12, path_block_bytes(path));
    } else {
        put_be32(descriptor, (uint32_t)min64(path->medium.block_count, UINT32_MAX));
        put_be24(descriptor + 5, path_block_bytes(path));
    }
}

static size_t header_bytes(const uint8_t *cdb) {
    return opcode_group(cdb[0]) == OPCODE_GROUP_6 ? 4 : 8;
}

static uint32_t list_bytes(const uint8_t *cdb) {
    return opcode_group(cdb[0]) == OPCODE_GROUP_6 ? cdb[4] : get_be16(cdb + 7);
}

static void write_header(const struct block_task *task, size_t descriptor_bytes,
                         size_t length_bytes) {
    enum { WP = 0x80, DPOFUA = 0x10 };
    uint8_t *header = task->buffer, flags = DPOFUA;
    if (task->path->conditions & (STOP_READ_ONLY | STOP_SOFTWARE_PROTECTED))
        flags |= WP;
    if (cdb_of(task)[0] == SCSI_OP_MODE_SENSE_6) {
        header[0] = (uint8_t)(length_bytes - 1);
        header[2] = flags;
        header[3] = (uint8_t)descriptor_bytes;
    } else {
        put_be16(header, (uint16_t)(length_bytes - 2));
        header[3] = flags;
        header[4] = descriptor_bytes == LONG_DESCRIPTOR_BYTES;
        header[7] = (uint8_t)descriptor_bytes;
    }
}

void serve_mode_sense(struct block_task *task) {
    enum { DBD = 0x08, LLBAA = 0x10 };
    const uint8_t *cdb = cdb_of(task);
    enum page_control control = cdb[2] >> 6;
    unsigned wanted = cdb[2] & ALL_PAGES;
    if (control == SAVED_VALUES)
        task_fail_field(task, SENSE_SAVING_UNSUPPORTED, true, 2);
    else if (cdb[3] && cdb[3] != ALL_SUBPAGES)
        task_fail_cdb(task, 3);
    if (task_is_ending(task) || !task_buffer(task, PAGE_BYTES))
        return;
    size_t descriptor_bytes = 0;
    if (!(cdb[1] & DBD)) {
        bool is_long = cdb[1] & LLBAA;
        write_block_descriptor(task->path, task->buffer + header_bytes(cdb), is_long);
        descriptor_bytes = is_long ? LONG_DESCRIPTOR_BYTES : SHORT_DESCRIPTOR_BYTES;
    }
    size_t pages_start = header_bytes(cdb) + descriptor_bytes, length_bytes = pages_start;
    for (size_t i = 0; i < array_length(templates); i++)
        if (wanted == ALL_PAGES || wanted == templates[i][0])
            length_bytes +=
                write_page(task->path, templates[i][0], control, task->buffer + length_bytes);
    if (length_bytes == pages_start) {
        task_fail_cdb_bit(task, 2, 5);
        return;
    }
    write_header(task, descriptor_bytes, length_bytes);
    task_reply(task, length_bytes, list_bytes(cdb));
}

static bool fail_length(struct block_task *task) {
    return task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true,
                           header_bytes(cdb_of(task)) == 4 ? 4 : 7);
}

/* Checks the header, and sets `offset` to the first page. A block descriptor cannot change
 * anything: it must give the present block size, and the present count of blocks or zero. */
static bool skip_header(struct block_task *task, size_t *offset) {
    const uint8_t *cdb = cdb_of(task), *list = task->buffer;
    size_t start = header_bytes(cdb);
    size_t descriptor_bytes = start == 4 ? list[3] : get_be16(list + 6);
    bool is_long = start == 8 && list[4] & 1;
    *offset = start + descriptor_bytes;
    if (*offset > list_bytes(cdb))
        return fail_length(task);
    if (!descriptor_bytes)
        return true;
    if (descriptor_bytes != (is_long ? LONG_DESCRIPTOR_BYTES : SHORT_DESCRIPTOR_BYTES))
        return task_fail_parameter(task, start == 4 ? 3 : 6);
    uint8_t present[LONG_DESCRIPTOR_BYTES] = {0};
    write_block_descriptor(task->path, present, is_long);
    size_t count_bytes = descriptor_bytes / 2;
    bool has_count = is_long ? get_be64(list + start) : get_be32(list + start);
    if (has_count && memcmp(list + start, present, count_bytes) != 0)
        return task_fail_parameter(task, start);
    return memcmp(list + start + count_bytes, present + count_bytes, count_bytes) == 0 ||
           task_fail_parameter(task, start + (is_long ? 12 : 5));
}

static bool select_page(struct block_task *task, size_t offset, struct host_settings *settings) {
    const uint8_t *page = task->buffer + offset;
    uint8_t current[MODE_PAGE_BYTES_MAX] = {0}, changeable[MODE_PAGE_BYTES_MAX] = {0};
    unsigned code = page[0] & 0x7f;
    size_t length_bytes = write_page(task->path, code, CURRENT_VALUES, current);
    write_page(task->path, code, CHANGEABLE_VALUES, changeable);
    if (!length_bytes)
        return task_fail_parameter(task, offset);
    if (offset + 2 + page[1] > list_bytes(cdb_of(task)))
        return fail_length(task);
    if (page[1] != current[1])
        return task_fail_parameter(task, offset + 1);
    for (size_t i = 2; i < length_bytes; i++)
        if ((page[i] ^ current[i]) & ~changeable[i])
            return task_fail_parameter(task, offset + i);
    if (code == PAGE_CACHING && changeable[2])
        settings->cache_disabled = !(page[2] & WCE);
    if (code == PAGE_CONTROL) {
        settings->extended_errors = page[2] & D_SENSE;
        settings->write_protected = page[4] & SWP;
    }
    return true;
}

static bool edit_modes(struct block_task *task, struct draft *draft) {
    struct host_settings before = draft->settings;
    size_t offset = 0;
    if (!skip_header(task, &offset))
        return false;
    for (; offset < list_bytes(cdb_of(task)); offset += 2U + task->buffer[offset + 1])
        if (!select_page(task, offset, &draft->settings))
            return false;
    /* Write protection binds every host, so it is not for one that may only read. */
    if (task->path->read_only && before.write_protected != draft->settings.write_protected)
        return task_fail(task, SENSE_WRITE_PROTECTED);
    if (memcmp(&before, &draft->settings, sizeof before) != 0)
        draft->notice.events = 1U << EVENT_SETTINGS_CHANGED;
    return true;
}

/* A host that turns the cache off, or protects the disk, takes it that nothing is left there. */
static void empty_cache(struct block_task *task, const struct draft *draft) {
    task->stopped_by = STOP_OFFLINE;
    if ((draft->settings.cache_disabled || draft->settings.write_protected) &&
        !(task->path->conditions & STOP_OFFLINE))
        task_flush(task, task_finish);
    else
        task_finish(task);
}

static void change_modes(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, edit_modes, empty_cache);
}

void serve_mode_select(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    if (!list_bytes(cdb))
        task_finish(task);
    else if (!cdb[1])
        task_fail_cdb_bit(task, 1, 4); /* PF must be set: no page has a vendor's format */
    else
        task_receive_list(task, list_bytes(cdb), list_bytes(cdb) + 8, change_modes);
}
