/* Reads from a target that runs on this machine. */
#include "config/import/nvmet.h"
#include "store/sysfs.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

bool nvmet_running_refuses(struct nvmet *nvmet, const char *subsystem, const char *host) {
    const char *admits_any =
        nvmet_running_value(nvmet, "subsystems", subsystem, "attr_allow_any_host");
    if (!admits_any || strcmp(admits_any, "0") != 0)
        return false;
    return !host || access(import_format(nvmet->import, CONFIGFS "/subsystems/%s/allowed_hosts/%s",
                                         subsystem, host),
                           F_OK) != 0;
}
