#!/usr/bin/env bash
# A gateway beside `rbd bench` and tgt-rbd, on one image of a cluster in memory. The cluster needs
# the cores too, so nothing is pinned.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/ceph.sh"

NAME=iqn.2026-12.test:gateway
SERVER_WRAPPER='' PEER_WRAPPER=''
port=$(free_port) other_port=$(free_port) tgt_port=$(free_port)

start_tgt_on_image() {
    local root
    root=$(peer_root tgt-rbd)
    # tgt looks for its modules in a fixed place.
    start_process tgt unshare --mount --map-root-user sh -c "
        mount -t overlay -o lowerdir=$root/usr/lib:/usr/lib overlay /usr/lib &&
        TGT_IPC_SOCKET=$SCRATCH/tgt.socket exec $root/usr/sbin/tgtd -f --iscsi portal=127.0.0.1:$tgt_port"
    wait_until 30 tgt_admin tgt --mode system --op show &>/dev/null
    tgt_admin tgt --tid 1 --mode target --op new -T "$TGT_NAME"
    tgt_admin tgt --tid 1 --mode logicalunit --op new --lun 1 --bstype rbd -b rbd/disk \
        --bsopts "conf=$SCRATCH/ceph/ceph.conf"
    tgt_admin tgt --tid 1 --mode target --op bind -I ALL
}

measure() { # read|write BYTES DEPTH
    local label="$(($2 >> 10)) KiB $1s at depth $3, IOPS" iops
    iops=$("$YARDSTICK" load "$port" $NAME 0 "$@" "$BENCH_SECONDS" | cut -d' ' -f1)
    record "$label" penstock "$iops"
    # It runs for an amount and not a time, so it gets the amount that we just moved.
    record "$label" "rbd bench" "$(in_ceph rbd bench disk --io-type "$1" --io-pattern rand \
        --io-size "$2" --io-threads "$3" --io-total "$(awk "BEGIN { print int($iops * $BENCH_SECONDS * $2 / 1024) }")K" |
        awk '$1 == "elapsed:" { print $6 }')"
    record "$label" tgt "$("$YARDSTICK" load "$tgt_port" "$TGT_NAME" 1 "$@" "$BENCH_SECONDS" |
        cut -d' ' -f1)"
}

round() {
    measure read 4096 32
    measure write 4096 32
    measure read $((1 << 20)) 8
    measure write $((1 << 20)) 8
}

failover_round() {
    local url=$NAME/0
    rm -f "$SCRATCH/stop"
    start_gateway failing disk 127.0.0.1 "$other_port"
    start_process host "$BUILD/asan/tests/interop/busy_host" rewrite "$SCRATCH/stop" 30 \
        "iscsi://127.0.0.1:$other_port/$url" "iscsi://127.0.0.1:$port/$url"
    wait_until 60 grep -q busy "$SCRATCH/host.out"
    kill_server failing
    touch "$SCRATCH/stop"
    wait_until 60 process_ended host
    record "Longest wait of a write and its read, milliseconds" penstock "$(server_output host | tail -n 1)"
}

make -sC "$ROOT" build/asan/build.ninja >&2
ninja -C "$BUILD/asan" --quiet tests/interop/busy_host >&2
trap 'stop_ceph; clean_up' EXIT
start_ceph
# A shared image can have no cache, so no contender gets one.
printf '[client]\nrbd_cache = false\n' >>"$SCRATCH/ceph/ceph.conf"
create_image disk 256M
GATEWAY_THREADS=1 start_gateway penstock disk 127.0.0.1 "$port"
fill_disk "iscsi://127.0.0.1:$port/$NAME/0"
start_tgt_on_image

each_round round
report "One RBD image over loopback: one monitor, one OSD on memstore, no cache" "rbd bench"
each_round failover_round
report "Our client, when its gateway gets kill -9" none
