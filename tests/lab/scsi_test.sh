#!/usr/bin/env bash
# What clusters and hypervisors use, driven by Linux's own tools against a configured server.
# timeout: 600
# routine: rxe: (brd|scsi_debug)|siw: (an iSER|multipath|fstrim|sg_xcopy|ddpt|iSER finds)
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/support/file_systems.sh"

TARGET=iqn.2026-12.test:penstock
GUID=0002c90300a1b2c3

# serve_to_anyone DISKS LUNS: two YAML lists, served over iSER and SRP.
serve_to_anyone() {
    serve_config <<EOF
version: 1
disks: $1
targets:
  - name: $TARGET
    srp_guid: "$GUID"
    portals:
      - {listen: "$ADDRESS:3260", protocols: [iser], tag: 1}
      - {listen: "$ADDRESS:5555", protocols: [srp]}
    luns: $2
    initiators: [{name: "*"}]
EOF
}

log_in() { # iser|srp [SETTING=VALUE...]
    case $1 in
    iser) iscsi_login iser "$ADDRESS:3260" "$TARGET" "${@:2}" ;;
    srp) srp_login "$RDMA_DEVICE" "$ADDRESS:5555" "$GUID" ,ch_count=1 ;;
    esac
}

# The set-up in which the kernel's iSER target corrupted data.
brd_behind_mutual_chap() { # FABRIC
    local auth=node.session.auth
    local account=("$auth.authmethod=CHAP" "$auth.username=guest" "$auth.username_in=store")
    use_fabric "$1"
    load_brd
    serve_config --rdma-profile mlx5 <<EOF
version: 1
disks: [{name: hidden, ram: 16M}, {name: brd, path: /dev/ram0}]
targets:
  - name: $TARGET
    portals: [{listen: "$ADDRESS:3260", protocols: [iser], tag: 1}]
    luns: [{lun: 0, disk: hidden}, {lun: 1, disk: brd}]
    initiators:
      - name: $INITIATOR_NAME
        chap: {user: guest, secret: the-guests-secret}
        mutual_chap: {user: store, secret: the-stores-secret}
        luns: [{lun: 0, disk: brd}]
EOF
    expect_status 24 log_in iser "${account[@]}" "$auth.password=a-wrong-secret" \
        "$auth.password_in=the-stores-secret"
    expect_failure log_in iser "${account[@]}" "$auth.password=the-guests-secret" \
        "$auth.password_in=a-wrong-secret"
    log_in iser "${account[@]}" "$auth.password=the-guests-secret" \
        "$auth.password_in=the-stores-secret"
    expect_small_writes_reach_brd "$(find_disk 0)"
    expect_equal "$(list_disks 1)" ""
    expect_no_match "$(server_log main)" 'violation|-secret'
}

# Type 5 lets registered hosts write, and everybody read.
fence() { # WINNER WINNER_KEY LOSER LOSER_KEY
    write_block "$3"
    reserve_out "$1" --preempt-abort --prout-type=5 --param-rk="$2" --param-sark="$4"
    expect_match "$(sg_turs -v "$3" 2>&1 || true)" 'Registrations preempted'
    expect_status "$RESERVATION_CONFLICT" write_block "$3"
    expect_failure dd if=/dev/zero of="$3" count=1 oflag=direct status=none
    read_block "$3"
    write_block "$1"
    expect_match "$(sg_persist --no-inquiry --read-reservation "$3")" "Key=$2"
    expect_no_match "$(sg_persist --no-inquiry --read-keys "$3")" "$4"
}

hosts_fence_each_other() { # FABRIC
    local iser srp status
    use_fabric "$1"
    serve_to_anyone '[{name: shared, ram: 16M}]' '[{lun: 0, disk: shared}]'
    log_in iser
    log_in srp
    iser=$(find_disk 0 1 iscsi_iser) srp=$(find_disk 0 1 ib_srp)

    reserve_out "$iser" --register --param-sark=0xaaaa
    reserve_out "$iser" --reserve --prout-type=5 --param-rk=0xaaaa
    expect_status "$RESERVATION_CONFLICT" write_block "$srp"
    reserve_out "$srp" --register --param-sark=0xbbbb
    status=$(sg_persist --no-inquiry --read-full-status "$srp")
    expect_match "$status" "$INITIATOR_NAME"
    expect_match "$status" 'RDMA initiator port identifier'

    fence "$srp" 0xbbbb "$iser" 0xaaaa
    reserve_out "$iser" --register --param-sark=0xaaaa
    fence "$iser" 0xaaaa "$srp" 0xbbbb
}

path_has_state() { # DISK STATE
    [[ $(<"/sys/block/${1##*/}/device/access_state") == "$2" ]]
}

expect_writes_move() { # TO_DISK FROM_DISK
    local before
    wait_until 60 path_has_state "$1" active/optimized
    wait_until 60 path_has_state "$2" standby
    wait_until 60 has_written "$1" $(($(sectors_written "$1") + 8192))
    before=$(sectors_written "$2")
    wait_until 60 has_written "$1" $(($(sectors_written "$1") + 8192))
    expect_equal "$(sectors_written "$2")" "$before"
}

# The change is implicit. Were explicit ones allowed, Linux could undo it to reach a standby path.
multipath_follows_alua() { # FABRIC
    local first second load
    use_fabric "$1"
    serve_config <<EOF
version: 1
disks:
  - name: shared
    ram: 32M
    alua: implicit
    port_groups: [{id: 1, state: optimized}, {id: 2, state: standby}]
targets:
  - name: $TARGET
    portals:
      - {listen: "$ADDRESS:3260", protocols: [iser], tag: 1, port_group: 1}
      - {listen: "$ADDRESS2:3260", protocols: [iser], tag: 2, port_group: 2}
    luns: [{lun: 0, disk: shared}]
    initiators: [{name: "*"}]
EOF
    modprobe scsi_dh_alua
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    iscsi_login iser "$ADDRESS2:3260" "$TARGET"
    first=$(find_disk 0 1) second=$(find_disk 0 2)
    start_multipath 'path_grouping_policy group_by_prio' 'failback immediate' 'no_path_retry 30'
    verify_until_told "$(find_multipath_disk 2)" 24m &
    load=$!
    trap 'touch "$SCRATCH/enough"; wait' EXIT

    expect_writes_move "$first" "$second"
    set_port_groups standby optimized
    expect_writes_move "$second" "$first"
    set_port_groups optimized standby
    expect_writes_move "$first" "$second"
    touch "$SCRATCH/enough"
    wait "$load"
}

fstrim_frees_the_file() { # FABRIC iser|srp
    local disk file=$SCRATCH/disk full trimmed
    use_fabric "$1"
    serve_to_anyone "[{name: thin, path: $file, size: 128M, create: true}]" '[{lun: 0, disk: thin}]'
    log_in "$2"
    disk=$(find_disk 0)
    mkfs.ext4 -q "$disk"
    mount --mkdir "$disk" /mnt/disk
    write_random /mnt/disk/kept 4
    dd if=/dev/zero of=/mnt/disk/dropped bs=1M count=32 conv=fsync status=none
    rm /mnt/disk/dropped
    sync -f /mnt/disk
    full=$(allocated_mib "$file")
    fstrim /mnt/disk
    trimmed=$(allocated_mib "$file")
    ((full - trimmed >= 31)) || fail "the file went from $full MiB to $trimmed MiB"
    expect_content /mnt/disk/kept 4
    umount /mnt/disk
    e2fsck -fn "$disk"
    stop_after_clean_run main 1
}

# sg_xcopy opens each disk by its number, through a link that udev would have made.
copy_with_xcopy() { # FROM TO
    local disk
    mkdir -p /dev/block
    for disk; do ln -sf "$disk" "/dev/block/$(<"/sys/block/${disk##*/}/dev")"; done
    sg_xcopy if="$1" of="$2" bs=512 count=16384
}

# ddpt 0.97 writes each range one byte early, so a standard target reads 256 times the count: these
# 64 blocks are all 16384.
copy_with_token() { # FROM TO
    ddpt --odx if="$1" of="$2" bs=512 skip=0,64 seek=0,64
}

server_copies() { # FABRIC COPY_FUNCTION
    use_fabric "$1"
    at_server dd if=/dev/urandom of="$SCRATCH/from" bs=1M count=8 status=none
    serve_to_anyone "[{name: from, path: $SCRATCH/from},
        {name: to, path: $SCRATCH/to, size: 8M, create: true}]" \
        '[{lun: 0, disk: from}, {lun: 1, disk: to}]'
    log_in iser
    "$2" "$(find_disk 0)" "$(find_disk 1)"
    stop_after_clean_run main 1
    at_server cmp "$SCRATCH/from" "$SCRATCH/to"
}

copies_share_blocks() { # COPY_FUNCTION
    local store=/mnt/store from=/mnt/store/from to=/mnt/store/to
    use_fabric siw-inside
    modprobe -a loop xfs
    make_file_system xfs "$store"
    dd if=/dev/urandom of="$from" bs=1M count=8 status=none
    serve_to_anyone "[{name: from, path: $from},
        {name: to, path: $to, size: 8M, create: true}]" \
        '[{lun: 0, disk: from}, {lun: 1, disk: to}]'
    log_in iser
    "$1" "$(find_disk 0)" "$(find_disk 1)"
    iscsi_logout
    stop_server main
    cmp "$from" "$to"
    expect_no_match "$(filefrag -v "$to" | grep -v shared)" '^ *[0-9]+:'
    remove_file_system "$store"
}

real_device_passes_through() { # FABRIC iser|srp
    local real generic disk
    use_fabric "$1"
    [[ -d /sys/module/scsi_debug ]] || modprobe scsi_debug dev_size_mb=16 delay=0
    real=$(find_disk 0 1 scsi_debug)
    generic=$(ls "/sys/block/${real##*/}/device/scsi_generic")
    serve_to_anyone "[{name: real, passthrough: /dev/$generic}]" '[{lun: 0, disk: real}]'
    log_in "$2"
    disk=$(find_disk 0 2)
    expect_match "$(sg_inq "$disk")" 'Product identification: scsi_debug'
    expect_equal "$(sg_vpd --page=sn "$disk")" "$(sg_vpd --page=sn "$real")"
    expect_equal "$(sg_logs --temperature "$disk")" "$(sg_logs --temperature "$real")"
    write_random "$disk" 4
    expect_content "$real" 4
    expect_content "$disk" 4
    expect_match "$(sg_raw -r 512 "$disk" 28 0 0 1 0 0 0 0 1 0 2>&1 || true)" \
        'Logical block address out of range'
}

high_luns_are_found() { # FABRIC iser|srp
    use_fabric "$1"
    serve_to_anyone '[{name: a, ram: 1M}, {name: b, ram: 2M}]' \
        '[{lun: 100, disk: a}, {lun: 101, disk: b}]'
    log_in "$2"
    expect_equal "$(blockdev --getsize64 "$(find_disk 100)")" $((1 << 20))
    expect_equal "$(blockdev --getsize64 "$(find_disk 101)")" $((2 << 20))
    expect_equal "$(list_disks 0)" ""
}

check "siw: brd as a mapped LUN behind mutual CHAP" brd_behind_mutual_chap siw-inside
check "rxe: brd as a mapped LUN behind mutual CHAP" brd_behind_mutual_chap rxe
check "siw: an iSER host and an SRP host fence each other" hosts_fence_each_other siw
check "rxe: an iSER host and an SRP host fence each other" hosts_fence_each_other rxe
check "siw: multipath follows ALUA changes under verified I/O" multipath_follows_alua siw
check "siw: fstrim over iSER shrinks the file" fstrim_frees_the_file siw iser
check "rxe: fstrim over SRP shrinks the file" fstrim_frees_the_file rxe srp
check "siw: sg_xcopy copies inside the server" server_copies siw copy_with_xcopy
check "siw: ddpt copies with a token" server_copies siw copy_with_token
check "siw: on XFS, sg_xcopy shares blocks" copies_share_blocks copy_with_xcopy
check "siw: on XFS, ddpt shares blocks" copies_share_blocks copy_with_token
check "siw: iSER finds LUNs 100 and 101 without LUN 0" high_luns_are_found siw iser
check "siw: SRP finds LUNs 100 and 101 without LUN 0" high_luns_are_found siw srp
# These come last, because scsi_debug's disk stays.
check "rxe: scsi_debug passes through iSER" real_device_passes_through rxe iser
check "siw: scsi_debug passes through SRP" real_device_passes_through siw-inside srp
finish
