# shellcheck shell=bash disable=SC2034
# What the benchmarks of disks in files share. BENCH_DIRECTORY holds the files, and BENCH_LOADS may
# be a regular expression that picks some loads by their labels.
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

NAME=iqn.2026-12.test:penstock
port=$(free_port)
files=$(mktemp -d -p "${BENCH_DIRECTORY:-$BUILD}")
FILE_SYSTEM=$(findmnt -no FSTYPE -T "$files")

# Only the last disk has the default setting, which makes every write of a host that never flushes
# durable. The others treat a plain write as fio's is treated.
declare -A LUNS=([ram]=0 [cached]=1 [direct]=2 [sparse]=3 [default]=4)
cat >"$SCRATCH/penstock.yaml" <<END
version: 1
disks:
  - {name: ram, ram: 256M}
  - {name: cached, path: $files/cached, write_cache: true}
  - {name: direct, path: $files/direct, direct: true, write_cache: true}
  - {name: sparse, path: $files/sparse, write_cache: true}
  - {name: default, path: $files/default}
targets:
  - name: $NAME
    portals: [{listen: "127.0.0.1:$port", protocols: [iscsi], tag: 1}]
    luns: [{lun: 0, disk: ram}, {lun: 1, disk: cached}, {lun: 2, disk: direct},
           {lun: 3, disk: sparse}, {lun: 4, disk: default}]
    initiators: [{name: "*"}]
END

serve_files() { # THREADS
    local file
    for file in cached direct default; do
        [[ -e $files/$file ]] ||
            dd if=/dev/urandom of="$files/$file" bs=4k count=64k status=none conv=fsync
    done
    truncate -s 256M "$files/sparse"
    start_server penstock --config "$SCRATCH/penstock.yaml" --threads "$1"
    fill_disk "iscsi://127.0.0.1:$port/$NAME/${LUNS[ram]}"
}

is_wanted() { # LABEL
    [[ $1 =~ ${BENCH_LOADS:-.} ]]
}

# Each contender starts with nothing left to write back, and with the sparse file empty.
reset_file() { # DISK
    [[ $1 != sparse ]] || fallocate --punch-hole --length 256M "$files/sparse"
    [[ $1 == ram ]] || sync "$files/$1"
}

# measure_fio LABEL DISK BYTES FIO_ARGUMENT...: fio on the same file and the same cores as the
# server. Fields 8 and 49 of its terse report are the IOPS of reads and of writes, and the first
# line is the first job's.
measure_fio() {
    local iops
    reset_file "$2"
    iops=$($SERVER_WRAPPER fio --minimal --thread --filename="$files/$2" --invalidate=0 --bs="$3" \
        --randrepeat=0 --norandommap --time_based \
        --runtime="$(awk "BEGIN { print $BENCH_SECONDS * 1000 }")ms" --name=local "${@:4}" |
        awk -F ';' 'NR == 1 { print $8 + $49 }')
    if (($3 > 4096)); then
        record "$1, MiB/s" fio $((iops * $3 >> 20))
    else
        record "$1, IOPS" fio "$iops"
    fi
}

measure_disk() { # LABEL DISK MODE BYTES DEPTH [CONTENDER]
    reset_file "$2"
    measure_load "$1" "${6:-penstock}" penstock "$port" $NAME "${LUNS[$2]}" "${@:3:3}"
}

compare_with_fio() { # LABEL DISK MODE BYTES DEPTH FIO_ARGUMENT...
    is_wanted "$1" || return 0
    measure_fio "$1" "$2" "$4" "${@:6}"
    measure_disk "${@:1:5}"
}

# The RAM disk shows what the load costs without a file.
compare_with_ram_too() { # LABEL DISK MODE BYTES DEPTH FIO_ARGUMENT...
    compare_with_fio "$@"
    ! is_wanted "$1" || measure_disk "$1" ram "${@:3:3}" "penstock on RAM"
}

finish() {
    stop_server penstock
    rm -r "$files"
}
