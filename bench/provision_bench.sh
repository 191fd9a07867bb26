#!/usr/bin/env bash
# How long each provisioning command takes beside 10,000 disks that commands made and mapped.
. "$(dirname "$0")/lib.sh"

DISK_COUNT=${BENCH_DISKS:-10000}
NAME=iqn.2026-12.test:penstock HOST=iqn.2026-12.test:host
PORT=$(free_port)
AT=(--target "$NAME" --host "$HOST")
cd "$SCRATCH"

ask() {
    "$PENSTOCK" "$@" --state penstock.state --json >/dev/null
}

record_command() { # SUBCOMMAND ARGUMENT...
    local start_us=${EPOCHREALTIME/./}
    ask "$@"
    record "$1 $2, ms" penstock $(((${EPOCHREALTIME/./} - start_us) / 1000))
}

# A host that has every disk reads one of them, a block at a time, meanwhile.
record_pause() { # MEASUREMENT COMMAND...
    start_process reader on_client_core "$PENSTOCK" bench --depth 1 --seconds 4 --json \
        "iscsi://127.0.0.1:$PORT/$NAME/0?initiator_name=$HOST"
    sleep 1
    "${@:2}"
    ! process_ended reader || fail "the reader ended before the commands did"
    wait_until 60 process_ended reader
    end_process reader >/dev/null
    record "$1: the longest read, ms" penstock "$(server_output reader | jq '.max_us / 1000')"
}

one_of_each() {
    record_command disk create more --path more.img --size 1G
    record_command disk map more "${AT[@]}"
    record_command disk resize more --size 2G
    record_command disk limit more --max-iops 1000
    record_command disk show more
    record_command export add share --client 192.0.2.1 --listen 127.0.0.1
    record_command export remove share
    record_command disk unmap more "${AT[@]}"
    record_command disk delete more --remove-file
}

provision_round() {
    record_pause "No command" true
    record_pause "One of each command" one_of_each
}

mkdir share disks
cat >penstock.yaml <<EOF
version: 1
targets: [{name: "$NAME", portals: [{listen: "127.0.0.1:$PORT"}]}]
nfs: {port: $(free_port), rdma_port: $(free_port)}
EOF
SERVER_WRAPPER='' start_server penstock --config penstock.yaml --threads 1
for ((number = 0; number < DISK_COUNT; number++)); do
    ask disk create "disk$number" --path "disks/$number" --size 16M
    ask disk map "disk$number" "${AT[@]}"
done
each_round provision_round
stop_server penstock
start_us=${EPOCHREALTIME/./}
SERVER_WRAPPER='' start_server penstock --config penstock.yaml --threads 1
record "Starting the server, ms" penstock $(((${EPOCHREALTIME/./} - start_us) / 1000))
report "Commands beside $DISK_COUNT provisioned disks, all mapped to one host" none
