/* LIO's saveconfig.json, whose keys and types vary with the version of targetcli. */
#pragma once

#include "config/import/saved.h"

struct lio {
    struct import *import;
    struct place place;
    json_t *disks; /* by "/backstores/PLUGIN/NAME": our "name", and its ALUA "groups" */
    json_int_t last_relative_port;
};

json_int_t lio_attribute(const json_t *object, const char *key, json_int_t otherwise);

/* From the keys PREFIXuserid and PREFIXpassword; NULL without both. */
json_t *lio_account(struct lio *lio, const json_t *object, const char *prefix);

void lio_import_disk(struct lio *lio, const json_t *saved);

/* Our name for the disk behind a saved LUN, or NULL if it was omitted. */
const char *lio_disk_name(struct lio *lio, const json_t *lun);
void lio_join_port_group(struct lio *lio, const json_t *lun, json_int_t relative_port);

/* Adds those whom a portal group admits to `initiators`, a table that merges entries that differ
 * only in their tags. Returns the portal group's own LUNs. */
json_t *lio_import_access(struct lio *lio, const char *label, const json_t *saved, bool is_srp,
                          json_t *initiators);
