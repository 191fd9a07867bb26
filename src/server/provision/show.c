#include "server/provision/show.h"

#include "block/observe.h"
#include "config/names.h"
#include "server/generation/urls.h"
#include "server/provision/change.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The description of one disk, found by the block layer's object for it. */
struct shown_disk {
    const struct block_disk *block;
    json_t *mappings;
    bool is_read_only;
};

struct disk_listing {
    struct shown_disk *disks; /* in order of address */
    size_t count;
    struct ifaddrs *interfaces;
};

static int compare_blocks(const void *a, const void *b) {
    return compare64((uintptr_t)((const struct shown_disk *)a)->block,
                     (uintptr_t)((const struct shown_disk *)b)->block);
}

static json_t *describe_disk(struct disk *disk) {
    const struct config_disk *config = disk->config;
    json_t *entry =
        json_pack("{sososssbsb}", "name", json_text(config->name.text), "path",
                  json_text(config->kind == DISK_RBD ? config->rbd.text : config->location),
                  "state", disk->is_online && !disk_has_fault(disk) ? "online" : "offline",
                  "provisioned", config->is_provisioned, "read_only", config->options.read_only);
    struct block_disk_report *report = block_disk_describe(disk->block);
    if (report) {
        json_set_count(entry, "size_bytes", report->size_bytes);
        json_set_count(entry, "block_bytes", report->block_bytes);
        free(report);
    }
    identity_add_to_json(entry, config, &disk->identity);
    json_set_count(entry, "max_iops", config->options.limits.iops);
    json_set_count(entry, "max_mib_per_s", config->options.limits.mib_per_s);
    json_object_set_new(entry, "mappings", json_array());
    return entry;
}

static bool has_text(const json_t *list, const char *text) {
    for (size_t index = 0; index < json_array_size(list); index++)
        if (strcmp(json_string_value(json_array_get(list, index)), text) == 0)
            return true;
    return false;
}

/* The protocols by which a host of that name can come. SRP has no authentication. */
static unsigned protocols_of(const char *host, const struct host_rule *rule) {
    if (is_srp_host_name(host))
        return PROTOCOL_SRP | USES_OF_NVME;
    bool may_be_srp = strcmp(host, "*") == 0 && !rule->account.user;
    return may_be_srp ? ~0U : ~(unsigned)PROTOCOL_SRP;
}

static void add_urls(json_t *urls, const struct disk_listing *listing,
                     const struct catalog_target *target, const struct host_rule *rule,
                     const char *host, uint16_t number) {
    for (size_t index = 0; index < target->portal_count; index++) {
        const struct catalog_portal *portal = &target->portals[index];
        if (!host_rule_has_portal(rule, portal))
            continue;
        struct address address = reachable_address(portal->address, listing->interfaces, NULL);
        for (unsigned left = portal->protocols & protocols_of(host, rule); left; left &= left - 1) {
            struct url_text url = disk_url(left & -left, &address, target, number);
            if (!has_text(urls, url.text))
                json_array_append_new(urls, json_string(url.text));
        }
    }
}

/* Several rules may name one host, for different networks or portals. */
static json_t *find_or_add_mapping(const struct shown_disk *disk,
                                   const struct catalog_target *target, const char *host,
                                   const struct disk_mapping *lun) {
    json_t *mappings = disk->mappings;
    const char *number_key = target->settings ? "nsid" : "lun";
    for (size_t index = json_array_size(mappings); index-- > 0;) {
        json_t *mapping = json_array_get(mappings, index);
        if (strcasecmp(json_text_at(mapping, "host"), host) == 0 &&
            strcmp(json_text_at(mapping, "target"), target->name) == 0 &&
            json_integer_at(mapping, number_key) == lun->number)
            return mapping;
    }
    json_t *mapping =
        json_pack("{sssssisbs[]}", "target", target->name, "host", host, number_key, lun->number,
                  "read_only", lun->read_only || disk->is_read_only, "urls");
    return json_array_append_new(mappings, mapping) == 0 ? mapping : NULL;
}

static void add_rule(const struct disk_listing *listing, const struct catalog_target *target,
                     const struct host_rule *rule) {
    for (size_t index = 0; index < rule->map.count; index++) {
        const struct disk_mapping *lun = &rule->map.entries[index];
        const struct shown_disk *disk =
            bsearch(&(struct shown_disk){.block = lun->disk}, listing->disks, listing->count,
                    sizeof *disk, compare_blocks);
        for (size_t name = 0; disk && name < rule->name_count; name++) {
            json_t *mapping = find_or_add_mapping(disk, target, rule->names[name], lun);
            add_urls(json_object_get(mapping, "urls"), listing, target, rule, rule->names[name],
                     lun->number);
        }
    }
}

/* A list of descriptions, or NULL without memory. */
static json_t *describe_disks(const struct catalog *catalog, struct disk *const *disks,
                              size_t count) {
    struct disk_listing listing = {calloc(count + 1, sizeof *listing.disks), count, NULL};
    json_t *list = listing.disks ? json_array() : NULL;
    for (size_t index = 0; list && index < count; index++) {
        json_t *entry = describe_disk(disks[index]);
        bool is_added = json_array_append_new(list, entry) == 0;
        listing.disks[index] = (struct shown_disk){
            disks[index]->block, is_added ? json_object_get(entry, "mappings") : NULL,
            disks[index]->config->options.read_only};
    }
    if (list) {
        qsort(listing.disks, count, sizeof *listing.disks, compare_blocks);
        (void)getifaddrs(&listing.interfaces);
        for (size_t target = 0; target < catalog->target_count; target++)
            for (size_t rule = 0; rule < catalog->targets[target].rule_count; rule++)
                add_rule(&listing, &catalog->targets[target],
                         &catalog->targets[target].rules[rule]);
        freeifaddrs(listing.interfaces);
    }
    free(listing.disks);
    return list;
}

json_t *describe_disk_with_mappings(const struct generation *generation, struct disk *disk) {
    json_t *list = describe_disks(&generation->catalog, &disk, 1);
    json_t *entry = json_incref(json_array_get(list, 0));
    json_decref(list);
    return entry;
}

void action_print_urls(struct action *action, const json_t *object) {
    const json_t *urls = json_object_get(object, "urls");
    for (size_t index = 0; index < json_array_size(urls); index++)
        json_array_append(action->lines, json_array_get(urls, index));
}

bool refuse_unknown_disk(struct action *action, const char *name) {
    return fail(&action->error, ENOENT,
                "there is no disk '%.200s'; 'penstock disk show' lists them", name);
}

static void print_disk(struct action *action, const json_t *disk) {
    const char *path = json_text_at(disk, "path"), *naa = json_text_at(disk, "naa");
    action_print(action, "%s: %s, %s%s%s%s%s", json_text_at(disk, "name"),
                 size_text((uint64_t)json_integer_at(disk, "size_bytes")).text,
                 json_text_at(disk, "state"), *path ? ", " : "", path, *naa ? ", naa." : "", naa);
    const json_t *mappings = json_object_get(disk, "mappings");
    for (size_t index = 0; index < json_array_size(mappings); index++) {
        const json_t *mapping = json_array_get(mappings, index);
        const char *key = json_object_get(mapping, "nsid") ? "nsid" : "lun";
        action_print(action, "  %s %lld of %s for %s%s", key, json_integer_at(mapping, key),
                     json_text_at(mapping, "target"), json_text_at(mapping, "host"),
                     json_is_true(json_object_get(mapping, "read_only")) ? ", read-only" : "");
    }
}

bool disk_show_action(struct action *action) {
    const struct generation *generation = action->server->generation;
    const char *name = request_text(action, "name");
    struct disk *disk = name ? generation_find_disk(generation, name) : NULL;
    if (name && !disk)
        return refuse_unknown_disk(action, name);
    json_t *list = disk ? describe_disks(&generation->catalog, &disk, 1)
                        : describe_disks(&generation->catalog, generation->disks,
                                         generation->config->disks_count);
    for (size_t index = 0; index < json_array_size(list); index++)
        print_disk(action, json_array_get(list, index));
    action->result = disk ? json_incref(json_array_get(list, 0)) : json_pack("{sO}", "disks", list);
    json_decref(list);
    return action->result || fail_for_memory(&action->error);
}
