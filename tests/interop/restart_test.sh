#!/usr/bin/env bash
# `penstock restart`: what passes to the new program, and what keeps the old one running.
# threaded
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/interop/controller_lib.sh"

DISK='{name: a, path: a.img, size: 1M, create: true}'
SUBSYSTEM=nqn.2026-12.test:store
NFS_PORT=$(free_port)
VERSION=$("$PENSTOCK" --version)

after_case() { # STATUS
    (($1 == 0)) || show_logs
    rm -f hold hold_fsync fail
    stop_all_servers && find "$SCRATCH" -mindepth 1 ! -name case-output -delete
}

# Replaces the server's program as a package does, by a rename.
install_program() {
    cp "$PENSTOCK" bin/new && mv bin/new bin/penstock
}

# install_script CHECK [TAKEOVER]: a program that runs those commands, and then the real one.
install_script() {
    # shellcheck disable=SC2016 # The script expands it.
    printf '#!/bin/bash\nif ((PENSTOCK_HANDOVER == 0)); then %s; else %s; fi\nexec %q "$@"\n' \
        "$1" "${2:-:}" "$PENSTOCK" >bin/new
    chmod +x bin/new && mv bin/new bin/penstock
}

start_installed() { # ARGUMENT...
    mkdir -p bin && install_program
    PENSTOCK=$SCRATCH/bin/penstock start_server main "$@"
}

serve() { # [ARGUMENT...]
    write_config "$DISK" '{lun: 0, disk: a}'
    start_installed --config "$CONFIG" "$@"
}

serve_with_held_syncs() {
    ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD=$BUILD/tests/interop/held_sync.so serve
}

serve_export() { # [ARGUMENT...]
    mkdir -p export
    truncate -s 1M a.img
    start_installed a.img --port "$PORT" --export export --nfs-port "$NFS_PORT" \
        --nfs-rdma-port "$(free_port)" "$@"
}

restart() { # [OPTION...]
    local output
    output=$(control restart "$@")
    expect_equal "${output##*$'\n'}" "$VERSION is serving"
    echo "$output"
}

# The host "first" must be logged in, and keeps its connection.
expect_no_restart() { # REGEX [OPTION...]
    expect_status 1 control restart "${@:2}" 2>message
    expect_match "$(<message)" "$1"
    expect_answers first 'ready 0' good
}

running_file() {
    stat -Lc %i "/proc/$(process_id main)/exe"
}

# With their inode numbers, which differ for a socket that was bound again.
listening_sockets() {
    { ss -Hltunep && ss -Hlxp | awk '{ print "ino:" $6, $0 }'; } |
        grep "pid=$(process_id main)," | grep -oE '\bino:[0-9]+' | sort
}

descriptors() {
    find "/proc/$(process_id main)/fd" -type l -printf '%l\n' | sed 's/\[[0-9]*\]//' | sort
}

has_descriptors_only_from() { # LIST
    ! comm -23 <(descriptors) - <<<"$1" | grep .
}

the_installed_program_takes_over() {
    local sockets before serial metrics_port
    metrics_port=$(free_port)
    serve_export --nvme-port "$(free_port)" --srp-port "$(free_port)" \
        --metrics "127.0.0.1:$metrics_port" 9>inherited
    sockets=$(listening_sockets) before=$(descriptors | grep -v inherited)
    expect_equal "$(wc -l <<<"$sockets")" 7
    serial=$(serial_of "$(server_url main iscsi)")
    for _ in 1 2; do
        install_program
        restart
        expect_equal "$(running_file)" "$(stat -c %i bin/penstock)"
        expect_equal "$(listening_sockets)" "$sockets"
        wait_until 10 has_descriptors_only_from "$before"
    done
    expect_failure flock -n main.state/lock true
    expect_equal "$(serial_of "$(server_url main iscsi)")" "$serial"
    expect_match "$(curl -s "http://127.0.0.1:$metrics_port/metrics")" penstock_
    expect_equal "$(grep -c '^ready' main.out)" 1
}

a_symbolic_link_is_followed_afresh() {
    mkdir bin && cp "$PENSTOCK" one && cp "$PENSTOCK" two && ln -s ../one bin/penstock
    write_config "$DISK" '{lun: 0, disk: a}'
    PENSTOCK=bin/penstock start_server main --config "$CONFIG"
    ln -sf ../two bin/penstock
    restart
    expect_equal "$(running_file)" "$(stat -c %i two)"
}

own_client_writes_through_restarts() {
    local scheme schemes=(iscsi iser srp 'nvme\+tcp' 'nvme\+rdma') index=0
    truncate -s 1M {0..4}.img
    start_installed {0..4}.img --port "$PORT" --nvme-port "$(free_port)" --srp-port "$(free_port)"
    for scheme in "${schemes[@]}"; do
        start_process "host$index" "$BUILD/tests/interop/busy_host" rewrite enough 60 \
            "$(server_url main "$scheme" $((index + 1)))"
        wait_until 30 grep -q busy "host$((index++)).out"
    done
    for _ in 1 2 3; do restart; done
    touch enough
    for index in {0..4}; do
        wait_until 60 process_ended "host$index"
        expect_equal "$(end_process "host$index")" 0
        expect_equal "$(head -c 131072 "$index.img" | tr -d Z | wc -c)" 0
    done
}

# One command comes during the check, and the others while no program is running.
commands_and_hosts_wait() {
    local name
    serve
    install_script 'touch checking; until [[ -e checked ]]; do sleep 0.02; done' \
        'touch between; until [[ -e go ]]; do sleep 0.02; done'
    start_process restart control restart
    wait_until 30 test -e checking
    start_process early control flush a
    control status >/dev/null
    touch checked
    wait_until 30 test -e between
    expect_failure flock -n main.state/lock true
    start_process late control status
    start_process host iscsi-inq "$LUN/0"
    wait_until 30 eval "ss -Hltn 'sport = $PORT' | grep -q '^LISTEN *1 '"
    expect_failure process_ended restart
    touch go
    for name in restart early late host; do
        wait_until 30 process_ended "$name"
        expect_equal "$name $(end_process "$name")" "$name 0"
    done
    expect_match "$(<early.out)" 'was flushed'
}

a_program_that_fails_its_check_changes_nothing() {
    serve
    hold first "$HOST1"
    rm bin/penstock
    expect_no_restart 'cannot run .*bin/penstock: No such file' --force
    install_script 'exit 0'
    expect_no_restart 'cannot take over from this server' --force
    install_script 'unset PENSTOCK_HANDOVER' # as a release from before this command
    expect_no_restart 'cannot take over .* stop and start it instead'
    install_script 'kill -KILL $$'
    expect_no_restart 'killed by signal 9'
    install_script 'set -- "$@" --withdrawn'
    expect_no_restart 'unknown option.*--withdrawn'
    install_script 'exec <<<"{\"version\": 2}"'
    expect_no_restart 'hand-over has version 2'
}

a_check_that_hangs_is_ended() {
    serve
    hold first "$HOST1"
    install_script 'echo $$ >checker; sleep 1000'
    expect_no_restart 'did not finish its check in 10 seconds'
    expect_failure test -d "/proc/$(<checker)"
}

an_invalid_file_is_refused_even_with_fallback() {
    serve --fallback
    hold first "$HOST1"
    echo 'disk: oops' >>"$CONFIG"
    expect_no_restart 'check failed: .*penstock.yaml' --force
    kill_server main
    start_installed --config "$CONFIG" --fallback
    expect_status 1 control restart
    sed -i '$d' "$CONFIG"
    restart
    expect_equal "$(size_of "$LUN/0")" 1048576
}

state_listing() {
    find main.state -type f -printf '%p %s %T@\n' | sort
}

expect_record_is_checked() { # FILE CONTENT REGEX
    local before
    [[ ! -e $1 ]] || cp "$1" saved
    printf '%b' "$2" | install -D /dev/stdin "$1"
    before=$(state_listing)
    expect_no_restart "$3" --force
    expect_equal "$(state_listing)" "$before"
    if [[ -e saved ]]; then mv saved "$1"; else rm "$1"; fi
}

every_kind_of_record_is_checked() {
    local medium later='\0\0\0\x09' other_id=00112233445566778899aabbccddeeff
    serve_export --name "$TARGET"
    hold first "$HOST1"
    medium=$(echo main.state/media/*)
    expect_record_is_checked main.state/server.json '{"version": 9}' 'later version'
    expect_record_is_checked main.state/server.json "{\"version\": 1, \"id\": \"$other_id\"}" identity
    expect_record_is_checked "$medium" '{"version": 9}' 'media/.*later version'
    expect_record_is_checked "${medium/media/reservations}" PSTKRESV 'reservation file'
    "$PENSTOCK" disk create made --path made.img --size 1M --state main.state
    expect_record_is_checked "$(find main.state/provisioned -type f | head -n 1)" '{"version": 9}' \
        'provisioned/.*later'
    expect_record_is_checked main.state/nfs/handle-key "$later" handle-key
    expect_record_is_checked main.state/nfs/v4-clients "$later" v4-clients
    expect_record_is_checked main.state/nfs/nlm/0123456789abcdef "$later" nlm/0123
    expect_record_is_checked main.state/nfs/mount-0123456789abcdef '9\n/' mount-0123
    restart
}

expect_return_to_the_old_program() { # REGEX CHECK TAKEOVER
    local before sockets
    before=$(running_file) sockets=$(listening_sockets)
    install_script "$2" "$3"
    expect_status 1 control restart >output 2>message
    expect_match "$(<message)" "did not start: .*$1"
    expect_equal "$(tail -n 1 output)" "$VERSION is serving again"
    expect_equal "$(running_file) $(<"/proc/$(process_id main)/comm")" "$before penstock"
    expect_equal "$(listening_sockets)" "$sockets"
    expect_equal "$(size_of "$LUN/0")" 1048576
}

# The next reader of the configuration gets once.yaml, and any later one the real file.
read_once() {
    mv penstock.yaml real.yaml && mkfifo penstock.yaml
    # shellcheck disable=SC2094 # The pipe is open by the time that it is replaced.
    { mv real.yaml penstock.yaml && cat once.yaml; } >penstock.yaml &
}

the_old_program_returns_if_the_new_one_cannot_start() {
    local busy_port
    busy_port=$(free_port)
    serve
    expect_return_to_the_old_program 'Permission denied' 'chmod -x bin/penstock' :
    echo 'disk: oops' >once.yaml
    expect_return_to_the_old_program penstock.yaml : "$(declare -f read_once); read_once"
    start_process squatter socat "TCP-LISTEN:$busy_port,bind=127.0.0.1" -
    wait_until 30 port_is_listening "$busy_port"
    sed "s/:$PORT/:$busy_port/" "$CONFIG" >once.yaml
    expect_return_to_the_old_program 'already in use' : "$(declare -f read_once); read_once"
    install_program
    restart
    expect_equal "$(running_file)" "$(stat -c %i bin/penstock)"
}

a_changed_file_is_applied_first() {
    local other_port
    other_port=$(free_port)
    serve
    hold first "$HOST1"
    write_config '{name: b, path: b.img, size: 1M, create: true}' '{lun: 0, disk: b}'
    expect_no_restart "must be applied first.*remove the disk 'a'" --force
    write_config "$DISK" '{lun: 0, disk: a}' '' "{listen: \"127.0.0.1:$other_port\"}"
    expect_match "$(restart)" "^\+ .*$other_port"
    expect_failure port_is_listening "$PORT"
    port_is_listening "$other_port"
}

port_is_listening() { # PORT
    ss -Hltn "sport = $1" | grep -q .
}

# The new program reads another file, as if only it had accepted a change.
a_port_that_the_new_program_lacks_is_closed() {
    local other_port
    other_port=$(free_port)
    serve
    sed "s/:$PORT/:$other_port/" "$CONFIG" >other.yaml
    install_script : 'set -- serve --config other.yaml --state main.state'
    restart
    expect_failure port_is_listening "$PORT"
    port_is_listening "$other_port"
}

a_file_applied_to_a_command_line_is_not_undone() {
    truncate -s 1M a.img
    start_installed a.img --port "$PORT"
    write_config "$DISK" '{lun: 0, disk: a}'
    control apply "$CONFIG"
    hold first "$HOST1"
    expect_no_restart 'started without --config' --force
}

a_ram_disk_needs_force() {
    write_config '{name: a, ram: 1M}' '{lun: 0, disk: a}'
    start_installed --config "$CONFIG"
    hold first "$HOST1"
    expect_no_restart "would lose the content of the RAM disk 'a'.*--force"
    expect_match "$(restart --force)" "^! this loses the content of the RAM disk 'a'"
}

a_reservation_needs_force() { # COMMAND REGEX
    serve
    hold first "$HOST1"
    expect_answers first "$1 0" good
    expect_no_restart "would lose .*$2"
    restart --force
    expect_no_match "$(control reservations a)" 'RESERVE|key'
}

nvme_keys_need_force_without_ptpl() {
    truncate -s 1M a.img
    start_installed a.img --port "$(free_port)" --nvme-port "$PORT" --nqn "$SUBSYSTEM"
    start_controller one "$PORT" "$SUBSYSTEM"
    answers one register good
    expect_status 1 control restart
    answers one unregister good
    answers one reserve good
    restart
    expect_match "$(control reservations a.img)" 'write exclusive'
}

a_key_that_comes_during_the_check_is_kept() {
    serve
    hold first "$HOST1"
    install_script 'echo reserve-without-aptpl 0 >first.in; read -r <first.answers'
    expect_no_restart 'would lose the keys'
    expect_match "$(control reservations a)" 'write exclusive'
}

# A control client that sends nothing keeps the old program serving for a second more.
no_key_is_granted_after_the_last_check() {
    serve
    hold first "$HOST1"
    start_process silent socat -d -d -u UNIX-CONNECT:main.state/control -
    wait_until 30 grep -q 'starting data transfer' silent.log
    start_process restart control restart
    wait_until 30 grep -q 'restarting with' main.log
    echo 'reserve-without-aptpl 0' 1<>first.in
    expect_no_match "$(next_answer first)" good
    wait_until 30 process_ended restart
    expect_equal "$(end_process restart)" 0
}

a_frozen_disk_is_refused() {
    serve
    expect_status 1 "$PENSTOCK" disk freeze a --state main.state -- \
        "$PENSTOCK" restart --force --state main.state 2>message
    expect_match "$(<message)" "the disk 'a' is frozen"
    restart
}

what_is_offline_stays_so() {
    serve_export
    control offline a.img
    control offline export
    restart
    expect_equal "$(status_of '[.disks[0].state, .exports[0].state] | join(" ")')" 'offline offline'
    expect_no_match "$(descriptors)" "a.img|$SCRATCH/export"
    control online a.img
    control online export
}

a_failed_flush_keeps_its_disk_offline() {
    serve_with_held_syncs
    hold first "$HOST1"
    expect_answers first 'write 0' good
    install_script 'touch fail' 'rm fail'
    expect_status 1 control restart >output 2>message
    expect_match "$(<output)" "^! the disk 'a' is offline: .*cached writes may be lost"
    expect_match "$(<message)" 'has restarted, but a flush had failed'
    expect_failure size_of "$LUN/0"
    control offline a
    control online a
    expect_equal "$(size_of "$LUN/0")" 1048576
}

a_hung_disk_is_refused() {
    serve_with_held_syncs
    hold first "$HOST1"
    expect_answers first 'write 0' good
    touch hold
    expect_no_restart "storage of 'a' has not finished its work in 20 seconds" --force
    rm hold
    restart
}

feed_writer() { # MIB_BEFORE
    timeout 30 head -c 8M /dev/urandom >&8
    wait_until 30 eval "find export -type f -size +$1M | grep -q ."
}

# The client dies before it commits, so no call waits for the file system.
serve_hung_export() {
    ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD=$BUILD/tests/interop/held_sync.so \
        serve_export --name "$TARGET" --insecure
    hold first "$HOST1"
    chmod 777 export
    mkfifo data
    exec 8<>data
    start_process writer "$PENSTOCK" copy data "nfs://127.0.0.1:$NFS_PORT$SCRATCH/export/file"
    feed_writer 0
    touch hold_fsync
    feed_writer 8
    end_process writer KILL
}

disks_are_served_while_an_export_is_synced() {
    serve_hung_export
    start_process restart control restart
    sleep 1 # a restart that did not wait would have closed the connection by now
    expect_answers first 'ready 0' good
    expect_failure logged 'restarting with'
    rm hold_fsync
    wait_until 30 process_ended restart
    expect_equal "$(end_process restart)" 0
}

a_hung_export_is_refused() {
    serve_hung_export
    expect_no_restart "storage of '$SCRATCH/export' has not finished its work" --force
    rm hold_fsync
    restart
}

metrics_follow_the_file() {
    local first second port
    first=$(free_port) second=$(free_port)
    serve
    for port in "$first" "$second"; do
        sed -i '/^metrics:/d' "$CONFIG"
        echo "metrics: 127.0.0.1:$port" >>"$CONFIG"
        restart
        expect_match "$(curl -s "http://127.0.0.1:$port/metrics")" penstock_
    done
    expect_failure port_is_listening "$first"
}

systemd_hears_of_a_reload() {
    start_process manager socat -u UNIX-RECV:notify -
    wait_until 30 test -S notify
    NOTIFY_SOCKET=$SCRATCH/notify serve
    restart
    stop_server main
    wait_until 30 grep -q STOPPING manager.out
    expect_equal "$(<manager.out)" READY=1RELOADING=1READY=1STOPPING=1
}

a_stop_during_the_restart_is_obeyed() {
    serve
    install_script : 'kill -TERM $$'
    control restart || true
    wait_until 30 process_ended main
    stop_server main
    expect_failure port_is_listening "$PORT"
}

check "the installed program takes over the process, its sockets and no other descriptor" \
    the_installed_program_takes_over
check "a symbolic link to the program is followed afresh" a_symbolic_link_is_followed_afresh
check "Penstock's client writes through restarts on every block protocol" \
    own_client_writes_through_restarts
check "commands and hosts wait for the new program, and the lock is held" commands_and_hosts_wait
check "a program that fails its check changes nothing" a_program_that_fails_its_check_changes_nothing
check "an invalid file is refused, even with --fallback" an_invalid_file_is_refused_even_with_fallback
check "every kind of record is checked, and none is changed" every_kind_of_record_is_checked
check "the old program returns if the new one cannot start" \
    the_old_program_returns_if_the_new_one_cannot_start
check "a changed file is applied first, and takes no disk from a host" a_changed_file_is_applied_first
check "a port that the new program lacks is closed" a_port_that_the_new_program_lacks_is_closed
check "a file applied to a command line's server is not undone" \
    a_file_applied_to_a_command_line_is_not_undone
check "a RAM disk needs --force" a_ram_disk_needs_force
check "a key without APTPL needs --force" a_reservation_needs_force reserve-without-aptpl 'without APTPL'
check "a RESERVE needs --force" a_reservation_needs_force hold RESERVE
check "an NVMe key needs --force only without PTPL" nvme_keys_need_force_without_ptpl
check "a key that comes during the check is kept" a_key_that_comes_during_the_check_is_kept
check "no key is granted after the last check" no_key_is_granted_after_the_last_check
check "a frozen disk is refused" a_frozen_disk_is_refused
check "disks and exports that are offline by command stay so" what_is_offline_stays_so
check "a failed flush keeps its disk offline" a_failed_flush_keeps_its_disk_offline
check "disks are served while an export is synced" disks_are_served_while_an_export_is_synced
check "metrics follow the file through restarts" metrics_follow_the_file
check "systemd hears of a reload" systemd_hears_of_a_reload
check "a stop during the restart is obeyed" a_stop_during_the_restart_is_obeyed
if [[ -n ${SLOW:-} ]]; then
    check "a check that hangs is ended" a_check_that_hangs_is_ended
    check "a hung disk is refused" a_hung_disk_is_refused
    check "a hung export is refused" a_hung_export_is_refused
else
    skip "a check that hangs is ended" "it takes 10 s; set SLOW=1"
    skip "a hung disk is refused" "it takes 20 s; set SLOW=1"
    skip "a hung export is refused" "it takes 20 s; set SLOW=1"
fi
finish
