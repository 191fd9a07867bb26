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

# ---- Cutting connections, in a private network ----

# Rules come after the table of local addresses, unless that is moved.
start_ceph_to_cut() {
    ip rule add preference 2 lookup local && ip rule delete preference 0
    CEPH_OSDS=2 start_ceph && in_ceph ceph osd set nodown
}

osd_of() { # OBJECT
    in_ceph ceph osd map rbd "$1" --format json | jq .acting_primary
}

# Sets `membership_osd` and `other_osd`, and `offset`, which lies on the latter. The pool has few
# placement groups, unevenly shared, so it takes an image of 128 objects to be sure of one there.
# shellcheck disable=SC2034
locate_objects() { # IMAGE
    local id number
    id=$(in_ceph rbd info --format json "$1" | jq -r .id)
    membership_osd=$(osd_of "penstock_gateways.$id") other_osd=$((1 - membership_osd))
    for number in {0..127}; do
        offset=$((number * 4))M
        [[ $(osd_of "$(printf 'rbd_data.%s.%016x' "$id" "$number")") != "$other_osd" ]] || return 0
    done
    fail "all of the image lies on one OSD"
}

# The rule drops what the gateway sends to that OSD, and TCP sends it again once the rule has gone.
cut_off() { # GATEWAY OSD
    local address source
    address=$(in_ceph ceph osd find "$2" --format json | jq -r '.addrs.addrvec[0].addr')
    source=$(ss -Htnp dst "$address" | awk "/pid=$(process_id "$1"),/ { print \$4 }")
    ip rule add preference 1 ipproto tcp sport "${source##*:}" blackhole
}

reconnect_all() {
    while ip rule delete preference 1 2>/dev/null; do :; done
}
