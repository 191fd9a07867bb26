#include "server/admin/restart.h"

#include "base/log.h"
#include "config/difference.h"
#include "config/load/load.h"
#include "server/runtime/handover.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define CHANGES_NS (5 * SECOND_NS) /* for the hosts' changes of reservation to end */
#define POLL_NS MILLISECOND_NS

/* The path as it was given, so that a symbolic link in it may come to lead to another release. The
 * server never changes its working directory. */
static const char *program_path(const struct server *server) {
    if (server->options.handover)
        return json_text_at(server->options.handover, "program");
    return (const char *)getauxval(AT_EXECFN); // NOLINT(performance-no-int-to-ptr)
}

struct file_comparison {
    const struct server *server;
    bool is_valid, differs;
    struct error error;
};

static void compare_file(void *context) {
    struct file_comparison *comparison = context;
    const struct server *server = comparison->server;
    const struct config *running = server->generation->base;
    struct config *config = config_reload(server->options.config_path, running, &comparison->error);
    comparison->is_valid = config != NULL;
    if (!config)
        return;
    json_t *difference = config_difference(running, config);
    comparison->differs = !difference || json_array_size(difference) > 0;
    json_decref(difference);
    config_destroy(config);
}

static bool apply_file(struct action *action) {
    const json_t *own_request = action->request;
    json_t *request = json_pack("{so}", "file", json_text(action->server->options.config_path));
    action->request = request;
    bool is_applied = apply_action(action);
    action->request = own_request;
    action->failure_status = ACTION_FAILED;
    json_decref(request);
    if (is_applied)
        return true;
    struct error cause = action->error;
    return fail(&action->error, cause.code, "its file must be applied first, and cannot be: %.440s",
                cause.message);
}

/* The new program reads the file, but knows of no host. So this one applies the file first, with
 * all the refusals of `apply`. */
static bool match_file(struct action *action) {
    struct file_comparison comparison = {.server = action->server};
    if (!action->server->options.config_path)
        return !action->server->was_changed ||
               fail(&action->error, EINVAL,
                    "the server was started without --config, so a restart would undo what was "
                    "applied since; stop it, and start it with --config FILE");
    server_run_blocking(action->server, compare_file, &comparison);
    if (comparison.is_valid)
        return !comparison.differs || apply_file(action);
    if (!restart_is_forced(action))
        return fail(&action->error, EINVAL,
                    "only the new program accepts the file, so nothing can check that hosts keep "
                    "their disks; change it after the restart, or use --force: %.330s",
                    comparison.error.message);
    action_print(action, "! only the new program accepts the file, so its changes are unchecked");
    return true;
}

static bool have_changes_ended(const void *block) {
    return !block_server_has_changes(block);
}

/* No host can get a reservation between the last look at them and the stop. */
static bool hold_changes(struct action *action) {
    struct server *server = action->server;
    uint64_t deadline_ns = monotonic_ns() + CHANGES_NS;
    block_server_refuse_changes(server->runtime.block, true);
    while (!server_await(server, have_changes_ended, server->runtime.block, POLL_NS))
        if (server->must_stop || monotonic_ns() >= deadline_ns)
            return fail(&action->error, EBUSY,
                        "a host's change to a disk's reservations or settings has not ended; "
                        "'penstock status' shows what it waits for");
    return true;
}

static bool begin_handover(struct action *action, const char *program) {
    int previous_fd = open("/proc/self/exe", O_PATH | O_CLOEXEC);
    if (previous_fd < 0)
        return fail_errno(&action->error, "cannot open the running program");
    action->server->successor = json_pack(
        "{sisssisssO}", "version", HANDOVER_VERSION, "program", program, "previous_program",
        previous_fd, "previous_release", PENSTOCK_VERSION, "lines", action->lines);
    if (action->server->successor) {
        log_info("on request, restarting with %s", program);
        return true;
    }
    close(previous_fd);
    return fail_for_memory(&action->error);
}

bool restart_action(struct action *action) {
    struct server *server = action->server;
    if (server->options.embedding)
        return fail(&action->error, ENOTSUP, "this server is a part of another command");
    const char *program = program_path(server);
    if (restart_check_losses(action, false) && restart_check_program(action, program) &&
        restart_check_stores(action) && match_file(action) && hold_changes(action) &&
        restart_check_losses(action, true) && begin_handover(action, program))
        return true;
    block_server_refuse_changes(server->runtime.block, false);
    return false;
}
