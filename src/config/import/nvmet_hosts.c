/* Whom a subsystem of nvmet admits, and with which secrets. */
#include "config/import/nvmet.h"
#include "config/names.h"
#include "nvme/dhchap_secret.h"

#include <string.h>

/* "" if the host has none, and NULL if nothing says. A secret that was set or replaced after the
 * file was saved is in force all the same. */
static const char *find_secret(struct nvmet *nvmet, const char *nqn, const char *key) {
    const json_t *secrets = json_object_get(json_object_get(nvmet->hosts, nqn), "dhchap");
    const char *saved = json_text_at(secrets, key);
    const char *running =
        nvmet_running_value(nvmet, "hosts", nqn, import_format(nvmet->import, "dhchap_%s", key));
    if (!running || !*running)
        return running || json_is_object(secrets) ? saved : NULL;
    if (strcmp(running, saved) != 0 && import_claim(nvmet->import, "running secret", nqn))
        import_warn(nvmet->import, &nvmet->place,
                    "the secrets of the host %.223s come from the running target", nqn);
    return running;
}

static json_t *secret_entry(const char *secret) {
    return secret && *secret ? json_pack("{s:s}", "secret", secret) : NULL;
}

static json_t *import_host(struct nvmet *nvmet, const char *nqn) {
    struct import *import = nvmet->import;
    if (!can_be_nqn(nqn) || strcmp(nqn, "*") == 0) {
        import_omit(import, &nvmet->place, "the host '%.223s', whose name cannot be used", nqn);
        return NULL;
    }
    const char *secret = find_secret(nvmet, nqn, "key");
    const char *mutual = find_secret(nvmet, nqn, "ctrl_key");
    if (!secret && import_claim(import, "unknown secret", nqn))
        import_warn(import, &nvmet->place,
                    "the file does not say whether the host %.223s had secrets, so it is admitted "
                    "by its name alone; if it had any, add dhchap and mutual_dhchap",
                    nqn);
    if (!secret || !*secret)
        return json_pack("{s:s}", "name", nqn); /* nvmet too ignores a controller's secret then */
    const char *problem = dhchap_check_secret(secret);
    if (!problem && mutual && *mutual)
        problem = dhchap_check_secret(mutual);
    if (!problem)
        return json_pack("{s:s, s:o, s:o*}", "name", nqn, "dhchap", secret_entry(secret),
                         "mutual_dhchap", secret_entry(mutual));
    import_omit(import, &nvmet->place, "the host %.223s: a secret of it %s", nqn, problem);
    return NULL;
}

/* The file may be older than the withdrawal of a host's access. A NULL host stands for any. */
static bool is_still_admitted(struct nvmet *nvmet, const char *subsystem, const char *host) {
    if (!nvmet_running_refuses(nvmet, subsystem, host))
        return true;
    import_omit(nvmet->import, &nvmet->place,
                "the access of %.223s to %s, which the running target refuses; run 'nvmetcli save' "
                "again",
                host ? host : "any host", subsystem);
    return false;
}

json_t *nvmet_import_hosts(struct nvmet *nvmet, const json_t *saved_subsystem) {
    const char *subsystem = json_text_at(saved_subsystem, "nqn");
    const json_t *names = json_object_get(saved_subsystem, "allowed_hosts");
    bool admits_anyone =
        saved_number(json_object_get(saved_subsystem, "attr"), "allow_any_host", 0) > 0;
    if (admits_anyone && json_array_size(names) > 0)
        import_omit(nvmet->import, &nvmet->place,
                    "allow_any_host of %s, which nvmet too refuses beside allowed_hosts",
                    subsystem);
    else if (admits_anyone && is_still_admitted(nvmet, subsystem, NULL))
        return json_pack("[{s:s}]", "name", "*");
    json_t *hosts = json_array(), *name;
    size_t index;
    json_array_foreach(names, index, name) {
        const char *nqn = json_string_value(name);
        json_t *host = is_still_admitted(nvmet, subsystem, nqn) ? import_host(nvmet, nqn) : NULL;
        if (host)
            json_array_append_new(hosts, host);
    }
    return hosts;
}
