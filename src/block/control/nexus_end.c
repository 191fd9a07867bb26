#include "block/control/nexus_end.h"

#include "block/control/cluster.h"

#include <stdlib.h>

void itl_release(struct itl_nexus *itl, struct update_waiter *waiter) {
    if (!itl_is_reserver(itl))
        return;
    itl->disk->is_reserved = false;
    disk_changed(itl->disk);
    cluster_update_release(itl->disk, waiter);
}

void itl_destroy(struct itl_nexus *itl, struct update_waiter *waiter) {
    itl_release(itl, waiter);
    list_each (record, &itl->records)
        free(record);
    list_remove(&itl->nexus_node);
    itl->nexus->disk_count--;
    list_remove(&itl->disk_node);
    free(itl);
}

void nexus_leave(struct block_server *server, struct nexus *nexus, struct update_waiter *waiter) {
    server_lock(server);
    if (--nexus->session_count == 0) {
        list_each (node, &nexus->itl_nexuses)
            itl_destroy(container_of(node, struct itl_nexus, nexus_node), waiter);
        list_remove(&nexus->node);
        pthread_mutex_destroy(&nexus->route_lock);
        free(nexus);
    }
    server_unlock(server);
}
