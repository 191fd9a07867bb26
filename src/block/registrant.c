#include "block/registrant.h"

#include <string.h>

static bool covers_target_port(const struct registrant *registrant,
                               const struct registrant *other) {
    if (strcmp(registrant->target_name, other->target_name) != 0)
        return false;
    if (registrant->spans_ports || other->spans_ports)
        return registrant->spans_ports;
    return registrant->relative_port == other->relative_port &&
           registrant->gateway == other->gateway;
}

static bool covers_host(const struct registrant *registrant, const struct registrant *other) {
    if (registrant->kind != other->kind)
        return false;
    if (!registrant->any_id && memcmp(registrant->id, other->id, REGISTRANT_ID_BYTES) != 0)
        return false;
    return registrant->kind == REGISTRANT_UNIQUE_ID ||
           strcmp(registrant->host_name, other->host_name) == 0;
}

bool registrant_covers(const struct registrant *registrant, const struct registrant *other) {
    return covers_host(registrant, other) && covers_target_port(registrant, other);
}
