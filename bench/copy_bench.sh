#!/usr/bin/env bash
# penstock copy beside qemu-img convert: a half-empty 1 GiB image, to and from iSCSI.
. "$(dirname "$0")/lib.sh"

IN_RAM=$(mktemp -d -p /dev/shm)
trap 'status=$?; rm -r "$IN_RAM"; (exit $status); clean_up' EXIT

# Nothing that the run before has left unwritten is charged to this one.
measure() { # LABEL CONTENDER COMMAND...
    local start
    rm -f "$SCRATCH/back" "$IN_RAM/back"
    sync -f "$SCRATCH"
    start=$EPOCHREALTIME
    on_client_core "${@:3}" 2>"$SCRATCH/copy.log"
    record "$1, MiB/s" "$2" "$(jq -n "1024 / ($EPOCHREALTIME - $start)")"
}

# qemu-img flushes only if -t asks it to. penstock copy always does.
contend() { # LABEL FROM TO [QEMU_ARGUMENT]
    measure "$1" "penstock copy" "$PENSTOCK" copy "$2" "$3"
    "$PENSTOCK" compare "$SCRATCH/image" "$3"
    measure "$1" qemu-img qemu-img convert -f raw -O raw "${@:4}" "$2" "$3"
    measure "$1" "qemu-img, flushing" qemu-img convert -f raw -O raw -t writeback "${@:4}" "$2" "$3"
}

round() {
    local ram file
    ram=$(server_url main iscsi 1) file=$(server_url main iscsi 2)
    contend "to iSCSI, on RAM" "$SCRATCH/image" "$ram" -n
    contend "to iSCSI, on a file" "$SCRATCH/image" "$file" -n
    contend "from iSCSI, into tmpfs" "$file" "$IN_RAM/back"
    contend "from iSCSI, into a file" "$file" "$SCRATCH/back"
}

truncate -s 1G "$SCRATCH"/{image,disk}
for ((at = 0; at < 1024; at += 128)); do
    dd if=/dev/urandom of="$SCRATCH/image" bs=1M count=64 seek=$at conv=notrunc status=none
done
start_server main ram:1G "$SCRATCH/disk" --threads 1 --port "$(free_port)"
each_round round
BENCH_SECONDS="up to 2" report "Copying an image of 1 GiB that is half holes, over loopback TCP" qemu-img
