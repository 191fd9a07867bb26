/* Encodes and decodes the XDR structures that several version 3 procedures use. */
#include "nfs/v3/call.h"

#include <errno.h>

enum nfs3_status v3_status(int code) {
    static const uint16_t statuses[] = {
        [EPERM] = NFS3ERR_PERM,      [ENOENT] = NFS3ERR_NOENT,
        [ENXIO] = NFS3ERR_NXIO,      [EACCES] = NFS3ERR_ACCES,
        [EILSEQ] = NFS3ERR_ACCES,    [EBUSY] = NFS3ERR_ACCES,
        [EEXIST] = NFS3ERR_EXIST,    [EXDEV] = NFS3ERR_XDEV,
        [ENODEV] = NFS3ERR_NODEV,    [ENOTDIR] = NFS3ERR_NOTDIR,
        [ELOOP] = NFS3ERR_NOTDIR,    [EISDIR] = NFS3ERR_ISDIR,
        [EINVAL] = NFS3ERR_INVAL,    [EFBIG] = NFS3ERR_FBIG,
        [ENOSPC] = NFS3ERR_NOSPC,    [EROFS] = NFS3ERR_ROFS,
        [EMLINK] = NFS3ERR_MLINK,    [ENAMETOOLONG] = NFS3ERR_NAMETOOLONG,
        [EDQUOT] = NFS3ERR_DQUOT,    [ENOTEMPTY] = NFS3ERR_NOTEMPTY,
        [ESTALE] = NFS3ERR_STALE,    [EBADF] = NFS3ERR_BADHANDLE,
        [ENOTSUP] = NFS3ERR_NOTSUPP, [EAGAIN] = NFS3ERR_JUKEBOX,
        [ENOMEM] = NFS3ERR_JUKEBOX,  [EMFILE] = NFS3ERR_JUKEBOX,
        [ENFILE] = NFS3ERR_JUKEBOX,
    };
    if (code == 0)
        return NFS3_OK;
    bool is_known = (size_t)code < array_length(statuses) && statuses[code];
    return is_known ? (enum nfs3_status)statuses[code] : NFS3ERR_IO;
}

struct timespec v3_get_time(struct xdr_reader *arguments) {
    uint32_t seconds = xdr_get32(arguments);
    return (struct timespec){.tv_sec = seconds, .tv_nsec = xdr_get32(arguments)};
}

static bool get_time_change(struct v3_call *call, struct xdr_reader *arguments,
                            struct timespec *time) {
    uint32_t how = xdr_get_at_most(arguments, NFS3_CLIENT_TIME);
    *time = (struct timespec){.tv_nsec = UTIME_NOW};
    if (how == NFS3_CLIENT_TIME) {
        *time = v3_get_time(arguments);
        if ((uint64_t)time->tv_nsec >= SECOND_NS)
            call->status = NFS3ERR_INVAL;
    }
    return how != NFS3_KEEP_TIME;
}

static bool get_optional32(struct xdr_reader *arguments, uint32_t *value) {
    bool is_present = xdr_get_bool(arguments);
    *value = is_present ? xdr_get32(arguments) : 0;
    return is_present;
}

void v3_get_sattr(struct v3_call *call, struct xdr_reader *arguments,
                  struct file_changes *changes) {
    changes->sets_mode = get_optional32(arguments, &changes->mode);
    changes->mode &= ALLPERMS;
    changes->sets_uid = get_optional32(arguments, &changes->uid);
    changes->sets_gid = get_optional32(arguments, &changes->gid);
    changes->sets_size = xdr_get_bool(arguments);
    changes->size_bytes = changes->sets_size ? xdr_get64(arguments) : 0;
    changes->sets_accessed = get_time_change(call, arguments, &changes->accessed);
    changes->sets_modified = get_time_change(call, arguments, &changes->modified);
}

void v3_put_handle(struct xdr_writer *results, const struct nfs_handle *handle) {
    xdr_put_opaque(results, handle->bytes, handle->length_bytes);
}

static enum nfs3_type type_of(uint32_t mode) {
    switch (mode & S_IFMT) {
    case S_IFDIR:
        return NFS3_DIRECTORY;
    case S_IFBLK:
        return NFS3_BLOCK_DEVICE;
    case S_IFCHR:
        return NFS3_CHARACTER_DEVICE;
    case S_IFLNK:
        return NFS3_SYMBOLIC_LINK;
    case S_IFSOCK:
        return NFS3_SOCKET;
    case S_IFIFO:
        return NFS3_FIFO;
    default:
        return NFS3_REGULAR;
    }
}

static void put_time(struct xdr_writer *results, struct timespec time) {
    xdr_put32(results, (uint32_t)time.tv_sec);
    xdr_put32(results, (uint32_t)time.tv_nsec);
}

void v3_put_fattr(struct xdr_writer *results, const struct file_attributes *attributes) {
    xdr_put32(results, type_of(attributes->mode));
    xdr_put32(results, attributes->mode & ALLPERMS);
    xdr_put32(results, attributes->link_count);
    xdr_put32(results, attributes->uid);
    xdr_put32(results, attributes->gid);
    xdr_put64(results, attributes->size_bytes);
    xdr_put64(results, attributes->used_bytes);
    xdr_put32(results, attributes->device_major);
    xdr_put32(results, attributes->device_minor);
    xdr_put64(results, attributes->fsid);
    xdr_put64(results, attributes->fileid);
    put_time(results, attributes->accessed);
    put_time(results, attributes->modified);
    put_time(results, attributes->changed);
}

void v3_put_post_op_attr(struct xdr_writer *results, const struct file_attributes *attributes) {
    xdr_put_bool(results, attributes->mode != 0);
    if (attributes->mode)
        v3_put_fattr(results, attributes);
}

void v3_put_wcc_data(struct xdr_writer *results, const struct file_attributes *before,
                     const struct file_attributes *after) {
    bool has_both = before->mode && after->mode;
    xdr_put_bool(results, has_both);
    if (has_both) {
        xdr_put64(results, before->size_bytes);
        put_time(results, before->modified);
        put_time(results, before->changed);
    }
    v3_put_post_op_attr(results, after);
}

void v3_put_file_wcc_data(struct xdr_writer *results, const struct file *file) {
    v3_put_wcc_data(results, &file->before, &file->attributes);
}
