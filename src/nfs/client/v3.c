/* The client's steps and I/O in version 3 (RFC 1813). It mounts the deepest directory of the path
 * that the server will give it, and looks up the rest. A later connection only repeats FSINFO. */
#include "nfs/wire/v3.h"
#include "nfs/client/private.h"
#include "rpc/rpcbind.h"

#include <errno.h>
#include <sys/stat.h>

static const struct nfs_step mount, list_exports, find_mount_port;

static void put_call(struct nfs_client *client, struct xdr_writer *call,
                     enum nfs3_procedure procedure) {
    nfs_put_call(client, call, NFS3_PROGRAM, NFS3_VERSION, procedure);
    nfs_put_handle(&client->handle, call);
}

static void put_on_name(struct nfs_client *client, struct xdr_writer *call,
                        enum nfs3_procedure procedure) {
    nfs_put_call(client, call, NFS3_PROGRAM, NFS3_VERSION, procedure);
    nfs_put_handle(&client->directory, call);
    nfs_put_name(client, call);
}

/* ---- Mounting ---- */

/* Moves the directory to mount up by one name. Returns false if it is the root already. */
static bool mount_higher(struct nfs_client *client) {
    const char *path = client->path;
    if (client->rest == path)
        return false;
    do
        client->rest--;
    while (client->rest > path &&
           (*client->rest != '/' || client->rest - path > MOUNT_PATH_BYTES_MAX));
    return true;
}

static void encode_mount(struct nfs_client *client, struct xdr_writer *call) {
    const char *path = client->path;
    nfs_put_call(client, call, MOUNT_PROGRAM, MOUNT_VERSION, MOUNT_MNT);
    size_t length_bytes = max_size((size_t)(client->rest - path), 1);
    call->failed = length_bytes > MOUNT_PATH_BYTES_MAX;
    xdr_put_opaque(call, path, length_bytes);
}

static uint32_t decode_mount(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (status == NFS3_OK) {
        nfs_get_handle(client, results);
        nfs_redirect_steps(client, 0);
        client->is_mounted = true;
        nfs_walk(client);
        return 0;
    }
    if (!client->first_mount_status)
        client->first_mount_status = status;
    if (!*client->rest)
        return client->first_mount_status;
    if (!mount_higher(client)) /* last, try the whole path: it may be an export */
        client->rest = strchr(client->rest, '\0');
    nfs_send_step(client, &mount);
    return 0;
}

static const struct nfs_step *first_mount_step(const struct nfs_client *client) {
    return client->operation->intent == NFS_LIST && !client->options.path[1] ? &list_exports
                                                                             : &mount;
}

static const struct nfs_step *find_start(struct nfs_client *client) {
    client->rest = strchr(client->path, '\0');
    client->first_mount_status = 0;
    mount_higher(client);
    nfs_redirect_steps(client, client->options.mount_port);
    return first_mount_step(client);
}

static void encode_exports(struct nfs_client *client, struct xdr_writer *call) {
    client->may_fall_back = true;
    nfs_put_call(client, call, MOUNT_PROGRAM, MOUNT_VERSION, MOUNT_EXPORT);
}

/* The URL of an export of "/" would list the exports again, so its entries are listed instead. */
static uint32_t decode_exports(struct nfs_client *client, struct xdr_reader *results) {
    bool exports_root = false;
    while (xdr_get_bool(results)) {
        char path[MOUNT_PATH_BYTES_MAX + 1] = "";
        xdr_get_fixed(results, path, xdr_get_at_most(results, MOUNT_PATH_BYTES_MAX));
        while (xdr_get_bool(results))
            xdr_get_opaque(results, MOUNT_PATH_BYTES_MAX); /* who may mount it */
        exports_root |= strcmp(path, "/") == 0;
        if (path[0] == '/' && path[1]) {
            client->may_fall_back = false;
            client->handler->listed(client->owner, path);
        }
    }
    if (results->failed)
        return NFS_STATUS_MALFORMED;
    if (exports_root)
        nfs_send_step(client, &mount);
    else if (client->may_fall_back && client->fallback_ops)
        return NFS3ERR_NOENT; /* perhaps version 4 has some */
    else
        nfs_operation_done(client);
    return 0;
}

/* Penstock answers MOUNT on the NFS connection. Linux has a separate server for it. */
static bool seek_mount_server(struct nfs_client *client, enum rpc_status status) {
    if (client->helper_connection ||
        (status != RPC_PROGRAM_UNAVAILABLE && status != RPC_PROGRAM_MISMATCH))
        return false;
    nfs_redirect_steps(client, RPCBIND_PORT);
    nfs_send_step(client, &find_mount_port);
    return true;
}

static void encode_mount_port(struct nfs_client *client, struct xdr_writer *call) {
    nfs_put_getaddr(client, call, MOUNT_PROGRAM, MOUNT_VERSION);
}

static uint32_t decode_mount_port(struct nfs_client *client, struct xdr_reader *results) {
    uint16_t port = rpcbind_get_port(results, &client->address);
    if (!port) {
        nfs_fail_step(client, EPROTONOSUPPORT,
                      "its rpcbind lists no MOUNT server; give mountport, or try version=4");
        return 0;
    }
    nfs_redirect_steps(client, port);
    nfs_send_step(client, first_mount_step(client));
    return 0;
}

static const struct nfs_step mount = {"mount the directory of", encode_mount, decode_mount,
                                      seek_mount_server};
static const struct nfs_step list_exports = {"list", encode_exports, decode_exports,
                                             seek_mount_server};
static const struct nfs_step find_mount_port = {"mount the directory of", encode_mount_port,
                                                decode_mount_port, NULL};

static void start(struct nfs_client *client) {
    if (client->was_opened)
        nfs_reopen(client);
    else
        nfs_send_step(client, find_start(client));
}

/* ---- Names ---- */

static void encode_lookup(struct nfs_client *client, struct xdr_writer *call) {
    put_on_name(client, call, NFS3_LOOKUP);
}

static uint32_t decode_lookup(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (!status)
        nfs_get_handle(client, results);
    return status;
}

static void put_changes(const struct remote_changes *changes, struct xdr_writer *call) {
    xdr_put_bool(call, changes->kind == CHANGE_MODE);
    if (changes->kind == CHANGE_MODE)
        xdr_put32(call, changes->mode);
    for (size_t index = 0; index < 2; index++) {
        xdr_put_bool(call, changes->kind == CHANGE_OWNERS);
        if (changes->kind == CHANGE_OWNERS)
            xdr_put_fixed(call, changes->owners[index].bytes, XDR_UNIT_BYTES);
    }
    xdr_put_bool(call, changes->kind == CHANGE_SIZE);
    if (changes->kind == CHANGE_SIZE)
        xdr_put64(call, changes->size_bytes);
    xdr_put32(call, NFS3_KEEP_TIME);
    xdr_put32(call, NFS3_KEEP_TIME);
}

static void encode_create(struct nfs_client *client, struct xdr_writer *call) {
    put_on_name(client, call, NFS3_CREATE);
    xdr_put32(call, NFS3_GUARDED);
    put_changes(&client->changes, call);
}

static void encode_remove(struct nfs_client *client, struct xdr_writer *call) {
    put_on_name(client, call, NFS3_REMOVE);
}

static void encode_rename(struct nfs_client *client, struct xdr_writer *call) {
    nfs_put_call(client, call, NFS3_PROGRAM, NFS3_VERSION, NFS3_RENAME);
    nfs_put_handle(&client->directory, call);
    xdr_put_string(call, client->operation->partial.text);
    nfs_put_handle(&client->directory, call);
    nfs_put_name(client, call);
}

static void encode_readdir(struct nfs_client *client, struct xdr_writer *call) {
    nfs_put_call(client, call, NFS3_PROGRAM, NFS3_VERSION, NFS3_READDIRPLUS);
    nfs_put_handle(&client->directory, call);
    xdr_put64(call, client->cookie);
    xdr_put64(call, client->cookie_verifier);
    xdr_put32(call, nfs_listing_bytes(client)); /* dircount */
    xdr_put32(call, nfs_listing_bytes(client));
}

static uint32_t decode_readdir(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (status)
        return status;
    nfs3_skip_optional(results, NFS3_FATTR_BYTES);
    client->cookie_verifier = xdr_get64(results);
    while (xdr_get_bool(results)) {
        xdr_get64(results); /* the fileid */
        struct xdr_bytes name = xdr_get_opaque(results, UINT32_MAX);
        client->cookie = xdr_get64(results);
        /* Linux gives no attributes for a mount point. */
        const uint8_t *attributes =
            xdr_get_bool(results) ? xdr_take(results, NFS3_FATTR_BYTES) : NULL;
        if (xdr_get_bool(results))
            xdr_get_opaque(results, NFS3_HANDLE_BYTES_MAX);
        nfs_note_entry(client, name, attributes ? get_be32(attributes) : NFS3_DIRECTORY);
    }
    client->is_listed = xdr_get_bool(results);
    return 0;
}

/* ---- One file ---- */

static void encode_getattr(struct nfs_client *client, struct xdr_writer *call) {
    put_call(client, call, NFS3_GETATTR);
}

static uint64_t get_time_ns(struct xdr_reader *results) {
    uint64_t seconds = xdr_get32(results);
    return seconds * SECOND_NS + xdr_get32(results);
}

static uint32_t decode_getattr(struct nfs_client *client, struct xdr_reader *results) {
    struct remote_attributes *attributes = &client->attributes;
    uint32_t status = xdr_get32(results);
    if (status)
        return status;
    *attributes = (struct remote_attributes){.type = xdr_get32(results)};
    attributes->mode = xdr_get32(results) & ALLPERMS;
    attributes->link_count = xdr_get32(results);
    xdr_get_fixed(results, attributes->owners[0].bytes, XDR_UNIT_BYTES);
    xdr_get_fixed(results, attributes->owners[1].bytes, XDR_UNIT_BYTES);
    attributes->size_bytes = xdr_get64(results);
    xdr_take(results, 24); /* space used, device and file system */
    attributes->fileid = xdr_get64(results);
    get_time_ns(results); /* of the last access */
    attributes->modified_ns = get_time_ns(results);
    attributes->changed_ns = get_time_ns(results);
    return 0;
}

static void encode_readlink(struct nfs_client *client, struct xdr_writer *call) {
    put_call(client, call, NFS3_READLINK);
}

static uint32_t decode_readlink(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (status)
        return status;
    nfs3_skip_optional(results, NFS3_FATTR_BYTES);
    client->link_target = xdr_get_opaque(results, PATH_MAX);
    return 0;
}

static void encode_setattr(struct nfs_client *client, struct xdr_writer *call) {
    put_call(client, call, NFS3_SETATTR);
    put_changes(&client->changes, call);
    xdr_put_bool(call, false); /* no guard */
}

static void encode_access(struct nfs_client *client, struct xdr_writer *call) {
    put_call(client, call, NFS3_ACCESS);
    xdr_put32(call, NFS_ACCESS_READ | NFS_ACCESS_MODIFY);
}

static uint32_t decode_access(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (status)
        return status;
    nfs3_skip_optional(results, NFS3_FATTR_BYTES);
    client->rights = xdr_get32(results);
    return 0;
}

static void encode_fsinfo(struct nfs_client *client, struct xdr_writer *call) {
    put_call(client, call, NFS3_FSINFO);
}

static uint32_t decode_fsinfo(struct nfs_client *client, struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    if (status)
        return status;
    nfs3_skip_optional(results, NFS3_FATTR_BYTES);
    uint32_t read_bytes = xdr_get32(results);
    xdr_take(results, 8); /* rtpref and rtmult */
    client->file_info.transfer_bytes = min32(read_bytes, xdr_get32(results));
    client->file_info.calls_max = RPC_CLIENT_CALLS_MAX;
    return 0;
}

/* ---- I/O ---- */

static void put_io(struct nfs_io *io, struct xdr_writer *call) {
    static const enum nfs3_procedure procedures[] = {[NFS_READ] = NFS3_READ,
                                                     [NFS_WRITE] = NFS3_WRITE,
                                                     [NFS_COMMIT] = NFS3_COMMIT,
                                                     [NFS_REFRESH] = NFS3_GETATTR};
    put_call(io->client, call, procedures[io->action]);
    if (io->action == NFS_REFRESH)
        return;
    xdr_put64(call, io->offset_bytes);
    xdr_put32(call, io->length_bytes);
    if (io->action == NFS_WRITE) {
        xdr_put32(call, io->is_durable ? NFS3_FILE_SYNC : NFS3_UNSTABLE);
        xdr_put32(call, io->length_bytes);
    }
}

static void get_io(struct nfs_io *io, struct xdr_reader *results) {
    bool is_refresh = io->action == NFS_REFRESH;
    io->status = is_refresh ? decode_getattr(io->client, results) : xdr_get32(results);
    if (io->status || is_refresh)
        return;
    if (io->action != NFS_READ)
        nfs3_skip_optional(results, NFS3_WCC_ATTR_BYTES);
    nfs3_skip_optional(results, NFS3_FATTR_BYTES);
    if (io->action != NFS_COMMIT)
        io->moved_bytes = xdr_get32(results);
    if (io->action == NFS_READ) {
        io->at_end = xdr_get_bool(results);
        if (xdr_get32(results) != io->moved_bytes)
            xdr_reject(results);
        return;
    }
    if (io->action == NFS_WRITE && xdr_get32(results) == NFS3_UNSTABLE && io->is_durable)
        xdr_reject(results);
    io->verifier = xdr_get64(results);
}

const struct nfs_version_ops nfs3_client_ops = {
    .major_version = 3,
    .start = start,
    .find_start = find_start,
    .put_io = put_io,
    .get_io = get_io,
    .lookup = {"open", encode_lookup, decode_lookup, NULL},
    .create = {"create", encode_create, nfs3_decode_status, NULL},
    .remove = {"tidy up beside", encode_remove, nfs3_decode_status, NULL},
    .rename = {"replace", encode_rename, nfs3_decode_status, NULL},
    .readdir = {"list", encode_readdir, decode_readdir, NULL},
    .getattr = {"open", encode_getattr, decode_getattr, NULL},
    .readlink = {"open", encode_readlink, decode_readlink, NULL},
    .access = {"open", encode_access, decode_access, NULL},
    .open = {"open", encode_fsinfo, decode_fsinfo, NULL},
    .setattr = {"change", encode_setattr, nfs3_decode_status, NULL},
};
