/* Gets a target's LUNs with REPORT LUNS, on a connection that carries nothing else. */
#pragma once

#include "client/common/url.h"
#include "scsi/initiator.h"

enum { LUN_ENTRY_BYTES = 8 };

struct lun_list {
    /* NULL for success. Not called if the connection ends first. */
    void (*done)(struct lun_list *list, const struct error *error);

    struct initiator *initiator;
    unsigned attempts;
    bool saw_power_on; /* a unit attention said so, and no other command will now get it */
    size_t count;
    struct initiator_command command;
    struct iovec vector;
    uint8_t data[LUN_ENTRY_BYTES * (URL_LUN_MAX + 2)];
};

void lun_list_request(struct lun_list *list, struct initiator *initiator);

/* The number that a URL gives to one of the `count` entries. False if it can have none. */
bool lun_list_number(const struct lun_list *list, size_t index, uint16_t *number);

/* The bytes by which the target knows a number, or the usual ones if it does not list it. */
uint64_t lun_list_find(const struct lun_list *list, uint16_t number);
