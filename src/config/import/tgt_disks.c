/* The disks of one tgt target: their numbers, their caching and their identities. */
#include "base/path.h"
#include "base/text.h"
#include "config/import/tgt.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { IDENTITY_BYTES = 36, NAA_DIGITS = 32, USUAL_FILE_BLOCK_BYTES = 4096, EXPONENT_MAX = 15 };
#define PHYSICAL_BLOCK_BYTES_MAX (16 * MIB)

struct tgt_disk {
    struct import *import;
    const struct tgt_entry *entry;
    json_t *options; /* text by key */
    const char *target_name;
    uint32_t target_id;
    uint64_t lun;
};

static const char *option(const struct tgt_disk *disk, const char *key, const char *otherwise) {
    const char *value = json_text_at(disk->options, key);
    return *value ? value : otherwise;
}

static bool option_is(const struct tgt_disk *disk, const char *key, const char *otherwise,
                      const char *value) {
    return strcmp(option(disk, key, otherwise), value) == 0;
}

static const char *identity(const struct tgt_disk *disk, const char *key, const char *otherwise) {
    return tgt_expand(disk->import, option(disk, key, otherwise), disk->target_id, disk->lun);
}

/* tgt reads each character of the id as a hexadecimal digit, and any other as 0. */
static const char *registered_naa(struct import *import, const char *scsi_id) {
    char *naa = import_format(import, "6%0*d", NAA_DIGITS - 1, 0);
    size_t length = strlen(scsi_id);
    for (size_t back = 1; back < NAA_DIGITS && back <= length; back++)
        if (isxdigit((unsigned char)scsi_id[length - back]))
            naa[NAA_DIGITS - back] = (char)tolower((unsigned char)scsi_id[length - back]);
    return naa;
}

static void set_identity(const struct tgt_disk *disk, json_t *ours) {
    static const struct {
        const char *ours, *theirs, *otherwise;
        int characters;
    } fields[] = {{"vendor", "vendor_id", "IET", DISK_VENDOR_CHARACTERS},
                  {"product", "product_id", "VIRTUAL-DISK", DISK_PRODUCT_CHARACTERS},
                  {"revision", "product_rev", "0001", DISK_REVISION_CHARACTERS}};
    struct import *import = disk->import;
    unsigned lun = (unsigned)disk->lun, id = disk->target_id;
    for (size_t index = 0; index < array_length(fields); index++)
        import_set_text(
            ours, fields[index].ours,
            import_format(import, "%.*s", fields[index].characters,
                          identity(disk, fields[index].theirs, fields[index].otherwise)));
    const char *serial = identity(disk, "scsi_sn", import_format(import, "beaf%u%u", id, lun));
    import_set_text(ours, "serial",
                    import_format(import, "%*.*s", IDENTITY_BYTES, IDENTITY_BYTES, serial));
    const char *scsi_id = import_format(
        import, "%.*s", IDENTITY_BYTES,
        identity(disk, "scsi_id", import_format(import, "IET     %04x%04x", id, lun)));
    json_object_set_new(ours, "designators",
                        json_pack("[{s:s, s:i}, {s:s}, {s:s}]", "t10", scsi_id, "bytes",
                                  IDENTITY_BYTES, "naa",
                                  import_format(import, "3%07x%08x", id, lun), "naa",
                                  registered_naa(import, scsi_id)));
}

/* Unless lbppbe is set, tgt reports a file's st_blksize, and nothing for a device. */
static uint64_t physical_block_bytes(const struct tgt_disk *disk, uint64_t block_bytes) {
    const char *path = disk->entry->value;
    uint64_t exponent;
    struct stat found;
    if (parse_number(option(disk, "lbppbe", ""), EXPONENT_MAX, &exponent))
        return block_bytes << exponent;
    if (stat(path, &found) == 0)
        return S_ISREG(found.st_mode) ? (uint64_t)found.st_blksize : block_bytes;
    if (is_device_path(path))
        return block_bytes;
    if (import_claim(disk->import, "note", "st_blksize"))
        import_warn(
            disk->import, &disk->entry->place,
            "a file that is not on this machine gets the physical_block_size that tgt "
            "reports on ext4, XFS and Btrfs; for another file system, import on the server");
    return USUAL_FILE_BLOCK_BYTES;
}

static void set_physical_block(const struct tgt_disk *disk, json_t *ours, uint64_t block_bytes) {
    uint64_t reported_bytes = physical_block_bytes(disk, block_bytes), size_bytes = block_bytes;
    while (size_bytes && size_bytes < reported_bytes && size_bytes < PHYSICAL_BLOCK_BYTES_MAX)
        size_bytes *= 2;
    json_object_set_new(ours, "physical_block_size", json_integer((json_int_t)size_bytes));
}

/* The key is left out where the file asks for nothing, since our default is the safer one. */
static void set_write_cache(const struct tgt_disk *disk, json_t *ours) {
    const char *wanted = option(disk, "write-cache", NULL);
    if (wanted && !is_listed(" on off ", wanted))
        import_warn(disk->import, &disk->entry->place,
                    "tgt ignores 'write-cache %.40s', which is neither on nor off; it is off now",
                    wanted);
    if ((wanted && strcmp(wanted, "on") != 0) || option_is(disk, "mode_page", "", "off") ||
        strstr(option(disk, "bsoflags", ""), "sync"))
        json_object_set_new(ours, "write_cache", json_false());
    else if (wanted || option_is(disk, "mode_page", "", "on"))
        json_object_set_new(ours, "write_cache", json_true());
}

static void set_storage(const struct tgt_disk *disk, json_t *ours) {
    const char *path = disk->entry->value, *flags = option(disk, "bsoflags", "");
    bool copies_device = tgt_is(disk->entry, "direct-store");
    bool is_direct = strcasestr(flags, "direct") || option_is(disk, "bs-type", "", "aio");
    uint64_t block_bytes = 0;
    import_set_text(ours, "path", path);
    (void)parse_number(option(disk, "block-size", "512"), UINT32_MAX, &block_bytes);
    if (!copies_device || option(disk, "block-size", NULL))
        json_object_set_new(ours, "block_size", json_integer((json_int_t)block_bytes));
    if (!copies_device || option(disk, "lbppbe", NULL))
        set_physical_block(disk, ours, block_bytes);
    if (is_direct || is_device_path(path))
        json_object_set_new(ours, "direct", json_boolean(is_direct));
    set_write_cache(disk, ours);
    if (copies_device)
        import_omit(
            disk->import, &disk->entry->place,
            "the vendor, product, revision and serial that direct-store copied from %s; set "
            "them from sg_inq",
            path);
}

static const char *obstacle(const struct tgt_disk *disk) {
    if (disk->lun < 1 || disk->lun > SCSI_LUN_MAX)
        return "its LUN is outside 1 to 16383";
    if (!option_is(disk, "online", "1", "1"))
        return "it is offline";
    if (option(disk, "path", NULL))
        return "the option path replaces it";
    if (option_is(disk, "device-type", "", "pt"))
        return NULL;
    if (!option_is(disk, "device-type", "disk", "disk"))
        return import_format(disk->import, "device-type %s is not served",
                             option(disk, "device-type", ""));
    if (!is_listed(" rdwr aio mmap ", option(disk, "bs-type", "rdwr")))
        return import_format(disk->import, "bs-type %s is not served", option(disk, "bs-type", ""));
    return NULL;
}

static const char *add_disk(const struct tgt_disk *disk, bool read_only) {
    const char *path = disk->entry->value, *name = basename(path);
    json_t *ours = json_object();
    if (option_is(disk, "device-type", "", "pt")) {
        import_set_text(ours, "passthrough", path);
    } else {
        set_storage(disk, ours);
        if (read_only)
            json_object_set_new(ours, "read_only", json_true());
        set_identity(disk, ours);
    }
    return import_add_disk(disk->import, &disk->entry->place, *name ? name : "disk", ours);
}

/* tgt reads the value as a number, so "yes" protected nothing. The intent is clear, and safer. */
static bool is_read_only(const struct tgt_disk *disk) {
    const char *value = option(disk, "readonly", "0");
    if (strtol(value, NULL, 10) != 0)
        return true;
    if (is_listed(" 0 no false off ", value))
        return false;
    import_warn(disk->import, &disk->entry->place,
                "tgt let hosts write despite 'readonly %.40s', which is not 1; %s is read-only now",
                value, disk->entry->value);
    return true;
}

static void import_disk(const struct tgt_disk *disk, json_t *disk_names, json_t *luns) {
    const struct place *place = &disk->entry->place;
    const char *path = disk->entry->value, *reason = obstacle(disk);
    const char *name = json_text_at(disk_names, path);
    bool read_only = is_read_only(disk);
    if (!reason && *name && !option_is(disk, "allow-in-use", "", "yes"))
        reason = "another LUN has it, so tgt-admin skips it wherever lsof is installed; add "
                 "'allow-in-use yes' to share it";
    if (!reason && !import_claim(disk->import, disk->target_name,
                                 import_format(disk->import, "LUN %u", (unsigned)disk->lun)))
        reason = "another disk has its LUN";
    if (reason) {
        import_omit(disk->import, place, "disk %s: %s", path, reason);
        return;
    }
    if (*name)
        import_omit(disk->import, place,
                    "a second identity and set of options for %s: this LUN shares the disk %s",
                    path, name);
    else if (!(name = add_disk(disk, read_only)))
        return;
    import_set_text(disk_names, path, name);
    json_array_append_new(luns, import_lun((json_int_t)disk->lun, name, read_only));
}

/* Numbers that are given are reserved first. The other disks take what is left, from 1. */
static bool number_disks(struct import *import, struct tgt_disk *disks, size_t count) {
    uint8_t is_taken[SCSI_LUN_MAX + 1] = {0};
    uint64_t next = 1;
    for (struct tgt_disk *disk = disks; disk < disks + count; disk++) {
        const char *given = option(disk, "lun", NULL);
        if (given && !parse_number(given, UINT32_MAX, &disk->lun))
            return fail_at(import->error, &disk->entry->place, "this disk's lun must be a number");
        if (disk->lun <= SCSI_LUN_MAX)
            is_taken[disk->lun] = true;
    }
    for (struct tgt_disk *disk = disks; disk < disks + count; disk++) {
        while (next <= SCSI_LUN_MAX && is_taken[next])
            next++;
        if (!option(disk, "lun", NULL))
            disk->lun = next++;
    }
    return true;
}

static size_t length_of(struct tgt_entry **list) {
    size_t count = 0;
    while (list[count])
        count++;
    return count;
}

/* tgt-admin takes a target's disks of one kind as lines or as blocks. */
static bool check_form(struct import *import, struct tgt_entry **entries) {
    for (struct tgt_entry **entry = entries; *entry; entry++)
        if ((*entry)->is_block != (*entries)->is_block)
            return fail_at(import->error, &(*entry)->place,
                           "tgt-admin refuses a target with both %s lines and blocks; make them "
                           "all blocks",
                           (*entry)->key);
    return true;
}

bool tgt_import_disks(struct import *import, struct tgt_entry *target, uint32_t target_id,
                      json_t *disk_names, json_t *luns) {
    struct tgt_entry **backed = tgt_sorted(import, target->children, "backing-store");
    struct tgt_entry **direct = tgt_sorted(import, target->children, "direct-store");
    size_t backed_count = length_of(backed), count = backed_count + length_of(direct);
    struct tgt_disk *disks = import_array(import, count, sizeof *disks);
    json_t *of_target = json_object();
    bool is_read = check_form(import, backed) && check_form(import, direct) &&
                   tgt_target_options(import, target, of_target);
    for (size_t index = 0; is_read && index < count; index++) {
        struct tgt_entry *entry =
            index < backed_count ? backed[index] : direct[index - backed_count];
        disks[index] = (struct tgt_disk){import, entry, json_object(), target->value, target_id, 0};
        is_read = tgt_disk_options(import, entry, of_target, disks[index].options);
    }
    is_read = is_read && number_disks(import, disks, count);
    for (size_t index = 0; index < count; index++) {
        if (is_read)
            import_disk(&disks[index], disk_names, luns);
        json_decref(disks[index].options);
    }
    json_decref(of_target);
    return is_read;
}
