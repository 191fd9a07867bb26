/* Get Log Page. Each page's writer puts what the host has asked for, and returns the page's length.
 * What lies beyond a page reads as zeros. */
#include "nvme/target/admin/admin.h"

typedef uint64_t log_writer(struct nvme_command *command, const struct nvme_page *page);

static void put_number(const struct nvme_page *page, uint64_t offset_bytes, uint64_t value,
                       size_t field_bytes) {
    uint8_t field[sizeof value];
    put_le64(field, value);
    nvme_page_put(page, offset_bytes, field, field_bytes);
}

static bool retains_event(const struct nvme_command *command) {
    return command->entry[NVME_LOG_FLAGS] & NVME_LOG_RETAIN_EVENT;
}

static void clear_event(struct nvme_command *command, enum nvme_event event) {
    if (!retains_event(command))
        nvme_event_clear(command->queue, event);
}

/* No completion ever says that this log has more to tell, so its one entry stays unused. */
static uint64_t write_errors(UNUSED struct nvme_command *command,
                             UNUSED const struct nvme_page *page) {
    return 64;
}

/* The counts are this controller's. A data unit is a thousand blocks of 512 bytes, rounded up. */
static uint64_t write_health(struct nvme_command *command, const struct nvme_page *page) {
    enum { SPARE = 3, UNITS_READ = 32, UNITS_WRITTEN = 48, READS = 64, WRITES = 80, ERRORS = 160 };
    enum { UNIT_BYTES = 512000 };
    struct nvme_traffic traffic = {0};
    nvme_controller_sum_traffic(command->queue, &traffic);
    put_number(page, SPARE, 100, 1);
    put_number(page, UNITS_READ, (traffic.read_bytes + UNIT_BYTES - 1) / UNIT_BYTES, 8);
    put_number(page, UNITS_WRITTEN, (traffic.written_bytes + UNIT_BYTES - 1) / UNIT_BYTES, 8);
    put_number(page, READS, traffic.reads, 8);
    put_number(page, WRITES, traffic.writes, 8);
    put_number(page, ERRORS, traffic.media_errors, 8);
    return 512;
}

static uint64_t write_firmware(struct nvme_command *command, const struct nvme_page *page) {
    uint8_t slots[8 + NVME_FIRMWARE_CHARACTERS] = {1}; /* the first is the active one */
    nvme_put_padded(slots + 8, NVME_FIRMWARE_CHARACTERS,
                    nvme_subsystem_of(command->queue).firmware);
    nvme_page_put(page, 0, slots, sizeof slots);
    return 512;
}

static uint64_t write_changed_namespaces(struct nvme_command *command,
                                         const struct nvme_page *page) {
    struct nvme_admin *admin = nvme_admin_of(command->queue);
    if (admin->changed_count > NVME_NAMESPACES_MAX)
        put_number(page, 0, NVME_ALL_NAMESPACES, 4);
    else
        for (size_t i = 0; i < admin->changed_count; i++)
            put_number(page, 4 * i, admin->changed_nsids[i], 4);
    if (!retains_event(command))
        admin->changed_count = 0;
    clear_event(command, ON_NAMESPACES);
    return 4096;
}

static uint64_t write_effects(UNUSED struct nvme_command *command, const struct nvme_page *page) {
    static const uint8_t admin_opcodes[] = {
        NVME_GET_LOG_PAGE, NVME_IDENTIFY,      NVME_ABORT,      NVME_SET_FEATURES,
        NVME_GET_FEATURES, NVME_EVENT_REQUEST, NVME_KEEP_ALIVE, NVME_END_CONTROLLER,
    };
    for (size_t i = 0; i < array_length(admin_opcodes); i++)
        put_number(page, UINT64_C(4) * admin_opcodes[i], 1, 4);
    for (uint64_t opcode = 0; opcode <= UINT8_MAX; opcode++)
        put_number(page, 1024 + 4 * opcode, nvme_io_effects((uint8_t)opcode), 4);
    return 4096;
}

static uint64_t write_ana(struct nvme_command *command, const struct nvme_page *page) {
    const struct nvme_admin *admin = nvme_admin_of(command->queue);
    uint64_t nsid_count = command->entry[NVME_LOG_FLAGS] & NVME_LOG_GROUPS_ONLY ? 0 : 1;
    uint64_t at = NVME_ANA_HEADER_BYTES;
    put_number(page, 0, admin->ana_change_count, 8);
    put_number(page, NVME_ANA_GROUP_COUNT, admin->namespace_count, 2);
    for (size_t i = 0; i < admin->namespace_count; i++) {
        const struct nvme_namespace *record = &admin->namespaces[i];
        put_number(page, at + NVME_ANA_GROUP_ID, record->nsid, 4);
        put_number(page, at + NVME_ANA_NSID_COUNT, nsid_count, 4);
        put_number(page, at + NVME_ANA_CHANGE_COUNT, record->ana_change_count, 8);
        put_number(page, at + NVME_ANA_STATE, record->ana_state, 1);
        put_number(page, at + NVME_ANA_GROUP_BYTES, record->nsid, 4 * nsid_count);
        at += NVME_ANA_GROUP_BYTES + 4 * nsid_count;
    }
    clear_event(command, ON_ANA);
    command->queue->controller->has_read_ana_log = true;
    return NVME_ANA_HEADER_BYTES + (NVME_ANA_GROUP_BYTES + 4) * NVME_NAMESPACES_MAX;
}

/* Each reading takes the oldest notice. */
static uint64_t write_reservation_notice(struct nvme_command *command,
                                         const struct nvme_page *page) {
    enum { KIND = 8, OTHERS = 9, NSID = 12 };
    struct nvme_admin *admin = nvme_admin_of(command->queue);
    if (admin->unread_notice_count) {
        size_t other_count = --admin->unread_notice_count;
        put_number(page, 0, admin->notices[0].number, 8);
        put_number(page, KIND, admin->notices[0].kind, 1);
        put_number(page, OTHERS, other_count, 1);
        put_number(page, NSID, admin->notices[0].nsid, 4);
        memmove(admin->notices, admin->notices + 1, other_count * sizeof admin->notices[0]);
    }
    clear_event(command, ON_RESERVATION);
    return 64;
}

/* libnvme 1.3 asks by mistake to retain the event whenever the log is longer than 4 KiB, and would
 * never hear of a second change. So any read clears it. */
static uint64_t write_discovery(struct nvme_command *command, const struct nvme_page *page) {
    nvme_event_clear(command->queue, ON_DISCOVERY);
    return nvme_write_discovery_log(command->queue, page);
}

static log_writer write_supported;

static log_writer *writer_of(const struct nvme_queue *queue, unsigned id) {
    static log_writer *const writers[] = {
        [NVME_LOG_SUPPORTED] = write_supported,
        [NVME_LOG_ERRORS] = write_errors,
        [NVME_LOG_HEALTH] = write_health,
        [NVME_LOG_FIRMWARE] = write_firmware,
        [NVME_LOG_CHANGED_NAMESPACES] = write_changed_namespaces,
        [NVME_LOG_EFFECTS] = write_effects,
        [NVME_LOG_ANA] = write_ana,
        [NVME_LOG_RESERVATION] = write_reservation_notice,
    };
    if (queue->is_discovery && id != NVME_LOG_SUPPORTED)
        return id == NVME_LOG_DISCOVERY ? write_discovery : NULL;
    return id < array_length(writers) ? writers[id] : NULL;
}

static uint64_t write_supported(struct nvme_command *command, const struct nvme_page *page) {
    for (unsigned id = 0; id <= UINT8_MAX; id++)
        put_number(page, UINT64_C(4) * id, writer_of(command->queue, id) != NULL, 4);
    return 1024;
}

bool nvme_serve_log(struct nvme_command *command, uint8_t *data) {
    struct nvme_page page = {.bytes = data,
                             .offset_bytes = get_le64(command->entry + NVME_LOG_OFFSET),
                             .length_bytes =
                                 4 * (nvme_dword(command, NVME_LOG_DWORDS) + UINT64_C(1))};
    log_writer *write = writer_of(command->queue, command->entry[NVME_LOG_ID]);
    if (!write)
        return nvme_refuse(command, NVME_INVALID_LOG_PAGE);
    if (page.length_bytes != command->data_bytes)
        return nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
    if (page.offset_bytes % 4 || page.offset_bytes > UINT32_MAX ||
        page.offset_bytes > write(command, &page))
        return nvme_refuse(command, NVME_INVALID_FIELD);
    return true;
}
