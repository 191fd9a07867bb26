/* A store that serves requests in any order, and keeps only what was synced. Power could fail after
 * any step, so each step checks that the stable copy has all that was promised. */
#include "support/iscsi_rig.h"
#include "support/test.h"

#include <stdlib.h>

enum { BLOCKS = 16, STEPS = 4000, FUA = 0x08, SYNCHRONIZE_CACHE = 0x35, FLUSH = BLOCKS };

/* Each write of a block carries the next generation. */
static uint32_t acknowledged[BLOCKS], promised[BLOCKS];

/* One for each block, and one for a flush. */
static struct request {
    uint32_t tag; /* 0 if it is not in flight */
    bool has_fua;
    uint32_t covered[BLOCKS];
} requests[BLOCKS + 1];

static void send_request(struct iscsi_host *host, unsigned index, bool has_fua) {
    uint8_t header[ISCSI_HEADER_BYTES], block[512] = {0};
    if (index == FLUSH) {
        request_header(host, header, ISCSI_COMMAND, ISCSI_FINAL);
        header[ISCSI_CDB] = SYNCHRONIZE_CACHE;
        memcpy(requests[index].covered, acknowledged, sizeof acknowledged);
    } else {
        transfer_header(host, header, ISCSI_FINAL | ISCSI_WRITES, index * sizeof block,
                        sizeof block);
        header[ISCSI_CDB + 1] = has_fua ? FUA : 0;
        put_be32(block, acknowledged[index] + 1);
    }
    requests[index].tag = host->tag;
    requests[index].has_fua = has_fua;
    host_send(host, header, block, index == FLUSH ? 0 : sizeof block);
}

static void note_response(const struct pdu *response) {
    assert_int_equal(response->header[ISCSI_STATUS], 0);
    unsigned index = 0;
    while (requests[index].tag != get_be32(response->header + ISCSI_TASK_TAG))
        index++;
    requests[index].tag = 0;
    for (unsigned block = 0; index == FLUSH && block < BLOCKS; block++)
        promised[block] = max32(promised[block], requests[FLUSH].covered[block]);
    if (index != FLUSH && ++acknowledged[index] && requests[index].has_fua)
        promised[index] = acknowledged[index];
}

static void every_fua_or_flushed_write_survives(void **state) {
    struct iscsi_host host = host_log_in("");
    unsigned seed = rig.order_seed = 5, steps_with_loss = 0;
    rig.store_is_held = true;
    for (int step = 0; step < STEPS; step++) {
        unsigned index = rand_r(&seed) % array_length(requests);
        if (!requests[index].tag)
            send_request(&host, index, rand_r(&seed) % 3 == 0);
        else
            rig_release_store();
        for (struct pdu *response; (response = host_receive(&host));)
            note_response(response);
        for (unsigned block = 0; block < BLOCKS; block++)
            assert_true(get_be32(rig.stable + block * 512) >= promised[block]);
        steps_with_loss += get_be32(rig.stable) < acknowledged[0];
    }
    assert_true(promised[0] > 0 && steps_with_loss > 0);
    host_close(&host);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_fua_or_flushed_write_survives, rig_start, rig_stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
