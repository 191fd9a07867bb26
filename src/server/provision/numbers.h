/* Chooses a LUN or NSID for a host. The host may still hold a device for a number that it has lost,
 * and would write to the next disk there, so it gets the number that it has gone longest without.
 */
#pragma once

#include "server/instance/instance.h"

enum number_use {
    NUMBER_UNUSED,
    NUMBER_FREED,     /* by `disk unmap` */
    NUMBER_WITHDRAWN, /* by `apply` from a live connection, or with the entry for "*" */
    NUMBER_TAKEN,
};

struct host_numbers {
    uint16_t least, most;
    const json_t *freed; /* the numbers that `disk unmap` has freed, oldest first */
    _Atomic uint8_t uses[UINT16_MAX + 1];
};

/* Once the taken numbers are marked in `uses`. */
void mark_former_numbers(struct server *server, const struct provision_key *host,
                         struct host_numbers *numbers);

/* After that. False if none is free. */
bool choose_number(const struct host_numbers *numbers, uint16_t *number);
