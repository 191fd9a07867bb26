#!/usr/bin/env bash
# threaded
# `penstock serve DISK...` against libiscsi's tools and QEMU.
. "$(dirname "$0")/server_lib.sh"

head -c 12M /dev/urandom >image

serve() { # ARGUMENT...
    start_server main --port "$PORT" --name "$TARGET" --threads 2 "$@"
}

blank_disk() { # FILE [SIZE]
    rm -f "$1"
    truncate -s "${2:-12M}" "$1"
}

round_trip() { # URL
    qemu-img convert -n -W -f raw -O raw image "$1"
    qemu-img convert -f raw -O raw "$1" back
    cmp image back
}

announces_its_urls() {
    blank_disk disk
    serve ram:1M disk
    expect_equal "$(server_output main)" "$(printf '%s\n' "$LUN"/{0,1} "${LUN/iscsi/iser}"/{0,1} ready)"
    expect_match "$(server_log main)" 'iSER on .* uses built-in iWARP'
    expect_match "$(iscsi-ls -s "iscsi://127.0.0.1:$PORT")" 'Lun:1 +Type:DIRECT_ACCESS'
    expect_equal "$(size_of "$LUN/0") $(size_of "$LUN/1")" "1048576 12582912"
}

moves_iser_and_adds_srp() {
    local iser_port srp_port guid=0002c90300a1b2c3
    iser_port=$(free_port) srp_port=$(free_port)
    serve "ram:1 MiB" --iser-port "$iser_port" --srp-port "$srp_port" --srp-guid "$guid"
    expect_equal "$(server_url main iser)" "iser://127.0.0.1:$iser_port/$TARGET/0"
    expect_match "$(server_output main)" "^id_ext=$guid,ioc_guid=$guid,dest=127.0.0.1:$srp_port"
    "$PENSTOCK" info "$(server_url main iser)"
    expect_failure "$PENSTOCK" info "iser://127.0.0.1:$PORT/$TARGET/0"
}

ram_round_trip() {
    serve RAM:12m
    round_trip "$LUN/0"
}

has_io_uring() {
    [[ $(ls -l "/proc/$(process_id main)/fd/") == *io_uring* ]]
}

file_round_trip() { # direct|cached io_uring|workers
    blank_disk disk
    write_config "{name: a, path: disk, direct: $([[ $1 == direct ]] && echo on || echo off)}" \
        '{lun: 0, disk: a}'
    [[ $2 == io_uring ]] || local SERVER_WRAPPER=$BUILD/tests/interop/without_io_uring
    start_server main --config "$CONFIG"
    round_trip "$LUN/0"
    if [[ $2 == io_uring ]]; then has_io_uring; else logged 'worker threads carry file data'; fi
    stop_server main
    cmp image disk
}

stops_with_a_host_connected() { # SIGNAL
    blank_disk disk
    serve disk
    start_process host stdbuf -oL qemu-io -t unsafe -f raw -c 'write -P 7 0 64k' -c 'sleep 60000' "$LUN/0"
    wait_until 30 grep -q wrote host.out
    kill -s "$1" "$(process_id main)"
    wait_until 30 process_ended main
    logged 'closed: the server is stopping'
    stop_server main
    qemu-io -f raw -c 'read -P 7 0 64k' disk
}

# The file-size limit stands in for a full disk.
refused_write_is_an_error() {
    blank_disk disk
    SERVER_WRAPPER="prlimit --fsize=$((1 << 20))" serve disk
    qemu-io -f raw -c 'write 0 4k' "$LUN/0"
    expect_failure qemu-io -f raw -c 'write 2M 4k' "$LUN/0"
    logged 'cannot write .*disk at byte 2097152'
}

cut_file_is_not_read_as_zeros() {
    blank_disk disk
    serve disk
    truncate -s 1M disk
    expect_failure qemu-io -f raw -c 'read 2M 4k' "$LUN/0"
    wait_until 30 logged 'is offline: .* was cut'
}

identities() { # ARGUMENT...: prints the serials of LUNs 0 and 1
    serve "$@"
    echo "$(serial_of "$LUN/0") $(serial_of "$LUN/1")"
    stop_server main
}

identity_follows_path_and_state() {
    local first second
    blank_disk a
    blank_disk b
    read -ra first <<<"$(identities a b --state one)"
    [[ ${first[0]} != "${first[1]}" ]]
    mv one moved
    expect_equal "$(identities "$SCRATCH/./b" ../"${SCRATCH##*/}"/a --state moved)" "${first[1]} ${first[0]}"
    read -ra second <<<"$(identities a b --state two)"
    [[ ${first[0]} != "${second[0]}" ]]
}

# Hosts store these values, so no release may derive others.
derived_identity_is_fixed() {
    mkdir -p fixed
    echo '{"version": 1, "id": "000102030405060708090a0b0c0d0e0f"}' >fixed/server.json
    blank_disk disk
    write_config '{name: vm1, path: disk}' '{lun: 0, disk: vm1}'
    start_server main --config "$CONFIG" --state fixed
    expect_equal "$(serial_of "$LUN/0")" \
        "$(printf 'serial\0\0\1\2\3\4\5\6\7\10\11\12\13\14\15\16\17vm1' | sha256sum | head -c 32)"
}

ram_identity_is_new() {
    local first
    first=$(identities ram:1M ram:1M)
    [[ ${first% *} != "${first#* }" && $(identities ram:1M ram:1M) != *"${first% *}"* ]]
}

state_is_private_and_locked() {
    serve ram:1M --state deep/state
    expect_equal "$(stat -c %a deep/state)" 700
    expect_refusal 1 'state directory .* is in use.*--state' serve ram:1M --state deep/state --port "$(free_port)"
    kill_server main
    serve ram:1M --state deep/state
}

bad_state_is_refused() {
    mkdir -p bad
    echo '{"version": 1, "id": "0001' >bad/server.json
    expect_refusal 1 'server.json is damaged' serve ram:1M --state bad
    echo '{"version": 2}' >bad/server.json
    expect_refusal 1 'later version' serve ram:1M --state bad
    expect_refusal 1 'give a state directory' serve ram:1M --state image/state
}

served_disk_and_port_are_refused() {
    blank_disk disk
    blank_disk other
    ln -sf disk alias
    serve disk
    expect_refusal 1 'alias is already served' serve alias --state second --port "$(free_port)"
    expect_refusal 1 "127.0.0.1:$PORT.*in use" serve other --state second --port "$PORT"
    ln -sf other alias
    expect_refusal 1 'already served' serve other alias --state second --port "$(free_port)"
    expect_refusal 2 'given twice' serve other ./other --state second
}

bad_disks_are_refused() {
    local serve=(serve --state second --port "$PORT")
    : >empty
    echo short >tiny
    mkfifo pipe
    expect_refusal 1 'missing: No such file.*truncate' "${serve[@]}" missing
    [[ ! -e missing ]]
    expect_refusal 1 'empty is empty' "${serve[@]}" empty
    expect_refusal 1 'block' "${serve[@]}" tiny
    expect_refusal 1 'is a directory' "${serve[@]}" .
    expect_refusal 1 'regular file or a block device' "${serve[@]}" pipe
    expect_refusal 1 'not enough memory for a RAM disk' "${serve[@]}" ram:2E
    expect_refusal 1 'a\\x1b\[2Jb' "${serve[@]}" $'a\e[2Jb'
}

# Root is made ordinary by taking its capabilities away.
as_ordinary_user() { # COMMAND...
    ((EUID != 0)) || set -- setpriv --bounding-set -all --inh-caps -all "$@"
    "$@"
}

limits_of_the_user_are_explained() {
    local serve=("$PENSTOCK" serve --state second --port "$PORT")
    blank_disk locked
    chmod 0 locked
    expect_status 1 as_ordinary_user "${serve[@]}" locked 2>message
    expect_match "$(cat message)" 'Permission denied; give this user permission'
    expect_status 1 as_ordinary_user prlimit --memlock=65536 "${serve[@]}" ram:1M --rdma verbs 2>message
    expect_match "$(cat message)" 'locked-memory limit is 64 KiB.*ulimit -l'
}

serve_into_a_pipe() {
    exec "$PENSTOCK" serve --state main.state ram:1M --port "$PORT" --name "$TARGET" 2<>unread.fifo
}

unread_log_holds_up_nobody() {
    mkfifo unread.fifo
    start_process main serve_into_a_pipe
    wait_until 60 server_is_ready_or_gone main
    expect_failure dd if=/dev/zero of=unread.fifo oflag=nonblock bs=1 status=none
    timeout 20 iscsi-inq "$LUN/0" >/dev/null
    timeout 20 "$PENSTOCK" status --state main.state >/dev/null
    start_process reader cat unread.fifo
    wait_until 60 grep -qa 'logged in' reader.out
    stop_server main
    wait_until 60 process_ended reader
    expect_match "$(tr -d '\0\n' <reader.out)" 'uses built-in iWARP.*logged in.*closed'
}

bad_usage_is_refused() {
    expect_refusal 2 'nothing to serve' serve
    expect_refusal 2 'unknown option.*--fast' serve ram:1M --fast
    expect_refusal 2 '--port' serve ram:1M --port
    expect_refusal 2 '--port.*65535' serve ram:1M --port 70000
    expect_refusal 2 '--threads' serve ram:1M --threads 0
    expect_refusal 2 "'lots'.*such as" serve ram:lots
    expect_refusal 2 'multiple of 512' serve ram:1000
    expect_refusal 2 'needs --allow' serve ram:1M --listen 127.0.0.2
    expect_refusal 2 'numeric address' serve ram:1M --listen 127.0.0.1:3260
    expect_refusal 2 "--allow is 'friends'" serve ram:1M --allow friends
    expect_refusal 2 '--name .*iSCSI name' serve ram:1M --name disks
    expect_refusal 2 'cxgb4' serve ram:1M --rdma-profile huge
    expect_refusal 2 'needs --srp-port' serve ram:1M --srp-guid 0002c90300a1b2c3
    expect_refusal 2 '16 hexadecimal' serve ram:1M --srp-port 5555 --srp-guid 12
    expect_refusal 2 'choose another port' serve ram:1M --srp-port 3260
    expect_refusal 2 'go in the file' serve ram:1M --config "$CONFIG"
    expect_match "$("$PENSTOCK" serve --help)" '--iser-port'
    expect_equal "$("$PENSTOCK" help serve)" "$("$PENSTOCK" serve --help)"
    expect_refusal 2 "unknown command 'swim'" help swim
}

exports_are_announced_and_checked() {
    local nfs=(--nfs-port "$PORT" --nfs-rdma-port "$(free_port)" --state second)
    mkdir -p "a share"
    start_server main --export "a share/" "${nfs[@]}"
    expect_equal "$(server_url main nfs)" "nfs://127.0.0.1:$PORT$SCRATCH/a%20share?proto=tcp"
    expect_match "$(server_output main)" "^mount -t nfs .*proto=rdma.* 127.0.0.1:.'$SCRATCH/a share' /mnt$"
    stop_server main
    expect_refusal 1 'cannot export .*No such file' serve --export missing "${nfs[@]}"
    expect_refusal 1 'not a directory' serve --export image "${nfs[@]}"
    expect_refusal 2 'by network alone' serve --export . --listen 127.0.0.2 --allow "$HOST1"
    expect_refusal 2 'need --export' serve ram:1M --no-root-squash
}

wake_ups() {
    awk '/ctxt_switches/ { sum += $2 } END { print sum }' "/proc/$(process_id main)"/task/*/status
}

stays_asleep() {
    local before
    before=$(wake_ups)
    sleep 1
    [[ $(wake_ups) == "$before" ]]
}

idle_server_sleeps() {
    serve ram:1M
    size_of "$LUN/0"
    wait_until 60 stays_asleep
}

check "it prints a URL for each disk and protocol, then ready" announces_its_urls
check "iSER moves to its own port, and SRP gets its add_target line" moves_iser_and_adds_srp
check "QEMU writes and reads back a RAM disk" ram_round_trip
for engine in io_uring workers; do
    for caching in cached direct; do
        check "QEMU writes and reads back a $caching file through $engine" file_round_trip $caching $engine
    done
done
check "SIGTERM closes connections, flushes and exits 0" stops_with_a_host_connected TERM
check "a write that the file refuses is an error" refused_write_is_an_error
check "a file that was cut short gives errors, not zeros" cut_file_is_not_read_as_zeros
check "a disk's identity follows its path and the state directory" identity_follows_path_and_state
check "a derived serial has its documented value" derived_identity_is_fixed
check "a RAM disk has a new identity at each start" ram_identity_is_new
check "the state directory is private, and locked while in use" state_is_private_and_locked
check "a damaged or unusable state directory is refused" bad_state_is_refused
check "a served disk and a port in use are refused" served_disk_and_port_are_refused
check "what cannot be a disk is refused" bad_disks_are_refused
check "an unreadable disk and too little locked memory are explained" limits_of_the_user_are_explained
check "a log that nobody reads holds up no host, and loses no line" unread_log_holds_up_nobody
check "bad usage exits 2 with one message" bad_usage_is_refused
check "an export is announced with its mount command, and a bad one is refused" exports_are_announced_and_checked
# ThreadSanitizer has a thread of its own that never rests.
[[ $BUILD == */tsan ]] || check "an idle server never wakes" idle_server_sleeps
finish
