/* Nexuses, and the events that wait for them.
 *
 * A nexus is one host port's relationship with one target port, which the standards call an I_T
 * nexus. It lasts while it has a session. An I_T_L nexus is what a nexus has at one disk. Ending
 * either can change a disk's shared state, so that is done in control/nexus_end.c. */
#pragma once

#include "block/front_end.h"
#include "block/state/disk_state.h"

struct nexus {
    struct registrant id;
    unsigned session_count;
    struct list itl_nexuses;
    _Atomic uint32_t disk_count; /* of those; it may be read without the lock */
    struct list_node node;

    /* See task/routes.c. The counts may be read without its lock. */
    _Atomic uint32_t route_count, listed_count;
    pthread_mutex_t route_lock;
    struct list routes;
    uint64_t write_sequence;
};

/* A nexus's part of a disk's limits, under the throttle's lock: see task/throttle.c. */
struct throttle_share {
    struct list_node node; /* linked while it has tickets */
    struct list tickets;
    uint64_t served_ns; /* grows by the time that the limits take to cover what it is granted */
};

/* It is made at the nexus's first command to the disk, and starts with EVENT_POWER_ON pending. That
 * event makes a host read everything again, so no other is added while it is pending. */
struct itl_nexus {
    struct nexus *nexus;
    struct block_disk *disk;
    unsigned path_count;
    unsigned events;      /* a bit for each that is pending */
    unsigned reset_count; /* how often EVENT_DISK_RESET has been raised */
    /* How often each has been raised, modulo 256, for front ends that never take events. */
    uint8_t event_counts[DISK_EVENT_COUNT];
    uint64_t first_bid; /* the first for the disk's ownership that can include it, or 0 */
    /* What the front end keeps here. Each record is one allocation that begins with its list node,
     * and is freed with this structure. */
    struct list records;
    struct throttle_share share;
    struct list_node nexus_node, disk_node;
};

/* Finds or makes a new session's nexus. It takes the lock, and returns NULL without memory. */
struct nexus *nexus_join(struct block_server *server, const struct block_session_options *options);

/* The nexus, as the disk's reservations know it. */
static inline struct registrant itl_registrant(const struct itl_nexus *itl) {
    struct registrant id = itl->nexus->id;
    id.gateway = itl->disk->gateway;
    return id;
}

/* The rest need the lock. */

/* Finds or makes the nexus's I_T_L nexus at the disk. NULL without memory. */
struct itl_nexus *itl_obtain(struct nexus *nexus, struct block_disk *disk);
bool itl_is_reserver(const struct itl_nexus *itl); /* it holds the transient reservation */
void itl_raise(struct itl_nexus *itl, enum block_event event);

/* Raises an event for every nexus at the disk. */
void disk_raise(struct block_disk *disk, enum block_event event);
