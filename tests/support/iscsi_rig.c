/* The store, the target and the raw host that iscsi_rig.h describes. */
#include "support/iscsi_rig.h"

#include "block/disk.h"
#include "support/test.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

struct iscsi_rig rig;

/* ---- The store ---- */

static struct store_request *pending[256];
static size_t pending_count;

static void serve(struct store_request *request) {
    if (request->action == STORE_READ)
        memcpy(request->buffer, rig.medium + request->offset_bytes, request->length_bytes);
    if (request->action == STORE_WRITE)
        memcpy(rig.medium + request->offset_bytes, request->buffer, request->length_bytes);
    if (request->action == STORE_WRITE && request->durable &&
        request->offset_bytes + request->length_bytes <= sizeof rig.stable)
        memcpy(rig.stable + request->offset_bytes, request->buffer, request->length_bytes);
    if (request->action == STORE_FLUSH)
        memcpy(rig.stable, rig.medium, sizeof rig.stable);
    request->done(request, 0);
}

static void serve_pending(struct deferred *deferred) {
    while (pending_count && !rig.store_is_held) {
        size_t index = rig.order_seed ? rand_r(&rig.order_seed) % pending_count : 0;
        struct store_request *request = pending[index];
        memmove(pending + index, pending + index + 1,
                (--pending_count - index) * sizeof(struct store_request *));
        rig.store_is_held = rig.order_seed != 0;
        serve(request);
    }
}

static struct deferred store_work = {.run = serve_pending};

static void submit(struct store_queue *queue, struct store_request *request) {
    if (request->action <= STORE_WRITE)
        rig.misaligned_requests +=
            (uintptr_t)request->buffer % PAGE_BYTES || request->length_bytes % 512;
    assert_true(pending_count < array_length(pending));
    pending[pending_count++] = request;
    loop_defer(rig.loop, &store_work);
}

static struct store_queue *store_queue(struct store *store, struct shard *shard) {
    static struct store_queue queue = {submit};
    return &queue;
}

void rig_release_store(void) {
    rig.store_is_held = false;
    loop_defer(rig.loop, &store_work);
    rig_run_until_idle();
}

/* ---- The target ---- */

void rig_run_until_idle(void) {
    while (loop_turn(rig.loop, 0))
        continue;
}

void rig_wait(uint64_t duration_ns) {
    rig_run_until_idle();
    for (uint64_t end_ns = loop_now_ns(rig.loop) + duration_ns; loop_now_ns(rig.loop) < end_ns;)
        loop_turn(rig.loop, end_ns - loop_now_ns(rig.loop));
    rig_run_until_idle();
}

static const struct catalog *catalog(void) {
    static const char *names[] = {RIG_HOST, RIG_CHAP_HOST};
    static struct catalog_portal portal = {
        .protocols = PROTOCOL_ISCSI | PROTOCOL_ISER, .tag = 1, .relative_port = 1};
    static struct host_rule rules[] = {
        {.names = &names[0], .name_count = 1, .map = {&rig.lun, 1}},
        {.names = &names[1],
         .name_count = 1,
         .account = {"host", RIG_SECRET},
         .mutual_account = {"store", RIG_MUTUAL_SECRET},
         .map = {&rig.lun, 1}},
    };
    static struct catalog_target target = {.name = RIG_TARGET,
                                           .portals = &portal,
                                           .portal_count = 1,
                                           .rules = rules,
                                           .rule_count = array_length(rules)};
    static const struct catalog whole = {.targets = &target, .target_count = 1};
    portal.address = rig.address;
    return &whole;
}

static int start(uint8_t *memory) {
    static const struct store_operations operations = {.queue = store_queue};
    static struct store store = {.operations = &operations,
                                 .size_bytes = RIG_DISK_BYTES,
                                 .block_bytes = 512,
                                 .physical_block_bytes = 512,
                                 .has_write_cache = true};
    struct error error;
    struct shard *shard = &rig.shard;
    store.memory = memory;
    memset(&rig, 0, sizeof rig);
    rig.loop = loop_create_simulated();
    address_parse(&rig.address, "127.0.0.1", ISCSI_PORT);
    shard_init(shard, 0, rig.loop);
    rig.server = block_server_create(&shard, 1, NULL, &error);
    rig.lun.disk = block_disk_create(
        rig.server, &(struct block_disk_options){.name = "disk", .serial = "1", .naa = {0x60}},
        &error);
    assert_true(block_disk_attach(rig.lun.disk, &store, &error));
    rig.service = iscsi_service_create(rig.server, catalog(), &error);
    return 0;
}

int rig_start(void **state) {
    return start(NULL);
}

int rig_start_with_ram(void **state) {
    return start(rig.medium);
}

static void ignore_emptied(struct shard *shard) {
}

int rig_stop(void **state) {
    shard_close_peers(&rig.shard, "the test is over", ignore_emptied);
    rig.order_seed = 0;
    rig_release_store();
    rig_wait(SECOND_NS);
    assert_int_equal(rig.shard.peer_count, 0);
    assert_int_equal(rig.misaligned_requests, 0);
    iscsi_service_destroy(rig.service);
    block_disk_destroy(rig.lun.disk);
    block_server_destroy(rig.server);
    loop_destroy(rig.loop);
    return 0;
}

/* ---- The host ---- */

struct iscsi_host host_connect(void) {
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    iscsi_serve_socket(rig.service, &rig.shard, fds[1], &rig.address, &rig.address);
    return (struct iscsi_host){.fd = fds[0], .cmd_sn = UINT32_MAX - 2};
}

void host_close(struct iscsi_host *host) {
    close(host->fd);
    rig_run_until_idle();
}

bool host_was_dropped(struct iscsi_host *host) {
    uint8_t byte;
    rig_run_until_idle();
    ssize_t result = recv(host->fd, &byte, 1, MSG_PEEK);
    return result == 0 || (result < 0 && errno == ECONNRESET);
}

/* RFC 7143's definition, a bit at a time. Returns the length with the digest. */
static size_t append_digest(uint8_t *bytes, size_t length_bytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < length_bytes; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    for (int i = 0; i < 4; i++)
        bytes[length_bytes + i] = ~crc >> 8 * i;
    return length_bytes + 4;
}

void host_send(struct iscsi_host *host, uint8_t *header, const void *data, uint32_t data_bytes) {
    static uint8_t wire[sizeof(struct pdu) + 8];
    put_be24(header + ISCSI_DATA_LENGTH, data_bytes);
    memcpy(wire, header, ISCSI_HEADER_BYTES);
    size_t length_bytes =
        host->header_digest ? append_digest(wire, ISCSI_HEADER_BYTES) : ISCSI_HEADER_BYTES;
    if (data_bytes) {
        size_t padded_bytes = round_up(data_bytes, 4);
        uint8_t *segment = memcpy(memset(wire + length_bytes, 0, padded_bytes), data, data_bytes);
        length_bytes += host->data_digest ? append_digest(segment, padded_bytes) : padded_bytes;
    }
    wire[host->damaged_byte] ^= host->damaged_byte != 0;
    host->damaged_byte = 0;
    for (size_t sent_bytes = 0; sent_bytes < length_bytes; rig_run_until_idle()) {
        ssize_t result = send(host->fd, wire + sent_bytes,
                              min_size(length_bytes - sent_bytes,
                                       host->fragment_bytes ? host->fragment_bytes : SIZE_MAX),
                              MSG_NOSIGNAL);
        if (result < 0)
            return;
        sent_bytes += result;
    }
}

static bool read_bytes(struct iscsi_host *host, uint8_t *bytes, size_t length_bytes,
                       bool has_digest) {
    for (size_t done_bytes = 0; done_bytes < length_bytes;) {
        rig_run_until_idle();
        ssize_t result = recv(host->fd, bytes + done_bytes, length_bytes - done_bytes, 0);
        if (result <= 0)
            return false;
        done_bytes += result;
    }
    if (!has_digest)
        return true;
    uint8_t digest[4];
    assert_true(read_bytes(host, digest, sizeof digest, false));
    append_digest(bytes, length_bytes);
    assert_memory_equal(digest, bytes + length_bytes, sizeof digest);
    return true;
}

static void check_status_number(struct iscsi_host *host, const uint8_t *header) {
    enum iscsi_opcode opcode = iscsi_opcode(header);
    if (opcode == ISCSI_DATA_IN && !(header[ISCSI_FLAGS] & ISCSI_HAS_STATUS))
        return;
    assert_int_equal(get_be32(header + ISCSI_STAT_SN), host->next_stat_sn);
    host->next_stat_sn +=
        opcode != ISCSI_R2T &&
        (opcode != ISCSI_NOP_IN || get_be32(header + ISCSI_TASK_TAG) != ISCSI_NO_TAG);
}

struct pdu *host_receive(struct iscsi_host *host) {
    static struct pdu pdu;
    if (!read_bytes(host, pdu.data, ISCSI_HEADER_BYTES, host->header_digest))
        return NULL;
    memcpy(pdu.header, pdu.data, ISCSI_HEADER_BYTES);
    pdu.data_bytes = iscsi_data_bytes(pdu.header);
    size_t padded_bytes = round_up(pdu.data_bytes, 4);
    assert_true(read_bytes(host, pdu.data, padded_bytes, host->data_digest && padded_bytes));
    for (size_t i = pdu.data_bytes; i < padded_bytes; i++)
        assert_int_equal(pdu.data[i], 0);
    check_status_number(host, pdu.header);
    return &pdu;
}

struct pdu *host_expect(struct iscsi_host *host, enum iscsi_opcode opcode) {
    struct pdu *pdu = host_receive(host);
    assert_non_null(pdu);
    assert_int_equal(iscsi_opcode(pdu->header), opcode);
    return pdu;
}

uint32_t keys_from_lines(uint8_t *data, const char *lines) {
    uint32_t length_bytes = 0;
    for (; lines[length_bytes]; length_bytes++)
        data[length_bytes] = lines[length_bytes] == '\n' ? 0 : lines[length_bytes];
    return length_bytes;
}

const char *pdu_key(const struct pdu *pdu, const char *name) {
    const char *text = (const char *)pdu->data;
    for (const char *key = text; key < text + pdu->data_bytes; key += strlen(key) + 1)
        if (strncmp(key, name, strlen(name)) == 0 && key[strlen(name)] == '=')
            return key + strlen(name) + 1;
    return "(absent)";
}

void login_header(const struct iscsi_host *host, uint8_t *header, unsigned flags) {
    iscsi_start_header(header, ISCSI_LOGIN | ISCSI_IMMEDIATE, flags, 0);
    header[ISCSI_ISID + 5] = host->isid;
    put_be32(header + ISCSI_CMD_SN, host->cmd_sn);
}

struct pdu *host_login_step(struct iscsi_host *host, unsigned flags, const char *keys) {
    uint8_t header[ISCSI_HEADER_BYTES], data[8192];
    login_header(host, header, flags);
    host_send(host, header, data, keys_from_lines(data, keys));
    return host_receive(host);
}

struct iscsi_host host_log_in(const char *keys) {
    static uint8_t last_isid;
    struct iscsi_host host = host_connect();
    char lines[1024];
    host.isid = ++last_isid;
    (void)snprintf(lines, sizeof lines, RIG_NAMES "%s", keys);
    struct pdu *reply = host_login_step(&host, LOGIN_FINISH, lines);
    assert_non_null(reply);
    assert_int_equal(get_be16(reply->header + ISCSI_LOGIN_STATUS), 0);
    host.header_digest = strcmp(pdu_key(reply, "HeaderDigest"), "CRC32C") == 0;
    host.data_digest = strcmp(pdu_key(reply, "DataDigest"), "CRC32C") == 0;

    uint8_t test_unit_ready[ISCSI_HEADER_BYTES];
    request_header(&host, test_unit_ready, ISCSI_COMMAND, ISCSI_FINAL);
    host_send(&host, test_unit_ready, NULL, 0);
    host_expect(&host, ISCSI_RESPONSE);
    return host;
}

void request_header(struct iscsi_host *host, uint8_t *header, unsigned opcode, unsigned flags) {
    iscsi_start_header(header, opcode, flags, ++host->tag);
    put_be32(header + ISCSI_CMD_SN, host->cmd_sn);
    host->cmd_sn += !(opcode & ISCSI_IMMEDIATE);
}

void transfer_header(struct iscsi_host *host, uint8_t *header, unsigned flags,
                     uint32_t offset_bytes, uint32_t length_bytes) {
    request_header(host, header, ISCSI_COMMAND, flags | ISCSI_SIMPLE);
    put_be32(header + ISCSI_EXPECTED_LENGTH, length_bytes);
    header[ISCSI_CDB] = flags & ISCSI_WRITES ? 0x2a : 0x28;
    put_be32(header + ISCSI_CDB + 2, offset_bytes / 512);
    put_be16(header + ISCSI_CDB + 7, length_bytes / 512);
}

void host_expect_alive(struct iscsi_host *host) {
    uint8_t header[ISCSI_HEADER_BYTES];
    request_header(host, header, ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL);
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
    host_send(host, header, NULL, 0);
    assert_int_equal(get_be32(host_expect(host, ISCSI_NOP_IN)->header + ISCSI_TASK_TAG), host->tag);
}
