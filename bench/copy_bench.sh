#!/usr/bin/env bash
# penstock copy beside qemu-img convert: a half-empty 1 GiB image, to and from iSCSI.
. "$(dirname "$0")/lib.sh"

# Nothing that the run before has left unwritten is charged to this one.
measure() { # LABEL CONTENDER COMMAND...
    local start
    rm -f "$SCRATCH/back"
    sync -f "$SCRATCH"
    start=$EPOCHREALTIME
    on_client_core "${@:3}" 2>"$SCRATCH/copy.log"
    record "$1, MiB/s" "$2" "$(jq -n "1024 / ($EPOCHREALTIME - $start)")"
}

# qemu-img flushes only if -t asks it to. penstock copy always does.
both_ways() { # LABEL URL
    local convert=(qemu-img convert -f raw -O raw) image=$SCRATCH/image back=$SCRATCH/back
    measure "to $1" "penstock copy" "$PENSTOCK" copy "$image" "$2"
    measure "to $1" qemu-img "${convert[@]}" -n "$image" "$2"
    measure "to $1" "qemu-img, flushing" "${convert[@]}" -n -t writeback "$image" "$2"
    measure "from $1" "penstock copy" "$PENSTOCK" copy "$2" "$back"
    cmp "$image" "$back"
    measure "from $1" qemu-img "${convert[@]}" "$2" "$back"
    measure "from $1" "qemu-img, flushing" "${convert[@]}" -t writeback "$2" "$back"
}

round() {
    both_ways "a RAM disk" "$(server_url main iscsi 1)"
    both_ways "a file's disk" "$(server_url main iscsi 2)"
}

truncate -s 1G "$SCRATCH"/{image,disk}
for ((at = 0; at < 1024; at += 128)); do
    dd if=/dev/urandom of="$SCRATCH/image" bs=1M count=64 seek=$at conv=notrunc status=none
done
start_server main ram:1G "$SCRATCH/disk" --threads 1 --port "$(free_port)"
each_round round
BENCH_SECONDS=- report "Copying an image of 1 GiB that is half holes, over loopback TCP" qemu-img
