# shellcheck shell=bash
# What the tests of the server, its configuration and its control commands share.
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

TARGET=iqn.2026-12.com.example:store
HOST1=iqn.2026-12.com.example:host1
HOST2=iqn.2026-12.com.example:host2
PORT=$(free_port)
CONFIG=$SCRATCH/penstock.yaml
PORTAL="{listen: \"127.0.0.1:$PORT\"}"
LUN=iscsi://127.0.0.1:$PORT/$TARGET
export HOST1 HOST2 LUN
cd "$SCRATCH" || exit

# A failed case must not leave its server in the way of the next.
after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && rm -rf "$SCRATCH"/*.state/media # the next case brings other disks
}

# expect_refusal STATUS REGEX ARGUMENT...: penstock exits so, with one message and no output.
expect_refusal() {
    local status=0
    timeout 60 "$PENSTOCK" "${@:3}" >refusal.out 2>refusal.err || status=$?
    expect_match "$(cat refusal.err)" "$2"
    expect_equal "$status" "$1"
    expect_equal "$(grep -vcE ' uses |warning' refusal.err)" 1
    expect_equal "$(cat refusal.out)" ""
}

# write_config DISKS LUNS [INITIATORS [PORTALS]]: one target, from YAML lists without their brackets.
write_config() {
    cat >"$CONFIG" <<EOF
version: 1
disks: [$1]
targets:
  - name: $TARGET
    portals: [${4:-$PORTAL}]
    luns: [$2]
    initiators: [${3:-"{name: '*'}"}]
EOF
}

serial_of() { # URL
    iscsi-inq -e 1 -c 128 "$1" | sed -n 's/^Unit Serial Number:\[\(.*\)\]$/\1/p' | grep .
}

size_of() { # URL
    iscsi-readcapacity16 -s "$1"
}

has_size() { # URL BYTES
    [[ $(size_of "$1" 2>/dev/null) == "$2" ]]
}

logged() { # REGEX
    has_logged main "$1"
}

control() { # COMMAND ARGUMENT...
    "$PENSTOCK" "$1" --state main.state "${@:2}"
}

status_of() { # JQ_FILTER
    control status --json | jq -r "$1"
}

# This server's syncs wait or fail as held_sync.c describes.
start_with_held_syncs() { # ARGUMENT...
    local sanitiser
    sanitiser=$(ldd "$PENSTOCK" | awk '/lib[at]san/ { print $3 ":" }')
    rm -f {hold,fail}{,_fsync}
    SERVER_WRAPPER="env LD_PRELOAD=$sanitiser$BUILD/tests/interop/held_sync.so" \
        start_server main --config "$CONFIG" "$@"
}

run_session() { # NAME HOST
    exec "$BUILD/tests/interop/held_session" "127.0.0.1:$PORT" "$TARGET" "$2" <>"$1.in" 1<>"$1.answers"
}

# hold NAME HOST: logs in and stays, for `expect_answers` to use.
hold() {
    rm -f "$1".{in,answers}
    mkfifo "$1".{in,answers}
    start_process "$1" run_session "$@"
    expect_equal "$(next_answer "$1")" good
}

next_answer() { # NAME
    local answer
    read -r -t 60 answer <>"$1.answers"
    echo "$answer"
}

# expect_answers NAME COMMAND ANSWER...: repeats a command of held_session, once for each answer.
expect_answers() {
    local expected
    for expected in "${@:3}"; do
        echo "$2" 1<>"$1.in"
        expect_equal "$2: $(next_answer "$1")" "$2: $expected"
    done
}
