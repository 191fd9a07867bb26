#include "server/troubles.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

struct trouble {
    struct list_node node;
    enum file_trouble kind;
    struct error cause;
    uint8_t naa[DISK_NAA_BYTES_MAX];
    char path[];
};

void troubles_add(struct list *troubles, const struct disk *disk, enum file_trouble kind,
                  const struct error *cause) {
    size_t path_bytes = strlen(disk->config->location) + 1;
    struct trouble *trouble = malloc(sizeof *trouble + path_bytes);
    if (!trouble) {
        log_error("no memory to keep the disk '%s' offline", disk->config->name.text);
        return;
    }
    *trouble = (struct trouble){.kind = kind, .cause = *cause};
    memcpy(trouble->naa, disk->identity.naa, sizeof trouble->naa);
    memcpy(trouble->path, disk->config->location, path_bytes);
    list_append(troubles, &trouble->node);
}

static bool concerns(const struct trouble *trouble, const struct disk *disk) {
    const char *path = disk->config->location;
    return memcmp(trouble->naa, disk->identity.naa, sizeof trouble->naa) == 0 ||
           (path && strcmp(trouble->path, path) == 0);
}

const struct error *troubles_find(const struct list *troubles, const struct disk *disk) {
    list_each (node, troubles) {
        const struct trouble *trouble = container_of(node, struct trouble, node);
        if (concerns(trouble, disk))
            return &trouble->cause;
    }
    return NULL;
}

void troubles_forget(struct list *troubles, const struct disk *disk, bool only_failed_flushes) {
    list_each (node, troubles) {
        struct trouble *trouble = container_of(node, struct trouble, node);
        if (concerns(trouble, disk) && (!only_failed_flushes || trouble->kind == FILE_UNSYNCED)) {
            list_remove(node);
            free(trouble);
        }
    }
}

bool troubles_log_failed_flushes(const struct list *troubles) {
    bool found = false;
    list_each (node, troubles) {
        const struct trouble *trouble = container_of(node, struct trouble, node);
        if (trouble->kind != FILE_UNSYNCED)
            continue;
        log_error("a disk was not flushed: %s", trouble->cause.message);
        found = true;
    }
    return found;
}

void troubles_clear(struct list *troubles) {
    for (struct list_node *node; (node = list_pop(troubles));)
        free(container_of(node, struct trouble, node));
}
