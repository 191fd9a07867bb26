/* PERSISTENT RESERVE IN. */
#include "block/state/reservations.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"
#include "scsi/spc/transport_id.h"

enum { HEADER_BYTES = 8, STATUS_BYTES = 24, R_HOLDER = 0x01, ALL_TG_PT = 0x02 };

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
        const struct registrant *id = &registration->id;
        put_be64(next, registration->key);
        if (registration_holds(reservations, registration)) {
            next[12] = R_HOLDER;
            next[13] = (uint8_t)reservations->type;
        }
        if (id->spans_ports)
            next[12] |= ALL_TG_PT;
        else
            put_be16(next + 18, gateway_port(id->relative_port, id->gateway));
        size_t id_bytes = transport_id_write(next + STATUS_BYTES, id);
        put_be32(next + 20, (uint32_t)id_bytes);
        next += STATUS_BYTES + id_bytes;
    }
    return (size_t)(next - body);
}

static size_t describe_capabilities(const struct block_disk *disk, uint8_t *reply) {
    put_be16(reply, HEADER_BYTES);
    bool can_persist = disk_can_keep_reservations(disk);
    reply[2] = 0x1c | can_persist;                    /* CRH, SIP_C, ATP_C and PTPL_C */
    reply[3] = 0xb0 | disk->reservations->persistent; /* TMV, ALLOW COMMANDS 011b and PTPL_A */
    put_be16(reply + 4, 0xea01);                      /* all six types */
    return HEADER_BYTES;
}

/* 0 if the task has ended. */
static size_t describe(struct block_task *task) {
    const struct block_disk *disk = task->path->disk;
    struct reservations *reservations = disk->reservations;
    if (disk->is_reserved)
        return task_end(task, BLOCK_CONFLICT);
    uint8_t *reply =
        task_buffer(task, (reservations->count + 1) * (STATUS_BYTES + TRANSPORT_ID_BYTES_MAX));
    if (!reply)
        return 0;
    size_t body_bytes = 0;
    switch (cdb_of(task)[1]) {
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
        task_reply(task, length_bytes, get_be16(cdb_of(task) + 7));
}
