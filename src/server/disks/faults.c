#include "server/disks/faults.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

struct disk_fault {
    struct list_node node;
    enum file_fault kind;
    struct error cause;
    uint8_t naa[DISK_NAA_BYTES_MAX];
    char path[];
};

void disk_faults_add(struct list *faults, const struct disk *disk, enum file_fault kind,
                     const struct error *cause) {
    size_t path_bytes = strlen(disk->config->location) + 1;
    struct disk_fault *fault = malloc(sizeof *fault + path_bytes);
    if (!fault) {
        log_error("no memory to keep the disk '%s' offline", disk->config->name.text);
        return;
    }
    *fault = (struct disk_fault){.kind = kind, .cause = *cause};
    memcpy(fault->naa, disk->identity.naa, sizeof fault->naa);
    memcpy(fault->path, disk->config->location, path_bytes);
    list_append(faults, &fault->node);
}

static bool concerns(const struct disk_fault *fault, const struct disk *disk) {
    const char *path = disk->config->location;
    return memcmp(fault->naa, disk->identity.naa, sizeof fault->naa) == 0 ||
           (path && strcmp(fault->path, path) == 0);
}

static const struct error *find(const struct list *faults, const struct disk *disk,
                                bool only_failed_flushes) {
    list_each (node, faults) {
        const struct disk_fault *fault = container_of(node, struct disk_fault, node);
        if (concerns(fault, disk) && (!only_failed_flushes || fault->kind == FILE_SYNC_FAILED))
            return &fault->cause;
    }
    return NULL;
}

const struct error *disk_faults_find(const struct list *faults, const struct disk *disk) {
    return find(faults, disk, false);
}

const struct error *disk_faults_find_failed_flush(const struct list *faults,
                                                  const struct disk *disk) {
    return find(faults, disk, true);
}

void disk_faults_forget(struct list *faults, const struct disk *disk, bool only_failed_flushes) {
    list_each (node, faults) {
        struct disk_fault *fault = container_of(node, struct disk_fault, node);
        if (concerns(fault, disk) && (!only_failed_flushes || fault->kind == FILE_SYNC_FAILED)) {
            list_remove(node);
            free(fault);
        }
    }
}

bool disk_faults_log_failed_flushes(const struct list *faults) {
    bool found = false;
    list_each (node, faults) {
        const struct disk_fault *fault = container_of(node, struct disk_fault, node);
        if (fault->kind != FILE_SYNC_FAILED)
            continue;
        log_error("a disk was not flushed: %s", fault->cause.message);
        found = true;
    }
    return found;
}

void disk_faults_clear(struct list *faults) {
    for (struct list_node *node; (node = list_pop(faults));)
        free(container_of(node, struct disk_fault, node));
}
