#!/usr/bin/env bash
# The NVMe client against the real server: the tools, the library, nbdkit and failover.
. "$(dirname "$0")/client_lib.sh"

NQN=nqn.2026-12.test:store
CLIENT=nqn.2026-12.test:client
HOST_SECRET=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
STORE_SECRET=DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:

# Two portals, with the disks a and b as namespaces 1 and 7. The disk a is a LUN too.
write_config() { # [HOST [KEYS_OF_A]]
    local anyone='{name: "*"}'
    cat >config.yaml <<EOF
version: 1
disks: [{name: a, ${2:-path: a.img}}, {name: b, path: b.img}]
targets:
  - name: iqn.2026-12.test:store
    portals: [{listen: "127.0.0.1:$ISCSI"}]
    luns: [{lun: 0, disk: a}]
    initiators: [$anyone]
subsystems:
  - name: $NQN
    portals: [{listen: "127.0.0.1:$FIRST"}, {listen: "127.0.0.1:$SECOND"}]
    namespaces: [{nsid: 1, disk: a}, {nsid: 7, disk: b, read_only: true}]
    hosts: [${1:-$anyone}]
EOF
}

serve_subsystem() { # [HOST]
    ISCSI=$(free_port) FIRST=$(free_port) SECOND=$(free_port)
    truncate -s 32M a.img b.img
    write_config "$@"
    start_server main --config config.yaml
}

administer() { # COMMAND ARGUMENT...
    "$PENSTOCK" "$@" --state "$SCRATCH/main.state"
}

url() { # tcp|rdma [NSID [PORT]]
    echo "nvme+$1://127.0.0.1:${3:-$FIRST}/$NQN/${2:-1}"
}

info_lists_and_describes() { # tcp|rdma
    serve_subsystem
    expect_match "$("$PENSTOCK" info "nvme+$1://127.0.0.1:$FIRST")" \
        "^nvme\\+$1://127.0.0.1:$FIRST/$NQN$"
    expect_equal "$("$PENSTOCK" info "nvme+$1://127.0.0.1:$FIRST/$NQN")" "$(url "$1" && url "$1" 7)"
    "$PENSTOCK" info --json "$(url "$1")" "$(url tcp 1 "$SECOND")" | jq -e '.size == 33554432 and
        .block_size == 512 and .discard and (.read_only | not) and (.identity | test("^uuid"))'
    expect_refusal 1 'no such namespace' info "$(url "$1" 2)"
    expect_refusal 1 'no such subsystem' info "nvme+$1://127.0.0.1:$FIRST/nqn.2026-12.test:x/1"
    expect_refusal 1 'different disk' info "$(url "$1")" "$(url "$1" 7)"
    expect_refusal 1 'is read-only' copy config.yaml "$(url "$1" 7)"
}

data_makes_the_round_trip() { # tcp|rdma OPTIONS
    serve_subsystem
    put_noise a.img 32
    truncate -s 32M source
    put_noise source 9 4
    "$PENSTOCK" copy source "$(url "$1")?$2"
    cmp source a.img
    (($(allocated_kib a.img) < 16384))
    "$PENSTOCK" compare "$(url "$1")?$2" source
    "$PENSTOCK" bench "$(url "$1")?$2" --rw randrw --bs 8k --depth 200 --size 4M --seconds 1 --verify
    LIGHT_LOAD=1 "$BUILD/tests/interop/library_user" "$(url "$1")?$2" shapes misuse own_loop
    expect_no_match "$(server_log main)" 'warning|error'
}

one_disk_is_not_copied_onto_itself() {
    serve_subsystem
    local lun=iscsi://127.0.0.1:$ISCSI/iqn.2026-12.test:store/0
    expect_refusal 2 'both the source and the destination' copy "$lun" "$(url tcp)"
    expect_refusal 2 'both the source and the destination' copy "$(url rdma)" "$lun"
    expect_refusal 2 'both the source and the destination' copy "$(url rdma)" "$(url tcp 1 "$SECOND")"
    put_noise b.img 1
    "$PENSTOCK" copy "$(url tcp 7)" "$lun"
    cmp a.img b.img
}

authentication_works() { # tcp|rdma
    local url listed
    (umask 077 && printf '%s\r\n' "$HOST_SECRET" >host.key && echo "$STORE_SECRET" >store.key)
    serve_subsystem "{name: \"$CLIENT\", dhchap: {secret_file: host.key}, mutual_dhchap: {secret_file: store.key}}"
    url="$(url "$1")?host_nqn=$CLIENT"
    expect_refusal 1 'does not admit the host nqn.2026-12.invalid.penstock:client' info "$(url "$1")"
    expect_refusal 1 'requires DH-HMAC-CHAP' info "$url"
    expect_refusal 1 'DH-HMAC-CHAP failed' info "$url&secret=$STORE_SECRET"
    expect_refusal 1 'DH-HMAC-CHAP failed' info \
        "$url&secret_file=host.key&target_secret=${HOST_SECRET/:01:/:00:}"
    expect_no_match "$(<"$SCRATCH/complaint")" AAECAwQF
    expect_failure "$PENSTOCK" info "$url&secret_file=$HOST_SECRET" 2>misplaced
    expect_match "$(<misplaced)" 'a secret stands where'
    expect_no_match "$(<misplaced)" AAECAwQF
    expect_no_match "$("$PENSTOCK" info "$url&secret=$HOST_SECRET")" AAECAwQF
    # What discovery prints opens the namespace, with both secrets still in their files.
    listed="nvme+$1://127.0.0.1:$FIRST?host_nqn=$CLIENT&secret_file=host.key&target_secret_file=store.key"
    listed=$("$PENSTOCK" info "$listed" | sed -n 1p)
    listed=$("$PENSTOCK" info "$listed" | sed -n 1p)
    expect_match "$listed" '/1\?.*target_secret_file=store.key'
    put_noise source 1
    "$PENSTOCK" copy --verify source "$listed"
}

start_user() { # URL growth|absence
    start_process user "$BUILD/tests/interop/nvme_user" "$@"
    wait_until 30 grep -qx open "$SCRATCH/user.out"
}

user_status() {
    wait_until 60 process_ended user
    end_process user
}

growth_is_seen() {
    serve_subsystem
    start_user "$(url rdma)" growth
    truncate -s 48M a.img
    administer apply config.yaml
    expect_equal "$(user_status)" 0
    expect_equal "$(server_output user)" open
}

a_program_may_stay_away() {
    serve_subsystem
    start_user "$(url tcp)?keep_alive=1" absence
    expect_equal "$(user_status)" 0
    expect_match "$(server_output user)" 'did not call the library within the 1 s'
    expect_equal "$(head -c 3 a.img)" xxx
}

a_slow_pipe_keeps_the_controller() {
    serve_subsystem
    put_noise source 2
    { head -c 1M source && sleep 3 && tail -c 1M source; } |
        "$PENSTOCK" copy - "$(url tcp)?keep_alive=2" 2>complaint
    cmp -n 2M source a.img
    expect_no_match "$(<complaint)" 'lost the connection'
}

# The server restarts between two writes, and the first is taken away as a cache would lose it.
copy_notices_a_lost_cache() {
    serve_subsystem
    put_noise source 16
    start_process copy "$PENSTOCK" copy --rate 8M source "$(url rdma)"
    wait_until 30 cmp -s -n 1M source a.img
    kill -STOP "$(process_id copy)"
    kill_server main
    fallocate --punch-hole --length 1M a.img
    start_server main --config config.yaml
    kill -CONT "$(process_id copy)"
    wait_until 60 process_ended copy
    expect_equal "$(end_process copy)" 0
    cmp -n 16M source a.img
}

a_new_disk_behind_the_namespace_is_not_written() {
    serve_subsystem
    start_user "$(url tcp)?keep_alive=60" absence
    truncate -s 32M c.img
    write_config '' 'path: c.img'
    administer apply config.yaml --force
    expect_equal "$(user_status)" 1
    expect_match "$(<"$SCRATCH/user.log")" 'different disk'
    expect_equal "$(allocated_kib c.img)" 0
}

a_restart_is_ridden_out() { # tcp|rdma
    serve_subsystem
    put_noise a.img 32
    "$PENSTOCK" copy "$(url "$1")" - 2>complaint | {
        dd bs=1 count=1 status=none
        kill_server main >&2 && start_server main --config config.yaml >&2 && cat
    } >copied
    cmp a.img copied
    expect_match "$(<complaint)" 'reconnected'
}

# The first path is a relay that passes on 8 MiB of each connection. It then falls silent, and keeps
# the server's ends open. Only the client's request can end the controller in time.
writes_leave_a_silent_path() { # tcp|rdma
    local relay
    serve_subsystem
    relay=$(free_port)
    start_process relay socat -t 30 \
        "TCP-LISTEN:$relay,bind=127.0.0.1,fork,readbytes=$((8 << 20))" \
        "TCP:127.0.0.1:$FIRST,shut-none"
    wait_until 30 port_in_use "$relay"
    put_noise source 32
    expect_refusal 0 "reconnected to nvme\\+$1://127.0.0.1:$SECOND" copy --timeout 6 source \
        "$(url "$1" 1 "$relay")?keep_alive=600" --to-path "$(url "$1" 1 "$SECOND")"
    cmp source a.img
    has_logged main 'its host replaced it'
}

an_interrupted_write_does_not_hold_up_the_next() {
    serve_subsystem
    SERVER=$(process_id main) LIGHT_LOAD=1 "$BUILD/tests/interop/library_user" \
        "$(url tcp)?keep_alive=600" interruption
}

an_offline_disk_is_waited_for() {
    serve_subsystem
    administer offline a
    expect_refusal 0 'offline' info "$(url tcp)"
    expect_refusal 1 'offline' copy --timeout 4 "$(url tcp)" copied
    expect_no_match "$(<"$SCRATCH/complaint")" "$NQN.*$NQN"
    start_process copy "$PENSTOCK" copy "$(url tcp)" copied
    sleep 1
    administer online a
    wait_until 60 process_ended copy
    expect_equal "$(end_process copy)" 0
}

nbdkit_serves_a_namespace() {
    local plugin=$BUILD/nbdkit-penstock-plugin.so nbd="nbd+unix:///?socket=$WORK/socket"
    serve_subsystem
    start_process nbdkit env ASAN_OPTIONS=detect_leaks=0 "LD_PRELOAD=$(ldd "$plugin" | awk '/libasan/ { print $3 }')" \
        nbdkit --foreground --unix socket --pidfile ready "$plugin" "$(url rdma)" keep_alive=2
    wait_until 30 test -s ready
    qemu-io -f raw -c 'write -P 7 0 2M' -c 'write -z -u 1M 1M' -c 'sleep 3000' -c flush \
        -c 'read -P 7 0 1M' -c 'read -P 0 1M 1M' "$nbd"
    expect_equal "$(od -An -tx1 -N1 a.img)" " 07"
    expect_no_match "$(<"$SCRATCH/nbdkit.log")" 'lost the connection'
}

for transport in tcp rdma; do
    check "$transport: info lists and describes" info_lists_and_describes $transport
    check "$transport: DH-HMAC-CHAP works one-way and mutually" authentication_works $transport
    check "$transport: a copy rides out kill -9 and a restart" a_restart_is_ridden_out $transport
    check "$transport: writes leave a path that falls silent" writes_leave_a_silent_path $transport
done
check "tcp: data makes the round trip, with digests" \
    data_makes_the_round_trip tcp 'header_digest=on&data_digest=on'
check "rdma: data makes the round trip, on tiny" data_makes_the_round_trip rdma rdma_profile=tiny
check "a disk is not copied onto itself, as a LUN or a namespace" one_disk_is_not_copied_onto_itself
check "a namespace that grows is seen to" growth_is_seen
check "a program may stay away for longer than the keep-alive timeout" a_program_may_stay_away
check "copy keeps its controller while it waits for a pipe" a_slow_pipe_keeps_the_controller
check "copy sends again what a restart may have lost" copy_notices_a_lost_cache
check "a new disk behind the namespace is not written" a_new_disk_behind_the_namespace_is_not_written
check "an interrupted write does not hold up the next" an_interrupted_write_does_not_hold_up_the_next
check "an offline disk is waited for" an_offline_disk_is_waited_for
check "nbdkit serves a namespace, and keeps its controller alive" nbdkit_serves_a_namespace
finish
