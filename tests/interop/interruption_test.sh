#!/usr/bin/env bash
# Interrupts penstock copy at random, over every kind of source and destination. Each run must end
# with an exact copy and status 0, or with a failure and any old file whole. SEED and ROUNDS choose
# other runs, and more.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null || ! can_mount bindfs; then
    skip "copy is interrupted at random" "it needs root, loop devices and FUSE"
    finish
fi
enter_private_network "$@"
cd "$SCRATCH" || exit

SOURCES=(file pipe device iscsi iser srp nfs3 nfs4)
DESTINATIONS=(file fuse pipe device iscsi iser srp nfs3 nfs4)

# `from` holds the sources, and `to` the destinations. FUSE has no files without a name.
make_ground() {
    make_file_system tmpfs from 32M
    make_file_system tmpfs to 32M
    mkdir to/{share,under} from/share fuse
    bindfs to/under fuse
    truncate -s 4M {from,to}/{disk,device}
    FROM_DEVICE=$(losetup --find --show from/device) TO_DEVICE=$(losetup --find --show to/device)
    # A device that is detached while it is open goes when this script does.
    exec 8<"$FROM_DEVICE" 9<"$TO_DEVICE"
    losetup --detach "$FROM_DEVICE" "$TO_DEVICE"
}

serve() {
    start_server main from/disk to/disk --port 3260 --srp-port 5555 --export from/share \
        --export to/share --no-root-squash --threads 1
}

fill() { # FILE
    : >"$1"
    dd if=/dev/urandom of="$1" bs=64k count=$((8 + RANDOM % 16)) seek=$((RANDOM % 8)) status=none
    dd if=/dev/urandom of="$1" bs=64k count=$((8 + RANDOM % 16)) seek=36 status=none
    truncate -s 4M "$1"
}

# Sets `word`, which copy is given, and `path`, where the bytes are.
place() { # from|to KIND
    local index=1 device=$FROM_DEVICE
    [[ $1 == from ]] || index=2 device=$TO_DEVICE
    case $2 in
    file) word=$1/share/file path=$word ;;
    fuse) word=fuse/file path=$word ;;
    pipe) word=- path=$1-pipe ;;
    device) word=$device path=$word ;;
    nfs3) word="nfs://127.0.0.1$SCRATCH/$1/share/file?version=3" path=$1/share/file ;;
    nfs4) word="nfs://127.0.0.1$SCRATCH/$1/share/file?proto=rdma" path=$1/share/file ;;
    *) word=$(server_url main "$2" "$index") path=$1/disk ;;
    esac
}

is_file() { # KIND
    [[ $1 == file || $1 == fuse || $1 == nfs? ]]
}

put() { # CONTENT KIND PATH
    ! is_file "$2" || rm -f "$3"
    dd if="$1" of="$3" bs=1M conv=notrunc,fsync status=none
}

start_copy() { # FROM_KIND FROM TO
    local input=/dev/null
    [[ $1 != pipe ]] || input="from-pipe"
    # A signal can come before the redirection below, and must not leave the last run's message.
    : >said
    "$PENSTOCK" copy --rate 12M --timeout 10 "${@:2}" < <(exec cat "$input") >to-pipe 2>said &
    copier=$!
}

# Some changes come too late to matter, and then the copy is of what was there before.
disturb() { # FAULT SOURCE_PATH
    case $1 in
    signal)
        local signals=(INT TERM HUP KILL)
        signal=${signals[RANDOM % 4]}
        kill -s "$signal" "$copier" 2>/dev/null || true
        ;;
    full) dd if=/dev/zero of=to/ballast bs=1M status=none 2>/dev/null || true ;;
    death) kill_server main && serve ;;
    change)
        fill changed
        dd if=changed of="$2" bs=4M conv=notrunc status=none
        ;;
    esac
}

judge() { # STATUS TO_KIND TO_PATH
    if (($1 == 0)); then
        cmp -s new "$3" || cmp changed "$3"
        return
    fi
    [[ $signal == KILL || ! -s said ]] || expect_match "$(cat said)" 'incomplete|nothing was written'
    [[ -z $signal || $signal == KILL || ! -s said ]] || expect_match "$(cat said)" "by SIG$signal"
    is_file "$2" || return 0
    if [[ -e old ]]; then
        # SIGKILL can come between the renaming and the exit.
        cmp -s old "$3" || { [[ $signal == KILL ]] && cmp new "$3"; }
    else
        [[ ! -e $3 ]] || { [[ $signal == KILL ]] && cmp new "$3"; }
    fi
}

run_once() { # FAULT FROM_KIND TO_KIND
    local word path from from_path status=0 signal='' copier
    echo "run: $*"
    rm -f old changed to/ballast to/{share,under}/file
    fill new
    place from "$2"
    from=$word from_path=$path
    put new "$2" "$from_path"
    place to "$3"
    if ! is_file "$3" || ((RANDOM % 4)); then
        fill old
        put old "$3" "$path"
    fi
    start_copy "$2" "$from" "$word"
    sleep "$((RANDOM % 300))e-3"
    disturb "$1" "$from_path"
    wait "$copier" || status=$?
    cat said
    expect_no_match "$(cat said)" 'Sanitizer|runtime error'
    judge "$status" "$3" "$path"
    ((status == 0)) || failures=$((failures + 1))
    rm -f to/ballast
    # Only the next copy can remove what a killed one has left, or one whose server was away.
    if is_file "$3" && { [[ $signal == KILL ]] || grep -q 'may be left' said; }; then
        rm -f to/{share,under}/file
        "$PENSTOCK" copy new "${word/proto=rdma/version=3}"
    fi
    wait_until 10 nothing_is_left
}

nothing_is_left() {
    [[ -z $(find to -name '.*') ]]
}

# In each round every source and every destination meets the fault, in a new pairing.
survives() { # FAULT SOURCE...
    local sources=("${@:2}") round index shift_by failures=0
    RANDOM=$((${SEED:-1} + ${#1}))
    serve
    for ((round = 0; round < ${ROUNDS:-2}; round++)); do
        shift_by=$RANDOM
        for index in "${!DESTINATIONS[@]}"; do
            run_once "$1" "${sources[(index + shift_by) % ${#sources[@]}]}" "${DESTINATIONS[index]}"
        done
    done
    [[ $1 == death ]] || ((failures > 0)) || fail "no fault came in time to matter"
}

a_server_that_stays_away_leaves_the_old_file() { # KIND
    local word path copier status=0
    serve
    fill new
    fill old
    place to "$1"
    put old "$1" "$path"
    start_copy file --rate 1M --timeout 1 new "$word"
    wait_until 30 has_partial_file
    kill_server main
    wait "$copier" || status=$?
    expect_equal "$status" 1
    expect_match "$(cat said)" 'penstock-partial.* may be left'
    cmp old "$path"
    serve
    "$PENSTOCK" copy new "$word"
    nothing_is_left
}

has_partial_file() {
    [[ -n $(find to -name '.*' -size +1k) ]]
}

after_case() {
    stop_all_servers && rm -rf main.state
}

make_ground
check "a signal leaves an exact copy or the old file" survives signal "${SOURCES[@]}"
check "a full disk leaves an exact copy or the old file" survives full "${SOURCES[@]}"
check "a server's death leaves an exact copy or the old file" survives death "${SOURCES[@]}"
check "a changed source leaves an exact copy or the old file" survives change file device nfs3 nfs4
check "a server that stays away leaves the old file, and the next copy tidies up" \
    a_server_that_stays_away_leaves_the_old_file nfs3
umount fuse
exec 8<&- 9<&-
umount --lazy from to
finish
