/* Identify: what a controller and its namespaces tell a host about themselves. */
#include "base/text.h"
#include "block/io/compare.h"
#include "nvme/target/admin/admin.h"
#include "nvme/target/reservations.h"
#include "nvme/target/unique_ids.h"

#include "base/hash/digest.h"

enum { TRANSFER_PAGES_SHIFT = 10, REPLY_PAGES_SHIFT = 8 }; /* 4 MiB, and NVME_REPLY_BYTES_MAX */

/* ---- The controller ---- */

/* The default depends on the name alone, so every server of a subsystem has the same. */
static void put_serial(uint8_t *field, const struct nvme_queue *queue, const char *serial) {
    if (serial) {
        nvme_put_padded(field, NVME_SERIAL_CHARACTERS, serial);
        return;
    }
    const char *name = queue->controller->subsystem_name;
    uint8_t digest[SHA256_BYTES];
    sha256_digest(digest, name, strlen(name));
    nvme_put_padded(field, NVME_SERIAL_CHARACTERS, hexadecimal_text(digest, sizeof digest).text);
}

static void describe_any_controller(const struct nvme_queue *queue, uint8_t *data) {
    enum { READ_ONLY_SLOT = 0x03, LOG_OFFSETS = 0x04, KEEP_ALIVE_UNIT_100_MS = 1 };
    const struct nvme_controller *controller = queue->controller;
    struct nvme_subsystem subsystem = nvme_subsystem_of(queue);
    put_serial(data + NVME_CTRL_SN, queue, subsystem.serial);
    nvme_put_padded(data + NVME_CTRL_MN, NVME_MODEL_CHARACTERS, subsystem.model);
    nvme_put_padded(data + NVME_CTRL_FR, NVME_FIRMWARE_CHARACTERS, subsystem.firmware);
    put_le16(data + NVME_CTRL_IEEE, (uint16_t)subsystem.ieee_oui);
    data[NVME_CTRL_IEEE + 2] = (uint8_t)(subsystem.ieee_oui >> 16);
    put_le16(data + NVME_CTRL_CNTLID, controller->id);
    put_le32(data + NVME_CTRL_VER, NVME_VERSION);
    put_le32(data + NVME_CTRL_OAES, nvme_supported_events(queue));
    data[NVME_CTRL_AERL] = NVME_EVENT_REQUESTS_MAX - 1;
    data[NVME_CTRL_FRMW] = READ_ONLY_SLOT;
    data[NVME_CTRL_LPA] = LOG_OFFSETS;
    put_le16(data + NVME_CTRL_KAS, KEEP_ALIVE_UNIT_100_MS);
    put_le16(data + NVME_CTRL_MAXCMD, controller->plan.entries);
    put_le32(data + NVME_CTRL_SGLS, queue->mover->sgl_support);
    memcpy(data + NVME_CTRL_SUBNQN, controller->subsystem_name, strlen(controller->subsystem_name));
}

static void describe_io_controller(const struct nvme_queue *queue, uint8_t *data) {
    enum {
        WIDE_HOST_IDS = 0x01,
        RETRY_DELAY_100_MS = 10,
        EFFECTS_LOG = 0x02,
        TRANSITION_SECONDS = 60,
        ANA_STATES = 0x17, /* all but persistent loss */
        FUSED_COMPARE_AND_WRITE = 0x01,
        CACHE_WITHOUT_FLUSH_OF_ALL = 0x05,
    };
    data[NVME_CTRL_CMIC] = NVME_CMIC_MANY_PORTS | NVME_CMIC_MANY_CONTROLLERS | NVME_CMIC_ANA;
    put_le32(data + NVME_CTRL_CTRATT, WIDE_HOST_IDS);
    put_le16(data + NVME_CTRL_CRDT1, RETRY_DELAY_100_MS);
    data[NVME_CTRL_LPA] |= EFFECTS_LOG;
    data[NVME_CTRL_ANATT] = TRANSITION_SECONDS;
    data[NVME_CTRL_ANACAP] = ANA_STATES;
    put_le32(data + NVME_CTRL_ANAGRPMAX, NVME_NSID_MAX);
    put_le32(data + NVME_CTRL_NANAGRPID, NVME_NAMESPACES_MAX);
    data[NVME_CTRL_SQES] = 0x66;
    data[NVME_CTRL_CQES] = 0x44;
    put_le32(data + NVME_CTRL_NN, NVME_NSID_MAX);
    put_le32(data + NVME_CTRL_MNAN, NVME_NAMESPACES_MAX);
    put_le16(data + NVME_CTRL_ONCS, NVME_ONCS_COMPARE | NVME_ONCS_DATASET_MANAGEMENT |
                                        NVME_ONCS_WRITE_ZEROES | NVME_ONCS_RESERVATIONS);
    put_le16(data + NVME_CTRL_FUSES, FUSED_COMPARE_AND_WRITE);
    data[NVME_CTRL_VWC] = CACHE_WITHOUT_FLUSH_OF_ALL;
    put_le32(data + NVME_CTRL_IOCCSZ,
             (NVME_ENTRY_BYTES + queue->controller->plan.capsule_bytes) / 16);
    put_le32(data + NVME_CTRL_IORCSZ, NVME_COMPLETION_BYTES / 16);
    data[NVME_CTRL_MSDBD] = 1;
}

static void describe_controller(const struct nvme_queue *queue, uint8_t *data) {
    enum { IO_CONTROLLER = 1, DISCOVERY_CONTROLLER = 2 };
    describe_any_controller(queue, data);
    data[NVME_CTRL_CNTRLTYPE] = queue->is_discovery ? DISCOVERY_CONTROLLER : IO_CONTROLLER;
    data[NVME_CTRL_MDTS] = queue->is_discovery ? REPLY_PAGES_SHIFT : TRANSFER_PAGES_SHIFT;
    if (!queue->is_discovery)
        describe_io_controller(queue, data);
}

/* A host that stays within these finishes each command well inside its timeout. Longer ones are
 * served too. */
static void describe_limits(uint8_t *data) {
    enum { WZSL = 1, DMRL = 3, DMRSL = 4, DMSL = 8, DISCARD_BLOCKS = 1 << 21 };
    data[WZSL] = 13; /* 32 MiB, which is NVME_IO_BLOCKS_MAX of the smallest blocks */
    data[DMRL] = UINT8_MAX;
    put_le32(data + DMRSL, DISCARD_BLOCKS);
    put_le64(data + DMSL, DISCARD_BLOCKS);
}

/* ---- Namespaces ---- */

static uint8_t *put_descriptor(uint8_t *at, enum nvme_descriptor_type type, const uint8_t *id,
                               uint8_t id_bytes) {
    if (is_all_zero(id, id_bytes))
        return at;
    at[0] = (uint8_t)type;
    at[1] = id_bytes;
    return mempcpy(at + NVME_DESCRIPTOR_HEADER_BYTES, id, id_bytes);
}

static void list_descriptors(const struct path *path, uint8_t *data) {
    const struct disk_identity *identity = &path->disk->identity;
    struct disk_unique_ids ids = nvme_unique_ids(&identity->unique_ids, identity->naa);
    data = put_descriptor(data, NVME_ID_UUID, ids.uuid, sizeof ids.uuid);
    data = put_descriptor(data, NVME_ID_NGUID, ids.nguid, sizeof ids.nguid);
    put_descriptor(data, NVME_ID_EUI64, ids.eui64, sizeof ids.eui64);
}

/* As NVMe counts blocks: one less, in two bytes. */
static void put_blocks(uint8_t *field, const struct medium *medium, uint64_t length_bytes) {
    uint64_t block_count = max64(length_bytes >> medium->block_shift, 1);
    put_le16(field, (uint16_t)(min64(block_count, NVME_IO_BLOCKS_MAX) - 1));
}

/* Linux takes the physical block size from the atomic size and the preferred one together. */
static void describe_geometry(const struct path *path, uint8_t *data) {
    const struct medium *medium = &path->medium;
    uint32_t physical_bytes = medium->physical_block_bytes;
    uint32_t atomic_bytes = min32(physical_bytes, PAGE_BYTES);
    if (!medium->has_atomic_pages || medium->layout.alignment_bytes % atomic_bytes)
        atomic_bytes = path_block_bytes(path);
    data[NVME_NS_NSFEAT] = NVME_NSFEAT_ATOMICS | NVME_NSFEAT_PREFERENCES;
    put_blocks(data + NVME_NS_NAWUN, medium, atomic_bytes);
    put_blocks(data + NVME_NS_NAWUPF, medium, atomic_bytes);
    put_blocks(data + NVME_NS_NABSN, medium, atomic_bytes);
    put_blocks(data + NVME_NS_NABSPF, medium, atomic_bytes);
    put_le16(data + NVME_NS_NACWU, (uint16_t)(max32(compare_blocks_max(path), 1) - 1));
    put_blocks(data + NVME_NS_NPWG, medium, physical_bytes);
    put_blocks(data + NVME_NS_NPWA, medium, physical_bytes);
    put_blocks(data + NVME_NS_NPDG, medium, medium->layout.discard_unit_bytes);
    put_blocks(data + NVME_NS_NPDA, medium, medium->layout.discard_unit_bytes);
    data[NVME_NS_LBAF + 2] = medium->block_shift;
}

static void describe_namespace(const struct path *path, uint32_t nsid, uint8_t *data) {
    enum { SHARED = 0x01 };
    const struct medium *medium = &path->medium;
    const struct disk_identity *identity = &path->disk->identity;
    struct disk_unique_ids ids = nvme_unique_ids(&identity->unique_ids, identity->naa);
    put_le64(data + NVME_NS_NSZE, medium->block_count);
    put_le64(data + NVME_NS_NCAP, medium->block_count);
    put_le64(data + NVME_NS_NUSE, medium->block_count);
    describe_geometry(path, data);
    data[NVME_NS_NMIC] = SHARED;
    data[NVME_NS_RESCAP] = nvme_reservation_capabilities(path);
    if (medium->is_thin && !medium->layout.discard_is_a_hint)
        data[NVME_NS_DLFEAT] = NVME_DLFEAT_READS_ZEROS | NVME_DLFEAT_WRITE_ZEROES;
    put_le32(data + NVME_NS_ANAGRPID, nsid);
    if (path->conditions & (STOP_READ_ONLY | STOP_SOFTWARE_PROTECTED))
        data[NVME_NS_NSATTR] = NVME_NSATTR_WRITE_PROTECTED;
    memcpy(data + NVME_NS_NGUID, ids.nguid, sizeof ids.nguid);
    memcpy(data + NVME_NS_EUI64, ids.eui64, sizeof ids.eui64);
    memcpy(data + NVME_NS_ORIGIN_MARK, NVME_ORIGIN_MARK, sizeof NVME_ORIGIN_MARK - 1);
    put_le32(data + NVME_NS_ORIGIN_SERVER, identity->origin.server_digest);
    put_le32(data + NVME_NS_ORIGIN_PATH, identity->origin.path_digest ^ medium->file_digest);
    memcpy(data + NVME_NS_ORIGIN_NAA, identity->naa, sizeof identity->naa);
}

/* A disk that has never been online has no size yet. Linux would remove a namespace that has none,
 * whereas after a path's error it keeps what it knew. */
static bool identify_namespace(struct nvme_command *command, uint8_t kind, uint8_t *data) {
    uint32_t nsid = nvme_dword(command, NVME_NSID);
    const struct path *path = nvme_namespace_path(command->queue, nsid);
    if (!nsid || nsid > NVME_NSID_MAX || (!path && kind == NVME_IDENTIFY_DESCRIPTORS))
        return nvme_refuse(command, NVME_INVALID_NAMESPACE);
    if (!path || kind == NVME_IDENTIFY_SET_NAMESPACE)
        return true;
    if (!path->medium.serial || !path->disk->identity.is_known)
        command->status = NVME_ANA_INACCESSIBLE;
    else if (kind == NVME_IDENTIFY_NAMESPACE)
        describe_namespace(path, nsid, data);
    else
        list_descriptors(path, data);
    return true;
}

static bool list_namespaces(struct nvme_command *command, uint8_t *data) {
    const struct disk_map *map = &command->queue->session->map;
    uint32_t after_nsid = nvme_dword(command, NVME_NSID);
    if (after_nsid >= NVME_ALL_NAMESPACES - 1)
        return nvme_refuse(command, NVME_INVALID_NAMESPACE);
    for (size_t i = 0, offset_bytes = 0; i < map->count && offset_bytes < NVME_IDENTIFY_BYTES;
         i++) {
        if (map->entries[i].number > after_nsid) {
            put_le32(data + offset_bytes, map->entries[i].number);
            offset_bytes += sizeof(uint32_t);
        }
    }
    return true;
}

bool nvme_serve_identify(struct nvme_command *command, uint8_t *data) {
    enum { COMMAND_SET = NVME_DWORD_11 + 3 };
    uint8_t kind = command->entry[NVME_DWORD_10];
    bool names_set = kind == NVME_IDENTIFY_SET_NAMESPACE || kind == NVME_IDENTIFY_SET_CONTROLLER;
    if (command->data_bytes != NVME_IDENTIFY_BYTES)
        return nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
    if ((command->queue->is_discovery && kind != NVME_IDENTIFY_CONTROLLER) ||
        (names_set && command->entry[COMMAND_SET]))
        return nvme_refuse(command, NVME_INVALID_FIELD);
    switch (kind) {
    case NVME_IDENTIFY_CONTROLLER:
        describe_controller(command->queue, data);
        return true;
    case NVME_IDENTIFY_SET_CONTROLLER:
        describe_limits(data);
        return true;
    case NVME_IDENTIFY_NAMESPACE_LIST:
        return list_namespaces(command, data);
    case NVME_IDENTIFY_NAMESPACE:
    case NVME_IDENTIFY_SET_NAMESPACE:
    case NVME_IDENTIFY_DESCRIPTORS:
        return identify_namespace(command, kind, data);
    default:
        return nvme_refuse(command, NVME_INVALID_FIELD);
    }
}
