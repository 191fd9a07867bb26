/* The length of an RBD image's extents, with a stand-in for librbd. */
#include "store/ceph/image.h"
#include "support/test.h"

#include <stdlib.h>

static bool image_is_full, is_done;

static int list_extents(rbd_image_t image, const char *snapshot, uint64_t offset_bytes,
                        uint64_t length_bytes, uint8_t with_parent, uint8_t whole_objects,
                        int (*note)(uint64_t, size_t, int, void *), void *context) {
    return image_is_full ? note(offset_bytes, length_bytes, true, context) : 0;
}

static void done(struct store_request *request, int code) {
    assert_int_equal(code, 0);
    is_done = true;
}

static void an_extent_stops_at_256_mib(void **state) {
    struct error error;
    struct shard shard;
    struct ceph_image *image = calloc(1, sizeof *image + sizeof image->queues[0]);
    struct workers *workers = workers_create(&error);
    shard_init(&shard, 0, loop_create(&error));
    work_queue_init(&image->work_queue, workers, 1);
    ceph.rbd_diff_iterate2 = list_extents;
    struct store_queue *queue = image_queue(&image->base, &shard);
    for (int is_full = 0; is_full <= 1; is_full++) {
        struct store_request request = {.action = STORE_MAP_EXTENT,
                                        .offset_bytes = GIB,
                                        .length_bytes = 256 * MIB + 512,
                                        .done = done};
        image_is_full = is_full;
        is_done = false;
        queue->submit(queue, &request);
        while (!is_done)
            loop_turn(shard.loop, LOOP_FOREVER);
        assert_int_equal(request.extent_bytes, 256 * MIB);
        assert_int_equal(request.extent_is_mapped, is_full);
    }
    workers_destroy(workers);
    loop_destroy(shard.loop);
    free(image);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_extent_stops_at_256_mib)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
