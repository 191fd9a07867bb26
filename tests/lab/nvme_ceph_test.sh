#!/usr/bin/env bash
# timeout: 400
# Native NVMe multipath over two gateways to one Ceph image. The cluster and gateways run outside.
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/support/ceph.sh"

NAME=nqn.2026-12.test:gateway

start_nvme_gateway() { # NAME ADDRESS SUBSYSTEM
    GATEWAY_SUBSYSTEM=$3 start_gateway "$1" disk "$2" 3260
}

signal_gateway() { # NAME SIGNAL
    kill -s "$2" "$(process_id "$1")"
}

tear_down() {
    host signal_gateway b CONT 2>/dev/null || true
    nvme_disconnect_all
    host stop_all_servers
    host stop_ceph
}

path_is() { # CONTROLLER ANA_STATE
    grep -qsx "$2" /sys/class/nvme/"$1"/nvme*/ana_state
}

# Gateway a starts first, so the disk must follow the host to b.
verified_writes_survive_a_paused_owner() {
    local at_a at_b disk load
    use_fabric siw
    host start_ceph
    host create_image disk 32M
    host start_nvme_gateway a "$ADDRESS" "$NAME"
    host start_nvme_gateway b "$ADDRESS2" "$NAME"
    at_b=$(nvme_connect tcp "$ADDRESS2:3262" "$NAME" --keep-alive-tmo=10)
    disk=$(find_namespace 1)
    at_a=$(nvme_connect tcp "$ADDRESS:3262" "$NAME")
    wait_until 30 path_is "$at_a" inaccessible
    path_is "$at_b" optimized

    run_fio --name=writer --rw=randwrite --bs=64k --size=24m --direct=1 --ioengine=libaio \
        --iodepth=16 --verify=xxhash --filename="$disk" --rate=,4m &
    load=$!
    wait_until 60 has_written "$disk" 2048
    host signal_gateway b STOP
    wait_until 30 path_is "$at_a" optimized
    wait "$load"
    host has_logged a fencing
    write_random "$disk" 24

    host signal_gateway b CONT
    wait_until 60 host has_logged b 'lost its place'
    wait_until 90 controller_is "$at_b" live
    wait_until 30 path_is "$at_b" inaccessible
    expect_content "$disk" 24
    expect_no_kernel_message "I/O error, dev ${disk##*/},"
}

check "tcp: native multipath survives a paused owner, whose late writes do not land" \
    verified_writes_survive_a_paused_owner
finish
