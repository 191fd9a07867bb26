/* Validates the NFS exports: their paths, addresses and clients. */
#include "config/names.h"
#include "config/validate/parts.h"

#include <string.h>
#include <strings.h>

enum { FSID_BYTES_MAX = 255 };

static bool read_options(const struct config_client *written, struct export_client *client,
                         struct error *error) {
    *client = (struct export_client){.root_squash = true,
                                     .secure = true,
                                     .anonuid = EXPORT_ANONYMOUS_ID,
                                     .anongid = EXPORT_ANONYMOUS_ID};
    return setting_flag(&written->read_only, &client->read_only, error) &&
           setting_flag(&written->root_squash, &client->root_squash, error) &&
           setting_flag(&written->all_squash, &client->all_squash, error) &&
           setting_flag(&written->secure, &client->secure, error) &&
           setting_number(&written->anonuid, 0, UINT32_MAX - 1, &client->anonuid, error) &&
           setting_number(&written->anongid, 0, UINT32_MAX - 1, &client->anongid, error);
}

static bool read_hosts(const struct setting *from, struct export_client *client,
                       struct error *error) {
    client->is_anyone = strcmp(from->text, "*") == 0;
    if (client->is_anyone || network_parse(&client->from, from->text))
        return true;
    if (!can_name_hosts(from->text))
        return setting_refuse(from,
                              "an address or a network, such as 192.0.2.0/24 or 2001:db8::/32, a "
                              "host's name, a wildcard for names such as \"*.example.com\", or a "
                              "netgroup such as \"@render\"; write several as [A, B]",
                              error);
    client->host = from->text;
    client->host_kind = host_kind_of(from->text);
    return true;
}

static bool admit_same_hosts(const struct export_client *a, const struct export_client *b) {
    if (a->host && b->host)
        return (a->host_kind == HOST_NETGROUP ? strcmp : strcasecmp)(a->host, b->host) == 0;
    if (a->host || b->host)
        return false;
    if (a->is_anyone || b->is_anyone)
        return a->is_anyone == b->is_anyone;
    return a->from.prefix_bits == b->from.prefix_bits && network_contains(&a->from, &b->from.base);
}

const struct export_client *find_export_client(const struct export_description *export,
                                               const struct export_client *client) {
    for (size_t index = 0; index < export->client_count; index++)
        if (admit_same_hosts(client, &export->clients[index]))
            return &export->clients[index];
    return NULL;
}

/* Each item of a `from` becomes an entry of its own. */
struct client_list {
    struct export_client *clients;
    const struct setting *sources[CONFIG_CLIENTS_MAX];
    size_t count;
};

static bool add_clients(struct client_list *list, const struct config_client *written,
                        struct error *error) {
    for (size_t index = 0; index < written->from_count; index++) {
        const struct setting *from = list->sources[list->count] = &written->from[index];
        struct export_client *client = &list->clients[list->count];
        if (!read_options(written, client, error) || !read_hosts(from, client, error))
            return false;
        for (size_t earlier = 0; earlier < list->count; earlier++)
            if (admit_same_hosts(client, &list->clients[earlier]))
                return fail_as_duplicate(error, from, list->sources[earlier]);
        list->count++;
    }
    return true;
}

static bool read_clients(struct validation *validation, struct config_export *export) {
    struct error *error = validation->error;
    size_t count = 0;
    for (size_t index = 0; index < export->clients_count; index++) {
        const struct config_client *written = &export->clients[index];
        if (written->from_count == 0)
            return fail_at(error, &written->place,
                           "from is empty; list some hosts, or remove the entry");
        if ((count += written->from_count) > CONFIG_CLIENTS_MAX)
            return fail_at(error, &written->place,
                           "there are more than %d clients of one export, which is the limit; "
                           "remove some",
                           CONFIG_CLIENTS_MAX);
    }
    struct client_list list = {
        .clients = arena_array(validation->config->arena, count, sizeof *list.clients)};
    if (!list.clients)
        return fail_for_memory(error);
    for (size_t index = 0; index < export->clients_count; index++)
        if (!add_clients(&list, &export->clients[index], error))
            return false;
    export->nfs.clients = list.clients;
    export->nfs.client_count = count;
    return true;
}

static bool add_endpoints(struct validation *validation, const struct place *place,
                          struct address address) {
    static const struct setting unset;
    const struct config *config = validation->config;
    address_set_port(&address, config->nfs_port);
    if (!config_add_endpoint(validation, place, &address, USE_NFS_TCP, &unset))
        return false;
    address_set_port(&address, config->nfs_rdma_port);
    return config_add_endpoint(validation, place, &address, USE_NFS_RDMA,
                               config->nfs ? &config->nfs->rdma : &unset);
}

static bool read_addresses(struct validation *validation, struct config_export *export) {
    static const struct setting everywhere[] = {{.text = "0.0.0.0"}, {.text = "::"}};
    const struct setting *listen = export->listen ? export->listen : everywhere;
    size_t count = export->listen ? export->listen_count : array_length(everywhere);
    if (count == 0)
        return fail_at(validation->error, &export->place,
                       "listen is empty; list some addresses, or remove it to use them all");
    struct address *addresses = arena_array(validation->config->arena, count, sizeof *addresses);
    if (!addresses)
        return fail_for_memory(validation->error);
    for (size_t index = 0; index < count; index++) {
        if (!address_parse(&addresses[index], listen[index].text, 0) ||
            address_port(&addresses[index]) != 0)
            return setting_refuse(&listen[index],
                                  "a numeric address such as 192.0.2.1; ports go under 'nfs'",
                                  validation->error);
        if (!add_endpoints(validation, &export->place, addresses[index]))
            return false;
    }
    export->nfs.listen = addresses;
    export->nfs.listen_count = count;
    return true;
}

static bool read_path(struct validation *validation, struct setting *path) {
    if (path->text[0] != '/' || strlen(path->text) >= EXPORT_PATH_BYTES_MAX)
        return setting_refuse(path, "an absolute path of fewer than 1024 bytes", validation->error);
    path->text = absolute_path(validation->config->arena, path->text, validation->error);
    return path->text != NULL;
}

static bool read_flags(struct config_export *export, struct error *error) {
    bool is_sync = true;
    bool is_read =
        setting_flag(&export->crossmnt, &export->nfs.crossmnt, error) &&
        setting_flag(&export->trust_inode_numbers, &export->nfs.trusts_inode_numbers, error) &&
        setting_flag(&export->manage_gids, &export->nfs.manage_gids, error) &&
        setting_flag(&export->sync, &is_sync, error);
    export->nfs.is_async = !is_sync;
    return is_read;
}

static bool validate_export(struct validation *validation, struct config_export *export) {
    struct error *error = validation->error;
    if (!read_path(validation, &export->path) ||
        (export->name.text && !read_path(validation, &export->name)))
        return false;
    if (export->fsid.text && strlen(export->fsid.text) > FSID_BYTES_MAX)
        return setting_refuse(&export->fsid, "at most 255 bytes", error);
    export->nfs.path = export->path.text;
    export->nfs.name = export->name.text ? export->name.text : export->path.text;
    export->nfs.fsid = export->fsid.text;
    return read_flags(export, error) && read_addresses(validation, export) &&
           read_clients(validation, export);
}

static bool read_ports(struct config *config, struct error *error) {
    const struct config_nfs *nfs = config->nfs;
    config->nfs_port = NFS_DEFAULT_PORT;
    config->nfs_rdma_port = NFS_DEFAULT_RDMA_PORT;
    return !nfs ||
           (setting_number16(&nfs->port, 1, UINT16_MAX, &config->nfs_port, error) &&
            setting_number16(&nfs->rdma_port, 1, UINT16_MAX, &config->nfs_rdma_port, error));
}

/* Two exports without `name` cannot clash, since their paths differ. */
static bool check_name(const struct config *config, const struct config_export *export,
                       struct error *error) {
    for (size_t index = 0; export->name.text && index < config->exports_count; index++) {
        const struct config_export *other = &config->exports[index];
        if (other == export)
            continue;
        if (strcmp(other->nfs.name, export->nfs.name) == 0)
            return fail_at(error, &export->name.place,
                           "clients would mount both %.80s and %.80s (%s:%u) as %.80s; give one "
                           "of them another 'name'",
                           export->nfs.path, other->nfs.path, other->place.file, other->place.line,
                           export->nfs.name);
        if (strcmp(other->nfs.path, export->nfs.name) == 0)
            warn_at(&export->name.place,
                    "%s is also the path of another export, which version 3 clients get if it "
                    "admits them; to reach this export, they must mount %s",
                    export->nfs.name, export->nfs.path);
    }
    return true;
}

bool validate_exports(struct validation *validation) {
    struct config *config = validation->config;
    struct error *error = validation->error;
    struct setting_set paths = {.compare = compare_settings}, fsids = {.compare = compare_settings};
    bool valid =
        read_ports(config, error) &&
        within_limit(validation, config->exports, config->exports_count, EXPORTS_MAX, "exports");
    for (size_t index = 0; valid && index < config->exports_count; index++) {
        struct config_export *export = &config->exports[index];
        valid = validate_export(validation, export) &&
                setting_set_add(&paths, &export->path, error) &&
                setting_set_add(&fsids, &export->fsid, error);
    }
    for (size_t index = 0; valid && index < config->exports_count; index++)
        valid = check_name(config, &config->exports[index], error);
    setting_set_clear(&paths);
    setting_set_clear(&fsids);
    return valid;
}
