#!/usr/bin/env bash
# `status --check`, and the key `metrics`.
. "$(dirname "$0")/alerting_lib.sh"

A='{name: a, path: a.img, size: 1M, create: true}'
A0='{lun: 0, disk: a}'
ABSENT=192.0.2.77 # an address that this machine lacks; it is only ever bound

serve() { # [LINE]...
    rm -rf a.img main.state
    write_config "$A" "$A0"
    add_to_config "$@"
    start_server main --config "$CONFIG" --fallback
}

every_cause_is_named_until_it_is_cured() {
    write_config "$A, "'{name: "b\e[2J\nok", path: missing.img}' "$A0" '' \
        "$PORTAL, {listen: '$ABSENT:$PORT'}"
    add_export "$SCRATCH/missing"
    add_to_config "metrics: '$ABSENT:$METRICS_PORT'"
    start_server main --config "$CONFIG"
    expect_problems 'disk export listener metrics' "the disk 'b.*' is offline: .*missing.img" \
        "the export '$SCRATCH/missing' is offline: ." "listener address $ABSENT:$PORT .*cannot listen" \
        "metrics address $ABSENT:$METRICS_PORT "
    expect_no_match "$(<check.txt)" '[[:cntrl:]]|^ok'
    expect_equal "$(jq -r '.problems[1].name, .disks[0].state' check.json)" "$SCRATCH/missing"$'\nonline'
    control status >/dev/null
    write_config "$A" "$A0"
    control apply "$CONFIG"
    expect_no_problem
    expect_equal "$(control status --check --json | jq -c .problems)" '[]'
    control offline a
    expect_problems disk 'taken offline'
}

an_invalid_file_fails_and_a_changed_one_does_not() {
    serve
    add_to_config 'memory: 1G'
    expect_no_problem
    expect_match "$(<check.txt)" 'a restart would change'
    add_to_config 'disk: []'
    expect_problems configuration 'file is invalid: .*penstock.yaml:[0-9]+'
    rm "$CONFIG"
    expect_problems configuration 'penstock.yaml'
}

a_server_on_its_fallback_fails() {
    serve "$METRICS_KEY"
    stop_server main
    cp "$CONFIG" good.yaml
    add_to_config 'oops: 1'
    start_server main --config "$CONFIG" --fallback
    expect_problems 'fallback configuration' 'runs its last good configuration' "unknown key 'oops'"
    expect_match "$(control status)" "FALLBACK.*unknown key 'oops'"
    metric_is configuration_fallback 1
    cp good.yaml "$CONFIG"
    expect_problems fallback
    control apply "$CONFIG"
    expect_no_problem
    metric_is configuration_fallback 0
    metric_is configuration_unsaved 0
    local copy=(main.state/last*)
    rm "${copy[0]}" && mkdir "${copy[0]}"
    control apply "$CONFIG"
    expect_problems last_good 'out of date'
    metric_is configuration_unsaved 1
}

provision_b() {
    rm -f b.img
    serve "$METRICS_KEY"
    control_disk create b --path "$SCRATCH/b.img" --size 1M
    control_disk map b --target "$TARGET" --host "$HOST1"
    cp "$CONFIG" good.yaml
}

control_disk() { # SUBCOMMAND ARGUMENT...
    "$PENSTOCK" disk "$@" --state main.state
}

a_file_that_contradicts_a_record_is_invalid() {
    provision_b
    expect_no_problem
    expect_equal "$(status_of '[.configuration.differs, (.disks | length)] | tojson')" '[false,2]'
    write_config "$A, {name: c, ram: 1M}" "$A0"
    expect_no_problem
    write_config "$A, {name: b, ram: 1M}" "$A0"
    expect_problems configuration "file is invalid: .*'b'"
    sed "s/$TARGET/$TARGET-2/" good.yaml >"$CONFIG"
    expect_problems configuration "file is invalid: .*$TARGET"
}

a_record_that_is_not_served_fails() {
    provision_b
    metric_is configuration_record_problems 0
    stop_server main
    sed -i "s/$TARGET/$TARGET-2/" "$CONFIG"
    start_server main --config "$CONFIG"
    expect_problems record "record is not served: .*$TARGET"
    metric_is configuration_record_problems 1
    add_to_config 'memory: 1G'
    expect_problems record
    cp good.yaml "$CONFIG"
    control apply "$CONFIG"
    expect_no_problem
    stop_server main
    find main.state/provisioned/hosts -type f -exec truncate -s 9 {} +
    start_server main --config "$CONFIG"
    add_to_config 'memory: 1G'
    expect_problems record
}

a_disk_that_is_being_deleted_is_no_problem() {
    rm -rf ./*.img main.state
    write_config "$A" "$A0"
    start_with_held_syncs
    control_disk create b --path "$SCRATCH/b.img" --size 1M
    touch hold_fsync
    start_process delete control_disk delete b --remove-file
    wait_until 30 test ! -e b.img
    expect_no_problem
    expect_failure process_ended delete
    rm hold_fsync
    wait_until 30 process_ended delete
    expect_equal "$(end_process delete)" 0
}

an_idle_server_notices_a_deleted_file() {
    serve
    rm a.img
    wait_until 30 expect_status 1 control status --check
    expect_problems disk 'was deleted'
}

an_export_is_checked_without_any_client() {
    rm -rf a.img main.state
    mkdir late
    write_config "$A" "$A0"
    add_export "$SCRATCH/late/files"
    start_server main --config "$CONFIG"
    expect_problems export 'late/files.* is offline'
    mkdir late/files
    wait_until 30 control status --check
    mv late/files late/moved
    wait_until 30 expect_status 1 control status --check
    expect_problems export 'is offline: .*No such file.*; put its directory back'
    mv late/moved late/files
    wait_until 30 control status --check
}

a_missing_or_silent_server_fails() {
    rm -rf main.state
    expect_problems server 'no server is running'
    serve
    kill -STOP "$(process_id main)"
    timeout 60 "$PENSTOCK" status --state main.state --check --json >check.json || echo $? >code
    kill -CONT "$(process_id main)"
    expect_equal "$(<code)" 1
    expect_match "$(jq -r '.problems[].message' check.json)" 'has not answered for 10 s'
}

apply_with() { # [LINE]...
    write_config "$A" "$A0"
    add_to_config "$@"
    control apply "$CONFIG"
}

expect_metrics_on() { # PORT
    expect_match "$(scrape "$1")" '^penstock_disk_online\{disk="a"\} 1$'
    expect_equal "$(status_of '.metrics.address')" "127.0.0.1:$1"
}

apply_adds_moves_and_removes_metrics() {
    local other socket line
    other=$(free_port)
    serve
    expect_equal "$(status_of .metrics)" null
    expect_match "$(apply_with "$METRICS_KEY")" "^\+ metrics.*:$METRICS_PORT"
    expect_metrics_on "$METRICS_PORT"
    expect_equal "$(status_of .configuration.differs)" false
    exec {socket}<>"/dev/tcp/127.0.0.1/$METRICS_PORT"
    scrape >/dev/null # by now the server has accepted that connection too
    expect_match "$(apply_with "metrics: '127.0.0.1:$other'")" "^~ metrics.*:$other"
    expect_metrics_on "$other"
    expect_failure scrape
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&"$socket"
    read -r -t 30 line <&"$socket" || true
    expect_no_match "${line:-}" ' 200 '
    write_config "$A" "$A0"
    expect_equal "$(status_of .configuration.differs)" true
    expect_match "$(apply_with)" '^- metrics'
    expect_failure scrape "$other"
}

a_failed_apply_leaves_metrics_and_portals_alone() {
    local taken spare
    taken=$(free_port) spare=$(free_port)
    start_server other ram:1M --port "$taken"
    serve "$METRICS_KEY"
    write_config "$A" "$A0" '' "{listen: '127.0.0.1:$spare'}"
    add_to_config "metrics: '127.0.0.1:$taken'"
    expect_status 1 control apply "$CONFIG" 2>message
    expect_match "$(<message)" 'metrics: .*in use'
    expect_metrics_on "$METRICS_PORT"
    has_size "$LUN/0" 1048576
    write_config "$A" "$A0" '' "$PORTAL, {listen: '127.0.0.1:$taken'}"
    add_to_config "metrics: '127.0.0.1:$spare'"
    expect_status 1 control apply "$CONFIG"
    expect_metrics_on "$METRICS_PORT"
    expect_failure scrape "$spare"
}

metrics_and_a_portal_can_swap_ports() {
    serve "$METRICS_KEY"
    write_config "$A" "$A0" '' "{listen: '127.0.0.1:$METRICS_PORT'}"
    add_to_config "metrics: '127.0.0.1:$PORT'"
    control apply "$CONFIG"
    expect_metrics_on "$PORT"
    has_size "iscsi://127.0.0.1:$METRICS_PORT/$TARGET/0" 1048576
}

a_busy_metrics_port_keeps_no_disk_down() {
    start_server other ram:1M --port "$METRICS_PORT"
    serve "$METRICS_KEY"
    has_size "$LUN/0" 1048576
    expect_problems metrics 'in use'
    stop_server other
    wait_until 30 logged 'now serving metrics'
    expect_metrics_on "$METRICS_PORT"
}

the_option_overrules_the_key() {
    local other
    other=$(free_port)
    write_config "$A" "$A0"
    add_to_config "$METRICS_KEY"
    start_server main --config "$CONFIG" --metrics "127.0.0.1:$other"
    expect_failure scrape
    apply_with
    expect_metrics_on "$other"
}

a_bad_metrics_address_is_refused() {
    local value
    for value in 9287 127.0.0.1 localhost:9287 127.0.0.1:0 127.0.0.1:65536; do
        write_config "$A" "$A0"
        add_to_config "metrics: '$value'"
        expect_refusal 2 'penstock.yaml:[0-9]+.*metrics.*address and a port' check "$CONFIG"
    done
    write_config "$A" "$A0"
    add_to_config "metrics: '0.0.0.0:$PORT'"
    expect_refusal 2 'choose another port' check "$CONFIG"
    mkdir -p parts
    printf 'version: 1\n%s\n' "$METRICS_KEY" >parts/metrics.yaml
    write_config "$A" "$A0"
    add_to_config 'include: parts'
    expect_refusal 2 'metrics.yaml.*main file' check "$CONFIG"
}

check "every cause is named, until it is cured" every_cause_is_named_until_it_is_cured
check "an invalid file fails the check, and a changed one does not" an_invalid_file_fails_and_a_changed_one_does_not
check "a server on its fallback fails the check" a_server_on_its_fallback_fails
check "a file that contradicts a record is invalid" a_file_that_contradicts_a_record_is_invalid
check "a record that is not served fails the check" a_record_that_is_not_served_fails
check "a disk that is being deleted is no problem" a_disk_that_is_being_deleted_is_no_problem
check "an idle server notices a deleted file" an_idle_server_notices_a_deleted_file
check "an export is checked without any client" an_export_is_checked_without_any_client
check "a missing or silent server fails the check" a_missing_or_silent_server_fails
check "apply adds, moves and removes metrics" apply_adds_moves_and_removes_metrics
check "a failed apply leaves metrics and portals alone" a_failed_apply_leaves_metrics_and_portals_alone
check "metrics and a portal can swap ports" metrics_and_a_portal_can_swap_ports
check "a busy metrics port keeps no disk down" a_busy_metrics_port_keeps_no_disk_down
check "--metrics overrules the key" the_option_overrules_the_key
check "a bad metrics address is refused" a_bad_metrics_address_is_refused
finish
