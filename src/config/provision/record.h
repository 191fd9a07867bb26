/* A record holds what commands have provisioned for one disk, one host of a target, or one export.
 * It is a JSON document, whose settings have the keys of a configuration file. A record never
 * changes: a command makes a new one from a changed copy of the document. */
#pragma once

#include "base/json.h"
#include "config/config.h"

enum { PROVISION_VERSION = 1, PROVISIONED_NAME_BYTES_MAX = 200 /* of a disk */ };

enum provision_kind { PROVISION_DISK, PROVISION_HOST, PROVISION_EXPORT, PROVISION_KINDS };

struct provision_key {
    enum provision_kind kind;
    const char *name;   /* of the disk or the host, or the export's path */
    const char *target; /* of a host */
};

struct provisioned_lun {
    uint16_t number;
    bool is_read_only;
    const char *disk;
};

struct provision {
    struct provision_key key;
    json_t *document;
    unsigned reference_count;
    struct config *part; /* its settings, validated, as a configuration that has nothing else */

    const struct config_disk *disk;
    const struct config_export *export;
    const struct config_initiator *host;
    /* Whether the record only adds to the file's entry for this host or export, and so admits
     * nobody without that. */
    bool extends_file;
    bool extends_anyone; /* that entry may be one for "*", and need not name the host */
    bool is_for_subsystem;
    struct provisioned_lun *luns; /* a host's, in order of number */
    size_t lun_count;
};

/* Takes the document over. A mistake in it fails with EINVAL. */
struct provision *provision_create(enum provision_kind kind, json_t *document, struct error *error);
void provision_release(struct provision *record); /* it may be NULL */

/* The entry for a disk in a host's record, or NULL. The record may be NULL too. */
const struct provisioned_lun *provision_find_lun(const struct provision *host, const char *disk);

/* Orders keys of one kind. The names of hosts and targets compare without regard to letter case. */
int provision_compare_keys(const struct provision_key *a, const struct provision_key *b);
