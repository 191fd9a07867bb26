/* A provisioning command replaces one record, which makes it atomic. It prepares the generation
 * that would result, does whatever else can fail, stores the record, and only then switches. */
#pragma once

#include "server/instance/action.h"

/* How long a command waits for a disk or a file system before it fails, so that others can run. */
#define PROVISION_TIMEOUT_NS (20 * SECOND_NS)

struct record_change {
    struct action *action;
    struct provision_key key;
    const struct provision *old, *record; /* NULL where there is none */
    struct generation *next;
};

/* Takes the document over. A mistake in it is the user's, and refuses the action. */
struct provision *action_make_record(struct action *action, enum provision_kind kind,
                                     json_t *document);

/* Finds the running record for a key, or NULL. It fails if that record's file is damaged. */
bool action_find_record(struct action *action, const struct provision_key *key,
                        const struct provision **record);

/* Takes `record` over. NULL removes the one for `key`. After it, call one of the last two below. */
bool change_prepare(struct record_change *change, struct action *action,
                    const struct provision_key *key, struct provision *record);
bool change_store(struct record_change *change);
void change_undo_store(struct record_change *change);
void change_switch(struct record_change *change);
void change_abandon(struct record_change *change);

/* All of those, where nothing else needs doing. */
bool change_record(struct action *action, const struct provision_key *key,
                   struct provision *record);

/* Adds `changed` to the action's result, and prints the outcome. A change is also logged. */
bool action_conclude(struct action *action, bool has_changed, const char *format, ...)
    PRINTF_LIKE(3);

static inline const char *request_text(const struct action *action, const char *key) {
    return json_string_value(json_object_get(action->request, key));
}
