/* The reservation commands of a raw host, on namespace 1. Their fields are given by number, as a
 * check on the target's layout. */
#pragma once

#include "support/nvme_host.h"

#include <stdio.h>
#include <unistd.h>

/* For dword 10. */
enum { REGISTER, UNREGISTER, REPLACE, IEKEY = 8 };
enum { ACQUIRE, PREEMPT, PREEMPT_AND_ABORT };
enum { RELEASE, CLEAR };
enum {
    WRITES = 1 << 8, /* are exclusive */
    ACCESS = 2 << 8,
    WRITES_OF_REGISTRANTS = 3 << 8,
    ACCESS_OF_REGISTRANTS = 4 << 8,
    WRITES_OF_ALL = 5 << 8,
    ACCESS_OF_ALL = 6 << 8,
};
#define FORGET (UINT32_C(2) << 30)
#define PERSIST (UINT32_C(3) << 30)

#define expect_conflict(status) expect_status(status, NVME_RESERVATION_CONFLICT)

/* All such commands share one buffer. */
static inline struct raw_command *keys_command(struct raw_queue *queue, uint8_t opcode,
                                               uint32_t options, uint64_t key, uint64_t other_key) {
    static uint8_t keys[16];
    put_le64(keys, key);
    put_le64(keys + 8, other_key);
    uint32_t length_bytes = opcode == NVME_RESERVATION_RELEASE ? 8 : 16;
    return raw_dword(raw_command(queue, opcode, 1, keys, length_bytes), 10, options);
}

static inline uint16_t register_key(struct raw_queue *queue, uint32_t options, uint64_t key,
                                    uint64_t new_key) {
    return raw_run(keys_command(queue, NVME_RESERVATION_REGISTER, options, key, new_key));
}

static inline uint16_t acquire(struct raw_queue *queue, uint32_t options, uint64_t key,
                               uint64_t victim_key) {
    return raw_run(keys_command(queue, NVME_RESERVATION_ACQUIRE, options, key, victim_key));
}

static inline uint16_t release(struct raw_queue *queue, uint32_t options, uint64_t key) {
    return raw_run(keys_command(queue, NVME_RESERVATION_RELEASE, options, key, 0));
}

static inline struct raw_command *report_command(struct raw_queue *queue, void *data,
                                                 uint32_t length_bytes) {
    struct raw_command *command =
        raw_command(queue, NVME_RESERVATION_REPORT, 1, data, length_bytes);
    return raw_dword(raw_dword(command, 10, length_bytes / 4 - 1), 11, 1);
}

struct report {
    uint32_t generation;
    unsigned type, count; /* the type is as in dword 10 */
    bool persists;
    struct {
        uint64_t key;
        bool holds;
        uint8_t host_id[16];
    } entries[8];
};

static inline struct report report(struct raw_queue *queue) {
    static uint8_t page[4096];
    expect_success(raw_run(report_command(queue, page, sizeof page)));
    struct report result = {.generation = get_le32(page),
                            .type = page[4] << 8,
                            .count = get_le16(page + 5),
                            .persists = page[9]};
    for (size_t i = 0; i < min_size(result.count, array_length(result.entries)); i++) {
        const uint8_t *record = page + 64 * (i + 1);
        assert_int_equal(get_le16(record), 0xffff);
        result.entries[i].holds = record[2];
        result.entries[i].key = get_le64(record + 8);
        memcpy(result.entries[i].host_id, record + 16, 16);
    }
    return result;
}

/* A host whose id is this number in each byte, registered with the same number as its key. */
static inline struct raw_queue *registrant(uint8_t number, struct raw_queue **admin) {
    struct raw_queue *queue = raw_host(RAW(.host_id = number, .shard = number % 2), admin);
    expect_success(register_key(queue, REGISTER, 0, number));
    return queue;
}

/* The type of the oldest notification that the controller has logged, or 0. */
static inline unsigned next_notification(struct raw_queue *admin) {
    static uint8_t page[64];
    nvme_settle();
    expect_success(raw_run(raw_log(admin, NVME_LOG_RESERVATION, 0, page, sizeof page)));
    return page[8];
}

/* For `prepare_disk`: the first disk can keep its reservations. */
static inline void give_reservation_file(struct nvme_rig *own, unsigned index,
                                         struct block_disk_options *options) {
    static char path[100];
    (void)snprintf(path, sizeof path, "%s/reservations", own->directory);
    options->reservation_path = index ? NULL : path;
}

static char saved_reservations[100];

static inline void restore_reservation_file(struct nvme_rig *own, unsigned index,
                                            struct block_disk_options *options) {
    give_reservation_file(own, index, options);
    if (!index && access(saved_reservations, F_OK) == 0)
        assert_int_equal(rename(saved_reservations, options->reservation_path), 0);
}

/* Replaces the rig with a new one, which has nothing of the old but that file. */
static inline void restart_target(void) {
    struct block_disk_options options;
    give_reservation_file(nvme_rig, 0, &options);
    (void)snprintf(saved_reservations, sizeof saved_reservations, "%s.saved", nvme_rig->directory);
    if (access(options.reservation_path, F_OK) == 0)
        assert_int_equal(link(options.reservation_path, saved_reservations), 0);
    nvme_rig_close(nvme_rig);
    nvme_rig = nvme_rig_open(&(struct nvme_rig_options){.prepare_disk = restore_reservation_file});
}

#define PERSISTENCE_TEST(function) \
    NVME_TEST_WITH(function, "", .prepare_disk = give_reservation_file)
