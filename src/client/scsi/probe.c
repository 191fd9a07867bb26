#include "client/scsi/probe.h"

#include "client/scsi/status.h"
#include "scsi/wire.h"

#include <errno.h>
#include <stdio.h>

enum { ATTENTIONS_MAX = 32, BLOCK_BYTES_MAX = 65536, PAGE_HEADER_BYTES = 4 };
enum { TYPE_DISK = 0x00, TYPE_CD = 0x05, TYPE_OPTICAL = 0x07, TYPE_SIMPLE_DISK = 0x0e };
enum { DESIGNATOR_T10 = 1, DESIGNATOR_EUI = 2, DESIGNATOR_NAA = 3 };

#define BUSY_PAUSE_NS (50 * MILLISECOND_NS)
/* What Linux sends by default. tgt states no limit, and over iSER drops a host that exceeds this.
 */
#define UNSTATED_TRANSFER_BYTES (512U * 1024)
#define UNSTATED_WRITE_SAME_BLOCKS 0xffffU

/* Each reads from zero-filled data, so a short answer gives zeros. */
typedef bool take_function(struct scsi_probe *probe, const uint8_t *data, struct error *error);

/* Trims the padding, and keeps the text printable. */
static void take_text(char *to, size_t capacity_bytes, const uint8_t *field, size_t field_bytes) {
    for (; field_bytes && *field == ' '; field_bytes--)
        field++;
    size_t length_bytes = strnlen((const char *)field, min_size(field_bytes, capacity_bytes - 1));
    while (length_bytes && field[length_bytes - 1] == ' ')
        length_bytes--;
    for (size_t i = 0; i < length_bytes; i++)
        to[i] = (char)(field[i] >= ' ' && field[i] <= '~' ? field[i] : '?');
    to[length_bytes] = '\0';
}

static size_t page_bytes(const struct scsi_probe *probe) {
    return min_size(get_be16(probe->data + 2), probe->command.length_bytes - PAGE_HEADER_BYTES);
}

static bool fail_for_missing_lun(struct error *error) {
    return fail(error, ENXIO,
                "the target has no such LUN: 'penstock info' on the target alone lists them");
}

static bool take_inquiry(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    struct backend_facts *facts = &probe->description.facts;
    if (data[0] >> 5 == 3 || data[0] == 0x3f)
        return fail_for_missing_lun(error);
    unsigned type = data[0] & 0x1f;
    facts->holds_no_blocks =
        type != TYPE_DISK && type != TYPE_CD && type != TYPE_OPTICAL && type != TYPE_SIMPLE_DISK;
    take_text(facts->vendor, sizeof facts->vendor, data + 8, 8);
    take_text(facts->product, sizeof facts->product, data + 16, 16);
    take_text(facts->revision, sizeof facts->revision, data + 32, 4);
    if (memcmp(data + SCSI_ORIGIN_AT, SCSI_ORIGIN_MARK, SCSI_ORIGIN_MARK_BYTES) == 0)
        memcpy(probe->description.origin, data + SCSI_ORIGIN_AT, SCSI_ORIGIN_BYTES);
    return true;
}

static bool take_serial(struct scsi_probe *probe, const uint8_t *data, UNUSED struct error *error) {
    struct backend_facts *facts = &probe->description.facts;
    take_text(facts->serial, sizeof facts->serial, data + PAGE_HEADER_BYTES, page_bytes(probe));
    return true;
}

/* The logical unit's best designator: NAA before EUI-64 before T10, and then the longest. */
static bool take_identity(struct scsi_probe *probe, const uint8_t *data,
                          UNUSED struct error *error) {
    static const char *const prefixes[] = {"", "t10.", "eui.", "naa."};
    const uint8_t *end = data + PAGE_HEADER_BYTES + page_bytes(probe), *best = NULL;
    unsigned best_rank = 0;
    for (const uint8_t *at = data + PAGE_HEADER_BYTES; end - at >= 4 && end - at - 4 >= at[3];
         at += 4 + at[3]) {
        unsigned kind = at[1] & 0x3f, rank = kind << 8 | at[3];
        if (kind >= DESIGNATOR_T10 && kind <= DESIGNATOR_NAA && at[3] && rank > best_rank) {
            best = at;
            best_rank = rank;
        }
    }
    if (!best)
        return true;
    char *identity = probe->description.facts.identity;
    size_t room_bytes = sizeof probe->description.facts.identity - 4;
    memcpy(identity, prefixes[best_rank >> 8], 4);
    if (best_rank >> 8 == DESIGNATOR_T10)
        take_text(identity + 4, room_bytes, best + 4, best[3]);
    else
        for (size_t i = 0; i < best[3] && 2 * i + 2 < room_bytes; i++)
            (void)snprintf(identity + 4 + 2 * i, 3, "%02x", best[4 + i]);
    return true;
}

static bool set_capacity(struct scsi_probe *probe, uint64_t last_block, uint32_t block_bytes,
                         struct error *error) {
    struct backend_facts *facts = &probe->description.facts;
    if (!block_bytes || block_bytes > BLOCK_BYTES_MAX || last_block >= INT64_MAX / block_bytes)
        return fail(error, EPROTO, "the disk reports an impossible size or block size");
    facts->block_bytes = block_bytes;
    facts->size_bytes = (last_block + 1) * block_bytes;
    return true;
}

static bool take_capacity_16(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    struct disk_description *description = &probe->description;
    description->facts.can_discard = data[14] & 0x80;
    description->unmapped_reads_zero = description->facts.can_discard && data[14] & 0x40;
    description->facts.knows_extents = description->unmapped_reads_zero;
    return set_capacity(probe, get_be64(data), get_be32(data + 8), error);
}

static bool take_capacity_10(struct scsi_probe *probe, const uint8_t *data, struct error *error) {
    return set_capacity(probe, get_be32(data), get_be32(data + 4), error);
}

static bool take_limits(struct scsi_probe *probe, const uint8_t *data, UNUSED struct error *error) {
    probe->transfer_blocks_max = get_be32(data + 8);
    probe->description.unmap_blocks_max = get_be32(data + 20);
    probe->description.write_same_blocks_max = (uint32_t)min64(get_be64(data + 36), UINT32_MAX);
    return true;
}

static bool take_provisioning(struct scsi_probe *probe, const uint8_t *data,
                              UNUSED struct error *error) {
    struct disk_description *description = &probe->description;
    description->has_unmap = data[5] & 0x80 && description->unmap_blocks_max;
    description->write_same_unmaps = data[5] & 0x40;
    return true;
}

static bool take_mode(struct scsi_probe *probe, const uint8_t *data, UNUSED struct error *error) {
    probe->description.facts.read_only = data[2] & 0x80;
    probe->description.honours_fua = data[2] & 0x10;
    return true;
}

static bool always(UNUSED const struct backend_facts *facts) {
    return true;
}

static bool holds_blocks(const struct backend_facts *facts) {
    return !facts->holds_no_blocks;
}

static bool lacks_size(const struct backend_facts *facts) {
    return !facts->holds_no_blocks && !facts->size_bytes;
}

static bool is_thin(const struct backend_facts *facts) {
    return facts->can_discard;
}

#define PAGE_CDB(page, bytes) {SCSI_OP_INQUIRY, 1, (page), (bytes) >> 8, (bytes)&0xff}, (bytes)
static const struct step {
    uint8_t cdb[SCSI_CDB_BYTES];
    size_t length_bytes;
    bool (*applies)(const struct backend_facts *facts);
    take_function *take;
    bool
        required; /* otherwise a disk may lack it, or keep it from a host without its reservation */
} steps[] = {
    {{SCSI_OP_INQUIRY, [4] = 64}, 64, always, take_inquiry, true},
    {{SCSI_OP_TEST_UNIT_READY}, 0, holds_blocks, NULL, false},
    {PAGE_CDB(SCSI_VPD_SERIAL, 255), always, take_serial, false},
    {PAGE_CDB(SCSI_VPD_IDENTIFICATION, 1024), always, take_identity, false},
    {{SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_READ_CAPACITY_16, [13] = 32},
     32,
     holds_blocks,
     take_capacity_16,
     false},
    {{SCSI_OP_READ_CAPACITY_10}, 8, lacks_size, take_capacity_10, true},
    {PAGE_CDB(SCSI_VPD_BLOCK_LIMITS, 64), holds_blocks, take_limits, false},
    {PAGE_CDB(SCSI_VPD_PROVISIONING, 64), is_thin, take_provisioning, false},
    {{SCSI_OP_MODE_SENSE_6, 0x08, 0x3f, 0, 192}, 192, holds_blocks, take_mode, false},
};

static void conclude(struct scsi_probe *probe) {
    struct disk_description *description = &probe->description;
    struct backend_facts *facts = &description->facts;
    uint64_t stated_bytes = probe->transfer_blocks_max
                                ? (uint64_t)probe->transfer_blocks_max * facts->block_bytes
                                : UNSTATED_TRANSFER_BYTES;
    uint32_t limit_bytes = (uint32_t)min64(stated_bytes, probe->initiator->transfer_bytes_max);
    facts->transfer_bytes_max = limit_bytes - limit_bytes % facts->block_bytes;
    facts->can_discard = description->has_unmap || description->write_same_unmaps;
    if (!description->write_same_blocks_max)
        description->write_same_blocks_max = UNSTATED_WRITE_SAME_BLOCKS;
    probe->done(probe, NULL);
}

static void ask(struct scsi_probe *probe) {
    while (probe->step < array_length(steps) &&
           !steps[probe->step].applies(&probe->description.facts))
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

static void ask_again(struct timer *timer) {
    ask(container_of(timer, struct scsi_probe, pause));
}

static bool take_answer(struct scsi_probe *probe, enum status_verdict verdict,
                        struct error *error) {
    const struct step *step = &steps[probe->step];
    if (verdict == VERDICT_GOOD)
        return !step->take || step->take(probe, probe->data, error);
    if (error->code == ENXIO)
        return fail_for_missing_lun(error);
    return !step->required && (verdict == VERDICT_UNSUPPORTED || error->code == EBADE);
}

static void start_over(struct scsi_probe *probe) {
    probe->description = (struct disk_description){.facts = {.is_scsi = true, .block_bytes = 1},
                                                   .lun = probe->command.lun};
    probe->step = probe->transfer_blocks_max = 0;
    ask(probe);
}

static void luns_listed(struct lun_list *list, UNUSED const struct error *error) {
    struct scsi_probe *probe = container_of(list, struct scsi_probe, luns);
    probe->has_listed = true;
    probe->saw_power_on |= list->saw_power_on;
    probe->command.lun = lun_list_find(list, probe->number);
    start_over(probe);
}

static void answered(struct initiator_command *command, enum initiator_outcome outcome) {
    struct scsi_probe *probe = container_of(command, struct scsi_probe, command);
    if (outcome != OUTCOME_ANSWERED)
        return;
    struct error error;
    enum status_verdict verdict = status_judge(command, &error);
    probe->saw_power_on |= sense_is_power_on(status_sense(command));
    if (verdict == VERDICT_BUSY) {
        timer_start(probe->loop, &probe->pause, BUSY_PAUSE_NS);
    } else if (verdict == VERDICT_ATTENTION && ++probe->attempts < ATTENTIONS_MAX) {
        /* The answers so far may describe another disk. */
        if (sense_casts_doubt(status_sense(command)))
            start_over(probe);
        else
            ask(probe);
    } else if (take_answer(probe, verdict, &error)) {
        probe->step++;
        ask(probe);
    } else if (error.code == ENXIO && !probe->has_listed) {
        lun_list_ask(&probe->luns, probe->initiator);
    } else {
        probe->done(probe, &error);
    }
}

void scsi_probe_start(struct scsi_probe *probe, struct loop *loop, struct initiator *initiator,
                      uint16_t lun) {
    probe->loop = loop;
    probe->initiator = initiator;
    probe->number = lun;
    probe->has_listed = probe->saw_power_on = false;
    probe->attempts = 0;
    probe->pause.expired = ask_again;
    probe->luns.done = luns_listed;
    probe->vector = (struct iovec){probe->data, sizeof probe->data};
    probe->command = (struct initiator_command){
        .lun = scsi_lun_encode(lun), .vector = &probe->vector, .done = answered};
    /* Targets disagree on how to write a high number, and a guess could reach another disk. */
    if (lun > UINT8_MAX)
        lun_list_ask(&probe->luns, initiator);
    else
        start_over(probe);
}

void scsi_probe_stop(struct scsi_probe *probe) {
    timer_cancel(probe->loop, &probe->pause);
}
