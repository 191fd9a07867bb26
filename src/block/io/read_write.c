/* READ and WRITE: the path that must be fast.
 *
 * A transfer has two windows, so that the store works on one while the transport moves the other.
 */
#include "base/cold_copy.h"
#include "block/session/session.h"
#include "scsi/target/dispatch.h"

static struct block_range range_in(const uint8_t *cdb) {
    switch (cdb[0] >> 5) {
    case OPCODE_GROUP_6:
        return (struct block_range){get_be24(cdb + 1), cdb[4] ? cdb[4] : 256, 4};
    case OPCODE_GROUP_16:
        return (struct block_range){get_be64(cdb + 2), get_be32(cdb + 10), 10};
    case OPCODE_GROUP_12:
        return (struct block_range){get_be32(cdb + 2), get_be32(cdb + 6), 6};
    default:
        return (struct block_range){get_be32(cdb + 2), get_be16(cdb + 7), 7};
    }
}

struct byte_range task_written_range(const struct block_task *task) {
    const uint8_t *cdb = task->command->cdb;
    struct block_range range = range_in(cdb);
    unsigned shift = task->path->medium.block_shift;
    switch (cdb[0]) {
    case SCSI_OP_WRITE_6:
    case SCSI_OP_WRITE_10:
    case SCSI_OP_WRITE_12:
    case SCSI_OP_WRITE_16:
    case SCSI_OP_WRITE_AND_VERIFY_10:
    case SCSI_OP_WRITE_AND_VERIFY_12:
    case SCSI_OP_WRITE_AND_VERIFY_16:
    case SCSI_OP_WRITE_SAME_10:
    case SCSI_OP_WRITE_SAME_16:
    case SCSI_OP_ORWRITE_16:
    case SCSI_OP_COMPARE_AND_WRITE:
        return (struct byte_range){range.lba << shift, range.block_count << shift};
    case SCSI_OP_UNMAP:
        return (struct byte_range){0, INT64_MAX};
    default:
        return (struct byte_range){0, 0};
    }
}

bool task_block_range(struct block_task *task, struct block_range *range) {
    const uint8_t *cdb = task->command->cdb;
    *range = range_in(cdb);
    if (!path_has_blocks(task->path, range->lba, range->block_count))
        return task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, true, cdb[0] >> 5 ? 2 : 1);
    task->start_bytes = range->lba << task->path->medium.block_shift;
    return true;
}

bool task_block_transfer(struct block_task *task, enum scsi_direction direction) {
    struct block_range range;
    if (!task_block_range(task, &range))
        return false;
    uint64_t length_bytes = range.block_count << task->path->medium.block_shift;
    if (length_bytes > TRANSFER_BYTES_MAX)
        return task_fail_cdb(task, range.count_byte);
    if (!task_want(task, direction, length_bytes))
        return false;
    /* Of a write that the host cuts short, whole blocks are written. The residual tells it so. */
    if (direction == SCSI_DATA_OUT)
        task->total_bytes &= ~(path_block_bytes(task->path) - 1);
    if (!task->total_bytes)
        task_finish(task);
    return !task->ending;
}

static bool forces_unit_access(const uint8_t *cdb) {
    return cdb[0] >> 5 != OPCODE_GROUP_6 && cdb[1] & SCSI_CDB_FUA;
}

static void read_memory(struct block_task *task) {
    struct path *path = task->path;
    struct window *wire = &task->wire;
    if (task->stepping)
        return;
    if (wire->in_use)
        window_give(task, wire);
    uint64_t offset_bytes = task->start_bytes + task->moved_bytes;
    uint32_t length_bytes = min32(task->total_bytes - task->moved_bytes, SCSI_WINDOW_BYTES_MAX);
    if (task->ending || !access_admit(task, path, STORE_READ, offset_bytes, length_bytes)) {
        if (wire->length_bytes)
            window_give(task, wire);
        return;
    }
    uint8_t *memory = path->medium.memory;
    if (!wire->length_bytes &&
        task->session->transport->allows_zero_copy(
            task->command, memory, path->medium.block_count << path->medium.block_shift,
            offset_bytes, length_bytes)) {
        access_lend(task);
        task_send_step(task, memory + offset_bytes, length_bytes);
    } else if (window_take(task, wire, length_bytes)) {
        wire->in_use = true;
        memcpy(wire->bytes, memory + offset_bytes, wire->length_bytes);
        task_send_step(task, wire->bytes, wire->length_bytes);
    }
}

static void read_next_window(struct block_task *task) {
    struct path *path = task->path;
    struct window *disk = &task->disk;
    uint64_t offset_bytes = task->start_bytes + task->stored_bytes;
    uint32_t remaining_bytes =
        (uint32_t)round_up(task->total_bytes - task->stored_bytes, path_block_bytes(path));
    if (access_is_held(task, path, STORE_READ, offset_bytes, remaining_bytes)) {
        if (disk->length_bytes)
            window_give(task, disk);
        return;
    }
    if (!window_take(task, disk, remaining_bytes) ||
        !access_admit(task, path, STORE_READ, offset_bytes, disk->length_bytes))
        return;
    disk->in_use = true;
    task->stored_bytes += disk->length_bytes;
    access_submit(task, disk->bytes);
}

static void read_store(struct block_task *task) {
    if (task->wire.in_use && !task->stepping)
        window_give(task, &task->wire);
    if (task->ending || task->access.state != ACCESS_IDLE)
        return;
    if (task->disk.in_use) {
        if (task->stepping)
            return;
        task->wire = task->disk;
        task->disk = (struct window){0};
        task_send_step(task, task->wire.bytes,
                       min32(task->wire.length_bytes, task->total_bytes - task->moved_bytes));
    }
    if (!task->ending && task->stored_bytes < task->total_bytes)
        read_next_window(task);
}

void serve_read(struct block_task *task) {
    task->kind = TASK_READ;
    if (!task_block_transfer(task, SCSI_DATA_IN))
        return;
    if (task->path->medium.memory) {
        task->advance = read_memory;
        read_memory(task);
    } else if (forces_unit_access(task->command->cdb)) {
        task_flush(task, read_store);
    } else {
        task_then(task, read_store);
    }
}

/* How much of the first data goes to the store from where it is: its whole blocks, unless it is so
 * short that a request of its own would cost more than copying it to the first window. */
static uint32_t head_bytes(const struct block_task *task) {
    if (task->first_bytes >= task->total_bytes)
        return task->total_bytes;
    if (task->first_bytes < POOL_SMALL_BYTES && !task->path->medium.memory)
        return 0;
    return task->first_bytes & ~(path_block_bytes(task->path) - 1);
}

static void write_head(struct block_task *task, uint32_t length_bytes) {
    struct path *path = task->path;
    if (!access_admit(task, path, STORE_WRITE, task->start_bytes, length_bytes))
        return;
    task->stored_bytes = length_bytes;
    if (path->medium.memory) {
        cold_copy(path->medium.memory + task->start_bytes, task->first_data, length_bytes);
    } else {
        task_keep_first_data(task);
        access_submit(task, task->first_buffer);
    }
}

static void write_window(struct block_task *task) {
    struct path *path = task->path;
    uint64_t offset_bytes = task->start_bytes + task->stored_bytes;
    if (!access_admit(task, path, STORE_WRITE, offset_bytes, task->wire.length_bytes))
        return;
    task->stored_bytes += task->wire.length_bytes;
    if (path->medium.memory) {
        cold_copy(path->medium.memory + offset_bytes, task->wire.bytes, task->wire.length_bytes);
        window_give(task, &task->wire);
    } else {
        task->disk = task->wire;
        task->wire = (struct window){0};
        access_submit(task, task->disk.bytes);
    }
}

static void receive_window(struct block_task *task) {
    struct window *wire = &task->wire;
    uint32_t remaining_bytes = task->total_bytes - task->stored_bytes;
    if (access_is_held(task, task->path, STORE_WRITE, task->start_bytes + task->stored_bytes,
                       remaining_bytes)) {
        if (wire->length_bytes)
            window_give(task, wire);
        return;
    }
    if (!window_take(task, wire, remaining_bytes))
        return;
    uint32_t leftover_bytes = task->moved_bytes - task->stored_bytes;
    if (leftover_bytes)
        memcpy(wire->bytes, task->first_data + task->stored_bytes, leftover_bytes);
    task->first_data = NULL;
    wire->in_use = true;
    task_receive_step(task, wire->bytes + leftover_bytes, wire->length_bytes - leftover_bytes);
}

static void write_windows(struct block_task *task) {
    if (task->access.state == ACCESS_IDLE) {
        if (task->disk.in_use)
            window_give(task, &task->disk);
        if (task->stored_bytes == task->total_bytes)
            task_finish(task);
        if (task->wire.in_use && !task->stepping && !task->ending)
            write_window(task);
    }
    if (task->ending || task->wire.in_use)
        return;
    if (task->stored_bytes < task->total_bytes)
        receive_window(task);
    else if (task->access.state == ACCESS_IDLE)
        task_finish(task);
}

static void write_first_data(struct block_task *task) {
    uint32_t length_bytes = head_bytes(task);
    if (length_bytes)
        write_head(task, length_bytes);
    if (task->stored_bytes == length_bytes) {
        task->advance = write_windows;
        write_windows(task);
    }
}

void serve_write(struct block_task *task) {
    task->kind = TASK_WRITE;
    if (!task_block_transfer(task, SCSI_DATA_OUT))
        return;
    task->durable = forces_unit_access(task->command->cdb);
    task->moved_bytes = min32(task->first_bytes, task->total_bytes);
    task->advance = write_first_data;
    write_first_data(task);
}

/* IMMED is ignored, so that a failure always reaches the host that asked. */
void serve_synchronize_cache(struct block_task *task) {
    struct block_range range;
    if (!task_block_range(task, &range))
        return;
    path_note_flush(task->path);
    task_flush(task, task_finish);
}
