#include "block/state/nexus.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static void copy_in_lower_case(char *to, const char *name) {
    for (size_t i = 0; name[i] && i < NAME_BYTES_MAX - 1; i++)
        to[i] = (char)tolower((unsigned char)name[i]);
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
    list_init(&nexus->routes);
    pthread_mutex_init(&nexus->route_lock, NULL);
    list_append(&server->nexuses, &nexus->node);
    return nexus;
}

struct nexus *nexus_join(struct block_server *server, const struct block_session_options *options) {
    struct registrant id = {.kind = options->host_kind,
                            .spans_ports = options->host_kind == REGISTRANT_WHOLE_HOST};
    if (!id.spans_ports)
        id.relative_port = options->portal->relative_port;
    memcpy(id.id, options->host_id, sizeof id.id);
    copy_in_lower_case(id.host_name, options->host_name);
    copy_in_lower_case(id.target_name, options->target->name);

    server_lock(server);
    struct nexus *nexus = nexus_obtain(server, &id);
    if (nexus)
        nexus->session_count++;
    server_unlock(server);
    return nexus;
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
    list_init(&itl->records);
    list_append(&nexus->itl_nexuses, &itl->nexus_node);
    nexus->disk_count++;
    list_append(&disk->itl_nexuses, &itl->disk_node);
    return itl;
}

bool itl_is_reserver(const struct itl_nexus *itl) {
    if (!itl->disk->is_reserved)
        return false;
    struct registrant id = itl_registrant(itl);
    return registrant_covers(&itl->disk->reserver, &id);
}

void itl_raise(struct itl_nexus *itl, enum block_event event) {
    itl->event_counts[event]++;
    itl->reset_count += event == EVENT_DISK_RESET;
    if (!(itl->events & 1U << EVENT_POWER_ON))
        itl->events |= 1U << event;
    disk_changed(itl->disk);
}

void disk_raise(struct block_disk *disk, enum block_event event) {
    list_each (node, &disk->itl_nexuses)
        itl_raise(container_of(node, struct itl_nexus, disk_node), event);
    disk_changed(disk);
}
