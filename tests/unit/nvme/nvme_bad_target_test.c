/* A bad NVMe target gets an error. The buffers are on the heap, so that ASan sees any stray write.
 */
#include "base/random.h"
#include "client/handle.h"
#include "mock_controller.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { READ_BYTES = 2 * FAKE_BLOCK_BYTES, WRITE_BYTES = 8192 };

static void (*misbehave)(struct fake_queue *queue, const uint8_t *entry);

static bool intercept_io(struct fake_queue *queue, const uint8_t *entry) {
    bool is_io = fake_is_io(queue, entry, NVME_READ) || fake_is_io(queue, entry, NVME_WRITE);
    if (is_io)
        misbehave(queue, entry);
    return is_io;
}

static int read_from_heap(void) {
    void *buffer = malloc(READ_BYTES);
    int result = fake_read(buffer, READ_BYTES);
    free(buffer);
    return result;
}

/* ---- Replies to I/O ---- */

static void too_much_data(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_CONTROLLER_DATA, NVME_PDU_LAST, 0, READ_BYTES + 4);
}

static void data_out_of_order(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_CONTROLLER_DATA, 0, UINT32_MAX - 3, 8);
}

static void early_success(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_CONTROLLER_DATA, NVME_PDU_SUCCESS, 0, READ_BYTES);
}

static void some_data(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_CONTROLLER_DATA, NVME_PDU_LAST | NVME_PDU_SUCCESS, 0,
                       FAKE_BLOCK_BYTES);
}

static void no_data(struct fake_queue *queue, const uint8_t *entry) {
    fake_complete(queue, entry, NVME_SUCCESS, 0);
}

static void long_r2t(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_R2T, 0, 0, WRITE_BYTES + 4);
}

static void short_r2t(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_transfer(queue, entry, NVME_PDU_R2T, 0, 0, FAKE_BLOCK_BYTES);
}

static void stale_id(struct fake_queue *queue, const uint8_t *entry) {
    uint8_t other[NVME_ENTRY_BYTES];
    put_le16(other + NVME_COMMAND_ID, get_le16(entry + NVME_COMMAND_ID) - 128);
    fake_complete(queue, other, NVME_SUCCESS, 0);
}

static void id_past_the_slots(struct fake_queue *queue, const uint8_t *entry) {
    fake_complete(queue, (uint8_t[NVME_ENTRY_BYTES]){0, 0, 0xff, 0xff}, NVME_SUCCESS, 0);
}

static void short_message(struct fake_queue *queue, const uint8_t *entry) {
    fake_send_message(queue, entry, NVME_COMPLETION_BYTES - 1, 0);
}

static void write_past_the_buffer(struct fake_queue *queue, const uint8_t *entry) {
    fake_write_remote(queue, entry, fake.content, READ_BYTES + 1);
    fake_complete(queue, entry, NVME_SUCCESS, 0);
}

static void bad_replies_fail_their_request(void **state) {
    static const struct {
        const char *url;
        void (*misbehave)(struct fake_queue *queue, const uint8_t *entry);
        bool writes;
        const char *complaint;
    } cases[] = {
        {FAKE_URL("tcp", 1), too_much_data, false, "outside the command's buffer"},
        {FAKE_URL("tcp", 1), data_out_of_order, false, "out of order"},
        {FAKE_URL("tcp", 1), early_success, false, "contradicts itself"},
        {FAKE_URL("tcp", 1), some_data, false, "moved less data"},
        {FAKE_URL("tcp", 1), no_data, false, "moved less data"},
        {FAKE_URL("tcp", 1), short_r2t, false, "a request for data"},
        {FAKE_URL("tcp", 1), some_data, true, "outside the command's buffer"},
        {FAKE_URL("tcp", 1), no_data, true, "moved less data"},
        {FAKE_URL("tcp", 1), long_r2t, true, "outside the command"},
        {FAKE_URL("tcp", 1), stale_id, false, "not in flight"},
        {FAKE_URL("rdma", 1), id_past_the_slots, false, "not in flight"},
        {FAKE_URL("rdma", 1), short_message, false, "wrong length"},
        {FAKE_URL("rdma", 1), write_past_the_buffer, false, ""},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        fake_set_up(NULL);
        assert_int_equal(fake_open(cases[i].url, NULL), 0);
        misbehave = cases[i].misbehave;
        fake.intercept = intercept_io;
        assert_true((cases[i].writes ? fake_write(WRITE_BYTES, 0) : read_from_heap()) < 0);
        assert_contains(fake_error(), cases[i].complaint);
        fake.intercept = NULL;
        assert_int_equal(read_from_heap(), 0);
        fake_tear_down(NULL);
    }
}

static uint8_t earlier_entry[NVME_ENTRY_BYTES];

static void invalidate_another_key(struct fake_queue *queue, const uint8_t *entry) {
    uint8_t completion[NVME_COMPLETION_BYTES] = {0};
    memcpy(completion + NVME_COMPLETION_COMMAND_ID, entry + NVME_COMMAND_ID, 2);
    if (*fake.notices)
        fake_complete(queue, entry, NVME_READ_ERROR, 0);
    else if (*earlier_entry)
        fake_send_message(queue, completion, sizeof completion,
                          get_le32(earlier_entry + NVME_SGL_KEY));
    memcpy(earlier_entry, entry, NVME_ENTRY_BYTES);
}

static void only_the_commands_own_key_may_be_invalidated(void **state) {
    static uint8_t other[READ_BYTES];
    assert_int_equal(fake_open(FAKE_URL("rdma", 1), NULL), 0);
    misbehave = invalidate_another_key;
    fake.intercept = intercept_io;
    penstock_queue_read(fake.disk, other, sizeof other, 0, FAKE_DONE);
    assert_true(read_from_heap() < 0);
    assert_contains(fake.notices, "a key that was not the command's");
}

/* ---- Descriptions ---- */

static void impossible_descriptions_fail_the_open(void **state) {
    const struct {
        uint8_t *byte, value;
    } cases[] = {
        {&fake.initialization[NVME_PDU_VERSION], 1},
        {&fake.initialization[NVME_PDU_ALIGNMENT], 32},
        {&fake.initialization[NVME_PDU_HOST_DATA_MAX + 2], 0},
        {&fake.initialization[NVME_PDU_TYPE], NVME_PDU_INITIALIZE_REQUEST},
        {&fake.namespace[NVME_NS_LBAF + 2], 8},
        {&fake.namespace[NVME_NS_LBAF + 2], 200},
        {&fake.namespace[NVME_NS_FLBAS], 0xff},
        {&fake.namespace[NVME_NS_NSZE + 7], 0x7f},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        uint8_t before = *cases[i].byte;
        *cases[i].byte = cases[i].value;
        assert_int_equal(fake_open(FAKE_URL("tcp", 1), NULL), -EPROTO);
        *cases[i].byte = before;
    }
    fake.capabilities = 0;
    assert_int_equal(fake_open(FAKE_URL("tcp", 1), NULL), -EPROTO);
}

/* ---- Discovery ---- */

static uint8_t listing[8 * NVME_DISCOVERY_RECORD_BYTES];
static char found[2048];
static unsigned changes_left;

static bool answer_with_listing(struct fake_queue *queue, const uint8_t *entry) {
    if (entry[NVME_OPCODE] != NVME_GET_LOG_PAGE && entry[NVME_OPCODE] != NVME_IDENTIFY)
        return false;
    uint64_t offset_bytes = get_le64(entry + NVME_LOG_OFFSET);
    fake_reply(queue, entry, listing + offset_bytes);
    if (offset_bytes && changes_left) {
        listing[NVME_DISCOVERY_GENERATION]++;
        changes_left--;
    }
    return true;
}

static void keep_url(void *context, const char *url) {
    size_t used_bytes = strlen(found);
    (void)snprintf(found + used_bytes, sizeof found - used_bytes, "%s ", url);
}

/* The public function for this blocks, which an embedded handle may not. */
static int discover(const char *url) {
    *found = '\0';
    fake.intercept = answer_with_listing;
    fake.disk->found = keep_url;
    return fake_open(url, NULL);
}

static uint8_t *list_entry(uint8_t transport, uint8_t subtype, const char *address,
                           const char *nqn) {
    uint8_t *entry = listing + ++listing[NVME_DISCOVERY_ENTRY_COUNT] * NVME_DISCOVERY_RECORD_BYTES;
    entry[NVME_DISCOVERY_TRTYPE] = transport;
    entry[NVME_DISCOVERY_SUBTYPE] = subtype;
    (void)sprintf((char *)entry + NVME_DISCOVERY_TRSVCID, "4420  ");
    (void)sprintf((char *)entry + NVME_DISCOVERY_TRADDR, "%s", address);
    (void)sprintf((char *)entry + NVME_DISCOVERY_SUBNQN, "%s", nqn);
    return entry;
}

static void the_discovery_log_becomes_urls(void **state) {
    memset(listing, 0, sizeof listing);
    list_entry(NVME_TRTYPE_TCP, NVME_SUBTYPE_THIS_DISCOVERY, "192.0.2.1", NVME_DISCOVERY_NQN);
    list_entry(NVME_TRTYPE_RDMA, NVME_SUBTYPE_NVM, "192.0.2.1", "rdma");
    list_entry(NVME_TRTYPE_TCP, NVME_SUBTYPE_NVM, "2001:db8::1   ", "a");
    list_entry(NVME_TRTYPE_TCP, 1, "192.0.2.2", NVME_DISCOVERY_NQN);
    list_entry(NVME_TRTYPE_TCP, NVME_SUBTYPE_NVM, "x/y?z", "b?secret_file=/\n");
    changes_left = 2;
    assert_int_equal(discover("nvme+tcp://127.0.0.1:1"), 0);
    assert_string_equal(found, "nvme+tcp://[2001:db8::1]:4420/a nvme+tcp://192.0.2.2:4420 "
                               "nvme+tcp://127.0.0.1:4420/b%3Fsecret_file%3D%2F%0A ");
    memset(listing + NVME_DISCOVERY_RECORD_BYTES + NVME_DISCOVERY_SUBTYPE + 1, 'x',
           NVME_DISCOVERY_RECORD_BYTES - NVME_DISCOVERY_SUBTYPE - 1);
    listing[NVME_DISCOVERY_RECORD_BYTES + NVME_DISCOVERY_SUBTYPE] = NVME_SUBTYPE_NVM;
    assert_int_equal(discover("nvme+tcp://127.0.0.1:1"), 0);
    assert_int_equal(strcspn(found, " "), strlen("nvme+tcp://127.0.0.1:1/") + URL_NAME_BYTES_MAX);
}

static void the_discovery_subsystem_may_be_named(void **state) {
    memset(listing, 0, sizeof listing);
    list_entry(NVME_TRTYPE_TCP, NVME_SUBTYPE_NVM, "127.0.0.1", "short");
    assert_int_equal(discover("nvme+tcp://127.0.0.1:1/" NVME_DISCOVERY_NQN), 0);
    assert_string_equal(found, "nvme+tcp://127.0.0.1:4420/short ");
}

static void endless_lists_are_refused(void **state) {
    memset(listing, 0, sizeof listing);
    list_entry(NVME_TRTYPE_RDMA, NVME_SUBTYPE_NVM, "192.0.2.1", "a");
    changes_left = 1000;
    assert_int_equal(discover("nvme+rdma://127.0.0.1:1"), -EPROTO);
    put_le64(listing + NVME_DISCOVERY_ENTRY_COUNT, UINT64_C(1) << 54);
    assert_int_equal(discover("nvme+rdma://127.0.0.1:1"), -EPROTO);
    for (uint32_t index = 0; index < 1024; index++)
        put_le32(listing + 4 * index, 1 + index);
    assert_int_equal(discover("nvme+tcp://127.0.0.1:1/n"), -EPROTO);
    assert_contains(fake_error(), "out of order");
}

/* ---- Random damage ---- */

static struct seeded generator;

static void damage_a_byte(uint8_t *bytes, uint32_t length_bytes) {
    uint32_t reach_bytes = min32(length_bytes, 16U << seeded_below(&generator, 8));
    if (!seeded_below(&generator, 12))
        bytes[seeded_below(&generator, reach_bytes)] = seeded_next(&generator);
}

static void every_request_ends_under_random_damage(void **state) {
    unsigned opened_count = 0, seeds = 300;
    for (unsigned seed = 0; seed < seeds; seed++) {
        fake_set_up(NULL);
        generator.state = seed;
        fake.damage = damage_a_byte;
        if (fake_open(seed % 2 ? FAKE_URL("tcp", 1) : FAKE_URL("rdma", 1), NULL) == 0) {
            opened_count++;
            read_from_heap();
            fake_write(WRITE_BYTES, 0);
            read_from_heap();
        }
        fake_tear_down(NULL);
    }
    assert_in_range(opened_count, seeds / 10, seeds - seeds / 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_replies_fail_their_request),
        FAKE_TEST(only_the_commands_own_key_may_be_invalidated),
        FAKE_TEST(impossible_descriptions_fail_the_open),
        FAKE_TEST(the_discovery_log_becomes_urls),
        FAKE_TEST(the_discovery_subsystem_may_be_named),
        FAKE_TEST(endless_lists_are_refused),
        cmocka_unit_test(every_request_ends_under_random_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
