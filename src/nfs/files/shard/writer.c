/* The one descriptor through which all shards write a file. write.c says why there is only one. */
#include "nfs/files/shard/cache.h"

#include "nfs/files/volume.h"

#include <stdlib.h>

static int sync_writer(struct group_sync *group, bool only_data) {
    struct file_writer *writer = container_of(group, struct file_writer, sync);
    atomic_store(&writer->is_dirty, false);
    return sync_descriptor(writer->layer, writer->fd, only_data);
}

/* Under `writers_lock`. Only a new writer takes `fd`. */
static struct file_writer *hold_writer(struct file_layer *layer, const struct file *file, int fd) {
    struct list *bucket = &layer->writers[handle_signature(&file->handle) % WRITER_BUCKETS];
    list_each (node, bucket) {
        struct file_writer *writer = container_of(node, struct file_writer, node);
        if (file_handles_equal(&writer->handle, &file->handle)) {
            writer->references++;
            return writer;
        }
    }
    struct file_writer *writer = malloc(sizeof *writer);
    if (writer) {
        *writer = (struct file_writer){.references = 1,
                                       .layer = layer,
                                       .tree = file->entry->tree,
                                       .handle = file->handle,
                                       .fsid = file->attributes.fsid,
                                       .fileid = file->attributes.fileid,
                                       .fd = fd};
        group_sync_init(&writer->sync, sync_writer, false);
        list_append(bucket, &writer->node);
    }
    return writer;
}

static int attach_writer(struct open_file *open_file, struct file *file) {
    struct file_layer *layer = open_file->layer;
    int fd, code = file_prepare_change(file);
    if (!code)
        code = file_reopen(file, O_WRONLY, &fd);
    if (code)
        return code;
    pthread_mutex_lock(&layer->writers_lock);
    open_file->writer = hold_writer(layer, file, fd);
    pthread_mutex_unlock(&layer->writers_lock);
    if (!open_file->writer || open_file->writer->fd != fd)
        close(fd);
    return open_file->writer ? 0 : EAGAIN;
}

int open_writer(struct file_transfer *transfer) {
    struct open_file *open_file = transfer->open_file;
    struct file file;
    int code = file_transfer_open(transfer, &file);
    if (!code && file.read_only)
        code = EROFS;
    if (!code && !open_file->writer)
        code = attach_writer(open_file, &file);
    if (code)
        transfer->after = file.attributes;
    else
        open_file->write_trusted_until_ns = monotonic_ns() + OPEN_FILE_TRUST_NS;
    file_close(&file);
    return code;
}

bool writer_release(struct file_layer *layer, struct file_writer *writer) {
    bool synced = true;
    struct stat status;
    pthread_mutex_lock(&layer->writers_lock);
    /* The writer stays in the table during the sync. A commit that arrives meanwhile then finds it,
     * and so waits for the outcome. */
    while (writer->references == 1 && atomic_exchange(&writer->is_dirty, false)) {
        pthread_mutex_unlock(&layer->writers_lock);
        if (fstat(writer->fd, &status) != 0 || status.st_nlink > 0)
            synced &= group_sync_now(&writer->sync, false) == 0;
        pthread_mutex_lock(&layer->writers_lock);
    }
    bool is_last = --writer->references == 0;
    if (is_last)
        list_remove(&writer->node);
    pthread_mutex_unlock(&layer->writers_lock);
    if (is_last) {
        close(writer->fd);
        group_sync_destroy(&writer->sync);
        free(writer);
    }
    return synced;
}

/* The tree's first writer in the bucket that comes after `node`, with a reference, or NULL. */
static struct file_writer *hold_next_writer(struct export_tree *tree, struct list *bucket,
                                            const struct list_node *node) {
    struct file_writer *found = NULL;
    pthread_mutex_lock(&tree->layer->writers_lock);
    for (struct list_node *next = node->next; !found && next != &bucket->ends; next = next->next) {
        struct file_writer *writer = container_of(next, struct file_writer, node);
        if (writer->tree == tree) {
            writer->references++;
            found = writer;
        }
    }
    pthread_mutex_unlock(&tree->layer->writers_lock);
    return found;
}

/* A writer that is not dirty is synced too, because a sync of it may be running and may hang. */
void writers_sync(struct export_tree *tree) {
    for (size_t index = 0; index < WRITER_BUCKETS; index++) {
        struct list *bucket = &tree->layer->writers[index];
        struct file_writer *writer = hold_next_writer(tree, bucket, &bucket->ends);
        while (writer) {
            group_sync_now(&writer->sync, false);
            struct file_writer *next = hold_next_writer(tree, bucket, &writer->node);
            writer_release(tree->layer, writer);
            writer = next;
        }
    }
}
