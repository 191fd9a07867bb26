/* Queries: calls that change nothing and are quickly answered, such as GETATTR, ACCESS and LOOKUP.
 *
 * The queries that a shard has for one export go to a worker together, as a batch. They pay for one
 * pair of thread switches, and a file that several of them name is checked once. A batch takes no
 * more queries once it has started, and leaves only descriptors to the next (see kept.h). So a
 * query's attributes and rights were read from the kernel after that query arrived.
 */
#pragma once

#include "nfs/files/file.h"

struct file_query {
    /* The caller sets `run` and `done`. `run` may use file_open, file_access, file_lookup and
     * file_statfs, and closes its files as any job does. */
    struct job job;

    /* Private to the file layer. */
    struct file *file;
    const struct file *opened; /* the kept file with that handle, or NULL */
    struct list_node node;
};

/* On the thread of the caller's shard. `file` is admitted and closed, and lasts until `done`. It
 * may be open when `run` starts. */
void file_submit_query(struct file_query *query, struct file *file);
