# shellcheck shell=bash
# What the tests of limits, freezes and clones share.
. "$(dirname "${BASH_SOURCE[0]}")/server_lib.sh"

WRITER=$BUILD/tests/interop/ordered_writer
NVME_PORT=$(free_port)
SUBSYSTEM=nqn.2026-12.com.example:store
NAMESPACE=nvme+tcp://127.0.0.1:$NVME_PORT/$SUBSYSTEM
DISK=("$PENSTOCK" disk)

after_case() { # STATUS
    local status=0
    (($1 == 0)) || show_logs
    rm -f hold fail
    stop_all_servers || status=1
    end_all_processes
    rm -rf main.state stop ./*.img
    return "$status"
}

# configure KEYS [MORE_DISKS]: the disk a has KEYS, and is LUN 0 and namespace 1. LUN 1 is the disk b.
configure() {
    write_config "{name: a, $1}, {name: b, ram: 1M}${2:+, $2}" "{lun: 0, disk: a}, {lun: 1, disk: b}"
    cat >>"$CONFIG" <<EOF
subsystems:
  - name: $SUBSYSTEM
    portals: [{listen: "127.0.0.1:$NVME_PORT", protocols: [tcp]}]
    namespaces: [{nsid: 1, disk: a}]
    hosts: [{name: '*'}]
EOF
}

serve_disks() { # KEYS [MORE_DISKS]
    configure "$@"
    start_server main --config "$CONFIG" --threads 2
}

# The files `hold` and `fail` then decide what becomes of the server's flushes.
serve_with_held_syncs() { # KEYS
    ASAN_OPTIONS=verify_asan_link_order=0 \
        SERVER_WRAPPER="env LD_PRELOAD=$BUILD/tests/interop/held_sync.so" serve_disks "$@"
}

disk() { # SUBCOMMAND ARGUMENT...
    "${DISK[@]}" "$1" --state main.state "${@:2}"
}

start_disk() { # PROCESS_NAME SUBCOMMAND ARGUMENT...
    start_process "$1" "${DISK[@]}" "$2" --state main.state "${@:3}"
}

expect_end() { # PROCESS_NAME STATUS
    wait_until 60 process_ended "$1"
    expect_equal "$(end_process "$1")" "$2"
    expect_no_sanitiser_report "$1"
}

start_writer() {
    start_process writer "$WRITER" write stop "$LUN/0" "$NAMESPACE/1"
    wait_until 60 grep -q busy writer.out
}

# Prints the number of its last write.
stop_writer() {
    touch stop
    expect_end writer 0 && rm stop && tail -n 1 writer.out
}

can_write() { # LUN
    timeout 60 qemu-io -f raw -c 'write -q -P 0 0 4k' "$LUN/$1"
}

waiting_for() { # STATE
    (($(status_of "[.. | objects | .$1? | numbers] | add // 0") > 0))
}
