#!/usr/bin/env bash
# The client against a real server that dies, stops, or loses a path part of the way through a copy.
. "$(dirname "$0")/client_lib.sh"

NAME=iqn.2026-12.test:store

# Copies a disk to the file "copied", and runs the command while the copy is held near its start.
copy_around() { # URL COMMAND...
    "$PENSTOCK" copy "$1" - 2>complaint | { dd bs=1 count=1 status=none && "${@:2}" >&2 && cat; } >copied
}

restart() { # ARGUMENT...
    kill_server main
    start_server main "$@"
}

a_restart_is_ridden_out() { # SCHEME
    local arguments=(disk.img --port "$(free_port)")
    put_noise disk.img 32
    start_server main "${arguments[@]}"
    copy_around "$(server_url main "$1")" restart "${arguments[@]}"
    cmp disk.img copied
    expect_match "$(<complaint)" 'reconnected'
}

a_new_ram_disk_is_not_taken_for_the_old() {
    local arguments=(ram:32M --port "$(free_port)")
    start_server main "${arguments[@]}"
    put_noise source 32
    "$PENSTOCK" copy source "$(server_url main iscsi)"
    expect_status 1 copy_around "$(server_url main iscsi)" restart "${arguments[@]}"
    expect_match "$(<complaint)" 'different disk.*incomplete'
}

a_stopped_server_gives_a_timeout() { # SCHEME
    serve_file 1M
    kill -STOP "$(process_id main)"
    expect_refusal 1 'timed out' info --timeout 0.5 "$(server_url main "$1")"
    kill_server main
}

# The first path is a relay that passes on the first 8 MiB, and then closes or falls silent.
writes_fail_over() { # SCHEME closes|falls-silent
    local first second relay relay_options=(-t 0) sink=''
    first=$(free_port) second=$(free_port) relay=$(free_port)
    [[ $2 == closes ]] || relay_options=(-t 600) sink=,shut-none
    truncate -s 32M disk.img
    cat >config.yaml <<EOF
version: 1
disks: [{name: a, path: disk.img}]
targets:
  - name: $NAME
    portals: [{listen: "127.0.0.1:$first", tag: 1}, {listen: "127.0.0.1:$second", tag: 2}]
    luns: [{lun: 0, disk: a}]
    initiators: [{name: "*"}]
EOF
    start_server main --config config.yaml
    start_process relay socat "${relay_options[@]}" \
        "TCP-LISTEN:$relay,bind=127.0.0.1,readbytes=$((8 << 20))" "TCP:127.0.0.1:$first$sink"
    wait_until 30 port_in_use "$relay"
    put_noise source 32
    expect_refusal 0 "reconnected to $1://127.0.0.1:$second" copy --timeout 12 source \
        "$1://127.0.0.1:$relay/$NAME/0" --to-path "$1://127.0.0.1:$second/$NAME/0"
    cmp source disk.img
}

# While the relay is down, the disk loses what it was sent, as it would with its server's power.
unflushed_writes_are_copied_again() {
    local url port relay
    serve_file 32M
    url=$(server_url main iscsi)
    port=${url#*127.0.0.1:} port=${port%%/*} relay=$(free_port)
    local ends=("TCP:127.0.0.1:$port" "TCP-LISTEN:$relay,bind=127.0.0.1,reuseaddr")
    start_process relay socat -t 0 "${ends[1]},readbytes=$((24 << 20))" "${ends[0]}"
    wait_until 30 port_in_use "$relay"
    put_noise source 32
    start_process copy "$PENSTOCK" copy source "${url/:$port/:$relay}"
    wait_until 30 process_ended relay
    fallocate --punch-hole --length 1M disk.img
    start_process relay socat "${ends[1]}" "${ends[0]}"
    wait_until 60 process_ended copy
    expect_equal "$(end_process copy)" 0
    cmp source disk.img
}

for scheme in iscsi iser; do
    check "$scheme: a copy rides out kill -9 and a restart" a_restart_is_ridden_out $scheme
    check "$scheme: a stopped server gives a timeout" a_stopped_server_gives_a_timeout $scheme
    check "$scheme: writes leave a path that closes" writes_fail_over $scheme closes
    check "$scheme: writes leave a path that falls silent" writes_fail_over $scheme falls-silent
done
check "a new RAM disk is not taken for the old one" a_new_ram_disk_is_not_taken_for_the_old
check "what was not flushed before a reconnection is copied again" unflushed_writes_are_copied_again
finish
