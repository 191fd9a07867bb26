/* Finds kept files by inode number. A descriptor pins its inode, so no other file can get that
 * number meanwhile. */
#include "nfs/files/kept.h"

#include <stdlib.h>
#include <sys/sysmacros.h>

struct kept_file {
    struct kept_file *next; /* in its bucket */
    struct list_node node;
    bool outlives_batch;
    uint64_t checked_in_batch;
    struct file file;
};

void kept_files_init(struct kept_files *set, struct file_layer *layer) {
    *set = (struct kept_files){.layer = layer, .batch_number = 1};
    list_init(&set->across_batches);
    list_init(&set->for_this_batch);
}

static struct kept_file **bucket_of(struct kept_files *set, uint64_t inode) {
    return &set->buckets[inode_hash(inode) >> (64 - KEPT_BUCKET_BITS)];
}

/* A file system inside the export can be moved out of it, which only opening a handle notices. And
 * on one that is not local, a descriptor may not show that its file has been removed. */
static bool may_outlive_batch(const struct volume *volume) {
    return volume->is_own && !volume->needs_workers && volume->has_kernel_handles;
}

/* False at the limit. */
static bool count_descriptor(struct file_layer *layer, size_t limit) {
    if (atomic_fetch_add(&layer->kept_file_count, 1) < limit)
        return true;
    atomic_fetch_sub(&layer->kept_file_count, 1);
    return false;
}

/* Counts the descriptor of the open file. Those that outlive their batch leave room for others. */
static bool admit(struct file_layer *layer, struct kept_file *kept) {
    size_t limit = layer->kept_files_max;
    kept->outlives_batch = may_outlive_batch(kept->file.volume) && count_descriptor(layer, limit);
    return kept->outlives_batch || count_descriptor(layer, limit + limit / 2);
}

static void insert(struct kept_files *set, struct kept_file *kept) {
    struct kept_file **bucket = bucket_of(set, kept->file.attributes.fileid);
    kept->next = *bucket;
    *bucket = kept;
    list_append(kept->outlives_batch ? &set->across_batches : &set->for_this_batch, &kept->node);
}

static void drop(struct kept_files *set, struct kept_file *kept) {
    struct kept_file **place = bucket_of(set, kept->file.attributes.fileid);
    while (*place != kept)
        place = &(*place)->next;
    *place = kept->next;
    list_remove(&kept->node);
    file_close(&kept->file);
    atomic_fetch_sub(&set->layer->kept_file_count, 1);
    free(kept);
}

void kept_files_end_batch(struct kept_files *set) {
    list_each (node, &set->for_this_batch)
        drop(set, container_of(node, struct kept_file, node));
    set->batch_number++;
}

void kept_files_close(struct kept_files *set) {
    list_each (node, &set->across_batches)
        drop(set, container_of(node, struct kept_file, node));
}

/* Refreshes the attributes. False if the handle might no longer open. */
static bool is_still_valid(struct file *file) {
    struct statx status;
    if (!file->volume->is_listed || file_status(file->fd, "", &status) || !status.stx_nlink ||
        (S_ISDIR(status.stx_mode) && volume_check_beneath(file->volume, file->fd, &status)))
        return false;
    attributes_from_status(file->caller.layer, file->volume->fsid, &status, &file->attributes);
    return true;
}

static const struct file *open_new(struct kept_files *set, const struct file *wanted) {
    struct kept_file *kept = malloc(sizeof *kept);
    if (!kept)
        return NULL;
    kept->file = file_copy(wanted);
    if (file_open(&kept->file) != 0 || !admit(set->layer, kept)) {
        file_close(&kept->file);
        free(kept);
        return NULL;
    }
    kept->checked_in_batch = set->batch_number;
    insert(set, kept);
    return &kept->file;
}

const struct file *kept_files_open(struct kept_files *set, const struct file *wanted) {
    struct handle_fields fields;
    if (!handle_parse(&wanted->handle, &fields))
        return NULL;
    struct kept_file *kept = *bucket_of(set, fields.inode);
    while (kept && !(kept->file.entry == wanted->entry &&
                     file_handles_equal(&kept->file.handle, &wanted->handle)))
        kept = kept->next;
    if (kept && (kept->checked_in_batch == set->batch_number || is_still_valid(&kept->file))) {
        kept->checked_in_batch = set->batch_number;
        return &kept->file;
    }
    if (kept)
        drop(set, kept);
    return open_new(set, wanted);
}

void kept_files_lend(struct kept_files *set, const struct file *kept, struct file *file) {
    file_attach(file, kept->volume, kept->fd);
    file->attributes = kept->attributes;
    file->lender = set;
}

bool kept_files_may_have_children(const struct file *directory) {
    return directory->lender && may_outlive_batch(directory->volume);
}

bool kept_files_lend_child(const struct file *directory, const struct statx *status,
                           struct file *child) {
    dev_t device = makedev(status->stx_dev_major, status->stx_dev_minor);
    struct kept_file *kept = *bucket_of(directory->lender, status->stx_ino);
    while (kept &&
           !(kept->file.attributes.fileid == status->stx_ino &&
             kept->file.attributes.local_device == device &&
             kept->file.volume == directory->volume && kept->file.entry == directory->entry))
        kept = kept->next;
    if (!kept || !volume_contains(directory->volume, status))
        return false;
    *child = file_copy(directory);
    child->handle = kept->file.handle;
    child->before.mode = 0;
    kept_files_lend(directory->lender, &kept->file, child);
    attributes_from_status(child->caller.layer, child->volume->fsid, status, &child->attributes);
    return true;
}

void kept_files_add_child(const struct file *directory, struct file *child) {
    struct kept_files *set = directory->lender;
    if (child->volume != directory->volume ||
        !count_descriptor(set->layer, set->layer->kept_files_max))
        return;
    struct kept_file *kept = malloc(sizeof *kept);
    if (!kept) {
        atomic_fetch_sub(&set->layer->kept_file_count, 1);
        return;
    }
    *kept = (struct kept_file){.outlives_batch = true, .file = *child};
    insert(set, kept);
    child->lender = set;
}
