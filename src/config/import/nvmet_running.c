/* Reads from a target that runs on this machine. */
#include "config/import/nvmet.h"
#include "store/sysfs.h"

#include <stdlib.h>
#include <string.h>

#define CONFIGFS "/sys/kernel/config/nvmet"

const char *nvmet_running_value(struct nvmet *nvmet, const char *list, const char *nqn,
                                const char *attribute) {
    if (strchr(nqn, '/'))
        return NULL;
    char *line =
        sysfs_read_line(import_format(nvmet->import, CONFIGFS "/%s/%s/%s", list, nqn, attribute));
    char *value = line ? trim_blanks(import_format(nvmet->import, "%s", line)) : NULL;
    free(line);
    return value;
}
