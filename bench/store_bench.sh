#!/usr/bin/env bash
# Reads and plain writes of disks in files, beside local fio with no network.
. "$(dirname "$0")/file_lib.sh"

MIB=1048576

round() {
    local mode
    for mode in read write; do
        compare_with_ram_too "Cached, 4 KiB random ${mode}s at depth 32" cached $mode 4096 32 \
            --rw=rand$mode
        compare_with_fio "Cached, 1 MiB ${mode}s at depth 8" cached $mode $MIB 8 --rw=rand$mode
        compare_with_fio "Direct, 4 KiB random ${mode}s at depth 32" direct $mode 4096 32 \
            --rw=rand$mode --direct=1 --ioengine=io_uring --iodepth=32
        compare_with_fio "Direct, 1 MiB ${mode}s at depth 8" direct $mode $MIB 8 \
            --rw=rand$mode --direct=1 --ioengine=io_uring --iodepth=8
    done
    compare_with_fio "Cached, 4 KiB sequential writes at depth 32" cached sequential 4096 32 --rw=write
    compare_with_fio "Sparse, 4 KiB random writes at depth 32" sparse write 4096 32 --rw=randwrite
}

serve_files 1
each_round round
report "Files on $FILE_SYSTEM: the server and its workers on one core, and fio on the same core" fio
finish
