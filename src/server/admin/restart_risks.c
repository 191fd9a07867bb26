/* Finds what a restart would lose, and the stores that would hold it up. */
#include "server/admin/restart.h"

#include "block/observe.h"
#include "nfs/files/shard/offline.h"
#include "nfs/server.h"
#include "rpc/meter.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

#define STORES_NS (20 * SECOND_NS)
#define POLL_NS (5 * MILLISECOND_NS)

/* ---- Losses ---- */

struct loss_list {
    json_t *lines;
    struct error first;
    size_t count;
};

static void note_loss(struct loss_list *losses, const char *what, const char *name) {
    struct error loss;
    fail(&loss, EBUSY, "%s '%.200s'", what, name);
    if (losses->count++ == 0)
        losses->first = loss;
    json_array_append_new(losses->lines, json_text(loss.message));
}

/* Ceph keeps a shared disk's registrations, whatever its hosts asked for. */
static bool list_disk_losses(struct loss_list *losses, const struct disk *disk,
                             struct error *error) {
    const char *name = disk->config->name.text;
    if (disk->pin_count > 0)
        return fail(error, EBUSY, "the disk '%.200s' is %s; restart when that is over", name,
                    disk->pinned_for);
    struct block_disk_report *report = block_disk_describe(disk->block);
    if (!report)
        return fail_for_memory(error);
    if (disk->config->kind == DISK_RAM)
        note_loss(losses, "the content of the RAM disk", name);
    if (*report->reserver)
        note_loss(losses, "a host's RESERVE of the disk", name);
    if (report->registration_count > 0 && !report->reservations_persist &&
        disk->config->kind != DISK_RBD)
        note_loss(losses, "the keys and reservations, made without APTPL or PTPL, of the disk",
                  name);
    free(report);
    return true;
}

static struct rpc_export *export_at_index(const struct server *server, size_t index) {
    struct nfs_server *nfs = server->services.nfs;
    return nfs ? file_layer_rpc_export(nfs_server_files(nfs), index) : NULL;
}

static bool is_export_missing(struct file_layer *layer, size_t index) {
    return file_layer_export_state(layer, index) == EXPORT_OFFLINE ||
           file_layer_export_path_code(layer, index) != 0;
}

/* Clients cannot reclaim a lock while its export is offline. Until the exports have been probed,
 * one that seems to be missing may be back. */
static void list_export_losses(struct loss_list *losses, const struct server *server,
                               bool were_probed) {
    struct nfs_server *nfs = server->services.nfs;
    const struct rpc_export *export;
    for (size_t index = 0; (export = export_at_index(server, index)); index++) {
        bool is_offline =
            export->is_paused || (were_probed && is_export_missing(nfs_server_files(nfs), index));
        if (is_offline && lock_count_in_export(nfs_server_locks(nfs), export->path) > 0)
            note_loss(losses, "the locks in the offline export", export->path);
    }
}

bool restart_check_losses(struct action *action, bool is_last) {
    const struct server *server = action->server;
    struct loss_list losses = {.lines = json_array()};
    bool is_listed = true, is_forced = restart_is_forced(action);
    for (size_t index = 0; is_listed && index < server->generation->config->disks_count; index++)
        is_listed = list_disk_losses(&losses, server->generation->disks[index], &action->error);
    list_export_losses(&losses, server, is_last);
    for (size_t index = 0; is_listed && (is_last || !is_forced) && index < losses.count; index++)
        action_print(action, "! this %s %s", is_forced ? "loses" : "would lose",
                     json_string_value(json_array_get(losses.lines, index)));
    json_decref(losses.lines);
    if (!is_listed || is_forced || losses.count == 0)
        return is_listed;
    return fail(&action->error, EBUSY,
                "a restart would lose %.300s%s; if you accept that, use 'penstock restart --force'",
                losses.first.message, losses.count > 1 ? ", and more" : "");
}

/* ---- Stores that do not answer ---- */

/* Looks for a store that has been silent since the search began. */
struct stall_search {
    const struct server *server;
    uint64_t start_ns;
    _Atomic(const char *) name;
};

static void note_stalled_call(void *context, const struct rpc_trace_record *record) {
    struct stall_search *search = context;
    if (record->is_running && record->held_ns >= monotonic_ns() - search->start_ns)
        search->name = record->report->export->path;
}

static void search_shard(void *context, struct shard *shard) {
    struct stall_search *search = context;
    const struct server *server = search->server;
    uint64_t waited_ns = monotonic_ns() - search->start_ns;
    for (size_t index = 0; index < server->generation->config->disks_count; index++) {
        const struct disk *disk = server->generation->disks[index];
        if (block_disk_silence_ns(disk->block, shard) >= waited_ns)
            search->name = disk->config->name.text;
    }
    if (server->services.nfs)
        rpc_list_calls(nfs_server_service(server->services.nfs)->meter, shard, note_stalled_call,
                       search);
}

static void search_stores(struct server *server, struct stall_search *search) {
    const struct rpc_export *export;
    search->name = NULL;
    for (size_t index = 0; (export = export_at_index(server, index)); index++)
        if (export_is_being_probed(export))
            search->name = export->path;
    server_for_each_shard(server, search_shard, search);
}

static bool are_disks_idle(const void *disks) {
    return disks_are_idle(disks);
}

static const char *name_of_busy_disk(const struct generation *generation) {
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (!disk_is_idle(generation->disks[index]))
            return generation->config->disks[index].name.text;
    return "a disk that was removed";
}

bool restart_check_stores(struct action *action) {
    struct server *server = action->server;
    const struct generation *generation = server->generation;
    struct stall_search search = {.server = server, .start_ns = monotonic_ns()};
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->is_online)
            disk_flush(generation->disks[index]);
    struct rpc_export *export;
    for (size_t index = 0; (export = export_at_index(server, index)); index++)
        export_start_probe(export, server->runtime.control);
    if (!server_await(server, are_disks_idle, server->disks, STORES_NS))
        search.name = name_of_busy_disk(generation);
    else
        search_stores(server, &search);
    while (search.name && !server->must_stop && monotonic_ns() - search.start_ns < STORES_NS) {
        loop_turn(server->runtime.control, POLL_NS);
        search_stores(server, &search);
    }
    if (server->must_stop)
        return fail(&action->error, EINTR, "the server is stopping");
    return !search.name ||
           fail(&action->error, ETIMEDOUT,
                "the storage of '%.200s' has not finished its work in %u seconds, and would hold "
                "up every other; restart once it answers",
                search.name, (unsigned)(STORES_NS / SECOND_NS));
}
