/* Validates a list of LUNs or namespaces, for all hosts or for one, and sorts it by number. */
#include "config/validate/parts.h"

#include <stdlib.h>

static int compare_luns(const void *a, const void *b) {
    const struct config_lun *first = a, *second = b;
    if (first->number != second->number)
        return first->number - second->number;
    return (int)first->place.line - (int)second->place.line;
}

static bool read_luns(struct validation *validation, struct config_lun *luns, size_t count,
                      uint16_t least_number, uint16_t most_number) {
    struct error *error = validation->error;
    bool is_sorted = true;
    for (size_t index = 0; index < count; index++) {
        struct config_lun *lun = &luns[index];
        if (!setting_number16(&lun->lun, least_number, most_number, &lun->number, error) ||
            !setting_flag(&lun->read_only, &lun->is_read_only, error))
            return false;
        const struct config_disk *disk = config_find_disk(
            validation->config, lun->disk.text, index ? luns[index - 1].disk_index + 1 : 0);
        if (!disk)
            return setting_refuse(&lun->disk, "the name of an entry under 'disks'", error);
        lun->disk_index = (size_t)(disk - validation->config->disks);
        is_sorted &= index == 0 || luns[index - 1].number < lun->number;
    }
    if (is_sorted)
        return true;
    qsort(luns, count, sizeof *luns, compare_luns);
    for (size_t index = 1; index < count; index++)
        if (luns[index].number == luns[index - 1].number)
            return fail_as_duplicate(error, &luns[index].lun, &luns[index - 1].lun);
    return true;
}

/* Linux uses only the first namespace that it finds with a disk's identifiers. That always hides
 * one of two in a list, but a host need not connect to both of two subsystems. */
static bool check_namespace(struct validation *validation, const struct config_target *subsystem,
                            const struct config_lun *namespace, struct setting_set *disks) {
    struct config_disk *disk = &validation->config->disks[namespace->disk_index];
    if (disk->kind == DISK_PASSTHROUGH)
        return fail_at(validation->error, &namespace->disk.place,
                       "the pass-through disk '%.80s' takes only SCSI commands, so it cannot be a "
                       "namespace; serve it as a LUN, or give its block device as 'path'",
                       disk->name.text);
    const struct setting *earlier = setting_set_find(disks, &namespace->disk);
    if (earlier)
        return fail_at(validation->error, &namespace->disk.place,
                       "the disk '%.80s' is both namespace %u%s and namespace %u, and Linux would "
                       "hide one; remove one",
                       disk->name.text, container_of(earlier, struct config_lun, disk)->number,
                       place_text(&earlier->place).text, namespace->number);
    if (!disk->subsystem)
        disk->subsystem = subsystem;
    else if (disk->subsystem != subsystem)
        warn_at(&namespace->disk.place,
                "the disk '%.80s' is also in the subsystem %s; a Linux host that connects to both "
                "sees it only through the first",
                disk->name.text, disk->subsystem->name.text);
    return setting_set_add(disks, &namespace->disk, validation->error);
}

bool validate_luns(struct validation *validation, const struct config_target *target,
                   struct config_lun *luns, size_t count) {
    if (!target->is_subsystem)
        return read_luns(validation, luns, count, 0, SCSI_LUN_MAX);
    struct setting_set disks = {.compare = compare_settings};
    bool valid =
        within_limit(validation, luns, count, NVME_NAMESPACES_MAX, "namespaces in one list") &&
        read_luns(validation, luns, count, 1, NVME_NSID_MAX);
    for (size_t index = 0; valid && index < count; index++)
        valid = check_namespace(validation, target, &luns[index], &disks);
    setting_set_clear(&disks);
    return valid;
}
