#!/usr/bin/env bash
# Disks and exports come and go by command, while Linux's hosts stay logged in and write.
# timeout: 400
# routine: ^siw
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/lab/nfs_lib.sh"

TARGET=iqn.2026-12.test:penstock
NQN=nqn.2026-12.test:penstock
GUID=0002c90300a1b2c3
declare -A DRIVERS=([iser]=iscsi_iser [srp]=ib_srp)
# For each protocol: what the latest `disk map` answered, and the device that this led to.
declare -A NUMBERS IDENTITIES DEVICES

tear_down() {
    touch "$SCRATCH/enough"
    [[ ! -f $SCRATCH/load.pid ]] || wait_until 60 process_ended load
}

serve_nothing() { # FABRIC
    local gid
    use_fabric "$1"
    gid=$(<"/sys/class/infiniband/$RDMA_DEVICE/ports/1/gids/0") gid=${gid//:/}
    MAPPINGS=(iser "$TARGET" "$INITIATOR_NAME" srp "$TARGET" "ib.0000000000000000${gid:16}"
        nvme "$NQN" "$NVME_HOST_NQN")
    serve_config <<EOF
version: 1
targets:
  - name: $TARGET
    srp_guid: "$GUID"
    portals: [{listen: $ADDRESS}, {listen: "$ADDRESS:5555", protocols: [srp]}]
subsystems: [{name: "$NQN", portals: [{listen: $ADDRESS}]}]
EOF
}

# This runs at the server, because the guest is slow to start programs.
for_each_host() { # map|unmap NAME {PROTOCOL TARGET HOST}...
    local action=$1 name=$2
    shift 2
    while (($#)); do
        "$PENSTOCK" disk "$action" "$name" --target "$2" --host "$3" --state "$SCRATCH/main.state" --json |
            jq -er --arg protocol "$1" 'select(.changed) |
                "\($protocol) \(.lun // .nsid) \(if .nsid then .uuid else .naa end)"' || return
        shift 3
    done
}

create_and_map() { # NAME SIZE
    local answers protocol number identity
    control disk create "$1" --path "$SCRATCH/$1.img" --size "$2"
    answers=$(at_server for_each_host map "$1" "${MAPPINGS[@]}")
    while read -r protocol number identity; do
        NUMBERS[$protocol]=$number IDENTITIES[$protocol]=$identity
    done <<<"$answers"
}

# SCSI hosts must be told to look for a new LUN. NVMe hosts look by themselves.
scan() { # DRIVER LUN
    local path
    for path in /sys/class/scsi_host/*; do
        [[ $(<"$path/proc_name") != "$1" ]] || echo "0 0 $2" >"$path/scan"
    done
}

# Finds each host's device by the number in the answer, and checks it by the identity there.
find_devices() {
    local protocol device uuid
    for protocol in iser srp; do
        scan "${DRIVERS[$protocol]}" "${NUMBERS[$protocol]}"
        device=$(find_disk "${NUMBERS[$protocol]}" 1 "${DRIVERS[$protocol]}")
        expect_equal "$(<"/sys/block/${device##*/}/device/wwid")" "naa.${IDENTITIES[$protocol]}"
        DEVICES[$protocol]=$device
    done
    device=$(find_namespace "${NUMBERS[nvme]}")
    uuid=$(<"/sys/block/${device##*/}/uuid")
    expect_equal "${uuid//-/}" "${IDENTITIES[nvme]//-/}"
    DEVICES[nvme]=$device
}

# Each host verifies a part of its own. The rate is low, to leave the guest time for the rest.
write_until_told() { # DEVICE...
    local jobs=() device
    for device; do jobs+=(--name="${device##*/}" --filename="$device" --offset="${#jobs[@]}m"); done
    run_fio --trigger-file="$SCRATCH/enough" --aux-path="$SCRATCH" --thread --time_based --runtime=1h --direct=1 \
        --rw=randwrite --bs=4k --size=2m --rate_iops=10 --verify=xxhash --verify_backlog=4 "${jobs[@]}"
}

expect_writes() { # DEVICE...
    local device
    for device; do wait_until 60 has_written "$device" $(($(sectors_written "$device") + 1)); done
}

log_in_and_write() {
    create_and_map steady 16M
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    srp_login "$RDMA_DEVICE" "$ADDRESS:5555" "$GUID" ,ch_count=1
    nvme_connect rdma "$ADDRESS:4420" "$NQN" --nr-io-queues=1
    find_devices
    start_process load write_until_told "${DEVICES[@]}"
    expect_writes "${DEVICES[@]}"
}

has_size() { # DEVICE MIB
    (($(<"/sys/block/${1##*/}/size") == $2 * 2048))
}

grow_and_share() { # NAME
    local protocol
    control disk resize "$1" --size 1M
    for protocol in iser srp nvme; do
        [[ $protocol == nvme ]] || echo 1 >"/sys/block/${DEVICES[$protocol]##*/}/device/rescan"
        wait_until 30 has_size "${DEVICES[$protocol]}" 1
    done
    write_random "${DEVICES[srp]}" 1
    expect_content "${DEVICES[iser]}" 1
    expect_content "${DEVICES[nvme]}" 1
}

# A SCSI host keeps the device of an unmapped disk, which must never lead to the next one.
make_again() { # NAME
    local old="${IDENTITIES[iser]}|${IDENTITIES[nvme]}" stale=("${DEVICES[iser]}" "${DEVICES[srp]}") device
    at_server for_each_host unmap "$1" "${MAPPINGS[@]}" >/dev/null
    control disk delete "$1" --remove-file
    wait_until 30 test ! -e "${DEVICES[nvme]}"
    create_and_map "$1" 512K
    expect_no_match "${IDENTITIES[*]}" "$old"
    find_devices
    for device in "${stale[@]}"; do
        expect_match "$(sg_turs -v "$device" 2>&1 || true)" 'Logical unit not supported'
    done
    for device in "${DEVICES[@]}"; do cmp -n 4096 "$device" /dev/zero; done
}

add_and_remove_exports() {
    local name options=(--client '*' --listen "$ADDRESS" --insecure --no-root-squash)
    for name in kept brief; do
        at_server mkdir "$SCRATCH/$name"
        control export add "$SCRATCH/$name" "${options[@]}"
        nfs_mount "$ADDRESS:$SCRATCH/$name" 4.2 "/mnt/$name"
        echo "$name" >"/mnt/$name/file"
        expect_equal "$(at_server cat "$SCRATCH/$name/file")" "$name"
    done
    control export remove "$SCRATCH/brief"
    expect_failure dd if=/dev/zero of=/mnt/brief/late count=1
    echo again >/mnt/kept/file
    expect_equal "$(at_server cat "$SCRATCH/kept/file")" again
    expect_equal "$(transport_counts /mnt/kept)" "1 connections, 0 stray replies"
    unmount_all
    control export remove "$SCRATCH/kept"
}

disks_come_and_go() { # FABRIC
    local steady
    serve_nothing "$1"
    log_in_and_write
    steady=("${DEVICES[@]}")
    create_and_map brief 512K
    find_devices
    grow_and_share brief
    make_again brief
    add_and_remove_exports
    expect_writes "${steady[@]}"
    touch "$SCRATCH/enough"
    wait_until 60 process_ended load
    expect_equal "$(end_process load)" 0
    stop_after_clean_run main 2
    expect_equal "$(at_server server_log main | grep -c 'connected to')" 1
}

a_block_device_is_called_one() {
    load_brd
    serve_nothing siw-inside
    ln -s /dev/ram0 "$SCRATCH/link"
    control disk create device --path "$SCRATCH/link"
    expect_equal "$(control status --json | jq -r '.disks[0].kind')" device
}

on "disks and exports come and go beside writing hosts" disks_come_and_go siw rxe
check "status calls a block device one, whatever its path" a_block_device_is_called_one
finish
