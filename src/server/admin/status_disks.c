#include "server/admin/status_disks.h"

#include "server/admin/status_counts.h"
#include "store/cluster.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static json_t *describe_gateways(struct cluster *cluster) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    size_t count = cluster ? cluster->operations->gateways(cluster, gateways) : 0;
    json_t *list = json_array();
    for (size_t index = 0; index < count; index++)
        json_array_append_new(list, json_pack("{sisosbsb}", "slot", gateways[index].number, "name",
                                              json_text(gateways[index].name), "serving",
                                              gateways[index].is_serving, "self",
                                              gateways[index].number == cluster->gateway_number));
    return list;
}

void disk_sample_take(struct disk_sample *sample, struct disk *disk) {
    sample->is_removed = disk->desired_state == DISK_REMOVED && sample->silence_ns < STORE_STALL_NS;
    if (sample->is_removed)
        return;
    sample->state = disk->is_online && !disk_has_fault(disk) ? "online" : "offline";
    const char *problem = disk->failure ? disk->failure->message : NULL;
    char silence[64];
    if (!problem && !disk->is_online)
        problem = "it is still being opened";
    if (disk->cluster && !disk->cluster->operations->holds_lease(disk->cluster)) {
        sample->state = "offline";
        problem = "this gateway is cut off from Ceph";
    }
    if (disk->desired_state == DISK_OFFLINE)
        problem = "it was taken offline; 'penstock online' serves it again";
    if (sample->silence_ns >= STORE_STALL_NS) {
        (void)snprintf(silence, sizeof silence, "its store has not answered for %" PRIu64 " s",
                       sample->silence_ns / SECOND_NS);
        sample->state = "stalled";
        problem = silence;
    }
    sample->problem = problem ? strdup(problem) : NULL;
    sample->kind = disk_kind_word(disk);
    sample->identity = disk->identity;
    sample->report = block_disk_describe(disk->block);
    sample->gateways = disk->config->kind == DISK_RBD ? describe_gateways(disk->cluster) : NULL;
    sample->allocated_bytes = disk->is_online ? disk->allocated_bytes : -1;
}

static void add_counts(json_t *disk, const struct block_counts *counts) {
    const struct block_traffic *traffic = &counts->traffic;
    json_set_count(disk, "commands", traffic->reads + traffic->writes + traffic->other_commands);
    json_set_count(disk, "reads", traffic->reads);
    json_set_count(disk, "writes", traffic->writes);
    json_set_count(disk, "read_bytes", traffic->read_bytes);
    json_set_count(disk, "written_bytes", traffic->written_bytes);
    json_set_count(disk, "errors", traffic->errors);
    json_set_count(disk, "aborts", traffic->aborts);
    json_set_count(disk, "limited_ns", counts->limited_ns);
    status_add_latencies(disk, counts->latency_ns, counts->latencies);
    status_add_transfer_latencies(disk, &counts->read_latencies, &counts->write_latencies);
}

static void add_block_report(json_t *disk, const struct block_disk_report *report,
                             const struct config_disk *config) {
    static const char *const cache_words[] = {[WRITE_CACHE_AFTER_FLUSH] = "after-flush",
                                              [WRITE_CACHE_ON] = "on",
                                              [WRITE_CACHE_OFF] = "off"};
    json_set_count(disk, "size_bytes", report->size_bytes);
    json_set_count(disk, "block_bytes", report->block_bytes);
    json_object_set_new(disk, "read_only", json_boolean(report->is_read_only));
    json_set_text(disk, "write_cache",
                  config->kind == DISK_PASSTHROUGH ? NULL : cache_words[report->write_cache]);
    if (config->kind == DISK_RBD && config->subsystem)
        json_object_set_new(disk, "owner", json_boolean(report->is_owned_here));
    json_t *groups = json_array();
    for (size_t index = 0; index < report->port_group_count; index++) {
        const struct port_group_options *group = &report->port_groups[index];
        json_array_append_new(groups, json_pack("{sisssb}", "id", group->id, "state",
                                                choice_word(access_state_choices, group->state),
                                                "preferred", group->preferred));
    }
    json_object_set_new(disk, "port_groups", groups);
    json_object_set_new(disk, "store_failures",
                        json_pack("{sIsI}", "io", (json_int_t)report->io_failures, "no_space",
                                  (json_int_t)report->space_failures));
    json_set_count(disk, "stalls", report->stalls);
}

json_t *disk_sample_describe(struct disk_sample *sample, const struct config_disk *config) {
    json_t *entry = json_object();
    json_set_text(entry, "name", config->name.text);
    json_set_text(entry, "kind", sample->kind);
    json_set_text(entry, "path", config->kind == DISK_RBD ? config->rbd.text : config->location);
    json_set_text(entry, "state", sample->state);
    json_set_text(entry, "problem", sample->problem);
    identity_add_to_json(entry, config, &sample->identity);
    if (sample->gateways)
        json_object_set_new(entry, "gateways", sample->gateways);
    if (sample->report)
        add_block_report(entry, sample->report, config);
    json_object_set_new(entry, "allocated_bytes",
                        sample->allocated_bytes >= 0 ? json_integer(sample->allocated_bytes)
                                                     : json_null());
    add_counts(entry, &sample->counts);
    free(sample->problem);
    free(sample->report);
    return entry;
}
