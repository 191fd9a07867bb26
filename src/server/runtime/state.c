#include "server/runtime/state.h"

#include "base/log.h"
#include "base/path.h"
#include "base/random.h"
#include "base/text.h"
#include "config/setting.h"
#include "store/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { SERVER_FILE_VERSION = 1 };
enum { UNRECORDED = -1 }; /* for `records_since_s`, in a file that does not have it yet */
#define SERVER_FILE_BYTES_MAX (64 * KIB)

struct state_path state_path(const struct state *state, const char *format, ...) {
    struct state_path path;
    size_t used_bytes = (size_t)snprintf(path.text, sizeof path.text, "%s/", state->directory);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(path.text + used_bytes, sizeof path.text - used_bytes, format, arguments);
    va_end(arguments);
    return path;
}

static const char *absolute_variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] == '/' ? value : NULL;
}

static const char *home_directory(void) {
    const char *home = absolute_variable("HOME");
    if (home)
        return home;
    const struct passwd *user = getpwuid(geteuid());
    return user ? user->pw_dir : NULL;
}

bool state_locate(struct state *state, const char *given, struct error *error) {
    const char *base, *rest = "", *state_home = absolute_variable("XDG_STATE_HOME");
    if (given) {
        base = given;
    } else if (geteuid() == 0) {
        base = "/var/lib/penstock";
    } else if (state_home) {
        base = state_home;
        rest = "/penstock";
    } else {
        base = home_directory();
        rest = "/.local/state/penstock";
    }
    if (!base)
        return fail(error, ENOENT, "this user has no home for a state directory; give --state DIR");
    if ((size_t)snprintf(state->directory, sizeof state->directory, "%s%s", base, rest) >=
        sizeof state->directory)
        return fail(error, ENAMETOOLONG, "the state directory's path is too long; give another");
    return true;
}

static bool take_lock(struct state *state, struct error *error) {
    struct state_path path = state_path(state, "lock");
    if (make_private_directory(state->directory, error)) {
        state->lock_fd = open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (state->lock_fd >= 0 && flock(state->lock_fd, LOCK_EX | LOCK_NB) == 0)
            return true;
        fail_errno(error, "cannot lock %s", path.text);
    }
    if (error->code == EWOULDBLOCK)
        return fail(error, EBUSY,
                    "the state directory %s is in use, locked by another server; stop that one, or "
                    "give this one its own with --state DIR",
                    state->directory);
    const char *hint = error->code == EROFS ? path_read_only_hint(state->directory) : NULL;
    return fail(error, error->code, "%s%s", error->message,
                hint ? hint : "; give a state directory that you can write with --state DIR");
}

static bool write_server_file(const struct state *state, const char *path, struct error *error) {
    char text[128];
    int length = snprintf(
        text, sizeof text, "{\"version\": %d, \"id\": \"%s\", \"records_since\": %jd}\n",
        SERVER_FILE_VERSION, hexadecimal_text(state->server_id, sizeof state->server_id).text,
        (intmax_t)state->records_since_s);
    return state_file_replace(path, text, (size_t)length, error);
}

static bool parse_server_id(struct state *state, const char *path, json_t *file,
                            struct error *error) {
    json_int_t version = json_integer_value(json_object_get(file, "version"));
    const char *id = json_string_value(json_object_get(file, "id"));
    json_t *since = json_object_get(file, "records_since");
    state->records_since_s = since ? json_integer_value(since) : UNRECORDED;
    if (version > SERVER_FILE_VERSION)
        return fail(error, EINVAL,
                    "%s was written by a later version of Penstock; run that version", path);
    if (version == SERVER_FILE_VERSION && id &&
        parse_hexadecimal(id, state->server_id, SERVER_ID_BYTES) == SERVER_ID_BYTES)
        return true;
    return fail(error, EINVAL,
                "%s is damaged; restore it from a backup, or remove it to use the other copy",
                path);
}

static bool read_server_file(struct state *state, const char *path, struct error *error) {
    size_t length_bytes = 0;
    char *text = state_file_read(path, SERVER_FILE_BYTES_MAX, &length_bytes, error);
    if (!text)
        return false;
    json_t *file = json_loadb(text, length_bytes, JSON_REJECT_DUPLICATES, NULL);
    bool parsed = parse_server_id(state, path, file, error);
    json_decref(file);
    free(text);
    return parsed;
}

/* Refuses a directory that has served disks: a new id would give them new identities, and they
 * would lose their reservations. */
static bool create_server_id(struct state *state, const char *path, struct error *error) {
    if (access(state_path(state, "reservations").text, F_OK) == 0)
        return fail(error, ENOENT,
                    "%.200s is missing, though disks have been served from here; restore it from a "
                    "backup, or start with an empty state directory, and hosts will see every disk "
                    "without a configured serial as a new one",
                    path);
    random_secret(state->server_id, sizeof state->server_id);
    state->records_since_s = 0;
    return write_server_file(state, path, error);
}

/* Rewrites one copy of the server file if it is missing or differs. The id is already known, so a
 * failure, as in a full directory, does not stop the start. */
static void keep_copy(const struct state *state, const char *path) {
    struct state copy = *state;
    struct error error;
    bool is_current = read_server_file(&copy, path, &error) &&
                      memcmp(copy.server_id, state->server_id, SERVER_ID_BYTES) == 0 &&
                      copy.records_since_s == state->records_since_s;
    if (!is_current && !write_server_file(state, path, &error))
        log_warning("%s", error.message);
}

static bool load_server_id(struct state *state, struct error *error) {
    struct state_path path = state_path(state, "server.json"),
                      spare = state_path(state, "server-spare.json");
    if (!read_server_file(state, path.text, error)) {
        if (error->code != ENOENT)
            return false;
        if (read_server_file(state, spare.text, error))
            log_warning("%s was missing, and is restored from its spare copy", path.text);
        else if (error->code != ENOENT || !create_server_id(state, path.text, error))
            return false;
    }
    if (state->records_since_s == UNRECORDED)
        state->records_since_s = time(NULL);
    keep_copy(state, path.text);
    keep_copy(state, spare.text);
    return true;
}

bool state_open(struct state *state, const char *directory, int lock_fd, struct error *error) {
    state->lock_fd = lock_fd;
    if (state_locate(state, directory, error) && (lock_fd >= 0 || take_lock(state, error)) &&
        load_server_id(state, error))
        return true;
    state_close(state);
    return false;
}

bool state_inspect(struct state *state, const char *directory, struct error *error) {
    state->lock_fd = -1;
    return state_locate(state, directory, error) &&
           (read_server_file(state, state_path(state, "server.json").text, error) ||
            (error->code == ENOENT &&
             read_server_file(state, state_path(state, "server-spare.json").text, error)));
}

void state_close(struct state *state) {
    if (state->lock_fd >= 0)
        close(state->lock_fd);
    state->lock_fd = -1;
}
