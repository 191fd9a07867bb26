/* The file systems behind an export, and whether they are still mounted. Every function may block,
 * except volume_hold and those that only compare. */
#pragma once

#include "nfs/files/private.h"
#include "rpc/quota.h"

enum { EXPORT_THREADS_MAX = 16, EXPORT_GROWN_THREADS_MAX = 128, EXPORT_QUERY_THREADS_MAX = 16 };
enum { EXPORT_VOLUMES_MAX = 1024, DEPTH_HINTS = 1024 };

/* The part of one file system that an export serves. */
struct volume {
    struct list_node node;
    atomic_uint references;
    struct file_layer *layer;
    struct export_tree *tree;
    int fd; /* its top directory */
    struct statx top;
    struct handle_fields top_identity;
    /* The id is a hash of the top directory's identity and of its first path in the export. It
     * never depends on a device number, which can change at a reboot. Handles go stale if another
     * directory takes the top's place. */
    uint32_t id;
    uint64_t fsid;
    char *path; /* in the export, as last seen; under the tree's lock */
    bool is_own, needs_crossmnt, is_overlay;
    bool has_kernel_handles, has_file_ids, opens_by_handle;
    /* it can tell a new file from a removed one with that inode number */
    bool detects_inode_reuse;
    bool needs_workers; /* see file_needs_workers */
    struct file_features features;

    /* Btrfs does not free a deleted subvolume's space while it is open. So a subvolume's `fd` is
     * closed whenever the tree's reference is the only one. */
    bool is_subvolume;
    atomic_bool is_listed;
    pthread_mutex_t fd_lock;

    bool syncs_name_with_file;  /* the sync of a new file makes its name durable too */
    pthread_mutex_t modes_lock; /* see file_reopen */

    /* How far below the top a directory was last found, by its inode number. Any value is safe. */
    _Atomic uint8_t depth_hints[DEPTH_HINTS];

    /* For paths.c. The lock keeps renames from hiding a file from a search. */
    pthread_mutex_t search_lock;
    uint64_t complete_search, evictions_at_search;
};

/* An exported directory tree. It stays the same through every change of the export's options, and
 * lasts as long as the layer. */
struct export_tree {
    struct list_node node;
    struct file_layer *layer;
    uint64_t id;
    char *path;
    /* Queries have workers of their own, so that they never wait behind syncs. */
    struct work_queue work_queue, query_queue;
    struct export_entry *entries; /* the newest; only file_layer_set_exports uses it */
    _Atomic enum export_state state;
    atomic_bool is_served;
    struct rpc_export rpc;
    atomic_size_t holder_count; /* its volumes and the shards' open files, until they are closed */

    struct job check; /* see file_layer_check_exports */
    struct job probe; /* see export_start_probe */
    bool is_being_checked, is_being_probed;
    atomic_int path_code; /* an errno value, if the latest check found nothing at its path */

    pthread_mutex_t location_lock; /* never held while blocking */
    char *location;                /* its real path when last opened, or NULL */
    struct error failure;          /* why it last failed to open */

    pthread_mutex_t lock;
    struct list volumes; /* the export's own comes first */
    bool reported_offline;
};

/* export_tree.c */

struct export_tree *export_tree_create(struct file_layer *layer, uint64_t id, const char *path);
void export_tree_free(struct export_tree *tree);
void export_tree_open(struct export_tree *tree);   /* a failure leaves it offline */
void export_tree_check(struct export_tree *tree);  /* see file_layer_check_exports */
void export_tree_retire(struct export_tree *tree); /* lets go of its file systems */

/* Does the same for a paused export, after it has synced them. Returns 0 or an errno value. */
int export_tree_release(struct export_tree *tree);

/* These give a reference to the volume. The first checks that the export's path still leads to it.
 */
int export_tree_top_volume(struct export_tree *tree, struct volume **volume);
int export_tree_find_volume(struct export_tree *tree, const struct handle_fields *fields,
                            struct volume **volume);

/* The volume whose top directory is `fd`. */
int export_tree_enter_volume(struct export_tree *tree, int fd, const struct statx *status,
                             struct volume **volume);

/* volume.c */

/* `top_fd` stays the caller's. `path` is empty for the export's own volume. */
int volume_open(struct export_tree *tree, int top_fd, const char *path, struct volume **opened);

/* Takes a reference to a listed volume whose top has just been found at `top_fd`, and reopens it if
 * it was closed. */
int volume_resume(struct volume *volume, int top_fd);
bool volume_has_top(const struct volume *volume, int fd, const struct statx *status);

/* Where a file is now below the volume's top. ESTALE if it has been moved out. */
int volume_path_of(const struct volume *volume, int fd, char path[PATH_MAX]);

struct volume *volume_hold(struct volume *volume);
void volume_release(struct volume *volume);
void volume_unlist(struct volume *volume); /* drops the tree's reference */

/* False across a mount point, and for a Btrfs subvolume, which has inode numbers of its own. */
bool volume_contains(const struct volume *volume, const struct statx *status);

/* ESTALE unless the directory is the volume's top, or lies below it. */
int volume_check_beneath(struct volume *volume, int fd, const struct statx *status);

int volume_identify(const struct volume *volume, int fd, const struct statx *status,
                    struct handle_fields *fields);

/* ESTALE unless the file is the one that the handle names. */
int volume_verify(const struct volume *volume, int fd, const struct statx *status,
                  const struct handle_fields *fields);
