/* POPULATE TOKEN and WRITE USING TOKEN. Both finish before their status, even with IMMED. */
#include "base/random.h"
#include "block/session/paths.h"
#include "block/task/task_barrier.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/copy_manager.h"
#include "scsi/spc/designators.h"
#include "scsi/spc/spc.h"

#define TOKEN_TYPE_POINT_IN_TIME UINT32_C(0x00800000)
#define TOKEN_TYPE_ANY_POINT_IN_TIME UINT32_C(0x0080ffff)

enum {
    RANGE_BYTES = 16,
    POPULATE_RTV = 0x02,
    POPULATE_TIMEOUT = 4,
    POPULATE_TYPE = 8,
    POPULATE_RANGES = 16,
    WRITE_DEL_TKN = 0x02,
    WRITE_OFFSET = 8,
    WRITE_TOKEN = 16,
    WRITE_RANGES = 536,
};

/* Where the fields of a ROD token are. The secret is in its vendor-specific part. */
enum {
    ROD_LENGTH = 6,
    ROD_ID = 8,
    ROD_CREATOR = 16,
    ROD_BYTES_REPRESENTED = 56,
    ROD_BLOCK_LENGTH = 96,
    ROD_SECRET = 256,
    SECRET_BYTES = 32,
};

static void name_creator(const struct path *path, uint8_t *cscd) {
    struct designators all;
    designators_of(&path->disk->identity, &all);
    cscd[0] = COPY_CSCD_BY_DESIGNATOR;
    put_be24(cscd + 29, path_block_bytes(path));
    for (size_t offset = 0; offset + DESIGNATOR_HEADER_BYTES <= all.length_bytes;
         offset += designator_bytes(all.bytes + offset)) {
        const uint8_t *designator = all.bytes + offset;
        if (designator[1] == SCSI_DESIGNATOR_NAA && designator[3] <= DISK_NAA_BYTES_MAX)
            memcpy(cscd + 4, designator, designator_bytes(designator));
    }
}

static void make_token(struct token_value *token, const struct path *path, uint64_t total_bytes) {
    uint8_t *bytes = memset(token->bytes, 0, TOKEN_BYTES);
    put_be32(bytes, TOKEN_TYPE_CHANGE_VULNERABLE);
    put_be16(bytes + ROD_LENGTH, TOKEN_BYTES - 8);
    random_secret(bytes + ROD_ID, 8);
    name_creator(path, bytes + ROD_CREATOR);
    put_be64(bytes + ROD_BYTES_REPRESENTED, total_bytes);
    put_be32(bytes + ROD_BLOCK_LENGTH, path_block_bytes(path));
    random_secret(bytes + ROD_SECRET, SECRET_BYTES);
    token->id = get_be64(bytes + ROD_ID);
}

/* Reads the range descriptors that begin at `start` in the list, just after their length. Empty
 * ranges are dropped. */
static bool read_ranges(struct block_task *task, size_t start, struct token_ranges *ranges) {
    const uint8_t *list = task->buffer;
    unsigned shift = task->path->medium.block_shift;
    size_t list_bytes = 2U + get_be16(list), end = start + get_be16(list + start - 2);
    *ranges = (struct token_ranges){0};
    if (list_bytes > task->total_bytes || list_bytes < start + RANGE_BYTES)
        return task_fail_parameter(task, 0);
    if (end > list_bytes || end == start || (end - start) % RANGE_BYTES)
        return task_fail_parameter(task, start - 2);
    if (end - start > (size_t)TOKEN_RANGES_MAX * RANGE_BYTES)
        return task_fail_field(task, SENSE_TOO_MANY_SEGMENTS, false, start - 2);
    for (size_t offset = start; offset < end; offset += RANGE_BYTES) {
        uint64_t lba = get_be64(list + offset), block_count = get_be32(list + offset + 8);
        if (!path_has_blocks(task->path, lba, block_count))
            return task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, false, offset);
        ranges->total_bytes += block_count << shift;
        if (ranges->total_bytes > TOKEN_DATA_BYTES_MAX)
            return task_fail_parameter(task, offset + 8);
        if (block_count)
            ranges->ranges[ranges->count++] =
                (struct byte_range){lba << shift, block_count << shift};
    }
    return true;
}

static bool check_populate_header(struct block_task *task) {
    const uint8_t *list = task->buffer;
    uint32_t type = list[2] & POPULATE_RTV ? get_be32(list + POPULATE_TYPE) : 0;
    if (get_be32(list + POPULATE_TIMEOUT) > TOKEN_SECONDS_MAX)
        return task_fail_parameter(task, POPULATE_TIMEOUT);
    switch (type) {
    case 0: /* the host leaves the choice to us */
    case TOKEN_TYPE_POINT_IN_TIME:
    case TOKEN_TYPE_CHANGE_VULNERABLE:
    case TOKEN_TYPE_ANY_POINT_IN_TIME:
        return true;
    default:
        return task_fail_parameter(task, POPULATE_TYPE);
    }
}

static void populate(struct block_task *task) {
    struct copy *copy = task->work;
    uint32_t seconds = get_be32(task->buffer + POPULATE_TIMEOUT);
    struct token_ranges ranges;
    if (!check_populate_header(task) || !read_ranges(task, POPULATE_RANGES, &ranges))
        return;
    make_token(&copy->token, task->path, ranges.total_bytes);
    if (!token_create(task->path->disk, &copy->token, &ranges, session_now_ns(task->session),
                      seconds ? seconds : TOKEN_DEFAULT_SECONDS)) {
        task_fail(task, SENSE_NO_TOKEN_RESOURCES);
        return;
    }
    struct copy_result *result = copy_result_of(copy);
    server_lock(task->session->server);
    result->has_token = true;
    result->progress.copied_bytes = ranges.total_bytes;
    memcpy(result->token, copy->token.bytes, TOKEN_BYTES);
    server_unlock(task->session->server);
    task_finish(task);
}

/* A write that began before the token could change its blocks without revoking it. */
static void drain_writes(struct block_task *task) {
    task_enter_barrier(task, HOLD_WRITES, populate);
}

/* A token of a disk that the host does not map is as unknown as one that never was. */
static bool open_source(struct block_task *task, struct extent_end *end,
                        struct token_ranges *ranges) {
    struct block_session *session = task->session;
    struct copy *copy = task->work;
    const uint8_t *token = task->buffer + WRITE_TOKEN;
    if (get_be16(token + ROD_LENGTH) != TOKEN_BYTES - 8)
        return task_fail_field(task, SENSE_TOKEN_LENGTH, false, WRITE_TOKEN + ROD_LENGTH);
    if (get_be32(token) == TOKEN_TYPE_ZEROS) {
        *ranges = (struct token_ranges){1, UINT64_MAX, {{0, UINT64_MAX}}};
        return true;
    }
    if (get_be32(token) != TOKEN_TYPE_CHANGE_VULNERABLE)
        return task_fail_field(task, SENSE_TOKEN_TYPE_UNSUPPORTED, false, WRITE_TOKEN);
    memcpy(copy->token.bytes, token, TOKEN_BYTES);
    copy->token.id = get_be64(token + ROD_ID);
    for (size_t i = 0; i < session->map.count; i++) {
        enum block_result refusal =
            token_use(session->map.entries[i].disk, &copy->token, session_now_ns(session), ranges);
        if (refusal == BLOCK_TOKEN_UNKNOWN)
            continue;
        if (refusal)
            return task_end(task, refusal);
        copy->has_token = true;
        if (!copy_open_end(task, path_at(session, i), false, end))
            return false;
        return path_block_bytes(end->path) == path_block_bytes(task->path) ||
               task_fail(task, SENSE_TOKEN_UNUSABLE);
    }
    return task_fail(task, SENSE_TOKEN_UNKNOWN);
}

/* Takes up to `limit_bytes` from the front of a range. */
static uint64_t consume(struct byte_range *range, uint64_t limit_bytes) {
    uint64_t length_bytes = min64(range->length_bytes, limit_bytes);
    range->offset_bytes += length_bytes;
    range->length_bytes -= length_bytes;
    return length_bytes;
}

/* Cuts the two lists of ranges into extents that each lie within one source and one destination. */
static void pair_ranges(struct copy *copy, struct copy_extent extent, struct token_ranges *sources,
                        uint64_t skipped_bytes, struct token_ranges *destinations) {
    for (size_t from = 0, to = 0; from < sources->count && to < destinations->count;) {
        struct byte_range *source = &sources->ranges[from],
                          *destination = &destinations->ranges[to];
        skipped_bytes -= consume(source, skipped_bytes);
        extent.from.offset_bytes = source->offset_bytes;
        extent.to.offset_bytes = destination->offset_bytes;
        extent.length_bytes = consume(destination, consume(source, destination->length_bytes));
        if (extent.length_bytes)
            copy->extents[copy->extent_count++] = extent;
        from += !source->length_bytes;
        to += !destination->length_bytes;
    }
}

static void delete_token(struct block_task *task) {
    const struct copy *copy = task->work;
    if (copy->has_token && copy->extent_count)
        token_delete(copy->extents[0].from.path->disk, &copy->token);
    task_finish(task);
}

static void write_using_token(struct block_task *task) {
    struct copy *copy = task->work;
    unsigned shift = task->path->medium.block_shift;
    struct token_ranges sources = {0}, destinations;
    struct copy_extent ends = {0};
    if (!copy_open_end(task, task->path, true, &ends.to) ||
        !read_ranges(task, WRITE_RANGES, &destinations) || !open_source(task, &ends.from, &sources))
        return;
    uint64_t skipped_blocks = ends.from.path ? get_be64(task->buffer + WRITE_OFFSET) : 0;
    if (skipped_blocks >= sources.total_bytes >> shift) {
        task_fail_parameter(task, WRITE_OFFSET);
        return;
    }
    server_lock(task->session->server);
    copy_result_of(copy)->fell_short =
        destinations.total_bytes > sources.total_bytes - (skipped_blocks << shift);
    server_unlock(task->session->server);
    pair_ranges(copy, ends, &sources, skipped_blocks << shift, &destinations);
    copy_run(task, task->buffer[2] & WRITE_DEL_TKN ? delete_token : task_finish);
}

static void receive_list(struct block_task *task, size_t header_bytes, task_step *next) {
    const uint8_t *cdb = cdb_of(task);
    uint32_t list_id = get_be32(cdb + 6), length_bytes = get_be32(cdb + 10);
    if (!length_bytes)
        task_finish(task);
    else if (length_bytes < header_bytes || length_bytes > PARAMETER_BYTES_MAX)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 10);
    else if (copy_begin(task, &list_id))
        task_receive_list(task, length_bytes, 0, next);
}

void serve_populate_token(struct block_task *task) {
    receive_list(task, POPULATE_RANGES, drain_writes);
}

void serve_write_using_token(struct block_task *task) {
    receive_list(task, WRITE_RANGES, write_using_token);
}
