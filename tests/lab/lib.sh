# shellcheck shell=bash
# Every lab script sources this first. It runs in the guest; docs/internals/lab.md describes it.
set -u

CASE_LOG=$SHARED/case
POLL_SECONDS=0.1
. "$ROOT/tests/lab/addresses.sh"
. "$ROOT/tests/support/cases.sh"
. "$ROOT/tests/support/servers.sh"
. "$ROOT/tests/lab/initiators.sh"
. "$ROOT/tests/lab/targets.sh"
. "$ROOT/tests/lab/nvme_lib.sh"

# host COMMAND...: runs a program or a shell function outside the guest, and passes on its text
# and its status. Functions travel with the call; of the variables, only the lab's own do.
host() {
    local socket output errors status
    exec {socket}<>"/dev/tcp/$HOST/$AGENT_PORT" || return
    printf '%s\nSERVER_WRAPPER=%q\n%s\0' "$(declare -f)" "${SERVER_WRAPPER:-}" "${*@Q}" \
        >"$SCRATCH/call.$BASHPID"
    cat "$SCRATCH/call.$BASHPID" >&"$socket"
    IFS= read -rd '' -u "$socket" output
    IFS= read -rd '' -u "$socket" errors
    read -rd '' -u "$socket" status
    exec {socket}>&-
    printf %s "$output"
    printf %s "$errors" >&2
    return "${status:-255}"
}

# use_fabric siw|siw-inside|rxe: chooses where the server runs. Sets ADDRESS and RDMA_DEVICE (the
# server's address, and the guest's device that reaches it), ADDRESS2 and RDMA_DEVICE2 (the same
# for a second path) and PROVIDER (the value for --rdma).
# shellcheck disable=SC2034
use_fabric() {
    FABRIC=$1 RDMA_DEVICE=${1%-inside}0 RDMA_DEVICE2=${1%-inside}1
    case $1 in
    siw) ADDRESS=$HOST ADDRESS2=$HOST2 PROVIDER=builtin ;;
    siw-inside) ADDRESS=$GUEST ADDRESS2=$GUEST2 PROVIDER=builtin ;;
    rxe) ADDRESS=$ROCE ADDRESS2=$ROCE2 PROVIDER=verbs ;;
    *) fail "no such fabric: $1" ;;
    esac
}

at_server() { # COMMAND...
    if [[ $FABRIC == siw ]]; then host "$@"; else "$@"; fi
}

# serve NAME ARGUMENT...: starts a server on the chosen fabric, open to everyone in the lab.
serve() {
    at_server start_server "$1" --listen "$ADDRESS" --allow all --rdma "$PROVIDER" "${@:2}"
}

# serve_config [SERVE_ARGUMENT...]: the configuration comes from standard input.
serve_config() {
    cat >"$SHARED/config.yaml"
    at_server start_server main --config "$SHARED/config.yaml" --rdma "$PROVIDER" "$@"
}

# change_config SED_SCRIPT [APPLY_OPTION...]: edits and applies what serve_config was given.
change_config() {
    sed -E "$1" "$SHARED/config.yaml" >"$SCRATCH/changed.yaml"
    cp "$SCRATCH/changed.yaml" "$SHARED/config.yaml"
    control apply "$SHARED/config.yaml" "${@:2}"
}

set_port_groups() { # STATE_OF_1 STATE_OF_2
    change_config "s/port_groups: .*/port_groups: [{id: 1, state: $1}, {id: 2, state: $2}]/"
}

control() { # COMMAND ARGUMENT...
    at_server "$PENSTOCK" "$@" --state "$SCRATCH/main.state"
}

expect_no_kernel_message() { # EXTENDED_REGEX
    expect_no_match "$(dmesg)" "$1"
}

kernel_said() { # EXTENDED_REGEX
    [[ $(dmesg) =~ $1 ]]
}

# A script may redefine this to undo what its cases set up. It runs while the servers are up.
tear_down() {
    :
}

# Every case starts with no mount, session, server or scratch file, and an empty kernel log.
after_case() { # STATUS
    local status=$1 messages
    tear_down || status=1
    detach_everything || status=1
    stop_peer_targets || status=1
    stop_all_servers || status=1
    host stop_all_servers || status=1
    messages=$(dmesg --read-clear)
    echo "$messages" >>"$SHARED/dmesg"
    expect_no_match "$messages" 'WARNING:|BUG|Oops|Call Trace|blocked for more than' || status=1
    if ((status != 0)) || [[ -n $CASE_OUTPUT ]]; then
        tail -n 30 <<<"$messages"
        show_logs
        host show_logs
    fi
    empty_scratch
    host empty_scratch
    return "$status"
}

empty_scratch() {
    rm -rf "${SCRATCH:?}"/*
}

# run_fio ARGUMENT...: fails on any I/O or verification error, and only then shows what fio said.
run_fio() {
    local report
    report=$(fio --verify_state_save=0 --verify_fatal=1 --eta=never "$@" 2>&1) || fail "$(grep -iE -m 20 "err|fail|bad|verify|fio:" <<<"$report")"
}

# largest_logged NAME KEY: the largest N of every KEY=N on the server's lines about closed
# connections.
largest_logged() {
    at_server server_log "$1" | awk -v key="$2" '
        /closed/ && match($0, "[ (]" key "=[0-9]+") {
            value = substr($0, RSTART + length(key) + 2) + 0
            if (!seen++ || value > largest) largest = value
        }
        END { if (seen) print largest; else exit 1 }'
}

# stop_after_clean_run NAME LOGINS: logs out and stops the server, then checks that neither end
# saw an abort, a reconnection, an I/O error or a violation of the strict device's limits.
stop_after_clean_run() {
    local log
    expect_no_kernel_message \
        'detected conn error|ping timeout|recovery timed out|I/O error|[Aa]bort|timing out|iser:'
    detach_everything
    at_server stop_server "$1"
    log=$(at_server server_log "$1")
    expect_no_match "$log" 'violation|aborts=[1-9]'
    expect_equal "$(grep -c 'logged in' <<<"$log") logins" "$2 logins"
}

# For a DISK that is served from /dev/ram0. Immediate data follows a 76-byte header, and brd
# corrupts what reaches it unaligned.
expect_small_writes_reach_brd() { # DISK
    local job=(--name=small --rw=randwrite --bsrange=512-16k --size=8m --direct=1
        --ioengine=libaio --iodepth=32 --verify=xxhash --verify_interval=512 --randseed=5)
    dd if=/dev/zero of=/dev/ram0 bs=1M count=8 oflag=direct status=none
    run_fio "${job[@]}" --filename="$1" --do_verify=0
    run_fio "${job[@]}" --filename=/dev/ram0 --verify_only
    cmp <(read_direct "$1" 8) <(read_direct /dev/ram0 8)
}

exercise_file_system() { # DISK
    local tree=/usr/include/linux
    mkfs.ext4 -q "$1"
    mount --mkdir "$1" /mnt/disk
    cp -a "$tree" /mnt/disk/tree
    umount /mnt/disk
    blockdev --flushbufs "$1"
    mount "$1" /mnt/disk
    diff -r "$tree" /mnt/disk/tree
    umount /mnt/disk
    e2fsck -fn "$1"
}

allocated_mib() { # FILE
    at_server du -m "$1" | cut -f1
}

read_direct() { # DISK MIB
    timeout 100 dd if="$1" bs=1M count="$2" iflag=direct status=none
}

# Fills the start of the disk with random bytes, and keeps them in $SCRATCH/content.
write_random() { # DISK MIB
    head -c "$2M" /dev/urandom >"$SCRATCH/content"
    dd if="$SCRATCH/content" of="$1" bs=1M oflag=direct conv=fsync status=none
}

expect_content() { # DISK MIB
    read_direct "$1" "$2" | cmp - "$SCRATCH/content"
}

sectors_written() { # DISK
    local fields
    read -ra fields <"/sys/block/${1##*/}/stat"
    echo "${fields[6]}"
}

has_written() { # DISK SECTORS
    (($(sectors_written "$1") >= $2))
}

# What multipath and hypervisors know a disk by.
disk_identity() { # DISK
    cat "/sys/block/${1##*/}/device/"{wwid,vendor,model,rev} "/sys/block/${1##*/}/size"
    sg_vpd --page=sn "$1"
}

# The second path loses its link and its connections, with no goodbye from either end.
cut_second_path() {
    : >"$SCRATCH/cut"
    if [[ $FABRIC == rxe ]]; then
        ip address flush dev roce1
    else
        ip link set eth1 down
        ss --kill --tcp dst "$HOST2" >/dev/null
    fi
}

mend_second_path() {
    [[ -e $SCRATCH/cut ]] || return 0
    ip link set eth1 up
    ip address replace "$ROCE2/25" dev roce1
    rm "$SCRATCH/cut"
}

# Runs until $SCRATCH/enough exists.
# Each pass has a pattern of its own, so that a lost write cannot hide behind an earlier one.
verify_until_told() { # DISK SIZE [FIO_OPTION...]
    local pass=0
    until [[ -e $SCRATCH/enough ]]; do
        run_fio --name=load --filename="$1" --direct=1 --ioengine=libaio --iodepth=16 \
            --rw=randwrite --bs=64k --size="$2" --verify=pattern \
            --verify_pattern="\"pass$((++pass))\"%o" "${@:3}" || return
    done
}
