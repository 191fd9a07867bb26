# shellcheck shell=bash
# What the tests of `penstock disk` and `penstock export` share.
. "$(dirname "${BASH_SOURCE[0]}")/server_lib.sh"

NQN=nqn.2026-12.com.example:store
NVME_HOST=nqn.2026-12.com.example:host1
NVME_PORT=$(free_port) NFS_PORT=$(free_port) NFS_RDMA_PORT=$(free_port)
export NVME_HOST

after_case() { # STATUS
    (($1 == 0)) || show_logs
    local status=0
    rm -f hold
    stop_all_servers || status=1
    rm -rf main.state ./*.img ./*.d
    return "$status"
}

# As write_config, but with a subsystem too, and by default with no initiator.
write_whole_config() {
    write_config "${1:-}" "${2:-}" "${3:- }"
    cat >>"$CONFIG" <<EOF
subsystems: [{name: "$NQN", portals: [{listen: "127.0.0.1:$NVME_PORT"}]}]
nfs: {port: $NFS_PORT, rdma_port: $NFS_RDMA_PORT}
exports: [${4:-}]
EOF
}

start() {
    start_server main --config "$CONFIG" --threads 2 "$@"
}

serve() { # [DISKS [LUNS [INITIATORS [EXPORTS]]]]
    write_whole_config "$@"
    start
}

crash_and_restart() {
    kill_server main
    start
}

# Runs a subcommand of disk or export, and prints its JSON.
ask() {
    "$PENSTOCK" "$@" --state main.state --json
}

expect_field() { # JQ_FILTER VALUE ARGUMENT...
    local answer
    answer=$(ask "${@:3}")
    expect_equal "$(jq -c "$1" <<<"$answer")" "$2"
}

changes() { # ARGUMENT...: the first time, and not the second
    expect_field .changed true "$@"
    expect_field .changed false "$@"
}

everything() {
    control config --secrets
    find main.state -type f -regex '.*/\(provisioned\|media\)/.*' -exec cksum {} + | sort
    find . -maxdepth 1 -name '*.img' -printf '%p %s\n' | sort
}

refuses() { # STATUS REGEX ARGUMENT...: and changes nothing
    local before
    before=$(everything)
    expect_refusal "$@" --state main.state
    expect_equal "$(everything)" "$before"
}

create() { # NAME [OPTION]...
    ask disk create "$1" --path "$1.img" --size 4M "${@:2}" >/dev/null
}

# Prints the LUN.
map() { # NAME HOST [OPTION]...
    ask disk map "$1" --target "$TARGET" --host "$2" "${@:3}" | jq -e .lun
}

unmap() { # NAME HOST [OPTION]...
    ask disk unmap "$1" --target "$TARGET" --host "$2" "${@:3}" >/dev/null
}

# The numbers that libiscsi finds, on one line.
luns_of() { # HOST
    iscsi-ls -s -i "$1" "iscsi://127.0.0.1:$PORT" | sed -n 's/^Lun:\([0-9]*\) .*/\1/p' | sort -n | xargs
}

serial_seen_by() { # HOST LUN_URL
    iscsi-inq -i "$1" -e 1 -c 128 "$2" | sed -n 's/^Unit Serial Number:\[\(.*\)\]$/\1/p' | grep .
}

expect_disk_at() { # HOST LUN NAME
    expect_equal "$(serial_seen_by "$1" "$LUN/$2")" "$(ask disk show "$3" | jq -r .serial)"
}
