#!/usr/bin/env bash
# What NVMe controllers cost a real server, on TCP and on the built-in iWARP.
. "$(dirname "$0")/lib.sh"

CROWD=$BUILD/tests/interop/crowd
IDLE_HOSTS=100
cd "$SCRATCH" || exit

after_case() { # STATUS
    (($1 == 0)) || show_logs
    rm -f stop
    stop_all_servers
}

serve_with() { # ARGUMENT...
    start_server main ram:128M --threads 2 --rdma builtin --port "$(free_port)" \
        --nvme-port "$(free_port)" "$@"
}

memory_status() { # FIELD
    "$PENSTOCK" status --state main.state --json | jq -r ".memory.$1"
}

memory_is() { # FIELD VALUE
    [[ $(memory_status "$1") == "$2" ]]
}

all_progress_at_the_limit() { # SCHEME
    serve_with --memory 16M
    expect_match "$("$CROWD" press "$(server_url main "${1/+/.}")" builtin 200 1024 1 1 2>/dev/null)" \
        '^[1-9][0-9] connections'
    expect_match "$(server_log main)" 'refused .* memory limit of 16 MiB; raise it \(--memory'
    (($(memory_status high_water_bytes) > 10 << 20 && $(memory_status high_water_bytes) <= 16 << 20))
    wait_until 30 memory_is used_bytes 0
}

anonymous_kib() {
    awk '$1 == "RssAnon:" { print $2 }' "/proc/$(process_id main)/status"
}

# Sets RESERVED_KIB and RESIDENT_KIB, for one host that has done a little I/O and is now idle.
measure_idle_hosts() { # SCHEME
    local before_kib
    ASAN_OPTIONS=${ASAN_OPTIONS:-}:quarantine_size_mb=0 serve_with --memory 8G
    before_kib=$(anonymous_kib)
    start_process crowd "$CROWD" press "$(server_url main "${1/+/.}")" builtin "$IDLE_HOSTS" 4 1 1 stop
    wait_until 100 grep -q rounds crowd.out
    expect_match "$(<crowd.out)" "^$IDLE_HOSTS connections"
    RESERVED_KIB=$(($(memory_status reserved_bytes) / 1024 / IDLE_HOSTS))
    RESIDENT_KIB=$((($(anonymous_kib) - before_kib) / IDLE_HOSTS))
    echo "$1: each host reserves $RESERVED_KIB KiB, and keeps $RESIDENT_KIB KiB resident"
    touch stop
    wait_until 100 process_ended crowd
    expect_equal "$(end_process crowd)" 0
    stop_server main
    rm stop
}

# The library's controller has two queues.
a_queue_costs_no_more_than_an_iser_connection() {
    local scheme reserved_kib resident_kib
    measure_idle_hosts iser
    reserved_kib=$RESERVED_KIB resident_kib=$RESIDENT_KIB
    for scheme in nvme+rdma nvme+tcp; do
        measure_idle_hosts "$scheme"
        ((RESERVED_KIB <= reserved_kib && RESIDENT_KIB / 2 <= resident_kib))
    done
}

for scheme in nvme+rdma nvme+tcp; do
    check "$scheme: at the limit, hosts are refused and all I/O goes on" all_progress_at_the_limit "$scheme"
done
check "an idle queue costs no more than an iSER connection" a_queue_costs_no_more_than_an_iser_connection
finish
