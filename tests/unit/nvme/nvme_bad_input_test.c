/* A malformed capsule, descriptor or PDU gets NVMe's status or loses its connection. After each
 * test, another host must still be served, and the disk must be as it was. */
#include "base/crc32c.h"
#include "support/nvme_host.h"

#include <sys/socket.h>

enum { BLOCK = RAW_BLOCK_BYTES, CAPSULE_BYTES = NVME_PDU_COMMON_BYTES + NVME_ENTRY_BYTES };

static struct raw_queue *bystander, *bystanders_admin;
static uint8_t ones[2 * MIB], sink[MIB];

static int set_up(void **state) {
    nvme_rig_set_up(state);
    memset(ones, 1, sizeof ones);
    bystander = raw_host(RAW(.host = RAW_OTHER_HOST), &bystanders_admin);
    return 0;
}

static int tear_down(void **state) {
    raw_expect_alive(bystander);
    raw_expect_alive(bystanders_admin);
    assert_true(is_zeroed(nvme_rig->stores[0].bytes, sizeof ones));
    return nvme_rig_tear_down(state);
}

static struct raw_command *write_of(struct raw_queue *io, uint32_t length_bytes) {
    return raw_io(io, NVME_WRITE, 1, 0, ones, length_bytes);
}

static void expect_refused(struct raw_command *command, uint16_t status) {
    expect_status(raw_run(command), status);
    assert_false(command->may_retry);
    raw_expect_alive(command->queue);
}

static void expect_terminated(struct raw_queue *queue, uint16_t status) {
    assert_true(raw_was_dropped(queue));
    assert_int_equal(queue->fatal_status, status);
}

/* ---- Capsules, on either transport ---- */

static void a_descriptor_of_another_type_is_refused(void **state) {
    struct raw_queue *io = raw_host(RAW(.avoids_capsule_data = true), NULL);
    bool is_rdma = nvme_rig->options.is_rdma;
    for (unsigned type = 0; type < 256; type++) {
        if (type == NVME_SGL_IN_CAPSULE ||
            (is_rdma ? type == NVME_SGL_KEYED || type == NVME_SGL_KEYED_INVALIDATE
                     : type == NVME_SGL_TRANSPORT))
            continue;
        struct raw_command *write = write_of(io, BLOCK);
        write->entry[NVME_SGL_TYPE] = type;
        expect_refused(write, NVME_SGL_TYPE_INVALID);
    }
}

static void a_command_without_a_descriptor_is_refused(void **state) {
    struct raw_command *write = write_of(raw_host(NULL, NULL), BLOCK);
    write->entry[NVME_FLAGS] = 0; /* PRPs */
    expect_refused(write, NVME_INVALID_FIELD);
}

static void a_descriptor_must_cover_the_commands_blocks(void **state) {
    static const uint8_t opcodes[] = {NVME_READ, NVME_WRITE, NVME_COMPARE};
    static const uint32_t lengths[] = {0, 1, BLOCK, 2 * BLOCK - 1};
    struct raw_queue *io = raw_host(NULL, NULL);
    for (size_t i = 0; i < 2 * array_length(opcodes) * array_length(lengths); i++) {
        uint8_t opcode = opcodes[i / 2 % 3];
        io->options.avoids_capsule_data = i % 2;
        struct raw_command *command =
            raw_command(io, opcode, 1, opcode == NVME_READ ? sink : ones, lengths[i / 6]);
        expect_refused(raw_dword(command, 12, 1), NVME_SGL_LENGTH_INVALID);
    }
    struct raw_command *ranges = raw_command(io, NVME_DATASET_MANAGEMENT, 1, sink, 16);
    expect_refused(raw_dword(raw_dword(ranges, 10, 1), 11, NVME_DATASET_DEALLOCATE),
                   NVME_SGL_LENGTH_INVALID);
}

static void a_descriptor_of_any_length_takes_no_memory(void **state) {
    struct raw_queue *queues[2];
    queues[1] = raw_host(NULL, &queues[0]);
    for (unsigned i = 0; i < 2 * 128; i++) {
        uint8_t opcode = i % 128;
        if (i == NVME_EVENT_REQUEST)
            continue;
        struct raw_command *command = raw_command(queues[i / 128], opcode, 1, sink, 4 * KIB);
        raw_describe(command, false);
        memset(command->entry + NVME_SGL_LENGTH, 0xff, nvme_rig->options.is_rdma ? 3 : 4);
        assert_int_not_equal(raw_run(command), RAW_UNANSWERED);
    }
}

static void in_capsule_data_must_be_what_its_descriptor_says(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_command *write = write_of(io, 2 * BLOCK);
    write->data_bytes = BLOCK;
    expect_refused(write, NVME_SGL_LENGTH_INVALID);
    write = write_of(io, BLOCK);
    write->is_in_capsule = false;
    expect_refused(write, NVME_SGL_LENGTH_INVALID);
    static const uint64_t offsets[] = {4, BLOCK, UINT64_C(1) << 32, UINT64_MAX - BLOCK + 1};
    for (size_t i = 0; i < array_length(offsets); i++) {
        write = write_of(io, BLOCK);
        put_le64(write->entry + NVME_SGL_ADDRESS, offsets[i]);
        uint16_t status = raw_run(write);
        assert_true(status == NVME_SGL_OFFSET_INVALID || status == NVME_SGL_LENGTH_INVALID);
    }
    struct raw_command *read = raw_describe(raw_io(io, NVME_READ, 1, 0, sink, BLOCK), true);
    assert_in_range(raw_run(read), 1, NVME_STATUS_MASK);
    raw_expect_alive(io);
}

static void a_capsule_may_not_be_longer_than_was_agreed(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    assert_int_not_equal(raw_run(raw_describe(write_of(io, io->capsule_bytes + BLOCK), true)),
                         NVME_SUCCESS);
    struct raw_queue *fresh = raw_dial(NULL, 0);
    assert_int_not_equal(
        raw_run(raw_describe(raw_fabrics(fresh, NVME_CONNECT, ones, 16 * KIB), true)), 0);
}

static void a_host_that_overruns_its_queue_loses_it(void **state) {
    struct raw_queue *io = raw_host(RAW(.entries = 8), NULL);
    nvme_rig->stores[1].is_held = true;
    for (int i = 0; i < 140; i++)
        raw_post(raw_io(io, NVME_READ, 2, 0, sink, BLOCK));
    nvme_pass(SECOND_NS);
    assert_true(nvme_rig->stores[1].held_count <= 8);
    assert_true(raw_was_dropped(io));
}

static void two_commands_may_have_one_id(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_command *write = raw_io(io, NVME_WRITE, 2, 0, ones, 64 * KIB);
    io->is_deaf = true;
    raw_post(raw_post(write));
    nvme_pass(SECOND_NS);
    raw_close(io);
    nvme_await(nvme_rig_peer_count(nvme_rig) == 3);
}

/* ---- TCP's initialization ---- */

static struct raw_queue *open_socket(void) {
    struct raw_queue *queue = raw_create(NULL, 0);
    raw_tcp_open(queue);
    return queue;
}

static void a_bad_icreq_is_answered_with_its_field(void **state) {
    static const struct {
        uint8_t offset, value;
    } faults[] = {{NVME_PDU_TYPE, 8},
                  {NVME_PDU_TYPE, 0x16},
                  {NVME_PDU_HEADER_LENGTH, 127},
                  {NVME_PDU_LENGTH, 127},
                  {NVME_PDU_LENGTH, 132},
                  {NVME_PDU_VERSION, 1},
                  {NVME_PDU_ALIGNMENT, NVME_PDU_ALIGNMENT_MAX + 1}};
    for (size_t i = 0; i < array_length(faults); i++) {
        uint8_t request[132] = {[NVME_PDU_HEADER_LENGTH] = 128, [NVME_PDU_LENGTH] = 128};
        struct raw_queue *queue = open_socket();
        request[faults[i].offset] = faults[i].value;
        raw_tcp_send(queue, request, sizeof request);
        assert_true(raw_was_dropped(queue));
        assert_false(queue->is_initialized);
        assert_true(queue->fatal_status == NVME_FATAL_INVALID_FIELD ||
                    queue->fatal_status == NVME_FATAL_UNSUPPORTED);
        assert_int_equal(queue->fatal_detail, faults[i].offset);
    }
}

static void icreq_comes_first_and_only_once(void **state) {
    struct raw_queue *queue = open_socket();
    raw_post(raw_command(queue, NVME_KEEP_ALIVE, 0, NULL, 0));
    expect_terminated(queue, NVME_FATAL_SEQUENCE);
    queue = raw_dial(NULL, 0);
    raw_tcp_send_pdu(queue, (uint8_t[128]){NVME_PDU_INITIALIZE_REQUEST, 0, 128}, NULL, 0);
    expect_terminated(queue, NVME_FATAL_SEQUENCE);
}

static void a_silent_or_slow_socket_is_closed(void **state) {
    struct raw_queue *silent = open_socket(), *slow = open_socket();
    for (int i = 0; i < 8; i++) {
        raw_tcp_send(slow, &(uint8_t[8]){0, 0, 128, 0, 128}[i], 1);
        nvme_pass(4 * SECOND_NS);
    }
    assert_true(raw_was_dropped(silent) && raw_was_dropped(slow));
}

/* ---- TCP's framing ---- */

static void a_controllers_pdu_from_a_host_ends_the_connection(void **state) {
    static const uint8_t types[] = {NVME_PDU_INITIALIZE_RESPONSE, NVME_PDU_CONTROLLER_TERMINATE,
                                    NVME_PDU_RESPONSE, NVME_PDU_CONTROLLER_DATA, NVME_PDU_R2T};
    for (size_t i = 0; i < 2 * array_length(types); i++) {
        uint8_t type = types[i / 2];
        uint8_t header[128] = {type, 0, type == NVME_PDU_INITIALIZE_RESPONSE ? 128 : 24};
        struct raw_queue *io = raw_host(NULL, NULL);
        io->fragment_bytes = i % 2 ? 30 : 0;
        raw_tcp_send_pdu(io, header, ones, i % 2 ? 100 : 0);
        assert_true(raw_was_dropped(io));
        assert_int_not_equal(io->fatal_status, 0);
    }
}

static void a_hosts_termination_gets_no_answer(void **state) {
    for (size_t fragment_bytes = 0; fragment_bytes <= 30; fragment_bytes += 30) {
        struct raw_queue *io = raw_host(NULL, NULL);
        io->fragment_bytes = fragment_bytes;
        raw_tcp_send_pdu(io, (uint8_t[24]){NVME_PDU_HOST_TERMINATE, 0, 24, [8] = 1}, ones, 24);
        expect_terminated(io, 0);
    }
}

/* A write of one block to namespace 2, whose data starts at that byte. Returns its length. */
static uint32_t write_capsule(struct raw_queue *io, uint8_t *pdu, uint8_t start_bytes) {
    struct raw_command *write = raw_io(io, NVME_WRITE, 2, 0, ones, BLOCK);
    write->is_posted = true;
    memset(pdu, 0, start_bytes);
    memcpy(pdu, (uint8_t[]){NVME_PDU_COMMAND, 0, CAPSULE_BYTES, start_bytes}, 4);
    put_le32(pdu + NVME_PDU_LENGTH, start_bytes + BLOCK);
    memcpy(pdu + NVME_PDU_COMMON_BYTES, write->entry, NVME_ENTRY_BYTES);
    memset(pdu + start_bytes, 1, BLOCK);
    return start_bytes + BLOCK;
}

static void a_bad_common_header_is_answered_with_its_field(void **state) {
    static const struct {
        uint8_t offset;
        uint32_t value;
    } faults[] = {{NVME_PDU_TYPE, 0xff},
                  {NVME_PDU_FLAGS, NVME_PDU_HAS_HEADER_DIGEST},
                  {NVME_PDU_FLAGS, NVME_PDU_HAS_DATA_DIGEST},
                  {NVME_PDU_HEADER_LENGTH, 0},
                  {NVME_PDU_HEADER_LENGTH, 255},
                  {NVME_PDU_DATA_START, CAPSULE_BYTES - 4},
                  {NVME_PDU_LENGTH, 0},
                  {NVME_PDU_LENGTH, CAPSULE_BYTES - 1},
                  {NVME_PDU_LENGTH, UINT32_MAX}};
    for (size_t i = 0; i < array_length(faults); i++) {
        struct raw_queue *io = raw_host(NULL, NULL);
        uint8_t pdu[KIB];
        uint32_t pdu_bytes = write_capsule(io, pdu, CAPSULE_BYTES);
        if (faults[i].offset == NVME_PDU_LENGTH)
            put_le32(pdu + NVME_PDU_LENGTH, faults[i].value);
        else
            pdu[faults[i].offset] = faults[i].value;
        raw_tcp_send(io, pdu, pdu_bytes);
        bool is_too_long = faults[i].value == UINT32_MAX;
        expect_terminated(io, is_too_long ? NVME_FATAL_LIMIT_EXCEEDED : NVME_FATAL_INVALID_FIELD);
        assert_int_equal(io->fatal_detail, is_too_long ? 0 : faults[i].offset);
    }
    assert_int_equal(nvme_rig->stores[1].bytes[0], 0);
}

static void padding_before_the_data_is_skipped_or_refused(void **state) {
    for (unsigned start_bytes = CAPSULE_BYTES; start_bytes < 256; start_bytes += 61) {
        for (size_t fragment_bytes = 0; fragment_bytes <= 300; fragment_bytes += 100) {
            struct raw_queue *io = raw_host(NULL, NULL);
            uint8_t pdu[KIB], *landed = memset(nvme_rig->stores[1].bytes, 0, BLOCK);
            io->fragment_bytes = fragment_bytes;
            raw_tcp_send(io, pdu, write_capsule(io, pdu, start_bytes));
            if (raw_finish(io->last) == NVME_SUCCESS)
                assert_memory_equal(landed, ones, BLOCK);
            else
                expect_terminated(io, NVME_FATAL_INVALID_FIELD);
        }
    }
}

static void a_connection_may_end_at_any_byte(void **state) {
    for (size_t length_bytes = 1; length_bytes < CAPSULE_BYTES + BLOCK; length_bytes += 35) {
        struct raw_queue *admin, *io = raw_host(NULL, &admin);
        uint8_t pdu[KIB];
        write_capsule(io, pdu, CAPSULE_BYTES);
        raw_tcp_send(io, pdu, length_bytes);
        nvme_settle();
        shutdown(io->fd, SHUT_WR);
        assert_true(raw_was_dropped(io));
    }
    assert_int_equal(nvme_rig->stores[1].bytes[0], 0);
}

/* ---- TCP's digests ---- */

static void a_wrong_header_digest_ends_the_connection(void **state) {
    for (size_t byte = NVME_PDU_COMMON_BYTES; byte < CAPSULE_BYTES + 4; byte += 11) {
        struct raw_queue *io = raw_host(RAW(.header_digest = true), NULL);
        io->damaged_byte = byte;
        raw_post(write_of(io, BLOCK));
        expect_terminated(io, NVME_FATAL_HEADER_DIGEST);
    }
}

static struct raw_command *write_with_r2t(struct raw_queue *io) {
    struct raw_command *write = raw_describe(write_of(io, 8 * KIB), false);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    assert_int_equal(write->asked_bytes, 8 * KIB);
    return write;
}

static void a_wrong_data_digest_fails_only_its_command(void **state) {
    struct raw_queue *io = raw_host(RAW(.data_digest = true, .host_data_bytes = 2 * KIB), NULL);
    for (size_t fragment_bytes = 0; fragment_bytes <= 200; fragment_bytes += 200) {
        io->fragment_bytes = fragment_bytes;
        io->damaged_byte = 100;
        expect_status(raw_run(write_of(io, BLOCK)), NVME_TRANSIENT_TRANSPORT_ERROR);
        assert_true(io->last->may_retry);
        struct raw_command *write = write_with_r2t(io);
        io->damaged_byte = 100;
        raw_answer(write);
        expect_status(raw_finish(write), NVME_TRANSIENT_TRANSPORT_ERROR);
        raw_expect_alive(io);
    }
}

static void a_connect_with_a_wrong_data_digest_makes_no_controller(void **state) {
    struct raw_queue *admin = raw_dial(RAW(.data_digest = true), 0);
    admin->damaged_byte = CAPSULE_BYTES + 3;
    assert_int_not_equal(raw_connect(admin), NVME_SUCCESS);
}

/* ---- TCP's H2CData ---- */

static void data_that_does_not_answer_the_r2t_ends_the_connection(void **state) {
    static const struct {
        uint16_t id_change, tag_change;
        uint32_t offset_bytes, claimed_bytes, length_bytes;
    } faults[] = {
        {1, 0, 0, 8 * KIB, 8 * KIB},
        {0, 1, 0, 8 * KIB, 8 * KIB},
        {0, 0x7f00, 0, 8 * KIB, 8 * KIB},
        {0, 0, 4, 4 * KIB, 4 * KIB},
        {0, 0, -4096U, 8 * KIB, 8 * KIB},
        {0, 0, 0, 12 * KIB, 12 * KIB},
        {0, 0, 0, 8 * KIB, 4 * KIB},
        {0, 0, 0, 4 * KIB, 8 * KIB},
        {0, 0, 0, 0, 0},
    };
    for (size_t i = 0; i < 2 * array_length(faults); i++) {
        struct raw_queue *io = raw_host(NULL, NULL);
        struct raw_command *write = write_with_r2t(io);
        uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_HOST_DATA, NVME_PDU_LAST, sizeof header};
        put_le16(header + NVME_PDU_COMMAND_ID,
                 get_le16(write->entry + NVME_COMMAND_ID) + faults[i / 2].id_change);
        put_le16(header + NVME_PDU_TRANSFER_TAG, write->transfer_tag + faults[i / 2].tag_change);
        put_le32(header + NVME_PDU_DATA_OFFSET, faults[i / 2].offset_bytes);
        put_le32(header + NVME_PDU_DATA_LENGTH, faults[i / 2].claimed_bytes);
        io->fragment_bytes = i % 2 ? 1000 : 0;
        raw_tcp_send_pdu(io, header, ones, faults[i / 2].length_bytes);
        if (!raw_was_dropped(io) || !io->fatal_status)
            fail_msg("fault %zu was not answered with a termination", i / 2);
    }
}

static void data_that_nothing_asked_for_ends_the_connection(void **state) {
    for (int is_reading = 0; is_reading < 2; is_reading++) {
        struct raw_queue *io = raw_host(NULL, NULL);
        struct raw_command *command = raw_io(io, NVME_READ, 2, 0, sink, BLOCK);
        nvme_rig->stores[1].is_held = true;
        if (is_reading)
            assert_true(raw_is_pending(raw_post(command)));
        raw_tcp_send_data(command, BLOCK);
        assert_true(raw_was_dropped(io));
        assert_int_not_equal(io->fatal_status, 0);
    }
}

static void a_host_that_never_sends_its_data_holds_up_no_other(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    for (int i = 0; i < 127; i++)
        raw_post(write_of(io, MIB))->withholds = true;
    nvme_settle();
    expect_success(raw_run(raw_io(bystander, NVME_WRITE, 2, 0, ones, sizeof ones)));
    nvme_rig_detach(nvme_rig, 0);
    nvme_rig_attach(nvme_rig, 0);
}

#define TCP(function) \
    { #function, function, set_up, tear_down }
#define BOTH(function)                                                                  \
    TCP(function), {                                                                    \
#function " on RDMA", function, set_up, tear_down, &(struct nvme_rig_options) { \
            .is_rdma = true                                                             \
        }                                                                               \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        BOTH(a_descriptor_of_another_type_is_refused),
        BOTH(a_command_without_a_descriptor_is_refused),
        BOTH(a_descriptor_must_cover_the_commands_blocks),
        BOTH(a_descriptor_of_any_length_takes_no_memory),
        BOTH(in_capsule_data_must_be_what_its_descriptor_says),
        BOTH(a_capsule_may_not_be_longer_than_was_agreed),
        TCP(a_host_that_overruns_its_queue_loses_it),
        TCP(two_commands_may_have_one_id),
        TCP(a_bad_icreq_is_answered_with_its_field),
        TCP(icreq_comes_first_and_only_once),
        TCP(a_silent_or_slow_socket_is_closed),
        TCP(a_controllers_pdu_from_a_host_ends_the_connection),
        TCP(a_hosts_termination_gets_no_answer),
        TCP(a_bad_common_header_is_answered_with_its_field),
        TCP(padding_before_the_data_is_skipped_or_refused),
        TCP(a_connection_may_end_at_any_byte),
        TCP(a_wrong_header_digest_ends_the_connection),
        TCP(a_wrong_data_digest_fails_only_its_command),
        TCP(a_connect_with_a_wrong_data_digest_makes_no_controller),
        TCP(data_that_does_not_answer_the_r2t_ends_the_connection),
        TCP(data_that_nothing_asked_for_ends_the_connection),
        TCP(a_host_that_never_sends_its_data_holds_up_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
