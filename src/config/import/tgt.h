/* tgt's targets.conf, read as tgt-admin reads it. */
#pragma once

#include "config/import/builder.h"

/* A line, or a block such as <target NAME> with its own entries. */
struct tgt_entry {
    const char *key; /* tgt-admin knows only its own in lower case */
    const char *value;
    struct place place;
    bool is_block;
    struct tgt_entry *children, *next;
};

/* Sets `first` to the top-level entries, with those of included files in their places. */
bool tgt_parse(struct import *import, const char *path, struct tgt_entry **first);

bool tgt_is(const struct tgt_entry *entry, const char *key);

/* Notes that an entry is left out. `kind` is "option", "target option" or "disk option". */
void tgt_omit(struct import *import, const struct place *place, const char *kind, const char *key);

/* The entries with that key, in byte order of value, which is the order in which tgt numbers
 * them. Blocks with the same value are merged. The list ends in NULL. */
struct tgt_entry **tgt_sorted(struct import *import, struct tgt_entry *first, const char *key);

/* Whether a key of a target describes its disks. */
bool tgt_is_disk_key(const char *key);

/* Both fill their last argument, and return false on a mistake. A disk's options are text by key:
 * what tgt-admin makes of its block and its target together. "mode_page" is "on" or "off", for the
 * write cache. */
bool tgt_target_options(struct import *import, const struct tgt_entry *target, json_t *of_target);
bool tgt_disk_options(struct import *import, const struct tgt_entry *disk, const json_t *of_target,
                      json_t *options);

/* Fills in the ${tid} and ${lun} that came from `params`. */
const char *tgt_expand(struct import *import, const char *value, uint32_t target_id, uint64_t lun);

/* Adds the target's disks, and sets its `luns`. `disk_names` holds each disk so far by path. */
bool tgt_import_disks(struct import *import, struct tgt_entry *target, uint32_t target_id,
                      json_t *disk_names, json_t *luns);
