#include "cli/admin/control.h"

#include "config/setting.h"
#include "server/admin/control.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

static const char *state_directory;

int next_control_option(const struct command *command, int argc, char **argv,
                        const struct option *options) {
    int option;
    while ((option = next_option(command, argc, argv, options)) == OPTION_STATE)
        state_directory = optarg;
    return option;
}

const char *control_operand(const struct command *command, int argc, char **argv,
                            const char *name) {
    if (argc - optind != (name != NULL))
        exit_with_usage_error("%s takes %s %s; see 'penstock %s --help'", command->name,
                              name ? "one" : "no", name ? name : "operand", command->name);
    return argv[optind];
}

const char *control_state_directory(void) {
    return state_directory;
}

static FILE *send_request(json_t *request, struct error *error) {
    char *text = json_dumps(request, JSON_COMPACT);
    json_decref(request);
    int fd = control_connect(state_directory, error);
    FILE *server = NULL;
    if (fd >= 0 && (!text || dprintf(fd, "%s\n", text) < 0 || !(server = fdopen(fd, "r")))) {
        fail_errno(error, "cannot send the request");
        close(fd);
    }
    free(text);
    return server;
}

FILE *control_send(json_t *request) {
    struct error error;
    FILE *server = send_request(request, &error);
    if (!server)
        report_failure(EXIT_FAILURE, "%s", error.message);
    return server;
}

static json_t *read_reply(FILE *server, struct error *error) {
    char *line = NULL;
    size_t capacity_bytes = 0;
    json_t *reply = getline(&line, &capacity_bytes, server) > 0 ? json_loads(line, 0, NULL) : NULL;
    free(line);
    if (!reply)
        fail(error, ECONNRESET, "the server hung up: it has stopped, or its log says why");
    return reply;
}

json_t *control_receive(FILE *server) {
    struct error error;
    json_t *reply = read_reply(server, &error);
    if (!reply)
        report_failure(EXIT_FAILURE, "%s", error.message);
    return reply;
}

json_t *control_call(json_t *request) {
    FILE *server = control_send(request);
    if (!server)
        return NULL;
    json_t *reply = control_receive(server);
    (void)fclose(server);
    return reply;
}

static volatile sig_atomic_t has_timed_out;

static void note_time_out(int signal_number UNUSED) {
    has_timed_out = true;
}

/* Connecting can block as well as reading, and a signal interrupts both. It repeats, in case it
 * comes between two calls. */
json_t *control_call_within(json_t *request, unsigned limit_s, struct error *error) {
    has_timed_out = false;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = note_time_out}, NULL);
    setitimer(ITIMER_REAL,
              &(struct itimerval){.it_value.tv_sec = limit_s, .it_interval.tv_usec = 100000}, NULL);
    FILE *server = send_request(request, error);
    json_t *reply = server ? read_reply(server, error) : NULL;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    if (server)
        (void)fclose(server);
    if (!reply && has_timed_out)
        fail(error, ETIMEDOUT,
             "the server has not answered for %u s; see whether its process is stopped, and read "
             "its log",
             limit_s);
    return reply;
}

int control_print_reply(json_t *reply) {
    size_t index;
    json_t *line;
    if (!reply)
        return EXIT_FAILURE;
    json_array_foreach(json_object_get(reply, "lines"), index, line) {
        print_text("%s", json_string_value(line));
        putchar('\n');
    }
    int status = (int)json_integer_at(reply, "status");
    (void)fflush(stdout);
    if (status != EXIT_SUCCESS)
        report_failure(status, "%s", json_text_at(reply, "error"));
    json_decref(reply);
    return status;
}

json_t *absolute_path_of(const char *path) {
    struct error error = {ENOMEM, "there is not enough memory"};
    struct arena *arena = arena_create();
    const char *absolute = arena ? absolute_path(arena, path, &error) : NULL;
    if (!absolute)
        exit(report_failure(EXIT_FAILURE, "%s", error.message));
    json_t *text = json_text(absolute);
    arena_destroy(arena);
    return text;
}

struct duration_text duration_text(double microseconds) {
    struct duration_text result = {"-"};
    if (microseconds >= 1e6)
        (void)snprintf(result.text, sizeof result.text, "%.1f s", microseconds / 1e6);
    else if (microseconds >= 1e3)
        (void)snprintf(result.text, sizeof result.text, "%.1f ms", microseconds / 1e3);
    else if (microseconds > 0)
        (void)snprintf(result.text, sizeof result.text, "%.*f us", microseconds < 10, microseconds);
    return result;
}

struct counts_text counts_text(json_t *counts) {
    struct counts_text result = {""};
    const char *name;
    json_t *count;
    json_object_foreach(counts, name, count) {
        size_t used_bytes = strlen(result.text);
        if (json_integer_value(count) > 0)
            (void)snprintf(result.text + used_bytes, sizeof result.text - used_bytes, "%s%s %lld",
                           used_bytes ? ", " : "", name, json_integer_value(count));
    }
    return result;
}
