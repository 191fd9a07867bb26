/* What the NFS client can do at the end of a path, besides a plain open for I/O. Each operation has
 * a connection of its own, so that one can clean up after another that has failed.
 *
 * A file is replaced in two operations. NFS_REPLACE makes a partial file beside it, which the
 * caller fills, and NFS_PUBLISH renames that over the old one.
 */
#pragma once

#include "base/path.h"

enum nfs_intent {
    NFS_OPEN,
    NFS_OVERWRITE, /* opens it, unless another client writes to it or someone holds a lock on it */
    NFS_REPLACE,   /* opens a new, partial file beside it, with its owner, mode and ACL */
    NFS_PUBLISH,   /* renames the partial file to the path */
    NFS_ABANDON,   /* removes the partial file */
    NFS_SWEEP,     /* removes the partial files that others have left for this name */
    NFS_RESIZE,
    NFS_LIST, /* a directory, or at "/" the exports */
};

static inline bool nfs_intent_opens(enum nfs_intent intent) {
    return intent <= NFS_REPLACE;
}

struct nfs_path_operation {
    enum nfs_intent intent;
    uint64_t size_bytes; /* for NFS_REPLACE and NFS_RESIZE */
    uint64_t token;      /* makes the partial file's name unique */

    struct partial_name partial; /* NFS_REPLACE sets it before it makes the file */

    /* The first operation to reach the directory sets these, and later ones use them. Otherwise a
     * symbolic link could change in between, and a path can mean something else in another version.
     */
    unsigned version;
    char path[PATH_MAX];
    uint64_t fileid; /* of what NFS_OVERWRITE opened; NFS_RESIZE touches no other file */

    uint32_t file_digest; /* a hash of the found file's fileid, mode and owners, or 0 */
};
