#!/usr/bin/env bash
# NFS over loopback TCP beside Ganesha, and beside our own iSCSI on a like file. It needs root.
# BENCH_DIRECTORY holds the files; BENCH_PARTS may name some of "data", "large", "names" and
# "iscsi". Without either, it runs on disk and on tmpfs. We sync each new file before we answer and
# Ganesha does not, so only tmpfs compares like with like in "names".
. "$(dirname "$0")/lib.sh"

if [[ -z ${BENCH_DIRECTORY:-}${BENCH_PARTS:-} ]]; then
    BENCH_DIRECTORY=$BUILD "$0"
    BENCH_DIRECTORY=/dev/shm "$0"
    exit
fi

ninja -C "$BUILD" --quiet bench/nfs_create >&2
peer_root nfs-ganesha nfs-ganesha-vfs rpcbind >/dev/null
enter_private_network "$@"
files=$(mktemp -d -p "${BENCH_DIRECTORY:-$BUILD}")
memory=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$files" "$memory"; clean_up' EXIT
where="on $(findmnt -fno FSTYPE -T "$files"), each server pinned to one core"
declare -A port=([penstock]=2050 [Ganesha]=2049) mount_port=([penstock]=2050 [Ganesha]=20048)

# Each load starts with nothing waiting to be written back.
measure() { # CONTENDER URL PATTERN SIZE DEPTH
    local unit=IOPS field=iops
    [[ $4 == 4k ]] || unit=MiB/s field=mib_per_s
    sync -f "$files"
    record "$3 of $4 at depth $5, $unit" "$1" "$(on_client_core "$PENSTOCK" bench "$2" --rw "$3" \
        --bs "$4" --depth "$5" --seconds "$BENCH_SECONDS" --mpa-crc off --json 2>/dev/null |
        jq ".$field")"
}

data_round() { # CONTENDER=URL...
    local load contender
    for load in "randread 4k 32" "randwrite 4k 32" "read 1m 8" "write 1m 8"; do
        # shellcheck disable=SC2086
        for contender; do measure "${contender%%=*}" "${contender#*=}" $load; done
    done
}

url_of() { # SERVER VERSION
    echo "$1=nfs://127.0.0.1:${port[$1]}$files/$1/image?version=$2"
}

compare_data() {
    local version
    for version in 3 4.1; do
        each_round data_round "$(url_of penstock $version)" "$(url_of Ganesha $version)"
        report "NFSv$version over loopback TCP: a cached file $where" Ganesha
    done
}

LARGE_MIB=512

time_copy() { # MEASUREMENT CONTENDER SOURCE DESTINATION
    local start_us=${EPOCHREALTIME/./}
    on_client_core "$PENSTOCK" copy "$3" "$4" >/dev/null 2>"$SCRATCH/copy.log" ||
        fail "$(<"$SCRATCH/copy.log")"
    record "$1, MiB/s" "$2" $((LARGE_MIB * 1000000 / (${EPOCHREALTIME/./} - start_us)))
}

# A copy ends with a COMMIT. The file is then dropped from the page cache, and read from the disk.
large_round() { # VERSION
    local server url
    for server in penstock Ganesha; do
        url="nfs://127.0.0.1:${port[$server]}$files/$server/large?version=$1"
        sync -f "$files"
        time_copy "writing and committing" $server "$memory/large" "$url"
        dd if="$files/$server/large" iflag=nocache count=0 status=none
        time_copy "reading, not cached" $server "$url" -
        truncate -s 0 "$files/$server/large"
    done
}

compare_large() {
    local version
    head -c ${LARGE_MIB}M /dev/urandom >"$memory/large"
    large_round 3 # The first use of memory and of the disk's blocks is slow in a virtual machine.
    rm "$SCRATCH/figures"
    for version in 3 4.1; do
        each_round large_round $version
        report "NFSv$version over loopback TCP: a new file of $LARGE_MIB MiB $where" Ganesha
    done
}

names_round() {
    local depth server directory
    for depth in 1 16 64; do
        for server in penstock Ganesha; do
            directory=$(mktemp -d -p "$files/$server")
            sync -f "$files"
            record "files created at depth $depth, a second" $server \
                "$(on_client_core "$BUILD/bench/nfs_create" \
                    "nfs://127.0.0.1$directory?nfsport=${port[$server]}&mountport=${mount_port[$server]}" \
                    $depth "$BENCH_SECONDS")"
        done
    done
}

compare_names() {
    each_round names_round
    report "NFSv3 over loopback TCP, with libnfs: empty files $where" Ganesha
}

compare_iscsi() {
    local url="$files/penstock/image?version"
    each_round data_round "iSCSI=$(server_url penstock iscsi)" \
        "NFSv3 on TCP=nfs://127.0.0.1:2050$url=3" \
        "NFSv3 on iWARP=nfs://127.0.0.1$url=3&proto=rdma" \
        "NFSv4.1 on iWARP=nfs://127.0.0.1$url=4.1&proto=rdma"
    report "Our client and server, without checksums: a cached file $where" iSCSI
}

for server in penstock Ganesha; do
    mkdir "$files/$server"
    dd if=/dev/urandom of="$files/$server/image" bs=4k count=64k status=none conv=fsync
done
start_ganesha Ganesha "${port[Ganesha]}" "${mount_port[Ganesha]}" "$files/Ganesha"
# NFS may not write to a file that is served as a disk.
dd if="$files/penstock/image" of="$files/disk" bs=4k status=none conv=fsync
start_server penstock "$files/disk" --export "$files/penstock" --no-root-squash \
    --nfs-port "${port[penstock]}" --threads 1 --mpa-crc off
for part in ${BENCH_PARTS:-data large names iscsi}; do "compare_$part"; done
stop_server penstock # before its files go
