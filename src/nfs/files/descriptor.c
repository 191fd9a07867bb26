/* Conversions between O_PATH descriptors and paths, none of which follows a symbolic link. */
#include "nfs/files/private.h"

#include <linux/openat2.h>
#include <stdio.h>
#include <sys/syscall.h>

int descriptor_location(int fd, char location[PATH_MAX]) {
    ssize_t length_bytes = readlink(descriptor_path(fd).text, location, PATH_MAX - 1);
    location[length_bytes < 0 ? 0 : length_bytes] = '\0';
    return file_result(length_bytes);
}

int open_beneath(int directory_fd, const char *path, int *fd) {
    struct open_how how = {.flags = O_PATH | O_NOFOLLOW | O_CLOEXEC,
                           .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    *fd = (int)syscall(SYS_openat2, directory_fd, path, &how, sizeof how);
    return file_result(*fd);
}
