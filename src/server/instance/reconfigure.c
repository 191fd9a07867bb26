#include "server/instance/reconfigure.h"

#include "base/log.h"
#include "server/instance/exports.h"
#include "server/instance/memory.h"

#include <malloc.h>
#include <stdatomic.h>
#include <string.h>

/* How long disks may delay the new catalog by closing, and again by opening. */
#define CATALOG_DELAY_NS (200 * MILLISECOND_NS)
/* How long the new disks then wait for the removed ones to close. */
#define REMOVAL_NS (10 * SECOND_NS)

bool server_set_endpoints(struct server *server, const struct config *config, struct error *error) {
    bool had_retries = server->runtime.retries;
    struct metrics_listener *metrics = &server->metrics_listener;
    const struct address *old_address = server_metrics_address(server, server->generation->config),
                         *new_address = server_metrics_address(server, config);
    server->runtime.retries = true;
    metrics_listener_close_unless_at(metrics, new_address);
    if (exports_prepare(server, config, error) && listeners_set(server->listeners, config, error) &&
        metrics_listener_set(metrics, new_address, error) && exports_set(server, config, error))
        return true;
    struct error restoring;
    metrics_listener_close_unless_at(metrics, old_address);
    if (!listeners_set(server->listeners, server->generation->config, &restoring))
        log_error("%s", restoring.message);
    if (!metrics_listener_set(metrics, old_address, &restoring))
        log_error("%s", restoring.message);
    listeners_note_catalog(server->listeners);
    server->runtime.retries = had_retries;
    return false;
}

static struct port_group_options group_in(const struct block_disk_options *disk, uint16_t id) {
    for (size_t index = 0; index < disk->port_group_count; index++)
        if (disk->port_groups[index].id == id)
            return disk->port_groups[index];
    return (struct port_group_options){.id = id};
}

/* Updates each port group in `listed` whose configuration differs in `wanted`. The others are left
 * alone, so that a state which a host has set survives an `apply`. */
static void update_groups(struct disk *disk, const struct block_disk_options *wanted,
                          const struct block_disk_options *listed) {
    for (size_t index = 0; index < listed->port_group_count; index++) {
        uint16_t id = listed->port_groups[index].id;
        struct port_group_options old = group_in(&disk->config->options, id),
                                  new = group_in(wanted, id);
        if ((old.state != new.state || old.preferred != new.preferred) &&
            !block_disk_set_port_group(disk->block, &new))
            log_error("no memory to change port group %u of the disk '%s'", id, wanted->name);
    }
}

static void update_disk(struct disk *disk, const struct config_disk *wanted) {
    const struct config_disk *old = disk->config;
    update_groups(disk, &wanted->options, &wanted->options);
    update_groups(disk, &wanted->options, &old->options);
    if (memcmp(&wanted->options.limits, &old->options.limits, sizeof old->options.limits) != 0)
        block_disk_set_limits(disk->block, wanted->options.limits);
    disk->config = wanted;
    if (wanted->size_bytes > old->size_bytes || (wanted->may_create && !old->may_create))
        disk_extend(disk);
}

static void adopt_generation(struct server *server, struct generation *next) {
    for (size_t index = 0; index < next->config->disks_count; index++)
        update_disk(next->disks[index], &next->config->disks[index]);
    list_append(&server->earlier_generations, &server->generation->node);
    server->generation = next;
}

static void retry_offline_disks(const struct generation *generation) {
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->desired_state == DISK_SERVED)
            disk_set_desired_state(generation->disks[index], DISK_SERVED);
}

static bool are_released(const void *context) {
    const struct generation *generation = context;
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->desired_state == DISK_REMOVED &&
            !disk_is_idle(generation->disks[index]))
            return false;
    return true;
}

static void reconfigure_peers(void *context, struct shard *shard) {
    atomic_bool *has_stale_peer = context;
    list_each (node, &shard->peers) {
        struct peer *peer = container_of(node, struct peer, node);
        if (peer->reconfigure && !peer->reconfigure(peer))
            *has_stale_peer = true;
    }
}

void server_free_earlier_generations(struct server *server) {
    for (struct list_node *node; (node = list_pop(&server->earlier_generations));)
        generation_destroy(container_of(node, struct generation, node));
}

/* Moves every connection to the newest catalog. True if nothing points into an earlier one. */
static bool move_connections(struct server *server) {
    atomic_bool has_stale_peer = false;
    server_for_each_shard(server, reconfigure_peers, &has_stale_peer);
    return !has_stale_peer && server->report_count == 0;
}

static bool publish_catalog(struct server *server) {
    services_set_catalog(&server->services, &server->generation->catalog);
    listeners_note_catalog(server->listeners);
    return move_connections(server);
}

void server_reclaim_generations(struct server *server) {
    if (!list_is_empty(&server->earlier_generations) && !move_connections(server)) {
        timer_start(server->runtime.control, &server->reclaim, RETRY_NS);
        return;
    }
    server_free_earlier_generations(server);
    malloc_trim(0);
}

/* The heap is trimmed later, because the next command would only have to fault it in again. */
void server_switch_provisions(struct server *server, struct generation *next) {
    adopt_generation(server, next);
    if (publish_catalog(server))
        server_free_earlier_generations(server);
    timer_start(server->runtime.control, &server->reclaim, RETRY_NS);
}

/* Removed disks close before new ones open, because a new one may be the same file. Both happen
 * before the catalog changes, so that a host never finds a new LUN still opening. */
void server_switch_generation(struct server *server, struct generation *next) {
    struct generation *old = server->generation;
    for (size_t index = 0; index < old->config->disks_count; index++) {
        struct disk *disk = old->disks[index];
        struct disk *successor = generation_find_disk(next, disk->config->name.text);
        if (successor == disk)
            continue;
        if (successor && disk->desired_state == DISK_OFFLINE)
            disk_set_desired_state(successor, DISK_OFFLINE);
        disk_set_desired_state(disk, DISK_REMOVED);
    }
    adopt_generation(server, next);
    retry_offline_disks(next);
    server_set_memory_limit(server, next->config);
    /* If some disk is slow, hosts that have been removed must not keep their access meanwhile. */
    if (server_await(server, are_released, old, CATALOG_DELAY_NS))
        server_start_disks(server, CATALOG_DELAY_NS);
    publish_catalog(server);
    server_await(server, are_released, old, REMOVAL_NS);
    server_open_disks(server);
    server_reclaim_generations(server);
}
