#!/usr/bin/env bash
# Disks and exports on each file system and device that needs no device mapper. The lab has the rest.
# timeout: 600
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "disks and exports on every file system" "they need root, to mount"
    finish
fi
enter_private_network "$@"
. "$ROOT/tests/support/backing_cases.sh"

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && empty_backing
}

for kind in ext4 xfs btrfs tmpfs overlay bindfs; do
    if ! can_mount $kind; then
        skip "$kind: disks and exports" "this kernel cannot mount it"
        continue
    fi
    case $kind in
    xfs | btrfs) make_file_system $kind "$SCRATCH/$kind" ;;
    *) make_file_system $kind "$SCRATCH/$kind" 96M ;;
    esac
    mountpoint -q "$SCRATCH/$kind" || exit
    check_file_system $kind "$SCRATCH/$kind"
    remove_file_system "$SCRATCH/$kind"
done

for sector_bytes in 512 4096; do
    if ! can_mount ext4; then
        skip "loop $sector_bytes: disks and exports" "this kernel has no loop devices"
        continue
    fi
    truncate -s 96M "$SCRATCH/loop.img"
    device=$(losetup --find --show --sector-size $sector_bytes "$SCRATCH/loop.img") || exit
    # Detached while it is open, the device goes when this script lets go of it, however it ends.
    exec {holder}<"$device"
    losetup --detach "$device"
    check_device "loop $sector_bytes" "$device"
    format_as ext4 "$device"
    mount --mkdir "$device" "$SCRATCH/loop" || exit
    check_file_system "ext4 on loop $sector_bytes" "$SCRATCH/loop"
    exec {holder}<&-
    remove_file_system "$SCRATCH/loop"
done
finish
