#include "server/provision/change.h"

#include "base/log.h"
#include "server/instance/reconfigure.h"

#include <errno.h>
#include <stdarg.h>

/* A generation takes about a KiB for each disk. An earlier one is kept while a connection points
 * into it, which lasts for as long as a disk that the connection has lost does not answer. */
enum { EARLIER_DISKS_MAX = 1 << 18, DISKS_PER_GENERATION_MIN = 64 };
#define RECLAIM_POLL_NS (50 * MILLISECOND_NS)

struct provision *action_make_record(struct action *action, enum provision_kind kind,
                                     json_t *document) {
    struct provision *record = provision_create(kind, document, &action->error);
    if (!record && action->error.code == EINVAL)
        action->failure_status = ACTION_REFUSED;
    return record;
}

bool action_find_record(struct action *action, const struct provision_key *key,
                        const struct provision **record) {
    const struct provisions *provisions = action->server->generation->provisions;
    const char *damage =
        provisions_damage(provisions, action->server->runtime.state.directory, key);
    *record = provisions_find(provisions, key);
    return !damage || fail(&action->error, EIO, "%s", damage);
}

static bool has_room_for_generation(const void *context) {
    const struct server *server = context;
    size_t disk_count = 0;
    list_each (node, &server->earlier_generations)
        disk_count += max_size(container_of(node, struct generation, node)->config->disks_count,
                               DISKS_PER_GENERATION_MIN);
    return disk_count < EARLIER_DISKS_MAX;
}

static bool await_room_for_generation(struct action *action) {
    struct server *server = action->server;
    uint64_t end_ns = monotonic_ns() + PROVISION_TIMEOUT_NS;
    while (!server_await(server, has_room_for_generation, server, RECLAIM_POLL_NS)) {
        if (server->must_stop || monotonic_ns() > end_ns)
            return fail(&action->error, EBUSY,
                        "earlier changes have not ended, because a host still waits for a disk "
                        "that it has lost; 'penstock status' shows which disk is stalled");
        server_reclaim_generations(server);
    }
    return true;
}

bool change_prepare(struct record_change *change, struct action *action,
                    const struct provision_key *key, struct provision *record) {
    struct server *server = action->server;
    const struct generation *running = server->generation;
    *change = (struct record_change){action, *key, provisions_find(running->provisions, key),
                                     record, NULL};
    struct provisions *provisions = provisions_replace(running->provisions, key, record);
    provision_release(record);
    if (!provisions)
        return fail_for_memory(&action->error);
    if (!await_room_for_generation(action)) {
        provisions_release(provisions);
        return false;
    }
    change->next =
        generation_derive(running, provisions, &server->runtime, server->disks, &action->error);
    return change->next != NULL;
}

struct record_storing {
    const struct record_change *change;
    const struct provision *record;
    struct error *error;
    bool is_stored;
};

static void store_on_worker(void *context) {
    struct record_storing *storing = context;
    const struct record_change *change = storing->change;
    storing->is_stored = provision_store(change->action->server->runtime.state.directory,
                                         &change->key, storing->record, storing->error);
}

static bool store(const struct record_change *change, const struct provision *record,
                  struct error *error) {
    struct record_storing storing = {change, record, error, false};
    server_run_blocking(change->action->server, store_on_worker, &storing);
    return storing.is_stored;
}

/* A failure may come after the new file has taken the old one's place. */
bool change_store(struct record_change *change) {
    if (store(change, change->record, &change->action->error))
        return true;
    store(change, change->old, &(struct error){0});
    return false;
}

void change_undo_store(struct record_change *change) {
    struct error error;
    if (!store(change, change->old, &error))
        log_error("a failed command could not be undone, and will take effect at a restart: %s",
                  error.message);
}

void change_switch(struct record_change *change) {
    server_switch_provisions(change->action->server, change->next);
}

void change_abandon(struct record_change *change) {
    generation_destroy(change->next);
}

bool change_record(struct action *action, const struct provision_key *key,
                   struct provision *record) {
    struct record_change change;
    if (!change_prepare(&change, action, key, record))
        return false;
    if (!change_store(&change)) {
        change_abandon(&change);
        return false;
    }
    change_switch(&change);
    return true;
}

bool action_conclude(struct action *action, bool has_changed, const char *format, ...) {
    char outcome[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(outcome, sizeof outcome, format, arguments);
    va_end(arguments);
    if (has_changed)
        log_info("on request, %s", outcome);
    action_print(action, "%s%s", has_changed ? "" : "no change: ", outcome);
    if (!action->result)
        action->result = json_object();
    json_object_set_new(action->result, "changed", json_boolean(has_changed));
    return true;
}
