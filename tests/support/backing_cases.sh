# shellcheck shell=bash
# What disks and exports must do on every file system and device. The interop tests and the lab run
# these same cases. Needs cases.sh and servers.sh, and calls no program that the lab's guest lacks.
#
#   check_file_system NAME DIRECTORY   for a mounted file system that may be filled and emptied
#   check_device NAME DEVICE           for a block device of at least 16 MiB, which is overwritten
#
# The script's after_case must stop the servers, and then call empty_backing.

BACKING_TARGET=iqn.2026-12.com.example:backing
BACKING_PORT=$(free_port)
BACKING_URL=iscsi://127.0.0.1:$BACKING_PORT/$BACKING_TARGET/0
BACKING_NFS_PORT=$((BACKING_PORT + 1))
BACKING=

empty_backing() {
    rm -rf "$SCRATCH"/backing.*
    [[ ! -d $BACKING ]] || find "$BACKING" -mindepth 1 -delete
}

serve_disk() { # PATH [MORE_KEYS]
    cat >"$SCRATCH/backing.yaml" <<YAML
version: 1
disks: [{name: disk, path: $1, ${2:-}}]
targets:
  - name: $BACKING_TARGET
    portals: [{listen: "127.0.0.1:$BACKING_PORT", protocols: [iscsi]}]
    luns: [{lun: 0, disk: disk}]
    initiators: [{name: "*"}]
YAML
    start_server backing --config "$SCRATCH/backing.yaml" --threads 2
}

# Makes a file of 8 MiB of noise, and a copy at $SCRATCH/backing.content.
make_image() { # FILE
    head -c 8M /dev/urandom | tee "$SCRATCH/backing.content" >"$1"
}

backing_control() { # COMMAND ARGUMENT...
    "$PENSTOCK" "$1" --state "$SCRATCH/backing.state" "${@:2}"
}

disk_field() { # NAME
    backing_control status --json | jq -r ".disks[0].$1"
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
        exec "$BUILD/tests/interop/held_session" "127.0.0.1:$BACKING_PORT" "$BACKING_TARGET" "$BACKING_TARGET.host"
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
    LIGHT_LOAD=1 "$BUILD/tests/interop/library_user" "$BACKING_URL" shapes
    make_image /dev/null
    "$PENSTOCK" copy "$SCRATCH/backing.content" "$BACKING_URL"
    local before
    before=$("$PENSTOCK" info "$BACKING_URL")
    kill_server backing
    cmp -n 8M "$SCRATCH/backing.content" "$1"
    serve_disk "$@"
    expect_equal "$("$PENSTOCK" info "$BACKING_URL")" "$before"
    "$PENSTOCK" copy "$BACKING_URL" "$SCRATCH/backing.copy"
    cmp -n 8M "$SCRATCH/backing.content" "$SCRATCH/backing.copy"
}

# The zeros start and end inside a chunk of any thin pool, and pass over whole ones.
zeros_replace_data_exactly() { # PATH [MORE_KEYS]
    serve_disk "$@"
    make_image /dev/null
    "$PENSTOCK" copy "$SCRATCH/backing.content" "$BACKING_URL"
    dd if=/dev/zero of="$SCRATCH/backing.content" bs=4k seek=3 count=1500 conv=notrunc status=none
    "$PENSTOCK" copy "$SCRATCH/backing.content" "$BACKING_URL"
    stop_server backing
    cmp -n 8M "$SCRATCH/backing.content" "$1"
}

a_discard_never_allocates() {
    truncate -s 64M "$BACKING/disk"
    serve_disk "$BACKING/disk"
    log_in
    expect_equal "$(host_does write)" good
    local before answer
    before=$(allocated_bytes "$BACKING/disk")
    answer=$(host_does unmap)
    # A disk that cannot free space may refuse the command.
    expect_match "$answer" '^good$|^02/05/2000$'
    if [[ $("$PENSTOCK" info --json "$BACKING_URL" | jq -r .discard) =~ yes|true ]]; then
        expect_equal "$answer $(allocated_bytes "$BACKING/disk")" "good 0"
    fi
    (($(allocated_bytes "$BACKING/disk") <= before)) || fail "the discard took space"
}

fill_backing() {
    local size
    for size in 1M 4k; do
        expect_failure dd if=/dev/zero of="$BACKING/filler$size" bs=$size conv=fsync status=none
    done
}

a_full_file_system_fails_writes_until_there_is_room() {
    make_image /dev/null
    truncate -s 8M "$BACKING/disk"
    serve_disk "$BACKING/disk"
    fill_backing
    expect_status 1 "$PENSTOCK" copy "$SCRATCH/backing.content" "$BACKING_URL" 2>"$SCRATCH/backing.said"
    expect_match "$(cat "$SCRATCH/backing.said")" 'full|space'
    rm "$BACKING"/filler*
    sync -f "$BACKING"
    wait_until 60 "$PENSTOCK" copy "$SCRATCH/backing.content" "$BACKING_URL"
    cmp "$SCRATCH/backing.content" "$BACKING/disk"
}

sectors_keep_their_size_after_a_copy() {
    make_image "$BACKING/disk"
    serve_disk "$BACKING/disk" "direct: true"
    local before
    before=$("$PENSTOCK" info "$BACKING_URL")
    stop_server backing
    cp "$BACKING/disk" "$BACKING/backup"
    serve_disk "$BACKING/disk" "direct: true"
    expect_equal "$("$PENSTOCK" info "$BACKING_URL")" "$before"
}

a_whole_restore_and_growth_are_served() {
    make_image "$BACKING/disk"
    serve_disk "$BACKING/disk" "size: 8M"
    local naa
    naa=$(disk_field naa)
    stop_server backing
    cp "$SCRATCH/backing.content" "$BACKING/restored"
    truncate -s 16M "$BACKING/restored"
    mv "$BACKING/restored" "$BACKING/disk"
    serve_disk "$BACKING/disk" "size: 8M"
    expect_equal "$(disk_field naa) $(disk_field state) $(disk_field size_bytes)" \
        "$naa online $((16 << 20))"
}

half_a_restore_is_offline_until_accepted() {
    make_image "$BACKING/disk"
    serve_disk "$BACKING/disk" "size: 8M"
    stop_server backing
    truncate -s 4M "$BACKING/disk"
    serve_disk "$BACKING/disk" "size: 8M"
    expect_offline_because 'accept'
    expect_equal "$(stat -c %s "$BACKING/disk")" $((4 << 20))
    backing_control accept disk
    expect_equal "$(disk_field state)" online
}

a_file_cut_while_served_is_no_hole() {
    make_image "$BACKING/disk"
    serve_disk "$BACKING/disk"
    truncate -s 4M "$BACKING/disk"
    expect_status 1 "$PENSTOCK" copy --timeout 2 "$BACKING_URL" "$SCRATCH/backing.copy"
    expect_offline_because 'accept'
}

a_file_that_lost_its_name_takes_no_write() { # COMMAND...
    make_image "$BACKING/disk"
    cp "$SCRATCH/backing.content" "$BACKING/other"
    serve_disk "$BACKING/disk"
    log_in
    expect_equal "$(host_does write)" good
    "$@" "$BACKING/disk"
    expect_match "$(host_does write)" '^02/'
    expect_offline_because .
    # Its last flush has nowhere to go.
    end_process backing
    expect_no_sanitiser_report backing
}

serve_exports() { # ARGUMENT...
    start_server backing --nfs-port "$BACKING_NFS_PORT" --nfs-rdma-port $((BACKING_PORT + 2)) \
        --no-root-squash --threads 2 "$@"
}

nfs_call() { # CALL ARGUMENT...
    "$BUILD/tests/interop/by_handle" "$BACKING_NFS_PORT" "$@"
}

libnfs_works_on_an_export() { # TRUSTS_INODE_NUMBERS
    mkdir "$BACKING/export"
    echo "{version: 1, nfs: {port: $BACKING_NFS_PORT, rdma_port: $((BACKING_PORT + 2))},
        exports: [{path: $BACKING/export, listen: [127.0.0.1], trust_inode_numbers: $1,
            clients: [{from: '*', root_squash: false, secure: false}]}]}" >"$SCRATCH/backing.yaml"
    start_server backing --config "$SCRATCH/backing.yaml" --threads 2
    "$BUILD/tests/interop/libnfs_exercise" \
        "nfs://127.0.0.1$BACKING/export?nfsport=$BACKING_NFS_PORT&mountport=$BACKING_NFS_PORT" \
        "$BACKING/export"
}

a_handle_names_one_file_for_ever() {
    mkdir -p "$BACKING/export/folder"
    echo kept >"$BACKING/export/kept"
    echo removed >"$BACKING/export/removed"
    serve_exports --export "$BACKING/export"
    local top kept removed
    top=$(nfs_call mount "$BACKING/export")
    kept=$(nfs_call lookup "$top" kept)
    removed=$(nfs_call lookup "$top" removed)
    stop_server backing
    mv "$BACKING/export/kept" "$BACKING/export/folder/moved"
    rm "$BACKING/export/removed"
    # Most file systems give this file the inode that has just been freed.
    echo newer >"$BACKING/export/removed"
    serve_exports --export "$BACKING/export"
    expect_equal "$(nfs_call read "$kept")" kept
    expect_failure nfs_call write "$removed" wrong
    expect_equal "$(cat "$BACKING/export/removed")" newer
}

a_served_file_is_safe_from_nfs_clients() {
    mkdir "$BACKING/export"
    make_image "$BACKING/export/disk"
    serve_exports "$BACKING/export/disk" --port "$BACKING_PORT" --export "$BACKING/export"
    local top file
    top=$(nfs_call mount "$BACKING/export")
    file=$(nfs_call lookup "$top" disk)
    expect_failure nfs_call truncate "$file" 0
    expect_failure nfs_call write "$file" wrong
    expect_failure nfs_call remove "$top" disk
    cmp "$SCRATCH/backing.content" "$BACKING/export/disk"
}

check_file_system() { # NAME DIRECTORY
    BACKING=$2
    local new_file=("$BACKING/disk" "size: 16M, create: true")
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
        a_file_that_lost_its_name_takes_no_write mv "$BACKING/other"
    check "$1: libnfs works on an export" libnfs_works_on_an_export \
        "$([[ $1 == bindfs ]] && echo true || echo false)"
    check "$1: a handle names one file for ever" a_handle_names_one_file_for_ever
    check "$1: a served file is safe from NFS clients" a_served_file_is_safe_from_nfs_clients
    BACKING=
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
