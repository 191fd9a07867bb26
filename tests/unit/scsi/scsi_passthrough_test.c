/* The limits of pass-through, with /dev/null posing as a SCSI generic device. Once it is open, a
 * socket takes its place, and a thread answers the commands that are written there. */
#include "block/observe.h"
#include "store/sg_device.h"
#include "support/gate.h"
#include "unit/scsi/rig.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/major.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

enum { TYPE_OF_DISK = 0, TYPE_OF_TAPE = 1, HOST_TIMED_OUT = 3, UNUSED_MINOR = 0xfffff };

static struct mock_device {
    int type, transfer_bytes, segments;
    bool times_out;
    atomic_uint timeout_ms, sense_key; /* with a key, every command fails */
    struct gate gate;
    int sockets[2];
    pthread_t thread;
} device;

static struct store *store;

/* These two take the place of the C library's. */
int stat(const char *restrict file, struct stat *restrict buf) {
    int result = fstatat(AT_FDCWD, file, buf, 0);
    if (strcmp(file, "/dev/null") == 0)
        buf->st_rdev = makedev(SCSI_GENERIC_MAJOR, UNUSED_MINOR);
    return result;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (request == SG_GET_SCSI_ID) {
        dup2(device.sockets[0], fd);
        *(struct sg_scsi_id *)argument = (struct sg_scsi_id){.scsi_type = device.type};
    } else if (request == BLKSECTGET) {
        *(int *)argument = device.transfer_bytes;
    } else if (request == SG_GET_SG_TABLESIZE) {
        *(int *)argument = device.segments;
    } else {
        return -1;
    }
    return 0;
}

static void *run_device(void *unused) {
    struct sg_io_hdr headers[16];
    for (size_t count = 0;;) {
        if (poll(&(struct pollfd){device.sockets[1], POLLIN, 0}, 1, 2) == 1) {
            if (recv(device.sockets[1], &headers[count++], sizeof *headers, 0) <= 0)
                return NULL;
            device.gate.arrived_count++;
        }
        while (count > 0 && device.gate.is_open) {
            struct sg_io_hdr *header = &headers[--count];
            device.timeout_ms = header->timeout;
            header->host_status = device.times_out ? HOST_TIMED_OUT : 0;
            header->resid = (int)header->dxfer_len;
            if (device.sense_key) {
                const uint8_t sense[18] = {0x70, 0, (uint8_t)device.sense_key, [7] = 10};
                header->status = SCSI_STATUS_CHECK_CONDITION;
                header->sb_len_wr = sizeof sense;
                memcpy(header->sbp, sense, sizeof sense);
            }
            send(device.sockets[1], header, sizeof *header, 0);
        }
    }
}

static struct host *plug_in(int type, int transfer_bytes, int segments) {
    struct error error;
    device = (struct mock_device){type, transfer_bytes, segments, .gate.is_open = true};
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, device.sockets), 0);
    assert_int_equal(pthread_create(&device.thread, NULL, run_device, NULL), 0);
    rig = rig_open(&(struct block_disk_options){.name = "sg", .serial = "sg", .passthrough = true});
    store = sg_device_open("/dev/null", &error);
    if (!store || !block_disk_attach(rig->disks[0], store, &error))
        fail_msg("%s", error.message);
    return rig_host(rig, 0, 0, NULL);
}

static void unplug(void) {
    rig_close(rig);
    store->operations->close(store);
    close(device.sockets[0]);
    pthread_join(device.thread, NULL);
    close(device.sockets[1]);
}

static void a_ninth_command_waits(void **state) {
    static struct request requests[8 + 1];
    struct host *host = plug_in(TYPE_OF_DISK, MIB, 128);
    device.gate.arrived_count = 0;
    device.gate.is_open = false;
    for (size_t i = 0; i < array_length(requests); i++)
        start_read(&requests[i], host, 0, i);
    unsigned held_count = gate_release(&device.gate, rig_loop, 8);
    for (size_t i = 0; i < array_length(requests); i++)
        expect(finish(&requests[i]), GOOD);
    unplug();
    assert_int_equal(held_count, 8);
}

static void expect_transfer_limit(int transfer_bytes, int segments, uint32_t limit_bytes) {
    static uint8_t data[8 * MIB + 1];
    struct host *host = plug_in(TYPE_OF_DISK, transfer_bytes, segments);
    const uint8_t *cdb = BLOCKS_CDB(SCSI_OP_READ_16, 0, 0, limit_bytes / BLOCK);
    expect(run(host, 0, cdb, SCSI_DATA_IN, data, limit_bytes), GOOD);
    expect(run(host, 0, cdb, SCSI_DATA_IN, data, limit_bytes + 1), SENSE_INVALID_CDB_FIELD);
    unplug();
}

static void a_transfer_stops_at_the_devices_limit_or_8_mib(void **state) {
    expect_transfer_limit(MIB, 2048, MIB);
    expect_transfer_limit(MIB, 4, 4 * SG_SCATTER_SZ);
    expect_transfer_limit(32 * MIB, 2048, 8 * MIB);
}

static void expect_timeout(int type, unsigned minutes) {
    struct host *host = plug_in(type, MIB, 128);
    device.times_out = true;
    expect(read_block(host, 0, 0) >> 16, 4); /* HARDWARE ERROR */
    expect(write_block(host, 0, 0, 1) >> 16, 4);
    assert_int_equal(device.timeout_ms, minutes * 60 * 1000);
    unplug();
}

static void a_command_has_2_minutes_on_a_disk_and_4_hours_elsewhere(void **state) {
    expect_timeout(TYPE_OF_DISK, 2);
    expect_timeout(TYPE_OF_TAPE, 4 * 60);
}

static uint64_t failures_after_a_read(struct host *host, unsigned sense_key) {
    device.sense_key = sense_key;
    read_block(host, 0, 0);
    struct block_disk_report *report = block_disk_describe(rig->disks[0]);
    uint64_t count = report->io_failures;
    free(report);
    return count;
}

static void only_the_devices_own_faults_are_store_failures(void **state) {
    struct host *host = plug_in(TYPE_OF_DISK, MIB, 128);
    assert_int_equal(failures_after_a_read(host, SCSI_KEY_ILLEGAL_REQUEST), 0);
    assert_int_equal(failures_after_a_read(host, SCSI_KEY_MEDIUM_ERROR), 1);
    assert_int_equal(failures_after_a_read(host, SCSI_KEY_HARDWARE_ERROR), 2);
    device.times_out = true;
    assert_int_equal(failures_after_a_read(host, 0), 3);
    unplug();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_transfer_stops_at_the_devices_limit_or_8_mib),
        cmocka_unit_test(a_command_has_2_minutes_on_a_disk_and_4_hours_elsewhere),
        cmocka_unit_test(a_ninth_command_waits),
        cmocka_unit_test(only_the_devices_own_faults_are_store_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
