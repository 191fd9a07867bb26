/* The NVM command set: decodes each command into an operation of the block layer. */
#include "block/control/cluster.h"
#include "block/io/compare.h"
#include "block/io/fill.h"
#include "block/io/parameters.h"
#include "block/io/read_write.h"
#include "block/task/access.h"
#include "nvme/target/engine.h"
#include "nvme/target/reservations.h"
#include "nvme/target/task.h"

static uint64_t lba_of(const struct nvme_command *command) {
    return get_le64(command->entry + NVME_IO_LBA);
}

static uint32_t block_count_of(const struct nvme_command *command) {
    return get_le16(command->entry + NVME_IO_BLOCKS) + 1U;
}

static bool has_control_bit(const struct nvme_command *command, uint16_t bit) {
    return get_le16(command->entry + NVME_IO_CONTROL) & bit;
}

static bool must_be_durable(const struct nvme_command *command) {
    return has_control_bit(command, NVME_IO_FUA) || command->queue->controller->is_cache_disabled;
}

/* Admits the task, and sets its `start_bytes`. Returns the length of its blocks, or 0 if it has
 * ended. */
static inline uint32_t admit_blocks(struct block_task *task, unsigned stopped_by) {
    const struct nvme_command *command = nvme_command_of(task);
    const struct path *path = task->path;
    if (!nvme_task_admit(task, stopped_by))
        return 0;
    if (!path_has_blocks(path, lba_of(command), block_count_of(command)))
        return nvme_task_fail(task, NVME_LBA_OUT_OF_RANGE);
    task->start_bytes = lba_of(command) << path->medium.block_shift;
    return block_count_of(command) << path->medium.block_shift;
}

/* The same, for a command that moves those blocks. A host that has taken this server for another
 * may send more than MDTS, which does no harm. */
static inline bool admit_transfer(struct block_task *task, unsigned stopped_by) {
    uint32_t length_bytes = admit_blocks(task, stopped_by);
    if (!length_bytes || !nvme_task_expects(task, length_bytes))
        return false;
    task->total_bytes = length_bytes;
    return true;
}

static void serve_read(struct block_task *task) {
    task->kind = TASK_READ;
    if (admit_transfer(task, STOPS_READ))
        task_read(task, has_control_bit(nvme_command_of(task), NVME_IO_FUA));
}

static void serve_write(struct block_task *task) {
    task->kind = TASK_WRITE;
    task->is_durable = must_be_durable(nvme_command_of(task));
    if (admit_transfer(task, STOPS_WRITE))
        task_write(task);
}

static void serve_flush(struct block_task *task) {
    if (!nvme_task_admit(task, STOPS_CONTROL) || !nvme_task_expects(task, 0))
        return;
    path_note_flush(task->path);
    task_flush(task, task_finish);
}

static void serve_compare_and_write(struct block_task *task) {
    const struct nvme_command *compare = nvme_command_of(task), *write = compare->paired;
    if (!admit_transfer(task, STOPS_WRITE | STOP_ACCESS_EXCLUDED | STOP_NO_COMPARE) ||
        !nvme_task_expects(task, write->data_bytes))
        return;
    task->is_durable = must_be_durable(write);
    if (block_count_of(compare) > compare_blocks_max(task->path))
        nvme_task_fail(task, NVME_ATOMIC_UNIT_EXCEEDED);
    else
        task_compare_and_write(task, task->total_bytes);
}

static void serve_compare(struct block_task *task) {
    if (nvme_command_of(task)->paired)
        serve_compare_and_write(task);
    else if (admit_transfer(task, STOPS_READ))
        task_compare(task);
}

static void serve_write_zeroes(struct block_task *task) {
    const struct nvme_command *command = nvme_command_of(task);
    uint32_t length_bytes = admit_blocks(task, STOPS_WRITE);
    if (!length_bytes || !nvme_task_expects(task, 0))
        return;
    task->is_durable = must_be_durable(command);
    task_write_same(task, length_bytes, false,
                    has_control_bit(command, NVME_IO_DEALLOCATE) && task->path->medium.is_thin);
}

/* ---- Dataset Management ---- */

static uint32_t range_count_of(const struct nvme_command *command) {
    return command->entry[NVME_DWORD_10] + 1U;
}

static bool deallocates(const struct nvme_command *command) {
    return command->entry[NVME_DWORD_11] & NVME_DATASET_DEALLOCATE;
}

/* The command is only advice, so a disk that cannot discard has nothing to do. */
static void deallocate_ranges(struct block_task *task) {
    const struct nvme_command *command = nvme_command_of(task);
    const struct path *path = task->path;
    struct byte_range *ranges = task_plan_discard(task, range_count_of(command));
    for (size_t i = 0; ranges && i < range_count_of(command); i++) {
        const uint8_t *range = task->buffer + i * NVME_RANGE_BYTES;
        uint64_t lba = get_le64(range + NVME_RANGE_LBA);
        uint64_t block_count = get_le32(range + NVME_RANGE_BLOCKS);
        if (!path_has_blocks(path, lba, block_count)) {
            nvme_task_fail(task, NVME_LBA_OUT_OF_RANGE);
            return;
        }
        ranges[i] = (struct byte_range){lba << path->medium.block_shift,
                                        block_count << path->medium.block_shift};
    }
    if (ranges && deallocates(command) && path->medium.is_thin)
        task_discard(task);
    else if (ranges && (!path->cluster || cluster_confirm_task(task)))
        task_finish(task);
}

/* Linux's descriptor always covers 256 ranges. All of them are fetched, since some hosts count the
 * bytes that they were asked for. */
static void serve_dataset_management(struct block_task *task) {
    const struct nvme_command *command = nvme_command_of(task);
    if (!nvme_task_admit(task, deallocates(command) ? STOPS_WRITE : STOPS_CONTROL))
        return;
    task->is_durable = command->queue->controller->is_cache_disabled;
    uint32_t length_bytes = min32(command->data_bytes, 256 * NVME_RANGE_BYTES);
    if (length_bytes < range_count_of(command) * NVME_RANGE_BYTES)
        nvme_task_fail(task, NVME_SGL_LENGTH_INVALID);
    else if (task_buffer(task, length_bytes))
        task_receive(task, length_bytes, deallocate_ranges);
}

/* ---- Dispatch ---- */

enum { SUPPORTED = 0x1, CHANGES_BLOCKS = 0x2 }; /* as in the log of effects */

static const struct io_command {
    task_step *serve;
    uint8_t effects;
} commands[] = {
    [NVME_FLUSH] = {serve_flush, SUPPORTED},
    [NVME_WRITE] = {serve_write, SUPPORTED | CHANGES_BLOCKS},
    [NVME_READ] = {serve_read, SUPPORTED},
    [NVME_COMPARE] = {serve_compare, SUPPORTED},
    [NVME_WRITE_ZEROES] = {serve_write_zeroes, SUPPORTED | CHANGES_BLOCKS},
    [NVME_DATASET_MANAGEMENT] = {serve_dataset_management, SUPPORTED | CHANGES_BLOCKS},
    [NVME_RESERVATION_REGISTER] = {nvme_serve_reservation_register, SUPPORTED},
    [NVME_RESERVATION_REPORT] = {nvme_serve_reservation_report, SUPPORTED},
    [NVME_RESERVATION_ACQUIRE] = {nvme_serve_reservation_acquire, SUPPORTED},
    [NVME_RESERVATION_RELEASE] = {nvme_serve_reservation_release, SUPPORTED},
};

uint32_t nvme_io_effects(uint8_t opcode) {
    return opcode < array_length(commands) ? commands[opcode].effects : 0;
}

void nvme_dispatch(struct block_task *task) {
    const struct nvme_command *command = nvme_command_of(task);
    struct nvme_queue *queue = command->queue;
    uint8_t opcode = command->entry[NVME_OPCODE];
    if (opcode != NVME_READ && !nvme_queue_may_write(queue))
        task_abort(task, true);
    else if (queue->id && !nvme_io_effects(opcode))
        nvme_task_fail(task, NVME_INVALID_OPCODE);
    else if (opcode == NVME_FABRICS)
        nvme_serve_shutdown(task);
    else if (task->path->conditions & STOP_ABSENT)
        task_end(task, BLOCK_NO_SUCH_DISK);
    else if (queue->id)
        commands[opcode].serve(task);
    else
        nvme_serve_reservation_persistence(task);
}

struct byte_range nvme_block_range(const struct nvme_command *command, const struct path *path) {
    unsigned shift = path->medium.block_shift;
    return (struct byte_range){lba_of(command) << shift, block_count_of(command) << shift};
}

/* The ranges of a deallocation are not known yet, so it may be anywhere. */
bool nvme_written_range(const struct block_task *task, struct byte_range *range) {
    const struct nvme_command *command = nvme_command_of(task);
    uint8_t opcode = command->entry[NVME_OPCODE];
    unsigned shift = task->path->medium.block_shift;
    if (!command->queue->id || !(nvme_io_effects(opcode) & CHANGES_BLOCKS || command->paired))
        return false;
    if (opcode == NVME_DATASET_MANAGEMENT)
        *range = (struct byte_range){0, task->path->medium.block_count << shift};
    else
        *range = nvme_block_range(command, task->path);
    return true;
}
