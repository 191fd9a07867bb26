#!/usr/bin/env bash
# timeout: 500
# dm-multipath over two gateways to one Ceph image. The cluster and the gateways run outside.
. "$ROOT/tests/lab/lib.sh"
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

# After the writes that the lost gateway held have gone another way, newer ones replace them.
verified_writes_survive() { # KILL|STOP
    local disk load job=(--name=writer --rw=randwrite --bs=64k --size=24m --direct=1
        --ioengine=libaio --iodepth=16 --verify=xxhash)
    use_fabric siw
    host start_ceph
    host create_image disk 32M
    host start_gateway a disk "$ADDRESS" 3260
    host start_gateway b disk "$ADDRESS2" 3260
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

check "siw: multipath survives kill -9 of a gateway" verified_writes_survive KILL
check "siw: multipath survives a paused gateway, whose late writes do not land" \
    verified_writes_survive STOP
finish
