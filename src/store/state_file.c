/* Replaces a state file by writing a draft, syncing it, and renaming it over the old one. */
#include "store/state_file.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define RESERVE_BYTES (128 * KIB)

static bool too_long(const char *path, struct error *error) {
    return fail(error, ENAMETOOLONG, "the path %.100s... is too long", path);
}

bool sync_parent_directory(const char *path, struct error *error) {
    char copy[PATH_MAX];
    if (!text_copy(copy, sizeof copy, path))
        return too_long(path, error);
    const char *parent = dirname(copy);
    int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(error, "cannot open the directory %s", parent);
    bool synced = fsync(fd) == 0 || fail_errno(error, "cannot sync the directory %s", parent);
    close(fd);
    return synced;
}

bool make_private_directory(const char *path, struct error *error) {
    char partial[PATH_MAX];
    if (!text_copy(partial, sizeof partial, path))
        return too_long(path, error);
    for (size_t end = 1; path[end - 1] != '\0'; end++) {
        if (path[end] != '/' && path[end] != '\0')
            continue;
        partial[end] = '\0';
        if (mkdir(partial, 0700) == 0) {
            if (!sync_parent_directory(partial, error))
                return false;
        } else if (errno != EEXIST) {
            return fail_errno(error, "cannot create the directory %s", partial);
        }
        partial[end] = path[end];
    }
    return true;
}

static bool write_durably(const char *path, const void *bytes, size_t length_bytes,
                          struct error *error) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(error, "cannot create %s", path);
    FILE *file = fdopen(fd, "w");
    if (!file) {
        close(fd);
        return fail(error, ENOMEM, "no memory to write %s", path);
    }
    bool written = (fwrite(bytes, 1, length_bytes, file) == length_bytes && fflush(file) == 0 &&
                    fsync(fd) == 0) ||
                   fail_errno(error, "cannot write %s", path);
    (void)fclose(file); /* the sync has already reported any failure */
    return written;
}

static bool name_beside(char name[PATH_MAX], const char *path, const char *ending) {
    return snprintf(name, PATH_MAX, "%s.%s", path, ending) < PATH_MAX;
}

void state_file_reserve(const char *path) {
    char reserve[PATH_MAX];
    int fd = name_beside(reserve, path, "reserve")
                 ? open(reserve, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)
                 : -1;
    if (fd < 0)
        return;
    if (posix_fallocate(fd, 0, RESERVE_BYTES) != 0)
        unlink(reserve);
    close(fd);
}

/* On a full disk, removes the reserve file. The sync makes a journalling file system free its space
 * at once. */
static bool give_up_reserve(const char *path, const struct error *failure) {
    char reserve[PATH_MAX];
    return (failure->code == ENOSPC || failure->code == EDQUOT) &&
           name_beside(reserve, path, "reserve") && unlink(reserve) == 0 &&
           sync_parent_directory(path, &(struct error){0});
}

bool state_file_replace(const char *path, const void *bytes, size_t length_bytes,
                        struct error *error) {
    char draft[PATH_MAX];
    if (!name_beside(draft, path, "new"))
        return too_long(path, error);
    bool is_written = write_durably(draft, bytes, length_bytes, error);
    if (!is_written && give_up_reserve(path, error))
        is_written = write_durably(draft, bytes, length_bytes, error);
    if (is_written && rename(draft, path) == 0)
        return sync_parent_directory(path, error);
    if (is_written)
        fail_errno(error, "cannot replace %s", path);
    unlink(draft);
    return false;
}

bool state_file_remove(const char *path, struct error *error) {
    if (unlink(path) != 0 && errno != ENOENT)
        return fail_errno(error, "cannot remove %s", path);
    return sync_parent_directory(path, error);
}

void state_file_discard(const char *path) {
    char reserve[PATH_MAX];
    unlink(path);
    if (name_beside(reserve, path, "reserve"))
        unlink(reserve);
}

/* Reads to the end instead of trusting a size, so that a pipe works too. */
static char *read_to_end(FILE *file, const char *path, size_t limit_bytes, size_t *length_bytes,
                         struct error *error) {
    char *bytes = NULL;
    *length_bytes = 0;
    for (size_t capacity_bytes = PAGE_BYTES;; capacity_bytes *= 2) {
        char *larger = realloc(bytes, capacity_bytes + 1);
        if (!larger) {
            fail(error, ENOMEM, "no memory to read %s", path);
            break;
        }
        bytes = larger;
        *length_bytes += fread(bytes + *length_bytes, 1, capacity_bytes - *length_bytes, file);
        if (ferror(file)) {
            fail_errno(error, "cannot read %s", path);
            break;
        }
        if (*length_bytes > limit_bytes) {
            fail(error, EFBIG, "%s is larger than the limit of %s", path,
                 size_text(limit_bytes).text);
            break;
        }
        if (feof(file)) {
            bytes[*length_bytes] = '\0';
            return bytes;
        }
    }
    free(bytes);
    return NULL;
}

char *state_file_read(const char *path, size_t limit_bytes, size_t *length_bytes,
                      struct error *error) {
    FILE *file = fopen(path, "re");
    if (!file) {
        fail_errno(error, "cannot open %s", path);
        return NULL;
    }
    char *bytes = read_to_end(file, path, limit_bytes, length_bytes, error);
    (void)fclose(file);
    return bytes;
}
