/* What both of the client's transports do: match a reply to its request, and note why a connection
 * ended. */
#include "rpc/client_transport.h"

#include <errno.h>

void rpc_client_note_end(struct rpc_client *client, int code, const char *reason) {
    if (!client->why.code)
        fail(&client->why, code ? code : ECONNRESET, "connection to %s: %s",
             address_text(&client->address).text, reason);
}

void rpc_client_close(struct rpc_client *client, int code, const char *reason) {
    rpc_client_note_end(client, code, reason);
    client->close(client);
}

struct rpc_request *rpc_client_find(struct rpc_client *client, uint32_t xid) {
    list_each (node, &client->sent) {
        struct rpc_request *request = container_of(node, struct rpc_request, node);
        if (request->is_posted && !request->has_reply && rpc_request_xid(request) == xid)
            return request;
    }
    return NULL;
}

uint32_t rpc_request_parse(struct rpc_request *request, struct xdr_reader *reply) {
    uint32_t xid;
    request->status = rpc_get_reply(reply, &xid);
    if (xid != rpc_request_xid(request))
        request->status = RPC_MALFORMED;
    if (request->status != RPC_SUCCESS)
        return 0;
    uint32_t length_bytes = request->parse(request, reply);
    uint32_t room_bytes = request->direction == RPC_RECEIVES_PAYLOAD ? request->payload_bytes : 0;
    if (!reply->failed && length_bytes <= room_bytes)
        return length_bytes;
    request->status = RPC_MALFORMED;
    return 0;
}
