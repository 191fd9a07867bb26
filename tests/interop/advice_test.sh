#!/usr/bin/env bash
# Messages call things what they are, and advise only what their reader can do.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "the advice in messages" "its cases need root, for private mounts and a private network"
    finish
fi
enter_private_network "$@"
ip address add 192.0.2.1/24 dev lo
ip address add 192.0.2.2/24 dev lo
cd "$SCRATCH" || exit
mkdir mounted
SIMULATED="env ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD=$BUILD/tests/adapters/preload.so"

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers || return
    ! mountpoint -q mounted || umount mounted
    rm -rf main.state
}

write_config() { # DISKS [PORTALS [MORE]]
    printf '%s\n' 'version: 1' "disks: [$1]" 'targets:' '- name: iqn.2026-12.test:store' \
        "  portals: [${2:-"{listen: 127.0.0.1}"}]" '  initiators: [{name: "*"}]' "${3:-}" >config.yaml
}

refusal_of() { # ARGUMENT...
    expect_failure timeout 60 "$PENSTOCK" serve --state "$SCRATCH/main.state" "$@" 2>&1
}

status_of() { # JQ_FILTER
    "$PENSTOCK" status --state main.state --json | jq -r "$1"
}

doctor_on() { # ADAPTERS ARGUMENT...
    SIMULATED_ADAPTERS=$1 $SIMULATED "$PENSTOCK" doctor "${@:2}" || true # there is no rdma_cm
}

serve_on() { # ADAPTERS ARGUMENT...
    SIMULATED_ADAPTERS=$1 SERVER_WRAPPER=$SIMULATED start_server main "${@:2}"
}

doctor_advises_a_portal_for_a_file() {
    local report
    expect_match "$(doctor_on cxgb4)" 'is iWARP.*without --config, --iser-port'
    write_config ''
    report=$(doctor_on cxgb4 --config config.yaml)
    expect_match "$report" "cannot share 127.0.0.1:3260 with TCP; .*'protocols: \[iser\]'"
    expect_no_match "$report" '--iser-port'
    write_config '' '{listen: 127.0.0.1, protocols: [iscsi]}, {listen: "127.0.0.1:3261", protocols: [iser]}'
    expect_no_match "$(doctor_on cxgb4 --config config.yaml)" 'cannot share'
}

the_server_advises_a_portal_too() {
    expect_match "$(SIMULATED_ADAPTERS=cxgb4 $SIMULATED timeout 60 "$PENSTOCK" serve ram:1M \
        --listen 192.0.2.1 --allow all --rdma verbs 2>&1)" "'protocols: \[iser\]'.*--iser-port"
    write_config '' '{listen: 0.0.0.0}'
    serve_on 'mlx5 cxgb4,name=t1,address=192.0.2.1 cxgb4,name=t2,address=192.0.2.2' --config config.yaml
    has_logged main "leaves out the iWARP adapters t1, t2, which .*'protocols: \[iser\]'"
}

doctor_and_the_server_agree_on_an_old_kernel() {
    local old="$BUILD/tests/interop/without_io_uring --old" verdict
    verdict=$($old "$PENSTOCK" doctor | sed -n 's/^warning *\(io_uring.*\)/\1/p')
    expect_match "$verdict" 'not available.*Linux 5.15'
    mount -t tmpfs disks mounted # other file systems may not go through io_uring at all
    head -c 1M /dev/urandom >mounted/a.img
    SERVER_WRAPPER=$old start_server main mounted/a.img
    "$PENSTOCK" compare mounted/a.img "$(server_url main iscsi)"
    server_log main | grep -F "$verdict"
}

every_adapter_is_named() {
    local adapters='mlx5,name=a,address=192.0.2.1 mlx5,name=b,address=192.0.2.2 cxgb4,name=c'
    serve_on "$adapters" ram:1M --listen 0.0.0.0 --allow all --srp-port 5555
    has_logged main 'iSER on 0.0.0.0:3260 uses adapters a, b and built-in iWARP'
    has_logged main 'SRP on 0.0.0.0:5555 uses adapters a, b, c$'
    expect_equal "$(status_of '.listeners[0].rdma[0]')" 'adapters a, b'
    stop_server main
    serve_on "$adapters" ram:1M --listen 192.0.2.2 --allow all
    has_logged main 'uses adapter b$'
}

a_long_list_of_adapters_is_counted() {
    serve_on "$(printf 'mlx5,name=a_function_with_a_very_long_name_%s ' 1 2 3 4)" \
        ram:1M --listen 0.0.0.0 --allow all
    has_logged main 'name_3 and 1 more and built-in iWARP'
}

a_late_adapter_is_named() {
    serve_on "mlx5,name=a,address=192.0.2.1 mlx5,name=b,address=192.0.2.3,present=$SCRATCH/driver" \
        ram:1M --listen 0.0.0.0 --allow all
    touch driver
    ip address add 192.0.2.3/24 dev lo
    wait_until 30 has_logged main '0.0.0.0:3260 now listens on adapter b$'
    expect_equal "$(server_log main | grep -c 'now listens on adapter')" 1
}

a_missing_device_is_no_file() {
    local message
    message=$(refusal_of /dev/mapper/missing)
    expect_match "$message" "check its name with 'lsblk'"
    expect_no_match "$message" truncate
    expect_match "$(refusal_of /dev/shm/penstock-missing.img)" truncate
    truncate -s 1M a.img
    write_config '{name: a, path: a.img}, {name: b, path: /dev/mapper/missing}'
    start_server main --config config.yaml
    expect_equal "$(status_of '[.disks[].kind] | join(" ")')" 'file device'
}

# ProtectSystem=full does this to /etc, /usr and /boot.
read_only_paths_point_to_the_unit() {
    local top=/usr/local/src hint='systemd unit makes /etc, /usr and /boot read-only.*ReadWritePaths='
    mount -t tmpfs protected "$top"
    truncate -s 1M "$top/a.img"
    mount -o remount,ro "$top"
    ln -s "$top/a.img" link.img
    mount --bind "$top" mounted
    expect_match "$(refusal_of "$top/a.img")" "$hint"
    expect_match "$(refusal_of link.img)" "$hint"
    expect_match "$(refusal_of ram:1M --state "$top/state")" "$hint"
    expect_match "$(refusal_of mounted/a.img)" "system; make it writable, or .* configuration file"
    write_config "{name: b, path: $top/b.img, create: true, size: 1M}" '' \
        "exports: [{path: $top, clients: [{from: 127.0.0.1}]}]"
    start_server main --config config.yaml
    has_logged main "cannot create $top/b.img.*$hint"
    expect_match "$("$PENSTOCK" disk create c --path "$top/c.img" --size 1M --state main.state 2>&1)" "$hint"
    truncate -s 1M source.img
    "$PENSTOCK" disk create source --path source.img --state main.state
    expect_match "$("$PENSTOCK" disk clone source c --path "$top/c.img" --state main.state 2>&1)" "$hint"
    has_logged main "clients cannot write to the export $top; .*$hint"
    stop_server main
    write_config '' '' "exports: [{path: $top, clients: [{from: 127.0.0.1, read_only: true}]}]"
    start_server main --config config.yaml
    expect_no_match "$(server_log main)" systemd
}

check "doctor advises a portal, and no option, to the user of a file" doctor_advises_a_portal_for_a_file
check "the server's advice on an iWARP adapter's port covers a file" the_server_advises_a_portal_too
if "$PENSTOCK" doctor | grep -q '^ok *io_uring'; then
    check "doctor and the server agree on io_uring before Linux 5.15" doctor_and_the_server_agree_on_an_old_kernel
else
    skip "doctor and the server agree on io_uring before Linux 5.15" "this machine forbids io_uring"
fi
check "the log and status name every adapter that serves" every_adapter_is_named
check "adapters whose names do not fit are counted" a_long_list_of_adapters_is_counted
check "an adapter that joins a wildcard address is logged" a_late_adapter_is_named
check "a missing device is not taken for a file" a_missing_device_is_no_file
check "a read-only path that the unit protects is explained" read_only_paths_point_to_the_unit
finish
