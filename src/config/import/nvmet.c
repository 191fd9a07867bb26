/* Imports nvmetcli's file as a whole, and its subsystems. */
#include "config/import/nvmet.h"

#include "config/names.h"

#include <stdlib.h>
#include <string.h>

static const char *attribute_of(struct nvmet *nvmet, const json_t *saved, const char *key) {
    const char *text = json_text_at(json_object_get(saved, "attr"), key);
    const char *running = nvmet_running_value(nvmet, "subsystems", json_text_at(saved, "nqn"),
                                              import_format(nvmet->import, "attr_%s", key));
    return *text || !running ? text : running;
}

static void copy_controller_id(const json_t *saved, const char *saved_key, json_t *subsystem,
                               const char *key) {
    json_int_t id = saved_number(json_object_get(saved, "attr"), saved_key, 0);
    if (id)
        json_object_set_new(subsystem, key, json_integer(id));
}

/* nvmet reads a number in any base. Other text is left for validation to refuse. */
static void copy_oui(const char *text, json_t *subsystem) {
    char *end;
    unsigned long oui = strtoul(text, &end, 0);
    if (*end)
        import_set_text(subsystem, "ieee_oui", text);
    else if (oui)
        json_object_set_new(subsystem, "ieee_oui", json_sprintf("%06lx", oui));
}

static void copy_identity(struct nvmet *nvmet, const json_t *saved, json_t *subsystem) {
    const char *model = attribute_of(nvmet, saved, "model");
    import_set_text(subsystem, "serial", attribute_of(nvmet, saved, "serial"));
    import_set_text(subsystem, "model", *model ? model : "Linux");
    import_set_text(subsystem, "firmware", attribute_of(nvmet, saved, "firmware"));
    copy_oui(attribute_of(nvmet, saved, "ieee_oui"), subsystem);
    copy_controller_id(saved, "cntlid_min", subsystem, "first_controller_id");
    copy_controller_id(saved, "cntlid_max", subsystem, "last_controller_id");
    if (!json_object_get(subsystem, "serial"))
        import_warn(nvmet->import, &nvmet->place,
                    "%s has no serial in the file, and nvmet made one at random; unless you add "
                    "it, from 'nvme list' on a host, links that udev names after it will change",
                    json_text_at(saved, "nqn"));
}

static const char *obstacle_to(struct nvmet *nvmet, const json_t *saved) {
    const char *nqn = json_text_at(saved, "nqn");
    if (!can_be_nqn(nqn) || strcasecmp(nqn, NVME_DISCOVERY_NQN) == 0)
        return "its name cannot be used";
    if (saved_number(json_array_get(json_object_get(saved, "passthru"), 0), "enable", 0))
        return "it passes a controller through; serve that controller's block devices as disks";
    return json_object_get(nvmet->ports, nqn) ? NULL : "it is on no port that can be served";
}

static void import_subsystem(struct nvmet *nvmet, const json_t *saved) {
    struct import *import = nvmet->import;
    const char *nqn = json_text_at(saved, "nqn"), *obstacle = obstacle_to(nvmet, saved);
    if (obstacle) {
        import_omit(import, &nvmet->place, "the subsystem '%.223s': %s", nqn, obstacle);
        return;
    }
    json_t *subsystem = json_pack("{s:s}", "name", nqn), *port;
    size_t index;
    copy_identity(nvmet, saved, subsystem);
    json_array_foreach(json_object_get(nvmet->ports, nqn), index, port) {
        json_array_append(import_list_in(subsystem, "portals"), json_object_get(port, "portal"));
    }
    json_object_set_new(subsystem, "namespaces", nvmet_import_namespaces(nvmet, saved));
    json_object_set_new(subsystem, "hosts", nvmet_import_hosts(nvmet, saved));
    if (saved_number(json_object_get(saved, "attr"), "pi_enable", 0))
        import_omit(import, &nvmet->place, "protection information (pi_enable) for %s", nqn);
    json_array_append_new(import_list_in(import->config, "subsystems"), subsystem);
}

/* Of two entries for one host, the wrong one might lack its secret. */
static bool index_hosts(struct nvmet *nvmet, const json_t *saved_hosts) {
    size_t index;
    json_t *host;
    json_array_foreach(saved_hosts, index, host) {
        const char *nqn = json_text_at(host, "nqn");
        if (json_object_get(nvmet->hosts, nqn))
            return fail_at(nvmet->import->error, &nvmet->place,
                           "the host '%.223s' is listed twice; remove one", nqn);
        json_object_set(nvmet->hosts, nqn, host);
    }
    return true;
}

static void import_all(struct nvmet *nvmet, const json_t *saved) {
    const json_t *subsystems = json_object_get(saved, "subsystems");
    const char *discovery = json_text_at(json_object_get(saved, "discovery"), "nqn");
    if (*discovery && strcmp(discovery, NVME_DISCOVERY_NQN) != 0)
        import_omit(nvmet->import, &nvmet->place,
                    "the discovery NQN %.223s; hosts must use the standard one", discovery);
    nvmet_read_ports(nvmet, json_object_get(saved, "ports"));
    import_list_in(nvmet->import->config, "disks"); /* so that they are written first */
    for (size_t index = 0; index < json_array_size(subsystems); index++)
        import_subsystem(nvmet, json_array_get(subsystems, index));
}

bool import_nvmet(struct import *import, const char *path) {
    static const struct saved_format format = {
        .command = "nvmetcli save",
        .main_lists = {"subsystems", "ports"},
        .objects = " attr device ana resv addr dhchap discovery ",
        .object_lists = " subsystems ports hosts namespaces passthru ana_groups referrals ",
        .numbers = " nsid enable ana_grpid grpid portid allow_any_host cntlid_min cntlid_max ",
        .texts =
            " nqn serial model firmware ieee_oui path uuid nguid trtype traddr treq tsas state "
            "key ctrl_key ",
        .text_lists = " allowed_hosts subsystems ",
    };
    json_t *saved = saved_read(import, path, &format);
    if (!saved)
        return false;
    struct nvmet nvmet = {import, {.file = path}, json_object(), json_object()};
    import->mappings_noun = "namespaces";
    bool is_valid = index_hosts(&nvmet, json_object_get(saved, "hosts"));
    if (is_valid)
        import_all(&nvmet, saved);
    json_decref(nvmet.hosts);
    json_decref(nvmet.ports);
    json_decref(saved);
    return is_valid;
}
