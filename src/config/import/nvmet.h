/* The config.json of nvmetcli, which sets up Linux's NVMe target. What that file lacks is looked
 * for in the target itself, if it runs on this machine. */
#pragma once

#include "config/import/saved.h"

struct nvmet {
    struct import *import;
    struct place place;
    json_t *hosts; /* the saved ones, by NQN */
    json_t *ports; /* by subsystem's NQN: a list of {"saved": port, "portal": ours} */
};

/* Fills in `ports` with those that can be served. */
void nvmet_read_ports(struct nvmet *nvmet, const json_t *saved_ports);

/* The `port_groups` of a disk in this ANA group, given its subsystem's ports. NULL for none. */
json_t *nvmet_port_groups(struct nvmet *nvmet, const json_t *ports, json_int_t ana_group);

/* Each returns a list for our subsystem. The first also adds the disks. */
json_t *nvmet_import_namespaces(struct nvmet *nvmet, const json_t *saved_subsystem);
json_t *nvmet_import_hosts(struct nvmet *nvmet, const json_t *saved_subsystem);

/* An attribute in the running target's configfs, or NULL. `list` is "subsystems" or "hosts". */
const char *nvmet_running_value(struct nvmet *nvmet, const char *list, const char *nqn,
                                const char *attribute);

/* Whether the running target has this subsystem, and keeps the host out of it. A NULL host stands
 * for one that it has never heard of. */
bool nvmet_running_refuses(struct nvmet *nvmet, const char *subsystem, const char *host);

enum nvmet_buffering { BUFFERING_UNKNOWN, BUFFERING_OFF, BUFFERING_ON };

/* The size of the blocks that hosts saw, or 0 if nothing here shows it. Notes say how it was found.
 * `buffering` is the namespace's buffered_io, which only a running target knows. */
uint32_t nvmet_find_block_bytes(struct nvmet *nvmet, const char *path,
                                enum nvmet_buffering buffering);
