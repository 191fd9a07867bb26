/* Notices adapters that are being removed.
 *
 * A driver that cannot take its contexts away from a process, such as rxe or siw, sends it no
 * event, and waits until the process closes them. The only sign is that its device file goes.
 */
#pragma once

#include "base/event/loop.h"

struct removal_watch {
    /* `file_name` is what libibverbs calls a device's dev_name. It may not stop any watch. */
    void (*removed)(struct removal_watch *watch, const char *file_name);
    struct list_node node;
};

/* All the watches of a thread use one descriptor, and so must use one loop. */
void removal_watch_start(struct removal_watch *watch, struct loop *loop);
void removal_watch_stop(struct removal_watch *watch, struct loop *loop);
