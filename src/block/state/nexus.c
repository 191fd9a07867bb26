/* Nexuses, and their unit attentions at each disk. */
#include "block/io/copy.h"
#include "block/state/draft.h"

#include <ctype.h>
#include <stdlib.h>

static void copy_in_lower_case(char *to, const char *name) {
    for (size_t i = 0; name[i] && i < NAME_BYTES_MAX - 1; i++)
        to[i] = (char)tolower((unsigned char)name[i]);
}

bool registrant_covers(const struct registrant *id, const struct registrant *other) {
    return id->relative_port == other->relative_port && id->gateway == other->gateway &&
           id->is_srp == other->is_srp &&
           (id->any_port_id ||
            memcmp(id->host_port_id, other->host_port_id, SCSI_PORT_ID_BYTES) == 0) &&
           (id->is_srp || strcmp(id->host_name, other->host_name) == 0) &&
           strcmp(id->target_name, other->target_name) == 0;
}

static struct nexus *nexus_obtain(struct block_server *server, const struct registrant *id) {
    list_each (node, &server->nexuses) {
        struct nexus *nexus = container_of(node, struct nexus, node);
        if (registrant_covers(id, &nexus->id))
            return nexus;
    }
    struct nexus *nexus = calloc(1, sizeof *nexus);
    if (!nexus)
        return NULL;
    nexus->id = *id;
    list_init(&nexus->itl_nexuses);
    list_append(&server->nexuses, &nexus->node);
    return nexus;
}

struct nexus *nexus_join(struct block_server *server, const struct scsi_session_options *options) {
    struct registrant id = {.relative_port = options->portal->relative_port,
                            .is_srp = options->protocol == PROTOCOL_SRP};
    memcpy(id.host_port_id, options->host_port_id,
           id.is_srp ? SCSI_PORT_ID_BYTES : SCSI_ISID_BYTES);
    copy_in_lower_case(id.host_name, options->host_name);
    copy_in_lower_case(id.target_name, options->target->name);

    server_lock(server);
    struct nexus *nexus = nexus_obtain(server, &id);
    if (nexus)
        nexus->session_count++;
    server_unlock(server);
    return nexus;
}

void nexus_leave(struct block_server *server, struct nexus *nexus, struct update_waiter *waiter) {
    server_lock(server);
    if (--nexus->session_count == 0) {
        list_each (node, &nexus->itl_nexuses)
            itl_destroy(container_of(node, struct itl_nexus, nexus_node), waiter);
        list_remove(&nexus->node);
        free(nexus);
    }
    server_unlock(server);
}

struct itl_nexus *itl_obtain(struct nexus *nexus, struct block_disk *disk) {
    list_each (node, &disk->itl_nexuses) {
        struct itl_nexus *itl = container_of(node, struct itl_nexus, disk_node);
        if (itl->nexus == nexus)
            return itl;
    }
    struct itl_nexus *itl = malloc(sizeof *itl);
    if (!itl)
        return NULL;
    *itl = (struct itl_nexus){.nexus = nexus, .disk = disk, .events = 1U << EVENT_POWER_ON};
    list_init(&itl->copy_results);
    list_append(&nexus->itl_nexuses, &itl->nexus_node);
    list_append(&disk->itl_nexuses, &itl->disk_node);
    return itl;
}

bool itl_is_reserver(const struct itl_nexus *itl) {
    if (!itl->disk->is_reserved)
        return false;
    struct registrant id = itl_registrant(itl);
    return registrant_covers(&itl->disk->reserver, &id);
}

void itl_release(struct itl_nexus *itl, struct update_waiter *waiter) {
    if (!itl_is_reserver(itl))
        return;
    itl->disk->is_reserved = false;
    disk_changed(itl->disk);
    cluster_update_release(itl->disk, waiter);
}

void itl_destroy(struct itl_nexus *itl, struct update_waiter *waiter) {
    itl_release(itl, waiter);
    list_each (node, &itl->copy_results)
        free(container_of(node, struct copy_result, node));
    list_remove(&itl->nexus_node);
    list_remove(&itl->disk_node);
    free(itl);
}

void itl_raise(struct itl_nexus *itl, enum block_event event) {
    itl->reset_count += event == EVENT_DISK_RESET;
    if (!(itl->events & 1U << EVENT_POWER_ON))
        itl->events |= 1U << event;
    disk_changed(itl->disk);
}

enum scsi_sense_code link_first_attention(const struct itl_nexus *itl) {
    static const enum scsi_sense_code codes[] = {
        [EVENT_POWER_ON] = SENSE_POWER_ON_OR_RESET,
        [EVENT_DISK_RESET] = SENSE_LUN_RESET,
        [EVENT_NEXUS_LOSS] = SENSE_NEXUS_LOSS,
        [EVENT_BECAME_READY] = SENSE_BECAME_READY,
        [EVENT_CAPACITY_CHANGED] = SENSE_CAPACITY_CHANGED,
        [EVENT_PORT_STATE_CHANGED] = SENSE_ACCESS_STATE_CHANGED,
        [EVENT_REGISTRATIONS_PREEMPTED] = SENSE_REGISTRATIONS_PREEMPTED,
        [EVENT_RESERVATIONS_PREEMPTED] = SENSE_RESERVATIONS_PREEMPTED,
        [EVENT_RESERVATIONS_RELEASED] = SENSE_RESERVATIONS_RELEASED,
        [EVENT_SETTINGS_CHANGED] = SENSE_MODE_CHANGED,
    };
    return itl->events ? codes[__builtin_ctz(itl->events)] : SENSE_NONE;
}

void disk_raise(struct block_disk *disk, enum block_event event, const struct nexus *except) {
    list_each (node, &disk->itl_nexuses) {
        struct itl_nexus *itl = container_of(node, struct itl_nexus, disk_node);
        if (itl->nexus != except)
            itl_raise(itl, event);
    }
    disk_changed(disk);
}
