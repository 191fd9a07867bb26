/* How a task can end, and what a host can be told about a disk. A front end translates both into
 * the statuses and notifications of its protocol. */
#pragma once

enum block_result {
    BLOCK_OK,

    /* These are part of normal operation, so they are not counted as errors. */
    BLOCK_ABORTED,          /* the host may send the command again */
    BLOCK_BUSY,             /* memory is short, or the command waited too long to be safe */
    BLOCK_QUEUE_FULL,       /* the disk has stalled, or has more commands than it can queue */
    BLOCK_CONFLICT,         /* a reservation keeps the host out */
    BLOCK_EVENT,            /* the host gets the event in the task's `detail` instead */
    BLOCK_FRONT_END_STATUS, /* the front end has chosen the status itself */

    /* All the rest are errors. */
    BLOCK_FRONT_END_ERROR, /* the front end has chosen the status itself */
    BLOCK_NO_SUCH_DISK,
    BLOCK_UNSUPPORTED,
    BLOCK_PORT_TRANSITIONING,
    BLOCK_PORT_UNAVAILABLE,
    BLOCK_PORT_STANDBY,
    BLOCK_OFFLINE,   /* the host should try another path */
    BLOCK_NOT_READY, /* the host should try this path again */
    BLOCK_READ_ONLY,
    BLOCK_WRITE_PROTECTED, /* by a host */
    BLOCK_READ_FAILED,
    BLOCK_WRITE_FAILED,
    BLOCK_NO_SPACE,
    BLOCK_DEVICE_UNREACHABLE, /* a pass-through device */
    BLOCK_INTERNAL_ERROR,
    BLOCK_DATA_CORRUPT, /* on its way from the host */
    BLOCK_MISCOMPARE,   /* the task's `detail` is the offset of the first difference */
    BLOCK_COPY_UNREACHABLE,
    BLOCK_COPY_STOPPED,
    BLOCK_TOKEN_UNKNOWN,
    BLOCK_TOKEN_CORRUPT,
    BLOCK_TOKEN_REVOKED,
    BLOCK_TOKEN_EXPIRED,
    BLOCK_TOKEN_DELETED,

    BLOCK_FIRST_ERROR = BLOCK_FRONT_END_ERROR,
};

/* A host gets its pending events in this order. Gateways exchange these numbers, so they are fixed.
 */
enum block_event {
    EVENT_POWER_ON,
    EVENT_DISK_RESET,
    EVENT_NEXUS_LOSS,
    EVENT_BECAME_READY,
    EVENT_CAPACITY_CHANGED,
    EVENT_PORT_STATE_CHANGED,
    EVENT_REGISTRATIONS_PREEMPTED,
    EVENT_RESERVATIONS_PREEMPTED,
    EVENT_RESERVATIONS_RELEASED,
    EVENT_SETTINGS_CHANGED,
    DISK_EVENT_COUNT,

    EVENT_MAP_CHANGED = DISK_EVENT_COUNT, /* belongs to a session, and to none of its disks */
    EVENT_NONE,
};
