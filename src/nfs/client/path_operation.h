/* What the NFS client can do at the end of a path, other than open it for I/O. Each errand has a
 * connection of its own, so that one can tidy up after another that has failed. */
#pragma once

#include "base/path.h"

enum nfs_intent {
    NFS_OPEN,
    NFS_OVERWRITE, /* opens it, unless another client writes to it or someone holds a lock on it */
    NFS_REPLACE,   /* opens a new, partial file beside it, with its owner, mode and ACL */
    NFS_PUBLISH,   /* gives the partial file its name */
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
    uint64_t token;      /* of the partial file's name */

    struct partial_name partial; /* NFS_REPLACE sets it before it makes the file */

    /* The first errand to reach the directory sets these, and later ones keep to them: a symbolic
     * link may change, and a path can mean something else in another version. */
    unsigned version;
    char path[PATH_MAX];
    uint64_t fileid; /* of what NFS_OVERWRITE opened; NFS_RESIZE touches no other file */

    uint32_t file_digest; /* of the number, mode and owners of the file that it found, or 0 */
};
