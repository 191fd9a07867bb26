#include "client/scsi/probe.h"

#include "client/scsi/status.h"
#include "scsi/wire.h"

#include <errno.h>
#include <stdio.h>

enum { ATTENTIONS_MAX = 32, PAGE_HEADER_BYTES = 4 };
enum {
    TYPE_DISK = 0x00,
    TYPE_CD = 0x05,
    TYPE_OPTICAL = 0x07,
    TYPE_SIMPLE_DISK = 0x0e,
    TYPE_UNKNOWN = 0x1f
};
enum { QUALIFIER_NOT_CONNECTED = 1, QUALIFIER_NOT_CAPABLE = 3 };
enum { DESIGNATOR_T10 = 1, DESIGNATOR_EUI = 2, DESIGNATOR_NAA = 3 };

#define BUSY_PAUSE_NS (50 * MILLISECOND_NS)

/* This is what Linux sends by default. tgt states no limit, but over iSER it drops a host that
 * exceeds this. */
#define UNSTATED_TRANSFER_BYTES (512U * 1024)
#define UNSTATED_WRITE_SAME_BLOCKS 0xffffU

/* The data was zeroed before the command, so the fields that a short answer lacks read as 0. */
typedef bool parse_function(struct scsi_probe *probe, const uint8_t *data, struct error *error);

static size_t page_bytes(const struct scsi_probe *probe) {
    return min_size(get_be16(probe->data + 2), probe->command.length_bytes - PAGE_HEADER_BYTES);
}

static bool fail_for_missing_lun(struct error *error) {
    return fail(error, ENXIO,
                "the target has no such LUN: 'penstock info' on the target alone lists them");
}

static bool parse_inquiry(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    struct backend_facts *facts = &probe->unit.description.facts;
    unsigned qualifier = data[0] >> 5, type = data[0] & 0x1f;
    if (qualifier == QUALIFIER_NOT_CAPABLE ||
        (qualifier == QUALIFIER_NOT_CONNECTED && type == TYPE_UNKNOWN))
        return fail_for_missing_lun(error);
    facts->holds_no_blocks =
        type != TYPE_DISK && type != TYPE_CD && type != TYPE_OPTICAL && type != TYPE_SIMPLE_DISK;
    backend_copy_field(facts->vendor, sizeof facts->vendor, data + 8, 8);
    backend_copy_field(facts->product, sizeof facts->product, data + 16, 16);
    backend_copy_field(facts->revision, sizeof facts->revision, data + 32, 4);
    if (memcmp(data + SCSI_ORIGIN_AT, SCSI_ORIGIN_MARK, SCSI_ORIGIN_MARK_BYTES) == 0)
        memcpy(facts->origin, data + SCSI_ORIGIN_AT, SCSI_ORIGIN_BYTES);
    return true;
}

static bool parse_serial_number(struct scsi_probe *probe, const uint8_t *data,
                                UNUSED struct error *error) {
    struct backend_facts *facts = &probe->unit.description.facts;
    backend_copy_field(facts->serial, sizeof facts->serial, data + PAGE_HEADER_BYTES,
                       page_bytes(probe));
    return true;
}

/* The logical unit's best designator: NAA before EUI-64 before T10, and then the longest. */
static bool parse_identification(struct scsi_probe *probe, const uint8_t *data,
                                 UNUSED struct error *error) {
    static const char *const prefixes[] = {"", "t10.", "eui.", "naa."};
    const uint8_t *end = data + PAGE_HEADER_BYTES + page_bytes(probe), *best = NULL;
    unsigned best_rank = 0;
    for (const uint8_t *at = data + PAGE_HEADER_BYTES; end - at >= 4 && end - at - 4 >= at[3];
         at += 4 + at[3]) {
        /* The association is part of the kind, so a port's designator is never taken. */
        unsigned kind = at[1] & 0x3f, rank = kind << 8 | at[3];
        if (kind >= DESIGNATOR_T10 && kind <= DESIGNATOR_NAA && at[3] && rank > best_rank) {
            best = at;
            best_rank = rank;
        }
    }
    if (!best)
        return true;
    char *identity = probe->unit.description.facts.identity;
    size_t room_bytes = sizeof probe->unit.description.facts.identity - 4;
    memcpy(identity, prefixes[best_rank >> 8], 4);
    if (best_rank >> 8 == DESIGNATOR_T10)
        backend_copy_field(identity + 4, room_bytes, best + 4, best[3]);
    else
        for (size_t i = 0; i < best[3] && 2 * i + 2 < room_bytes; i++)
            (void)snprintf(identity + 4 + 2 * i, 3, "%02x", best[4 + i]);
    return true;
}

static bool set_capacity(struct scsi_probe *probe, uint64_t last_block, uint32_t block_bytes,
                         struct error *error) {
    struct backend_facts *facts = &probe->unit.description.facts;
    if (!block_bytes || block_bytes > PROBED_BLOCK_BYTES_MAX ||
        last_block >= INT64_MAX / block_bytes)
        return fail(error, EPROTO, "the disk reports an impossible size or block size");
    facts->block_bytes = block_bytes;
    facts->size_bytes = (last_block + 1) * block_bytes;
    return true;
}

static bool parse_capacity_16(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    probe->limits.lbpme = data[14] & 0x80;
    probe->limits.lbprz = data[14] & 0x40;
    return set_capacity(probe, get_be64(data), get_be32(data + 8), error);
}

static bool parse_capacity_10(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    return set_capacity(probe, get_be32(data), get_be32(data + 4), error);
}

static bool parse_block_limits(struct scsi_probe *probe, const uint8_t *data,
                               UNUSED struct error *error) {
    probe->limits.transfer_blocks_max = get_be32(data + 8);
    probe->limits.unmap_blocks_max = get_be32(data + 20);
    probe->limits.write_same_blocks_max = (uint32_t)min64(get_be64(data + 36), UINT32_MAX);
    return true;
}

static bool parse_provisioning(struct scsi_probe *probe, const uint8_t *data,
                               UNUSED struct error *error) {
    probe->limits.lbpu = data[5] & 0x80;
    probe->limits.lbpws = data[5] & 0x40;
    return true;
}

static bool parse_mode_header(struct scsi_probe *probe, const uint8_t *data,
                              UNUSED struct error *error) {
    probe->unit.description.facts.read_only = data[2] & 0x80; /* WP */
    probe->unit.description.honours_fua = data[2] & 0x10;     /* DPOFUA */
    return true;
}

static bool always(UNUSED const struct scsi_probe *probe) {
    return true;
}

static bool holds_blocks(const struct scsi_probe *probe) {
    return !probe->unit.description.facts.holds_no_blocks;
}

static bool lacks_size(const struct scsi_probe *probe) {
    return holds_blocks(probe) && !probe->unit.description.facts.size_bytes;
}

static bool is_thin(const struct scsi_probe *probe) {
    return probe->limits.lbpme;
}

#define PAGE_CDB(page, bytes) {SCSI_OP_INQUIRY, 1, (page), (bytes) >> 8, (bytes)&0xff}, (bytes)
static const struct step {
    uint8_t cdb[SCSI_CDB_BYTES];
    size_t length_bytes;
    bool (*applies)(const struct scsi_probe *probe);
    parse_function *parse;
    /* Otherwise a disk may lack the command, or refuse it because of a reservation. */
    bool is_required;
} steps[] = {
    {{SCSI_OP_INQUIRY, [4] = 64}, 64, always, parse_inquiry, true},
    {{SCSI_OP_TEST_UNIT_READY}, 0, holds_blocks, NULL, false},
    {PAGE_CDB(SCSI_VPD_SERIAL, 255), always, parse_serial_number, false},
    {PAGE_CDB(SCSI_VPD_IDENTIFICATION, 1024), always, parse_identification, false},
    {{SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_READ_CAPACITY_16, [13] = 32},
     32,
     holds_blocks,
     parse_capacity_16,
     false},
    {{SCSI_OP_READ_CAPACITY_10}, 8, lacks_size, parse_capacity_10, true},
    {PAGE_CDB(SCSI_VPD_BLOCK_LIMITS, 64), holds_blocks, parse_block_limits, false},
    {PAGE_CDB(SCSI_VPD_PROVISIONING, 64), is_thin, parse_provisioning, false},
    {{SCSI_OP_MODE_SENSE_6, 0x08, 0x3f, 0, 192}, 192, holds_blocks, parse_mode_header, false},
};

static void conclude(struct scsi_probe *probe) {
    const struct probed_limits *limits = &probe->limits;
    struct driver_description *description = &probe->unit.description;
    struct backend_facts *facts = &description->facts;
    uint64_t transfer_bytes = UNSTATED_TRANSFER_BYTES;
    if (limits->transfer_blocks_max)
        transfer_bytes = (uint64_t)limits->transfer_blocks_max * facts->block_bytes;
    transfer_bytes = min64(transfer_bytes, probe->initiator->transfer_bytes_max);
    facts->transfer_bytes_max = (uint32_t)(transfer_bytes - transfer_bytes % facts->block_bytes);

    probe->unit.has_unmap = limits->lbpu && limits->unmap_blocks_max;
    facts->can_discard = probe->unit.has_unmap || limits->lbpws;
    facts->knows_extents = limits->lbpme && limits->lbprz;
    description->has_zero_deallocate = limits->lbpws && limits->lbprz;
    description->zero_blocks_max =
        limits->write_same_blocks_max ? limits->write_same_blocks_max : UNSTATED_WRITE_SAME_BLOCKS;
    description->discard_blocks_max =
        probe->unit.has_unmap ? limits->unmap_blocks_max : description->zero_blocks_max;
    probe->done(probe, NULL);
}

static void send_step(struct scsi_probe *probe) {
    while (probe->step < array_length(steps) && !steps[probe->step].applies(probe))
        probe->step++;
    if (probe->step == array_length(steps)) {
        conclude(probe);
        return;
    }
    const struct step *step = &steps[probe->step];
    memset(probe->data, 0, sizeof probe->data);
    memcpy(probe->command.cdb, step->cdb, SCSI_CDB_BYTES);
    probe->command.length_bytes = (uint32_t)step->length_bytes;
    probe->command.direction = step->length_bytes ? SCSI_DATA_IN : SCSI_NO_DATA;
    probe->initiator->operations->submit(probe->initiator, &probe->command);
}

static void busy_pause_over(struct timer *timer) {
    send_step(container_of(timer, struct scsi_probe, busy_pause));
}

static bool accept_answer(struct scsi_probe *probe, enum driver_status status,
                          struct error *error) {
    const struct step *step = &steps[probe->step];
    if (status == DRIVER_GOOD)
        return !step->parse || step->parse(probe, probe->data, error);
    if (error->code == ENXIO)
        return fail_for_missing_lun(error);
    return !step->is_required && (status == DRIVER_UNSUPPORTED || error->code == EBADE);
}

static void start_over(struct scsi_probe *probe) {
    probe->unit = (struct probed_unit){
        .description = {.facts = {.takes_scsi_commands = true, .block_bytes = 1},
                        .origin_server_bytes = SCSI_ORIGIN_BYTES - SCSI_ORIGIN_PART_BYTES},
        .lun = probe->command.lun,
    };
    probe->limits = (struct probed_limits){0};
    probe->step = 0;
    send_step(probe);
}

static void luns_listed(struct lun_list *list, UNUSED const struct error *error) {
    struct scsi_probe *probe = container_of(list, struct scsi_probe, luns);
    probe->has_listed_luns = true;
    probe->saw_power_on |= list->saw_power_on;
    probe->command.lun = lun_list_find(list, probe->lun_number);
    start_over(probe);
}

static void command_done(struct initiator_command *command, enum initiator_outcome outcome) {
    struct scsi_probe *probe = container_of(command, struct scsi_probe, command);
    if (outcome != OUTCOME_ANSWERED)
        return;
    struct error error;
    enum driver_status status = status_classify(command, &error);
    probe->saw_power_on |= sense_is_power_on(status_sense(command));
    if (status == DRIVER_BUSY) {
        timer_start(probe->loop, &probe->busy_pause, BUSY_PAUSE_NS);
    } else if (status == DRIVER_RETRY && ++probe->attention_count < ATTENTIONS_MAX) {
        /* The answers so far may describe another disk. */
        if (sense_may_mean_other_disk(status_sense(command)))
            start_over(probe);
        else
            send_step(probe);
    } else if (accept_answer(probe, status, &error)) {
        probe->step++;
        send_step(probe);
    } else if (error.code == ENXIO && !probe->has_listed_luns) {
        /* The target may encode even a low number in another way. */
        lun_list_request(&probe->luns, probe->initiator);
    } else {
        probe->done(probe, &error);
    }
}

void scsi_probe_init(struct scsi_probe *probe, struct loop *loop, scsi_probe_done *done) {
    probe->loop = loop;
    probe->done = done;
    probe->busy_pause.expired = busy_pause_over;
    probe->luns.done = luns_listed;
    probe->vector = (struct iovec){probe->data, sizeof probe->data};
}

void scsi_probe_start(struct scsi_probe *probe, struct initiator *initiator, uint16_t lun_number) {
    probe->initiator = initiator;
    probe->lun_number = lun_number;
    probe->has_listed_luns = probe->saw_power_on = false;
    probe->attention_count = 0;
    probe->command = (struct initiator_command){
        .lun = scsi_lun_encode(lun_number), .vector = &probe->vector, .done = command_done};
    /* Targets disagree on how to encode a high number, and a guess could reach another disk. */
    if (lun_number > UINT8_MAX)
        lun_list_request(&probe->luns, initiator);
    else
        start_over(probe);
}

void scsi_probe_stop(struct scsi_probe *probe) {
    timer_cancel(probe->loop, &probe->busy_pause);
}
