/* What Penstock's own tools need of a handle, beyond penstock.h. */
#pragma once

#include "client/common/backend.h"
#include "nfs/client/path_operation.h"

const struct backend_facts *client_facts(const struct penstock *disk); /* of an open handle */

/* Whether a file has a byte past its size. Ganesha may give a size from its cache. */
bool client_file_is_longer(struct penstock *disk);

/* Before opening: the option `create` is to have no effect, even from a URL. */
void client_ignore_create(struct penstock *disk);

/* Like penstock_open_paths, for NFS. The handle stays open if nfs_intent_opens. */
int client_run_path_operation(struct penstock *disk, const char *const *urls, size_t url_count,
                              struct nfs_path_operation *path_operation);
