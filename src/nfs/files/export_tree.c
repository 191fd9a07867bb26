/* An exported directory's volumes: finding them, and whether they are still where they were. */
#include "base/log.h"
#include "base/text.h"
#include "nfs/files/export_path.h"
#include "nfs/files/export_record.h"
#include "nfs/files/subvolume.h"

#include <stdio.h>
#include <stdlib.h>

static struct volume *volume_at(struct list_node *node) {
    return container_of(node, struct volume, node);
}

static struct volume *own_volume(struct share *share) {
    return volume_at(share->volumes.ends.next);
}

static void drop_volume(struct volume *volume) {
    list_remove(&volume->node);
    volume_unlist(volume);
}

static void drop_volumes(struct share *share) {
    share->state = EXPORT_OFFLINE;
    for (struct list_node *node; (node = list_pop(&share->volumes));)
        volume_unlist(volume_at(node));
}

static void set_location(struct share *share, const char *location) {
    char *copy = location ? strdup(location) : NULL;
    pthread_mutex_lock(&share->location_lock);
    free(share->location);
    share->location = copy;
    pthread_mutex_unlock(&share->location_lock);
}

bool share_locate(struct share *share, char location[PATH_MAX]) {
    pthread_mutex_lock(&share->location_lock);
    bool is_known = share->location && text_copy(location, PATH_MAX, share->location);
    pthread_mutex_unlock(&share->location_lock);
    return is_known || realpath(share->path, location);
}

static bool open_own_volume(struct share *share, struct error *error) {
    char location[PATH_MAX];
    struct volume *volume = NULL;
    int fd = export_path_open(share->layer, share->path, error);
    if (fd < 0)
        return false;
    if (export_record_check_mounted(share, error)) {
        int code = volume_open(share, fd, "", &volume);
        if (code)
            fail(error, code, "cannot open it as a directory: %s", errno_text(code));
        set_location(share, descriptor_location(fd, location) ? NULL : location);
    }
    close(fd);
    if (volume)
        list_append(&share->volumes, &volume->node);
    return volume != NULL;
}

static int bring_online(struct share *share) {
    if (!share->is_served)
        return ESTALE;
    if (!list_is_empty(&share->volumes))
        return 0;
    struct error error;
    if (!open_own_volume(share, &error)) {
        if (!share->reported_offline)
            log_warning("export %s is offline, and its clients wait: %s", share->path,
                        error.message);
        share->reported_offline = true;
        pthread_mutex_lock(&share->location_lock);
        share->failure = error;
        pthread_mutex_unlock(&share->location_lock);
        return EAGAIN;
    }
    share->state = own_volume(share)->tells_files_apart ? EXPORT_ONLINE : EXPORT_READ_ONLY;
    if (share->reported_offline)
        log_info("export %s is online", share->path);
    share->reported_offline = false;
    return 0;
}

int share_top(struct share *share, struct volume **volume) {
    struct statx status;
    bool exists = statx(AT_FDCWD, share->path, 0, STATX_INO | STATX_MNT_ID, &status) == 0;
    pthread_mutex_lock(&share->lock);
    if (!list_is_empty(&share->volumes) &&
        !(exists && volume_has_top(own_volume(share), -1, &status)))
        drop_volumes(share);
    int code = bring_online(share);
    if (!code)
        *volume = volume_hold(own_volume(share));
    pthread_mutex_unlock(&share->lock);
    return code;
}

/* Snapshots come and go, and one that is still there is found again by its next handle. */
static bool make_room(struct share *share) {
    list_each (node, &share->volumes) {
        if (volume_at(node)->is_subvolume && volume_at(node)->holds == 1) {
            drop_volume(volume_at(node));
            return true;
        }
    }
    log_warning("export %s spans more than %d file systems: export the others on their own",
                share->path, SHARE_VOLUMES_MAX);
    return false;
}

static int add_volume(struct share *share, int fd, struct volume **volume) {
    char path[PATH_MAX];
    int code = volume_path_of(own_volume(share), fd, path);
    if (code || (code = volume_open(share, fd, path, volume)))
        return code;
    (*volume)->needs_crossmnt = (*volume)->top.stx_mnt_id != own_volume(share)->top.stx_mnt_id;
    struct error error;
    if (!export_record_add_volume(share, (*volume)->id, path, &error))
        log_warning("%s; handles in %s/%s may not survive a restart", error.message, share->path,
                    path);
    list_append(&share->volumes, &(*volume)->node);
    volume_hold(*volume);
    return 0;
}

/* This and the next three give a held volume. */
static int cross(struct share *share, int fd, const struct statx *status, struct volume **volume) {
    size_t count = 0;
    list_each (node, &share->volumes) {
        *volume = volume_at(node);
        if (volume_has_top(*volume, fd, status))
            return volume_resume(*volume, fd);
        count++;
    }
    return count < SHARE_VOLUMES_MAX || make_room(share) ? add_volume(share, fd, volume) : EACCES;
}

/* EAGAIN for a directory where nothing is mounted yet. */
static int cross_at(struct share *share, const char *path, uint32_t id, struct volume **volume) {
    int fd, code = open_beneath(own_volume(share)->fd, path, &fd);
    if (code)
        return code == EAGAIN ? EAGAIN : ESTALE;
    struct statx status, above;
    code = file_status(fd, "", &status);
    if (!code && !(code = file_status(fd, "..", &above))) {
        bool is_mounted = (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) ||
                          status.stx_dev_minor != above.stx_dev_minor;
        code = is_mounted ? cross(share, fd, &status, volume) : EAGAIN;
    }
    close(fd);
    if (code || (*volume)->id == id)
        return code == ENOTDIR ? ESTALE : code;
    volume_release(*volume);
    return ESTALE;
}

/* For a subvolume that is not where it was. */
static int follow_subvolume(struct share *share, const struct handle_fields *fields,
                            struct volume **volume) {
    char top[PATH_MAX], below[PATH_MAX], *path = NULL;
    int code = ENOENT;
    list_each (node, &share->volumes) {
        const struct volume *mounted = volume_at(node);
        if (code == ENOENT && !mounted->is_subvolume && subvolume_of(&mounted->top_identity) &&
            !volume_path_of(own_volume(share), mounted->fd, top))
            code = subvolume_find(mounted->fd, subvolume_of(fields), below);
    }
    if (code || asprintf(&path, "%s%s%s", top, *top ? "/" : "", below) < 0)
        return code == ENOENT ? ESTALE : EAGAIN;
    if ((code = cross_at(share, path, fields->volume_id, volume))) {
        free(path);
        return code;
    }
    free((*volume)->path);
    (*volume)->path = path;
    return 0;
}

static int find_volume(struct share *share, const struct handle_fields *fields,
                       struct volume **volume) {
    char path[PATH_MAX];
    struct error error;
    struct volume *listed = NULL;
    list_each (node, &share->volumes)
        if (!listed && volume_at(node)->id == fields->volume_id)
            listed = volume_at(node);
    if (listed && !listed->is_subvolume) {
        int code = listed->is_own ? 0 : volume_path_of(own_volume(share), listed->fd, path);
        *volume = code ? NULL : volume_hold(listed);
        if (code == ESTALE)
            drop_volume(listed);
        return code;
    }
    int code;
    if (listed ? text_copy(path, sizeof path, listed->path)
               : export_record_find_volume(share, fields->volume_id, path, &error))
        code = cross_at(share, path, fields->volume_id, volume);
    else
        code = listed || error.code == ENOENT ? ESTALE : EAGAIN;
    if (!code || !subvolume_of(fields))
        return code;
    /* Unless it is known as a subvolume, it may be a file system that is not mounted yet. */
    int followed = follow_subvolume(share, fields, volume);
    return followed == ESTALE && !listed ? code : followed;
}

int share_cross(struct share *share, int fd, const struct statx *status, struct volume **volume) {
    pthread_mutex_lock(&share->lock);
    int code = bring_online(share);
    if (!code)
        code = cross(share, fd, status, volume);
    pthread_mutex_unlock(&share->lock);
    return code;
}

int share_volume(struct share *share, const struct handle_fields *fields, struct volume **volume) {
    pthread_mutex_lock(&share->lock);
    int code = bring_online(share);
    if (!code)
        code = find_volume(share, fields, volume);
    pthread_mutex_unlock(&share->lock);
    return code;
}

struct share *share_create(struct file_layer *layer, uint64_t id, const char *path) {
    struct share *share = malloc(sizeof *share);
    char *copy = strdup(path);
    if (!share || !copy) {
        free(share);
        free(copy);
        return NULL;
    }
    *share = (struct share){.layer = layer, .id = id, .path = copy};
    work_queue_init(&share->lane, layer->workers, SHARE_THREADS);
    pthread_mutex_init(&share->lock, NULL);
    pthread_mutex_init(&share->location_lock, NULL);
    list_init(&share->volumes);
    return share;
}

void share_open(struct share *share) {
    pthread_mutex_lock(&share->lock);
    bring_online(share);
    pthread_mutex_unlock(&share->lock);
}

void share_retire(struct share *share) {
    pthread_mutex_lock(&share->lock);
    share->is_served = false;
    share->reported_offline = false;
    drop_volumes(share);
    pthread_mutex_unlock(&share->lock);
}

void share_free(struct share *share) {
    drop_volumes(share);
    pthread_mutex_destroy(&share->lock);
    pthread_mutex_destroy(&share->location_lock);
    free(share->location);
    free(share->path);
    free(share);
}
