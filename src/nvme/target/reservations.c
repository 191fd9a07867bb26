/* A registration belongs to a host at all of its controllers. The rules are the block layer's,
 * except for those of Register, where NVMe has separate actions for what SCSI tells by the keys. */
#include "nvme/target/reservations.h"

#include "base/hash/digest.h"
#include "block/control/task_change.h"
#include "block/io/parameters.h"
#include "block/task/buffers.h"
#include "nvme/target/task.h"

enum {
    /* In dword 10 of the commands that change something. */
    ACTION_MASK = 0x07,
    IGNORE_KEY = 0x08,
    TYPE_SHIFT = 8,
    PERSISTENCE_SHIFT = 30,

    /* In their data. Release has only the first. */
    CURRENT_KEY = 0,
    OTHER_KEY = 8, /* the new one, or the victims' */
    KEY_BYTES = 8,

    REPORT_IS_EXTENDED = 0x01, /* in dword 11 */
    REPORT_BYTES_MAX = 4 * MIB,
    REPORT_RECORD_BYTES = 64, /* of the header, and of each registrant */
    REPORT_GENERATION = 0,
    REPORT_TYPE = 4,
    REPORT_COUNT = 5,
    REPORT_PERSISTS = 9,
    REPORT_CONTROLLER_ID = 0,
    REPORT_HOLDS = 2,
    REPORT_KEY = 8,
    REPORT_HOST_ID = 16,

    RESCAP_PERSISTENCE = 0x01,
    RESCAP_ALL_TYPES = 0x7e,
    RESCAP_IGNORE_KEY_AS_IN_1_3 = 0x80, /* only Register may ignore the key */
};

enum register_action { REGISTER, UNREGISTER, REPLACE };
enum acquire_action { ACQUIRE, PREEMPT, PREEMPT_AND_ABORT };
enum release_action { RELEASE, CLEAR };
enum persistence_change { PERSISTENCE_STAYS, PERSISTENCE_INVALID, PERSISTENCE_OFF, PERSISTENCE_ON };

/* In the order of NVMe's numbers. */
static const enum reservation_type types[] = {
    UNRESERVED,
    WRITE_EXCLUSIVE,
    EXCLUSIVE_ACCESS,
    WRITE_EXCLUSIVE_REGISTRANTS_ONLY,
    EXCLUSIVE_ACCESS_REGISTRANTS_ONLY,
    WRITE_EXCLUSIVE_ALL_REGISTRANTS,
    EXCLUSIVE_ACCESS_ALL_REGISTRANTS,
};

static uint32_t options_of(const struct block_task *task) {
    return get_le32(nvme_command_of(task)->entry + NVME_DWORD_10);
}

static unsigned action_of(const struct block_task *task) {
    return options_of(task) & ACTION_MASK;
}

/* UNRESERVED if the command has no valid type. */
static enum reservation_type type_of(const struct block_task *task) {
    uint8_t number = (uint8_t)(options_of(task) >> TYPE_SHIFT);
    return number < array_length(types) ? types[number] : UNRESERVED;
}

uint8_t nvme_reservation_capabilities(const struct path *path) {
    return RESCAP_IGNORE_KEY_AS_IN_1_3 | RESCAP_ALL_TYPES |
           (disk_can_keep_reservations(path->disk) ? RESCAP_PERSISTENCE : 0);
}

/* ---- What the changes have in common ---- */

static bool accept_result(struct block_task *task, enum reservation_result result) {
    switch (result) {
    case RESERVATION_DONE:
        return true;
    case RESERVATION_CONFLICT:
        return task_end(task, BLOCK_CONFLICT);
    case RESERVATION_FULL:
        return nvme_task_fail(task, NVME_INTERNAL_ERROR); /* NVMe has no status for it */
    default:
        return nvme_task_fail(task, NVME_INVALID_FIELD);
    }
}

/* The gate may not have seen a transient reservation that was just taken at another gateway. */
static bool begin_edit(struct block_task *task, struct draft *draft) {
    draft->edits_reservations = true;
    return !draft->is_reserved || task_end(task, BLOCK_CONFLICT);
}

static bool has_given_key(const struct block_task *task, const struct registration *own) {
    return own && own->key == get_le64(task->buffer + CURRENT_KEY);
}

/* The host's registration. NULL, with the task ended, unless it has one and has given its key. */
static struct registration *begin_edit_as_registrant(struct block_task *task, struct draft *draft) {
    struct registrant id = itl_registrant(task->path->itl);
    struct registration *own = reservations_find(draft->reservations, &id);
    if (begin_edit(task, draft) && has_given_key(task, own))
        return own;
    task_end(task, BLOCK_CONFLICT);
    return NULL;
}

static void receive_keys(struct block_task *task, uint32_t key_count, unsigned stopped_by,
                         task_step *next) {
    uint32_t length_bytes = key_count * KEY_BYTES;
    if (nvme_task_expects(task, length_bytes) && nvme_task_admit(task, stopped_by) &&
        task_buffer(task, length_bytes))
        task_receive(task, length_bytes, next);
}

/* ---- Register ---- */

/* 0 to unregister. Linux's programs ask for that as SCSI does, with a new key of zero, which it
 * sends as Register or Replace. Nobody may have that key, since SCSI hosts could not preempt it. */
static uint64_t new_key_of(const struct block_task *task) {
    return action_of(task) == UNREGISTER ? 0 : get_le64(task->buffer + OTHER_KEY);
}

static bool may_register(const struct block_task *task, const struct registration *own) {
    bool ignores_key = options_of(task) & IGNORE_KEY;
    switch (new_key_of(task) ? action_of(task) : UNREGISTER) {
    case REGISTER:
        return !own || own->key == new_key_of(task);
    case UNREGISTER:
        return own && (ignores_key || has_given_key(task, own));
    default: /* this is how a host registers without knowing whether it already has */
        return ignores_key || has_given_key(task, own);
    }
}

/* Linux asks for persistence with every registration, so a RAM disk must not refuse it. Its
 * reservations last as long as its data, and its reports say that they do not persist. */
static void change_persistence(const struct block_task *task, struct reservations *draft) {
    enum persistence_change change = options_of(task) >> PERSISTENCE_SHIFT;
    if (change == PERSISTENCE_ON)
        draft->persistent = disk_can_keep_reservations(task->path->disk);
    /* A host that only reads must not make the others' fencing end at the next restart. */
    else if (change == PERSISTENCE_OFF && !path_is_reader(task->path))
        draft->persistent = false;
}

static bool edit_registration(struct block_task *task, struct draft *draft) {
    struct reservations *reservations = draft->reservations;
    struct registrant id = itl_registrant(task->path->itl);
    if (!begin_edit(task, draft) || !may_register(task, reservations_find(reservations, &id)))
        return task_end(task, BLOCK_CONFLICT);
    reservations->generation++;
    change_persistence(task, reservations);
    return accept_result(task, draft_register(reservations, &id, new_key_of(task)));
}

static void start_registration(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, edit_registration, NULL);
}

void nvme_serve_reservation_register(struct block_task *task) {
    if (action_of(task) > REPLACE || options_of(task) >> PERSISTENCE_SHIFT == PERSISTENCE_INVALID)
        nvme_task_fail(task, NVME_INVALID_FIELD);
    /* An id of zero says that the controller belongs with no other, yet all such controllers of one
     * NQN would share the registration, and so could not fence each other. */
    else if (is_all_zero(task->session->nexus->id.id, NVME_HOST_ID_BYTES))
        nvme_task_fail(task, NVME_HOST_ID_NOT_INITIALIZED);
    else
        receive_keys(task, 2, STOPS_MEDIUM, start_registration);
}

/* ---- Acquire and Release ---- */

static bool edit_acquisition(struct block_task *task, struct draft *draft) {
    struct registration *own = begin_edit_as_registrant(task, draft);
    if (!own)
        return false;
    if (action_of(task) == ACQUIRE)
        return accept_result(task, draft_reserve(draft->reservations, own, type_of(task)));
    draft->reservations->generation++;
    draft->notice.aborts_preempted = action_of(task) == PREEMPT_AND_ABORT;
    uint64_t victim_key = get_le64(task->buffer + OTHER_KEY);
    return accept_result(task, draft_preempt(draft->reservations, own, type_of(task), victim_key));
}

static bool edit_release(struct block_task *task, struct draft *draft) {
    struct registration *own = begin_edit_as_registrant(task, draft);
    if (!own)
        return false;
    if (action_of(task) == RELEASE)
        return accept_result(task, draft_release(draft->reservations, own, type_of(task)));
    draft->reservations->generation++;
    draft_clear(draft->reservations, own);
    return true;
}

static void log_fencing(struct block_task *task, const struct draft *draft) {
    bool is_release = nvme_command_of(task)->entry[NVME_OPCODE] == NVME_RESERVATION_RELEASE;
    task_log_fencing(task, draft, is_release && action_of(task) == CLEAR);
    task_finish(task);
}

static void start_acquisition(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, edit_acquisition, log_fencing);
}

static void start_release(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, edit_release, log_fencing);
}

void nvme_serve_reservation_acquire(struct block_task *task) {
    if (action_of(task) > PREEMPT_AND_ABORT || options_of(task) & IGNORE_KEY ||
        (action_of(task) == ACQUIRE && type_of(task) == UNRESERVED))
        nvme_task_fail(task, NVME_INVALID_FIELD);
    else
        receive_keys(task, 2, STOPS_MEDIUM | STOP_READER, start_acquisition);
}

void nvme_serve_reservation_release(struct block_task *task) {
    if (action_of(task) > CLEAR || options_of(task) & IGNORE_KEY)
        nvme_task_fail(task, NVME_INVALID_FIELD);
    else
        receive_keys(task, 1, STOPS_MEDIUM | STOP_READER, start_release);
}

/* ---- Report ---- */

/* A host of another protocol has no such id, so it gets one that is made from its name. */
static void write_host_id(uint8_t *field, const struct registrant *id) {
    uint8_t digest[SHA256_BYTES] = {0};
    bool has_own = id->kind == REGISTRANT_WHOLE_HOST;
    if (!has_own)
        sha256_digest(digest, id->host_name, strlen(id->host_name));
    memcpy(field, has_own ? id->id : digest, NVME_HOST_ID_BYTES);
}

/* `report` has room for the whole of each record that starts within `length_bytes`. */
static void write_report(const struct reservations *reservations, uint8_t *report,
                         size_t length_bytes) {
    put_le32(report + REPORT_GENERATION, reservations->generation);
    while (types[report[REPORT_TYPE]] != reservations->type)
        report[REPORT_TYPE]++;
    put_le16(report + REPORT_COUNT, (uint16_t)reservations->count);
    report[REPORT_PERSISTS] = reservations->persistent;
    size_t count = min_size(reservations->count, (length_bytes - 1) / REPORT_RECORD_BYTES);
    for (size_t i = 0; i < count; i++) {
        const struct registration *registration = &reservations->registrations[i];
        uint8_t *record = report + (i + 1) * REPORT_RECORD_BYTES;
        put_le16(record + REPORT_CONTROLLER_ID, NVME_ANY_CONTROLLER);
        record[REPORT_HOLDS] = registration_holds(reservations, registration);
        put_le64(record + REPORT_KEY, registration->key);
        write_host_id(record + REPORT_HOST_ID, &registration->id);
    }
}

void nvme_serve_reservation_report(struct block_task *task) {
    uint64_t length_bytes = (options_of(task) + UINT64_C(1)) * 4;
    if (!(nvme_command_of(task)->entry[NVME_DWORD_11] & REPORT_IS_EXTENDED)) {
        nvme_task_fail(task, NVME_HOST_ID_INCONSISTENT); /* the short format has 64-bit ids */
    } else if (length_bytes > REPORT_BYTES_MAX) {
        nvme_task_fail(task, NVME_INVALID_FIELD);
    } else if (nvme_task_expects(task, length_bytes) && nvme_task_admit(task, STOPS_MEDIUM) &&
               task_buffer(task, round_up(length_bytes, REPORT_RECORD_BYTES))) {
        server_lock(task->session->server);
        write_report(task->path->disk->reservations, task->buffer, length_bytes);
        server_unlock(task->session->server);
        task->total_bytes = (uint32_t)length_bytes;
        task_send_buffer(task);
    }
}

/* ---- The feature ---- */

static bool wants_persistence(const struct block_task *task) {
    return nvme_command_of(task)->entry[NVME_DWORD_11] & 1;
}

static bool edit_persistence(struct block_task *task, struct draft *draft) {
    draft->reservations->persistent = wants_persistence(task);
    return begin_edit(task, draft);
}

static void get_persistence(struct block_task *task) {
    server_lock(task->session->server);
    nvme_command_of(task)->result = task->path->disk->reservations->persistent;
    server_unlock(task->session->server);
    task_finish(task);
}

void nvme_serve_reservation_persistence(struct block_task *task) {
    bool sets = nvme_command_of(task)->entry[NVME_OPCODE] == NVME_SET_FEATURES;
    if (!nvme_task_admit(task, sets ? STOPS_CONTROL | STOP_READER : STOPS_MEDIUM))
        return;
    if (!sets)
        get_persistence(task);
    else if (wants_persistence(task) && !disk_can_keep_reservations(task->path->disk))
        nvme_task_fail(task, NVME_FEATURE_NOT_CHANGEABLE);
    else
        task_change_state(task, HOLD_NOTHING, edit_persistence, NULL);
}
