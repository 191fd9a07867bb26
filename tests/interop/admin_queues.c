/* admin_queues rdma|tcp PORT NQN COUNT STOP_FILE
 *
 * Makes COUNT controllers that have no I/O queue, on loopback, and keeps them until STOP_FILE
 * exists.
 */
#include "nvme/host/association.h"
#include "rdma/iwarp/iwarp.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static unsigned long ready_count;

static void count_ready(void *owner) {
    ready_count++;
}

static void fail_at_close(void *owner, const struct error *error) {
    errx(1, "a controller ended: %s", error->message);
}

int main(int argc, char **argv) {
    static const struct nvme_association_handler handler = {count_ready, NULL, fail_at_close};
    if (argc != 6)
        errx(2, "usage: see the top of admin_queues.c");
    struct error error;
    struct loop *loop = loop_create(&error);
    struct nvme_association_setup setup = {
        .route = {loop, strcmp(argv[1], "rdma") == 0 ? iwarp_provider(true) : NULL},
        .credentials = {argv[3], "nqn.2026-12.test:host"},
        .handler = &handler};
    if (!loop || !address_parse(&setup.route.address, "127.0.0.1", strtoul(argv[2], NULL, 10)))
        errx(1, "cannot start");
    for (unsigned long made = 0; made < strtoul(argv[4], NULL, 10); made++) {
        put_le64(setup.credentials.host_id, made + 1);
        if (!nvme_associate(&setup, &error))
            errx(1, "%s", error.message);
        while (ready_count == made)
            loop_turn(loop, LOOP_FOREVER);
    }
    printf("%lu connections\n", ready_count);
    (void)fflush(stdout);
    while (access(argv[5], F_OK) != 0)
        loop_turn(loop, 100 * MILLISECOND_NS);
    _exit(0);
}
