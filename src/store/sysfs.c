/* Reads the attributes of devices from /sys. */
#include "store/sysfs.h"

#include "base/text.h"
#include "store/state_file.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

char *sysfs_read_line(const char *path) {
    struct error ignored;
    size_t length_bytes;
    char *text = state_file_read(path, PATH_MAX, &length_bytes, &ignored);
    if (text)
        text[strcspn(text, "\n")] = '\0';
    return text;
}

static char *read_attribute(const char *kind, dev_t device, const char *folder, const char *name) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "/sys/dev/%s/%u:%u/%s/%s", kind, major(device), minor(device),
                   folder, name);
    return sysfs_read_line(path);
}

static char *read_block_attribute(dev_t device, const char *name) {
    /* A partition's queue is its parent's. */
    static const char *const folders[] = {".", "queue", "../queue"};
    char *text = NULL;
    for (size_t index = 0; !text && index < array_length(folders); index++)
        text = read_attribute("block", device, folders[index], name);
    return text;
}

bool sysfs_writes_through(dev_t device) {
    char *text = read_block_attribute(device, "write_cache");
    bool writes_through = text && strcmp(text, "write through") == 0;
    free(text);
    return writes_through;
}

uint64_t sysfs_block_number(dev_t device, const char *name) {
    char *text = read_block_attribute(device, name);
    uint64_t number = text && *text != '-' ? strtoull(text, NULL, 10) : 0;
    free(text);
    return number;
}

static bool has_kernel_name(dev_t device, const char *path) {
    char link[PATH_MAX], folder[PATH_MAX];
    (void)snprintf(link, sizeof link, "/sys/dev/block/%u:%u", major(device), minor(device));
    return realpath(link, folder) && strcmp(basename(folder), basename(path)) == 0;
}

/* Frees `text`. Returns true if it held an id. */
static bool keep_id(char *text, char id[STORE_DEVICE_ID_BYTES]) {
    text_escape(id, STORE_DEVICE_ID_BYTES, text ? text : "");
    free(text);
    return *id;
}

void sysfs_identify_block(dev_t device, const char *path, char id[STORE_DEVICE_ID_BYTES]) {
    static const char *const names[] = {"wwid",    "device/wwid", "dm/uuid",          "dm/name",
                                        "md/uuid", "serial",      "loop/backing_file"};
    const char *folder = sysfs_block_number(device, "partition") ? ".." : ".";
    *id = '\0';
    if (!has_kernel_name(device, path))
        return;
    for (size_t index = 0; index < array_length(names); index++)
        if (keep_id(read_attribute("block", device, folder, names[index]), id))
            break;
    char *offset = read_attribute("block", device, folder, "loop/offset");
    if (offset && strcmp(offset, "0") != 0)
        (void)snprintf(id + strlen(id), STORE_DEVICE_ID_BYTES - strlen(id), " from byte %s",
                       offset);
    free(offset);
}

void sysfs_identify_generic(dev_t device, char id[STORE_DEVICE_ID_BYTES]) {
    if (!keep_id(read_attribute("char", device, "device", "wwid"), id))
        keep_id(read_attribute("char", device, "device", "model"), id);
}
