# shellcheck shell=bash
# What the tests of two gateways, a and b, share. Needs lib.sh.
. "$ROOT/tests/support/ceph.sh"
. "$ROOT/tests/interop/controller_lib.sh"

GATEWAY_TARGET=iqn.2026-12.test:gateway
GATEWAY_SUBSYSTEM=nqn.2026-12.test:gateway
declare -A port=([a]=$(free_port) [b]=$(free_port))
trap 'stop_ceph; clean_up' EXIT
cd "$SCRATCH" || exit

after_case() {
    local status=0
    (($1 == 0)) || { show_logs && tail -n 20 "$SCRATCH/ceph.said"; }
    stop_all_servers || status=1
    rm -rf "$SCRATCH"/{stop,*.state,*.log}
    return "$status"
}

url() { # GATEWAY [SCHEME [LUN]]
    echo "${2:-iscsi}://127.0.0.1:${port[$1]}/$GATEWAY_TARGET/${3:-0}"
}

nvme_url() { # GATEWAY
    echo "nvme+tcp://127.0.0.1:$((port[$1] + 2))/$GATEWAY_SUBSYSTEM/1"
}

controller() { # NAME GATEWAY
    start_controller "$1" $((port[$2] + 2)) "$GATEWAY_SUBSYSTEM"
}

is_online() { # GATEWAY
    iscsi-readcapacity16 "$(url "$1")" &>/dev/null
}

gateway() { # NAME IMAGE [DISK_KEYS]
    start_gateway "$1" "$2" 127.0.0.1 "${port[$1]}" "${@:3}"
}

two_gateways() { # IMAGE [SIZE]
    create_image "$1" "${2:-64M}"
    gateway a "$1"
    wait_until 60 is_online a
    gateway b "$1"
    wait_until 60 is_online b
}

io() { # GATEWAY COMMAND
    qemu-io -f raw -c "$2" "$(url "$1")"
}
