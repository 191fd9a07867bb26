#include "server/provision/disks.h"

#include "base/random.h"
#include "server/provision/change.h"
#include "server/provision/files.h"
#include "server/provision/show.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SERIAL_BYTES = 16, SECTOR_BYTES = 512 };

static bool is_idle(const void *disk) {
    return disk_is_idle(disk);
}

static bool await_disk(struct action *action, const struct disk *disk) {
    return server_await(action->server, is_idle, disk, PROVISION_TIMEOUT_NS) ||
           fail(&action->error, ETIMEDOUT,
                "the disk '%s' has not answered; repeat the command once it does",
                disk->config->name.text);
}

static bool check_online(struct action *action, struct disk *disk) {
    if (disk->is_online && !disk_has_fault(disk))
        return true;
    return fail(&action->error, EIO, "the disk '%s' is offline: %.400s", disk->config->name.text,
                disk->desired_state == DISK_OFFLINE ? "'penstock online' serves it again"
                : disk->failure                     ? disk->failure->message
                                                    : "it is slow to open");
}

static bool refuse_disk_of_file(struct action *action, const struct config_disk *disk) {
    return fail(&action->error, EEXIST,
                "the disk '%.200s' belongs to the configuration, which commands never edit; %s",
                disk->name.text,
                disk->place.file ? "change it there, and use 'penstock apply'"
                                 : "change the server's command line");
}

/* Both are NULL if no disk has the name. It fails for a disk that commands may not change. */
static bool find_own_disk(struct action *action, const char *name, struct disk **disk,
                          const struct provision **record) {
    *disk = generation_find_disk(action->server->generation, name);
    if (!action_find_record(action, &(struct provision_key){PROVISION_DISK, name, ""}, record))
        return false;
    return !*disk || (*disk)->config->is_provisioned ||
           refuse_disk_of_file(action, (*disk)->config);
}

static bool find_existing_disk(struct action *action, struct disk **disk,
                               const struct provision **record) {
    const char *name = json_text_at(action->request, "name");
    return find_own_disk(action, name, disk, record) &&
           (*disk || refuse_unknown_disk(action, name));
}

static bool check_not_mapped(struct action *action, const char *name) {
    const struct provisions *provisions = action->server->generation->provisions;
    for (size_t index = 0; index < provisions->counts[PROVISION_HOST]; index++) {
        const struct provision *host = provisions->lists[PROVISION_HOST][index];
        if (provision_find_lun(host, name))
            return fail(
                &action->error, EBUSY,
                "a disk named '%.200s' is mapped to %s at %s; use 'penstock disk unmap' first",
                name, host->key.name, host->key.target);
    }
    return true;
}

/* The size stays 0 if the request has none. */
static bool read_size(struct action *action, const struct config_disk *disk, uint64_t *size_bytes) {
    struct setting size = {.text = request_text(action, "size"), .key = "--size"};
    uint32_t block_bytes = max32(disk->options.block_bytes, SECTOR_BYTES);
    if (setting_size(&size, size_bytes, &action->error) &&
        (*size_bytes % block_bytes == 0 ||
         setting_refuse(&size, "a multiple of the block size, with a unit as in 100M or 1G",
                        &action->error)))
        return true;
    action->failure_status = ACTION_REFUSED;
    return false;
}

/* ---- Creating ---- */

static struct provision *make_record(struct action *action, const json_t *settings,
                                     const char *staged_path, uint64_t size_bytes) {
    uint8_t serial[SERIAL_BYTES];
    random_secret(serial, sizeof serial);
    json_t *disk = json_deep_copy(settings);
    json_object_del(disk, "cloned_from");
    json_set_text(disk, "serial", hexadecimal_text(serial, sizeof serial).text);
    return action_make_record(action, PROVISION_DISK,
                              json_pack("{sisosIsO*ss*}", "version", PROVISION_VERSION, "disk",
                                        disk, "created_bytes", (json_int_t)size_bytes,
                                        "cloned_from", json_object_get(settings, "cloned_from"),
                                        "staged_path", staged_path));
}

/* The option that contradicts the disk, or NULL. One that was not given contradicts nothing. */
static const char *contradiction(const struct provision *record, const struct provision *wanted) {
    const struct config_disk *has = record->disk, *asked = wanted->disk;
    const json_t *source = json_object_get(wanted->document, "cloned_from");
    const struct {
        const char *what;
        bool is_given, is_same;
    } checks[] = {
        {"--path", true, strcmp(has->normalized_location, asked->normalized_location) == 0},
        {"source", source, json_equal(source, json_object_get(record->document, "cloned_from"))},
        {"--block-size", asked->block_size.text,
         max32(has->options.block_bytes, SECTOR_BYTES) == asked->options.block_bytes},
        {"--physical-block-size", asked->physical_block_size.text,
         has->options.physical_block_bytes == asked->options.physical_block_bytes},
        {"--direct", asked->direct.text, has->direct_io == asked->direct_io},
        {"--read-only", true, has->options.read_only == asked->options.read_only},
        {"--max-iops", asked->max_iops.text,
         has->options.limits.iops == asked->options.limits.iops},
        {"--max-mib-per-s", asked->max_mib_per_s.text,
         has->options.limits.mib_per_s == asked->options.limits.mib_per_s},
    };
    for (size_t index = 0; index < array_length(checks); index++)
        if (checks[index].is_given && !checks[index].is_same)
            return checks[index].what;
    return NULL;
}

static bool check_path_is_free(struct action *action, const struct config_disk *wanted) {
    const struct config *config = action->server->generation->config;
    for (size_t index = 0; index < config->disks_count; index++) {
        const struct config_disk *disk = &config->disks[index];
        if (disk->location && strcmp(disk->normalized_location, wanted->normalized_location) == 0)
            return fail(&action->error, EEXIST, "%.200s is the disk '%.200s'; give another --path",
                        wanted->location, disk->name.text);
    }
    return true;
}

/* Connections are refused once two thirds of the descriptors are in use, so disks stop before that.
 * The kernel gives out the lowest free descriptor. */
static bool check_descriptors(struct action *action) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    int fd = fcntl(action->server->runtime.state.lock_fd, F_DUPFD_CLOEXEC, 0);
    if (fd >= 0)
        close(fd);
    return (fd >= 0 && (rlim_t)fd < limit.rlim_cur / 5 * 3) ||
           fail(&action->error, EMFILE,
                "three fifths of the server's %ju descriptors are in use, and hosts need the rest; "
                "raise the limit (ulimit -n, LimitNOFILE), and restart the server",
                (uintmax_t)limit.rlim_cur);
}

/* A disk that has been resized since still counts as the one that this size created. */
static bool check_record(struct action *action, const struct provision *wanted, uint64_t size_bytes,
                         bool *exists) {
    const char *name = wanted->key.name;
    const struct provision *record;
    struct disk *disk;
    if (!find_own_disk(action, name, &disk, &record))
        return false;
    *exists = disk != NULL;
    if (!disk)
        return check_path_is_free(action, wanted->disk) && check_not_mapped(action, name) &&
               check_descriptors(action);
    const char *difference = contradiction(record, wanted);
    if (!difference && size_bytes && size_bytes != disk->size_bytes &&
        size_bytes != (uint64_t)json_integer_at(record->document, "created_bytes"))
        difference = "--size";
    if (difference)
        return fail(&action->error, EEXIST,
                    "the disk '%s' exists, and its %s differs; see 'penstock disk show', or choose "
                    "another name",
                    name, difference);
    if (disk->desired_state != DISK_OFFLINE && !check_online(action, disk))
        return false;
    action->result = describe_disk_with_mappings(action->server->generation, disk);
    return action_conclude(action, false, "the disk '%s' exists", name);
}

bool provision_check_disk(struct action *action, const json_t *settings, bool *exists) {
    struct provision *wanted = make_record(action, settings, NULL, 0);
    bool is_allowed = wanted && check_record(action, wanted, 0, exists);
    provision_release(wanted);
    return is_allowed;
}

static bool open_on_trial(struct action *action, struct disk *disk, uint64_t size_bytes) {
    disk->is_on_trial = true;
    if (request_text(action, "raw"))
        disk_accept(disk);
    else
        disk_set_desired_state(disk, DISK_SERVED);
    if (!await_disk(action, disk))
        return false;
    if (!disk->is_online && !disk->failure)
        return fail_for_memory(&action->error);
    if (!disk->is_online)
        return fail(&action->error, EIO, "%.440s%s", disk->failure->message,
                    disk->failure->code == ENOEXEC ? ", or add --raw to serve it as it is" : "");
    return disk->size_bytes >= size_bytes ||
           fail(&action->error, ENOSPC, "%.200s has only %s; lower or leave out --size",
                disk->config->location, size_text(disk->size_bytes).text);
}

static void undo_creation(struct record_change *change, struct disk *disk, bool removes_file) {
    struct action quiet = {.server = change->action->server};
    disk_set_desired_state(disk, DISK_REMOVED);
    if (change->action->error.code != ETIMEDOUT && await_disk(&quiet, disk)) {
        provision_remove_file(&quiet, disk->config, removes_file ? FILE_IS_REMOVED : FILE_STAYS,
                              NULL);
        provision_forget_disk(quiet.server, &disk->identity);
    }
    change_abandon(change);
}

/* A disk is recorded only once it has opened, unless the record must cover the renaming of its
 * file. */
static bool serve_new_disk(struct action *action, struct provision *record, uint64_t size_bytes) {
    struct record_change change;
    if (!change_prepare(&change, action, &record->key, record))
        return false;
    struct disk *disk = generation_find_disk(change.next, change.key.name);
    bool is_staged = disk->config->staged_path != NULL, is_new_file = false;
    bool is_ready = is_staged ? change_store(&change)
                              : provision_make_file(action, disk->config, size_bytes, &is_new_file);
    if (!is_ready || !open_on_trial(action, disk, size_bytes) ||
        (!is_staged && !change_store(&change))) {
        if (is_ready && is_staged)
            change_undo_store(&change);
        undo_creation(&change, disk, is_new_file || (is_ready && is_staged));
        return false;
    }
    disk->is_on_trial = false;
    change_switch(&change);
    action->result = describe_disk_with_mappings(action->server->generation, disk);
    return action_conclude(action, true, "the disk '%s' was created: %s at %s",
                           disk->config->name.text, size_text(disk->size_bytes).text,
                           disk->config->location);
}

bool provision_add_disk(struct action *action, const json_t *settings, const char *staged_path) {
    struct provision *record = make_record(action, settings, staged_path, 0);
    return record && serve_new_disk(action, record, 0);
}

bool disk_create_action(struct action *action) {
    const json_t *settings = json_object_get(action->request, "settings");
    struct provision *wanted = make_record(action, settings, NULL, 0);
    uint64_t size_bytes = 0;
    bool exists = false;
    bool is_allowed = wanted && read_size(action, wanted->disk, &size_bytes) &&
                      check_record(action, wanted, size_bytes, &exists);
    provision_release(wanted);
    if (!is_allowed || exists)
        return is_allowed;
    struct provision *record = make_record(action, settings, NULL, size_bytes);
    return record && serve_new_disk(action, record, size_bytes);
}

/* ---- Resizing and limiting ---- */

static bool grow(struct action *action, struct disk *disk, uint64_t size_bytes) {
    bool is_only_measured = disk->is_block_device || disk->config->options.read_only;
    disk_grow(disk, is_only_measured ? 0 : size_bytes);
    if (!await_disk(action, disk) || !check_online(action, disk))
        return false;
    if (disk->size_bytes >= size_bytes)
        return true;
    if (is_only_measured || !disk->failure)
        return fail(&action->error, ENOSPC, "%.200s has only %s; grow it first",
                    disk->config->location, size_text(disk->size_bytes).text);
    /* The disk is as it was, so the failure is the command's alone. */
    action->error = *disk->failure;
    free(disk->failure);
    disk->failure = NULL;
    return false;
}

/* The file's own size is the record of this. A device may have been grown by more than was asked.
 */
bool disk_resize_action(struct action *action) {
    const struct provision *record;
    struct disk *disk;
    uint64_t size_bytes = 0;
    if (!find_existing_disk(action, &disk, &record) ||
        !read_size(action, disk->config, &size_bytes) || !check_online(action, disk))
        return false;
    const char *name = disk->config->name.text;
    uint64_t old_bytes = disk->size_bytes;
    if (size_bytes < old_bytes && !disk->is_block_device)
        return fail(&action->error, EINVAL,
                    "the disk '%s' has %s, and is never shrunk, because that would lose data", name,
                    size_text(old_bytes).text);
    if (size_bytes > old_bytes &&
        (!disk_check_unpinned(disk, &action->error) || !grow(action, disk, size_bytes)))
        return false;
    action->result = describe_disk_with_mappings(action->server->generation, disk);
    return action_conclude(action, disk->size_bytes > old_bytes, "the disk '%s' has %s", name,
                           size_text(disk->size_bytes).text);
}

bool disk_limit_action(struct action *action) {
    json_t *limits = json_object_get(action->request, "settings");
    const struct provision *old;
    struct disk *disk;
    if (!limits) {
        action->failure_status = ACTION_REFUSED;
        return fail(&action->error, EINVAL, "give --max-iops, --max-mib-per-s or both");
    }
    if (!find_existing_disk(action, &disk, &old))
        return false;
    json_t *document = json_deep_copy(old->document);
    json_object_update(json_object_get(document, "disk"), limits);
    struct provision *record = action_make_record(action, PROVISION_DISK, document);
    if (!record)
        return false;
    struct disk_limits had = old->disk->options.limits, has = record->disk->options.limits;
    bool has_changed = had.iops != has.iops || had.mib_per_s != has.mib_per_s;
    if (!has_changed)
        provision_release(record);
    else if (!change_record(action, &record->key, record))
        return false;
    action->result = describe_disk_with_mappings(action->server->generation, disk);
    return action_conclude(action, has_changed,
                           "the disk '%s' has max_iops %u and max_mib_per_s %u",
                           disk->config->name.text, has.iops, has.mib_per_s);
}

/* ---- Deleting ---- */

/* The file goes before the record, so that after a crash the command can be repeated. */
static bool close_and_remove(struct record_change *change, struct disk *disk, bool removes_file,
                             bool *is_file_removed) {
    struct action *action = change->action;
    if (!provision_remove_file(action, disk->config,
                               removes_file ? FILE_COULD_BE_REMOVED : FILE_STAYS, NULL))
        return false;
    bool keeps_writes = disk->is_online && !disk_has_fault(disk) && !removes_file;
    disk_set_desired_state(disk, DISK_REMOVED);
    if (!await_disk(action, disk))
        return false;
    if (keeps_writes && disk->flush_code != 0 && disk->flush_code != EMEDIUMTYPE)
        return fail(&action->error, disk->flush_code,
                    "the disk '%s' was not flushed: %s; its file may lack writes, so check its "
                    "device, and then repeat the command",
                    disk->config->name.text, flush_failure_text(disk->flush_code));
    enum disk_file_removal removal =
        disk_awaits_acceptance(disk) ? FILE_MUST_BE_MISSING : FILE_IS_REMOVED;
    return provision_remove_file(action, disk->config, removes_file ? removal : FILE_STAYS,
                                 is_file_removed) &&
           change_store(change);
}

static bool check_host_records(struct action *action) {
    const char *damage = provisions_damage(action->server->generation->provisions,
                                           action->server->runtime.state.directory,
                                           &(struct provision_key){.kind = PROVISION_HOST});
    return !damage || fail(&action->error, EIO, "the disk may be mapped, and %s", damage);
}

static bool delete_disk(struct action *action, struct disk *disk, const struct provision *record,
                        bool *is_file_removed) {
    struct record_change change;
    if (!check_not_mapped(action, record->key.name) || !check_host_records(action) ||
        !disk_check_unpinned(disk, &action->error) ||
        !change_prepare(&change, action, &record->key, NULL))
        return false;
    enum disk_desired_state earlier_state = disk->desired_state;
    if (!close_and_remove(&change, disk, request_text(action, "remove_file") != NULL,
                          is_file_removed)) {
        disk_set_desired_state(disk, earlier_state);
        change_abandon(&change);
        return false;
    }
    disk_forget_faults(disk);
    provision_forget_disk(action->server, &disk->identity);
    change_switch(&change);
    return true;
}

bool disk_delete_action(struct action *action) {
    const char *name = json_text_at(action->request, "name");
    const struct provision *record;
    struct disk *disk;
    if (!find_own_disk(action, name, &disk, &record))
        return false;
    bool exists = disk != NULL, is_file_removed = false;
    if (exists && !delete_disk(action, disk, record, &is_file_removed))
        return false;
    action->result = json_pack("{sssb}", "name", name, "file_removed", is_file_removed);
    return action_conclude(action, exists, "the disk '%.200s' %s", name,
                           !exists           ? "does not exist"
                           : is_file_removed ? "was deleted, with its file"
                           : request_text(action, "remove_file")
                               ? "was deleted, but no file was at its path; if the file has moved "
                                 "or is not mounted, remove it yourself"
                               : "was deleted, but not its file");
}
