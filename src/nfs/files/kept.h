/* Descriptors that are kept from one batch of queries to the next, because opening a handle costs
 * several times as much as answering. Only the descriptor is trusted: each batch reads the file's
 * attributes again, and proves again that a directory is inside its export.
 *
 * One thread at a time may use a set. Every function may block, except the first.
 */
#pragma once

#include "nfs/files/volume.h"

enum { KEPT_BUCKET_BITS = 10 };

struct kept_files {
    struct file_layer *layer;
    uint64_t batch_number;
    struct list across_batches, for_this_batch;
    struct kept_file *buckets[1 << KEPT_BUCKET_BITS];
};

void kept_files_init(struct kept_files *set, struct file_layer *layer);
void kept_files_end_batch(struct kept_files *set);
void kept_files_close(struct kept_files *set);

/* Gives an open file with the handle of `wanted`, as this batch has found it, or NULL if it does
 * not open or too many are open. Nothing may have been lent in this batch yet. */
const struct file *kept_files_open(struct kept_files *set, const struct file *wanted);

/* Opens the admitted `file` with the descriptor of `kept`. It must be closed within the batch. */
void kept_files_lend(struct kept_files *set, const struct file *kept, struct file *file);

/* The rest is for a lookup in a directory that was lent. */

bool kept_files_may_have_children(const struct file *directory);

/* Lends the file that has this status to `child`, or returns false if it is not kept. */
bool kept_files_lend_child(const struct file *directory, const struct statx *status,
                           struct file *child);

/* Takes over the descriptor of the open `child` if there is room, and lends it back. */
void kept_files_add_child(const struct file *directory, struct file *child);
