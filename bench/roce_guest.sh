# shellcheck shell=bash
# The guest's half of roce_bench.sh. BENCH_PROTOCOLS may name some of "iser", "srp" and "nvme".
. "$ROOT/bench/guest_lib.sh"

NAME=iqn.2026-12.test:penstock
NQN=nqn.2026-12.test:penstock
GUID=0002c90300a1b2c3
declare -A disks

round() { # CONTENDER...
    local contender
    for contender; do measure_with_fio "$contender" "${disks[$contender]}" 128m; done
}

compare() { # TITLE PEER CONTENDER...
    local contender
    for contender in "${@:3}"; do
        run_fio --name=fill --filename="${disks[$contender]}" --size=128m --direct=1 --rw=write --bs=4m
    done
    each_round round "${@:3}"
    report "$1 on soft-RoCE, emulated: RAM disks, nothing pinned" "$2"
    detach_everything
    stop_peer_targets
    stop_server penstock
}

compare_iser() {
    serve penstock ram:256M --name $NAME --port 3263
    iscsi_login iser "$ROCE:3263" $NAME
    start_lio_iscsi 3261
    iscsi_login iser "$ROCE:3261" "$LIO_NAME"
    disks=([penstock]=$(find_disk 0 1) [LIO]=$(find_disk 0 2))
    start_tgt_iser
    iscsi_login iser "$ROCE:3260" "$TGT_NAME"
    disks[tgt]=$(find_disk 2)
    compare iSER LIO penstock LIO tgt
}

compare_srp() {
    serve penstock ram:256M --srp-port 5556 --srp-guid $GUID
    srp_login rxe0 "$ROCE:5556" $GUID ,max_sect=8192
    start_lio_srp
    srp_login rxe0 "$ROCE:5555" "$LIO_GUID" ,max_sect=8192
    disks=([penstock]=$(find_disk 0 1) [LIO]=$(find_disk 0 2))
    compare SRP LIO penstock LIO
}

compare_nvme() {
    serve penstock ram:256M --name $NAME --nvme-port 4430 --nqn $NQN
    nvme_connect rdma "$ROCE:4430" $NQN >/dev/null
    iscsi_login iser "$ROCE:3260" $NAME
    start_nvmet
    nvme_connect rdma "$ROCE:4420" "$NVMET_NQN" >/dev/null
    disks=([penstock]=$(find_namespace 1 $NQN) [nvmet]=$(find_namespace 1 "$NVMET_NQN")
        [penstock iSER]=$(find_disk 0))
    compare NVMe/RDMA nvmet penstock nvmet "penstock iSER"
}

use_fabric rxe
for protocol in ${BENCH_PROTOCOLS:-iser srp nvme}; do "compare_$protocol"; done
