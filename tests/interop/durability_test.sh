#!/usr/bin/env bash
# Durable writes on real file systems and devices. A copy of a loop device's image, made while it is
# mounted, holds what a loss of power would leave.
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "durable writes on real file systems" "they need root, to mount"
    finish
fi
cd "$OLDPWD" && enter_private_network "$@"
cd "$SCRATCH" || exit

after_case() { # STATUS
    (($1 == 0)) || show_logs
    end_all_processes
    remove_file_system "$SCRATCH/after" && remove_file_system "$SCRATCH/under/fs" &&
        remove_file_system "$SCRATCH/under" && rm -rf ./*.state taken
}

serve_path() { # PATH [MORE_KEYS]
    write_config "{name: a, path: $1, ${2:-}}" '{lun: 0, disk: a}'
    start_server main --config "$CONFIG"
}

# QEMU never flushes in this mode, so each of its writes must be durable by itself.
as_host() { # QEMU_IO_ARGUMENT...
    qemu-io -f raw -t unsafe "$@" "$LUN/0"
}

device_flushes() { # DEVICE
    awk '{ print $16 }' "/sys/class/block/${1##*/}/stat"
}

# The file is sparse, so each write also needs its blocks to be recorded.
acknowledged_writes_survive() { # FILE_SYSTEM small|large [MORE_KEYS]
    local ranges=('1M 3M') i writes=() reads=() device flushes
    if [[ $2 == small ]]; then
        ranges=('8M 4k' '8196k 512' '8393216 4k')
        for ((i = 0; i < 40; i++)); do ranges+=("$((i * 3 % 40 * 100))k 4k"); done
    fi
    for i in "${!ranges[@]}"; do
        writes+=(-c "aio_write -q -P $((i + 1)) ${ranges[i]}")
        reads+=(-c "read -q -P $((i + 1)) ${ranges[i]}")
    done
    make_file_system "$1" "$SCRATCH/under/fs"
    truncate -s 16M under/fs/a.img
    sync -f under/fs
    serve_path under/fs/a.img "${3:-}"
    device=$(findmnt -no SOURCE under/fs)
    flushes=$(device_flushes "$device")
    as_host "${writes[@]}" -c aio_flush
    cp --sparse=always under/fs.img after.img
    (($(device_flushes "$device") > flushes)) || fail "the device's cache was not flushed"
    stop_server main
    remove_file_system "$SCRATCH/under/fs" # XFS and Btrfs refuse a second mount of one UUID
    mount --mkdir -o loop after.img after
    qemu-io -r -f raw "${reads[@]}" after/a.img
}

# The image's own file system is full, so Linux fails to write back to the loop device.
a_failure_that_another_sync_took_is_seen() { # FILE_SYSTEM WRITE_CACHE QEMU_IO_ARGUMENT...
    make_file_system tmpfs "$SCRATCH/under" 200M
    make_file_system "$1" "$SCRATCH/under/fs"
    fallocate -l 16M under/fs/a.img
    sync -f under/fs
    ASAN_OPTIONS=verify_asan_link_order=0 \
        SERVER_WRAPPER="env LD_PRELOAD=$BUILD/tests/interop/held_sync.so" \
        serve_path under/fs/a.img "write_cache: $2"
    fallocate -l "$(df -B1 --output=avail under | tail -1)" under/filler
    touch taken
    expect_failure qemu-io -f raw "${@:3}" "$LUN/0"
    expect_match "$(status_of '.disks[0].problem')" 'cached writes may be lost'
}

a_device_with_no_cache_needs_no_flush_even_if_it_gains_one() {
    local device setting flushes
    make_file_system tmpfs "$SCRATCH/under"
    truncate -s 8M under/device.img
    device=$(losetup --find --show under/device.img)
    # Detached while it is open, the device goes when this case lets go of it, however it ends.
    exec {holder}<"$device"
    losetup --detach "$device"
    setting=/sys/class/block/${device##*/}/queue/write_cache
    echo 'write through' >"$setting"
    serve_path "$device" 'write_cache: true' || true
    echo 'write back' >"$setting"
    expect_equal "$(status_of '.disks[0].write_cache')" off
    for command in 'write -q 0 4k' 'write -q -z 1M 2M'; do
        flushes=$(device_flushes "$device")
        as_host -c "$command"
        (($(device_flushes "$device") > flushes)) || fail "'$command' was left in the cache"
    done
    stop_server main
    serve_path "$device" 'write_cache: true'
    expect_equal "$(status_of '.disks[0].write_cache')" on
    stop_server main
    exec {holder}<&-
}

for kind in ext4 xfs btrfs; do
    if ! can_mount $kind; then
        skip "$kind: durable writes" "this kernel cannot mount it"
        continue
    fi
    check "$kind: many small durable writes survive" acknowledged_writes_survive $kind small
    check "$kind: a large durable write survives" acknowledged_writes_survive $kind large
    check "$kind: a large durable direct write survives" \
        acknowledged_writes_survive $kind large 'direct: true'
    check "$kind: a durable write sees a failure that another sync took" \
        a_failure_that_another_sync_took_is_seen $kind false -t unsafe -c 'write 4M 128k'
    check "$kind: a flush sees a failure that another sync took" \
        a_failure_that_another_sync_took_is_seen $kind true -t writeback -c 'write 4M 128k' -c flush
done
if can_mount ext4; then
    check "a device with no write cache needs no flush, even if it gains one" \
        a_device_with_no_cache_needs_no_flush_even_if_it_gains_one
else
    skip "a device with no write cache" "this kernel has no loop devices"
fi
finish
