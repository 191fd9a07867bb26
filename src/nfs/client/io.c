/* Calls on the content of the open file. Unlike steps, many may be in flight at once, and the owner
 * decides what to send again. */
#include "nfs/client/private.h"

#include <errno.h>

static uint32_t parse_io(struct rpc_request *request, struct xdr_reader *results) {
    struct nfs_io *io = container_of(request, struct nfs_io, request);
    io->client->ops->get_io(io, results);
    return io->action == NFS_READ && !io->status ? io->moved_bytes : 0;
}

/* Checks a reply that the server calls a success, and notes what it says of the file. Returns 0 or
 * one of the client's own statuses. */
static uint32_t accept_results(struct nfs_io *io) {
    struct nfs_client *client = io->client;
    bool has_attributes = io->action == NFS_REFRESH || io->action == NFS_SEEK;
    if (has_attributes && client->attributes.size_bytes < io->least_size_bytes)
        return NFS_STATUS_SHRUNK;
    if (io->moved_bytes > io->length_bytes)
        return NFS_STATUS_MALFORMED;
    if (io->action == NFS_REFRESH)
        nfs_update_file_info(client);
    if (io->action == NFS_WRITE)
        client->file_info.size_bytes =
            max64(client->file_info.size_bytes, io->offset_bytes + io->moved_bytes);
    bool moves_data = io->action == NFS_READ || io->action == NFS_WRITE;
    return moves_data && !io->moved_bytes && !io->at_end ? NFS_STATUS_MALFORMED : 0;
}

static enum nfs_outcome classify_io(struct nfs_io *io, struct error *why) {
    if (io->request.status != RPC_SUCCESS) {
        /* Whether the server has counted this call in its session is unknown, so start afresh. */
        fail(why, EPROTO, "%s", rpc_status_text(io->request.status));
        nfs_disconnect(io->client, why, false);
        return NFS_FAILED;
    }
    if (!io->status)
        io->status = accept_results(io);
    enum nfs_outcome outcome = io->status ? nfs_classify_status(io->status, why) : NFS_DONE;
    if (outcome == NFS_LOST)
        nfs_disconnect(io->client, why, false);
    return outcome;
}

static void io_done(struct rpc_request *request, bool is_lost) {
    struct nfs_io *io = container_of(request, struct nfs_io, request);
    struct error why;
    io->client->busy_session_slots &= ~(UINT64_C(1) << io->session_slot);
    if (!is_lost)
        io->xid = 0;
    io->done(io, is_lost ? NFS_LOST : classify_io(io, &why), &why);
}

static enum rpc_payload_direction payload_direction(enum nfs_action action) {
    if (action == NFS_READ)
        return RPC_RECEIVES_PAYLOAD;
    return action == NFS_WRITE ? RPC_SENDS_PAYLOAD : RPC_NO_PAYLOAD;
}

void nfs_client_submit(struct nfs_client *client, struct nfs_io *io) {
    struct rpc_request *request = &io->request;
    io->client = client;
    io->moved_bytes = 0;
    io->at_end = false;
    io->least_size_bytes = client->file_info.size_bytes;
    io->session_slot = (uint32_t)__builtin_ctzll(~client->busy_session_slots);
    client->busy_session_slots |= UINT64_C(1) << io->session_slot;
    struct xdr_writer call = xdr_writer(io->message, sizeof io->message);
    client->ops->put_io(io, &call);
    if (io->xid)
        put_be32(io->message, io->xid);
    io->xid = get_be32(io->message);
    request->message = (struct iovec){io->message, xdr_written_bytes(&call)};
    request->direction = payload_direction(io->action);
    request->payload = io->data;
    request->payload_bytes = io->length_bytes;
    request->parse = parse_io;
    request->done = io_done;
    rpc_client_send(client->connection, request);
}
