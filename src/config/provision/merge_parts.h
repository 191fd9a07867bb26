/* What the files of config_merge share. */
#pragma once

#include "config/provision/merge.h"

#include <string.h>

struct config_merge {
    struct config *config; /* the result */
    const struct provisions *provisions;
    struct error *error;
    json_t *problems;
    size_t lun_count; /* of all the hosts that have mapped disks */
};

/* merge_hosts.c: after the disks. */
bool merge_hosts(struct config_merge *merge);

/* Takes the text over. */
static inline bool merge_note_problem(struct config_merge *merge, json_t *text) {
    return json_array_append_new(merge->problems, text) == 0 || fail_for_memory(merge->error);
}

/* A copy of a list, with room for `more_count` entries. It holds no text, so it is not wiped. */
static inline void *merge_copy(struct config_merge *merge, const void *entries, size_t count,
                               size_t more_count, size_t entry_bytes) {
    void *copy = arena_resize(merge->config->arena, NULL, (count + more_count) * entry_bytes);
    if (!copy)
        fail_for_memory(merge->error);
    else if (count > 0)
        memcpy(copy, entries, count * entry_bytes);
    return copy;
}
