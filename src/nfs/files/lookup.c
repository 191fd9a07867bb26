/* Reads directories: looks up one name or a path, or lists every entry. */
#include "nfs/files/export_path.h"
#include "nfs/files/kept.h"
#include "nfs/files/paths.h"

#include <dirent.h>
#include <stdalign.h>

#define LISTING_BUFFER_BYTES (8 * KIB)

int file_name_from(struct file_name *name, struct xdr_bytes bytes) {
    if (bytes.length_bytes > FILE_NAME_BYTES_MAX)
        return ENAMETOOLONG;
    memcpy(name->text, bytes.bytes, bytes.length_bytes);
    name->text[bytes.length_bytes] = '\0';
    return bytes.length_bytes && strcspn(name->text, "/") == bytes.length_bytes ? 0 : EILSEQ;
}

/* If the child is the root of an inner export that admits this client, admits it to that export,
 * whose options then apply. ENOENT if it is not. */
static int admit_inner_export(const struct file *directory, const char *name,
                              const struct statx *status, struct file *child) {
    const struct export_entry *entry;
    act_as_server(directory);
    for (size_t index = 0; (entry = export_at(directory->caller.layer, index)); index++) {
        char room[PATH_MAX];
        const char *path = entry->description.path,
                   *rest = export_below(directory->entry, entry, room);
        struct statx top;
        if (!rest || strcmp(basename(rest), name) != 0)
            continue;
        int code = export_check_client(directory->caller.layer, &entry->description,
                                       directory->caller.origin, false);
        if (code != EACCES && statx(AT_FDCWD, path, 0, STATX_INO, &top) == 0 &&
            same_file(&top, status))
            return code ? code : file_admit_root(child, &directory->caller, entry);
    }
    return ENOENT;
}

static bool leads_to_admitting_export(const struct file_caller *caller, const char *name) {
    const struct export_description *export;
    for (size_t index = 0; (export = file_layer_export(caller->layer, index)); index++)
        if (path_below(name, export->name) &&
            export_check_client(caller->layer, export, caller->origin, false) != EACCES)
            return true;
    return false;
}

/* The client may have meant an inner export that does not admit it. */
static void log_closed_mount(struct file *directory, const char *name) {
    char path[EXPORT_PATH_BYTES_MAX + 1];
    if (file_name_of_child(directory, name, path) == 0 &&
        !leads_to_admitting_export(&directory->caller, path))
        file_log_refusal(&directory->caller, path,
                         "it is a file system that is mounted inside the export %.500s; export it "
                         "to this client too, or set 'crossmnt' in a configuration file",
                         file_export_path(directory));
}

static int volume_of_child(struct file *directory, const char *name, int fd,
                           const struct statx *status, struct volume **volume) {
    if (volume_contains(directory->volume, status)) {
        *volume = volume_hold(directory->volume);
        return 0;
    }
    bool is_mount = status->stx_mnt_id != directory->volume->top.stx_mnt_id;
    if (!S_ISDIR(status->stx_mode))
        return EACCES;
    if (is_mount && !directory->entry->description.crossmnt) {
        log_closed_mount(directory, name);
        return EACCES;
    }
    act_as_server(directory);
    return export_tree_enter_volume(directory->entry->tree, fd, status, volume);
}

int file_adopt_child(struct file *directory, const char *name, int fd, struct file *child) {
    struct statx status;
    struct volume *volume;
    *child = file_copy(directory);
    child->attributes.mode = 0;
    int code = file_status(fd, "", &status);
    if (!code && S_ISDIR(status.stx_mode) && directory->entry->has_inner_exports) {
        int inner_code = admit_inner_export(directory, name, &status, child);
        if (inner_code != ENOENT) {
            close(fd);
            return inner_code ? inner_code : file_open(child);
        }
    }
    if (!code)
        code = volume_of_child(directory, name, fd, &status, &volume);
    if (code) {
        close(fd);
        return code;
    }
    if (volume == directory->volume && !name_is_dots(name))
        paths_remember(volume, status.stx_ino, directory->attributes.fileid, name);
    return file_adopt(child, volume, fd, &status);
}

/* The parent of a mounted volume's top lies in another volume, so it is found by a walk from the
 * export's root. */
static int open_above_volume(struct file *directory, struct file *parent) {
    char path[PATH_MAX];
    int code = file_admit_root(parent, &directory->caller, directory->entry);
    if (!code)
        code = file_open(parent);
    if (!code)
        code = volume_path_of(parent->volume, directory->fd, path);
    if (code)
        return code;
    char *slash = strrchr(path, '/');
    *(slash ? slash : path) = '\0';
    return file_walk(parent, path);
}

/* Opens the child with the server's own rights. The caller's have been checked already, where they
 * matter. */
static int open_child(struct file *directory, const char *name, struct file *child) {
    if (strcmp(name, "..") == 0 && directory->attributes.fileid == directory->volume->top.stx_ino) {
        if (!file_is_export_root(directory))
            return open_above_volume(directory, child);
        name = ".";
    }
    int code = file_has_grafts(directory) ? file_open_graft(directory, name, child) : ENOENT;
    if (code != ENOENT)
        return code;
    int fd = openat(directory->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return fd < 0 ? file_errno() : file_adopt_child(directory, name, fd, child);
}

static int check_rights(struct file *directory, int rights) {
    int code = act_as_caller(directory);
    if (code)
        return code;
    code = kernel_permits(directory->fd, rights);
    act_as_server(directory);
    return code;
}

/* The open itself checks that the caller may search the directory. */
static int open_child_as_caller(struct file *directory, const char *name, struct file *child) {
    int fd, code = act_as_caller(directory);
    if (code)
        return code;
    code = file_result(fd = openat(directory->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
    end_query_as_caller(directory);
    return code ? code : file_adopt_child(directory, name, fd, child);
}

/* If the child's descriptor has been kept, its status is all that a lookup needs. */
static int find_kept_child(struct file *directory, const char *name, struct file *child) {
    struct statx status;
    int code = act_as_caller(directory);
    if (code)
        return code;
    code = file_status(directory->fd, name, &status);
    end_query_as_caller(directory);
    if (code)
        return code;
    if (S_ISDIR(status.stx_mode) && directory->entry->has_inner_exports)
        return open_child_as_caller(directory, name, child);
    if (kept_files_lend_child(directory, &status, child))
        paths_remember(child->volume, status.stx_ino, directory->attributes.fileid, name);
    else if (!(code = open_child_as_caller(directory, name, child)))
        kept_files_add_child(directory, child);
    return code;
}

static int find_graft(struct file *directory, const char *name, struct file *child) {
    int code = file_open_graft(directory, name, child);
    if (!code && (code = check_rights(directory, X_OK)))
        file_close(child);
    return code;
}

int file_lookup(struct file *directory, struct xdr_bytes name, struct file *child) {
    struct file_name text;
    *child = (struct file){0};
    int code = file_open_directory(directory);
    if (!code)
        code = file_name_from(&text, name);
    if (code)
        return code;
    if (name_is_dots(text.text)) {
        code = check_rights(directory, X_OK);
        return code ? code : open_child(directory, text.text, child);
    }
    if (file_has_grafts(directory) && (code = find_graft(directory, text.text, child)) != ENOENT)
        return code;
    return kept_files_may_have_children(directory)
               ? find_kept_child(directory, text.text, child)
               : open_child_as_caller(directory, text.text, child);
}

int file_walk(struct file *file, const char *path) {
    int code = file_open_directory(file);
    while (!code && *(path += strspn(path, "/"))) {
        struct xdr_bytes name = {(const uint8_t *)path, (uint32_t)strcspn(path, "/")};
        struct file child;
        if ((code = file_lookup(file, name, &child)))
            break;
        file_close(file);
        *file = child;
        path += name.length_bytes;
        code = file_open_directory(file);
    }
    return code;
}

/* False if the listing is full. */
static bool list_entry(struct file *directory, struct file_listing *listing,
                       const struct dirent64 *found, int search_code) {
    struct file child = {0};
    struct file_entry entry = {
        .name = found->d_name, .fileid = found->d_ino, .cookie = (uint64_t)found->d_off};
    if (name_is_dots(entry.name) && !listing->with_dots)
        return true;
    if (strcmp(entry.name, "..") == 0 && file_is_export_root(directory))
        entry.fileid = directory->attributes.fileid;
    if (listing->with_files) {
        entry.code = search_code ? search_code : open_child(directory, entry.name, &child);
        entry.file = entry.code ? NULL : &child;
    }
    bool has_room = entry.code == ENOENT || listing->add_entry(listing, &entry);
    file_close(&child);
    return has_room;
}

static int list_entries(struct file *directory, struct file_listing *listing, int fd,
                        int search_code) {
    alignas(struct dirent64) char buffer[LISTING_BUFFER_BYTES];
    if (listing->cookie && lseek(fd, (off_t)listing->cookie, SEEK_SET) < 0)
        return EINVAL;
    for (ssize_t filled_bytes; (filled_bytes = getdents64(fd, buffer, sizeof buffer)) != 0;) {
        if (filled_bytes < 0)
            return errno == ENOENT ? ESTALE : file_errno();
        for (ssize_t at = 0; at < filled_bytes;) {
            const struct dirent64 *found = (const void *)(buffer + at);
            if (!list_entry(directory, listing, found, search_code))
                return 0;
            at += found->d_reclen;
        }
    }
    listing->reached_end = true;
    return 0;
}

int file_list(struct file *directory, struct file_listing *listing) {
    listing->reached_end = false;
    int fd, code = file_open_directory(directory);
    if (!code)
        code = act_as_caller(directory);
    if (code)
        return code;
    code = file_result(
        fd = open(descriptor_path(directory->fd).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    int search_code = listing->with_files ? kernel_permits(directory->fd, X_OK) : 0;
    act_as_server(directory);
    if (code)
        return code;
    code = list_entries(directory, listing, fd, search_code);
    close(fd);
    return code;
}
