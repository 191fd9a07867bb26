#include "server/provision/actions.h"

#include "server/provision/disks.h"
#include "server/provision/exports.h"
#include "server/provision/hosts.h"
#include "server/provision/show.h"

#include <string.h>

action_function *provision_find_action(const char *command) {
    static const struct {
        const char *command;
        action_function *run;
    } table[] = {
        {"disk create", disk_create_action},     {"disk delete", disk_delete_action},
        {"disk resize", disk_resize_action},     {"disk limit", disk_limit_action},
        {"disk map", disk_map_action},           {"disk unmap", disk_unmap_action},
        {"disk show", disk_show_action},         {"export add", export_add_action},
        {"export remove", export_remove_action}, {"export show", export_show_action},
    };
    for (size_t index = 0; index < array_length(table); index++)
        if (strcmp(command, table[index].command) == 0)
            return table[index].run;
    return NULL;
}
