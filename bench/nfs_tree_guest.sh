# shellcheck shell=bash
# The guest's half of nfs_tree_bench.sh. BENCH_VERSIONS may name just "3" or "4.1". Both servers
# export a directory of one ext4 file system, and commit its journal before they answer a change.
. "$ROOT/bench/guest_lib.sh"

DISK=/srv/nfs/disk
JOURNAL=/proc/fs/jbd2/ram0-8/info

timed() { # STEP CONTENDER COMMAND...
    local start_us=${EPOCHREALTIME/./} taken_us
    "${@:3}" >/dev/null
    taken_us=$((${EPOCHREALTIME/./} - start_us))
    total_us=$((total_us + taken_us))
    record "$1, files a second" "$2" $((file_count * 1000000 / taken_us))
}

measure() { # CONTENDER
    local tree=/mnt/$1/tree total_us=0 commits_before commits
    mkdir "$tree"
    read -r commits_before _ <$JOURNAL
    timed unpacking "$1" tar -C "$tree" -xf "$SCRATCH/tree.tar"
    timed listing "$1" ls -lR "$tree"
    timed removing "$1" rm -r "$tree"
    read -r commits _ <$JOURNAL
    record "the whole job, files a second" "$1" $((file_count * 1000000 / total_us))
    record "commits of the journal" "$1" $((commits - commits_before))
}

round() {
    measure penstock
    measure kernel
}

compare() { # VERSION
    local ours=,port=20050 theirs=/disk/kernel
    [[ $1 != 3 ]] || ours+=,mountport=2050,mountproto=tcp theirs=$DISK/kernel
    nfs_mount "$ROCE:$DISK/penstock" "$1" /mnt/penstock "$ours"
    nfs_mount "$ROCE:$theirs" "$1" /mnt/kernel
    each_round round
    report "NFSv$1 on soft-RoCE, emulated: a tree of $file_count files, on ext4 on a RAM disk" kernel
    detach_everything
}

tar -C "$ROOT" -cf "$SCRATCH/tree.tar" src
file_count=$(tar -tf "$SCRATCH/tree.tar" | grep -vc '/$')
use_fabric rxe
start_knfsd
echo 8 >/proc/fs/nfsd/threads # Debian's default
load_brd
mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 /dev/ram0
mount --mkdir /dev/ram0 $DISK
mkdir $DISK/{penstock,kernel}
exportfs -o fsid=1,insecure,rw,sync,no_root_squash "*:$DISK"
serve penstock --export $DISK/penstock --no-root-squash --nfs-port 2050 --nfs-rdma-port 20050
for version in ${BENCH_VERSIONS:-3 4.1}; do compare "$version"; done
