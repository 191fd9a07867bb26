#!/usr/bin/env bash
# iSER and SRP on the built-in iWARP beside iSCSI on TCP: our client, one server, one RAM disk.
. "$(dirname "$0")/lib.sh"

# The server asks for no checksums, so each client's wish decides.
start_server main ram:256M --threads 1 --port "$(free_port)" --srp-port "$(free_port)" \
    --rdma builtin --mpa-crc off
declare -A url=(
    [TCP]=$(server_url main iscsi)
    [iSER]="$(server_url main iser)?mpa_crc=off"
    [SRP]="$(server_url main srp)?mpa_crc=off"
    [TCP with digests]="$(server_url main iscsi)?header_digest=on&data_digest=on"
    [iSER with CRC]=$(server_url main iser)
    [SRP with CRC]=$(server_url main srp)
)

round() {
    local plain=(TCP iSER SRP) checked=("TCP with digests" "iSER with CRC" "SRP with CRC")
    measure_with_client "4 KiB random reads at depth 32, IOPS" iops randread 4k 32 "${plain[@]}"
    measure_with_client "4 KiB random writes at depth 32, IOPS" iops randwrite 4k 32 "${plain[@]}"
    measure_with_client "1 MiB reads at depth 8, MiB/s" mib_per_s read 1M 8 "${plain[@]}" "${checked[@]}"
    measure_with_client "1 MiB writes at depth 8, MiB/s" mib_per_s write 1M 8 "${plain[@]}" "${checked[@]}"
}

fill_disk "${url[TCP]}"
each_round round
report "Transports over loopback, with no checksums unless named" TCP
