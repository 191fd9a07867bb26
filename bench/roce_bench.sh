#!/usr/bin/env bash
# iSER, SRP and NVMe on soft-RoCE beside LIO, tgt and nvmet, in one boot of the lab. The guest is
# emulated, so only the ratios mean anything, and they say nothing about adapters.
root=$(realpath "$(dirname "$0")/..")
BUILD=${BUILD:-$root/build} LAB_MEMORY=4G LAB_TIMEOUT=3600 \
    exec "$root/tests/lab/boot" "$root/bench/roce_guest.sh"
