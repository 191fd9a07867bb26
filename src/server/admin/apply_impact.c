/* Finds the hosts that a new configuration would take a disk from. The shards only say who is
 * connected, so that their I/O does not wait for the comparison. */
#include "scsi/transport.h"
#include "server/admin/action.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct connected_host {
    struct connected_host *next;
    const struct host_rule *old, *next_rule; /* `next_rule` may be NULL */
    bool target_stays, is_repointed;
    char name[NAME_BYTES_MAX];
};

struct impact {
    const struct generation *running, *next;
    struct connected_host *hosts[SHARDS_MAX];
    json_t *affected;  /* maps what would be done to a disk to the set of hosts that are using it */
    json_t *repointed; /* the set of hosts with a LUN that would lead to another disk */
    atomic_bool lacks_memory;
};

static const struct host_rule *rule_for(const struct catalog *catalog,
                                        const struct peer_report *host) {
    const char *refusal;
    const struct catalog_target *target = catalog_find_target(catalog, host->target_name);
    const struct catalog_portal *portal =
        target ? catalog_find_portal(target, &host->local, host->scsi_protocol) : NULL;
    return portal ? catalog_admit(target, portal, host->host_name, &host->remote,
                                  scsi_cannot_authenticate(host->scsi_protocol), &refusal)
                  : NULL;
}

static void list_hosts(void *context, struct shard *shard) {
    struct impact *impact = context;
    list_each (node, &shard->peers) {
        struct peer_report host;
        bool is_host =
            peer_describe(container_of(node, struct peer, node), &host) && host.target_name;
        const struct host_rule *old = is_host ? rule_for(&impact->running->catalog, &host) : NULL;
        struct connected_host *user = old ? malloc(sizeof *user) : NULL;
        if (!user) {
            impact->lacks_memory |= old != NULL;
            continue;
        }
        *user = (struct connected_host){
            .next = impact->hosts[shard->index],
            .old = old,
            .next_rule = rule_for(&impact->next->catalog, &host),
            .target_stays = catalog_find_target(&impact->next->catalog, host.target_name)};
        user->is_repointed = user->next_rule && host.session &&
                             block_session_would_be_repointed(host.session, &user->next_rule->map);
        text_escape(user->name, sizeof user->name, host.host_name);
        impact->hosts[shard->index] = user;
    }
}

static void note_affected_host(struct impact *impact, const char *change, const struct disk *disk,
                               const struct connected_host *user) {
    char description[512], name[NAME_BYTES_MAX];
    text_escape(name, sizeof name, disk->config->name.text);
    (void)snprintf(description, sizeof description, "%s the disk '%s'", change, name);
    if (!json_object_get(impact->affected, description))
        json_object_set_new(impact->affected, description, json_object());
    impact->lacks_memory |= json_object_set_new(json_object_get(impact->affected, description),
                                                user->name, json_null()) != 0;
}

static int compare_disks(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct disk_mapping *)left)->disk,
              b = (uintptr_t)((const struct disk_mapping *)right)->disk;
    return (a > b) - (a < b);
}

/* `by_disk` is a sorted copy of the map, which is made when it is first needed. */
static bool has_disk(struct impact *impact, const struct disk_map *map,
                     struct disk_mapping **by_disk, const struct disk_mapping *lun) {
    if (map->count == 0)
        return false;
    if (!*by_disk && (*by_disk = malloc(map->count * sizeof *lun)))
        qsort(memcpy(*by_disk, map->entries, map->count * sizeof *lun), map->count, sizeof *lun,
              compare_disks);
    impact->lacks_memory |= !*by_disk;
    return *by_disk && bsearch(lun, *by_disk, map->count, sizeof *lun, compare_disks);
}

/* A host that loses its entry or its portal is meant to lose its disks, and that needs no force. */
static void assess_host(struct impact *impact, const struct connected_host *user) {
    struct disk_mapping *by_disk = NULL;
    if (user->is_repointed)
        impact->lacks_memory |=
            json_object_set_new(impact->repointed, user->name, json_null()) != 0;
    for (size_t index = 0; index < user->old->map.count; index++) {
        const struct disk_mapping *lun = &user->old->map.entries[index];
        const struct disk_mapping *kept =
            user->next_rule ? disk_map_find(&user->next_rule->map, lun->number) : NULL;
        if (kept && kept->disk == lun->disk)
            continue;
        const struct disk *disk = generation_find_disk(impact->running, block_disk_name(lun->disk));
        const char *change = generation_change_to(impact->next, disk);
        if (!change && user->next_rule)
            change = has_disk(impact, &user->next_rule->map, &by_disk, lun) ? "renumber" : "unmap";
        if (!change && !user->target_stays)
            change = "unmap";
        if (change)
            note_affected_host(impact, change, disk, user);
    }
    free(by_disk);
}

static void assess(struct server *server, struct impact *impact) {
    server_for_each_shard(server, list_hosts, impact);
    for (size_t index = 0; index < SHARDS_MAX; index++) {
        for (struct connected_host *user = impact->hosts[index], *next; user; user = next) {
            next = user->next;
            assess_host(impact, user);
            free(user);
        }
    }
}

bool apply_check_impact(struct action *action, const struct generation *next) {
    struct impact impact = {.running = action->server->generation,
                            .next = next,
                            .affected = json_object(),
                            .repointed = json_object()};
    const char *description, *host;
    json_t *hosts, *unused;
    bool is_safe = true;
    assess(action->server, &impact);
    json_object_foreach(impact.affected, description, hosts) {
        char names[300] = "";
        json_object_foreach(hosts, host, unused) {
            action_print(action, "! this would %s, which %s is using", description, host);
            (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
                           *names ? ", " : "", host);
        }
        if (is_safe)
            is_safe = fail(&action->error, EBUSY,
                           "this would %s, which is in use by %s; log those hosts out, or use "
                           "'penstock apply --force'",
                           description, names);
    }
    json_object_foreach(impact.repointed, host, unused) {
        action_print(
            action,
            "! warning: a LUN of %s would lead to another disk, which ends its connections. "
            "Penstock's client then checks the disk, but other hosts do not, and may write "
            "to the new one: remove the device on the host first",
            host);
    }
    json_decref(impact.repointed);
    json_decref(impact.affected);
    return impact.lacks_memory ? fail_for_memory(&action->error) : is_safe;
}
