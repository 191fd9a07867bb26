/* The disk of a freeze or a clone, and whether this server can hold all writes to it. */
#include "server/admin/backup/backup.h"

#include "store/cluster.h"

#include <errno.h>

static bool check_no_other_gateway(const struct disk *disk, struct error *error) {
    struct cluster *cluster = disk->cluster;
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    if (!cluster)
        return true;
    if (cluster->has_unread_gateways || !cluster->operations->holds_lease(cluster))
        return fail(error, EBUSY,
                    "another gateway may have begun to serve the disk '%s', and its writes cannot "
                    "be held from here; use 'rbd snap create', or try again in a few seconds",
                    disk->config->name.text);
    size_t count = cluster->operations->gateways(cluster, gateways);
    for (size_t index = 0; index < count; index++)
        if (gateways[index].is_serving && gateways[index].number != cluster->gateway_number)
            return fail(error, EBUSY,
                        "the gateway on %s serves the disk '%s' too, and its writes cannot be held "
                        "from here; use 'rbd snap create', or take the disk offline there",
                        gateways[index].name, disk->config->name.text);
    return true;
}

static bool refuse_offline_disk(const struct disk *disk, struct error *error) {
    return fail(error, EIO, "the disk '%s' is offline; 'penstock status' says why",
                disk->config->name.text);
}

bool backup_begin(struct backup_source *source, struct action *action, const char *pinned_for) {
    const char *name = json_text_at(action->request, "name");
    struct disk *disk = generation_resolve_disk(action->server->generation, name,
                                                json_text_at(action->request, "path"));
    if (!disk)
        return fail(&action->error, ENOENT,
                    "there is no disk '%.200s'; 'penstock status' lists them", name);
    if (disk->config->kind == DISK_PASSTHROUGH)
        return fail(&action->error, ENOTSUP,
                    "the disk '%s' is a pass-through device, so only the device knows which "
                    "commands change it; serve it with 'path' instead",
                    disk->config->name.text);
    if (!check_no_other_gateway(disk, &action->error))
        return false;
    *source =
        (struct backup_source){action->server, action->origin, disk, disk_pin(disk, pinned_for)};
    if (!source->store)
        return refuse_offline_disk(disk, &action->error);
    action->origin->is_kept = true;
    return true;
}

bool backup_may_go_on(const struct backup_source *source, struct error *error) {
    struct disk *disk = source->disk;
    if (source->request->is_abandoned)
        return fail(error, ECANCELED, "the command for the disk '%s' was interrupted",
                    disk->config->name.text);
    if (source->server->must_stop)
        return fail(error, ECANCELED, "the server is stopping");
    if (!disk->is_online || disk_has_fault(disk))
        return refuse_offline_disk(disk, error);
    return check_no_other_gateway(disk, error);
}

void backup_refuse(struct control_request *request, const struct error *error) {
    control_request_finish(
        request, json_pack("{sosi}", "error", json_text(error->message), "status", ACTION_FAILED));
}
