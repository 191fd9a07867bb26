#!/usr/bin/env bash
# What doctor says of adapters, on simulated ones.
. "$(dirname "$0")/lib.sh"

doctor_on() { # ADAPTERS
    ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD=$BUILD/tests/adapters/preload.so \
        SIMULATED_ADAPTERS=$1 "$PENSTOCK" doctor >"$SCRATCH/report"
}

zero_guid_is_named() {
    expect_status 1 doctor_on 'mlx5 mlx5,name=function3,zero-guid'
    expect_match "$(cat "$SCRATCH/report")" '^problem +adapter function3 has a node GUID of 0; give'
    expect_equal "$(grep -c GUID "$SCRATCH/report")" 1
}

nvme_is_covered() {
    doctor_on mlx5 || true # this machine may lack rdma_cm
    expect_match "$(cat "$SCRATCH/report")" '^ok +[^ ]+: NVMe queue depth 128$'
    expect_match "$(cat "$SCRATCH/report")" 'port 127.0.0.1:4420 '
}

check "doctor gives NVMe's queue depth, and checks its port" nvme_is_covered
check "doctor names an adapter whose node GUID is 0" zero_guid_is_named
finish
