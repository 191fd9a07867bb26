# shellcheck shell=bash
# What the tests of our NVMe target share. They source it in place of lib.sh.
. "$ROOT/tests/lab/lib.sh"

SUBSYSTEM=nqn.2026-12.test:penstock

# use_nvme_fabric tcp|siw|siw-inside|rxe: as use_fabric, and sets TRANSPORT. On tcp the server is
# outside the guest.
use_nvme_fabric() {
    TRANSPORT=rdma
    [[ $1 != tcp ]] || TRANSPORT=tcp
    use_fabric "${1/tcp/siw}"
}

serve_nvme() { # SERVE_ARGUMENT...
    serve main --nvme-port 4420 --nqn "$SUBSYSTEM" "$@"
}

# serve_subsystem DISKS NAMESPACES [HOSTS]: three YAML lists, each of which gets a line.
serve_subsystem() {
    serve_config <<EOF
version: 1
disks: $1
subsystems:
  - name: $SUBSYSTEM
    portals: [{listen: "$ADDRESS:4420", protocols: [rdma, tcp]}]
    namespaces: $2
    hosts: ${3:-[{name: \"*\"\}]}
EOF
}

connect() { # [OPTION...]
    nvme_connect "$TRANSPORT" "$ADDRESS:4420" "$SUBSYSTEM" "$@"
}

# Disconnects and stops the server, and checks that neither end saw an error, a reconnection or a
# violation of the strict device's limits. The kernel's log comes first, because Linux reports a
# keep-alive that its own disconnection cancels as a failure.
stop_after_clean_nvme_run() {
    expect_no_kernel_message 'error, dev|nvme.*([Ee]rror|[Ff]ail|timeout|[Rr]econnect|digest)'
    detach_everything
    at_server stop_server main
    expect_no_match "$(at_server server_log main)" 'violation|aborts=[1-9]|errors=[1-9]'
}

# Multipath gives each namespace a hidden disk for each controller.
path_of() { # CONTROLLER
    local paths=("/sys/class/nvme/$1"/nvme*c*n*)
    [[ -d ${paths[0]} ]] && echo "${paths[0]##*/}"
}

ana_state_is() { # PATH STATE
    [[ $(<"/sys/block/$1/ana_state") == "$2" ]]
}

# Waits for 2 MiB more to be written to a disk or a path.
expect_writes() { # DISK
    wait_until 60 has_written "$1" $(($(sectors_written "$1") + 4096))
}

start_load() { # FILE SIZE
    verify_until_told "$@" &
    LOAD=$!
    trap 'touch "$SCRATCH/enough"' EXIT
}

finish_load() {
    touch "$SCRATCH/enough"
    wait "$LOAD"
}

# expect_nvme_status TEXT ARGUMENT...: nvme-cli must fail with the status that it describes so.
expect_nvme_status() {
    local output
    if output=$(nvme "${@:2}" 2>&1); then fail "expected a failure from: nvme ${*:2}"; fi
    expect_match "$output" "$1"
}

# expect_json FILTER ARGUMENT...: the jq filter must hold for what nvme-cli prints.
expect_json() {
    local output
    output=$(nvme "${@:2}" --output-format=json)
    jq -e "$1" <<<"$output" >/dev/null || fail "expected $1 in: $(jq -c . <<<"$output")"
}
