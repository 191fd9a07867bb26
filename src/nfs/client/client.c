#include "base/crc32c.h"
#include "base/random.h"
#include "base/text.h"
#include "nfs/client/private.h"
#include "nfs/wire/v3.h"
#include "rpc/rpcbind.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FIRST_RETRY_NS (10 * MILLISECOND_NS)
enum { RETRY_DOUBLINGS_MAX = 6 };

/* ---- Connections ---- */

static void connect_again(struct nfs_client *client);

/* A first opening that fails may still succeed on a port that rpcbind knows, or in another version.
 */
static bool plan_another_attempt(struct nfs_client *client) {
    if (client->was_opened || client->is_closed_by_owner)
        return false;
    if (client->port_search == PORT_IS_SOUGHT) {
        client->port_search = PORT_WAS_SOUGHT;
        client->why = client->first_why;
        client->first_why.code = 0;
        return client->file_info.port != address_port(&client->address);
    }
    if (client->why.code == ECONNREFUSED && client->options.may_seek_port && !client->provider &&
        client->port_search == PORT_AS_GIVEN && !client->first_why.code && !client->has_had_reply) {
        client->port_search = PORT_IS_SOUGHT;
    } else if (client->may_fall_back && client->fallback_ops) {
        client->ops = client->fallback_ops;
        client->fallback_ops = NULL;
    } else {
        return false;
    }
    client->first_why = client->why;
    return true;
}

/* If the other version got no further, the first failure is the one to report. */
static struct error choose_reason(const struct nfs_client *client) {
    bool got_no_further = !client->was_opened && client->first_why.code && !client->is_mounted &&
                          client->ops == &nfs3_client_ops;
    return got_no_further ? client->first_why : client->why;
}

static void report_down(struct deferred *down_report) {
    struct nfs_client *client = container_of(down_report, struct nfs_client, down_report);
    if (plan_another_attempt(client)) {
        connect_again(client);
        return;
    }
    struct error why = choose_reason(client);
    client->state = NFS_DOWN;
    client->handler->down(client->owner, &why, client->is_refusal);
}

static bool nfs_is_connected(const struct nfs_client *client) {
    return client->state != NFS_DOWN && client->state != NFS_DISCONNECTING;
}

static void nfs_disconnect(struct nfs_client *client, const struct error *why, bool is_refusal) {
    if (!nfs_is_connected(client))
        return;
    if (client->state != NFS_TEARING_DOWN) {
        client->why = *why;
        client->is_refusal = is_refusal;
    }
    client->state = NFS_DISCONNECTING;
    timer_cancel(client->loop, &client->retry_timer);
    nfs_redirect_steps(client, 0);
    if (client->connection)
        rpc_client_close(client->connection, why->code, why->message);
    if (!client->connection_count)
        loop_defer(client->loop, &client->down_report);
}

/* A server that remembers a client waits for it after a restart, and keeps the others waiting. */
static void nfs_tear_down(struct nfs_client *client, const struct error *why, bool is_refusal) {
    bool can_send = client->state == NFS_OPENING || client->state == NFS_UP;
    if (!can_send || !client->teardown_step || client->is_step_in_flight ||
        client->busy_session_slots) {
        nfs_disconnect(client, why, is_refusal);
        return;
    }
    client->why = *why;
    client->is_refusal = is_refusal;
    client->state = NFS_TEARING_DOWN;
    timer_cancel(client->loop, &client->retry_timer);
    nfs_send_step(client, client->teardown_step);
}

void nfs_client_drop(struct nfs_client *client, const struct error *why) {
    client->is_closed_by_owner = true;
    nfs_disconnect(client, why, false);
}

void nfs_fail_step(struct nfs_client *client, int code, const char *format, ...) {
    struct error why;
    char cause[sizeof why.message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    /* Ganesha hides an export from a client that it does not admit. */
    bool may_be_denial =
        code == EACCES || code == EPERM || (code == ENOENT && client->may_fall_back);
    bool blames_port = may_be_denial && !client->is_past_walk && client->connection &&
                       client->connection->source_port >= IPPORT_RESERVED;
    fail(&why, code, "cannot %s %.150s on %s: %s%s", client->step->purpose, client->options.path,
         address_text(&client->address).text, cause,
         blames_port ? "; this client has no privileged port (below 1024), so if the export is "
                       "'secure', connect as root, or make it 'insecure'"
                     : "");
    nfs_tear_down(client, &why, true);
}

static void closed(void *owner, struct rpc_client *connection, const struct error *why) {
    struct nfs_client *client = owner;
    bool was_in_use = connection == client->connection || connection == client->helper_connection;
    if (connection == client->connection)
        client->connection = NULL;
    if (connection == client->helper_connection)
        client->helper_connection = NULL;
    client->connection_count--;
    if (was_in_use)
        nfs_disconnect(client, why, false);
    if (!client->connection_count)
        loop_defer(client->loop, &client->down_report);
}

static struct rpc_client *nfs_dial(struct nfs_client *client, const struct address *address,
                                   struct provider *provider) {
    struct error error;
    struct rpc_client *connection =
        rpc_client_dial(client->loop, address, provider, closed, client, &error);
    if (connection)
        client->connection_count++;
    else
        nfs_disconnect(client, &error, false);
    return connection;
}

void nfs_redirect_steps(struct nfs_client *client, uint16_t port) {
    if (client->helper_connection)
        rpc_client_close(client->helper_connection, 0, "it has served its purpose");
    client->helper_connection = NULL;
    struct address address = client->address;
    address_set_port(&address, port);
    if (port && nfs_is_connected(client))
        client->helper_connection = nfs_dial(client, &address, NULL);
}

static void encode_port(struct nfs_client *client, struct xdr_writer *call) {
    nfs_put_call(client, call, RPCBIND_PROGRAM, rpcbind_version_for(&client->address),
                 RPCBIND_GETADDR);
    rpcbind_put_getaddr(call, &client->address, NFS3_PROGRAM, NFS3_VERSION);
}

static uint32_t decode_port(struct nfs_client *client, struct xdr_reader *results) {
    uint16_t port = rpcbind_get_port(results, &client->address);
    if (port)
        client->file_info.port = port;
    nfs_disconnect(client, &client->first_why, false);
    return 0;
}

static void connect_again(struct nfs_client *client) {
    static const struct nfs_step find_port = {"open", encode_port, decode_port, NULL};
    client->state = NFS_OPENING;
    client->teardown_step = NULL;
    client->may_fall_back = client->is_mounted = client->is_past_walk = false;
    address_set_port(&client->address, client->file_info.port);
    if (client->port_search == PORT_IS_SOUGHT) {
        nfs_redirect_steps(client, RPCBIND_PORT);
        nfs_send_step(client, &find_port);
        return;
    }
    client->connection = nfs_dial(client, &client->address, client->provider);
    if (!client->was_opened) {
        text_copy(client->path, sizeof client->path, client->options.path);
        client->links_followed = 0;
    }
    client->ops->start(client);
}

/* Only MOUNT knows the exports, so a listing of them starts in version 3. */
static void choose_versions(struct nfs_client *client) {
    unsigned version = client->options.version;
    bool prefers_3 =
        version ? version == 3 : client->operation->intent == NFS_LIST && !client->options.path[1];
    client->ops = prefers_3 ? &nfs3_client_ops : &nfs4_client_ops;
    client->fallback_ops = version ? NULL : prefers_3 ? &nfs4_client_ops : &nfs3_client_ops;
    client->session.minor_version = version == 41 ? 1 : 2;
    client->first_why.code = 0;
    client->port_search = PORT_AS_GIVEN;
    client->has_had_reply = false;
}

void nfs_client_connect(struct nfs_client *client, const struct address *address,
                        struct provider *provider) {
    if (!client->was_opened)
        choose_versions(client);
    if (client->port_search == PORT_AS_GIVEN || !address_same_host(address, &client->address))
        client->file_info.port = address_port(address);
    client->address = *address;
    client->provider = provider;
    client->is_closed_by_owner = false;
    connect_again(client);
}

void nfs_client_close(struct nfs_client *client) {
    client->is_closed_by_owner = true;
    nfs_tear_down(client, &(struct error){ECANCELED, "the file was closed"}, false);
}

void nfs_teardown_done(struct nfs_client *client) {
    nfs_disconnect(client, &client->why, false);
}

/* ---- Steps ---- */

void nfs_put_call(struct nfs_client *client, struct xdr_writer *call, uint32_t program,
                  uint32_t version, uint32_t procedure) {
    if (!++client->next_xid)
        client->next_xid++;
    rpc_put_call(call, &(struct rpc_header){client->next_xid, program, version, procedure,
                                            client->credential});
}

static uint32_t keep_results(struct rpc_request *request, struct xdr_reader *results) {
    struct nfs_client *client = container_of(request, struct nfs_client, request);
    client->results_bytes = min_size(xdr_unread_bytes(results), sizeof client->results);
    memcpy(client->results, results->next, client->results_bytes);
    return 0;
}

static void handle_status(struct nfs_client *client, uint32_t status) {
    struct error why;
    enum nfs_outcome outcome = nfs_classify_status(status, &why);
    if (outcome == NFS_LATER) {
        timer_start(client->loop, &client->retry_timer,
                    FIRST_RETRY_NS << min32(client->retry_count++, RETRY_DOUBLINGS_MAX));
        client->handler->waiting(client->owner, &why);
    } else if (outcome == NFS_LOST) {
        nfs_disconnect(client, &why, false);
    } else {
        nfs_fail_step(client, why.code, "%s", why.message);
    }
}

static void step_done(struct rpc_request *request, bool is_lost) {
    struct nfs_client *client = container_of(request, struct nfs_client, request);
    const struct nfs_step *step = client->step;
    nfs_continuation *next = client->next;
    client->is_step_in_flight = false;
    if (is_lost || !nfs_is_connected(client))
        return;
    client->has_had_reply = true;
    if (request->status != RPC_SUCCESS) {
        bool is_denial =
            request->status == RPC_BAD_CREDENTIAL || request->status == RPC_CREDENTIAL_TOO_WEAK;
        if (is_denial)
            nfs_consider_fallback(client, NFS4ERR_ACCESS);
        if (!step->recover || !step->recover(client, request->status))
            nfs_fail_step(client, is_denial ? EACCES : EPROTO, "%s",
                          rpc_status_text(request->status));
        return;
    }
    struct xdr_reader results = xdr_reader(client->results, client->results_bytes);
    uint32_t status = step->decode(client, &results);
    if (next && !results.failed && nfs_classify_status(status, &(struct error){0}) == NFS_FAILED)
        status = next(client, status);
    if (status || results.failed)
        handle_status(client, results.failed ? NFS_STATUS_MALFORMED : status);
}

void nfs_send_step_then(struct nfs_client *client, const struct nfs_step *step,
                        nfs_continuation *next) {
    if (!nfs_is_connected(client))
        return;
    if (step != client->step)
        client->retry_count = 0;
    client->step = step;
    client->next = next;
    struct xdr_writer call = xdr_writer(client->message, sizeof client->message);
    step->encode(client, &call);
    if (call.failed) {
        nfs_fail_step(client, ENAMETOOLONG, "%s", errno_text(ENAMETOOLONG));
        return;
    }
    client->request.message = (struct iovec){client->message, xdr_written_bytes(&call)};
    client->request.parse = keep_results;
    client->request.done = step_done;
    client->is_step_in_flight = true;
    rpc_client_send(client->helper_connection ? client->helper_connection : client->connection,
                    &client->request);
}

static void retry_step(struct timer *retry_timer) {
    struct nfs_client *client = container_of(retry_timer, struct nfs_client, retry_timer);
    nfs_send_step_then(client, client->step, client->next);
}

static void nfs_update_file_info(struct nfs_client *client) {
    const struct remote_attributes *attributes = &client->attributes;
    struct nfs_file_info *file_info = &client->file_info;
    file_info->size_bytes = max64(file_info->size_bytes, min64(attributes->size_bytes, INT64_MAX));
    (void)snprintf(file_info->version, sizeof file_info->version,
                   "%" PRIx64 ".%" PRIx64 ".%" PRIx64, attributes->size_bytes,
                   attributes->modified_ns, attributes->changed_ns);
}

void nfs_operation_done(struct nfs_client *client) {
    if (client->state != NFS_OPENING)
        return;
    client->operation = &client->plain_open;
    client->was_opened = true;
    client->state = NFS_UP;
    client->handler->up(client->owner);
}

void nfs_opened(struct nfs_client *client) {
    struct nfs_file_info *file_info = &client->file_info;
    if (client->state != NFS_OPENING)
        return;
    if (!file_info->transfer_bytes || !file_info->calls_max) {
        nfs_fail_step(client, EPROTO, "the server allows no room for data");
        return;
    }
    file_info->transfer_bytes =
        min32(file_info->transfer_bytes, client->connection->payload_bytes_max);
    if (file_info->transfer_bytes > PAGE_BYTES)
        file_info->transfer_bytes &= ~(uint32_t)(PAGE_BYTES - 1);
    uint32_t minor_version = client->ops == &nfs3_client_ops ? 0 : client->session.minor_version;
    static const char *const names[] = {"NFSv3", "NFSv4.1", "NFSv4.2"};
    file_info->has_holes = minor_version == 2;
    file_info->has_lease = minor_version > 0;
    (void)snprintf(file_info->transport, sizeof file_info->transport, "%s over %s",
                   names[minor_version], client->connection->transport);
    if (!client->was_opened) {
        nfs_update_file_info(client);
        (void)snprintf(file_info->identity, sizeof file_info->identity, "nfs.%s.%" PRIu64 ".%08x",
                       address_host_text(&client->options.first_address).text,
                       client->attributes.fileid,
                       crc32c_add(CRC32C_START, client->handle.bytes, client->handle.length_bytes));
    }
    nfs_operation_done(client);
}

/* ---- I/O ---- */

static uint32_t parse_io(struct rpc_request *request, struct xdr_reader *results) {
    struct nfs_io *io = container_of(request, struct nfs_io, request);
    io->client->ops->get_io(io, results);
    return io->action == NFS_READ && !io->status ? io->moved_bytes : 0;
}

static enum nfs_outcome classify_io(struct nfs_io *io, struct error *why) {
    if (io->request.status != RPC_SUCCESS) {
        /* Whether the server has counted this call in its session is unknown, so start afresh. */
        fail(why, EPROTO, "%s", rpc_status_text(io->request.status));
        nfs_disconnect(io->client, why, false);
        return NFS_FAILED;
    }
    if (!io->status && (io->action == NFS_REFRESH || io->action == NFS_SEEK) &&
        io->client->attributes.size_bytes < io->least_size_bytes)
        io->status = NFS_STATUS_SHRUNK;
    if (!io->status && io->action == NFS_REFRESH)
        nfs_update_file_info(io->client);
    if (!io->status && io->action == NFS_WRITE && io->moved_bytes <= io->length_bytes)
        io->client->file_info.size_bytes =
            max64(io->client->file_info.size_bytes, io->offset_bytes + io->moved_bytes);
    bool is_stuck =
        (io->action == NFS_READ || io->action == NFS_WRITE) && !io->moved_bytes && !io->at_end;
    if (!io->status && (is_stuck || io->moved_bytes > io->length_bytes))
        io->status = NFS_STATUS_MALFORMED;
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
    request->direction = io->action == NFS_READ    ? RPC_RECEIVES_PAYLOAD
                         : io->action == NFS_WRITE ? RPC_SENDS_PAYLOAD
                                                   : RPC_NO_PAYLOAD;
    request->payload = io->data;
    request->payload_bytes = io->length_bytes;
    request->parse = parse_io;
    request->done = io_done;
    rpc_client_send(client->connection, request);
}

/* ---- Lifetime ---- */

static struct rpc_credential own_credential(void) {
    struct rpc_credential credential = {
        .flavour = RPC_AUTH_SYS, .uid = geteuid(), .gid = getegid()};
    int count = getgroups(0, NULL);
    gid_t *groups = count > 0 ? calloc((size_t)count, sizeof *groups) : NULL;
    count = groups ? getgroups(count, groups) : 0;
    for (int index = 0; index < count && index < RPC_GROUPS_MAX; index++)
        credential.groups[credential.group_count++] = groups[index];
    free(groups);
    return credential;
}

struct nfs_client *nfs_client_create(struct loop *loop, const struct nfs_open_options *options,
                                     const struct nfs_client_handler *handler, void *owner) {
    struct nfs_client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->loop = loop;
    client->options = *options;
    client->handler = handler;
    client->owner = owner;
    client->operation = options->operation ? options->operation : &client->plain_open;
    if (client->operation->version) {
        client->options.version = client->operation->version;
        client->options.path = client->operation->path;
    }
    client->denies_writers = client->operation->intent == NFS_OVERWRITE;
    client->credential = own_credential();
    client->down_report.run = report_down;
    client->retry_timer.expired = retry_step;
    random_secret(&client->next_xid, sizeof client->next_xid);
    random_secret(&client->session.instance, sizeof client->session.instance);
    return client;
}

void nfs_client_destroy(struct nfs_client *client) {
    free(client);
}

const struct nfs_file_info *nfs_client_file_info(const struct nfs_client *client) {
    return &client->file_info;
}

bool nfs_client_is_up(const struct nfs_client *client) {
    return client->state == NFS_UP;
}
