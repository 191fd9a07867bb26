/* Describes disks and their mappings. Drivers depend on these fields, so none may change. */
#pragma once

#include "server/instance/action.h"

action_function disk_show_action;

/* NULL without memory. */
json_t *describe_disk_with_mappings(const struct generation *generation, struct disk *disk);

/* Prints a line for each of an object's `urls`. */
void action_print_urls(struct action *action, const json_t *object);

bool refuse_unknown_disk(struct action *action, const char *name);
