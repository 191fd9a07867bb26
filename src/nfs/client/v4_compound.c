/* Encodes the start of a COMPOUND call, and decodes the start of its reply (RFC 8881, section
 * 16.2). */
#include "nfs/client/v4.h"

void nfs4_put_compound(struct nfs_client *client, struct xdr_writer *call, uint32_t count) {
    nfs_put_call(client, call, NFS4_PROGRAM, NFS4_VERSION, NFS4_PROCEDURE_COMPOUND);
    xdr_put32(call, 0); /* no tag */
    xdr_put32(call, client->session.minor_version);
    xdr_put32(call, count);
}

void nfs4_put_sequence(struct nfs_client *client, struct xdr_writer *call, uint32_t session_slot,
                       uint32_t count) {
    const struct nfs_session *session = &client->session;
    nfs4_put_compound(client, call, 1 + count);
    xdr_put32(call, NFS4_OP_SEQUENCE);
    xdr_put_fixed(call, session->id, sizeof session->id);
    xdr_put32(call, session->sequences[session_slot] + 1);
    xdr_put32(call, session_slot);
    xdr_put32(call, client->file_info.calls_max - 1);
    xdr_put_bool(call, false); /* sa_cachethis: no call is resent in the same session */
}

void nfs4_put_operation_on(struct nfs_client *client, struct xdr_writer *call,
                           uint32_t session_slot, const struct remote_handle *handle,
                           uint32_t count, enum nfs4_operation operation) {
    nfs4_put_sequence(client, call, session_slot, 1 + count);
    xdr_put32(call, NFS4_OP_PUTFH);
    nfs_put_handle(handle, call);
    xdr_put32(call, operation);
}

void nfs4_next_result(struct xdr_reader *results) {
    xdr_get32(results);
    xdr_get_at_most(results, NFS4_OK);
}

uint32_t nfs4_get_compound(struct xdr_reader *results) {
    uint32_t status = xdr_get32(results);
    xdr_get_opaque(results, NFS4_OPAQUE_BYTES_MAX);
    xdr_get32(results);
    if (!status)
        nfs4_next_result(results);
    return status;
}

/* A session slot's sequence id advances whenever SEQUENCE succeeds, even if a later operation fails
 * (RFC 8881, section 2.10.6.1). */
uint32_t nfs4_get_sequence(struct nfs_client *client, struct xdr_reader *results,
                           uint32_t session_slot) {
    uint32_t status = nfs4_get_compound(results);
    if (status) {
        bool has_passed = xdr_unread_bytes(results) && (uint32_t)xdr_get64(results) == NFS4_OK;
        client->session.sequences[session_slot] += has_passed;
        return status;
    }
    client->session.sequences[session_slot]++;
    xdr_take(results, NFS4_SEQUENCE_RESULT_BYTES);
    nfs4_next_result(results);
    return NFS4_OK;
}

uint32_t nfs4_get_operation_on(struct nfs_client *client, struct xdr_reader *results,
                               uint32_t session_slot) {
    uint32_t status = nfs4_get_sequence(client, results, session_slot);
    if (!status)
        nfs4_next_result(results);
    return status;
}
