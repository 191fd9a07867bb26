/* A disk with `create` that was removed may be added again after its file has gone. Nothing tells a
 * deleted file from one whose file system is not mounted, so the administrator must say which. */
#include "server/admin/apply.h"
#include "server/disks/open.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A disk that has not been looked at by then is added as usual. Opening it creates no file twice.
 */
#define SEARCH_NS (5 * SECOND_NS)

struct sought_file {
    struct disk *disk;
    const char *path;
    struct derived_identity identity;
    _Atomic(enum file_loss) loss;
};

/* A file system may hang, so the worker uses only copies, and may outlive the action. */
struct file_search {
    struct job job;
    struct work_queue work_queue;
    struct arena *arena; /* holds all of this */
    const struct state *state;
    struct sought_file *files;
    size_t count;
    bool is_done, is_abandoned;
};

static void run_search(struct job *job) {
    struct file_search *search = container_of(job, struct file_search, job);
    for (struct sought_file *file = search->files; file < search->files + search->count; file++)
        file->loss = disk_find_loss(search->state, file->path, &file->identity);
}

static void finish_search(struct job *job) {
    struct file_search *search = container_of(job, struct file_search, job);
    search->is_done = true;
    if (search->is_abandoned)
        arena_destroy(search->arena);
}

static bool is_done(const void *search) {
    return ((const struct file_search *)search)->is_done;
}

static bool is_added_with_create(const struct server *server, const struct disk *disk) {
    return disk->desired_state == DISK_UNSTARTED && disk->config->may_create &&
           !generation_find_disk(server->generation, disk->config->name.text);
}

/* NULL without memory. */
static struct file_search *prepare_search(const struct server *server,
                                          const struct generation *next, struct arena *arena) {
    size_t count = 0;
    for (size_t index = 0; index < next->config->disks_count; index++)
        count += is_added_with_create(server, next->disks[index]);
    struct file_search *search = arena_array(arena, 1, sizeof *search);
    struct sought_file *files = arena_array(arena, count, sizeof *files);
    if (!search || !files)
        return NULL;
    *search = (struct file_search){.job = {.run = run_search, .done = finish_search},
                                   .arena = arena,
                                   .state = &server->runtime.state,
                                   .files = files,
                                   .is_done = count == 0};
    work_queue_init(&search->work_queue, server->runtime.workers, 1);
    for (size_t index = 0; search->count < count; index++) {
        struct disk *disk = next->disks[index];
        if (!is_added_with_create(server, disk))
            continue;
        struct sought_file *file = &files[search->count++];
        file->disk = disk;
        file->identity = disk->identity;
        if (!(file->path = arena_format(arena, "%s", disk->config->location)))
            return NULL;
    }
    return search;
}

static bool refuse(struct action *action, const struct config_disk *disk, bool needs_serial) {
    fail(&action->error, EBUSY,
         "the disk '%.60s' has existed, and %.150s is missing; mount or restore it, or remove "
         "create to wait for it. For a new and blank disk, %sadd '--force %.60s'",
         disk->name.text, disk->location,
         needs_serial ? "give it a new serial, so that no host takes it for the old one, and " : "",
         disk->name.text);
    action_print(action, "! %s", action->error.message);
    return false;
}

static bool judge(struct action *action, const struct generation *next,
                  const struct file_search *search, struct remade_disks *remade) {
    remade->count = 0;
    remade->disks = (struct disk **)calloc(search->count + 1, sizeof(void *));
    if (!remade->disks)
        return fail_for_memory(&action->error);
    for (size_t index = 0; index < search->count; index++) {
        struct disk *disk = search->files[index].disk;
        enum file_loss loss = search->files[index].loss;
        if (loss == LOSS_OF_PATH && apply_names_disk(action, next, disk))
            remade->disks[remade->count++] = disk;
        else if (loss != NO_LOSS)
            return refuse(action, disk->config, loss == LOSS_OF_KNOWN_DISK);
    }
    for (size_t index = 0; index < remade->count; index++)
        apply_report(action, "warnings", "the disk '%s' is made again, and is blank",
                     remade->disks[index]->config->name.text);
    return true;
}

bool apply_check_creations(struct action *action, const struct generation *next,
                           struct remade_disks *remade) {
    struct server *server = action->server;
    struct arena *arena = arena_create();
    struct file_search *search = arena ? prepare_search(server, next, arena) : NULL;
    if (search && !search->is_done) {
        job_submit(&search->work_queue, server->runtime.control, &search->job);
        server_await_uninterrupted(server, is_done, search, SEARCH_NS);
    }
    bool is_allowed =
        search ? judge(action, next, search, remade) : fail_for_memory(&action->error);
    if (search && !search->is_done)
        search->is_abandoned = true;
    else if (arena)
        arena_destroy(arena);
    return is_allowed;
}

struct permission {
    const struct state *state;
    const struct remade_disks *remade;
};

/* If a record stays, its disk is offline, and `apply` reports the record with that. */
static void forget_files(void *context) {
    const struct permission *call = context;
    for (size_t index = 0; index < call->remade->count; index++)
        disk_forget_creation(call->state, call->remade->disks[index]->config->location,
                             &(struct error){0});
}

void apply_permit_creations(struct action *action, struct remade_disks *remade) {
    if (remade->count > 0)
        server_run_blocking(action->server, forget_files,
                            &(struct permission){&action->server->runtime.state, remade});
    for (size_t index = 0; index < remade->count; index++)
        disk_forget_faults(remade->disks[index]);
}
