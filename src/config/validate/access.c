/* Validates who may use a target or subsystem: the hosts' names, networks and portal tags. */
#include "config/names.h"
#include "config/validate/parts.h"

#include <string.h>

static bool check_name(const struct config_target *target, const struct setting *name,
                       struct error *error) {
    if (target->is_subsystem)
        return can_be_nqn(name->text) ||
               setting_refuse(name, "a host's NQN " NQN_LIMITS ", or \"*\" for anyone", error);
    if (strcmp(name->text, "*") == 0 || is_iscsi_name(name->text) || is_srp_host_name(name->text))
        return true;
    return setting_refuse(name,
                          "an iSCSI name such as iqn.2026-12.com.example:host1, or \"ib.\" and 32 "
                          "hexadecimal digits for SRP, or \"*\" for anyone",
                          error);
}

static bool read_names(struct validation *validation, const struct config_target *target,
                       struct config_initiator *initiator, struct setting_set *seen) {
    struct error *error = validation->error;
    if (!initiator->name.text == !initiator->names_count)
        return fail_at(error, &initiator->place,
                       "%s needs exactly one of name and names; the name \"*\" is anyone",
                       target->is_subsystem ? "a host" : "an initiator");
    const struct setting *names = initiator->name.text ? &initiator->name : initiator->names;
    size_t count = max_size(initiator->names_count, 1);
    initiator->rule.names = arena_array(validation->config->arena, count, sizeof(char *));
    if (!initiator->rule.names)
        return fail_for_memory(error);
    for (size_t index = 0; index < count; index++) {
        if (!check_name(target, &names[index], error))
            return false;
        /* Entries for one name are tried in turn, so nothing may follow one that admits the name
         * from every network and portal. */
        const struct setting *earlier = setting_set_find(seen, &names[index]);
        if (earlier)
            return fail_as_duplicate(error, &names[index], earlier);
        if (!initiator->from && !initiator->tags && !setting_set_add(seen, &names[index], error))
            return false;
        initiator->rule.names[index] = names[index].text;
    }
    initiator->rule.name_count = count;
    return true;
}

static bool read_networks(struct validation *validation, struct config_initiator *initiator) {
    size_t count = initiator->from_count;
    if (initiator->from && count == 0)
        return fail_at(validation->error, &initiator->place,
                       "from is empty; list some networks, or remove it to admit every address");
    struct network *networks = arena_array(validation->config->arena, count, sizeof *networks);
    if (!networks)
        return fail_for_memory(validation->error);
    for (size_t index = 0; index < count; index++)
        if (!setting_network(&initiator->from[index], &networks[index], validation->error))
            return false;
    initiator->rule.networks = networks;
    initiator->rule.network_count = count;
    return true;
}

static bool has_tag(const struct config_target *target, uint16_t tag) {
    for (size_t index = 0; index < target->portals_count; index++)
        if (target->portals[index].catalog_entry.tag == tag)
            return true;
    return false;
}

static bool read_tags(struct validation *validation, const struct config_target *target,
                      struct config_initiator *initiator) {
    size_t count = initiator->rule.tag_count = initiator->tags_count;
    if (!initiator->tags)
        return true;
    if (count == 0)
        return fail_at(validation->error, &initiator->place,
                       "tags is empty; list some, or remove it to use every portal");
    if (!setting_numbers16(initiator->tags, count, 0, &initiator->rule.tags,
                           validation->config->arena, validation->error))
        return false;
    for (size_t index = 0; index < count; index++)
        if (!has_tag(target, initiator->rule.tags[index]))
            return setting_refuse(&initiator->tags[index], "the tag of a portal of this target",
                                  validation->error);
    return true;
}

bool validate_initiators(struct validation *validation, struct config_target *target) {
    struct setting_set names = {.compare = compare_settings_in_any_case};
    bool valid = within_limit(
        validation, target->initiators, target->initiators_count, CONFIG_INITIATORS_MAX,
        target->is_subsystem ? "hosts in one subsystem" : "initiators in one target");
    for (size_t index = 0; valid && index < target->initiators_count; index++) {
        struct config_initiator *initiator = &target->initiators[index];
        valid = read_names(validation, target, initiator, &names) &&
                setting_flag(&initiator->join, &(bool){false}, validation->error) &&
                read_networks(validation, initiator) && read_tags(validation, target, initiator) &&
                (target->is_subsystem
                     ? validate_dhchap(validation, &initiator->authentication)
                     : validate_authentication(validation, &initiator->authentication)) &&
                validate_luns(validation, target, initiator->luns, initiator->luns_count);
        initiator->rule.account = initiator->authentication.account;
        initiator->rule.mutual_account = initiator->authentication.mutual_account;
    }
    setting_set_clear(&names);
    return valid;
}
