/* Finds the hosts that a new configuration would take a disk from. The shards only say who is
 * connected, so that their I/O does not wait for the comparison. */
#include "scsi/transport.h"
#include "server/action.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct user {
    struct user *next;
    const struct host_rule *old, *coming; /* `coming` may be NULL */
    bool target_stays, is_repointed;
    char name[NAME_BYTES_MAX];
};

struct harm {
    const struct edition *running, *next;
    struct user *users[SHARDS_MAX];
    json_t *victims;   /* maps what would be done to a disk to the set of hosts that are using it */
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
                                  host->scsi_protocol, &refusal)
                  : NULL;
}

static void list_users(void *context, struct shard *shard) {
    struct harm *harm = context;
    list_each (node, &shard->peers) {
        struct peer_report host;
        bool is_host =
            peer_describe(container_of(node, struct peer, node), &host) && host.target_name;
        const struct host_rule *old = is_host ? rule_for(&harm->running->catalog, &host) : NULL;
        struct user *user = old ? malloc(sizeof *user) : NULL;
        if (!user) {
            harm->lacks_memory |= old != NULL;
            continue;
        }
        *user = (struct user){.next = harm->users[shard->index],
                              .old = old,
                              .coming = rule_for(&harm->next->catalog, &host),
                              .target_stays =
                                  catalog_find_target(&harm->next->catalog, host.target_name)};
        user->is_repointed = user->coming && host.session &&
                             scsi_session_would_be_repointed(host.session, &user->coming->map);
        text_escape(user->name, sizeof user->name, host.host_name);
        harm->users[shard->index] = user;
    }
}

static void note_victim(struct harm *harm, const char *fate, const struct disk *disk,
                        const struct user *user) {
    char deed[512], name[NAME_BYTES_MAX];
    text_escape(name, sizeof name, disk->config->name.text);
    (void)snprintf(deed, sizeof deed, "%s the disk '%s'", fate, name);
    if (!json_object_get(harm->victims, deed))
        json_object_set_new(harm->victims, deed, json_object());
    harm->lacks_memory |=
        json_object_set_new(json_object_get(harm->victims, deed), user->name, json_null()) != 0;
}

static int compare_disks(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct disk_mapping *)left)->disk,
              b = (uintptr_t)((const struct disk_mapping *)right)->disk;
    return (a > b) - (a < b);
}

/* `by_disk` is a sorted copy of the map, which is made when it is first needed. */
static bool has_disk(struct harm *harm, const struct disk_map *map, struct disk_mapping **by_disk,
                     const struct disk_mapping *lun) {
    if (map->count == 0)
        return false;
    if (!*by_disk && (*by_disk = malloc(map->count * sizeof *lun)))
        qsort(memcpy(*by_disk, map->entries, map->count * sizeof *lun), map->count, sizeof *lun,
              compare_disks);
    harm->lacks_memory |= !*by_disk;
    return *by_disk && bsearch(lun, *by_disk, map->count, sizeof *lun, compare_disks);
}

/* A host that loses its entry or its portal is meant to lose its disks, and that needs no force. */
static void assess_user(struct harm *harm, const struct user *user) {
    struct disk_mapping *by_disk = NULL;
    if (user->is_repointed)
        harm->lacks_memory |= json_object_set_new(harm->repointed, user->name, json_null()) != 0;
    for (size_t index = 0; index < user->old->map.count; index++) {
        const struct disk_mapping *lun = &user->old->map.entries[index];
        const struct disk_mapping *kept =
            user->coming ? disk_map_find(&user->coming->map, lun->number) : NULL;
        if (kept && kept->disk == lun->disk)
            continue;
        const struct disk *disk = edition_find_disk(harm->running, block_disk_name(lun->disk));
        const char *fate = edition_fate_of(harm->next, disk);
        if (!fate && user->coming)
            fate = has_disk(harm, &user->coming->map, &by_disk, lun) ? "renumber" : "unmap";
        if (!fate && !user->target_stays)
            fate = "unmap";
        if (fate)
            note_victim(harm, fate, disk, user);
    }
    free(by_disk);
}

static void assess(struct server *server, struct harm *harm) {
    server_visit(server, list_users, harm);
    for (size_t index = 0; index < SHARDS_MAX; index++) {
        for (struct user *user = harm->users[index], *next; user; user = next) {
            next = user->next;
            assess_user(harm, user);
            free(user);
        }
    }
}

bool change_is_harmless(struct action *action, const struct edition *next) {
    struct harm harm = {.running = action->server->edition,
                        .next = next,
                        .victims = json_object(),
                        .repointed = json_object()};
    const char *deed, *host;
    json_t *hosts, *unused;
    bool harmless = true;
    assess(action->server, &harm);
    json_object_foreach(harm.victims, deed, hosts) {
        char names[300] = "";
        json_object_foreach(hosts, host, unused) {
            action_say(action, "! this would %s, which %s is using", deed, host);
            (void)snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
                           *names ? ", " : "", host);
        }
        if (harmless)
            harmless = fail(&action->error, EBUSY,
                            "this would %s, which is in use by %s; log those hosts out, or use "
                            "'penstock apply --force'",
                            deed, names);
    }
    json_object_foreach(harm.repointed, host, unused) {
        action_say(action,
                   "! warning: a LUN of %s would lead to another disk, which ends its connections. "
                   "Penstock's client then checks the disk, but other hosts do not, and may write "
                   "to the new one: remove the device on the host first",
                   host);
    }
    json_decref(harm.repointed);
    json_decref(harm.victims);
    return harm.lacks_memory ? fail_for_memory(&action->error) : harmless;
}
