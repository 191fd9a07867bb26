#include "server/provision/files.h"

#include "base/path.h"
#include "server/disks/open.h"
#include "server/instance/exports.h"
#include "server/provision/change.h"
#include "store/backing.h"
#include "store/claim.h"
#include "store/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* It is freed by whichever comes last: its end, or the command's wait for it. */
struct file_job {
    bool (*run)(struct file_job *job);
    struct server *server;
    const struct config_disk *disk; /* with a reference to its owner, or NULL */
    char path[PATH_MAX];
    uint64_t size_bytes;
    enum disk_file_removal removal;
    json_t *closed_disks; /* the path of each by its name, or NULL; the job owns it */

    bool has_succeeded, is_new, is_removed;
    struct error error;
    int removed_fd;

    struct job job;
    struct work_queue work_queue;
    bool is_done;
    atomic_bool is_abandoned;
};

/* ---- On a worker ---- */

static bool set_size(struct file_job *job, int flags) {
    int fd = path_open_resolved(job->path, O_WRONLY | O_CLOEXEC | flags, flags ? 0600 : 0);
    if (fd < 0)
        return backing_fail_to_create(job->path, &job->error);
    job->is_new = flags != 0;
    bool is_made = (ftruncate(fd, (off_t)job->size_bytes) == 0 && fsync(fd) == 0) ||
                   fail_errno(&job->error, "cannot give %.300s a size of %s", job->path,
                              size_text(job->size_bytes).text);
    close(fd);
    is_made = is_made && sync_parent_directory(job->path, &job->error);
    if (!is_made && job->is_new)
        unlink(job->path);
    return is_made;
}

static bool is_same_store(const struct stat *a, const struct stat *b) {
    if (S_ISBLK(a->st_mode) && S_ISBLK(b->st_mode))
        return a->st_rdev == b->st_rdev;
    return is_same_file(a, b);
}

/* An open disk's lock keeps its file from being served under another name. A closed one has none.
 */
static bool check_closed_disks(struct file_job *job, const struct stat *found) {
    const char *name;
    json_t *path;
    struct stat other;
    json_object_foreach(job->closed_disks, name, path) {
        if (stat(json_string_value(path), &other) == 0 && is_same_store(found, &other))
            return fail(&job->error, EEXIST, "%.200s is the disk '%.200s'; give another --path",
                        job->disk->location, name);
    }
    return true;
}

/* A device is measured when it is opened. A file is empty if a crash came just after it was made.
 */
static bool make_file(struct file_job *job) {
    struct stat found;
    if (!disk_resolve_path(job->disk, job->path, &job->error))
        return false;
    if (stat(job->path, &found) != 0) {
        if (errno != ENOENT || is_device_path(job->path))
            return true;
        if (job->size_bytes == 0)
            return fail(&job->error, ENOENT, "%.300s does not exist; add --size to make it",
                        job->path);
        return set_size(job, O_CREAT | O_EXCL);
    }
    if (!check_closed_disks(job, &found))
        return false;
    if (!S_ISREG(found.st_mode) || job->size_bytes == 0 ||
        (uint64_t)found.st_size == job->size_bytes)
        return true;
    if (found.st_size == 0)
        return set_size(job, 0);
    return fail(&job->error, EEXIST,
                "%.300s exists, and has %jd bytes; leave out --size to serve it as it is",
                job->path, (intmax_t)found.st_size);
}

/* The descriptor stays open, because freeing a large file's blocks can take long. */
static bool unlink_unless_used(struct file_job *job, const struct stat *found) {
    job->removed_fd = path_open_resolved(job->path, O_RDWR | O_CLOEXEC, 0);
    bool is_read_only = job->removed_fd < 0;
    if (is_read_only)
        job->removed_fd = path_open_resolved(job->path, O_RDONLY | O_CLOEXEC, 0);
    if (job->removed_fd < 0)
        return fail_errno(&job->error, "cannot open %.300s", job->path);
    if (!claim_take(job->removed_fd, job->path, found, is_read_only, &job->error))
        return false;
    job->is_removed =
        !job->is_abandoned &&
        (unlink(job->path) == 0 || fail_errno(&job->error, "cannot remove %s", job->path));
    claim_release(found);
    return job->is_removed && sync_parent_directory(job->path, &job->error);
}

/* Until a clone's file has been renamed, whatever is at the disk's path belongs to someone else. */
static bool remove_file(struct file_job *job) {
    struct config_disk disk = *job->disk;
    struct stat found;
    if (disk.staged_path && lstat(disk.staged_path, &found) == 0)
        disk.location = disk.staged_path;
    const char *path = disk.location;
    if (lstat(path, &found) != 0)
        return errno == ENOENT || fail_errno(&job->error, "cannot reach %.300s", path);
    if (!S_ISREG(found.st_mode))
        return fail(&job->error, EINVAL,
                    "%.300s is %s, which is never removed; leave out --remove-file", path,
                    S_ISLNK(found.st_mode) ? "a symbolic link" : "not a regular file");
    if (job->removal == FILE_MUST_BE_MISSING)
        return fail(&job->error, EMEDIUMTYPE,
                    "%.300s may not be the file that the disk had, as 'penstock status' explains; "
                    "leave out --remove-file",
                    path);
    return job->removal == FILE_COULD_BE_REMOVED ||
           (disk_resolve_path(&disk, job->path, &job->error) && unlink_unless_used(job, &found));
}

static bool check_directory(struct file_job *job) {
    return exports_check_directory(job->path, &job->error);
}

static void run_job(struct job *base) {
    struct file_job *job = container_of(base, struct file_job, job);
    job->has_succeeded = job->run(job);
}

static void close_removed_file(struct job *base) {
    struct file_job *job = container_of(base, struct file_job, job);
    close(job->removed_fd);
    job->removed_fd = -1;
}

/* ---- On the main thread ---- */

static void release_job(struct file_job *job) {
    job->is_abandoned = true;
    if (!job->is_done)
        return;
    if (job->disk)
        config_destroy(job->disk->owner);
    job->disk = NULL;
    json_decref(job->closed_disks);
    job->closed_disks = NULL;
    if (job->removed_fd < 0) {
        job->server->file_job_count--;
        free(job);
        return;
    }
    job->job.run = close_removed_file;
    job_submit(&job->work_queue, job->server->runtime.control, &job->job);
}

static void finish_job(struct job *base) {
    struct file_job *job = container_of(base, struct file_job, job);
    job->is_done = true;
    if (job->is_abandoned)
        release_job(job);
}

static bool is_done(const void *job) {
    return ((const struct file_job *)job)->is_done;
}

/* Runs a copy of `wanted`, whose `is_new` and `is_removed` it then sets. */
static bool run_file_job(struct action *action, struct file_job *wanted, const char *path) {
    struct server *server = action->server;
    struct file_job *job = malloc(sizeof *job);
    if (!job) {
        json_decref(wanted->closed_disks);
        return fail_for_memory(&action->error);
    }
    *job = *wanted;
    job->server = server;
    job->removed_fd = -1;
    job->job = (struct job){.run = run_job, .done = finish_job};
    text_copy(job->path, sizeof job->path, path);
    if (job->disk)
        config_retain(job->disk->owner);
    server->file_job_count++;
    work_queue_init(&job->work_queue, server->runtime.workers, 1);
    job_submit(&job->work_queue, server->runtime.control, &job->job);

    bool has_succeeded = false;
    if (!server_await(server, is_done, job, PROVISION_TIMEOUT_NS))
        fail(&action->error, ETIMEDOUT,
             "the file system of %.300s has not answered; repeat the command once it does", path);
    else if (!(has_succeeded = job->has_succeeded))
        action->error = job->error;
    wanted->is_new = has_succeeded && job->is_new;
    wanted->is_removed = has_succeeded && job->is_removed;
    release_job(job);
    return has_succeeded;
}

/* Unchecked strings, because a path need not be UTF-8. */
static json_t *list_closed_disks(const struct generation *generation) {
    json_t *paths = json_object();
    for (size_t index = 0; index < generation->config->disks_count; index++) {
        const struct config_disk *disk = &generation->config->disks[index];
        if (disk->location && !generation->disks[index]->is_online)
            json_object_set_new_nocheck(paths, disk->name.text,
                                        json_string_nocheck(disk->location));
    }
    return paths;
}

bool provision_make_file(struct action *action, const struct config_disk *disk, uint64_t size_bytes,
                         bool *is_new) {
    struct file_job job = {.run = make_file,
                           .disk = disk,
                           .size_bytes = size_bytes,
                           .closed_disks = list_closed_disks(action->server->generation)};
    bool is_made = run_file_job(action, &job, disk->location);
    *is_new = job.is_new;
    return is_made;
}

bool provision_remove_file(struct action *action, const struct config_disk *disk,
                           enum disk_file_removal removal, bool *is_removed) {
    struct file_job job = {.run = remove_file, .disk = disk, .removal = removal};
    bool has_succeeded = removal == FILE_STAYS || run_file_job(action, &job, disk->location);
    if (is_removed)
        *is_removed = job.is_removed;
    return has_succeeded;
}

bool provision_check_directory(struct action *action, const char *path) {
    return run_file_job(action, &(struct file_job){.run = check_directory}, path);
}

struct forgotten_disk {
    const struct state *state;
    const struct derived_identity *identity;
};

static void forget_on_worker(void *context) {
    const struct forgotten_disk *disk = context;
    disk_forget_identity(disk->state, disk->identity);
}

void provision_forget_disk(struct server *server, const struct derived_identity *identity) {
    server_run_blocking(server, forget_on_worker,
                        &(struct forgotten_disk){&server->runtime.state, identity});
}
