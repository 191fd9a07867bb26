#!/usr/bin/env bash
# SQLite's commits on a LUN, beside LIO on the same store, in one boot of the lab. The guest is
# emulated, so only the ratios mean anything, and they say nothing about adapters.
root=$(realpath "$(dirname "$0")/..")
BUILD=${BUILD:-$root/build} LAB_MEMORY=4G LAB_TIMEOUT=3600 \
    exec "$root/tests/lab/boot" "$root/bench/database_guest.sh"
