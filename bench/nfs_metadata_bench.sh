#!/usr/bin/env bash
# GETATTR, ACCESS and LOOKUP over loopback TCP beside Ganesha, on 1,000 files that lie five
# directories down. It needs root. BENCH_VERSIONS may name just "3" or "4.1", BENCH_CALLS some of
# "getattr", "access", "lookup" and "mixed", and BENCH_DEPTHS other depths than 32.
. "$(dirname "$0")/lib.sh"

ninja -C "$BUILD" --quiet bench/nfs_metadata >&2
peer_root nfs-ganesha nfs-ganesha-vfs rpcbind >/dev/null
enter_private_network "$@"
# Any user can reach this directory, and it is on a disk.
top=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$top"; clean_up' EXIT
chmod 1777 "$top"
cp "$PENSTOCK" "$top/penstock"
PENSTOCK=$top/penstock
declare -A ports=([root]="2050 2050" [nobody]="2051 2051" [Ganesha]="2049 20048")

round() { # VERSION
    local call depth server contender
    for depth in ${BENCH_DEPTHS:-32}; do
        for call in ${BENCH_CALLS:-getattr access lookup mixed}; do
            for server in root nobody Ganesha; do
                contender="penstock as $server"
                [[ $server != Ganesha ]] || contender=Ganesha
                # shellcheck disable=SC2086
                record "$call at depth $depth, calls a second" "$contender" \
                    "$(on_client_core "$BUILD/bench/nfs_metadata" "$1" ${ports[$server]} \
                        "$top/export" "$call" "$depth" "$BENCH_SECONDS")"
            done
        done
    done
}

serve_as() { # USER
    SERVER_WRAPPER+=" setpriv --reuid=$1 --regid=$(id -g "$1") --clear-groups" \
        start_server "$1" --export "$top/export" --state "$top/state-$1" --allow 127.0.0.0/8 \
        --insecure --nfs-port "${ports[$1]% *}" --nfs-rdma-port "$(free_port)" --threads 1
}

umask 022
mkdir -p "$top"/export/a/b/c/d/{0..9}
touch "$top"/export/a/b/c/d/{0..9}/{0..99}
start_ganesha Ganesha 2049 20048 "$top/export"
serve_as root
serve_as nobody
for version in ${BENCH_VERSIONS:-3 4.1}; do
    each_round round "$version"
    report "NFSv$version over loopback TCP: metadata on $(findmnt -fno FSTYPE -T "$top"), each server pinned to one core" Ganesha
done
stop_server root # before its files go
stop_server nobody
