#!/usr/bin/env bash
# Durable writes and flushes of disks in files, beside local fio with no network.
. "$(dirname "$0")/file_lib.sh"

MIB=1048576
PLAIN_IOPS=25000
FLUSHING_HOSTS=4
DSYNC=(--rw=randwrite --sync=dsync)

beside_plain_writes() {
    local label="Cached, 4 KiB FUA at depth 1, beside $PLAIN_IOPS plain writes a second"
    is_wanted "$label" || return 0
    measure_fio "$label" cached 4096 "${DSYNC[@]}" --name=plain --rw=randwrite --rate_iops=$PLAIN_IOPS
    start_process plain taskset -c "${BENCH_CLIENT_CORE:-1}" \
        "$YARDSTICK" background "$port" $NAME "${LUNS[cached]}" $PLAIN_IOPS
    measure_disk "$label" cached fua 4096 1
    ! process_ended plain || fail "the plain writes failed"
    end_process plain >/dev/null
}

# ESXi never flushes, so all its writes are durable, and it takes its locks with COMPARE AND WRITE.
as_esxi() {
    local label="Cached, 4 KiB writes at depth 32, all durable"
    is_wanted "$label" || return 0
    compare_with_fio "$label" default write 4096 32 "${DSYNC[@]}" --numjobs=32 --group_reporting
    measure_disk "$label" default locking 4096 32 "with COMPARE AND WRITE"
}

one_core_round() {
    local direct=("${DSYNC[@]}" --direct=1 --ioengine=io_uring)
    compare_with_fio "Cached, 4 KiB FUA at depth 1" cached fua 4096 1 "${DSYNC[@]}"
    beside_plain_writes
    compare_with_fio "Cached, 1 MiB FUA at depth 1" cached fua $MIB 1 "${DSYNC[@]}"
    compare_with_fio "Sparse, 4 KiB FUA at depth 1" sparse fua 4096 1 "${DSYNC[@]}"
    as_esxi
    compare_with_fio "Direct, 4 KiB FUA at depth 32" direct fua 4096 32 "${direct[@]}" --iodepth=32
    compare_with_ram_too "Direct, 1 MiB FUA at depth 1" direct fua $MIB 1 "${direct[@]}"
}

flushing_round() {
    local host label="$FLUSHING_HOSTS hosts, each flushing after every 4 KiB write"
    measure_fio "$label" cached 4096 --rw=randwrite --fdatasync=1 --numjobs=$FLUSHING_HOSTS \
        --group_reporting
    record "$label, IOPS" penstock "$(
        for ((host = 0; host < FLUSHING_HOSTS; host++)); do
            "$YARDSTICK" load "$port" $NAME "${LUNS[cached]}" commit 4096 1 "$BENCH_SECONDS" &
        done | awk -v hosts=$FLUSHING_HOSTS '{ sum += $1 } END { if (NR == hosts) print sum }'
    )"
}

serve_files 1
each_round one_core_round
report "Files on $FILE_SYSTEM: the server and its workers on one core, and fio on the same core" fio

if is_wanted flushing; then
    stop_server penstock
    SERVER_WRAPPER=
    serve_files $FLUSHING_HOSTS
    each_round flushing_round
    report "A cached file on $FILE_SYSTEM: a shard for each host, and nothing pinned" fio
fi
finish
