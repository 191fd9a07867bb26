#!/usr/bin/env bash
# threaded
# `penstock disk freeze`, and limits that `apply` changes.
. "$(dirname "$0")/snapshot_lib.sh"

# The other cases take the threads through nothing that these do not.
[[ $BUILD != */tsan ]] || : "${CASES:=one moment|failed flush|death|go on|stop cuts|binds}"

FILE_DISK="path: a.img, size: 16M, create: true"

# It stays frozen until the file NAME.go exists.
start_freeze() { # NAME DISK [OPTION]...
    rm -f "$1".{go,running}
    # shellcheck disable=SC2016
    start_disk "$1" freeze "${@:2}" -- \
        sh -c 'echo $$ >$0.running; until [ -e $0.go ]; do sleep 0.05; done' "$1"
    wait_until 60 test -s "$1.running"
}

start_held_write() {
    start_process held qemu-io -f raw -c 'write -q -P 7 0 4k' "$LUN/0"
    wait_until 60 waiting_for barrier
}

a_copy_made_meanwhile_is_of_one_moment() {
    serve_disks "$FILE_DISK"
    start_writer
    disk freeze a -- sh -c 'cp a.img first.img && sleep 0.3 && cp a.img second.img'
    cmp first.img second.img
    local copied
    copied=$("$WRITER" check first.img)
    wait_until 60 eval '! cmp -s a.img first.img'
    (($(stop_writer) > copied))
}

the_status_is_the_commands() {
    serve_disks "$FILE_DISK"
    expect_status 7 disk freeze a -- sh -c 'exit 7'
    # shellcheck disable=SC2016
    expect_status 141 disk freeze a.img -- sh -c 'kill -PIPE $$'
    expect_status 127 disk freeze a -- 'true; true'
    expect_status 126 disk freeze a -- ./a.img
    expect_equal "$(echo in | disk freeze b -- sh -c 'cat; echo "$@"' sh --state '*' --)" \
        $'in\n--state * --'
    can_write 0
}

mistakes_run_nothing() {
    serve_disks "$FILE_DISK" "{name: tape, passthrough: missing}, {name: gone, path: missing.img}"
    local freeze=(disk freeze --state main.state)
    expect_refusal 2 'needs NAME -- COMMAND' "${freeze[@]}" a touch ran
    expect_refusal 2 'needs NAME -- COMMAND' "${freeze[@]}" a --
    expect_refusal 2 'from 1 to 20' "${freeze[@]}" a --timeout 21 -- touch ran
    expect_refusal 1 "no disk 'c'" "${freeze[@]}" c -- touch ran
    expect_refusal 1 'pass-through' "${freeze[@]}" tape -- touch ran
    expect_refusal 1 'is offline' "${freeze[@]}" gone -- touch ran
    [[ ! -e ran ]]
}

a_failed_flush_runs_nothing() {
    serve_with_held_syncs "$FILE_DISK"
    touch fail
    expect_refusal 1 "cannot flush the disk 'a'|is offline" disk freeze --state main.state a -- touch ran
    [[ ! -e ran ]]
    kill_server main
}

a_command_that_hangs_is_not_trusted() {
    serve_disks "$FILE_DISK"
    start_freeze hung a --timeout 1
    can_write 0
    expect_end hung 1
    expect_match "$(tr '\n' ' ' <hung.log)" 'thawed after 1.0 s.*not to be trusted'
    expect_failure kill -0 "$(cat hung.running)"
}

the_callers_death_thaws() {
    serve_disks "$FILE_DISK"
    start_freeze killed a --timeout 20
    start_held_write
    end_process killed KILL
    expect_end held 0
    logged 'was interrupted'
    kill "$(cat killed.running)"
}

other_work_goes_on_from_inside() {
    serve_disks "$FILE_DISK"
    start_freeze outer a --timeout 20
    start_held_write
    can_write 1
    qemu-io -r -f raw -c 'read -q -P 0 0 4k' "$LUN/0"
    control flush a
    control reservations a --clear
    disk create c --path c.img --size 1M
    disk freeze b -- "${DISK[@]}" freeze --state main.state c -- \
        "${DISK[@]}" clone --state main.state a d --path d.img
    disk freeze a -- true
    waiting_for barrier
    cmp -n 4096 a.img /dev/zero
    touch outer.go
    expect_end outer 0
    expect_end held 0
}

a_frozen_disk_is_not_taken_away() {
    serve_disks "$FILE_DISK"
    start_freeze outer a --timeout 20
    expect_refusal 1 "'a' is frozen" offline --state main.state a
    expect_match "$(control restart --force 2>&1 || true)" "'a' is frozen"
    configure "$FILE_DISK, block_size: 4096"
    expect_match "$(control apply --force "$CONFIG" 2>&1 || true)" "'a' is frozen"
    configure "${FILE_DISK/16M/32M}"
    expect_match "$(control apply "$CONFIG" 2>&1 || true)" "'a' is frozen"
    configure "$FILE_DISK, max_iops: 1000"
    control apply "$CONFIG"
    touch outer.go
    expect_end outer 0
    control offline a
}

a_stop_of_the_server_is_not_trusted() {
    serve_disks "$FILE_DISK"
    start_freeze stopped a --timeout 20
    start_held_write
    stop_server main
    expect_end stopped 1
    expect_match "$(cat stopped.log)" 'not to be trusted'
}

overlapping_freezes_hold_for_20_s_at_most() {
    serve_disks "$FILE_DISK"
    start_freeze early a --timeout 20
    sleep 10
    start_freeze late a --timeout 20
    touch early.go
    expect_end early 0
    expect_end late 1
    expect_match "$(cat late.log)" 'thawed after (10\.0|[0-9]\.[0-9]) s'
}

# At 1 MiB/s this load would take a minute.
a_limit_changes_without_reopening() {
    serve_disks "ram: 64M, max_mib_per_s: 1"
    hold session "$HOST1"
    start_process slow "$PENSTOCK" copy "$NAMESPACE/1" slow.img
    wait_until 60 waiting_for limit
    can_write 1
    configure "ram: 64M"
    control apply "$CONFIG"
    expect_end slow 0
    configure "ram: 64M, max_iops: 100"
    control apply "$CONFIG"
    start_process nvme "$PENSTOCK" bench --json --seconds 1 --depth 4 "$NAMESPACE/1"
    local before started=$SECONDS
    before=$(status_of '.disks[0].reads')
    "$PENSTOCK" bench --seconds 1 --depth 4 "$LUN/0"
    expect_end nvme 0
    (($(status_of '.disks[0].reads') - before <= 100 * (SECONDS - started + 1) + 11))
}

neither_end_spins_while_it_waits() {
    serve_disks "ram: 64M, max_mib_per_s: 1"
    start_process slow "$PENSTOCK" copy "$LUN/0" slow.img
    wait_until 60 waiting_for limit
    local name
    for name in slow main; do
        wait_until 20 is_mostly_asleep "$(process_id "$name")"
    done
}

used_ticks() { # PID
    awk '{ print $14 + $15 }' "/proc/$1/stat"
}

is_mostly_asleep() { # PID
    local before
    before=$(used_ticks "$1")
    sleep 0.5
    (($(used_ticks "$1") - before <= 2))
}

bad_limits_are_refused() {
    local keys
    for keys in 'max_iops: 9' 'max_iops: -1' 'max_iops: 10000001' 'max_mib_per_s: 1.5'; do
        configure "ram: 1M, $keys"
        expect_refusal 2 "${keys%:*} is .*but must be" check "$CONFIG"
    done
    configure "passthrough: missing, max_iops: 10"
    expect_refusal 2 'max_iops does not apply' check "$CONFIG"
}

check "a copy made during a freeze is of one moment" a_copy_made_meanwhile_is_of_one_moment
check "the exit status is the command's, and no shell is used" the_status_is_the_commands
check "a mistake runs nothing" mistakes_run_nothing
check "a failed flush runs nothing" a_failed_flush_runs_nothing
check "a command that hangs is ended, and not trusted" a_command_that_hangs_is_not_trusted
check "the caller's death thaws the disk" the_callers_death_thaws
check "other disks, commands and freezes go on" other_work_goes_on_from_inside
check "a frozen disk is not reopened, resized or taken offline" a_frozen_disk_is_not_taken_away
check "a freeze that a stop cuts short is not trusted" a_stop_of_the_server_is_not_trusted
if [[ -n ${SLOW:-} ]]; then
    check "overlapping freezes hold for 20 s at most" overlapping_freezes_hold_for_20_s_at_most
else
    skip "overlapping freezes hold for 20 s at most" "it runs with SLOW=1"
fi
check "a limit binds both protocols, and changes without reopening" a_limit_changes_without_reopening
check "neither a copy nor the server spins at a limit" neither_end_spins_while_it_waits
check "bad limits are refused" bad_limits_are_refused
finish
