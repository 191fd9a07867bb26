#include "client/block/child.h"

#include "client/scsi/status.h"
#include "scsi/wire.h"

/* A command that takes too long would be aborted. Writing zeros is slow, and unmapping is not. */
#define SAME_BYTES_MAX (16 * MIB)
#define UNMAP_BYTES_MAX (256 * MIB)

enum { EXTENT_DEALLOCATED = 1, EXTENT_ANCHORED = 2 };

static enum piece_method method_for(const struct client_request *request,
                                    const struct piece_planner *planner) {
    static const enum piece_method methods[] = {
        [OPERATION_READ] = METHOD_READ,   [OPERATION_WRITE] = METHOD_WRITE,
        [OPERATION_FLUSH] = METHOD_FLUSH, [OPERATION_EXTENT] = METHOD_EXTENT,
        [OPERATION_COMMAND] = METHOD_RAW, [OPERATION_REFRESH] = METHOD_TEST_READY,
    };
    const struct disk_description *description = planner->description;
    if (request->stage == STAGE_FINAL_FLUSH)
        return METHOD_FLUSH;
    if (request->operation == OPERATION_DISCARD)
        return description->has_unmap ? METHOD_UNMAP : METHOD_SAME_UNMAP;
    if (request->operation != OPERATION_ZERO)
        return methods[request->operation];
    if (description->write_same_unmaps && description->unmapped_reads_zero &&
        !planner->refuses_same_unmap && !(request->flags & PENSTOCK_NO_HOLE))
        return METHOD_SAME_UNMAP;
    return planner->refuses_same ? METHOD_WRITE_ZEROS : METHOD_SAME;
}

static uint32_t whole_blocks(const struct disk_description *description, size_t limit_bytes,
                             uint32_t limit_blocks) {
    uint32_t block_bytes = description->facts.block_bytes;
    return min32((uint32_t)(limit_bytes / block_bytes), limit_blocks) * block_bytes;
}

/* How much of the disk one command covers at most; 0 for those that are not split. */
static uint32_t reach_bytes(enum piece_method method, const struct disk_description *description) {
    switch (method) {
    case METHOD_READ:
    case METHOD_WRITE:
        return description->facts.transfer_bytes_max;
    case METHOD_UNMAP:
        return whole_blocks(description, UNMAP_BYTES_MAX, description->unmap_blocks_max);
    case METHOD_SAME_UNMAP:
        return whole_blocks(description, UNMAP_BYTES_MAX, description->write_same_blocks_max);
    case METHOD_SAME:
        return whole_blocks(description, SAME_BYTES_MAX, description->write_same_blocks_max);
    case METHOD_WRITE_ZEROS:
        return min32(whole_blocks(description, PIECE_ZEROS_BYTES, UINT32_MAX),
                     description->facts.transfer_bytes_max);
    default:
        return 0;
    }
}

bool piece_cut(struct piece *piece, struct client_request *request,
               const struct piece_planner *planner) {
    uint32_t limit_bytes = reach_bytes(method_for(request, planner), planner->description);
    piece->request = request;
    piece->offset_bytes = request->offset_bytes + request->started_bytes;
    piece->length_bytes = min64(request->length_bytes - request->started_bytes, limit_bytes);
    piece->cursor =
        (struct vector_cursor){request->vector + request->vector_index, request->vector_skip_bytes};
    piece->troubled_ns = 0;
    piece->attempts = piece->attentions = 0;
    request->started_bytes += piece->length_bytes;
    request->pieces_out++;
    if (!limit_bytes || request->started_bytes == request->length_bytes)
        return true;
    if (request->operation == OPERATION_READ || request->operation == OPERATION_WRITE) {
        struct vector_cursor next = {piece->cursor.element,
                                     piece->cursor.skip_bytes + piece->length_bytes};
        vector_peek(&next);
        request->vector_index = (size_t)(next.element - request->vector);
        request->vector_skip_bytes = next.skip_bytes;
    }
    return false;
}

/* ---- Commands ---- */

static void set_data(struct piece *piece, enum scsi_direction direction,
                     struct vector_cursor cursor, uint32_t length_bytes) {
    piece->command.direction = length_bytes ? direction : SCSI_NO_DATA;
    piece->command.vector = cursor.element;
    piece->command.skip_bytes = cursor.skip_bytes;
    piece->command.length_bytes = length_bytes;
}

static void set_own_data(struct piece *piece, enum scsi_direction direction, void *data,
                         uint32_t length_bytes) {
    piece->own_vector = (struct iovec){data, length_bytes};
    set_data(piece, direction, (struct vector_cursor){&piece->own_vector, 0}, length_bytes);
}

static void put_cdb_16(uint8_t *cdb, uint8_t opcode, uint8_t flags, uint64_t block,
                       uint32_t count) {
    cdb[0] = opcode;
    cdb[1] = flags;
    put_be64(cdb + 2, block);
    put_be32(cdb + 10, count);
}

/* The short form where it fits, because old disks have no other. */
static void put_transfer(uint8_t *cdb, bool writes, uint8_t flags, uint64_t block, uint32_t count) {
    if (block + count > UINT32_MAX || count > UINT16_MAX) {
        put_cdb_16(cdb, writes ? SCSI_OP_WRITE_16 : SCSI_OP_READ_16, flags, block, count);
        return;
    }
    cdb[0] = writes ? SCSI_OP_WRITE_10 : SCSI_OP_READ_10;
    cdb[1] = flags;
    put_be32(cdb + 2, (uint32_t)block);
    put_be16(cdb + 7, (uint16_t)count);
}

static void make_unmap(struct piece *piece, uint64_t block, uint32_t count) {
    uint8_t *list = memset(piece->parameters, 0, sizeof piece->parameters);
    piece->command.cdb[0] = SCSI_OP_UNMAP;
    put_be16(piece->command.cdb + 7, sizeof piece->parameters);
    put_be16(list, sizeof piece->parameters - 2);
    put_be16(list + 2, sizeof piece->parameters - 8);
    put_be64(list + 8, block);
    put_be32(list + 16, count);
    set_own_data(piece, SCSI_DATA_OUT, list, sizeof piece->parameters);
}

static void make_flush(struct piece *piece) {
    memset(piece->command.cdb, 0, SCSI_CDB_BYTES);
    piece->command.cdb[0] = SCSI_OP_SYNCHRONIZE_CACHE_10;
    set_own_data(piece, SCSI_NO_DATA, NULL, 0);
}

void piece_flush_first(struct piece *piece) {
    piece->flushes_first = true;
    piece->method = METHOD_FLUSH;
    piece->covered_bytes = 0;
    make_flush(piece);
}

void piece_make_command(struct piece *piece, const struct piece_planner *planner) {
    const struct disk_description *description = planner->description;
    const struct client_request *request = piece->request;
    enum piece_method method = piece->method = method_for(request, planner);
    piece->covered_bytes = (uint32_t)min64(piece->length_bytes, reach_bytes(method, description));
    uint32_t block_bytes = description->facts.block_bytes;
    uint64_t block = piece->offset_bytes / block_bytes;
    uint32_t count = piece->covered_bytes / block_bytes;
    uint8_t *cdb = memset(piece->command.cdb, 0, SCSI_CDB_BYTES);
    piece->command.lun = description->lun;
    piece->flushes_first = false;
    if (method == METHOD_READ || method == METHOD_WRITE) {
        bool durable = request->flags & PENSTOCK_DURABLE && description->honours_fua;
        put_transfer(cdb, method == METHOD_WRITE, durable ? SCSI_CDB_FUA : 0, block, count);
        set_data(piece, method == METHOD_WRITE ? SCSI_DATA_OUT : SCSI_DATA_IN, piece->cursor,
                 piece->covered_bytes);
    } else if (method == METHOD_WRITE_ZEROS) {
        put_transfer(cdb, true, 0, block, count);
        set_own_data(piece, SCSI_DATA_OUT, planner->zeros, piece->covered_bytes);
    } else if (method == METHOD_SAME || method == METHOD_SAME_UNMAP) {
        put_cdb_16(cdb, SCSI_OP_WRITE_SAME_16, method == METHOD_SAME ? 0 : SCSI_CDB_UNMAP, block,
                   count);
        set_own_data(piece, SCSI_DATA_OUT, planner->zeros, block_bytes);
    } else if (method == METHOD_UNMAP) {
        make_unmap(piece, block, count);
    } else if (method == METHOD_EXTENT) {
        put_cdb_16(cdb, SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_GET_LBA_STATUS, block,
                   sizeof piece->parameters);
        set_own_data(piece, SCSI_DATA_IN, piece->parameters, sizeof piece->parameters);
    } else if (method == METHOD_FLUSH) {
        make_flush(piece);
    } else if (method == METHOD_TEST_READY) {
        cdb[0] = SCSI_OP_TEST_UNIT_READY;
        set_own_data(piece, SCSI_NO_DATA, NULL, 0);
    } else {
        memcpy(cdb, request->command->cdb, SCSI_CDB_BYTES);
        set_data(piece, request->command->writes ? SCSI_DATA_OUT : SCSI_DATA_IN, piece->cursor,
                 request->command->length);
    }
}

bool piece_changes_disk(const struct piece *piece) {
    if (piece->method == METHOD_RAW)
        return piece->command.direction != SCSI_DATA_IN &&
               piece->command.cdb[0] != SCSI_OP_TEST_UNIT_READY;
    return piece->command.direction == SCSI_DATA_OUT;
}

bool piece_may_be_cached(const struct piece *piece) {
    return piece->method != METHOD_RAW && piece_changes_disk(piece) &&
           !(piece->request->flags & PENSTOCK_DURABLE);
}

/* ---- Answers ---- */

/* Two raw commands take a unit attention without CHECK CONDITION. */
bool piece_casts_doubt(const struct piece *piece) {
    const struct initiator_command *command = &piece->command;
    if (sense_casts_doubt(status_sense(command)))
        return true;
    return piece->method == METHOD_RAW &&
           (command->cdb[0] == SCSI_OP_REPORT_LUNS || command->cdb[0] == SCSI_OP_REQUEST_SENSE);
}

/* An answer that is not about the offset leaves the request's own: data, to the end. */
static void take_extent(struct piece *piece, uint32_t block_bytes) {
    struct client_request *request = piece->request;
    const uint8_t *descriptor = piece->parameters + 8;
    uint64_t block = piece->offset_bytes / block_bytes, first_block = get_be64(descriptor);
    uint32_t count = get_be32(descriptor + 8);
    if (piece->command.transferred_bytes < sizeof piece->parameters || first_block > block ||
        block - first_block >= count)
        return;
    unsigned state = descriptor[12] & 0x0f;
    request->extent_is_zero = state == EXTENT_DEALLOCATED || state == EXTENT_ANCHORED;
    request->extent_bytes =
        min64((first_block + count - block) * block_bytes, request->length_bytes);
}

static void take_raw_answer(const struct initiator_command *command, struct penstock_scsi *raw) {
    raw->status = command->status;
    raw->transferred = command->transferred_bytes;
    raw->sense_length = command->sense_bytes;
    memcpy(raw->sense, command->sense, command->sense_bytes);
}

bool piece_take_answer(struct piece *piece, const struct piece_planner *planner) {
    enum piece_method method = piece->method;
    if (method == METHOD_RAW)
        take_raw_answer(&piece->command, piece->request->command);
    else if (method == METHOD_EXTENT)
        take_extent(piece, planner->description->facts.block_bytes);
    else if ((method == METHOD_READ || method == METHOD_WRITE || method == METHOD_WRITE_ZEROS) &&
             piece->command.transferred_bytes != piece->covered_bytes)
        return false;
    piece->offset_bytes += piece->covered_bytes;
    piece->length_bytes -= piece->covered_bytes;
    piece->cursor.skip_bytes += piece->covered_bytes;
    return true;
}

enum piece_fallback piece_fall_back(struct piece *piece, struct piece_planner *planner,
                                    bool lacks_opcode) {
    /* A disk without SYNCHRONIZE CACHE has no cache to write back. */
    if (piece->method == METHOD_EXTENT || (piece->method == METHOD_FLUSH && lacks_opcode))
        return FALLBACK_DONE;
    if (piece->request->operation != OPERATION_ZERO ||
        (piece->method != METHOD_SAME && piece->method != METHOD_SAME_UNMAP))
        return FALLBACK_NONE;
    *(piece->method == METHOD_SAME ? &planner->refuses_same : &planner->refuses_same_unmap) = true;
    return FALLBACK_RETRY;
}

bool piece_needs_flush(const struct client_request *request, const struct piece_planner *planner) {
    return request->flags & PENSTOCK_DURABLE && request->stage != STAGE_FINAL_FLUSH &&
           (request->operation == OPERATION_ZERO || !planner->description->honours_fua);
}
