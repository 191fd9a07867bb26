#!/usr/bin/env bash
# What penstock-srp-attach.service runs, against Linux's ib_srp.
# timeout: 400
# routine: ^siw
. "$ROOT/tests/lab/lib.sh"

GUID=0002c90300a1b2c3

serve_srp() {
    serve main ram:16M --srp-port 5555 --srp-guid "$GUID"
}

# The unit leaves it no capability.
start_attaching() {
    start_process attach setpriv --bounding-set=-all --inh-caps=-all \
        "$ROOT/packaging/srp/srp-attach" "$SCRATCH/targets"
}

has_said() { # EXTENDED_REGEX
    grep -qE "$1" "$SCRATCH/attach.log"
}

has_logins() { # COUNT
    [[ $(compgen -G '/sys/class/srp_host/*' | wc -l) == "$1" ]]
}

tear_down() {
    mend_second_path
    [[ ! -f $SCRATCH/attach.pid ]] || end_process attach >/dev/null
    srp_logout
    [[ ! -d /sys/module/ib_srp ]] || modprobe -r ib_srp
}

# Linux 6.12 crashes when it removes a login that has failed to reconnect, so it may not try.
load_impatient_driver() {
    modprobe ib_srp reconnect_delay=off fast_io_fail_tmo=1 dev_loss_tmo=2
}

expect_disk_works() {
    local disk
    disk=$(find_disk 0)
    write_random "$disk" 1
    expect_content "$disk" 1
}

it_waits_attaches_once_and_comes_back() { # FABRIC
    use_fabric "$1"
    printf '%s\r\n' 'a mistake' "${RDMA_DEVICE^^}-1 id_ext=${GUID^^},ioc_guid=0x$GUID,dest=$ADDRESS:5555" \
        >"$SCRATCH/targets"
    start_attaching
    wait_until 30 has_said 'waiting for that port'
    has_said 'targets:1: it must start'
    load_impatient_driver
    wait_until 60 has_said 'cannot attach'
    serve_srp
    wait_until 60 has_said ': attached'
    expect_equal "$(cat /sys/class/srp_remote_ports/*/reconnect_delay)" off
    expect_disk_works

    expect_equal "$(end_process attach)" 0
    start_attaching
    wait_until 30 has_said ': attached'
    has_logins 1
    expect_no_kernel_message 'Already connected'

    at_server stop_server main
    wait_until 60 no_srp_hosts
    serve_srp
    wait_until 60 has_logins 1
    expect_disk_works
}

it_waits_for_an_address_and_then_rests() {
    local line worker
    use_fabric rxe
    line="rxe1-1 id_ext=$GUID,ioc_guid=$GUID,dest=$ADDRESS2:5555"
    printf '%s\n' "$line" "$line,initiator_ext=1" >"$SCRATCH/targets"
    load_impatient_driver
    cut_second_path
    start_attaching
    wait_until 60 has_said 'cannot attach'
    mend_second_path
    serve main ram:16M --srp-port 5555 --srp-guid "$GUID" --listen "$ADDRESS2"
    wait_until 60 has_logins 2

    echo 1 >"$(compgen -G '/sys/class/srp_remote_ports/*/delete' | tail -n 1)"
    wait_until 30 has_logins 1
    wait_until 60 has_logins 2
    sleep 6
    worker=$(pgrep -P "$(process_id attach)")
    expect_status 124 timeout 12 strace -qq -e trace=%process,write,openat -o "$SCRATCH/calls" -p "$worker"
    expect_match "$(<"$SCRATCH/calls")" ioc_guid
    expect_no_match "$(<"$SCRATCH/calls")" '^(clone|v?fork|execve|write)'
    has_logins 2
}

it_shortens_the_default_reconnect_delay() {
    use_fabric siw
    echo "siw0-1 id_ext=$GUID,ioc_guid=$GUID,dest=$ADDRESS:5555" >"$SCRATCH/targets"
    modprobe ib_srp
    serve_srp
    start_attaching
    wait_until 60 has_said ': attached'
    expect_equal "$(cat /sys/class/srp_remote_ports/*/reconnect_delay)" 1
}

check "siw: it shortens Linux's default delay before reconnecting" it_shortens_the_default_reconnect_delay
for fabric in siw rxe; do
    check "$fabric: it waits for the driver and the server, attaches once, and comes back" \
        it_waits_attaches_once_and_comes_back $fabric
done
check "rxe: it waits for an address, keeps two logins on a port, and then starts no process" \
    it_waits_for_an_address_and_then_rests
finish
