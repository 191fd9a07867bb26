/* nvmet's ports. Each becomes a portal in a port group of its own, and both keep the port's id. */
#include "config/import/nvmet.h"

#include <string.h>

enum { DEFAULT_ANA_GROUP = 1 };

static bool has_word(const json_t *object, const char *key, const char *word) {
    return strcasecmp(json_text_at(object, key), word) == 0;
}

static bool offers_tls(const json_t *address) {
    return strncasecmp(json_text_at(address, "tsas"), "tls", 3) == 0;
}

/* Turning TLS on makes it required, unless the port says that it is not. */
static bool requires_tls(const json_t *address) {
    if (has_word(address, "treq", "not required"))
        return false;
    return offers_tls(address) ||
           !(has_word(address, "treq", "not specified") || has_word(address, "treq", ""));
}

/* Returns NULL, or why the port cannot be served. */
static const char *read_address(struct import *import, const json_t *saved,
                                struct address *address) {
    json_int_t port = saved_number(saved, "trsvcid", 0);
    if (!has_word(saved, "trtype", "tcp") && !has_word(saved, "trtype", "rdma"))
        return import_format(import, "its transport is '%.40s', and only rdma and tcp are served",
                             json_text_at(saved, "trtype"));
    if (requires_tls(saved))
        return "it requires TLS, which Penstock lacks, and it is not opened without";
    if (port < 1 || port > UINT16_MAX ||
        !address_parse(address, json_text_at(saved, "traddr"), (uint16_t)port))
        return import_format(import,
                             "it needs a port number and a numeric IP address without a zone, "
                             "but has '%.20s' and '%.80s'",
                             json_text_at(saved, "trsvcid"), json_text_at(saved, "traddr"));
    return NULL;
}

static void note_differences(struct nvmet *nvmet, const json_t *port, json_int_t id,
                             const struct address *address) {
    struct import *import = nvmet->import;
    if (offers_tls(json_object_get(port, "addr")))
        import_omit(import, &nvmet->place,
                    "TLS on port %lld, where it is optional; hosts must connect without it", id);
    if (address_is_wildcard(address) && address->any.sa_family == AF_INET6)
        import_warn(import, &nvmet->place,
                    "port %lld now takes only IPv6; if hosts use IPv4, add a portal on 0.0.0.0",
                    id);
}

static void read_port(struct nvmet *nvmet, json_t *port) {
    struct import *import = nvmet->import;
    const json_t *saved = json_object_get(port, "addr");
    json_int_t id = saved_number(port, "portid", -1);
    struct address address = {0};
    const char *obstacle = id < 0 || id > UINT16_MAX ? "it has no portid from 0 to 65535"
                                                     : read_address(import, saved, &address);
    if (json_array_size(json_object_get(port, "referrals")) > 0)
        import_omit(import, &nvmet->place,
                    "the referrals of port %lld; have hosts discover those servers directly", id);
    if (obstacle) {
        import_omit(import, &nvmet->place, "port %lld: %s", id, obstacle);
        return;
    }
    note_differences(nvmet, port, id, &address);
    /* The built-in iWARP would open an RDMA port to every machine that can reach it by TCP. */
    bool is_rdma = has_word(saved, "trtype", "rdma");
    json_t *portal =
        json_pack("{s:s, s:[s], s:s*, s:I, s:I}", "listen", address_text(&address).text,
                  "protocols", is_rdma ? "rdma" : "tcp", "rdma", is_rdma ? "verbs" : NULL,
                  "relative_port", id, "port_group", id);
    size_t index;
    json_t *nqn;
    json_array_foreach(json_object_get(port, "subsystems"), index, nqn) {
        json_array_append_new(import_list_in(nvmet->ports, json_string_value(nqn)),
                              json_pack("{s:O, s:O}", "saved", port, "portal", portal));
    }
    json_decref(portal);
}

void nvmet_read_ports(struct nvmet *nvmet, const json_t *saved_ports) {
    for (size_t index = 0; index < json_array_size(saved_ports); index++)
        read_port(nvmet, json_array_get(saved_ports, index));
}

/* A port that does not list a group has the first one optimized, and any other inaccessible. */
static const char *saved_state(const json_t *port, json_int_t ana_group) {
    size_t index;
    json_t *group;
    json_array_foreach(json_object_get(port, "ana_groups"), index, group) {
        const char *state = json_text_at(json_object_get(group, "ana"), "state");
        if (saved_number(group, "grpid", 0) == ana_group && *state)
            return state;
    }
    return ana_group == DEFAULT_ANA_GROUP ? "optimized" : "inaccessible";
}

json_t *nvmet_port_groups(struct nvmet *nvmet, const json_t *ports, json_int_t ana_group) {
    static const struct choice states[] = {
        {"optimized", PORT_ACTIVE_OPTIMIZED}, {"non-optimized", PORT_ACTIVE_NON_OPTIMIZED},
        {"inaccessible", PORT_STANDBY},       {"persistent-loss", PORT_UNAVAILABLE},
        {"change", PORT_TRANSITIONING},       {NULL, 0}};
    json_t *groups = NULL, *port;
    size_t index;
    json_array_foreach(ports, index, port) {
        const json_t *saved = json_object_get(port, "saved");
        json_int_t id = saved_number(saved, "portid", 0);
        struct setting word = {.key = "its state", .text = saved_state(saved, ana_group)};
        unsigned state = PORT_UNAVAILABLE;
        struct error error;
        if (!setting_choice(&word, states, &state, &error))
            import_omit(nvmet->import, &nvmet->place,
                        "ANA group %lld on port %lld, which is left unavailable: %s", ana_group, id,
                        error.message);
        if (state == PORT_ACTIVE_OPTIMIZED)
            continue;
        groups = groups ? groups : json_array();
        json_array_append_new(groups, json_pack("{s:I, s:s}", "id", id, "state",
                                                choice_word(access_state_choices, state)));
    }
    return groups;
}
