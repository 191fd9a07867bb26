#include "client/scsi/command.h"

#include "client/scsi/status.h"
#include "scsi/wire.h"

/* The PROVISIONING STATUS of a descriptor from GET LBA STATUS. */
enum { PROVISIONING_DEALLOCATED = 1, PROVISIONING_ANCHORED = 2 };
enum { PARAMETER_HEADER_BYTES = 8 };

/* It is never written. It is not const, so that it takes no room in the program's file. */
static uint8_t zero_block[PROBED_BLOCK_BYTES_MAX];

/* ---- Encoding ---- */

static void set_data(struct encoded_command *encoded, enum scsi_direction direction,
                     struct vector_cursor data, uint32_t length_bytes) {
    encoded->scsi.direction = length_bytes ? direction : SCSI_NO_DATA;
    encoded->scsi.vector = data.element;
    encoded->scsi.skip_bytes = data.skip_bytes;
    encoded->scsi.length_bytes = length_bytes;
}

static void set_own_data(struct encoded_command *encoded, enum scsi_direction direction, void *data,
                         uint32_t length_bytes) {
    encoded->own_vector = (struct iovec){data, length_bytes};
    set_data(encoded, direction, (struct vector_cursor){&encoded->own_vector, 0}, length_bytes);
}

static void put_cdb_16(uint8_t *cdb, uint8_t opcode, uint8_t flags, uint64_t lba, uint32_t count) {
    cdb[0] = opcode;
    cdb[1] = flags;
    put_be64(cdb + 2, lba);
    put_be32(cdb + 10, count);
}

/* The 10-byte form is used where it fits, because old disks have no other. */
static void encode_transfer(struct encoded_command *encoded, uint64_t lba, uint32_t block_count) {
    const struct driver_command *source = encoded->source;
    bool writes = source->action == DRIVER_WRITE;
    uint8_t *cdb = encoded->scsi.cdb, flags = source->is_fua ? SCSI_CDB_FUA : 0;
    if (lba + block_count > UINT32_MAX || block_count > UINT16_MAX) {
        put_cdb_16(cdb, writes ? SCSI_OP_WRITE_16 : SCSI_OP_READ_16, flags, lba, block_count);
    } else {
        cdb[0] = writes ? SCSI_OP_WRITE_10 : SCSI_OP_READ_10;
        cdb[1] = flags;
        put_be32(cdb + 2, (uint32_t)lba);
        put_be16(cdb + 7, (uint16_t)block_count);
    }
    set_data(encoded, writes ? SCSI_DATA_OUT : SCSI_DATA_IN, source->data, source->length_bytes);
}

static void encode_write_same(struct encoded_command *encoded, uint8_t flags, uint64_t lba,
                              uint32_t block_count) {
    put_cdb_16(encoded->scsi.cdb, SCSI_OP_WRITE_SAME_16, flags, lba, block_count);
    set_own_data(encoded, SCSI_DATA_OUT, zero_block, encoded->unit->description.facts.block_bytes);
}

static void encode_unmap(struct encoded_command *encoded, uint64_t lba, uint32_t block_count) {
    uint8_t *list = memset(encoded->parameters, 0, sizeof encoded->parameters);
    encoded->scsi.cdb[0] = SCSI_OP_UNMAP;
    put_be16(encoded->scsi.cdb + 7, sizeof encoded->parameters);
    put_be16(list, sizeof encoded->parameters - 2);
    put_be16(list + 2, sizeof encoded->parameters - PARAMETER_HEADER_BYTES);
    put_be64(list + PARAMETER_HEADER_BYTES, lba);
    put_be32(list + PARAMETER_HEADER_BYTES + 8, block_count);
    set_own_data(encoded, SCSI_DATA_OUT, list, sizeof encoded->parameters);
}

static void encode_get_lba_status(struct encoded_command *encoded, uint64_t lba) {
    put_cdb_16(encoded->scsi.cdb, SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_GET_LBA_STATUS, lba,
               sizeof encoded->parameters);
    set_own_data(encoded, SCSI_DATA_IN, encoded->parameters, sizeof encoded->parameters);
}

static void encode_without_data(struct encoded_command *encoded, uint8_t opcode) {
    encoded->scsi.cdb[0] = opcode;
    set_own_data(encoded, SCSI_NO_DATA, NULL, 0);
}

static void encode_raw(struct encoded_command *encoded) {
    const struct penstock_scsi *raw = encoded->source->raw_command;
    memcpy(encoded->scsi.cdb, raw->cdb, SCSI_CDB_BYTES);
    set_data(encoded, raw->writes ? SCSI_DATA_OUT : SCSI_DATA_IN, encoded->source->data,
             raw->length);
}

void encoded_command_fill(struct encoded_command *encoded, struct driver_command *source) {
    const struct probed_unit *unit = encoded->unit;
    uint32_t block_bytes = unit->description.facts.block_bytes;
    uint64_t lba = source->offset_bytes / block_bytes;
    uint32_t block_count = source->length_bytes / block_bytes;
    encoded->source = source;
    encoded->scsi.lun = unit->lun;
    memset(encoded->scsi.cdb, 0, SCSI_CDB_BYTES);
    switch (source->action) {
    case DRIVER_READ:
    case DRIVER_WRITE:
        encode_transfer(encoded, lba, block_count);
        break;
    case DRIVER_FLUSH:
        encode_without_data(encoded, SCSI_OP_SYNCHRONIZE_CACHE_10);
        break;
    case DRIVER_DISCARD:
        if (unit->has_unmap)
            encode_unmap(encoded, lba, block_count);
        else
            encode_write_same(encoded, SCSI_CDB_UNMAP, lba, block_count);
        break;
    case DRIVER_ZERO:
        encode_write_same(encoded, 0, lba, block_count);
        break;
    case DRIVER_ZERO_DEALLOCATE:
        encode_write_same(encoded, SCSI_CDB_UNMAP, lba, block_count);
        break;
    case DRIVER_GET_EXTENT:
        encode_get_lba_status(encoded, lba);
        break;
    case DRIVER_TEST_READY:
        encode_without_data(encoded, SCSI_OP_TEST_UNIT_READY);
        break;
    case DRIVER_RAW:
        encode_raw(encoded);
        break;
    }
}

/* A command without data, such as FORMAT UNIT, can change the disk too. */
bool raw_scsi_may_write(const void *raw_command) {
    const struct penstock_scsi *raw = raw_command;
    bool reads_data = raw->length && !raw->writes;
    return !reads_data && raw->cdb[0] != SCSI_OP_TEST_UNIT_READY;
}

/* ---- Decoding ---- */

static void decode_lba_status(struct encoded_command *encoded) {
    struct driver_command *source = encoded->source;
    const uint8_t *descriptor = encoded->parameters + PARAMETER_HEADER_BYTES;
    uint32_t block_bytes = encoded->unit->description.facts.block_bytes;
    uint64_t lba = source->offset_bytes / block_bytes, first_lba = get_be64(descriptor);
    uint32_t block_count = get_be32(descriptor + 8);
    unsigned status = descriptor[12] & 0x0f;
    bool covers_lba = encoded->scsi.transferred_bytes >= sizeof encoded->parameters &&
                      first_lba <= lba && lba - first_lba < block_count;
    source->extent_bytes = covers_lba ? (first_lba + block_count - lba) * block_bytes : 0;
    source->extent_is_zero = status == PROVISIONING_DEALLOCATED || status == PROVISIONING_ANCHORED;
}

static void decode_sense(const struct initiator_command *scsi, struct driver_result *result) {
    uint32_t sense = status_sense(scsi);
    result->disk_may_differ = sense_may_mean_other_disk(sense);
    result->was_powered_on = sense_is_power_on(sense);
}

static void decode_raw(const struct encoded_command *encoded, struct driver_result *result) {
    const struct initiator_command *scsi = &encoded->scsi;
    struct penstock_scsi *raw = encoded->source->raw_command;
    raw->status = scsi->status;
    raw->transferred = scsi->transferred_bytes;
    raw->sense_length = scsi->sense_bytes;
    memcpy(raw->sense, scsi->sense, scsi->sense_bytes);
    decode_sense(scsi, result);
    /* These two can clear a unit attention without returning CHECK CONDITION. */
    if (scsi->cdb[0] == SCSI_OP_REPORT_LUNS || scsi->cdb[0] == SCSI_OP_REQUEST_SENSE)
        result->disk_may_differ = true;
}

static void decode_answer(struct encoded_command *encoded, struct driver_result *result,
                          struct error *error) {
    const struct initiator_command *scsi = &encoded->scsi;
    enum driver_action action = encoded->source->action;
    if (action == DRIVER_RAW) {
        decode_raw(encoded, result);
        return;
    }
    if (scsi->status != SCSI_STATUS_GOOD) {
        result->status = status_classify(scsi, error);
        result->error = error;
        decode_sense(scsi, result);
    }
    if (result->status != DRIVER_GOOD)
        return;
    if (action == DRIVER_READ || action == DRIVER_WRITE)
        result->is_short = scsi->transferred_bytes != scsi->length_bytes;
    else if (action == DRIVER_GET_EXTENT)
        decode_lba_status(encoded);
}

static void command_done(struct initiator_command *scsi, enum initiator_outcome outcome) {
    static const enum driver_status unanswered[] = {
        [OUTCOME_ABORTED] = DRIVER_ABORTED,
        [OUTCOME_UNSENT] = DRIVER_UNSENT,
        [OUTCOME_LOST] = DRIVER_LOST,
    };
    struct encoded_command *encoded = container_of(scsi, struct encoded_command, scsi);
    struct driver_result result = {.status = DRIVER_GOOD};
    struct error error;
    if (outcome == OUTCOME_ANSWERED)
        decode_answer(encoded, &result, &error);
    else
        result.status = unanswered[outcome];
    encoded->source->done(encoded->source, &result);
}

void encoded_command_init(struct encoded_command *encoded, const struct probed_unit *unit) {
    *encoded = (struct encoded_command){.unit = unit, .scsi.done = command_done};
}
