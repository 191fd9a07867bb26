#!/usr/bin/env bash
# What the protocols' own tests leave out: verbs on an iWARP device, the MPA CRC under load, and the
# built-in iWARP against siw as a server and against iwpmd.
# timeout: 600
# routine: ^verbs|answer|follows|writes to siw
. "$ROOT/tests/lab/lib.sh"

TARGET=iqn.2026-12.test:penstock
GUID=0002c90300a1b2c3

verify_mixed_io() { # DISK
    run_fio --name=mixed --filename="$1" --size=8m --direct=1 --rw=randwrite --bsrange=512-512k \
        --ioengine=libaio --iodepth=8 --verify=xxhash --loops=4 --randrepeat=0
}

# siw completes requests out of order, which could let a write be answered before its data had come.
# It also reads an unsignalled request's buffer late, which could give a read another's data.
verbs_serve_an_iwarp_device() {
    use_fabric siw-inside
    PROVIDER=verbs
    expect_status 1 "$PENSTOCK" serve ram:1M --listen "$ADDRESS" --allow all --rdma verbs \
        --state "$SCRATCH/refused"
    serve main ram:16M --name "$TARGET" --iser-port 3261 --srp-port 5555 --srp-guid "$GUID"
    iscsi_login iser "$ADDRESS:3261" "$TARGET"
    srp_login "$RDMA_DEVICE" "$ADDRESS:5555" "$GUID" ,ch_count=1
    verify_mixed_io "$(find_disk 0 1 iscsi_iser)"
    verify_mixed_io "$(find_disk 0 1 ib_srp)"
    "$PENSTOCK" bench "$(server_url main srp)" --rw randwrite --bs 64k --seconds 1 --verify \
        --rdma verbs
    stop_after_clean_run main 3
    expect_match "$(server_log main)" 'over SRP on siw0'
}

# Loopback's segment size is odd, so TCP would cut bursts of replies inside a CRC, which siw misreads.
bursts_of_replies_keep_their_crcs() {
    use_fabric siw-inside
    serve main ram:16M --name "$TARGET"
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    run_fio --name=bursts --filename="$(find_disk 0)" --direct=1 --rw=randread --bsrange=512-8k \
        --ioengine=libaio --iodepth=112 --iodepth_batch=112 --iodepth_batch_complete_min=112 \
        --time_based --runtime=10
    stop_after_clean_run main 1
}

# The files' odd sizes give FPDUs with padding, which siw misreads if TCP cuts it.
the_builtin_client_writes_to_siw() {
    local size
    use_fabric siw-inside
    PROVIDER=verbs
    mkdir -m 777 "$SCRATCH/export"
    serve main ram:16M --export "$SCRATCH/export" --iser-port 3261
    host "$PENSTOCK" bench "$(server_url main iser)" --rw randwrite --bs 256k --seconds 3 --verify \
        --rdma builtin
    for size in 1 8921 8925 1000003; do
        head -c "$size" /dev/urandom >"$SHARED/content"
        host "$PENSTOCK" copy --verify --rdma builtin "$SHARED/content" \
            "nfs://$ADDRESS$SCRATCH/export/$size?proto=rdma"
        cmp "$SHARED/content" "$SCRATCH/export/$size"
    done
    expect_no_kernel_message 'siw'
    stop_after_clean_run main 1
}

start_iwpmd() {
    start_process iwpmd iwpmd --systemd
    wait_until 20 grep -q ':0F5F ' /proc/net/udp6
}

tear_down() {
    detach_everything
    [[ ! -f $SCRATCH/iwpmd.pid ]] || end_process iwpmd KILL >/dev/null
}

datagrams_received() {
    awk '$1 == "Udp:" { count = $2 } END { print count }' /proc/net/snmp
}

a_host_with_iwpmd_is_answered() {
    local before
    use_fabric siw
    host hide_iwpmd
    start_iwpmd
    serve main ram:16M --name "$TARGET"
    before=$(datagrams_received)
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    expect_no_kernel_message 'iwpm.*(Timeout|Reject)'
    (($(datagrams_received) > before)) || fail "iwpmd got no answer"
    stop_after_clean_run main 1
}

# iwpmd knows nothing of the built-in iWARP's listener, and Linux takes that for the plain port.
# It starts after the server, as it does when a driver loads late.
a_server_beside_iwpmd_is_reached() {
    use_fabric siw-inside
    serve main ram:16M --name "$TARGET"
    start_iwpmd
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    expect_no_kernel_message 'iwpm.*Timeout'
    kernel_said 'iwpm.*Reject'
    stop_after_clean_run main 1
}

# siw tells iwpmd not to move its listeners. So this gives iwpmd the record of a move that the kernel
# gives it after a restart: RDMA_NL_IWPM_MAPINFO, with the flag that leaves the new port unbound.
record_move() { # ADDRESS PORT NEW_PORT
    python3 -I - "$(process_id iwpmd)" "$@" <<'END'
import socket, struct, sys
pid, host, port, new_port = sys.argv[1:]
def address(kind, port):
    head = struct.pack('HHH', 132, kind, socket.AF_INET)
    return (head + struct.pack('!H', int(port)) + socket.inet_aton(host)).ljust(132, b'\0')
body = address(1, port) + address(2, new_port) + struct.pack('HHI', 8, 3, 1)
header = struct.pack('IHHII', 16 + len(body), 2 << 10 | 6, 1, 0, 0)
socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20).sendto(header + body, (int(pid), 0))
END
}

# Nothing listens on the first port. LIO has the second for iSCSI, as it would beside an adapter.
the_builtin_client_follows_iwpmd() {
    local port
    use_fabric siw-inside
    PROVIDER=verbs
    start_iwpmd
    start_lio_iscsi 3260
    serve main ram:16M --name "$TARGET" --port 3262 --iser-port 40000
    expect_failure host "$PENSTOCK" info "iser://$ADDRESS:3261/$TARGET/0" --rdma builtin
    for port in 3261 3260; do
        record_move "$ADDRESS" "$port" 40000
        host "$PENSTOCK" bench "iser://$ADDRESS:$port/$TARGET/0" --rw randwrite --bs 64k \
            --seconds 1 --verify --rdma builtin
    done
}

# siw misses a first message that comes just after its MPA reply. To make that likely, the client
# takes the server's processor as soon as it can run.
every_connection_is_served() {
    local setting=/sys/kernel/debug/sched/preempt status=0
    use_fabric siw-inside
    PROVIDER=verbs
    [[ -e $setting ]] || mount -t debugfs none /sys/kernel/debug
    SERVER_WRAPPER='taskset -c 0 chrt --idle 0' serve main ram:1M --name "$TARGET" --iser-port 3261
    echo full >"$setting"
    for _ in {1..50}; do
        taskset -c 0 "$PENSTOCK" info "$(server_url main iser)" --rdma verbs >/dev/null || status=$?
    done
    echo voluntary >"$setting"
    expect_equal "$status" 0
}

check "siw: every connection of the verbs client is served" every_connection_is_served
check "verbs serve iSER and SRP on an iWARP device" verbs_serve_an_iwarp_device
check "siw on loopback: bursts of replies keep their CRCs" bursts_of_replies_keep_their_crcs
check "the built-in client writes to siw" the_builtin_client_writes_to_siw
check "a host that runs iwpmd gets its answer" a_host_with_iwpmd_is_answered
check "a server on a machine that runs iwpmd is reached at once" a_server_beside_iwpmd_is_reached
check "the built-in client follows a listener that iwpmd has moved" the_builtin_client_follows_iwpmd
finish
