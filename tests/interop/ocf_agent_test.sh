#!/usr/bin/env bash
# The OCF resource agent, under ocf-tester and by hand.
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"

AGENT=$ROOT/packaging/ocf/penstock
CONFLICT=18/00/0000
export HA_RSCTMP=$SCRATCH/run OCF_RESOURCE_INSTANCE=main OCF_RESKEY_binary=$PENSTOCK
export OCF_RESKEY_config=$CONFIG OCF_RESKEY_state=$SCRATCH/main.state
export OCF_RESKEY_log=$SCRATCH/agent.log OCF_RESKEY_options='--threads 1'

after_case() { # STATUS
    local status=0
    "$AGENT" stop || status=1
    (($1 == 0)) || show_logs
    [[ ! -e agent.log ]] || expect_no_sanitiser_report agent || status=1
    stop_all_servers || status=1
    rm -rf main.state agent.log ./*.img
    return "$status"
}

make_store() { # [MORE_DISKS]
    mkdir main.state
    write_config "{name: a, path: a.img, size: 1M, create: true}, ${1:-}" '{lun: 0, disk: a}'
}

# Like Pacemaker, this waits until nothing has the agent's output open.
expect_agent() { # STATUS ACTION [REASON_REGEX]
    local status=0 output
    output=$("$AGENT" "$2" 2>&1) || status=$?
    expect_equal "$2: $status" "$2: $1" || fail "$output"
    [[ -z ${3:-} ]] || expect_match "$output" "^ocf-exit-reason:.*$3"
}

expect_released() {
    flock --nonblock main.state/lock true
    expect_failure is_listening
    expect_agent 7 monitor
}

is_listening() {
    [[ -n $(ss -Hltn "sport = $PORT") ]]
}

# The tester looks for its DTD in /usr/share, and has another user read the agent.
ocf_tester_passes() {
    local root
    root=$(peer_root resource-agents libxml2-utils)
    make_store
    chmod 711 "$SCRATCH"
    install -m 755 "$AGENT" agent
    sed "s|^DATADIR=|&$root|" "$root/usr/sbin/ocf-tester" >ocf-tester
    expect_match "$(OCF_ROOT=$root/usr/lib/ocf PATH=$root/usr/bin:$PATH:/usr/sbin \
        sh ocf-tester -n main -o config="$CONFIG" "$SCRATCH/agent" 2>&1)" 'passed all tests'
}

a_node_without_the_store_is_only_stopped() {
    local OCF_RESKEY_config=$SCRATCH/store/penstock.yaml
    export OCF_RESKEY_config
    expect_agent 7 monitor
    OCF_RESKEY_binary=/missing expect_agent 7 monitor
    expect_agent 0 validate-all
    expect_agent 0 stop
    expect_agent 7 reload
    OCF_CHECK_LEVEL=10 expect_agent 5 validate-all 'mount the store'
    expect_agent 5 start 'mount the store'
    expect_failure test -e main.state
}

mistakes_get_their_status_and_reason() {
    make_store
    OCF_RESKEY_state='' expect_agent 6 start 'set state'
    OCF_RESKEY_state='' expect_agent 0 stop
    OCF_RESKEY_config=relative expect_agent 6 validate-all 'set config'
    OCF_RESKEY_binary=/missing expect_agent 5 start 'not installed'
    OCF_RESKEY_log=/missing/log expect_agent 1 start 'cannot write /missing/log'
    OCF_RESKEY_options=--misspelt expect_agent 2 start 'refused its options'
    expect_agent 3 promote
    echo 'misspelt: 1' >>"$CONFIG"
    expect_agent 2 validate-all 'penstock.yaml:8.*misspelt'
    expect_agent 2 start 'penstock.yaml:8.*misspelt'
    expect_agent 7 monitor
}

a_busy_port_fails_the_start() {
    make_store
    start_server other ram:1M --port "$PORT"
    expect_agent 1 start 'exited with status 1; see .*agent.log'
}

a_bad_disk_or_file_is_no_outage() {
    make_store '{name: b, path: missing.img}'
    expect_agent 0 start
    expect_equal "$(status_of '.disks[1].state')" offline
    expect_agent 0 monitor
    echo 'misspelt: 1' >>"$CONFIG"
    expect_agent 0 monitor
    expect_agent 1 reload misspelt
    expect_agent 0 stop
    expect_agent 0 start
    has_size "$LUN/0" $((1 << 20))
}

reload_applies_the_file() {
    local pid
    make_store
    expect_agent 0 start
    pid=$(status_of .pid)
    sed -i 's/size: 1M/size: 2M/' "$CONFIG"
    expect_agent 0 reload
    wait_until 30 has_size "$LUN/0" $((2 << 20))
    expect_equal "$(status_of .pid)" "$pid"
    expect_agent 0 stop
    expect_released
}

a_hung_server_fails_and_is_killed() {
    make_store
    expect_agent 0 start
    kill -s STOP "$(status_of .pid)"
    OCF_RESKEY_CRM_meta_timeout=2000 expect_agent 1 monitor 'does not answer'
    OCF_RESKEY_CRM_meta_timeout=5000 expect_agent 0 stop
    expect_released
}

a_server_that_was_started_by_hand_is_found() {
    make_store
    start_server main --config "$CONFIG"
    expect_agent 0 monitor
    expect_agent 0 stop
    expect_released
    stop_server main
}

a_reused_process_id_is_left_alone() {
    start_process bystander sleep 600
    mkdir -p run
    echo "$(process_id bystander) 1" >run/penstock-main.pid
    expect_agent 1 monitor 'has died'
    expect_agent 0 stop
    expect_equal "$(end_process bystander KILL)" 137
}

# socat stands for journald, in a /run of the agent's own.
the_log_goes_to_the_journal() {
    make_store
    mkdir -p fake-run/systemd/journal
    start_process journal socat -u UNIX-LISTEN:fake-run/systemd/journal/stdout -
    wait_until 30 test -S fake-run/systemd/journal/stdout
    # shellcheck disable=SC2016
    OCF_RESKEY_log='' unshare --mount --map-root-user sh -ec 'mount --bind fake-run /run; "$0" start' "$AGENT"
    wait_until 30 grep -qx ready journal.out
    expect_equal "$(head -n 1 journal.out)" penstock-main
    expect_agent 0 stop
    expect_released
}

has_failed() {
    ! "$AGENT" monitor
}

a_crash_loses_no_reservation_or_write() {
    make_store '{name: b, path: b.img, size: 1M, create: true, write_cache: true}'
    expect_agent 0 start
    expect_equal "$(status_of '[.disks[].write_cache] | join(" ")')" 'off on'
    hold first "$HOST1"
    expect_answers first 'reserve-without-aptpl 0' good
    kill -s KILL "$(status_of .pid)"
    end_process first KILL >/dev/null
    wait_until 30 has_failed
    expect_agent 0 stop
    expect_released
    expect_agent 0 start
    hold second "$HOST2"
    expect_answers second 'write 0' "$CONFLICT"
    control reservations a --clear
    expect_equal "$(ls main.state/reservations)" ""
}

check "ocf-tester passes" ocf_tester_passes
check "a node without the store is only stopped" a_node_without_the_store_is_only_stopped
check "mistakes get their status and reason" mistakes_get_their_status_and_reason
check "a busy port fails the start" a_busy_port_fails_the_start
check "a bad disk or file fails no monitor or start" a_bad_disk_or_file_is_no_outage
check "reload applies the file" reload_applies_the_file
check "a hung server fails its monitor, and stop kills it" a_hung_server_fails_and_is_killed
check "a server that was started by hand is found" a_server_that_was_started_by_hand_is_found
check "a reused process id is left alone" a_reused_process_id_is_left_alone
if command -v systemd-cat >/dev/null; then
    check "the log goes to the journal" the_log_goes_to_the_journal
else
    skip "the log goes to the journal" "systemd is not installed"
fi
check "a crash loses no reservation, and writes are not cached" a_crash_loses_no_reservation_or_write
finish
