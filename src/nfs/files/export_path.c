/* Resolves exports' paths, and compares their real locations. */
#include "nfs/files/export_path.h"

#include "base/text.h"
#include "nfs/files/volume.h"

#include <stdlib.h>

bool export_tree_locate(struct export_tree *tree, char location[PATH_MAX]) {
    pthread_mutex_lock(&tree->location_lock);
    bool is_known = tree->location && text_copy(location, PATH_MAX, tree->location);
    pthread_mutex_unlock(&tree->location_lock);
    return is_known || realpath(tree->path, location);
}

/* Refuses a symbolic link inside any export that clients can write. It compares the paths at which
 * the exports were last opened, so that it does not touch another export's file system, which may
 * be hung. */
static bool may_follow(const void *layer, const char *link, struct error *error) {
    const struct export_entry *entry;
    char top[PATH_MAX];
    for (size_t index = 0; (entry = export_at((struct file_layer *)layer, index)); index++)
        if (export_has_writer(&entry->description) && export_tree_locate(entry->tree, top) &&
            !export_check_link(&entry->description, top, link, error))
            return false;
    return true;
}

int export_path_open(struct file_layer *layer, const char *path, struct error *error) {
    char location[PATH_MAX];
    if (!path_resolve(path, may_follow, layer, location, error))
        return -1;
    int fd = path_open_resolved(location, O_PATH | O_DIRECTORY | O_CLOEXEC, 0);
    if (fd < 0)
        fail_errno(error, "cannot open %s as a directory", path);
    return fd;
}

const char *export_below(const struct export_entry *outer, const struct export_entry *inner,
                         char room[PATH_MAX]) {
    char top[PATH_MAX];
    const char *rest = path_below(outer->description.path, inner->description.path);
    if (!rest && export_tree_locate(outer->tree, top) && export_tree_locate(inner->tree, room))
        rest = path_below(top, room);
    return rest && *rest ? rest : NULL;
}

bool export_lies_within(const struct export_entry *outer, const char *location) {
    char top[PATH_MAX], room[PATH_MAX];
    if (!outer->has_inner_exports || !export_tree_locate(outer->tree, top))
        return false;
    const char *moved = path_below(top, location);
    const struct export_entry *entry;
    for (size_t index = 0; moved && (entry = export_at(outer->tree->layer, index)); index++) {
        const char *inner = export_below(outer, entry, room);
        if (inner && path_below(moved, inner))
            return true;
    }
    return false;
}
