#!/usr/bin/env bash
# What NVMe controllers cost a real server, on TCP and on the built-in iWARP.
. "$(dirname "$0")/lib.sh"

PROGRAMS=$BUILD/tests/interop
NQN=nqn.2026-12.test:store
NVME_PORT=$(free_port)
IDLE_HOSTS=100
cd "$SCRATCH" || exit

after_case() { # STATUS
    (($1 == 0)) || show_logs
    rm -f stop
    stop_all_servers
}

serve_with() { # ARGUMENT...
    start_server main ram:128M --threads 2 --rdma builtin --port "$(free_port)" \
        --nvme-port "$NVME_PORT" --nqn "$NQN" "$@"
}

memory_status() { # FIELD
    "$PENSTOCK" status --state main.state --json | jq -r ".memory.$1"
}

memory_is() { # FIELD VALUE
    [[ $(memory_status "$1") == "$2" ]]
}

all_progress_at_the_limit() { # SCHEME
    serve_with --memory 16M
    expect_match "$("$PROGRAMS/crowd" press "$(server_url main "${1/+/.}")" builtin 200 1024 1 1 2>/dev/null)" \
        '^[1-9][0-9] connections'
    expect_match "$(server_log main)" 'refused .* memory limit of 16 MiB; raise it \(--memory'
    (($(memory_status high_water_bytes) > 10 << 20 && $(memory_status high_water_bytes) <= 16 << 20))
    wait_until 30 memory_is used_bytes 0
}

anonymous_kib() {
    awk '$1 == "RssAnon:" { print $2 }' "/proc/$(process_id main)/status"
}

# Each host does a little I/O, and is then idle.
start_hosts() { # SCHEME
    start_process hosts "$PROGRAMS/crowd" press "$(server_url main "${1/+/.}")" builtin \
        "$IDLE_HOSTS" 4 1 1 stop
    wait_until 100 grep -q rounds hosts.out
}

start_admin_queues() { # rdma|tcp
    start_process hosts "$PROGRAMS/admin_queues" "$1" "$NVME_PORT" "$NQN" "$IDLE_HOSTS" stop
    wait_until 100 grep -q connections hosts.out
}

# Sets RESERVED_KIB and RESIDENT_KIB to what each of the hosts that the command starts adds.
measure() { # COMMAND...
    local before_kib
    ASAN_OPTIONS=${ASAN_OPTIONS:-}:quarantine_size_mb=0 serve_with --memory 8G
    before_kib=$(anonymous_kib)
    "$@"
    expect_match "$(<hosts.out)" "^$IDLE_HOSTS connections"
    RESERVED_KIB=$(($(memory_status reserved_bytes) / 1024 / IDLE_HOSTS))
    RESIDENT_KIB=$((($(anonymous_kib) - before_kib) / IDLE_HOSTS))
    echo "$*: each reserves $RESERVED_KIB KiB, and keeps $RESIDENT_KIB KiB resident"
    touch stop
    wait_until 100 process_ended hosts
    expect_equal "$(end_process hosts)" 0
    stop_server main
    rm stop
}

# The library's controller has an admin queue and one I/O queue.
a_queue_costs_no_more_than_an_iser_connection() {
    local transport iser_reserved_kib iser_resident_kib admin_kib
    measure start_hosts iser
    iser_reserved_kib=$RESERVED_KIB iser_resident_kib=$RESIDENT_KIB
    for transport in rdma tcp; do
        measure start_admin_queues "$transport"
        admin_kib=$RESIDENT_KIB
        measure start_hosts "nvme+$transport"
        ((RESERVED_KIB <= iser_reserved_kib))
        ((admin_kib <= iser_resident_kib && RESIDENT_KIB - admin_kib <= iser_resident_kib))
    done
}

for scheme in nvme+rdma nvme+tcp; do
    check "$scheme: at the limit, hosts are refused and all I/O goes on" all_progress_at_the_limit "$scheme"
done
check "an idle queue costs no more than an iSER connection" a_queue_costs_no_more_than_an_iser_connection
finish
