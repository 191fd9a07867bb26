# shellcheck shell=bash
# The guest's half of database_bench.sh. BENCH_PROTOCOLS may name just "iser" or "tcp", and
# BENCH_STORES just "file" or "device".
#
# Both servers have a write cache, and are durable at each flush and FUA write. Their files lie side
# by side on one XFS, and are cached. Their devices are loop devices on two more files there,
# because LIO would tell hosts that a RAM device needs no flushes.
. "$ROOT/bench/guest_lib.sh"

NAME=iqn.2026-12.test:penstock
COMMITS=$((100 * BENCH_SECONDS))
declare -A disks paths

# SQLite times itself, because starting a program is slow here.
write_script() { # JOURNAL_MODE
    local row now="(julianday('now') * 86400)"
    echo "PRAGMA journal_mode = $1; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
    echo "CREATE TABLE accounts (id INTEGER PRIMARY KEY, note BLOB);"
    echo "CREATE TEMP TABLE started AS SELECT $now AS seconds;"
    for ((row = 0; row < COMMITS; row++)); do
        echo "INSERT INTO accounts VALUES ($((row * 7919 % 100003)), randomblob(200));"
    done
    echo "SELECT count(*) / ($now - (SELECT seconds FROM started)) FROM accounts;"
} >"$SCRATCH/$1.sql"

# The field counts the flushes that a disk has completed.
flush_count() { # DISK
    local fields
    read -ra fields <"/sys/block/${1##*/}/stat"
    echo "${fields[15]}"
}

measure() { # LABEL JOURNAL_MODE CONTENDER
    local output flushes
    rm -f "/mnt/$3"/db*
    sync -f "/mnt/$3"
    flushes=$(flush_count "${disks[$3]}")
    output=$(sqlite3 -bail "/mnt/$3/db" <"$SCRATCH/$2.sql")
    (($(flush_count "${disks[$3]}") - flushes >= COMMITS)) || fail "$3 got too few flushes"
    record "$1, commits a second" "$3" "${output##*$'\n'}"
}

# The two take turns to go first.
round() {
    local contender
    order=("${order[1]}" "${order[0]}")
    for contender in "${order[@]}"; do measure "With a rollback journal" DELETE "$contender"; done
    for contender in "${order[@]}"; do measure "With a write-ahead log" WAL "$contender"; done
}

add_lio_store() { # FOLDER CONTROL
    mkdir -p "$LIO/core/$1"
    echo "$2" >"$LIO/core/$1/control"
    echo 1 >"$LIO/core/$1/enable"
}

make_stores() {
    modprobe -a target_core_file target_core_iblock xfs loop
    modprobe brd rd_nr=5 rd_size=524288
    mkfs.xfs -q /dev/ram4
    mount --mkdir /dev/ram4 /srv/store
    truncate -s 128M /srv/store/{penstock,LIO}.{file,device}
    paths=([file]=/srv/store/penstock.file [device]=$(losetup -f --show /srv/store/penstock.device))
    add_lio_store fileio_1/file \
        "fd_dev_name=/srv/store/LIO.file,fd_dev_size=$((128 << 20)),fd_buffered_io=1"
    add_lio_store iblock_1/device "udev_path=$(losetup -f --show /srv/store/LIO.device)"
}

start_lio_on() { # file|device
    local lun=$LIO/iscsi/$LIO_NAME/tpgt_1/lun/lun_0
    start_lio_iscsi 3261
    rm "$lun/disk"
    ln -s "$LIO"/core/*_1/"$1" "$lun/disk"
}

compare() { # iser|tcp file|device
    local contender order=(LIO penstock)
    serve penstock "${paths[$2]}" --name $NAME --port 3263
    iscsi_login "$1" "$ROCE:3263" $NAME
    start_lio_on "$2"
    iscsi_login "$1" "$ROCE:3261" "$LIO_NAME"
    disks=([penstock]=$(find_disk 0 1) [LIO]=$(find_disk 0 2))
    for contender in "${order[@]}"; do
        expect_equal "$(<"/sys/block/${disks[$contender]##*/}/queue/write_cache")" "write back"
        mkfs.ext4 -qF -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 \
            "${disks[$contender]}" 64M >/dev/null
        mount --mkdir "${disks[$contender]}" "/mnt/$contender"
    done
    each_round round
    BENCH_SECONDS="about $BENCH_SECONDS" \
        report "SQLite on ext4 on a LUN in a $2, over $1, emulated: nothing pinned" LIO
    detach_everything
    stop_peer_targets
    stop_server penstock
}

use_fabric rxe
make_stores
write_script DELETE
write_script WAL
for store in ${BENCH_STORES:-file device}; do
    for protocol in ${BENCH_PROTOCOLS:-iser tcp}; do compare "$protocol" "$store"; done
done
