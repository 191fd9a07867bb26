#!/usr/bin/env bash
# `penstock restart` under Linux's hosts, which verify what they write.
# timeout: 600
# routine: ^(siw|rxe):
. "$ROOT/tests/lab/lib.sh"
. "$ROOT/tests/lab/restart_lib.sh"

# A host that waits this long before it reconnects fails the case, so it must have been told not to.
NEVER=300

tear_down() {
    touch "$SCRATCH"/{iscsi,iser,srp,nvme-{tcp,rdma},nfs{3,4.2}-{tcp,rdma}}.enough
}

hosts_come_back() { # FABRIC PROTOCOL:DELAY_SECONDS...
    local host
    local -A files
    use_fabric "$1"
    serve_every_protocol
    for host in "${@:2}"; do files[${host%:*}]=$(attach "${host%:*}" "${host#*:}"); done
    for host in "${!files[@]}"; do start_writer "$host" "${files[$host]}"; done
    control restart
    for host in "${!files[@]}"; do longest_wait_ms "$host"; done
    for host in "${!files[@]}"; do stop_writer "$host"; done
    [[ $* != *nfs4* ]] || at_server has_logged main 'the grace period is over'
    expect_no_kernel_message 'I/O error|Failed reconnect|reconnect attempt .* failed|timeout'
}

check "siw: hosts come back at once" hosts_come_back siw \
    iscsi:$NEVER iser:$NEVER srp:1 nvme-rdma:$NEVER nfs3-rdma:0 nfs4.2-tcp:0
check "rxe: hosts come back, and none is refused" hosts_come_back rxe \
    iser:$NEVER srp:1 nvme-rdma:1 nfs4.2-rdma:0
check "TCP: hosts come back at once" hosts_come_back siw nvme-tcp:$NEVER nfs3-tcp:0
finish
