/* Stands in for memory registration, with the estimate that estimate.h describes. */
#include "sim/estimate.h"

#include "base/vector.h"
#include "rdma/channel_state.h"
#include "sim/check.h"
#include "srp/initiator/command.h"
#include "srp/wire.h"

#include <errno.h>
#include <stdlib.h>

enum { LISTED_DESCRIPTORS_MAX = 3 };

struct mapping {
    uint32_t run_count, region_count;
    struct region **regions; /* the runs', and then the table's */
    uint8_t *table;
};

static bool is_enabled;
static struct list waiting; /* registrations of all channels, for their one region */

__typeof__(channel_register) __real_channel_register, __wrap_channel_register;
__typeof__(channel_deregister) __real_channel_deregister, __wrap_channel_deregister;
__typeof__(srp_write_command) __real_srp_write_command, __wrap_srp_write_command;

void estimate_regions(bool enabled) {
    is_enabled = enabled;
    list_init(&waiting);
}

/* This mapping needs no bounce buffer, so the registration's pointer to one holds the mapping. */
static struct mapping *mapping_of(const struct memory_registration *registration) {
    return (struct mapping *)registration->resources.bounce;
}

static uint32_t list_runs(const struct memory_registration *registration, struct iovec *runs) {
    struct vector_cursor cursor = {registration->vector, registration->skip_bytes};
    uint32_t count = 0;
    for (size_t left_bytes = registration->length_bytes; left_bytes; count++) {
        struct iovec run = vector_take(&cursor, left_bytes);
        left_bytes -= run.iov_len;
        if (runs)
            runs[count] = run;
    }
    return count;
}

static bool map(struct memory_registration *registration) {
    struct channel *channel = registration->resources.channel;
    if (channel->state != CHANNEL_OPEN || !ledger_take_regions(&channel->ledger, 1))
        return false;
    uint32_t count = list_runs(registration, NULL);
    struct iovec *runs = allocate(count + 1, sizeof *runs);
    struct mapping *mapping = allocate(1, sizeof *mapping);
    *mapping = (struct mapping){.run_count = list_runs(registration, runs),
                                .regions = allocate(count + 1, sizeof(struct region *)),
                                .table = allocate(count + 1, SRP_DESCRIPTOR_BYTES)};
    registration->resources.bounce = (uint8_t *)mapping;
    runs[count] = (struct iovec){mapping->table, (size_t)count * SRP_DESCRIPTOR_BYTES};
    for (uint32_t i = 0; i < count + (count > 1) && channel->state == CHANNEL_OPEN; i++) {
        unsigned access = registration->peer_writes && i < count
                              ? ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE
                              : ACCESS_REMOTE_READ;
        struct region *region = channel->pair->operations->register_memory(
            channel->pair, runs[i].iov_base, runs[i].iov_len, access);
        if (region) {
            mapping->regions[mapping->region_count++] = region;
            srp_put_descriptor(mapping->table + i * SRP_DESCRIPTOR_BYTES,
                               (uintptr_t)runs[i].iov_base, region->remote_key, runs[i].iov_len);
        } else {
            channel_close(channel, ENOMEM, "the regions ran dry");
        }
    }
    free(runs);
    return channel->state == CHANNEL_OPEN;
}

bool __wrap_channel_register(struct channel *channel, struct memory_registration *registration) {
    if (!is_enabled)
        return __real_channel_register(channel, registration);
    registration->resources = (struct registration_resources){.channel = channel};
    if (map(registration))
        return true;
    list_append(&waiting, &registration->resources.node);
    return false;
}

bool __wrap_channel_deregister(struct memory_registration *registration, uint32_t valid_bytes) {
    if (!is_enabled)
        return __real_channel_deregister(registration, valid_bytes);
    struct channel *channel = registration->resources.channel;
    struct mapping *mapping = mapping_of(registration);
    list_remove(&registration->resources.node);
    if (!mapping)
        return true;
    for (uint32_t i = 0; channel->pair && i < mapping->region_count; i++)
        channel->pair->operations->deregister(channel->pair, mapping->regions[i]);
    ledger_return_regions(&channel->ledger, 1);
    free(mapping->regions);
    free(mapping->table);
    free(mapping);
    list_each (node, &waiting) {
        struct memory_registration *next =
            container_of(node, struct memory_registration, resources.node);
        if (map(next)) {
            list_remove(node);
            next->ready(next);
        }
    }
    return true;
}

/* The table ends with a descriptor of itself. */
uint32_t __wrap_srp_write_command(uint8_t *iu, uint64_t tag,
                                  const struct initiator_command *command,
                                  const struct memory_registration *registration) {
    if (!is_enabled || !registration)
        return __real_srp_write_command(iu, tag, command, registration);
    const struct mapping *mapping = mapping_of(registration);
    struct initiator_command without_data = *command;
    without_data.length_bytes = 0;
    uint8_t *descriptor = iu + __real_srp_write_command(iu, tag, &without_data, NULL);
    unsigned format = mapping->run_count > 1 ? SRP_INDIRECT : SRP_DIRECT;
    iu[SRP_COMMAND_FORMATS] = registration->peer_writes ? format : format << SRP_OUT_FORMAT_SHIFT;
    memcpy(descriptor, mapping->table + (mapping->region_count - 1) * SRP_DESCRIPTOR_BYTES,
           SRP_DESCRIPTOR_BYTES);
    if (format == SRP_DIRECT)
        return SRP_COMMAND_BYTES + SRP_DESCRIPTOR_BYTES;
    uint32_t listed = min32(mapping->run_count, LISTED_DESCRIPTORS_MAX);
    iu[registration->peer_writes ? SRP_COMMAND_IN_COUNT : SRP_COMMAND_OUT_COUNT] = listed;
    put_be32(descriptor + SRP_INDIRECT_LENGTH, registration->length_bytes);
    memcpy(descriptor + SRP_INDIRECT_BYTES, mapping->table, listed * SRP_DESCRIPTOR_BYTES);
    return SRP_COMMAND_BYTES + SRP_INDIRECT_BYTES + listed * SRP_DESCRIPTOR_BYTES;
}
