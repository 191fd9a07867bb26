/* Validates the targets: their names, GUIDs and portals. */
#include "base/bytes.h"
#include "config/names.h"
#include "config/validate/parts.h"

#include <stdlib.h>
#include <string.h>

/* An SRP port's default relative number is its tag plus this, clear of the iSCSI ports'. */
enum { SRP_RELATIVE_PORT_BASE = 0x8000 };

static bool read_protocols(struct config_portal *portal, struct error *error) {
    static const struct choice protocols[] = {
        {"iscsi", PROTOCOL_ISCSI}, {"iser", PROTOCOL_ISER}, {"srp", PROTOCOL_SRP}, {NULL, 0}};
    unsigned all = portal->protocols_count ? 0 : PROTOCOL_ISCSI | PROTOCOL_ISER;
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

static bool read_portal(struct config_portal *portal, struct error *error) {
    struct catalog_portal *entry = &portal->catalog_entry;
    if (!read_protocols(portal, error))
        return false;
    bool is_srp = entry->protocols == PROTOCOL_SRP;
    if (!address_parse(&entry->address, portal->listen.text, is_srp ? 0 : ISCSI_DEFAULT_PORT) ||
        address_port(&entry->address) == 0)
        return setting_refuse(&portal->listen,
                              "a numeric address and a port, such as \"192.0.2.1:3260\" or "
                              "\"[2001:db8::1]:3260\"",
                              error);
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
    bool same_port =
        a->tag == b->tag && (a->protocols == PROTOCOL_SRP) == (b->protocols == PROTOCOL_SRP);
    if (same_port && (a->relative_port != b->relative_port || a->port_group != b->port_group))
        return fail_at(error, &portal->place,
                       "this portal has the same tag as %s, but another relative_port or "
                       "port_group; give it a tag of its own",
                       earlier->listen.text);
    if (same_port || a->relative_port != b->relative_port)
        return true;
    return fail_at(error, &portal->place,
                   "this portal has the same relative_port as %s, which is another port; set a "
                   "different one",
                   earlier->listen.text);
}

static bool validate_portals(struct validation *validation, struct config_target *target) {
    struct error *error = validation->error;
    if (target->portals_count == 0)
        return fail_at(error, &target->place,
                       "the target %s has no portals; add one, as in portals: [{listen: "
                       "\"192.0.2.1:3260\"}]",
                       target->name.text);
    if (!within_limit(validation, target->portals, target->portals_count, CONFIG_PORTALS_MAX,
                      "portals in one target"))
        return false;
    for (size_t index = 0; index < target->portals_count; index++) {
        struct config_portal *portal = &target->portals[index];
        if (!read_portal(portal, error))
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

static bool has_shared_disk(const struct config *config, const struct config_lun *luns,
                            size_t count) {
    for (size_t index = 0; index < count; index++)
        if (config->disks[luns[index].disk_index].kind == DISK_RBD)
            return true;
    return false;
}

/* Each gateway of a Ceph disk numbers its ports in a range of 256 of its own, so a larger number
 * would belong to another gateway. */
static bool ports_suit_gateways(struct validation *validation, const struct config_target *target) {
    const struct config *config = validation->config;
    bool is_shared = has_shared_disk(config, target->luns, target->luns_count);
    for (size_t index = 0; !is_shared && index < target->initiators_count; index++)
        is_shared = has_shared_disk(config, target->initiators[index].luns,
                                    target->initiators[index].luns_count);
    for (size_t index = 0; is_shared && index < target->portals_count; index++) {
        const struct config_portal *portal = &target->portals[index];
        if (portal->catalog_entry.tag > UINT8_MAX ||
            portal->catalog_entry.relative_port % SRP_RELATIVE_PORT_BASE > UINT8_MAX)
            return fail_at(validation->error, &portal->place,
                           "the gateways of an rbd disk number their ports 256 apart; give this "
                           "portal a tag below 256, and likewise any relative_port");
    }
    return true;
}

static bool validate_target(struct validation *validation, struct config_target *target) {
    if (!is_iscsi_name(target->name.text))
        return setting_refuse(&target->name,
                              "an iSCSI name such as iqn.2026-12.com.example:store, of at most 223 "
                              "letters, digits, dots, dashes and colons",
                              validation->error);
    return read_guid(target, validation->error) && validate_portals(validation, target) &&
           validate_luns(validation, target->luns, target->luns_count) &&
           validate_initiators(validation, target) && ports_suit_gateways(validation, target);
}

bool validate_targets(struct validation *validation) {
    struct config *config = validation->config;
    struct setting_set names = {.compare = compare_settings_in_any_case};
    struct setting_set guids = {.compare = compare_guids};
    bool valid = within_limit(validation, config->targets, config->targets_count,
                              CONFIG_TARGETS_MAX, "targets");
    for (size_t index = 0; valid && index < config->targets_count; index++) {
        struct config_target *target = &config->targets[index];
        valid = setting_set_add(&names, &target->name, validation->error) &&
                validate_target(validation, target) &&
                setting_set_add(&guids, &target->srp_guid, validation->error);
    }
    setting_set_clear(&names);
    setting_set_clear(&guids);
    return valid;
}
