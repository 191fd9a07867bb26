#!/usr/bin/env bash
# A running server's NVMe subsystems: who gets in, `apply`, and the commands that show and steer it.
. "$(dirname "$0")/server_lib.sh"

NQN=nqn.2026-12.com.example:store
NVME_HOST=nqn.2026-12.com.example:host1
NVME_PORT=$(free_port)
TCP=nvme+tcp://127.0.0.1:$NVME_PORT
RDMA=nvme+rdma://127.0.0.1:$NVME_PORT
SECRET=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
OTHER_SECRET=DHHC-1:00:QEFCQ0RFRkdISUpLTE1OT1BRUlNUVVZXWFlaW1xdXl9YjiZe:
A='{name: a, path: a.img, size: 1M, create: true}'
B='{name: b, ram: 2M}'
A1='{nsid: 1, disk: a}'
B2='{nsid: 2, disk: b}'

write_subsystem() { # DISKS NAMESPACES [HOSTS]
    write_config "$1" ''
    cat >>"$CONFIG" <<EOF
subsystems:
  - name: $NQN
    portals: [{listen: "127.0.0.1:$NVME_PORT"}]
    namespaces: [$2]
    hosts: [${3:-"{name: '*'}"}]
EOF
}

serve() { # DISKS NAMESPACES [HOSTS]
    write_subsystem "$@"
    rm -f a.img && truncate -s 1M a.img
    start_server main --config "$CONFIG" --threads 2
}

namespace_bytes() { # URL
    "$PENSTOCK" info --json --timeout 2 "$1" | jq .size
}

status_is() { # JQ_CONDITION
    [[ $(status_of "$1") == true ]]
}

copy_from_pipe() { # URL
    exec "$PENSTOCK" copy - "$1" <>host.in
}

# The host stays connected, and idle, while it waits for its input.
connect_host() { # URL_UP_TO_THE_PORT
    rm -f host.in && mkfifo host.in
    start_process host copy_from_pipe "$1/$NQN/1?host_nqn=$NVME_HOST"
    wait_until 30 status_is 'any(.connections[]; .queue == 1)'
}

options_serve_both_ways() {
    local default=nqn.2026-12.local.penstock:disks
    start_server main ram:1M ram:2M --port "$PORT" --nvme-port "$NVME_PORT"
    expect_equal "$(server_output main | grep ^nvme)" "$RDMA/$default/1
$RDMA/$default/2
nvme connect -t rdma -a 127.0.0.1 -s $NVME_PORT --reconnect-delay=1 -n $default
$TCP/$default/1
$TCP/$default/2
nvme connect -t tcp -a 127.0.0.1 -s $NVME_PORT --reconnect-delay=1 -n $default"
    head -c 2M /dev/urandom >data
    "$PENSTOCK" copy data "$TCP/$default/2"
    "$PENSTOCK" compare data "$RDMA/$default/2"
    "$PENSTOCK" compare data "$(server_url main iscsi 2)"
    expect_no_match "$(iscsi-ls "iscsi://127.0.0.1:$PORT")" nqn
    expect_failure iscsi-inq "iscsi://127.0.0.1:$PORT/$default/1"
    expect_no_match "$("$PENSTOCK" info "$TCP")" iqn
    expect_failure "$PENSTOCK" info "$TCP/iqn.2026-12.local.penstock:disks/1"
}

odd_name_stays_text() {
    local name="a b/'\$(c)?é" words
    start_server main ram:1M --port "$PORT" --nvme-port "$NVME_PORT" --nqn "$name"
    eval "words=($(server_output main | grep -m1 '^nvme connect'))"
    expect_equal "${words[-1]}" "$name"
    expect_equal "$(namespace_bytes "$(server_output main | grep ^nvme+tcp)")" 1048576
}

names_of_one_protocol_close_the_other() {
    local options=(ram:1M --port "$PORT" --name "$TARGET" --nvme-port "$NVME_PORT" --nqn "$NQN")
    start_server main "${options[@]}" --allow "$NVME_HOST"
    expect_equal "$(namespace_bytes "$TCP/$NQN/1?host_nqn=$NVME_HOST")" 1048576
    expect_failure namespace_bytes "$TCP/$NQN/1"
    expect_failure iscsi-inq "$LUN/0"
    stop_server main
    start_server main "${options[@]}" --allow "$HOST1"
    iscsi-inq -i "$HOST1" "$LUN/0"
    expect_failure namespace_bytes "$TCP/$NQN/1"
}

other_users_are_refused() {
    local url
    start_server main ram:1M --port "$PORT" --nvme-port "$NVME_PORT" --nqn "$NQN"
    for url in "$TCP" "$RDMA"; do
        expect_failure setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 \
            info --timeout 1 "$url/$NQN/1" 3<"$PENSTOCK"
    done
    logged "to 127.0.0.1:$NVME_PORT: it belongs to user 65534"
}

apply_adds_grows_and_guards() {
    serve "$A" "$A1"
    connect_host "$TCP"
    write_subsystem "${A/1M/3M}, $B" "$A1, $B2"
    expect_match "$(control apply "$CONFIG")" "^\+ namespace 2 of $NQN: \{nsid: 2, disk: b\}$"
    expect_equal "$(namespace_bytes "$TCP/$NQN/1") $(namespace_bytes "$RDMA/$NQN/2")" '3145728 2097152'
    write_subsystem "${A/1M/3M}, ${B/\}/, eui64: 0011223344556677\}}" "$A1, $B2"
    expect_match "$(control apply "$CONFIG" --dry-run)" "would reopen the disk 'b', which $NVME_HOST is using"
    write_subsystem "${A/1M/3M}, $B" '{nsid: 2, disk: a}'
    expect_match "$(control apply "$CONFIG" --dry-run)" "a namespace of $NVME_HOST would lead to another disk"
    write_subsystem "${A/1M/3M}, $B" "$A1"
    expect_status 1 control apply "$CONFIG" >refusal
    expect_equal "$(<refusal)" "- namespace 2 of $NQN
! this would unmap the disk 'b', which $NVME_HOST is using"
    control apply "$CONFIG" --force
    expect_failure namespace_bytes "$TCP/$NQN/2"
    expect_equal "$(server_log main | grep -c "$NVME_HOST from .* connected")" 1
    write_config "${A/1M/3M}" ''
    expect_status 1 control apply "$CONFIG"
    control apply "$CONFIG" --force
    wait_until 30 status_is '.connections == [] and .subsystems == [] and (.listeners | length) == 1'
}

apply_changes_the_ana_state() {
    serve "${B/\}/, port_groups: [{id: 0, state: standby\}]\}}" "$B2"
    head -c 512 /dev/urandom >data
    expect_failure "$PENSTOCK" copy --timeout 1 data "$TCP/$NQN/2" 2>refusal
    expect_match "$(<refusal)" inaccessible
    write_subsystem "$B" "$B2"
    control apply "$CONFIG"
    "$PENSTOCK" copy data "$TCP/$NQN/2"
}

identity_of() { # NSID
    "$PENSTOCK" info --json "$TCP/$NQN/$1" | jq -r .identity | tr -d -
}

identifiers_are_those_that_hosts_see() {
    local naa=60014051111111111111111111111111 uuid
    local a="${A/\}/, naa: $naa\}}"
    serve "$a, {name: b, ram: 1M, eui64: 0011223344556677}" "$A1, $B2"
    uuid=$(status_of '.disks[0].uuid')
    expect_equal "$uuid $(status_of '.disks[0].nguid')" "35149f628dd785bc970575f61bd7029b $naa"
    expect_equal "$(identity_of 1) $(identity_of 2)" "uuid.$uuid eui.0011223344556677"
    expect_equal "$(status_of '.disks[1] | [.uuid, .nguid, .eui64] | tojson')" '[null,null,"0011223344556677"]'
    write_subsystem "$a, {name: b, ram: 1M, uuid: $uuid}" "$A1, $B2"
    expect_refusal 2 'duplicate identity; change the uuid' apply --state main.state "$CONFIG"
    write_subsystem "$a, {name: b, ram: 1M, nguid: $naa}" "$A1, $B2"
    expect_refusal 2 'duplicate identity; change the nguid' apply --state main.state "$CONFIG"
}

secrets_are_never_shown() {
    serve "$A" "$A1" "{name: '*', dhchap: {secret: '$SECRET'}}"
    echo "$OTHER_SECRET" >secret
    expect_failure namespace_bytes "$TCP/$NQN/1?secret_file=secret"
    write_subsystem "$A" "$A1" "{name: '*', dhchap: {secret: '$OTHER_SECRET'}}"
    expect_equal "$(control apply "$CONFIG")" "~ host * of $NQN: a secret changes"
    expect_equal "$(namespace_bytes "$TCP/$NQN/1?secret_file=secret")" 1048576
    write_subsystem "$A" "$A1" "{name: '*', dhchap: {secret_file: secret}, mutual_dhchap: {secret: '$SECRET'}}"
    expect_no_match "$(control apply "$CONFIG" && control status && control status --json &&
        server_log main && server_output main)" 'AAECAwQF|QEFCQ0RF'
}

loopback_is_not_paced() {
    serve "$B" '{nsid: 1, disk: b}'
    connect_host "$TCP"
    expect_equal "$(ss -Hti state established "sport = :$NVME_PORT" | grep -cw reno)" 2
}

controller_is_one_entry() {
    local metrics_port
    metrics_port=$(free_port)
    write_subsystem "$B" '{nsid: 1, disk: b}'
    echo '    first_controller_id: 65519' >>"$CONFIG"
    start_server main --config "$CONFIG" --metrics "127.0.0.1:$metrics_port"
    connect_host "$RDMA"
    expect_equal "$(status_of '.subsystems | tojson')" "[{\"name\":\"$NQN\",\"namespaces\":[{\"nsid\":1,\"disk\":\"b\"}]}]"
    expect_equal "$(status_of '.listeners[1].protocols | tojson')" '["nvme-rdma","nvme-tcp"]'
    expect_equal "$(status_of '[.connections[] | [.controller, .queue]] | sort | tojson')" '[[65519,0],[65519,1]]'
    control status >text
    expect_equal "$(grep -c "$NVME_HOST" text)" 1
    expect_match "$(<text)" '^    namespace 1: b$'
    expect_match "$(<text)" '^    controller 65519, with 2 queues$'
    expect_match "$(<text)" '^    ledger of queue [01] on '
    expect_equal "$(control top --count 2 | grep -c "$NVME_HOST controller 65519")" 2
    exec 3<>"/dev/tcp/127.0.0.1/$metrics_port"
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
    expect_equal "$(grep -c '^penstock_connection_commands_total.*protocol="nvme-rdma"' <&3)" 2
    # A host that loses one queue may close the other before that one's thread has looked at it.
    expect_match "$(control disconnect "$NVME_HOST")" '^ended (2 connections|1 connection)$'
}

trace_speaks_nvme() {
    serve "$A" "$A1"
    start_process trace "$PENSTOCK" trace --state main.state --disk a
    wait_until 30 grep -qs tracing trace.log
    head -c 512 /dev/urandom >data
    "$PENSTOCK" copy data "$TCP/$NQN/1?host_nqn=$NVME_HOST"
    wait_until 30 grep -qiE "^$NVME_HOST a nsid=1 write lba=0 bytes=512 good total=" trace.out
    connect_host "$TCP"
    control offline a
    head -c 1M /dev/urandom 1<>host.in
    wait_until 30 grep -qE "^$NVME_HOST a nsid=1 .* failed status=302 total=" trace.out
    control online a
    "$PENSTOCK" copy data "$TCP/$NQN/1"
}

# Opening the disk reads its record, which is a pipe here. An empty record then makes it fail.
hung_disk_keeps_no_host_from_the_others() {
    local naa=60014052222222222222222222222222
    write_config "$B" ''
    start_server main --config "$CONFIG"
    write_subsystem "$B, ${A/\}/, naa: $naa\}}" "$A1, $B2"
    mkdir -p main.state/media
    mkfifo "main.state/media/$naa"
    start_process apply "$PENSTOCK" apply --state main.state "$CONFIG"
    wait_until 30 namespace_bytes "$TCP/$NQN/2"
    expect_equal "$(namespace_bytes "$RDMA/$NQN/2")" 2097152
    expect_failure namespace_bytes "$TCP/$NQN/1" 2>refusal
    expect_match "$(<refusal)" inaccessible
    mv "main.state/media/$naa" record
    : >record
    wait_until 30 process_ended apply
}

check "the options serve each disk as a LUN and a namespace, under separate names" options_serve_both_ways
check "an odd NQN stays text in the announcement" odd_name_stays_text
check "naming the hosts of one protocol closes the other" names_of_one_protocol_close_the_other
if ((EUID == 0)); then
    check "other users are refused by default" other_users_are_refused
else
    skip "other users are refused by default" "it needs root, to act as another user"
fi
check "apply adds and grows namespaces, and needs force to take one away" apply_adds_grows_and_guards
check "apply changes a namespace's ANA state through its port group" apply_changes_the_ana_state
check "identifiers are those that hosts see, and none may repeat a derived one" identifiers_are_those_that_hosts_see
check "secrets change, and are never shown" secrets_are_never_shown
check "a controller is one entry for a person, and its queues are there for scripts" controller_is_one_entry
check "a connection from loopback is not paced" loopback_is_not_paced
check "trace speaks of NSIDs and NVMe statuses" trace_speaks_nvme
check "a disk that hangs while it opens keeps no host from the others" hung_disk_keeps_no_host_from_the_others
finish
