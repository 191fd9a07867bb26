/* Logs who was refused, from where, by which rule, and the cure. */
#include "base/crc32c.h"
#include "base/log.h"
#include "base/login_failures.h"
#include "base/text.h"
#include "nfs/files/export_access.h"

#include <stdarg.h>
#include <stdio.h>

/* A client that has lost its access may go on calling as fast as it can. */
#define REPEAT_NS (10 * SECOND_NS)

enum { NAME_BYTES = 256, REASON_BYTES = 1400 };

static bool is_repeated(const struct file_caller *caller, const char *what, const char *reason) {
    struct file_layer *layer = caller->layer;
    uint64_t subject =
        (uint64_t)crc32c_add(0, what, strlen(what)) << 32 | crc32c_add(0, reason, strlen(reason));
    struct memo_key key =
        memo_key(&caller->origin->remote, subject, (uint32_t)layer->table_version);
    uint64_t now_ns = resolver_now_ns(layer->resolver);
    const void *unused;
    if (memo_find(&layer->recent_refusals, &key, now_ns, &unused))
        return true;
    memo_keep(&layer->recent_refusals, &key, now_ns + REPEAT_NS, NULL);
    return false;
}

void file_log_refusal(const struct file_caller *caller, const char *what, const char *format, ...) {
    char reason[REASON_BYTES], user[sizeof "user 4294967295"] = "a caller";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    login_failure_add(caller->origin->is_rdma ? LOGIN_OVER_NFS_RDMA : LOGIN_OVER_NFS_TCP);
    if (is_repeated(caller, what, reason))
        return;
    if (caller->credential->flavour == RPC_AUTH_SYS)
        (void)snprintf(user, sizeof user, "user %u", caller->credential->uid);
    log_warning("NFS: refused %s at %s access to %.500s: %s", user,
                address_text(&caller->origin->remote).text, what, reason);
}

static void log_unlisted(const struct file_caller *caller,
                         const struct export_description *export) {
    static const char cure[] = "add it to 'clients' or --allow";
    char name[NAME_BYTES];
    if (!resolver_known_name(caller->layer->resolver, &caller->origin->remote, name, sizeof name))
        file_log_refusal(caller, export->path, "its address is not among the export's clients; %s",
                         cure);
    else if (*name)
        file_log_refusal(caller, export->path,
                         "its address is not among the export's clients, nor is its name %s; %s",
                         name, cure);
    else
        file_log_refusal(caller, export->path,
                         "its address is not among the export's clients, and has no name that "
                         "resolves back to it; %s",
                         cure);
}

/* The entry that lists the caller, or NULL. */
static const struct export_client *listing_of(const struct file_caller *caller,
                                              const struct export_description *export) {
    const struct export_client *client;
    return export_match_client(caller->layer, export, &caller->origin->remote, false, &client)
               ? NULL
               : client;
}

void export_log_refusal(const struct file_caller *caller, const struct export_description *export) {
    const struct rpc_origin *origin = caller->origin;
    const struct export_client *client = listing_of(caller, export);
    if (!export_is_served_on(export, origin->local))
        file_log_refusal(
            caller, export->path,
            "the export is not served on %s; add that address to its 'listen' or --listen",
            address_host_text(&origin->local).text);
    else if (!client)
        log_unlisted(caller, export);
    else
        file_log_refusal(caller, export->path,
                         "the export is secure for %s, and needs a port below 1024%s; connect as "
                         "root%s, or serve it with --insecure or 'secure: false'",
                         export_client_text(client).text,
                         origin->is_rdma ? " on the built-in iWARP too" : "",
                         origin->is_rdma ? " with proto=tcp" : "");
}

static bool are_related(const char *a, const char *b) {
    return path_below(a, b) || path_below(b, a);
}

/* It prefers an export that lists the client, since the client probably meant that one. */
void exports_log_refusal(const struct file_caller *caller, const char *path) {
    const struct export_description *export, *meant = NULL, *renamed = NULL;
    for (size_t index = 0; (export = file_layer_export(caller->layer, index)); index++) {
        if (!are_related(export->name, path) && !are_related(export->path, path))
            continue;
        int code = export_check_client(caller->layer, export, caller->origin, false);
        if (code == EACCES && (!meant || listing_of(caller, export)))
            meant = export;
        if (!code && !are_related(export->name, path))
            renamed = export;
    }
    if (renamed)
        file_log_refusal(caller, path,
                         "in version 4 the export %.500s has the name %.500s; mount that",
                         renamed->path, renamed->name);
    else if (meant)
        export_log_refusal(caller, meant);
    else
        file_log_refusal(caller, path, "no export is there; check the path, or export it");
}

struct export_client_text export_client_text(const struct export_client *client) {
    struct export_client_text out = {"*"};
    if (client->host)
        text_copy(out.text, sizeof out.text, client->host);
    else if (!client->is_anyone)
        (void)snprintf(out.text, sizeof out.text, "%s/%u",
                       address_host_text(&client->from.base).text, client->from.prefix_bits);
    return out;
}
