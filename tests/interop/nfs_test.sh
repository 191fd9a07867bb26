#!/usr/bin/env bash
# The NFS server against libnfs and rpcbind, and our client against it and against Ganesha.
# threaded
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "NFS with libnfs, rpcbind and Ganesha" "they need root, for a private network"
    finish
fi
PEERS=$(peer_root nfs-ganesha nfs-ganesha-vfs rpcbind) || exit
enter_private_network "$@"
cd "$SCRATCH" || exit
chmod 755 .

EXPORT=$SCRATCH/export
URL=nfs://127.0.0.1$EXPORT
head -c $((3 * 1024 * 1024 + 1)) /dev/urandom >original

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers || return
    ! mountpoint -q "$EXPORT" || umount "$EXPORT"
    rm -rf "$EXPORT" main.state ./*.log /run/rpcbind.sock
}

serve() { # [ARGUMENT...]
    mkdir -p "$EXPORT"
    start_server main --export "$EXPORT" --no-root-squash --threads 2 "$@"
}

registered() {
    LD_LIBRARY_PATH=$PEERS/usr/lib/x86_64-linux-gnu "$PEERS/usr/sbin/rpcinfo" -p 127.0.0.1 |
        awk '$1 ~ /10000[35]/ { printf "%s.%s:%s ", $1, $2, $4 }'
}

libnfs_finds_and_uses_the_export() {
    start_rpcbind "$PEERS"
    serve --nfs-port 2050
    expect_equal "$(registered)" "100003.3:2050 100003.4:2050 100005.3:2050 "
    "$BUILD/tests/interop/libnfs_exercise" "$URL" "$EXPORT"
    expect_equal "$(nfs-ls -D nfs://127.0.0.1)" "$URL"
    nfs-cp original "$URL/copy"
    nfs-cat "$URL/copy" | cmp - original
    stop_server main
    expect_equal "$(registered)" ""
}

rpcbind_keeps_the_first_server() {
    start_rpcbind "$PEERS"
    serve
    start_server second --export "$EXPORT" --nfs-port 2051 --nfs-rdma-port 20051
    expect_match "$(server_log second)" 'already lists another server.*mountport=2051'
    stop_server second
    expect_equal "$(registered)" "100003.3:2049 100003.4:2049 100005.3:2049 "
    kill_server main
    serve
    expect_match "$(server_log main)" 'registered'
}

a_silent_rpcbind_is_given_up() {
    start_rpcbind "$PEERS"
    wait_until 30 registered
    kill -s STOP "$(process_id rpcbind)"
    serve
    expect_match "$(server_log main)" 'rpcbind does not answer'
}

round_trip() { # PROTO VERSION
    local name=a/b/file$2 query="?proto=$1&version=$2"
    mkdir -p "$EXPORT/a/b"
    "$PENSTOCK" copy original "$URL/$name$query"
    cmp original "$EXPORT/$name"
    "$PENSTOCK" copy "$URL/$name$query" - | cmp - original
    "$PENSTOCK" bench "$URL/$name$query" --rw randwrite --bs 5632 --depth 80 --seconds 0.2 --verify
}

client_uses_our_server() { # PROTO VERSION
    serve
    round_trip "$@"
    expect_match "$("$PENSTOCK" bench --rw write --seconds 0.01 "$URL/new?proto=$1&version=$2&create=1M")" \
        "NFSv$2 over ${1^^}"
    expect_equal "$(stat -c %s "$EXPORT/new")" $((1 << 20))
}

client_uses_ganesha() {
    mkdir "$EXPORT"
    start_ganesha ganesha 2049 20048 "$EXPORT"
    round_trip tcp 3
    round_trip tcp 4.1
}

expect_complaint() { # REGEX ARGUMENT...
    expect_status 1 "$PENSTOCK" "${@:2}" 2>complaint
    expect_match "$(cat complaint)" "$1"
}

mistakes_are_explained() { # VERSION
    local query="?version=$1"
    serve
    ln -s file "$EXPORT/link"
    expect_complaint 'No such file' info "$URL/missing$query"
    expect_complaint 'is a directory' copy "$URL$query" -
    expect_complaint 'symbolic link' info "$URL/link$query"
    expect_complaint 'No such file|permission denied' info "nfs://127.0.0.1/etc/passwd$query"
    expect_complaint 'Connection refused' info "nfs://127.0.0.1:2050$EXPORT/file$query"
}

a_full_disk_is_an_error() { # PROTO VERSION
    mount -t tmpfs -o size=1M --mkdir small "$EXPORT"
    serve
    expect_complaint 'disk is full' copy original "$URL/file?proto=$1&version=$2"
}

secure_exports_need_a_privileged_port() {
    mkdir "$EXPORT"
    cp original "$EXPORT"
    echo "{version: 1, exports: [{path: $EXPORT, clients: [{from: 127.0.0.1, read_only: true}]}]}" \
        >config.yaml
    start_server main --config config.yaml
    "$PENSTOCK" copy "$URL/original" - | cmp - original
    expect_complaint 'read-only' copy original "$URL/new"
    expect_status 1 setpriv --bounding-set -net_bind_service "$PENSTOCK" info "$URL/original"
}

has_grown() {
    [[ -s $EXPORT/file ]] && (($(stat -c %b "$EXPORT/file") > 0))
}

writes_ride_through_a_crash() { # PROTO VERSION
    serve
    start_process load "$PENSTOCK" bench "$URL/file?proto=$1&version=$2&create=4M" \
        --rw randwrite --bs 64k --seconds 2 --verify --timeout 120
    wait_until 60 has_grown
    kill -s STOP "$(process_id load)"
    kill_server main
    serve
    kill -s CONT "$(process_id load)"
    wait_until 60 process_ended load
    expect_equal "$(end_process load)" 0
    expect_match "$(server_log load)" reconnected
}

nbdkit_serves_a_file() {
    serve
    truncate -r original "$EXPORT/image"
    start_process nbdkit env LD_PRELOAD="$(ldd "$PENSTOCK" | awk '/lib[at]san/ { print $3 }')" \
        nbdkit --foreground --unix socket --pidfile ready "$BUILD/nbdkit-penstock-plugin.so" \
        "url=$URL/image?proto=rdma"
    wait_until 60 test -s ready
    nbdcopy --flush original 'nbd+unix://?socket=socket'
    cmp original "$EXPORT/image"
}

check "libnfs finds the export through rpcbind, and works on it" libnfs_finds_and_uses_the_export
check "a silent rpcbind is given up" a_silent_rpcbind_is_given_up
check "rpcbind keeps the first server, and takes it back after a crash" \
    rpcbind_keeps_the_first_server
for version in 3 4.1; do
    for proto in tcp rdma; do
        check "$version on $proto: our client uses our server" client_uses_our_server $proto $version
    done
    check "$version: mistakes are explained" mistakes_are_explained $version
done
check "3 on rdma: a full disk is an error" a_full_disk_is_an_error rdma 3
check "4.1 on tcp: a full disk is an error" a_full_disk_is_an_error tcp 4.1
check "3 on tcp: writes ride through a crash" writes_ride_through_a_crash tcp 3
check "4.1 on rdma: writes ride through a crash" writes_ride_through_a_crash rdma 4.1
check "a secure export needs a privileged port" secure_exports_need_a_privileged_port
check "nbdkit serves a file" nbdkit_serves_a_file
check "our client uses Ganesha" client_uses_ganesha
finish
