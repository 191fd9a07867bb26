/* The login. SRP_LOGIN_REQ travels in RDMA/CM's private data, so it is accepted or rejected before
 * there is a channel. */
#include "srp/target/connection.h"

#include "base/log.h"
#include "base/login_failures.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { FORMATS = SRP_TAKES_DIRECT | SRP_TAKES_INDIRECT, GUID_BYTES = 8 };

/* A refusal's `code` is the reason that the host is given. */
static void reject(struct queue_pair *pair, const char *host_name, const struct error *refusal) {
    uint8_t iu[SRP_REJECT_BYTES];
    log_warning("refused the SRP login of %s from %s: %s", host_name,
                address_text(&pair->remote).text, refusal->message);
    login_failure_add(LOGIN_OVER_SRP);
    srp_start_iu(iu, sizeof iu, SRP_LOGIN_REJ, get_be64(pair->peer_data + SRP_LOGIN_TAG));
    put_be32(iu + SRP_REASON, (uint32_t)refusal->code);
    put_be16(iu + SRP_REJECT_FORMATS, FORMATS);
    channel_refuse(pair, iu, sizeof iu);
}

/* A host on an iWARP device sends a port id whose GUID is zero. All such hosts would be one nexus:
 * they would end each other's channels and hold the same reservations. So the host's address stands
 * in for a zero GUID. */
static void identify_host(struct srp_connection *connection, const uint8_t *port_id) {
    const struct address *remote = &connection->host.remote;
    uint8_t *guid = connection->host.port_id + GUID_BYTES;
    (void)snprintf(connection->host.name, sizeof connection->host.name,
                   "ib.%016" PRIx64 "%016" PRIx64, get_be64(port_id),
                   get_be64(port_id + GUID_BYTES));
    memcpy(connection->host.port_id, port_id, SRP_PORT_ID_BYTES);
    if (get_be64(guid))
        return;
    if (remote->any.sa_family == AF_INET)
        put_be64(guid, ntohl(remote->v4.sin_addr.s_addr));
    else
        put_be64(guid, get_be64(remote->v6.sin6_addr.s6_addr) ^
                           get_be64(remote->v6.sin6_addr.s6_addr + GUID_BYTES));
}

static bool read_request(struct srp_connection *connection, const struct queue_pair *pair,
                         struct error *refusal) {
    const uint8_t *request = pair->peer_data;
    if (pair->peer_data_bytes < SRP_LOGIN_BYTES || request[SRP_LOGIN_OPCODE] != SRP_LOGIN_REQ)
        return fail(refusal, SRP_REJECT_UNSPECIFIED,
                    "it sent no SRP login request; this port serves SRP alone");
    if ((request[SRP_LOGIN_FLAGS] & SRP_MULTICHANNEL_ACTION_MASK) > SRP_MULTICHANNEL_MULTIPLE)
        return fail(refusal, SRP_REJECT_UNSPECIFIED, "its multichannel action is unknown");
    if (get_be16(request + SRP_LOGIN_FORMATS) & ~FORMATS)
        return fail(refusal, SRP_REJECT_FORMAT, "it needs an unknown descriptor format");
    /* Linux ignores a smaller grant, and would then overrun our receives. */
    connection->iu_bytes = max32(get_be32(request + SRP_LOGIN_MAX_IT_IU_LENGTH), SRP_IU_BYTES_MIN);
    if (connection->iu_bytes > SRP_HOST_IU_BYTES_MAX)
        return fail(refusal, SRP_REJECT_IU_TOO_LARGE,
                    "it asks for information units of %" PRIu32
                    " bytes, and the limit is %d; lower its max_it_iu_size",
                    connection->iu_bytes, SRP_HOST_IU_BYTES_MAX);
    uint32_t offset_bytes = get_be16(request + SRP_LOGIN_IMMEDIATE_OFFSET);
    if (request[SRP_LOGIN_FLAGS] & SRP_IMMEDIATE_DATA &&
        offset_bytes >= SRP_COMMAND_BYTES + SRP_IMMEDIATE_BYTES)
        connection->immediate_offset_bytes = offset_bytes;
    return true;
}

static bool find_target(struct srp_connection *connection, const struct queue_pair *pair,
                        struct error *refusal) {
    const struct catalog *catalog = connection->service->hosts.catalog;
    struct host_access *access = &connection->host.access;
    uint64_t extension = get_be64(pair->peer_data + SRP_LOGIN_TARGET_PORT);
    uint64_t guid = get_be64(pair->peer_data + SRP_LOGIN_TARGET_PORT + GUID_BYTES);
    for (size_t i = 0; i < catalog->target_count && !access->portal; i++) {
        access->target = &catalog->targets[i];
        if (access->target->guid == guid && extension == guid)
            access->portal = catalog_find_portal(access->target, &pair->local, PROTOCOL_SRP);
    }
    if (!access->portal)
        return fail(refusal, SRP_REJECT_NO_SUCH_TARGET,
                    "no target at %s has id_ext=%016" PRIx64 ",ioc_guid=%016" PRIx64
                    "; both must be the target's GUID",
                    address_text(&pair->local).text, extension, guid);
    connection->host.target_port = access->portal->relative_port;
    return true;
}

static bool admit(struct srp_connection *connection, struct error *refusal) {
    const char *reason = host_admit(&connection->host);
    return !reason || fail(refusal, SRP_REJECT_UNSPECIFIED, "%s", reason);
}

static bool open_account(struct srp_connection *connection, const struct queue_pair *pair,
                         struct error *refusal) {
    if (!channel_open_account(&connection->account, connection->shard, &connection->peer, pair,
                              refusal)) {
        refusal->code = SRP_REJECT_NO_RESOURCES;
        return false;
    }
    memory_log_in(&connection->account);
    return true;
}

static void accept_login(struct srp_connection *connection, enum srp_multichannel_result others) {
    const struct queue_pair *pair = channel_pair(connection->channel);
    const char *shortage = channel_budget(connection->channel)->shortage;
    uint8_t iu[SRP_ACCEPT_BYTES];
    srp_start_iu(iu, sizeof iu, SRP_LOGIN_RSP, get_be64(pair->peer_data + SRP_LOGIN_TAG));
    put_be32(iu + SRP_REQUEST_LIMIT_DELTA, connection->credits);
    put_be32(iu + SRP_ACCEPT_MAX_IT_IU_LENGTH, connection->iu_bytes);
    put_be32(iu + SRP_ACCEPT_MAX_TI_IU_LENGTH, SRP_TARGET_IU_BYTES);
    put_be16(iu + SRP_ACCEPT_FORMATS, FORMATS);
    iu[SRP_ACCEPT_FLAGS] =
        (uint8_t)(others | (connection->immediate_offset_bytes ? SRP_IMMEDIATE_DATA : 0));
    channel_accept(connection->channel, iu, sizeof iu);
    log_info("%s from %s logged in to %s over SRP on %s, with %" PRIu32 " credits%s%s",
             connection->host.name, address_text(&connection->host.remote).text,
             connection->host.access.target->name, pair->device_name, connection->credits,
             shortage ? ", limited by " : "", shortage ? shortage : "");
}

/* Follows the login's MULTI-CHANNEL ACTION, and sets the MULTI-CHANNEL RESULT for its response. */
static enum host_join_status join_nexus(struct srp_connection *connection, const uint8_t *request,
                                        enum srp_multichannel_result *result) {
    unsigned other_count;
    enum host_join_status status;
    if ((request[SRP_LOGIN_FLAGS] & SRP_MULTICHANNEL_ACTION_MASK) == SRP_MULTICHANNEL_SINGLE) {
        status = host_replace_nexus(&connection->host, &other_count);
        *result = other_count ? SRP_OTHERS_ENDED : SRP_OTHERS_NONE;
    } else {
        status = host_join_nexus(&connection->host, connection->service->nexus_channels_max,
                                 &other_count);
        *result = other_count ? SRP_OTHERS_KEPT : SRP_OTHERS_NONE;
    }
    return status;
}

/* False if the connection has not joined its nexus, and is still the caller's to refuse and free.
 * A login that must wait is accepted at once, and its commands stay in the channel meanwhile. */
static bool log_in(struct srp_connection *connection, struct queue_pair *pair,
                   struct error *refusal) {
    enum srp_multichannel_result others;
    enum host_join_status status = join_nexus(connection, pair->peer_data, &others);
    if (status == HOST_NEXUS_IS_FULL)
        return fail(refusal, SRP_REJECT_CHANNEL_LIMIT,
                    "it has %u channels, which is all that the server's threads can use; the host "
                    "works with those, and ch_count=%u makes it ask for no more",
                    connection->service->nexus_channels_max,
                    connection->service->nexus_channels_max);
    if (status == HOST_OUT_OF_MEMORY)
        return fail(refusal, SRP_REJECT_NO_RESOURCES, "the server is out of memory");
    if (!srp_connection_adopt(connection, pair, refusal)) {
        refusal->code = SRP_REJECT_NO_RESOURCES;
        reject(pair, connection->host.name, refusal);
        return true;
    }
    accept_login(connection, others);
    if (status == HOST_JOINED)
        srp_connection_open_session(connection);
    return true;
}

void srp_serve_queue_pair(struct srp_service *service, struct shard *shard,
                          struct queue_pair *pair) {
    struct error refusal = {SRP_REJECT_NO_RESOURCES, "the server is out of memory"};
    struct srp_connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        reject(pair, "a host", &refusal);
        return;
    }
    srp_connection_init(connection, service, shard, pair);
    identify_host(connection, pair->peer_data + SRP_LOGIN_HOST_PORT);
    if (read_request(connection, pair, &refusal) && find_target(connection, pair, &refusal) &&
        admit(connection, &refusal) && open_account(connection, pair, &refusal) &&
        log_in(connection, pair, &refusal))
        return;
    reject(pair, connection->host.name, &refusal);
    memory_close(&connection->account);
    free(connection);
}
