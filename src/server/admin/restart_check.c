/* Runs the installed program with this server's options, to ask whether it could take over. */
#include "server/admin/restart.h"

#include "server/runtime/handover.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK_NS (10 * SECOND_NS)
#define DYING_NS SECOND_NS
#define POLL_NS (2 * MILLISECOND_NS)

struct program_check {
    const char *path;
    int output_fd, error_fd;
    int status; /* as waitpid gives it */
};

static bool await_exit(struct server *server, pid_t pid, uint64_t limit_ns, int *status) {
    uint64_t deadline_ns = monotonic_ns() + limit_ns;
    while (waitpid(pid, status, WNOHANG) == 0) {
        if (server->must_stop || monotonic_ns() >= deadline_ns)
            return false;
        loop_turn(server->runtime.control, POLL_NS);
    }
    return true;
}

static bool run(struct action *action, struct program_check *check) {
    struct server *server = action->server;
    json_t *question = json_pack(
        "{sisbssss}", "version", HANDOVER_VERSION, "check", true, "program", check->path,
        "server_id", hexadecimal_text(server->runtime.state.server_id, SERVER_ID_BYTES).text);
    if (!question)
        return fail(&action->error, EILSEQ, "the program's path is not UTF-8, or memory is short");
    (void)signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, no status could be read */
    pid_t pid = handover_spawn(question, server->options.arguments, check->output_fd,
                               check->error_fd, &action->error);
    json_decref(question);
    if (pid < 0)
        return false;
    if (await_exit(server, pid, CHECK_NS, &check->status))
        return true;
    kill(-pid, SIGKILL);
    await_exit(server, pid, DYING_NS, &check->status);
    if (server->must_stop)
        return fail(&action->error, EINTR, "the server is stopping");
    return fail(&action->error, ETIMEDOUT,
                "%.300s did not finish its check in %u seconds; see whether it runs, and whether "
                "the configuration and the state directory can be read",
                check->path, (unsigned)(CHECK_NS / SECOND_NS));
}

static const char *read_last_line(int fd, char *buffer, size_t capacity_bytes) {
    off_t start_bytes = lseek(fd, 0, SEEK_END) - (off_t)(capacity_bytes - 1);
    ssize_t length_bytes = pread(fd, buffer, capacity_bytes - 1, start_bytes > 0 ? start_bytes : 0);
    while (length_bytes > 0 && buffer[length_bytes - 1] == '\n')
        length_bytes--;
    buffer[length_bytes > 0 ? length_bytes : 0] = '\0';
    const char *newline = strrchr(buffer, '\n');
    return newline ? newline + 1 : buffer;
}

/* A release that knows of no hand-over tries to serve, and finds the state directory locked. */
static bool judge(const struct program_check *check, struct error *error) {
    char buffer[4 * sizeof error->message];
    json_t *answer = json_loads(read_last_line(check->output_fd, buffer, sizeof buffer), 0, NULL);
    bool has_answered = json_is_boolean(json_object_get(answer, "ready"));
    bool is_ready = json_is_true(json_object_get(answer, "ready")) && check->status == 0;
    const char *complaint = read_last_line(check->error_fd, buffer, sizeof buffer);
    if (WIFSIGNALED(check->status))
        fail(error, EIO, "%.300s was killed by signal %d during its check; install it again",
             check->path, WTERMSIG(check->status));
    else if (has_answered && !is_ready)
        fail(error, EINVAL, "the new program's check failed: %.470s",
             json_text_at(answer, "error"));
    else if (!is_ready)
        fail(error, ENOTSUP,
             "%.150s cannot take over from this server, so stop and start it instead; it exited "
             "with %d%s%.250s",
             check->path, WEXITSTATUS(check->status), *complaint ? ", saying: " : "", complaint);
    json_decref(answer);
    return is_ready;
}

bool restart_check_program(struct action *action, const char *path) {
    struct program_check check = {.path = path,
                                  .output_fd = memfd_create("output", MFD_CLOEXEC),
                                  .error_fd = memfd_create("errors", MFD_CLOEXEC)};
    bool is_ready = check.output_fd >= 0 && check.error_fd >= 0
                        ? run(action, &check) && judge(&check, &action->error)
                        : fail_errno(&action->error, "cannot check the new program");
    if (check.output_fd >= 0)
        close(check.output_fd);
    if (check.error_fd >= 0)
        close(check.error_fd);
    return is_ready;
}
