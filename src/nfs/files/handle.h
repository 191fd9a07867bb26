/* The format of a filehandle, which clients store and so must never change, and the key that signs
 * it. */
#pragma once

#include "base/hash/digest.h"
#include "nfs/files/file.h"

enum {
    HANDLE_IDENTITY_BYTES_MAX = 32,
    HANDLE_TYPE_BIRTH_TIME = 0xffff, /* for a file system that has no handles of its own */
    HANDLE_TYPE_FILE_ID = 0xfffe,    /* for overlayfs, where a first write changes the birth time */
};

struct handle_fields {
    uint64_t export_id;
    uint32_t volume_id;
    uint64_t inode;
    /* The identity tells the file from a later one with the same inode number. It is the kernel's
     * own handle, where the file system has those. */
    uint16_t identity_type;
    uint8_t identity_bytes;
    uint8_t identity[HANDLE_IDENTITY_BYTES_MAX];
};

struct handle_key {
    uint8_t secret[SIPHASH_KEY_BYTES];
};

/* Reads the key, or makes and stores one. Blocks. */
bool handle_key_load(struct handle_key *key, const char *state_directory, struct error *error);

/* A keyed hash that never changes. */
uint64_t handle_key_hash(const struct handle_key *key, const void *bytes, size_t length_bytes);

/* These fill in the inode and the identity. `status` is that of `fd`. */
int handle_identify(struct handle_fields *fields, int fd, const struct statx *status);
int handle_identify_by_file_id(struct handle_fields *fields, int fd, const struct statx *status,
                               const struct handle_key *key);
void handle_identify_by_birth(struct handle_fields *fields, const struct statx *status);

bool handle_same_identity(const struct handle_fields *a, const struct handle_fields *b);

/* Needs CAP_DAC_READ_SEARCH. Returns an O_PATH descriptor, or -1 with errno. */
int handle_open(const struct handle_fields *fields, int volume_fd);

void handle_sign(struct nfs_handle *handle, const struct handle_fields *fields,
                 const struct handle_key *key);
bool handle_parse(const struct nfs_handle *handle, struct handle_fields *fields);

/* These need a handle that handle_parse accepts. The signature also serves as the handle's hash. */
bool handle_is_authentic(const struct nfs_handle *handle, const struct handle_key *key);
uint64_t handle_signature(const struct nfs_handle *handle);
