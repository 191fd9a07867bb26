/* What the files of the version 4 client use from each other. */
#pragma once

#include "nfs/client/private.h"

enum { NFS4_CLIENT_OVERHEAD_BYTES = 1024 }; /* around the data of a READ or a WRITE */

enum { NFS4_SEQUENCE_RESULT_BYTES = NFS4_SESSION_ID_BYTES + 20 };

/* ---- v4_compound.c ---- */

/* Starts a COMPOUND of `count` operations. */
void nfs4_put_compound(struct nfs_client *client, struct xdr_writer *call, uint32_t count);

/* Starts a COMPOUND with SEQUENCE, which `count` more operations follow. Steps use session slot 0,
 * since no I/O is in flight while they run. */
void nfs4_put_sequence(struct nfs_client *client, struct xdr_writer *call, uint32_t session_slot,
                       uint32_t count);

/* Starts a COMPOUND with SEQUENCE, PUTFH and the number of the first of `count` more operations. */
void nfs4_put_operation_on(struct nfs_client *client, struct xdr_writer *call,
                           uint32_t session_slot, const struct remote_handle *handle,
                           uint32_t count, enum nfs4_operation operation);

/* These decode what the three above encode, and return the status of the whole COMPOUND. After
 * success, the reader is at the body of the first result that the caller must decode. If an
 * operation after SEQUENCE failed, the last two leave it at the body of SEQUENCE's result. */
uint32_t nfs4_get_compound(struct xdr_reader *results);
uint32_t nfs4_get_sequence(struct nfs_client *client, struct xdr_reader *results,
                           uint32_t session_slot);
uint32_t nfs4_get_operation_on(struct nfs_client *client, struct xdr_reader *results,
                               uint32_t session_slot);

/* Steps over the next result's operation number and status, which must be NFS4_OK. */
void nfs4_next_result(struct xdr_reader *results);

/* ---- v4_session.c ---- */

void nfs4_start_session(struct nfs_client *client);

/* Encodes an OPEN as far as its opentype4. The caller adds any createhow4, and the claim. */
void nfs4_put_open(struct nfs_client *client, struct xdr_writer *call, bool creates);
uint32_t nfs4_decode_open(struct nfs_client *client, struct xdr_reader *results);
