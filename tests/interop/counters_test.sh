#!/usr/bin/env bash
# The counters that alerts rest on: store failures, stalls, latency, allocation and refused logins.
. "$(dirname "$0")/alerting_lib.sh"
. "$ROOT/tests/support/peers.sh"

if unshare --net --mount true 2>/dev/null; then
    cd "$OLDPWD" && enter_private_network "$@"
    cd "$SCRATCH" || exit
fi

A0='{lun: 0, disk: a}'
head -c 2M /dev/urandom >data

write_disk_and_export() { # DIRECTORY
    rm -rf main.state "$1"/{a.img,files}
    mkdir -p "$1/files"
    write_config "{name: a, path: $1/a.img, size: 16M, create: true}, {name: r, ram: 1M}" "$A0"
    add_export "$1/files"
    add_to_config "$METRICS_KEY"
}

failures() { # LIST
    status_of ".$1[0].store_failures | tojson"
}

probes_are_errors_but_not_store_failures() {
    write_disk_and_export "$SCRATCH"
    start_with_held_syncs
    expect_failure iscsi-inq -e 1 -c 238 "$LUN/0"
    expect_failure "$PENSTOCK" info "$(nfs_url "$SCRATCH/files/missing")"
    expect_equal "$(status_of '.disks[0].errors > 0')" true
    expect_equal "$(failures disks) $(failures exports)" \
        '{"io":0,"no_space":0} {"io":0,"no_space":0,"quota":0}'
    hold host "$HOST1"
    touch fail{,_fsync}
    echo 'write 0' 1<>host.in
    expect_no_match "$(next_answer host)" good
    expect_failure "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/files/a" 3)"
    rm fail{,_fsync}
    (($(metric 'disk_store_failures_total{disk="a",cause="io"}') > 0))
    (($(metric "export_store_failures_total{export=\"$SCRATCH/files\",cause=\"io\"}") > 0))
    metric_is 'disk_store_failures_total{disk="a",cause="no_space"}' 0
    expect_match "$(control status)" 'store failures: io [1-9]'
    kill_server main # it cannot stop cleanly after a failed sync
}

a_full_file_system_is_told_apart() {
    mkdir -p small
    mount -t tmpfs -o size=1M none small
    write_disk_and_export "$SCRATCH/small"
    start_server main --config "$CONFIG"
    expect_failure qemu-io -f raw -c 'write 0 2M' "$LUN/0"
    expect_failure "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/small/files/a" 3)"
    local after_version_3
    after_version_3=$(status_of '.exports[0].store_failures.no_space')
    expect_failure "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/small/files/b" 4.1)"
    control status --json >status.json
    stop_server main
    umount small
    ((after_version_3 > 0 && $(jq '.exports[0].store_failures.no_space' status.json) > after_version_3))
    expect_equal "$(jq -c '[.disks[0], .exports[0]] | map(.store_failures | [.io, .no_space > 0])' status.json)" \
        '[[0,true],[0,true]]'
}

a_stall_counts_once_and_hangs_no_report() {
    write_disk_and_export "$SCRATCH"
    start_with_held_syncs --threads 2
    hold one "$HOST1"
    hold two "$HOST2"
    qemu-io -f raw -r -c 'read 0 4k' "$LUN/0"
    touch hold{,_fsync}
    echo 'write 0' 1<>one.in
    echo 'write 0' 1<>two.in
    start_process copy "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/files/a" 3)"
    local export="{export=\"$SCRATCH/files\"}"
    POLL_SECONDS=0.5 wait_until 30 metric_is "export_stalled$export" 1
    wait_until 30 metric_is 'disk_stalled{disk="a"}' 1
    expect_problems 'disk export' "the disk 'a' is stalled" 'export .* is stalled'
    expect_equal "$(jq -c '[.disks[].stalls, .exports[].stalls]' check.json)" '[1,0,1]'
    rm hold{,_fsync}
    expect_equal "$(next_answer one) $(next_answer two)" 'good good'
    wait_until 30 process_ended copy
    metric_is 'disk_stalled{disk="a"}' 0
    metric_is 'disk_stalls_total{disk="a"}' 1
    metric_is "export_stalls_total$export" 1
    # The two writes were slow, and the reads were not.
    metric_is 'disk_write_latency_seconds_bucket{disk="a",le="1.073741824"}' 0
    metric_is 'disk_write_latency_seconds_count{disk="a"}' 2
    expect_equal "$(status_of '.disks[0] | [.read_latency_sum_ns > 0, .read_latency_sum_ns < 5e9,
        .write_latency_sum_ns > 5e9] | all')" true
}

a_stall_that_nobody_watched_counts() {
    write_disk_and_export "$SCRATCH"
    start_with_held_syncs
    hold host "$HOST1"
    touch hold{,_fsync}
    echo 'write 0' 1<>host.in
    start_process copy "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/files/a" 3)"
    start_process trace "$PENSTOCK" trace --state main.state --slower-than 1s
    wait_until 30 has_traced_both
    sleep 4.5
    rm hold{,_fsync}
    expect_equal "$(next_answer host)" good
    wait_until 30 process_ended copy
    expect_equal "$(status_of '[.disks[0].stalls, .exports[0].stalls] | tojson')" '[1,1]'
}

# A trace prints whatever has run for a second, and counts nothing.
has_traced_both() {
    grep -q WRITE_10 trace.out && grep -q "$SCRATCH/files" trace.out
}

allocation_is_the_files() {
    [[ $(metric 'disk_allocated_bytes{disk="a"}') == $(($(stat -c '%b * %B' a.img))) ]]
}

allocation_and_latency_follow_traffic() {
    write_disk_and_export "$SCRATCH"
    start_server main --config "$CONFIG"
    expect_equal "$(status_of '[.disks[].allocated_bytes] | tojson')" '[0,null]'
    expect_no_match "$(scrape)" '^penstock_(disk_allocated_bytes\{disk="r"|.*_(read|write)_latency)'
    qemu-io -f raw -c 'write 0 1M' -c 'read 0 4k' "$LUN/0"
    "$PENSTOCK" copy data "$(nfs_url "$SCRATCH/files/a")"
    "$PENSTOCK" copy "$(nfs_url "$SCRATCH/files/a" 3)" - | cmp - data
    wait_until 30 allocation_is_the_files
    (($(status_of '.disks[0].allocated_bytes') >= 1 << 20))
    local subject operation
    for subject in 'disk {disk="a"}' "export {export=\"$SCRATCH/files\"}"; do
        for operation in read write; do
            expect_equal "$(metric "${subject%% *}_${operation}_latency_seconds_count${subject#* }")" \
                "$(metric "${subject%% *}_${operation}s_total${subject#* }" | grep '^[1-9]')"
        done
    done
    metric_is "build_info{version=\"$("$PENSTOCK" --version | cut -d' ' -f2)\"}" 1
}

time_held_by_a_limit_is_counted() {
    write_config '{name: a, ram: 1M, max_iops: 20}, {name: b, ram: 1M}' "$A0, {lun: 1, disk: b}"
    add_to_config "$METRICS_KEY"
    start_server main --config "$CONFIG"
    qemu-img bench -f raw -c 30 -d 10 "$LUN/0"
    qemu-img bench -f raw -c 30 -d 10 "$LUN/1"
    expect_match "$(metric 'disk_limited_seconds_total{disk="a"}')" '^[1-9][0-9]?\.'
    metric_is 'disk_limited_seconds_total{disk="b"}' 0.000
}

# expect_refused PROTOCOL URL: only that protocol's counter moves.
expect_refused() {
    local before
    before=$(status_of '.login_failures | tojson')
    expect_failure "$PENSTOCK" info "$2"
    expect_equal "$(control status --json | jq -r --argjson before "$before" \
        '.login_failures | to_entries[] | select(.value != $before[.key]) | .key')" "$1"
    (($(metric "login_failures_total{protocol=\"$1\"}") > 0))
}

refused_logins_count_for_their_protocol() {
    local nqn=nqn.2026-12.com.example:store guid=0011223344556677 nvme_port srp_port
    local secret=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
    local wrong=DHHC-1:00:QEFCQ0RFRkdISUpLTE1OT1BRUlNUVVZXWFlaW1xdXl9YjiZe:
    nvme_port=$(free_port) srp_port=$(free_port)
    mkdir -p files
    write_config '{name: a, ram: 1M}' "$A0" \
        "{name: $HOST1}, {name: $HOST2, chap: {user: u, secret: right-secret-1}}" \
        "$PORTAL, {listen: '127.0.0.1:$srp_port', protocols: [srp]}"
    add_to_config "    srp_guid: '$guid'" "$METRICS_KEY" \
        "subsystems: [{name: $nqn, portals: [{listen: '127.0.0.1:$nvme_port'}]," \
        "  namespaces: [{nsid: 1, disk: a}], hosts: [{name: $nqn-host, dhchap: {secret: '$secret'}}]}]"
    add_export "$SCRATCH/files" 127.0.0.9
    start_server main --config "$CONFIG"
    "$PENSTOCK" info "$LUN/0?initiator_name=$HOST1"
    expect_equal "$(status_of '.login_failures | add')" 0
    expect_refused iscsi "$LUN/0"
    expect_refused iscsi "$LUN/0?initiator_name=$HOST2&user=u&secret=wrong-secret-1"
    metric_is 'login_failures_total{protocol="iscsi"}' 2
    expect_refused iser "${LUN/iscsi/iser}/0"
    expect_refused srp "srp://127.0.0.1:$srp_port/$guid/0"
    expect_refused nvme-tcp "nvme+tcp://127.0.0.1:$nvme_port/$nqn/1"
    expect_refused nvme-rdma "nvme+rdma://127.0.0.1:$nvme_port/$nqn/1?host_nqn=$nqn-host&secret=$wrong"
    expect_refused nfs "$(nfs_url "$SCRATCH/files/a" 3)"
    expect_refused nfs-rdma "$(nfs_url "$SCRATCH/files/a" 4.1 rdma)"
    expect_equal "$(scrape | grep -c '^penstock_login_failures_total')" 7
}

an_idle_disk_adds_few_lines_to_a_scrape() {
    write_disk_and_export "$SCRATCH"
    start_server main --config "$CONFIG"
    expect_equal "$(scrape | grep -c '{disk="a"')" 28
    qemu-io -f raw -c 'write 0 4k' -c 'read 0 4k' "$LUN/0"
    expect_equal "$(scrape | grep -c '{disk="a"')" 46
}

check "a host's probes are errors, but not store failures" probes_are_errors_but_not_store_failures
if [[ ${PRIVATE_NETWORK:-} ]]; then
    check "a full file system is told apart" a_full_file_system_is_told_apart
else
    skip "a full file system is told apart" "it needs a mount namespace"
fi
check "a stall counts once, and hangs no report" a_stall_counts_once_and_hangs_no_report
check "a stall that nobody watched counts" a_stall_that_nobody_watched_counts
check "allocation and latency follow the traffic" allocation_and_latency_follow_traffic
check "the time held by a limit is counted" time_held_by_a_limit_is_counted
check "refused logins count for their protocol" refused_logins_count_for_their_protocol
check "an idle disk adds few lines to a scrape" an_idle_disk_adds_few_lines_to_a_scrape
finish
