/* Nexuses, and their unit attentions at each disk. */
#include "block/io/copy.h"
#include "block/state/draft.h"

#include <ctype.h>
#include <stdlib.h>

static void copy_in_lower_case(char *to, const char *name) {
    for (size_t i = 0; name[i] && i < NAME_BYTES_MAX - 1; i++)
        to[i] = (char)tolower((unsigned char)name[i]);
}

bool nexus_id_covers(const struct nexus_id *id, const struct nexus_id *other) {
    return id->relative_port == other->relative_port && id->slot == other->slot &&
           id->is_srp == other->is_srp &&
           (id->any_isid ||
            memcmp(id->host_port_id, other->host_port_id, SCSI_PORT_ID_BYTES) == 0) &&
           (id->is_srp || strcmp(id->host_name, other->host_name) == 0) &&
           strcmp(id->target_name, other->target_name) == 0;
}

static struct nexus *nexus_obtain(struct block_server *server, const struct nexus_id *id) {
    list_each (node, &server->nexuses) {
        struct nexus *nexus = container_of(node, struct nexus, node);
        if (nexus_id_covers(id, &nexus->id))
            return nexus;
    }
    struct nexus *nexus = calloc(1, sizeof *nexus);
    if (!nexus)
        return NULL;
    nexus->id = *id;
    list_init(&nexus->links);
    list_append(&server->nexuses, &nexus->node);
    return nexus;
}

struct nexus *nexus_join(struct block_server *server, const struct scsi_session_options *options) {
    struct nexus_id id = {.relative_port = options->portal->relative_port,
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

void nexus_leave(struct block_server *server, struct nexus *nexus, struct errand_waiter *waiter) {
    server_lock(server);
    if (--nexus->session_count == 0) {
        list_each (node, &nexus->links)
            link_destroy(container_of(node, struct link, nexus_node), waiter);
        list_remove(&nexus->node);
        free(nexus);
    }
    server_unlock(server);
}

struct link *link_obtain(struct nexus *nexus, struct block_disk *disk) {
    list_each (node, &disk->links) {
        struct link *link = container_of(node, struct link, disk_node);
        if (link->nexus == nexus)
            return link;
    }
    struct link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct link){.nexus = nexus, .disk = disk, .attentions = 1U << ATTENTION_POWER_ON};
    list_init(&link->copy_results);
    list_append(&nexus->links, &link->nexus_node);
    list_append(&disk->links, &link->disk_node);
    return link;
}

bool link_is_reserver(const struct link *link) {
    if (!link->disk->is_reserved)
        return false;
    struct nexus_id id = link_id(link);
    return nexus_id_covers(&link->disk->reserver, &id);
}

void link_release(struct link *link, struct errand_waiter *waiter) {
    if (!link_is_reserver(link))
        return;
    link->disk->is_reserved = false;
    disk_changed(link->disk);
    share_release(link->disk, waiter);
}

void link_destroy(struct link *link, struct errand_waiter *waiter) {
    link_release(link, waiter);
    list_each (node, &link->copy_results)
        free(container_of(node, struct copy_result, node));
    list_remove(&link->nexus_node);
    list_remove(&link->disk_node);
    free(link);
}

void link_raise(struct link *link, enum attention attention) {
    link->reset_count += attention == ATTENTION_LUN_RESET;
    if (!(link->attentions & 1U << ATTENTION_POWER_ON))
        link->attentions |= 1U << attention;
    disk_changed(link->disk);
}

enum scsi_sense_code link_first_attention(const struct link *link) {
    static const enum scsi_sense_code codes[] = {
        [ATTENTION_POWER_ON] = SENSE_POWER_ON_OR_RESET,
        [ATTENTION_LUN_RESET] = SENSE_LUN_RESET,
        [ATTENTION_NEXUS_LOSS] = SENSE_NEXUS_LOSS,
        [ATTENTION_BECAME_READY] = SENSE_BECAME_READY,
        [ATTENTION_CAPACITY_CHANGED] = SENSE_CAPACITY_CHANGED,
        [ATTENTION_ACCESS_STATE_CHANGED] = SENSE_ACCESS_STATE_CHANGED,
        [ATTENTION_REGISTRATIONS_PREEMPTED] = SENSE_REGISTRATIONS_PREEMPTED,
        [ATTENTION_RESERVATIONS_PREEMPTED] = SENSE_RESERVATIONS_PREEMPTED,
        [ATTENTION_RESERVATIONS_RELEASED] = SENSE_RESERVATIONS_RELEASED,
        [ATTENTION_MODE_CHANGED] = SENSE_MODE_CHANGED,
    };
    return link->attentions ? codes[__builtin_ctz(link->attentions)] : SENSE_NONE;
}

void disk_raise(struct block_disk *disk, enum attention attention, const struct nexus *except) {
    list_each (node, &disk->links) {
        struct link *link = container_of(node, struct link, disk_node);
        if (link->nexus != except)
            link_raise(link, attention);
    }
    disk_changed(disk);
}
