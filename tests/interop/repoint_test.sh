#!/usr/bin/env bash
# A LUN that passes to another disk, or grows, under our client.
. "$(dirname "$0")/server_lib.sh"

A='{name: a, path: a.img}' B='{name: b, path: b.img}' A0='{lun: 0, disk: a}'
NBD="nbd+unix:///?socket=$SCRATCH/socket"

serve() { # as write_config
    rm -rf main.state ./*.img socket ready
    head -c 4M /dev/urandom >a.img
    head -c 4M /dev/urandom >b.img
    write_config "$@"
    start_server main --config "$CONFIG" --threads 2
}

force() { # as write_config
    write_config "$@"
    control apply --force "$CONFIG"
}

start_nbdkit() {
    local plugin=$BUILD/nbdkit-penstock-plugin.so
    start_process nbdkit env ASAN_OPTIONS=detect_leaks=0 \
        "LD_PRELOAD=$(ldd "$plugin" | awk '/libasan/ { print $3 }')" \
        nbdkit --foreground --unix socket --pidfile ready "$plugin" "$LUN/0"
    wait_until 60 test -s ready
    nbdinfo --size "$NBD"
}

a_copy_fails() { # SCHEME, then as write_config
    serve "$A, $B" "$A0"
    start_process copy "$PENSTOCK" copy --json --rate 256k "${LUN/iscsi/$1}/0" backup.img
    wait_until 60 grep -q '"done_bytes": [1-9]' copy.out
    kill -s STOP "$(process_id copy)"
    expect_match "$(force "${@:2}")" 'warning: .*other hosts do not'
    kill -s CONT "$(process_id copy)"
    wait_until 60 process_ended copy
    expect_equal "$(end_process copy)" 1
    expect_match "$(cat copy.log)" 'different disk'
    [[ ! -e backup.img ]]
}

# Many at once, because a unit attention would stop only the first.
write_deeply() {
    local commands=() at
    for at in {0..15}; do commands+=(-c "aio_write -P 7 $((at << 16)) 4k"); done
    qemu-io -f raw "${commands[@]}" -c aio_flush "$NBD" 2>&1 || true
}

a_reused_number_gets_no_write() {
    local before
    serve "$A, $B" "$A0, {lun: 1, disk: b}"
    before=$(cksum b.img)
    start_nbdkit
    expect_no_match "$(force "$B" '{lun: 1, disk: b}')" warning
    expect_match "$(force "$B" '{lun: 0, disk: b}')" warning
    logged 'now leads to another disk'
    expect_match "$(write_deeply)" 'Input/output error'
    expect_match "$(server_log nbdkit)" 'different disk'
    expect_equal "$(cksum b.img)" "$before"
}

a_restored_file_gets_no_write() { # offline|restart
    serve "$A" "$A0"
    start_nbdkit
    if [[ $1 == offline ]]; then control offline a; else stop_server main; fi
    "$PENSTOCK" copy b.img a.img
    if [[ $1 == offline ]]; then control online a; else start_server main --config "$CONFIG"; fi
    expect_match "$(write_deeply)" 'Input/output error'
    expect_match "$(server_log nbdkit)" 'different disk'
    cmp a.img b.img
}

the_same_disk_may_return_and_grow() {
    serve "$A, $B" "$A0, {lun: 1, disk: b}"
    start_nbdkit
    force "$A, $B" '{lun: 1, disk: b}'
    expect_no_match "$(force "${A/path/size: 8M, path}, $B" "$A0")" warning
    expect_equal "$(nbdinfo --size "$NBD")" $((8 << 20))
    qemu-io -f raw -c 'write -q -P 7 7M 1M' -c 'read -q -P 7 7M 1M' "$NBD"
    expect_no_match "$(server_log nbdkit)" 'lost the connection'
}

for scheme in iscsi iser; do
    check "$scheme: a copy fails when its LUN gets another disk" \
        a_copy_fails $scheme "$A, $B" '{lun: 0, disk: b}'
done
check "a copy fails when its disk gets another file" a_copy_fails iscsi "${A/a.img/b.img}" "$A0"
check "a reused number gets no write" a_reused_number_gets_no_write
check "a file that is restored while its disk is offline gets no write" a_restored_file_gets_no_write offline
check "a file that is restored while the server is down gets no write" a_restored_file_gets_no_write restart
check "the same disk may return, and grow" the_same_disk_may_return_and_grow
finish
