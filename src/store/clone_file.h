/* The file that a clone is written to. It has no name, or a temporary one, until it is whole. Every
 * call here blocks. */
#pragma once

#include "base/path.h"

struct clone_file {
    const char *path; /* that it will have */
    int fd, directory_fd;
    bool is_named;
    struct partial_name name;
    char staged_path[PATH_MAX]; /* of that name, beside `path` */
};

/* `path` must outlive it. Whatever follows, end with clone_file_discard or clone_file_keep. */
static inline struct clone_file clone_file_at(const char *path) {
    return (struct clone_file){.path = path, .fd = -1, .directory_fd = -1};
}

/* Makes a sparse file for its owner alone. `location` is where its path leads, with no symbolic
 * link. It fails if something is there. */
bool clone_file_create(struct clone_file *file, const char *location, uint64_t size_bytes,
                       struct error *error);

/* Pages of zeros are left as holes. It fails rather than take the last of the file system's space,
 * which sparse disks there need for their hosts' writes. */
bool clone_file_write(struct clone_file *file, const uint8_t *bytes, uint64_t offset_bytes,
                      size_t length_bytes, struct error *error);

/* Closes it, and leaves it durably at `staged_path`. */
bool clone_file_stage(struct clone_file *file, struct error *error);

void clone_file_discard(struct clone_file *file);
void clone_file_keep(struct clone_file *file); /* once it has been renamed; this does not block */
