/* Sets up, restarts and removes the file layer that export_rig.h describes. */
#include "support/export_rig.h"

#include "support/scratch.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct export_rig export_rig;

void write_local(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    close(fd);
}

void export_rig_apply(void) {
    struct error error;
    assert_true(file_layer_set_exports(export_rig.layer, &export_rig.export, 1, &error));
}

static void create_layer(void) {
    struct error error;
    export_rig.layer = export_rig.caller.layer = file_layer_create(&export_rig.options, &error);
    assert_non_null(export_rig.layer);
    export_rig_apply();
}

void export_rig_start(bool never_open_by_handle) {
    struct export_rig *rig = &export_rig;
    struct error error;
    *rig = (struct export_rig){
        .top = "/tmp/penstock-export.XXXXXX",
        .loop = loop_create(&error),
        .options = {"state", workers_create(&error), file_io_create(true, &error),
                    never_open_by_handle},
        .client = {.is_anyone = true, .anonuid = 65534, .anongid = 65534},
        .export = {.path = rig->path, .clients = &rig->client, .client_count = 1},
        .origin = {.shard = &rig->shards[0], .transfer_bytes = MIB, .calls_max = 16},
        .credential = {.flavour = RPC_AUTH_SYS},
        .caller = {.origin = &rig->origin, .credential = &rig->credential},
    };
    assert_non_null(mkdtemp(rig->top));
    snprintf(rig->path, sizeof rig->path, "%.63s/export", rig->top);
    assert_int_equal(chdir(rig->top) || mkdir("state", 0700) || mkdir("export", 0777) ||
                         chmod("export", 0777),
                     0);
    shard_init(&rig->shards[0], 0, rig->loop);
    shard_init(&rig->shards[1], 1, rig->loop);
    assert_true(address_parse(&rig->origin.local, "127.0.0.1", 2049));
    assert_true(address_parse(&rig->origin.remote, "192.0.2.7", 40000));
    create_layer();
}

static void stopped(void *outcome, bool synced) {
    *(int *)outcome = synced;
}

static bool destroy_layer(void) {
    bool synced = true;
    for (size_t index = 0; index < array_length(export_rig.shards); index++) {
        int outcome = -1;
        file_layer_stop_shard(export_rig.layer, &export_rig.shards[index], stopped, &outcome);
        turn_until(export_rig.loop, outcome >= 0);
        synced &= outcome;
    }
    file_layer_destroy(export_rig.layer);
    return synced;
}

bool export_rig_restart(void) {
    bool synced = destroy_layer();
    create_layer();
    return synced;
}

void export_rig_stop(void) {
    destroy_layer();
    workers_destroy(export_rig.options.workers);
    file_io_destroy(export_rig.options.io);
    loop_destroy(export_rig.loop);
    assert_int_equal(chdir("/"), 0);
    assert_true(remove_directory(export_rig.top));
}
