/* Turns a handle into an open file, and does what needs only that file: syncs, checks of rights,
 * and reading a symbolic link or the file system's figures. */
#include "base/log.h"
#include "nfs/files/data.h"
#include "nfs/files/export_access.h"
#include "nfs/files/paths.h"

#include <inttypes.h>

int file_admit_entry(struct file *file, const struct file_caller *caller,
                     const struct export_entry *entry, bool can_wait) {
    const struct export_client *client;
    int code =
        export_find_client(caller->layer, &entry->description, caller->origin, can_wait, &client);
    *file = (struct file){.caller = *caller};
    if (code == EACCES)
        export_log_refusal(caller, &entry->description);
    if (code)
        return code;
    file->entry = entry;
    file->read_only = client->read_only;
    return file_set_user(file, client, can_wait);
}

int file_admit_root(struct file *file, const struct file_caller *caller,
                    const struct export_entry *entry) {
    return file_admit_entry(file, caller, entry, false);
}

int file_admit(struct file *file, const struct file_caller *caller, struct xdr_bytes handle) {
    struct nfs_handle copy = {.length_bytes = handle.length_bytes};
    struct handle_fields fields;
    file->volume = NULL;
    file->attributes.mode = file->before.mode = 0;
    if (handle.length_bytes > FILE_HANDLE_BYTES_MAX)
        return EBADF;
    memcpy(copy.bytes, handle.bytes, handle.length_bytes);
    if (!handle_parse(&copy, &fields))
        return EBADF;
    const struct export_entry *entry = export_find(caller->layer, fields.export_id);
    if (!entry)
        file_log_refusal(caller, "a file handle",
                         "its export is not configured; restore the export, or remount");
    int code = entry ? file_admit_entry(file, caller, entry, true) : ESTALE;
    file->handle = copy;
    return code;
}

bool file_handle_is_exported(struct file_layer *layer, const struct nfs_handle *handle) {
    struct handle_fields fields;
    return handle_parse(handle, &fields) && export_find(layer, fields.export_id);
}

bool file_is_exported(const struct file *file) {
    return export_find(file->caller.layer, file->entry->tree->id) != NULL;
}

struct work_queue *file_work_queue(const struct file *file) {
    return &file->entry->tree->work_queue;
}

const char *file_export_path(const struct file *file) {
    return file->entry->description.path;
}

bool file_is_export_root(const struct file *file) {
    return file->volume->is_own && file->attributes.fileid == file->volume->top.stx_ino;
}

struct file file_copy(const struct file *file) {
    struct file copy = *file;
    copy.volume = NULL;
    copy.lender = NULL;
    return copy;
}

void file_close(struct file *file) {
    if (!file->volume)
        return;
    if (!file->lender) {
        close(file->fd);
        volume_release(file->volume);
    }
    file->volume = NULL;
    file->lender = NULL;
}

void file_attach(struct file *file, struct volume *volume, int fd) {
    file->volume = volume;
    file->fd = fd;
    file->read_only |=
        !volume->detects_inode_reuse && !file->entry->description.trusts_inode_numbers;
}

static void attach_descriptor(struct file *file, struct volume *volume, int fd,
                              const struct statx *status) {
    file_attach(file, volume, fd);
    attributes_from_status(file->caller.layer, volume->fsid, status, &file->attributes);
}

int file_adopt(struct file *file, struct volume *volume, int fd, const struct statx *status) {
    struct handle_fields fields = {.export_id = file->entry->tree->id};
    attach_descriptor(file, volume, fd, status);
    file->before.mode = 0;
    int code = volume_identify(volume, fd, status, &fields);
    if (code)
        file_close(file);
    else
        handle_sign(&file->handle, &fields, &file->caller.layer->key);
    return code;
}

static int open_root(struct file *file) {
    struct volume *volume;
    struct statx status;
    int code = export_tree_top_volume(file->entry->tree, &volume);
    if (code)
        return code;
    int fd = -1;
    if (!(code = file_status(volume->fd, "", &status)))
        code = file_result(fd = fcntl(volume->fd, F_DUPFD_CLOEXEC, 0));
    if (!code)
        return file_adopt(file, volume, fd, &status);
    volume_release(volume);
    return code;
}

static int open_by_handle(struct volume *volume, const struct handle_fields *fields, int *fd,
                          struct statx *status) {
    *fd = handle_open(fields, volume->fd);
    if (*fd < 0)
        return errno == ENOENT || errno == EINVAL ? ESTALE : file_errno();
    int code = file_status(*fd, "", status);
    if (!code && status->stx_nlink == 0)
        code = ESTALE;
    if (!code && S_ISDIR(status->stx_mode))
        code = volume_check_beneath(volume, *fd, status);
    if (code)
        close(*fd);
    return code;
}

static int open_by_path(struct volume *volume, const struct handle_fields *fields, int *fd,
                        struct statx *status) {
    int code = paths_open(volume, fields->inode, fd, status);
    if (code)
        return code;
    code = status->stx_nlink ? volume_verify(volume, *fd, status, fields) : ESTALE;
    if (code)
        close(*fd);
    return code;
}

int file_open(struct file *file) {
    if (file->volume)
        return 0;
    act_as_server(file);
    file->attributes.mode = 0;
    if (file->handle.length_bytes == 0)
        return open_root(file);
    struct handle_fields fields;
    struct volume *volume;
    struct statx status;
    int fd = -1;
    if (!handle_parse(&file->handle, &fields) ||
        !handle_is_authentic(&file->handle, &file->caller.layer->key))
        return EBADF;
    int code = export_tree_find_volume(file->entry->tree, &fields, &volume);
    if (code)
        return code;
    if (volume->needs_crossmnt && !file->entry->description.crossmnt)
        code = ESTALE;
    else if (volume->opens_by_handle)
        code = open_by_handle(volume, &fields, &fd, &status);
    else
        code = open_by_path(volume, &fields, &fd, &status);
    if (code)
        volume_release(volume);
    else
        attach_descriptor(file, volume, fd, &status);
    return code;
}

int file_open_regular(struct file *file) {
    int code = file_open(file);
    if (code || S_ISREG(file->attributes.mode))
        return code;
    return S_ISDIR(file->attributes.mode) ? EISDIR : EINVAL;
}

int file_transfer_open(struct file_transfer *transfer, struct file *file) {
    *file = file_copy(transfer->file);
    int code = file_open_regular(file);
    if (code && file->volume)
        transfer->wrong_type = file->attributes.mode & S_IFMT;
    return code;
}

int file_open_directory(struct file *file) {
    int code = file_open(file);
    if (code)
        return code;
    return S_ISDIR(file->attributes.mode) ? 0 : ENOTDIR;
}

/* A client may write to a file that it created read-only. A server that is not root can open such a
 * file only by raising its mode for a moment. */
static int reopen_despite_mode(struct file *file, int flags, int *fd) {
    struct descriptor_path path = descriptor_path(file->fd);
    struct stat status;
    int code = EACCES;
    pthread_mutex_lock(&file->volume->modes_lock);
    if (fstat(file->fd, &status) == 0 &&
        chmod(path.text, (status.st_mode & ALLPERMS) | S_IRUSR | S_IWUSR) == 0) {
        code = file_result(*fd = open(path.text, flags));
        if (chmod(path.text, status.st_mode & ALLPERMS) != 0)
            log_error("cannot restore the mode of inode %" PRIu64 " in %s: %s",
                      file->attributes.fileid, file_export_path(file), errno_text(errno));
    }
    pthread_mutex_unlock(&file->volume->modes_lock);
    return code;
}

int file_reopen(struct file *file, int flags, int *fd) {
    int code = file_result(*fd = open(descriptor_path(file->fd).text, flags | O_CLOEXEC));
    if (code == EACCES && !file->read_only && file->attributes.uid == file->caller.layer->uid)
        return reopen_despite_mode(file, flags | O_CLOEXEC, fd);
    return code;
}

/* On overlayfs, the hard links of a file in the lower layer have one handle. Without the option
 * "index", a change copies only one of them up, as a new file, and that may not be the name that
 * the client meant. So the copy is made before the change. If it has another identity, the handle
 * is stale, and the client must look its name up again. */
int file_prepare_change(struct file *file) {
    if (!file->volume->is_overlay || !S_ISREG(file->attributes.mode) ||
        file->attributes.link_count < 2)
        return 0;
    struct handle_fields fields;
    struct statx status;
    int fd, code = act_as_caller(file);
    if (code)
        return code;
    code = caller_may_transfer(file, file->fd, &file->attributes, true);
    act_as_server(file);
    if (!code)
        code = file_reopen(file, O_WRONLY, &fd);
    if (code)
        return code;
    close(fd);
    code = file_status(file->fd, "", &status);
    if (code || !handle_parse(&file->handle, &fields))
        return code;
    if ((code = volume_verify(file->volume, file->fd, &status, &fields)) == ESTALE)
        log_warning("a change to a hard link in the lower layer of %s made its handle stale; mount "
                    "the overlay with index=on",
                    file_export_path(file));
    return code;
}

static int check_sync_result(struct file_layer *layer, int result) {
    if (result == 0)
        return 0;
    int code = errno;
    atomic_fetch_add(&layer->verifier, 1);
    log_error("a sync of an exported file failed: %s; clients will resend their uncommitted writes",
              errno_text(code));
    return code == ENOSPC || code == EDQUOT ? code : EIO;
}

int sync_descriptor(struct file_layer *layer, int fd, bool only_data) {
    return check_sync_result(layer, only_data ? fdatasync(fd) : fsync(fd));
}

int file_sync_through(const struct file *file, int fd) {
    return file->entry->description.is_async ? 0 : sync_descriptor(file->caller.layer, fd, false);
}

int file_sync(struct file *file) {
    if (file->entry->description.is_async)
        return 0;
    uint32_t mode = file->attributes.mode;
    int fd, code = S_ISREG(mode) || S_ISDIR(mode) ? file_reopen(file, O_RDONLY, &fd) : EACCES;
    /* A special file or an unreadable one cannot be opened to sync it. The sync of the top
     * directory commits the file system's journal instead. */
    if (code == EACCES)
        return sync_descriptor(file->caller.layer, file->volume->fd, false);
    /* Descriptors have run out, or the like. The change has been made, so it is too late to ask the
     * client to try again. */
    if (code)
        return check_sync_result(file->caller.layer, syncfs(file->volume->fd));
    code = sync_descriptor(file->caller.layer, fd, false);
    close(fd);
    return code;
}

int file_access(struct file *file, uint32_t wanted, uint32_t *allowed) {
    enum {
        WRITES = NFS_ACCESS_MODIFY | NFS_ACCESS_EXTEND | NFS_ACCESS_XATTR_WRITE,
        CHANGES = WRITES | NFS_ACCESS_DELETE,
    };
    *allowed = 0;
    int code = file_open(file);
    if (!code)
        code = act_as_caller(file);
    if (code)
        return code;
    bool is_directory = S_ISDIR(file->attributes.mode);
    const struct {
        uint32_t bits;
        int rights;
    } checks[] = {
        {NFS_ACCESS_READ | NFS_ACCESS_XATTR_READ | NFS_ACCESS_XATTR_LIST, R_OK},
        {is_directory ? NFS_ACCESS_LOOKUP : NFS_ACCESS_EXECUTE, X_OK},
        {is_directory ? CHANGES : WRITES, is_directory ? W_OK | X_OK : W_OK},
        {is_directory ? NFS_ACCESS_XATTR_WRITE : 0, W_OK},
    };
    /* A device or a pipe is written on the client, which a read-only export does not forbid. */
    if (file->read_only && (is_directory || S_ISREG(file->attributes.mode)))
        wanted &= ~(uint32_t)CHANGES;
    if (is_served_as_disk(&file->attributes))
        wanted &= ~(uint32_t)CHANGES;
    /* Not even root or an ACL can execute such a file, so the kernel need not be asked. */
    if (S_ISREG(file->attributes.mode) && !(file->attributes.mode & (S_IXUSR | S_IXGRP | S_IXOTH)))
        wanted &= ~(uint32_t)NFS_ACCESS_EXECUTE;
    for (size_t index = 0; index < array_length(checks); index++)
        if ((wanted & checks[index].bits & ~*allowed) &&
            !kernel_permits(file->fd, checks[index].rights))
            *allowed |= wanted & checks[index].bits;
    end_query_as_caller(file);
    return 0;
}

int file_may_open(struct file *file, bool to_read, bool to_write) {
    int code = file_open_regular(file);
    if (!code && to_write && file->read_only)
        code = EROFS;
    if (!code && to_write && is_served_as_disk(&file->attributes))
        code = EBUSY;
    if (!code)
        code = act_as_caller(file);
    if (code)
        return code;
    if (to_read && kernel_permits(file->fd, R_OK))
        code = kernel_permits(file->fd, X_OK);
    if (to_write && !code)
        code = kernel_permits(file->fd, W_OK);
    act_as_server(file);
    return code;
}

int file_read_link(struct file *file, uint8_t *target, uint32_t *length_bytes) {
    int code = file_open(file);
    if (code)
        return code;
    if (!S_ISLNK(file->attributes.mode))
        return EINVAL;
    ssize_t result = readlinkat(file->fd, "", (char *)target, FILE_LINK_BYTES_MAX);
    *length_bytes = result < 0 ? 0 : (uint32_t)result;
    return file_result(result);
}

int file_statfs(struct file *file, struct file_system *system) {
    struct statvfs status;
    int code = file_open(file);
    act_as_server(file);
    if (!code)
        code = file_result(fstatvfs(file->fd, &status));
    if (code)
        return code;
    long links_max = fpathconf(file->volume->fd, _PC_LINK_MAX);
    *system = (struct file_system){
        .total_bytes = status.f_blocks * status.f_frsize,
        .free_bytes = status.f_bfree * status.f_frsize,
        .available_bytes = status.f_bavail * status.f_frsize,
        .total_files = status.f_files,
        .free_files = status.f_ffree,
        .available_files = status.f_favail,
        .links_max = (uint32_t)min64((uint64_t)links_max, INT32_MAX),
        .name_bytes_max = (uint32_t)min64(status.f_namemax, FILE_NAME_BYTES_MAX),
    };
    return 0;
}
