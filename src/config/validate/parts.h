/* The parts of config_validate, in the order in which it calls them. */
#pragma once

#include "config/config.h"

struct validation {
    struct config *config;
    struct error *error;
};

bool validate_disks(struct validation *validation);
bool validate_targets(struct validation *validation); /* and subsystems */
bool validate_exports(struct validation *validation);

bool validate_identity(struct validation *validation, struct config_disk *disk);
bool validate_subsystem_identity(struct config_target *subsystem, struct error *error);
bool validate_initiators(struct validation *validation, struct config_target *target);
bool validate_authentication(struct validation *validation,
                             struct config_authentication *authentication);
bool validate_dhchap(struct validation *validation, struct config_authentication *authentication);
bool validate_luns(struct validation *validation, const struct config_target *target,
                   struct config_lun *luns, size_t count);

/* For a target that has a Ceph disk. */
bool validate_gateway_ports(struct validation *validation, const struct config_target *target,
                            const struct place *disk_place);

/* Orders the `path` settings of validated disks by where they lead. */
int compare_disk_paths(const void *a, const void *b);

/* The export's entry for the same hosts as `client`, or NULL. */
const struct export_client *find_export_client(const struct export_description *export,
                                               const struct export_client *client);

/* "target" or "subsystem", for messages. */
static inline const char *target_noun(const struct config_target *target) {
    return target->is_subsystem ? "subsystem" : "target";
}

/* What can_be_nqn asks for. */
#define NQN_LIMITS "of at most 223 bytes, with no control character"

/* Fails, at the first entry too many, if a list is over its limit. */
#define within_limit(validation, list, count, limit, what) \
    ((count) <= (limit) ||                                 \
     fail_at((validation)->error, &(list)[limit].place,    \
             "there are more than %d %s, which is the limit; remove some", (limit), (what)))

/* Adds to the endpoint that covers the address, or makes one. `rdma` may be unset. */
bool config_add_endpoint(struct validation *validation, const struct place *place,
                         const struct address *address, unsigned uses, const struct setting *rdma);
