/* Validates a list of LUNs, of a target or of one initiator, and sorts it by number. */
#include "config/validate/parts.h"

#include <stdlib.h>

static int compare_luns(const void *a, const void *b) {
    const struct config_lun *first = a, *second = b;
    if (first->number != second->number)
        return first->number - second->number;
    return (int)first->place.line - (int)second->place.line;
}

bool validate_luns(struct validation *validation, struct config_lun *luns, size_t count) {
    struct error *error = validation->error;
    bool is_sorted = true;
    for (size_t index = 0; index < count; index++) {
        struct config_lun *lun = &luns[index];
        if (!setting_number16(&lun->lun, 0, SCSI_LUN_MAX, &lun->number, error) ||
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
