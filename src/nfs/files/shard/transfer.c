/* Checks a read, a write or a commit, finds its open file, and passes it to read.c or write.c. */
#include "nfs/files/shard/cache.h"

static int check_transfer(struct file_transfer *transfer) {
    if (transfer->file->handle.length_bytes == 0) { /* an export's root */
        transfer->wrong_type = S_IFDIR;
        return EISDIR;
    }
    if (transfer->action != FILE_READ && transfer->file->read_only)
        return EROFS;
    if (transfer->action == FILE_WRITE &&
        transfer->offset_bytes > FILE_SIZE_BYTES_MAX - transfer->length_bytes)
        return EFBIG;
    return 0;
}

void file_start(struct file_transfer *transfer) {
    transfer->wrong_type = 0;
    transfer->transferred_bytes = 0;
    transfer->at_end = false;
    transfer->verifier = 0;
    transfer->before.mode = transfer->after.mode = 0;
    transfer->code = check_transfer(transfer);
    if (!transfer->code && !file_cache_attach(transfer))
        transfer->code = EAGAIN;
    if (transfer->code)
        transfer->done(transfer);
    else if (transfer->action == FILE_READ)
        file_start_read(transfer);
    else
        file_start_write_or_commit(transfer);
}
