# shellcheck shell=bash
# Two gateways in a private network, where a test can cut their connections to Ceph. Needs lib.sh.
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "gateways that are cut off from Ceph" "they need root, to cut a connection"
    finish
fi
ceph_root >/dev/null # while there is still a network
enter_private_network "$@"
. "$ROOT/tests/interop/ceph_lib.sh"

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
