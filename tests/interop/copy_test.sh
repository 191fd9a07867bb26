#!/usr/bin/env bash
# penstock copy.
. "$(dirname "$0")/client_lib.sh"

copy() {
    "$PENSTOCK" copy "$@"
}

holes_survive_both_directions() { # SCHEME
    put_noise disk.img 64
    serve_file 64M
    truncate -s 64M source
    put_noise source 2 5
    put_noise source 1 63
    dd if=/dev/zero of=source bs=1M count=8 seek=20 conv=notrunc status=none
    printf x | dd of=source bs=1 seek=30000001 conv=notrunc status=none
    put_noise back 70
    copy source "$(server_url main "$1")"
    copy "$(server_url main "$1")" back
    cmp source disk.img
    cmp source back
    (($(allocated_kib disk.img) < 3300 && $(allocated_kib back) < 3300))
}

the_rest_of_a_disk_is_kept() {
    local bytes
    put_noise disk.img 4
    serve_file 4M
    for bytes in 0 1 511 4097 $((1 << 20 | 513)); do
        head -c "$bytes" /dev/urandom >source
        { cat source && tail -c "+$((bytes + 1))" disk.img; } >expected
        copy source "$(server_url main iser)"
        cmp expected disk.img
    done
}

copies_between_our_server_and_tgt() {
    local port
    port=$(free_port)
    put_noise disk.img 20 3
    serve_file 32M
    put_noise tgt.img 32
    start_tgt tgt "$port" "$WORK/tgt.img"
    copy "$(server_url main iser)" "iscsi://127.0.0.1:$port/$TGT_NAME/1"
    cmp disk.img tgt.img
    copy "iscsi://127.0.0.1:$port/$TGT_NAME/1" - | cmp disk.img -
}

copies_between_files() {
    put_noise source 1 40
    printf tail >>source
    copy source target
    cmp source target
    (($(allocated_kib target) < 1100))
}

an_nfs_file_is_replaced_but_never_loses_its_own_data() {
    local port url
    port=$(free_port)
    url=nfs://127.0.0.1:$port$WORK/share/file
    mkdir share
    start_server main --export share --no-root-squash --nfs-port "$port" --nfs-rdma-port "$(free_port)"
    put_noise dense 8
    put_noise sparse 1 7
    copy dense "$url"
    copy sparse "$url"
    cmp sparse share/file
    (($(allocated_kib share/file) < 1100))
    copy share/file "$url"
    copy "$url" share/file
    cmp sparse share/file
}

# Even with the sanitisers' overhead. Reading or writing the holes would take hours.
a_huge_disk_needs_little_memory() {
    local url
    put_noise disk.img 1 5000
    serve_file 3T
    url=$(server_url main iser)
    "$PENSTOCK" info --json "$url" | jq -e .discard
    truncate -s 3T source
    put_noise source 100 $((5 << 19))
    /usr/bin/time -f %M -o up.kib timeout 30 "$PENSTOCK" copy source "$url"
    /usr/bin/time -f %M -o down.kib timeout 30 "$PENSTOCK" copy "$url" back
    cmp -i 5000M -n 1M source back
    cmp -i 2560G -n 101M source back
    echo "resident: $(<up.kib) and $(<down.kib) KiB"
    (($(<up.kib) < 65536 && $(<down.kib) < 65536 && $(allocated_kib back) < 103000))
}

refusals_write_nothing() {
    local url before
    put_noise disk.img 4
    put_noise precious 1
    serve_file 4M
    url=$(server_url main iscsi)
    head -c $(((4 << 20) + 1)) /dev/urandom >large
    mkfifo pipe
    before=$(cksum disk.img precious)
    expect_refusal 1 'too small.* 4194304 .* 4194305 ' copy large "$url"
    expect_refusal 1 'no such LUN' copy precious "${url%/0}/7"
    expect_refusal 1 'no such LUN' copy "${url%/0}/7" precious
    expect_refusal 1 'no such target' copy "${url%/0}x/0" new
    expect_refusal 2 'bad URL' copy "${url%/0}/x" precious
    expect_refusal 2 'bad URL' copy precious "iscsi:/127.0.0.1/x/0"
    expect_refusal 2 'bad URL' copy precious "http://127.0.0.1/x"
    expect_refusal 2 'names no LUN' copy precious "${url%/0}"
    expect_refusal 1 'cannot open missing: No such file' copy missing "$url"
    expect_refusal 2 'has no size' copy pipe "$url"
    expect_refusal 2 'has no size' copy . "$url"
    expect_refusal 2 'both the source and' copy precious ./precious
    expect_refusal 2 'both the source and' copy "$url" "$(server_url main iser)"
    expect_refusal 1 'locked, perhaps by a server' copy "$url" disk.img
    expect_refusal 2 'a source and a destination' copy precious
    expect_equal "$(cksum disk.img precious)" "$before"
    expect_equal "$(echo *)" "disk.img large pipe precious"
}

a_failed_write_is_no_success() {
    put_noise source 4
    expect_refusal 1 'No space left.*incomplete' copy source /dev/full
}

# The last two PDUs on the wire are SYNCHRONIZE CACHE and the logout.
the_last_command_is_a_flush() {
    local url port relay
    serve_file 4M
    url=$(server_url main iscsi)
    port=${url#*127.0.0.1:} port=${port%%/*} relay=$(free_port)
    start_process relay socat -r wire "TCP-LISTEN:$relay,bind=127.0.0.1" "TCP:127.0.0.1:$port"
    wait_until 30 port_in_use "$relay"
    put_noise source 4
    copy source "${url/:$port/:$relay}"
    wait_until 30 process_ended relay
    expect_match "$(tail -c 96 wire | od -An -v -tx1 -w96)" '^ 01( ..){31} 35( 00){15} 46 '
}

a_pipe_restores_a_backup_and_keeps_it_thin() {
    local url file
    put_noise disk.img 32
    serve_file 32M
    url=$(server_url main iscsi)
    truncate -s 32M source
    put_noise source 1 9
    gzip -1 <source >backup.gz
    zcat backup.gz | copy --verify - "$url"
    copy <(zcat backup.gz) file
    copy - second <source
    for file in disk.img file second; do cmp source "$file"; done
    (($(allocated_kib disk.img) < 1200 && $(allocated_kib file) < 1200))
    : | expect_refusal 2 'gave no data' copy - file
    cmp source file
    expect_refusal 1 'too small.*partly overwritten' copy - "$url" < <(cat source source)
}

a_replaced_file_keeps_its_links_owner_and_acl() {
    mkdir store
    put_noise source 2
    put_noise store/real 3
    ln -s store/real link
    ln -s store/new dangling
    ((EUID != 0)) || chown 123:456 store/real
    chmod 640 store/real
    put_noise store/plain 1
    setfacl -m u:77:rw store/real
    setfattr -n user.note -v kept store/real
    setfacl -d -m u:88:rw store
    getfacl -n store/{real,plain} >before
    copy source link
    copy source store/plain
    cmp source store/real
    getfacl -n store/{real,plain} | diff before -
    expect_equal "$(getfattr --only-values -n user.note store/real)" kept
    copy source dangling
    [[ -L link && -L dangling ]]
    cmp source store/new
    (umask 027 && copy source fresh)
    expect_equal "$(stat -c %a fresh)" 640
}

what_cannot_be_replaced_needs_in_place() {
    put_noise source 1 1
    put_noise old 4
    ln old other
    expect_refusal 1 'hard links.*--in-place' copy source old
    copy --in-place source old
    cmp source other
    ((EUID == 0)) || return 0
    rm other
    chmod 755 "$SCRATCH" && chmod 777 . && chmod 666 old
    cp "$PENSTOCK" penstock
    PENSTOCK=setpriv expect_refusal 1 'owner.*--in-place' --reuid 123 ./penstock copy source old
    chmod 755 .
    PENSTOCK=setpriv expect_refusal 1 'beside it.*--in-place' --reuid 123 ./penstock copy source old
    expect_equal "$(find . -type f | sort | xargs)" "./old ./penstock ./source"
}

images_are_respected() {
    local port
    serve_file 4M
    qemu-img create -q -f qcow2 image.qcow2 1M
    expect_refusal 1 'qcow2.*--raw.*nothing was written' copy image.qcow2 "$(server_url main iscsi)"
    expect_refusal 1 'qcow2.*--raw' copy - "$(server_url main iscsi)" < <(cat image.qcow2)
    expect_equal "$(allocated_kib disk.img)" 0
    copy --raw image.qcow2 "$(server_url main iscsi)"
    cmp -n "$(stat -c %s image.qcow2)" image.qcow2 disk.img
    copy image.qcow2 held.qcow2
    start_process qemu qemu-nbd -t -k "$WORK/socket" held.qcow2
    wait_until 30 nbdinfo --size "nbd+unix:///?socket=$WORK/socket"
    expect_refusal 1 'such as QEMU' copy disk.img held.qcow2
    expect_refusal 1 'such as QEMU' copy --in-place disk.img held.qcow2
    port=$(free_port)
    put_noise tgt.img 4
    start_tgt tgt "$port" "$WORK/tgt.img"
    expect_refusal 1 "source's own file" copy "iscsi://127.0.0.1:$port/$TGT_NAME/1" tgt.img
}

closed_streams_get_no_file() {
    put_noise source 1
    put_noise target 1
    copy source target >&- 2>&-
    cmp source target
    copy --in-place --json source target <&- >&- 2>&-
    cmp source target
    expect_status 1 copy source - >&-
    expect_status 1 copy source /dev/stdout >&-
    expect_failure copy - target <&-
    copy source - 2>&1 | cmp - source
    start_process quiet bash -c 'exec "$@" >&- 2>&-' - "$PENSTOCK" serve ram:1M --state state --port "$(free_port)"
    wait_until 60 "$PENSTOCK" status --state state
    expect_equal "$(readlink "/proc/$(process_id quiet)"/fd/[12] | xargs)" "/ /dev/null"
    expect_equal "$(end_process quiet)" 0
}

a_rate_is_kept_and_progress_is_json() {
    put_noise source 3
    truncate -s 1G source
    copy --json --rate 2M source target >progress
    jq -se '(.[-1] | .state == "done" and .size == 1073741824 and .done_bytes == .size and
        .data_bytes == 3145728 and .seconds > 1.3) and
        any(.[]; .state == "copying" and .done_bytes > 0 and .done_bytes < 3145728)' progress
    truncate -s 1M source
    copy --json source - 2>progress | cmp - source
    jq -se '.[-1].state == "done"' progress
    expect_status 1 copy --json missing target >progress
    jq -e '.state == "failed" and (.error | test("No such file"))' progress
}

# The disk's file changes behind the server while the copy is still under way.
verification_finds_a_difference() { # SOURCE
    local status=0
    serve_file 4M
    put_noise source 4
    { wait_until 30 cmp -s -n 64k source disk.img && printf 'not the same' |
        dd of=disk.img bs=1 seek=1000 conv=notrunc status=none; } &
    copy --verify --rate 2M "$1" "$(server_url main iscsi)" 2>complaint < <(cat source) || status=$?
    wait
    expect_equal "$status" 1
    expect_match "$(cat complaint)" 'verification failed'
}

# The write goes to the loop device's file, so neither its counters nor its page cache show it.
verification_finds_a_write_around_a_source_device() {
    local device status=0
    serve_file 4M
    put_noise source 4
    device=$(losetup --find --show source)
    trap 'losetup --detach "$device"' EXIT
    { wait_until 30 cmp -s -n 64k source disk.img && printf 'not the same' |
        dd of=source bs=1 seek=1000 conv=notrunc status=none; } &
    copy --verify --rate 2M "$device" "$(server_url main iscsi)" 2>complaint || status=$?
    wait $!
    trap - EXIT
    losetup --detach "$device"
    expect_equal "$status" 1
    expect_match "$(<complaint)" 'verification failed.* at byte 100., or the source has changed'
}

# tgt sends no unit attention for this.
a_lun_that_tgt_gives_away_fails_the_copy() {
    local port
    port=$(free_port)
    put_noise first 2
    put_noise second 2
    start_tgt tgt "$port" "$WORK/first"
    start_process copy "$PENSTOCK" copy --json --rate 1M "iscsi://127.0.0.1:$port/$TGT_NAME/1" backup
    wait_until 60 grep -q copying "$SCRATCH/copy.out"
    kill -s STOP "$(process_id copy)"
    wait_until 30 tgt_admin tgt --tid 1 --mode logicalunit --op delete --lun 1
    tgt_admin tgt --tid 1 --mode logicalunit --op new --lun 1 -b "$WORK/second"
    tgt_admin tgt --tid 1 --mode logicalunit --op update --lun 1 --params scsi_sn=two
    kill -s CONT "$(process_id copy)"
    wait_until 60 process_ended copy
    expect_match "$(<"$SCRATCH/copy.log")" 'different disk'
    [[ ! -e backup ]]
}

a_name_that_was_taken_meanwhile_is_left() {
    put_noise source 1
    start_process copy "$PENSTOCK" copy --json --rate 512k source backup
    wait_until 60 grep -q copying "$SCRATCH/copy.out"
    echo theirs >backup
    wait_until 60 process_ended copy
    expect_match "$(<"$SCRATCH/copy.log")" 'another program has made'
    expect_equal "$(ls -A) $(<backup)" $'backup\nsource theirs'
}

compare_gives_the_first_difference() {
    local url
    serve_file 1T
    url=$(server_url main iser)
    truncate -s 1T twin
    put_noise twin 3 700000
    copy twin "$url"
    "$PENSTOCK" compare twin "$url"
    printf x | dd of=twin bs=1 seek=900000000001 conv=notrunc status=none
    expect_status 1 "$PENSTOCK" compare "$url" twin >answer
    expect_equal "$(cat answer)" "they differ at byte 900000000001"
    head -c 5000 /dev/zero >short
    expect_status 1 "$PENSTOCK" compare - "$url" >answer < <(cat short)
    expect_equal "$(cat answer)" "they differ at byte 5000, where standard input ends"
    expect_refusal 2 'No such file' compare missing twin
    expect_refusal 2 'no such LUN' compare twin "${url%0}7"
}

progress_shows_only_on_a_terminal() {
    put_noise source 4
    expect_match "$(script -qec "'$PENSTOCK' copy source target" /dev/null)" '100% of 4 MiB'
    expect_match "$(copy source target 2>&1)" '^penstock: copied 4 MiB \(4 MiB of data\) in [0-9.]+ s$'
}

check "holes survive both directions over TCP" holes_survive_both_directions iscsi
check "holes survive both directions over iSER" holes_survive_both_directions iser
check "what lies past the copy is kept, even inside a block" the_rest_of_a_disk_is_kept
check "a disk goes from our server to tgt, and on to a pipe" copies_between_our_server_and_tgt
check "a file goes to a file" copies_between_files
check "an NFS file is replaced, but a copy onto itself loses nothing" \
    an_nfs_file_is_replaced_but_never_loses_its_own_data
check "a 3 TiB disk takes under 64 MiB of memory" a_huge_disk_needs_little_memory
check "each refusal has its own message, and writes nothing" refusals_write_nothing
check "a failed write is no success" a_failed_write_is_no_success
check "the last command before the logout is a flush" the_last_command_is_a_flush
check "a pipe restores a backup, and keeps it thin" a_pipe_restores_a_backup_and_keeps_it_thin
check "a replaced file keeps its links, owner and ACL" a_replaced_file_keeps_its_links_owner_and_acl
check "what cannot be replaced needs --in-place" what_cannot_be_replaced_needs_in_place
check "a qcow2 image is no disk, and a file in use is left alone" images_are_respected
check "no file takes the place of a closed stream" closed_streams_get_no_file
check "a rate is kept, and progress is JSON" a_rate_is_kept_and_progress_is_json
check "verification finds a difference from a file" verification_finds_a_difference source
check "verification finds a difference from a pipe" verification_finds_a_difference -
if ((EUID == 0)) && [[ -w /dev/loop-control ]]; then
    check "verification finds a write that goes around a source device" \
        verification_finds_a_write_around_a_source_device
else
    skip "verification finds a write that goes around a source device" "it needs loop devices"
fi
check "a LUN that tgt gives to another disk fails the copy" a_lun_that_tgt_gives_away_fails_the_copy
check "a name that was taken meanwhile is left alone" a_name_that_was_taken_meanwhile_is_left
check "compare gives the first difference" compare_gives_the_first_difference
check "progress shows only on a terminal" progress_shows_only_on_a_terminal
finish
