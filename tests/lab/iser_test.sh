#!/usr/bin/env bash
# Linux's ib_iser and open-iscsi against the server, on both kinds of soft RDMA.
# timeout: 900
# routine: siw cxgb4.*default|rxe tiny.*largest|siw tiny: small|rxe cxgb4.*ordinary|siw: discovery|rxe: a session|digests
. "$ROOT/tests/lab/lib.sh"

TARGET=iqn.2026-12.test:penstock

attach() { # SERVE_ARGUMENT...
    serve main --name "$TARGET" "$@"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
}

tear_down() {
    [[ ! -d /sys/module/ib_iser ]] || echo 1024 >/sys/module/ib_iser/parameters/max_sectors
}

# The load that overflowed the send and receive queues of the kernel's iSER target.
large_io_on_two_luns() { # FABRIC PROFILE MAX_SECTORS EXPECTED_COMMAND_KIB
    local lun disk jobs=()
    use_fabric "$1"
    start_iscsid
    echo "$3" >/sys/module/ib_iser/parameters/max_sectors
    attach ram:128M ram:128M --rdma-profile "$2"
    for lun in 0 1; do
        disk=$(find_disk "$lun")
        cat "/sys/block/${disk##*/}/queue/max_hw_sectors_kb" \
            >"/sys/block/${disk##*/}/queue/max_sectors_kb"
        jobs+=("--name=lun$lun" "--filename=$disk")
    done
    run_fio --direct=1 --rw=write --bs=16m --size=96m --verify=xxhash "${jobs[@]}"
    stop_after_clean_run main 1
    expect_equal "$(largest_logged main largest_command_bytes)" $(($4 * 1024))
}

small_writes_to_brd() { # FABRIC PROFILE
    use_fabric "$1"
    load_brd
    attach /dev/ram0 --rdma-profile "$2"
    expect_small_writes_reach_brd "$(find_disk 0)"
    stop_after_clean_run main 1
}

file_system_survives_remount() { # FABRIC PROFILE
    use_fabric "$1"
    at_server truncate -s 128M "$SCRATCH/disk"
    attach "$SCRATCH/disk" --rdma-profile "$2"
    exercise_file_system "$(find_disk 0)"
    stop_after_clean_run main 1
    at_server e2fsck -fn "$SCRATCH/disk"
}

# The program is copied, because the build directory may be private to its owner.
file_system_as_ordinary_user() { # FABRIC PROFILE
    local home=$SCRATCH/home status
    use_fabric "$1"
    install -d -o nobody "$home"
    install "$PENSTOCK" "$home/penstock"
    truncate -s 128M "$home/disk"
    chown nobody "$home/disk"
    PENSTOCK=$home/penstock SERVER_WRAPPER="env --chdir=/ prlimit --memlock=$((8 << 20))
        setpriv --reuid=nobody --regid=nogroup --clear-groups" \
        attach "$home/disk" --state "$home/state" --rdma-profile "$2"
    status=$(<"/proc/$(process_id main)/status")
    expect_match "$status" '^Uid:\s65534\s65534'
    expect_match "$status" '^CapEff:\s0+$'
    exercise_file_system "$(find_disk 0)"
    stop_after_clean_run main 1
}

discovery_finds_the_target() { # FABRIC iser|default
    use_fabric "$1"
    serve main ram:16M --name "$TARGET"
    start_iscsid
    expect_match "$(run_iscsiadm -m discovery -t sendtargets -p "$ADDRESS" -I "$2")" \
        "^$ADDRESS:3260,[0-9]+ $TARGET\$"
    run_iscsiadm -m node -T "$TARGET" --login
    expect_equal "$(blockdev --getsize64 "$(find_disk 0)")" $((16 << 20))
}

tcp_with_digests() {
    use_fabric siw
    serve main ram:32M --name "$TARGET"
    iscsi_login tcp "$ADDRESS:3260" "$TARGET" 'node.conn[0].iscsi.'{Header,Data}Digest=CRC32C
    expect_equal "$(cat /sys/class/iscsi_connection/*/header_digest)" 1
    expect_equal "$(cat /sys/class/iscsi_connection/*/data_digest)" 1
    run_fio --name=mixed --filename="$(find_disk 0)" --direct=1 --rw=randwrite --bsrange=512-1m \
        --ioengine=libaio --iodepth=8 --verify=xxhash
    stop_after_clean_run main 1
}

session_resumes_after_a_crash() { # FABRIC
    local disk
    use_fabric "$1"
    at_server truncate -s 16M "$SCRATCH/disk"
    attach "$SCRATCH/disk"
    disk=$(find_disk 0)
    write_random "$disk" 4
    at_server kill_server main
    serve main --name "$TARGET" "$SCRATCH/disk"
    expect_content "$disk" 4
}

# ib_iser registers a command in one region, less a page for misalignment. That caps the 4 MiB
# asked for below at 255 pages on siw and 511 on rxe.
declare -A capped_kib=([siw]=1020 [rxe]=2044)
# brd and the ordinary user are in the guest, so there the built-in iWARP runs in the guest too.
declare -A inside=([siw]=siw-inside [rxe]=rxe)

for fabric in siw rxe; do
    for profile in cxgb4 tiny; do
        check "$fabric $profile: 16 MiB I/O on two LUNs, in default commands" \
            large_io_on_two_luns $fabric $profile 1024 512
        check "$fabric $profile: 16 MiB I/O on two LUNs, in the largest commands" \
            large_io_on_two_luns $fabric $profile 8192 "${capped_kib[$fabric]}"
        check "$fabric $profile: small writes reach brd intact" \
            small_writes_to_brd "${inside[$fabric]}" $profile
        check "$fabric $profile: a file system survives a remount" \
            file_system_survives_remount $fabric $profile
        check "$fabric $profile: a file system, served by an ordinary user with 8 MiB locked" \
            file_system_as_ordinary_user "${inside[$fabric]}" $profile
    done
    check "$fabric: discovery over iSER" discovery_finds_the_target $fabric iser
    check "$fabric: a session resumes after the server is killed" \
        session_resumes_after_a_crash $fabric
done
check "tcp: discovery" discovery_finds_the_target siw default
check "tcp: verified I/O with digests" tcp_with_digests
finish
