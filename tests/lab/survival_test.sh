#!/usr/bin/env bash
# timeout: 600
# routine: unflushed|fua|4.1|failed sync|stalls nothing
# Power loss, a frozen file system, a crash and a vanishing adapter, with Linux at both ends.
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/lab/nfs_lib.sh"

TARGET=iqn.2026-12.test:penstock
GUID=0002c90300a1b2c3
BRD_SECTORS=524288

# ext4 on a device that can be made to drop or fail writes. The server's files go in $EXPORT.
mount_backing() {
    load_brd
    modprobe dm_flakey
    dmsetup create --noudevsync backing --table "0 $BRD_SECTORS linear /dev/ram0 0"
    dmsetup mknodes
    mkfs.ext4 -q -F -E nodiscard /dev/mapper/backing
    mount --mkdir /dev/mapper/backing "$EXPORT"
    chmod 1777 "$EXPORT"
    truncate -s 8M "$EXPORT/disk.img"
    sync -f "$EXPORT"
}

switch_backing() { # TARGET ARGUMENT...
    dmsetup suspend --noudevsync --nolockfs backing
    dmsetup load backing --table "0 $BRD_SECTORS $1 /dev/ram0 0 ${*:2}"
    dmsetup resume --noudevsync backing
}

tear_down() {
    dmsetup resume --noudevsync backing 2>/dev/null || true
    fsfreeze --unfreeze "$EXPORT" 2>/dev/null || true
    detach_everything
    stop_all_servers
    ! mountpoint -q "$EXPORT" || umount "$EXPORT"
    dmsetup remove --noudevsync backing 2>/dev/null || true
    [[ -d /sys/class/infiniband/rxe1 ]] || rdma link add rxe1 type rxe netdev roce1
}

# sg_dd sends the commands itself, so the kernel adds no flush.
write_raw() { # DISK MIB_OFFSET [FLAG]
    sg_dd if="$SCRATCH/content" of="$1" bs=512 seek=$(($2 * 2048)) "oflag=sgio${3:+,$3}" 2>/dev/null
}

has_content() { # FILE MIB_OFFSET
    cmp -n "$(stat -c %s "$SCRATCH/content")" -i "$(($2 << 20)):0" "$1" "$SCRATCH/content"
}

# Whatever is promised comes last before the cut, so that no later sync can rescue it.
promised_writes_survive_power_loss() { # unflushed|fua|flush|3|4.1
    local disk file=$EXPORT/disk.img
    use_fabric rxe
    mount_backing
    truncate -s 1M "$EXPORT/other.img"
    serve_export main "$EXPORT/disk.img" "$EXPORT/other.img" --name "$TARGET"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    disk=$(find_disk 0)
    head -c 256K /dev/urandom >"$SCRATCH/content"
    # A session uses a disk's write cache once it has flushed it.
    sg_sync "$(find_disk 1)"
    [[ $1 == unflushed ]] || sg_sync "$disk"
    case $1 in
    unflushed) write_raw "$disk" 0 ;;
    fua) write_raw "$disk" 0 fua ;;
    flush) write_raw "$disk" 0 && sg_sync "$disk" ;;
    *)
        file=$EXPORT/new
        mount_export "$1" /mnt/nfs
        dd if="$SCRATCH/content" of=/mnt/nfs/new bs=64k conv=fsync status=none
        ;;
    esac
    write_raw "$(find_disk 1)" 0
    switch_backing flakey 0 1000 1 drop_writes
    detach_everything
    kill_server main
    umount "$EXPORT"
    switch_backing linear
    mount /dev/mapper/backing "$EXPORT"
    has_content "$file" 0
    expect_failure has_content "$EXPORT/other.img" 0 # the cut was real
}

a_failed_sync_is_never_forgotten() {
    local disk
    use_fabric rxe
    mount_backing
    dd if=/dev/zero of="$EXPORT/disk.img" bs=1M count=8 conv=fsync status=none
    serve main "$EXPORT/disk.img" --name "$TARGET"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    disk=$(find_disk 0)
    head -c 256K /dev/urandom >"$SCRATCH/content"
    sg_sync "$disk"
    write_raw "$disk" 0
    switch_backing flakey 0 1000 1 error_writes
    expect_failure sg_sync "$disk"
    switch_backing linear
    expect_failure sg_sync "$disk"
    expect_failure write_raw "$disk" 1 fua
    detach_everything
    expect_equal "$(end_process main)" 1
    expect_match "$(server_log main)" 'not flushed'
}

status_names_a_stall() {
    "$PENSTOCK" status --state "$SCRATCH/main.state" | grep -E 'disk.img.*stalled|stalled.*disk.img'
}

a_frozen_disk_stalls_nothing_else() {
    local frozen healthy writer
    use_fabric rxe
    mount_backing
    head -c 4M /dev/urandom >"$SCRATCH/content"
    serve main "$EXPORT/disk.img" ram:8M --name "$TARGET" --threads 1
    iscsi_login iser "$ADDRESS:3260" "$TARGET" 'node.conn[0].timeo.noop_out_interval=1'
    frozen=$(find_disk 0) healthy=$(find_disk 1)
    fsfreeze --freeze "$EXPORT"
    dd if="$SCRATCH/content" of="$frozen" bs=4M oflag=direct status=none &
    writer=$!
    wait_until 40 status_names_a_stall
    dd if="$SCRATCH/content" of="$healthy" bs=4M oflag=direct status=none
    expect_content "$healthy" 4
    "$PENSTOCK" info "iscsi://$ADDRESS/$TARGET/1"
    fsfreeze --unfreeze "$EXPORT"
    wait "$writer"
    expect_content "$frozen" 4
    expect_no_kernel_message 'ping timeout|conn error|I/O error'
}

no_longer_listens() {
    [[ $(ss -Hltn) != *:3260* ]]
}

# A frozen file system has nothing left to sync, so this stalls the device under it.
sigterm_reports_a_stalled_disk() {
    use_fabric rxe
    mount_backing
    serve main "$EXPORT/disk.img" --name "$TARGET"
    head -c 256K /dev/urandom >"$SCRATCH/content"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    sg_sync "$(find_disk 0)" # so that the write is cached
    write_raw "$(find_disk 0)" 0
    dmsetup suspend --noudevsync --nolockfs backing
    kill "$(process_id main)"
    wait_until 10 no_longer_listens
    wait_until 40 has_logged main 'disk.img.* not flushed'
    dmsetup resume --noudevsync backing
    expect_equal "$(end_process main)" 1
}

srp_rides_through_a_crash_on_a_device() {
    local disk load arguments=(/dev/ram1 --name "$TARGET" --srp-port 5555 --srp-guid "$GUID")
    use_fabric rxe
    load_brd
    serve main "${arguments[@]}"
    srp_login rxe0 "$ADDRESS:5555" "$GUID" ,ch_count=1
    disk=$(find_disk 0)
    echo 1 | tee /sys/class/srp_remote_ports/*/reconnect_delay >/dev/null
    echo off | tee /sys/class/srp_remote_ports/*/fast_io_fail_tmo >/dev/null
    run_fio --name=writer --filename="$disk" --rw=randwrite --bs=64k --size=16m --direct=1 \
        --ioengine=libaio --iodepth=16 --verify=xxhash --rate=,4m &
    load=$!
    wait_until 60 has_written "$disk" 4096
    kill_server main
    serve main "${arguments[@]}"
    wait "$load"
    kernel_said 'reconnect succeeded'
}

a_vanished_adapter_takes_only_its_own_connections() {
    local staying
    use_fabric rxe
    serve main ram:8M --name "$TARGET" --listen "$ADDRESS2" --rdma-profile mlx5
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    staying=$(find_disk 0)
    start_process doomed "$PENSTOCK" bench "iser://$ADDRESS2/$TARGET/0" --rdma verbs --depth 4 \
        --seconds 100
    wait_until 30 has_logged main 'logged in.*rxe1'
    # On rxe this returns only when every process has closed the device.
    start_process deletion rdma link delete rxe1
    wait_until 60 has_logged main "from $ADDRESS2.* closed"
    end_process doomed KILL
    wait_until 60 process_ended deletion
    write_random "$staying" 4
    expect_content "$staying" 4
    rdma link add rxe1 type rxe netdev roce1
    wait_until 60 has_logged main "listening for RDMA on $ADDRESS2:3260 again"
    "$PENSTOCK" info "iser://$ADDRESS2/$TARGET/0" --rdma verbs
    expect_no_kernel_message 'conn error'
}

for promise in unflushed fua flush 3 4.1; do
    check "power loss, $promise: what was promised survives" promised_writes_survive_power_loss $promise
done
check "after a failed sync, no flush succeeds" a_failed_sync_is_never_forgotten
check "a frozen disk stalls nothing else, and status names it" a_frozen_disk_stalls_nothing_else
check "SIGTERM with a stalled disk stops listening, and says what was not flushed" \
    sigterm_reports_a_stalled_disk
check "ib_srp rides through kill -9, and the device loses nothing" srp_rides_through_a_crash_on_a_device
check "a vanished adapter takes only its own connections" a_vanished_adapter_takes_only_its_own_connections
finish
