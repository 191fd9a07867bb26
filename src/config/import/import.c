#include "config/import/import.h"

#include "config/import/builder.h"
#include "config/load/load.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The message without its places, because the user's copy of the result has another name and has
 * the notes at its top. */
static const char *without_places(struct import *import, const char *message, const char *path) {
    message += strcspn(message, " ");
    const char *place = strstr(message, import_format(import, " of the one at %s:", path));
    if (!place)
        return message;
    return import_format(import, "%.*s%s", (int)(place - message), message,
                         place + strcspn(place, ";"));
}

/* Loads the result as the server would, which checks the limits and the conflicts between entries.
 */
static void check_result(struct import *import) {
    struct error error;
    FILE *file = fdopen(memfd_create("import", MFD_CLOEXEC), "w");
    if (!file)
        return;
    const char *path = import_format(import, "/proc/self/fd/%d", fileno(file));
    if (import_write_yaml(import->config, file) && fflush(file) == 0 && access(path, R_OK) == 0) {
        struct config *config = config_load(path, &error);
        if (config)
            config_destroy(config);
        else
            import_omit(import, NULL,
                        "the result cannot be served before you edit it, and 'penstock check' "
                        "gives the line:%s",
                        without_places(import, error.message, path));
    }
    (void)fclose(file);
}

struct import *import_read(enum import_format format, const char *path, struct error *error) {
    static bool (*const importers[])(struct import *, const char *) = {
        [IMPORT_TARGETCLI] = import_targetcli,
        [IMPORT_TGT] = import_tgt,
        [IMPORT_NVMET] = import_nvmet,
        [IMPORT_EXPORTS] = import_exports,
    };
    struct import *import = import_create(error);
    if (!importers[format](import, path)) {
        import_destroy(import);
        return NULL;
    }
    if (!json_object_get(import->config, "targets") &&
        !json_object_get(import->config, "subsystems") &&
        !json_object_get(import->config, "exports"))
        import_warn(import, &(struct place){.file = path}, "this leaves nothing to serve");
    else
        check_result(import);
    return import;
}

size_t import_omission_count(const struct import *import) {
    return import->omission_count;
}

void import_write_notes(const struct import *import, const char *prefix, FILE *out) {
    size_t index;
    json_t *note;
    json_array_foreach(import->notes, index, note)(void)
        fprintf(out, "%s%s\n", prefix, json_string_value(note));
}

bool import_write(const struct import *import, FILE *out) {
    import_write_notes(import, "# ", out);
    return import_write_yaml(import->config, out);
}
