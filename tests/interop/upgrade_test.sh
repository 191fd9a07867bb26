#!/usr/bin/env bash
# What an upgrade meets on a real machine: the packages' script, with a mock of systemctl, the unit's
# sandbox, and rpcbind.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

UNIT=$ROOT/packaging/penstock.service.in

if ((EUID != 0)) || ! unshare --net --mount true 2>/dev/null; then
    skip "an upgrade under systemd" "it needs root, for a private /etc and /var/lib"
    finish
fi
PEERS=$(peer_root nfs-common rpcbind) || exit
enter_private_network "$@"
cd "$SCRATCH" || exit
mkdir bin upper work
mount -t overlay -o "lowerdir=/etc,upperdir=upper,workdir=work" etc /etc
mount -t tmpfs lib /var/lib
mkdir -p /run/systemd/system /etc/penstock
# shellcheck disable=SC2016 # The script expands it.
printf '#!/bin/sh\n[ "$1" = list-units ] && cat %s/units\n' "$SCRATCH" | install /dev/stdin bin/systemctl
printf '#!/bin/sh\n[ ! -e %s/forbidden ] || exit 101\n' "$SCRATCH" | install /dev/stdin policy
[[ ! -e /usr/sbin/policy-rc.d ]] || mount --bind policy /usr/sbin/policy-rc.d
ln -s "$PENSTOCK" bin/penstock
PATH=$SCRATCH/bin:$PATH

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && rm -rf units forbidden /etc/penstock/* /var/lib/penstock*
}

start_unit() { # UNIT DISK_SETTINGS
    local name=${1#penstock@}
    echo "{version: 1, disks: [{name: a, $2}]}" >"/etc/penstock/$name.yaml"
    start_server "$name" --config "/etc/penstock/$name.yaml" --state "/var/lib/${1/@/-}"
    echo "$1.service loaded active running Penstock storage server" >>units
}

start_unit_with_file() { # UNIT
    start_unit "$1" "path: $SCRATCH/$1.img, size: 1M, create: true"
}

upgrade() {
    "$ROOT/packaging/after-upgrade" >output 2>&1
}

has_restarted() { # NAME
    has_logged "$1" 'has taken over'
}

only_safe_servers_restart() {
    start_unit penstock@ram 'ram: 1M'
    start_unit_with_file penstock@edited
    start_unit_with_file penstock
    start_unit_with_file penstock@second
    sed -i 's/size: 1M/size: 2M/' /etc/penstock/edited.yaml
    upgrade
    has_restarted penstock
    has_restarted second
    expect_failure has_restarted ram
    expect_failure has_restarted edited
    expect_equal "$(stat -c %s penstock@edited.img)" 1048576
    expect_match "$(<output)" 'would lose the content of the RAM disk'
    expect_equal "$(grep -oE 'systemctl restart [a-z@.]*' output)" \
        "$(printf 'systemctl restart penstock@%s.service\n' ram edited)"
}

# It answers as release 0.1 does.
an_older_server_is_left_running() {
    mkdir /var/lib/penstock
    echo '{version: 1}' >/etc/penstock/penstock.yaml
    echo 'penstock.service loaded active running Penstock storage server' >units
    install /dev/stdin older <<'END'
#!/bin/bash
read -r request
if [[ $request == *'"dry_run":true'* ]]; then
    echo '{"lines": ["no difference"]}'
else
    echo '{"lines": [], "error": "the running server does not know this command", "status": 1}'
fi
END
    start_process older socat UNIX-LISTEN:/var/lib/penstock/control,fork EXEC:./older
    wait_until 30 test -S /var/lib/penstock/control
    upgrade
    expect_match "$(<output)" 'does not know this command'
    expect_match "$(<output)" 'systemctl restart penstock.service'
}

a_restart_can_be_forbidden() { # FILE
    start_unit_with_file penstock
    touch "$1"
    upgrade
    expect_failure has_restarted penstock
    expect_match "$(<output)" 'penstock restart'
}

udp_sockets() {
    ss -Hlunep | grep "pid=$(process_id main)," | awk '{ print $4, $7 }' | grep -E ':(2049|3935) ' | sort
}

udp_sockets_and_rpcbinds_entries_stay() {
    local sockets
    hide_iwpmd
    ip address add 192.0.2.1/32 dev lo
    start_rpcbind "$PEERS"
    mkdir export
    cp "$PENSTOCK" program
    PENSTOCK=./program start_server main --export export --listen 192.0.2.1 --allow all --rdma builtin
    sockets=$(udp_sockets)
    expect_equal "$(grep -c ino: <<<"$sockets")" 3
    printf '#!/bin/bash\nLD_LIBRARY_PATH=%q %q -p >listed\nexec %q "$@"\n' \
        "$PEERS/usr/lib/x86_64-linux-gnu" "$PEERS/usr/sbin/rpcinfo" "$PENSTOCK" |
        install /dev/stdin program
    penstock restart --state main.state
    expect_equal "$(udp_sockets)" "$sockets"
    expect_match "$(<listed)" '100003 +3 +tcp +2049'
    expect_no_match "$(server_log main)" 'warning.*(rpcbind|UDP)'
}

allowed_calls() { # NAME...
    local name
    for name; do
        # shellcheck disable=SC2046 # They are words.
        case $name in
        @*) allowed_calls $(systemd-analyze syscall-filter "$name" | sed -n 's/^ \+\([^# ]*\)$/\1/p') ;;
        *) echo "$name" ;;
        esac
    done
}

# The unit's capabilities are enforced, and its system calls are compared with a trace.
a_restart_keeps_within_the_unit() {
    local capabilities filter
    capabilities=$(sed -n 's/^CapabilityBoundingSet=//p' "$UNIT" | xargs -n 1 | sed 's/CAP_/,+/' |
        tr -d '\n' | tr '[:upper:]' '[:lower:]')
    read -ra filter < <(sed -n 's/^SystemCallFilter=//p' "$UNIT")
    ASAN_OPTIONS=detect_leaks=0 \
        SERVER_WRAPPER="setpriv --no-new-privs --bounding-set -all$capabilities strace -D -f -o trace" \
        start_unit_with_file penstock
    penstock restart
    stop_server penstock
    wait_until 30 grep -q memfd_create trace
    expect_equal "$(sed -n 's/^[0-9]* *\([a-z_0-9]*\)(.*/\1/p' trace | sort -u |
        grep -vxFf <(allowed_calls "${filter[@]}"))" ''
}

check "an upgrade restarts only the servers that lose and change nothing" only_safe_servers_restart
check "UDP sockets and rpcbind's entries stay" udp_sockets_and_rpcbinds_entries_stay
check "an older server is left running" an_older_server_is_left_running
check "a file forbids the restart" a_restart_can_be_forbidden /etc/penstock/no-restart-on-upgrade
if [[ -e /usr/sbin/policy-rc.d ]]; then
    check "policy-rc.d forbids the restart" a_restart_can_be_forbidden forbidden
else
    skip "policy-rc.d forbids the restart" "this machine has none to stand in for"
fi
if command -v systemd-analyze >/dev/null; then
    check "a restart keeps within the unit's sandbox" a_restart_keeps_within_the_unit
else
    skip "a restart keeps within the unit's sandbox" "systemd-analyze is not installed"
fi
finish
