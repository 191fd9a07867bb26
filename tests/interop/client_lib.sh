# shellcheck shell=bash
# What the tests of the client and its tools share. Each case starts with no server and no file.
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"
. "$ROOT/tests/support/peers.sh"

WORK=$SCRATCH/work
mkdir "$WORK"
cd "$WORK" || exit

after_case() {
    local status=0
    stop_all_servers || status=1
    find "$WORK" -mindepth 1 -delete
    rm -rf "$SCRATCH"/*.state/media # with the disks that it describes
    return "$status"
}

# Serves a new sparse file, disk.img, as the server "main".
serve_file() { # SIZE ARGUMENT...
    truncate -s "$1" disk.img
    start_server main disk.img --port "$(free_port)" "${@:2}"
}

# Writes that many random MiB into a file, which may exist, from the given MiB on.
put_noise() { # FILE MIB [AT_MIB]
    dd if=/dev/urandom of="$1" bs=1M count="$2" seek="${3:-0}" conv=notrunc status=none
}

allocated_kib() { # FILE
    du -k "$1" | cut -f1
}

# Runs penstock, which must exit with that status and say that on standard error.
expect_refusal() { # STATUS EXTENDED_REGEX ARGUMENT...
    local status=0
    "$PENSTOCK" "${@:3}" >"$SCRATCH/said" 2>"$SCRATCH/complaint" || status=$?
    expect_match "$(cat "$SCRATCH/complaint")" "$2"
    expect_no_match "$(cat "$SCRATCH/said" "$SCRATCH/complaint")" 'Sanitizer|runtime error|hush'
    expect_equal "$status" "$1"
}
