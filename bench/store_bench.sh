#!/usr/bin/env bash
# Files beside a RAM disk, and direct I/O beside local fio. BENCH_DIRECTORY holds the files.
. "$(dirname "$0")/lib.sh"

NAME=iqn.2026-12.test:penstock
port=$(free_port)
files=$(mktemp -d -p "${BENCH_DIRECTORY:-$BUILD}")

# Fields 8 and 49 of fio's terse report are the IOPS of reads and of writes.
measure_locally() { # CONTENDER read|write FIO_ARGUMENT...
    record "4 KiB $2s at depth 32, IOPS" "$1" "$($SERVER_WRAPPER fio --minimal --name=local \
        --rw="rand$2" --bs=4k --time_based --runtime="$(awk "BEGIN { print $BENCH_SECONDS * 1000 }")ms" \
        "${@:3}" | awk -F ';' '{ print $8 + $49 }')"
}

measure_lun() { # CONTENDER read|write LUN
    measure_load "4 KiB $2s at depth 32" "$1" penstock "$port" $NAME "$3" "$2" 4096 32
}

cache_round() {
    local mode
    for mode in read write; do
        measure_lun RAM $mode 0
        measure_lun "cached file" $mode 1
        measure_locally "fio, with no network" $mode --filename="$files/cached" --invalidate=0
    done
    sync "$files/cached"
}

direct_round() {
    local mode
    for mode in read write; do
        measure_locally fio $mode --filename="$files/direct" --direct=1 --ioengine=io_uring --iodepth=32
        measure_lun penstock $mode 2
    done
}

for file in cached direct; do
    dd if=/dev/urandom of="$files/$file" bs=4k count=64k status=none conv=fsync
done
# Neither the load nor fio flushes, and without write_cache only the load's writes would be durable.
cat >"$SCRATCH/penstock.yaml" <<END
version: 1
disks:
  - {name: ram, ram: 256M}
  - {name: cached, path: $files/cached, write_cache: true}
  - {name: direct, path: $files/direct, direct: true, write_cache: true}
targets:
  - name: $NAME
    portals: [{listen: "127.0.0.1:$port", protocols: [iscsi], tag: 1}]
    luns: [{lun: 0, disk: ram}, {lun: 1, disk: cached}, {lun: 2, disk: direct}]
    initiators: [{name: "*"}]
END
start_server penstock --config "$SCRATCH/penstock.yaml" --threads 1
fill_disk "iscsi://127.0.0.1:$port/$NAME/0"

each_round cache_round
report "A file in the page cache, on $(findmnt -no FSTYPE -T "$files"): the server and its workers on one core" RAM
each_round direct_round
report "A file with direct I/O, beside fio with io_uring on the same file and core" fio
stop_server penstock
rm -r "$files"
