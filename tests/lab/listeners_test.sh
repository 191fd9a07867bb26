#!/usr/bin/env bash
# What `--rdma auto` listens on, with Linux's own RDMA/CM and device files.
# timeout: 400
. "$ROOT/tests/lab/lib.sh"

TARGET=iqn.2026-12.test:penstock

tear_down() {
    [[ -d /sys/class/infiniband/rxe1 ]] || rdma link add rxe1 type rxe netdev roce1
    [[ -d /sys/class/infiniband/siw0 ]] || rdma link add siw0 type siw netdev eth0
    [[ -d /sys/class/infiniband/siw1 ]] || rdma link add siw1 type siw netdev eth1
}

is_served() { # ADDRESS PROVIDER
    "$PENSTOCK" info "iser://$1/$TARGET/0" --rdma "$2" &>/dev/null
}

has_taken_up() { # DEVICE
    [[ $(server_log main) =~ uses\ adapters\ [[:alnum:],\ ]*$1 ]]
}

roce_is_served_beside_iwarp_devices() {
    local disk
    use_fabric rxe
    rdma link delete rxe1
    start_server main ram:8M --name "$TARGET" --listen 0.0.0.0 --allow all
    expect_match "$(server_log main)" 'leaves out the iWARP adapters siw0, siw1'
    iscsi_login iser "$ROCE:3260" "$TARGET"
    disk=$(find_disk 0)
    write_random "$disk" 4
    rdma link add rxe1 type rxe netdev roce1
    wait_until 60 is_served "$ROCE2" verbs
    is_served "$GUEST" builtin
    timeout 60 rdma link delete rxe1
    expect_content "$disk" 4
    expect_match "$(server_log main)" 'logged in.*rxe0'
}

late_device_is_taken_up() {
    use_fabric rxe
    rdma link delete rxe1
    start_server main ram:8M --name "$TARGET" --listen "$ROCE2" --allow all
    expect_match "$(server_log main)" "uses built-in iWARP \(no adapter has $ROCE2"
    rdma link add rxe1 type rxe netdev roce1
    wait_until 60 is_served "$ROCE2" verbs
    expect_match "$(server_log main)" 'uses adapter rxe1 and built-in iWARP$'
}

# Linux drops a new iWARP device from RDMA/CM if a wildcard listener's TCP port is taken.
late_iwarp_device_is_usable() {
    rdma link delete siw0
    rdma link delete siw1
    start_server main ram:8M --name "$TARGET" --listen 0.0.0.0 --allow all --iser-port 3261
    rdma link add siw0 type siw netdev eth0
    expect_no_kernel_message cma_listen_on_dev
    wait_until 60 has_taken_up siw0
    is_served "$GUEST:3261" verbs
    is_served "$ROCE:3261" verbs
}

check "a wildcard address serves RoCE beside iWARP devices" roce_is_served_beside_iwarp_devices
check "a device that comes late is taken up" late_device_is_taken_up
check "an iWARP device that comes late is usable" late_iwarp_device_is_usable
finish
