#include "nfs/files/shard/turn.h"

#include "nfs/files/volume.h"
#include "nfs/wire/v4.h"

struct rpc_export *file_rpc_export(const struct file *file) {
    return &file->entry->tree->rpc;
}

bool file_take_turn(const struct file *file, struct rpc_call *call, struct rpc_turn turn) {
    turn.export = file_rpc_export(file);
    turn.is_only_export = !export_at(file->caller.layer, 1);
    return rpc_take_turn(call, &turn);
}

static enum rpc_outcome outcome_of(uint32_t status) {
    switch (status) {
    case NFS4_OK:
        return RPC_OUTCOME_GOOD;
    case NFS4ERR_DELAY:
    case NFS4ERR_GRACE:
        return RPC_OUTCOME_DELAYED;
    case NFS4ERR_IO:
    case NFS4ERR_NOSPC:
    case NFS4ERR_DQUOT:
    case NFS4ERR_SERVERFAULT:
    case NFS4ERR_BADXDR:
        return RPC_OUTCOME_ERROR;
    default:
        return RPC_OUTCOME_DECLINED;
    }
}

static enum rpc_failure failure_of(uint32_t status) {
    switch (status) {
    case NFS4ERR_IO:
        return RPC_FAILURE_IO;
    case NFS4ERR_NOSPC:
        return RPC_FAILURE_SPACE;
    case NFS4ERR_DQUOT:
        return RPC_FAILURE_QUOTA;
    default:
        return RPC_NO_FAILURE;
    }
}

void file_report_status(struct rpc_call_report *report, uint32_t status) {
    report->status = status;
    report->outcome = outcome_of(status);
    report->failure = failure_of(status);
}

void file_report_transfer(struct rpc_call_report *report, const struct file_transfer *transfer) {
    if (!transfer->done) /* it never started */
        return;
    uint32_t moved_bytes = transfer->code ? 0 : transfer->transferred_bytes;
    if (transfer->action == FILE_READ) {
        report->read_count++;
        report->read_bytes += moved_bytes;
    } else if (transfer->action == FILE_WRITE) {
        report->write_count++;
        report->written_bytes += moved_bytes;
    }
}
