/* Validates the disks: their kinds, sizes, flags and port groups, and that no two are the same. */
#include "base/path.h"
#include "base/text.h"
#include "config/validate/parts.h"

#include <limits.h>
#include <string.h>

enum { SMALL_BLOCK_BYTES = 512, LARGE_BLOCK_BYTES = 4096 };

static bool choose_kind(struct config_disk *disk, struct error *error) {
    const struct setting *sources[] = {[DISK_FILE] = &disk->path,
                                       [DISK_RAM] = &disk->ram,
                                       [DISK_PASSTHROUGH] = &disk->passthrough,
                                       [DISK_RBD] = &disk->rbd};
    unsigned given = 0;
    for (unsigned kind = 0; kind < array_length(sources); kind++) {
        if (sources[kind]->text) {
            disk->kind = kind;
            given++;
        }
    }
    if (given == 1)
        return true;
    return fail_at(error, &disk->place,
                   "the disk '%.80s' needs exactly one of path, ram, passthrough and "
                   "rbd",
                   disk->name.text);
}

/* A setting that this kind of disk would ignore is probably a mistake, so it is refused. */
static bool refuse_unused_settings(const struct config_disk *disk, struct error *error) {
    enum { FILES = 1 << DISK_FILE, CEPH = 1 << DISK_RBD, EMULATED = FILES | CEPH | 1 << DISK_RAM };
    const struct {
        const struct setting *setting;
        unsigned kinds;
    } uses[] = {
        {&disk->size, FILES},
        {&disk->create, FILES},
        {&disk->direct, FILES},
        {&disk->share_blocks, FILES},
        {&disk->ceph_config, CEPH},
        {&disk->ceph_user, CEPH},
        {&disk->block_size, EMULATED},
        {&disk->write_cache, EMULATED},
        {&disk->vendor, EMULATED},
        {&disk->product, EMULATED},
        {&disk->revision, EMULATED},
        {&disk->serial, EMULATED},
        {&disk->naa, EMULATED},
        {&disk->capacity, FILES},
        {&disk->serial_nul, EMULATED},
        {&disk->physical_block_size, EMULATED},
        {&disk->uuid, EMULATED},
        {&disk->nguid, EMULATED},
        {&disk->eui64, EMULATED},
        {&disk->max_iops, EMULATED},
        {&disk->max_mib_per_s, EMULATED},
    };
    for (size_t index = 0; index < array_length(uses); index++) {
        const struct setting *setting = uses[index].setting;
        if (setting->text && !(uses[index].kinds & 1U << disk->kind))
            return fail_at(
                error, &setting->place, "%s does not apply to a '%s' disk; remove it", setting->key,
                disk->kind == DISK_FILE ? "path" : choice_word(disk_kind_choices, disk->kind));
    }
    return true;
}

/* The limit comes from READ CAPACITY (16), which has four bits for the exponent. */
static bool read_physical_block_size(struct config_disk *disk, struct error *error) {
    const struct setting *setting = &disk->physical_block_size;
    uint64_t size_bytes = 0;
    if (setting->text &&
        (!parse_size(setting->text, &size_bytes) || size_bytes & (size_bytes - 1) ||
         size_bytes < max32(disk->options.block_bytes, SMALL_BLOCK_BYTES) || size_bytes > 16 * MIB))
        return setting_refuse(setting, "a power of two from the block size to 16M", error);
    disk->options.physical_block_bytes = (uint32_t)size_bytes;
    return true;
}

static bool read_sizes(struct config_disk *disk, struct error *error) {
    uint64_t block_bytes = 0;
    if (disk->block_size.text &&
        (!parse_size(disk->block_size.text, &block_bytes) ||
         (block_bytes != SMALL_BLOCK_BYTES && block_bytes != LARGE_BLOCK_BYTES)))
        return setting_refuse(&disk->block_size, "512 or 4096", error);
    disk->options.block_bytes = (uint32_t)block_bytes;

    if (disk->size.text && disk->capacity.text)
        return fail_at(error, &disk->capacity.place, "size and capacity conflict; remove one");
    const struct setting *size = disk->capacity.text ? &disk->capacity : &disk->size;
    if (disk->kind == DISK_RAM)
        size = &disk->ram;
    if (!setting_size(size, &disk->size_bytes, error))
        return false;
    if (block_bytes == LARGE_BLOCK_BYTES && disk->size_bytes % LARGE_BLOCK_BYTES != 0)
        return setting_refuse(size, "a multiple of the block size, 4096", error);
    return disk->size_bytes % SMALL_BLOCK_BYTES == 0 ||
           setting_refuse(size, "a multiple of 512 bytes, with a unit as in 100M or 1G", error);
}

static bool read_flags(struct config_disk *disk, struct error *error) {
    bool has_write_cache = true, is_direct = false, shares_blocks = true;
    if (!setting_flag(&disk->create, &disk->may_create, error) ||
        !setting_flag(&disk->read_only, &disk->options.read_only, error) ||
        !setting_flag(&disk->write_cache, &has_write_cache, error) ||
        !setting_flag(&disk->direct, &is_direct, error) ||
        !setting_flag(&disk->share_blocks, &shares_blocks, error))
        return false;
    disk->never_shares = !shares_blocks;
    if (disk->write_cache.text)
        disk->options.write_cache = has_write_cache ? WRITE_CACHE_ON : WRITE_CACHE_OFF;
    if (disk->direct.text)
        disk->direct_io = is_direct ? DIRECT_ON : DIRECT_OFF;
    if (!disk->may_create)
        return true;
    if (disk->size_bytes == 0)
        return fail_at(error, &disk->create.place,
                       "create needs a size; add one, as in size: 100G");
    if (disk->options.read_only)
        return fail_at(error, &disk->create.place,
                       "a read-only disk cannot be created; remove create or read_only");
    /* /dev is in memory, so this would make a RAM-backed file where a late device should appear. */
    if (is_device_path(disk->location))
        return fail_at(error, &disk->create.place, "a device cannot be created; remove create");
    return true;
}

static bool read_limits(struct config_disk *disk, struct error *error) {
    struct disk_limits *limits = &disk->options.limits;
    if (!setting_number(&disk->max_iops, 0, DISK_IOPS_MAX, &limits->iops, error) ||
        (limits->iops > 0 && limits->iops < DISK_IOPS_MIN))
        return setting_refuse(&disk->max_iops, "a number from 10 to 10000000, or 0 for no limit",
                              error);
    return setting_number(&disk->max_mib_per_s, 0, DISK_MIB_PER_S_MAX, &limits->mib_per_s, error);
}

static bool read_port_groups(struct validation *validation, struct config_disk *disk) {
    enum { IMPLICIT = 1, EXPLICIT = 2 };
    static const struct choice kinds[] = {{"both", IMPLICIT | EXPLICIT},
                                          {"implicit", IMPLICIT},
                                          {"explicit", EXPLICIT},
                                          {"none", 0},
                                          {NULL, 0}};
    struct error *error = validation->error;
    size_t count = disk->port_groups_count;
    unsigned kind = IMPLICIT | EXPLICIT;
    if (!setting_choice(&disk->alua, kinds, &kind, error))
        return false;
    disk->options.without_implicit_transitions = !(kind & IMPLICIT);
    disk->options.without_explicit_transitions = !(kind & EXPLICIT);
    if (!within_limit(validation, disk->port_groups, count, CONFIG_PORT_GROUPS_MAX, "port groups"))
        return false;
    struct port_group_options *groups =
        arena_array(validation->config->arena, count, sizeof *groups);
    if (!groups)
        return fail_for_memory(error);
    for (size_t index = 0; index < count; index++) {
        const struct config_port_group *written = &disk->port_groups[index];
        unsigned state = PORT_ACTIVE_OPTIMIZED;
        if (!setting_number16(&written->id, 0, UINT16_MAX, &groups[index].id, error) ||
            !setting_choice(&written->state, access_state_choices, &state, error) ||
            !setting_flag(&written->preferred, &groups[index].preferred, error) ||
            !setting_numbers16(written->relative_ports, written->relative_ports_count, 1,
                               &groups[index].relative_ports, validation->config->arena, error))
            return false;
        groups[index].relative_port_count = written->relative_ports_count;
        groups[index].state = state;
        for (size_t earlier = 0; earlier < index; earlier++)
            if (groups[earlier].id == groups[index].id)
                return fail_as_duplicate(error, &written->id, &disk->port_groups[earlier].id);
    }
    disk->options.port_groups = groups;
    disk->options.port_group_count = count;
    return true;
}

static struct setting *location_setting(struct config_disk *disk) {
    return disk->kind == DISK_PASSTHROUGH ? &disk->passthrough : &disk->path;
}

static bool read_image(struct validation *validation, struct config_disk *disk) {
    const char *image = disk->rbd.text, *last_slash = strrchr(image, '/');
    if (!last_slash || image[0] == '/' || last_slash[1] == '\0')
        return setting_refuse(&disk->rbd, "POOL/IMAGE or POOL/NAMESPACE/IMAGE", validation->error);
    disk->options.shared = true;
    if (!disk->ceph_config.text)
        return true;
    disk->ceph_config.text = setting_path(&disk->ceph_config, validation->config->arena);
    if (!disk->ceph_config.text)
        return fail_for_memory(validation->error);
    return true;
}

/* Symbolic links are not followed, because a file system may hang. A path with ".." could then lead
 * anywhere, so it is left as it is. A duplicate that this misses is refused when the second disk is
 * opened. */
static bool normalize_location(struct validation *validation, struct config_disk *disk) {
    disk->normalized_location =
        strstr(disk->location, "../")
            ? disk->location
            : absolute_path(validation->config->arena, disk->location, validation->error);
    return disk->normalized_location != NULL;
}

static bool validate_disk(struct validation *validation, struct config_disk *disk) {
    struct error *error = validation->error;
    if (!choose_kind(disk, error) || !refuse_unused_settings(disk, error))
        return false;
    struct setting *location = location_setting(disk);
    if (location->text) {
        disk->location = setting_path(location, validation->config->arena);
        if (!disk->location)
            return fail_for_memory(error);
        if (strlen(disk->location) >= PATH_MAX)
            return setting_refuse(location, "shorter than 4096 bytes", error);
        if (!normalize_location(validation, disk))
            return false;
        location->text = disk->location; /* so that configurations compare by what they open */
    }
    if (disk->kind == DISK_RBD && !read_image(validation, disk))
        return false;
    disk->owner = validation->config;
    disk->options.name = disk->name.text;
    disk->options.passthrough = disk->kind == DISK_PASSTHROUGH;
    return read_sizes(disk, error) && read_physical_block_size(disk, error) &&
           read_flags(disk, error) && read_limits(disk, error) &&
           validate_identity(validation, disk) && read_port_groups(validation, disk);
}

/* Compares what two disks made of the same setting. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments name members */
#define compare_identifiers(a, b, setting, value)                       \
    memcmp(container_of(a, struct config_disk, setting)->options.value, \
           container_of(b, struct config_disk, setting)->options.value, \
           sizeof((struct block_disk_options *)NULL)->value)
/* NOLINTEND(bugprone-macro-parentheses) */

static int compare_naas(const void *a, const void *b) {
    return compare_identifiers(a, b, naa, naa);
}

static int compare_uuids(const void *a, const void *b) {
    return compare_identifiers(a, b, uuid, unique_ids.uuid);
}

static int compare_nguids(const void *a, const void *b) {
    return compare_identifiers(a, b, nguid, unique_ids.nguid);
}

static int compare_eui64s(const void *a, const void *b) {
    return compare_identifiers(a, b, eui64, unique_ids.eui64);
}

int compare_disk_paths(const void *a, const void *b) {
    return strcmp(container_of(a, struct config_disk, path)->normalized_location,
                  container_of(b, struct config_disk, path)->normalized_location);
}

static int compare_devices(const void *a, const void *b) {
    return strcmp(container_of(a, struct config_disk, passthrough)->normalized_location,
                  container_of(b, struct config_disk, passthrough)->normalized_location);
}

static int compare_images(const void *a, const void *b) {
    const char *first = container_of(a, struct config_disk, rbd)->ceph_config.text;
    const char *second = container_of(b, struct config_disk, rbd)->ceph_config.text;
    int order = compare_settings(a, b);
    return order ? order : strcmp(first ? first : "", second ? second : "");
}

bool validate_disks(struct validation *validation) {
    struct config *config = validation->config;
    struct error *error = validation->error;
    struct setting_set paths = {.compare = compare_disk_paths},
                       devices = {.compare = compare_devices},
                       serials = {.compare = compare_settings}, naas = {.compare = compare_naas},
                       images = {.compare = compare_images}, uuids = {.compare = compare_uuids},
                       nguids = {.compare = compare_nguids}, eui64s = {.compare = compare_eui64s};
    bool valid =
        within_limit(validation, config->disks, config->disks_count, CONFIG_DISKS_MAX, "disks");
    for (size_t index = 0; valid && index < config->disks_count; index++) {
        struct config_disk *disk = &config->disks[index];
        valid = validate_disk(validation, disk) &&
                setting_set_add(&config->disk_names, &disk->name, error) &&
                setting_set_add(&paths, &disk->path, error) &&
                setting_set_add(&devices, &disk->passthrough, error) &&
                setting_set_add(&images, &disk->rbd, error) &&
                setting_set_add(&serials, &disk->serial, error) &&
                setting_set_add(&naas, &disk->naa, error) &&
                setting_set_add(&uuids, &disk->uuid, error) &&
                setting_set_add(&nguids, &disk->nguid, error) &&
                setting_set_add(&eui64s, &disk->eui64, error);
    }
    struct setting_set *sets[] = {&paths,  &devices, &serials, &naas,
                                  &images, &uuids,   &nguids,  &eui64s};
    for (size_t index = 0; index < array_length(sets); index++)
        setting_set_clear(sets[index]);
    return valid;
}
