/* Decides which clients an export admits, and logs why it refuses one. */
#include "base/log.h"
#include "nfs/files/layer.h"

#include <errno.h>

static unsigned precedence(const struct export_client *client) {
    return client->is_anyone ? 0 : client->from.prefix_bits + 1;
}

/* A wildcard stands for the addresses of its own family, as it does for the listener. */
static bool is_served_on(const struct export_description *export, struct address local) {
    address_set_port(&local, 0);
    for (size_t index = 0; index < export->listen_count; index++)
        if (address_covers(&export->listen[index], &local))
            return true;
    return export->listen_count == 0;
}

static const struct export_client *entry_for(const struct export_description *export,
                                             const struct address *remote) {
    const struct export_client *best = NULL;
    for (size_t index = 0; index < export->client_count; index++) {
        const struct export_client *client = &export->clients[index];
        if ((client->is_anyone || network_contains(&client->from, remote)) &&
            (!best || precedence(client) > precedence(best)))
            best = client;
    }
    return best;
}

const struct export_client *export_admits(const struct export_description *export,
                                          const struct rpc_origin *origin) {
    if (!is_served_on(export, origin->local))
        return NULL;
    const struct export_client *client = entry_for(export, &origin->remote);
    if (client && client->secure && !origin->is_privileged)
        return NULL;
    return client;
}

void export_log_refusal(const struct export_description *export, const struct rpc_origin *origin) {
    struct address_text client = address_text(&origin->remote);
    if (!entry_for(export, &origin->remote))
        log_warning("NFS: refused %s access to %s: its address is not among the export's clients; "
                    "add it to 'clients' or --allow",
                    client.text, export->path);
    else if (!is_served_on(export, origin->local))
        log_warning("NFS: refused %s access to %s: the export is not served on %s; add that "
                    "address to its 'listen'",
                    client.text, export->path, address_host_text(&origin->local).text);
    else
        log_warning("NFS: refused %s access to %s: the export is secure, and needs a port below "
                    "1024%s; connect as root%s, or serve it with --insecure or 'secure: false'",
                    client.text, export->path, origin->is_rdma ? " on the built-in iWARP too" : "",
                    origin->is_rdma ? " with proto=tcp" : "");
}

/* It logs one line. It prefers an export that lists the client's address, since the client probably
 * meant that one. */
void exports_log_refusal(struct file_layer *layer, const struct rpc_origin *origin,
                         const char *path) {
    const struct export_description *export, *meant = NULL;
    for (size_t index = 0; (export = file_layer_export(layer, index)); index++) {
        bool is_related = path_below(export->path, path) || path_below(path, export->path);
        if (!is_related || export_admits(export, origin))
            continue;
        if (!meant || entry_for(export, &origin->remote))
            meant = export;
    }
    if (meant)
        export_log_refusal(meant, origin);
}

bool export_has_writer(const struct export_description *export) {
    for (size_t index = 0; index < export->client_count; index++)
        if (!export->clients[index].read_only)
            return true;
    return false;
}

bool export_check_link(const struct export_description *export, const char *top, const char *link,
                       struct error *error) {
    const char *rest = path_below(top, link);
    if (!rest || !*rest)
        return true;
    return fail(error, ELOOP,
                "%.150s is a symbolic link inside the export %.150s, whose clients may have made "
                "it; put the real thing there, or give the real path",
                link, export->path);
}
