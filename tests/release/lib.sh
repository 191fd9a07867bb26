# shellcheck shell=bash
# What recording a release and opening its files have in common. Both run as root in namespaces of
# their own, so that they can use the same paths and ports. Needs the interop tests' lib.sh.
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/ceph.sh"

PLACE=/run/stored
TARGET=iqn.2026-12.com.example:store
URL=iscsi://127.0.0.1:3260/$TARGET
GATEWAY_TARGET=iqn.2026-12.test:gateway

serve_stored() {
    start_server main --config $PLACE/penstock.yaml --state $PLACE/state --rdma builtin
}

nfs_call() { # CALL ARGUMENT...
    "$BUILD/tests/interop/by_handle" 2049 "$@"
}

# host_says PORT TARGET HOST COMMAND: prints the answer to a command of held_session.
host_says() {
    printf '%s\n' 'ready 0' 'ready 0' "$4 0" |
        CHAP_USER=${CHAP_USER-host} CHAP_SECRET=twelve-or-more \
            "$BUILD/tests/interop/held_session" "127.0.0.1:$1" "$2" "iqn.2026-12.com.example:$3" |
        tail -n 1
}

# What hosts and administrators know the disks by.
describe_disks() {
    local lun
    for lun in 0 1; do
        "$PENSTOCK" info --json "$URL/$lun?user=host&secret=twelve-or-more" |
            jq -c '{identity, serial, vendor, product, size, block_size}'
    done
    server_output main | grep -o 'ioc_guid=[0-9a-f]*'
    "$PENSTOCK" reservations first --state $PLACE/state
}

describe_gateway() {
    "$PENSTOCK" reservations image --state "$SCRATCH/gateway.state"
    "$PENSTOCK" status --state "$SCRATCH/gateway.state" --json | jq -c '.disks[0].gateways | map(.slot)'
}

start_stored_gateway() {
    start_gateway gateway disk 127.0.0.1 3270
    wait_until 60 iscsi-readcapacity16 "iscsi://127.0.0.1:3270/$GATEWAY_TARGET/0" &>/dev/null
}

ceph_object() { # gateways|state
    echo "penstock_$1.$(in_ceph rbd info --format json disk | jq -r .id)"
}
