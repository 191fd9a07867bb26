/* Writes SRP_CMD, and reads SRP_RSP. */
#include "srp/initiator/command.h"

#include "srp/initiator/login.h"

static uint32_t describe_immediate_data(uint8_t *iu, const struct initiator_command *command) {
    iu[SRP_COMMAND_FORMATS] = SRP_IMMEDIATE << SRP_OUT_FORMAT_SHIFT;
    put_be32(iu + SRP_COMMAND_BYTES, command->length_bytes);
    return SRP_INITIATOR_DATA_OFFSET;
}

/* A descriptor list always travels whole in the command, so no target has a table to fetch, and the
 * table's descriptor gives only its length. */
static uint32_t write_descriptors(uint8_t *iu, const struct memory_registration *registration) {
    uint32_t count = registration->segment_count, iu_bytes = SRP_COMMAND_BYTES;
    unsigned format = count > 1 ? SRP_INDIRECT : SRP_DIRECT;
    iu[SRP_COMMAND_FORMATS] =
        (uint8_t)(registration->peer_writes ? format : format << SRP_OUT_FORMAT_SHIFT);
    if (format == SRP_INDIRECT) {
        iu[registration->peer_writes ? SRP_COMMAND_IN_COUNT : SRP_COMMAND_OUT_COUNT] =
            (uint8_t)count;
        srp_put_descriptor(iu + iu_bytes, 0, 0, count * SRP_DESCRIPTOR_BYTES);
        put_be32(iu + iu_bytes + SRP_INDIRECT_LENGTH, registration->length_bytes);
        iu_bytes += SRP_INDIRECT_BYTES;
    }
    for (uint32_t i = 0; i < count; i++, iu_bytes += SRP_DESCRIPTOR_BYTES) {
        const struct remote_segment *segment = &registration->segments[i];
        srp_put_descriptor(iu + iu_bytes, segment->address, segment->key, segment->length_bytes);
    }
    return iu_bytes;
}

uint32_t srp_write_command(uint8_t *iu, uint64_t tag, const struct initiator_command *command,
                           const struct memory_registration *registration) {
    srp_start_iu(iu, SRP_INITIATOR_DATA_OFFSET, SRP_CMD, tag);
    put_be64(iu + SRP_LUN, command->lun);
    memcpy(iu + SRP_COMMAND_CDB, command->cdb, SCSI_CDB_BYTES);
    if (registration)
        return write_descriptors(iu, registration);
    return command->length_bytes ? describe_immediate_data(iu, command) : SRP_COMMAND_BYTES;
}

bool srp_read_response(struct srp_response *response, const uint8_t *iu, uint32_t iu_bytes) {
    if (iu_bytes < SRP_RESPONSE_BYTES)
        return false;
    uint8_t flags = iu[SRP_RESPONSE_FLAGS];
    uint32_t result_bytes = flags & SRP_HAS_RESULT ? get_be32(iu + SRP_RESPONSE_RESULT_LENGTH) : 0;
    uint32_t sense_bytes = flags & SRP_HAS_SENSE ? get_be32(iu + SRP_RESPONSE_SENSE_LENGTH) : 0;
    if ((uint64_t)result_bytes + sense_bytes > iu_bytes - SRP_RESPONSE_BYTES ||
        (result_bytes && result_bytes < SRP_RESULT_BYTES))
        return false;
    *response = (struct srp_response){
        .result = result_bytes ? iu[SRP_RESPONSE_BYTES + SRP_RESULT_CODE] : 0,
        .flags = flags,
        .status = iu[SRP_RESPONSE_STATUS],
        .out_residual_bytes = get_be32(iu + SRP_RESPONSE_OUT_RESIDUAL),
        .in_residual_bytes = get_be32(iu + SRP_RESPONSE_IN_RESIDUAL),
        .sense_bytes = sense_bytes,
        .sense = iu + SRP_RESPONSE_BYTES + result_bytes,
    };
    return true;
}

bool srp_store_response(struct initiator_command *command, const struct srp_response *response) {
    uint32_t unused_bytes = 0;
    if (command->direction == SCSI_DATA_IN && response->flags & SRP_IN_UNDERFLOW)
        unused_bytes = response->in_residual_bytes;
    if (command->direction == SCSI_DATA_OUT && response->flags & SRP_OUT_UNDERFLOW)
        unused_bytes = response->out_residual_bytes;
    if (unused_bytes > command->length_bytes)
        return false;
    command->status = response->status;
    command->transferred_bytes = command->length_bytes - unused_bytes;
    command->sense_bytes = (uint8_t)min32(response->sense_bytes, INITIATOR_SENSE_BYTES_MAX);
    memcpy(command->sense, response->sense, command->sense_bytes);
    return true;
}
