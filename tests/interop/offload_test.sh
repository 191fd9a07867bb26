#!/usr/bin/env bash
# Copies inside the server, asked for by libiscsi: where they share blocks, and where they must not.
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "copies on every file system" "they need root, to mount"
    finish
fi
cd "$OLDPWD" && enter_private_network "$@"
cd "$SCRATCH" || exit

MIB=$((1 << 20))

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && remove_file_system "$SCRATCH/fs" && rm -rf ./*.state ./*.img fail
}

# fs/from has 4 MiB of noise and then a hole of 4 MiB. fs/to is one hole of 8 MiB.
make_disks() { # KIND
    [[ -d fs ]] || make_file_system "$1" "$SCRATCH/fs"
    head -c 4M /dev/urandom >fs/from
    truncate -s 8M fs/from fs/to
}

serve_disks() { # [MORE_KEYS [DESTINATION]]
    write_config "{name: from, path: fs/from, ${1:-}}, {name: to, path: ${2:-fs/to}, ${1:-}}" \
        '{lun: 0, disk: from}, {lun: 1, disk: to}'
    start_server main --config "$CONFIG"
}

offload() { # extended|token FROM_LUN FROM_BYTES TO_LUN TO_BYTES LENGTH_BYTES
    "$BUILD/tests/interop/offload" "$1" "127.0.0.1:$PORT" "$TARGET" "${@:2}"
}

# Prints the KiB of a file that are shared, and then those that are its own.
space_of() { # FILE
    filefrag -vsk "$1" | awk -F: '/^ *[0-9]+:/ { kib[$0 ~ /shared/] += $4 }
        END { print kib[1] + 0, kib[0] + 0 }'
}

blocks_are_shared() { # KIND MORE_KEYS
    make_disks "$1"
    serve_disks "$2"
    # This leaves dirty pages in the source, and data where the destination must get a hole.
    qemu-io -t unsafe -f raw -c flush -c 'write -P 1 1M 1M' "$LUN/0"
    qemu-io -f raw -c 'write -P 2 3M 2M' "$LUN/1"
    offload extended 0 0 1 0 $((8 * MIB))
    cmp fs/from fs/to
    expect_equal "$(space_of fs/to)" "4096 0"
    offload token 0 0 0 $((6 * MIB)) $((2 * MIB))
    cmp -i 0:6M -n 2M fs/from fs/from
    expect_equal "$(space_of fs/from)" "6144 0"
    qemu-io -f raw -c 'write -P 3 1M 4k' -c 'read -P 3 1M 4k' "$LUN/0"
    qemu-io -r -f raw -c 'read -P 1 1M 1M' fs/to
}

unaligned_ends_do_not_stop_the_middle() { # KIND
    make_disks "$1"
    serve_disks
    offload token 0 512 1 4608 $((2 * MIB))
    cmp -i 512:4608 -n 2M fs/from fs/to
    cmp -n 4608 fs/to /dev/zero
    cmp -i $((2 * MIB + 4608)) -n 1M fs/to /dev/zero
    expect_equal "$(space_of fs/to)" "2044 8"
}

expect_a_plain_copy() { # SPACE
    offload extended 0 0 1 0 $((8 * MIB))
    cmp fs/from fs/to
    expect_equal "$(space_of fs/to)" "$1"
}

holes_survive_a_plain_copy() { # KIND
    make_disks "$1"
    serve_disks
    expect_a_plain_copy "0 4096"
}

xfs_without_reflinks_gets_a_plain_copy() {
    truncate -s 320M fs.img
    mkfs.xfs -q -m reflink=0 fs.img
    mount --mkdir -o loop fs.img fs
    holes_survive_a_plain_copy xfs
}

# Btrfs shares nothing between a file with checksums and one without.
a_refusal_leads_to_a_plain_copy() {
    make_file_system btrfs "$SCRATCH/fs"
    touch fs/to
    chattr +C fs/to
    holes_survive_a_plain_copy btrfs
}

subvolumes_share_blocks() {
    make_disks btrfs
    btrfs -q subvolume create fs/other
    truncate -s 8M fs/other/to
    serve_disks '' fs/other/to
    offload extended 0 0 1 0 $((8 * MIB))
    cmp fs/from fs/other/to
    expect_equal "$(space_of fs/other/to)" "4096 0"
}

a_fully_allocated_destination_keeps_its_space() {
    make_disks xfs
    fallocate -l 8M fs/to
    serve_disks
    expect_a_plain_copy "0 8192"
}

a_disk_can_refuse_to_share() { # SOURCE_KEYS DESTINATION_KEYS
    make_disks xfs
    serve_disks
    write_config "{name: from, path: fs/from, $1}, {name: to, path: fs/to, $2}" \
        '{lun: 0, disk: from}, {lun: 1, disk: to}'
    control apply "$CONFIG"
    expect_a_plain_copy "0 4096"
    offload token 0 0 1 0 $((4 * MIB))
    expect_equal "$(space_of fs/from)" "0 4096"
}

small_blocks_work_after_a_copy_and_a_restart() { # MORE_KEYS SPACE
    make_disks xfs
    serve_disks "$1"
    offload extended 0 0 1 0 $((8 * MIB))
    expect_equal "$(space_of fs/to)" "$2"
    local pattern lun
    for pattern in 1 2; do
        for lun in 0 1; do
            qemu-io -f raw -c "write -P $pattern 512 512" -c "read -P $pattern 512 512" "$LUN/$lun"
        done
        expect_equal "$(status_of '[.disks[].block_bytes] | join(" ")')" "512 512"
        expect_no_match "$(server_log main)" 'through the page cache'
        stop_server main
        cmp fs/from fs/to
        serve_disks "$1"
    done
}

# The file system stops without writing its log, as if the power had failed.
a_durable_copy_survives_a_crash() {
    make_disks xfs
    sync -f fs
    serve_disks
    offload extended 0 0 1 0 $((8 * MIB))
    cp fs/from expected.img
    xfs_io -x -c shutdown fs
    kill_server main
    wait_until 30 umount fs
    mount -o loop fs.img fs
    cmp expected.img fs/to
    expect_equal "$(space_of fs/to)" "4096 0"
}

a_lost_source_is_not_copied() { # COMMAND...
    make_disks xfs
    qemu-io -f raw -c 'write -P 2 0 4M' fs/to
    ASAN_OPTIONS=verify_asan_link_order=0 \
        SERVER_WRAPPER="env LD_PRELOAD=$BUILD/tests/interop/held_sync.so" serve_disks
    "$@"
    expect_status 1 offload extended 0 0 1 0 $((8 * MIB))
    rm -f fail
    qemu-io -f raw -c 'read -P 2 0 4M' "$LUN/1"
    expect_failure qemu-io -f raw -c 'write 0 4k' -c flush "$LUN/0"
    end_process main # its last flush may fail too
    expect_no_sanitiser_report main
}

a_copy_hides_no_cut_of_its_destination() {
    make_disks xfs
    serve_disks
    truncate -s 1M fs/to
    expect_status 1 offload extended 0 0 1 $((4 * MIB)) $((4 * MIB))
    expect_equal "$(stat -c %s fs/to)" "$MIB"
}

a_write_to_shared_blocks_needs_room() {
    make_disks xfs
    serve_disks
    offload extended 0 0 1 0 $((4 * MIB))
    fallocate -l "$(($(stat -f -c '%a * %S' fs) - 8 * MIB))" fs/large
    expect_failure dd if=/dev/zero of=fs/filler bs=4k conv=fsync status=none
    # These ranges do not line up, so they are written.
    expect_equal "$(offload extended 0 512 1 0 $((3 * MIB)))" 02/07/2707
    cmp -i 3M fs/from fs/to
    rm fs/large
    wait_until 60 offload extended 0 512 1 0 $((3 * MIB))
    cmp -i 512:0 -n 3M fs/from fs/to
}

check_on() { # KIND NAME FUNCTION...
    if can_mount "$1"; then
        check "$1: $2" "${@:3}"
    else
        skip "$1: $2" "this kernel cannot mount it"
    fi
}

for kind in xfs btrfs; do
    check_on $kind "cached disks share blocks" blocks_are_shared $kind ''
    check_on $kind "unaligned ends do not stop the middle" unaligned_ends_do_not_stop_the_middle $kind
done
check_on xfs "direct disks share blocks" blocks_are_shared xfs 'direct: true, block_size: 4096'
check_on btrfs "direct disks share blocks" blocks_are_shared btrfs 'direct: true'
check_on btrfs "subvolumes share blocks" subvolumes_share_blocks
check_on btrfs "a refusal leads to a plain copy" a_refusal_leads_to_a_plain_copy
check_on ext4 "holes survive a plain copy" holes_survive_a_plain_copy ext4
check_on xfs "without reflinks, the copy is plain" xfs_without_reflinks_gets_a_plain_copy
check_on xfs "a fully allocated destination keeps its space" \
    a_fully_allocated_destination_keeps_its_space
check_on xfs "a source can refuse to share" a_disk_can_refuse_to_share 'share_blocks: false' ''
check_on xfs "a destination can refuse to share" a_disk_can_refuse_to_share '' 'share_blocks: false'
check_on xfs "small cached blocks work after a copy and a restart" \
    small_blocks_work_after_a_copy_and_a_restart '' "4096 0"
check_on xfs "small direct blocks stay direct after a copy and a restart" \
    small_blocks_work_after_a_copy_and_a_restart 'direct: true' "0 4096"
check_on xfs "a durable copy survives a crash" a_durable_copy_survives_a_crash
check_on xfs "a source that was cut is not copied" a_lost_source_is_not_copied truncate -s 1M fs/from
check_on xfs "a source that was deleted is not copied" a_lost_source_is_not_copied rm fs/from
check_on xfs "a source that cannot be synced is not copied" a_lost_source_is_not_copied touch fail
check_on xfs "a copy hides no cut of its destination" a_copy_hides_no_cut_of_its_destination
check_on xfs "a write to shared blocks needs room" a_write_to_shared_blocks_needs_room
finish
