/* Joins the entries that several files have for one host, so that each file can give it a LUN. */
#pragma once

#include "config/config.h"

/* Call it once every file has been added to `target`, and before validation. Entries that it does
 * not join are left for validation to judge. */
bool join_host_entries(struct config_target *target, struct arena *arena, struct error *error);
