#include "server/admin/dispatch.h"

#include "base/log.h"
#include "server/admin/action.h"
#include "server/admin/backup/backup.h"
#include "server/admin/control.h"
#include "server/admin/restart.h"
#include "server/admin/status.h"
#include "server/admin/trace.h"
#include "server/instance/readiness.h"
#include "server/instance/reconfigure.h"
#include "server/provision/actions.h"

#include <errno.h>
#include <string.h>

void actions_receive(void *context, struct control_request *request) {
    struct server *server = context;
    const char *command = json_text_at(request->body, "command");
    if (server->successor) {
        list_append(&server->requests, &request->node);
        return;
    }
    if (strcmp(command, "status") == 0)
        status_reply(server, request);
    else if (strcmp(command, "trace") == 0)
        trace_start(server, request);
    else if (strcmp(command, "disk thaw") == 0)
        freeze_thaw(server, request);
    else
        list_append(&server->requests, &request->node);
}

static bool dispatch(struct action *action, const char *command) {
    static const struct {
        const char *command;
        bool (*run)(struct action *action);
    } table[] = {
        {"disk freeze", freeze_action},    {"disk clone", clone_action},
        {"apply", apply_action},           {"offline", offline_action},
        {"online", online_action},         {"flush", flush_action},
        {"disconnect", disconnect_action}, {"reservations", reservations_action},
        {"accept", accept_action},         {"clients", clients_action},
        {"locks", locks_action},           {"config", config_action},
        {"restart", restart_action},
    };
    for (size_t index = 0; index < array_length(table); index++)
        if (strcmp(command, table[index].command) == 0)
            return table[index].run(action);
    action_function *provisioning = provision_find_action(command);
    if (provisioning)
        return provisioning(action);
    return fail(&action->error, EINVAL,
                "the running server does not know this command; stop it, and start this version");
}

/* Runs an action, and returns the reply for its client. */
static json_t *perform(struct server *server, const json_t *request,
                       struct control_request *origin) {
    struct action action = {.server = server,
                            .request = request,
                            .origin = origin,
                            .lines = json_array(),
                            .failure_status = ACTION_FAILED};
    const char *command = json_text_at(request, "command");
    if (dispatch(&action, command))
        return json_pack("{soso*}", "lines", action.lines, "result", action.result);
    /* A driver asks to be shown a disk in order to learn whether it exists. */
    if (!strstr(command, " show"))
        log_warning("%s failed%s: %s", command,
                    strcmp(command, "apply") == 0 ? ", and nothing was changed" : "",
                    action.error.message);
    return json_pack("{soso*sosi}", "lines", action.lines, "result", action.result, "error",
                     json_text(action.error.message), "status", action.failure_status);
}

static void reload(struct server *server) {
    const char *path = server->options.config_path;
    if (!path) {
        log_info("SIGHUP is ignored, because there is no configuration file");
        return;
    }
    notify_systemd("RELOADING=1");
    json_t *request = json_pack("{ssso}", "command", "apply", "file", json_text(path));
    json_decref(perform(server, request, NULL));
    json_decref(request);
    notify_systemd("READY=1");
}

static bool has_work(const void *context) {
    const struct server *server = context;
    return server->must_reload || server->must_reclaim || !list_is_empty(&server->requests);
}

void actions_run(struct server *server) {
    while (!server->successor && server_await(server, has_work, server, LOOP_FOREVER) &&
           !server->must_stop) {
        if (server->must_reload) {
            server->must_reload = false;
            reload(server);
        } else if (server->must_reclaim) {
            server->must_reclaim = false;
            server_reclaim_generations(server);
        } else {
            struct control_request *request =
                container_of(list_pop(&server->requests), struct control_request, node);
            /* Whoever interrupted a command that was still waiting does not want it any more. */
            bool is_wanted = !request->is_abandoned || request->is_kept;
            json_t *reply = is_wanted ? perform(server, request->body, request) : NULL;
            if (server->successor)
                list_prepend(&server->requests, &request->node);
            if (request->is_kept || server->successor)
                json_decref(reply);
            else
                control_request_finish(request, reply);
        }
    }
}
