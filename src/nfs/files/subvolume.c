/* Searches a Btrfs file system for a subvolume by its number. */
#include "nfs/files/subvolume.h"

#include <linux/btrfs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

enum {
    HANDLE_TYPE_BTRFS = 0x4d, /* an inode number, a subvolume and a generation */
    SUBVOLUME_AT = 8,
    NESTING_MAX = 32,
};

uint64_t subvolume_of(const struct handle_fields *fields) {
    uint64_t subvolume = 0;
    if (fields->identity_type == HANDLE_TYPE_BTRFS &&
        fields->identity_bytes >= SUBVOLUME_AT + sizeof subvolume)
        memcpy(&subvolume, fields->identity + SUBVOLUME_AT, sizeof subvolume);
    return subvolume;
}

struct subvolume_search {
    uint64_t subvolume;
    char *path;
    struct btrfs_ioctl_ino_lookup_user_args name;
};

static int search_below(struct subvolume_search *search, int fd, size_t path_bytes, unsigned depth);

/* The kernel names a child only if it lies below `fd`. */
/* NOLINTNEXTLINE(misc-no-recursion): bounded by NESTING_MAX */
static int search_child(struct subvolume_search *search, int fd, size_t path_bytes,
                        unsigned depth) {
    if (ioctl(fd, BTRFS_IOC_INO_LOOKUP_USER, &search->name) != 0)
        return ENOENT;
    char *relative = search->path + path_bytes;
    size_t room_bytes = PATH_MAX - path_bytes;
    size_t added_bytes =
        (size_t)snprintf(relative, room_bytes, "%s%s", search->name.path, search->name.name);
    if (added_bytes + 1 >= room_bytes)
        return ENOENT;
    if (search->name.treeid == search->subvolume)
        return 0;
    int child_fd, directory_fd = -1;
    if (depth < NESTING_MAX && open_beneath(fd, relative, &child_fd) == 0) {
        directory_fd = openat(child_fd, ".", O_RDONLY | O_CLOEXEC);
        close(child_fd);
    }
    if (directory_fd < 0)
        return ENOENT;
    relative[added_bytes] = '/';
    int code = search_below(search, directory_fd, path_bytes + added_bytes + 1, depth + 1);
    close(directory_fd);
    return code;
}

static int search_below(struct subvolume_search *search, int fd, size_t path_bytes,
                        unsigned depth) {
    struct btrfs_ioctl_get_subvol_rootref_args *children = calloc(1, sizeof *children);
    int code = children ? ENOENT : EAGAIN;
    for (bool has_more = true; has_more && code == ENOENT;) {
        children->num_items = 0;
        has_more = ioctl(fd, BTRFS_IOC_GET_SUBVOL_ROOTREF, children) != 0 && errno == EOVERFLOW;
        for (unsigned index = 0; code == ENOENT && index < children->num_items; index++) {
            search->name = (struct btrfs_ioctl_ino_lookup_user_args){
                .dirid = children->rootref[index].dirid, .treeid = children->rootref[index].treeid};
            code = search_child(search, fd, path_bytes, depth);
        }
    }
    free(children);
    return code;
}

int subvolume_find(int directory_fd, uint64_t subvolume, char path[PATH_MAX]) {
    struct subvolume_search search = {.subvolume = subvolume, .path = path};
    *path = '\0';
    return search_below(&search, directory_fd, 0, 0);
}
