/* Looks a path up one name at a time, following symbolic links, and starts the opening or the path
 * operation at its end. */
#include "base/path.h"
#include "base/text.h"
#include "nfs/client/private.h"

#include <errno.h>
#include <stdio.h>

static bool is_at_end(const struct nfs_client *client) {
    return client->rest[strspn(client->rest, "/")] == '\0';
}

static void reach_end_of_path(struct nfs_client *client, bool exists) {
    client->is_past_walk = true;
    if (client->operation->intent == NFS_OPEN)
        nfs_open_and_extend(client);
    else
        nfs_start_operation(client, exists);
}

/* A target that starts at the root is taken to be a path on the server, as the URL's is. */
static uint32_t follow_link(struct nfs_client *client, uint32_t status) {
    struct xdr_bytes link_target = client->link_target;
    if (status)
        return status;
    if (!link_target.length_bytes || memchr(link_target.bytes, 0, link_target.length_bytes))
        return NFS_STATUS_MALFORMED;
    bool is_absolute = link_target.bytes[0] == '/';
    int kept_bytes = is_absolute ? 0 : (int)((const char *)client->name.bytes - client->path);
    char path[sizeof client->path];
    if (snprintf(path, sizeof path, "%.*s%.*s%s", kept_bytes, client->path,
                 (int)link_target.length_bytes, link_target.bytes,
                 client->rest) >= (int)sizeof path)
        return NFS4ERR_NAMETOOLONG;
    text_copy(client->path, sizeof client->path, path);
    client->rest = client->path + kept_bytes;
    client->handle = client->directory;
    if (++client->links_followed > PATH_LINKS_MAX)
        nfs_fail_step(client, ELOOP, "its path has too many symbolic links");
    else if (is_absolute)
        nfs_send_step(client, client->ops->find_start(client));
    else
        nfs_walk(client);
    return 0;
}

static uint32_t attributes_read(struct nfs_client *client, uint32_t status) {
    if (status) {
        nfs_consider_fallback(client, status);
        return status;
    }
    if (client->attributes.type == NFS4_SYMBOLIC_LINK && client->name.length_bytes)
        nfs_send_step_then(client, &client->ops->readlink, follow_link);
    else if (!is_at_end(client))
        nfs_walk(client);
    else if (*client->rest && client->attributes.type != NFS4_DIRECTORY)
        return NFS4ERR_NOTDIR;
    else
        reach_end_of_path(client, true);
    return 0;
}

static uint32_t looked_up(struct nfs_client *client, uint32_t status);

/* NFS4ERR_EXIST is no failure: another client may have created the file meanwhile. */
static uint32_t created(struct nfs_client *client, uint32_t status) {
    client->has_created = true;
    return nfs_send_step_if_ok(client, status == NFS4ERR_EXIST ? 0 : status, &client->ops->lookup,
                               looked_up);
}

static uint32_t not_found(struct nfs_client *client) {
    enum nfs_intent intent = client->operation->intent;
    if (!*client->rest && intent == NFS_OPEN && client->options.creates && !client->has_created) {
        client->changes = (struct remote_changes){CHANGE_MODE, .mode = nfs_new_file_mode()};
        nfs_send_step_then(client, &client->ops->create, created);
    } else if (!*client->rest && intent >= NFS_REPLACE && intent <= NFS_SWEEP) {
        reach_end_of_path(client, false);
    } else {
        /* If only the last name is missing, this version did find the directory, and the other
         * would do no better. */
        if (!is_at_end(client) || intent == NFS_LIST)
            nfs_consider_fallback(client, NFS4ERR_NOENT);
        if (!client->links_followed)
            return NFS4ERR_NOENT;
        nfs_fail_step(client, ENOENT, "a symbolic link leads to %.150s: %s", client->path,
                      errno_text(ENOENT));
    }
    return 0;
}

static uint32_t looked_up(struct nfs_client *client, uint32_t status) {
    if (status == NFS4ERR_NOENT)
        return not_found(client);
    nfs_consider_fallback(client, status);
    /* In version 3, ".." of an export's root is that root itself. */
    if (!status && nfs_name_is(client->name, "..") &&
        client->handle.length_bytes == client->directory.length_bytes &&
        memcmp(client->handle.bytes, client->directory.bytes, client->handle.length_bytes) == 0) {
        nfs_fail_step(client, EXDEV, "a symbolic link or '..' leads out of the export");
        return 0;
    }
    return nfs_send_step_if_ok(client, status, &client->ops->getattr, attributes_read);
}

void nfs_walk(struct nfs_client *client) {
    do {
        const char *name = client->rest + strspn(client->rest, "/");
        client->name = (struct xdr_bytes){(const uint8_t *)name, (uint32_t)strcspn(name, "/")};
        client->rest = name + client->name.length_bytes;
    } while (nfs_name_is(client->name, "."));
    client->directory = client->handle;
    if (client->name.length_bytes)
        nfs_send_step_then(client, &client->ops->lookup, looked_up);
    else
        nfs_send_step_then(client, &client->ops->getattr, attributes_read);
}
