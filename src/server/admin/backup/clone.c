/* `penstock disk clone`. An action starts it, a worker makes the file, and the same request is then
 * queued again, for the action that makes that file a disk. */
#include "base/log.h"
#include "block/observe.h"
#include "server/admin/backup/backup.h"
#include "server/disks/copier.h"
#include "server/disks/open.h"
#include "server/provision/disks.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { CLONES_MAX = 64 }; /* at once; each has a thread */

struct clone {
    struct backup_source source;
    json_t *settings;         /* of the new disk */
    struct config_disk place; /* only its `location`, and an `owner` that has the exports */
    struct list followers;    /* requests for the same name or path, which wait for this one */
    struct timer check;
    struct list_node node;
    struct error error; /* its code is 0 until something fails */

    /* The worker's, while it has the job. */
    struct work_queue work_queue;
    struct job job;
    struct disk_copy copy;
    struct clone_file file;
    bool is_copied;
    struct error copy_error;
};

static void free_clone(struct clone *clone) {
    timer_cancel(clone->source.server->runtime.control, &clone->check);
    list_splice(&clone->source.server->requests, &clone->followers);
    list_remove(&clone->node);
    disk_unpin(clone->source.disk);
    config_destroy(clone->place.owner);
    json_decref(clone->settings);
    free(clone);
}

static void run_on_worker(struct clone *clone, void (*run)(struct job *),
                          void (*done)(struct job *)) {
    clone->job = (struct job){.run = run, .done = done};
    job_submit(&clone->work_queue, clone->source.server->runtime.control, &clone->job);
}

/* ---- Failing ---- */

static void discard_file(struct job *job) {
    clone_file_discard(&container_of(job, struct clone, job)->file);
}

static void report_failed_clone(struct job *job) {
    struct clone *clone = container_of(job, struct clone, job);
    log_warning("disk clone failed: %s", clone->error.message);
    backup_refuse(clone->source.request, &clone->error);
    free_clone(clone);
}

static void give_up(struct clone *clone) {
    timer_cancel(clone->source.server->runtime.control, &clone->check);
    run_on_worker(clone, discard_file, report_failed_clone);
}

static void check_clone(struct timer *timer) {
    struct clone *clone = container_of(timer, struct clone, check);
    struct list_node *queued = &clone->source.request->node;
    if (backup_may_go_on(&clone->source, &clone->error)) {
        timer_start(clone->source.server->runtime.control, timer, BACKUP_CHECK_NS);
    } else if (list_is_linked(queued)) {
        list_remove(queued);
        give_up(clone);
    } else {
        clone->copy.must_stop = true;
    }
}

/* ---- Copying ---- */

static void make_clone_file(struct job *job) {
    struct clone *clone = container_of(job, struct clone, job);
    struct error *error = &clone->copy_error;
    char location[PATH_MAX];
    clone->is_copied = disk_resolve_path(&clone->place, location, error) &&
                       clone_file_create(&clone->file, location, clone->copy.size_bytes, error) &&
                       disk_copy_run(&clone->copy, error) && clone_file_stage(&clone->file, error);
}

static void queue_last_step(struct job *job) {
    struct clone *clone = container_of(job, struct clone, job);
    if (!clone->error.code && !clone->is_copied)
        clone->error = clone->copy_error;
    if (clone->error.code)
        give_up(clone);
    else
        list_append(&clone->source.server->requests, &clone->source.request->node);
}

/* The hosts of a device were told its physical blocks, which the new file knows nothing of. */
static bool keep_geometry(struct clone *clone) {
    const struct disk *disk = clone->source.disk;
    const struct store *store = clone->source.store;
    struct block_disk_report *report = block_disk_describe(disk->block);
    if (!report)
        return false;
    uint32_t block_bytes = report->block_bytes;
    uint32_t physical_bytes = disk->config->options.physical_block_bytes;
    clone->copy.size_bytes = report->size_bytes;
    free(report);
    if (!physical_bytes && store->is_block_device)
        physical_bytes = store->physical_block_bytes;
    return json_object_set_new(clone->settings, "block_size", json_sprintf("%u", block_bytes)) ==
               0 &&
           (physical_bytes <= block_bytes ||
            json_object_set_new(clone->settings, "physical_block_size",
                                json_sprintf("%u", physical_bytes)) == 0);
}

static bool start_clone(struct action *action, json_t *settings) {
    struct server *server = action->server;
    struct clone *clone = calloc(1, sizeof *clone);
    if (!clone)
        return fail_for_memory(&action->error);
    if (!backup_begin(&clone->source, action, "being cloned")) {
        free(clone);
        return false;
    }
    const char *path = json_text_at(settings, "path");
    clone->settings = json_incref(settings);
    clone->place.location = path;
    clone->place.owner = config_retain(server->generation->config);
    clone->file = clone_file_at(path);
    clone->copy.disk = clone->source.disk->block;
    clone->copy.store = clone->source.store;
    clone->copy.shard = reactors_shards(server->runtime.reactors)[0];
    clone->copy.file = &clone->file;
    clone->check.expired = check_clone;
    list_init(&clone->followers);
    list_append(&server->clones, &clone->node);
    work_queue_init(&clone->work_queue, server->runtime.workers, 1);
    if (!keep_geometry(clone)) {
        fail_for_memory(&clone->error);
        give_up(clone);
        return true;
    }
    log_info("on request, cloning the disk '%s' to %s", clone->source.disk->config->name.text,
             path);
    timer_start(server->runtime.control, &clone->check, BACKUP_CHECK_NS);
    run_on_worker(clone, make_clone_file, queue_last_step);
    return true;
}

/* ---- The two actions ---- */

/* Other commands have run since the first check. */
static bool add_disk(struct action *action, struct clone *clone) {
    bool exists = false;
    timer_cancel(action->server->runtime.control, &clone->check);
    if (!backup_may_go_on(&clone->source, &action->error) ||
        !provision_check_disk(action, clone->settings, &exists))
        return false;
    if (exists)
        return fail(&action->error, EEXIST, "another command has made the disk '%s' meanwhile",
                    json_text_at(clone->settings, "name"));
    if (!provision_add_disk(action, clone->settings, clone->file.staged_path))
        return false;
    json_set_count(action->result, "shared_bytes", clone->copy.shared_bytes);
    return true;
}

static bool finish_clone(struct action *action, struct clone *clone) {
    if (add_disk(action, clone)) {
        action->origin->is_kept = false;
        clone_file_keep(&clone->file);
        free_clone(clone);
    } else {
        clone->error = action->error;
        give_up(clone);
    }
    return true;
}

static bool has_same_text(const json_t *a, const json_t *b, const char *key) {
    return strcmp(json_text_at(a, key), json_text_at(b, key)) == 0;
}

/* A driver that has timed out repeats its command, perhaps while the first is still copying. */
static bool follow_or_start(struct action *action, json_t *settings) {
    size_t count = 0;
    list_each (node, &action->server->clones) {
        struct clone *other = container_of(node, struct clone, node);
        if (has_same_text(other->settings, settings, "name") ||
            has_same_text(other->settings, settings, "path")) {
            action->origin->is_kept = true;
            list_append(&other->followers, &action->origin->node);
            return true;
        }
        count++;
    }
    if (count >= CLONES_MAX)
        return fail(&action->error, EBUSY,
                    "%d clones are being made, which is the limit; repeat the command afterwards",
                    CLONES_MAX);
    if (is_device_path(json_text_at(settings, "path")))
        return fail(&action->error, EINVAL,
                    "a clone is a new file, and never a device; give another --path");
    return start_clone(action, settings);
}

/* A name may pass to another disk, so a clone's record has its source's identity too. A command may
 * be repeated after the source has gone, and then only the name can be compared. */
static json_t *describe_source(const struct action *action, const json_t *settings) {
    const struct generation *generation = action->server->generation;
    const char *name = json_text_at(action->request, "name");
    const struct disk *disk = generation_resolve_disk(generation, name, "");
    if (disk)
        return json_pack("{ssss}", "name", name, "naa", naa_text(disk->identity.naa).text);
    const struct provision *record = provisions_find(
        generation->provisions,
        &(struct provision_key){PROVISION_DISK, json_text_at(settings, "name"), ""});
    const json_t *recorded = record ? json_object_get(record->document, "cloned_from") : NULL;
    return json_pack("{sssO*}", "name", name, "naa", json_object_get(recorded, "naa"));
}

bool clone_action(struct action *action) {
    list_each (node, &action->server->clones) {
        struct clone *clone = container_of(node, struct clone, node);
        if (clone->source.request == action->origin)
            return finish_clone(action, clone);
    }
    action->origin->is_kept = false; /* it may have followed another */
    if (action->origin->is_abandoned)
        return true;
    json_t *settings = json_deep_copy(json_object_get(action->request, "settings"));
    bool exists = false;
    bool has_succeeded =
        (json_object_set_new(settings, "cloned_from", describe_source(action, settings)) == 0 ||
         fail_for_memory(&action->error)) &&
        provision_check_disk(action, settings, &exists) &&
        (exists || follow_or_start(action, settings));
    json_decref(settings);
    return has_succeeded;
}
