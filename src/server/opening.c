#include "server/opening.h"

#include "base/log.h"
#include "store/file.h"
#include "store/image_format.h"
#include "store/ram.h"
#include "store/rbd.h"
#include "store/state_file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

void prepare_disk_state(const struct runtime *runtime) {
    struct error error;
    if (!make_private_directory(state_path(&runtime->state, "reservations").text, &error) ||
        !make_private_directory(state_path(&runtime->state, "created").text, &error))
        log_warning("%s", error.message);
}

struct scsi_disk *create_unit(const struct runtime *runtime, const struct config_disk *config,
                              const struct disk_identity *identity, struct error *error) {
    struct scsi_disk_options options = config->scsi;
    if (!identity_is_the_stores(config)) {
        options.serial = identity->serial;
        memcpy(options.naa, identity->naa, sizeof options.naa);
    }
    struct state_path reservations =
        state_path(&runtime->state, "reservations/%s", naa_text(options.naa).text);
    if (config->kind != DISK_RAM && config->kind != DISK_RBD)
        options.reservation_path = reservations.text;
    return scsi_disk_create(runtime->scsi, &options, error);
}

static struct state_path creation_record(const struct state *state, const char *path) {
    uint8_t digest[DIGEST_BYTES];
    derive_digest(digest, "created", NULL, path);
    return state_path(state, "created/%s", hexadecimal_text(digest, DIGEST_BYTES / 2).text);
}

bool record_creation(const struct state *state, const char *path, struct error *error) {
    struct state_path record = creation_record(state, path);
    return access(record.text, F_OK) == 0 ||
           state_file_replace(record.text, path, strlen(path), error);
}

static struct store *open_or_create(const struct state *state, struct file_store_options *options,
                                    struct error *error) {
    struct state_path record = creation_record(state, options->path);
    options->may_create = access(record.text, F_OK) != 0 && errno == ENOENT;
    if (options->may_create && access(options->path, F_OK) != 0)
        options->known_bytes = 0; /* a new and blank disk was asked for */
    struct store *store = file_store_open(options, error);
    if (!store && !options->may_create && error->code == ENOENT)
        fail(error, ENOENT,
             "%s is missing, and is not created twice; mount or restore it or, for a new and blank "
             "disk, remove %s",
             options->path, record.text);
    if (!store || !options->may_create || record_creation(state, options->path, error))
        return store;
    store->operations->close(store);
    return NULL;
}

static struct store *open_file(const struct runtime *runtime, const struct config_disk *config,
                               const struct medium_record *known, bool accepts,
                               struct error *error) {
    uint32_t block_bytes = config->scsi.block_bytes ? config->scsi.block_bytes : known->block_bytes;
    struct file_store_options options = {.path = config->location,
                                         .read_only = config->scsi.read_only,
                                         .direct = config->direct_io,
                                         .least_bytes = config->size_bytes,
                                         .is_capped = config->capacity.text != NULL,
                                         .block_bytes = block_bytes,
                                         .known_bytes =
                                             accepts ? 0 : medium_least_bytes(known, config),
                                         .shard_count = crew_size(runtime->crew),
                                         .io = runtime->io,
                                         .workers = runtime->workers};
    return config->may_create ? open_or_create(&runtime->state, &options, error)
                              : file_store_open(&options, error);
}

static struct store *open_image(const struct runtime *runtime, const struct config_disk *config,
                                struct error *error) {
    struct hexadecimal_text id = hexadecimal_text(runtime->state.server_id, SERVER_ID_BYTES);
    struct rbd_store_options options = {.image = config->rbd.text,
                                        .ceph_config = config->ceph_config.text,
                                        .ceph_user = config->ceph_user.text,
                                        .gateway_id = id.text,
                                        .read_only = config->scsi.read_only,
                                        .shard_count = crew_size(runtime->crew),
                                        .workers = runtime->workers};
    return rbd_store_open(&options, error);
}

static struct store *open_kind(const struct runtime *runtime, const struct config_disk *config,
                               const struct medium_record *known, bool accepts,
                               struct error *error) {
    switch (config->kind) {
    case DISK_RAM:
        return ram_store_open(config->size_bytes, crew_size(runtime->crew), error);
    case DISK_PASSTHROUGH:
        return scsi_passthrough_open(config->location, error);
    case DISK_RBD:
        return open_image(runtime, config, error);
    default:
        return open_file(runtime, config, known, accepts, error);
    }
}

/* A host may have written those bytes itself, so only a file that no host has had is refused. */
static bool is_raw_enough(const struct config_disk *config, struct store *store, bool is_new,
                          struct error *error) {
    _Alignas(PAGE_BYTES) uint8_t page[PAGE_BYTES];
    const char *format = config->kind == DISK_FILE && file_store_read_start(store, page) == 0
                             ? image_format_of(page)
                             : NULL;
    if (format && is_new && !store->has_physical_blocks)
        return fail(error, ENOEXEC,
                    "%.200s is a %s image, and hosts would see its format in place of its data; "
                    "convert it with 'qemu-img convert -O raw'",
                    config->location, format);
    if (format)
        log_warning("%s starts as a %s image does, and is served as plain bytes", config->location,
                    format);
    return true;
}

struct store *open_store(const struct runtime *runtime, const struct config_disk *config,
                         const struct medium_record *known, bool accepts, struct error *error) {
    struct store *store = open_kind(runtime, config, known, accepts, error);
    if (!store || config->kind == DISK_RAM)
        return store;
    struct medium_record found = medium_of(config, store);
    bool is_new = !accepts && !known->size_bytes && runtime->state.records_every_medium;
    if ((accepts || medium_is_unchanged(known, &found, config, error)) &&
        is_raw_enough(config, store, is_new, error))
        return store;
    store->operations->close(store);
    return NULL;
}
