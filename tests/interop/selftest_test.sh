#!/usr/bin/env bash
# threaded
# `penstock selftest`: its report, its failures, and what it leaves alone.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount setpriv --reuid=2000 true 2>/dev/null; then
    skip "the self-test" "its cases need root, for a private network and /dev/shm"
    finish
fi
enter_private_network "$@"
mount -t tmpfs shm /dev/shm
cd "$SCRATCH" || exit
chmod 755 .
# Other users may be unable to reach the build directory.
cp "$PENSTOCK" penstock
PENSTOCK=$SCRATCH/penstock
OTHER_USER=(setpriv --reuid=2000 --regid=2000 --clear-groups)

after_case() { # STATUS
    (($1 == 0)) || tail -n 40 ./*.out report 2>/dev/null
    stop_all_servers || return
    wait_until 30 nothing_is_left
    rm -f ./*.out ./*.log report
}

nothing_is_left() {
    [[ -z $(ls -A /dev/shm) ]]
}

expect_json() { # JQ_CONDITION
    jq -e "$1" report >/dev/null || fail "the report does not satisfy: $1"
}

start_long_test() {
    start_process long "$PENSTOCK" selftest 127.0.0.1 --seconds 600
    wait_until 60 grep -q 'ok  *connect' long.out
}

it_passes_beside_a_server() {
    mkdir -p export disk
    start_server main ram:1M --srp-port 5555 --export export --state "$XDG_STATE_HOME/penstock"
    TMPDIR=$SCRATCH/disk "${OTHER_USER[@]}" "$PENSTOCK" selftest 127.0.0.1 --seconds 1 --json >report
    nothing_is_left
    expect_json '.passed and .adapter == null and .error == null and .server_log == []'
    expect_json '[.protocols[] | select(.passed and .server_log == []).name] == ["iSER", "SRP",
        "NVMe over RDMA", "NFS 3 over RDMA", "NFS 4.1 over RDMA", "iSCSI over TCP", "NFS 4.1 over TCP"]'
    expect_json 'all(.protocols[]; [.steps[] | select(.verified_bytes > 0).name] ==
        ["F1", "F2", "F3", "F4", "F5", "buffers"] and
        ([.steps[] | select(.iops > 0)] | length) == 5)'
    expect_json '[.protocols[].ledgers | map(select(.credits > 1)) | length] == [2, 2, 4, 2, 2, 0, 0]'
    expect_no_match "$(server_log main)" 'logged in|connection from'
}

the_report_says_that_no_adapter_was_tested() {
    ip address replace 192.0.2.1/24 dev lo
    "$PENSTOCK" selftest 192.0.2.1 --rdma builtin --rdma-profile tiny --seconds 1 >report
    expect_match "$(tail -n 1 report)" '^PASSED on the built-in iWARP.*NO ADAPTER WAS TESTED$'
    expect_match "$(<report)" "^kernel: +Linux $(uname -r | sed 's/+/\\+/g') "
    expect_match "$(<report)" '^profile: +tiny$'
    expect_match "$(<report)" '^  granted: [0-9]+ credits, limited by'
}

ipv6_works() {
    "$PENSTOCK" selftest ::1 --seconds 1 >report
}

damage_files_until_ended() { # NAME
    local file
    until process_ended "$1"; do
        for file in /dev/shm/*/export/*; do
            dd if=/dev/zero of="$file" bs=1M count=16 conv=notrunc,nocreat 2>/dev/null || true
        done
    done
}

wrong_data_fails_one_protocol() {
    start_process damaged "$PENSTOCK" selftest 127.0.0.1 --seconds 6
    damage_files_until_ended damaged
    expect_equal "$(end_process damaged)" 1
    expect_no_sanitiser_report damaged
    expect_match "$(<damaged.out)" '^  FAILED +.*wrong data: byte [0-9]+ of LUN [01] .*as 0x00'
    expect_match "$(<damaged.out)" '^  server: NFS: connection from .* closed'
    expect_match "$(tail -n 1 damaged.out)" '^FAILED: NFS'
    expect_no_match "$(tail -n 1 damaged.out)" 'iSER|SRP|NVMe|iSCSI'
    expect_match "$(grep -A 12 '^iSCSI' damaged.out)" '^  ok +speed +1 MiB writes'
}

has_begun_srp() {
    grep -A 1 '^SRP' long.out | grep -q 'ok  *connect'
}

a_lost_connection_fails_one_protocol() {
    start_long_test
    ss --kill --tcp state established >/dev/null
    wait_until 60 has_begun_srp
    expect_match "$(<long.out)" '^  FAILED +F1 .*lost the connection'
    expect_match "$(<long.out)" '^  server: .* closed'
}

a_signal_leaves_nothing() { # SIGNAL
    start_long_test
    expect_failure nothing_is_left
    expect_equal "$(end_process long "$1")" $((128 + $(kill -l "$1")))
    wait_until 30 nothing_is_left
    expect_equal "$(ss -Hltn)" ""
}

portal_of() { # PROTOCOL
    "$PENSTOCK" status --json --state /dev/shm/*/state |
        jq -r ".listeners[] | select(.protocols == [\"$1\"]).address"
}

others_are_refused() {
    local target=iqn.2026-12.local.penstock:selftest directory file
    start_long_test
    directory=$(echo /dev/shm/*/export)
    file=$(find "$directory" -type f | head -n 1)
    expect_failure "$PENSTOCK" info "iser://$(portal_of iser)/$target/0" 2>report
    expect_match "$(<report)" 'refused|not allowed|denied|authori'
    expect_failure "$PENSTOCK" info "srp://$(portal_of srp)/00000000005e1f00/0"
    expect_failure "$PENSTOCK" info "nvme+rdma://$(portal_of nvme-rdma)/n${target#i}/1" 2>report
    expect_match "$(<report)" 'does not admit'
    "$PENSTOCK" info "nfs://$(portal_of nfs)$file"
    expect_failure "$PENSTOCK" info "nfs://$(portal_of nfs)$directory"
    expect_failure "${OTHER_USER[@]}" "$PENSTOCK" info --timeout 2 "nfs://$(portal_of nfs)$file"
}

# A listener stands in for rpcbind, and notes each connection. The server shows that it works.
rpcbind_is_not_told() {
    mkdir -p export
    start_process rpcbind socat UNIX-LISTEN:/run/rpcbind.sock,fork SYSTEM:'touch told'
    wait_until 30 test -S /run/rpcbind.sock
    start_long_test
    [[ ! -e told ]]
    start_server main --export export
    wait_until 30 test -e told
}

the_port_mapper_is_left_to_a_real_server() {
    hide_iwpmd
    ip address replace 192.0.2.1/24 dev lo
    start_process long "$PENSTOCK" selftest 192.0.2.1 --rdma builtin --seconds 600
    wait_until 60 grep -q 'ok  *connect' long.out
    expect_equal "$(ss -Hlun)" ""
    start_server main ram:1M --listen 192.0.2.1 --allow 192.0.2.1 --rdma builtin
    expect_match "$(ss -Hlun)" '192.0.2.1:3935'
}

refuses() { # STATUS MESSAGE ARGUMENT...
    expect_status "$1" "$PENSTOCK" selftest "${@:3}" 2>report
    expect_match "$(<report)" "$2"
}

mistakes_get_a_cure() {
    local cure="penstock doctor.*127.0.0.1"
    ip address replace 192.0.2.1/24 dev lo
    refuses 2 "takes one address.*$cure"
    refuses 2 "'localhost' is not one numeric address.*$cure" localhost
    refuses 2 "is not one numeric address" 0.0.0.0
    refuses 2 "without a port" 127.0.0.1:3260
    refuses 2 "198.51.100.1 is not an address of this machine.*$cure" 198.51.100.1
    refuses 1 "no (RDMA )?adapter.*$cure" 192.0.2.1
    refuses 1 "loopback belongs to no adapter" 127.0.0.1 --rdma verbs
    refuses 2 "--seconds takes a number from 1" 127.0.0.1 --seconds 0
}

a_disk_never_stands_in_for_memory() {
    mkdir -p disk
    [[ $(stat -f -c %T disk) != tmpfs ]] || mount -t ramfs other disk
    # shellcheck disable=SC2016 # The inner shell expands it.
    expect_status 1 env TMPDIR="$SCRATCH/disk" unshare --mount sh -c \
        'mount -t tmpfs -o size=1M small /dev/shm && exec "$0" selftest 127.0.0.1' "$PENSTOCK" 2>report
    expect_match "$(<report)" 'needs 49 MiB in a tmpfs.*set TMPDIR'
    ! mountpoint -q disk || umount disk
}

on_adapters() { # DESCRIPTION
    ip address replace 192.0.2.1/24 dev lo
    ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD=$BUILD/tests/adapters/preload.so \
        SIMULATED_ADAPTERS=$1 "$PENSTOCK" selftest 192.0.2.1 --seconds 1 "${@:2}" >report
}

it_passes_on() { # MODEL LOCKED_MEMORY
    on_adapters "mlx4,name=other0,address=192.0.2.9 $1,name=tested0,address=192.0.2.1 locked=$2" --json
    expect_json '.passed and .adapter.name == "tested0" and .adapter.limits.send_slots > 0'
    expect_json '.adapter | .vendor_id > 0 and .firmware != "" and .ports[0].active'
    expect_json '[.protocols[].ledgers[].device] | length == 12 and all(. == "tested0")'
}

a_damaging_adapter_fails() {
    expect_status 1 on_adapters mlx5,address=192.0.2.1,damages-data
    expect_match "$(<report)" '^adapter: +mlx5_0, vendor 0x02c9'
    expect_equal "$(grep -c '^  FAILED .*wrong data.*differs in 1 of 512 bytes$' report)" 5
    expect_equal "$(tail -n 1 report)" "FAILED: iSER, SRP, NVMe over RDMA, NFS 3 over RDMA, NFS 4.1 over RDMA"
}

an_unusable_adapter_gets_a_cure() {
    expect_status 1 on_adapters mlx5,address=192.0.2.1,zero-guid 2>message
    expect_match "$(<message)" 'mlx5_0 has a node GUID of 0; give'
    expect_status 1 on_adapters mlx5,address=192.0.2.9 2>message
    expect_match "$(<message)" 'no adapter has 192.0.2.1'
    expect_status 1 on_adapters "mlx5,address=192.0.2.1 locked=2M" 2>message
    expect_match "$(<message)" 'limit is 2 MiB, and the test needs 8 MiB; raise'
}

check "it passes on a simulated mlx5" it_passes_on mlx5 0
if [[ $BUILD == */tsan ]]; then
    skip "the self-test's other cases" "they add no threads, and take minutes under TSan"
    finish
fi
for model in mlx5 cxgb4 x722 bnxt_re-50; do
    check "it passes on a simulated $model, in 8 MiB of locked memory" it_passes_on $model 8M
done
check "it fails on an adapter that damages data" a_damaging_adapter_fails
check "an adapter that cannot be used gets a cure" an_unusable_adapter_gets_a_cure
check "it passes without root, beside a running server" it_passes_beside_a_server
check "the report says when no adapter was tested" the_report_says_that_no_adapter_was_tested
check "it runs on IPv6" ipv6_works
check "wrong data fails its protocol, and the others still run" wrong_data_fails_one_protocol
check "a lost connection fails its protocol" a_lost_connection_fails_one_protocol
check "SIGTERM leaves nothing behind" a_signal_leaves_nothing TERM
check "SIGKILL leaves nothing behind" a_signal_leaves_nothing KILL
check "other hosts and users are refused" others_are_refused
check "rpcbind is not told" rpcbind_is_not_told
check "the port mapper's port is left to a real server" the_port_mapper_is_left_to_a_real_server
check "a wrong address or option gets a cure" mistakes_get_a_cure
check "a disk never stands in for memory" a_disk_never_stands_in_for_memory
finish
