/* The exported directories, under every version of NFS. See file.h for what is done with them. */
#pragma once

#include "base/event/workers.h"
#include "nfs/files/export.h"
#include "rpc/program.h"

struct file_io;
struct file_layer;

struct file_layer_options {
    const char *state_directory; /* exists, and is for NFS alone */
    struct workers *workers;
    struct file_io *io;
    bool never_open_by_handle; /* find files as an ordinary user must, even as root */
    struct resolver_options resolver;
};

/* Who makes a call. The origin and the credential must outlive every file that is admitted for it.
 */
struct file_caller {
    struct file_layer *layer;
    const struct rpc_origin *origin;
    const struct rpc_credential *credential;
};

/* Blocks. It starts with no exports. */
struct file_layer *file_layer_create(const struct file_layer_options *options, struct error *error);

/* Replaces the exports, all or nothing, while calls are served. It copies the descriptions. Blocks;
 * calls must not overlap. A directory that is missing or not mounted is no failure: it is logged,
 * its clients are told to wait, and each of their calls looks for it again. */
bool file_layer_set_exports(struct file_layer *layer, const struct export_description *exports,
                            size_t count, struct error *error);

/* On a shard's thread, once it has no calls left: syncs what was written through it, closes its
 * descriptors and calls `stopped`, which may be at once. `synced` is false if a sync failed. */
void file_layer_stop_shard(struct file_layer *layer, struct shard *shard,
                           void (*stopped)(void *context, bool synced), void *context);

/* After every shard that served a call has been stopped. */
void file_layer_destroy(struct file_layer *layer);

/* The rest never blocks, and is safe on any thread. */

/* Returns the export at this position, or NULL past the last. A description lasts as long as the
 * layer. */
const struct export_description *file_layer_export(struct file_layer *layer, size_t index);

#define EXPORT_READ_ONLY_REASON                                                                    \
    "its file system cannot tell a new file from a removed one, so a client could write into the " \
    "wrong file; export the file system beneath it, or, if it never reuses an inode number, set "  \
    "'trust_inode_numbers: true' in a configuration file"
enum export_state { EXPORT_OFFLINE, EXPORT_ONLINE, EXPORT_READ_ONLY };
enum export_state file_layer_export_state(struct file_layer *layer, size_t index);
/* Why it was last found offline. False if it never was. */
bool file_layer_export_failure(struct file_layer *layer, size_t index, struct error *failure);

/* An export's state follows its clients' calls, and it may have none. So this has workers open the
 * exports that are offline, and look for the directories of the others. Call these two on one loop,
 * and do not destroy the layer while it is checking. */
void file_layer_check_exports(struct file_layer *layer, struct loop *loop);
bool file_layer_is_checking(const struct file_layer *layer);
/* 0, or the errno value with which the latest check missed an open export's directory. */
int file_layer_export_path_code(struct file_layer *layer, size_t index);

/* How long a call waits for a lookup of its host or its user, before it is told to try again. It
 * outlasts the C library's first attempt to reach a name server. */
#define FILE_LOOKUP_WAIT_NS (8 * SECOND_NS)

/* These return 0 if the peer is admitted, EACCES if it is not, and EAGAIN while that depends on a
 * lookup, which they have started. `export` is one of the layer's. For `can_wait`, see resolver.h.
 */
int export_check_client(struct file_layer *layer, const struct export_description *export,
                        const struct rpc_origin *origin, bool can_wait);
int exports_admit_any(struct file_layer *layer, const struct rpc_origin *origin);

/* These log why a client was refused, and the cure, unless they have just said the same. The second
 * picks an export that holds `path` or lies below it. */
void export_log_refusal(const struct file_caller *caller, const struct export_description *export);
void exports_log_refusal(const struct file_caller *caller, const char *path);
void file_log_refusal(const struct file_caller *caller, const char *what, const char *format, ...)
    PRINTF_LIKE(3);

/* The write verifier. It is new at each start and after each failed sync, which makes clients send
 * their unstable writes again (RFC 1813, section 3.3.7). */
uint64_t file_layer_verifier(struct file_layer *layer);

/* Not secret, and the same for as long as the state directory lasts. */
uint64_t file_layer_server_id(const struct file_layer *layer);
