/* All the records of one server, and their files in the state directory. A set of records never
 * changes either, and shares the records that it has in common with others. */
#pragma once

#include "config/provision/record.h"

struct provisions {
    unsigned reference_count;
    json_t *damaged; /* for each file that could not be read: its path, and why */
    struct provision **lists[PROVISION_KINDS]; /* each in order of key */
    size_t counts[PROVISION_KINDS];
    struct provision *records[];
};

/* Reads the records of a state directory, and changes nothing. A damaged one is only noted, and one
 * from a later version fails with EPROTO. It blocks. */
struct provisions *provisions_load(const char *state_directory, struct error *error);
struct provisions *provisions_retain(struct provisions *provisions);
void provisions_release(struct provisions *provisions); /* it may be NULL */

const struct provision *provisions_find(const struct provisions *provisions,
                                        const struct provision_key *key); /* or NULL */

/* A set in which `record` is the one for `key`, or with NULL, none is. NULL without memory. */
struct provisions *provisions_replace(const struct provisions *provisions,
                                      const struct provision_key *key, struct provision *record);

/* Why the file for `key` could not be read, or NULL. With no name in `key`, any of its kind. */
const char *provisions_damage(const struct provisions *provisions, const char *state_directory,
                              const struct provision_key *key);

/* Durably makes `record` the one for `key`, or with NULL removes that. It blocks. */
bool provision_store(const char *state_directory, const struct provision_key *key,
                     const struct provision *record, struct error *error);
