/* The SRP target and the raw hosts that srp_host.h describes. */
#include "support/srp_host.h"

#include "rdma/loopback/loopback.h"
#include "rdma/strict/strict.h"
#include "srp/target/service.h"

#include <stdlib.h>

enum { HOSTS_MAX = 80, RECEIVES = 64, REPLY_BYTES = 132, IUS = 64, IU_STRIDE_BYTES = 8320 };
#define IUS_OFFSET_BYTES (64 * KIB)
#define TABLE_OFFSET_BYTES MIB

static struct provider *network, *strict;
static struct provider_listener *listener;
static struct srp_service *service;
static struct srp_host *hosts[HOSTS_MAX];
static size_t host_count;
static uint8_t data[RIG_DISK_BYTES];

/* ---- The target ---- */

static void incoming(void *context, struct queue_pair *pair) {
    srp_serve_queue_pair(service, &rig.shard, pair);
}

static const struct catalog *catalog(void) {
    static const char *names[] = {"*", "ib.000000000000000000000000000000ff"};
    static struct catalog_portal portal = {.protocols = PROTOCOL_SRP, .tag = 1, .relative_port = 1};
    static struct host_rule rules[] = {
        {.names = &names[0], .name_count = 1, .map = {&rig.lun, 1}},
        {.names = &names[1],
         .name_count = 1,
         .account = {"host", RIG_SECRET},
         .map = {&rig.lun, 1}},
    };
    static struct catalog_target target = {.name = RIG_TARGET,
                                           .guid = SRP_TEST_GUID,
                                           .portals = &portal,
                                           .portal_count = 1,
                                           .rules = rules,
                                           .rule_count = array_length(rules)};
    static const struct catalog whole = {.targets = &target, .target_count = 1};
    portal.address = listener->address;
    return &whole;
}

int srp_rig_start(void **state) {
    struct error error;
    rig_start(state);
    network = loopback_provider_create(&(struct loopback_provider_options){0});
    strict = strict_provider_create(network, strict_find_profile("tiny"));
    listener = end_listen(strict, rig.loop, incoming, NULL);
    service = srp_service_create(rig.server, catalog(), &error);
    fill_seeded(data, sizeof data, 1);
    return 0;
}

int srp_rig_stop(void **state) {
    for (; host_count; host_count--) {
        end_destroy(&hosts[host_count - 1]->end);
        free(hosts[host_count - 1]);
    }
    rig_release_store();
    rig_wait(SECOND_NS);
    assert_int_equal(rig.shard.peer_count, 0);
    assert_int_equal(loopback_provider_pair_count(network), 0);
    assert_int_equal(strict_counters(strict)->violations, 0);
    listener->close(listener);
    srp_service_destroy(service);
    strict->destroy(strict);
    return rig_stop(state);
}

/* ---- Logging in ---- */

struct srp_host *srp_host_create(uint8_t number, enum srp_multichannel_result others) {
    assert_true(host_count < HOSTS_MAX);
    struct srp_host *host = hosts[host_count++] = calloc(1, sizeof *host);
    put_be64(host->login + SRP_LOGIN_TAG, 0x1234);
    put_be16(host->login + SRP_LOGIN_FORMATS, SRP_TAKES_DIRECT | SRP_TAKES_INDIRECT);
    host->login[SRP_LOGIN_FLAGS] = SRP_IMMEDIATE_DATA | (others == SRP_OTHERS_KEPT);
    put_be32(host->login + SRP_LOGIN_MAX_IT_IU_LENGTH, SRP_TEST_IU_BYTES);
    host->login[SRP_LOGIN_HOST_PORT + SRP_PORT_ID_BYTES - 1] = number;
    put_be64(host->login + SRP_LOGIN_TARGET_PORT, SRP_TEST_GUID);
    put_be64(host->login + SRP_LOGIN_TARGET_PORT + 8, SRP_TEST_GUID);
    put_be16(host->login + SRP_LOGIN_IMMEDIATE_OFFSET, SRP_TEST_IMMEDIATE_OFFSET);
    return host;
}

uint32_t srp_host_try_login(struct srp_host *host, size_t login_bytes) {
    struct pair_end *end = &host->end;
    end_dial(end, network, rig.loop, &listener->address);
    if (host->address)
        address_parse(&end->pair->local, host->address, 1);
    end_open(end, rig.loop, IUS, RECEIVES);
    host->table = end->memory + TABLE_OFFSET_BYTES;
    host->key = end->region->remote_key;
    host->data = data;
    host->data_key =
        end->pair->operations
            ->register_memory(end->pair, data, sizeof data,
                              ACCESS_LOCAL_WRITE | ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE)
            ->remote_key;
    for (size_t i = 0; i < RECEIVES; i++)
        end_post_receive(end, i * REPLY_BYTES, REPLY_BYTES);
    end_connect(end, host->login, login_bytes);
    turn_until(rig.loop, end->is_established || end->has_ended);
    const uint8_t *reply = end->pair->peer_data;
    assert_int_equal(reply[SRP_OPCODE], end->has_ended ? SRP_LOGIN_REJ : SRP_LOGIN_RSP);
    assert_int_equal(get_be64(reply + SRP_TAG), 0x1234);
    host->credits = get_be32(reply + SRP_REQUEST_LIMIT_DELTA);
    return end->has_ended ? get_be32(reply + SRP_REASON) : 0;
}

struct srp_host *srp_host_log_in(uint8_t number, enum srp_multichannel_result others) {
    struct srp_host *host = srp_host_create(number, others);
    assert_int_equal(srp_host_try_login(host, SRP_LOGIN_BYTES), 0);
    assert_int_equal(host->end.pair->peer_data[SRP_ACCEPT_FLAGS], SRP_IMMEDIATE_DATA | others);
    srp_host_start(host, SRP_CMD); /* takes any unit attention */
    srp_host_exchange(host, SRP_COMMAND_BYTES);
    return host;
}

/* ---- Information units ---- */

uint8_t *srp_host_start(struct srp_host *host, enum srp_opcode opcode) {
    host->iu = host->end.memory + IUS_OFFSET_BYTES + host->tag % IUS * IU_STRIDE_BYTES;
    srp_start_iu(host->iu, IU_STRIDE_BYTES, opcode, ++host->tag);
    return host->iu;
}

uint8_t *srp_host_start_io(struct srp_host *host, bool writes, enum srp_format format,
                           uint32_t length_bytes) {
    uint8_t *iu = srp_host_start(host, SRP_CMD);
    iu[SRP_COMMAND_FORMATS] = writes ? format << SRP_OUT_FORMAT_SHIFT : format;
    iu[SRP_COMMAND_CDB] = writes ? 0x8a : 0x88;
    put_be32(iu + SRP_COMMAND_CDB + 10, length_bytes / 512);
    return iu;
}

uint32_t srp_host_direct(struct srp_host *host, bool writes, uint32_t length_bytes) {
    uint8_t *iu = srp_host_start_io(host, writes, SRP_DIRECT, length_bytes);
    srp_put_descriptor(iu + SRP_COMMAND_BYTES, (uintptr_t)data, host->data_key, length_bytes);
    return SRP_COMMAND_BYTES + SRP_DESCRIPTOR_BYTES;
}

uint32_t srp_host_indirect(struct srp_host *host, bool writes, uint32_t count,
                           uint32_t present_count, uint32_t descriptor_bytes) {
    uint8_t *iu = srp_host_start_io(host, writes, SRP_INDIRECT, count * descriptor_bytes);
    uint8_t *field = iu + SRP_COMMAND_BYTES;
    for (size_t i = 0; i < count; i++)
        srp_put_descriptor(host->table + i * SRP_DESCRIPTOR_BYTES,
                           (uintptr_t)data + (count - 1 - i) * descriptor_bytes, host->data_key,
                           descriptor_bytes);
    iu[writes ? SRP_COMMAND_OUT_COUNT : SRP_COMMAND_IN_COUNT] = present_count;
    srp_put_descriptor(field, (uintptr_t)host->table, host->key, count * SRP_DESCRIPTOR_BYTES);
    put_be32(field + SRP_INDIRECT_LENGTH, count * descriptor_bytes);
    memcpy(field + SRP_INDIRECT_BYTES, host->table, (size_t)present_count * SRP_DESCRIPTOR_BYTES);
    return SRP_COMMAND_BYTES + SRP_INDIRECT_BYTES + present_count * SRP_DESCRIPTOR_BYTES;
}

uint32_t srp_host_immediate(struct srp_host *host, uint32_t length_bytes) {
    uint8_t *iu = srp_host_start_io(host, true, SRP_IMMEDIATE, length_bytes);
    put_be32(iu + SRP_COMMAND_BYTES, length_bytes);
    memcpy(iu + SRP_TEST_IMMEDIATE_OFFSET, data, length_bytes);
    return SRP_TEST_IMMEDIATE_OFFSET + length_bytes;
}

uint32_t srp_host_manage(struct srp_host *host, unsigned function, uint64_t task_tag) {
    uint8_t *iu = srp_host_start(host, SRP_TSK_MGMT);
    iu[SRP_MANAGEMENT_FUNCTION] = function;
    put_be64(iu + SRP_MANAGEMENT_TASK_TAG, task_tag);
    return SRP_MANAGEMENT_BYTES;
}

void srp_host_post(struct srp_host *host, uint32_t length_bytes) {
    struct pair_end *end = &host->end;
    host->credits -= host->iu[SRP_OPCODE] != SRP_CRED_RSP;
    end_post(end, end_request(end, REQUEST_SEND, host->iu - end->memory, length_bytes));
}

void srp_host_send(struct srp_host *host, uint32_t length_bytes) {
    srp_host_post(host, length_bytes);
    rig_wait(SECOND_NS);
}

const uint8_t *srp_host_receive(struct srp_host *host) {
    static uint8_t iu[REPLY_BYTES];
    const struct completion *completion = &host->end.receives[host->taken_count % END_RECORDS_MAX];
    if (host->taken_count == host->end.receive_count || completion->failed)
        return NULL;
    host->taken_count++;
    memcpy(iu, host->end.memory + (completion->id & ~RECEIVE_ID_FLAG), sizeof iu);
    end_post_receive(&host->end, completion->id & ~RECEIVE_ID_FLAG, REPLY_BYTES);
    if (iu[SRP_OPCODE] != SRP_T_LOGOUT)
        host->credits += get_be32(iu + SRP_REQUEST_LIMIT_DELTA);
    return iu;
}

const uint8_t *srp_host_exchange(struct srp_host *host, uint32_t length_bytes) {
    srp_host_send(host, length_bytes);
    const uint8_t *response = srp_host_receive(host);
    assert_non_null(response);
    assert_int_equal(response[SRP_OPCODE], SRP_RSP);
    assert_int_equal(get_be64(response + SRP_TAG), host->tag);
    return response;
}

void srp_host_expect_good(struct srp_host *host, uint32_t length_bytes) {
    const uint8_t *response = srp_host_exchange(host, length_bytes);
    assert_int_equal(response[SRP_RESPONSE_STATUS], 0);
    assert_int_equal(response[SRP_RESPONSE_FLAGS], 0);
}

void srp_host_expect_logout(struct srp_host *host, uint32_t length_bytes) {
    srp_host_send(host, length_bytes);
    const uint8_t *iu = srp_host_receive(host);
    assert_non_null(iu);
    assert_int_equal(iu[SRP_OPCODE], SRP_T_LOGOUT);
    assert_true(host->end.has_ended);
}
