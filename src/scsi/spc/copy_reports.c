#include "scsi/spc/copy_reports.h"

#include "scsi/command/operation.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/copy_manager.h"
#include "scsi/spc/spc.h"

#define TOKEN_OPTIMAL_BYTES (64 * MIB) /* Windows wants each command done in four seconds */

enum { RESULT_HEADER_BYTES = 32, PARAMETERS_BYTES = 46 };

/* The types of third-party copy descriptors in the VPD page. */
enum {
    ROD_TOKEN_LIMITS = 0x0000,
    SUPPORTED_COMMANDS = 0x0001,
    PARAMETER_DATA = 0x0004,
    SUPPORTED_DESCRIPTORS = 0x0008,
    SUPPORTED_CSCD_IDS = 0x000c,
    ROD_TOKEN_FEATURES = 0x0106,
    SUPPORTED_ROD_TYPES = 0x0108,
    GENERAL_COPY_OPERATIONS = 0x8001,
};

/* Each writer of a descriptor returns where the next one goes. */
static uint8_t *close_descriptor(uint8_t *descriptor, uint16_t type, size_t length_bytes) {
    length_bytes = round_up(length_bytes, 4);
    put_be16(descriptor, type);
    put_be16(descriptor + 2, (uint16_t)(length_bytes - 4));
    return descriptor + length_bytes;
}

static uint8_t *put_token_limits(uint8_t *descriptor, unsigned block_shift) {
    put_be16(descriptor + 10, TOKEN_RANGES_MAX);
    put_be32(descriptor + 12, TOKEN_SECONDS_MAX);
    put_be32(descriptor + 16, TOKEN_DEFAULT_SECONDS);
    put_be64(descriptor + 20, TOKEN_DATA_BYTES_MAX >> block_shift);
    put_be64(descriptor + 28, TOKEN_OPTIMAL_BYTES >> block_shift);
    return close_descriptor(descriptor, ROD_TOKEN_LIMITS, 36);
}

static uint8_t *put_commands(uint8_t *descriptor, const struct path *path) {
    uint8_t *next = descriptor + 5;
    for (unsigned opcode = SCSI_OP_COPY_OUT; opcode <= SCSI_OP_COPY_IN; opcode++) {
        next[0] = (uint8_t)opcode;
        for (unsigned action = 0; action <= SCSI_CDB_ACTION_MASK; action++)
            if (operation_is_offered(operation_find(operations_of(path), next[0], action), path))
                next[2 + next[1]++] = (uint8_t)action;
        next += 2 + next[1];
    }
    descriptor[4] = (uint8_t)(next - descriptor - 5);
    return close_descriptor(descriptor, SUPPORTED_COMMANDS, (size_t)(next - descriptor));
}

static void put_list_limits(uint8_t *bytes) {
    put_be16(bytes + 8, COPY_CSCDS_MAX);
    put_be16(bytes + 10, COPY_SEGMENTS_MAX);
    put_be32(bytes + 12, COPY_LIST_BYTES_MAX);
}

static const uint8_t descriptor_types[] = {2, COPY_BLOCK_TO_BLOCK, COPY_CSCD_BY_DESIGNATOR};

static uint8_t *put_list_formats(uint8_t *next) {
    put_list_limits(next);
    next = close_descriptor(next, PARAMETER_DATA, 32);
    memcpy(next + 4, descriptor_types, sizeof descriptor_types);
    next = close_descriptor(next, SUPPORTED_DESCRIPTORS, 4 + sizeof descriptor_types);
    put_be16(next + 4, 2);
    put_be16(next + 6, COPY_THIS_UNIT);
    return close_descriptor(next, SUPPORTED_CSCD_IDS, 8);
}

static uint8_t *put_token_types(uint8_t *next) {
    enum { TYPE_BYTES = 64, ACCEPTED = 0x02, CREATED = 0x01 };
    put_be32(next + 24, TOKEN_SECONDS_MAX);
    next = close_descriptor(next, ROD_TOKEN_FEATURES, 48);
    put_be16(next + 6, 2 * TYPE_BYTES);
    put_be32(next + 8, TOKEN_TYPE_CHANGE_VULNERABLE);
    next[12] = ACCEPTED | CREATED;
    put_be32(next + 8 + TYPE_BYTES, TOKEN_TYPE_ZEROS);
    next[12 + TYPE_BYTES] = ACCEPTED;
    return close_descriptor(next, SUPPORTED_ROD_TYPES, 8 + 2 * TYPE_BYTES);
}

size_t copy_capabilities_page(const struct path *path, uint8_t *page) {
    bool has_tokens = !path->disk->is_shared;
    uint8_t *next = has_tokens ? put_token_limits(page + 4, path->medium.block_shift) : page + 4;
    next = put_list_formats(put_commands(next, path));
    if (has_tokens)
        next = put_token_types(next);
    put_be32(next + 4, COPY_RESULTS_MAX);
    put_be32(next + 8, COPY_RESULTS_MAX);
    put_be32(next + 12, COPY_SEGMENT_BYTES_MAX);
    next[16] = path->medium.block_shift;
    return (size_t)(close_descriptor(next, GENERAL_COPY_OPERATIONS, 36) - page);
}

void serve_copy_parameters(struct block_task *task) {
    uint8_t *reply = task_buffer(task, PARAMETERS_BYTES);
    if (!reply)
        return;
    put_be32(reply, PARAMETERS_BYTES - 4);
    reply[4] = 0x01; /* SNLID: a copy need not have a list identifier */
    put_list_limits(reply);
    put_be32(reply + 16, COPY_SEGMENT_BYTES_MAX);
    put_be16(reply + 34, COPY_RESULTS_MAX);
    reply[36] = COPY_RESULTS_MAX;
    reply[37] = task->path->medium.block_shift;
    memcpy(reply + 43, descriptor_types, sizeof descriptor_types);
    task_reply(task, PARAMETERS_BYTES, get_be32(cdb_of(task) + 10));
}

static size_t describe_lid1(const struct copy_result *result, uint8_t *reply) {
    enum { RUNNING, SUCCEEDED, FAILED, IN_BYTES = 0, IN_KIB = 1 };
    bool is_large = result->progress.copied_bytes > UINT32_MAX;
    put_be32(reply, 8);
    if (!result->is_running)
        reply[4] = result->status || result->was_aborted ? FAILED : SUCCEEDED;
    put_be16(reply + 5, (uint16_t)result->progress.copied_extents);
    reply[7] = is_large ? IN_KIB : IN_BYTES;
    put_be32(reply + 8, (uint32_t)(result->progress.copied_bytes / (is_large ? KIB : 1)));
    return 12;
}

static uint8_t operation_status(const struct copy_result *result) {
    enum { SUCCEEDED = 0x01, FAILED = 0x02, FELL_SHORT = 0x04, RUNNING = 0x11, ABORTED = 0x60 };
    if (result->is_running)
        return RUNNING;
    if (result->was_aborted)
        return ABORTED;
    if (result->status)
        return FAILED;
    return result->fell_short ? FELL_SHORT : SUCCEEDED;
}

static size_t describe_lid4(const struct copy_result *result, uint8_t *reply, bool with_token) {
    enum { IN_BLOCKS = 0xf1, POLL_MS = 500 };
    reply[4] = result->action;
    reply[5] = operation_status(result);
    put_be32(reply + 8, result->is_running ? POLL_MS : 0);
    reply[12] = result->status;
    reply[13] = (uint8_t)round_up(result->sense_bytes, 4);
    reply[14] = result->sense_bytes;
    reply[15] = IN_BLOCKS;
    put_be64(reply + 16, result->progress.copied_bytes >> result->block_shift);
    if (result->action == SCSI_ACTION_EXTENDED_COPY)
        put_be16(reply + 24, (uint16_t)result->progress.copied_extents);
    memcpy(reply + RESULT_HEADER_BYTES, result->sense, result->sense_bytes);
    size_t length_bytes = RESULT_HEADER_BYTES + (size_t)reply[13];
    if (with_token) {
        uint32_t token_bytes = result->has_token ? 2 + TOKEN_BYTES : 0;
        put_be32(reply + length_bytes, token_bytes);
        memcpy(reply + length_bytes + 6, result->token, TOKEN_BYTES);
        length_bytes += 4 + token_bytes;
    }
    put_be32(reply, (uint32_t)length_bytes - 4);
    return length_bytes;
}

void serve_copy_status(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    bool is_lid1 = cdb[1] == SCSI_ACTION_COPY_STATUS_LID1;
    uint8_t *reply = task_buffer(task, PAGE_BYTES);
    if (!reply)
        return;
    size_t length_bytes = 0;
    server_lock(task->session->server);
    const struct copy_result *result =
        copy_find_result(task->path->itl, is_lid1 ? cdb[2] : get_be32(cdb + 2));
    if (result && is_lid1)
        length_bytes = describe_lid1(result, reply);
    else if (result)
        length_bytes = describe_lid4(result, reply, cdb[1] == SCSI_ACTION_ROD_TOKEN_INFORMATION);
    server_unlock(task->session->server);
    if (length_bytes)
        task_reply(task, length_bytes, get_be32(cdb + 10));
    else
        task_fail_cdb(task, 2);
}

void serve_abort_copy(struct block_task *task) {
    server_lock(task->session->server);
    struct copy_result *result = copy_find_result(task->path->itl, get_be32(cdb_of(task) + 2));
    if (result)
        result->progress.must_stop = true;
    server_unlock(task->session->server);
    task_finish(task);
}
