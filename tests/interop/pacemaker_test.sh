#!/usr/bin/env bash
# The commands of docs/guide/failover.md, run by pcs on a file, and judged by Pacemaker's scheduler.
# timeout: 900
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

PAGE=$ROOT/docs/guide/failover.md
PEERS=$(peer_root pacemaker pacemaker-cli-utils pcs resource-agents fence-agents drbd-utils) || exit
AS_ROOT=()
((EUID == 0)) || AS_ROOT=(--map-root-user)
cd "$SCRATCH" || exit

# Runs a command as if Pacemaker and the agent were installed.
with_pacemaker() { # COMMAND...
    install -D "$ROOT/packaging/ocf/penstock" agent/lib/ocf/resource.d/penstock/penstock
    # shellcheck disable=SC2016
    PATH=$PATH:/usr/sbin unshare --mount --net --uts --pid --fork --mount-proc \
        "${AS_ROOT[@]}" bash -ec '
        mount -t overlay -o "lowerdir=$PWD/agent:$0/usr:/usr" overlay /usr
        mount -t tmpfs run /run
        mount -t tmpfs log /var/log
        mount -t tmpfs state /var/lib
        hostname alpha
        exec "$@"' "$PEERS" "$@"
}

# Prints the blocks of code in that language under that heading.
code_under() { # HEADING LANGUAGE
    awk -v heading="$1" -v fence="\`\`\`$2" '/^##/ { is_found = substr($0, index($0, " ") + 1) == heading }
        /^```/ { is_inside = !is_inside; is_wanted = is_found && is_inside && $0 == fence; next }
        is_wanted' "$PAGE" | grep .
}

make_cluster() { # HEADING_OF_THE_STORE
    with_pacemaker cibadmin --empty |
        sed 's|<nodes/>|<nodes><node id="1" uname="alpha"/><node id="2" uname="beta"/></nodes>|
            s|<cib |&have-quorum="1" |' >cib.xml
    {
        echo 'pcs() { command pcs -f cib.xml "$@"; }'
        code_under 'Setting up fencing' sh
        code_under "$1" sh
        code_under 'Adding the address and the server' sh
    } >commands
    with_pacemaker bash -e commands
}

# A node that has not yet joined would earn a warning.
expect_valid() {
    with_pacemaker crm_verify --xml-file cib.xml -VV
}

# Prints what Pacemaker does to the store, in order, and saves the outcome.
simulate() { # OPTION...
    with_pacemaker crm_simulate --xml-file cib.xml --simulate --save-output next.xml "$@" |
        sed -nE '/store-drbd +start/d
            s/.*Resource action: (store-[a-z]+) +(start|stop|promote) on ([a-z]+)/\2 \1 \3/p
            s/.*Fencing ([a-z]+).*/fence \1/p' | paste -sd,
    mv next.xml cib.xml
}

starts_on() { # NODE
    echo "start store-files $1,start store-address $1,start store-server $1"
}

a_shelf_moves_in_order() {
    make_cluster 'On a shared shelf'
    expect_equal "$(simulate --node-up alpha)" "fence beta,$(starts_on alpha)"
    expect_equal "$(simulate --node-up beta)" ""
    expect_valid
    expect_equal "$(simulate --node-fail alpha)" "fence alpha,$(starts_on beta)"
    expect_equal "$(simulate --node-up alpha)" ""
    with_pacemaker pcs -f cib.xml node standby beta
    expect_equal "$(simulate)" \
        "stop store-server beta,stop store-address beta,stop store-files beta,$(starts_on alpha)"
}

# DRBD's agent would set these scores, once a node's data is up to date.
allow_promotion() { # NODE SCORE
    with_pacemaker pcs -f cib.xml node attribute "$1" "master-store-drbd=$2"
}

drbd_is_promoted_first() {
    make_cluster 'On DRBD'
    expect_equal "$(simulate --node-up alpha --node-up beta)" ""
    expect_valid
    allow_promotion alpha 10000
    allow_promotion beta 1000
    expect_equal "$(simulate)" "promote store-drbd alpha,$(starts_on alpha)"
    expect_equal "$(simulate --node-fail alpha)" "fence alpha,promote store-drbd beta,$(starts_on beta)"
}

the_files_are_valid() {
    code_under 'Making the store' yaml >penstock.yaml
    "$PENSTOCK" check penstock.yaml
    code_under 'On DRBD' '' >store.res
    expect_match "$(with_pacemaker env DRBD_DRIVER_VERSION_OVERRIDE=9.2.0 drbdadm -c store.res dump store)" \
        'fencing +resource-and-stonith'
}

has_leader() {
    [[ $(crm_mon -1 2>&1) == *'Current DC: alpha'* ]]
}

# All its processes end with the namespace. Pacemaker's daemons change to their own user.
start_one_node() {
    mount -t tmpfs shm /dev/shm
    ip link set lo up
    { cat /etc/passwd && echo 'hacluster:x:189:189::/var/lib/pacemaker:/bin/false'; } >/run/passwd
    { cat /etc/group && echo 'haclient:x:189:'; } >/run/group
    mount --bind /run/passwd /etc/passwd
    mount --bind /run/group /etc/group
    install -d -o hacluster -g haclient /var/lib/pacemaker/{,cib,cores,pengine} /var/log/pacemaker
    mkdir /var/lib/corosync
    cat >/run/corosync.conf <<'END'
totem {
    version: 2
    cluster_name: test
    transport: udpu
}
system {
    move_to_root_cgroup: no
    sched_rr: no
}
resources {
    watchdog_device: off
}
quorum {
    provider: corosync_votequorum
}
nodelist {
    node {
        name: alpha
        nodeid: 1
        ring0_addr: 127.0.0.1
    }
}
END
    corosync -f -c /run/corosync.conf &>corosync.log &
    wait_until 60 corosync-quorumtool -s &>/dev/null
    pacemakerd &>pacemaker.log &
    wait_until 120 has_leader
    pcs property set stonith-enabled=false
}

server_id() {
    "$PENSTOCK" status --json --state /run/state 2>/dev/null | jq .pid | grep .
}

is_served_by_another() { # PID
    local pid
    pid=$(server_id) && [[ $pid != "$1" ]]
}

run_under_pacemaker() {
    local pid
    start_one_node
    mkdir /run/state
    echo '{version: 1, disks: [{name: a, path: a.img, size: 1M, create: true}]}' >/run/penstock.yaml
    pcs resource create server ocf:penstock:penstock config=/run/penstock.yaml state=/run/state \
        binary="$PENSTOCK" log="$PWD/server.log" op monitor interval=2s --wait=120
    pid=$(server_id)
    kill -s KILL "$pid"
    wait_until 60 is_served_by_another "$pid"
    expect_match "$(crm_mon -1)" 'the server has died'
    pcs resource disable server --wait=120
    flock --nonblock /run/state/lock true
}

pacemaker_restarts_a_dead_server() {
    PENSTOCK=$PENSTOCK with_pacemaker bash -ec "POLL_SECONDS=0.5; $(declare -f); run_under_pacemaker"
}

if [[ -n ${SLOW:-} ]] && ((EUID == 0)); then
    check "a running Pacemaker starts, restarts and stops the server" pacemaker_restarts_a_dead_server
else
    skip "a running Pacemaker starts, restarts and stops the server" "it runs as root, with SLOW=1"
fi
if with_pacemaker true; then
    check "a shelf: fencing comes first, and the group moves in order" a_shelf_moves_in_order
    check "DRBD: fencing and promotion come first" drbd_is_promoted_first
    check "Penstock and drbdadm accept the page's files" the_files_are_valid
else
    skip "Pacemaker accepts the recipe" "this user cannot mount an overlay in a namespace"
fi
finish
