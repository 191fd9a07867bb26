/* EXTENDED COPY (LID1), from blocks to blocks. The whole list is checked before anything moves. */
#include "block/session/paths.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/copy_manager.h"
#include "scsi/spc/designators.h"
#include "scsi/spc/spc.h"

enum { HEADER_BYTES = 16, LIST_ID_UNUSED = 3 };
enum { DC = 0x02 }; /* a segment counts the destination's blocks, and not the source's */

struct list_layout {
    size_t cscd_count, segments_start, segments_end;
};

static bool fail_list(struct block_task *task, enum scsi_sense_code code, size_t byte) {
    return task_fail_field(task, code, false, byte);
}

static bool check_descriptors(struct block_task *task, const struct list_layout *layout) {
    const uint8_t *list = task->buffer;
    for (size_t offset = HEADER_BYTES; offset < layout->segments_start; offset += COPY_CSCD_BYTES)
        if (list[offset] != COPY_CSCD_BY_DESIGNATOR)
            return fail_list(task, SENSE_TARGET_TYPE_UNSUPPORTED, offset);
    if ((layout->segments_start - HEADER_BYTES) % COPY_CSCD_BYTES)
        return fail_list(task, SENSE_PARAMETER_LIST_LENGTH, 2);
    if (layout->cscd_count > COPY_CSCDS_MAX)
        return fail_list(task, SENSE_TOO_MANY_TARGETS, 2);
    size_t count = 0;
    for (size_t offset = layout->segments_start; offset < layout->segments_end;
         offset += COPY_SEGMENT_BYTES) {
        if (list[offset] != COPY_BLOCK_TO_BLOCK)
            return fail_list(task, SENSE_SEGMENT_TYPE_UNSUPPORTED, offset);
        if (offset + COPY_SEGMENT_BYTES > layout->segments_end)
            return fail_list(task, SENSE_PARAMETER_LIST_LENGTH, 8);
        if (get_be16(list + offset + 2) != COPY_SEGMENT_BYTES - 4)
            return task_fail_parameter(task, offset + 2);
        if (++count > COPY_SEGMENTS_MAX)
            return fail_list(task, SENSE_TOO_MANY_SEGMENTS, 8);
    }
    return true;
}

static bool read_layout(struct block_task *task, struct list_layout *layout) {
    const uint8_t *list = task->buffer;
    size_t cscds_bytes = get_be16(list + 2);
    *layout = (struct list_layout){
        .cscd_count = cscds_bytes / COPY_CSCD_BYTES,
        .segments_start = HEADER_BYTES + cscds_bytes,
        .segments_end = HEADER_BYTES + cscds_bytes + get_be32(list + 8),
    };
    if (layout->segments_end > task->total_bytes ||
        layout->segments_end > HEADER_BYTES + COPY_LIST_BYTES_MAX)
        return fail_list(task, SENSE_PARAMETER_LIST_LENGTH, 8);
    if (get_be32(list + 12))
        return fail_list(task, SENSE_INLINE_DATA_EXCEEDED, 12);
    return check_descriptors(task, layout);
}

static bool has_designator(const struct block_disk *disk, const uint8_t *wanted) {
    enum { WANTED_BYTES_MAX = 20, ASSOCIATION_AND_TYPE = 0x3f };
    struct designators all;
    if (disk->passthrough || wanted[3] > WANTED_BYTES_MAX)
        return false;
    designators_of(&disk->identity, &all);
    for (size_t offset = 0; offset + designator_bytes(wanted) <= all.length_bytes;
         offset += designator_bytes(all.bytes + offset)) {
        const uint8_t *own = all.bytes + offset;
        unsigned type = own[1] & ASSOCIATION_AND_TYPE;
        if (type <= SCSI_DESIGNATOR_NAA && type == (wanted[1] & ASSOCIATION_AND_TYPE) &&
            memcmp(own + 3, wanted + 3, 1U + wanted[3]) == 0)
            return true;
    }
    return false;
}

static bool open_named_end(struct block_task *task, const uint8_t *designator, bool writes,
                           struct extent_end *end) {
    struct block_session *session = task->session;
    if (has_designator(task->path->disk, designator))
        return copy_open_end(task, task->path, writes, end);
    for (size_t i = 0; i < session->map.count; i++)
        if (has_designator(session->map.entries[i].disk, designator))
            return copy_open_end(task, path_at(session, i), writes, end);
    return task_fail(task, SENSE_COPY_TARGET_UNREACHABLE);
}

static bool open_end(struct block_task *task, const struct list_layout *layout, uint16_t index,
                     bool writes, struct extent_end *end) {
    if (index == COPY_THIS_UNIT)
        return copy_open_end(task, task->path, writes, end);
    if (index >= layout->cscd_count)
        return task_fail(task, SENSE_COPY_TARGET_UNKNOWN);
    size_t offset = HEADER_BYTES + (size_t)index * COPY_CSCD_BYTES;
    const uint8_t *cscd = task->buffer + offset;
    if (cscd[1] & 0x1f)
        return task_fail(task, SENSE_COPY_TARGET_TYPE);
    if (!open_named_end(task, cscd + 4, writes, end))
        return false;
    uint32_t block_bytes = get_be24(cscd + 29);
    return !block_bytes || block_bytes == path_block_bytes(end->path) ||
           task_fail_parameter(task, offset + 29);
}

static bool place_end(struct block_task *task, struct extent_end *end, uint64_t lba,
                      uint64_t length_bytes) {
    unsigned shift = end->path->medium.block_shift;
    if (length_bytes % path_block_bytes(end->path))
        return task_fail(task, SENSE_COPY_INEXACT_SEGMENT);
    end->offset_bytes = lba << shift;
    return path_has_blocks(end->path, lba, length_bytes >> shift) ||
           task_fail(task, SENSE_COPY_ABORTED);
}

static bool plan_segment(struct block_task *task, const struct list_layout *layout,
                         const uint8_t *segment, struct copy_extent *extent) {
    if (!open_end(task, layout, get_be16(segment + 4), false, &extent->from) ||
        !open_end(task, layout, get_be16(segment + 6), true, &extent->to))
        return false;
    const struct extent_end *counted = segment[1] & DC ? &extent->to : &extent->from;
    extent->length_bytes = (uint64_t)get_be16(segment + 10) << counted->path->medium.block_shift;
    return place_end(task, &extent->from, get_be64(segment + 12), extent->length_bytes) &&
           place_end(task, &extent->to, get_be64(segment + 20), extent->length_bytes);
}

static void start_copy(struct block_task *task) {
    const uint8_t *list = task->buffer;
    uint32_t list_id = list[0];
    struct copy *copy = copy_begin(task, (list[1] >> 3 & 3) == LIST_ID_UNUSED ? NULL : &list_id);
    struct list_layout layout;
    if (!copy || !read_layout(task, &layout))
        return;
    for (size_t offset = layout.segments_start; offset < layout.segments_end;
         offset += COPY_SEGMENT_BYTES)
        if (!plan_segment(task, &layout, list + offset, &copy->extents[copy->extent_count++]))
            return;
    copy_run(task, task_finish);
}

void serve_extended_copy(struct block_task *task) {
    uint32_t length_bytes = get_be32(cdb_of(task) + 10);
    if (!length_bytes)
        task_finish(task);
    else if (length_bytes < HEADER_BYTES || length_bytes > PARAMETER_BYTES_MAX)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 10);
    else
        task_receive_list(task, length_bytes, 0, start_copy);
}
