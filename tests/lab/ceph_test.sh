#!/usr/bin/env bash
# timeout: 500
# routine: ^siw: multipath|^tcp: NVMe
# Multipath over two gateways to one Ceph image. The cluster and the gateways run outside.
. "$ROOT/tests/lab/nvme_cases.sh"
. "$ROOT/tests/support/ceph.sh"

NAME=iqn.2026-12.test:gateway
# Failover after 5 s, as multipath has it by default.
PATIENCE=(node.session.timeo.replacement_timeout=5 'node.conn[0].timeo.noop_out_interval=2'
    'node.conn[0].timeo.noop_out_timeout=10')

signal_gateway() { # NAME SIGNAL
    kill -s "$2" "$(process_id "$1")"
}

tear_down() {
    host signal_gateway b CONT 2>/dev/null || true
    detach_everything
    host stop_all_servers
    host stop_ceph
}

start_two_gateways() {
    start_ceph
    create_image disk 32M
    start_gateway a disk "$HOST" 3260
    start_gateway b disk "$HOST2" 3260
}

# After the writes that the lost gateway held have gone another way, newer ones replace them.
verified_writes_survive() { # KILL|STOP
    local disk load job=(--name=writer --rw=randwrite --bs=64k --size=24m --direct=1
        --ioengine=libaio --iodepth=16 --verify=xxhash)
    use_fabric siw
    host start_two_gateways
    iscsi_login iser "$ADDRESS:3260" "$NAME" "${PATIENCE[@]}"
    iscsi_login iser "$ADDRESS2:3260" "$NAME" "${PATIENCE[@]}"
    local second
    second=$(find_disk 0 2)
    start_multipath 'path_grouping_policy multibus' 'path_selector "round-robin 0"' \
        'no_path_retry queue' '}' 'blacklist {' 'devnode "^sd[bd]"'
    disk=$(find_multipath_disk 2)

    run_fio "${job[@]}" --filename="$disk" --rate=,4m &
    load=$!
    wait_until 60 has_written "$second" 2048
    if [[ $1 == KILL ]]; then host kill_server b; else host signal_gateway b STOP; fi
    wait "$load"
    kernel_said 'Failing path'
    host has_logged a fencing
    write_random "$disk" 24

    if [[ $1 == KILL ]]; then
        host start_gateway b disk "$ADDRESS2" 3260
    else
        host signal_gateway b CONT
        wait_until 60 host has_logged b 'lost its place'
    fi
    wait_until 90 kernel_said 'Reinstating path'
    expect_content "$second" 24
    expect_no_kernel_message "I/O error, dev ${disk##*/}"
}

add_subsystem() { # GATEWAY ADDRESS NQN
    echo "subsystems: [{name: \"$3\", portals: [{listen: \"$2:4420\"}],
        namespaces: [{nsid: 1, disk: image}], hosts: [{name: \"*\"}]}]" >>"$SCRATCH/$1.yaml"
    "$PENSTOCK" apply "$SCRATCH/$1.yaml" --state "$SCRATCH/$1.state"
}

# The host reaches b first, which therefore offers the namespace.
nvme_writes_survive() { # FABRIC KILL|STOP
    local disk owner other
    use_nvme_fabric "$1"
    host start_two_gateways
    host add_subsystem b "$ADDRESS2" "$SUBSYSTEM"
    host add_subsystem a "$ADDRESS" "$SUBSYSTEM"
    ADDRESS=$ADDRESS2 connect --keep-alive-tmo=10
    disk=$(find_namespace 1) owner=$(path_of nvme0)
    connect
    other=$(wait_until 30 path_of nvme1)
    start_load "$disk" 8m
    expect_writes "$owner"
    ana_state_is "$other" inaccessible

    if [[ $2 == KILL ]]; then host kill_server b; else host signal_gateway b STOP; fi
    wait_until 60 ana_state_is "$other" optimized
    host has_logged a fencing
    expect_writes "$other"
    finish_load
    write_random "$disk" 8
    if [[ $2 == STOP ]]; then
        host signal_gateway b CONT
        wait_until 60 host has_logged b 'lost its place'
        wait_until 90 controller_is nvme0 live
        wait_until 60 ana_state_is "$owner" inaccessible
    fi
    expect_content "$disk" 8
    expect_no_kernel_message "error, dev ${disk##*/}"
}

check "siw: multipath survives kill -9 of a gateway" verified_writes_survive KILL
check "siw: multipath survives a paused gateway, whose late writes do not land" \
    verified_writes_survive STOP
check "siw: NVMe multipath survives kill -9 of the gateway that it uses" nvme_writes_survive siw KILL
check "tcp: NVMe multipath survives a paused gateway, whose late writes do not land" \
    nvme_writes_survive tcp STOP
finish
