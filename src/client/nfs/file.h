/* The back end for a file on an NFS server. */
#pragma once

#include "client/common/backend.h"

struct backend *nfs_file_open(const struct backend_setup *setup, struct error *error);
