/* Opens a volume, finds out what its file system can do, and gives it an id that survives a
 * restart. */
#include "nfs/files/volume.h"

#include "base/log.h"
#include "base/text.h"
#include "nfs/files/export_record.h"
#include "store/file_io.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

#ifndef FUSE_SUPER_MAGIC /* in the kernel's headers since Linux 5.17 */
#define FUSE_SUPER_MAGIC 0x65735546
#endif

struct volume *volume_hold(struct volume *volume) {
    atomic_fetch_add(&volume->references, 1);
    return volume;
}

static int open_top(int top_fd) {
    return open(descriptor_path(top_fd).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int volume_resume(struct volume *volume, int top_fd) {
    pthread_mutex_lock(&volume->fd_lock);
    int code = volume->fd < 0 ? file_result(volume->fd = open_top(top_fd)) : 0;
    if (!code)
        volume_hold(volume);
    pthread_mutex_unlock(&volume->fd_lock);
    return code;
}

/* Returns how many references are left. */
static unsigned release_subvolume(struct volume *volume) {
    pthread_mutex_lock(&volume->fd_lock);
    unsigned references = atomic_fetch_sub(&volume->references, 1) - 1;
    if (references == 1 && volume->is_listed) {
        close(volume->fd);
        volume->fd = -1;
    }
    pthread_mutex_unlock(&volume->fd_lock);
    return references;
}

void volume_release(struct volume *volume) {
    unsigned references = volume->is_subvolume ? release_subvolume(volume)
                                               : atomic_fetch_sub(&volume->references, 1) - 1;
    if (references > 0)
        return;
    if (volume->fd >= 0)
        close(volume->fd);
    pthread_mutex_destroy(&volume->fd_lock);
    pthread_mutex_destroy(&volume->modes_lock);
    pthread_mutex_destroy(&volume->search_lock);
    volume->tree->holder_count--;
    free(volume->path);
    free(volume);
}

void volume_unlist(struct volume *volume) {
    volume->is_listed = false;
    volume_release(volume);
}

bool volume_has_top(const struct volume *volume, int fd, const struct statx *status) {
    if (!same_file(&volume->top, status) || volume->top.stx_mnt_id != status->stx_mnt_id)
        return false;
    if (!volume->is_subvolume)
        return true;
    /* A new subvolume can get a deleted one's device number, so compare the identity too. */
    struct handle_fields found;
    return handle_identify(&found, fd, status) == 0 &&
           handle_same_identity(&found, &volume->top_identity);
}

int volume_path_of(const struct volume *volume, int fd, char path[PATH_MAX]) {
    char top[PATH_MAX], location[PATH_MAX];
    int code = descriptor_location(volume->fd, top);
    if (!code)
        code = descriptor_location(fd, location);
    if (code)
        return code;
    const char *below = path_below(top, location);
    return below && text_copy(path, PATH_MAX, below) ? 0 : ESTALE;
}

bool volume_contains(const struct volume *volume, const struct statx *status) {
    /* On overlayfs, only directories are sure to have the mount's device number. */
    return status->stx_mnt_id == volume->top.stx_mnt_id &&
           (!S_ISDIR(status->stx_mode) || (status->stx_dev_major == volume->top.stx_dev_major &&
                                           status->stx_dev_minor == volume->top.stx_dev_minor));
}

enum { CLIMB_LEVELS_MAX = 16 };

static const char *path_upwards(unsigned levels) {
    static const char steps[] = "../../../../../../../../../../../../../../../..";
    return steps + sizeof steps - levels * sizeof "..";
}

/* Climbs from a directory until it meets the volume's top, and counts the levels. It opens a
 * descriptor only every CLIMB_LEVELS_MAX of them. */
static int climb_to_top(const struct volume *volume, int fd, const struct statx *status,
                        unsigned *depth) {
    struct statx at = *status;
    int code = 0, from_fd = fd;
    for (*depth = 0; !code && !same_file(&at, &volume->top);) {
        uint64_t below = at.stx_ino;
        const char *path = path_upwards((*depth)++ % CLIMB_LEVELS_MAX + 1);
        code = file_status(from_fd, path, &at);
        if (!code && (at.stx_ino == below || !volume_contains(volume, &at)))
            code = ESTALE;
        if (code || *depth % CLIMB_LEVELS_MAX)
            continue;
        int higher_fd = openat(from_fd, path, O_PATH | O_CLOEXEC);
        code = file_result(higher_fd);
        if (from_fd != fd)
            close(from_fd);
        from_fd = code ? fd : higher_fd;
    }
    if (from_fd != fd)
        close(from_fd);
    return code == ENOENT ? ESTALE : code;
}

/* The kernel opens any handle of the file system, even that of a directory which has since been
 * moved out of the export. From there ".." would lead to everything else. So every open proves that
 * the volume's top is an ancestor. One call does that if the directory is as deep as it was. */
int volume_check_beneath(struct volume *volume, int fd, const struct statx *status) {
    if (same_file(status, &volume->top))
        return 0;
    _Atomic uint8_t *hint = &volume->depth_hints[(inode_hash(status->stx_ino) >> 48) % DEPTH_HINTS];
    unsigned depth = atomic_load_explicit(hint, memory_order_relaxed);
    struct statx above;
    if (depth && file_status(fd, path_upwards(depth), &above) == 0 &&
        same_file(&above, &volume->top) && volume_contains(volume, &above))
        return 0;
    int code = climb_to_top(volume, fd, status, &depth);
    if (!code && depth <= CLIMB_LEVELS_MAX)
        atomic_store_explicit(hint, (uint8_t)depth, memory_order_relaxed);
    return code;
}

static int identify_as(const struct volume *volume, bool by_birth, int fd,
                       const struct statx *status, struct handle_fields *fields) {
    fields->volume_id = volume->id;
    if (volume->has_kernel_handles)
        return handle_identify(fields, fd, status);
    if (volume->has_file_ids && !by_birth)
        return handle_identify_by_file_id(fields, fd, status, &volume->layer->key);
    handle_identify_by_birth(fields, status);
    return 0;
}

int volume_identify(const struct volume *volume, int fd, const struct statx *status,
                    struct handle_fields *fields) {
    return identify_as(volume, false, fd, status, fields);
}

/* A handle is checked in the way that it was made, which may have been under an older kernel. */
int volume_verify(const struct volume *volume, int fd, const struct statx *status,
                  const struct handle_fields *fields) {
    struct handle_fields found;
    int code =
        identify_as(volume, fields->identity_type == HANDLE_TYPE_BIRTH_TIME, fd, status, &found);
    if (code)
        return code;
    return handle_same_identity(fields, &found) ? 0 : ESTALE;
}

/* A file system that cannot have such an attribute says so, whether or not this file has it. */
static bool can_have_attribute(int fd, const char *name) {
    return fgetxattr(fd, name, NULL, 0) >= 0 || errno != EOPNOTSUPP;
}

struct file_features file_features(const struct file *file) {
    return file->volume->features;
}

static void probe_file_system(struct volume *volume, const struct statfs *system) {
    struct handle_fields top;
    volume->syncs_name_with_file = system->f_type == EXT4_SUPER_MAGIC ||
                                   system->f_type == XFS_SUPER_MAGIC ||
                                   system->f_type == BTRFS_SUPER_MAGIC;
    volume->features = (struct file_features){
        .has_acls = can_have_attribute(volume->fd, "system.posix_acl_access"),
        .has_xattrs = can_have_attribute(volume->fd, "user.penstock"),
    };
    if (system->f_type == XFS_SUPER_MAGIC || system->f_type == BTRFS_SUPER_MAGIC)
        volume->features.clone_block_bytes = (uint32_t)system->f_bsize;
    volume->is_overlay = system->f_type == OVERLAYFS_SUPER_MAGIC;
    volume->needs_workers = file_needs_workers(volume->fd);
    volume->is_subvolume = system->f_type == BTRFS_SUPER_MAGIC && !volume->is_own &&
                           !(volume->top.stx_attributes & STATX_ATTR_MOUNT_ROOT);
    /* FUSE's handles last only while the kernel caches the file. */
    volume->has_kernel_handles =
        system->f_type != FUSE_SUPER_MAGIC && handle_identify(&top, volume->fd, &volume->top) == 0;
    volume->has_file_ids =
        !volume->has_kernel_handles && volume->is_overlay &&
        handle_identify_by_file_id(&top, volume->fd, &volume->top, &volume->layer->key) == 0;
    volume->detects_inode_reuse =
        volume->has_kernel_handles || volume->has_file_ids ||
        (volume->top.stx_mask & STATX_BTIME && volume->top.stx_btime.tv_sec);
    if (volume->has_kernel_handles && !volume->layer->never_open_by_handle) {
        int fd = handle_open(&top, volume->fd);
        volume->opens_by_handle = fd >= 0;
        if (fd >= 0)
            close(fd);
    }
}

static uint64_t hash_top(const struct volume *volume, bool with_identity, const char *path) {
    const struct handle_fields *top = &volume->top_identity;
    uint8_t text[PATH_MAX + 2 * FILE_HANDLE_BYTES_MAX];
    struct xdr_writer writer = xdr_writer(text, sizeof text);
    xdr_put64(&writer, top->inode);
    xdr_put_opaque(&writer, top->identity, with_identity ? top->identity_bytes : 0);
    xdr_put_string(&writer, path);
    return handle_key_hash(&volume->layer->key, text, xdr_written_bytes(&writer));
}

/* Sets the id and the fsid from a hash of the top's path and identity. A subvolume's path can
 * change, and on overlayfs so can a directory's birth time. For those, the first hash is recorded
 * in the state directory, under a key that leaves out what can change. */
static int name_volume(struct volume *volume, const struct export_tree *tree,
                       const struct statfs *system) {
    uint64_t key;
    char system_id[32];
    memcpy(&key, &system->f_fsid, sizeof key);
    snprintf(system_id, sizeof system_id, "%016" PRIx64, key);
    int code = identify_as(volume, true, volume->fd, &volume->top, &volume->top_identity);
    if (code)
        return code;
    uint64_t name = hash_top(volume, true, volume->path);
    key = hash_top(volume, volume->is_subvolume, volume->is_subvolume ? system_id : volume->path);
    if (volume->is_subvolume || volume->is_overlay)
        export_record_keep_name(tree, key, &name);
    volume->id = (uint32_t)name;
    volume->fsid = tree->id ^ name;
    return 0;
}

static void warn_of_read_only_mount(const char *path) {
    const char *hint = path_read_only_hint(path);
    if (hint)
        log_warning("clients cannot write to the export %s%s", path, hint);
}

int volume_open(struct export_tree *tree, int top_fd, const char *path, struct volume **opened) {
    struct volume *volume = malloc(sizeof *volume);
    if (!volume)
        return EAGAIN;
    *volume = (struct volume){.references = 1,
                              .layer = tree->layer,
                              .tree = tree,
                              .path = strdup(path),
                              .is_own = !*path};
    tree->holder_count++;
    pthread_mutex_init(&volume->fd_lock, NULL);
    pthread_mutex_init(&volume->modes_lock, NULL);
    pthread_mutex_init(&volume->search_lock, NULL);
    struct statfs system;
    volume->fd = open_top(top_fd);
    int code = volume->path ? file_result(volume->fd) : EAGAIN;
    if (!code)
        code = file_status(volume->fd, "", &volume->top);
    if (!code)
        code = file_result(fstatfs(volume->fd, &system));
    if (!code) {
        probe_file_system(volume, &system);
        code = name_volume(volume, tree, &system);
    }
    if (code) {
        volume_release(volume);
        return code;
    }
    const struct export_entry *entry = export_find(tree->layer, tree->id);
    if (!volume->detects_inode_reuse && entry && !entry->description.trusts_inode_numbers)
        log_warning("export %s%s%s is read-only: " EXPORT_READ_ONLY_REASON, tree->path,
                    *path ? "/" : "", path);
    if (volume->is_own && system.f_flags & ST_RDONLY && entry &&
        export_has_writer(&entry->description))
        warn_of_read_only_mount(tree->path);
    volume->is_listed = true;
    *opened = volume;
    return 0;
}
