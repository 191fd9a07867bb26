/* Merges the addresses of portals and exports into the endpoints that the server listens on. */
#include "config/validate/parts.h"

/* A connection's first byte tells TCP from iWARP, but nothing tells one protocol from another. */
static bool can_use_one_port(unsigned uses, unsigned more_uses) {
    unsigned all = uses | more_uses;
    return uses == more_uses || (all & ~(unsigned)(USE_ISCSI | USE_ISER)) == 0 ||
           (all & ~(unsigned)USES_OF_NVME) == 0;
}

static bool merge_endpoint(struct config_endpoint *into, const struct config_endpoint *from,
                           const struct place *place, struct error *error) {
    /* `place` is that of the newer one. */
    const struct place *other = place == &into->place ? &from->place : &into->place;
    if (!can_use_one_port(into->uses, from->uses))
        return fail_at(error, place,
                       "%s%s is given to two protocols, and only iSCSI and iSER can share a port, "
                       "or NVMe's two transports; choose another port",
                       address_text(&into->address).text, place_text(other).text);
    if (into->has_rdma_mode && from->has_rdma_mode && into->rdma_mode != from->rdma_mode)
        return fail_at(error, place, "%s%s has two different 'rdma' settings; make them agree",
                       address_text(&into->address).text, place_text(other).text);
    into->uses |= from->uses;
    if (from->has_rdma_mode) {
        into->has_rdma_mode = true;
        into->rdma_mode = from->rdma_mode;
    }
    return true;
}

bool config_add_endpoint(struct validation *validation, const struct place *place,
                         const struct address *address, unsigned uses, const struct setting *rdma) {
    static const struct choice modes[] = {
        {"auto", RDMA_AUTO}, {"verbs", RDMA_VERBS}, {"builtin", RDMA_BUILTIN}, {NULL, 0}};
    struct config *config = validation->config;
    unsigned mode = RDMA_AUTO;
    if (!setting_choice(rdma, modes, &mode, validation->error))
        return false;
    struct config_endpoint added = {*address, uses, rdma->text != NULL, mode, *place};

    /* A wildcard absorbs every other address on its port, because both could not be bound. */
    size_t kept = 0;
    for (size_t index = 0; index < config->endpoint_count; index++) {
        struct config_endpoint *old = &config->endpoints[index];
        if (address_covers(&old->address, address))
            return merge_endpoint(old, &added, &added.place, validation->error);
        if (!address_covers(address, &old->address))
            config->endpoints[kept++] = *old;
        else if (!merge_endpoint(&added, old, &added.place, validation->error))
            return false;
    }
    if (kept == CONFIG_ENDPOINTS_MAX)
        return fail_at(validation->error, place,
                       "there are more than %d addresses to listen on, which is the limit; use a "
                       "wildcard address",
                       CONFIG_ENDPOINTS_MAX);
    struct config_endpoint *endpoints =
        arena_resize(config->arena, config->endpoints, (kept + 1) * sizeof added);
    if (!endpoints)
        return fail_for_memory(validation->error);
    endpoints[kept] = added;
    config->endpoints = endpoints;
    config->endpoint_count = kept + 1;
    return true;
}
