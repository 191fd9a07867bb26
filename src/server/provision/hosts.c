#include "server/provision/hosts.h"

#include "config/provision/merge.h"
#include "server/provision/change.h"
#include "server/provision/numbers.h"
#include "server/provision/show.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* One command's disk and host. */
struct mapping_request {
    struct action *action;
    const char *disk_name;
    struct provision_key key;
    const struct config_target *target; /* as the file has it, or NULL */
    bool is_named;                      /* some entry of that names the host */
    const struct provision *old;        /* the host's record, or NULL */
    /* A record with no disks, that admits the host as the command's options do. */
    struct provision *asked;
    const struct provision *access; /* whichever of those two is to admit the host */
    bool reuses_number;             /* --lun names one that the host has had before */
};

static bool has_entry_for(const struct config_target *target, const char *name) {
    for (size_t index = 0; index < target->initiators_count; index++)
        if (host_rule_has_name(&target->initiators[index].rule, name))
            return true;
    return false;
}

static bool open_request(struct mapping_request *request, struct action *action) {
    *request =
        (struct mapping_request){.action = action,
                                 .disk_name = json_text_at(action->request, "name"),
                                 .key = {PROVISION_HOST, json_text_at(action->request, "host"),
                                         json_text_at(action->request, "target")}};
    request->target = config_find_target(action->server->generation->base, request->key.target);
    request->is_named = request->target && has_entry_for(request->target, request->key.name);
    return action_find_record(action, &request->key, &request->old);
}

static bool refuse_unknown_target(const struct mapping_request *request) {
    return fail(&request->action->error, ENOENT,
                "the configuration has no target or subsystem '%.230s'; add it, with its portals, "
                "and use 'penstock apply'",
                request->key.target);
}

static const char *number_word(const struct config_target *target) {
    return target->is_subsystem ? "namespace" : "LUN";
}

/* ---- What the file gives the host ---- */

/* The file's next entry whose LUNs the host gets, or NULL. `entry` is NULL for the first. */
static const struct config_initiator *next_entry(const struct mapping_request *request,
                                                 const struct config_initiator *entry) {
    const struct config_target *target = request->target;
    const char *name = request->is_named ? request->key.name : "*";
    if (!request->is_named && request->access && !request->access->extends_file)
        return entry ? NULL : entry_for_anyone(target, request->access->host);
    for (size_t index = entry ? (size_t)(entry - target->initiators) + 1 : 0;
         index < target->initiators_count; index++)
        if (host_rule_has_name(&target->initiators[index].rule, name))
            return &target->initiators[index];
    return NULL;
}

static const struct config_lun *find_written_lun(const struct mapping_request *request) {
    for (const struct config_initiator *entry = NULL; (entry = next_entry(request, entry));) {
        size_t count;
        const struct config_lun *luns = luns_of_entry(request->target, entry, &count);
        for (size_t index = 0; index < count; index++)
            if (strcmp(luns[index].disk.text, request->disk_name) == 0)
                return &luns[index];
    }
    return NULL;
}

/* ---- How the host is admitted ---- */

static bool has_account(const struct catalog_account *account,
                        const struct catalog_account *asked) {
    return !asked->user ||
           (account->user && account->secret && !account->is_optional &&
            strcmp(account->user, asked->user) == 0 && strcmp(account->secret, asked->secret) == 0);
}

/* An option that was not given contradicts nothing. */
static bool admits_only_as_asked(const struct host_rule *rule, const struct host_rule *asked) {
    return host_rule_covers_networks(asked, rule) && has_account(&rule->account, &asked->account) &&
           has_account(&rule->mutual_account, &asked->mutual_account);
}

static bool admits_as_asked(const struct host_rule *rule, const struct host_rule *asked) {
    return admits_only_as_asked(rule, asked) &&
           (asked->network_count == 0 || host_rule_covers_networks(rule, asked));
}

static bool file_admits_network(const struct mapping_request *request, struct network network) {
    for (const struct config_initiator *entry = NULL; (entry = next_entry(request, entry));)
        if (host_rule_covers_networks(
                &entry->rule, &(struct host_rule){.networks = &network, .network_count = 1}))
            return true;
    return false;
}

/* The disk is served through each of the host's entries, so the options must hold for all. */
static bool file_admits_as_asked(const struct mapping_request *request) {
    const struct host_rule *asked = &request->asked->host->rule;
    for (const struct config_initiator *entry = NULL; (entry = next_entry(request, entry));)
        if (!admits_only_as_asked(&entry->rule, asked))
            return false;
    for (size_t index = 0; index < asked->network_count; index++)
        if (!file_admits_network(request, asked->networks[index]))
            return false;
    return true;
}

static bool drops_access(const struct action *action) {
    return request_text(action, "replace_access") && !json_object_get(action->request, "access");
}

/* Only then may the record go on admitting the host, should the file's entries go. */
static bool file_repeats_access(const struct mapping_request *request) {
    const struct host_rule *recorded = &request->old->host->rule;
    for (const struct config_initiator *entry = NULL; (entry = next_entry(request, entry));)
        if (entry->tags || !is_as_strict_as(&entry->rule, recorded) ||
            !is_as_strict_as(recorded, &entry->rule))
            return false;
    return !request->old->extends_file && admits_as_asked(recorded, &request->asked->host->rule);
}

static bool check_options(const struct mapping_request *request, json_t *options) {
    struct action *action = request->action;
    const char *key;
    json_t *option;
    action->failure_status = ACTION_REFUSED;
    if (request->target->is_subsystem && !request->is_named &&
        strncasecmp(request->key.name, "iqn.", 4) == 0)
        return fail(&action->error, EINVAL,
                    "%s is an NVMe subsystem; give --host the host's NQN, from /etc/nvme/hostnqn",
                    request->key.target);
    json_object_foreach(options, key, option) {
        if (!json_is_object(option))
            continue;
        if (!strstr(key, "dhchap") == request->target->is_subsystem)
            return fail(&action->error, EINVAL, "%s takes secrets as %s", request->key.target,
                        request->target->is_subsystem ? "--dhchap-secret-file"
                                                      : "--chap-user and --chap-secret-file");
        if (!request->target->is_subsystem && json_object_size(option) < 2)
            return fail(&action->error, EINVAL, "give both --%schap-user and --%schap-secret-file",
                        *key == 'm' ? "mutual-" : "", *key == 'm' ? "mutual-" : "");
    }
    action->failure_status = ACTION_FAILED;
    return true;
}

/* Whether --replace-access changes the host's own entry. It keeps what it does not name, so that a
 * new network does not take away the secret. */
static bool updates_own_entry(const struct mapping_request *request) {
    const struct provision *old = request->old;
    return request_text(request->action, "replace_access") && !request->is_named && old &&
           !old->extends_file && old->is_for_subsystem == request->target->is_subsystem;
}

static struct provision *make_asked_record(const struct mapping_request *request) {
    const struct config_target *target = request->target;
    json_t *options = json_object_get(request->action->request, "access");
    if (!check_options(request, options))
        return NULL;
    bool is_update = updates_own_entry(request);
    bool extends_anyone =
        !request->is_named && !options && !is_update && has_entry_for(target, "*");
    json_t *host =
        is_update ? json_copy(json_object_get(request->old->document, "host")) : json_object();
    json_object_update(host, options);
    if (!is_update)
        json_set_text(host, "name", request->key.name);
    return action_make_record(request->action, PROVISION_HOST,
                              json_pack("{sisssbsbsbsos[]s[]}", "version", PROVISION_VERSION,
                                        "target", target->name.text, "is_subsystem",
                                        target->is_subsystem, "extends_file",
                                        request->is_named || extends_anyone, "extends_anyone",
                                        extends_anyone, "host", host, "luns", "freed"));
}

/* A host with an entry of its own is no longer admitted as anyone, and may be using those disks. */
static bool check_nothing_is_lost(const struct mapping_request *request) {
    const struct config_target *target = request->target;
    const struct provision *asked = request->asked;
    if (asked->extends_file || entry_for_anyone(target, asked->host))
        return true;
    for (size_t index = 0; index < target->initiators_count; index++) {
        size_t count;
        const struct config_lun *luns = luns_of_entry(target, &target->initiators[index], &count);
        if (count > 0 && may_admit_as_anyone(&target->initiators[index], asked->host))
            return fail(&request->action->error, EEXIST,
                        "with these networks and secrets, %s would lose the disk '%.80s', which "
                        "the entry for \"*\" gives it; leave them out, or add --replace-access",
                        request->key.name, luns[0].disk.text);
    }
    return true;
}

static bool choose_access(struct mapping_request *request) {
    struct action *action = request->action;
    const struct provision *old = request->old, *asked = request->asked;
    bool fits = old && old->is_for_subsystem == request->target->is_subsystem;
    request->access = asked;
    if (old && !fits && old->lun_count > 0)
        return fail(&action->error, EEXIST,
                    "%s was given disks while %s had another protocol; unmap those first",
                    request->key.name, request->key.target);
    if (request->is_named) {
        if (fits && file_repeats_access(request) && !drops_access(action))
            request->access = old;
        return file_admits_as_asked(request) ||
               fail(&action->error, EEXIST,
                    "the configuration admits %s with other networks or secrets; change them "
                    "there, or leave out those options",
                    request->key.name);
    }
    if (request_text(action, "replace_access"))
        return true;
    if (!fits || (old->extends_file && old->lun_count == 0))
        return check_nothing_is_lost(request);
    request->access = old;
    return (old->extends_file ? old->extends_anyone && asked->extends_anyone
                              : admits_as_asked(&old->host->rule, &asked->host->rule)) ||
           fail(&action->error, EEXIST,
                "%s was admitted with other networks or secrets; repeat those, or add "
                "--replace-access",
                request->key.name);
}

/* ---- The record ---- */

static json_t *list_of(const struct provision *record, const char *key) {
    return record ? json_copy(json_object_get(record->document, key)) : json_array();
}

/* A document that shares its entries with the old one. Secrets that the file has stay out of it. */
static json_t *copy_document(const struct mapping_request *request) {
    json_t *document = json_copy(request->access->document);
    if (request->access->extends_file)
        json_object_set_new(document, "host", json_pack("{ss}", "name", request->access->key.name));
    json_object_set_new(document, "luns", list_of(request->old, "luns"));
    json_object_set_new(document, "freed", list_of(request->old, "freed"));
    return document;
}

static bool add_lun(json_t *document, const struct provision *old,
                    const struct provisioned_lun *lun) {
    json_t *freed = json_object_get(document, "freed");
    for (size_t index = json_array_size(freed); index-- > 0;)
        if (json_integer_value(json_array_get(freed, index)) == lun->number)
            json_array_remove(freed, index);
    size_t position = 0;
    while (old && position < old->lun_count && old->luns[position].number < lun->number)
        position++;
    return json_array_insert_new(json_object_get(document, "luns"), position,
                                 json_pack("{sisssb}", "number", lun->number, "disk", lun->disk,
                                           "read_only", lun->is_read_only)) == 0;
}

/* Takes the document over. */
static bool replace_record(const struct mapping_request *request, json_t *document, bool is_whole) {
    if (!is_whole) {
        json_decref(document);
        return fail_for_memory(&request->action->error);
    }
    struct provision *record = action_make_record(request->action, PROVISION_HOST, document);
    return record && change_record(request->action, &request->key, record);
}

/* ---- Mapping ---- */

static void mark_entry(const struct config_target *target, const struct config_initiator *entry,
                       enum number_use use, struct host_numbers *numbers) {
    size_t count;
    const struct config_lun *luns = luns_of_entry(target, entry, &count);
    for (size_t index = 0; index < count; index++)
        numbers->uses[luns[index].number] = use;
}

/* A host that the file does not name may have devices from being admitted as anyone. */
static void mark_numbers(const struct mapping_request *request, struct host_numbers *numbers) {
    const struct config_target *target = request->target;
    for (size_t index = 0; !request->is_named && index < target->initiators_count; index++)
        if (host_rule_has_name(&target->initiators[index].rule, "*"))
            mark_entry(target, &target->initiators[index], NUMBER_WITHDRAWN, numbers);
    for (size_t index = 0; request->old && index < request->old->lun_count; index++)
        numbers->uses[request->old->luns[index].number] = NUMBER_TAKEN;
    for (const struct config_initiator *entry = NULL; (entry = next_entry(request, entry));)
        mark_entry(target, entry, NUMBER_TAKEN, numbers);
}

static bool settle_number(struct mapping_request *request, uint16_t *number) {
    struct action *action = request->action;
    struct host_numbers *numbers = calloc(1, sizeof *numbers);
    if (!numbers)
        return fail_for_memory(&action->error);
    numbers->least = request->target->is_subsystem;
    numbers->most = request->target->is_subsystem ? NVME_NSID_MAX : SCSI_LUN_MAX;
    numbers->freed = request->old ? json_object_get(request->old->document, "freed") : NULL;
    mark_numbers(request, numbers);
    mark_former_numbers(action->server, &request->key, numbers);
    request->reuses_number = request_text(action, "lun") && numbers->uses[*number] != NUMBER_UNUSED;
    bool is_settled;
    if (request_text(action, "lun"))
        is_settled = numbers->uses[*number] != NUMBER_TAKEN ||
                     fail(&action->error, EEXIST,
                          "%s already has another disk as %s %u; unmap that, or leave out --lun",
                          request->key.name, number_word(request->target), *number);
    else
        is_settled = choose_number(numbers, number) ||
                     fail(&action->error, ENOSPC, "%s has no free number left; use another target",
                          request->key.name);
    free(numbers);
    return is_settled;
}

static bool read_lun(const struct mapping_request *request, struct provisioned_lun *lun) {
    struct action *action = request->action;
    bool is_nvme = request->target->is_subsystem;
    *lun =
        (struct provisioned_lun){0, request_text(action, "read_only") != NULL, request->disk_name};
    if (setting_number16(&(struct setting){.text = request_text(action, "lun"), .key = "--lun"},
                         is_nvme, is_nvme ? NVME_NSID_MAX : SCSI_LUN_MAX, &lun->number,
                         &action->error))
        return true;
    action->failure_status = ACTION_REFUSED;
    return false;
}

/* Sets `exists` if the host has the disk already, and fails unless that is as `lun` asks. */
static bool find_existing_lun(const struct mapping_request *request, struct provisioned_lun *lun,
                              bool *exists) {
    const struct provisioned_lun *mapped = provision_find_lun(request->old, request->disk_name);
    const struct config_lun *written = mapped ? NULL : find_written_lun(request);
    *exists = mapped || written;
    if (!*exists)
        return true;
    uint16_t number = mapped ? mapped->number : written->number;
    bool is_read_only = mapped ? mapped->is_read_only : written->is_read_only;
    if (is_read_only != lun->is_read_only ||
        (request_text(request->action, "lun") && number != lun->number))
        return fail(&request->action->error, EEXIST, "%s has the disk '%.200s' as %s %u, %s; %s",
                    request->key.name, request->disk_name, number_word(request->target), number,
                    is_read_only ? "read-only" : "writable",
                    mapped ? "unmap it first" : "change that in the configuration");
    lun->number = number;
    return true;
}

static void report_warnings(const struct mapping_request *request, uint16_t number,
                            bool has_changed) {
    const struct provision *record =
        provisions_find(request->action->server->generation->provisions, &request->key);
    json_t *warnings = json_array();
    if (request->reuses_number)
        json_array_append_new(
            warnings, json_sprintf("the host has had %s %u before; if it still holds a device for "
                                   "another disk there, its writes will reach this disk",
                                   number_word(request->target), number));
    if (has_changed && record && !request->is_named && !record->extends_file &&
        record->host->rule.network_count == 0 && !record->host->rule.account.user)
        json_array_append_new(warnings,
                              json_string("any machine that gives the host's name gets "
                                          "this disk; to stop that, repeat the command "
                                          "with --replace-access, and --from or a secret"));
    for (size_t index = 0; index < json_array_size(warnings); index++)
        action_print(request->action, "! %s", json_string_value(json_array_get(warnings, index)));
    json_object_set_new(request->action->result, "warnings", warnings);
}

/* The result is the disk's description, with the fields of this one mapping beside the rest. */
static bool report_mapping(const struct mapping_request *request, uint16_t number,
                           bool has_changed) {
    struct action *action = request->action;
    const struct generation *generation = action->server->generation;
    const char *key = request->target->is_subsystem ? "nsid" : "lun";
    action->result = describe_disk_with_mappings(
        generation, generation_find_disk(generation, request->disk_name));
    const json_t *mappings = json_object_get(action->result, "mappings");
    json_t *found = NULL;
    for (size_t index = 0; index < json_array_size(mappings); index++) {
        json_t *mapping = json_array_get(mappings, index);
        const char *host = json_text_at(mapping, "host");
        if (strcasecmp(json_text_at(mapping, "target"), request->key.target) == 0 &&
            json_integer_at(mapping, key) == number &&
            (strcasecmp(host, request->key.name) == 0 || (!found && strcmp(host, "*") == 0)))
            found = mapping;
    }
    json_object_update(action->result, found);
    json_set_text(action->result, "host", request->key.name);
    action_conclude(action, has_changed, "%s has the disk '%.200s' as %s %u of %s",
                    request->key.name, request->disk_name, number_word(request->target), number,
                    request->key.target);
    action_print_urls(action, found);
    report_warnings(request, number, has_changed);
    return true;
}

/* A command that is repeated changes nothing, even if the file has since named its host. */
static bool repeats_recorded_access(const struct mapping_request *request) {
    return request->is_named && request->old && !drops_access(request->action) &&
           admits_as_asked(&request->old->host->rule, &request->asked->host->rule);
}

static bool map(struct mapping_request *request) {
    struct provisioned_lun lun;
    bool exists = false;
    if (!read_lun(request, &lun) || !choose_access(request) ||
        !find_existing_lun(request, &lun, &exists) ||
        (!exists && !settle_number(request, &lun.number)))
        return false;
    json_t *document = copy_document(request);
    bool is_same =
        request->old ? json_equal(document, request->old->document) : request->access->extends_file;
    if (exists && (is_same || repeats_recorded_access(request))) {
        json_decref(document);
        return report_mapping(request, lun.number, false);
    }
    return replace_record(request, document, exists || add_lun(document, request->old, &lun)) &&
           report_mapping(request, lun.number, true);
}

bool disk_map_action(struct action *action) {
    struct mapping_request request;
    if (!open_request(&request, action))
        return false;
    if (!generation_find_disk(action->server->generation, request.disk_name))
        return refuse_unknown_disk(action, request.disk_name);
    if (!request.target)
        return refuse_unknown_target(&request);
    request.asked = make_asked_record(&request);
    bool is_mapped = request.asked && map(&request);
    provision_release(request.asked);
    return is_mapped;
}

/* ---- Unmapping ---- */

/* A forgotten host's record stays, and admits nobody. It keeps the numbers that the host has lost,
 * because the host may come back with its old devices. */
static bool unmap(const struct mapping_request *request, const struct provisioned_lun *lun,
                  bool forgets) {
    const struct provision *old = request->old;
    if (forgets && old->lun_count > (lun != NULL))
        return fail(&request->action->error, EBUSY,
                    "%s has other disks there; unmap those first, or leave out --forget-host",
                    request->key.name);
    json_t *document = copy_document(request);
    bool is_whole =
        !forgets || json_object_update_new(document, json_pack("{sbsbs{ss}}", "extends_file", true,
                                                               "extends_anyone", false, "host",
                                                               "name", old->key.name)) == 0;
    if (lun)
        is_whole =
            is_whole &&
            json_array_remove(json_object_get(document, "luns"), (size_t)(lun - old->luns)) == 0 &&
            json_array_append_new(json_object_get(document, "freed"), json_integer(lun->number)) ==
                0;
    return replace_record(request, document, is_whole);
}

/* It also works where the configuration has lost the disk or the target. */
bool disk_unmap_action(struct action *action) {
    struct mapping_request request;
    if (!open_request(&request, action))
        return false;
    if (!request.target && !request.old)
        return refuse_unknown_target(&request);
    request.access = request.old;
    if (request.target && find_written_lun(&request))
        return fail(&action->error, EEXIST,
                    "the configuration gives the disk '%.200s' to %.230s; remove it there, and use "
                    "'penstock apply'",
                    request.disk_name, request.key.name);
    const struct provisioned_lun *lun =
        request.old ? provision_find_lun(request.old, request.disk_name) : NULL;
    bool forgets = request.old && request_text(action, "forget_host");
    bool has_changed = lun || (forgets && !request.old->extends_file);
    if ((has_changed || (forgets && request.old->lun_count > 0)) && !unmap(&request, lun, forgets))
        return false;
    action->result = json_pack("{ssssss}", "name", request.disk_name, "target", request.key.target,
                               "host", request.key.name);
    return action_conclude(action, has_changed, "%.230s %s the disk '%.200s' at %s%s",
                           request.key.name, lun ? "no longer has" : "does not have",
                           request.disk_name, request.key.target,
                           forgets ? ", and is forgotten" : "");
}
