/* Turns a server's status into an outcome, an errno value and a message for the user. */
#include "nfs/client/private.h"

#include <errno.h>

static const struct status_row {
    uint32_t status;
    enum nfs_outcome outcome;
    int code;
    const char *text; /* NULL for the code's own */
} statuses[] = {
    {NFS4ERR_PERM, NFS_FAILED, EPERM, "the server does not permit it"},
    {NFS4ERR_NOENT, NFS_FAILED, ENOENT, NULL},
    {NFS4ERR_IO, NFS_FAILED, EIO, "the server reports an I/O error"},
    {NFS4ERR_NXIO, NFS_FAILED, ENXIO, NULL},
    {NFS4ERR_ACCESS, NFS_FAILED, EACCES,
     "permission denied; check the file's mode, and that the export admits this host and user"},
    {NFS4ERR_WRONGSEC, NFS_FAILED, EACCES, "the export wants Kerberos, which this client lacks"},
    {NFS4ERR_EXIST, NFS_FAILED, EEXIST, NULL},
    {NFS4ERR_FILE_OPEN, NFS_FAILED, EBUSY, "another client has the file open"},
    {NFS4ERR_DENIED, NFS_FAILED, EBUSY,
     "it is locked by another program, such as QEMU or a server; stop what holds it"},
    {NFS4ERR_NOTDIR, NFS_FAILED, ENOTDIR, NULL},
    {NFS4ERR_ISDIR, NFS_FAILED, EISDIR, NULL},
    {NFS4ERR_INVAL, NFS_FAILED, EINVAL, NULL},
    {NFS4ERR_BADNAME, NFS_FAILED, EINVAL, "the server refuses a name in the path, such as '..'"},
    {NFS4ERR_FBIG, NFS_FAILED, EFBIG, NULL},
    {NFS4ERR_NOSPC, NFS_FAILED, ENOSPC, "the server's disk is full"},
    {NFS4ERR_DQUOT, NFS_FAILED, EDQUOT, NULL},
    {NFS4ERR_ROFS, NFS_FAILED, EROFS, "the export is read-only"},
    {NFS4ERR_NAMETOOLONG, NFS_FAILED, ENAMETOOLONG, NULL},
    {NFS4ERR_STALE, NFS_FAILED, ESTALE, "the file or its export is gone"},
    {NFS4ERR_BADHANDLE, NFS_FAILED, ESTALE, "the server no longer knows the file's handle"},
    {NFS4ERR_NOTSUPP, NFS_FAILED, EOPNOTSUPP, NULL},
    {NFS4ERR_LOCKED, NFS_FAILED, EBUSY, "another client has locked the file"},
    {NFS4ERR_SHARE_DENIED, NFS_FAILED, EBUSY,
     "another client is writing to it; stop that one, or if it has died, wait 90 s for its lease "
     "to end"},
    {NFS4ERR_MINOR_VERS_MISMATCH, NFS_FAILED, EPROTONOSUPPORT,
     "the server does not offer that version; leave out the option"},
    {NFS_STATUS_MALFORMED, NFS_FAILED, EPROTO, "the server's reply is malformed"},
    {NFS_STATUS_SHRUNK, NFS_FAILED, ESTALE,
     "the file has changed: it has shrunk since it was opened"},
    {NFS4ERR_DELAY, NFS_LATER, EAGAIN, "the server is busy, or the export is offline"},
    {NFS4ERR_GRACE, NFS_LATER, EAGAIN, "the server has restarted, and is in its grace period"},
};

static const uint32_t lost_state_statuses[] = {
    NFS4ERR_EXPIRED,     NFS4ERR_STALE_CLIENTID, NFS4ERR_STALE_STATEID,
    NFS4ERR_OLD_STATEID, NFS4ERR_BAD_STATEID,    NFS4ERR_BADSESSION,
    NFS4ERR_BADSLOT,     NFS4ERR_DEADSESSION,    NFS4ERR_SEQ_MISORDERED,
};

enum nfs_outcome nfs_classify_status(uint32_t status, struct error *why) {
    for (size_t index = 0; index < array_length(statuses); index++) {
        const struct status_row *row = &statuses[index];
        if (row->status == status) {
            fail(why, row->code, "%s", row->text ? row->text : errno_text(row->code));
            return row->outcome;
        }
    }
    for (size_t index = 0; index < array_length(lost_state_statuses); index++) {
        if (lost_state_statuses[index] == status) {
            fail(why, ECONNRESET, "the server has forgotten this client (NFS status %u)", status);
            return NFS_LOST;
        }
    }
    fail(why, EIO, "the server answered with NFS status %u", status);
    return NFS_FAILED;
}
