#!/usr/bin/env bash
# Linux's NVMe host works on while its disk is frozen, cloned or limited.
# timeout: 300
# routine: frozen
. "$ROOT/tests/lab/nvme_cases.sh"

disk() { # SUBCOMMAND ARGUMENT...
    "$PENSTOCK" disk "$1" --state "$SCRATCH/main.state" "${@:2}"
}

# Replaying the journal is all that a copy may need.
expect_sound_copy() { # FILE
    e2fsck -y -E journal_only "$1"
    e2fsck -fn "$1"
    expect_equal "$(debugfs -R 'cat marker' "$1")" written
}

a_busy_file_system_is_copied_whole() {
    use_nvme_fabric rxe
    truncate -s 32M "$SCRATCH/disk"
    serve_subsystem "[{name: a, path: $SCRATCH/disk}]" "[{nsid: 1, disk: a}]"
    connect
    local device
    device=$(find_namespace 1)
    mkfs.ext4 -q "$device"
    mkdir -p /mnt/busy
    mount "$device" /mnt/busy
    echo written >/mnt/busy/marker
    sync -f /mnt/busy
    start_load /mnt/busy/file 4m --fsync=8
    expect_writes "$device"
    disk freeze a --timeout 20 -- sh -c "sleep 3 && cp $SCRATCH/disk $SCRATCH/frozen"
    disk clone a b --path "$SCRATCH/cloned"
    finish_load
    stop_after_clean_nvme_run
    expect_sound_copy "$SCRATCH/frozen"
    expect_sound_copy "$SCRATCH/cloned"
}

# These are the steps of `lvcreate --snapshot`, on a volume that the server has open.
a_volume_is_snapshotted_in_a_freeze() {
    use_nvme_fabric rxe
    load_brd
    modprobe dm_snapshot
    local dm=(dmsetup --noudevsync) device
    "${dm[@]}" create real --table "0 8192 linear /dev/ram0 0"
    "${dm[@]}" create volume --table "0 8192 linear /dev/ram0 0"
    dmsetup mknodes
    serve_subsystem "[{name: a, path: /dev/mapper/volume, direct: false, write_cache: true}]" \
        "[{nsid: 1, disk: a}]"
    connect
    device=$(find_namespace 1)
    head -c 4M /dev/urandom >"$SCRATCH/before"
    dd if="$SCRATCH/before" of="$device" bs=1M oflag=direct status=none
    disk freeze a --timeout 20 -- sh -ec "${dm[*]} suspend volume
        ${dm[*]} create snap --table '0 8192 snapshot /dev/mapper/real /dev/ram1 N 8'
        ${dm[*]} load volume --table '0 8192 snapshot-origin /dev/mapper/real'
        ${dm[*]} resume volume"
    dd if=/dev/zero of="$device" bs=1M count=4 oflag=direct conv=fsync status=none
    dmsetup mknodes
    cmp "$SCRATCH/before" /dev/mapper/snap
    stop_after_clean_nvme_run
    "${dm[@]}" remove snap volume real
}

reads_of() { # DISK_NAME
    control status --json | jq ".disks[] | select(.name == \"$1\") | .reads"
}

# The limited namespace's queue is as deep as the connection's.
a_limited_namespace_leaves_the_other_alone() {
    use_nvme_fabric tcp
    serve_subsystem "[{name: a, ram: 8M, max_iops: 20}, {name: b, ram: 8M}]" \
        "[{nsid: 1, disk: a}, {nsid: 2, disk: b}]"
    connect --nr-io-queues 1
    local slow fast before started
    slow=$(find_namespace 1) fast=$(find_namespace 2)
    started=$SECONDS before=$(reads_of a)
    run_fio --direct=1 --rw=randread --ioengine=libaio --time_based --runtime=5 \
        --name=slow --filename="$slow" --iodepth=128 --name=fast --filename="$fast" --iodepth=1
    echo "a: $(reads_of a), b: $(reads_of b)"
    (($(reads_of a) - before <= 20 * (SECONDS - started + 1) + 3))
    (($(reads_of b) > 20 * 5)) # more than if each had waited for one of the other's
    stop_after_clean_nvme_run
}

holds_many_writes() {
    (($(control status --json | jq '[.. | objects | .barrier? | numbers] | add // 0') >= 90))
}

# flood_in_a_freeze FROZEN_DEVICE OTHER_DEVICE: the freeze fails unless the other is written in it.
flood_in_a_freeze() {
    disk freeze a --timeout 20 -- \
        sh -c "touch $SCRATCH/is-frozen; until [ -e $SCRATCH/may-thaw ]; do sleep 0.1; done" &
    local freeze=$! flood
    run_fio --name=flood --filename="$1" --direct=1 --rw=randwrite --ioengine=libaio --iodepth=256 \
        --size=1m --verify=xxhash --exec_prerun="until [ -e $SCRATCH/is-frozen ]; do sleep 0.1; done" &
    flood=$!
    wait_until 20 holds_many_writes
    dd if=/dev/zero of="$2" count=1 oflag=direct status=none
    touch "$SCRATCH/may-thaw"
    wait "$freeze"
    wait "$flood"
}

a_flooded_namespace_leaves_the_other_alone() {
    use_nvme_fabric rxe
    serve_subsystem "[{name: a, ram: 8M}, {name: b, ram: 8M}]" "[{nsid: 1, disk: a}, {nsid: 2, disk: b}]"
    connect --nr-io-queues 1
    local frozen other
    frozen=$(find_namespace 1) other=$(find_namespace 2)
    sleep 35 # until Linux keeps no part of the queue for the other
    flood_in_a_freeze "$frozen" "$other"
    stop_after_clean_nvme_run
}

check "rxe: a busy ext4 is whole when frozen or cloned" a_busy_file_system_is_copied_whole
check "rxe: a volume is snapshotted in a freeze" a_volume_is_snapshotted_in_a_freeze
check "tcp: a limited namespace leaves the other alone" a_limited_namespace_leaves_the_other_alone
check "rxe: a flood of held writes leaves the other namespace alone" a_flooded_namespace_leaves_the_other_alone
finish
