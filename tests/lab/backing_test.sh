#!/usr/bin/env bash
# The common cases of disks and exports on the device mapper and md, and what hosts are told of them.
# timeout: 900
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/support/backing_cases.sh"

MEMBER_SECTORS=$((96 * 2048))

tear_down() {
    stop_all_servers && empty_backing
}

# Prints a loop device on a sparse file in memory, which therefore discards and writes zeros.
new_member() { # NAME
    truncate -s $((MEMBER_SECTORS * 512)) "/run/members/$1"
    losetup --find --show "/run/members/$1"
}

map() { # NAME TARGET_WORD...
    dmsetup create --noudevsync "$1" --table "0 $MEMBER_SECTORS ${*:2}"
    dmsetup mknodes
}

make_devices() {
    modprobe -a loop dm_thin_pool dm_crypt xts aes_generic raid456 || return
    mount --mkdir -t tmpfs members /run/members
    map pool thin-pool "$(new_member metadata)" "$(new_member data)" 128 0
    dmsetup message pool 0 create_thin 0
    map thin thin /dev/mapper/pool 0
    map crypt crypt aes-xts-plain64 "$(printf %064d 1)" 0 "$(new_member crypt)" 0 1 allow_discards
    mdadm --create /dev/md0 --quiet --level=5 --chunk=64 --assume-clean --raid-devices=3 \
        "$(new_member a)" "$(new_member b)" "$(new_member c)"
}

attach() { # DEVICE
    use_fabric siw-inside
    serve_disk "$1"
    iscsi_login tcp "127.0.0.1:$BACKING_PORT" "$BACKING_TARGET"
    disk=$(find_disk 0)
}

used_chunks() {
    dmsetup status pool | awk '{ print $6 + 0 }'
}

used_blocks() { # MEMBER
    stat -c %b "/run/members/$1"
}

unmap_frees_space_and_promises_no_zeros() { # DEVICE COMMAND...
    local disk before
    attach "$1"
    expect_match "$(sg_readcap --long "$disk")" 'lbpme=1, lbprz=0'
    write_random "$disk" 8
    before=$("${@:2}")
    blkdiscard --force --offset 4M --length 4M "$disk"
    (($("${@:2}") < before)) || fail "it still uses $before"
    cmp -n 4M "$SCRATCH/content" <(read_direct "$disk" 4)
    blkdiscard --force --zeroout --length 1M "$disk"
    cmp -n 1M /dev/zero <(read_direct "$disk" 1)
    iscsi_logout
}

hosts_are_told_the_stripes() {
    local disk
    attach /dev/md0
    expect_equal "$(blockdev --getiomin --getioopt "$disk" | xargs)" "65536 131072"
    iscsi_logout
}

(set -e && make_devices) || exit
check "dm-thin: UNMAP frees space, and promises no zeros" \
    unmap_frees_space_and_promises_no_zeros /dev/mapper/thin used_chunks
check "dm-crypt: UNMAP frees space, and promises no zeros" \
    unmap_frees_space_and_promises_no_zeros /dev/mapper/crypt used_blocks crypt
check "md: hosts are told its chunk and stripe" hosts_are_told_the_stripes
for entry in dm-thin=/dev/mapper/thin dm-crypt=/dev/mapper/crypt md=/dev/md0; do
    check_device "${entry%=*}" "${entry#*=}"
done
for entry in dm-thin=/dev/mapper/thin dm-crypt=/dev/mapper/crypt md=/dev/md0; do
    mkfs.ext4 -qF -b 4096 -m 0 "${entry#*=}" 48M && mount --mkdir "${entry#*=}" /run/backing || exit
    check_file_system "ext4 on ${entry%=*}" /run/backing
    umount /run/backing
done
finish
