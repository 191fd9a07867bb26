/* What provisioning commands do to users' files. Any of those may be on a file system that hangs,
 * so each call waits only for PROVISION_TIMEOUT_NS. */
#pragma once

#include "server/instance/action.h"

/* With a size, makes a disk's file if that is missing or empty, and otherwise checks its size. It
 * refuses the file of a disk that is closed, under whatever name. */
bool provision_make_file(struct action *action, const struct config_disk *disk, uint64_t size_bytes,
                         bool *is_new);

enum disk_file_removal {
    FILE_STAYS,
    FILE_COULD_BE_REMOVED, /* it only checks that the path names a file, or nothing */
    FILE_IS_REMOVED,
    FILE_MUST_BE_MISSING, /* whatever is there now is not the disk's, and it fails for that */
};

/* A file that is missing is no failure. `is_removed` may be NULL. */
bool provision_remove_file(struct action *action, const struct config_disk *disk,
                           enum disk_file_removal removal, bool *is_removed);

/* Removes what the state directory holds for a disk that is gone. */
void provision_forget_disk(struct server *server, const struct derived_identity *identity);

bool provision_check_directory(struct action *action, const char *path);
