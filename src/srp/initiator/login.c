/* Writes SRP_LOGIN_REQ, and reads SRP_LOGIN_RSP and SRP_LOGIN_REJ. */
#include "srp/initiator/login.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

enum { CREDITS_MIN = 2 }; /* one is kept for task management */

void srp_write_login(uint8_t login[SRP_LOGIN_BYTES], const struct initiator_request *request,
                     uint32_t iu_bytes) {
    uint64_t guid = strtoull(request->target_name, NULL, 16);
    memset(login, 0, SRP_LOGIN_BYTES);
    put_be16(login + SRP_LOGIN_FORMATS, SRP_TAKES_DIRECT | SRP_TAKES_INDIRECT);
    login[SRP_LOGIN_FLAGS] = SRP_MULTICHANNEL_SINGLE | SRP_IMMEDIATE_DATA;
    login[SRP_LOGIN_OPCODE] = SRP_LOGIN_REQ;
    put_be32(login + SRP_LOGIN_MAX_IT_IU_LENGTH, iu_bytes);
    memcpy(login + SRP_LOGIN_HOST_PORT, request->port_id, SRP_PORT_ID_BYTES);
    put_be64(login + SRP_LOGIN_TARGET_PORT, guid);
    put_be64(login + SRP_LOGIN_TARGET_PORT + sizeof guid, guid);
    put_be16(login + SRP_LOGIN_IMMEDIATE_OFFSET, SRP_INITIATOR_DATA_OFFSET);
}

bool srp_read_acceptance(const struct queue_pair *pair, uint32_t iu_bytes, struct srp_grant *grant,
                         struct error *error) {
    const uint8_t *acceptance = pair->peer_data;
    if (pair->peer_data_bytes < SRP_ACCEPT_BYTES || acceptance[SRP_OPCODE] != SRP_LOGIN_RSP)
        return fail(error, EPROTO, "what listens there is not an SRP target: check the port");
    uint32_t credits = get_be32(acceptance + SRP_REQUEST_LIMIT_DELTA);
    iu_bytes = min32(iu_bytes, get_be32(acceptance + SRP_ACCEPT_MAX_IT_IU_LENGTH));
    if (credits < CREDITS_MIN || credits > INT32_MAX || iu_bytes < SRP_IU_BYTES_MIN)
        return fail(error, EPROTO,
                    "the target granted %u credits and units of %u bytes, which cannot be used",
                    credits, iu_bytes);
    uint32_t room_bytes = iu_bytes - min32(iu_bytes, SRP_INITIATOR_DATA_OFFSET);
    bool takes_indirect = get_be16(acceptance + SRP_ACCEPT_FORMATS) & SRP_TAKES_INDIRECT;
    uint32_t descriptor_count = takes_indirect ? room_bytes / SRP_DESCRIPTOR_BYTES : 0;
    *grant = (struct srp_grant){
        .credits = credits,
        .immediate_bytes_max = acceptance[SRP_ACCEPT_FLAGS] & SRP_IMMEDIATE_DATA ? room_bytes : 0,
        .descriptors_max = max32(min32(descriptor_count, REGISTRATION_SEGMENTS_MAX), 1),
    };
    return true;
}

uint32_t srp_read_rejection(const struct queue_pair *pair, const struct initiator_request *request,
                            struct error *error) {
    if (!pair->rejected || pair->peer_data_bytes < SRP_HEADER_BYTES ||
        pair->peer_data[SRP_OPCODE] != SRP_LOGIN_REJ)
        return 0;
    uint32_t reason = get_be32(pair->peer_data + SRP_REASON);
    switch (reason) {
    case SRP_REJECT_NO_SUCH_TARGET:
        fail(error, ENOENT, "there is no target with the GUID %s", request->target_name);
        break;
    case SRP_REJECT_NO_RESOURCES:
        fail(error, ECONNREFUSED, "the target lacks the resources for another connection");
        break;
    case SRP_REJECT_UNSPECIFIED:
    case SRP_REJECT_CHANNEL_LIMIT:
        fail(error, EACCES,
             "the target refused the login (reason %#x): allow the host ib.%016" PRIx64
             "%016" PRIx64 " there, and keep that name with the option port_id",
             reason, get_be64(request->port_id), get_be64(request->port_id + sizeof(uint64_t)));
        break;
    default:
        fail(error, EPROTONOSUPPORT, "the target does not support this login (reason %#x)", reason);
    }
    return reason ? reason : SRP_REJECT_UNSPECIFIED;
}
