/* Gateways of one subsystem keep their controller ids apart. Namespaces 1 and 2 are shared disks,
 * which number the gateways differently. */
#include "base/random.h"
#include "nvme/target/controller_ids.h"
#include "support/nvme_host.h"
#include "unit/scsi/fake_cluster.h"

enum { GATEWAYS = 3, IMAGES = 2 };

static struct fake_cluster images[IMAGES];
static struct nvme_rig *rigs[GATEWAYS];
static unsigned opening;
static struct nvme_controller_ids ids;
static uint64_t used[(UINT16_MAX + 1) / 64];

static struct fake_gateway *member(unsigned image, unsigned gateway) {
    return &images[image].gateways[(gateway + image) % GATEWAYS];
}

static void share_disk(struct nvme_rig *own, unsigned index, struct block_disk_options *options) {
    options->shared = index < IMAGES;
    if (options->shared)
        own->stores[index].store.cluster = &member(index, opening)->cluster;
}

static void set_digest(unsigned gateway, uint32_t digest) {
    block_server_set_gateway_digest(rigs[gateway]->server, digest);
    for (unsigned image = 0; image < IMAGES; image++)
        member(image, gateway)->id_digest = digest;
}

/* Their orders of ids are 1, 2, 3, ... and 2, 4, 6, ... and 3, 6, 9, ..., which overlap at once. */
static int set_up(void **state) {
    for (unsigned image = 0; image < IMAGES; image++)
        fake_cluster_init(&images[image], GATEWAYS);
    for (opening = 0; opening < GATEWAYS; opening++) {
        rigs[opening] = nvme_rig_open(&(struct nvme_rig_options){.prepare_disk = share_disk});
        set_digest(opening, opening * (NVME_CONTROLLER_ID_MAX + 1));
    }
    memset(used, 0, sizeof used);
    return 0;
}

static int tear_down(void **state) {
    for (unsigned gateway = GATEWAYS; gateway--;)
        nvme_rig_close(rigs[gateway]);
    for (unsigned image = 0; image < IMAGES; image++)
        fake_cluster_destroy(&images[image]);
    return 0;
}

static bool take(uint64_t *bits, uint16_t id) {
    bool was_free = !(bits[id / 64] >> id % 64 & 1);
    bits[id / 64] |= UINT64_C(1) << id % 64;
    return was_free;
}

static void expect_separate_ids(unsigned count) {
    for (unsigned i = 0; i < count * GATEWAYS; i++)
        assert_true(take(used, raw_admin(RAW(.rig = rigs[i % GATEWAYS]))->controller_id));
}

static void ids_differ_whichever_image_is_online(void **state) {
    nvme_rig_detach(rigs[1], 0);
    expect_separate_ids(4);
    nvme_rig_attach(rigs[1], 0);
    nvme_rig_detach(rigs[1], 1);
    nvme_rig_detach(rigs[2], 0);
    expect_separate_ids(4);
}

static void ids_differ_when_a_namespace_goes(void **state) {
    expect_separate_ids(4);
    rigs[0]->rules[0].map = (struct disk_map){rigs[0]->namespaces + 1, NVME_RIG_DISKS - 1};
    nvme_rig_apply(rigs[0]);
    expect_separate_ids(4);
}

static void an_id_given_while_offline_is_taken_back_only_if_it_is_foreign(void **state) {
    for (unsigned image = 0; image < IMAGES; image++)
        nvme_rig_detach(rigs[0], image);
    struct raw_queue *own = raw_admin(RAW(.rig = rigs[0]));
    struct raw_queue *foreign = raw_admin(RAW(.rig = rigs[0]));
    assert_int_equal(foreign->controller_id, raw_admin(RAW(.rig = rigs[1]))->controller_id);
    raw_expect_alive(foreign);
    nvme_rig_attach(rigs[0], 1);
    raw_expect_alive(own);
    raw_run(raw_command(foreign, NVME_KEEP_ALIVE, 0, NULL, 0));
    assert_true(raw_was_dropped(foreign));
}

static void gateways_with_the_same_range_share_it(void **state) {
    for (unsigned gateway = 0; gateway < GATEWAYS; gateway++)
        rigs[gateway]->subsystem.last_controller_id = 30;
    expect_separate_ids(4);
    assert_true(used[0] < UINT64_C(1) << 31 && __builtin_popcountll(used[0]) == 4 * GATEWAYS);
}

static void a_range_of_one_gateways_own_is_used_whole(void **state) {
    rigs[0]->subsystem.first_controller_id = 2;
    rigs[0]->subsystem.last_controller_id = 3;
    struct raw_queue *first = raw_admin(NULL), *second = raw_admin(NULL);
    assert_int_equal(first->controller_id * second->controller_id, 2 * 3);
    raw_expect_alive(first);
    raw_expect_alive(second);
    assert_int_not_equal(raw_connect(raw_dial(NULL, 0)), NVME_SUCCESS);
}

static void every_id_belongs_to_exactly_one_gateway(void **state) {
    struct seeded random = {7};
    unsigned counts[GATEWAYS] = {0};
    for (unsigned gateway = 0; gateway < GATEWAYS; gateway++)
        set_digest(gateway, (uint32_t)seeded_next(&random));
    for (int id = 1; id <= NVME_CONTROLLER_ID_MAX; id++) {
        unsigned owner_count = 0;
        for (unsigned gateway = 0; gateway < GATEWAYS; gateway++) {
            const struct nvme_rig *own = rigs[gateway];
            bool is_own = !nvme_controller_id_is_foreign(own->server, NULL, &own->rules[0].map, id);
            counts[gateway] += is_own;
            owner_count += is_own;
        }
        assert_int_equal(owner_count, 1);
    }
    for (unsigned gateway = 0; gateway < GATEWAYS; gateway++)
        assert_true(counts[gateway] > NVME_CONTROLLER_ID_MAX / 4);
}

static void a_gateway_whose_ids_are_all_in_use_takes_no_other(void **state) {
    nvme_controller_ids_init(&ids, rigs[0]->server, &rigs[0]->targets[0]);
    memset(used, 0xff, sizeof used);
    used[0] = ~UINT64_C(0x0e);
    assert_int_equal(nvme_controller_ids_choose(&ids, used, 100), 1);
    take(used, 1);
    assert_int_equal(nvme_controller_ids_choose(&ids, used, 0), 0);
}

#define ID_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        ID_TEST(ids_differ_whichever_image_is_online),
        ID_TEST(ids_differ_when_a_namespace_goes),
        ID_TEST(an_id_given_while_offline_is_taken_back_only_if_it_is_foreign),
        ID_TEST(gateways_with_the_same_range_share_it),
        ID_TEST(a_range_of_one_gateways_own_is_used_whole),
        ID_TEST(every_id_belongs_to_exactly_one_gateway),
        ID_TEST(a_gateway_whose_ids_are_all_in_use_takes_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
