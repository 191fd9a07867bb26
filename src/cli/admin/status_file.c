#include "cli/admin/status_file.h"

#include "base/log.h"
#include "cli/admin/control.h"
#include "config/difference.h"
#include "config/load/load.h"
#include "config/provision/merge.h"
#include "server/runtime/state.h"

#include <errno.h>
#include <string.h>

static bool is_listed(const json_t *texts, const char *text) {
    size_t index;
    json_t *entry;
    json_array_foreach(texts, index, entry) {
        if (strcmp(json_string_value(entry), text) == 0)
            return true;
    }
    return false;
}

/* That is no fault of the file, and the server may have spelt the record's path differently. */
static bool is_damage(const struct provisions *provisions, const char *problem) {
    const char *path;
    json_t *reason;
    json_object_foreach(provisions->damaged, path, reason) {
        if (strcmp(json_string_value(reason), problem) == 0)
            return true;
    }
    return false;
}

/* As `apply` does, this also refuses a file under which one more record would not be served. */
static bool agrees_with_records(struct config *config, const json_t *known_problems,
                                struct error *error) {
    struct state state;
    if (!state_locate(&state, control_state_directory(), error))
        return false;
    struct provisions *provisions = provisions_load(state.directory, error);
    struct config *merged = provisions ? config_merge(config, provisions, error) : NULL;
    bool agrees = merged != NULL;
    for (size_t index = 0; agrees && index < merged->problem_count; index++)
        if (!is_listed(known_problems, merged->problems[index]) &&
            !is_damage(provisions, merged->problems[index]))
            agrees = fail(error, EINVAL, "%s", merged->problems[index]);
    config_destroy(merged);
    provisions_release(provisions);
    return agrees;
}

/* Commands may change the records while they are being read, and a part of each state can look like
 * a contradiction. So one counts only if a second reading finds it too. */
static bool check_records(struct config *config, const json_t *known_problems,
                          struct error *error) {
    struct error first;
    return agrees_with_records(config, known_problems, &first) ||
           agrees_with_records(config, known_problems, error) ||
           strcmp(first.message, error->message) != 0;
}

static bool has_digest(const struct config *config, const char *text) {
    uint8_t digest[CONFIG_DIGEST_BYTES];
    return config_digest(config, digest) &&
           strcmp(hexadecimal_text(digest, sizeof digest).text, text) == 0;
}

void status_compare_with_file(json_t *configuration) {
    const char *path = json_text_at(configuration, "file");
    if (*path) {
        struct error error;
        log_set_sink(NULL); /* its warnings were logged when it was applied */
        struct config *config = config_reload(path, NULL, &error);
        bool is_same = config && has_digest(config, json_text_at(configuration, "digest"));
        bool is_valid =
            is_same ||
            (config &&
             check_records(config, json_object_get(configuration, "record_problems"), &error));
        json_object_set_new(configuration, "differs", json_boolean(!is_same));
        json_set_text(configuration, "problem", is_valid ? NULL : error.message);
        config_destroy(config);
    }
    json_object_del(configuration, "digest");
}
