#!/usr/bin/env bash
# `penstock disk` creates, resizes and deletes disks, and what it did outlasts a crash.
. "$(dirname "$0")/provision_lib.sh"

each_command_changes_once() {
    local at=(--target "$TARGET" --host "$HOST1")
    serve
    changes disk create a --path a.img --size 4M
    changes disk map a "${at[@]}"
    expect_field '[.lun, .urls]' "[0,[\"$LUN/0\",\"${LUN/iscsi/iser}/0\"]]" disk map a "${at[@]}"
    expect_disk_at "$HOST1" 0 a
    expect_match "$("$PENSTOCK" info "$LUN/0?initiator_name=$HOST1")" "$(ask disk show a | jq -r .naa)"
    changes disk resize a --size 8M
    expect_equal "$(iscsi-readcapacity16 -i "$HOST1" -s "$LUN/0")" $((8 << 20))
    expect_field '[.changed, .size_bytes]' "[false,$((8 << 20))]" disk create a --path ./a.img --size 4M
    changes disk limit a --max-iops 500
    expect_field .max_iops 500 disk show a
    changes disk unmap a "${at[@]}"
    changes disk delete a
    expect_equal "$(stat -c '%s %a' a.img)" "$((8 << 20)) 600"
    expect_equal "$(find main.state/{media,provisioned/disks} -type f)" ""
}

outlasts_a_crash() {
    local before
    serve
    create a --block-size 4096 --max-mib-per-s 70
    create b
    create c
    map a "$HOST1" --lun 7 --read-only
    ask disk resize a --size 6M
    ask disk delete c --remove-file
    before=$(ask disk show)
    crash_and_restart
    expect_equal "$(ask disk show)" "$before"
    expect_field '[.disks[].name]' '["a","b"]' disk show
    expect_disk_at "$HOST1" 7 a
    control status --check
}

a_name_used_again_is_a_new_disk() {
    local first
    serve
    create a
    first=$(ask disk show a | jq .naa)
    echo data | dd of=a.img conv=notrunc status=none
    changes disk delete a --remove-file
    [[ ! -e a.img ]]
    expect_field '[.state, .size_bytes]' "[\"online\",$((1 << 20))]" disk create a --path a.img --size 1M
    expect_field ".naa == $first" false disk show a
    cmp -n $((1 << 20)) a.img /dev/zero
}

contradictions_change_nothing() {
    serve '{name: own, path: own.img, size: 1M, create: true}'
    create a
    map a "$HOST1"
    truncate -s 2M found.img
    refuses 1 'its --path differs' disk create a --path other.img --size 4M
    refuses 1 'its --size differs' disk create a --path a.img --size 8M
    refuses 1 'its --block-size differs' disk create a --path a.img --block-size 4096
    refuses 1 'its --read-only differs' disk create a --path a.img --read-only
    refuses 1 "a.img is the disk 'a'" disk create b --path a.img
    refuses 1 'belongs to the configuration' disk create own --path other.img --size 1M
    refuses 1 'belongs to the configuration' disk delete own
    refuses 1 'add --size to make it' disk create b --path b.img
    refuses 1 'leave out --size' disk create b --path found.img --size 1M
    refuses 1 'cannot create .*check its directory' disk create b --path no/b.img --size 1M
    create fixed --read-only
    refuses 1 'has only 4 MiB; grow it first' disk resize fixed --size 8M
    refuses 1 'never shrunk' disk resize a --size 1M
    refuses 1 "is mapped to $HOST1" disk delete a --remove-file
    refuses 1 'there is no disk' disk resize b --size 1M
    refuses 2 'multiple of the block size' disk create b --path b.img --size 1000
    refuses 2 '512 or 4096' disk create b --path b.img --size 1M --block-size 7
    refuses 2 'no control character' disk create $'b\nc' --path b.img --size 1M
    refuses 2 'must be UTF-8' disk create b --path $'\xff.img' --size 1M
    refuses 2 'needs --path' disk create b
    expect_match "$(ask disk show b 2>/dev/null || true)" '^\{"error": "there is no disk'
    expect_no_match "$(server_log main)" 'show failed'
    expect_equal "$(control disk --json show a | jq -r .name)" a
}

a_disk_that_does_not_open_is_not_created() {
    serve
    create a
    ln -s a.img link.d
    qemu-img create -q -f qcow2 q.img 1M
    refuses 1 'already|in use' disk create b --path link.d
    refuses 1 'qcow2.*--raw' disk create b --path q.img
    refuses 1 '/dev/penstock-absent' disk create b --path /dev/penstock-absent --size 1M
    [[ ! -e /dev/penstock-absent ]]
    ask disk create b --path q.img --raw
    crash_and_restart
    expect_field .state '"online"' disk show b
}

an_unwritable_state_directory_changes_nothing() {
    serve
    create a
    mv main.state/provisioned/disks disks.d
    touch main.state/provisioned/{disks,hosts}
    refuses 1 'Not a directory' disk create b --path b.img --size 1M
    refuses 1 'Not a directory' disk map a --target "$TARGET" --host "$HOST1"
    refuses 1 'Not a directory' disk delete a
    wait_until 20 control status --check
}

a_lost_file_never_comes_back_blank() {
    serve
    create a
    stop_server main
    rm a.img
    start
    refuses 1 "the disk 'a' is offline.*mount or restore it" disk create a --path a.img --size 4M
    changes disk delete a --remove-file
    create a
}

only_the_disks_own_file_is_removed() {
    serve
    create a
    truncate -s 1M real.img
    ln -s real.img link.d
    ask disk create b --path link.d
    refuses 1 'a symbolic link, which is never removed' disk delete b --remove-file
    echo precious >other.img
    mv other.img a.img
    expect_refusal 1 'may not be the file that the disk had' disk delete a --remove-file --state main.state
    changes disk delete a
    expect_equal "$(cat a.img)" precious
}

a_locked_file_is_not_removed() {
    serve
    create a
    control offline a
    expect_status 1 flock a.img "$PENSTOCK" disk delete a --remove-file --state main.state
    [[ -e a.img ]]
    changes disk delete a --remove-file
}

# The clone's disk cannot open without media/, and finds that out before its file is renamed.
a_failed_clone_removes_only_its_own_file() {
    write_whole_config
    start_with_held_syncs
    create a
    touch hold
    start_process cloning "$PENSTOCK" disk clone a c --path c.img --state main.state
    wait_until 60 is_copying
    echo precious >c.img
    mv main.state/media media.d
    touch main.state/media
    rm hold
    wait_until 60 process_ended cloning
    expect_equal "$(end_process cloning) $(cat c.img)" '1 precious'
}

is_copying() {
    find "/proc/$(process_id main)/fd" -lname "$SCRATCH/#*" -o -lname '*.penstock-partial-*' | grep -q .
}

a_failed_flush_is_reported_by_delete() {
    write_whole_config
    start_with_held_syncs
    create a
    touch fail
    expect_refusal 1 'was not flushed' disk delete a --state main.state
    rm fail
    changes disk delete a
    create a
}

apply_leaves_them_alone() {
    serve
    create a
    map a "$HOST1"
    hold one "$HOST1"
    expect_equal "$(control apply "$CONFIG" --json | jq -c .changes)" '[]'
    write_whole_config '{name: r, ram: 1M}'
    control apply "$CONFIG"
    expect_answers one 'write 0' good
    expect_field '[.disks[] | [.name, .provisioned]]' '[["r",false],["a",true]]' disk show
    write_whole_config '{name: a, ram: 1M}'
    refuses 2 "penstock.yaml:2: 'penstock disk create' has made another disk named 'a'" apply "$CONFIG"
    write_whole_config '{name: b, path: a.img}'
    refuses 2 "penstock.yaml:2: .*a.img is the disk 'a'" apply "$CONFIG"
    echo 'version: 1' >"$CONFIG"
    refuses 2 "disks are mapped to $HOST1 .* which the configuration lacks" apply "$CONFIG" --force
}

the_printed_configuration_serves_the_same() {
    local before
    serve '{name: f, path: f.img, size: 1M, create: true}' '{lun: 0, disk: f}' "{names: [$HOST1, $HOST2]}"
    create a
    map a "$HOST1" --read-only
    ask disk map a --target "$NQN" --host "$NVME_HOST" --from 127.0.0.0/8
    before=$(ask disk show | jq 'del(.disks[].provisioned)')
    control config >printed.yaml
    stop_server main
    for _ in same other; do
        start_server main --config printed.yaml
        expect_equal "$(ask disk show | jq 'del(.disks[].provisioned)')" "$before"
        stop_server main
        rm -r main.state
    done
}

concurrent_jobs_all_succeed() {
    local job jobs=()
    serve
    for job in {1..80}; do
        (create "d$((job / 2))" && map "d$((job / 2))" "$HOST1" >/dev/null) &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job"; done
    expect_equal "$(luns_of "$HOST1")" "$(echo {0..40})"
}

cycle() { # NAME
    create "$1" && map "$1" "$HOST1" && ask disk resize "$1" --size 5M && unmap "$1" "$HOST1" &&
        ask disk delete "$1" --remove-file
}

cycle_until_it_fails() {
    while cycle a; do :; done
}

a_crash_at_any_moment_can_be_repeated() {
    local round
    serve
    for round in {1..8}; do
        start_process cycles cycle_until_it_fails
        sleep "0.$((100 + round * 37))"
        kill_server main
        wait_until 60 process_ended cycles
        end_process cycles >/dev/null
        start
        if [[ -e a.img ]]; then
            ask disk create a --path a.img --size 4M >/dev/null || ask disk create a --path a.img
        fi
        unmap a "$HOST1"
        ask disk delete a --remove-file
        [[ ! -e a.img ]]
        control status --check
    done
}

a_damaged_record_costs_one_disk() {
    local record
    serve
    create a
    create b
    map a "$HOST1"
    map b "$HOST1"
    stop_server main
    record=$(grep -l '"name":"a"' main.state/provisioned/disks/*)
    cp "$record" whole.json
    truncate -s 20 "$record"
    start
    logged "the record .*${record##*/} cannot be used"
    expect_equal "$(luns_of "$HOST1")" 1
    expect_status 1 control status --check
    refuses 1 'cannot be used' disk create a --path new.img --size 1M
    stop_server main
    sed 's/"version":1/"version":2/' whole.json >"$record"
    expect_refusal 1 'written by a later version' serve --config "$CONFIG" --state main.state --fallback
}

a_damaged_host_record_keeps_its_disks() {
    serve
    create a
    map a "$HOST1"
    truncate -s 20 main.state/provisioned/hosts/*
    crash_and_restart
    refuses 1 'the disk may be mapped' disk delete a --remove-file
    refuses 1 'cannot be used' disk map a --target "$TARGET" --host "$HOST1"
}

a_hung_disk_delays_no_command() {
    local round
    write_whole_config
    start_with_held_syncs
    create slow
    map slow "$HOST1"
    hold one "$HOST1"
    touch hold
    echo $'write 0\nwrite 0' 1<>one.in
    wait_until 60 has_command_in_flight
    unmap slow "$HOST1"
    for round in 1 2 3; do
        create "d$round"
        map "d$round" "$HOST1"
        ask disk resize "d$round" --size 5M
    done
    rm hold
    ask disk delete slow
}

# Each retry of a missing disk hangs in reading its record, which is a pipe that nobody writes to.
many_hung_disks_delay_no_command() {
    local disks='' name pipes=() status=0
    for name in h{1..32}; do disks+="{name: $name, path: $name.img}, "; done
    serve "$disks"
    mapfile -t pipes < <(ask disk show | jq -r '"main.state/media/" + .disks[].naa')
    create early
    mkfifo "${pipes[@]}"
    sleep 3 # for the next check
    cycle a && cycle early || status=1
    for name in "${pipes[@]}"; do rm "$name" 3<>"$name"; done
    expect_equal "$status" 0
}

has_command_in_flight() {
    (($(status_of '[.connections[].in_flight] | add') > 0))
}

disks_leave_descriptors_for_hosts() {
    local count=0
    write_whole_config
    SERVER_WRAPPER='prlimit --nofile=96' start
    while create "d$count" 2>complaint; do count=$((count + 1)); done
    expect_match "$(cat complaint)" 'raise the limit'
    ((count > 20))
    map d0 "$HOST1"
    expect_disk_at "$HOST1" 0 d0
}

a_server_of_flags_provisions_too() {
    start_server main ram:1M --port "$PORT" --name "$TARGET"
    create a
    expect_equal "$(map a "$HOST1")" 1
    stop_server main
    mv a.img away.img
    start_server main ram:1M --port "$PORT" --name "$TARGET"
    mv away.img a.img
    wait_until 20 control status --check
    expect_equal "$(luns_of "$HOST1")" '0 1'
    expect_equal "$(luns_of "$HOST2")" 0
}

check "each disk command changes something once, and libiscsi sees the result" each_command_changes_once
check "provisioned disks outlast a crash" outlasts_a_crash
check "a disk that is deleted and made again is blank, online and has a new identity" a_name_used_again_is_a_new_disk
check "a command that contradicts what exists changes nothing" contradictions_change_nothing
check "a disk that does not open is not created" a_disk_that_does_not_open_is_not_created
check "a command whose record cannot be stored changes nothing" an_unwritable_state_directory_changes_nothing
check "repeating create does not replace a lost file by a blank one" a_lost_file_never_comes_back_blank
check "--remove-file removes only the file that the disk had" only_the_disks_own_file_is_removed
check "--remove-file leaves a file that something else has locked" a_locked_file_is_not_removed
check "a clone that fails leaves a file that has appeared at its path" a_failed_clone_removes_only_its_own_file
check "delete reports a failed flush, and succeeds when it is repeated" a_failed_flush_is_reported_by_delete
check "a disk is not deleted while a host's record cannot be read" a_damaged_host_record_keeps_its_disks
check "apply leaves provisioned disks alone, and refuses to contradict them" apply_leaves_them_alone
check "the printed configuration serves the same, with or without the records" the_printed_configuration_serves_the_same
check "80 concurrent jobs all succeed" concurrent_jobs_all_succeed
check "after a crash at any moment the commands can be repeated" a_crash_at_any_moment_can_be_repeated
check "a damaged record costs one disk, and a later version's stops the server" a_damaged_record_costs_one_disk
check "a hung disk delays no command on another" a_hung_disk_delays_no_command
check "disks that hang in every thread of the checks delay no command" many_hung_disks_delay_no_command
check "disks are refused before they take the descriptors that hosts need" disks_leave_descriptors_for_hosts
check "a server that was started without a file provisions too" a_server_of_flags_provisions_too
finish
