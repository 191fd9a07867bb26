/* Finds the connected hosts that a new configuration would take a disk from. Each shard only lists
 * its hosts, and the main thread compares their LUN maps, so that I/O does not wait for that. */
#include "block/peer_report.h"
#include "block/session.h"
#include "server/admin/apply.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct connected_host {
    struct connected_host *next;
    const struct host_rule *old;       /* the rule that admits it now */
    const struct host_rule *next_rule; /* the one that would, or NULL */
    bool target_stays, is_repointed, is_nvme;
    char name[NAME_BYTES_MAX];
};

struct impact {
    const struct generation *running, *next;
    struct connected_host *hosts[SHARDS_MAX];
    json_t
        *affected; /* maps a disk's name to what would be done to it, and that to a set of hosts */
    json_t *repointed; /* maps a host to "LUN" or "namespace", if one would lead to another disk */
    atomic_bool lacks_memory;
};

static const struct host_rule *rule_for(const struct catalog *catalog,
                                        const struct peer_report *host) {
    const char *refusal;
    const struct catalog_target *target = catalog_find_target(catalog, host->target_name);
    if (!target)
        return NULL;
    const struct catalog_portal *portal =
        catalog_find_portal(target, &host->local, host->portal_protocol);
    if (!portal)
        return NULL;
    return catalog_admit(target, portal, host->host_name, &host->remote, host->cannot_authenticate,
                         &refusal);
}

static void list_hosts(void *context, struct shard *shard) {
    struct impact *impact = context;
    list_each (node, &shard->peers) {
        struct peer_report host;
        if (!peer_describe(container_of(node, struct peer, node), &host) || !host.target_name)
            continue;
        const struct host_rule *old = rule_for(&impact->running->catalog, &host);
        if (!old)
            continue;
        struct connected_host *connected = malloc(sizeof *connected);
        if (!connected) {
            impact->lacks_memory = true;
            continue;
        }
        *connected = (struct connected_host){
            .next = impact->hosts[shard->index],
            .old = old,
            .is_nvme = host.portal_protocol & USES_OF_NVME,
            .next_rule = rule_for(&impact->next->catalog, &host),
            .target_stays = catalog_find_target(&impact->next->catalog, host.target_name)};
        connected->is_repointed =
            connected->next_rule && host.session &&
            block_session_would_be_repointed(host.session, &connected->next_rule->map);
        text_escape(connected->name, sizeof connected->name, host.host_name);
        impact->hosts[shard->index] = connected;
    }
}

static json_t *member_of(json_t *object, const char *key) {
    if (!json_object_get(object, key))
        json_object_set_new_nocheck(object, key, json_object());
    return json_object_get(object, key);
}

static void note_affected_host(struct impact *impact, const char *change, const struct disk *disk,
                               const struct connected_host *connected) {
    json_t *hosts = member_of(member_of(impact->affected, disk->config->name.text), change);
    impact->lacks_memory |= json_object_set_new(hosts, connected->name, json_null()) != 0;
}

static int compare_disks(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct disk_mapping *)left)->disk,
              b = (uintptr_t)((const struct disk_mapping *)right)->disk;
    return compare64(a, b);
}

/* Whether `map` has the disk of `lun` under any number. `by_disk` is a sorted copy of the map,
 * which is made when it is first needed. */
static bool has_disk(struct impact *impact, const struct disk_map *map,
                     struct disk_mapping **by_disk, const struct disk_mapping *lun) {
    if (map->count == 0)
        return false;
    if (!*by_disk) {
        *by_disk = malloc(map->count * sizeof *lun);
        if (!*by_disk) {
            impact->lacks_memory = true;
            return false;
        }
        memcpy(*by_disk, map->entries, map->count * sizeof *lun);
        qsort(*by_disk, map->count, sizeof *lun, compare_disks);
    }
    return bsearch(lun, *by_disk, map->count, sizeof *lun, compare_disks);
}

/* Notes each disk that the host would lose. If the target stays and no longer admits the host, the
 * administrator meant it to lose its disks, and that needs no --force. */
static void assess_host(struct impact *impact, const struct connected_host *connected) {
    struct disk_mapping *by_disk = NULL;
    if (connected->is_repointed)
        impact->lacks_memory |=
            json_object_set_new(impact->repointed, connected->name,
                                json_string(connected->is_nvme ? "namespace" : "LUN")) != 0;
    for (size_t index = 0; index < connected->old->map.count; index++) {
        const struct disk_mapping *lun = &connected->old->map.entries[index];
        const struct disk_mapping *kept =
            connected->next_rule ? disk_map_find(&connected->next_rule->map, lun->number) : NULL;
        if (kept && kept->disk == lun->disk)
            continue;
        const struct disk *disk = generation_find_disk(impact->running, block_disk_name(lun->disk));
        const char *change = generation_change_to(impact->next, disk);
        if (!change && connected->next_rule)
            change =
                has_disk(impact, &connected->next_rule->map, &by_disk, lun) ? "renumber" : "unmap";
        if (!change && !connected->target_stays)
            change = "unmap";
        if (change)
            note_affected_host(impact, change, disk, connected);
    }
    free(by_disk);
}

static void assess(struct server *server, struct impact *impact) {
    server_for_each_shard(server, list_hosts, impact);
    for (size_t index = 0; index < SHARDS_MAX; index++) {
        for (struct connected_host *connected = impact->hosts[index], *next; connected;
             connected = next) {
            next = connected->next;
            assess_host(impact, connected);
            free(connected);
        }
    }
}

static const struct disk *resolve(const struct generation *generation, const json_t *forced) {
    return generation_resolve_disk(generation, json_text_at(forced, "name"),
                                   json_text_at(forced, "path"));
}

bool apply_names_disk(const struct action *action, const struct generation *generation,
                      const struct disk *disk) {
    size_t index;
    json_t *forced;
    json_array_foreach(json_object_get(action->request, "forced_disks"), index, forced) {
        if (resolve(generation, forced) == disk)
            return true;
    }
    return false;
}

/* Returns the set of the running disks that `--force DISK` names. A word that names none is no
 * failure, so that a command which has removed its disk can be repeated. */
static json_t *find_forced_disks(struct action *action, struct impact *impact) {
    size_t index;
    json_t *forced, *names = json_object();
    json_array_foreach(json_object_get(action->request, "forced_disks"), index, forced) {
        const struct disk *disk = resolve(impact->running, forced);
        if (disk)
            member_of(names, disk->config->name.text);
        else if (!resolve(impact->next, forced))
            apply_report(action, "warnings", "there is no disk '%s' to force",
                         json_text_at(forced, "name"));
    }
    return names;
}

/* Returns the refusal that the change earns unless it is forced. */
static struct error report_use(struct action *action, const char *disk, const char *change,
                               json_t *hosts, bool is_forced) {
    char names[260] = "";
    const char *host;
    json_t *unused, *list = json_array();
    json_object_foreach(hosts, host, unused) {
        action_print(action, "! this would %s the disk '%s', which %s is using", change, disk,
                     host);
        (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
                       *names ? ", " : "", host);
        json_array_append_new(list, json_text(host));
    }
    json_array_append_new(json_object_get(action->result, "in_use"),
                          json_pack("{sosssosb}", "disk", json_text(disk), "change", change,
                                    "hosts", list, "forced", is_forced));
    struct error refusal;
    fail(&refusal, EBUSY,
         "this would %s the disk '%.70s', which is in use by %s; log those hosts out, or use "
         "'penstock apply --force %.70s'",
         change, disk, names, disk);
    return refusal;
}

static bool report_uses(struct action *action, struct impact *impact) {
    json_t *changes, *hosts, *forced = find_forced_disks(action, impact);
    const char *disk, *change;
    bool is_safe = true, forces_all = json_is_true(json_object_get(action->request, "force"));
    json_object_foreach(impact->affected, disk, changes) {
        bool is_forced = forces_all || json_object_get(forced, disk);
        json_object_foreach(changes, change, hosts) {
            struct error refusal = report_use(action, disk, change, hosts, is_forced);
            if (is_safe && !is_forced)
                action->error = refusal;
            is_safe &= is_forced;
        }
    }
    json_decref(forced);
    return is_safe;
}

bool apply_check_impact(struct action *action, const struct generation *next) {
    struct impact impact = {.running = action->server->generation,
                            .next = next,
                            .affected = json_object(),
                            .repointed = json_object()};
    const char *host;
    json_t *noun;
    assess(action->server, &impact);
    bool is_safe = report_uses(action, &impact);
    json_object_foreach(impact.repointed, host, noun) {
        apply_report(
            action, "warnings",
            "a %s of %s would lead to another disk, which ends its connections. "
            "Penstock's client then checks the disk, but other hosts do not, and may write "
            "to the new one: remove the device on the host first",
            json_string_value(noun), host);
    }
    json_decref(impact.repointed);
    json_decref(impact.affected);
    return impact.lacks_memory ? fail_for_memory(&action->error) : is_safe;
}
