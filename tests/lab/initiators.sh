# shellcheck shell=bash
# Linux's own initiators, in the guest.

INITIATOR_NAME=iqn.2026-12.test:guest
# shellcheck disable=SC2034
RESERVATION_CONFLICT=24 # sg3_utils' exit status

start_iscsid() {
    [[ ! -e /run/iscsid.pid ]] || return 0
    modprobe -a ib_iser iscsi_tcp
    echo "InitiatorName=$INITIATOR_NAME" >/etc/iscsi/initiatorname.iscsi
    # Debian's file would call systemctl. An emulated guest on a busy machine needs patient pings.
    printf '%s\n' 'node.conn[0].timeo.noop_out_timeout = 30' \
        'node.session.initial_login_retry_max = 1' >/etc/iscsi/iscsid.conf
    iscsid
    wait_until 30 test -e /run/iscsid.pid
}

lost_login_count() {
    dmesg | grep -c 'Login/Text in progress' || true
}

# Linux hands a login reply to iscsiadm or iscsid before it frees the task for the next request, and
# drops that request if it comes first. A guest's processor can pause just there. So a run is
# repeated when the kernel has said that this happened, and for no other reason.
run_iscsiadm() { # ARGUMENT...
    local lost_count status
    while :; do
        lost_count=$(lost_login_count) status=0
        timeout 60 iscsiadm "$@" || status=$?
        ((status != 0 && $(lost_login_count) > lost_count)) || return "$status"
    done
}

# iscsi_login iser|tcp ADDRESS:PORT IQN [SETTING=VALUE...]: returns once the LUNs are scanned.
# A setting is any of open-iscsi's, such as iface.initiatorname or node.session.auth.username.
iscsi_login() {
    local interface=${1/tcp/default} setting changes=()
    local node=(-m node -p "$2" -T "$3" -I "$interface")
    start_iscsid
    iscsiadm "${node[@]}" -o new >/dev/null
    for setting in "${@:4}"; do changes+=(-n "${setting%%=*}" -v "${setting#*=}"); done
    ((${#changes[@]} == 0)) || iscsiadm "${node[@]}" -o update "${changes[@]}"
    run_iscsiadm "${node[@]}" --login >/dev/null
}

iscsi_logout() {
    compgen -G '/sys/class/iscsi_session/*' >/dev/null || return 0
    timeout 60 iscsiadm -m session --logout >/dev/null
}

# Linux goes on refusing a second login for a moment after the first has vanished from sysfs.
srp_login() { # RDMA_DEVICE ADDRESS:PORT GUID [,MORE=OPTIONS]
    local complaint port=/sys/class/infiniband_srp/srp-$1-1/add_target
    [[ -d /sys/module/ib_srp ]] || modprobe ib_srp
    for _ in {1..50}; do
        complaint=$({ echo "id_ext=$3,ioc_guid=$3,dest=$2${4:-}" >"$port"; } 2>&1) && return
        [[ $complaint == *'File exists' ]] || break
        sleep 0.1
    done
    echo "$complaint" >&2
    return 1
}

no_srp_hosts() {
    ! compgen -G '/sys/class/srp_host/*' >/dev/null
}

srp_logout() {
    local file
    for file in /sys/class/srp_remote_ports/*/delete; do
        [[ ! -e $file ]] || echo 1 >"$file"
    done
    wait_until 60 no_srp_hosts
}

# Prints the disks with that LUN, oldest session first. DRIVER is iscsi_iser, iscsi_tcp or ib_srp.
list_disks() { # LUN [DRIVER]
    local path number driver
    local -a found=()
    for path in /sys/class/scsi_disk/*:"$1"/device/block/*; do
        [[ -b /dev/${path##*/} ]] || continue
        number=${path#/sys/class/scsi_disk/} number=${number%%:*}
        read -r driver <"/sys/class/scsi_host/host$number/proc_name"
        [[ $driver != "${2:-$driver}" ]] || found[number]=/dev/${path##*/}
    done
    ((${#found[@]} == 0)) || printf '%s\n' "${found[@]}"
}

disk_ready() { # LUN INDEX DRIVER
    local disks
    mapfile -t disks < <(list_disks "$1" "$3")
    # The node appears a moment before it can be opened.
    ((${#disks[@]} >= $2)) && { : <"${disks[$2 - 1]}"; } 2>/dev/null && echo "${disks[$2 - 1]}"
}

# find_disk LUN [INDEX [DRIVER]]: waits for the INDEXth disk (from 1) with that LUN, and prints it.
find_disk() {
    wait_until 30 disk_ready "$1" "${2:-1}" "${3:-}"
}

# Leaves no unit attention waiting.
settle() { # DISK
    wait_until 10 sg_turs "$1" &>/dev/null
}

write_block() { # DISK
    settle "$1"
    sg_raw -s 512 -i /dev/zero "$1" 2a 0 0 0 0 0 0 0 1 0
}

read_block() { # DISK
    sg_raw -r 512 -o /dev/null "$1" 28 0 0 0 0 0 0 0 1 0
}

reserve_out() { # DISK ARGUMENT...
    settle "$1"
    sg_persist --no-inquiry --out "${@:2}" "$1"
}

nfs_mount() { # ADDRESS:/PATH VERSION DIRECTORY [,MORE=OPTIONS]
    [[ -d /sys/module/rpcrdma ]] || modprobe rpcrdma
    mkdir -p "$3"
    timeout 60 mount -t nfs -o "vers=$2,proto=rdma,port=20049,nolock${4:-}" "$1" "$3"
}

# Tests mount their file systems under /mnt.
unmount_all() {
    local point points=()
    while read -r _ point _; do
        [[ $point != /mnt* ]] || points=("$point" "${points[@]}")
    done </proc/mounts
    ((${#points[@]} == 0)) || timeout 30 umount "${points[@]}" || umount -fl "${points[@]}"
}

detach_everything() {
    unmount_all
    stop_multipath
    iscsi_logout
    srp_logout
    nvme_disconnect_all
    rm -rf /etc/iscsi/{nodes,send_targets}
}

# start_multipath [SETTING...]: runs udev and multipathd, which gather the disks that are there.
# Each setting is a line for the "overrides" section of multipath.conf, which beats the built-in
# table of devices.
start_multipath() {
    modprobe -a dm_multipath dm_service_time dm_round_robin scsi_dh_alua
    printf '%s\n' 'defaults {' 'find_multipaths no' 'polling_interval 1' '}' \
        'overrides {' "$@" '}' >/etc/multipath.conf
    start_process udevd env SYSTEMD_LOG_LEVEL=crit /lib/systemd/systemd-udevd
    wait_until 30 test -S /run/udev/control
    udevadm trigger --settle --action=add --subsystem-match=block --sysname-match='sd*'
    start_process multipathd multipathd -d
}

multipath_ready() { # PATH_COUNT
    local path members
    for path in /sys/block/dm-*; do
        members=("$path"/slaves/sd*)
        if [[ -e ${members[0]} ]] && ((${#members[@]} == $1)); then
            echo "/dev/${path##*/}"
            return 0
        fi
    done
    return 1
}

# Waits for a multipath device with that many paths, and prints it.
find_multipath_disk() { # PATH_COUNT
    wait_until 40 multipath_ready "$1"
}

stop_multipath() {
    [[ -f $SCRATCH/udevd.pid ]] || return 0
    [[ ! -f $SCRATCH/multipathd.pid ]] || end_process multipathd >/dev/null
    dmsetup remove_all --force
    end_process udevd >/dev/null
    rm -rf /run/udev /etc/multipath/{wwids,bindings}
}
