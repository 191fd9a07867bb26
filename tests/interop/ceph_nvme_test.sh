#!/usr/bin/env bash
# timeout: 600
# Two gateways make one NVMe subsystem, and hosts resend their writes without any delay.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/interop/ceph_cut_lib.sh"

INACCESSIBLE=0x302

is_owner() { # GATEWAY
    "$PENSTOCK" status --state "$1.state" --json | jq -e '.disks[0].owner' >/dev/null
}

# The host has the controllers at_a and at_b, and gateway a is the owner.
one_host_at_both() { # IMAGE [SIZE]
    two_gateways "$@"
    controller at_a a
    wait_until 30 answers at_a state optimized
    controller at_b b
    wait_until 30 answers at_b state inaccessible
}

gateways_make_one_subsystem() {
    one_host_at_both joint
    [[ $(ask at_a id) != "$(ask at_b id)" ]] || fail "both controllers have the same id"
    is_owner a
    expect_failure is_owner b
    expect_equal "$(ask at_a 'write 0 1') $(ask at_b 'write 0 2')" "good $INACCESSIBLE"
    io b 'read -P 1 0 512'
    io b 'write -P 3 0 512'
    expect_equal "$(ask at_a 'read 0') $(ask at_a reserve)" "3 good"
    expect_failure io b 'write -P 4 0 512'

    "$PENSTOCK" offline image --state a.state
    wait_until 30 answers at_b 'write 0 5' good
    "$PENSTOCK" online image --state a.state
    wait_until 60 is_online a
    expect_equal "$(ask at_a state)" inaccessible
    stop_server b
    wait_until 30 answers at_a 'read 0' 5
    expect_no_match "$(server_log a && server_log b)" fencing
}

just_one_is_accessible() {
    [[ $({ ask at_a state && ask at_b state; } | sort | xargs) == "inaccessible optimized" ]]
}

gateways_that_start_at_once_have_one_owner() {
    create_image raced 8M
    gateway a raced &
    gateway b raced
    wait $!
    wait_until 60 is_online a
    wait_until 60 is_online b
    controller at_a a &
    controller at_b b
    wait $!
    wait_until 30 just_one_is_accessible
}

our_client_uses_whichever_gateway_it_is_given() {
    two_gateways followed
    head -c 3M /dev/urandom >noise
    "$PENSTOCK" copy noise "$(nvme_url b)"
    "$PENSTOCK" copy "$(nvme_url a)" copied
    cmp -n 3M noise copied
}

a_dead_owner_is_replaced_while_nothing_is_written() {
    one_host_at_both idle
    kill_server a
    wait_until 30 answers at_b state optimized
    has_logged b fencing
}

# The host resends at once, as often as it takes, and then writes newer data.
resend_through_b() { # LBA
    wait_until 90 answers at_b "write $1 2" good
    has_logged b fencing
    expect_equal "$(ask at_b "write $1 3")" good
}

expect_old_write_to_fail() { # LBA
    expect_match "$(last_answer at_a)" '^0x'
    wait_until 90 has_logged a 'lost its place'
    wait_until 90 is_online a
    expect_equal "$(ask at_b "read $1") $(ask at_a state)" "3 inaccessible"
}

a_paused_owners_write_does_not_land() {
    one_host_at_both paused
    kill -s STOP "$(process_id a)"
    tell at_a 'write 0 2'
    resend_through_b 0
    kill -s CONT "$(process_id a)"
    expect_old_write_to_fail 0
}

# It loses one OSD or both. TCP delivers its write once the rules have gone.
a_cut_off_owners_write_does_not_land() { # one|both
    local lba
    one_host_at_both "parted-$1" 512M
    locate_objects "parted-$1"
    lba=$((${offset%M} * 2048))
    expect_equal "$(ask at_a "write $lba 1")" good
    controller second_at_a a
    cut_off a "$other_osd"
    [[ $1 == one ]] || cut_off a "$membership_osd"
    trap reconnect_all EXIT
    tell at_a "write $lba 2"
    resend_through_b "$lba"
    [[ $1 == one ]] || wait_until 10 answers second_at_a state inaccessible
    reconnect_all
    expect_old_write_to_fail "$lba"
}

# It reads the list of gateways up to a second after it has heard of a change.
an_owner_that_is_cut_off_as_another_joins_steps_back() {
    create_image joined 512M
    locate_objects joined
    gateway a joined
    wait_until 60 is_online a
    controller at_a a
    wait_until 30 answers at_a state optimized
    gateway b joined
    wait_until 60 is_online b
    cut_off a "$membership_osd"
    trap reconnect_all EXIT
    wait_until 30 answers at_a state inaccessible
}

our_clients_verified_writes_survive_the_owner() {
    two_gateways survivor
    start_process host "$BUILD/tests/interop/busy_host" rewrite stop 30 "$(nvme_url a)" "$(nvme_url b)"
    wait_until 60 grep -q busy host.out
    local owner=a other=b
    is_owner a || owner=b other=a
    kill_server "$owner"
    wait_until 60 is_owner "$other"
    touch stop
    wait_until 120 process_ended host
    expect_equal "$(end_process host)" 0
}

start_ceph_to_cut || exit
check "gateways make one subsystem, and a drain moves the disk" gateways_make_one_subsystem
check "gateways that start at once have one owner" gateways_that_start_at_once_have_one_owner
check "our client uses whichever gateway it is given" our_client_uses_whichever_gateway_it_is_given
check "a dead owner is replaced while nothing is written" a_dead_owner_is_replaced_while_nothing_is_written
check "a paused owner's write does not land" a_paused_owners_write_does_not_land
check "the write of an owner that lost one OSD does not land" \
    a_cut_off_owners_write_does_not_land one
check "the write of an owner that is cut off does not land" \
    a_cut_off_owners_write_does_not_land both
check "an owner that is cut off as another gateway joins steps back" \
    an_owner_that_is_cut_off_as_another_joins_steps_back
check "our client's verified writes survive the owner" our_clients_verified_writes_survive_the_owner
finish
