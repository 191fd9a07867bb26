#!/usr/bin/env bash
# The resource agent moves a store and an address between two machines, under Linux's iSER, NVMe and
# NFS hosts. The machines differ in name, boot id, own address and the store's device numbers.
# timeout: 600
# routine: ^rdma: a clean move
. "$ROOT/tests/lab/nvme_cases.sh"
. "$ROOT/tests/lab/nfs_machines.sh"

TARGET=iqn.2026-12.test:penstock
SERVICE=198.18.9.1
STORE=/srv/store
NETWORK_OF+=([one]=198.18.3 [two]=198.18.4)
declare -A OWN_ADDRESS_OF=([one]=198.18.9.11 [two]=198.18.9.12)
declare -A FILE_SYSTEM_OF=([one]=/dev/loop0 [two]=/dev/loop1) SHELF_OF=([one]=/dev/loop2 [two]=/dev/loop3)

# ---- The cluster ----

make_cluster() {
    local node
    modprobe -a bridge loop xfs
    prepare_machines
    printf '%s\n' '127.0.0.1 localhost' "$SERVICE server" '198.18.9.2 client' >/etc/hosts
    mkdir -p $STORE
    truncate -s 320M /run/store.img
    truncate -s 16M /run/shelf.img
    printf '%s\n' 'link add switch mtu 9000 type bridge' 'address add 198.18.9.2/24 dev switch' \
        'link set switch address 02:00:00:00:09:02 up' | ip -batch -
    for node in one two; do
        make_machine $node
        ip link set $node master switch
        losetup "${FILE_SYSTEM_OF[$node]}" /run/store.img
        losetup "${SHELF_OF[$node]}" /run/shelf.img
        on_machine $node bash -e <<END
ip address add ${OWN_ADDRESS_OF[$node]}/24 dev lan
ln -s ${SHELF_OF[$node]} /run/shelf
echo $(</proc/sys/kernel/random/uuid) >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
rpcbind
rpc.statd --no-notify
END
    done
    rdma link add siw-switch type siw netdev switch
    rpcbind
    rpc.statd --no-notify
}

make_store() {
    mkfs.xfs -qf "${FILE_SYSTEM_OF[one]}"
    on_machine one bash -e <<END
mount ${FILE_SYSTEM_OF[one]} $STORE
mkdir $STORE/{state,share}
cat >$STORE/penstock.yaml <<YAML
version: 1
disks:
  - {name: file, path: file.img, size: 16M, create: true}
  - {name: shelf, path: /run/shelf}
  - {name: quiet, path: quiet.img, size: 1M, create: true}
targets:
  - name: $TARGET
    portals: [{listen: "$SERVICE:3260"}, {listen: "$SERVICE:5555", protocols: [srp]}]
    luns: [{lun: 0, disk: file}, {lun: 1, disk: shelf}, {lun: 2, disk: quiet}]
    initiators: [{name: "*"}]
subsystems:
  - name: $SUBSYSTEM
    portals: [{listen: "$SERVICE:4420"}]
    namespaces: [{nsid: 1, disk: shelf}, {nsid: 2, disk: file}]
    hosts: [{name: "*"}]
exports:
  - path: $STORE/share
    listen: [$SERVICE]
    clients: [{from: 198.18.9.0/24, root_squash: false, secure: false}]
YAML
umount $STORE
END
}

agent() { # NODE ACTION
    on_machine "$1" env OCF_RESOURCE_INSTANCE=main OCF_RESKEY_binary="$PENSTOCK" \
        OCF_RESKEY_config=$STORE/penstock.yaml OCF_RESKEY_state=$STORE/state \
        OCF_RESKEY_log="$SCRATCH/$1.log" OCF_RESKEY_options='--rdma builtin' \
        "$ROOT/packaging/ocf/penstock" "$2"
}

ask_server() { # COMMAND ARGUMENT...
    on_machine "$ACTIVE" "$PENSTOCK" "$@" --state "$STORE/state"
}

# What Pacemaker does with the recipe's group. The flush stands for IPaddr2's gratuitous ARP.
start_on() { # NODE
    ACTIVE=$1
    : >"$SCRATCH/$1.log"
    on_machine "$1" sh -ec "mount ${FILE_SYSTEM_OF[$1]} $STORE; ip address add $SERVICE/24 dev lan"
    ip neighbour flush dev switch
    agent "$1" start
}

# The unmount is tried only once, because the agent's stop must have released the store.
stop_on() { # NODE
    agent "$1" stop
    on_machine "$1" sh -ec "ip address del $SERVICE/24 dev lan; umount $STORE"
    expect_no_sanitiser_report "$1"
}

# The shutdown drops all that the file system had not yet written, as a loss of power does.
crash() { # NODE
    local pid
    read -r pid _ < <(on_machine "$1" cat /run/resource-agents/penstock-main.pid)
    kill -s STOP "$pid" # Closing its files could start their write-back.
    on_machine "$1" xfs_io -x -c shutdown "$STORE"
    kill -s KILL "$pid"
    expect_status 1 agent "$1" monitor
}

# The write has a disk of its own, where no load's flush can rescue it.
move() { # clean|kill|silence NODE
    local old=$ACTIVE
    settle "$QUIET_LUN"
    sg_sync "$QUIET_LUN" # By default, the session may now use the write cache.
    head -c 1M /dev/urandom >"$SCRATCH/unflushed"
    dd if="$SCRATCH/unflushed" of="$QUIET_LUN" bs=1M oflag=direct status=none
    [[ $1 != silence ]] || ip link set "$old" nomaster
    [[ $1 == clean ]] || crash "$old"
    stop_on "$old"
    start_on "$2"
    ip link set "$old" master switch
    expect_status 7 agent "$old" monitor
}

tear_down() {
    local node name
    : >"$SCRATCH/enough"
    for name in holder3 holder4 load{0..3}; do
        [[ ! -f $SCRATCH/$name.pid ]] || end_process "$name" KILL >/dev/null
    done
    detach_everything
    for node in one two; do
        ! on_machine $node grep -q $STORE /proc/mounts || stop_on $node || return
    done
}

# ---- The hosts ----

# Each protocol's host reserves the disk that it writes, and does not ask for that to persist.
attach_hosts() { # TRANSPORT
    local version
    iscsi_login iser "$SERVICE:3260" "$TARGET"
    nvme_connect "$1" "$SERVICE:4420" "$SUBSYSTEM" >/dev/null
    LUN=$(find_disk 0) FENCED_LUN=$(find_disk 1) QUIET_LUN=$(find_disk 2)
    NAMESPACE=$(find_namespace 1) FENCED_NAMESPACE=$(find_namespace 2)
    reserve_out "$LUN" --register --param-sark=0xa
    reserve_out "$LUN" --reserve --param-rk=0xa --prout-type=1
    nvme resv-register "$NAMESPACE" --nrkey=11
    nvme resv-acquire "$NAMESPACE" --crkey=11 --rtype=1
    for version in 3 4.2; do
        timeout 60 mount -t nfs --mkdir -o "vers=$version,proto=$1" "server:$STORE/share" "/mnt/${version%.*}"
    done
}

# A holder appends a line through its locked descriptor whenever it is told to.
hold_lock() { # VERSION
    exec 9>>"/mnt/$1/locked$1" 8<>"$SCRATCH/orders$1"
    flock 9
    while read -ru 8; do
        echo "$REPLY" >&9 && sync /dev/fd/9 && echo "$REPLY" || return
    done
}

start_work() {
    local version index targets=("$LUN" "$NAMESPACE" /mnt/3/load3 /mnt/4/load4)
    for version in 3 4; do
        mkfifo "$SCRATCH/orders$version"
        start_process "holder$version" hold_lock "$version"
    done
    for index in "${!targets[@]}"; do
        # At full speed, the four would leave the guest no time for anything else.
        start_process "load$index" verify_until_told "${targets[index]}" 2m --rate=,256k
    done
    wait_until 60 test -e /mnt/3/locked3 -a -e /mnt/4/locked4
    MOVE_COUNT=0 LOCKED_INODES=$(stat --format=%i /mnt/3/locked3 /mnt/4/locked4 | sort -n)
    expect_work_goes_on
}

# Prints a count of bytes for each of the four loads.
written_bytes() {
    echo $(($(sectors_written "$LUN") * 512)) $(($(sectors_written "$NAMESPACE") * 512)) \
        "$(awk '$1 == "device" { ours = $5 ~ "^/mnt/" } ours && $1 == "bytes:" { printf "%s ", $7 }' \
            /proc/self/mountstats)"
}

all_have_written_more() { # EARLIER_COUNTS
    local earlier now index
    read -ra earlier <<<"$1"
    read -ra now <<<"$(written_bytes)"
    for index in {0..3}; do
        ((now[index] >= earlier[index] + (512 << 10))) || return
    done
}

has_both_locks() {
    [[ $(ask_server locks --json | jq -r '[.locks[].inode] | sort | .[]') == "$LOCKED_INODES" ]]
}

expect_work_goes_on() {
    local version
    POLL_SECONDS=1 wait_until 200 all_have_written_more "$(written_bytes)"
    for version in 3 4; do
        echo "after move $MOVE_COUNT" 1<>"$SCRATCH/orders$version"
        wait_until 60 grep -qx "after move $MOVE_COUNT" "$SCRATCH/holder$version.out"
    done
    wait_until 60 has_both_locks
    expect_no_match "$(ask_server locks --json | jq -r '.locks[].file')" '^/$'
}

# The devices are asked again, since sysfs only remembers.
what_hosts_know() {
    local disk
    for disk in "$LUN" "$FENCED_LUN"; do
        settle "$disk"
        sg_vpd --page=di "$disk"
        sg_vpd --page=sn "$disk"
        sg_persist --no-inquiry --read-full-status "$disk" | grep -v generation
    done
    nvme ns-descs "$NAMESPACE"
    nvme id-ctrl "$NAMESPACE" | grep -E '^(sn|mn|subnqn) '
    grep -o 'id_ext=.*' "$SCRATCH/$ACTIVE.log"
    stat --cached=never --format='%n %d %i' /mnt/3/locked3 /mnt/4/locked4
}

expect_fenced() {
    expect_status "$RESERVATION_CONFLICT" write_block "$FENCED_LUN"
    expect_nvme_status 'Reservation Conflict' write "$FENCED_NAMESPACE" --data-size=512 --data=/dev/zero
}

expect_move_unnoticed() { # clean|kill|silence NODE
    move "$@"
    MOVE_COUNT=$((MOVE_COUNT + 1))
    expect_work_goes_on
    diff <(echo "$KNOWN") <(what_hosts_know)
    expect_fenced
    read_direct "$QUIET_LUN" 1 | cmp - "$SCRATCH/unflushed"
    agent "$ACTIVE" monitor
}

# Each version tries the lock that the other holds. New locks wait for the grace period.
expect_locks_conflict() { # WITHIN_SECONDS
    expect_status 9 timeout "$1" flock --nonblock --conflict-exit-code 9 /mnt/4/locked3 true
    expect_status 9 timeout "$1" flock --nonblock --conflict-exit-code 9 /mnt/3/locked4 true
    timeout "$1" flock /mnt/4/free true
}

finish_work() {
    local index
    : >"$SCRATCH/enough"
    for index in {0..3}; do
        wait_until 120 process_ended "load$index"
        expect_equal "load$index: $(end_process "load$index")" "load$index: 0"
    done
    expect_no_kernel_message \
        'error, dev (sd|nvme)|lost [0-9]+ locks|lockd:.*(reclaim|grace)|identifiers changed|fileid changed'
    expect_no_match "$(cat "$SCRATCH"/{one,two}.log)" 'lost (a|any) lock|offline'
}

begin() { # TRANSPORT
    make_store
    start_on one
    attach_hosts "$1"
    start_work
    KNOWN=$(what_hosts_know)
    expect_match "$KNOWN" 'Key=0xa$'
}

there_and_back() { # TRANSPORT
    begin "$1"
    expect_move_unnoticed clean two
    expect_locks_conflict 60 # less than a whole grace period
    expect_move_unnoticed kill one
    finish_work
}

# At boot, sm-notify tells clients to reclaim once more, in the name of the service address.
boot_statd() { # NODE
    # shellcheck disable=SC2016
    expect_match "$(on_machine "$1" sh -ec 'kill "$(cat /run/rpc.statd.pid)"
        while [ -s /run/rpc.statd.pid ]; do sleep 0.1; done
        sm-notify -f -d 2>&1 && rpc.statd --no-notify >/dev/null 2>&1')" 'notified successfully'
}

a_node_vanishes_and_boots() { # TRANSPORT
    begin "$1"
    expect_move_unnoticed silence two
    expect_locks_conflict 150
    boot_statd one
    MOVE_COUNT=rebooted
    expect_work_goes_on
    expect_locks_conflict 60
    finish_work
}

make_cluster
for transport in rdma tcp; do
    check "$transport: a clean move, and a move back after kill -9" there_and_back $transport
    check "$transport: a node vanishes without a word, and boots again" a_node_vanishes_and_boots $transport
done
finish
