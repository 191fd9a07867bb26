/* What the files of the file layer use from each other. Nothing outside it includes this. */
#pragma once

#include "base/path.h"
#include "nfs/files/file.h"
#include "nfs/files/handle.h"
#include "nfs/resolver/memo.h"
#include "store/claim.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { CHANGE_COUNTERS = 16384, WRITER_BUCKETS = 1024 };

#define RECENT_LOOKUP_NS SECOND_NS /* how long a result is used without asking the resolver */

/* Counts the changes of the files that hash to it: see attributes.c. */
struct change_counter {
    atomic_uint_least64_t last;     /* high half: the last file's hash; low half: changes ended */
    atomic_uint_least64_t activity; /* high half: changes begun; low half: those under way */
};

/* Calls read the table without a lock, so the layer has two and fills them in turn. A reader that
 * is slower than two reconfigurations may see entries of the newer one, but each entry is whole. */
struct export_table {
    atomic_size_t count;
    _Atomic(const struct export_entry *) entries[EXPORTS_MAX], by_id[EXPORTS_MAX];
};

enum { EXPORT_CHECK_THREADS_MAX = 4 };

struct file_layer {
    char *state_directory;
    struct workers *workers;
    struct file_io *io;
    struct handle_key key;
    uint64_t server_id;
    uid_t uid;
    gid_t gid, *groups;
    size_t group_count;
    bool acts_as_callers, never_open_by_handle;
    _Atomic uint64_t table_version; /* its lowest bit picks the table */
    struct export_table tables[2];
    struct list trees; /* every export_tree that has ever been served */
    uint32_t tree_count;
    struct work_queue check_queue; /* for file_layer_check_exports */
    size_t check_count;
    struct path_table *paths;
    struct resolver *resolver;
    struct memo recent_clients, recent_groups, recent_refusals;
    atomic_uint_least64_t verifier;
    size_t open_files_max;
    struct file_cache *caches[SHARDS_MAX];
    atomic_size_t open_file_count;
    size_t kept_files_max;
    atomic_size_t kept_file_count;
    pthread_mutex_t writers_lock;
    struct list writers[WRITER_BUCKETS];
    struct change_counter changes[CHANGE_COUNTERS];
};

/* An export with one set of options. It is constant, and lasts as long as its tree, which reuses it
 * if the export gets those options again. */
struct export_entry {
    struct export_description description;
    struct export_tree *tree;
    bool has_inner_exports;
    bool has_grafts; /* see export_names.c */
    struct export_entry *earlier;
};

/* export_at returns NULL past the last export. */
const struct export_entry *export_at(struct file_layer *layer, size_t index);
const struct export_entry *export_find(struct file_layer *layer, uint64_t id);
void exports_free(struct file_layer *layer);

/* errno as a code of the layer. A shortage of descriptors or memory becomes EAGAIN: it will pass,
 * and is no reason to fail a client's program. */
static inline int file_errno(void) {
    int code = errno;
    if (code == EMFILE || code == ENFILE || code == ENOMEM)
        return EAGAIN;
    return code ? code : EIO;
}

static inline int file_result(long result) {
    return result < 0 ? file_errno() : 0;
}

static inline int file_status(int fd, const char *name, struct statx *status) {
    return file_result(statx(fd, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT,
                             STATX_BASIC_STATS | STATX_BTIME | STATX_MNT_ID, status));
}

static inline bool same_file(const struct statx *a, const struct statx *b) {
    return a->stx_ino == b->stx_ino && a->stx_dev_major == b->stx_dev_major &&
           a->stx_dev_minor == b->stx_dev_minor;
}

/* Its high bits are the best mixed. */
static inline uint64_t inode_hash(uint64_t inode) {
    return inode * UINT64_C(0x9e3779b97f4a7c15);
}

static inline bool name_is_dots(const char *name) {
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

static inline bool is_served_as_disk(const struct file_attributes *attributes) {
    return S_ISREG(attributes->mode) && claim_covers(attributes->local_device, attributes->fileid);
}

/* Opens a relative path with O_PATH, following no symbolic link. */
int open_beneath(int directory_fd, const char *path, int *fd);

/* user.c */

/* Sets the user of a file that has its caller and entry. EAGAIN while the groups are looked up. */
int file_set_user(struct file *file, const struct export_client *client, bool can_wait);
bool file_users_equal(const struct file_user *a, const struct file_user *b);

/* Makes the calling thread act as the file's user. After success, act_as_server must follow before
 * any other call of the layer. act_as_server leaves errno as it was. */
int act_as_caller(const struct file *file);
void act_as_server(const struct file *file);
void become_server(const struct file_layer *layer); /* the same, without a file */

/* Takes the place of act_as_server in a query. Between the other two, it leaves the thread as the
 * caller, for the next query. So whatever needs the server's rights in a query calls act_as_server
 * first, which costs nothing if the thread has them. */
void end_query_as_caller(const struct file *file);
void begin_query_batch(void);
void end_query_batch(const struct file_layer *layer);

bool caller_owns(const struct file *file, const struct file_attributes *attributes);

/* While acting as the caller: `wanted` is R_OK, W_OK and X_OK. */
int kernel_permits(int fd, int wanted);

/* Checks the right to read or write, with NFS's exceptions for owners and for programs: see data.h.
 */
int caller_may_transfer(const struct file *file, int fd, const struct file_attributes *attributes,
                        bool is_write);

/* attributes.c */

void attributes_from_status(struct file_layer *layer, uint64_t fsid, const struct statx *status,
                            struct file_attributes *attributes);

/* The caller has set the fsid in `attributes`. Returns ESTALE for a file that has lost its last
 * name. */
int attributes_refresh(struct file_layer *layer, int fd, struct file_attributes *attributes);

/* Every change to a file is made between these two, which both refresh `attributes`. The second
 * takes what the first returned, and returns true if no other change overlapped. `has_changed` is
 * false if the attempt failed or did nothing, and the change attribute then stays as it was. */
uint64_t change_begin(struct file_layer *layer, int fd, struct file_attributes *attributes);
bool change_end(struct file_layer *layer, int fd, struct file_attributes *attributes,
                uint64_t activity_at_start, bool has_changed);

/* The same for an open file. */
void file_begin_change(struct file *file);
void file_end_change(struct file *file, bool has_changed);

/* False if the file has changed through the layer since `attributes` were read. */
bool attributes_are_current(struct file_layer *layer, const struct file_attributes *attributes);

/* file.c */

/* Both admit the export's root. The second is for workers, which cannot wait for a lookup. */
int file_admit_entry(struct file *file, const struct file_caller *caller,
                     const struct export_entry *entry, bool can_wait);
int file_admit_root(struct file *file, const struct file_caller *caller,
                    const struct export_entry *entry);

/* Opens an admitted `file` as the one at `fd`, and makes its handle. It takes over `fd` and a
 * reference to `volume`. */
int file_adopt(struct file *file, struct volume *volume, int fd, const struct statx *status);

/* The same for a file that has its handle. The caller sets the attributes. */
void file_attach(struct file *file, struct volume *volume, int fd);

int file_open_directory(struct file *file);

/* Opens the transfer's regular file as `file`, which the caller closes. If the file has another
 * type, it sets `wrong_type`. */
struct file_transfer;
int file_transfer_open(struct file_transfer *transfer, struct file *file);

/* A descriptor for I/O on an open file, whatever the caller's rights. */
int file_reopen(struct file *file, int flags, int *fd);
int file_prepare_change(struct file *file); /* before an open file is written, changed or linked */

/* Renews the verifier if it fails. */
int sync_descriptor(struct file_layer *layer, int fd, bool only_data);

/* These sync an open file, the second through a descriptor for I/O. They do nothing in an export
 * that has `sync: false`. */
int file_sync(struct file *file);
int file_sync_through(const struct file *file, int fd);

/* export_names.c */

bool export_is_grafted(const struct export_description *outer,
                       const struct export_description *inner);

/* Opens the root of the export that is grafted at this name in an open directory. ENOENT if there
 * is none that admits the caller. */
int file_open_graft(struct file *directory, const char *component, struct file *child);

/* lookup.c */

struct file_name {
    char text[FILE_NAME_BYTES_MAX + 1];
};

int file_name_from(struct file_name *name, struct xdr_bytes bytes);

/* Makes `child` the file at `fd`, which it takes, and which has `name` in `directory`. */
int file_adopt_child(struct file *directory, const char *name, int fd, struct file *child);

/* xattr/acl.c */
bool file_has_default_acl(const struct file *directory);
int file_store_acl(struct file *file, bool is_default,
                   const struct file_acl *acl); /* as the caller */

/* change.c: like file_change, but without the sync. */
int file_apply_changes(struct file *file, const struct file_changes *changes);
