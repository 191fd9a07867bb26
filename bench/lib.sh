# shellcheck shell=bash disable=SC2034
# Every benchmark that runs on this machine sources this first. It stops at the first error.
ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
BUILD=${BUILD:-$ROOT/build}
. "$ROOT/tests/interop/lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/bench/figures.sh"
set -e -o pipefail
shopt -s inherit_errexit

YARDSTICK=$BUILD/bench/yardstick
SERVER_WRAPPER="taskset -c ${BENCH_SERVER_CORE:-0}"
PEER_WRAPPER=$SERVER_WRAPPER

# Runs a load generator on a core that the servers do not use.
on_client_core() { # COMMAND...
    taskset -c "${BENCH_CLIENT_CORE:-1}" "$@"
}

# Unwritten memory is one shared page of zeroes, which would flatter any read.
fill_disk() { # ISCSI_URL
    qemu-io -f raw -c 'write -q -P 1 0 256M' "$1"
}

# Serves 256 MiB of RAM as LUN 1 of $TGT_NAME. tgt keeps the file open, so its name can go.
start_tgt_on_ram() { # NAME PORT
    local file
    file=$(mktemp -p /dev/shm)
    truncate -s 256M "$file"
    start_tgt "$1" "$2" "$file"
    rm "$file"
    fill_disk "iscsi://127.0.0.1:$2/$TGT_NAME/1"
}

# measure_load LABEL CONTENDER SERVER PORT TARGET LUN MODE BYTES DEPTH: records the yardstick's
# throughput and what it cost the server. $YARDSTICK_COMMAND may replace "load".
measure_load() {
    local result iops mib_per_s cpu_us
    result=$(on_client_core "$YARDSTICK" "${YARDSTICK_COMMAND:-load}" "${@:4}" "$BENCH_SECONDS" \
        "$(process_id "$3")")
    read -r iops _ mib_per_s _ cpu_us _ <<<"$result"
    if (($8 > 4096)); then
        record "$1, MiB/s" "$2" "$mib_per_s"
    else
        record "$1, IOPS" "$2" "$iops"
    fi
    record "$1, server CPU microseconds per I/O" "$2" "$cpu_us"
}

# measure_with_client LABEL FIELD PATTERN SIZE DEPTH CONTENDER...: records that field of what
# `penstock bench` reports for each contender's entry in the caller's array url.
# shellcheck disable=SC2154
measure_with_client() {
    local contender
    for contender in "${@:6}"; do
        record "$1" "$contender" "$(on_client_core "$PENSTOCK" bench "${url[$contender]}" --json \
            --rw "$3" --bs "$4" --depth "$5" --seconds "$BENCH_SECONDS" 2>"$SCRATCH/bench.log" | jq ".$2")"
    done
}
