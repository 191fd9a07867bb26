#!/usr/bin/env bash
# EXTENDED COPY and token copy between two files, beside cp. Each time includes starting the program
# and making the copy durable, and ours includes a login.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null; then
    echo "Copies inside the server were not measured: that needs root, to mount."
    exit
fi
enter_private_network "$@"

NAME=iqn.2026-12.test:penstock
PORT=$(free_port)
FS=$SCRATCH/fs
BYTES=$((256 << 20))

# The server opens an empty destination each time. It would not share with one that had no holes.
measure() { # CONTENDER COMMAND...
    local start_us free_bytes
    truncate -s $BYTES "$FS/to"
    start_server penstock "$FS/from" "$FS/to" --threads 1 --port "$PORT" --name $NAME
    sync -f "$FS"
    free_bytes=$(($(stat -f -c '%f * %S' "$FS")))
    start_us=${EPOCHREALTIME/./}
    on_client_core "${@:2}"
    record "Time, microseconds" "$1" $((${EPOCHREALTIME/./} - start_us))
    sync -f "$FS"
    free_bytes=$((free_bytes - $(stat -f -c '%f * %S' "$FS")))
    record "Space taken, KiB" "$1" $((free_bytes > 0 ? free_bytes >> 10 : 0))
    stop_server penstock
    cmp "$FS/from" "$FS/to"
    truncate -s 0 "$FS/to"
}

round() {
    local offload=$BUILD/bench/offload range=("127.0.0.1:$PORT" "$NAME" 0 0 1 0 "$BYTES")
    measure "EXTENDED COPY" "$offload" extended "${range[@]}"
    measure "token copy" "$offload" token "${range[@]}"
    # shellcheck disable=SC2016 # For the inner shell.
    measure "cp --reflink" sh -c 'cp --reflink=always "$0" "$1" && exec sync -d "$1"' "$FS"/{from,to}
}

ninja -C "$BUILD" --quiet bench/offload >&2
trap 'status=$?; stop_all_servers; remove_file_system "$FS"; (exit $status); clean_up' EXIT
for kind in xfs btrfs; do
    make_file_system $kind "$FS" 2G
    head -c $BYTES /dev/urandom >"$FS/from"
    each_round round
    BENCH_SECONDS="under 1" report "A copy of 256 MiB between two files on $kind, on a loop device" \
        "cp --reflink"
    remove_file_system "$FS"
done
