/* PERSISTENT RESERVE OUT. No write is under way when a change takes effect. */
#include "block/control/cluster.h"
#include "block/control/task_change.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"
#include "scsi/spc/transport_id.h"

enum {
    LIST_KEY = 0,
    LIST_ACTION_KEY = 8,
    LIST_FLAGS = 20,
    LIST_BYTES = 24,
    LIST_IDS = 28, /* their length comes just before */

    MOVE_FLAGS = 17,
    MOVE_PORT = 18,
    MOVE_ID_LENGTH = 20,

    APTPL = 0x01,
    UNREG = 0x02,
    ALL_TG_PT = 0x04,
    SPEC_I_PT = 0x08,
};

static unsigned action_of(const struct block_task *task) {
    return cdb_of(task)[1];
}

static bool conflict(struct block_task *task) {
    return task_end(task, BLOCK_CONFLICT);
}

static bool accept_result(struct block_task *task, enum reservation_result result) {
    switch (result) {
    case RESERVATION_DONE:
        return true;
    case RESERVATION_FULL:
        return task_fail(task, SENSE_NO_REGISTRATION_RESOURCES);
    case RESERVATION_ZERO_KEY:
        return task_fail_parameter(task, LIST_ACTION_KEY);
    case RESERVATION_WRONG_TYPE:
        return action_of(task) == SCSI_ACTION_RELEASE ? task_fail(task, SENSE_INVALID_RELEASE)
                                                      : task_fail_cdb_bit(task, 2, 3);
    default:
        return conflict(task);
    }
}

static bool set_persistence(struct block_task *task, struct reservations *draft,
                            size_t flags_byte) {
    /* A host that only reads must not make the others' fencing end at the next restart. */
    bool must_keep = draft->persistent && path_is_reader(task->path);
    draft->persistent = task->buffer[flags_byte] & APTPL || must_keep;
    if (draft->persistent && !disk_can_keep_reservations(task->path->disk))
        return task_fail_parameter(task, flags_byte);
    return true;
}

/* The first of the target's portals that could carry this nexus, or NULL. */
static const struct catalog_portal *find_port(const struct catalog_target *target,
                                              const struct registrant *id) {
    unsigned protocols = registrant_is_srp(id) ? PROTOCOL_SRP : PROTOCOL_ISCSI | PROTOCOL_ISER;
    for (size_t i = 0; i < target->portal_count; i++)
        if (target->portals[i].relative_port == id->relative_port &&
            target->portals[i].protocols & protocols)
            return &target->portals[i];
    return NULL;
}

static bool register_nexus(struct block_task *task, struct reservations *draft,
                           const struct registrant *id) {
    const struct registration *registration = reservations_find(draft, id);
    if (action_of(task) == SCSI_ACTION_REGISTER &&
        get_be64(task->buffer + LIST_KEY) != (registration ? registration->key : 0))
        return conflict(task);
    return accept_result(task, draft_register(draft, id, get_be64(task->buffer + LIST_ACTION_KEY)));
}

static bool register_at_each_port(struct block_task *task, struct reservations *draft,
                                  struct registrant *id) {
    const struct catalog_target *target = task->session->target;
    for (size_t i = 0; i < target->portal_count; i++) {
        id->relative_port = target->portals[i].relative_port;
        if (find_port(target, id) == &target->portals[i] && !register_nexus(task, draft, id))
            return false;
    }
    return true;
}

static size_t list_gateways(const struct block_disk *disk, uint8_t gateways[CLUSTER_GATEWAYS_MAX]) {
    server_lock(disk->server);
    size_t count = cluster_gateway_numbers(disk, gateways);
    server_unlock(disk->server);
    return count;
}

/* With ALL_TG_PT, SPC-4 has the host registered at each target port as if it had asked through
 * each, so it gets a registration for every port of every gateway. */
static bool register_host(struct block_task *task, struct reservations *draft,
                          struct registrant id) {
    if (!(task->buffer[LIST_FLAGS] & ALL_TG_PT))
        return register_nexus(task, draft, &id);
    uint8_t gateways[CLUSTER_GATEWAYS_MAX];
    for (size_t i = 0, count = list_gateways(task->path->disk, gateways); i < count; i++) {
        id.gateway = gateways[i];
        if (!register_at_each_port(task, draft, &id))
            return false;
    }
    return true;
}

/* Takes a port's number as hosts see it. False if there is no such port. */
static bool set_port(const struct block_task *task, struct registrant *id, uint16_t number) {
    uint8_t gateways[CLUSTER_GATEWAYS_MAX];
    for (size_t i = 0, count = list_gateways(task->path->disk, gateways); i < count; i++) {
        id->gateway = gateways[i];
        id->relative_port = (uint16_t)(number - gateway_port(0, id->gateway));
        if (find_port(task->session->target, id))
            return true;
    }
    return false;
}

static bool register_named_hosts(struct block_task *task, struct reservations *draft) {
    size_t end = LIST_IDS + (size_t)get_be32(task->buffer + LIST_BYTES);
    if (end > task->total_bytes)
        return task_fail_parameter(task, LIST_BYTES);
    for (size_t offset = LIST_IDS, id_bytes; offset < end; offset += id_bytes) {
        struct registrant id = itl_registrant(task->path->itl);
        id_bytes = transport_id_read(task->buffer + offset, end - offset, &id);
        if (!id_bytes || reservations_find(draft, &id))
            return task_fail_parameter(task, offset);
        if (!register_host(task, draft, id))
            return false;
    }
    return true;
}

static bool draft_registration(struct block_task *task, struct reservations *draft,
                               bool is_registered) {
    bool names_hosts = task->buffer[LIST_FLAGS] & SPEC_I_PT;
    if (names_hosts && (is_registered || path_is_reader(task->path)))
        return task_fail_parameter(task, LIST_FLAGS);
    if (!register_host(task, draft, itl_registrant(task->path->itl)))
        return false;
    if (!is_registered && !get_be64(task->buffer + LIST_ACTION_KEY))
        return true; /* a host that was not registered, and still is not, must not clear APTPL */
    return set_persistence(task, draft, LIST_FLAGS) &&
           (!names_hosts || register_named_hosts(task, draft));
}

static bool draft_moved(struct block_task *task, struct reservations *draft,
                        struct registration *own) {
    const uint8_t *list = task->buffer;
    struct registrant to = own->id;
    size_t id_bytes = get_be32(list + MOVE_ID_LENGTH);
    if (id_bytes > task->total_bytes - LIST_BYTES)
        return task_fail_parameter(task, MOVE_ID_LENGTH);
    if (!transport_id_read(list + LIST_BYTES, id_bytes, &to))
        return task_fail_parameter(task, LIST_BYTES);
    if (!set_port(task, &to, get_be16(list + MOVE_PORT)))
        return task_fail_parameter(task, MOVE_PORT);
    if (registrant_covers(&to, &own->id) || reservations_find(draft, &to) == own)
        return task_fail_parameter(task, LIST_BYTES);
    if (!accept_result(task, draft_move(draft, own, &to, get_be64(list + LIST_ACTION_KEY))))
        return false;
    own->removed = list[MOVE_FLAGS] & UNREG;
    return set_persistence(task, draft, MOVE_FLAGS);
}

static bool draft_change(struct block_task *task, struct reservations *draft) {
    unsigned action = action_of(task);
    enum reservation_type type = cdb_of(task)[2];
    struct registrant id = itl_registrant(task->path->itl);
    struct registration *own = reservations_find(draft, &id);
    draft->generation += action != SCSI_ACTION_RESERVE && action != SCSI_ACTION_RELEASE;
    if (action == SCSI_ACTION_REGISTER || action == SCSI_ACTION_REGISTER_AND_IGNORE_KEY)
        return draft_registration(task, draft, own != NULL);
    if (!own || own->key != get_be64(task->buffer + LIST_KEY))
        return conflict(task);
    switch (action) {
    case SCSI_ACTION_RESERVE:
        return accept_result(task, draft_reserve(draft, own, type));
    case SCSI_ACTION_RELEASE:
        return accept_result(task, draft_release(draft, own, type));
    case SCSI_ACTION_CLEAR:
        draft_clear(draft, own);
        return true;
    case SCSI_ACTION_REGISTER_AND_MOVE:
        return draft_moved(task, draft, own);
    default:
        return accept_result(
            task, draft_preempt(draft, own, type, get_be64(task->buffer + LIST_ACTION_KEY)));
    }
}

static bool edit_reservations(struct block_task *task, struct draft *draft) {
    draft->edits_reservations = true;
    draft->notice.aborts_preempted = action_of(task) == SCSI_ACTION_PREEMPT_AND_ABORT;
    return draft->is_reserved ? conflict(task) : draft_change(task, draft->reservations);
}

static void log_fencing(struct block_task *task, const struct draft *draft) {
    task_log_fencing(task, draft, action_of(task) == SCSI_ACTION_CLEAR);
    task_finish(task);
}

static void check_list(struct block_task *task) {
    unsigned action = action_of(task);
    bool moves = action == SCSI_ACTION_REGISTER_AND_MOVE;
    bool names_hosts = !moves && task->buffer[LIST_FLAGS] & SPEC_I_PT;
    bool has_wrong_length = !moves && task->total_bytes != LIST_BYTES;
    if (names_hosts)
        has_wrong_length = task->total_bytes < LIST_IDS;
    if (names_hosts && action != SCSI_ACTION_REGISTER)
        task_fail_parameter(task, LIST_FLAGS);
    else if (has_wrong_length)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 5);
    else
        task_change_state(task, HOLD_WRITES, edit_reservations, log_fencing);
}

void serve_reserve_out(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    uint32_t length_bytes = get_be32(cdb + 5);
    if (length_bytes < LIST_BYTES || length_bytes > PARAMETER_BYTES_MAX)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 5);
    else if (action_of(task) == SCSI_ACTION_RESERVE && !reservation_type_is_valid(cdb[2]))
        task_fail_cdb_bit(task, 2, cdb[2] >> 4 ? 7 : 3);
    else
        task_receive_list(task, length_bytes, 0, check_list);
}
