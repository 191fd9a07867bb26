#!/usr/bin/env bash
# The log's priorities, as a real systemd-journald records them. It runs in namespaces of its own.
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"

if unshare --net --mount true 2>/dev/null; then
    SYSTEMD=$(peer_root systemd) || exit
    cd "$OLDPWD" && enter_private_network "$@"
    cd "$SCRATCH" || exit
fi

write_config '{name: a, ram: 1M}, {name: b, path: missing.img}' '{lun: 0, disk: a}' "{name: $HOST1}"

# With a namespace of the journal's own, it reads neither the kernel's log nor the audit log.
start_journal() {
    mount -t tmpfs none /var/log
    [[ -s /etc/machine-id ]] || {
        tr -d - </proc/sys/kernel/random/uuid >machine-id
        mount --bind machine-id /etc/machine-id
    }
    mkdir -p /run/systemd/journal
    export LD_LIBRARY_PATH=$SYSTEMD/usr/lib/x86_64-linux-gnu/systemd:$SYSTEMD/usr/lib/x86_64-linux-gnu
    export PATH=$SYSTEMD/usr/bin:$PATH
    start_process journald env SYSTEMD_LOG_TARGET=console RUNTIME_DIRECTORY=/run/systemd/journal \
        "$SYSTEMD/usr/lib/systemd/systemd-journald" penstock
    wait_until 30 test -S /run/systemd/journal/stdout
}

# systemd sets the variable for a service, but systemd-cat does not: see systemd.exec(5).
# shellcheck disable=SC2016 # The inner shell expands it.
IN_JOURNAL=(systemd-cat --identifier penstock sh -c
    'JOURNAL_STREAM=$(stat -L -c %d:%i /proc/$$/fd/2) exec "$@"' - "$PENSTOCK")

# Prints "PRIORITY MESSAGE" for each entry.
entries() {
    journalctl --quiet --namespace penstock --identifier penstock --output json |
        jq -r '"\(.PRIORITY) \(.MESSAGE)"'
}

has_entry() { # REGEX
    grep -qE -- "$1" <<<"$(entries 2>/dev/null)"
}

after_case() { # STATUS
    (($1 == 0)) || journalctl --namespace penstock --output cat
    stop_all_servers
}

each_line_has_its_priority() {
    start_journal
    start_process server "${IN_JOURNAL[@]}" serve --config "$CONFIG" \
        --state main.state
    wait_until 60 has_entry '^6 ready$'
    iscsi-inq --initiator-name "$HOST1" "$LUN/0"
    expect_failure iscsi-inq --initiator-name $'<0>iqn.2026-12.test:a\n<0>forged' "$LUN/0"
    expect_failure iscsi-inq --initiator-name "$HOST1" "iscsi://127.0.0.1:$PORT/"$'iqn.2026-12.test:b\n<0>forged/0'
    expect_status 2 "${IN_JOURNAL[@]}" serve --config missing.yaml
    expect_status 1 "${IN_JOURNAL[@]}" serve --config "$CONFIG" --state other.state
    expect_equal "$(end_process server)" 0
    wait_until 30 has_entry '^3 penstock: error: .*in use'
    wait_until 30 has_entry '^3 penstock: .*missing.yaml'
    wait_until 30 has_entry '^4 penstock: warning: refused .*forged'
    has_entry "^4 penstock: warning: the disk 'b' is offline"
    has_entry "^6 penstock: $HOST1 .* logged in"
    expect_no_match "$(entries)" '^[^346]|^. (<|forged)|^[^4] penstock: warning'
}

# A shell that runs under systemd passes the variable on to a program whose log it redirects.
another_stream_gets_no_priorities() {
    JOURNAL_STREAM=$(stat -c %d:%i "$CONFIG") start_server main --config "$CONFIG"
    expect_match "$(server_log main)" '^penstock: warning: '
    expect_no_match "$(server_log main)" '^<'
}

if [[ ${PRIVATE_NETWORK:-} ]]; then
    check "each line has its priority, and a peer can forge none" each_line_has_its_priority
else
    skip "each line has its priority, and a peer can forge none" "it needs a mount namespace"
fi
check "another stream gets no priorities" another_stream_gets_no_priorities
finish
