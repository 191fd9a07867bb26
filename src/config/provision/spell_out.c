/* A host's merged LUNs are kept in a compact form, because each command merges them again. This
 * gives them the form that they would have in a file. */
#include "config/provision/merge.h"

static bool spell_out_entry(struct config *config, struct config_initiator *entry) {
    struct config_lun *luns = arena_array(config->arena, entry->all_lun_count, sizeof *luns);
    if (!luns)
        return false;
    for (size_t index = 0; index < entry->all_lun_count; index++) {
        const struct host_lun *lun = &entry->all_luns[index];
        luns[index] =
            (struct config_lun){.lun.text = arena_format(config->arena, "%u", lun->number),
                                .disk.text = config->disks[lun->disk_index].name.text,
                                .read_only.text = lun->is_read_only ? "true" : NULL,
                                .number = lun->number,
                                .disk_index = lun->disk_index,
                                .is_read_only = lun->is_read_only};
        if (!luns[index].lun.text)
            return false;
    }
    entry->luns = luns;
    entry->luns_count = entry->all_lun_count;
    return true;
}

static bool spell_out_targets(struct config *config, struct config_target *targets, size_t count) {
    for (size_t target = 0; target < count; target++) {
        for (size_t index = 0; index < targets[target].initiators_count; index++) {
            struct config_initiator *entry = &targets[target].initiators[index];
            if (entry->all_luns && !entry->luns && !spell_out_entry(config, entry))
                return false;
        }
    }
    return true;
}

bool config_spell_out_luns(struct config *merged) {
    return spell_out_targets(merged, merged->targets, merged->targets_count) &&
           spell_out_targets(merged, merged->subsystems, merged->subsystems_count);
}
