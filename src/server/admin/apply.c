/* `penstock apply`: loads a configuration, prints how it differs from the running one, and switches
 * to it unless that would take a disk from a connected host. */
#include "server/admin/apply.h"
#include "base/log.h"
#include "config/difference.h"
#include "config/load/load.h"
#include "server/instance/last_good.h"
#include "server/instance/reconfigure.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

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

static void print_listener_problem(void *context, const struct listener_report *listener) {
    if (listener->problem)
        apply_report(context, "problems", "%s; it will be retried", listener->problem);
}

static void print_problems(struct action *action) {
    const struct generation *generation = action->server->generation;
    for (size_t index = 0; index < generation->config->disks_count; index++) {
        const struct disk *disk = generation->disks[index];
        if (disk->desired_state == DISK_SERVED && (disk->failure || !disk->is_online))
            apply_report(action, "problems", "the disk '%s' %s: %s", disk->config->name.text,
                         disk->is_online ? "did not grow" : "is offline, and will be retried",
                         disk->failure ? disk->failure->message : "it is slow to open");
    }
    listeners_each(action->server->listeners, print_listener_problem, action);
    if (action->server->last_good_problem.code)
        apply_report(action, "problems", "%s", action->server->last_good_problem.message);
}

static bool has_flag(const struct action *action, const char *name) {
    return json_is_true(json_object_get(action->request, name));
}

static bool list_changes(struct action *action, const struct generation *next) {
    json_t *changes = config_difference(action->server->generation->base, next->base);
    if (json_object_set_new(action->result, "changes", changes) != 0 ||
        json_array_extend(action->lines, changes) != 0)
        return fail_for_memory(&action->error);
    if (json_array_size(changes) == 0)
        action_print(action, "no difference");
    return true;
}

/* A connected host would not notice until it next logs in, perhaps much later. */
static bool check_secrets(const struct config *config, const struct config *running,
                          struct error *error) {
    return config->withheld_count <= running->withheld_count ||
           fail_at(error, &config->withheld_place,
                   "this secret is withheld, so its host could not log in again; give secret or "
                   "secret_file, or print the file with 'penstock config --secrets'");
}

static struct generation *load_generation(struct action *action) {
    struct server *server = action->server;
    struct loading loading = {.path = json_text_at(action->request, "file"),
                              .running = server->generation->base,
                              .error = &action->error};
    server_run_blocking(server, load, &loading);
    struct generation *next = NULL;
    if (loading.config && !check_secrets(loading.config, loading.running, &action->error))
        config_destroy(loading.config);
    else if (loading.config)
        next = generation_create(loading.config, server->generation, &server->runtime,
                                 server->disks, &action->error);
    if (!next)
        action->failure_status = ACTION_REFUSED;
    return next;
}

/* The copy is saved before hosts get the new disks, so that no crash leaves an older one. */
static void switch_to(struct action *action, struct generation *next, struct remade_disks *remade) {
    struct server *server = action->server;
    const json_t *changes = json_object_get(action->result, "changes");
    size_t count = json_array_size(changes);
    server_save_last_good(server, next->base);
    apply_permit_creations(action, remade);
    server_switch_generation(server, next);
    server->was_changed |= count > 0;
    json_object_set_new(action->result, "changed", json_boolean(count > 0));
    for (size_t index = 0; index < count; index++)
        log_info("%s", json_string_value(json_array_get(changes, index)));
    log_info("applied %s: %zu change%s", json_text_at(action->request, "file"), count,
             count == 1 ? "" : "s");
    print_problems(action);
}

/* No --force overrules this, because the command that pins a disk is using its store. */
static bool check_pinned_disks(struct action *action, const struct generation *next) {
    const struct generation *running = action->server->generation;
    for (size_t index = 0; index < running->config->disks_count; index++) {
        const struct disk *disk = running->disks[index];
        if (disk->pin_count > 0 &&
            (generation_change_to(next, disk) ||
             config_find_disk(next->config, disk->config->name.text, index)->size_bytes >
                 disk->size_bytes))
            return disk_check_unpinned(disk, &action->error);
    }
    return true;
}

bool apply_action(struct action *action) {
    struct generation *next = apply_start_report(action) ? load_generation(action) : NULL;
    if (!next)
        return false;
    struct remade_disks remade = {0};
    bool succeeded = list_changes(action, next) && check_pinned_disks(action, next) &&
                     apply_check_impact(action, next) &&
                     apply_check_creations(action, next, &remade);
    if (json_array_size(json_object_get(action->result, "changes")) > 0)
        apply_warn_of_records(action, next);
    bool is_dry_run = has_flag(action, "dry_run");
    if (!succeeded && action->error.code == EBUSY) {
        json_set_text(action->result, "refusal", action->error.message);
        succeeded = is_dry_run; /* a refusal is part of what it prints */
    }
    if (succeeded && !is_dry_run)
        succeeded = server_set_endpoints(action->server, next->config, &action->error);
    if (succeeded && !is_dry_run)
        switch_to(action, next, &remade);
    else
        generation_destroy(next);
    free((void *)remade.disks);
    return succeeded;
}
