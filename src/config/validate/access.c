/* Validates who may use a target: the initiators' names, networks, portal tags and CHAP accounts.
 */
#include "base/secret_file.h"
#include "config/names.h"
#include "config/validate/parts.h"

#include <stdlib.h>
#include <string.h>

enum { ADVISED_SECRET_BYTES = 12 };

static const char *read_secret_file(struct validation *validation, const struct setting *setting) {
    struct arena *arena = validation->config->arena;
    struct error *error = validation->error;
    const char *path = setting_path(setting, arena);
    if (!path) {
        fail_for_memory(error);
        return NULL;
    }
    struct secret_file file;
    const char *secret = NULL;
    enum secret_file_result result = secret_file_read(&file, path, SECRET_ALONE, error);
    if (result == SECRET_FILE_MALFORMED)
        fail_at(error, &setting->place, "%s must hold the secret alone, on one line, in UTF-8",
                path);
    else if (result != SECRET_FILE_GOOD)
        fail_at(error, &setting->place, "%s; secret_file must name a readable file",
                error->message);
    else if (!(secret = arena_format(arena, "%s", file.secret)))
        fail_for_memory(error);
    explicit_bzero(&file, sizeof file);
    return secret;
}

static bool read_account(struct validation *validation, struct config_account *written,
                         struct catalog_account *account) {
    struct error *error = validation->error;
    if (!written)
        return true;
    if (!written->secret.text == !written->secret_file.text)
        return fail_at(error, &written->place,
                       "a CHAP account needs exactly one of secret and secret_file");
    const char *secret = written->secret.text ? written->secret.text
                                              : read_secret_file(validation, &written->secret_file);
    if (!secret)
        return false;
    size_t length_bytes = strlen(secret);
    if (strlen(written->user.text) > CONFIG_CHAP_BYTES_MAX || length_bytes > CONFIG_CHAP_BYTES_MAX)
        return fail_at(error, &written->place,
                       "a CHAP user or secret is over the limit of %d bytes; shorten it",
                       CONFIG_CHAP_BYTES_MAX);
    if (written->secret_file.text &&
        (strchr(" \t", secret[0]) || strchr(" \t", secret[length_bytes - 1])))
        return fail_at(error, &written->secret_file.place,
                       "the secret in %.200s starts or ends with a space; remove the space or, if "
                       "it belongs there, give the secret in quotes as 'secret'",
                       written->secret_file.text);
    if (length_bytes < ADVISED_SECRET_BYTES)
        warn_at(&written->place,
                "the CHAP secret of '%.80s' is short, and easy to guess; use %d or more characters",
                written->user.text, ADVISED_SECRET_BYTES);
    written->secret.text = secret; /* so that a change of the file counts as a difference */
    *account = (struct catalog_account){.user = written->user.text, .secret = secret};
    return true;
}

static bool read_more_accounts(struct validation *validation,
                               struct config_authentication *authentication) {
    struct config_account *written = authentication->more_chap;
    size_t count = authentication->more_chap_count;
    if (count == 0)
        return true;
    if (!authentication->chap)
        return fail_at(validation->error, &written->place, "more_chap needs chap too; add it");
    if (!within_limit(validation, written, count, CONFIG_ACCOUNTS_MAX, "accounts in more_chap"))
        return false;
    struct catalog_account *accounts =
        arena_array(validation->config->arena, count, sizeof *accounts);
    if (!accounts)
        return fail_for_memory(validation->error);
    struct catalog_account *last = &authentication->account;
    for (size_t index = 0; index < count; last = &accounts[index++]) {
        if (!read_account(validation, &written[index], &accounts[index]))
            return false;
        last->next = &accounts[index];
    }
    return true;
}

bool validate_authentication(struct validation *validation,
                             struct config_authentication *authentication) {
    struct config_account *mutual = authentication->mutual_chap;
    if (mutual && !authentication->chap)
        return fail_at(validation->error, &mutual->place, "mutual_chap needs chap too; add it");
    if (authentication->chap_optional.text && !authentication->chap)
        return fail_at(validation->error, &authentication->chap_optional.place,
                       "chap_optional needs chap too; add it");
    if (!read_account(validation, authentication->chap, &authentication->account) ||
        !setting_flag(&authentication->chap_optional, &authentication->account.is_optional,
                      validation->error) ||
        !read_more_accounts(validation, authentication) ||
        !read_account(validation, mutual, &authentication->mutual_account))
        return false;
    /* RFC 7143, section 9.2.1: the target's own response could otherwise be replayed to it. */
    for (const struct catalog_account *account = &authentication->account; mutual && account;
         account = account->next)
        if (strcmp(account->secret, authentication->mutual_account.secret) == 0)
            return fail_at(validation->error, &mutual->place,
                           "chap and mutual_chap have the same secret; change one");
    return true;
}

static bool is_host_name(const char *name) {
    return strcmp(name, "*") == 0 || is_iscsi_name(name) || is_srp_host_name(name);
}

static bool read_names(struct validation *validation, struct config_initiator *initiator,
                       struct setting_set *seen) {
    struct error *error = validation->error;
    if (!initiator->name.text == !initiator->names_count)
        return fail_at(
            error, &initiator->place,
            "an initiator needs exactly one of name and names; the name \"*\" is anyone");
    const struct setting *names = initiator->name.text ? &initiator->name : initiator->names;
    size_t count = max_size(initiator->names_count, 1);
    initiator->rule.names = arena_array(validation->config->arena, count, sizeof(char *));
    if (!initiator->rule.names)
        return fail_for_memory(error);
    for (size_t index = 0; index < count; index++) {
        if (!is_host_name(names[index].text))
            return setting_refuse(&names[index],
                                  "an iSCSI name such as iqn.2026-12.com.example:host1, or \"ib.\" "
                                  "and 32 hexadecimal digits for SRP, or \"*\" for anyone",
                                  error);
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
    bool valid = within_limit(validation, target->initiators, target->initiators_count,
                              CONFIG_INITIATORS_MAX, "initiators in one target");
    if (target->initiators_count == 0)
        warn_at(&target->place, "the target %s has no initiators, so it admits nobody",
                target->name.text);
    for (size_t index = 0; valid && index < target->initiators_count; index++) {
        struct config_initiator *initiator = &target->initiators[index];
        valid = read_names(validation, initiator, &names) && read_networks(validation, initiator) &&
                read_tags(validation, target, initiator) &&
                validate_authentication(validation, &initiator->authentication) &&
                validate_luns(validation, initiator->luns, initiator->luns_count);
        initiator->rule.account = initiator->authentication.account;
        initiator->rule.mutual_account = initiator->authentication.mutual_account;
    }
    setting_set_clear(&names);
    return valid;
}
