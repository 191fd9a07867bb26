#!/usr/bin/env bash
# Linux's NVMe host keeps its data while paths, servers and reservations change.
# timeout: 600
# routine: ^siw: (multipath|an NVMe host and)|^tcp: (writes follow|the server|reservations)|^rxe: .*nvmet
. "$ROOT/tests/lab/nvme_cases.sh"

TARGET=iqn.2026-12.test:penstock

tear_down() {
    mend_second_path
}

# Sets DISK, and its paths FIRST and SECOND, which are in port groups 1 and 2.
attach_two_paths() { # STATE_OF_1 STATE_OF_2 [CONNECT_OPTION...]
    serve_config <<EOF
version: 1
disks:
  - name: shared
    ram: 16M
    port_groups: [{id: 1, state: $1}, {id: 2, state: $2}]
subsystems:
  - name: $SUBSYSTEM
    portals:
      - {listen: "$ADDRESS:4420", protocols: [$TRANSPORT], port_group: 1}
      - {listen: "$ADDRESS2:4420", protocols: [$TRANSPORT], port_group: 2}
    namespaces: [{nsid: 1, disk: shared}]
    hosts: [{name: "*"}]
EOF
    connect
    ADDRESS=$ADDRESS2 connect "${@:3}"
    DISK=$(find_namespace 1)
    FIRST=$(wait_until 30 path_of nvme0) SECOND=$(wait_until 30 path_of nvme1)
}

multipath_outlives_a_path() { # FABRIC
    use_nvme_fabric "$1"
    attach_two_paths optimized optimized --keep-alive-tmo=10
    echo round-robin >"/sys/block/${DISK##*/}/device/iopolicy"
    start_load "$DISK" 8m
    expect_writes "$FIRST"
    expect_writes "$SECOND"
    cut_second_path
    wait_until 90 controller_is nvme1 connecting
    expect_writes "$FIRST"
    mend_second_path
    wait_until 90 controller_is nvme1 live
    expect_writes "$SECOND"
    finish_load
    expect_no_kernel_message "error, dev ${DISK##*/}|nvme0: .*(recovery|[Rr]econnect)"
}

expect_writes_move() { # TO_PATH FROM_PATH FROM_STATE
    local before
    wait_until 60 ana_state_is "$1" optimized
    wait_until 60 ana_state_is "$2" "$3"
    expect_writes "$1"
    before=$(sectors_written "$2")
    expect_writes "$1"
    expect_equal "$(sectors_written "$2")" "$before"
}

writes_follow_ana() { # FABRIC
    use_nvme_fabric "$1"
    attach_two_paths optimized standby
    start_load "$DISK" 8m
    expect_writes_move "$FIRST" "$SECOND" inaccessible
    set_port_groups standby optimized
    expect_writes_move "$SECOND" "$FIRST" inaccessible
    set_port_groups optimized nonoptimized
    expect_writes_move "$FIRST" "$SECOND" non-optimized
    finish_load
    expect_no_kernel_message 'error, dev|recovery|[Rr]econnect'
}

# What udev and multipath know a namespace by.
namespace_identity() { # DISK
    nvme ns-descs "$1" | grep -E '^(uuid|nguid|eui64)'
    nvme id-ctrl "$1" --output-format=json | jq -c '{sn, mn, subnqn}'
    cat "/sys/block/${1##*/}"/{wwid,diskseq,size,queue/logical_block_size}
}

# expect_file_system_outlives DISK COMMAND...: the command takes the server away and brings one back.
expect_file_system_outlives() {
    local before
    before=$(namespace_identity "$1")
    mkfs.ext4 -q -E nodiscard "$1"
    mount --mkdir "$1" /mnt/disk
    write_random /mnt/disk/kept 4
    start_load /mnt/disk/load 4m
    expect_writes "$(path_of nvme0)"
    "${@:2}"
    wait_until 60 kernel_said 'Successfully reconnected'
    expect_writes "$(path_of nvme0)"
    finish_load
    diff <(echo "$before") <(namespace_identity "$1")
    expect_content /mnt/disk/kept 4
    umount /mnt/disk
    e2fsck -fn "$1"
    expect_no_kernel_message 'EXT4-fs (error|warning)|error, dev nvme[0-9]+n|identifiers changed'
}

serve_file() {
    serve_nvme "$SCRATCH/disk" --listen "$ADDRESS2"
}

restart_server() { # kill|stop
    at_server "$1_server" main
    serve_file
}

server_restarts_under_a_host() { # FABRIC kill|stop
    use_nvme_fabric "$1"
    at_server truncate -s 64M "$SCRATCH/disk"
    serve_file
    connect
    expect_file_system_outlives "$(find_namespace 1)" restart_server "$2"
}

# Prints the files of a directory in configfs whose names start with PREFIX_, as a JSON object.
nvmet_group() { # DIRECTORY PREFIX
    (cd "$1" && grep -H '' "$2"_*) |
        jq -Rn "[inputs | capture(\"^$2_(?<key>[^:]*):(?<value>.*)\")] | from_entries"
}

# What nvmetcli would save. Debian 12 does not have it.
save_nvmet() {
    local subsystem=$NVMET/subsystems/$NVMET_NQN
    cat <<EOF
{"hosts": [{"nqn": "$NVME_HOST_NQN"}],
 "ports": [{"portid": 1, "addr": $(nvmet_group "$NVMET/ports/1" addr), "referrals": [],
   "ana_groups": [{"grpid": 1, "ana": {"state": "optimized"}}], "subsystems": ["$NVMET_NQN"]}],
 "subsystems": [{"nqn": "$NVMET_NQN", "allowed_hosts": ["$NVME_HOST_NQN"],
   "attr": $(nvmet_group "$subsystem" attr),
   "namespaces": [{"nsid": 1, "enable": 1, "ana_grpid": 1,
     "device": $(nvmet_group "$subsystem/namespaces/1" device)}]}]}
EOF
}

replace_nvmet() {
    save_nvmet >"$SCRATCH/config.json"
    "$PENSTOCK" import nvmet "$SCRATCH/config.json" >"$SCRATCH/imported.yaml"
    stop_nvmet
    start_server main --config "$SCRATCH/imported.yaml"
}

# nvmet gives a file the block size of its file system, which is 4096 here.
host_outlives_nvmet() { # rdma|tcp PATH
    use_fabric rxe
    load_brd
    [[ -b $2 ]] || truncate -s 64M "$2"
    nvmet_add_subsystem "$NVMET_NQN" "$2"
    nvmet_admit "$NVMET_NQN" "$NVME_HOST_NQN"
    nvmet_add_port 1 "$1" "$ADDRESS:4420" "$NVMET_NQN"
    nvme_connect "$1" "$ADDRESS:4420" "$NVMET_NQN"
    expect_file_system_outlives "$(find_namespace 1)" replace_nvmet
}

nvme_write_block() { # DEVICE
    nvme write "$1" --namespace-id=1 --data-size=512 --data=/dev/zero
}

expect_nvme_fenced() { # DEVICE
    expect_nvme_status 'Reservation Conflict' write "$1" --namespace-id=1 --data-size=512 \
        --data=/dev/zero
    nvme read "$1" --namespace-id=1 --data-size=512 --data=/dev/null
}

expect_reservation() { # DEVICE TYPE KEYS
    expect_json ".rtype == $2 and ([.regctlext[].rkey] | sort) == [$3]" resv-report "$1" \
        --namespace-id=1 --eds --numd=1023
}

# NVMe's type 3 is SCSI's type 5, which lets registered hosts write, and everybody read.
nvme_and_scsi_fence_each_other() { # FABRIC
    local lun namespace
    use_nvme_fabric "$1"
    serve_nvme ram:16M --name "$TARGET"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    connect
    lun=$(find_disk 0) namespace=$(find_namespace 1)

    nvme resv-register "$namespace" --nrkey=10
    nvme resv-acquire "$namespace" --crkey=10 --rtype=3
    expect_status "$RESERVATION_CONFLICT" write_block "$lun"
    expect_match "$(sg_persist --no-inquiry --read-reservation "$lun")" 'Key=0xa$'
    reserve_out "$lun" --register --param-sark=0xb
    write_block "$lun"
    expect_reservation "$namespace" 3 10,11

    reserve_out "$lun" --preempt-abort --prout-type=5 --param-rk=0xb --param-sark=0xa
    expect_nvme_fenced "$namespace"
    expect_failure dd if=/dev/zero of="$namespace" count=1 oflag=direct status=none
    expect_reservation "$namespace" 3 11
    write_block "$lun"

    nvme resv-register "$namespace" --nrkey=10
    nvme resv-acquire "$namespace" --crkey=10 --prkey=11 --rtype=3 --racqa=2
    expect_match "$(sg_turs -v "$lun" 2>&1 || true)" 'Registrations preempted'
    expect_status "$RESERVATION_CONFLICT" write_block "$lun"
    read_block "$lun"
    nvme_write_block "$namespace"
}

# As device-mapper and the pNFS client do, with the ioctls of <linux/pr.h>. Type 1 lets one host
# write.
reserve_through_the_kernel() { # DISK KEY
    python3 -c 'import fcntl, os, struct, sys
disk, key = os.open(sys.argv[1], os.O_RDWR), int(sys.argv[2])
sys.exit(fcntl.ioctl(disk, 0x401870c8, bytearray(struct.pack("QQII", 0, key, 0, 0))) or
         fcntl.ioctl(disk, 0x401070c9, bytearray(struct.pack("QII", key, 1, 0))))' "$@"
}

# nvme0 and nvme1 are one host, which registers on one of them. nvme2 is another host, on
# RDMA because nvme-cli refuses a second connection by the same route.
reservations_belong_to_hosts_and_persist() { # FABRIC
    local controller
    use_nvme_fabric "$1"
    at_server truncate -s 16M "$SCRATCH/disk"
    serve_file
    connect
    ADDRESS=$ADDRESS2 connect
    reserve_through_the_kernel "$(find_namespace 1)" 10
    NVME_HOST_NQN=nqn.2026-12.test:other TRANSPORT=rdma connect
    wait_until 30 path_of nvme2
    expect_nvme_fenced /dev/nvme2

    restart_server kill
    for controller in nvme0 nvme1 nvme2; do
        wait_until 60 kernel_said "$controller: Successfully reconnected"
    done
    expect_reservation /dev/nvme2 1 10
    expect_nvme_fenced /dev/nvme2
    nvme_write_block /dev/nvme0
    nvme_write_block /dev/nvme1
    nvme resv-release /dev/nvme1 --namespace-id=1 --crkey=10 --rtype=1
    nvme_write_block /dev/nvme2
}

for fabric in tcp siw rxe; do
    check "$fabric: multipath outlives a path, and takes it back" multipath_outlives_a_path $fabric
    check "$fabric: writes follow ANA changes" writes_follow_ana $fabric
    check "$fabric: the server is killed and restarted under a file system" \
        server_restarts_under_a_host $fabric kill
    check "$fabric: an NVMe host and an iSER host fence each other" \
        nvme_and_scsi_fence_each_other $fabric
done
check "siw: the server is stopped and restarted under a file system" \
    server_restarts_under_a_host siw stop
check "tcp: reservations cover a host's controllers, and outlive the server" \
    reservations_belong_to_hosts_and_persist tcp
check "rxe: a file system on a device outlives nvmet" host_outlives_nvmet rdma /dev/ram2
check "tcp: a file system on a file outlives nvmet" host_outlives_nvmet tcp "$SCRATCH/disk"
finish
