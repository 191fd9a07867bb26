#!/usr/bin/env bash
# Linux's NVMe host moves data through the server, on both kinds of soft RDMA and on TCP.
# timeout: 600
# routine: (siw cxgb4|rxe tiny|tcp): 16 MiB|(siw tiny|rxe cxgb4|tcp): (512-byte|a file)|both digests|siw: one disk|rxe tiny: the deepest
. "$ROOT/tests/lab/nvme_cases.sh"

attach() { # PROFILE|none DISK...
    local profile=(--rdma-profile "$1")
    [[ $1 != none ]] || profile=()
    serve_nvme "${@:2}" "${profile[@]}"
    connect
}

# Linux registers a command in one region, less a page for misalignment.
large_io_on_two_namespaces() { # FABRIC PROFILE EXPECTED_COMMAND_KIB
    local nsid disk queue jobs=()
    use_nvme_fabric "$1"
    attach "$2" ram:64M ram:64M
    for nsid in 1 2; do
        disk=$(find_namespace "$nsid")
        for queue in "/sys/class/nvme/nvme0"/nvme*n*/queue "/sys/block/${disk##*/}/queue"; do
            echo "$3" >"$queue/max_sectors_kb"
        done
        expect_equal "$(<"$queue/max_hw_sectors_kb")" "$3"
        jobs+=("--name=namespace$nsid" "--filename=$disk")
    done
    run_fio --direct=1 --rw=write --bs=16m --verify=xxhash "${jobs[@]}"
    stop_after_clean_nvme_run
}

single_blocks() { # FABRIC PROFILE
    use_nvme_fabric "$1"
    attach "$2" ram:2M
    run_fio --name=blocks --filename="$(find_namespace 1)" --direct=1 --rw=randwrite --bs=512 \
        --ioengine=libaio --iodepth=64 --verify=xxhash
    stop_after_clean_nvme_run
}

# Data in a capsule starts at byte 64 on RDMA, and 72 on TCP.
small_writes_to_brd() { # FABRIC PROFILE [TRANSPORT]
    use_nvme_fabric "$1"
    TRANSPORT=${3:-$TRANSPORT}
    load_brd
    attach "$2" /dev/ram0
    expect_small_writes_reach_brd "$(find_namespace 1)"
    stop_after_clean_nvme_run
}

file_system_survives_remount() { # FABRIC PROFILE
    use_nvme_fabric "$1"
    at_server truncate -s 128M "$SCRATCH/disk"
    attach "$2" "$SCRATCH/disk"
    exercise_file_system "$(find_namespace 1)"
    stop_after_clean_nvme_run
    at_server e2fsck -fn "$SCRATCH/disk"
}

mixed_io() { # FABRIC CONNECT_OPTION...
    use_nvme_fabric "$1"
    serve_nvme ram:32M
    connect "${@:2}"
    run_fio --name=mixed --filename="$(find_namespace 1)" --direct=1 --rw=randwrite \
        --bsrange=512-1m --ioengine=libaio --iodepth=8 --verify=xxhash
    stop_after_clean_nvme_run
}

# New commands overtake the completions of the responses to old ones, as they did when nvmet ran
# out of responses.
deepest_queues() { # FABRIC PROFILE
    use_nvme_fabric "$1"
    serve_nvme ram:32M --rdma-profile "$2"
    connect --queue-size=1024
    run_fio --name=deep --filename="$(find_namespace 1)" --direct=1 --rw=randwrite \
        --bssplit=4k/80:32k/19:1m/1 --ioengine=libaio --iodepth=256 --iodepth_batch=64 --numjobs=2 \
        --size=16m --offset_increment=16m --verify=xxhash --verify_backlog=512
    stop_after_clean_nvme_run
}

# With the built-in iWARP, RDMA and TCP share one TCP port.
one_disk_over_three_protocols() { # FABRIC
    local target=iqn.2026-12.test:penstock lun namespace transport
    use_nvme_fabric "$1"
    serve_nvme ram:16M --name "$target"
    iscsi_login iser "$ADDRESS:3260" "$target"
    lun=$(find_disk 0)
    for transport in rdma tcp; do
        TRANSPORT=$transport connect
        namespace=$(find_namespace 1)
        write_random "$namespace" 2
        expect_content "$lun" 2
        write_random "$lun" 2
        expect_content "$namespace" 2
        nvme_disconnect_all
    done
    stop_after_clean_nvme_run
}

declare -A command_kib=([siw]=1020 [rxe]=1024 [tcp]=4096)
declare -A inside=([siw]=siw-inside [rxe]=rxe)

data_cases() { # LABEL FABRIC PROFILE
    check "$1: 16 MiB I/O on two namespaces" \
        large_io_on_two_namespaces "$2" "$3" "${command_kib[$2]}"
    check "$1: 512-byte I/O" single_blocks "$2" "$3"
    check "$1: a file system survives a remount" file_system_survives_remount "$2" "$3"
}

data_cases tcp tcp none
check "tcp: small writes reach brd intact" small_writes_to_brd siw-inside none tcp
check "tcp: verified I/O with both digests" mixed_io tcp --hdr-digest --data-digest
check "tcp: verified I/O with the header digest" mixed_io tcp --hdr-digest
check "tcp: verified I/O with the data digest" mixed_io tcp --data-digest
check "tcp: verified I/O without flow control" mixed_io tcp --disable-sqflow
check "tcp: verified I/O with queues for writing and polling" \
    mixed_io tcp --nr-write-queues=2 --nr-poll-queues=2
for fabric in siw rxe; do
    data_cases $fabric $fabric none
    for profile in cxgb4 tiny; do
        data_cases "$fabric $profile" $fabric $profile
        check "$fabric $profile: small writes reach brd intact" \
            small_writes_to_brd "${inside[$fabric]}" $profile
        check "$fabric $profile: the deepest queues that the server grants stay full" \
            deepest_queues $fabric $profile
    done
    check "$fabric: verified I/O without flow control" mixed_io $fabric --disable-sqflow
    check "$fabric: one disk over NVMe/RDMA, NVMe/TCP and iSER" one_disk_over_three_protocols $fabric
done
finish
