/* `penstock apply`: loads a configuration, prints how it differs from the running one, and switches
 * to it unless that would take a disk from a connected host. */
#include "base/log.h"
#include "config/difference.h"
#include "config/load/load.h"
#include "server/admin/action.h"
#include "server/instance/reconfigure.h"

#include <errno.h>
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
    struct generation *next = NULL;
    if (loading.config)
        next = generation_create(loading.config, server->generation, &server->runtime,
                                 server->disks, &action->error);
    if (!next) {
        action->failure_status = ACTION_REFUSED;
        return false;
    }
    size_t change_count = 0;
    bool is_dry_run = has_flag(action, "dry_run");
    bool allowed = may_apply(action, next, &change_count);
    if (is_dry_run) {
        generation_destroy(next);
        return allowed || action->error.code == EBUSY; /* a refusal is part of what it prints */
    }
    if (!allowed || !server_set_endpoints(server, next->config, &action->error)) {
        generation_destroy(next);
        return false;
    }
    server_switch_generation(server, next);
    server->was_changed |= change_count > 0;
    for (size_t index = 0; index < change_count; index++)
        log_info("%s", json_string_value(json_array_get(action->lines, index)));
    log_info("applied %s: %zu change%s", loading.path, change_count, change_count == 1 ? "" : "s");
    print_problems(action);
    return true;
}
