/* The parts of `penstock apply`. */
#pragma once

#include "server/admin/action.h"

/* apply_report.c: starts `action->result`, which is what `apply --json` prints. */
bool apply_start_report(struct action *action);

/* Prints a line that starts with "!", and adds it to the result's "warnings" or "problems". */
void apply_report(struct action *action, const char *list, const char *format, ...) PRINTF_LIKE(3);

/* Warns where the records of commands, or the lack of any, make the file mean less than it says. */
void apply_warn_of_records(struct action *action, const struct generation *next);

/* apply_impact.c: whether `--force DISK` named a disk of this generation. */
bool apply_names_disk(const struct action *action, const struct generation *generation,
                      const struct disk *disk);

/* Reports which hosts would lose a disk, and fails with EBUSY unless each such disk is forced. */
bool apply_check_impact(struct action *action, const struct generation *next);

struct remade_disks {
    struct disk **disks; /* the caller frees it */
    size_t count;
};

/* apply_creation.c: finds the disks with `create` that `next` adds, and whose file has existed and
 * is gone. It fails with EBUSY unless each has a new identity, and `--force DISK` names it. */
bool apply_check_creations(struct action *action, const struct generation *next,
                           struct remade_disks *remade);

/* Lets their files be made again. */
void apply_permit_creations(struct action *action, struct remade_disks *remade);
