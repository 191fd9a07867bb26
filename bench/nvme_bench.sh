#!/usr/bin/env bash
# NVMe beside SCSI, on TCP and on the built-in iWARP: our client, one server, one RAM disk.
. "$(dirname "$0")/lib.sh"

start_server main ram:256M --threads 1 --port "$(free_port)" --nvme-port "$(free_port)" \
    --rdma builtin
digests='header_digest=on&data_digest=on'
declare -A url=(
    [iSCSI]=$(server_url main iscsi)
    [NVMe/TCP]=$(server_url main 'nvme\+tcp')
    [iSCSI with digests]="$(server_url main iscsi)?$digests"
    [NVMe/TCP with digests]="$(server_url main 'nvme\+tcp')?$digests"
    [iSER with CRC]=$(server_url main iser)
    [NVMe/RDMA with CRC]=$(server_url main 'nvme\+rdma')
)

round() {
    local all=(iSCSI NVMe/TCP {iSCSI,NVMe/TCP}" with digests" {iSER,NVMe/RDMA}" with CRC")
    measure_with_client "4 KiB random reads at depth 32, IOPS" iops randread 4k 32 "${all[@]}"
    measure_with_client "4 KiB random writes at depth 32, IOPS" iops randwrite 4k 32 "${all[@]}"
    measure_with_client "4 KiB random reads at depth 1, IOPS" iops randread 4k 1 "${all[@]}"
    measure_with_client "1 MiB reads at depth 8, MiB/s" mib_per_s read 1M 8 "${all[@]}"
    measure_with_client "1 MiB writes at depth 8, MiB/s" mib_per_s write 1M 8 "${all[@]}"
}

fill_disk "${url[iSCSI]}"
each_round round
report "NVMe and SCSI over loopback, with the server and the client each on one core" iSCSI
