/* Creating, resizing, limiting and deleting disks. */
#pragma once

#include "server/instance/action.h"

action_function disk_create_action, disk_resize_action, disk_limit_action, disk_delete_action;

/* In these two, `settings` is an object of a disk's configuration keys, as text. A copy of another
 * disk also has "cloned_from". */

/* Whether such a disk may be made, or else is being served already, which sets `exists` and the
 * action's result. */
bool provision_check_disk(struct action *action, const json_t *settings, bool *exists);

/* After that check, in the same action: serves the disk with a new identity, and sets the action's
 * result. `staged_path` is a synced file beside the disk's path, and is renamed to that, even
 * across a crash. After a failure it is gone, or else left for the caller to remove. */
bool provision_add_disk(struct action *action, const json_t *settings, const char *staged_path);
