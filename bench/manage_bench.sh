#!/usr/bin/env bash
# What managing a server with 10,000 LUNs and 50 sessions costs its hosts.
. "$(dirname "$0")/lib.sh"

NAME=iqn.2026-12.test:penstock
PORT=$(free_port) METRICS_PORT=$(free_port)
URL=iscsi://127.0.0.1:$PORT/$NAME/0
STATE=(--state "$SCRATCH/penstock.state")
cd "$SCRATCH"

write_config() {
    local lun
    printf 'version: 1\ninclude: conf.d\ndisks:\n- {name: ram, ram: 256M}\n'
    for ((lun = 1; lun < 10000; lun++)); do echo "- {name: disk$lun, ram: 1M}"; done
    printf 'targets:\n- name: %s\n  portals: [{listen: "127.0.0.1:%s"}]\n' $NAME "$PORT"
    printf '  initiators: [{name: "*"}]\n  luns:\n  - {lun: 0, disk: ram}\n'
    for ((lun = 1; lun < 10000; lun++)); do echo "  - {lun: $lun, disk: disk$lun}"; done
} >penstock.yaml

record_milliseconds() { # MEASUREMENT COMMAND...
    local start_us=${EPOCHREALTIME/./}
    "${@:2}" >/dev/null
    record "$1, ms" penstock $(((${EPOCHREALTIME/./} - start_us) / 1000))
}

# The 50th host reads one block at a time meanwhile.
record_pause() { # MEASUREMENT COMMAND...
    start_process reader on_client_core "$PENSTOCK" bench "$URL" --depth 1 --seconds 4 --json
    sleep 1
    record_milliseconds "$1" "${@:2}"
    ! process_ended reader || fail "the reader ended before the command did"
    wait_until 60 process_ended reader
    end_process reader >/dev/null
    record "$1: the longest read, ms" penstock "$(server_output reader | jq '.max_us / 1000')"
}

scrape() {
    (printf 'GET /metrics HTTP/1.0\r\n\r\n' >&0 && grep -c ^penstock_) <>"/dev/tcp/127.0.0.1/$METRICS_PORT"
}

memory_kib() { # VmRSS|VmHWM
    awk -v name="$1:" '$1 == name { print $2 }' "/proc/$(process_id penstock)/status"
}

record_scrapes() {
    local scrapers=() before_kib
    before_kib=$(memory_kib VmRSS)
    echo 5 >"/proc/$(process_id penstock)/clear_refs" # resets the peak
    for _ in {1..32}; do
        scrape >/dev/null &
        scrapers+=($!)
    done
    sleep 0.1
    record_milliseconds "A login during 32 scrapes" "$PENSTOCK" info "$URL"
    wait "${scrapers[@]}"
    record "Peak memory that 32 scrapes add, MiB" penstock $((($(memory_kib VmHWM) - before_kib) / 1024))
}

manage_round() {
    record_pause "Nothing" sleep 0.2
    record_pause "An unchanged apply --dry-run" "$PENSTOCK" apply penstock.yaml --dry-run "${STATE[@]}"
    echo "{disks: [{name: more, ram: 1M}], targets: [{name: '$NAME', luns: [{lun: 10000, disk: more}]}]}" \
        >conf.d/more.yaml
    record_pause "Applying one more disk" "$PENSTOCK" apply penstock.yaml "${STATE[@]}"
    rm conf.d/more.yaml
    "$PENSTOCK" apply penstock.yaml --force "${STATE[@]}" >/dev/null
    record_pause "Printing the configuration" "$PENSTOCK" config "${STATE[@]}"
    record_scrapes
}

mkdir conf.d
write_config
SERVER_WRAPPER='' start_server penstock --config penstock.yaml --metrics "127.0.0.1:$METRICS_PORT" --threads 1
for number in {1..49}; do start_process "host$number" "$YARDSTICK" trickle "$PORT" $NAME; done
sleep 2
each_round manage_round
report "A server with 10,000 LUNs and 50 sessions on one shard" none
