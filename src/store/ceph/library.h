/* librados and librbd, loaded on first use: a server with no RBD disk needs neither them nor their
 * memory. */
#pragma once

#include "base/error.h"

#include <rados/librados.h>
#include <rbd/librbd.h>

// clang-format off
#define CEPH_FUNCTIONS(X)                                                                        \
    X(rados_blocklist_add) X(rados_cluster_fsid) X(rados_conf_read_file) X(rados_conf_set)       \
    X(rados_connect) X(rados_create) X(rados_create_write_op) X(rados_decode_notify_response)    \
    X(rados_free_notify_response) X(rados_buffer_free) X(rados_get_instance_id)                  \
    X(rados_getaddrs) X(rados_ioctx_create) X(rados_ioctx_destroy) X(rados_ioctx_get_id)         \
    X(rados_ioctx_set_namespace) X(rados_notify2) X(rados_notify_ack) X(rados_read)              \
    X(rados_release_write_op) X(rados_shutdown) X(rados_unwatch2) X(rados_wait_for_latest_osdmap) \
    X(rados_watch3) X(rados_watch_check) X(rados_watch_flush) X(rados_write_op_cmpext)           \
    X(rados_write_op_operate) X(rados_write_op_write_full)                                       \
    X(rbd_aio_compare_and_write) X(rbd_aio_create_completion) X(rbd_aio_get_return_value)        \
    X(rbd_aio_read) X(rbd_aio_release) X(rbd_aio_write) X(rbd_aio_write_zeroes)                  \
    X(rbd_aio_writesame) X(rbd_close) X(rbd_config_image_list) X(rbd_config_image_list_cleanup)  \
    X(rbd_diff_iterate2) X(rbd_get_features) X(rbd_get_id) X(rbd_get_size) X(rbd_open)     \
    X(rbd_stat) X(rbd_get_stripe_count) X(rbd_get_stripe_unit) X(rados_set_pool_full_try)
// clang-format on

#define CEPH_DECLARE(name) __typeof__(name) *(name);
extern struct ceph_library {
    CEPH_FUNCTIONS(CEPH_DECLARE)
    bool compares_beyond_a_sector;
} ceph;

/* From any thread, any number of times. The libraries are never unloaded. */
bool ceph_load(struct error *error);
