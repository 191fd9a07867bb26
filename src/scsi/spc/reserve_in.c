/* PERSISTENT RESERVE IN, and the older RESERVE and RELEASE. */
#include "block/session/session.h"
#include "block/state/draft.h"
#include "scsi/target/dispatch.h"

enum { HEADER_BYTES = 8, STATUS_BYTES = 24 };

/* Each returns how much it wrote after the header. */

static size_t list_keys(const struct reservations *reservations, uint8_t *body) {
    for (size_t i = 0; i < reservations->count; i++)
        put_be64(body + 8 * i, reservations->registrations[i].key);
    return 8 * reservations->count;
}

static size_t describe_reservation(struct reservations *reservations, uint8_t *body) {
    const struct registration *holder = reservations_holder(reservations);
    put_be64(body, holder ? holder->key : 0);
    body[13] = (uint8_t)reservations->type;
    return reservations->type ? 16 : 0;
}

static size_t list_statuses(const struct reservations *reservations, uint8_t *body) {
    uint8_t *next = body;
    for (size_t i = 0; i < reservations->count; i++) {
        const struct registration *registration = &reservations->registrations[i];
        put_be64(next, registration->key);
        next[12] = registration_holds(reservations, registration);
        next[13] = next[12] ? (uint8_t)reservations->type : 0;
        put_be16(next + 18, gateway_port(registration->id.relative_port, registration->id.gateway));
        size_t id_bytes = transport_id_write(next + STATUS_BYTES, &registration->id);
        put_be32(next + 20, (uint32_t)id_bytes);
        next += STATUS_BYTES + id_bytes;
    }
    return (size_t)(next - body);
}

static size_t describe_capabilities(const struct block_disk *disk, uint8_t *reply) {
    put_be16(reply, HEADER_BYTES);
    reply[2] =
        0x1c | (disk->reservation_path || disk->is_shared); /* CRH, SIP_C, ATP_C and PTPL_C */
    reply[3] = 0xb0 | disk->reservations->persistent; /* TMV, ALLOW COMMANDS 011b and PTPL_A */
    put_be16(reply + 4, 0xea01);                      /* all six types */
    return HEADER_BYTES;
}

/* 0 if the task has ended. */
static size_t describe(struct block_task *task) {
    const struct block_disk *disk = task->path->disk;
    struct reservations *reservations = disk->reservations;
    if (disk->is_reserved)
        return task_end(task, SCSI_STATUS_RESERVATION_CONFLICT);
    uint8_t *reply =
        task_buffer(task, (reservations->count + 1) * (STATUS_BYTES + TRANSPORT_ID_BYTES_MAX));
    if (!reply)
        return 0;
    size_t body_bytes = 0;
    switch (task->command->cdb[1]) {
    case SCSI_ACTION_READ_KEYS:
        body_bytes = list_keys(reservations, reply + HEADER_BYTES);
        break;
    case SCSI_ACTION_READ_RESERVATION:
        body_bytes = describe_reservation(reservations, reply + HEADER_BYTES);
        break;
    case SCSI_ACTION_READ_FULL_STATUS:
        body_bytes = list_statuses(reservations, reply + HEADER_BYTES);
        break;
    default:
        return describe_capabilities(disk, reply);
    }
    put_be32(reply, reservations->generation);
    put_be32(reply + 4, (uint32_t)body_bytes);
    return HEADER_BYTES + body_bytes;
}

void serve_reserve_in(struct block_task *task) {
    server_lock(task->session->server);
    size_t length_bytes = describe(task);
    server_unlock(task->session->server);
    if (length_bytes)
        task_reply(task, length_bytes, get_be16(task->command->cdb + 7));
}

/* Once any host is registered, the older commands change nothing. They succeed only for those that
 * a persistent reservation already lets in (SPC-4 5.13.3). */
static bool change_reserver(struct block_task *task, struct draft *draft, bool reserves) {
    struct reservations *reservations = draft->reservations;
    struct registrant id = itl_registrant(task->path->itl);
    if (reservations->count) {
        bool is_let_in = reservations->type && !reservations_conditions(reservations, &id);
        return task_end(task, is_let_in ? SCSI_STATUS_GOOD : SCSI_STATUS_RESERVATION_CONFLICT);
    }
    if (draft->is_reserved && !registrant_covers(&draft->reserver, &id))
        return task_end(task, reserves ? SCSI_STATUS_RESERVATION_CONFLICT : SCSI_STATUS_GOOD);
    draft->is_reserved = reserves;
    draft->reserver = id;
    return true;
}

static bool reserve(struct block_task *task, struct draft *draft) {
    return change_reserver(task, draft, true);
}

static bool release(struct block_task *task, struct draft *draft) {
    return change_reserver(task, draft, false);
}

void serve_reserve(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, reserve, NULL);
}

void serve_release(struct block_task *task) {
    task_change_state(task, HOLD_NOTHING, release, NULL);
}
