/* Gives each host that has mapped disks entries of its own in its target.
 *
 * A host that the file names gets a copy of each entry that names it, so that it keeps that entry's
 * networks, secrets and LUNs. One that was mapped under "*" gets a copy of each entry for "*". Any
 * other is admitted by the entry in its record, if that has one. */
#include "config/provision/merge_parts.h"
#include "config/validate/parts.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>

enum { MERGED_LUNS_MAX = 1 << 22 };

struct mapped_host {
    const struct provision *record;
    struct host_lun *luns; /* those of the record whose disks exist */
    size_t lun_count;
    bool has_entry;
};

struct target_merge {
    struct config_merge *all;
    const struct config_target *written;
    struct config_target *target;
    struct mapped_host *hosts; /* in order of name */
    size_t host_count;
};

struct config_target *config_find_target(const struct config *config, const char *name) {
    for (size_t index = 0; index < config->targets_count; index++)
        if (strcasecmp(config->targets[index].name.text, name) == 0)
            return &config->targets[index];
    for (size_t index = 0; index < config->subsystems_count; index++)
        if (strcasecmp(config->subsystems[index].name.text, name) == 0)
            return &config->subsystems[index];
    return NULL;
}

static bool share_an_address(const struct host_rule *a, const struct host_rule *b) {
    for (size_t first = 0; first < a->network_count; first++)
        for (size_t second = 0; second < b->network_count; second++)
            if (network_contains(&a->networks[first], &b->networks[second].base) ||
                network_contains(&b->networks[second], &a->networks[first].base))
                return true;
    return a->network_count == 0 || b->network_count == 0;
}

bool may_admit_as_anyone(const struct config_initiator *entry, const struct config_initiator *own) {
    return host_rule_has_name(&entry->rule, "*") && share_an_address(&entry->rule, &own->rule);
}

/* Entries are tried in turn, so only the first can decide for all of the host's addresses. */
const struct config_initiator *entry_for_anyone(const struct config_target *target,
                                                const struct config_initiator *own) {
    for (size_t index = 0; index < target->initiators_count; index++) {
        const struct config_initiator *entry = &target->initiators[index];
        if (!may_admit_as_anyone(entry, own))
            continue;
        bool is_open = !entry->tags && !entry->rule.account.user;
        return is_open && host_rule_covers_networks(&entry->rule, &own->rule) ? entry : NULL;
    }
    return NULL;
}

static bool demands_secret(const struct host_rule *rule) {
    return rule->account.user && !rule->account.is_optional;
}

bool is_as_strict_as(const struct host_rule *rule, const struct host_rule *other) {
    return host_rule_covers_networks(other, rule) &&
           (demands_secret(rule) || !demands_secret(other));
}

/* ---- A host's LUNs ---- */

static bool check_disk(struct target_merge *merge, struct config_disk *disk) {
    const struct config_target *target = merge->written;
    struct validation validation = {.config = merge->all->config, .error = merge->all->error};
    if (target->is_subsystem && disk->kind == DISK_PASSTHROUGH)
        return fail_at(validation.error, &disk->place,
                       "the pass-through disk '%.80s' takes only SCSI commands, so it cannot be "
                       "mapped in the subsystem %s",
                       disk->name.text, target->name.text);
    if (target->is_subsystem && !disk->subsystem)
        disk->subsystem = target;
    return disk->kind != DISK_RBD || validate_gateway_ports(&validation, target, &disk->place);
}

static bool find_disks(struct target_merge *merge, struct mapped_host *host) {
    struct config *config = merge->all->config;
    const struct provision *record = host->record;
    size_t disk_index = 0;
    host->luns = merge_copy(merge->all, NULL, 0, record->lun_count, sizeof *host->luns);
    for (size_t index = 0; host->luns && index < record->lun_count; index++) {
        const struct provisioned_lun *lun = &record->luns[index];
        const struct config_disk *disk = config_find_disk(config, lun->disk, disk_index + 1);
        if (!disk) {
            if (!merge_note_problem(
                    merge->all,
                    json_sprintf("the disk '%s' is mapped to %s at %s, but does not exist; put it "
                                 "back, or use 'penstock disk unmap'",
                                 lun->disk, record->key.name, record->key.target)))
                return false;
            continue;
        }
        disk_index = (size_t)(disk - config->disks);
        if (!check_disk(merge, &config->disks[disk_index]))
            return false;
        host->luns[host->lun_count++] =
            (struct host_lun){lun->number, lun->is_read_only, (uint32_t)disk_index};
    }
    return host->luns != NULL;
}

static bool refuse_lun(struct target_merge *merge, const struct mapped_host *host,
                       const struct config_lun *written, const struct host_lun *mapped) {
    return fail_at(merge->all->error, &written->place,
                   "'penstock disk map' gave %s the disk '%.80s' as number %u%s, which this entry "
                   "contradicts; change it, or unmap that disk",
                   host->record->key.name, merge->all->config->disks[mapped->disk_index].name.text,
                   mapped->number, mapped->is_read_only ? ", read-only" : "");
}

/* Linux would hide one of two namespaces that are the same disk. */
static bool check_namespaces(struct target_merge *merge, const struct mapped_host *host,
                             const struct config_lun *written, size_t written_count) {
    for (const struct config_lun *lun = written; lun < written + written_count; lun++)
        for (size_t index = 0; index < host->lun_count; index++)
            if (host->luns[index].disk_index == lun->disk_index &&
                host->luns[index].number != lun->number)
                return refuse_lun(merge, host, lun, &host->luns[index]);
    return true;
}

static bool join_luns(struct target_merge *merge, const struct mapped_host *host,
                      const struct config_lun *written, size_t written_count,
                      struct config_initiator *entry) {
    struct host_lun *all =
        merge_copy(merge->all, NULL, 0, written_count + host->lun_count, sizeof *all);
    size_t count = 0, next = 0;
    if (!all)
        return false;
    for (size_t index = 0; index < written_count; index++) {
        const struct config_lun *lun = &written[index];
        while (next < host->lun_count && host->luns[next].number < lun->number)
            all[count++] = host->luns[next++];
        if (next < host->lun_count && host->luns[next].number == lun->number) {
            const struct host_lun *mapped = &host->luns[next++];
            if (mapped->disk_index != lun->disk_index || mapped->is_read_only != lun->is_read_only)
                return refuse_lun(merge, host, lun, mapped);
        }
        all[count++] = (struct host_lun){lun->number, lun->is_read_only, (uint32_t)lun->disk_index};
    }
    while (next < host->lun_count)
        all[count++] = host->luns[next++];
    entry->all_luns = all;
    entry->all_lun_count = count;
    return true;
}

static bool check_lun_counts(struct target_merge *merge, const struct config_initiator *entry) {
    if (merge->target->is_subsystem && entry->all_lun_count > NVME_NAMESPACES_MAX)
        return fail(merge->all->error, EINVAL,
                    "%s would have more than %d namespaces in one subsystem, which is the limit; "
                    "use another subsystem",
                    entry->name.text, NVME_NAMESPACES_MAX);
    merge->all->lun_count += entry->all_lun_count;
    return merge->all->lun_count <= MERGED_LUNS_MAX ||
           fail(merge->all->error, EINVAL,
                "the hosts that have mapped disks would see more than %d LUNs together, which is "
                "the limit; give them fewer in the configuration file",
                MERGED_LUNS_MAX);
}

/* ---- Entries ---- */

static struct config_initiator *append_entry(struct target_merge *merge,
                                             const struct config_initiator *model) {
    struct config_target *target = merge->target;
    if (target->initiators_count == CONFIG_INITIATORS_MAX) {
        fail(
            merge->all->error, EINVAL,
            "%s would have more than %d hosts, which is the limit; remove some with 'penstock disk "
            "unmap --forget-host'",
            target->name.text, CONFIG_INITIATORS_MAX);
        return NULL;
    }
    target->initiators = arena_resize(merge->all->config->arena, target->initiators,
                                      (target->initiators_count + 1) * sizeof *model);
    if (!target->initiators) {
        fail_for_memory(merge->all->error);
        return NULL;
    }
    return memcpy(&target->initiators[target->initiators_count++], model, sizeof *model);
}

/* `access` says how the host is admitted. It also gets the LUNs of `inherited`, unless that is
 * NULL. */
static bool add_host_entry(struct target_merge *merge, struct mapped_host *host,
                           const struct config_initiator *access,
                           const struct config_initiator *inherited) {
    struct config_initiator *entry = append_entry(merge, access);
    if (!entry)
        return false;
    host->has_entry = true;
    entry->name = host->record->host->name;
    entry->names = NULL;
    entry->names_count = 0;
    entry->rule.names = host->record->host->rule.names;
    entry->rule.name_count = 1;
    entry->luns = NULL;
    entry->luns_count = 0;
    size_t count = 0;
    const struct config_lun *luns =
        inherited ? luns_of_entry(merge->written, inherited, &count) : NULL;
    return join_luns(merge, host, luns, count, entry) && check_lun_counts(merge, entry) &&
           (!merge->target->is_subsystem || !luns || check_namespaces(merge, host, luns, count));
}

static int compare_host_name(const void *name, const void *host) {
    return strcasecmp(name, ((const struct mapped_host *)host)->record->key.name);
}

/* The file may replace the networks and secret that guard a host's disks, but not drop them. */
static bool check_admission(struct target_merge *merge, const struct provision *record,
                            const struct config_initiator *written) {
    return record->extends_file || record->lun_count == 0 ||
           is_as_strict_as(&written->rule, &record->host->rule) ||
           fail_at(merge->all->error, &written->place,
                   "this entry admits %s more freely than 'penstock disk map' did; give it a "
                   "secret and 'from' as that had, or first map with --replace-access",
                   record->key.name);
}

/* Gives the hosts of a written entry that have records their copies, and keeps it for the others.
 */
static bool split_entry(struct target_merge *merge, const struct config_initiator *written) {
    size_t count = written->rule.name_count, kept_count = 0;
    const struct setting *names = written->name.text ? &written->name : written->names;
    struct setting *kept = merge_copy(merge->all, NULL, 0, count, sizeof *kept);
    const char **kept_texts = (const char **)merge_copy(merge->all, NULL, 0, count, sizeof(char *));
    if (!kept || !kept_texts)
        return false;
    for (size_t index = 0; index < count; index++) {
        struct mapped_host *host = bsearch(names[index].text, merge->hosts, merge->host_count,
                                           sizeof *host, compare_host_name);
        if (host && !(check_admission(merge, host->record, written) &&
                      add_host_entry(merge, host, written, written)))
            return false;
        if (host)
            continue;
        kept_texts[kept_count] = names[index].text;
        kept[kept_count++] = names[index];
    }
    struct config_initiator *rest = kept_count ? append_entry(merge, written) : NULL;
    if (rest && kept_count < count) {
        rest->names = kept;
        rest->rule.names = kept_texts;
        rest->names_count = rest->rule.name_count = kept_count;
    }
    return rest || kept_count == 0;
}

static bool note_unserved_host(struct config_merge *merge, const struct provision *record,
                               const char *reason) {
    return record->lun_count == 0 ||
           merge_note_problem(merge,
                              json_sprintf("disks are mapped to %s at %s, %s; put that back, "
                                           "or use 'penstock disk unmap'",
                                           record->key.name, record->key.target, reason));
}

static bool add_unnamed_host(struct target_merge *merge, struct mapped_host *host) {
    const struct config_target *written = merge->written;
    const struct provision *record = host->record;
    if (!record->extends_file)
        return add_host_entry(merge, host, record->host, entry_for_anyone(written, record->host));
    for (size_t index = 0; record->extends_anyone && index < written->initiators_count; index++) {
        const struct config_initiator *entry = &written->initiators[index];
        if (host_rule_has_name(&entry->rule, "*") && !add_host_entry(merge, host, entry, entry))
            return false;
    }
    return host->has_entry ||
           note_unserved_host(merge->all, record, "where the configuration no longer admits it");
}

static bool merge_target(struct config_merge *all, struct provision *const *records, size_t count) {
    struct target_merge merge = {
        .all = all,
        .written = config_find_target(all->config->base, records[0]->key.target),
        .target = config_find_target(all->config, records[0]->key.target),
        .hosts = arena_array(all->config->arena, count, sizeof *merge.hosts)};
    if (!merge.hosts)
        return fail_for_memory(all->error);
    for (size_t index = 0; index < count; index++) {
        const struct provision *record = records[index];
        if (!merge.written || merge.written->is_subsystem != record->is_for_subsystem) {
            if (!note_unserved_host(all, record, "which the configuration lacks"))
                return false;
        } else if (record->lun_count > 0 || !record->extends_file) {
            merge.hosts[merge.host_count].record = record;
            if (!find_disks(&merge, &merge.hosts[merge.host_count++]))
                return false;
        }
    }
    if (merge.host_count == 0)
        return true;
    merge.target->initiators = NULL;
    merge.target->initiators_count = 0;
    for (size_t index = 0; index < merge.written->initiators_count; index++)
        if (!split_entry(&merge, &merge.written->initiators[index]))
            return false;
    for (size_t index = 0; index < merge.host_count; index++)
        if (!merge.hosts[index].has_entry && !add_unnamed_host(&merge, &merge.hosts[index]))
            return false;
    return true;
}

static bool copy_targets(struct config_merge *merge, struct config_target **targets, size_t count) {
    return count == 0 || (*targets = merge_copy(merge, *targets, count, 0, sizeof **targets));
}

bool merge_hosts(struct config_merge *merge) {
    struct config *config = merge->config;
    struct provision *const *records = merge->provisions->lists[PROVISION_HOST];
    size_t count = merge->provisions->counts[PROVISION_HOST];
    if (!copy_targets(merge, &config->targets, config->targets_count) ||
        !copy_targets(merge, &config->subsystems, config->subsystems_count))
        return false;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && strcasecmp(records[end]->key.target, records[first]->key.target) == 0)
            end++;
        if (!merge_target(merge, records + first, end - first))
            return false;
    }
    return true;
}
