/* The table of last known names, by inode number, and the search that refills it. */
#include "nfs/files/paths.h"

#include <dirent.h>
#include <limits.h>
#include <stdlib.h>

enum { BUCKET_BITS = 18, ALLOCATOR_OVERHEAD_BYTES = 16 };

struct path_entry {
    struct path_entry *next;
    struct list_node use;
    uint64_t fsid, inode, parent_inode;
    uint64_t search; /* the number of the latest search when this was stored */
    char name[];     /* empty for a file that is gone */
};

struct path_table {
    pthread_mutex_t lock;
    struct list by_use; /* the oldest first */
    size_t used_bytes;
    uint64_t searches, evictions;
    struct path_entry *buckets[1 << BUCKET_BITS];
};

struct path_table *path_table_create(void) {
    struct path_table *table = calloc(1, sizeof *table);
    if (table) {
        pthread_mutex_init(&table->lock, NULL);
        list_init(&table->by_use);
    }
    return table;
}

void path_table_free(struct path_table *table) {
    if (!table)
        return;
    list_each (node, &table->by_use)
        free(container_of(node, struct path_entry, use));
    pthread_mutex_destroy(&table->lock);
    free(table);
}

static struct path_entry **place_of(struct path_table *table, uint64_t fsid, uint64_t inode) {
    uint64_t hash = inode_hash(fsid ^ inode);
    struct path_entry **place = &table->buckets[hash >> (64 - BUCKET_BITS)];
    while (*place && ((*place)->inode != inode || (*place)->fsid != fsid))
        place = &(*place)->next;
    return place;
}

static size_t entry_bytes(const char *name) {
    return sizeof(struct path_entry) + strlen(name) + 1;
}

static void forget(struct path_table *table, uint64_t fsid, uint64_t inode) {
    struct path_entry **place = place_of(table, fsid, inode), *entry = *place;
    if (!entry)
        return;
    *place = entry->next;
    list_remove(&entry->use);
    table->used_bytes -= entry_bytes(entry->name) + ALLOCATOR_OVERHEAD_BYTES;
    free(entry);
}

/* False if the table is full and `may_evict` is not set. */
static bool store(struct volume *volume, uint64_t inode, uint64_t parent_inode, const char *name,
                  bool may_evict) {
    struct path_table *table = volume->layer->paths;
    size_t size_bytes = entry_bytes(name);
    struct path_entry *entry = malloc(size_bytes);
    pthread_mutex_lock(&table->lock);
    forget(table, volume->fsid, inode);
    while (may_evict && table->used_bytes + size_bytes > PATHS_BYTES_MAX) {
        struct path_entry *oldest = container_of(table->by_use.ends.next, struct path_entry, use);
        forget(table, oldest->fsid, oldest->inode);
        table->evictions++;
    }
    bool fits = entry && table->used_bytes + size_bytes <= PATHS_BYTES_MAX;
    if (fits) {
        *entry = (struct path_entry){.fsid = volume->fsid,
                                     .inode = inode,
                                     .parent_inode = parent_inode,
                                     .search = table->searches};
        memcpy(entry->name, name, size_bytes - sizeof *entry);
        *place_of(table, volume->fsid, inode) = entry;
        list_append(&table->by_use, &entry->use);
        table->used_bytes += size_bytes + ALLOCATOR_OVERHEAD_BYTES;
    } else {
        free(entry);
        table->evictions++;
    }
    pthread_mutex_unlock(&table->lock);
    return fits;
}

void paths_remember(struct volume *volume, uint64_t inode, uint64_t parent_inode,
                    const char *name) {
    if (!volume->opens_by_handle)
        store(volume, inode, parent_inode, name, true);
}

void paths_note_gone(struct volume *volume, uint64_t inode) {
    paths_remember(volume, inode, 0, "");
}

/* Builds the path backwards from the end of `room`. Returns NULL if an ancestor is unknown, or if
 * stale entries form a cycle. */
static const char *build_path(struct volume *volume, uint64_t inode, char room[PATH_MAX]) {
    struct path_table *table = volume->layer->paths;
    char *start = room + PATH_MAX;
    pthread_mutex_lock(&table->lock);
    for (char separator = '\0'; inode != volume->top.stx_ino; separator = '/') {
        struct path_entry *entry = *place_of(table, volume->fsid, inode);
        size_t name_bytes = entry ? strlen(entry->name) : 0;
        if (name_bytes == 0 || name_bytes >= (size_t)(start - room)) {
            start = NULL;
            break;
        }
        *--start = separator;
        start -= name_bytes;
        memcpy(start, entry->name, name_bytes);
        list_remove(&entry->use);
        list_append(&table->by_use, &entry->use);
        inode = entry->parent_inode;
    }
    pthread_mutex_unlock(&table->lock);
    return start == room + PATH_MAX ? "." : start;
}

/* ENOENT if the file is not where it was. */
static int open_remembered(struct volume *volume, uint64_t inode, int *fd, struct statx *status) {
    char room[PATH_MAX];
    const char *path = build_path(volume, inode, room);
    int code = path ? open_beneath(volume->fd, path, fd) : ENOENT;
    if (code)
        return code == ENOTDIR || code == ELOOP ? ENOENT : code;
    code = file_status(*fd, "", status);
    if (!code && (status->stx_ino != inode || !volume_contains(volume, status)))
        code = ENOENT;
    if (code)
        close(*fd);
    return code;
}

/* Whether an earlier search shows that the file is gone. That spares a search for each handle of a
 * tree that a local program has removed. */
static bool is_known_gone(struct volume *volume, uint64_t inode) {
    struct path_table *table = volume->layer->paths;
    bool is_gone;
    pthread_mutex_lock(&table->lock);
    const struct path_entry *entry = *place_of(table, volume->fsid, inode);
    if (entry) /* it is marked as gone, or a complete search did not see it again */
        is_gone = !entry->name[0] || entry->search < volume->complete_search;
    else /* a complete search did not see it, and no entry has been evicted since */
        is_gone = volume->complete_search && volume->evictions_at_search == table->evictions;
    pthread_mutex_unlock(&table->lock);
    return is_gone;
}

/* A search stores every name that it passes, so that one search serves all of a client's handles.
 */
struct inode_search {
    struct volume *volume;
    uint64_t inode;
    bool is_found, table_is_full;
    int code; /* a failure that may have hidden the file */
};

static bool search_directory(struct inode_search *search, int parent_fd, const char *name,
                             uint64_t parent_inode, unsigned depth);

/* With layers on different file systems, overlayfs lists a copied file under another number. */
static uint64_t inode_of_entry(const struct volume *volume, DIR *stream,
                               const struct dirent *entry) {
    struct statx status;
    if (volume->is_overlay && file_status(dirfd(stream), entry->d_name, &status) == 0)
        return status.stx_ino;
    return entry->d_ino;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by PATHS_SEARCH_DEPTH_MAX */
static bool search_entries(struct inode_search *search, DIR *stream, uint64_t inode,
                           unsigned depth) {
    bool holds_file = false;
    while (!(search->is_found && search->table_is_full)) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry) {
            search->code = errno && errno != ENOENT ? file_errno() : search->code;
            break;
        }
        if (name_is_dots(entry->d_name))
            continue;
        /* A directory is stored once it has been opened: a listing gives a Btrfs subvolume the
         * number of some other file. */
        bool is_entered = entry->d_type == DT_DIR && depth < PATHS_SEARCH_DEPTH_MAX;
        uint64_t listed = is_entered ? 0 : inode_of_entry(search->volume, stream, entry);
        bool is_wanted = !is_entered && listed == search->inode;
        if (!is_entered && !store(search->volume, listed, inode, entry->d_name, is_wanted))
            search->table_is_full = true;
        search->is_found |= is_wanted;
        holds_file |= is_wanted;
        if ((entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN) &&
            depth < PATHS_SEARCH_DEPTH_MAX)
            holds_file |= search_directory(search, dirfd(stream), entry->d_name, inode, depth + 1);
    }
    return holds_file;
}

static bool search_directory(struct inode_search *search, int parent_fd, const char *name,
                             uint64_t parent_inode, unsigned depth) {
    struct statx status;
    if (file_status(parent_fd, name, &status) || !volume_contains(search->volume, &status))
        return false;
    int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    bool holds_file = stream && search_entries(search, stream, status.stx_ino, depth);
    if (stream) {
        closedir(stream);
    } else {
        int code = file_errno();
        search->code = code == EAGAIN || code == EIO ? code : search->code;
        if (fd >= 0)
            close(fd);
    }
    if (status.stx_ino == search->inode)
        search->is_found = holds_file = true;
    if (depth > 0 && !store(search->volume, status.stx_ino, parent_inode, name, holds_file))
        search->table_is_full = true;
    return holds_file;
}

static int search_volume(struct volume *volume, uint64_t inode) {
    struct path_table *table = volume->layer->paths;
    struct inode_search search = {.volume = volume, .inode = inode};
    pthread_mutex_lock(&table->lock);
    uint64_t number = ++table->searches, evictions = table->evictions;
    pthread_mutex_unlock(&table->lock);
    search_directory(&search, volume->fd, ".", 0, 0);
    if (!search.code && !search.table_is_full) {
        volume->complete_search = number;
        volume->evictions_at_search = evictions;
    }
    if (search.is_found)
        return 0;
    if (!search.code)
        paths_note_gone(volume, inode);
    return search.code ? search.code : ENOENT;
}

int paths_open(struct volume *volume, uint64_t inode, int *fd, struct statx *status) {
    int code = open_remembered(volume, inode, fd, status);
    if (code != ENOENT)
        return code;
    pthread_mutex_lock(&volume->search_lock);
    code = open_remembered(volume, inode, fd, status);
    if (code == ENOENT && !is_known_gone(volume, inode)) {
        code = search_volume(volume, inode);
        if (!code)
            code = open_remembered(volume, inode, fd, status);
    }
    pthread_mutex_unlock(&volume->search_lock);
    return code == ENOENT ? ESTALE : code;
}
