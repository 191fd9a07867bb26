#!/usr/bin/env bash
# timeout: 600
# The program's limits, at and just beyond the values in docs/reference/limits.md.
# SLOW=1 adds the timeouts that take more than 3 s of real time.
. "$(dirname "$0")/server_lib.sh"

# limit VALUE REGEX ATTEMPT...: the attempt, given a size, succeeds at VALUE and is refused beyond.
limit() {
    "${@:3}" "$1" >/dev/null 2>message || fail "${*:3} $1: $(tail -n 3 message)"
    expect_status 2 "${@:3}" $(($1 + 1)) >/dev/null 2>message
    expect_match "$(tail -n 1 message)" "$2"
}

letters() { # COUNT
    head -c "$1" /dev/zero | tr '\0' a
}

lines() { # COUNT TEXT
    seq "$1" | sed "c$2"
}

# ---- Configuration ----

check_text() { # TEXT
    printf 'version: 1\n%s\n' "$1" >limit.yaml
    "$PENSTOCK" check limit.yaml
}

# check_list TEXT ITEM COUNT: the @ in TEXT stands for items, in which %g is a number from 1.
check_list() {
    check_text "${1%@*}$(seq -s, -f "$2" "$3")${1#*@}"
}

check_word() { # TEXT LENGTH
    check_text "${1%@*}$(letters "$2")${1#*@}"
}

check_anchors() { # COUNT
    check_text "disks:"$'\n'"$(seq "$1" | sed 's/.*/- {name: \&a& d&, ram: 1M}/')"
}

check_number() { # TEXT NUMBER
    check_text "${1/@/$2}"
}

check_addresses() { # COUNT
    check_list 'exports: [{path: /a, listen: [@]}]' '"2001:db8::%g"' "$1"
}

check_bytes() { # COUNT
    { printf 'version: 1\n#' && letters $(($1 - 12)); } >limit.yaml
    "$PENSTOCK" check limit.yaml
}

check_included() { # COUNT
    mkdir -p conf.d
    seq -f conf.d/%g.yaml "$1" | xargs touch
    check_text 'include: conf.d'
}

check_secret_file() { # BYTES
    { printf twelve-or-more && letters $(($1 - 14)) | tr a '\n'; } >secret
    check_text 'discovery: {chap: {user: u, secret_file: secret}}'
}

configuration_has_limits() {
    local target="targets: [{name: $TARGET, portals: [$PORTAL]" disk='disks: [{name: a, ram: 1M'
    local account='{user: u, secret: twelve-or-more}'
    limit 16384 'more than 16384 disks' check_list 'disks: [@]' '{name: d%g, ram: 1M}'
    limit 1024 'more than 1024 targets' check_list 'targets: [@]' "{name: $TARGET%g, portals: [$PORTAL]}"
    limit 4096 'more than 4096 exports' check_list 'exports: [@]' '{path: /e%g}'
    limit 64 'more than 64 portals' check_list "targets: [{name: $TARGET, portals: [@]}]" '{listen: 127.0.0.%g}'
    limit 4096 'more than 4096 initiators' check_list "$target, initiators: [@]}]" "{name: $HOST1%g}"
    limit 64 'more than 64 port groups' check_list "$disk, port_groups: [@]}]" '{id: %g}'
    limit 4 'more than 4 designators' check_list "$disk, designators: [@]}]" '{t10: name%g}'
    limit 1024 'more than 1024 clients' check_list 'exports: [{path: /a, clients: [@]}]' '{from: "2001:db8::%g"}'
    limit 64 'more than 64 accounts' check_list "discovery: {chap: $account, more_chap: [@]}" "${account/u,/u%g,}"
    limit 1024 'more than 1024 anchors' check_anchors
    limit 255 'limit of 255 bytes' check_word 'discovery: {chap: {user: @, secret: twelve-or-more}}'
    limit 255 'limit of 255 bytes' check_word 'discovery: {chap: {user: u, secret: @}}'
    limit 1022 'fewer than 1024' check_word 'exports: [{path: /@}]'
    limit 255 'at most 255' check_word 'exports: [{path: /a, fsid: @}]'
    limit 200 '200' check_word "$disk, serial: @}]"
    limit 219 'iSCSI name' check_word "targets: [{name: iqn.@, portals: [$PORTAL]}]"
    local shared="disks: [{name: a, rbd: p/i}]
targets: [{name: $TARGET, luns: [{lun: 0, disk: a}], portals: [{listen: 127.0.0.1,"
    limit 255 'tag below 256' check_number "$shared tag: @}]}]"
    limit 33023 'tag below 256' check_number "$shared relative_port: @}]}]"
    limit $((1 << 32)) 'at most 4 EiB' check_number 'disks: [{name: a, path: a, size: @G}]'
    expect_status 2 check_text "disks: $(lines 16 '[' | tr -d '\n')" 2>message
    expect_match "$(<message)" 'nested more than 16'
    expect_status 2 check_word 'disks: [{name: a, path: @}]' 4097 2>message
    expect_match "$(<message)" 'limit of 4096 bytes'
    limit 512 'more than 1024 addresses' check_addresses # each has a port for TCP and one for RDMA
    limit 4096 '4 KiB' check_secret_file
    limit $((16 << 20)) '16 MiB' check_bytes
    limit 16384 'more than 16384 files' check_included
}

# ---- Import ----

import_bytes() { # COUNT
    "$PENSTOCK" import exports <(printf '/a 192.0.2.1\n#' && letters $(($1 - 14)))
}

import_clients() { # COUNT
    echo "/a $(seq -s ' ' -f '2001:db8::%g' "$1")" >exports
    "$PENSTOCK" import exports exports
}

import_blocks() { # DEPTH
    { lines "$1" '<a b>' && lines "$1" '</a>'; } >targets.conf
    "$PENSTOCK" import tgt targets.conf
}

import_chain() { # FILE_COUNT
    local number
    for ((number = 1; number < $1; number++)); do echo "include $((number + 1)).conf" >"$number.conf"; done
    : >"$1.conf"
    "$PENSTOCK" import tgt 1.conf
}

import_includes() { # COUNT
    lines "$1" 'include /dev/null' >targets.conf
    "$PENSTOCK" import tgt targets.conf
}

import_has_limits() {
    limit $((64 << 20)) 'limit of 64 MiB' import_bytes
    limit 1024 'over 1024 clients' import_clients
    limit 8 'more than 8 deep' import_blocks
    limit 16 'more than 16 deep' import_chain
    limit 20000 'more than 20000 includes' import_includes
}

an_import_drops_only_networks_within_earlier_ones() {
    echo '/a 10.1.0.0/17 10.1.128.0/17 10.1.0.0/16 10.1.127.0/24 10.1.0.1 10.1.0.1 a01::/17 a01::/64
/b 10.1.127.0/24 128.0.0.0/1
/b 192.0.2.0/24' >exports
    "$PENSTOCK" import exports exports >/dev/null 2>message
    expect_equal "$(sed -n 's/.*entry for \(.*\) in .* because \(.*\) comes.*/\1<\2/p' message | xargs)" \
        '10.1.0.1<10.1.0.1 10.1.127.0/24<10.1.0.0/17 a01::/64<a01::/17 192.0.2.0/24<128.0.0.0/1'
}

# ---- The command line ----

options_have_limits() {
    local addresses
    mapfile -t addresses < <(seq -f '--listen=127.0.0.%g' 17)
    expect_refusal 2 'at most 16 times' serve ram:1M --allow all "${addresses[@]}"
    expect_refusal 2 '--threads.* 256' serve ram:1M --threads 257
    expect_refusal 2 '--depth.* 65536' bench "$LUN/0" --depth 65537
    expect_refusal 2 '--seconds.* 1000000' bench "$LUN/0" --seconds 1000001
}

# ---- Connections to the server ----

serve() {
    METRICS_PORT=$(free_port)
    start_server main ram:1M --port "$PORT" --name "$TARGET" --metrics "127.0.0.1:$METRICS_PORT"
}

# They all arrive while the server is paused, so that none can time out before the last has come.
a_1025th_control_connection_is_refused() {
    serve
    # shellcheck disable=SC2016 # Perl expands it.
    start_process clients prlimit --nofile=2048: perl -MIO::Socket::UNIX -e \
        '@all = map { IO::Socket::UNIX->new("main.state/control") or die } 1 .. 1025; sleep'
    wait_until 60 logged 'one too many'
    stop_server main
    expect_equal "$(server_log main | grep -c 'one too many')" 1
    end_process clients >/dev/null
}

a_33rd_metrics_connection_is_refused() {
    local number held answer
    serve
    for number in {1..32}; do
        exec {held}<>"/dev/tcp/127.0.0.1/$METRICS_PORT"
        printf 'HEAD /none HTTP/1.1\r\n' >&"$held"
    done
    exec {number}<>"/dev/tcp/127.0.0.1/$METRICS_PORT"
    expect_equal "$(timeout 20 cat <&"$number" && echo closed)" closed
    printf 'Host: a\r\n\r\n' >&"$held"
    read -r -t 60 answer <&"$held"
    expect_match "$answer" '^HTTP/1.1 '
}

is_dropped_after() { # SECONDS SOCAT_ADDRESS
    local start=$SECONDS
    timeout $(($1 + 60)) socat -u "$2" -
    ((SECONDS - start >= $1 - 1)) || fail "$2 was dropped after $((SECONDS - start)) s"
}

silent_connections_end_after_10_seconds() {
    serve
    is_dropped_after 10 "UNIX-CONNECT:main.state/control" &
    is_dropped_after 10 "TCP:127.0.0.1:$PORT"
    wait $!
    logged 'sent nothing for 10 seconds'
}

# Prints the answer to a request of this length. The server then hangs up.
ask_control() { # BYTES
    printf '{"command": "%s"}\n' "$(letters $(($1 - 16)))" |
        timeout 60 socat -t 0 -,ignoreeof UNIX-CONNECT:main.state/control || true
}

a_control_request_stops_at_16_kib() {
    serve
    expect_match "$(ask_control 16384)" '^\{'
    expect_equal "$(ask_control 16385)" ""
}

an_idle_metrics_connection_ends_after_30_seconds() {
    serve
    is_dropped_after 30 "TCP:127.0.0.1:$METRICS_PORT"
}

# A lease that its holder does not give up makes any other open wait, for 45 s by default.
a_disk_that_opens_slowly_follows_the_rest() {
    local start=$SECONDS
    truncate -s 1M slow.img
    # shellcheck disable=SC2016 # Perl expands it.
    start_process holder perl -e '$SIG{IO} = "IGNORE"; $| = 1; open F, "+<", "slow.img";
        fcntl F, 1024, 1 or die; print "held\n"; sleep'
    wait_until 60 test -s holder.out
    write_config '{name: a, path: slow.img}, {name: b, ram: 1M}' '{lun: 0, disk: a}, {lun: 1, disk: b}'
    start_server main --config "$CONFIG"
    ((SECONDS - start >= 9))
    has_size "$LUN/1" 1048576
    expect_failure has_size "$LUN/0" 1048576
    end_process holder
    wait_until 60 has_size "$LUN/0" 1048576
}

in_network_of_server() { # COMMAND...
    nsenter -t "$(process_id main)" -U -n --preserve-credentials "$@"
}

has_connections() { # COUNT
    (($(status_of '.connections | length') == $1))
}

a_silent_machine_is_dropped_after_60_seconds() {
    printf '#!/bin/sh\nip link set lo up && exec "$@"\n' >with_loopback
    SERVER_WRAPPER="unshare -rn sh with_loopback" serve
    mkfifo commands
    start_process host nsenter -t "$(process_id main)" -U -n --preserve-credentials sh -c \
        "exec '$BUILD/tests/interop/held_session' 127.0.0.1:$PORT $TARGET $HOST1 <>commands"
    wait_until 60 test -s host.out
    local start=$SECONDS
    in_network_of_server ip link set lo down
    has_connections 1
    POLL_SECONDS=1 wait_until 120 has_connections 0
    ((SECONDS - start >= 55))
}

# ---- Work that does not end ----

# The disk "a" has a write to flush, and no sync returns until the file "hold" is removed.
serve_with_held_syncs() {
    local sanitiser
    sanitiser=$(ldd "$PENSTOCK" | awk '/lib[at]san/ { print $3 ":" }')
    rm -f hold
    write_config '{name: a, path: a.img, size: 1M, create: true}' '{lun: 0, disk: a}'
    SERVER_WRAPPER="env LD_PRELOAD=$sanitiser$BUILD/tests/interop/held_sync.so" \
        start_server main --config "$CONFIG"
    hold host "$HOST1"
    expect_answers host 'write 0' good
    : >hold
}

lasts() { # SECONDS COMMAND...
    local start=$SECONDS
    "${@:2}" || return
    ((SECONDS - start >= $1 && SECONDS - start < $1 + 9)) || fail "${*:2} took $((SECONDS - start)) s"
}

maintenance_fails_after_60_seconds_and_goes_on() {
    serve_with_held_syncs
    lasts 60 expect_status 1 control offline a 2>message || fail "$(<message)"
    expect_match "$(<message)" 'has not finished yet'
    rm hold
    wait_until 60 is_closed a.img
}

is_closed() { # FILE
    [[ -z $(find "/proc/$(process_id main)/fd" -lname "*/$1") ]]
}

apply_leaves_a_closing_disk_after_10_seconds() {
    serve_with_held_syncs
    write_config '{name: b, ram: 2M}' '{lun: 1, disk: b}'
    lasts 10 control apply --force "$CONFIG"
    has_size "$LUN/1" 2097152
    expect_failure is_closed a.img
    rm hold
    wait_until 60 is_closed a.img
}

the_exit_leaves_an_unread_log_after_5_seconds() {
    mkfifo unread
    printf 'exec "$@" 2<>unread\n' >with_unread_log
    write_config '{name: a, ram: 1M}' '{lun: 0, disk: a}'
    SERVER_WRAPPER="sh with_unread_log" start_server main --config "$CONFIG"
    expect_failure dd if=/dev/zero of=unread bs=1 oflag=nonblock status=none
    control flush a
    lasts 5 stop_server main
}

# ---- The client ----

# Relays iSCSI to the server, but hangs up at a flush that follows a write, while "cuts" has bytes.
start_cutting_relay() { # PORT
    cat >cut.pl <<'PERL'
$| = 1;
while (read(STDIN, $header, 48) == 48) {
    read STDIN, $data, ((unpack('x4 N', $header) & 0xffffff) + 3) & ~3;
    ($opcode, $flags, $operation) = unpack 'C C x30 C', $header;
    if (($opcode & 0x3f) == 1) {
        $has_written ||= $flags & 0x20;
        if ($has_written && ($operation == 0x35 || $operation == 0x91) && -s 'cuts') {
            truncate 'cuts', (-s 'cuts') - 1;
            last;
        }
    }
    print $header, $data;
}
PERL
    echo "perl cut.pl | socat -t 0 - TCP:127.0.0.1:$PORT" >relay.sh
    start_process relay socat -d -d -t 0 "TCP-LISTEN:$1,bind=127.0.0.1,reuseaddr,fork" 'EXEC:sh relay.sh'
    wait_until 60 grep -qs listening relay.log
}

copy_makes_8_attempts() {
    local relay_port
    relay_port=$(free_port)
    local url=iscsi://127.0.0.1:$relay_port/$TARGET/0
    serve
    start_cutting_relay "$relay_port"
    letters 4096 >source
    letters 7 >cuts
    "$PENSTOCK" copy source "$url" 2>message || fail "$(<message)"
    expect_equal "$(grep -c 'copying again' message)" 7
    letters 8 >cuts
    expect_status 1 "$PENSTOCK" copy source "$url" 2>message
    expect_match "$(<message)" 'keeps breaking'
    end_process relay || true
}

check_slowly() { # NAME COMMAND...
    if [[ -z ${SLOW:-} ]]; then
        skip "$1" "it runs with SLOW=1"
        return
    fi
    check "$@"
}

check "a configuration is valid at each limit, and refused beyond" configuration_has_limits
check "an import works at each limit, and is refused beyond" import_has_limits
check "an import drops only networks within earlier ones" an_import_drops_only_networks_within_earlier_ones
check "options are refused beyond their limits" options_have_limits
check "a 1,025th control connection is refused" a_1025th_control_connection_is_refused
check "a control request stops at 16 KiB" a_control_request_stops_at_16_kib
check "a 33rd metrics connection is refused" a_33rd_metrics_connection_is_refused
check "silent connections end after 10 s" silent_connections_end_after_10_seconds
check_slowly "an idle metrics connection ends after 30 s" an_idle_metrics_connection_ends_after_30_seconds
check_slowly "a disk that opens slowly follows the rest" a_disk_that_opens_slowly_follows_the_rest
check_slowly "a silent machine is dropped after 60 s" a_silent_machine_is_dropped_after_60_seconds
check_slowly "maintenance fails after 60 s, and goes on" maintenance_fails_after_60_seconds_and_goes_on
check_slowly "apply leaves a closing disk after 10 s" apply_leaves_a_closing_disk_after_10_seconds
check_slowly "the exit leaves an unread log after 5 s" the_exit_leaves_an_unread_log_after_5_seconds
check_slowly "copy makes 8 attempts" copy_makes_8_attempts
finish
