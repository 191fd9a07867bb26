/* Brings an exported tree online, finds the volumes that it spans, and checks that they are still
 * where they were. */
#include "base/log.h"
#include "base/text.h"
#include "nfs/files/export_path.h"
#include "nfs/files/export_record.h"
#include "nfs/files/subvolume.h"
#include "rpc/meter.h"

#include <stdio.h>
#include <stdlib.h>

static struct volume *volume_at(struct list_node *node) {
    return container_of(node, struct volume, node);
}

static struct volume *own_volume(struct export_tree *tree) {
    return volume_at(tree->volumes.ends.next);
}

static void drop_volume(struct volume *volume) {
    list_remove(&volume->node);
    volume_unlist(volume);
}

static void drop_volumes(struct export_tree *tree) {
    tree->state = EXPORT_OFFLINE;
    for (struct list_node *node; (node = list_pop(&tree->volumes));)
        volume_unlist(volume_at(node));
}

static void set_location(struct export_tree *tree, const char *location) {
    char *copy = location ? strdup(location) : NULL;
    pthread_mutex_lock(&tree->location_lock);
    free(tree->location);
    tree->location = copy;
    pthread_mutex_unlock(&tree->location_lock);
}

static bool open_own_volume(struct export_tree *tree, struct error *error) {
    char location[PATH_MAX];
    struct volume *volume = NULL;
    int fd = export_path_open(tree->layer, tree->path, error);
    if (fd < 0)
        return false;
    if (export_record_check_mounted(tree, error)) {
        int code = volume_open(tree, fd, "", &volume);
        if (code)
            fail(error, code, "cannot open it as a directory: %s", errno_text(code));
        set_location(tree, descriptor_location(fd, location) ? NULL : location);
    }
    close(fd);
    if (volume)
        list_append(&tree->volumes, &volume->node);
    return volume != NULL;
}

static int bring_online(struct export_tree *tree) {
    if (!tree->is_served)
        return ESTALE;
    if (!list_is_empty(&tree->volumes))
        return 0;
    if (tree->rpc.is_paused)
        return EAGAIN;
    struct error error;
    if (!open_own_volume(tree, &error)) {
        if (!tree->reported_offline)
            log_warning("export %s is offline, and its clients wait: %s", tree->path,
                        error.message);
        tree->reported_offline = true;
        pthread_mutex_lock(&tree->location_lock);
        tree->failure = error;
        pthread_mutex_unlock(&tree->location_lock);
        return EAGAIN;
    }
    tree->path_code = 0;
    tree->state = own_volume(tree)->detects_inode_reuse ? EXPORT_ONLINE : EXPORT_READ_ONLY;
    if (tree->reported_offline)
        log_info("export %s is online", tree->path);
    tree->reported_offline = false;
    return 0;
}

int export_tree_top_volume(struct export_tree *tree, struct volume **volume) {
    struct statx status;
    bool exists = statx(AT_FDCWD, tree->path, 0, STATX_INO | STATX_MNT_ID, &status) == 0;
    pthread_mutex_lock(&tree->lock);
    if (!list_is_empty(&tree->volumes) &&
        !(exists && volume_has_top(own_volume(tree), -1, &status)))
        drop_volumes(tree);
    int code = bring_online(tree);
    if (!code)
        *volume = volume_hold(own_volume(tree));
    pthread_mutex_unlock(&tree->lock);
    return code;
}

/* At the limit of volumes, drops an unused subvolume. Snapshots come and go, and one that still
 * exists is found again when a handle next needs it. */
static bool make_room(struct export_tree *tree) {
    list_each (node, &tree->volumes) {
        if (volume_at(node)->is_subvolume && volume_at(node)->references == 1) {
            drop_volume(volume_at(node));
            return true;
        }
    }
    log_warning("export %s spans more than %d file systems: export the others on their own",
                tree->path, EXPORT_VOLUMES_MAX);
    return false;
}

static int add_volume(struct export_tree *tree, int fd, struct volume **volume) {
    char path[PATH_MAX];
    int code = volume_path_of(own_volume(tree), fd, path);
    if (!code)
        code = volume_open(tree, fd, path, volume);
    if (code)
        return code;
    (*volume)->needs_crossmnt = (*volume)->top.stx_mnt_id != own_volume(tree)->top.stx_mnt_id;
    struct error error;
    if (!export_record_add_volume(tree, (*volume)->id, path, &error))
        log_warning("%s; handles in %s/%s may not survive a restart", error.message, tree->path,
                    path);
    list_append(&tree->volumes, &(*volume)->node);
    volume_hold(*volume);
    return 0;
}

/* This and the next three give a reference to the volume. This one finds or adds the volume whose
 * top is `fd`. */
static int enter_volume(struct export_tree *tree, int fd, const struct statx *status,
                        struct volume **volume) {
    size_t count = 0;
    list_each (node, &tree->volumes) {
        *volume = volume_at(node);
        if (volume_has_top(*volume, fd, status))
            return volume_resume(*volume, fd);
        count++;
    }
    if (count >= EXPORT_VOLUMES_MAX && !make_room(tree))
        return EACCES;
    return add_volume(tree, fd, volume);
}

/* EAGAIN for a directory where nothing is mounted yet. */
static int enter_volume_at(struct export_tree *tree, const char *path, uint32_t id,
                           struct volume **volume) {
    int fd, code = open_beneath(own_volume(tree)->fd, path, &fd);
    if (code)
        return code == EAGAIN ? EAGAIN : ESTALE;
    struct statx status, above;
    code = file_status(fd, "", &status);
    if (!code)
        code = file_status(fd, "..", &above);
    if (!code) {
        bool is_mounted = (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) ||
                          status.stx_dev_minor != above.stx_dev_minor;
        code = is_mounted ? enter_volume(tree, fd, &status, volume) : EAGAIN;
    }
    close(fd);
    if (code || (*volume)->id == id)
        return code == ENOTDIR ? ESTALE : code;
    volume_release(*volume);
    return ESTALE;
}

/* Searches the export's Btrfs file systems for a subvolume that has been moved. */
static int follow_subvolume(struct export_tree *tree, const struct handle_fields *fields,
                            struct volume **volume) {
    char top[PATH_MAX], below[PATH_MAX], *path = NULL;
    int code = ENOENT;
    list_each (node, &tree->volumes) {
        const struct volume *mounted = volume_at(node);
        if (code == ENOENT && !mounted->is_subvolume && subvolume_of(&mounted->top_identity) &&
            !volume_path_of(own_volume(tree), mounted->fd, top))
            code = subvolume_find(mounted->fd, subvolume_of(fields), below);
    }
    if (code || asprintf(&path, "%s%s%s", top, *top ? "/" : "", below) < 0)
        return code == ENOENT ? ESTALE : EAGAIN;
    if ((code = enter_volume_at(tree, path, fields->volume_id, volume))) {
        free(path);
        return code;
    }
    free((*volume)->path);
    (*volume)->path = path;
    return 0;
}

/* Looks for a volume where it was last seen: by the list if it is `listed`, or else by the state
 * directory. */
static int enter_known_path(struct export_tree *tree, const struct volume *listed, uint32_t id,
                            struct volume **volume) {
    char path[PATH_MAX];
    struct error error;
    if (listed && !text_copy(path, sizeof path, listed->path))
        return ESTALE;
    if (!listed && !export_record_find_volume(tree, id, path, &error))
        return error.code == ENOENT ? ESTALE : EAGAIN;
    return enter_volume_at(tree, path, id, volume);
}

static int find_volume(struct export_tree *tree, const struct handle_fields *fields,
                       struct volume **volume) {
    char path[PATH_MAX];
    struct volume *listed = NULL;
    list_each (node, &tree->volumes)
        if (!listed && volume_at(node)->id == fields->volume_id)
            listed = volume_at(node);
    if (listed && !listed->is_subvolume) {
        int code = listed->is_own ? 0 : volume_path_of(own_volume(tree), listed->fd, path);
        *volume = code ? NULL : volume_hold(listed);
        if (code == ESTALE)
            drop_volume(listed);
        return code;
    }
    int code = enter_known_path(tree, listed, fields->volume_id, volume);
    if (!code || !subvolume_of(fields))
        return code;
    /* Unless it is known as a subvolume, it may be a file system that is not mounted yet. */
    int followed = follow_subvolume(tree, fields, volume);
    return followed == ESTALE && !listed ? code : followed;
}

int export_tree_enter_volume(struct export_tree *tree, int fd, const struct statx *status,
                             struct volume **volume) {
    pthread_mutex_lock(&tree->lock);
    int code = bring_online(tree);
    if (!code)
        code = enter_volume(tree, fd, status, volume);
    pthread_mutex_unlock(&tree->lock);
    return code;
}

int export_tree_find_volume(struct export_tree *tree, const struct handle_fields *fields,
                            struct volume **volume) {
    pthread_mutex_lock(&tree->lock);
    int code = bring_online(tree);
    if (!code)
        code = find_volume(tree, fields, volume);
    pthread_mutex_unlock(&tree->lock);
    return code;
}

struct export_tree *export_tree_create(struct file_layer *layer, uint64_t id, const char *path) {
    struct export_tree *tree = malloc(sizeof *tree);
    char *copy = strdup(path);
    if (!tree || !copy) {
        free(tree);
        free(copy);
        return NULL;
    }
    *tree = (struct export_tree){.layer = layer, .id = id, .path = copy};
    tree->rpc.path = copy;
    tree->rpc.number = layer->tree_count++;
    work_queue_init(&tree->work_queue, layer->workers, EXPORT_THREADS_MAX);
    work_queue_let_grow(&tree->work_queue, EXPORT_GROWN_THREADS_MAX);
    work_queue_init(&tree->query_queue, layer->workers, EXPORT_QUERY_THREADS_MAX);
    pthread_mutex_init(&tree->lock, NULL);
    pthread_mutex_init(&tree->location_lock, NULL);
    list_init(&tree->volumes);
    return tree;
}

void export_tree_open(struct export_tree *tree) {
    pthread_mutex_lock(&tree->lock);
    bring_online(tree);
    pthread_mutex_unlock(&tree->lock);
}

/* An open export is only looked at, so that a report never takes it from clients that use it. */
void export_tree_check(struct export_tree *tree) {
    struct stat status;
    if (tree->state == EXPORT_OFFLINE)
        export_tree_open(tree);
    else
        tree->path_code = stat(tree->path, &status) == 0 ? 0 : errno;
}

static void check_tree(struct job *job) {
    export_tree_check(container_of(job, struct export_tree, check));
}

static void finish_check(struct job *job) {
    struct export_tree *tree = container_of(job, struct export_tree, check);
    tree->is_being_checked = false;
    tree->layer->check_count--;
}

void file_layer_check_exports(struct file_layer *layer, struct loop *loop) {
    const struct export_entry *entry;
    for (size_t index = 0; (entry = export_at(layer, index)); index++) {
        struct export_tree *tree = entry->tree;
        if (tree->is_being_checked || tree->rpc.is_paused)
            continue;
        tree->is_being_checked = true;
        tree->check = (struct job){.run = check_tree, .done = finish_check};
        layer->check_count++;
        job_submit(&layer->check_queue, loop, &tree->check);
    }
}

bool file_layer_is_checking(const struct file_layer *layer) {
    return layer->check_count > 0;
}

void export_tree_retire(struct export_tree *tree) {
    pthread_mutex_lock(&tree->lock);
    tree->is_served = tree->rpc.is_paused = false;
    tree->reported_offline = false;
    drop_volumes(tree);
    pthread_mutex_unlock(&tree->lock);
}

/* A subvolume is synced with the file system that it is in. */
int export_tree_release(struct export_tree *tree) {
    int code = 0;
    pthread_mutex_lock(&tree->lock);
    list_each (node, &tree->volumes)
        if (!volume_at(node)->is_subvolume && syncfs(volume_at(node)->fd) != 0)
            code = errno;
    drop_volumes(tree);
    pthread_mutex_unlock(&tree->lock);
    return code;
}

void export_tree_free(struct export_tree *tree) {
    rpc_export_free_counts(&tree->rpc);
    drop_volumes(tree);
    pthread_mutex_destroy(&tree->lock);
    pthread_mutex_destroy(&tree->location_lock);
    free(tree->location);
    free(tree->path);
    free(tree);
}
