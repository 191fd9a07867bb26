#!/usr/bin/env bash
# Included files: several may give one host its LUNs, and a mistake names the file that has it.
. "$(dirname "$0")/server_lib.sh"

CHAP='chap: {user: u, secret: the-first-secret}'
NQN=nqn.2026-12.com.example:store

write_main() { # INITIATORS
    rm -rf conf.d
    mkdir conf.d
    write_config '{name: a, ram: 1M}, {name: b, ram: 2M}, {name: c, ram: 3M}' '{lun: 0, disk: a}' "$1"
    cat >>"$CONFIG" <<END
subsystems:
  - {name: $NQN, serial: s, portals: [{listen: "127.0.0.1:$((PORT + 1))"}],
     namespaces: [{nsid: 5, disk: a}], hosts: [{name: h}]}
include: conf.d
END
}

drop_in() { # NAME INITIATOR
    echo "targets: [{name: $TARGET, initiators: [$2]}]" >"conf.d/$1.yaml"
}

luns_of() { # HOST [USER%SECRET@]
    iscsi-ls -s -i "$1" "iscsi://${2:-}127.0.0.1:$PORT" | sed -n 's/^Lun:\([0-9]*\).*/\1/p' | xargs
}

files_add_luns_to_one_host() {
    local from='from: [127.0.0.1], join: true'
    write_main "{name: $HOST1, $CHAP}"
    drop_in 1 "{name: ${HOST1^^}, luns: [{lun: 1, disk: b}]}, {name: $HOST2, $from, luns: [{lun: 7, disk: b}]}"
    drop_in 2 "{name: $HOST1, $CHAP, luns: [{lun: 2, disk: c}, {lun: 1, disk: b, read_only: no}]}"
    drop_in 3 "{name: $HOST2, $from, luns: [{lun: 8, disk: c}]}"
    echo "subsystems: [{name: $NQN, hosts: [{name: h, namespaces: [{nsid: 1, disk: b}]}]}]" >conf.d/4.yaml
    start_server main --config "$CONFIG"
    expect_equal "$(luns_of "$HOST1" u%the-first-secret@)" '0 1 2'
    expect_failure iscsi-inq -i "$HOST1" "$LUN/1"
    expect_equal "$(luns_of "$HOST2")" '7 8'
    expect_equal "$(control config | grep -c 'nsid: [15],')" 3
    rm conf.d/1.yaml
    expect_match "$(control apply "$CONFIG" --force)" "^- lun 7 of $HOST2 in $TARGET$"
    expect_equal "$(luns_of "$HOST2")" 8
}

contradictions_name_both_files() {
    write_main "{name: $HOST2}"
    drop_in 1 "{name: $HOST1, $CHAP, luns: [{lun: 1, disk: b}]}"
    for entry in "$CHAP, luns: [{lun: 01, disk: c}]" "$CHAP, luns: [{lun: 1, disk: b, read_only: yes}]" \
        "${CHAP/first/other}" "$CHAP, chap_optional: true" 'from: [127.0.0.1]' \
        "$CHAP, join: false" 'luns: [{lun: 2, disk: c}]'; do
        drop_in 2 "{name: $HOST1, $entry}"
        expect_refusal 2 'conf.d/2.yaml:1: .*conf.d/1.yaml:1' check "$CONFIG"
        expect_no_match "$(<refusal.err)" -secret
    done
    drop_in 2 "{name: $HOST2}, {name: $HOST2}"
    expect_refusal 2 'conf.d/2.yaml:1: .*duplicate' check "$CONFIG"
}

entries_that_are_tried_in_turn_keep_their_meaning() {
    local from='from: [127.0.0.1]'
    write_main "{name: $HOST1, $from, luns: [{lun: 1, disk: b}]}, {name: $HOST2, $from, luns: []},
        {name: '*', $from, $CHAP}"
    drop_in 1 "{name: $HOST1, $from, luns: [{lun: 2, disk: c}]}, {name: $HOST2, $from}"
    drop_in 2 "{name: $HOST1, $from, $CHAP, join: false}"
    drop_in 3 "{name: $HOST1, luns: [{lun: 3, disk: c}]}, {name: '*', $from, luns: []}"
    start_server main --config "$CONFIG"
    expect_equal "$(luns_of "$HOST1")" 1
    expect_no_match "$(luns_of "$HOST2")" '[0-9]'
    logged 'warning: .*1.yaml:1: .*penstock.yaml:7.*join: true'
    expect_no_match "$(server_log main)" 2.yaml
    expect_equal "$(control config | grep -c 'name: "\*"')" 2
}

every_mistake_names_its_file() {
    local mistake target="targets: [{name: $TARGET," subsystem="subsystems: [{name: $NQN,"
    local other="targets: [{name: ${TARGET}2, initiators: [{name: '*'}],"
    write_main "{name: $HOST1}"
    sed -i 's/"127.0.0.1:[0-9]*"/&, relative_port: 300/' "$CONFIG"
    printf '%s\n' 'exports: [{path: /srv, fsid: f, name: /n, clients: [{from: "*"}]}]' \
        "metrics: 127.0.0.1:$((PORT + 2))" >>"$CONFIG"
    while read -r mistake; do
        printf '%b\n' "$mistake" >conf.d/bad.yaml
        expect_refusal 2 'conf\.d/bad\.yaml:[0-9]' check "$CONFIG"
    done <<END
disks: [
\\tdisks: []
\\xff
just text
---\\n{}\\n---\\n{}
disks: *nothing
oops: 1
version: 2
memory: 1G
private_disks: true
nfs: {}
include: .
disks: [{ram: 1M}]
disks: [{name: d}]
disks: [{name: d, ram: 1X}]
disks: [{name: a, ram: 1M}]
disks: [{name: d, ram: 1M, naa: 1}]
disks: [{name: d, rbd: p/i}]\\n$target luns: [{lun: 1, disk: d}]}]
targets: [{name: ${TARGET}typo, luns: [{lun: 1, disk: b}]}]
targets: [{name: $NQN, portals: [$PORTAL]}]
$target luns: [{lun: 0, disk: b}]}]
$target luns: [{lun: 1, disk: nothing}]}]
$target portals: [$PORTAL]}]
$target portals: [{listen: 127.0.0.2}]}]
$target initiators: [{name: nonsense}]}]
$target initiators: [{name: $HOST2, join: perhaps}]}]
$target initiators: [{luns: []}, {names: []}]}]
$target initiators: [{name: $HOST2, tags: [9]}]}]
$target initiators: [{name: $HOST1, luns: [{lun: x, disk: b}]}]}]
$target initiators: [{name: $HOST1, luns: [{lun: 0, disk: a, read_only: x}]}]}]
$target initiators: [{name: $HOST1, chap: {user: u, secret_file: nothing}}]}]
$other portals: [{listen: "127.0.0.1:$((PORT + 1))"}]}]
$other portals: [{listen: "0.0.0.0:$((PORT + 1))"}]}]
$other portals: [{listen: "127.0.0.1:$((PORT + 2))"}]}]
$other portals: [{listen: "127.0.0.1:2049"}]}]
$subsystem serial: t}]
$subsystem namespaces: [{nsid: 1, disk: a}]}]
$subsystem hosts: [{name: h, dhchap: {secret: nonsense}}]}]
exports: [{path: relative}]
exports: [{path: /srv}]
exports: [{path: /other, fsid: f}]
exports: [{path: /n}]
END
    ln -sf nothing conf.d/bad.yaml
    expect_refusal 2 'cannot open .*conf.d/bad.yaml' check "$CONFIG"
}

a_secret_in_place_of_withheld_is_not_shown() {
    write_main "{name: $HOST1, ${CHAP/secret:/withheld:}}"
    expect_refusal 2 'penstock.yaml:7: withheld must be' check "$CONFIG"
    expect_no_match "$(<refusal.err)" first-secret
}

check "a secret that is written after withheld is not shown" a_secret_in_place_of_withheld_is_not_shown
check "several files give one host its LUNs" files_add_luns_to_one_host
check "entries that contradict each other name both files" contradictions_name_both_files
check "entries with networks are tried in turn, unless they ask to be joined" \
    entries_that_are_tried_in_turn_keep_their_meaning
check "every kind of mistake in an included file names that file" every_mistake_names_its_file
finish
