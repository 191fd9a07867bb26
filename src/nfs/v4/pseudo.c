/* The pseudo file system: the read-only directories between the root and the exports. They are made
 * from the exports' paths, and each client sees only those that lead to an export which admits it.
 */
#include "nfs/v4/compound.h"

#include <stdio.h>

enum { HANDLE_MARK = 0xff, HANDLE_HASH_AT = 4, HANDLE_BYTES = 12, FIRST_COOKIE = 3 };

/* FNV-1a. Clients store it in handles, so it must never change. */
static uint64_t hash_of(struct nfs4_pseudo pseudo) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t index = 0; index < pseudo.length_bytes; index++)
        hash = (hash ^ (uint8_t)pseudo.path[index]) * UINT64_C(0x100000001b3);
    return hash;
}

/* The path of the next export from `*index` on that admits the caller, or NULL. */
static const char *next_path(const struct nfs4_compound *compound, size_t *index) {
    const struct export_description *export;
    while ((export = file_layer_export(compound->caller.layer, (*index)++)))
        if (export_admits(export, compound->caller.origin))
            return export->path;
    return NULL;
}

/* If `path` passes through `parent`, gives the next directory along it. */
static bool step_down(struct nfs4_pseudo parent, const char *path, struct nfs4_pseudo *child) {
    size_t at = parent.length_bytes;
    if (strncmp(parent.path, path, at) != 0 || path[at] != '/' || path[at + 1] == '\0')
        return false;
    *child = (struct nfs4_pseudo){path, at + 1 + strcspn(path + at + 1, "/")};
    return true;
}

static void copy_path(char *path, struct nfs4_pseudo pseudo) {
    memcpy(path, pseudo.path, pseudo.length_bytes);
    path[pseudo.length_bytes] = '\0';
}

static void set_pseudo(struct nfs4_compound *compound, struct nfs4_pseudo pseudo) {
    nfs4_clear_object(&compound->current);
    compound->current.kind = NFS4_PSEUDO;
    compound->current.pseudo = pseudo;
}

/* Makes a directory current. If an export holds that path, it is the real directory. */
static nfs4_result enter(struct nfs4_compound *compound, struct nfs4_pseudo directory) {
    char path[EXPORT_PATH_BYTES_MAX + 1];
    const char *rest;
    struct file file;
    copy_path(path, directory);
    if (file_admit_path(&file, &compound->caller, path, &rest) != 0) {
        set_pseudo(compound, directory);
        return NFS4_OK;
    }
    nfs4_result status = nfs4_need_worker(compound, file_work_queue(&file));
    if (!status)
        status = nfs4_status_of(file_walk(&file, rest));
    if (status)
        file_close(&file);
    else
        nfs4_set_file(compound, &file);
    return status;
}

nfs4_result nfs4_op_putrootfh(struct nfs4_compound *compound) {
    return enter(compound, (struct nfs4_pseudo){"", 0});
}

bool nfs4_is_pseudo_handle(struct xdr_bytes handle) {
    return handle.length_bytes == HANDLE_BYTES && handle.bytes[0] == HANDLE_MARK;
}

nfs4_result nfs4_put_pseudo(struct nfs4_compound *compound, struct xdr_bytes handle) {
    uint64_t hash = get_be64(handle.bytes + HANDLE_HASH_AT);
    const char *path;
    for (size_t index = 0; (path = next_path(compound, &index));) {
        struct nfs4_pseudo directory = {path, 0};
        do {
            if (hash_of(directory) == hash) {
                set_pseudo(compound, directory);
                return NFS4_OK;
            }
        } while (step_down(directory, path, &directory));
    }
    return NFS4ERR_STALE;
}

static struct xdr_bytes name_of(struct nfs4_pseudo parent, struct nfs4_pseudo child) {
    return (struct xdr_bytes){(const uint8_t *)child.path + parent.length_bytes + 1,
                              (uint32_t)(child.length_bytes - parent.length_bytes - 1)};
}

/* Returns the position, counted from 1, of the first export whose path goes on through `name`, or 0
 * if there is none. */
static size_t find_child(const struct nfs4_compound *compound, struct xdr_bytes name,
                         struct nfs4_pseudo *child) {
    struct nfs4_pseudo parent = compound->current.pseudo;
    const char *path;
    for (size_t index = 0; (path = next_path(compound, &index));)
        if (step_down(parent, path, child) &&
            nfs4_same_bytes(name.bytes, name.length_bytes, name_of(parent, *child)))
            return index;
    return 0;
}

nfs4_result nfs4_lookup_pseudo(struct nfs4_compound *compound, struct xdr_bytes name) {
    struct nfs4_pseudo child;
    if (find_child(compound, name, &child))
        return enter(compound, child);
    struct nfs4_pseudo parent = compound->current.pseudo;
    char path[EXPORT_PATH_BYTES_MAX + 1];
    (void)snprintf(path, sizeof path, "%.*s/%.*s", (int)parent.length_bytes, parent.path,
                   (int)name.length_bytes, name.bytes);
    exports_log_refusal(compound->caller.layer, compound->caller.origin, path);
    return NFS4ERR_NOENT;
}

nfs4_result nfs4_pseudo_parent(struct nfs4_compound *compound, struct nfs4_pseudo below) {
    if (below.length_bytes <= 1)
        return NFS4ERR_NOENT;
    const char *slash = memrchr(below.path, '/', below.length_bytes);
    return enter(compound, (struct nfs4_pseudo){below.path, (size_t)(slash - below.path)});
}

void nfs4_describe_pseudo(const struct nfs4_compound *compound, struct nfs4_pseudo pseudo,
                          struct file *file) {
    struct timespec started = compound->server->started;
    uint64_t hash = hash_of(pseudo), change = 0;
    const char *path;
    for (size_t index = 0; (path = next_path(compound, &index));)
        change += hash_of((struct nfs4_pseudo){path, strlen(path)});
    *file = (struct file){.handle = {HANDLE_BYTES, {HANDLE_MARK}},
                          .attributes = {.mode = S_IFDIR | 0555,
                                         .link_count = 2,
                                         .fileid = hash >> 1,
                                         .change = change,
                                         .accessed = started,
                                         .modified = started,
                                         .changed = started}};
    put_be64(file->handle.bytes + HANDLE_HASH_AT, hash);
}

static bool list_child(struct nfs4_compound *compound, struct file_listing *listing,
                       struct nfs4_pseudo child, uint64_t cookie) {
    char path[EXPORT_PATH_BYTES_MAX + 1];
    const char *rest;
    struct file file;
    copy_path(path, child);
    struct file_entry entry = {
        .name = strrchr(path, '/') + 1, .fileid = hash_of(child) >> 1, .cookie = cookie};
    if (file_admit_path(&file, &compound->caller, path, &rest) == 0)
        entry.code = file_walk(&file, rest);
    else
        nfs4_describe_pseudo(compound, child, &file);
    entry.file = entry.code ? NULL : &file;
    bool has_room = listing->add_entry(listing, &entry);
    file_close(&file);
    return has_room;
}

/* Several exports may lead through one child. It is listed for the first, whose position is its
 * cookie. */
void nfs4_list_pseudo(struct nfs4_compound *compound, struct file_listing *listing) {
    struct nfs4_pseudo parent = compound->current.pseudo, child, first;
    size_t index = listing->cookie > FIRST_COOKIE ? listing->cookie - FIRST_COOKIE : 0;
    listing->reached_end = false;
    for (const char *path; (path = next_path(compound, &index));)
        if (step_down(parent, path, &child) &&
            find_child(compound, name_of(parent, child), &first) == index &&
            !list_child(compound, listing, child, index + FIRST_COOKIE))
            return;
    listing->reached_end = true;
}
