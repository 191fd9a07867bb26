/* tgt's targets, and who may use them. */
#include "config/import/tgt.h"

#include "base/text.h"
#include "config/names.h"

#include <ctype.h>
#include <string.h>

/* tgtd takes its portals from its command line; these are the defaults. */
#define TGT_LISTEN "0.0.0.0:3260"
#define TGT_LISTEN_V6 "[::]:3260"

struct tgt {
    struct import *import;
    const char *default_driver;
    json_t *secrets;    /* by user: accounts are global, and a name keeps its first secret */
    json_t *disk_names; /* by path */
    uint64_t last_target_id;
    bool isns_admits;
};

/* tgt-admin hands names and secrets to a shell, which takes off quotes and backslashes. NULL if
 * the shell would do more than that, so that the file does not say what tgtd got. */
static char *through_shell(char *word) {
    char quote = '\0', *to = word;
    for (const char *from = word; *from; from++) {
        if (quote ? *from == quote : *from == '"' || *from == '\'') {
            quote = quote ? '\0' : *from;
            continue;
        }
        if (*from == '\\' && quote != '\'' && from[1] && (!quote || strchr("$`\"\\", from[1])))
            from++;
        else if (quote != '\'' && strchr(quote ? "$`" : "$`\\;&|<>()", *from))
            return NULL;
        *to++ = *from;
    }
    *to = '\0';
    return quote ? NULL : word;
}

static json_t *read_account(struct tgt *tgt, const struct tgt_entry *entry) {
    struct import *import = tgt->import;
    char *user = import_format(import, "%s", entry->value), *rest = NULL;
    user = strtok_r(user, " \t", &rest);
    char *secret = user ? strtok_r(NULL, " \t", &rest) : NULL;
    json_t *account = NULL;
    if (secret && (user = through_shell(user))) {
        secret = through_shell(secret);
        if (!secret || strcmp(secret, "PLEASE_CORRECT_THE_PASSWORD") == 0)
            secret = "";
        if (!json_object_get(tgt->secrets, user))
            json_object_set_new(tgt->secrets, user, json_string(secret));
        else if (strcmp(json_text_at(tgt->secrets, user), secret) != 0)
            import_warn(import, &entry->place, "%s keeps its first secret, as in tgt", user);
        account = import_account(user, json_text_at(tgt->secrets, user));
    }
    if (!account)
        import_omit(
            import, &entry->place,
            "this %s, which needs a name and its real secret, with no spaces and nothing "
            "that tgt-admin's shell acts on; put the secret that hosts use in single quotes",
            entry->key);
    return account;
}

/* Sets the CHAP keys of `ours`. False if CHAP is demanded but no account is usable. */
static bool set_accounts(struct tgt *tgt, const struct tgt_entry *first, const char *suffix,
                         const char *owner, json_t *ours) {
    const char *incoming = import_format(tgt->import, "incoming%s", suffix);
    const char *outgoing = import_format(tgt->import, "outgoing%s", suffix);
    const struct tgt_entry *mutual = NULL;
    bool is_demanded = false;
    for (const struct tgt_entry *entry = first; entry; entry = entry->next) {
        if (tgt_is(entry, outgoing) && mutual)
            import_omit(tgt->import, &entry->place, "a second %s, which tgt ignores too", outgoing);
        else if (tgt_is(entry, outgoing))
            mutual = entry;
        if (!tgt_is(entry, incoming))
            continue;
        is_demanded = true;
        json_t *account = read_account(tgt, entry);
        if (account && json_object_get(ours, "chap"))
            json_array_append_new(import_list_in(ours, "more_chap"), account);
        else if (account)
            json_object_set_new(ours, "chap", account);
    }
    if (mutual)
        import_add_mutual(tgt->import, &mutual->place, owner, ours, read_account(tgt, mutual));
    return !is_demanded || json_object_get(ours, "chap");
}

struct tgt_hosts {
    const char *target_name;
    json_t *names, *networks;
    bool has_address_rule, admits_all;
};

/* Returns NULL, or why tgtd matches no host with it, or not those that we would. */
static const char *check_network(struct import *import, const char *text) {
    struct network network;
    const char *prefix = strchr(text, '/');
    if (!network_parse(&network, text))
        return "which is not ALL or a numeric address or network";
    bool is_v6 = network.base.any.sa_family == AF_INET6;
    if (!is_v6 && strchr(text, ':'))
        return "which tgt never matches; write it as IPv4";
    if (!prefix)
        return NULL;
    if (prefix[1] == '0')
        return "whose prefix tgt reads otherwise; write ALL for everyone, and no leading zero";
    if (network.prefix_bits == (is_v6 ? 128 : 32))
        return import_format(import, "which tgt never matches; remove the %s", prefix);
    if (!is_v6 && ntohl(network.base.v4.sin_addr.s_addr) << network.prefix_bits)
        return "which tgt never matches; write the network's first address";
    return NULL;
}

static void read_address(struct tgt *tgt, const struct tgt_entry *entry, struct tgt_hosts *hosts) {
    const char *text = entry->value, *end = strchr(text, ']');
    if (text[0] == '[' && end)
        text = import_format(tgt->import, "%.*s%s", (int)(end - text - 1), text + 1, end + 1);
    const char *obstacle = check_network(tgt->import, text);
    hosts->has_address_rule = true;
    if (strcmp(text, "ALL") == 0)
        hosts->admits_all = true;
    else if (obstacle)
        import_omit(tgt->import, &entry->place, "access for %s, %s", entry->value, obstacle);
    else
        json_array_append_new(hosts->networks, json_string(text));
}

static void read_name(struct tgt *tgt, const struct tgt_entry *entry, struct tgt_hosts *hosts) {
    char *lower = import_format(tgt->import, "%s", entry->value);
    for (char *letter = lower; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    if (!is_iscsi_name(entry->value))
        import_omit(tgt->import, &entry->place, "access for %s, which is not an iSCSI name",
                    entry->value);
    else if (import_claim(tgt->import, hosts->target_name, lower))
        json_array_append_new(hosts->names, json_string(entry->value));
}

static void read_hosts(struct tgt *tgt, const struct tgt_entry *first, struct tgt_hosts *hosts) {
    struct network network;
    for (const struct tgt_entry *entry = first; entry; entry = entry->next)
        if (tgt_is(entry, "initiator-address"))
            read_address(tgt, entry, hosts);
    /* 'tgt-admin --dump' writes addresses as initiator-name. Taking them as addresses is safe only
     * if there is no address rule, because tgt then admitted every address anyway. */
    bool takes_mislabelled = !hosts->has_address_rule;
    for (const struct tgt_entry *entry = first; entry; entry = entry->next) {
        if (!tgt_is(entry, "initiator-name"))
            continue;
        if (takes_mislabelled &&
            (network_parse(&network, entry->value) || strcmp(entry->value, "ALL") == 0)) {
            import_warn(tgt->import, &entry->place,
                        "%s is taken as an initiator-address, which 'tgt-admin --dump' mislabels",
                        entry->value);
            read_address(tgt, entry, hosts);
        } else {
            read_name(tgt, entry, hosts);
        }
    }
}

/* Returns NULL, or why the target admitted fewer hosts than its own lines say. */
static const char *closed_reason(const struct tgt *tgt, const struct tgt_entry *target) {
    for (const struct tgt_entry *entry = target->children; entry; entry = entry->next)
        if (tgt_is(entry, "state") && strcmp(entry->value, "ready") != 0)
            return "because its state is not ready";
    return tgt->isns_admits ? "because iSNSAccessControl let an iSNS server choose its hosts"
                            : NULL;
}

/* tgt admits a host whose address or name matches, and with no address rule every address does. */
static void set_initiators(struct tgt *tgt, const struct tgt_entry *target, json_t *ours) {
    struct import *import = tgt->import;
    struct tgt_hosts hosts = {
        .target_name = target->value, .names = json_array(), .networks = json_array()};
    json_t *accounts = json_object();
    read_hosts(tgt, target->children, &hosts);
    hosts.admits_all |= !hosts.has_address_rule;
    bool has_names = json_array_size(hosts.names), has_networks = json_array_size(hosts.networks);
    json_t *entries = json_array(), *entry;
    if (has_names)
        json_array_append_new(entries, json_pack("{s:O}", "names", hosts.names));
    if (hosts.admits_all || has_networks)
        json_array_append_new(entries, json_pack("{s:s, s:O*}", "name", "*", "from",
                                                 hosts.admits_all ? NULL : hosts.networks));
    if (has_names && hosts.admits_all)
        import_warn(import, &target->place,
                    "in tgt, initiator-name alone restricts nothing, so %s admits any initiator; "
                    "remove its entry for \"*\" to admit only the named hosts",
                    target->value);
    else if (has_names && has_networks)
        import_warn(import, &target->place,
                    "%s admits a host whose initiator-name or address matches, as tgt does since "
                    "1.0.83; to demand both, move 'from' to the names and remove \"*\"",
                    target->value);
    const char *obstacle = set_accounts(tgt, target->children, "user", target->value, accounts)
                               ? closed_reason(tgt, target)
                               : "until it has a CHAP secret";
    if (!obstacle) {
        size_t index;
        json_array_foreach(entries, index, entry) {
            json_object_update(entry, accounts);
        }
        json_object_set(ours, "initiators", entries);
    } else {
        import_omit(import, &target->place, "all access to %s, %s", target->value, obstacle);
    }
    json_decref(entries);
    json_decref(accounts);
    json_decref(hosts.names);
    json_decref(hosts.networks);
}

static bool is_access_key(const struct tgt_entry *entry) {
    return is_listed(" incominguser outgoinguser initiator-address initiator-name state ",
                     entry->key);
}

/* Takes the target's id, and returns its driver; NULL on a mistake. */
static const char *read_target_options(struct tgt *tgt, const struct tgt_entry *target) {
    const char *driver = tgt->default_driver;
    tgt->last_target_id++;
    for (const struct tgt_entry *entry = target->children; entry; entry = entry->next) {
        if (tgt_is(entry, "driver")) {
            driver = entry->value;
        } else if (tgt_is(entry, "controller_tid")) {
            if (parse_number(entry->value, INT32_MAX, &tgt->last_target_id))
                continue;
            fail_at(tgt->import->error, &entry->place, "controller_tid must be a number");
            return NULL;
        } else if (!is_access_key(entry) && !tgt_is_disk_key(entry->key)) {
            tgt_omit(tgt->import, &entry->place, "target option", entry->key);
        }
    }
    return driver;
}

static json_t *portal(const char *listen, const char *driver) {
    return json_pack("{s:s, s:[s], s:i}", "listen", listen, "protocols", driver, "tag", 1);
}

static bool names_v6_hosts(const struct tgt_entry *target) {
    for (const struct tgt_entry *entry = target->children; entry; entry = entry->next)
        if (tgt_is(entry, "initiator-address") && strchr(entry->value, ':'))
            return true;
    return false;
}

static bool import_target(struct tgt *tgt, struct tgt_entry *target) {
    struct import *import = tgt->import;
    const char *driver = read_target_options(tgt, target);
    if (!driver)
        return false;
    bool is_served = is_listed(" iscsi iser ", driver);
    if (!is_served || !is_iscsi_name(target->value)) {
        import_omit(import, &target->place, "the target %s: %s", target->value,
                    is_served ? "that is not an iSCSI name"
                              : import_format(import, "the driver %s is not served", driver));
        /* Its secrets still come before those that later targets give the same users. */
        json_t *unused = json_object();
        set_accounts(tgt, target->children, "user", target->value, unused);
        json_decref(unused);
        return true;
    }
    json_t *ours =
        json_pack("{s:s, s:[o]}", "name", target->value, "portals", portal(TGT_LISTEN, driver));
    json_array_append_new(import_list_in(import->config, "targets"), ours);
    if (!tgt_import_disks(import, target, (uint32_t)tgt->last_target_id, tgt->disk_names,
                          import_list_in(ours, "luns")))
        return false;
    set_initiators(tgt, target, ours);
    if (names_v6_hosts(target))
        json_array_append_new(import_list_in(ours, "portals"), portal(TGT_LISTEN_V6, driver));
    return true;
}

static void read_top_level(struct tgt *tgt, const struct tgt_entry *first) {
    static const char known[] =
        " target ignore-errors control-port incomingdiscoveryuser outgoingdiscoveryuser ";
    bool uses_isns = false, has_isns_access_control = false;
    for (const struct tgt_entry *entry = first; entry; entry = entry->next) {
        bool is_on = strcasecmp(entry->value, "On") == 0;
        uses_isns |= is_on && tgt_is(entry, "iSNS");
        has_isns_access_control |= is_on && tgt_is(entry, "iSNSAccessControl");
        if (tgt_is(entry, "default-driver"))
            tgt->default_driver = entry->value;
        else if (!is_listed(known, entry->key))
            tgt_omit(tgt->import, &entry->place, "option", entry->key);
    }
    tgt->isns_admits = uses_isns && has_isns_access_control;
    json_t *discovery = json_object();
    if (!set_accounts(tgt, first, "discoveryuser", "discovery", discovery)) {
        import_omit(tgt->import, NULL, "discovery, until you replace its random CHAP secret");
        json_object_set_new(discovery, "chap", import_unknown_account());
    }
    if (json_object_size(discovery) > 0)
        json_object_set(tgt->import->config, "discovery", discovery);
    json_decref(discovery);
}

bool import_tgt(struct import *import, const char *path) {
    struct tgt_entry *first;
    if (!tgt_parse(import, path, &first))
        return false;
    struct tgt tgt = {import, "iscsi", json_object(), json_object(), 0, false};
    bool imported = true;
    read_top_level(&tgt, first);
    import_list_in(import->config, "disks"); /* so that they are written before the targets */
    for (struct tgt_entry **target = tgt_sorted(import, first, "target"); imported && *target;
         target++)
        imported = import_target(&tgt, *target);
    import_warn_of_reservations(import);
    import_warn(import, NULL,
                "LUNs and identities are those of a fresh tgtd with every disk present; compare "
                "them with 'tgtadm --op show --mode target'");
    import_warn(import, NULL,
                "tgtd's portals are not in the file, so the targets listen on every IPv4 address; "
                "compare that with 'tgtadm --op show --mode portal'");
    json_decref(tgt.secrets);
    json_decref(tgt.disk_names);
    return imported;
}
