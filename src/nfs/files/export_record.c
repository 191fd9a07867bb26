/* The records of an export's mounts and volumes. Each is a file of its own: a line with the
 * format's version, and then a path or a number. */
#include "nfs/files/export_record.h"

#include "base/log.h"
#include "base/text.h"
#include "store/state_file.h"

#include <inttypes.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>

static const char version_line[] = "1\n";

static bool write_record(const char *record, const char *path, struct error *error) {
    char text[sizeof version_line + PATH_MAX];
    snprintf(text, sizeof text, "%s%s", version_line, path);
    return state_file_replace(record, text, strlen(text), error);
}

static bool read_record(const char *record, char path[PATH_MAX], struct error *error) {
    size_t length_bytes, version_bytes = strlen(version_line);
    char *text = state_file_read(record, version_bytes + PATH_MAX, &length_bytes, error);
    if (!text)
        return false;
    bool is_known = strncmp(text, version_line, version_bytes) == 0 &&
                    text_copy(path, PATH_MAX, text + version_bytes);
    free(text);
    return is_known ||
           fail(error, EINVAL, "%s is damaged, or from a later release: delete it", record);
}

bool export_record_check(const char *record, struct error *error) {
    char path[PATH_MAX];
    return read_record(record, path, error);
}

static bool is_mount_point(const char *path) {
    struct statx status;
    return statx(AT_FDCWD, path, 0, 0, &status) == 0 &&
           (status.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

static bool check_fstab(const char *path, struct error *error) {
    FILE *table = setmntent(_PATH_MNTTAB, "re");
    if (!table)
        return true;
    struct mntent entry;
    char line[2 * PATH_MAX], point[PATH_MAX];
    bool is_mounted = true;
    while (is_mounted && getmntent_r(table, &entry, line, sizeof line))
        if (entry.mnt_dir[0] == '/' && realpath(entry.mnt_dir, point) && point[1] != '\0' &&
            path_below(point, path) && !is_mount_point(point))
            is_mounted = fail(error, ENODEV, "%s is in %s but is not mounted: mount it", point,
                              _PATH_MNTTAB);
    endmntent(table);
    return is_mounted;
}

static void trim_to_mount_point(char *path) {
    for (char *slash; !is_mount_point(path) && path[1] != '\0' && (slash = strrchr(path, '/'));)
        slash[slash == path] = '\0';
}

bool export_record_check_mounted(const struct export_tree *tree, struct error *error) {
    char record[PATH_MAX], path[PATH_MAX], earlier[PATH_MAX] = "/";
    snprintf(record, sizeof record, "%s/mount-%016" PRIx64, tree->layer->state_directory, tree->id);
    if (!realpath(tree->path, path))
        return fail_errno(error, "cannot find %s", tree->path);
    if (!check_fstab(path, error) ||
        (!read_record(record, earlier, error) && error->code != ENOENT))
        return false;
    if (earlier[1] != '\0' && path_below(earlier, path) && !is_mount_point(earlier))
        return fail(error, ENODEV,
                    "%s is no longer mounted: mount it, or delete %s to serve what is there now",
                    earlier, record);
    trim_to_mount_point(path);
    if (strcmp(path, earlier) != 0 && !write_record(record, path, error))
        log_warning("%s; only %s will tell if %s is not mounted", error->message, _PATH_MNTTAB,
                    path);
    return true;
}

void export_record_keep_name(const struct export_tree *tree, uint64_t key, uint64_t *name) {
    char record[PATH_MAX], text[PATH_MAX];
    struct error error;
    snprintf(record, sizeof record, "%s/name-%016" PRIx64 "-%016" PRIx64,
             tree->layer->state_directory, tree->id, key);
    if (read_record(record, text, &error)) {
        *name = strtoull(text, NULL, 16);
        return;
    }
    snprintf(text, sizeof text, "%016" PRIx64, *name);
    if (error.code != ENOENT || !write_record(record, text, &error))
        log_warning("%s; some handles of %s may not survive a restart", error.message, tree->path);
}

static void name_volume_record(char record[PATH_MAX], const struct export_tree *tree, uint32_t id) {
    snprintf(record, PATH_MAX, "%s/volume-%016" PRIx64 "-%08" PRIx32, tree->layer->state_directory,
             tree->id, id);
}

bool export_record_add_volume(const struct export_tree *tree, uint32_t id, const char *path,
                              struct error *error) {
    char record[PATH_MAX];
    name_volume_record(record, tree, id);
    return access(record, F_OK) == 0 || write_record(record, path, error);
}

bool export_record_find_volume(const struct export_tree *tree, uint32_t id, char path[PATH_MAX],
                               struct error *error) {
    char record[PATH_MAX];
    name_volume_record(record, tree, id);
    return read_record(record, path, error);
}
