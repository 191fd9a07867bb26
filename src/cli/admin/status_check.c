#include "cli/admin/status_check.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

PRINTF_LIKE(4)
static void add_problem(json_t *problems, const char *kind, const char *name, const char *format,
                        ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    json_array_append_new(problems, json_pack("{sssoso}", "kind", kind, "name", json_text(name),
                                              "message", json_text(message)));
}

static void check_configuration(json_t *problems, const json_t *configuration) {
    const char *file = json_text_at(configuration, "file");
    if (json_is_true(json_object_get(configuration, "fallback")))
        add_problem(
            problems, "fallback", file,
            "the server runs its last good configuration, and not %s; mend that file and apply it",
            file);
    if (*json_text_at(configuration, "problem"))
        add_problem(problems, "configuration", file, "the configuration file is invalid: %s",
                    json_text_at(configuration, "problem"));
    if (*json_text_at(configuration, "last_good_problem"))
        add_problem(problems, "last_good", file, "%s",
                    json_text_at(configuration, "last_good_problem"));
    size_t index;
    json_t *text;
    json_array_foreach(json_object_get(configuration, "record_problems"), index, text)
        add_problem(problems, "record", NULL, "a provisioned record is not served: %s",
                    json_string_value(text));
}

/* One that is online can still have a problem, such as a file that did not grow. */
static void check_stores(json_t *problems, const json_t *list, const char *kind,
                         const char *name_key) {
    size_t index;
    json_t *entry;
    json_array_foreach(list, index, entry) {
        const char *name = json_text_at(entry, name_key), *state = json_text_at(entry, "state"),
                   *problem = json_text_at(entry, "problem");
        bool is_online = strcmp(state, "online") == 0;
        if (!is_online || *problem)
            add_problem(problems, kind, name, "the %s '%s' is %s%s%s", kind, name,
                        is_online ? "not served as it is configured" : state, *problem ? ": " : "",
                        problem);
    }
}

static void check_listener(json_t *problems, const json_t *listener, const char *kind) {
    const char *address = json_text_at(listener, "address"),
               *problem = json_text_at(listener, "problem");
    if (json_is_object(listener) && strcmp(json_text_at(listener, "state"), "open") != 0)
        add_problem(problems, kind, address, "the %s address %s is not fully served%s%s", kind,
                    address, *problem ? ": " : "", problem);
}

json_t *status_problems(const json_t *status) {
    json_t *problems = json_array(), *listener;
    size_t index;
    check_configuration(problems, json_object_get(status, "configuration"));
    check_stores(problems, json_object_get(status, "disks"), "disk", "name");
    check_stores(problems, json_object_get(status, "exports"), "export", "path");
    json_array_foreach(json_object_get(status, "listeners"), index, listener)
        check_listener(problems, listener, "listener");
    check_listener(problems, json_object_get(status, "metrics"), "metrics");
    return problems;
}

json_t *status_problems_without_server(const struct error *cause) {
    json_t *problems = json_array();
    add_problem(problems, "server", NULL, "%s", cause->message);
    return problems;
}
