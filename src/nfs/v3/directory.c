/* READDIR and READDIRPLUS (RFC 1813, sections 3.3.16 and 3.3.17). A cookie stays valid however its
 * directory changes, so cookieverf is always zero. */
#include "nfs/v3/call.h"

enum { LIST_END_BYTES = 8 };

static void decode_listing(struct v3_call *call, struct xdr_reader *arguments) {
    struct file_listing *listing = &call->directory.listing;
    listing->with_dots = true;
    listing->with_files = call->rpc->header.procedure == NFS3_READDIRPLUS;
    listing->cookie = xdr_get64(arguments);
    xdr_get64(arguments); /* cookieverf */
    if (listing->with_files)
        xdr_get32(arguments); /* dircount, which is only a hint */
    call->results_bytes = XDR_UNIT_BYTES + min32(xdr_get32(arguments), RPC_PAYLOAD_BYTES_MAX);
}

static void put_file(struct xdr_writer *results, const struct file *file) {
    xdr_put_bool(results, file != NULL);
    if (file)
        v3_put_fattr(results, &file->attributes);
    xdr_put_bool(results, file != NULL);
    if (file)
        v3_put_handle(results, &file->handle);
}

static bool put_entry(struct file_listing *listing, const struct file_entry *entry) {
    struct v3_call *call = container_of(listing, struct v3_call, directory.listing);
    struct xdr_writer *results = &call->rpc->results;
    size_t start_bytes = xdr_written_bytes(results);
    xdr_put_bool(results, true);
    xdr_put64(results, entry->fileid);
    xdr_put_string(results, entry->name);
    xdr_put64(results, entry->cookie);
    if (listing->with_files)
        put_file(results, entry->file);
    if (xdr_room_bytes(results) < LIST_END_BYTES ||
        xdr_written_bytes(results) + LIST_END_BYTES > call->results_bytes) {
        xdr_rewind(results, start_bytes);
        return false;
    }
    call->directory.entry_count++;
    return true;
}

static enum nfs3_status run_listing(struct v3_call *call, struct xdr_writer *results) {
    struct file_listing *listing = &call->directory.listing;
    int code = file_open(&call->file);
    if (code)
        return v3_status(code);
    v3_put_post_op_attr(results, &call->file.attributes);
    xdr_put64(results, 0);
    listing->add_entry = put_entry;
    code = file_list(&call->file, listing);
    if (code)
        return v3_status(code);
    xdr_put_bool(results, false);
    xdr_put_bool(results, listing->reached_end);
    return call->directory.entry_count || listing->reached_end ? NFS3_OK : NFS3ERR_TOOSMALL;
}

const struct v3_procedure v3_readdir = {decode_listing, run_listing, V3_POST_OP_ATTR,
                                        V3_IDEMPOTENT};
const struct v3_procedure v3_readdirplus = {decode_listing, run_listing, V3_POST_OP_ATTR,
                                            V3_IDEMPOTENT};
