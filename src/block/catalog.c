#include "block/catalog.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

const struct catalog_target *catalog_find_target(const struct catalog *catalog, const char *name) {
    for (size_t i = 0; i < catalog->target_count; i++)
        if (strcasecmp(catalog->targets[i].name, name) == 0)
            return &catalog->targets[i];
    return NULL;
}

const struct catalog_portal *catalog_find_portal(const struct catalog_target *target,
                                                 const struct address *local, unsigned protocol) {
    const struct catalog_portal *wildcard = NULL;
    for (size_t i = 0; i < target->portal_count; i++) {
        const struct catalog_portal *portal = &target->portals[i];
        if (!(portal->protocols & protocol) || !address_covers(&portal->address, local))
            continue;
        if (!address_is_wildcard(&portal->address))
            return portal;
        if (!wildcard || portal->address.any.sa_family == local->any.sa_family)
            wildcard = portal;
    }
    return wildcard;
}

bool catalog_portal_address(const struct catalog_portal *portal, const struct address *local,
                            struct address *address) {
    *address = portal->address;
    if (!address_is_wildcard(address))
        return !address_is_loopback(address) || address_is_loopback(local);
    *address = *local;
    address_set_port(address, address_port(&portal->address));
    return address_covers(&portal->address, address);
}

bool host_rule_has_name(const struct host_rule *rule, const char *name) {
    for (size_t i = 0; i < rule->name_count; i++)
        if (strcasecmp(rule->names[i], name) == 0)
            return true;
    return false;
}

static bool has_address(const struct host_rule *rule, const struct address *remote) {
    for (size_t i = 0; i < rule->network_count; i++)
        if (network_contains(&rule->networks[i], remote))
            return true;
    return rule->network_count == 0;
}

bool host_rule_has_portal(const struct host_rule *rule, const struct catalog_portal *portal) {
    for (size_t i = 0; i < rule->tag_count; i++)
        if (rule->tags[i] == portal->tag)
            return true;
    return rule->tag_count == 0;
}

static bool has_network(const struct host_rule *rule, const struct network *network) {
    for (size_t i = 0; i < rule->network_count; i++)
        if (rule->networks[i].prefix_bits <= network->prefix_bits &&
            network_contains(&rule->networks[i], &network->base))
            return true;
    return false;
}

bool host_rule_covers_networks(const struct host_rule *rule, const struct host_rule *other) {
    size_t count = 0;
    for (size_t i = 0; i < other->network_count; i++)
        count += has_network(rule, &other->networks[i]);
    return rule->network_count == 0 || (count > 0 && count == other->network_count);
}

/* Leaves `refusal` alone if no rule has the name. */
static const struct host_rule *admit_as(const struct catalog_target *target,
                                        const struct catalog_portal *portal, const char *name,
                                        const struct address *remote,
                                        const char *cannot_authenticate, const char **refusal) {
    for (size_t i = 0; i < target->rule_count; i++) {
        const struct host_rule *rule = &target->rules[i];
        if (!host_rule_has_name(rule, name) || !host_rule_has_portal(rule, portal))
            continue;
        if (!has_address(rule, remote))
            *refusal = "its address is not among those allowed for it";
        else if (cannot_authenticate && (rule->account.user || rule->mutual_account.user))
            *refusal = cannot_authenticate;
        else
            return rule;
    }
    return NULL;
}

const struct host_rule *catalog_admit(const struct catalog_target *target,
                                      const struct catalog_portal *portal, const char *host_name,
                                      const struct address *remote, const char *cannot_authenticate,
                                      const char **refusal) {
    const char *reason = NULL;
    const struct host_rule *rule =
        admit_as(target, portal, host_name, remote, cannot_authenticate, &reason);
    if (!rule && !reason)
        rule = admit_as(target, portal, "*", remote, cannot_authenticate, &reason);
    if (!rule)
        *refusal = reason ? reason : "its name is not among the target's initiators";
    return rule;
}

static int compare_addresses(const void *left, const void *right) {
    uintptr_t a = *(const uintptr_t *)left, b = *(const uintptr_t *)right;
    return compare64(a, b);
}

bool host_rule_writes_all(const struct catalog_target *target, const struct host_rule *rule) {
    uintptr_t *writable = calloc(rule->map.count + 1, sizeof *writable);
    size_t count = 0;
    for (size_t index = 0; writable && index < rule->map.count; index++)
        if (!rule->map.entries[index].read_only)
            writable[count++] = (uintptr_t)rule->map.entries[index].disk;
    bool writes_all = count > 0;
    if (writes_all)
        qsort(writable, count, sizeof *writable, compare_addresses);
    for (size_t other = 0; writes_all && other < target->rule_count; other++) {
        const struct disk_map *map = &target->rules[other].map;
        for (size_t index = 0; writes_all && index < map->count; index++)
            writes_all = bsearch(&(uintptr_t){(uintptr_t)map->entries[index].disk}, writable, count,
                                 sizeof *writable, compare_addresses);
    }
    free(writable);
    return writes_all;
}

static int compare_number(const void *number, const void *entry) {
    return *(const uint16_t *)number - ((const struct disk_mapping *)entry)->number;
}

const struct disk_mapping *disk_map_find(const struct disk_map *map, uint16_t number) {
    if (!map->count)
        return NULL;
    size_t index = (size_t)number - map->entries[0].number; /* right unless the map has gaps */
    if (index < map->count && map->entries[index].number == number)
        return &map->entries[index];
    return bsearch(&number, map->entries, map->count, sizeof *map->entries, compare_number);
}
