# shellcheck shell=bash
# What disks and exports must do on every file system and device. The interop tests and the lab run
# these same cases. Needs cases.sh and servers.sh, and calls no program that the lab's guest lacks.
#
#   check_file_system NAME DIRECTORY   for a mounted file system that may be filled and emptied
#   check_device NAME DEVICE           for a block device of at least 16 MiB, which is overwritten
#
# The script's after_case must stop the servers, and then call empty_ground.

GROUND_TARGET=iqn.2026-12.com.example:ground
GROUND_PORT=$(free_port)
GROUND_URL=iscsi://127.0.0.1:$GROUND_PORT/$GROUND_TARGET/0
GROUND_NFS_PORT=$((GROUND_PORT + 1))
GROUND=

empty_ground() {
    rm -rf "$SCRATCH"/ground.*
    [[ ! -d $GROUND ]] || find "$GROUND" -mindepth 1 -delete
}

serve_disk() { # PATH [MORE_KEYS]
    cat >"$SCRATCH/ground.yaml" <<YAML
version: 1
disks: [{name: disk, path: $1, ${2:-}}]
targets:
  - name: $GROUND_TARGET
    portals: [{listen: "127.0.0.1:$GROUND_PORT", protocols: [iscsi]}]
    luns: [{lun: 0, disk: disk}]
    initiators: [{name: "*"}]
YAML
    start_server ground --config "$SCRATCH/ground.yaml" --threads 2
}

# Makes a file of 8 MiB of noise, and a copy at $SCRATCH/ground.content.
make_image() { # FILE
    head -c 8M /dev/urandom | tee "$SCRATCH/ground.content" >"$1"
}

ground_control() { # COMMAND ARGUMENT...
    "$PENSTOCK" "$1" --state "$SCRATCH/ground.state" "${@:2}"
}

disk_field() { # NAME
    ground_control status --json | jq -r ".disks[0].$1"
}

disk_is() { # STATE
    [[ $(disk_field state) == "$1" ]]
}

expect_offline_because() { # EXTENDED_REGEX
    wait_until 30 disk_is offline
    expect_match "$(disk_field problem)" "$1"
}

# Logs in with libiscsi, as a host that never flushes, for host_does to use.
log_in() {
    coproc HELD {
        exec "$BUILD/tests/interop/held_session" "127.0.0.1:$GROUND_PORT" "$GROUND_TARGET" "$GROUND_TARGET.host"
    }
    expect_equal "$(read_answer)" good
}

read_answer() {
    local answer
    read -r -t 60 -u "${HELD[0]}" answer
    echo "$answer"
}

# Prints the answer to a command of held_session, after any unit attentions.
host_does() { # COMMAND
    local answer=02/06/
    while [[ $answer == 02/06/* ]]; do
        echo "$1 0" >&"${HELD[1]}"
        answer=$(read_answer)
    done
    echo "$answer"
}

allocated_bytes() { # FILE
    sync "$1"
    echo $(($(stat -c '%b * %B' "$1")))
}

data_survives_a_kill() { # PATH [MORE_KEYS]
    serve_disk "$@"
    LIGHT_LOAD=1 "$BUILD/tests/interop/library_user" "$GROUND_URL" shapes
    make_image /dev/null
    "$PENSTOCK" copy "$SCRATCH/ground.content" "$GROUND_URL"
    local before
    before=$("$PENSTOCK" info "$GROUND_URL")
    kill_server ground
    cmp -n 8M "$SCRATCH/ground.content" "$1"
    serve_disk "$@"
    expect_equal "$("$PENSTOCK" info "$GROUND_URL")" "$before"
    "$PENSTOCK" copy "$GROUND_URL" "$SCRATCH/ground.copy"
    cmp -n 8M "$SCRATCH/ground.content" "$SCRATCH/ground.copy"
}

# The zeros start and end inside a chunk of any thin pool, and pass over whole ones.
zeros_replace_data_exactly() { # PATH [MORE_KEYS]
    serve_disk "$@"
    make_image /dev/null
    "$PENSTOCK" copy "$SCRATCH/ground.content" "$GROUND_URL"
    dd if=/dev/zero of="$SCRATCH/ground.content" bs=4k seek=3 count=1500 conv=notrunc status=none
    "$PENSTOCK" copy "$SCRATCH/ground.content" "$GROUND_URL"
    stop_server ground
    cmp -n 8M "$SCRATCH/ground.content" "$1"
}

a_discard_never_allocates() {
    truncate -s 64M "$GROUND/disk"
    serve_disk "$GROUND/disk"
    log_in
    expect_equal "$(host_does write)" good
    local before answer
    before=$(allocated_bytes "$GROUND/disk")
    answer=$(host_does unmap)
    # A disk that cannot free space may refuse the command.
    expect_match "$answer" '^good$|^02/05/2000$'
    if [[ $("$PENSTOCK" info --json "$GROUND_URL" | jq -r .discard) =~ yes|true ]]; then
        expect_equal "$answer $(allocated_bytes "$GROUND/disk")" "good 0"
    fi
    (($(allocated_bytes "$GROUND/disk") <= before)) || fail "the discard took space"
}

fill_ground() {
    local size
    for size in 1M 4k; do
        expect_failure dd if=/dev/zero of="$GROUND/filler$size" bs=$size conv=fsync status=none
    done
}

a_full_file_system_fails_writes_until_there_is_room() {
    make_image /dev/null
    truncate -s 8M "$GROUND/disk"
    serve_disk "$GROUND/disk"
    fill_ground
    expect_status 1 "$PENSTOCK" copy "$SCRATCH/ground.content" "$GROUND_URL" 2>"$SCRATCH/ground.said"
    expect_match "$(cat "$SCRATCH/ground.said")" 'full|space'
    rm "$GROUND"/filler*
    sync -f "$GROUND"
    wait_until 60 "$PENSTOCK" copy "$SCRATCH/ground.content" "$GROUND_URL"
    cmp "$SCRATCH/ground.content" "$GROUND/disk"
}

sectors_keep_their_size_after_a_copy() {
    make_image "$GROUND/disk"
    serve_disk "$GROUND/disk" "direct: true"
    local before
    before=$("$PENSTOCK" info "$GROUND_URL")
    stop_server ground
    cp "$GROUND/disk" "$GROUND/backup"
    serve_disk "$GROUND/disk" "direct: true"
    expect_equal "$("$PENSTOCK" info "$GROUND_URL")" "$before"
}

a_whole_restore_and_growth_are_served() {
    make_image "$GROUND/disk"
    serve_disk "$GROUND/disk" "size: 8M"
    local naa
    naa=$(disk_field naa)
    stop_server ground
    cp "$SCRATCH/ground.content" "$GROUND/restored"
    truncate -s 16M "$GROUND/restored"
    mv "$GROUND/restored" "$GROUND/disk"
    serve_disk "$GROUND/disk" "size: 8M"
    expect_equal "$(disk_field naa) $(disk_field state) $(disk_field size_bytes)" \
        "$naa online $((16 << 20))"
}

half_a_restore_is_offline_until_accepted() {
    make_image "$GROUND/disk"
    serve_disk "$GROUND/disk" "size: 8M"
    stop_server ground
    truncate -s 4M "$GROUND/disk"
    serve_disk "$GROUND/disk" "size: 8M"
    expect_offline_because 'accept'
    expect_equal "$(stat -c %s "$GROUND/disk")" $((4 << 20))
    ground_control accept disk
    expect_equal "$(disk_field state)" online
}

a_file_cut_while_served_is_no_hole() {
    make_image "$GROUND/disk"
    serve_disk "$GROUND/disk"
    truncate -s 4M "$GROUND/disk"
    expect_status 1 "$PENSTOCK" copy --timeout 2 "$GROUND_URL" "$SCRATCH/ground.copy"
    expect_offline_because 'accept'
}

a_file_that_lost_its_name_takes_no_write() { # COMMAND...
    make_image "$GROUND/disk"
    cp "$SCRATCH/ground.content" "$GROUND/other"
    serve_disk "$GROUND/disk"
    log_in
    expect_equal "$(host_does write)" good
    "$@" "$GROUND/disk"
    expect_match "$(host_does write)" '^02/'
    expect_offline_because .
    # Its last flush has nowhere to go.
    end_process ground
    expect_no_sanitiser_report ground
}

serve_exports() { # ARGUMENT...
    start_server ground --nfs-port "$GROUND_NFS_PORT" --nfs-rdma-port $((GROUND_PORT + 2)) \
        --no-root-squash --threads 2 "$@"
}

nfs_call() { # CALL ARGUMENT...
    "$BUILD/tests/interop/by_handle" "$GROUND_NFS_PORT" "$@"
}

libnfs_works_on_an_export() { # TRUSTS_INODE_NUMBERS
    mkdir "$GROUND/export"
    echo "{version: 1, nfs: {port: $GROUND_NFS_PORT, rdma_port: $((GROUND_PORT + 2))},
        exports: [{path: $GROUND/export, listen: [127.0.0.1], trust_inode_numbers: $1,
            clients: [{from: '*', root_squash: false, secure: false}]}]}" >"$SCRATCH/ground.yaml"
    start_server ground --config "$SCRATCH/ground.yaml" --threads 2
    "$BUILD/tests/interop/libnfs_exercise" \
        "nfs://127.0.0.1$GROUND/export?nfsport=$GROUND_NFS_PORT&mountport=$GROUND_NFS_PORT" \
        "$GROUND/export"
}

a_handle_names_one_file_for_ever() {
    mkdir -p "$GROUND/export/folder"
    echo kept >"$GROUND/export/kept"
    echo removed >"$GROUND/export/removed"
    serve_exports --export "$GROUND/export"
    local top kept removed
    top=$(nfs_call mount "$GROUND/export")
    kept=$(nfs_call lookup "$top" kept)
    removed=$(nfs_call lookup "$top" removed)
    stop_server ground
    mv "$GROUND/export/kept" "$GROUND/export/folder/moved"
    rm "$GROUND/export/removed"
    # Most file systems give this file the inode that has just been freed.
    echo newer >"$GROUND/export/removed"
    serve_exports --export "$GROUND/export"
    expect_equal "$(nfs_call read "$kept")" kept
    expect_failure nfs_call write "$removed" wrong
    expect_equal "$(cat "$GROUND/export/removed")" newer
}

a_served_file_is_safe_from_nfs_clients() {
    mkdir "$GROUND/export"
    make_image "$GROUND/export/disk"
    serve_exports "$GROUND/export/disk" --port "$GROUND_PORT" --export "$GROUND/export"
    local top file
    top=$(nfs_call mount "$GROUND/export")
    file=$(nfs_call lookup "$top" disk)
    expect_failure nfs_call truncate "$file" 0
    expect_failure nfs_call write "$file" wrong
    expect_failure nfs_call remove "$top" disk
    cmp "$SCRATCH/ground.content" "$GROUND/export/disk"
}

check_file_system() { # NAME DIRECTORY
    GROUND=$2
    local new_file=("$GROUND/disk" "size: 16M, create: true")
    check "$1: a disk's data survives a kill" data_survives_a_kill "${new_file[@]}"
    check "$1: zeros replace data exactly" zeros_replace_data_exactly "${new_file[@]}"
    check "$1: a discard never allocates" a_discard_never_allocates
    check "$1: when full, writes fail until there is room" \
        a_full_file_system_fails_writes_until_there_is_room
    check "$1: sectors keep their size after a copy" sectors_keep_their_size_after_a_copy
    check "$1: a whole restore and growth are served" a_whole_restore_and_growth_are_served
    check "$1: half a restore is offline until accepted" half_a_restore_is_offline_until_accepted
    check "$1: a file cut while served is no hole" a_file_cut_while_served_is_no_hole
    check "$1: a deleted file takes no write" a_file_that_lost_its_name_takes_no_write rm
    check "$1: a file that was renamed over takes no write" \
        a_file_that_lost_its_name_takes_no_write mv "$GROUND/other"
    check "$1: libnfs works on an export" libnfs_works_on_an_export \
        "$([[ $1 == bindfs ]] && echo true || echo false)"
    check "$1: a handle names one file for ever" a_handle_names_one_file_for_ever
    check "$1: a served file is safe from NFS clients" a_served_file_is_safe_from_nfs_clients
    GROUND=
}

hosts_see_the_devices_sectors() { # DEVICE
    serve_disk "$1"
    expect_equal "$(disk_field block_bytes) $(disk_field size_bytes)" \
        "$(blockdev --getss "$1") $(blockdev --getsize64 "$1")"
}

check_device() { # NAME DEVICE
    check "$1: hosts see the device's sectors" hosts_see_the_devices_sectors "$2"
    check "$1: the device's data survives a kill" data_survives_a_kill "$2"
    check "$1: zeros replace the device's data exactly" zeros_replace_data_exactly "$2"
}
