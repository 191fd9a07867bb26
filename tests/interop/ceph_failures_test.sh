#!/usr/bin/env bash
# timeout: 600
# Two gateways while parts of a Ceph cluster with two OSDs fail, and hosts fail over after 5 s.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/interop/ceph_cut_lib.sh"

FAILOVER_SECONDS=5

daemon() { # mon|OSD_NUMBER
    local ids
    read -ra ids <ceph/pids
    if [[ $1 == mon ]]; then echo "${ids[0]}"; else echo "${ids[$1 + 1]}"; fi
}

in_background() { # NAME GATEWAY COMMAND
    start_process "$1" qemu-io -f raw -c "$3" "$(url "$2")"
}

has_written() { # NAME
    wait_until 90 process_ended "$1"
    expect_equal "$(end_process "$1")" 0
}

is_in_store() { # GATEWAY
    "$PENSTOCK" status --state "$1.state" --json | jq -e '[.connections[].waiting.store] | add > 0' >/dev/null
}

a_gateway_that_lost_one_osd_is_fenced_before_its_write_is_resent() {
    two_gateways parted 512M
    locate_objects parted
    io a "write -P 1 $offset 4k"
    cut_off a "$other_osd"
    trap reconnect_all EXIT
    in_background old a "write -P 2 $offset 4k"
    wait_until 30 is_in_store a
    end_process old KILL
    sleep "$FAILOVER_SECONDS"
    io b "write -P 3 $offset 4k"
    has_logged b fencing
    reconnect_all
    wait_until 90 has_logged a 'lost its place'
    wait_until 90 is_online a
    io a "read -P 3 $offset 4k"
}

writes_wait_while_a_silent_gateway_cannot_be_fenced() {
    two_gateways unfenced
    io b 'write -P 1 0 4k'
    kill -s STOP "$(daemon mon)" "$(process_id a)"
    trap 'kill -s CONT "$(daemon mon)" "$(process_id a)"' EXIT
    sleep "$FAILOVER_SECONDS"
    in_background new b 'write -P 2 0 4k'
    wait_until 30 is_in_store b
    io b 'read -P 1 0 4k'
    kill -s CONT "$(daemon mon)"
    has_written new
    has_logged b fencing
}

has_connections() { # GATEWAY COUNT
    [[ $("$PENSTOCK" status --state "$1.state" --json | jq '[.connections[] | select(.written_bytes > 0)] | length') == "$2" ]]
}

a_hung_osd_gets_no_gateway_fenced() {
    local number
    two_gateways patient 512M
    locate_objects patient
    # More requests than librados takes at once by default.
    for number in {1..12}; do
        start_process "load$number" "$PENSTOCK" bench --rw randwrite --depth 96 --seconds 12 \
            --timeout 200 "$(url a)"
    done
    wait_until 60 has_connections a 12
    kill -s STOP "$(daemon "$other_osd")"
    trap 'kill -s CONT "$(daemon "$other_osd")"' EXIT
    sleep "$FAILOVER_SECONDS"
    in_background new b "write -P 2 $offset 4k"
    sleep 8
    kill -s CONT "$(daemon "$other_osd")"
    has_written new
    for number in {1..12}; do has_written "load$number"; done
    expect_no_match "$(server_log a && server_log b)" fencing
}

says_becoming_ready() { # GATEWAY
    [[ $(iscsi-readcapacity16 "$(url "$1")" 2>&1) == *0x0401* ]]
}

a_hung_osd_fails_no_path() {
    two_gateways waiting 512M
    locate_objects waiting
    kill -s STOP "$(daemon "$membership_osd")"
    trap 'kill -s CONT "$(daemon "$membership_osd")"' EXIT
    wait_until 30 says_becoming_ready a
    wait_until 30 says_becoming_ready b
    kill -s CONT "$(daemon "$membership_osd")"
    wait_until 60 is_online a
    wait_until 60 is_online b
}

# An OSD goes by the highest of the three.
set_full_ratio() { # RATIO
    local kind
    for kind in nearfull backfillfull full; do in_ceph ceph osd "set-$kind-ratio" "$1"; done
}

pool_is_full() {
    [[ $(in_ceph ceph osd pool ls detail) =~ ,full[,\ ] ]] # and not just nearfull
}

a_full_pool_fails_writes_and_can_be_emptied() {
    create_image full 64M
    gateway a full
    wait_until 60 is_online a
    io a 'write -P 1 0 32M'
    set_full_ratio 0.0001
    trap 'set_full_ratio 0.95' EXIT
    wait_until 60 pool_is_full
    gateway b full
    wait_until 60 is_online b
    expect_match "$(timeout 30 qemu-io -f raw -c 'write 60M 4k' "$(url b)" 2>&1 || true)" 'No space'
    timeout 30 qemu-io -f raw -d unmap -c 'discard 0 32M' -c 'read -P 0 0 32M' "$(url b)"
}

start_ceph_to_cut || exit
check "a gateway that lost one OSD is fenced before its write is resent" \
    a_gateway_that_lost_one_osd_is_fenced_before_its_write_is_resent
check "writes wait while a silent gateway cannot be fenced" writes_wait_while_a_silent_gateway_cannot_be_fenced
check "a hung OSD and a backlog get no gateway fenced" a_hung_osd_gets_no_gateway_fenced
check "a hung OSD fails no path" a_hung_osd_fails_no_path
check "a full pool fails writes, and can be joined and emptied" a_full_pool_fails_writes_and_can_be_emptied
finish
