#!/usr/bin/env bash
# timeout: 600
# Two gateways to one image of a real Ceph cluster.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/interop/ceph_lib.sh"

USER_PROGRAM=$BUILD/tests/interop/busy_host

a_write_through_one_is_read_through_the_other() {
    two_gateways shared
    local writer reader pair=(a b) round
    for round in 1 2 3 4; do
        writer=${pair[round % 2]} reader=${pair[1 - round % 2]}
        qemu-io -f raw -c "write -q -P $round 3M 2M" "$(url "$writer")"
        qemu-io -f raw -c "read -q -P $round 3M 2M" "$(url "$reader")"
    done
    head -c 9M /dev/urandom >noise
    "$PENSTOCK" copy noise "$(url a iser)"
    "$PENSTOCK" copy "$(server_url b srp)" - | cmp - <(in_ceph rbd export --no-progress shared -)
    cmp -n 9M noise <(in_ceph rbd export --no-progress shared - 2>/dev/null)
}

designators() { # GATEWAY ASSOCIATION
    iscsi-inq -e 1 -c 131 "$(url "$1")" | grep -aA2 "Association:($2)"
}

hosts_see_one_disk_and_two_ports() {
    GATEWAY_SUBSYSTEM='' two_gateways named
    local identity port_b
    identity=$(designators a 0) port_b=$(designators b 1)
    expect_equal "$(designators b 0)" "$identity"
    [[ $(designators a 1) != "$port_b" ]] || fail "both gateways have the port $port_b"
    expect_match "$("$PENSTOCK" status --state b.state --json | jq -c '.disks[0].gateways')" \
        '^\[\{.*\},\{.*\}\]$'
    expect_no_match "$("$PENSTOCK" status --state a.state && "$PENSTOCK" status --state b.state)" NVMe
    stop_server a
    stop_server b
    gateway b named
    wait_until 60 is_online b
    expect_equal "$(designators b 0) $(designators b 1)" "$identity $port_b"
    expect_no_match "$(server_log b)" fencing
}

has_size() { # GATEWAY BYTES
    [[ $(iscsi-readcapacity16 -s "$(url "$1")") == "$2" ]]
}

data_extents() { # GATEWAY
    qemu-img map -f raw --output json "$(url "$1")" | jq -c '[.[] | select(.data) | [.start, .length]]'
}

holes_and_growth_reach_both() {
    two_gateways thin
    qemu-io -f raw -c 'write -q -P 7 4M 12M' "$(url a)"
    qemu-io -f raw -d unmap -c 'write -q -z -u 8M 4M' -c 'write -q -z -u 5M 4k' "$(url b)"
    qemu-io -f raw -c 'read -q -P 0 8M 4M' -c 'read -q -P 0 5M 4k' -c 'read -q -P 7 4M 1M' "$(url a)"
    expect_equal "$(data_extents a)" "[[$((4 << 20)),$((4 << 20))],[$((12 << 20)),$((4 << 20))]]"
    in_ceph rbd resize --no-progress --size 128M thin
    wait_until 30 has_size a $((128 << 20))
    wait_until 30 has_size b $((128 << 20))
}

# The suite reports a skipped test as passed.
conformance_passes_over_both() {
    local report
    two_gateways conformance
    report=$(iscsi-test-cu --dataloss --test "$(printf 'ALL.%s,' MultipathIO Prin{ReadKeys,ServiceactionRange,ReportCapabilities} \
        Prout{Register,Reserve,Clear,Preempt} Reserve6.{Simple,2Initiators,Logout,LUNReset} \
        CompareAndWrite.{Simple,DpoFua,Miscompare,Unwritten} WriteSame16.{Simple,Check})ALL.Read16.Simple" "$(url a)" "$(url b)") ||
        fail "$report"
    expect_match "$report" ' tests +[0-9]+ +[0-9]+ +[0-9]+ +0 '
    expect_no_match "$(sed -n '/^ *Test: /,/passed/p' <<<"$report")" SKIPPED
}

no_increment_is_lost() {
    two_gateways counted
    start_process first "$USER_PROGRAM" count "$(url a)" 200
    "$USER_PROGRAM" count "$(url b iser)" 200
    wait_until 120 process_ended first
    expect_equal "$(end_process first)" 0
    expect_equal "$("$USER_PROGRAM" count "$(url a)" 1)" 401
}

# The paused gateway wakes with commands in its socket, after newer data has been written.
writes_survive_a_gateway() { # KILL|STOP
    two_gateways "survivor-$1"
    start_process host "$USER_PROGRAM" rewrite stop 12 "$(url a iser)" "$(url b iser)"
    wait_until 60 grep -q busy host.out
    if [[ $1 == KILL ]]; then kill_server a; else kill -s STOP "$(process_id a)"; fi
    wait_until 60 has_logged b fencing
    touch stop
    wait_until 120 process_ended host
    expect_equal "$(end_process host)" 0
    if [[ $1 == KILL ]]; then
        gateway a "survivor-$1"
    else
        kill -s CONT "$(process_id a)"
        wait_until 60 has_logged a 'lost its place'
    fi
    wait_until 60 is_online a
    qemu-io -f raw -c 'read -q -P 90 0 128k' "$(url a)"
}

# The gateways have a RAM disk too, which needs --force.
restart_gateway() { # GATEWAY
    expect_no_match "$("$PENSTOCK" restart --force --state "$1.state")" "'image'"
    is_online "$1"
}

a_restart_needs_no_fencing() {
    two_gateways restarted
    start_process host "$USER_PROGRAM" rewrite stop 60 "$(url a iser)"
    wait_until 60 grep -q busy host.out
    restart_gateway a
    restart_gateway b
    touch stop
    wait_until 120 process_ended host
    expect_equal "$(end_process host)" 0
    io b 'read -q -P 90 0 128k'
    expect_no_match "$(server_log a && server_log b)" fencing
}

a_restart_gives_up_the_exclusive_lock() {
    in_ceph rbd create --size 8M relocked
    gateway a relocked
    wait_until 60 is_online a
    io a 'write -q -P 3 0 4k'
    restart_gateway a
    io a 'write -q -P 4 4k 4k'
    io a 'read -q -P 3 0 4k'
    expect_equal "$(in_ceph rbd status --format json relocked | jq '.watchers | length')" 1
}

a_gateway_that_is_cut_off_stops_answering_for_the_disk() {
    local osd
    read -r _ osd <ceph/pids
    create_image lonely 8M
    gateway a lonely
    wait_until 60 is_online a
    kill -s STOP "$osd"
    wait_until 20 eval '! is_online a' || { kill -s CONT "$osd" && false; }
    iscsi-readcapacity16 "$(url a iscsi 1)" || { kill -s CONT "$osd" && false; }
    kill -s CONT "$osd"
    wait_until 60 is_online a
}

exclusive_lock_admits_one_gateway_until_the_printed_cure() {
    local cure
    in_ceph rbd create --size 8M locked
    gateway a locked
    wait_until 60 is_online a
    qemu-io -f raw -c 'write -q -P 3 0 4k' "$(url a)"
    gateway b locked
    wait_until 60 has_logged b 'allows one writer'
    expect_failure is_online b
    read -ra cure < <(server_log b | sed -n 's/.*; run: //p')
    in_ceph "${cure[@]}"
    wait_until 60 is_online b
    qemu-io -f raw -c 'read -q -P 3 0 4k' "$(url b)"
}

a_fault_is_named_and_other_disks_are_served() { # IMAGE MESSAGE [SED_SCRIPT]
    sed "${3:-}" ceph/ceph.conf >changed.conf
    gateway a "$1" "ceph_config: $SCRATCH/changed.conf"
    wait_until 40 has_logged a "$2"
    expect_failure is_online a
    iscsi-readcapacity16 "$(url a iscsi 1)"
}

a_cache_is_refused() {
    create_image cached 8M
    in_ceph rbd config image set cached rbd_cache true
    a_fault_is_named_and_other_disks_are_served cached 'stale data'
}

a_wrong_key_is_named() {
    in_ceph ceph-authtool --create-keyring wrong.keyring --gen-key -n client.admin
    a_fault_is_named_and_other_disks_are_served any 'did not accept the key' \
        "s|^keyring.*|keyring = $SCRATCH/wrong.keyring|"
}

a_damaged_record_stops_the_disk() { # gateways|state
    create_image "damaged-$1" 8M
    echo "neither JSON nor a record of ours" >rubbish
    in_ceph rados -p rbd put "penstock_$1.$(in_ceph rbd info --format json "damaged-$1" | jq -r .id)" rubbish
    a_fault_is_named_and_other_disks_are_served "damaged-$1" 'is damaged'
}

an_image_is_served_once_by_a_server() {
    create_image twice 8M
    gateway a twice
    wait_until 60 is_online a
    cp -r a.state b.state
    gateway b twice
    wait_until 60 has_logged b "already served under this server's id"
    expect_failure is_online b
    is_online a
}

the_129th_gateway_stays_offline() {
    create_image crowded 8M
    {
        printf '\0\0\0\0\0\0\0\1' # the record's generation
        jq -nc '{version: 1, gateways: [range(127) | {id: tostring, name: "", address: "", instance: 0}]}'
    } >members
    in_ceph rados -p rbd put "penstock_gateways.$(in_ceph rbd info --format json crowded | jq -r .id)" members
    gateway b crowded
    wait_until 60 is_online b
    a_fault_is_named_and_other_disks_are_served crowded 'has had 128 gateways'
}

a_shrunken_image_is_offline_until_accepted() {
    create_image shrunk 8M
    gateway a shrunk
    wait_until 60 is_online a
    in_ceph rbd resize --no-progress --allow-shrink --size 4M shrunk
    wait_until 60 has_logged a "hosts last saw 8388608.*penstock accept image"
    expect_failure is_online a
    "$PENSTOCK" accept image --state a.state
    has_size a $((4 << 20))
}

# The suite skips what is not offered, and fails what is offered and does not work.
compare_and_write_is_offered_only_where_it_works() {
    local report
    in_ceph rbd create --image-feature layering --stripe-unit 4K --stripe-count 4 --size 16M striped
    gateway a striped "ceph_config: $SCRATCH/ceph/ceph.conf, block_size: 4096"
    wait_until 60 is_online a
    expect_match "$(iscsi-inq -e 1 -c 176 "$(url a)")" 'maximum compare and write length:0'
    report=$(iscsi-test-cu --dataloss --test ALL.CompareAndWrite.Miscompare "$(url a)")
    expect_match "$report" 'COMPAREANDWRITE is not implemented'
}

only_a_lone_gateway_freezes_and_clones() {
    two_gateways cloned
    qemu-io -f raw -c 'write -q -P 7 5M 2M' "$(url b)"
    expect_match "$("$PENSTOCK" disk freeze --state a.state image -- true 2>&1 || true)" 'rbd snap create'
    stop_server b
    wait_until 60 "$PENSTOCK" disk freeze --state a.state image -- true
    "$PENSTOCK" disk clone --state a.state image copy --path cloned.img
    cmp cloned.img <(in_ceph rbd export --no-progress cloned -)
    (($(du -m cloned.img | cut -f1) <= 3))
}

start_ceph || exit
check "a write through one gateway is read through the other" a_write_through_one_is_read_through_the_other
check "hosts see one disk and two ports, across restarts" hosts_see_one_disk_and_two_ports
check "holes and growth reach both gateways" holes_and_growth_reach_both
check "only a lone gateway freezes and clones" only_a_lone_gateway_freezes_and_clones
check "the multipath, reservation and COMPARE AND WRITE tests pass" conformance_passes_over_both
check "two hosts count up, and no increment is lost" no_increment_is_lost
check "verified writes survive kill -9 of a gateway" writes_survive_a_gateway KILL
check "a paused gateway's late writes do not land" writes_survive_a_gateway STOP
check "verified writes survive penstock restart, and nobody is fenced" a_restart_needs_no_fencing
check "penstock restart gives up an exclusive lock" a_restart_gives_up_the_exclusive_lock
check "a gateway that is cut off stops serving" a_gateway_that_is_cut_off_stops_answering_for_the_disk
check "exclusive-lock admits one gateway, until the cure" exclusive_lock_admits_one_gateway_until_the_printed_cure
check "a shrunken image is offline until accepted" a_shrunken_image_is_offline_until_accepted
check "COMPARE AND WRITE is offered only where it works" compare_and_write_is_offered_only_where_it_works
check "a missing image is named" a_fault_is_named_and_other_disks_are_served missing 'no RBD image'
check "an unreachable cluster is named" a_fault_is_named_and_other_disks_are_served any \
    'no Ceph monitor answered' "s|^mon_host.*|mon_host = [v2:127.0.0.1:$(free_port)]|"
check "a copied state directory admits no second gateway" an_image_is_served_once_by_a_server
check "the 129th gateway stays offline" the_129th_gateway_stays_offline
check "a wrong key is named" a_wrong_key_is_named
check "a cache on the image is refused" a_cache_is_refused
check "a damaged list of gateways stops the disk" a_damaged_record_stops_the_disk gateways
check "damaged shared state stops the disk" a_damaged_record_stops_the_disk state
finish
