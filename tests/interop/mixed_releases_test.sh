#!/usr/bin/env bash
# timeout: 600
# What the server of release 0.1 makes of NVMe hosts. RELEASE_PENSTOCK is that release's program.
. "$(dirname "$0")/lib.sh"

if [[ ! -x ${RELEASE_PENSTOCK:-} ]]; then
    skip "release 0.1 beside NVMe hosts" "set RELEASE_PENSTOCK to that release's program"
    finish
fi
. "$ROOT/tests/interop/ceph_lib.sh"

an_old_gateway_serves_unless_an_nvme_host_is_registered() {
    create_image mixed 8M
    PENSTOCK=$RELEASE_PENSTOCK GATEWAY_SUBSYSTEM='' gateway a mixed
    gateway b mixed
    wait_until 60 is_online a
    wait_until 60 is_online b
    controller at_b b
    wait_until 30 answers at_b 'write 0 1' good
    io a 'read -P 1 0 512'
    io a 'write -P 2 0 512'

    expect_equal "$(ask at_b reserve)" good
    expect_failure io a 'write -P 3 0 512'
    wait_until 30 has_logged a 'offline.*has version 2; upgrade this gateway'
    expect_failure is_online a
    expect_equal "$(ask at_b 'read 0') $(ask at_b 'write 0 4')" "2 good"

    expect_equal "$(ask at_b unregister)" good
    wait_until 60 is_online a
    io a 'read -P 4 0 512'
    expect_no_match "$(server_log a && server_log b)" fencing
}

serve_file() { # [SUBSYSTEMS]
    cat >local.yaml <<YAML
version: 1
disks: [{name: disk, path: $SCRATCH/disk.img}]
targets:
  - name: $GATEWAY_TARGET
    portals: [{listen: "127.0.0.1:${port[a]}", protocols: [iscsi]}]
    luns: [{lun: 0, disk: disk}]
    initiators: [{name: "*"}]
${1:-}
YAML
    start_server a --config local.yaml
}

change_reservation() { # reserve|unregister
    serve_file "subsystems: [{name: '$GATEWAY_SUBSYSTEM', namespaces: [{nsid: 1, disk: disk}], hosts: [{name: '*'}],
  portals: [{listen: '127.0.0.1:$((port[a] + 2))', protocols: [tcp]}]}]"
    controller host a
    expect_equal "$(ask host "$1")" good
    end_process host >/dev/null
    stop_server a
}

an_old_server_serves_a_file_unless_an_nvme_host_is_registered() {
    truncate -s 8M disk.img
    change_reservation reserve
    PENSTOCK=$RELEASE_PENSTOCK serve_file
    has_logged a 'has version 2; run the newer Penstock'
    expect_failure is_online a
    stop_server a
    change_reservation unregister
    PENSTOCK=$RELEASE_PENSTOCK serve_file
    io a 'write -P 1 0 512'
}

check "an old server serves a file, unless an NVMe host is registered" \
    an_old_server_serves_a_file_unless_an_nvme_host_is_registered
start_ceph || exit
check "an old gateway serves, unless an NVMe host is registered" \
    an_old_gateway_serves_unless_an_nvme_host_is_registered
finish
