/* What the NVMe client sends to a target that behaves, and how it recovers. */
#include "mock_controller.h"

#include <errno.h>

#define TCP_1 FAKE_URL("tcp", 1)
#define TCP_2 FAKE_URL("tcp", 2)
#define RDMA_1 FAKE_URL("rdma", 1)
#define RDMA_2 FAKE_URL("rdma", 2)
#define SECRET "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define OTHER_SECRET "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"

static uint8_t buffer[64 * KIB];

static void start_over(void) {
    fake_tear_down(NULL);
    fake_set_up(NULL);
}

/* ---- Limits ---- */

static void writes_keep_to_the_limits_of_the_target(void **state) {
    fake.controller[NVME_CTRL_MDTS] = 3;
    fake.controller[NVME_CTRL_MAXCMD] = 1;
    fake.initialization[NVME_PDU_ALIGNMENT] = 31;
    put_le32(fake.initialization + NVME_PDU_HOST_DATA_MAX, 8 * KIB);
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    assert_string_equal(penstock_property(fake.disk, "max_transfer"), "32768");

    assert_int_equal(fake_write(4 * KIB, 0), 0);
    assert_int_equal(fake.last_io[NVME_SGL_TYPE], NVME_SGL_IN_CAPSULE);
    assert_int_equal(fake.last_data_start, 128);
    assert_int_equal(fake_write(4 * KIB + FAKE_BLOCK_BYTES, 0), 0);
    assert_int_equal(fake.last_io[NVME_SGL_TYPE], NVME_SGL_TRANSPORT);
    assert_int_equal(fake_write(64 * KIB, 0), 0);
    assert_string_equal(fake.journal, "write1 write1 write1 write1 ");
    assert_int_equal(fake.longest_host_data_bytes, 8 * KIB);
    assert_memory_equal(fake.content, memset(buffer, 'w', sizeof buffer), sizeof buffer);
}

static void rdma_uses_a_capsule_only_where_it_is_offered(void **state) {
    assert_int_equal(fake_open(RDMA_1, NULL), 0);
    assert_int_equal(fake_write(4 * KIB, 0), 0);
    assert_int_equal(fake.last_io[NVME_SGL_TYPE], NVME_SGL_IN_CAPSULE);
    assert_int_equal(fake.content[4 * KIB - 1], 'w');
    start_over();
    put_le32(fake.controller + NVME_CTRL_SGLS, NVME_SGLS_KEYED);
    assert_int_equal(fake_open(RDMA_1, NULL), 0);
    assert_int_equal(fake_write(4 * KIB, 0), 0);
    assert_int_equal(fake.last_io[NVME_SGL_TYPE], NVME_SGL_KEYED_INVALIDATE);
}

static unsigned held_count;

static bool hold_reads(struct fake_queue *queue, const uint8_t *entry) {
    held_count += fake_is_io(queue, entry, NVME_READ);
    return fake_is_io(queue, entry, NVME_READ);
}

static void the_depth_keeps_to_mqes_and_maxcmd(void **state) {
    static const unsigned cases[][3] = {{7, 0, 7}, {1023, 5, 5}, {1023, 1024, 127}};
    for (size_t i = 0; i < array_length(cases); i++, start_over()) {
        fake.capabilities = cases[i][0];
        put_le16(fake.controller + NVME_CTRL_MAXCMD, cases[i][1]);
        assert_int_equal(fake_open(TCP_1, NULL), 0);
        fake.intercept = hold_reads;
        held_count = 0;
        for (unsigned read = 0; read < 200; read++)
            penstock_queue_read(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, FAKE_DONE);
        fake_pass_time(SECOND_NS);
        assert_int_equal(held_count, cases[i][2]);
    }
}

/* ---- Commands ---- */

static void each_request_gets_its_command(void **state) {
    fake.controller[NVME_CTRL_ONCS] = NVME_ONCS_DATASET_MANAGEMENT | NVME_ONCS_WRITE_ZEROES;
    fake.namespace[NVME_NS_DLFEAT] = NVME_DLFEAT_READS_ZEROS | NVME_DLFEAT_WRITE_ZEROES;
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, PENSTOCK_DURABLE), 0);
    assert_int_equal(get_le16(fake.last_io + NVME_IO_CONTROL), NVME_IO_FUA);
    assert_int_equal(fake_await(penstock_queue_zero(fake.disk, 4096, 1024, 0, FAKE_DONE)), 0);
    assert_int_equal(get_le64(fake.last_io + NVME_IO_LBA), 2);
    assert_int_equal(get_le32(fake.last_io + NVME_IO_BLOCKS), NVME_IO_DEALLOCATE << 16 | 7);
    assert_int_equal(
        fake_await(penstock_queue_zero(fake.disk, 4096, 0, PENSTOCK_NO_HOLE, FAKE_DONE)), 0);
    assert_int_equal(get_le16(fake.last_io + NVME_IO_CONTROL), 0);
    assert_int_equal(fake_await(penstock_queue_discard(fake.disk, 4096, 1024, FAKE_DONE)), 0);
    assert_int_equal(get_le32(fake.content + NVME_RANGE_BLOCKS), 8);
    assert_int_equal(get_le64(fake.content + NVME_RANGE_LBA), 2);
    assert_int_equal(fake_await(penstock_queue_flush(fake.disk, FAKE_DONE)), 0);
    assert_int_equal(fake_await(penstock_queue_refresh(fake.disk, FAKE_DONE)), 0);
    assert_string_equal(fake.journal, "write1 zero1 zero1 discard1 flush1 ");
    struct penstock_scsi raw = {0};
    assert_int_equal(fake_await(penstock_queue_command(fake.disk, &raw, FAKE_DONE)), -EOPNOTSUPP);
}

static void a_disk_without_the_commands_gets_plain_writes(void **state) {
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    assert_int_equal(fake_await(penstock_queue_zero(fake.disk, 4096, 0, 0, FAKE_DONE)), 0);
    assert_int_equal(fake_await(penstock_queue_discard(fake.disk, 512, 0, FAKE_DONE)), -EOPNOTSUPP);
    assert_string_equal(fake.journal, "write1 ");
}

static uint16_t next_status;

static bool refuse_one_write(struct fake_queue *queue, const uint8_t *entry) {
    if (!fake_is_io(queue, entry, NVME_WRITE))
        return false;
    fake.intercept = NULL;
    fake_complete(queue, entry, next_status, 0);
    return true;
}

static void statuses_become_errors_or_retries(void **state) {
    static const int cases[][2] = {
        {NVME_WRITE_PROTECTED, EROFS},
        {NVME_CAPACITY_EXCEEDED, ENOSPC},
        {NVME_RESERVATION_CONFLICT, EBADE},
        {NVME_WRITE_FAULT, EIO},
        {NVME_INVALID_NAMESPACE, ENXIO},
        {NVME_INTERNAL_ERROR | NVME_RETRY_DELAY_1 | NVME_DO_NOT_RETRY, EIO},
        {NVME_INTERNAL_ERROR | NVME_RETRY_DELAY_1, 0},
        {NVME_INTERRUPTED, 0},
        {NVME_ANA_TRANSITION, 0},
        {NVME_TRANSIENT_TRANSPORT_ERROR, 0},
    };
    assert_int_equal(fake_open(RDMA_1, NULL), 0);
    for (size_t i = 0; i < array_length(cases); i++) {
        next_status = cases[i][0];
        fake.intercept = refuse_one_write;
        assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), -cases[i][1]);
    }
    assert_string_equal(fake.notices, "");
}

static void a_path_error_means_busy_only_from_penstock(void **state) {
    for (uint32_t server = 0; server < 2; server++, start_over()) {
        fake.paths[0].server = fake.paths[1].server = server;
        assert_int_equal(fake_open(TCP_1, TCP_2), 0);
        next_status = NVME_INTERNAL_PATH_ERROR;
        fake.intercept = refuse_one_write;
        assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
        assert_string_equal(fake.journal, server ? "write1 write1 " : "write1 connect2 write2 ");
    }
}

/* ---- Opening ---- */

static void unusable_namespaces_are_refused_with_the_cause(void **state) {
    fake.namespace[NVME_NS_LBAF] = 8;
    assert_int_equal(fake_open(TCP_1, NULL), -EPROTONOSUPPORT);
    assert_contains(fake_error(), "8 bytes of metadata");
    memset(fake.namespace, 0, sizeof fake.namespace);
    assert_int_equal(fake_open(TCP_1, NULL), -ENXIO);
    fake.controller[NVME_CTRL_KAS] = 0;
    assert_int_equal(fake_open(TCP_1, NULL), -EPROTONOSUPPORT);
    assert_contains(fake_error(), "no keep-alive timer");
    assert_int_equal(fake_open(TCP_1 "?data_digest=on", NULL), -EPROTONOSUPPORT);
    assert_contains(fake_error(), "digests");
    fake.paths[0].refuses = true;
    assert_int_equal(fake_open(RDMA_1, NULL), -EBUSY);
}

static void a_target_must_prove_the_secret_that_is_given_for_it(void **state) {
    assert_int_equal(fake_open(TCP_1 "?secret=" SECRET "&target_secret=" OTHER_SECRET, NULL),
                     -EACCES);
    assert_contains(fake_error(), "did not offer to authenticate");
    fake.connect_flags = NVME_CONNECT_MUST_AUTHENTICATE;
    assert_int_equal(fake_open(TCP_1, NULL), -EACCES);
    assert_contains(fake_error(), "secret_file");
    /* This target answers every message of the exchange with success, and with no data. */
    assert_int_equal(fake_open(TCP_1 "?secret=" SECRET "&target_secret=" OTHER_SECRET, NULL),
                     -EACCES);
    assert_null(strstr(fake_error(), "AAECAwQF"));
    assert_null(fake.paths[0].io);
}

static void bad_urls_name_their_fault(void **state) {
    static const char *const cases[][2] = {
        {"nvme+tcp://127.0.0.1:1/n/0", "NSID must be 1"},
        {"nvme+tcp://127.0.0.1:1/n/4294967295", "NSID must be 1"},
        {"nvme+rdma://127.0.0.1:1/n/1/2", "follows the NSID"},
        {"nvme+tcp://me%hush@127.0.0.1:1/n/1", "secret_file"},
        {"nvme+tcp://127.0.0.1:1/" NVME_DISCOVERY_NQN "/1", "has no namespaces"},
        {TCP_1 "?secret=hush", "the secret "},
        {TCP_1 "?target_secret=" SECRET, "own secret too"},
        {TCP_1 "?secret=" SECRET "&target_secret=" SECRET, "different secret"},
        {TCP_1 "?host_id=00000000-0000-0000-0000-000000000000", "not all zeros"},
        {TCP_1 "?host_id=12", "use a UUID"},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        assert_int_equal(fake_open(cases[i][0], NULL), -EINVAL);
        assert_contains(fake_error(), cases[i][1]);
        assert_null(strstr(fake_error(), "hush"));
    }
    assert_int_equal(fake_open(TCP_1, "iscsi://127.0.0.1:2/t/0"), -EINVAL);
    assert_int_equal(fake_open("nvme+tcp://127.0.0.1:1/n", NULL), -EDESTADDRREQ);
    assert_contains(fake_error(), "names no namespace");
}

static void every_path_must_lead_to_one_disk(void **state) {
    fake.paths[1].uuid = 0x22;
    assert_int_equal(fake_open(TCP_1, RDMA_2), -ESTALE);
    fake.paths[1].uuid = 0x11;
    assert_int_equal(fake_open(TCP_1, RDMA_2), 0);
    assert_string_equal(penstock_property(fake.disk, "identity"),
                        "uuid.11111111-1111-1111-1111-111111111111");
}

static void a_new_serial_number_is_not_a_new_disk(void **state) {
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    fake.controller[NVME_CTRL_SN] = 't';
    fake_cut(fake.paths[0].admin);
    fake_pass_time(MILLISECOND_NS);
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), 0);
    assert_contains(fake.notices, "reconnected");
}

/* ---- Changes ---- */

static void announce_change(void) {
    struct fake_queue *admin = fake.paths[0].admin;
    fake_complete(admin, admin->event_request, NVME_SUCCESS, NVME_EVENT_NAMESPACES);
    fake_pass_time(MILLISECOND_NS);
}

static void announced_changes_are_checked_before_more_io(void **state) {
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    put_le64(fake.namespace + NVME_NS_NSZE, 2 * FAKE_DISK_BYTES / FAKE_BLOCK_BYTES);
    fake.namespace[NVME_NS_NSATTR] = NVME_NSATTR_WRITE_PROTECTED;
    announce_change();
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), 0);
    assert_int_equal(penstock_size(fake.disk), 2 * FAKE_DISK_BYTES);
    assert_string_equal(penstock_property(fake.disk, "read_only"), "yes");
    fake.paths[0].uuid = 0x22;
    announce_change();
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), -ESTALE);
    assert_null(strstr(fake.journal + strlen("read1"), "read"));
}

static void an_idle_handle_sends_only_keep_alives(void **state) {
    assert_int_equal(fake_open(RDMA_1, NULL), 0);
    fake.keep_alives = 0;
    fake_pass_time(60 * SECOND_NS);
    assert_in_range(fake.keep_alives, 35, 36);
    assert_string_equal(fake.journal, "");
}

static bool ignore_keep_alives(struct fake_queue *queue, const uint8_t *entry) {
    return !queue->id && entry[NVME_OPCODE] == NVME_KEEP_ALIVE;
}

static void no_write_goes_to_a_controller_that_may_have_expired(void **state) {
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    fake.paths[0].server = 1;
    assert_int_equal(fake_await(penstock_queue_refresh(fake.disk, FAKE_DONE)), 0);
    fake.intercept = ignore_keep_alives;
    fake_pass_time(6 * SECOND_NS);
    penstock_queue_write(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, 0, FAKE_DONE);
    fake_pass_time(SECOND_NS);
    fake.intercept = NULL;
    fake_cut(fake.paths[0].admin);
    assert_int_equal(fake_await(0), 0);
    assert_string_equal(fake.journal, "connect1 write1 ");
}

/* ---- ANA ---- */

static void an_open_prefers_an_accessible_path(void **state) {
    fake.paths[0].ana_state = NVME_ANA_STATE_INACCESSIBLE;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write2 ");
    assert_string_equal(fake.notices, "");
}

static void an_open_prefers_an_optimized_path(void **state) {
    static const struct {
        uint8_t first, second;
        const char *journal;
    } cases[] = {
        {NVME_ANA_STATE_NON_OPTIMIZED, NVME_ANA_STATE_OPTIMIZED, "write2 "},
        {NVME_ANA_STATE_NON_OPTIMIZED, NVME_ANA_STATE_NON_OPTIMIZED, "write1 "},
        {NVME_ANA_STATE_NON_OPTIMIZED, NVME_ANA_STATE_INACCESSIBLE, "write1 "},
        {NVME_ANA_STATE_INACCESSIBLE, NVME_ANA_STATE_NON_OPTIMIZED, "write2 "},
    };
    for (size_t i = 0; i < array_length(cases); i++, start_over()) {
        fake.paths[0].ana_state = cases[i].first;
        fake.paths[1].ana_state = cases[i].second;
        assert_int_equal(fake_open(TCP_1, RDMA_2), 0);
        assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
        assert_string_equal(fake.journal, cases[i].journal);
    }
}

static bool refuse_once_seen(struct fake_queue *queue, const uint8_t *entry) {
    if (queue->path == fake.paths)
        fake.paths[1].refuses = true;
    return false;
}

static void an_open_falls_back_if_the_better_path_has_just_gone(void **state) {
    fake.paths[0].ana_state = NVME_ANA_STATE_NON_OPTIMIZED;
    fake.intercept = refuse_once_seen;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    assert_contains(fake.notices, "cannot use " TCP_2);
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 ");
}

static void writes_leave_a_path_that_is_changing_state(void **state) {
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.paths[0].ana_state = NVME_ANA_STATE_CHANGE;
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 connect2 write2 ");
}

static void a_change_on_every_path_is_waited_for(void **state) {
    for (int has_second = 0; has_second < 2; has_second++, start_over()) {
        assert_int_equal(fake_open(TCP_1, has_second ? TCP_2 : NULL), 0);
        fake.paths[0].ana_state = fake.paths[1].ana_state = NVME_ANA_STATE_CHANGE;
        penstock_queue_read(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, FAKE_DONE);
        fake_pass_time(25 * SECOND_NS);
        fake.paths[0].ana_state = fake.paths[1].ana_state = NVME_ANA_STATE_OPTIMIZED;
        assert_int_equal(fake_await(0), 0);
    }
}

static void writes_leave_an_inaccessible_path_with_no_fence(void **state) {
    assert_int_equal(fake_open(RDMA_1, TCP_2), 0);
    fake.paths[0].ana_state = NVME_ANA_STATE_INACCESSIBLE;
    uint64_t start_ns = loop_now_ns(fake.loop);
    penstock_queue_write(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, 0, FAKE_DONE);
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 write1 connect2 write2 write2 ");
    assert_in_range(loop_now_ns(fake.loop) - start_ns, 0, 10 * MILLISECOND_NS);
}

static void it_stays_connected_while_a_gateway_takes_the_disk_over(void **state) {
    fake.paths[1].ana_state = NVME_ANA_STATE_INACCESSIBLE;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.paths[0].refuses = true;
    fake_cut(fake.paths[0].admin);
    fake_pass_time(MILLISECOND_NS);
    penstock_queue_read(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, FAKE_DONE);
    fake_pass_time(5 * SECOND_NS);
    fake.paths[1].ana_state = NVME_ANA_STATE_OPTIMIZED;
    assert_int_equal(fake_await(0), 0);
    assert_string_equal(fake.journal, "connect2 read2 ");
}

static bool withhold_the_namespace(struct fake_queue *queue, const uint8_t *entry) {
    if (queue->id || entry[NVME_OPCODE] != NVME_IDENTIFY ||
        entry[NVME_DWORD_10] != NVME_IDENTIFY_NAMESPACE)
        return false;
    fake_complete(queue, entry, NVME_ANA_INACCESSIBLE, 0);
    return true;
}

static void a_disk_that_a_restarted_server_has_not_yet_opened_is_waited_for(void **state) {
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    fake.intercept = withhold_the_namespace;
    fake_cut(fake.paths[0].admin);
    fake_pass_time(MILLISECOND_NS);
    penstock_queue_read(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, FAKE_DONE);
    fake_pass_time(5 * SECOND_NS);
    fake.intercept = NULL;
    assert_int_equal(fake_await(0), 0);
    assert_string_equal(fake.journal, "connect1 read1 ");
}

static void a_disk_that_stays_inaccessible_is_offline(void **state) {
    fake.paths[0].ana_state = NVME_ANA_STATE_INACCESSIBLE;
    assert_int_equal(fake_open(TCP_1, NULL), 0);
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), -ENODEV);
    fake.paths[0].ana_state = NVME_ANA_STATE_NON_OPTIMIZED;
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), 0);
}

/* ---- Lost writes ---- */

static uint64_t cut_ns;
static uint32_t ended_id;

static bool lose_the_first_path(struct fake_queue *queue, const uint8_t *entry) {
    if (!queue->id && entry[NVME_OPCODE] == NVME_END_CONTROLLER) {
        ended_id = get_le32(entry + NVME_DWORD_10);
        fake_complete(queue, entry, next_status, 0);
        next_status = NVME_SUCCESS;
        return true;
    }
    if (!queue->id || entry[NVME_OPCODE] == NVME_FABRICS || queue->path != fake.paths)
        return false;
    queue->path->refuses = true;
    cut_ns = loop_now_ns(fake.loop);
    fake_cut(queue);
    return true;
}

/* Returns how long after the loss the write was sent again. */
static uint64_t lose_a_write(const char *url, const char *second_url, const char *journal) {
    assert_int_equal(fake_open(url, second_url), 0);
    fake.intercept = lose_the_first_path;
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, journal);
    return (fake.last_io_ns - cut_ns) / MILLISECOND_NS;
}

static void a_lost_write_waits_until_its_controller_has_expired(void **state) {
    assert_in_range(lose_a_write(TCP_1, RDMA_2, "write1 connect2 write2 "), 10000, 10100);
    assert_contains(fake.notices, "waiting 10 s");
    start_over();
    fake.controller[NVME_CTRL_CTRATT] = NVME_CTRATT_TRAFFIC_KEEPS;
    fake.controller[NVME_CTRL_KAS] = 30;
    put_le16(fake.controller + NVME_CTRL_CQT, 500);
    assert_in_range(lose_a_write(RDMA_1, TCP_2, "write1 connect2 write2 "), 18500, 18600);
}

static void a_penstock_server_is_asked_to_end_the_controller(void **state) {
    fake.paths[0].server = fake.paths[1].server = 7;
    next_status = NVME_INTERRUPTED;
    assert_in_range(lose_a_write(TCP_1, RDMA_2, "write1 connect2 end2 end2 write2 "), 0, 100);
    assert_int_equal(ended_id, 3); /* the third connection, after the second path's two */
    start_over();
    fake.paths[0].server = fake.paths[1].server = 7;
    next_status = NVME_INVALID_OPCODE;
    assert_in_range(lose_a_write(TCP_1, RDMA_2, "write1 connect2 end2 write2 "), 10000, 10100);
}

static void another_gateway_or_host_id_cannot_end_it(void **state) {
    fake.paths[0].server = 7;
    fake.paths[1].server = 8;
    assert_in_range(lose_a_write(TCP_1, TCP_2, "write1 connect2 write2 "), 10000, 10100);
    start_over();
    fake.paths[0].server = fake.paths[1].server = 7;
    assert_in_range(lose_a_write(TCP_1, TCP_2 "?host_id=00000000-0000-4000-8000-000000000001",
                                 "write1 connect2 write2 "),
                    10000, 10100);
}

static void a_lost_read_does_not_wait(void **state) {
    assert_int_equal(fake_open(RDMA_1, RDMA_2), 0);
    fake.intercept = lose_the_first_path;
    assert_int_equal(fake_read(buffer, FAKE_BLOCK_BYTES), 0);
    assert_in_range(fake.last_io_ns - cut_ns, 0, 100 * MILLISECOND_NS);
}

static void a_silent_path_is_left_within_the_timeout(void **state) {
    fake.controller[NVME_CTRL_CTRATT] = NVME_CTRATT_TRAFFIC_KEEPS;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.paths[0].is_silent = true;
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 connect2 write2 ");
}

static bool hold_writes(struct fake_queue *queue, const uint8_t *entry) {
    return fake_is_io(queue, entry, NVME_WRITE) && queue->path == fake.paths;
}

static void a_slow_write_is_sent_again_only_where_it_can_be_fenced(void **state) {
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.intercept = hold_writes;
    penstock_queue_write(fake.disk, buffer, FAKE_BLOCK_BYTES, 0, 0, FAKE_DONE);
    fake_pass_time(25 * SECOND_NS);
    fake_complete(fake.paths[0].io, fake.last_io, NVME_SUCCESS, 0);
    assert_int_equal(fake_await(0), 0);
    assert_int_equal(fake_await(penstock_queue_refresh(fake.disk, FAKE_DONE)), 0);
    assert_string_equal(fake.journal, "write1 ");
    start_over();
    fake.paths[0].server = fake.paths[1].server = 7;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.intercept = hold_writes;
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 connect2 end2 write2 ");
}

static void writes_leave_an_io_connection_that_alone_is_cut_off(void **state) {
    fake.controller[NVME_CTRL_CTRATT] = NVME_CTRATT_TRAFFIC_KEEPS;
    assert_int_equal(fake_open(TCP_1, TCP_2), 0);
    fake.intercept = hold_writes;
    fake.is_retransmitting = true;
    assert_int_equal(fake_write(FAKE_BLOCK_BYTES, 0), 0);
    assert_string_equal(fake.journal, "write1 connect2 write2 ");
    assert_contains(fake.notices, "waiting 15 s");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FAKE_TEST(writes_keep_to_the_limits_of_the_target),
        FAKE_TEST(rdma_uses_a_capsule_only_where_it_is_offered),
        FAKE_TEST(the_depth_keeps_to_mqes_and_maxcmd),
        FAKE_TEST(each_request_gets_its_command),
        FAKE_TEST(a_disk_without_the_commands_gets_plain_writes),
        FAKE_TEST(statuses_become_errors_or_retries),
        FAKE_TEST(a_path_error_means_busy_only_from_penstock),
        FAKE_TEST(unusable_namespaces_are_refused_with_the_cause),
        FAKE_TEST(a_target_must_prove_the_secret_that_is_given_for_it),
        FAKE_TEST(bad_urls_name_their_fault),
        FAKE_TEST(every_path_must_lead_to_one_disk),
        FAKE_TEST(a_new_serial_number_is_not_a_new_disk),
        FAKE_TEST(announced_changes_are_checked_before_more_io),
        FAKE_TEST(an_idle_handle_sends_only_keep_alives),
        FAKE_TEST(no_write_goes_to_a_controller_that_may_have_expired),
        FAKE_TEST(an_open_prefers_an_accessible_path),
        FAKE_TEST(an_open_prefers_an_optimized_path),
        FAKE_TEST(an_open_falls_back_if_the_better_path_has_just_gone),
        FAKE_TEST(writes_leave_a_path_that_is_changing_state),
        FAKE_TEST(a_change_on_every_path_is_waited_for),
        FAKE_TEST(writes_leave_an_inaccessible_path_with_no_fence),
        FAKE_TEST(it_stays_connected_while_a_gateway_takes_the_disk_over),
        FAKE_TEST(a_disk_that_a_restarted_server_has_not_yet_opened_is_waited_for),
        FAKE_TEST(a_disk_that_stays_inaccessible_is_offline),
        FAKE_TEST(a_lost_write_waits_until_its_controller_has_expired),
        FAKE_TEST(a_penstock_server_is_asked_to_end_the_controller),
        FAKE_TEST(another_gateway_or_host_id_cannot_end_it),
        FAKE_TEST(a_lost_read_does_not_wait),
        FAKE_TEST(a_silent_path_is_left_within_the_timeout),
        FAKE_TEST(a_slow_write_is_sent_again_only_where_it_can_be_fenced),
        FAKE_TEST(writes_leave_an_io_connection_that_alone_is_cut_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
