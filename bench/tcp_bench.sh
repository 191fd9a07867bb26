#!/usr/bin/env bash
# iSCSI over loopback TCP, beside tgt and the yardstick's baseline: the cost of TCP and one copy.
# Leaves a chart of the comparison in the build directory.
. "$(dirname "$0")/lib.sh"

NAME=iqn.2026-12.test:penstock
declare -A port=([penstock]=$(free_port) [tgt]=$(free_port) [baseline]=$(free_port))
declare -A lun=([penstock]=0 [tgt]=1 [baseline]=0)
declare -A target=([penstock]=$NAME [tgt]=$TGT_NAME [baseline]=$NAME)

measure() { # LABEL read|write|mixed BYTES DEPTH
    local server
    for server in penstock baseline tgt; do
        measure_load "$1 at depth $4" $server $server "${port[$server]}" "${target[$server]}" \
            "${lun[$server]}" "${@:2}"
    done
}

baseline_round() {
    measure "4 KiB reads" read 4096 32
    measure "4 KiB writes" write 4096 32
    measure "4 KiB reads" read 4096 1
    measure "1 MiB reads" read $((1 << 20)) 8
    measure "1 MiB writes" write $((1 << 20)) 8
    measure "Mixed 4 to 128 KiB" mixed $((128 << 10)) 16
}

# A server that polled here would keep the load off the core.
shared_core_round() {
    local depth
    for depth in 32 1; do
        BENCH_CLIENT_CORE=${BENCH_SERVER_CORE:-0} measure "4 KiB reads" read 4096 $depth
    done
}

reservation_round() {
    local mode arguments=(penstock "${port[penstock]}" "$NAME" 0)
    for mode in read write; do
        measure_load "4 KiB ${mode}s at depth 32" free "${arguments[@]}" $mode 4096 32
        YARDSTICK_COMMAND=reserved measure_load "4 KiB ${mode}s at depth 32" reserved \
            "${arguments[@]}" $mode 4096 32
    done
}

qemu_round() {
    local server seconds count=20000
    for server in penstock tgt; do
        seconds=$(on_client_core qemu-img bench -f raw -c $count -d 32 -s 4k \
            "iscsi://127.0.0.1:${port[$server]}/${target[$server]}/${lun[$server]}" |
            awk '/completed/ { print $4 }')
        record "4 KiB sequential reads at depth 32, IOPS" $server \
            "$(awk "BEGIN { printf \"%.0f\", $count / $seconds }")"
    done
}

start_server penstock ram:256M --threads 1 --port "${port[penstock]}" --name $NAME
fill_disk "$(server_url penstock iscsi)"
start_tgt_on_ram tgt "${port[tgt]}"
start_peer baseline "$BUILD" bench/yardstick baseline "${port[baseline]}"
wait_until 10 port_in_use "${port[baseline]}"

each_round baseline_round
report "iSCSI over loopback TCP: a RAM disk, each server pinned to one core" baseline |
    tee "$SCRATCH/report"
awk -f "$ROOT/bench/chart.awk" "$SCRATCH/report" >"$BUILD/baseline.svg"
each_round shared_core_round
report "The same, with the load on the server's core" baseline
each_round reservation_round
report "The same, while the host holds a persistent reservation" free
each_round qemu_round
report "qemu-img bench, 20,000 requests a round" tgt
