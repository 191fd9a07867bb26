#include "server/disks/open.h"

#include "base/log.h"
#include "store/file.h"
#include "store/ram.h"
#include "store/rbd.h"
#include "store/sg_device.h"
#include "store/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void disks_make_state_directories(const struct runtime *runtime) {
    struct error error;
    if (!make_private_directory(state_path(&runtime->state, "reservations").text, &error) ||
        !make_private_directory(state_path(&runtime->state, "created").text, &error))
        log_warning("%s", error.message);
}

static struct state_path reservations_path(const struct state *state, const uint8_t *naa) {
    return state_path(state, "reservations/%s", naa_text(naa).text);
}

void disk_forget_identity(const struct state *state, const struct derived_identity *identity) {
    struct state_path reservations = reservations_path(state, identity->naa);
    state_file_discard(reservations.text);
    medium_forget(state, identity);
}

struct block_disk *disk_create_block(const struct runtime *runtime,
                                     const struct config_disk *config,
                                     const struct derived_identity *identity, struct error *error) {
    struct block_disk_options options = config->options;
    options.origin = identify_origin(config, runtime->state.server_id);
    if (!identity_comes_from_store(config)) {
        options.serial = identity->serial;
        memcpy(options.naa, identity->naa, sizeof options.naa);
    }
    struct state_path reservations = reservations_path(&runtime->state, options.naa);
    if (config->kind != DISK_RAM && config->kind != DISK_RBD)
        options.reservation_path = reservations.text;
    options.keeps_every_reservation = runtime->may_fail_over && options.reservation_path;
    if (runtime->may_fail_over && config->kind == DISK_FILE && !config->write_cache.text)
        options.write_cache = WRITE_CACHE_OFF;
    return block_disk_create(runtime->block, &options, error);
}

static struct state_path creation_record(const struct state *state, const char *path) {
    uint8_t digest[DIGEST_BYTES];
    derive_digest(digest, "created", NULL, path);
    return state_path(state, "created/%s", hexadecimal_text(digest, DIGEST_BYTES / 2).text);
}

bool disk_record_creation(const struct state *state, const char *path, struct error *error) {
    struct state_path record = creation_record(state, path);
    return access(record.text, F_OK) == 0 ||
           state_file_replace(record.text, path, strlen(path), error);
}

bool disk_forget_creation(const struct state *state, const char *path, struct error *error) {
    return state_file_remove(creation_record(state, path).text, error);
}

/* It follows open_or_create. The disk's path is looked at last, because its file system may hang.
 */
enum file_loss disk_find_loss(const struct state *state, const char *path,
                              const struct derived_identity *identity) {
    struct medium_record known;
    bool is_damaged = !medium_load(state, identity, &known, &(struct error){0});
    bool is_known = is_damaged || known.size_bytes > 0;
    bool may_create = access(creation_record(state, path).text, F_OK) != 0 &&
                      (!is_known || known.path_digest == medium_path_digest(path));
    if (may_create || access(path, F_OK) == 0 || errno != ENOENT)
        return NO_LOSS;
    return is_known ? LOSS_OF_KNOWN_DISK : LOSS_OF_PATH;
}

/* Opens a disk that has `create`. Its file is created only once, and a record in created/ says that
 * it was. Removing that record asks for a blank disk, but only if `was_here`: the disk was last
 * served with `create` from this same path. */
static struct store *open_or_create(const struct state *state, struct file_store_options *options,
                                    bool was_here, struct error *error) {
    struct state_path record = creation_record(state, options->path);
    options->may_create = access(record.text, F_OK) != 0 && errno == ENOENT;
    if (options->may_create && access(options->path, F_OK) != 0) {
        if (options->known_bytes && !was_here) {
            fail(error, EMEDIUMTYPE,
                 "%.200s is missing, and would be blank, though hosts have had this disk",
                 options->path);
            return NULL;
        }
        options->known_bytes = 0;
    }
    struct store *store = file_store_open(options, error);
    if (!store && !options->may_create && error->code == ENOENT)
        fail(error, ENOENT,
             "%s is missing, and is not created twice; mount or restore it or, for a new and blank "
             "disk, remove %s",
             options->path, record.text);
    if (!store || !options->may_create || disk_record_creation(state, options->path, error))
        return store;
    store->operations->close(store);
    return NULL;
}

/* A file that is older than the records in media/ may have been served without one. */
static enum file_history history_of(const struct state *state, const char *path) {
    struct statx file;
    if (!state->records_since_s || statx(AT_FDCWD, path, 0, STATX_BTIME, &file) != 0)
        return FILE_NEVER_SERVED;
    if (file.stx_mask & STATX_BTIME && file.stx_btime.tv_sec > state->records_since_s)
        return FILE_NEVER_SERVED;
    return FILE_PERHAPS_SERVED;
}

static struct store *open_file(const struct runtime *runtime, const struct config_disk *config,
                               const char *location, const struct medium_record *known,
                               bool accepts, struct error *error) {
    enum file_history history = known->size_bytes || config->staged_path
                                    ? FILE_SERVED
                                    : history_of(&runtime->state, config->location);
    uint32_t block_bytes =
        config->options.block_bytes ? config->options.block_bytes : known->block_bytes;
    struct file_store_options options = {
        .path = config->location,
        .location = location,
        .history = accepts && history == FILE_NEVER_SERVED ? FILE_SERVED : history,
        .read_only = config->options.read_only,
        .direct = config->direct_io,
        .never_shares = config->never_shares,
        .least_bytes = config->size_bytes,
        .is_capped = config->capacity.text != NULL,
        .block_bytes = block_bytes,
        .known_bytes = accepts ? 0 : medium_least_bytes(known, config),
        .shard_count = reactors_count(runtime->reactors),
        .io = runtime->io,
        .workers = runtime->workers};
    if (config->may_create)
        return open_or_create(&runtime->state, &options,
                              known->path_digest == medium_path_digest(config->location), error);
    struct store *store = file_store_open(&options, error);
    /* The usual advice would have a blank file served in its place. */
    if (!store && error->code == ENOENT && known->size_bytes && !is_device_path(config->location))
        fail(error, ENOENT,
             "cannot open the disk %s: %s; hosts have had it, so mount or restore it",
             config->location, errno_text(ENOENT));
    return store;
}

static struct store *open_image(const struct runtime *runtime, const struct config_disk *config,
                                struct error *error) {
    struct hexadecimal_text id = hexadecimal_text(runtime->state.server_id, SERVER_ID_BYTES);
    struct rbd_store_options options = {.image = config->rbd.text,
                                        .ceph_config = config->ceph_config.text,
                                        .ceph_user = config->ceph_user.text,
                                        .gateway_id = id.text,
                                        .read_only = config->options.read_only,
                                        .shard_count = reactors_count(runtime->reactors),
                                        .workers = runtime->workers};
    return rbd_store_open(&options, error);
}

/* Refuses a symbolic link that an NFS client could have written. For a link in /dev, the exports'
 * paths are compared as they are spelt and not resolved, so that a hung export cannot keep a device
 * from opening. */
static bool may_follow(const void *context, const char *link, struct error *error) {
    const struct config *config = context;
    char room[PATH_MAX];
    for (size_t index = 0; index < config->exports_count; index++) {
        const struct export_description *export = &config->exports[index].nfs;
        if (!export_has_writer(export))
            continue;
        const char *top = path_below("/dev", link) ? export->path : realpath(export->path, room);
        if (top && !export_check_link(export, top, link, error))
            return false;
    }
    return true;
}

bool disk_resolve_path(const struct config_disk *config, char location[PATH_MAX],
                       struct error *error) {
    return path_resolve(config->location, may_follow, config->owner, location, error);
}

/* The disk's record is written before its file gets its name, so a crash cannot leave a file that
 * belongs to no disk. Once hosts have had the disk, a missing file is a fault like any other. */
static bool finish_staged_file(const struct config_disk *config, struct error *error) {
    struct stat found;
    if (lstat(config->staged_path, &found) != 0)
        return true;
    if (lstat(config->location, &found) == 0)
        return fail(error, EEXIST, "%.200s has appeared since the copy began; move it away",
                    config->location);
    /* NFS and some FUSE file systems lack the flag, and have only the check above. */
    if (renameat2(AT_FDCWD, config->staged_path, AT_FDCWD, config->location, RENAME_NOREPLACE) !=
            0 &&
        (errno != EINVAL || rename(config->staged_path, config->location) != 0))
        return fail_errno(error, "cannot rename %.200s", config->staged_path);
    return sync_parent_directory(config->location, error);
}

/* An NFS client must not be able to turn a disk's path to a file outside its export. */
static struct store *open_path(const struct runtime *runtime, const struct config_disk *config,
                               const struct medium_record *known, bool accepts,
                               struct error *error) {
    char room[PATH_MAX], *location = config->owner->exports_count ? room : NULL;
    if (location && !disk_resolve_path(config, location, error))
        return NULL;
    if (config->staged_path && !known->size_bytes && !finish_staged_file(config, error))
        return NULL;
    if (config->kind == DISK_PASSTHROUGH)
        return sg_device_open(location ? location : config->location, error);
    if (!accepts && !medium_check_not_replaced(known, config, error))
        return NULL;
    return open_file(runtime, config, location, known, accepts, error);
}

struct store *disk_open_store(const struct runtime *runtime, const struct config_disk *config,
                              const struct medium_record *known, bool accepts,
                              struct error *error) {
    if (config->kind == DISK_RAM)
        return ram_store_open(config->size_bytes, reactors_count(runtime->reactors), error);
    struct store *store = config->kind == DISK_RBD
                              ? open_image(runtime, config, error)
                              : open_path(runtime, config, known, accepts, error);
    if (!store || accepts)
        return store;
    struct medium_record found = medium_of(config, store);
    if (medium_check_unchanged(known, &found, config, error))
        return store;
    store->operations->close(store);
    return NULL;
}
