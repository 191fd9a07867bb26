# shellcheck shell=bash
# Hosts that write steadily while the server restarts, for restart_test.sh and bench/restart_guest.sh.
. "$ROOT/tests/lab/nfs_lib.sh"

TARGET=iqn.2026-12.test:restart
SUBSYSTEM=nqn.2026-12.test:restart
GUID=0002c90300a1b2c3
WRITER=${WRITER:-$BUILD/tests/interop/steady_writer}

# Each block protocol writes to a disk of its own: one NVMe transport at a time, and three for SCSI.
serve_every_protocol() {
    at_server truncate -s 8M "$SCRATCH"/{0..3}.img
    serve_export main "$SCRATCH"/{0..3}.img --name "$TARGET" --nqn "$SUBSYSTEM" --nvme-port 4420 \
        --srp-port 5555 --srp-guid "$GUID"
}

# attach PROTOCOL DELAY_SECONDS: prints a file to write. The delay is what the host would wait before
# it reconnects.
attach() {
    local wait=node.session.iscsi.DefaultTime2Wait=$2 version=${1#nfs}
    version=${version%-*}
    case $1 in
    iscsi) iscsi_login tcp "$ADDRESS:3260" "$TARGET" "$wait" && find_disk 0 1 iscsi_tcp ;;
    iser) iscsi_login iser "$ADDRESS:3260" "$TARGET" "$wait" && find_disk 1 1 iscsi_iser ;;
    srp)
        modprobe ib_srp
        echo "$2" >/sys/module/ib_srp/parameters/reconnect_delay
        srp_login "$RDMA_DEVICE" "$ADDRESS:5555" "$GUID" && find_disk 2 1 ib_srp
        ;;
    nvme-*)
        nvme_connect "${1#nvme-}" "$ADDRESS:4420" "$SUBSYSTEM" --reconnect-delay="$2" >/dev/null &&
            find_namespace 4
        ;;
    nfs*-rdma) mount_export "$version" "/mnt/$1" && echo "/mnt/$1/$1" ;;
    nfs*-tcp)
        [[ $version != 3 ]] || version+=,mountport=2049,mountproto=tcp
        mount --mkdir -t nfs -o "vers=$version,proto=tcp,port=2049,nolock" "$ADDRESS:$EXPORT" "/mnt/$1" &&
            echo "/mnt/$1/$1"
        ;;
    esac
}

start_writer() { # PROTOCOL FILE
    rm -f "$SCRATCH/$1.enough"
    start_process "$1" "$WRITER" "$2" "$SCRATCH/$1.enough"
    wait_until 60 grep -q busy "$SCRATCH/$1.out"
}

has_more_lines() { # FILE COUNT
    (($(wc -l <"$1") > $2))
}

# Waits until the writer has written some more, and prints its longest wait since the last call.
longest_wait_ms() { # PROTOCOL
    local count
    count=$(wc -l <"$SCRATCH/$1.out")
    kill -s USR1 "$(process_id "$1")"
    wait_until 50 has_more_lines "$SCRATCH/$1.out" "$count" ||
        fail "$1 has not come back: $(<"$SCRATCH/$1.log")" || return
    tail -n 1 "$SCRATCH/$1.out"
}

stop_writer() { # PROTOCOL
    touch "$SCRATCH/$1.enough"
    wait_until 60 process_ended "$1"
    [[ $(end_process "$1") == 0 ]] || fail "$1: $(<"$SCRATCH/$1.log")"
}
