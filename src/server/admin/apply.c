/* Applies a configuration to the running server. All that can fail comes before the first thing
 * that a host could notice. */
#include "base/log.h"
#include "config/listing.h"
#include "server/admin/action.h"
#include "server/instance/exports.h"

#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <string.h>

#define PROMPT_NS (200 * MILLISECOND_NS)
#define REMOVAL_NS (10 * SECOND_NS)

struct loading {
    const char *path;
    const struct config *running;
    struct config *config;
    struct error *error;
};

static void load(void *context) {
    struct loading *loading = context;
    loading->config = config_reload(loading->path, loading->running, loading->error);
}

static bool server_set_endpoints(struct action *action, const struct config *config) {
    struct server *server = action->server;
    bool had_retries = server->runtime.retries;
    server->runtime.retries = true;
    if (exports_prepare(server, config, &action->error) &&
        listeners_set(server->listeners, config, &action->error) &&
        exports_set(server, config, &action->error))
        return true;
    struct error error;
    if (!listeners_set(server->listeners, server->generation->config, &error))
        log_error("%s", error.message);
    server->runtime.retries = had_retries;
    return false;
}

static struct port_group_options group_in(const struct block_disk_options *disk, uint16_t id) {
    for (size_t index = 0; index < disk->port_group_count; index++)
        if (disk->port_groups[index].id == id)
            return disk->port_groups[index];
    return (struct port_group_options){.id = id};
}

/* A state that a host has set stands, unless the file changes that group. */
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
    disk->config = wanted;
    if (wanted->size_bytes > old->size_bytes || (wanted->may_create && !old->may_create))
        disk_extend(disk);
    if (disk->desired_state == DISK_SERVED)
        disk_set_desired_state(disk, DISK_SERVED);
}

static bool are_released(const void *context) {
    const struct generation *generation = context;
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->desired_state == DISK_REMOVED && !disk_is_idle(generation->disks[index]))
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

void server_reclaim_generations(struct server *server) {
    atomic_bool has_stale_peer = false;
    server_for_each_shard(server, reconfigure_peers, &has_stale_peer);
    if (has_stale_peer || server->report_count > 0 || !disks_are_idle(server->services.disks)) {
        timer_start(server->runtime.control, &server->reclaim, RETRY_NS);
        return;
    }
    server_free_earlier_generations(server);
    malloc_trim(0);
}

/* Old disks go before new ones come, because a new one may be the same file. Both come before the
 * catalog, so that a host never finds a new LUN still opening. */
static void server_switch_generation(struct server *server, struct generation *next) {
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
    for (size_t index = 0; index < next->config->disks_count; index++)
        update_disk(next->disks[index], &next->config->disks[index]);
    list_append(&server->earlier_generations, &old->node);
    server->generation = next;
    /* If some disk is slow, hosts that have been removed must not keep their access meanwhile. */
    if (server_await(server, are_released, old, PROMPT_NS))
        server_start_disks(server, PROMPT_NS);
    iscsi_service_set_catalog(server->services.iscsi, &next->catalog);
    srp_service_set_catalog(server->services.srp, &next->catalog);
    atomic_bool has_stale_peer = false;
    server_for_each_shard(server, reconfigure_peers, &has_stale_peer);
    server_await(server, are_released, old, REMOVAL_NS);
    server_open_disks(server);
    server_reclaim_generations(server);
}

static void print_listener_problem(void *context, const struct listener_report *listener) {
    if (listener->problem)
        action_print(context, "! %s; it will be retried", listener->problem);
}

static void print_problems(struct action *action) {
    const struct generation *generation = action->server->generation;
    for (size_t index = 0; index < generation->config->disks_count; index++) {
        const struct disk *disk = generation->disks[index];
        if (disk->desired_state == DISK_SERVED && (disk->failure || !disk->is_online))
            action_print(action, "! the disk '%s' %s: %s", disk->config->name.text,
                       disk->is_online ? "did not grow" : "is offline, and will be retried",
                       disk->failure ? disk->failure->message : "it is slow to open");
    }
    listeners_each(action->server->listeners, print_listener_problem, action);
}

static bool has_flag(const struct action *action, const char *name) {
    return json_is_true(json_object_get(action->request, name));
}

static bool may_apply(struct action *action, const struct generation *next, size_t *change_count) {
    json_t *difference = config_difference(action->server->generation->config, next->config);
    *change_count = json_array_size(difference);
    bool is_listed = json_array_extend(action->lines, difference) == 0;
    json_decref(difference);
    if (!is_listed)
        return fail_for_memory(&action->error);
    if (*change_count == 0)
        action_print(action, "no difference");
    return apply_check_impact(action, next) || has_flag(action, "force");
}

bool apply_action(struct action *action) {
    struct server *server = action->server;
    struct loading loading = {.path = json_text_at(action->request, "file"),
                              .running = server->generation->config,
                              .error = &action->error};
    server_run_blocking(server, load, &loading);
    struct generation *next = loading.config
                               ? generation_create(loading.config, server->generation, &server->runtime,
                                                server->services.disks, &action->error)
                               : NULL;
    if (!next) {
        action->failure_status = ACTION_REFUSED;
        return false;
    }
    size_t change_count = 0;
    bool is_dry_run = has_flag(action, "dry_run");
    bool allowed = may_apply(action, next, &change_count);
    if (is_dry_run || !allowed || !server_set_endpoints(action, next->config)) {
        generation_destroy(next);
        return is_dry_run && (allowed || action->error.code == EBUSY);
    }
    server_switch_generation(server, next);
    server->was_changed |= change_count > 0;
    for (size_t index = 0; index < change_count; index++)
        log_info("%s", json_string_value(json_array_get(action->lines, index)));
    log_info("applied %s: %zu change%s", loading.path, change_count, change_count == 1 ? "" : "s");
    print_problems(action);
    return true;
}
