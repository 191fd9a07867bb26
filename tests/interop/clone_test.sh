#!/usr/bin/env bash
# threaded
# `penstock disk clone`. The cases on other file systems and on a device need root.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"
! unshare --net --mount true 2>/dev/null || enter_private_network "$@"
. "$ROOT/tests/interop/snapshot_lib.sh"

# The other cases take the threads through nothing that these do not.
[[ $BUILD != */tsan ]] || : "${CASES:=prefix|xfs: a clone shares|go on|death|stop of|is cut}"

SHARED_MIB=72 # more than two steps of sharing
SHARED_BYTES=$((SHARED_MIB << 20))

fill() { # FILE MIB
    head -c "$2M" /dev/zero | tr '\0' '\377' >"$1"
}

expect_no_leftover() { # DIRECTORY
    expect_equal "$(find "$1" -maxdepth 1 -name '.penstock-partial-*' -o -name 'c.img')" ""
}

is_pinned() {
    [[ $(control offline a 2>&1) == *"being cloned"* ]]
}

# It stays in its last flush of the source until the file `hold` goes.
start_held_clone() { # [DIRECTORY]
    fill a.img 2
    serve_with_held_syncs "path: a.img"
    touch hold
    start_disk first clone a c --path "${1:-.}/c.img" --json
    wait_until 60 logged 'cloning the disk'
}

# clones_are_prefixes DIRECTORY SHARED_BYTES_REGEX: of the disk a, two at once, while it is written.
clones_are_prefixes() {
    start_writer
    start_disk other clone a d --path "$1/d.img"
    expect_match "$(disk clone a c --path "$1/c.img" --json | jq .shared_bytes)" "^$2$"
    expect_end other 0
    local last file count
    last=$(stop_writer)
    for file in "$1"/{c,d}.img; do
        count=$("$WRITER" check "$file")
        ((count >= 20 && count < last)) || fail "$file has $count of $last writes"
    done
}

a_file_is_cloned_at_one_moment() { # DIRECTORY DESTINATION SHARED_BYTES_REGEX [KEYS]
    rm -f "$2"/{c,d}.img
    if [[ $3 == "$SHARED_BYTES" ]]; then fill "$1/a.img" "$SHARED_MIB"; else fill "$1/a.img" 32; fi
    touch slow_share # or no write might come between two steps
    serve_with_held_syncs "path: $1/a.img, write_cache: true${4:+, $4}"
    clones_are_prefixes "$2" "$3"
    stop_server main
    rm "$1/a.img" "$2"/{c,d}.img
}

a_ram_disk_is_cloned_at_one_moment() {
    fill a.img 32 # zeros would be copied before the next write came
    serve_disks "ram: 32M"
    "$PENSTOCK" copy a.img "$LUN/0"
    clones_are_prefixes . 0
}

a_device_is_cloned_with_its_block_size() {
    fill a.img 32
    local device
    device=$(losetup --find --show --sector-size 4096 a.img)
    exec {held}<"$device"
    losetup --detach "$device" # it goes when its last user does
    serve_disks "path: $device"
    exec {held}<&-
    clones_are_prefixes . 0
    expect_equal "$(disk show c --json | jq .block_bytes)" 4096
}

holes_sizes_and_content_are_kept_but_not_identity() {
    truncate -s 1T a.img
    qemu-io -f raw -c 'write -q -P 1 4k 4k' -c 'write -q -P 0 1G 8M' -c 'write -q -P 2 700G 1028k' \
        -c "write -q -P 3 $(((1 << 40) - 4096)) 4k" a.img
    serve_disks "path: a.img, block_size: 4096, physical_block_size: 16k"
    disk clone a c --path c.img
    qemu-img compare -q -f raw -F raw a.img c.img
    (($(du -k c.img | cut -f1) < 1200))
    expect_equal "$(stat -c %a c.img)" 600
    disk map c --target "$TARGET" --host "$HOST1" --lun 2
    expect_match "$(iscsi-readcapacity16 -i "$HOST1" "$LUN/2" | xargs)" \
        'LENGTH IN BYTES:4096.*EXPONENT:2.*Total size:1099511627776'
    expect_equal "$(disk show --json | jq '[.. | .serial? | strings] | unique | length')" 3
}

a_hosts_image_format_and_an_odd_size_are_kept() {
    truncate -s $((1048576 + 512)) a.img
    serve_disks "path: a.img"
    qemu-img create -q -f qcow2 inner.img 1M
    truncate -s $((1048576 + 512)) inner.img
    "$PENSTOCK" copy --raw inner.img "$LUN/0"
    disk clone a c --path c.img
    cmp inner.img c.img
}

repeating_changes_nothing_and_contradicting_fails() {
    serve_disks "ram: 1M"
    disk create source --path source.img --size 1M
    local first clone=(disk clone --state main.state)
    first=$(disk clone source c --path c.img --json)
    expect_equal "$(jq .changed <<<"$first")" true
    disk delete source --remove-file
    kill_server main
    serve_disks "ram: 1M"
    expect_equal "$(disk clone source c --path c.img --json | jq -c '[.changed, .serial]')" \
        "$(jq -c '[false, .serial]' <<<"$first")"
    expect_refusal 1 'source differs' "${clone[@]}" a c --path c.img
    expect_refusal 1 'path differs' "${clone[@]}" source c --path d.img
    expect_refusal 1 'belongs to the configuration' "${clone[@]}" a b --path d.img
    expect_refusal 1 "no disk 'source'" "${clone[@]}" source d --path d.img
    expect_refusal 1 'check its directory' "${clone[@]}" a d --path missing/d.img
    expect_refusal 2 'needs --path' "${clone[@]}" a d
    disk create source --path source.img --size 1M
    expect_refusal 1 'source differs' "${clone[@]}" source c --path c.img
}

nothing_is_replaced() {
    start_held_clone
    echo precious >c.img
    rm hold
    expect_end first 1
    ln -s nowhere.img d.img
    expect_refusal 1 'replaces nothing' disk clone --state main.state a c --path c.img
    expect_refusal 1 'replaces nothing' disk clone --state main.state a d --path d.img
    expect_equal "$(cat c.img)" precious
    rm c.img
    expect_no_leftover .
    expect_failure disk show c
}

other_commands_go_on_and_a_repeat_waits() {
    start_held_clone
    start_disk second clone a c --path c.img --json
    is_pinned
    disk clone b d --path d.img
    expect_no_leftover .
    rm hold
    expect_end first 0
    expect_end second 0
    expect_equal "$(jq .changed first.out second.out | xargs)" "true false"
}

an_interrupted_clone_leaves_nothing() { # WHO SIGNAL
    start_held_clone
    kill -s "$2" "$(process_id "$1")"
    sleep 0.2
    rm hold
    if [[ $1 == main ]]; then
        expect_end first 1
        end_process main >/dev/null
        expect_no_sanitiser_report main
        serve_disks "path: a.img"
    else
        wait_until 60 logged 'was interrupted'
    fi
    expect_no_leftover .
    disk clone a c --path c.img
    cmp a.img c.img
}

a_crashs_partial_file_goes_with_the_next_clone() { # DIRECTORY
    start_held_clone "$1"
    wait_until 60 compgen -G "$1/.penstock-partial-*"
    kill_server main
    rm hold
    serve_disks "path: a.img"
    disk clone a c --path "$1/c.img"
    cmp a.img "$1/c.img"
    stop_server main
    rm "$1/c.img"
    expect_no_leftover "$1"
}

has_begun_clones() { # COUNT
    (($(grep -c 'cloning the disk' main.log) == $1))
}

the_65th_clone_at_once_is_refused() {
    local number others=()
    start_held_clone
    for number in {2..64}; do
        disk clone a "c$number" --path "c$number.img" &
        others+=($!)
    done
    wait_until 120 has_begun_clones 64
    expect_refusal 1 '64 clones are being made' disk clone --state main.state a d --path d.img
    rm hold
    expect_end first 0
    for number in "${others[@]}"; do wait "$number"; done
    cmp a.img c64.img
    disk clone a d --path d.img
}

a_source_that_is_cut_makes_no_clone() {
    start_held_clone
    truncate -s 1M a.img
    rm hold
    expect_end first 1
    expect_no_leftover .
    kill_server main
}

a_full_file_system_fails_no_write() { # DIRECTORY
    fill "$1/a.img" 20
    serve_disks "path: $1/a.img"
    start_writer
    expect_refusal 1 'no room for' disk clone --state main.state a c --path "$1/c.img"
    expect_no_leftover "$1"
    stop_writer
}

check "a clone of a file is a prefix of its writes" a_file_is_cloned_at_one_moment . . '[0-9]+'
check "a clone of a RAM disk is a prefix of its writes" a_ram_disk_is_cloned_at_one_moment
check "holes, sizes and content are kept, but not identity" holes_sizes_and_content_are_kept_but_not_identity
check "a host's image format and an odd size are kept" a_hosts_image_format_and_an_odd_size_are_kept
check "repeating changes nothing, and contradicting fails" repeating_changes_nothing_and_contradicting_fails
check "no file is replaced" nothing_is_replaced
check "other commands go on, and a repeat waits" other_commands_go_on_and_a_repeat_waits
check "the caller's death leaves nothing" an_interrupted_clone_leaves_nothing first KILL
check "a stop of the server leaves nothing" an_interrupted_clone_leaves_nothing main TERM
check "a crash of the server leaves nothing" an_interrupted_clone_leaves_nothing main KILL
if [[ -n ${SLOW:-} ]]; then
    check "the 65th clone at once is refused" the_65th_clone_at_once_is_refused
else
    skip "the 65th clone at once is refused" "it runs with SLOW=1"
fi
check "a source that is cut makes no clone" a_source_that_is_cut_makes_no_clone

# mounted KIND [SIZE]: at ./KIND, or else it skips that kind's cases.
mounted() {
    if [[ -n ${PRIVATE_NETWORK:-} ]] && can_mount "$1"; then
        make_file_system "$1" "$SCRATCH/mounts/$1" "${2:-}"
    else
        skip "$1: clones" "they need root, and a kernel that can mount it"
        return 1
    fi
}

for kind in xfs btrfs; do
    mounted $kind || continue
    at=mounts/$kind
    check "$kind: a clone shares every block" a_file_is_cloned_at_one_moment "$at" "$at" "$SHARED_BYTES"
    if [[ $kind == xfs ]]; then
        check "xfs: a clone elsewhere is copied" a_file_is_cloned_at_one_moment "$at" . 0
        check "xfs: a direct disk's clone shares every block" \
            a_file_is_cloned_at_one_moment "$at" "$at" "$SHARED_BYTES" "direct: true, block_size: 4096"
        check "xfs: share_blocks is obeyed" a_file_is_cloned_at_one_moment "$at" "$at" 0 "share_blocks: false"
    fi
    remove_file_system "$at"
done
if mounted tmpfs 32M; then
    check "a full file system fails the clone, and no write" a_full_file_system_fails_no_write mounts/tmpfs
    remove_file_system mounts/tmpfs
fi
if mounted bindfs 96M; then
    check "bindfs: a clone needs no unnamed file" a_file_is_cloned_at_one_moment . mounts/bindfs 0
    check "bindfs: a crash's partial file goes with the next clone" \
        a_crashs_partial_file_goes_with_the_next_clone mounts/bindfs
    check "a clone of a device has its block size" a_device_is_cloned_with_its_block_size
    remove_file_system mounts/bindfs
fi
finish
