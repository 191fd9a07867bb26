/* The actions on one disk or host: offline, online, accept, flush, disconnect and reservations. */
#include "base/bytes.h"
#include "base/log.h"
#include "base/text.h"
#include "block/observe.h"
#include "block/peer_report.h"
#include "server/admin/exports.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* After this the command fails, so that others can run; the work itself goes on. */
#define DISK_TIMEOUT_NS (60 * SECOND_NS)

static struct disk *find_disk(struct action *action) {
    const char *name = json_text_at(action->request, "name");
    struct disk *disk = generation_resolve_disk(action->server->generation, name,
                                                json_text_at(action->request, "path"));
    if (disk)
        return disk;
    fail(&action->error, ENOENT, "there is no disk '%.200s'; 'penstock status' lists them", name);
    return NULL;
}

/* A disk comes first, and then an export. It sets one of the two, or fails. */
static bool find_disk_or_export(struct action *action, struct disk **disk,
                                struct rpc_export **export) {
    const char *name = json_text_at(action->request, "name"),
               *path = json_text_at(action->request, "path");
    *disk = generation_resolve_disk(action->server->generation, name, path);
    *export = *disk ? NULL : server_find_export(action->server, name, path);
    return *disk || *export ||
           fail(&action->error, ENOENT,
                "there is no disk '%.200s', nor such an export; 'penstock status' lists them",
                name);
}

static bool is_idle(const void *disk) {
    return disk_is_idle(disk);
}

static bool await_disk(struct action *action, const struct disk *disk) {
    return server_await(action->server, is_idle, disk, DISK_TIMEOUT_NS) ||
           fail(&action->error, ETIMEDOUT,
                "the disk '%s' has not finished yet; 'penstock status' shows what it waits for",
                disk->config->name.text);
}

static bool was_flushed(struct action *action, const struct disk *disk) {
    return disk->flush_code == 0 ||
           fail(&action->error, disk->flush_code,
                "the disk '%s' was not flushed: %s; cached writes may be lost, so check its device",
                disk->config->name.text, flush_failure_text(disk->flush_code));
}

static bool report_outcome(struct action *action, const struct disk *disk, const char *outcome) {
    log_info("on request, the disk '%s' %s", disk->config->name.text, outcome);
    action_print(action, "the disk '%s' %s", disk->config->name.text, outcome);
    return true;
}

bool offline_action(struct action *action) {
    struct disk *disk;
    struct rpc_export *export;
    if (!find_disk_or_export(action, &disk, &export))
        return false;
    if (!disk)
        return export_offline_action(action, export);
    if (!disk_check_unpinned(disk, &action->error))
        return false;
    disk_set_desired_state(disk, DISK_OFFLINE);
    if (!await_disk(action, disk))
        return false;
    disk_forget_failed_flush(disk);
    return report_outcome(action, disk, "is offline") && was_flushed(action, disk);
}

static bool comes_online(struct action *action, struct disk *disk) {
    if (!await_disk(action, disk))
        return false;
    if (disk->is_online)
        return report_outcome(action, disk, "is online");
    return fail(&action->error, EIO, "the disk '%s' is still offline, and will be retried: %.400s",
                disk->config->name.text, disk->failure ? disk->failure->message : "no memory");
}

bool online_action(struct action *action) {
    struct disk *disk;
    struct rpc_export *export;
    if (!find_disk_or_export(action, &disk, &export))
        return false;
    if (!disk)
        return export_online_action(action, export);
    disk_set_desired_state(disk, DISK_SERVED);
    return comes_online(action, disk);
}

bool accept_action(struct action *action) {
    struct disk *disk = find_disk(action);
    if (!disk)
        return false;
    log_info("on request, accepting the disk '%s' as it is", disk->config->name.text);
    disk_accept(disk);
    return comes_online(action, disk);
}

bool flush_action(struct action *action) {
    struct disk *disk = find_disk(action);
    if (!disk)
        return false;
    disk_flush(disk);
    return await_disk(action, disk) && was_flushed(action, disk) &&
           report_outcome(action, disk,
                          disk->is_online ? "was flushed" : "has nothing to flush: it is offline");
}

struct eviction {
    const char *name;
    struct address address;
    bool is_address;
    atomic_uint count;
};

static bool is_evicted(const struct eviction *eviction, const struct peer_report *host) {
    if (!eviction->is_address)
        return host->host_name && strcasecmp(host->host_name, eviction->name) == 0;
    uint16_t port = address_port(&eviction->address);
    return address_same_host(&eviction->address, &host->remote) &&
           (port == 0 || port == address_port(&host->remote));
}

static void evict(void *context, struct shard *shard) {
    struct eviction *eviction = context;
    list_each (node, &shard->peers) {
        struct peer *peer = container_of(node, struct peer, node);
        struct peer_report host;
        if (peer_describe(peer, &host) && is_evicted(eviction, &host)) {
            peer->close(peer, "the administrator disconnected it");
            eviction->count++;
        }
    }
}

bool disconnect_action(struct action *action) {
    struct eviction eviction = {.name = json_text_at(action->request, "name")};
    eviction.is_address = address_parse(&eviction.address, eviction.name, 0);
    server_for_each_shard(action->server, evict, &eviction);
    unsigned count = eviction.count;
    if (count == 0)
        return fail(&action->error, ENOENT,
                    "'%.240s' is not connected; 'penstock status' lists the hosts", eviction.name);
    log_info("on request, disconnected %s: %u connection%s", eviction.name, count,
             count == 1 ? "" : "s");
    action_print(action, "ended %u connection%s", count, count == 1 ? "" : "s");
    return true;
}

static void print_registration(struct action *action, const struct registration_report *entry) {
    const char *role = entry->holds ? ", holder" : "";
    if (entry->is_whole_host)
        action_print(action, "  key 0x%016" PRIx64 " %s (host id %s) on every port of %s%s",
                     entry->key, entry->host,
                     hexadecimal_text(entry->host_port, sizeof entry->host_port).text,
                     entry->target, role);
    else
        action_print(action, "  key 0x%016" PRIx64 " %s (isid %012" PRIx64 ") on port %u of %s%s",
                     entry->key, entry->host, get_be64(entry->host_port) >> 16,
                     entry->relative_port, entry->target, role);
}

static bool list_reservations(struct action *action, const struct disk *disk) {
    struct block_disk_report *report = block_disk_describe(disk->block);
    if (!report)
        return fail_for_memory(&action->error);
    log_info("on request, listed the reservations of the disk '%s'", disk->config->name.text);
    if (disk->failure && !disk->is_online)
        action_print(action, "the disk is offline, and its stored reservations may be unread: %s",
                     disk->failure->message);
    if (*report->reserver)
        action_print(action, "reserved by %s, with RESERVE", report->reserver);
    action_print(action, "persistent reservation: %s", report->reservation_name);
    action_print(action, "registrations: %zu%s", report->registration_count,
                 report->reservations_persist ? ", kept across restarts" : "");
    for (size_t index = 0; index < report->registration_count; index++)
        print_registration(action, &report->registrations[index]);
    free(report);
    return true;
}

bool reservations_action(struct action *action) {
    struct disk *disk = find_disk(action);
    if (!disk)
        return false;
    if (!json_is_true(json_object_get(action->request, "clear")))
        return list_reservations(action, disk);
    disk_clear_reservations(disk);
    if (!await_disk(action, disk))
        return false;
    if (disk->clear_code)
        return fail(&action->error, disk->clear_code,
                    "cannot clear the reservations: %s; check the state directory",
                    errno_text(disk->clear_code));
    return report_outcome(action, disk, "has had its reservations cleared");
}
