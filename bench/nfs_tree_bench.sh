#!/usr/bin/env bash
# A whole job over NFS on soft-RoCE, beside the kernel's server, in one boot of the lab: unpacking,
# listing and removing a source tree. The guest is emulated, so only the ratios mean anything.
root=$(realpath "$(dirname "$0")/..")
BUILD=${BUILD:-$root/build} LAB_TIMEOUT=3600 \
    exec "$root/tests/lab/boot" "$root/bench/nfs_tree_guest.sh"
