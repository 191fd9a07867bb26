#!/usr/bin/env bash
# How long Linux's hosts pause when the server restarts, in one boot of the lab.
root=$(realpath "$(dirname "$0")/..")
export BUILD=${BUILD:-$root/build} BENCH_ROUNDS=${BENCH_ROUNDS:-3}
ninja -C "$BUILD" --quiet bench/steady_writer >&2 &&
    LAB_TIMEOUT=3600 exec "$root/tests/lab/boot" "$root/bench/restart_guest.sh"
