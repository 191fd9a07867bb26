#include "server/provision/exports.h"

#include "config/provision/merge.h"
#include "config/validate/parts.h"
#include "server/generation/urls.h"
#include "server/instance/reconfigure.h"
#include "server/provision/change.h"
#include "server/provision/files.h"
#include "server/provision/show.h"

#include <errno.h>
#include <string.h>

/* One command's export. */
struct export_request {
    struct action *action;
    struct provision *asked;             /* a record with just what the command gives */
    const struct provision *old;         /* or NULL */
    const struct config_export *written; /* the file's export of that path, or NULL */
};

static const struct config_export *find_export(const struct config *config, const char *path) {
    for (size_t index = 0; index < config->exports_count; index++)
        if (strcmp(config->exports[index].path.text, path) == 0)
            return &config->exports[index];
    return NULL;
}

static json_t *clients_of(const json_t *document) {
    return json_object_get(json_object_get(document, "export"), "clients");
}

/* The record's own validation normalises the path, and reads the clients. */
static bool open_request(struct export_request *request, struct action *action) {
    const json_t *names = json_object_get(action->request, "clients"),
                 *rights = json_object_get(action->request, "rights");
    json_t *export = json_deep_copy(json_object_get(action->request, "settings")),
           *clients = json_array();
    for (size_t index = 0; index < max_size(json_array_size(names), 1); index++) {
        json_t *client = rights ? json_deep_copy(rights) : json_object();
        json_set_text(client, "from",
                      names ? json_string_value(json_array_get(names, index)) : "*");
        json_array_append_new(clients, client);
    }
    json_object_set_new(export, "clients", clients);
    *request = (struct export_request){
        .action = action,
        .asked = action_make_record(
            action, PROVISION_EXPORT,
            json_pack("{siso}", "version", PROVISION_VERSION, "export", export))};
    if (!request->asked)
        return false;
    request->written = find_export(action->server->generation->base, request->asked->key.name);
    return action_find_record(action, &request->asked->key, &request->old);
}

/* ---- Showing ---- */

static json_t *describe_clients(const struct export_description *export) {
    json_t *clients = json_array();
    for (size_t index = 0; index < export->client_count; index++) {
        const struct export_client *client = &export->clients[index];
        json_array_append_new(
            clients,
            json_pack("{sosbsbsbsbsIsI}", "from", json_text(export_client_text(client).text),
                      "read_only", client->read_only, "root_squash", client->root_squash,
                      "all_squash", client->all_squash, "secure", client->secure, "anonuid",
                      (json_int_t)client->anonuid, "anongid", (json_int_t)client->anongid));
    }
    return clients;
}

static void add_urls(void *urls, const struct config *config, const struct address *address,
                     const struct export_description *export) {
    json_array_append_new(
        urls, json_string(export_url(*address, config->nfs_port, export->name, "tcp").text));
    json_array_append_new(
        urls, json_string(export_url(*address, config->nfs_rdma_port, export->name, "rdma").text));
}

static json_t *describe_export(const struct generation *generation,
                               const struct export_description *export,
                               const struct ifaddrs *interfaces) {
    json_t *urls = json_array();
    export_each_address(generation->config, export, interfaces, add_urls, urls);
    return json_pack("{sososbsoso}", "path", json_text(export->path), "name",
                     json_text(export->name), "provisioned",
                     !find_export(generation->base, export->path), "clients",
                     describe_clients(export), "urls", urls);
}

/* A list of the running exports, or with a path, of that one alone. */
static json_t *describe_exports(const struct generation *generation, const char *path) {
    const struct config *config = generation->config;
    struct ifaddrs *interfaces = NULL;
    (void)getifaddrs(&interfaces);
    json_t *list = json_array();
    for (size_t index = 0; index < config->exports_count; index++)
        if (!path || strcmp(config->exports[index].path.text, path) == 0)
            json_array_append_new(
                list, describe_export(generation, &config->exports[index].nfs, interfaces));
    freeifaddrs(interfaces);
    return list;
}

/* An export that does not exist has no clients and no URLs. */
static void set_result(struct action *action, const char *path) {
    json_t *list = describe_exports(action->server->generation, path);
    action->result = json_array_size(list)
                         ? json_incref(json_array_get(list, 0))
                         : json_pack("{sss[]s[]}", "path", path, "clients", "urls");
    json_decref(list);
}

static void print_export(struct action *action, const json_t *export) {
    const char *path = json_text_at(export, "path"), *name = json_text_at(export, "name");
    bool is_renamed = strcmp(path, name) != 0;
    action_print(action, "%s%s%s", path, is_renamed ? ", as " : "", is_renamed ? name : "");
    const json_t *clients = json_object_get(export, "clients");
    for (size_t index = 0; index < json_array_size(clients); index++) {
        const json_t *client = json_array_get(clients, index);
        action_print(action, "  for %s%s%s%s%s", json_text_at(client, "from"),
                     json_is_true(json_object_get(client, "read_only")) ? ", read-only" : "",
                     json_is_true(json_object_get(client, "root_squash")) ? "" : ", no root squash",
                     json_is_true(json_object_get(client, "all_squash")) ? ", all squash" : "",
                     json_is_true(json_object_get(client, "secure")) ? "" : ", insecure");
    }
}

/* To say that it is not exported would mislead, since clients mount it. */
static bool check_is_no_name(const struct export_request *request) {
    const struct config *config = request->action->server->generation->config;
    const char *path = request->asked->key.name;
    if (request->old || request->written)
        return true;
    for (size_t index = 0; index < config->exports_count; index++)
        if (strcmp(config->exports[index].nfs.name, path) == 0)
            return fail(&request->action->error, EINVAL,
                        "%.200s is the name of the export %.200s; give that path", path,
                        config->exports[index].path.text);
    return true;
}

static bool show_one(const struct export_request *request) {
    struct action *action = request->action;
    const char *path = request->asked->key.name;
    if (!check_is_no_name(request))
        return false;
    if (!find_export(action->server->generation->config, path))
        return fail(&action->error, ENOENT,
                    "%.300s is not exported; 'penstock export show' lists the exports", path);
    set_result(action, path);
    print_export(action, action->result);
    return true;
}

static bool run_request(struct action *action, bool (*run)(const struct export_request *request)) {
    struct export_request request;
    bool has_succeeded = open_request(&request, action) && run(&request);
    provision_release(request.asked);
    return has_succeeded;
}

bool export_show_action(struct action *action) {
    if (json_object_get(action->request, "settings"))
        return run_request(action, show_one);
    json_t *list = describe_exports(action->server->generation, NULL);
    for (size_t index = 0; index < json_array_size(list); index++)
        print_export(action, json_array_get(list, index));
    action->result = json_pack("{so}", "exports", list);
    return true;
}

/* ---- Changing ---- */

/* Takes the document over, and removes the record if that has no clients. The record is stored
 * first, because the locks of a removed export cannot be brought back. */
static bool replace_record(const struct export_request *request, json_t *document) {
    struct action *action = request->action;
    struct provision *record = NULL;
    if (document && json_array_size(clients_of(document)) == 0)
        json_decref(document);
    else if (!(record = action_make_record(action, PROVISION_EXPORT, document)))
        return false;
    struct record_change change;
    if (!change_prepare(&change, action, &request->asked->key, record))
        return false;
    if (change_store(&change)) {
        if (server_set_endpoints(action->server, change.next->config, &action->error)) {
            change_switch(&change);
            return true;
        }
        change_undo_store(&change);
    }
    change_abandon(&change);
    return false;
}

/* The option that contradicts the export, or NULL. One that was not given contradicts nothing. */
static const char *contradiction(const struct export_description *has,
                                 const struct config_export *asked) {
    if (asked->name.text && strcmp(has->name, asked->nfs.name) != 0)
        return "--name";
    if (asked->fsid.text && (!has->fsid || strcmp(has->fsid, asked->nfs.fsid) != 0))
        return "--fsid";
    if (asked->listen && !has_same_addresses(has, &asked->nfs))
        return "--listen";
    if (asked->nfs.crossmnt && !has->crossmnt)
        return "--crossmnt";
    return asked->nfs.manage_gids && !has->manage_gids ? "--manage-gids" : NULL;
}

static bool has_same_rights(const struct export_client *a, const struct export_client *b) {
    return a->read_only == b->read_only && a->root_squash == b->root_squash &&
           a->all_squash == b->all_squash && a->secure == b->secure && a->anonuid == b->anonuid &&
           a->anongid == b->anongid;
}

static const struct export_client *written_client(const struct export_request *request,
                                                  const struct export_client *asked) {
    return request->written ? find_export_client(&request->written->nfs, asked) : NULL;
}

static bool refuse_written(const struct export_request *request, const char *what) {
    return fail(&request->action->error, EEXIST,
                "the configuration exports %.200s to %.200s; change that there, and use 'penstock "
                "apply'",
                request->asked->key.name, what);
}

/* Puts the command's client number `index` into `clients`, which starts as a copy of the record's.
 */
static bool add_client(const struct export_request *request, json_t *clients, size_t index) {
    const struct export_client *asked = &request->asked->export->nfs.clients[index],
                               *written = written_client(request, asked);
    if (written)
        return has_same_rights(written, asked) ||
               refuse_written(request, export_client_text(asked).text);
    json_t *entry = json_array_get(clients_of(request->asked->document), index);
    const struct export_description *old = request->old ? &request->old->export->nfs : NULL;
    const struct export_client *earlier = old ? find_export_client(old, asked) : NULL;
    if (earlier && has_same_rights(earlier, asked))
        return true;
    if (earlier && !request_text(request->action, "replace_access"))
        return fail(&request->action->error, EEXIST,
                    "%.200s is exported to %.200s with other options; repeat those, or add "
                    "--replace-access",
                    old->path, export_client_text(asked).text);
    return (earlier ? json_array_set(clients, (size_t)(earlier - old->clients), entry)
                    : json_array_append(clients, entry)) == 0 ||
           fail_for_memory(&request->action->error);
}

static json_t *document_to_add_to(const struct export_request *request) {
    if (request->old)
        return json_deep_copy(request->old->document);
    json_t *document = json_deep_copy(request->asked->document);
    json_array_clear(clients_of(document));
    json_object_set_new(document, "extends_file", json_boolean(request->written));
    return document;
}

/* Other machines would be refused, whatever the export's clients are. */
static bool check_privacy(const struct export_request *request) {
    const struct export_description *asked = &request->asked->export->nfs;
    bool is_private = request->action->server->generation->base->private_uses & USE_NFS_TCP;
    for (size_t index = 0; is_private && index < asked->listen_count; index++)
        if (!address_is_loopback(&asked->listen[index]))
            return fail(&request->action->error, EACCES,
                        "this server's exports admit only users of this machine; add --listen "
                        "127.0.0.1, or serve with --allow or without private_exports");
    return true;
}

static bool add(const struct export_request *request) {
    struct action *action = request->action;
    const char *path = request->asked->key.name;
    const struct config_export *running = find_export(action->server->generation->config, path);
    const char *difference = running ? contradiction(&running->nfs, request->asked->export) : NULL;
    if (difference)
        return fail(&action->error, EEXIST,
                    "%.300s is exported, and its %s differs; remove the export first", path,
                    difference);
    if (!running && request->old)
        return fail(&action->error, EEXIST,
                    "%.300s has clients that were added to an export which the configuration now "
                    "lacks; use 'penstock export remove' first",
                    path);
    json_t *document = document_to_add_to(request);
    bool is_allowed =
        running || (check_privacy(request) && provision_check_directory(action, path));
    for (size_t index = 0; is_allowed && index < request->asked->export->clients_count; index++)
        is_allowed = add_client(request, clients_of(document), index);
    bool has_changed = request->old ? !json_equal(document, request->old->document)
                                    : json_array_size(clients_of(document)) > 0;
    if (!is_allowed || !has_changed)
        json_decref(document);
    if (!is_allowed || (has_changed && !replace_record(request, document)))
        return false;
    set_result(action, path);
    action_conclude(action, has_changed, "%.900s is exported", path);
    action_print_urls(action, action->result);
    return true;
}

bool export_add_action(struct action *action) {
    return run_request(action, add);
}

static bool remove_clients(const struct export_request *request) {
    struct action *action = request->action;
    const struct export_description *asked = &request->asked->export->nfs;
    bool removes_all = !json_object_get(action->request, "clients"), has_changed = false;
    if (!check_is_no_name(request))
        return false;
    if (removes_all && request->written)
        return refuse_written(request, "its clients");
    for (size_t index = 0; index < asked->client_count; index++)
        if (written_client(request, &asked->clients[index]))
            return refuse_written(request, export_client_text(&asked->clients[index]).text);
    if (request->old) {
        const struct export_description *old = &request->old->export->nfs;
        json_t *document = json_deep_copy(request->old->document);
        for (size_t index = old->client_count; index-- > 0;)
            if (removes_all || find_export_client(asked, &old->clients[index]))
                json_array_remove(clients_of(document), index);
        has_changed = !json_equal(document, request->old->document);
        if (!has_changed)
            json_decref(document);
        else if (!replace_record(request, document))
            return false;
    }
    set_result(action, asked->path);
    return action_conclude(action, has_changed, "%.900s is %s exported%s", asked->path,
                           has_changed ? "no longer" : "not",
                           removes_all ? "" : " to those clients");
}

bool export_remove_action(struct action *action) {
    return run_request(action, remove_clients);
}
