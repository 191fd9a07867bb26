/* Conditions are the reasons why a disk may refuse a host's command. A path holds the set that is
 * true for its host, and each operation names the set that stops it, so the check is one mask. */
#pragma once

/* If several conditions stop a command, the lowest is the one that the host is told. */
enum condition {
    STOP_ABSENT = 1 << 0, /* the host has no disk of that number */
    STOP_EVENT = 1 << 1,  /* the host must be told of an event first */
    STOP_NO_PORT_STATES = 1 << 2,
    STOP_NO_EXPLICIT_TRANSITIONS = 1 << 3,
    STOP_NO_COPIES = 1 << 4,
    STOP_SHARED = 1 << 5, /* stops what cannot be atomic across gateways */
    STOP_TRANSITIONING = 1 << 6,
    STOP_UNAVAILABLE = 1 << 7,
    STOP_STANDBY = 1 << 8,
    STOP_RESERVED = 1 << 9,         /* by another nexus's transient reservation */
    STOP_WRITE_EXCLUDED = 1 << 10,  /* by a persistent reservation of any type */
    STOP_ACCESS_EXCLUDED = 1 << 11, /* by one of the exclusive access types */
    STOP_OFFLINE = 1 << 12,
    STOP_THICK = 1 << 13, /* the store cannot discard */
    STOP_READ_ONLY = 1 << 14,
    STOP_SOFTWARE_PROTECTED = 1 << 15, /* a host has write-protected the disk */
    STOP_READER = 1 << 16, /* this host may only read, so it must not hinder those who write */
    STOP_NO_COMPARE = 1 << 17,

    STOPS_UNSUPPORTED = STOP_NO_PORT_STATES | STOP_NO_EXPLICIT_TRANSITIONS | STOP_NO_COPIES |
                        STOP_SHARED | STOP_THICK | STOP_NO_COMPARE,
    STOPS_ALWAYS = STOP_ABSENT | STOP_EVENT,
    STOPS_PORT = STOPS_ALWAYS | STOP_TRANSITIONING | STOP_UNAVAILABLE,
    STOPS_MEDIUM = STOPS_PORT | STOP_STANDBY | STOP_RESERVED | STOP_OFFLINE,
    STOPS_READ = STOPS_MEDIUM | STOP_ACCESS_EXCLUDED,
    STOPS_CONTROL = STOPS_MEDIUM | STOP_WRITE_EXCLUDED,
    STOPS_WRITE = STOPS_CONTROL | STOP_READ_ONLY | STOP_SOFTWARE_PROTECTED,
};
