/* Builds, signs and parses filehandles. The signature is SipHash under a key in the state
 * directory, so a client cannot make up a handle for a file outside its export. */
#include "nfs/files/handle.h"

#include "base/log.h"
#include "base/random.h"
#include "store/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

/* The layout of a handle. The version 0xff is taken: it marks the handles of NFSv4's pseudo file
 * system. */
enum {
    HANDLE_VERSION = 1,
    VERSION_AT = 0,
    IDENTITY_BYTES_AT = 1,
    IDENTITY_TYPE_AT = 2,
    EXPORT_AT = 4,
    VOLUME_AT = 12,
    INODE_AT = 16,
    IDENTITY_AT = 24,
    SIGNATURE_BYTES = 8,
};

/* The key's file is a version word and the secret. */
enum { KEY_VERSION = 1, SECRET_AT = 4, KEY_FILE_BYTES = SECRET_AT + SIPHASH_KEY_BYTES };

union kernel_handle {
    struct file_handle handle;
    uint8_t room[sizeof(struct file_handle) + HANDLE_IDENTITY_BYTES_MAX];
};

static bool load_key_file(const char *path, uint8_t *stored, struct error *error) {
    size_t length_bytes;
    uint8_t *bytes = (uint8_t *)state_file_read(path, PAGE_BYTES, &length_bytes, error);
    if (!bytes) {
        put_be32(stored, KEY_VERSION);
        random_secret(stored + SECRET_AT, SIPHASH_KEY_BYTES);
        if (error->code != ENOENT)
            return false;
        /* A full state directory must not stop the start, which would take every disk with it. */
        if (!state_file_replace(path, stored, KEY_FILE_BYTES, error))
            log_warning("%s; NFS clients must remount after the next restart", error->message);
        return true;
    }
    bool is_known = length_bytes == KEY_FILE_BYTES && get_be32(bytes) == KEY_VERSION;
    if (is_known)
        memcpy(stored, bytes, KEY_FILE_BYTES);
    free(bytes);
    return is_known || fail(error, EINVAL,
                            "%s is damaged, or from a later release: restore it, or delete it and "
                            "remount every NFS client",
                            path);
}

bool handle_key_load(struct handle_key *key, const char *state_directory, struct error *error) {
    char path[PATH_MAX];
    uint8_t stored[KEY_FILE_BYTES];
    snprintf(path, sizeof path, "%s/handle-key", state_directory);
    if (!load_key_file(path, stored, error))
        return false;
    memcpy(key->secret, stored + SECRET_AT, sizeof key->secret);
    return true;
}

/* Handles hold this number in big-endian order, which leaves SipHash's bytes in their own. */
uint64_t handle_key_hash(const struct handle_key *key, const void *bytes, size_t length_bytes) {
    return __builtin_bswap64(siphash(key->secret, bytes, length_bytes));
}

int handle_identify(struct handle_fields *fields, int fd, const struct statx *status) {
    union kernel_handle kernel = {.handle.handle_bytes = HANDLE_IDENTITY_BYTES_MAX};
    int mount_id;
    if (name_to_handle_at(fd, "", &kernel.handle, &mount_id, AT_EMPTY_PATH) != 0)
        return errno;
    fields->inode = status->stx_ino;
    fields->identity_type = (uint16_t)kernel.handle.handle_type;
    fields->identity_bytes = (uint8_t)kernel.handle.handle_bytes;
    memcpy(fields->identity, kernel.room + sizeof kernel.handle, fields->identity_bytes);
    return 0;
}

/* AT_HANDLE_FID came with Linux 6.6. Such an id cannot be opened, and may be too long for a handle,
 * so its hash is kept. */
int handle_identify_by_file_id(struct handle_fields *fields, int fd, const struct statx *status,
                               const struct handle_key *key) {
    enum { HANDLE_ONLY_IDENTIFIES = 0x200 }; /* AT_HANDLE_FID */
    union {
        struct file_handle handle;
        uint8_t room[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    } kernel = {.room = {0}};
    kernel.handle.handle_bytes = MAX_HANDLE_SZ;
    int mount_id;
    if (name_to_handle_at(fd, "", &kernel.handle, &mount_id,
                          AT_EMPTY_PATH | HANDLE_ONLY_IDENTIFIES) != 0)
        return errno;
    uint64_t hash =
        handle_key_hash(key, kernel.room, sizeof kernel.handle + kernel.handle.handle_bytes);
    fields->inode = status->stx_ino;
    fields->identity_type = HANDLE_TYPE_FILE_ID;
    fields->identity_bytes = sizeof hash;
    put_be64(fields->identity, hash);
    return 0;
}

void handle_identify_by_birth(struct handle_fields *fields, const struct statx *status) {
    uint64_t birth_ns = (uint64_t)status->stx_btime.tv_sec * SECOND_NS + status->stx_btime.tv_nsec;
    fields->inode = status->stx_ino;
    fields->identity_type = HANDLE_TYPE_BIRTH_TIME;
    fields->identity_bytes = sizeof birth_ns;
    put_be64(fields->identity, status->stx_mask & STATX_BTIME ? birth_ns : 0);
}

bool handle_same_identity(const struct handle_fields *a, const struct handle_fields *b) {
    return a->inode == b->inode && a->identity_type == b->identity_type &&
           a->identity_bytes == b->identity_bytes &&
           memcmp(a->identity, b->identity, a->identity_bytes) == 0;
}

int handle_open(const struct handle_fields *fields, int volume_fd) {
    union kernel_handle kernel = {
        .handle = {.handle_bytes = fields->identity_bytes, .handle_type = fields->identity_type}};
    memcpy(kernel.room + sizeof kernel.handle, fields->identity, fields->identity_bytes);
    return open_by_handle_at(volume_fd, &kernel.handle, O_PATH | O_CLOEXEC);
}

void handle_sign(struct nfs_handle *handle, const struct handle_fields *fields,
                 const struct handle_key *key) {
    uint8_t *bytes = handle->bytes;
    bytes[VERSION_AT] = HANDLE_VERSION;
    bytes[IDENTITY_BYTES_AT] = fields->identity_bytes;
    put_be16(bytes + IDENTITY_TYPE_AT, fields->identity_type);
    put_be64(bytes + EXPORT_AT, fields->export_id);
    put_be32(bytes + VOLUME_AT, fields->volume_id);
    put_be64(bytes + INODE_AT, fields->inode);
    memcpy(bytes + IDENTITY_AT, fields->identity, fields->identity_bytes);
    uint32_t signed_bytes = IDENTITY_AT + (uint32_t)fields->identity_bytes;
    put_be64(bytes + signed_bytes, handle_key_hash(key, bytes, signed_bytes));
    handle->length_bytes = signed_bytes + SIGNATURE_BYTES;
}

bool handle_parse(const struct nfs_handle *handle, struct handle_fields *fields) {
    const uint8_t *bytes = handle->bytes;
    if (handle->length_bytes < IDENTITY_AT || bytes[VERSION_AT] != HANDLE_VERSION ||
        handle->length_bytes != IDENTITY_AT + SIGNATURE_BYTES + (uint32_t)bytes[IDENTITY_BYTES_AT])
        return false;
    fields->identity_bytes = bytes[IDENTITY_BYTES_AT];
    fields->identity_type = get_be16(bytes + IDENTITY_TYPE_AT);
    fields->export_id = get_be64(bytes + EXPORT_AT);
    fields->volume_id = get_be32(bytes + VOLUME_AT);
    fields->inode = get_be64(bytes + INODE_AT);
    memcpy(fields->identity, bytes + IDENTITY_AT, fields->identity_bytes);
    return true;
}

uint64_t handle_signature(const struct nfs_handle *handle) {
    return get_be64(handle->bytes + handle->length_bytes - SIGNATURE_BYTES);
}

bool handle_is_authentic(const struct nfs_handle *handle, const struct handle_key *key) {
    return handle_signature(handle) ==
           handle_key_hash(key, handle->bytes, handle->length_bytes - SIGNATURE_BYTES);
}
