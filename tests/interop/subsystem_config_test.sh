#!/usr/bin/env bash
# What `check` and the options of `serve` make of NVMe subsystems.
. "$(dirname "$0")/server_lib.sh"

SECRET=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
UUID=5b1e6f0a-7c44-4d0e-9a53-0f2d8c6b7a01
NVME_PORTALS='portals: [{listen: 192.0.2.1}]'

write_subsystem() { # KEYS [MORE_LINES]
    printf '%b\n' 'version: 1' 'disks: [{name: a, ram: 1M}, {name: sg, passthrough: /dev/sg9}]' \
        'subsystems:' "- {$1}" "${2:-}" >"$CONFIG"
}

refused() { # REGEX KEYS [MORE_LINES]
    write_subsystem "${@:2}"
    expect_refusal 2 "penstock.yaml:[45]: .*$1" check "$CONFIG"
    expect_no_match "$(<refusal.err)" 'CAwQF'
}

refused_beside_portal() { # REGEX KEYS [MORE_LINES]
    refused "$1" "name: testnqn, $NVME_PORTALS, $2" "${3:-}"
}

names() {
    local longest
    longest=$(printf 'n%.0s' {1..223})
    write_subsystem "name: $longest, $NVME_PORTALS, hosts: [{names: [hostnqn, 'é x']}]"
    expect_equal "$("$PENSTOCK" check "$CONFIG" 2>&1)" 'valid: 2 disks, 0 targets, 0 exports, 1 subsystem'
    refused 'at most 223 bytes' "name: n$longest"
    refused 'no control character' 'name: "a\\tb"'
    refused 'the name of discovery' 'name: NQN.2014-08.org.nvmexpress.discovery'
    refused 'duplicate of the one at .*:5' "name: $TARGET" "targets: [{name: $TARGET, portals: [$PORTAL]}]"
    refused_beside_portal "a host's NQN" 'hosts: [{name: "a\\eb"}]'
}

portals_and_namespaces() {
    refused 'subsystem testnqn has no portals.*:4420' 'name: testnqn'
    refused 'must be rdma or tcp' 'name: a, portals: [{listen: 192.0.2.1, protocols: [iscsi]}]'
    refused 'given to two protocols' "name: a, portals: [$PORTAL]" "targets: [{name: $TARGET, portals: [$PORTAL]}]"
    refused_beside_portal "unknown key 'luns'.*namespaces" 'luns: []'
    refused_beside_portal "nsid is '0', but must be a number from 1 to 65535" 'namespaces: [{nsid: 0, disk: a}]'
    refused_beside_portal 'takes only SCSI commands' 'hosts: [{name: h, namespaces: [{nsid: 1, disk: sg}]}]'
    refused_beside_portal 'both namespace 1 .* and namespace 9' 'namespaces: [{nsid: 9, disk: a}, {nsid: 1, disk: a}]'
    refused_beside_portal 'more than 1024 namespaces' "namespaces: [$(printf '{nsid: %d, disk: a},' {1..1025})]"
    local rest="$NVME_PORTALS, namespaces: [{nsid: 1, disk: a}], hosts: [{name: '*'}]"
    write_subsystem "name: one, $rest" "- {name: two, $rest}"
    expect_match "$("$PENSTOCK" check "$CONFIG" 2>&1)" "warning: .*:5: the disk 'a' is also in the subsystem one"
}

identities() {
    refused_beside_portal 'at most 20 printable' 'serial: 123456789012345678901'
    refused_beside_portal '6 hexadecimal digits' 'ieee_oui: 1234'
    refused_beside_portal 'from 9 to 65519' 'first_controller_id: 9, last_controller_id: 8'
    local pair
    for pair in "uuid: $UUID|uuid: uuid.${UUID^^}" "nguid: $UUID|nguid: eui.${UUID//-/}" \
        "eui64: 0011223344556677|eui64: '00 11 22 33 44 55 66 77'"; do
        printf '%s\n' 'version: 1' 'disks:' "- {name: a, ram: 1M, ${pair%|*}}" \
            "- {name: b, ram: 1M, ${pair#*|}}" >"$CONFIG"
        expect_refusal 2 ':4: .*duplicate of the one at .*:3' check "$CONFIG"
    done
    for pair in "${UUID}0" "${UUID%?}" "${UUID//[0-9a-f]/0}"; do
        echo "{version: 1, disks: [{name: a, ram: 1M, uuid: $pair}]}" >"$CONFIG"
        expect_refusal 2 '32 hexadecimal digits, not all zero' check "$CONFIG"
    done
}

secrets() {
    printf '\xef\xbb\xbf%s \r\n\r\n' "$SECRET" >secret
    write_subsystem "name: a, $NVME_PORTALS, hosts: [{name: h, dhchap: {secret_file: secret}}]"
    "$PENSTOCK" check "$CONFIG"
    echo "${SECRET/AAE/BAE}" >secret
    refused_beside_portal 'the secret in .*secret does not match' 'hosts: [{name: h, dhchap: {secret_file: secret}}]'
    refused_beside_portal 'the secret of dhchap ' "hosts: [{name: h, dhchap: {secret: '${SECRET#DHHC}'}}]"
    refused_beside_portal 'a secret stands where' "hosts: [{name: h, dhchap: {secret_file: '$SECRET'}}]"
    refused_beside_portal 'needs dhchap too' "hosts: [{name: h, mutual_dhchap: {secret: '$SECRET'}}]"
    refused_beside_portal 'exactly one of secret' 'hosts: [{name: h, dhchap: {}}]'
    refused_beside_portal "dhchap needs 'key: value'" "hosts: [{name: h, dhchap: '$SECRET'}]"
    refused_beside_portal 'put a secret in quotes' "hosts: [{name: h, dhchap: {'$SECRET'}}]"
}

included_files_add_to_a_subsystem() {
    mkdir more
    write_subsystem "name: testnqn, serial: s, $NVME_PORTALS, hosts: [{name: h}]" 'include: more'
    echo 'subsystems: [{name: testnqn, namespaces: [{nsid: 1, disk: a}]}]' >more/1.yaml
    expect_match "$("$PENSTOCK" check "$CONFIG" 2>&1)" '^valid: .* 1 subsystem$'
    echo 'subsystems: [{name: testnqn, namespaces: [{nsid: 2, disk: a}]}]' >more/2.yaml
    expect_refusal 2 'both namespace 1 .* and namespace 2' check "$CONFIG"
    echo 'subsystems: [{name: testnqn, serial: t}]' >more/2.yaml
    expect_refusal 2 "2.yaml:1: serial 't' is a duplicate" check "$CONFIG"
}

options() {
    expect_refusal 2 '--nqn needs --nvme-port' serve ram:1M --nqn a
    expect_refusal 2 'an NQN needs --nvme-port' serve ram:1M --allow nqn.2026-12.com.example:h
    expect_refusal 2 '--nvme-port needs a disk' serve --export . --nvme-port "$PORT"
    expect_refusal 2 'given to two protocols' serve ram:1M --port "$PORT" --nvme-port "$PORT"
    expect_refusal 2 "--nqn is '', but" serve ram:1M --nvme-port "$PORT" --nqn ''
}

check "any printable name is an NQN, but discovery's and a target's" names
check "mistakes in portals and namespaces are named" portals_and_namespaces
check "identifiers are checked, however they are spelt" identities
check "secrets are checked, and never quoted" secrets
check "included files add to a subsystem" included_files_add_to_a_subsystem
check "mistakes in the NVMe options are named" options
finish
