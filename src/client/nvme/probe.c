#include "client/nvme/probe.h"

#include "base/text.h"
#include "client/nvme/status.h"
#include "scsi/wire.h"

#include <errno.h>
#include <stdio.h>

#define PAUSE_NS (50 * MILLISECOND_NS)

enum { BLOCK_SHIFT_MIN = 9, BLOCK_SHIFT_MAX = 16, FORMAT_BYTES = 4, FORMAT_SHIFT = 2 };
enum { EUI64_BYTES = 8, NGUID_BYTES = 16, UUID_BYTES = 16, NAA_IEEE_EXTENDED = 6 };
enum { DLFEAT_READ_MASK = 0x07 };

/* Of Identify Controller for the NVM command set. */
enum { LIMITS_WZSL = 1, LIMITS_DMRSL = 4, LIMITS_DMSL = 8 };

/* ---- The namespace ---- */

static bool fail_for_missing_namespace(struct error *error) {
    return fail(error, ENXIO,
                "the subsystem has no such namespace: 'penstock info' on the subsystem alone lists "
                "them");
}

static bool ask_namespace(struct nvme_probe *probe) {
    nvme_request_identify(&probe->request, NVME_IDENTIFY_NAMESPACE, probe->nsid, probe->data);
    return true;
}

static bool parse_format(struct nvme_probe *probe, const uint8_t *data, struct error *error) {
    struct backend_facts *facts = &probe->description.facts;
    uint8_t flbas = data[NVME_NS_FLBAS];
    size_t index = (flbas & 0x0fU) | (flbas & 0x60U) >> 1;
    const uint8_t *format = data + NVME_NS_LBAF + index * FORMAT_BYTES;
    uint64_t blocks = get_le64(data + NVME_NS_NSZE);
    unsigned shift = format[FORMAT_SHIFT];
    if (!blocks)
        return fail_for_missing_namespace(error);
    if (get_le16(format))
        return fail(error, EPROTONOSUPPORT,
                    "the namespace has %u bytes of metadata with each block, which this client "
                    "cannot move: format it without metadata",
                    get_le16(format));
    if (shift < BLOCK_SHIFT_MIN || shift > BLOCK_SHIFT_MAX ||
        blocks > (uint64_t)INT64_MAX >> shift ||
        probe->association->transfer_bytes_max >> shift == 0)
        return fail(error, EPROTO, "the disk reports an impossible size or block size");
    probe->block_shift = shift;
    facts->block_bytes = 1U << shift;
    facts->size_bytes = blocks << shift;
    facts->transfer_bytes_max = probe->association->transfer_bytes_max >> shift << shift;
    return true;
}

static void name_by_eui(struct backend_facts *facts, const uint8_t *id, size_t id_bytes) {
    if (!is_all_zero(id, id_bytes))
        (void)snprintf(facts->identity, sizeof facts->identity, "eui.%s",
                       hexadecimal_text(id, id_bytes).text);
}

/* The origin and the NAA are spelled as they are for SCSI, so that they compare with a LUN's. */
static void parse_origin(struct backend_facts *facts, const uint8_t *data) {
    const uint8_t *naa = data + NVME_NS_ORIGIN_NAA;
    if (memcmp(data + NVME_NS_ORIGIN_MARK, NVME_ORIGIN_MARK, strlen(NVME_ORIGIN_MARK)) != 0)
        return;
    (void)snprintf(facts->origin, sizeof facts->origin, SCSI_ORIGIN_MARK "%08x%08x",
                   get_le32(data + NVME_NS_ORIGIN_SERVER), get_le32(data + NVME_NS_ORIGIN_PATH));
    if (*naa)
        (void)snprintf(facts->lun_identity, sizeof facts->lun_identity, "naa.%.32s",
                       hexadecimal_text(naa, *naa >> 4 == NAA_IEEE_EXTENDED ? 16 : 8).text);
}

static void describe_controller(struct nvme_probe *probe) {
    struct driver_description *description = &probe->description;
    struct backend_facts *facts = &description->facts;
    const uint8_t *identity = probe->association->identity;
    uint16_t commands = get_le16(identity + NVME_CTRL_ONCS);
    backend_copy_field(facts->serial, sizeof facts->serial, identity + NVME_CTRL_SN,
                       NVME_SERIAL_CHARACTERS);
    backend_copy_field(facts->product, sizeof facts->product, identity + NVME_CTRL_MN,
                       NVME_MODEL_CHARACTERS);
    backend_copy_field(facts->revision, sizeof facts->revision, identity + NVME_CTRL_FR,
                       NVME_FIRMWARE_CHARACTERS);
    facts->can_discard = commands & NVME_ONCS_DATASET_MANAGEMENT;
    if (commands & NVME_ONCS_WRITE_ZEROES)
        description->zero_blocks_max = (uint32_t)min64(
            nvme_association_limit_bytes(probe->association, identity[NVME_CTRL_MDTS]) >>
                probe->block_shift,
            NVME_IO_BLOCKS_MAX);
    /* The name of a namespace that has no identifier. */
    if (*facts->serial)
        (void)snprintf(facts->identity, sizeof facts->identity, "nvme.%.20s-%.40s-%u",
                       facts->serial, facts->product, probe->nsid);
}

static bool parse_namespace(struct nvme_probe *probe, const uint8_t *data, struct error *error) {
    struct driver_description *description = &probe->description;
    struct backend_facts *facts = &description->facts;
    if (!parse_format(probe, data, error))
        return false;
    describe_controller(probe);
    name_by_eui(facts, data + NVME_NS_EUI64, EUI64_BYTES);
    name_by_eui(facts, data + NVME_NS_NGUID, NGUID_BYTES);
    parse_origin(facts, data);
    facts->read_only = data[NVME_NS_NSATTR] & NVME_NSATTR_WRITE_PROTECTED;
    description->has_zero_deallocate =
        description->zero_blocks_max && data[NVME_NS_DLFEAT] & NVME_DLFEAT_WRITE_ZEROES &&
        (data[NVME_NS_DLFEAT] & DLFEAT_READ_MASK) == NVME_DLFEAT_READS_ZEROS;
    probe->ana_group = get_le32(data + NVME_NS_ANAGRPID);
    return true;
}

static bool ask_descriptors(struct nvme_probe *probe) {
    nvme_request_identify(&probe->request, NVME_IDENTIFY_DESCRIPTORS, probe->nsid, probe->data);
    return true;
}

/* As in Linux, a UUID comes before an NGUID, and that before an EUI-64. */
static bool parse_descriptors(struct nvme_probe *probe, const uint8_t *data,
                              UNUSED struct error *error) {
    struct backend_facts *facts = &probe->description.facts;
    for (size_t at = 0;
         at + NVME_DESCRIPTOR_HEADER_BYTES + UUID_BYTES <= NVME_IDENTIFY_BYTES && data[at + 1];
         at += NVME_DESCRIPTOR_HEADER_BYTES + (size_t)data[at + 1]) {
        const uint8_t *id = data + at + NVME_DESCRIPTOR_HEADER_BYTES;
        if (data[at] != NVME_ID_UUID || data[at + 1] != UUID_BYTES || is_all_zero(id, UUID_BYTES))
            continue;
        struct hexadecimal_text digits = hexadecimal_text(id, UUID_BYTES);
        (void)snprintf(facts->identity, sizeof facts->identity, "uuid.%.8s-%.4s-%.4s-%.4s-%.12s",
                       digits.text, digits.text + 8, digits.text + 12, digits.text + 16,
                       digits.text + 20);
    }
    return true;
}

static bool ask_limits(struct nvme_probe *probe) {
    nvme_request_identify(&probe->request, NVME_IDENTIFY_SET_CONTROLLER, 0, probe->data);
    return true;
}

static bool parse_limits(struct nvme_probe *probe, const uint8_t *data,
                         UNUSED struct error *error) {
    struct driver_description *description = &probe->description;
    uint64_t zero_blocks =
        nvme_association_limit_bytes(probe->association, data[LIMITS_WZSL]) >> probe->block_shift;
    if (description->zero_blocks_max && data[LIMITS_WZSL] && zero_blocks)
        description->zero_blocks_max = (uint32_t)min64(zero_blocks, NVME_IO_BLOCKS_MAX);
    const uint64_t discard_limits[] = {get_le32(data + LIMITS_DMRSL), get_le64(data + LIMITS_DMSL)};
    for (size_t i = 0; i < array_length(discard_limits); i++)
        if (discard_limits[i] && discard_limits[i] < description->discard_blocks_max)
            description->discard_blocks_max = (uint32_t)discard_limits[i];
    return true;
}

/* ---- The path ---- */

/* Linux's target takes no offset into this log, so it is read in one piece. */
static bool ask_ana_states(struct nvme_probe *probe) {
    const uint8_t *identity = probe->association->identity;
    uint64_t log_bytes = NVME_ANA_HEADER_BYTES +
                         (uint64_t)get_le32(identity + NVME_CTRL_NANAGRPID) * NVME_ANA_GROUP_BYTES;
    uint32_t room_bytes = min32(sizeof probe->data, probe->association->transfer_bytes_max);
    nvme_request_log(&probe->request, NVME_LOG_ANA, 0, probe->data,
                     (uint32_t)min64(log_bytes, room_bytes));
    probe->request.entry[NVME_LOG_FLAGS] = NVME_LOG_GROUPS_ONLY;
    return identity[NVME_CTRL_CMIC] & NVME_CMIC_ANA;
}

/* 0 if the log does not list the namespace's group. */
static uint8_t find_ana_state(const struct nvme_probe *probe, const uint8_t *data) {
    uint64_t at = NVME_ANA_HEADER_BYTES;
    for (unsigned left = get_le16(data + NVME_ANA_GROUP_COUNT);
         left && at + NVME_ANA_GROUP_BYTES <= probe->request.data_bytes; left--) {
        const uint8_t *group = data + at;
        if (get_le32(group + NVME_ANA_GROUP_ID) == probe->ana_group)
            return group[NVME_ANA_STATE] & 0x0f;
        at += NVME_ANA_GROUP_BYTES + (uint64_t)get_le32(group + NVME_ANA_NSID_COUNT) * 4;
    }
    return 0;
}

static enum path_access access_in(uint8_t ana_state) {
    switch (ana_state) {
    case NVME_ANA_STATE_NON_OPTIMIZED:
        return PATH_NON_OPTIMIZED;
    case NVME_ANA_STATE_CHANGE:
        return PATH_CHANGING;
    case NVME_ANA_STATE_INACCESSIBLE:
    case NVME_ANA_STATE_PERSISTENT_LOSS:
        return PATH_INACCESSIBLE;
    default:
        return PATH_OPTIMIZED;
    }
}

static bool awaits_access(const struct nvme_probe *probe) {
    return loop_now_ns(probe->loop) < probe->wait_until_ns;
}

static bool parse_ana_states(struct nvme_probe *probe, const uint8_t *data, struct error *error) {
    uint8_t state = find_ana_state(probe, data);
    bool may_return = state == NVME_ANA_STATE_INACCESSIBLE || state == NVME_ANA_STATE_CHANGE;
    if (may_return && awaits_access(probe))
        return fail(error, EBUSY, "the path is inaccessible");
    probe->description.facts.access = access_in(state);
    return true;
}

/* ---- The steps ---- */

static const struct namespace_step {
    bool (*prepare)(struct nvme_probe *probe); /* false to skip it */
    bool (*parse)(struct nvme_probe *probe, const uint8_t *data, struct error *error);
    bool is_required; /* otherwise a controller may lack the command */
} steps[] = {
    {ask_namespace, parse_namespace, true},
    {ask_descriptors, parse_descriptors, false},
    {ask_limits, parse_limits, false},
    {ask_ana_states, parse_ana_states, false},
};

static void conclude(struct nvme_probe *probe, const struct error *error) {
    probe->association = NULL;
    probe->done(probe, error);
}

static void send_step(struct nvme_probe *probe) {
    while (probe->step < array_length(steps) && !steps[probe->step].prepare(probe))
        probe->step++;
    if (probe->step < array_length(steps))
        nvme_host_queue_submit(probe->association->admin, &probe->request);
    else
        conclude(probe, NULL);
}

static void start_over(struct nvme_probe *probe) {
    probe->description = (struct driver_description){
        .facts.serial_is_shared = true,
        .origin_server_bytes = SCSI_ORIGIN_BYTES - SCSI_ORIGIN_PART_BYTES,
        .honours_fua = true,
        .discard_blocks_max = UINT32_MAX,
    };
    probe->is_outdated = false;
    probe->step = 0;
    send_step(probe);
}

static void pause_over(struct timer *timer) {
    start_over(container_of(timer, struct nvme_probe, pause));
}

static bool accept_answer(struct nvme_probe *probe, struct error *error) {
    const struct namespace_step *step = &steps[probe->step];
    if (nvme_request_status(&probe->request) == NVME_SUCCESS)
        return step->parse(probe, probe->data, error);
    enum driver_status status =
        nvme_status_classify(&probe->request, nvme_probe_found_penstock(probe), error).status;
    /* Penstock cannot describe a disk that has not been online since it started. */
    if (status == DRIVER_BUSY ||
        (nvme_request_status(&probe->request) == NVME_ANA_INACCESSIBLE && awaits_access(probe)))
        error->code = EBUSY;
    if (error->code == ENXIO && step->is_required)
        return fail_for_missing_namespace(error);
    return !step->is_required && (status == DRIVER_UNSUPPORTED || status == DRIVER_FAILED);
}

static void answered(struct nvme_request *request) {
    struct nvme_probe *probe = container_of(request, struct nvme_probe, request);
    struct error error;
    if (probe->is_outdated) {
        start_over(probe);
    } else if (accept_answer(probe, &error)) {
        probe->step++;
        send_step(probe);
    } else if (error.code == EBUSY) {
        timer_start(probe->loop, &probe->pause, PAUSE_NS);
    } else {
        conclude(probe, &error);
    }
}

void nvme_probe_start(struct nvme_probe *probe, struct nvme_association *association, uint32_t nsid,
                      uint64_t access_wait_ns) {
    probe->association = association;
    probe->nsid = nsid;
    probe->wait_until_ns = loop_now_ns(probe->loop) + access_wait_ns;
    probe->pause.expired = pause_over;
    probe->request.answered = answered;
    start_over(probe);
}

void nvme_probe_stop(struct nvme_probe *probe) {
    probe->association = NULL;
    timer_cancel(probe->loop, &probe->pause);
}
