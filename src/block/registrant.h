/* A registrant is who holds a registration or a reservation: a host, as it reaches one target
 * through one of that target's ports, or through all of them. */
#pragma once

#include "block/catalog.h"

enum { REGISTRANT_ID_BYTES = 16 };

/* A front end picks the kind that fits its hosts. Registrants of different kinds never match. */
enum registrant_kind {
    REGISTRANT_NAMED_HOST, /* the name identifies a host, and the id one of that host's ports */
    REGISTRANT_UNIQUE_ID,  /* the id alone identifies it, and the name is only for people */
    /* The name and the id together identify a whole host, at every port of the target. Hosts that
     * were cloned with one id can therefore still fence each other. */
    REGISTRANT_WHOLE_HOST,
};

struct registrant {
    enum registrant_kind kind;
    uint8_t id[REGISTRANT_ID_BYTES]; /* only the front end knows what these bytes mean */
    bool any_id;                     /* it stands for every port of the named host */
    bool spans_ports;                /* it stands for the host at every port of the target */
    uint16_t relative_port;          /* otherwise, the target port */
    uint8_t gateway;                 /* the number of the gateway that has that port */
    char host_name[NAME_BYTES_MAX], target_name[NAME_BYTES_MAX]; /* in lower case */
};

/* Whether `registrant` is `other`, or is broader and includes it. */
bool registrant_covers(const struct registrant *registrant, const struct registrant *other);

/* The number that hosts see for a port or a portal group. Each gateway has 256 of its own. */
static inline uint16_t gateway_port(uint16_t number, uint8_t gateway) {
    return (uint16_t)(number + (gateway << 8));
}
