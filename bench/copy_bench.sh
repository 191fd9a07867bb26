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

# qemu-img flushes only if -t asks it to, and penstock copy always does. A virtual disk's speed
# depends on what was written just before, so each round starts with another contender.
contend() { # LABEL FROM TO [QEMU_ARGUMENT]
    local turn convert=(qemu-img convert -f raw -O raw "${@:4}")
    for turn in 0 1 2; do
        case $(((turn + first) % 3)) in
        0) measure "$1" "penstock copy" "$PENSTOCK" copy "$2" "$3" ;;
        1) measure "$1" qemu-img "${convert[@]}" "$2" "$3" ;;
        2) measure "$1" "qemu-img, flushing" "${convert[@]}" -t writeback "$2" "$3" ;;
        esac
        "$PENSTOCK" compare "$SCRATCH/image" "$3"
    done
}

round() {
    local ram file
    ram=$(server_url main iscsi 1) file=$(server_url main iscsi 2)
    contend "to iSCSI, on RAM" "$SCRATCH/image" "$ram" -n
    contend "to iSCSI, on a file" "$SCRATCH/image" "$file" -n
    contend "from iSCSI, into tmpfs" "$file" "$IN_RAM/back"
    contend "from iSCSI, into a file" "$file" "$SCRATCH/back"
    first=$((first + 1))
}

first=0
truncate -s 1G "$SCRATCH"/{image,disk}
for ((at = 0; at < 1024; at += 128)); do
    dd if=/dev/urandom of="$SCRATCH/image" bs=1M count=64 seek=$at conv=notrunc status=none
done
start_server main ram:1G "$SCRATCH/disk" --threads 1 --port "$(free_port)"
each_round round
BENCH_SECONDS="up to 2" report "Copying an image of 1 GiB that is half holes, over loopback TCP" qemu-img
