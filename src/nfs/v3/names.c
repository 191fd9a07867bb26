/* The version 3 procedures that find, make, move and remove names. */
#include "nfs/v3/call.h"

/* Any length is decoded, because the file layer checks a name and has the right error for it. */
static struct xdr_bytes get_name(struct xdr_reader *arguments) {
    return xdr_get_opaque(arguments, UINT32_MAX);
}

static void decode_name(struct v3_call *call, struct xdr_reader *arguments) {
    call->name = get_name(arguments);
}

static enum nfs3_status run_lookup(struct v3_call *call, struct xdr_writer *results) {
    int code = file_lookup(&call->file, call->name, &call->other);
    if (code)
        return v3_status(code);
    v3_put_handle(results, &call->other.handle);
    v3_put_post_op_attr(results, &call->other.attributes);
    v3_put_post_op_attr(results, &call->file.attributes);
    return NFS3_OK;
}

static enum nfs3_status run_readlink(struct v3_call *call, struct xdr_writer *results) {
    uint8_t target[FILE_LINK_BYTES_MAX];
    uint32_t length_bytes = 0;
    int code = file_read_link(&call->file, target, &length_bytes);
    if (code)
        return v3_status(code);
    v3_put_post_op_attr(results, &call->file.attributes);
    rpc_put_payload(call->rpc, target, length_bytes);
    return NFS3_OK;
}

/* ---- Making ---- */

static void decode_create(struct v3_call *call, struct xdr_reader *arguments) {
    struct file_creation *creation = &call->creation;
    decode_name(call, arguments);
    creation->type = S_IFREG;
    uint32_t mode = xdr_get_at_most(arguments, NFS3_EXCLUSIVE);
    if (mode == NFS3_EXCLUSIVE) {
        creation->rule = FILE_EXCLUSIVE;
        creation->verifier = xdr_get64(arguments);
    } else {
        creation->rule = mode == NFS3_GUARDED ? FILE_GUARDED : FILE_UNCHECKED;
        v3_get_sattr(call, arguments, &creation->changes);
    }
}

static void decode_mkdir(struct v3_call *call, struct xdr_reader *arguments) {
    decode_name(call, arguments);
    call->creation.type = S_IFDIR;
    v3_get_sattr(call, arguments, &call->creation.changes);
}

static void decode_symlink(struct v3_call *call, struct xdr_reader *arguments) {
    decode_name(call, arguments);
    call->creation.type = S_IFLNK;
    v3_get_sattr(call, arguments, &call->creation.changes);
    call->creation.link_target = xdr_get_payload(arguments);
}

static void decode_mknod(struct v3_call *call, struct xdr_reader *arguments) {
    static const uint32_t types[] = {[NFS3_BLOCK_DEVICE] = S_IFBLK,
                                     [NFS3_CHARACTER_DEVICE] = S_IFCHR,
                                     [NFS3_SOCKET] = S_IFSOCK,
                                     [NFS3_FIFO] = S_IFIFO};
    struct file_creation *creation = &call->creation;
    decode_name(call, arguments);
    creation->type = types[xdr_get_at_most(arguments, NFS3_FIFO)];
    if (!creation->type) {
        call->status = NFS3ERR_BADTYPE;
        return;
    }
    v3_get_sattr(call, arguments, &creation->changes);
    if (S_ISBLK(creation->type) || S_ISCHR(creation->type)) {
        creation->device_major = xdr_get32(arguments);
        creation->device_minor = xdr_get32(arguments);
    }
}

static enum nfs3_status run_creation(struct v3_call *call, struct xdr_writer *results) {
    int code = file_create(&call->file, call->name, &call->creation, &call->other);
    if (code)
        return v3_status(code);
    xdr_put_bool(results, true);
    v3_put_handle(results, &call->other.handle);
    v3_put_post_op_attr(results, &call->other.attributes);
    v3_put_file_wcc_data(results, &call->file);
    return NFS3_OK;
}

/* ---- Removing, moving and linking ---- */

static enum nfs3_status run_removal(struct v3_call *call, struct xdr_writer *results) {
    bool is_directory = call->rpc->header.procedure == NFS3_RMDIR;
    int code = file_remove(&call->file, call->name,
                           is_directory ? FILE_REMOVE_DIRECTORY : FILE_REMOVE_FILE);
    v3_put_file_wcc_data(results, &call->file);
    return v3_status(code);
}

static void decode_new_name(struct v3_call *call, struct xdr_reader *arguments) {
    call->other_handle = xdr_get_opaque(arguments, NFS3_HANDLE_BYTES_MAX);
    call->other_name = get_name(arguments);
}

static void decode_rename(struct v3_call *call, struct xdr_reader *arguments) {
    decode_name(call, arguments);
    decode_new_name(call, arguments);
}

static enum nfs3_status run_rename(struct v3_call *call, struct xdr_writer *results) {
    int code = file_rename(&call->file, call->name, &call->other, call->other_name);
    v3_put_file_wcc_data(results, &call->file);
    v3_put_file_wcc_data(results, &call->other);
    return v3_status(code);
}

static enum nfs3_status run_link(struct v3_call *call, struct xdr_writer *results) {
    int code = file_link(&call->file, &call->other, call->other_name);
    v3_put_post_op_attr(results, &call->file.attributes);
    v3_put_file_wcc_data(results, &call->other);
    return v3_status(code);
}

const struct v3_procedure v3_lookup = {decode_name, run_lookup, V3_POST_OP_ATTR, V3_IDEMPOTENT};
const struct v3_procedure v3_readlink = {NULL, run_readlink, V3_POST_OP_ATTR, V3_IDEMPOTENT};
const struct v3_procedure v3_create = {decode_create, run_creation, V3_WCC_DATA, V3_NON_IDEMPOTENT};
const struct v3_procedure v3_mkdir = {decode_mkdir, run_creation, V3_WCC_DATA, V3_NON_IDEMPOTENT};
const struct v3_procedure v3_symlink = {decode_symlink, run_creation, V3_WCC_DATA,
                                        V3_NON_IDEMPOTENT};
const struct v3_procedure v3_mknod = {decode_mknod, run_creation, V3_WCC_DATA, V3_NON_IDEMPOTENT};
const struct v3_procedure v3_remove = {decode_name, run_removal, V3_WCC_DATA, V3_NON_IDEMPOTENT};
const struct v3_procedure v3_rmdir = {decode_name, run_removal, V3_WCC_DATA, V3_NON_IDEMPOTENT};
const struct v3_procedure v3_rename = {decode_rename, run_rename, V3_RENAME_WCC_DATA,
                                       V3_NON_IDEMPOTENT};
const struct v3_procedure v3_link = {decode_new_name, run_link, V3_LINK_WCC_DATA,
                                     V3_NON_IDEMPOTENT};
