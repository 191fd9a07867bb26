/* Reads a configuration file, and merges into it the files that it includes. */
#include "config/load/load.h"

#include "base/hash/digest.h"
#include "base/text.h"
#include "config/load/hosts.h"
#include "config/load/outline.h"
#include "config/schema.h"
#include "config/validate/validate.h"
#include "store/state_file.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { INCLUDED_FILES_MAX = 16384 };

/* The targets or the subsystems, to which included files add. */
struct target_list {
    struct config_target **entries;
    size_t *count;
    struct setting_set names;
};

struct config_loader {
    struct config *config;
    const struct config *earlier;
    struct error *error;
    size_t text_bytes; /* of all the files so far */
    struct target_list targets, subsystems;
};

/* The list of targets moves as it grows, so the set of their names cannot point into it. */
struct known_target {
    struct setting name;
    size_t index;
};

static int compare_digest(const void *digest, const void *outline) {
    return memcmp(digest, (*(const struct outline *const *)outline)->digest, OUTLINE_DIGEST_BYTES);
}

static int compare_outlines(const void *a, const void *b) {
    return compare_digest((*(const struct outline *const *)a)->digest, b);
}

static const struct outline *find_outline(const struct config *config, const uint8_t *digest) {
    if (!config || config->outline_count == 0)
        return NULL;
    const struct outline *const *found = (const struct outline *const *)bsearch(
        digest, (const void *)config->outlines, config->outline_count, sizeof *found,
        compare_digest);
    return found ? *found : NULL;
}

/* Only the bytes say whether a file is unchanged. Its times can be cached, coarse or set by hand.
 */
static const struct outline *obtain_outline(struct config_loader *loader, const char *path,
                                            const char *text, size_t length_bytes) {
    struct arena *arena = loader->config->arena;
    uint8_t digest[OUTLINE_DIGEST_BYTES];
    sha256_digest(digest, text, length_bytes);
    const struct outline *known = find_outline(loader->earlier, digest);
    if (known) {
        void *copy = arena_array(arena, 1, known->size_bytes);
        if (!copy) {
            fail_for_memory(loader->error);
            return NULL;
        }
        return memcpy(copy, known, known->size_bytes);
    }
    struct outline *outline = outline_parse(arena, path, text, length_bytes, loader->error);
    if (!outline || !outline_check(outline, path, loader->error))
        return NULL;
    memcpy(outline->digest, digest, sizeof digest);
    return outline;
}

static bool keep_outline(struct config *config, const struct outline *outline) {
    config->outlines = (const struct outline **)arena_resize(
        config->arena, (void *)config->outlines, (config->outline_count + 1) * sizeof(void *));
    if (config->outlines)
        config->outlines[config->outline_count++] = outline;
    return config->outlines != NULL;
}

/* `path` must last as long as the configuration. */
static bool read_part(struct config_loader *loader, const char *path, struct config *part) {
    size_t length_bytes = 0;
    char *text = state_file_read(path, CONFIG_TEXT_BYTES_MAX, &length_bytes, loader->error);
    if (!text)
        return false;
    const struct outline *outline = NULL;
    loader->text_bytes += length_bytes;
    if (loader->text_bytes > CONFIG_TEXT_BYTES_MAX)
        fail(loader->error, EFBIG, "with %s the configuration is over the limit of %s; shorten it",
             path, size_text(CONFIG_TEXT_BYTES_MAX).text);
    else
        outline = obtain_outline(loader, path, text, length_bytes);
    explicit_bzero(text, length_bytes);
    free(text);
    if (!outline)
        return false;
    if (!keep_outline(loader->config, outline) ||
        !outline_fill(outline, path, part, loader->config->arena))
        return fail_for_memory(loader->error);
    if (!part->version.text || strcmp(part->version.text, "1") == 0)
        return true;
    return setting_refuse(&part->version, "1, the only one that this release knows", loader->error);
}

static bool append(struct config_loader *loader, void **list, size_t *count, const void *more,
                   size_t more_count, size_t entry_bytes) {
    if (more_count == 0)
        return true;
    uint8_t *longer =
        arena_resize(loader->config->arena, *list, (*count + more_count) * entry_bytes);
    if (!longer)
        return fail_for_memory(loader->error);
    memcpy(longer + *count * entry_bytes, more, more_count * entry_bytes);
    *list = longer;
    *count += more_count;
    return true;
}

#define append_list(loader, into, from, list)                                   \
    append(loader, (void **)&(into)->list, &(into)->list##_count, (from)->list, \
           (from)->list##_count, sizeof *(into)->list)

/* A name that the main file repeats is left for validation to refuse. */
static bool note_target(struct config_loader *loader, struct target_list *list, size_t index) {
    const struct setting *name = &(*list->entries)[index].name;
    if (setting_set_find(&list->names, name))
        return true;
    struct known_target *known = arena_array(loader->config->arena, 1, sizeof *known);
    if (!known)
        return fail_for_memory(loader->error);
    *known = (struct known_target){*name, index};
    return setting_set_add(&list->names, &known->name, loader->error);
}

static bool open_target_list(struct config_loader *loader, struct target_list *list,
                             struct config_target **entries, size_t *count) {
    list->entries = entries;
    list->count = count;
    list->names.compare = compare_settings_in_any_case;
    for (size_t index = 0; index < *count; index++)
        if (!note_target(loader, list, index))
            return false;
    return true;
}

static bool merge_setting(struct setting *into, const struct setting *from, struct error *error) {
    if (from->text && into->text)
        return fail_as_duplicate(error, from, into);
    if (from->text)
        *into = *from;
    return true;
}

static bool merge_target(struct config_loader *loader, struct target_list *list,
                         const struct config_target *from) {
    struct error *error = loader->error;
    const struct setting *name = setting_set_find(&list->names, &from->name);
    if (!name)
        return append(loader, (void **)list->entries, list->count, from, 1, sizeof *from) &&
               note_target(loader, list, *list->count - 1);
    struct config_target *into =
        &(*list->entries)[container_of(name, struct known_target, name)->index];
    return merge_setting(&into->srp_guid, &from->srp_guid, error) &&
           merge_setting(&into->serial, &from->serial, error) &&
           merge_setting(&into->model, &from->model, error) &&
           merge_setting(&into->firmware, &from->firmware, error) &&
           merge_setting(&into->ieee_oui, &from->ieee_oui, error) &&
           merge_setting(&into->first_controller_id, &from->first_controller_id, error) &&
           merge_setting(&into->last_controller_id, &from->last_controller_id, error) &&
           append_list(loader, into, from, portals) && append_list(loader, into, from, luns) &&
           append_list(loader, into, from, initiators);
}

static bool include_file(struct config_loader *loader, const char *directory,
                         const struct dirent *entry) {
    struct config *config = loader->config;
    const char *path = arena_join(config->arena, directory, strlen(directory), entry->d_name);
    struct stat file;
    if (!path)
        return fail_for_memory(loader->error);
    if (entry->d_type != DT_REG && stat(path, &file) == 0 && !S_ISREG(file.st_mode))
        return fail_at(loader->error, &config->include.place,
                       "%s is not a regular file; move or rename it", path);
    /* A disk's structure is large, so this file's disks are added straight to the whole list and
     * not copied there afterwards. */
    struct config part = {.disks = config->disks, .disks_count = config->disks_count};
    if (!read_part(loader, path, &part))
        return false;
    config->disks = part.disks;
    config->disks_count = part.disks_count;
    if (part.include.text)
        return fail_at(loader->error, &part.include.place,
                       "an included file cannot include, which could make a loop; remove this "
                       "line, and keep the main file out of the included directory");
    for (const struct field *field = config_schema.fields; field->key; field++)
        if (field->kind == FIELD_SCALAR && field_value(field, &part) &&
            field_setting(field, &part) != &part.version)
            return fail_at(loader->error, &field_setting(field, &part)->place,
                           "%s belongs in the main file; move it there", field->key);
    if (part.discovery || part.nfs)
        return fail_at(loader->error, part.nfs ? &part.nfs->place : &part.discovery->place,
                       "discovery and nfs belong in the main file; move them there");
    for (size_t index = 0; index < part.targets_count; index++)
        if (!merge_target(loader, &loader->targets, &part.targets[index]))
            return false;
    for (size_t index = 0; index < part.subsystems_count; index++)
        if (!merge_target(loader, &loader->subsystems, &part.subsystems[index]))
            return false;
    return append_list(loader, config, &part, exports);
}

/* Editors' and package managers' spare copies have other endings, or are hidden. */
static int is_yaml_file(const struct dirent *entry) {
    const char *ending = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && ending &&
           (strcasecmp(ending, ".yaml") == 0 || strcasecmp(ending, ".yml") == 0);
}

static bool join_hosts(struct config_loader *loader, const struct target_list *list) {
    for (size_t index = 0; index < *list->count; index++)
        if (!join_host_entries(&(*list->entries)[index], loader->config->arena, loader->error))
            return false;
    return true;
}

static bool include_directory(struct config_loader *loader, const struct setting *include) {
    struct config *config = loader->config;
    const char *directory = setting_path(include, config->arena);
    struct dirent **entries = NULL;
    if (!directory)
        return fail_for_memory(loader->error);
    int count = scandir(directory, &entries, is_yaml_file, alphasort);
    if (count < 0)
        return fail_at(loader->error, &include->place,
                       "cannot read %s: %s; include must name a directory of .yaml files",
                       directory, errno_text(errno));
    bool included = count <= INCLUDED_FILES_MAX ||
                    fail_at(loader->error, &include->place,
                            "%s has more than %d files, which is the limit; merge some", directory,
                            INCLUDED_FILES_MAX);
    included =
        included &&
        open_target_list(loader, &loader->targets, &config->targets, &config->targets_count) &&
        open_target_list(loader, &loader->subsystems, &config->subsystems,
                         &config->subsystems_count);
    for (int index = 0; index < count; index++) {
        included = included && include_file(loader, directory, entries[index]);
        free(entries[index]);
    }
    free((void *)entries);
    setting_set_clear(&loader->targets.names);
    setting_set_clear(&loader->subsystems.names);
    return included && join_hosts(loader, &loader->targets) &&
           join_hosts(loader, &loader->subsystems);
}

static bool load(struct config_loader *loader, const char *path) {
    struct config *config = loader->config;
    const char *own_path = arena_format(config->arena, "%s", path);
    if (!own_path)
        return fail_for_memory(loader->error);
    if (!read_part(loader, own_path, config))
        return false;
    if (!config->version.text)
        return fail_at(loader->error, &config->place,
                       "there is no version; start with 'version: 1'");
    if (config->include.text && !include_directory(loader, &config->include))
        return false;
    qsort((void *)config->outlines, config->outline_count, sizeof(void *), compare_outlines);
    return config_validate(config, loader->error);
}

static struct config *load_after(const char *path, const struct config *earlier,
                                 struct error *error) {
    struct config_loader loader = {.config = config_create(), .earlier = earlier, .error = error};
    if (!loader.config)
        fail_for_memory(error);
    else if (load(&loader, path))
        return loader.config;
    config_destroy(loader.config);
    return NULL;
}

struct config *config_load(const char *path, struct error *error) {
    return load_after(path, NULL, error);
}

struct config *config_reload(const char *path, const struct config *earlier, struct error *error) {
    struct stat file;
    bool names_descriptor = fnmatch("/@(dev/stdin|dev/fd/*|proc/self/*)", path, FNM_EXTMATCH) == 0;
    if (!names_descriptor && (stat(path, &file) != 0 || S_ISREG(file.st_mode)))
        return load_after(path, earlier, error);
    fail(error, EINVAL, "%s is not a file that the server can read again; save it as a file", path);
    return NULL;
}
