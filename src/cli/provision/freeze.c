/* `penstock disk freeze`: runs a command while the server holds a disk's writes. The server thaws
 * the disk if this connection closes, which the command does not inherit. */
#include "cli/provision/freeze.h"

#include "cli/admin/control.h"
#include "server/admin/control.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OPTION_TIMEOUT = OPTION_FIRST_CONTROL };
enum { TIMEOUT_SECONDS = 10, TERMINATION_MS = 5000 };
enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 }; /* as in a shell */

struct child {
    pid_t id;
    int signals_fd;
    int exit_status; /* -1 while it runs */
};

/* It gets the signals that this program's caller blocked, and none of those that `main` ignores. */
static void start_child(struct child *child, char **words) {
    sigset_t ends, usual_mask, ignored;
    sigemptyset(&ends);
    sigaddset(&ends, SIGCHLD);
    sigemptyset(&ignored);
    sigaddset(&ignored, SIGPIPE);
    sigaddset(&ignored, SIGXFSZ);
    (void)signal(SIGCHLD, SIG_DFL);
    pthread_sigmask(SIG_BLOCK, &ends, &usual_mask);
    *child = (struct child){.signals_fd = signalfd(-1, &ends, SFD_CLOEXEC), .exit_status = -1};
    int code = child->signals_fd < 0 ? errno : 0;
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &usual_mask);
    posix_spawnattr_setsigdefault(&attributes, &ignored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    if (!code)
        code = posix_spawnp(&child->id, words[0], NULL, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    if (code)
        child->exit_status = report_failure(code == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN,
                                            "cannot run %s: %s", words[0], errno_text(code));
}

/* False if `other_fd`, which may be -1, became readable first, or the time ran out. */
static bool await_child(struct child *child, int other_fd, int timeout_ms) {
    while (child->exit_status < 0) {
        struct pollfd events[] = {{child->signals_fd, POLLIN, 0}, {other_fd, POLLIN, 0}};
        struct signalfd_siginfo received;
        int status;
        if (poll(events, 2, timeout_ms) <= 0 || !events[0].revents ||
            read(child->signals_fd, &received, sizeof received) < 0)
            return false;
        if (waitpid(child->id, &status, WNOHANG) == child->id)
            child->exit_status =
                WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_SIGNALLED + WTERMSIG(status);
    }
    return true;
}

static int distrust(void) {
    return report_failure(EXIT_FAILURE, "hosts may have written meanwhile, so a snapshot that the "
                                        "command made is not to be trusted; remove it");
}

/* Only the server can say that the freeze lasted until the command had ended. SIGKILL is never
 * sent, because it could leave a device of LVM's suspended. */
static int run_frozen(FILE *server, json_int_t id, char **words) {
    struct child child;
    start_child(&child, words);
    if (await_child(&child, fileno(server), -1)) {
        json_t *reply = control_call(json_pack("{sssI}", "command", "disk thaw", "id", id));
        return control_print_reply(reply) == EXIT_SUCCESS ? child.exit_status : distrust();
    }
    control_print_reply(control_receive(server));
    distrust();
    kill(child.id, SIGTERM);
    if (!await_child(&child, -1, TERMINATION_MS))
        report_failure(EXIT_FAILURE, "%s is still running, as process %d", words[0], child.id);
    return EXIT_FAILURE;
}

int run_freeze(const struct command *command, int argc, char **argv) {
    static const struct option options[] = {
        {"timeout", required_argument, NULL, OPTION_TIMEOUT}, STATE_OPTION, LAST_OPTIONS};
    int own_count = 1;
    while (own_count < argc && strcmp(argv[own_count], "--") != 0)
        own_count++;
    json_int_t timeout_s = TIMEOUT_SECONDS;
    while (next_control_option(command, own_count, argv, options) != OPTION_END)
        timeout_s = (json_int_t)number_option("--timeout", optarg, 1, FREEZE_SECONDS_MAX);
    if (own_count - optind != 1 || own_count + 1 >= argc)
        exit_with_usage_error("disk freeze needs NAME -- COMMAND; see 'penstock disk --help'");
    const char *name = argv[optind];
    FILE *server =
        control_send(json_pack("{sssososI}", "command", "disk freeze", "name", json_text(name),
                               "path", absolute_path_of(name), "timeout_s", timeout_s));
    if (!server)
        return EXIT_FAILURE;
    json_t *reply = control_receive(server), *id = json_object_get(reply, "id");
    int status = id ? run_frozen(server, json_integer_value(id), argv + own_count + 1)
                    : control_print_reply(json_incref(reply));
    json_decref(reply);
    (void)fclose(server);
    return status;
}
