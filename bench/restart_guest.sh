# shellcheck shell=bash
# The guest's half of restart_bench.sh. Each figure is the longest that a read or write waited.
. "$ROOT/bench/guest_lib.sh"
WRITER=$BUILD/bench/steady_writer
. "$ROOT/tests/lab/restart_lib.sh"

restart() {
    control restart >/dev/null
}

stop_and_start() {
    at_server stop_server main
    serve_every_protocol
}

measure() { # PROTOCOL LABEL restart|stop_and_start
    "$3"
    record "$FABRIC: $2, ms" "$3" "$(longest_wait_ms "$1")"
}

with_host() { # PROTOCOL DELAY_SECONDS COMMAND...
    start_writer "$1" "$(attach "$1" "$2")"
    "${@:3}"
    stop_writer "$1"
    detach_everything
}

restart_and_compare() { # PROTOCOL
    each_round measure "$1" "$1" restart
    measure "$1" "$1" stop_and_start
}

with_defaults() { # PROTOCOL DELAY_SECONDS
    with_host "$1" "$2" restart_and_compare "$1"
}

# For a host whose own delay is the floor.
with_both_delays() { # PROTOCOL
    with_host "$1" 10 measure "$1" "$1 with its default reconnect_delay of 10" restart
    with_host "$1" 1 each_round measure "$1" "$1 with a reconnect_delay of 1" restart
}

use_fabric siw
serve_every_protocol
with_defaults iscsi 2
with_defaults nvme-tcp 10
with_defaults nfs3-tcp 0
with_defaults nfs4.2-tcp 0
with_defaults iser 2
with_defaults nvme-rdma 10
with_defaults nfs4.2-rdma 0
with_both_delays srp
at_server stop_server main
report "Linux's pause on TCP and the built-in iWARP, with the server outside the guest" none

use_fabric rxe
serve_every_protocol
with_defaults iser 2
with_defaults nfs4.2-rdma 0
with_both_delays nvme-rdma
with_both_delays srp
stop_server main
report "Linux's pause on soft-RoCE, with the server emulated too" none
