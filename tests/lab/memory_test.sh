#!/usr/bin/env bash
# What the server pins for Linux's initiators, and a thousand connections in a small cgroup.
# timeout: 1500
# routine: pins|(iscsi|iser): a thousand
. "$ROOT/tests/lab/lib.sh"

PENSTOCK=$ROOT/build/penstock
TARGET=iqn.2026-12.test:a
SUBSYSTEM=nqn.2026-12.test:a
GUID=0002c90300a1b2c3
CGROUP=/sys/fs/cgroup/penstock

serve_file() { # SIZE
    mkdir "$SCRATCH/share"
    # These pages are the shell's, so that they do not count against the server's cgroup.
    fallocate -l "$1" "$SCRATCH/disk"
    fallocate -l 32M "$SCRATCH/share/file"
    serve main "$SCRATCH/disk" --name "$TARGET" --srp-port 5555 --srp-guid "$GUID" \
        --nvme-port 4420 --nqn "$SUBSYSTEM" --export "$SCRATCH/share" --no-root-squash \
        --insecure --threads 2
}

pinned_kib() {
    awk '$1 == "VmPin:" { print $2 }' "/proc/$(process_id main)/status"
}

pins_at_most() { # KIB
    (($(pinned_kib) <= $1))
}

# pins_little_when_idle CONNECTIONS FILE: for the host that has just connected.
pins_little_when_idle() {
    local idle_kib busy_kib start
    wait_until 30 pins_at_most $(($1 * 2048))
    run_fio --name=load --filename="$2" --direct=1 --ioengine=libaio --iodepth=16 --rw=write \
        --bs=1m --size=32m --verify=crc32c
    busy_kib=$(pinned_kib) start=$SECONDS
    wait_until 30 pins_at_most $(($1 * 2048))
    sleep 2
    idle_kib=$(pinned_kib)
    echo "VmPin for $1: $busy_kib kB when busy, and $idle_kib kB after $((SECONDS - start)) s idle" |
        tee -a "$SHARED/figures"
    ((idle_kib > 0 && busy_kib >= idle_kib + 2048))
}

iser_pins_little() {
    use_fabric rxe
    serve_file 32M
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    pins_little_when_idle 1 "$(find_disk 0)"
    stop_after_clean_run main 1
}

srp_pins_little() {
    use_fabric rxe
    serve_file 32M
    srp_login "$RDMA_DEVICE" "$ADDRESS:5555" "$GUID" ,ch_count=8,max_sect=2048
    pins_little_when_idle 2 "$(find_disk 0)"
    expect_equal "$(cat /sys/class/scsi_host/host*/ch_count)" 2
    stop_after_clean_run main 2
}

no_queue_costs_more_than_iser() {
    control status --json | jq -c '[.connections[] | {protocol, memory_bytes}]' >"$SCRATCH/costs"
    jq -e '(.[] | select(.protocol == "iser").memory_bytes) as $iser |
        length == 4 and all(.memory_bytes <= $iser)' "$SCRATCH/costs" >/dev/null
}

# The controller has an admin queue, and an I/O queue for each of the guest's two processors.
nvme_pins_little() {
    use_fabric rxe
    serve_file 32M
    iscsi_login iser "$ADDRESS:3260" "$TARGET"
    find_disk 0
    nvme_connect rdma "$ADDRESS:4420" "$SUBSYSTEM"
    pins_little_when_idle 4 "$(find_namespace 1)"
    wait_until 30 no_queue_costs_more_than_iser || fail "$(<"$SCRATCH/costs")"
    echo "Idle connections: $(<"$SCRATCH/costs")" | tee -a "$SHARED/figures"
}

nfs_pins_little() {
    use_fabric rxe
    serve_file 32M
    nfs_mount "$ADDRESS:$SCRATCH/share" 4.1 /mnt/share
    pins_little_when_idle 1 /mnt/share/file
}

in_cgroup() { # COMMAND...
    echo "$BASHPID" >"$CGROUP/cgroup.procs"
    exec prlimit --nofile=8192 "$@"
}

tear_down() {
    [[ ! -d $CGROUP ]] || { stop_all_servers && rmdir "$CGROUP"; }
}

# The hosts are outside the guest, where they are fast enough to keep the server's sockets full.
thousand_fit_a_cgroup() { # URL
    local report
    use_fabric siw-inside
    mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup2 /sys/fs/cgroup
    echo +memory >/sys/fs/cgroup/cgroup.subtree_control
    mkdir "$CGROUP"
    echo 512M >"$CGROUP/memory.max"
    SERVER_WRAPPER=in_cgroup serve_file 512M
    report=$(host "$BUILD/tests/interop/crowd" press "$1" builtin 1000 256 2 1) ||
        fail "$(server_log main | grep -m 5 -E 'refused a|closed')"
    expect_match "$report" '^1000 connections'
    echo "${1%%:*}: $(xargs <<<"$report"); the cgroup held at most" \
        "$(($(<"$CGROUP/memory.peak") >> 20)) MiB; $("$PENSTOCK" status --state "$SCRATCH/main.state" | grep ^memory)" |
        tee -a "$SHARED/figures"
    expect_match "$(<"$CGROUP/memory.events")" $'^low 0\nhigh 0\nmax 0\noom 0\noom_kill 0'
}

check "iSER pins little when idle, and more under load" iser_pins_little
check "SRP pins little when idle, on no more channels than threads" srp_pins_little
check "NVMe pins little when idle, and no queue costs more than an iSER connection" nvme_pins_little
check "NFS pins little when idle, and more under load" nfs_pins_little
fits="a thousand busy connections fit a cgroup of 512 MiB"
check "iscsi: $fits" thousand_fit_a_cgroup "iscsi://$GUEST/$TARGET/0"
check "iser: $fits" thousand_fit_a_cgroup "iser://$GUEST/$TARGET/0"
check "srp: $fits" thousand_fit_a_cgroup "srp://$GUEST:5555/$GUID/0"
for transport in tcp rdma; do
    check "nfs on $transport: $fits" thousand_fit_a_cgroup "nfs://$GUEST$SCRATCH/share/file?proto=$transport"
done
sed 's/^/# /' "$SHARED/figures" 2>/dev/null
finish
