/* Takes an export offline on an administrator's request, so that its file system can be unmounted.
 *
 * First set `is_paused`, which tells clients to wait, and let the running calls end. Then release
 * the export, and wait until it holds nothing. To serve it again, clear `is_paused` and reopen it.
 */
#pragma once

#include "nfs/files/layer.h"
#include "rpc/quota.h"

/* Of the export at this position, or NULL past the last. It lasts as long as the layer. */
struct rpc_export *file_layer_rpc_export(struct file_layer *layer, size_t index);

/* These two block. The first syncs the export's file systems, and returns 0 or an errno value. */
int export_release(struct rpc_export *export);
void export_reopen(struct rpc_export *export);

/* Files that were in use are closed within seconds. This does not know of the lock manager's. */
bool export_holds_descriptors(const struct rpc_export *export);

/* Has a worker find out whether the export's file system answers, even if it is paused, and sync
 * what clients have written. That counts as a check (see file_layer_check_exports), so call these
 * two on the loop of the checks. */
void export_start_probe(struct rpc_export *export, struct loop *loop);
bool export_is_being_probed(const struct rpc_export *export);
