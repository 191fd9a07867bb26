#include "server/replacement.h"

#include "base/log.h"
#include "base/net/kept.h"
#include "nfs/files/shard/offline.h"
#include "nfs/server.h"
#include "rdma/verbs/verbs.h"
#include "server/admin/control.h"
#include "server/admin/dispatch.h"
#include "server/admin/exports.h"
#include "server/admin/trace.h"
#include "server/runtime/handover.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#define POLL_NS (2 * MILLISECOND_NS)
#define CLIENTS_NS SECOND_NS /* for a control client to send its request, or to read its reply */

/* ---- The old program ---- */

struct dismissal {
    uint64_t waited_ns;
    atomic_bool must_wait;
};

static void dismiss_on_shard(void *context, struct shard *shard) {
    struct dismissal *dismissal = context;
    list_each (node, &shard->peers) {
        struct peer *peer = container_of(node, struct peer, node);
        if (peer->dismiss && !peer->dismiss(peer, dismissal->waited_ns))
            dismissal->must_wait = true;
    }
}

static bool are_all_clients_queued(const void *context) {
    const struct server *server = context;
    unsigned queued_count = 0;
    list_each (node, &server->requests)
        queued_count++;
    return queued_count >= control_client_count(server->control);
}

void replacement_dismiss_hosts(struct server *server) {
    control_stop_accepting(server->control);
    if (server->trace)
        trace_stop(server->trace);
    server_await(server, are_all_clients_queued, server, CLIENTS_NS);
    kept_begin();
    listeners_close(server->listeners);
    metrics_listener_close_unless_at(&server->metrics_listener, NULL);
    for (uint64_t start_ns = monotonic_ns();; loop_turn(server->runtime.control, POLL_NS)) {
        struct dismissal dismissal = {.waited_ns = monotonic_ns() - start_ns};
        server_for_each_shard(server, dismiss_on_shard, &dismissal);
        if (!dismissal.must_wait)
            break;
    }
    verbs_keep_connections();
}

static void describe_disks(json_t *handover, const struct generation *generation) {
    json_t *offline = json_array(), *unflushed = json_object();
    for (size_t index = 0; index < generation->config->disks_count; index++) {
        const struct disk *disk = generation->disks[index];
        const char *name = disk->config->name.text;
        struct error cause;
        if (disk->desired_state == DISK_OFFLINE)
            json_array_append_new(offline, json_text(name));
        if (disk_has_failed_flush(disk, &cause))
            json_set_text(unflushed, name, cause.message);
    }
    json_object_set_new(handover, "offline_disks", offline);
    json_object_set_new(handover, "unflushed_disks", unflushed);
}

static json_t *list_offline_exports(struct nfs_server *nfs) {
    json_t *paths = json_array();
    const struct rpc_export *export;
    for (size_t index = 0; nfs && (export = file_layer_rpc_export(nfs_server_files(nfs), index));
         index++)
        if (export->is_paused)
            json_array_append_new(paths, json_text(export->path));
    return paths;
}

/* The first is the one that asked for the restart. It is listed even if it has gone. */
static json_t *list_clients(const struct server *server) {
    json_t *clients = json_array();
    list_each (node, &server->requests) {
        const struct control_request *request = container_of(node, struct control_request, node);
        json_array_append_new(clients,
                              json_pack("{sisO}", "fd", control_request_descriptor(request),
                                        "request", request->body));
    }
    return clients;
}

void replacement_execute(struct server *server, bool was_flushed) {
    json_t *handover = server->successor;
    json_object_set_new(handover, "lock", json_integer(server->runtime.state.lock_fd));
    json_object_set_new(handover, "control", json_integer(control_descriptor(server->control)));
    json_object_set_new(handover, "clients", list_clients(server));
    json_object_set_new(handover, "offline_exports", list_offline_exports(server->services.nfs));
    json_object_set_new(handover, "was_flushed", json_boolean(was_flushed));
    describe_disks(handover, server->generation);
    /* These signals are blocked, so they wait for the new program. */
    if (server->must_stop || server->must_reload)
        kill(getpid(), server->must_stop ? SIGTERM : SIGHUP);
    struct error error;
    handover_execute(handover, server->options.arguments, &error);
    handover_return(handover, server->options.arguments, &error);
}

/* ---- The new program ---- */

void replacement_restore_disks(struct server *server) {
    const json_t *handover = server->options.handover;
    size_t index;
    const char *name;
    json_t *entry;
    json_object_foreach(json_object_get(handover, "unflushed_disks"), name, entry) {
        struct disk *disk = generation_find_disk(server->generation, name);
        if (disk)
            disk_note_failed_flush(disk, json_string_value(entry));
    }
    json_array_foreach(json_object_get(handover, "offline_disks"), index, entry) {
        struct disk *disk = generation_find_disk(server->generation, json_string_value(entry));
        if (disk)
            disk_set_desired_state(disk, DISK_OFFLINE);
    }
}

static void release_export(void *export) {
    export_release(export);
}

void replacement_restore_exports(struct server *server) {
    size_t index;
    json_t *entry;
    json_array_foreach(json_object_get(server->options.handover, "offline_exports"), index, entry) {
        const char *path = json_string_value(entry);
        struct rpc_export *export = server_find_export(server, path, path);
        if (!export)
            continue;
        export->is_paused = true;
        server_run_blocking(server, release_export, export);
    }
}

static json_t *make_reply(struct server *server) {
    const json_t *handover = server->options.handover;
    const char *failure = json_text_at(handover, "failure");
    struct action action = {.server = server, .lines = json_array()};
    json_array_extend(action.lines, json_object_get(handover, "lines"));
    for (size_t index = 0; index < server->generation->config->disks_count; index++) {
        const struct disk *disk = server->generation->disks[index];
        if (disk->desired_state == DISK_SERVED && !disk->is_online)
            action_print(&action, "! the disk '%s' is offline: %s", disk->config->name.text,
                         disk->failure ? disk->failure->message : "it is slow to open");
    }
    action_print(&action, "penstock " PENSTOCK_VERSION " is serving%s", *failure ? " again" : "");
    if (*failure)
        fail(&action.error, 0, "the new program did not start: %.470s", failure);
    else if (!json_is_true(json_object_get(handover, "was_flushed")))
        fail(&action.error, 0, "the server has restarted, but a flush had failed; see its log");
    else
        return json_pack("{so}", "lines", action.lines);
    return json_pack("{sososi}", "lines", action.lines, "error", json_text(action.error.message),
                     "status", ACTION_FAILED);
}

void replacement_finish(struct server *server) {
    const json_t *handover = server->options.handover;
    if (!handover)
        return;
    handover_close(handover);
    log_info("penstock " PENSTOCK_VERSION " has taken over from %s",
             json_text_at(handover, "previous_release"));
    size_t index;
    json_t *client;
    json_array_foreach(json_object_get(handover, "clients"), index, client) {
        struct control_request *request = control_adopt(
            server->control, handover_descriptor(client, "fd"), json_object_get(client, "request"));
        if (request && index == 0)
            control_request_finish(request, make_reply(server));
        else if (request)
            actions_receive(server, request);
    }
}
