# shellcheck shell=bash
# A throwaway Ceph cluster in $SCRATCH/ceph, and gateways to its images. Needs servers.sh.

# Its output goes through files of other names, so that it is not taken for one of our servers.
start_ceph() {
    "$ROOT/tests/interop/ceph-cluster" "$SCRATCH/ceph" </dev/null &>"$SCRATCH/ceph.said" &
    echo $! >"$SCRATCH/ceph.process"
    wait_until 280 grep -qx ready "$SCRATCH/ceph.said" || fail "$(<"$SCRATCH/ceph.said")"
}

stop_ceph() {
    kill "$(<"$SCRATCH/ceph.process")"
}

in_ceph() { # ceph|rados|rbd ARGUMENT...
    "$SCRATCH/ceph/bin/$1" "${@:2}"
}

create_image() { # NAME SIZE
    in_ceph rbd create --image-feature layering --size "$2" "$1"
}

# start_gateway NAME IMAGE ADDRESS PORT [DISK_KEYS]: serves the image as LUN 0 over iSCSI and iSER,
# and over SRP on the next port. If GATEWAY_SUBSYSTEM is set, that has it on the port after. Ceph's
# libraries keep memory until the process ends.
start_gateway() {
    cat >"$SCRATCH/$1.yaml" <<END
version: 1
disks: [{name: image, rbd: rbd/$2, ${5:-ceph_config: $SCRATCH/ceph/ceph.conf, ceph_user: gateway}}, {name: other, ram: 1M}]
targets:
  - name: iqn.2026-12.test:gateway
    portals:
      - {listen: "$3:$4", protocols: [iscsi, iser], tag: 1}
      - {listen: "$3:$(($4 + 1))", protocols: [srp]}
    luns: [{lun: 0, disk: image}, {lun: 1, disk: other}]
    initiators: [{name: "*"}]
END
    [[ -z ${GATEWAY_SUBSYSTEM:-} ]] || cat >>"$SCRATCH/$1.yaml" <<END
subsystems:
  - name: $GATEWAY_SUBSYSTEM
    portals: [{listen: "$3:$(($4 + 2))", protocols: [tcp]}]
    namespaces: [{nsid: 1, disk: image}]
    hosts: [{name: "*"}]
END
    LSAN_OPTIONS=suppressions=$ROOT/tests/support/ceph.leaks \
        start_server "$1" --config "$SCRATCH/$1.yaml" --threads "${GATEWAY_THREADS:-2}" --rdma builtin
}
