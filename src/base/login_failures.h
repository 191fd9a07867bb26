/* Counts the logins that this process has refused, by protocol, from any thread. Nothing that a
 * peer sends becomes a name here, so the set of counters is fixed. */
#pragma once

#include "base/common.h"

enum login_protocol {
    LOGIN_OVER_ISCSI,
    LOGIN_OVER_ISER,
    LOGIN_OVER_SRP,
    LOGIN_OVER_NVME_TCP,
    LOGIN_OVER_NVME_RDMA,
    LOGIN_OVER_NFS_TCP,
    LOGIN_OVER_NFS_RDMA,
    LOGIN_PROTOCOLS,
};

void login_failure_add(enum login_protocol protocol);
uint64_t login_failure_count(enum login_protocol protocol);
const char *login_protocol_name(enum login_protocol protocol); /* as status names it */
