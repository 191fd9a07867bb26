/* The gateways of one image, kept as JSON in a record. A gateway's index in the list is its number,
 * so an entry is never removed. */
#pragma once

#include "store/ceph/record.h"

struct member {
    char id[CLUSTER_NAME_BYTES_MAX], name[CLUSTER_NAME_BYTES_MAX];
    char address[128]; /* what to blocklist */
    uint64_t instance; /* its Ceph client's number, or 0 once it has left or been fenced */
};

struct membership {
    uint64_t generation;
    size_t count;
    struct member entries[CLUSTER_GATEWAYS_MAX];
};

/* These work as record_load and record_swap do. EBADMSG means that it is damaged, or of a later
 * version. */
int membership_load(rados_ioctx_t pool, const char *object, struct membership *members);
int membership_swap(rados_ioctx_t pool, const char *object, const struct membership *members);

/* Marks the member with this instance as no longer serving, if it is still listed. */
int membership_remove(rados_ioctx_t pool, const char *object, uint64_t instance);
