#!/usr/bin/env bash
# NLM and its registration, with Debian's rpcbind, statd and sm-notify on three machines. A machine
# is a network and a mount namespace; the script itself runs on the server's.
# threaded
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount ip link add name one type veth peer name two 2>/dev/null; then
    skip "NLM with rpcbind and statd" "they need root and veth, for private networks"
    finish
fi
PEERS=$(peer_root nfs-common rpcbind) || exit
enter_private_network "$@"
cd "$SCRATCH" || exit
chmod 755 .

EXPORT=$SCRATCH/export
PATH=$PEERS/usr/sbin:$PEERS/usr/bin:$PATH
export LD_LIBRARY_PATH=$PEERS/usr/lib/x86_64-linux-gnu
declare -A NETWORK_OF=([one]=192.0.2 [two]=198.51.100) # the server is .1 and the client .2

{ cat /etc/passwd && echo '_rpc:x:199:65534::/run/rpcbind:/bin/false'; } >passwd
printf '%s: files\n' passwd group hosts services protocols rpc >nsswitch.conf
mount --bind passwd /etc/passwd
mount --bind nsswitch.conf /etc/nsswitch.conf

after_case() { # STATUS
    local name
    (($1 == 0)) || show_logs
    stop_all_servers || return
    for name in one two; do ip link delete "$name" 2>/dev/null; done
    rm -rf "$EXPORT" ./*.{state,log,out,statd,told} /run/rpc*
}

entering() { # MACHINE
    [[ $1 == server ]] || echo nsenter --target "$(process_id "$1")" --net --mount
}

on() { # MACHINE COMMAND...
    $(entering "$1") "${@:2}"
}

answers() { # MACHINE PROGRAM VERSION
    on "$1" rpcinfo -T tcp 127.0.0.1 "$2" "$3" &>/dev/null
}

run_rpcbind() { # MACHINE
    on "$1" mkdir -p /run/rpcbind
    # shellcheck disable=SC2046 # They are words.
    start_process "rpcbind-$1" $(entering "$1") rpcbind -f
    wait_until 30 answers "$1" 100000 2
}

# statd appends each SM_NOTIFY that it gets to MACHINE.told.
run_statd() { # MACHINE STATE
    mkdir -p "$1".statd/sm{,.bak}
    # shellcheck disable=SC2059
    printf "\\$(printf %o "$2")\\0\\0\\0" >"$1.statd/state"
    # shellcheck disable=SC2016
    printf '#!/bin/sh\n[ "$1" != sm-notify ] || echo "$2 $3" >>%s\n' "$SCRATCH/$1.told" |
        install /dev/stdin "$1.statd/callout"
    # shellcheck disable=SC2046
    start_process "statd-$1" $(entering "$1") rpc.statd -F -d --no-notify -P "$SCRATCH/$1.statd" \
        -H "$SCRATCH/$1.statd/callout"
    wait_until 30 answers "$1" 100024 1
}

make_client() { # NAME
    local network=${NETWORK_OF[$1]}
    start_process "$1" unshare --net --mount sleep infinity
    wait_until 30 grep -qx sleep "/proc/$(process_id "$1")/comm"
    ip link add name "$1" type veth peer name lan netns "$(process_id "$1")"
    ip address add "$network.1/24" dev "$1"
    ip link set "$1" up
    on "$1" ip -batch - <<<$'link set lo up\nlink set lan up\naddress add '"$network.2/24 dev lan"
    on "$1" mount -t tmpfs run /run
    run_rpcbind "$1"
    run_statd "$1" 3
}

serve() { # [ARGUMENT...]
    mkdir -p "$EXPORT"
    install -m 666 /dev/null "$EXPORT/new"
    mv -n "$EXPORT"/{new,file}
    start_server main --export "$EXPORT" --listen "${LISTEN:-0.0.0.0}" --allow all --insecure \
        --threads 2 "$@"
}

start_everything() {
    make_client one
    make_client two
    run_rpcbind server
    run_statd server 1
    serve
}

ask() { # MACHINE ACTION [STATE]
    on "$1" "$BUILD/tests/interop/nlm_client" "${ADDRESS:-${NETWORK_OF[$1]}.1}" 2049 "$EXPORT" file \
        "${3:-3}" "$2"
}

gets() { # STATUS MACHINE ACTION
    [[ $(ask "${@:2}") == "$1" ]]
}

start_waiting() { # MACHINE
    start_process waiter ask "$1" wait
    wait_until 30 grep -q blocked waiter.out
}

expect_grant() {
    wait_until 30 process_ended waiter
    expect_equal "$(<waiter.out)" $'blocked\ngranted later'
}

is_watched() { # MACHINE
    grep -qs " ${NETWORK_OF[$1]}.2 " server.statd/sm/*
}

# sm-notify on MACHINE says that NAME has rebooted, with the state number STATE.
announce_reboot() { # MACHINE NAME STATE
    local server=${NETWORK_OF[$1]}.1
    mkdir -p notify.statd/sm{,.bak}
    # shellcheck disable=SC2059
    printf "\\$(printf %o $(($3 - 2)))\\0\\0\\0" >notify.statd/state
    printf '0100007f 000186b5 00000003 00000010 %032d %s %s\n' 0 "$server" "$2" >"notify.statd/sm/$server"
    on "$1" timeout 30 sm-notify -d -f -P "$SCRATCH/notify.statd"
}

lock_entries() {
    rpcinfo -p 127.0.0.1 | awk '$1 == 100021 { printf "%s.%s:%s ", $2, $3, $4 }'
}

is_registered() {
    [[ $(lock_entries) == *'4.tcp:2049 4.udp:2049 '* ]]
}

a_waiter_is_granted_over_udp() {
    start_everything
    gets granted one lock
    gets denied two lock
    start_waiting two
    gets granted one unlock
    expect_grant
    gets denied one lock
}

it_works_over_ipv6() {
    make_client one
    ip address add 2001:db8::1/64 dev one nodad
    on one ip address add 2001:db8::2/64 dev lan nodad
    run_rpcbind server
    run_statd server 1
    LISTEN=:: serve
    ADDRESS=2001:db8::1 gets granted one lock
    wait_until 30 grep -qs 2001:db8::2 -r server.statd/sm
    expect_equal "$(lock_entries)" '4.udp:2049 '
    kill_server main
    LISTEN=:: serve
    wait_until 30 grep -qsx '2001:db8::1 2001:db8::1' one.told
}

only_a_real_reboot_releases_locks() {
    start_everything
    gets granted one lock
    wait_until 30 is_watched one
    start_waiting two
    announce_reboot two "${NETWORK_OF[one]}.2" 9
    wait_until 30 has_logged main '192.0.2.2 keeps its locks'
    expect_equal "$(<waiter.out)" blocked
    end_process statd-one
    announce_reboot one one 5
    expect_grant
}

clients_reclaim_after_a_crash() {
    start_everything
    gets granted one lock
    kill_server main
    end_process rpcbind-server
    serve
    [[ ! -e one.told ]] || fail "the client was told before it could find the server"
    run_rpcbind server
    wait_until 30 grep -qsx '192.0.2.1 192.0.2.1' one.told
    gets grace two lock
    gets granted one reclaim
    wait_until 30 gets denied two lock
    gets granted one unlock
    kill_server main
    serve
    gets granted two lock
}

control() { # COMMAND ARGUMENT...
    "$PENSTOCK" "$1" --state main.state "${@:2}"
}

was_told() { # MACHINE COUNT
    (($(grep -c . "$1.told" 2>/dev/null) + 0 >= $2))
}

# The second restart comes before the client has reclaimed.
clients_reclaim_after_a_restart() {
    local count
    start_everything
    gets granted one lock
    for count in 1 2; do
        control restart
        is_registered
        wait_until 30 was_told one "$count"
        gets grace two lock
    done
    gets granted one reclaim
    wait_until 30 gets denied two lock
}

expect_no_restart() {
    expect_status 1 control restart 2>message
    expect_match "$(<message)" "would lose the locks in the offline export '$EXPORT'"
}

locks_that_could_not_be_reclaimed_prevent_a_restart() {
    start_everything
    gets granted one lock
    control offline "$EXPORT"
    expect_no_restart
    control online "$EXPORT"
    gets denied two lock
    mv "$EXPORT" moved
    expect_no_restart
    expect_failure gets denied two lock # its MOUNT call makes the server notice
    expect_no_restart
    mv moved "$EXPORT"
    gets denied two lock
    control restart
}

doctor_says() { # EXTENDED_REGEX
    printf 'version: 1\nexports: [{path: %s, listen: [0.0.0.0], clients: [{from: 127.0.0.1}]}]\n' \
        "$EXPORT" >doctor.yaml
    expect_match "$("$PENSTOCK" doctor --config doctor.yaml --state main.state 2>&1)" "$1"
}

late_services_are_explained_and_told() {
    make_client one
    serve
    has_logged main 'warning.*rpcbind is not running.*systemctl start rpcbind'
    doctor_says '^warning +rpcbind does not answer.*systemctl start rpcbind'
    run_rpcbind server
    wait_until 30 is_registered
    doctor_says '^warning +statd does not answer.*rpc-statd'
    wait_until 30 has_logged main registered
    gets granted one lock
    wait_until 30 has_logged main 'statd cannot watch 192.0.2.2.*systemctl start rpc-statd'
    run_statd server 1
    wait_until 30 is_watched one
    doctor_says "^ok +rpcbind lists Penstock's"
    end_process rpcbind-server KILL
    run_rpcbind server
    wait_until 30 is_registered
    stop_server main
    expect_equal "$(lock_entries)" ""
}

# The client registers a lockd as the kernel does at a version 3 mount.
displace_the_lock_service() {
    timeout 30 "$BUILD/tests/interop/nlm_client" 127.0.0.1 2049 "$EXPORT" file 3 unlock
    expect_match "$(lock_entries)" '4.udp:4045'
    mount -t tmpfs --mkdir nfs /run/mounted
    umount /run/mounted
}

the_entry_is_taken_back_after_a_mount() {
    run_rpcbind server
    serve
    displace_the_lock_service
    wait_until 30 is_registered
}

an_ordinary_user_is_told_of_the_kernels_lockd() {
    run_rpcbind server
    install -d -o 1000 main.state
    SERVER_WRAPPER="setpriv --reuid 1000 --regid 1000 --clear-groups" serve
    is_registered
    displace_the_lock_service
    wait_until 30 has_logged main 'cannot lock, because rpcbind lists another lock service'
}

check "a waiter is granted its lock over UDP" a_waiter_is_granted_over_udp
check "locks and notification work over IPv6" it_works_over_ipv6
check "only a client's real reboot releases its locks" only_a_real_reboot_releases_locks
check "clients reclaim after a crash, once rpcbind lists the server" clients_reclaim_after_a_crash
check "clients reclaim after penstock restart" clients_reclaim_after_a_restart
check "locks that could not be reclaimed prevent a restart" \
    locks_that_could_not_be_reclaimed_prevent_a_restart
check "a late rpcbind and statd are explained, and told" late_services_are_explained_and_told
check "NLM's entry is taken back after a mount" the_entry_is_taken_back_after_a_mount
check "an ordinary user is told of another lockd" an_ordinary_user_is_told_of_the_kernels_lockd
finish
