#include "base/login_failures.h"

static _Atomic uint64_t counts[LOGIN_PROTOCOLS];

void login_failure_add(enum login_protocol protocol) {
    counts[protocol]++;
}

uint64_t login_failure_count(enum login_protocol protocol) {
    return counts[protocol];
}

const char *login_protocol_name(enum login_protocol protocol) {
    static const char *const names[LOGIN_PROTOCOLS] = {[LOGIN_OVER_ISCSI] = "iscsi",
                                                       [LOGIN_OVER_ISER] = "iser",
                                                       [LOGIN_OVER_SRP] = "srp",
                                                       [LOGIN_OVER_NVME_TCP] = "nvme-tcp",
                                                       [LOGIN_OVER_NVME_RDMA] = "nvme-rdma",
                                                       [LOGIN_OVER_NFS_TCP] = "nfs",
                                                       [LOGIN_OVER_NFS_RDMA] = "nfs-rdma"};
    return names[protocol];
}
