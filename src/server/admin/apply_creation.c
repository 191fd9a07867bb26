/* A disk with `create` that was removed may be added again after its file has gone. Nothing tells a
 * deleted file from one whose file system is not mounted, so the administrator must say which. */
#include "server/admin/apply.h"
#include "server/disks/open.h"

#include <errno.h>
#include <stdlib.h>

/* For a worker, which looks at the state directory and at the disks' paths. */
struct creation_call {
    struct action *action;
    const struct generation *next;
    struct remade_disks *remade;
    bool is_refused;
};

static void refuse(struct creation_call *call, const struct config_disk *disk, bool needs_serial) {
    call->is_refused = true;
    fail(&call->action->error, EBUSY,
         "the disk '%.60s' has existed, and %.150s is missing; mount or restore it, or remove "
         "create to wait for it. For a new and blank disk, %sadd '--force %.60s'",
         disk->name.text, disk->location,
         needs_serial ? "give it a new serial, so that no host takes it for the old one, and " : "",
         disk->name.text);
}

/* Keeps only the disks that are to be made again. */
static void sift(void *context) {
    struct creation_call *call = context;
    const struct state *state = &call->action->server->runtime.state;
    struct remade_disks *remade = call->remade;
    size_t added_count = remade->count;
    remade->count = 0;
    for (size_t index = 0; !call->is_refused && index < added_count; index++) {
        struct disk *disk = remade->disks[index];
        enum file_loss loss = disk_find_loss(state, disk->config, &disk->identity);
        if (loss == LOSS_OF_PATH && apply_names_disk(call->action, call->next, disk))
            remade->disks[remade->count++] = disk;
        else if (loss != NO_LOSS)
            refuse(call, disk->config, loss == LOSS_OF_KNOWN_DISK);
    }
}

bool apply_check_creations(struct action *action, const struct generation *next,
                           struct remade_disks *remade) {
    remade->disks = (struct disk **)calloc(next->config->disks_count + 1, sizeof(void *));
    if (!remade->disks)
        return fail_for_memory(&action->error);
    for (size_t index = 0; index < next->config->disks_count; index++) {
        struct disk *disk = next->disks[index];
        if (disk->desired_state == DISK_UNSTARTED && disk->config->may_create &&
            !generation_find_disk(action->server->generation, disk->config->name.text))
            remade->disks[remade->count++] = disk;
    }
    struct creation_call call = {action, next, remade, false};
    if (remade->count > 0)
        server_run_blocking(action->server, sift, &call);
    if (call.is_refused) {
        action_print(action, "! %s", action->error.message);
        return false;
    }
    for (size_t index = 0; index < remade->count; index++)
        apply_report(action, "warnings", "the disk '%s' is made again, and is blank",
                     remade->disks[index]->config->name.text);
    return true;
}

/* If a record stays, its disk is offline, and `apply` reports the record with that. */
static void forget_files(void *context) {
    const struct creation_call *call = context;
    for (size_t index = 0; index < call->remade->count; index++)
        disk_forget_creation(&call->action->server->runtime.state,
                             call->remade->disks[index]->config->location, &(struct error){0});
}

void apply_permit_creations(struct action *action, struct remade_disks *remade) {
    if (remade->count > 0)
        server_run_blocking(action->server, forget_files,
                            &(struct creation_call){.action = action, .remade = remade});
    for (size_t index = 0; index < remade->count; index++)
        disk_forget_faults(remade->disks[index]);
}
