#!/usr/bin/env bash
# A disk is the medium that hosts last saw, or it is offline; and a store's trouble stays its own.
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if unshare --net --mount true 2>/dev/null; then
    cd "$OLDPWD" && enter_private_network "$@"
    cd "$SCRATCH" || exit
fi

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && remove_file_system "$SCRATCH/fs" && rm -rf ./*.state ./*.img fail
}

serve_image() { # [MORE_KEYS [PATH [ARGUMENT...]]]
    write_config "{name: a, path: ${2:-a.img}, ${1:-}}, {name: b, path: b.img, size: 1M, create: true}" \
        '{lun: 0, disk: a}, {lun: 1, disk: b}'
    start_server main --config "$CONFIG" "${@:3}"
}

expect_offline() { # REGEX
    expect_match "$(status_of '.disks[0] | "\(.state): \(.problem)"')" "^offline: .*$1.*'penstock accept a'"
    expect_failure size_of "$LUN/0"
}

a_lost_server_file_costs_no_identity() {
    truncate -s 1M a.img
    serve_image
    hold first "$HOST1"
    expect_answers first 'reserve 0' good
    stop_server main
    rm main.state/server.json
    serve_image
    hold second "$HOST2"
    expect_answers second 'write 0' 18/00/0000
    stop_server main
    rm main.state/server*.json
    expect_refusal 1 'server.json is missing, though disks have been served' \
        serve --config "$CONFIG" --state main.state
}

a_move_to_another_place_just_works() {
    truncate -s 1M a.img
    serve_image
    local serial
    serial=$(serial_of "$LUN/0")
    stop_server main
    cp -r main.state moved.state
    cp a.img moved.img
    serve_image '' moved.img --state moved.state
    expect_equal "$(serial_of "$LUN/0")" "$serial"
}

growth_is_recorded() {
    truncate -s 1M a.img
    serve_image
    truncate -s 2M a.img
    wait_until 30 has_size "$LUN/0" $((2 << 20))
    kill_server main
    truncate -s 1M a.img
    serve_image
    expect_offline 'has 1048576 bytes, and hosts last saw 2097152'
    truncate -s 2M a.img
    wait_until 30 has_size "$LUN/0" $((2 << 20))
}

a_changed_disk_waits_on_the_command_line_too() {
    truncate -s 2M a.img
    start_server main a.img --port "$PORT" --name "$TARGET"
    stop_server main
    truncate -s 1M a.img
    start_server main a.img --port "$PORT" --name "$TARGET"
    logged 'offline.*penstock accept'
    control accept a.img
    has_size "$LUN/0" $((1 << 20))
}

a_damaged_record_needs_acceptance() {
    truncate -s 1M a.img
    serve_image
    local record
    record=main.state/media/$(status_of '.disks[0].naa')
    stop_server main
    echo '{"version": 1' >"$record"
    serve_image
    expect_offline 'is damaged'
    control accept a
    stop_server main
    serve_image
    has_size "$LUN/0" $((1 << 20))
}

a_write_of_the_last_block_hides_no_cut() {
    truncate -s 4096 a.img
    serve_image 'write_cache: true'
    hold first "$HOST1"
    truncate -s 1024 a.img
    expect_answers first 'write 0' 02/02/0403
    expect_offline 'was cut'
}

a_failed_flush_is_not_hidden_by_a_reopening() {
    truncate -s 1M a.img
    ASAN_OPTIONS=verify_asan_link_order=0 SERVER_WRAPPER="env LD_PRELOAD=$BUILD/tests/interop/held_sync.so" \
        serve_image 'write_cache: true'
    hold first "$HOST1"
    expect_answers first 'write 0' good
    touch fail
    sed -i 's/write_cache: true/vendor: OTHER/' "$CONFIG"
    expect_match "$(control apply --force "$CONFIG")" "disk 'a' is offline.*flush of .* failed"
    rm fail
    expect_offline 'cached writes may be lost'
    control accept a
    has_size "$LUN/0" $((1 << 20))
    touch fail
    expect_failure qemu-io -f raw -c 'write 0 4k' -c flush "$LUN/0"
    rm fail
    expect_offline 'cached writes may be lost'
    expect_status 1 control offline a
    control online a
}

qemu_may_read_a_served_file_but_not_write() {
    truncate -s 1M a.img
    serve_image
    expect_failure qemu-io -f raw -c 'write -P 7 0 4k' a.img
    expect_failure qemu-img resize -f raw --shrink a.img 4k
    qemu-io -r -f raw -c 'read -P 0 0 1M' a.img
}

only_an_image_that_no_host_has_had_is_refused() {
    qemu-img create -q -f qcow2 a.img 1G
    expect_refusal 1 'is a qcow2 image.*qemu-img convert' serve a.img --state other.state
    serve_image
    expect_offline 'is a qcow2 image'
    truncate -s 0 a.img && truncate -s 1M a.img
    wait_until 30 has_size "$LUN/0" $((1 << 20))
    qemu-img create -q -f qcow2 inner.img 1G
    truncate -s 1M inner.img
    "$PENSTOCK" copy --raw inner.img "$LUN/0"
    stop_server main
    serve_image
    has_size "$LUN/0" $((1 << 20))
    logged 'starts as a qcow2 image does'
}

a_devices_name_may_pass_to_another() {
    local device
    truncate -s 1M a.img other.img
    device=$(losetup --find --show a.img)
    trap 'losetup --detach "$device"' EXIT
    serve_image '' "$device"
    stop_server main
    losetup --detach "$device"
    wait_until 30 losetup "$device" other.img
    serve_image '' "$device"
    expect_offline "is now the device '.*other.img'"
    control accept a
    stop_server main
    losetup --detach "$device"
    wait_until 30 losetup --sector-size 4096 "$device" other.img
    serve_image '' "$device"
    qemu-io -f raw -c 'write -P 7 512 512' -c 'read -P 7 512 512' "$LUN/0"
    expect_equal "$(status_of '.disks[0].block_bytes')" 512
    stop_server main
    trap - EXIT
    losetup --detach "$device"
}

has_state() { # STATE
    [[ $(status_of '.disks[0].state') == "$1" ]]
}

hung_fuse_stops_no_other_disk() {
    make_file_system ext4 "$SCRATCH/fs.under" 32M
    mkdir fs
    truncate -s 1M fs.under/a.img
    start_process fuse bindfs -f -o attr_timeout=0 fs.under fs
    wait_until 30 mountpoint -q fs
    serve_image 'direct: true' fs/a.img --threads 1
    kill -s STOP "$(process_id fuse)"
    trap 'kill -s CONT "$(process_id fuse)"' EXIT
    start_process writer qemu-io -f raw -c 'write 0 64k' "$LUN/0"
    wait_until 30 has_state stalled
    timeout 20 qemu-io -f raw -c 'read 0 64k' "$LUN/1"
    trap - EXIT
    kill -s CONT "$(process_id fuse)"
    wait_until 30 process_ended writer
    stop_server main
    umount fs
}

a_full_state_directory_stops_nothing() {
    make_file_system ext4 "$SCRATCH/fs" 8M
    mkdir -p shared more
    truncate -s 1M a.img new.img
    serve_image '' a.img --state fs/state
    stop_server main
    expect_failure dd if=/dev/zero of=fs/filler bs=1k status=none
    serve_image '' a.img --state fs/state
    has_size "$LUN/0" $((1 << 20))
    stop_server main
    start_server main a.img new.img --export shared --port "$PORT" --name "$TARGET" --state fs/state
    has_size "$LUN/1" $((1 << 20))
    echo text >shared/file
    "$PENSTOCK" info "nfs://127.0.0.1$SCRATCH/shared/file?version=4.1"
}

a_new_path_makes_no_blank_disk() {
    serve_image 'size: 1M, create: true'
    stop_server main
    serve_image 'size: 1M, create: true' elsewhere.img
    expect_offline 'is missing, and would be blank'
    test ! -e elsewhere.img
    control accept a
    has_size "$LUN/0" $((1 << 20))
}

a_restart_serves_no_replacement() {
    truncate -s 1M a.img older.img
    serve_image
    mv older.img a.img
    wait_until 30 has_state offline
    stop_server main
    chmod 600 a.img
    serve_image
    expect_offline 'took the place of'
    head -c 1M /dev/urandom >a.img
    wait_until 30 has_size "$LUN/0" $((1 << 20))
}

a_stop_notices_a_replacement() {
    truncate -s 1M a.img older.img
    serve_image
    mv a.img served.img && mv older.img a.img
    end_process main
    serve_image
    expect_offline 'took the place of'
    mv served.img a.img
    wait_until 30 has_size "$LUN/0" $((1 << 20))
}

a_write_beyond_a_cut_makes_no_hole() {
    truncate -s 1M a.img
    serve_image 'write_cache: true'
    hold first "$HOST1"
    truncate -s 0 a.img
    expect_answers first 'write 0' 02/02/0403
    test ! -s a.img
    expect_offline 'was cut'
}

# As the release left it, which kept no records.
forget_records() {
    rm -r main.state/{media,server-spare.json}
    sed -i 's/, "records_since": [0-9]*//' main.state/server.json
}

an_upgrade_guesses_no_block_size() {
    make_file_system xfs "$SCRATCH/fs"
    head -c 1M /dev/urandom >fs/a.img
    serve_image 'direct: true' fs/a.img
    stop_server main
    forget_records
    cp --reflink=always fs/a.img fs/backup.img
    serve_image 'direct: true' fs/a.img
    [[ $(status_of '.disks[0].block_bytes') == 512 && $(status_of '.disks[0].state') == online ]] ||
        expect_match "$(expect_failure control accept a 2>&1)" "set 'block_size'"
    stop_server main
    serve_image 'direct: true, block_size: 512' fs/a.img
    has_size "$LUN/0" $((1 << 20))
}

an_image_made_after_an_upgrade_is_refused() {
    qemu-img create -q -f qcow2 a.img 1G
    serve_image
    stop_server main
    forget_records
    serve_image
    logged 'starts as a qcow2 image does'
    stop_server main
    sleep 1.1 # birth times count in seconds
    qemu-img create -q -f qcow2 new.img 1G
    expect_refusal 1 "is a qcow2 image.*convert -O raw'$" serve new.img --state main.state
}

a_clients_link_leads_no_disk_elsewhere() {
    mkdir -p shared
    truncate -s 1M secret.img
    ln -sf ../secret.img shared/planted.img
    expect_refusal 1 'symbolic link inside the export' \
        serve shared/planted.img --export shared --state main.state
    ln -sf secret.img own.img
    start_server main own.img --export shared --port "$PORT" --name "$TARGET" --nfs-port "$(free_port)" \
        --nfs-rdma-port "$(free_port)"
    has_size "$LUN/0" $((1 << 20))
}

check_on() { # KIND NAME FUNCTION
    if [[ -n ${PRIVATE_NETWORK:-} ]] && can_mount "$1"; then
        check "${@:2}"
    else
        skip "$2" "it needs root, and $1"
    fi
}

check "a lost server.json costs no identity or reservation" a_lost_server_file_costs_no_identity
check "a move to another place just works" a_move_to_another_place_just_works
check "growth is recorded, and a finished restore is served" growth_is_recorded
check "a changed disk waits on the command line too" a_changed_disk_waits_on_the_command_line_too
check "a damaged record needs acceptance" a_damaged_record_needs_acceptance
check "a write of the last block hides no cut" a_write_of_the_last_block_hides_no_cut
check "a failed flush is not hidden by a reopening" a_failed_flush_is_not_hidden_by_a_reopening
check "QEMU may read a served file, but not write it" qemu_may_read_a_served_file_but_not_write
check "only an image that no host has had is refused" only_an_image_that_no_host_has_had_is_refused
check "a new path makes no blank disk" a_new_path_makes_no_blank_disk
check "a restart serves no replacement" a_restart_serves_no_replacement
check "a stop notices a replacement" a_stop_notices_a_replacement
check "a write beyond a cut makes no hole" a_write_beyond_a_cut_makes_no_hole
check "an image made after an upgrade is refused" an_image_made_after_an_upgrade_is_refused
check "a client's link leads no disk elsewhere" a_clients_link_leads_no_disk_elsewhere
check_on xfs "an upgrade guesses no block size" an_upgrade_guesses_no_block_size
check_on ext4 "a device's name may pass to another" a_devices_name_may_pass_to_another
check_on bindfs "hung FUSE stops no other disk" hung_fuse_stops_no_other_disk
check_on ext4 "a full state directory stops nothing" a_full_state_directory_stops_nothing
finish
