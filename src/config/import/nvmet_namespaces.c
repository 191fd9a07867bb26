/* nvmet's namespaces, each of which becomes a disk. A host drops a disk whose identifiers change,
 * so a disk gets exactly those that it had. */
#include "config/import/nvmet.h"

#include <string.h>

struct saved_namespace {
    const char *nqn, *path, *label;
    const json_t *saved, *device;
    json_int_t nsid;
    bool is_running; /* with the same device */
};

static const char *running_value(struct nvmet *nvmet, const struct saved_namespace *namespace,
                                 const char *attribute) {
    return nvmet_running_value(
        nvmet, "subsystems", namespace->nqn,
        import_format(nvmet->import, "namespaces/%lld/%s", namespace->nsid, attribute));
}

/* Hosts know the running target's value. One that is all zeros stands for none. */
static void copy_identifier(struct nvmet *nvmet, const struct saved_namespace *namespace,
                            const char *key, json_t *disk) {
    const char *id = json_text_at(namespace->device, key), *running = NULL;
    if (namespace->is_running)
        running = running_value(nvmet, namespace, import_format(nvmet->import, "device_%s", key));
    bool is_same = !running || strcasecmp(id, running) == 0 ||
                   (!*id && running[strspn(running, "0-")] == '\0');
    if (!is_same) {
        import_warn(nvmet->import, &nvmet->place,
                    "the %s of %s comes from the running target, since the file has %s", key,
                    namespace->label, *id ? "another" : "none");
        id = running;
    }
    if (id[strspn(id, "0-")] != '\0')
        import_set_text(disk, key, id);
}

static enum nvmet_buffering buffering_of(struct nvmet *nvmet,
                                         const struct saved_namespace *namespace) {
    if (!namespace->is_running)
        return BUFFERING_UNKNOWN;
    const char *value = running_value(nvmet, namespace, "buffered_io");
    return value && strcmp(value, "1") == 0 ? BUFFERING_ON : BUFFERING_OFF;
}

/* Kernels without ANA save 0. */
static json_int_t ana_group_of(const json_t *saved) {
    json_int_t group =
        saved_number(saved, "ana_grpid", saved_number(json_object_get(saved, "ana"), "grpid", 0));
    return group > 0 ? group : 1;
}

static json_t *describe_disk(struct nvmet *nvmet, const struct saved_namespace *namespace) {
    uint32_t block_bytes =
        nvmet_find_block_bytes(nvmet, namespace->path, buffering_of(nvmet, namespace));
    json_t *disk = json_pack("{s:s, s:o}", "path", namespace->path, "block_size",
                             block_bytes ? json_integer(block_bytes) : json_string("unknown"));
    copy_identifier(nvmet, namespace, "uuid", disk);
    copy_identifier(nvmet, namespace, "nguid", disk);
    if (!json_object_get(disk, "uuid"))
        import_warn(nvmet->import, &nvmet->place,
                    "%s has no uuid in the file, and nvmet made one at random; unless you add it, "
                    "from /sys/block/nvme*/uuid on a host, hosts will take this for another disk",
                    namespace->label);
    json_t *groups = nvmet_port_groups(nvmet, json_object_get(nvmet->ports, namespace->nqn),
                                       ana_group_of(namespace->saved));
    if (groups)
        json_object_set_new(disk, "port_groups", groups);
    if (saved_number(json_object_get(namespace->saved, "resv"), "enable", 0) &&
        import_claim(nvmet->import, "warning", "reservations"))
        import_warn_of_reservations(nvmet->import);
    return disk;
}

static const char *obstacle_to(struct import *import, const struct saved_namespace *namespace) {
    if (saved_number(namespace->saved, "enable", 0) <= 0)
        return "it is not enabled";
    if (namespace->nsid < 1 || namespace->nsid > NVME_NSID_MAX)
        return "its nsid is not from 1 to 65535";
    if (namespace->path[0] != '/')
        return "it has no absolute path";
    if (import_claim(import, "namespace path", namespace->path))
        return NULL;
    return import_format(import,
                         "an earlier namespace has %s too, and a disk has only one UUID; "
                         "another subsystem may list that namespace's disk instead",
                         namespace->path);
}

static void import_namespace(struct nvmet *nvmet, const char *nqn, const json_t *saved,
                             json_t *namespaces) {
    struct saved_namespace namespace = {.nqn = nqn,
                                        .saved = saved,
                                        .device = json_object_get(saved, "device"),
                                        .nsid = saved_number(saved, "nsid", 0)};
    namespace.path = json_text_at(namespace.device, "path");
    namespace.label = import_format(nvmet->import, "namespace %lld of %s", namespace.nsid, nqn);
    const char *obstacle = obstacle_to(nvmet->import, &namespace);
    if (obstacle) {
        import_omit(nvmet->import, &nvmet->place, "%s: %s", namespace.label, obstacle);
        return;
    }
    const char *running_path = running_value(nvmet, &namespace, "device_path");
    namespace.is_running = running_path && strcmp(running_path, namespace.path) == 0;
    const char *base_name = strrchr(namespace.path, '/') + 1;
    const char *name =
        import_add_disk(nvmet->import, &nvmet->place, *base_name ? base_name : "disk",
                        describe_disk(nvmet, &namespace));
    if (name)
        json_array_append_new(namespaces,
                              json_pack("{s:I, s:s}", "nsid", namespace.nsid, "disk", name));
}

json_t *nvmet_import_namespaces(struct nvmet *nvmet, const json_t *saved_subsystem) {
    const json_t *saved = json_object_get(saved_subsystem, "namespaces");
    json_t *namespaces = json_array();
    for (size_t index = 0; index < json_array_size(saved); index++)
        import_namespace(nvmet, json_text_at(saved_subsystem, "nqn"), json_array_get(saved, index),
                         namespaces);
    return namespaces;
}
