/* What Linux says of a block device or a SCSI generic device. Every call here blocks. */
#pragma once

#include "store/store.h"

#include <sys/types.h>

/* The first line of a file, for the caller to free, or NULL. */
char *sysfs_read_line(const char *path);

/* An attribute of a block device, or else of its queue. 0 if it has none. */
uint64_t sysfs_block_number(dev_t device, const char *name);

/* Whether a block device has no volatile cache at present, so that Linux sends it no flush. */
bool sysfs_writes_through(dev_t device);

/* These write an id, such as a WWID, that tells the device from another that gets its name after a
 * reboot. They write "" if it has none, and for a block device whose `path` is not the kernel's own
 * name for it. */
void sysfs_identify_block(dev_t device, const char *path, char id[STORE_DEVICE_ID_BYTES]);
void sysfs_identify_generic(dev_t device, char id[STORE_DEVICE_ID_BYTES]);
