/* Get Features and Set Features. No feature can be saved. */
#include "nvme/target/admin/admin.h"

enum { HOST_BEHAVIOR_BYTES = 512, NOTICE_KINDS = 0x0e };

static uint8_t feature_of(const struct nvme_command *command) {
    return command->entry[NVME_DWORD_10];
}

static uint32_t data_bytes_of(uint8_t feature) {
    if (feature == NVME_FEATURE_HOST_BEHAVIOR)
        return HOST_BEHAVIOR_BYTES;
    return feature == NVME_FEATURE_HOST_ID ? NVME_HOST_ID_BYTES : 0;
}

/* Sets a status, and returns false, unless the controller may have this feature. nvme-cli gives
 * Get Features a buffer for features that have no data. */
static bool check(struct nvme_command *command) {
    uint8_t feature = feature_of(command);
    if (command->queue->is_discovery && feature != NVME_FEATURE_EVENTS &&
        feature != NVME_FEATURE_KEEP_ALIVE)
        return !nvme_refuse(command, NVME_INVALID_FIELD);
    if (command->data_bytes < data_bytes_of(feature) ||
        (command->data_bytes && feature == NVME_FEATURE_RESERVATION_PERSISTENCE))
        return !nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
    return true;
}

/* The features that every controller must have, but that mean nothing here. */
static bool is_fixed(uint8_t feature) {
    return feature == NVME_FEATURE_ARBITRATION || feature == NVME_FEATURE_POWER ||
           feature == NVME_FEATURE_TEMPERATURE || feature == NVME_FEATURE_ERROR_RECOVERY ||
           feature == NVME_FEATURE_WRITE_ATOMICITY;
}

static uint32_t queue_counts(uint16_t count) {
    return (count - 1U) * 0x10001;
}

/* It is part of the disk's state, so it goes to the block layer. */
static bool start_persistence_task(struct nvme_command *command) {
    nvme_task_start(command, NULL);
    return false;
}

/* ---- Getting ---- */

static bool get_reservation_mask(struct nvme_command *command) {
    const struct nvme_namespace *record =
        nvme_namespace_find(command->queue, nvme_dword(command, NVME_NSID));
    if (!record)
        return nvme_refuse(command, NVME_INVALID_NAMESPACE);
    command->result = record->masked_notices;
    return true;
}

bool nvme_serve_get_features(struct nvme_command *command, uint8_t *data) {
    enum { SELECT_MASK = 0x07, WIDE_HOST_ID = 0x01, NO_BURST_LIMIT = 0x07 };
    const struct nvme_controller *controller = command->queue->controller;
    if (command->entry[NVME_DWORD_10 + 1] & SELECT_MASK)
        return nvme_refuse(command, NVME_INVALID_FIELD);
    if (!check(command))
        return true;
    switch (feature_of(command)) {
    case NVME_FEATURE_ARBITRATION:
        command->result = NO_BURST_LIMIT;
        return true;
    case NVME_FEATURE_WRITE_CACHE:
        command->result = !controller->is_cache_disabled;
        return true;
    case NVME_FEATURE_QUEUE_COUNT:
        command->result = queue_counts(controller->granted_queue_count);
        return true;
    case NVME_FEATURE_EVENTS:
        command->result = controller->admin.enabled_events;
        return true;
    case NVME_FEATURE_KEEP_ALIVE:
        command->result = controller->admin.keep_alive_ms;
        return true;
    case NVME_FEATURE_HOST_BEHAVIOR:
        data[0] = controller->takes_retry_delays;
        return true;
    case NVME_FEATURE_HOST_ID:
        memcpy(data, controller->host_id, NVME_HOST_ID_BYTES);
        return command->entry[NVME_DWORD_11] & WIDE_HOST_ID ||
               nvme_refuse(command, NVME_INVALID_FIELD);
    case NVME_FEATURE_RESERVATION_MASK:
        return get_reservation_mask(command);
    case NVME_FEATURE_RESERVATION_PERSISTENCE:
        return start_persistence_task(command);
    default:
        return is_fixed(feature_of(command)) || nvme_refuse(command, NVME_INVALID_FIELD);
    }
}

/* ---- Setting ---- */

static bool set_queue_count(struct nvme_command *command, uint32_t value) {
    uint32_t submission_count = (value & 0xffff) + 1, completion_count = (value >> 16) + 1;
    if (max32(submission_count, completion_count) > UINT16_MAX)
        return nvme_refuse(command, NVME_INVALID_FIELD);
    uint16_t count =
        nvme_controller_grant_queues(command->queue, max32(submission_count, completion_count));
    if (!count)
        return nvme_refuse(command, NVME_SEQUENCE_ERROR);
    command->result = queue_counts(count);
    return true;
}

static bool set_reservation_mask(struct nvme_command *command, uint32_t value) {
    struct nvme_admin *admin = nvme_admin_of(command->queue);
    uint32_t nsid = nvme_dword(command, NVME_NSID);
    if (nsid != NVME_ALL_NAMESPACES && !nvme_namespace_find(command->queue, nsid))
        return nvme_refuse(command, NVME_INVALID_NAMESPACE);
    for (size_t i = 0; i < admin->namespace_count; i++)
        if (nsid == NVME_ALL_NAMESPACES || admin->namespaces[i].nsid == nsid)
            admin->namespaces[i].masked_notices = value & NOTICE_KINDS;
    return true;
}

bool nvme_serve_set_features(struct nvme_command *command, uint8_t *data) {
    enum { SAVE = 0x80 };
    struct nvme_queue *queue = command->queue;
    uint32_t value = nvme_dword(command, NVME_DWORD_11);
    if (command->entry[NVME_DWORD_10 + 3] & SAVE)
        return nvme_refuse(command, NVME_FEATURE_NOT_SAVEABLE);
    if (!check(command))
        return true;
    switch (feature_of(command)) {
    case NVME_FEATURE_WRITE_CACHE:
        queue->controller->is_cache_disabled = !(value & 1);
        return true;
    case NVME_FEATURE_QUEUE_COUNT:
        return set_queue_count(command, value);
    case NVME_FEATURE_EVENTS:
        nvme_events_enable(queue, value);
        return true;
    case NVME_FEATURE_KEEP_ALIVE:
        nvme_admin_of(queue)->keep_alive_ms = value;
        nvme_queue_keep_alive(queue);
        return true;
    case NVME_FEATURE_HOST_BEHAVIOR:
        queue->controller->takes_retry_delays = data[0] & 1;
        return true;
    case NVME_FEATURE_HOST_ID:
        return nvme_refuse(command, NVME_SEQUENCE_ERROR); /* Connect has set it */
    case NVME_FEATURE_RESERVATION_MASK:
        return set_reservation_mask(command, value);
    case NVME_FEATURE_RESERVATION_PERSISTENCE:
        return start_persistence_task(command);
    default:
        return nvme_refuse(command, is_fixed(feature_of(command)) ? NVME_FEATURE_NOT_CHANGEABLE
                                                                  : NVME_INVALID_FIELD);
    }
}
