#!/usr/bin/env bash
# threaded
# Changing a running server: apply, SIGHUP and the maintenance commands.
. "$(dirname "$0")/server_lib.sh"

# Status, sense key and code.
POWER_ON=02/06/2900 LUNS_CHANGED=02/06/3f0e CAPACITY_CHANGED=02/06/2a09 ALUA_CHANGED=02/06/2a06
MODE_CHANGED=02/06/2a01 BECAME_READY=02/06/2800 NO_SUCH_LUN=02/05/2500 STANDBY=02/02/040b
PROTECTED=02/07/2700 CONFLICT=18/00/0000 OFFLINE=02/02/0403

A='{name: a, path: a.img, size: 1M, create: true}' B='{name: b, ram: 1M}'
A0='{lun: 0, disk: a}' B1='{lun: 1, disk: b}'

serve() { # as write_config
    rm -rf main.state ./*.img
    write_config "$@"
    start_server main --config "$CONFIG" --threads 2
}

apply() { # as write_config
    write_config "$@"
    control apply "$CONFIG"
}

disks_come_grow_and_go() {
    serve "$A" "$A0"
    hold host "$HOST1"
    expect_equal "$(apply "${A/true/Yes}" "$A0")" "no difference"
    expect_answers host 'ready 0' good
    expect_match "$(apply "$A, $B" "$A0, $B1")" "^\+ lun 1 of $TARGET"
    expect_answers host 'ready 0' "$LUNS_CHANGED" good
    expect_answers host 'ready 1' "$POWER_ON" good
    apply "${A/1M/2M}, $B" "$A0, $B1"
    expect_answers host 'ready 0' "$CAPACITY_CHANGED" good
    has_size "$LUN/0" 2097152
    write_config "$B" "$B1"
    control apply "$CONFIG" --force
    expect_answers host 'ready 1' "$LUNS_CHANGED" good
    expect_answers host 'ready 0' "$NO_SUCH_LUN"
    flock -n a.img true
    expect_equal "$(stat -c %s a.img)" 2097152
}

refused_change() { # VERB, then as write_config
    write_config "${@:2}"
    expect_status 1 control apply "$CONFIG" 2>message
    expect_match "$(cat message)" "would $1 the disk 'a', which is in use by $HOST1.*--force"
}

has_failed_applies() { # COUNT
    (($(server_log main | grep -c 'apply failed') == $1))
}

disk_in_use_needs_force() {
    serve "$A" "$A0"
    hold host "$HOST1"
    refused_change remove "$B" "$B1"
    refused_change shrink "${A/1M/512k}" "$A0"
    refused_change renumber "$A" '{lun: 5, disk: a}'
    refused_change unmap "$A, $B" '{lun: 0, disk: b}'
    refused_change reopen "${A/size/write_cache: no, size}" "$A0"
    refused_change repoint "${A/a.img/other.img}" "$A0"
    expect_match "$(control apply --dry-run "$CONFIG")" "^! this would repoint the disk 'a', which $HOST1"
    kill -s HUP "$(process_id main)"
    wait_until 30 has_failed_applies 7
    expect_answers host 'write 0' good
    [[ ! -e other.img ]]
    end_process host
    wait_until 30 control apply "$CONFIG"
    control accept a # its new file would be blank
    [[ -e other.img ]]
}

reopened_disk_keeps_its_data() {
    serve "$A" "$A0"
    qemu-io -f raw -c 'write -P 9 0 4k' "$LUN/0"
    apply "${A/size/physical_block_size: 4096, size}" "$A0"
    qemu-io -f raw -c 'read -P 9 0 4k' "$LUN/0"
    expect_match "$(iscsi-readcapacity16 "$LUN/0")" 'PER PHYSICAL BLOCK EXPONENT:3'
    expect_no_match "$(server_log main)" offline
    expect_match "$(apply "${A/size/block_size: 4096, size}" "$A0")" "blocks of 512.*'penstock accept a'"
    control accept a
    qemu-io -f raw -c 'read -P 9 0 4k' "$LUN/0"
}

access_changes_at_once() {
    serve "$A" "$A0" "{name: $HOST1}, {name: $HOST2}"
    hold first "$HOST1"
    hold second "$HOST2"
    apply "$A" '{lun: 0, disk: a, read_only: true}' "{name: $HOST1}"
    expect_answers second 'write 0' lost
    expect_answers first 'write 0' "$MODE_CHANGED" "$PROTECTED"
    apply "$A" "$A0" "{name: $HOST1, chap: {user: u, secret: the-first-secret}}"
    expect_answers first 'write 0' lost
    CHAP_USER=u CHAP_SECRET=the-first-secret hold third "$HOST1"
    expect_equal "$(apply "$A" "$A0" "{name: $HOST1, chap: {user: u, secret: the-second-secret}}")" \
        "~ initiator $HOST1 of $TARGET: a secret changes"
    expect_answers third 'write 0' good
    expect_no_match "$(server_log main; control status --json)" '-secret'
}

alua_states_change() {
    serve "$A" "$A0"
    hold host "$HOST1"
    apply "${A/size/port_groups: [{id: 0, state: standby\}], size}" "$A0"
    expect_answers host 'write 0' "$ALUA_CHANGED" "$STANDBY"
    apply "$A" "$A0"
    expect_answers host 'write 0' "$ALUA_CHANGED" good
}

portals_and_exports_change() {
    local other nfs_port
    other=$(free_port) nfs_port=$(free_port)
    serve "$A" "$A0"
    hold host "$HOST1"
    mkdir -p share
    echo hello >share/file
    write_config "$A" "$A0" '' "{listen: '127.0.0.1:$other'}"
    echo "nfs: {port: $nfs_port, rdma_port: $(free_port)}
exports: [{path: $SCRATCH/share, listen: [127.0.0.1], clients: [{from: '*', secure: no, root_squash: no}]}]" >>"$CONFIG"
    control apply "$CONFIG"
    expect_answers host 'ready 0' lost
    expect_failure size_of "$LUN/0"
    size_of "${LUN/$PORT/$other}/0"
    expect_match "$(nfs-ls "nfs://127.0.0.1$SCRATCH/share?nfsport=$nfs_port&mountport=$nfs_port")" file
    apply "$A" "$A0"
    "$PENSTOCK" info "${LUN/iscsi/iser}/0"
    expect_equal "$(status_of '[.exports, .listeners] | map(length) | join(" ")')" "0 1"
}

failed_apply_changes_nothing() {
    local taken
    taken=$(free_port)
    start_server other ram:1M --port "$taken"
    serve "$A" "$A0"
    hold host "$HOST1"
    write_config "$A, {name: b, path: b.img, size: 1M, create: true}" "$A0, $B1" '' "{listen: '127.0.0.1:$taken'}"
    expect_status 1 control apply "$CONFIG" 2>message
    expect_match "$(cat message)" "penstock.yaml:5: cannot listen on 127.0.0.1:$taken"
    write_config "$A, {name: b, ram: 1M, serial: '$(serial_of "$LUN/0")'}" "$A0"
    expect_status 2 control apply "$CONFIG" 2>message
    expect_match "$(cat message)" 'penstock.yaml:2: .*duplicate identity'
    echo 'typo: 1' >>"$CONFIG"
    kill -s HUP "$(process_id main)"
    wait_until 30 logged "nothing was changed: .*penstock.yaml:8: unknown key"
    expect_answers host 'write 0' good
    [[ ! -e b.img ]]
    expect_equal "$(status_of '.disks | length')" 1
}

load_sees_no_pause() {
    local scheme portals
    portals="$PORTAL, {listen: '127.0.0.1:$(free_port)', protocols: [srp]}"
    local disks='{name: i, ram: 1M}, {name: r, ram: 1M}, {name: s, ram: 1M}'
    local luns='{lun: 2, disk: i}, {lun: 3, disk: r}, {lun: 4, disk: s}' number=1
    serve "$disks" "$luns" '' "$portals"
    for scheme in iscsi iser srp; do
        start_process "$scheme" "$PENSTOCK" bench "$(server_url main "$scheme" "$number")" \
            --rw randwrite --depth 4 --seconds 3 --verify
        number=$((number + 1))
    done
    wait_until 30 logged 'logged in.*SRP'
    for _ in 1 2 3; do
        apply "$disks, $A" "$A0, $luns" '' "$portals"
        write_config "$disks" "$luns" '' "$portals"
        control apply "$CONFIG" --force
    done
    for scheme in iscsi iser srp; do
        wait_until 60 process_ended "$scheme"
        expect_equal "$(end_process "$scheme")" 0
    done
    expect_equal "$(server_log main | grep -c 'logged in')" 3
}

sighup_and_status_follow_the_file() {
    serve "$A" "$A0"
    expect_equal "$(status_of .configuration.differs)" false
    write_config "$A, $B" "$A0, $B1"
    expect_match "$(control status)" 'differs from the start-up file'
    expect_match "$(control apply --dry-run "$CONFIG")" '^\+ disk b: \{name: b, ram: 1M\}'
    expect_failure size_of "$LUN/1"
    kill -s HUP "$(process_id main)"
    wait_until 30 has_size "$LUN/1" 1048576
    expect_equal "$(status_of .configuration.differs)" false
}

create_added_later_makes_no_blank_disk() {
    rm -rf main.state
    truncate -s 1M a.img
    write_config '{name: a, path: a.img, size: 1M}' "$A0"
    start_server main --config "$CONFIG"
    apply "$A" "$A0"
    control offline a
    rm a.img
    expect_refusal 1 'not created twice' online a --state main.state
    [[ ! -e a.img ]]
}

streams_are_not_read_twice() {
    serve "$A" "$A0"
    expect_refusal 2 'save it as a file' apply /dev/stdin --state main.state <"$CONFIG"
    mkfifo pipe.yaml
    expect_refusal 2 'save it as a file' apply pipe.yaml --state main.state
    rm "$CONFIG"
    mv pipe.yaml "$CONFIG"
    kill -s HUP "$(process_id main)"
    wait_until 30 logged 'nothing was changed: .*save it as a file'
    expect_match "$(status_of .configuration.problem)" 'save it as a file'
    rm "$CONFIG"
}

offline_releases_the_disk() {
    serve "$A, $B" "$A0, $B1"
    hold host "$HOST1"
    qemu-io -f raw -c 'write -P 9 0 4k' "$LUN/1"
    control flush a.img
    control offline a
    control offline b
    flock -n a.img true
    control apply "$CONFIG"
    expect_answers host 'write 0' "$OFFLINE"
    control online a
    control online b
    expect_answers host 'write 0' "$BECAME_READY" good
    qemu-io -f raw -c 'read -P 9 0 4k' "$LUN/1"
    expect_equal "$(server_log main | grep -c 'on request')" 5
    expect_refusal 1 "there is no disk 'c'" offline c --state main.state
}

hosts_are_disconnected() {
    serve "$A" "$A0"
    hold first "$HOST1"
    hold second "$HOST2"
    control disconnect "$HOST1"
    expect_answers first 'ready 0' lost
    expect_answers second 'ready 0' good
    expect_refusal 1 'is not connected' disconnect "$HOST1" --state main.state
    control disconnect 127.0.0.1
    expect_answers second 'ready 0' lost
}

reservation_outlives_a_crash() {
    serve "$A" "$A0"
    hold first "$HOST1"
    expect_answers first 'reserve 0' good
    kill_server main
    end_process first KILL >/dev/null
    start_server main --config "$CONFIG"
    hold second "$HOST2"
    expect_answers second 'write 0' "$CONFLICT"
    control reservations a --clear
}

reservations_are_listed_and_cleared() {
    serve "$A" "$A0"
    hold first "$HOST1"
    hold second "$HOST2"
    expect_answers first 'reserve 0' good
    expect_answers second 'write 0' "$CONFLICT"
    expect_match "$(control reservations a)" "key 0x0+abc $HOST1 .*holder"
    control reservations a --clear
    expect_answers second 'write 0' good
    local file
    file=main.state/reservations/$(status_of '.disks[0].naa')
    stop_server main
    echo damaged >"$file"
    start_server main --config "$CONFIG"
    expect_failure size_of "$LUN/0"
    control reservations a --clear
    size_of "$LUN/0"
}

check "disks are added, grown and removed, with their unit attentions" disks_come_grow_and_go
check "a disk in use changes only by force, and its hosts are named" disk_in_use_needs_force
check "a disk that is reopened keeps its data" reopened_disk_keeps_its_data
check "a removed host loses access at once, and a new secret drops nobody" access_changes_at_once
check "ALUA states change" alua_states_change
check "portals and exports come and go" portals_and_exports_change
check "a failed apply names the place and changes nothing" failed_apply_changes_nothing
check "verified I/O on every transport carries on through changes" load_sees_no_pause
check "status shows a changed file, and SIGHUP applies it" sighup_and_status_follow_the_file
check "a disk that gains create while it is served never comes back blank" create_added_later_makes_no_blank_disk
check "a pipe is refused, and never holds up the server" streams_are_not_read_twice
check "offline releases a disk until online" offline_releases_the_disk
check "disconnect ends one host's connections" hosts_are_disconnected
check "a persistent reservation outlives kill -9" reservation_outlives_a_crash
check "reservations are listed and cleared, even damaged ones" reservations_are_listed_and_cleared
finish
