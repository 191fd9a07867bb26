/* Between the two halves of the client in version 4: its session, and what it does to files. */
#pragma once

#include "nfs/client/private.h"

enum { NFS4_CLIENT_OVERHEAD_BYTES = 1024 }; /* around the data of a READ or a WRITE */

enum { NFS4_SEQUENCE_RESULT_BYTES = NFS4_SESSION_ID_BYTES + 20 };

/* v4_client_session.c */

void nfs4_start_session(struct nfs_client *client);

/* `count` more operations follow. Steps use slot 0, since no I/O is out while they run. */
void nfs4_put_sequence(struct nfs_client *client, struct xdr_writer *call, uint32_t session_slot,
                       uint32_t count);

/* The same, and then a handle, and the first of `count` operations on it. */
void nfs4_put_operation_on(struct nfs_client *client, struct xdr_writer *call,
                           uint32_t session_slot, const struct remote_handle *handle,
                           uint32_t count, enum nfs4_operation operation);

/* Both return the status of the whole. After success, the reader is at the result of the first
 * operation after those; after a failure past SEQUENCE, at that of SEQUENCE. */
uint32_t nfs4_get_sequence(struct nfs_client *client, struct xdr_reader *results,
                           uint32_t session_slot);
uint32_t nfs4_get_operation_on(struct nfs_client *client, struct xdr_reader *results,
                               uint32_t session_slot);
void nfs4_next_result(struct xdr_reader *results); /* on to the next one's result */

extern const struct nfs_step nfs4_close_step;

/* v4_client.c */

void nfs4_session_is_ready(struct nfs_client *client);
void nfs4_put_open(struct nfs_client *client, struct xdr_writer *call, bool creates);
uint32_t nfs4_decode_open(struct nfs_client *client, struct xdr_reader *results);
