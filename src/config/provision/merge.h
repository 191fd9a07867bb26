/* Merges what commands have provisioned into the administrator's configuration.
 *
 * Neither is validated again, and no file is read. The result points into both, and holds a
 * reference to each. Where the file repeats a record, the file's entry is used. Where it
 * contradicts one, the merge fails with EINVAL. A record that needs something which the file lacks
 * is left out, and listed in the result's `problems`. */
#pragma once

#include "config/provision/provisions.h"

struct config *config_merge(struct config *base, struct provisions *provisions,
                            struct error *error);

/* The same, for a `base` that has been merged before, and so without comparing all disks' paths. */
struct config *config_merge_again(struct config *base, struct provisions *provisions,
                                  struct error *error);

/* Writes out the `luns` of hosts that have mapped disks, which only printing needs. False without
 * memory. */
bool config_spell_out_luns(struct config *merged);

/* A target or subsystem, or NULL. */
struct config_target *config_find_target(const struct config *config, const char *name);

/* Whether the entry is for "*", and admits some address that `own` does. */
bool may_admit_as_anyone(const struct config_initiator *entry, const struct config_initiator *own);

/* The entry for "*" whose LUNs a host keeps when `own` admits it instead: the one that would admit
 * it, with no secret, wherever `own` does. NULL if there is none. */
const struct config_initiator *entry_for_anyone(const struct config_target *target,
                                                const struct config_initiator *own);

/* Whether `rule` admits no network that `other` refuses, and demands a secret if `other` does. */
bool is_as_strict_as(const struct host_rule *rule, const struct host_rule *other);

/* Whether the two are served on the same addresses. */
bool has_same_addresses(const struct export_description *a, const struct export_description *b);

/* The LUNs that the file gives to an entry's hosts. */
static inline const struct config_lun *luns_of_entry(const struct config_target *target,
                                                     const struct config_initiator *entry,
                                                     size_t *count) {
    *count = entry->luns ? entry->luns_count : target->luns_count;
    return entry->luns ? entry->luns : target->luns;
}
