/* Sends the reply to a version 3 call, through the reply cache where its procedure needs that. */
#include "nfs/v3/call.h"

void v3_put_failure(const struct v3_call *call) {
    struct xdr_writer *results = &call->rpc->results;
    enum v3_failure_shape shape = call->procedure->failure;
    xdr_rewind(results, 0);
    xdr_put32(results, call->status);
    if (shape == V3_POST_OP_ATTR || shape == V3_LINK_WCC_DATA)
        v3_put_post_op_attr(results, &call->file.attributes);
    if (shape == V3_WCC_DATA || shape == V3_RENAME_WCC_DATA)
        v3_put_file_wcc_data(results, &call->file);
    if (shape == V3_RENAME_WCC_DATA || shape == V3_LINK_WCC_DATA)
        v3_put_file_wcc_data(results, &call->other);
}

void v3_finish(struct v3_call *call) {
    enum v3_duplicate_rule duplicate_rule = call->procedure->duplicate_rule;
    if (call->status != NFS3_OK)
        v3_put_failure(call);
    if (duplicate_rule == V3_IDEMPOTENT)
        rpc_reply(call->rpc);
    else
        reply_cache_reply(&call->cache_entry,
                          duplicate_rule == V3_NON_IDEMPOTENT && call->status != NFS3ERR_JUKEBOX);
}
