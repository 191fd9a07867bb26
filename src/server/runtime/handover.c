#include "server/runtime/handover.h"

#include "base/log.h"
#include "base/log_writer.h"
#include "base/net/kept.h"
#include "base/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define VARIABLE "PENSTOCK_HANDOVER"

static const char *const descriptor_keys[] = {"lock", "control", "previous_program"};

bool handover_is_check(const json_t *handover) {
    return json_is_true(json_object_get(handover, "check"));
}

int handover_descriptor(const json_t *object, const char *key) {
    const json_t *number = json_object_get(object, key);
    return json_is_integer(number) ? (int)json_integer_value(number) : -1;
}

int handover_duplicate(const json_t *object, const char *key) {
    return fcntl(handover_descriptor(object, key), F_DUPFD_CLOEXEC, 0);
}

static void set_descriptor_flags(const json_t *handover, int flags) {
    size_t index;
    json_t *entry;
    for (index = 0; index < array_length(descriptor_keys); index++)
        fcntl(handover_descriptor(handover, descriptor_keys[index]), F_SETFD, flags);
    json_array_foreach(json_object_get(handover, "kept"), index, entry) {
        fcntl((int)json_integer_value(entry), F_SETFD, flags);
    }
    json_array_foreach(json_object_get(handover, "clients"), index, entry) {
        fcntl(handover_descriptor(entry, "fd"), F_SETFD, flags);
    }
}

void handover_close(const json_t *handover) {
    kept_close_all();
    for (size_t index = 0; index < array_length(descriptor_keys); index++)
        if (handover_descriptor(handover, descriptor_keys[index]) >= 0)
            close(handover_descriptor(handover, descriptor_keys[index]));
}

/* ---- Receiving ---- */

static bool check_version(const json_t *handover, struct error *error) {
    json_int_t version = json_integer_at(handover, "version");
    if (version > HANDOVER_VERSION)
        return fail(error, ENOTSUP,
                    "the running server is of a later release, whose hand-over has version %lld; "
                    "stop it and start this one instead",
                    version);
    return version >= 1 || fail(error, EINVAL, VARIABLE " names no hand-over; unset it");
}

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet
bool handover_receive(json_t **handover, struct error *error) {
    const char *number = getenv(VARIABLE);
    *handover = NULL;
    if (!number)
        return true;
    int fd = (int)strtol(number, NULL, 10);
    unsetenv(VARIABLE);
    FILE *file = fdopen(fd, "r");
    json_t *received = file ? json_loadf(file, 0, NULL) : NULL;
    if (file)
        (void)fclose(file);
    if (!check_version(received, error)) {
        json_decref(received);
        return false;
    }
    set_descriptor_flags(received, FD_CLOEXEC);
    size_t index;
    json_t *entry;
    json_array_foreach(json_object_get(received, "kept"), index, entry) {
        kept_add((int)json_integer_value(entry));
    }
    /* A program that was run through its descriptor would otherwise be named by a number. */
    prctl(PR_SET_NAME, basename(json_text_at(received, "program")));
    *handover = received;
    return true;
}
// NOLINTEND(concurrency-mt-unsafe)

/* ---- Sending ---- */

/* What execve and posix_spawn need. */
struct launch {
    int fd; /* of the hand-over */
    char variable[sizeof VARIABLE "=2147483647"];
    char **arguments, **environment;
};

static char **prepend(char *first, char *const *rest) {
    size_t count = 0;
    while (rest[count])
        count++;
    char **all = (char **)calloc(count + 2, sizeof *all);
    if (all) {
        all[0] = first;
        memcpy((void *)(all + 1), (const void *)rest, count * sizeof *all);
    }
    return all;
}

static bool prepare_launch(struct launch *launch, const json_t *handover, char *const *arguments,
                           struct error *error) {
    *launch = (struct launch){.fd = memfd_create("handover", MFD_CLOEXEC)};
    launch->arguments = prepend(program_invocation_name, arguments);
    launch->environment = prepend(launch->variable, environ);
    (void)snprintf(launch->variable, sizeof launch->variable, VARIABLE "=%d", launch->fd);
    return (launch->fd >= 0 && launch->arguments && launch->environment &&
            json_dumpfd(handover, launch->fd, JSON_COMPACT) == 0 &&
            lseek(launch->fd, 0, SEEK_SET) == 0) ||
           fail_errno(error, "cannot write the hand-over");
}

static void free_launch(struct launch *launch) {
    if (launch->fd >= 0)
        close(launch->fd);
    free((void *)launch->arguments);
    free((void *)launch->environment);
}

static pid_t spawn(const char *program, struct launch *launch, int output_fd, int error_fd,
                   struct error *error) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    pid_t pid = -1;
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    text_copy(launch->variable, sizeof launch->variable, VARIABLE "=0");
    int code = posix_spawn_file_actions_adddup2(&files, launch->fd, STDIN_FILENO);
    if (!code)
        code = posix_spawn_file_actions_adddup2(&files, output_fd, STDOUT_FILENO);
    if (!code)
        code = posix_spawn_file_actions_adddup2(&files, error_fd, STDERR_FILENO);
    if (!code)
        code =
            posix_spawn(&pid, program, &files, &attributes, launch->arguments, launch->environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (!code)
        return pid;
    fail(error, code, "cannot run %.300s: %s; install the program there", program,
         errno_text(code));
    return -1;
}

pid_t handover_spawn(const json_t *handover, char *const *arguments, int output_fd, int error_fd,
                     struct error *error) {
    struct launch launch;
    pid_t pid = prepare_launch(&launch, handover, arguments, error)
                    ? spawn(json_text_at(handover, "program"), &launch, output_fd, error_fd, error)
                    : -1;
    free_launch(&launch);
    return pid;
}

/* A library may have opened some without O_CLOEXEC, and so may whoever started the server. */
static void close_all_on_exec(void) {
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        return;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (const struct dirent *entry; (entry = readdir(directory));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO)
            fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
    closedir(directory);
}

static void list_descriptor(void *array, int fd) {
    json_array_append_new(array, json_integer(fd));
}

static void execute(const char *program, json_t *handover, char *const *arguments,
                    struct error *error) {
    struct launch launch;
    json_object_set_new(handover, "kept", json_array());
    kept_each(list_descriptor, json_object_get(handover, "kept"));
    if (prepare_launch(&launch, handover, arguments, error)) {
        log_writer_flush();
        close_all_on_exec();
        set_descriptor_flags(handover, 0);
        fcntl(launch.fd, F_SETFD, 0);
        execve(program, launch.arguments, launch.environment);
        fail_errno(error, "cannot run %.300s", program);
    }
    free_launch(&launch);
}

void handover_execute(json_t *handover, char *const *arguments, struct error *error) {
    execute(json_text_at(handover, "program"), handover, arguments, error);
}

void handover_return(json_t *handover, char *const *arguments, const struct error *cause) {
    int fd = handover_descriptor(handover, "previous_program");
    if (fd < 0)
        return;
    struct error error;
    log_error("the new program did not start, so the previous one runs again: %s", cause->message);
    json_object_del(handover, "previous_program");
    json_set_text(handover, "failure", cause->message);
    execute(descriptor_path(fd).text, handover, arguments, &error);
    log_error("%s", error.message);
}
