/* Validates the targets and subsystems: their names, GUIDs and portals. */
#include "base/bytes.h"
#include "config/names.h"
#include "config/validate/parts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An SRP port's default relative number is its tag plus this, clear of the iSCSI ports'. */
enum { SRP_RELATIVE_PORT_BASE = 0x8000 };

static bool read_protocols(struct config_portal *portal, const struct choice *protocols,
                           unsigned defaults, struct error *error) {
    unsigned all = portal->protocols_count ? 0 : defaults;
    for (size_t index = 0; index < portal->protocols_count; index++) {
        unsigned protocol = 0;
        if (!setting_choice(&portal->protocols[index], protocols, &protocol, error))
            return false;
        all |= protocol;
    }
    portal->catalog_entry.protocols = all;
    if (!(all & PROTOCOL_SRP) || all == PROTOCOL_SRP)
        return true;
    return fail_at(error, &portal->place,
                   "srp cannot share a port with another protocol; give it a portal of its own");
}

static bool read_address(struct config_portal *portal, uint16_t default_port, struct error *error) {
    struct address *address = &portal->catalog_entry.address;
    if (address_parse(address, portal->listen.text, default_port) && address_port(address) != 0)
        return true;
    char expected[128];
    unsigned port = default_port ? default_port : ISCSI_DEFAULT_PORT;
    (void)snprintf(expected, sizeof expected,
                   "a numeric address and a port, such as \"192.0.2.1:%u\" or \"[2001:db8::1]:%u\"",
                   port, port);
    return setting_refuse(&portal->listen, expected, error);
}

/* `relative_port` is the port id of the discovery log, which may be 0. */
static bool read_nvme_portal(struct config_portal *portal, struct error *error) {
    static const struct choice protocols[] = {
        {"rdma", PROTOCOL_NVME_RDMA}, {"tcp", PROTOCOL_NVME_TCP}, {NULL, 0}};
    struct catalog_portal *entry = &portal->catalog_entry;
    entry->tag = entry->relative_port = 1;
    return read_protocols(portal, protocols, USES_OF_NVME, error) &&
           read_address(portal, NVME_DEFAULT_PORT, error) &&
           setting_number16(&portal->relative_port, 0, UINT16_MAX, &entry->relative_port, error) &&
           setting_number16(&portal->port_group, 0, UINT16_MAX, &entry->port_group, error);
}

static bool read_scsi_portal(struct config_portal *portal, struct error *error) {
    static const struct choice protocols[] = {
        {"iscsi", PROTOCOL_ISCSI}, {"iser", PROTOCOL_ISER}, {"srp", PROTOCOL_SRP}, {NULL, 0}};
    struct catalog_portal *entry = &portal->catalog_entry;
    if (!read_protocols(portal, protocols, PROTOCOL_ISCSI | PROTOCOL_ISER, error))
        return false;
    bool is_srp = entry->protocols == PROTOCOL_SRP;
    if (!read_address(portal, is_srp ? 0 : ISCSI_DEFAULT_PORT, error))
        return false;
    entry->tag = 1;
    if (!setting_number16(&portal->tag, 0, UINT16_MAX, &entry->tag, error))
        return false;
    entry->relative_port = is_srp ? (uint16_t)(entry->tag + SRP_RELATIVE_PORT_BASE) : entry->tag;
    if (!setting_number16(&portal->relative_port, 1, UINT16_MAX, &entry->relative_port, error) ||
        !setting_number16(&portal->port_group, 0, UINT16_MAX, &entry->port_group, error))
        return false;
    if (entry->relative_port != 0)
        return true;
    return fail_at(error, &portal->place,
                   "with this tag the portal needs a relative_port; add one");
}

/* Portals with one tag are one SCSI port, and must describe it alike. */
static bool portals_agree(const struct config_portal *portal, const struct config_portal *earlier,
                          struct error *error) {
    const struct catalog_portal *a = &portal->catalog_entry, *b = &earlier->catalog_entry;
    if (address_covers(&a->address, &b->address) && address_covers(&b->address, &a->address) &&
        (a->protocols & b->protocols))
        return fail_as_duplicate(error, &portal->listen, &earlier->listen);
    if (a->protocols & USES_OF_NVME)
        return true;
    bool same_port =
        a->tag == b->tag && (a->protocols == PROTOCOL_SRP) == (b->protocols == PROTOCOL_SRP);
    if (same_port && (a->relative_port != b->relative_port || a->port_group != b->port_group))
        return fail_at(error, &portal->place,
                       "this portal has the same tag as %s%s, but another relative_port or "
                       "port_group; give it a tag of its own",
                       earlier->listen.text, place_text(&earlier->place).text);
    if (same_port || a->relative_port != b->relative_port)
        return true;
    return fail_at(error, &portal->place,
                   "this portal has the same relative_port as %s%s, which is another port; set a "
                   "different one",
                   earlier->listen.text, place_text(&earlier->place).text);
}

static bool validate_portals(struct validation *validation, struct config_target *target) {
    struct error *error = validation->error;
    if (target->portals_count == 0)
        return fail_at(error, &target->place,
                       "the %s %s has no portals; add one, as in portals: [{listen: "
                       "\"192.0.2.1:%d\"}]",
                       target_noun(target), target->name.text,
                       target->is_subsystem ? NVME_DEFAULT_PORT : ISCSI_DEFAULT_PORT);
    if (!within_limit(validation, target->portals, target->portals_count, CONFIG_PORTALS_MAX,
                      target->is_subsystem ? "portals in one subsystem" : "portals in one target"))
        return false;
    for (size_t index = 0; index < target->portals_count; index++) {
        struct config_portal *portal = &target->portals[index];
        if (!(target->is_subsystem ? read_nvme_portal(portal, error)
                                   : read_scsi_portal(portal, error)))
            return false;
        for (size_t earlier = 0; earlier < index; earlier++)
            if (!portals_agree(portal, &target->portals[earlier], error))
                return false;
        if (!config_add_endpoint(validation, &portal->place, &portal->catalog_entry.address,
                                 portal->catalog_entry.protocols, &portal->rdma))
            return false;
    }
    return true;
}

static bool read_guid(struct config_target *target, struct error *error) {
    uint8_t bytes[sizeof target->guid];
    if (!target->srp_guid.text)
        return true;
    if (parse_hexadecimal(target->srp_guid.text, bytes, sizeof bytes) == sizeof bytes)
        target->guid = get_be64(bytes);
    return target->guid != 0 ||
           setting_refuse(&target->srp_guid, "16 hexadecimal digits, not all zero", error);
}

static int compare_guids(const void *a, const void *b) {
    uint64_t first = container_of(a, struct config_target, srp_guid)->guid;
    uint64_t second = container_of(b, struct config_target, srp_guid)->guid;
    return (first > second) - (first < second);
}

static const struct config_lun *find_shared_disk(const struct config *config,
                                                 const struct config_lun *luns, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (config->disks[luns[index].disk_index].kind == DISK_RBD)
            return &luns[index];
    return NULL;
}

/* Each gateway of a Ceph disk numbers its ports in a range of 256 of its own, so a larger number
 * would belong to another gateway. */
bool validate_gateway_ports(struct validation *validation, const struct config_target *target,
                            const struct place *disk_place) {
    for (size_t index = 0; index < target->portals_count; index++) {
        const struct config_portal *portal = &target->portals[index];
        if (portal->catalog_entry.tag > UINT8_MAX ||
            portal->catalog_entry.relative_port % SRP_RELATIVE_PORT_BASE > UINT8_MAX)
            return fail_at(validation->error, &portal->place,
                           "the gateways of an rbd disk%s number their ports 256 apart; give this "
                           "portal %s",
                           place_text(disk_place).text,
                           target->is_subsystem
                               ? "a relative_port below 256"
                               : "a tag below 256, and likewise any relative_port");
    }
    return true;
}

static bool ports_suit_gateways(struct validation *validation, const struct config_target *target) {
    const struct config *config = validation->config;
    const struct config_lun *shared = find_shared_disk(config, target->luns, target->luns_count);
    for (size_t index = 0; !shared && index < target->initiators_count; index++)
        shared = find_shared_disk(config, target->initiators[index].luns,
                                  target->initiators[index].luns_count);
    return !shared || validate_gateway_ports(validation, target, &shared->place);
}

static bool check_target_name(const struct config_target *target, struct error *error) {
    const struct setting *name = &target->name;
    if (!target->is_subsystem)
        return is_iscsi_name(name->text) ||
               setting_refuse(name,
                              "an iSCSI name such as iqn.2026-12.com.example:store, of at most 223 "
                              "letters, digits, dots, dashes and colons",
                              error);
    if (strcasecmp(name->text, NVME_DISCOVERY_NQN) == 0)
        return fail_at(error, &name->place,
                       NVME_DISCOVERY_NQN " is the name of discovery, which every portal serves; "
                                          "give the subsystem another");
    return can_be_nqn(name->text) ||
           setting_refuse(name, "an NQN such as nqn.2026-12.com.example:store, " NQN_LIMITS, error);
}

/* Targets and subsystems are found by name in one catalog, so they share `names`. */
static bool validate_target(struct validation *validation, struct config_target *target,
                            struct setting_set *names) {
    struct error *error = validation->error;
    return setting_set_add(names, &target->name, error) && check_target_name(target, error) &&
           (target->is_subsystem ? validate_subsystem_identity(target, error)
                                 : read_guid(target, error)) &&
           validate_portals(validation, target) &&
           validate_luns(validation, target, target->luns, target->luns_count) &&
           validate_initiators(validation, target) && ports_suit_gateways(validation, target);
}

bool validate_targets(struct validation *validation) {
    struct config *config = validation->config;
    struct setting_set names = {.compare = compare_settings_in_any_case};
    struct setting_set guids = {.compare = compare_guids};
    bool valid = within_limit(validation, config->targets, config->targets_count,
                              CONFIG_TARGETS_MAX, "targets") &&
                 within_limit(validation, config->subsystems, config->subsystems_count,
                              CONFIG_TARGETS_MAX, "subsystems");
    for (size_t index = 0; valid && index < config->targets_count; index++) {
        struct config_target *target = &config->targets[index];
        valid = validate_target(validation, target, &names) &&
                setting_set_add(&guids, &target->srp_guid, validation->error);
    }
    for (size_t index = 0; valid && index < config->subsystems_count; index++) {
        config->subsystems[index].is_subsystem = true;
        valid = validate_target(validation, &config->subsystems[index], &names);
    }
    setting_set_clear(&names);
    setting_set_clear(&guids);
    return valid;
}
