#!/usr/bin/env bash
# Configuration files: what `check` says of them, and what `serve --config` makes of them.
. "$(dirname "$0")/server_lib.sh"

# refused LINE REGEX TEXT: a file of "version: 1" and then TEXT is refused at that line.
refused() {
    printf 'version: 1\n%b\n' "$3" >bad.yaml
    expect_refusal 2 "bad.yaml:$1: .*$2" check bad.yaml
}

examples_in_the_manual_are_valid() {
    mkdir -p manual/conf.d
    awk '/^```/ { file = "" } file { print > file }
         /^```yaml/ { file = count++ ? "manual/conf.d/" count ".yaml" : "manual/main.yaml" }' \
        "$ROOT/docs/reference/configuration.md"
    expect_equal "$("$PENSTOCK" check manual/main.yaml 2>&1)" "valid: 4 disks, 1 target, 1 export, 1 subsystem"
}

file_as_people_save_it() {
    printf '\xef\xbb\xbftwelve-or-more\r\n\r\n' >secret
    printf '%s\r\n' $'\xef\xbb\xbf# Saved on Windows' '---' 'Version: 1' '' 'DISKS:' \
        '- {Name: a, RAM: 1 mib, Read_Only: No}' 'exports:' 'targets:' "- name: $TARGET" \
        "  portals: [{listen: 127.0.0.1:$PORT, protocols: [iSCSI]}]" \
        '  luns: &all [{lun: 0, disk: a}]' \
        '  initiators: [{name: "*", luns: *all, chap: {user: u, secret_file: secret}}]' >"$CONFIG"
    start_server main --config "$CONFIG"
    has_size "${LUN/\/\////u%twelve-or-more@}/0" 1048576
}

mistakes_of_form() {
    refused 4 "unknown key 'sise'; the keys here are name, path" 'disks:\n  - name: a\n    sise: 1G'
    refused 2 "unknown key 'secret:'; put a space after the colon$" 'discovery: {secret:hidden-words}'
    refused 3 'not valid YAML.*not tabs' 'disks:\n\t- name: a'
    refused 3 "'disks' is given twice" 'disks: []\nDisks: []'
    refused 2 'disks must be a list' 'disks: {name: a}'
    refused 2 "lacks the key 'name'" 'disks: [{ram: 1G}]'
    refused 4 'path has no value' 'disks:\n  - name: a\n    path:'
    refused 2 'name takes a single value' 'disks: [{name: [a]}]'
    refused 2 'holds a NUL' 'disks: [{name: "a\\0b", ram: 1M}]'
    refused 2 'UTF-8' '# caf\xe9 au lait'
    refused 3 'no-break spaces' 'disks:\xc2\xa0[]\ntargets: []'
    refused 2 'second document' '---\nversion: 1'
    : >bad.yaml
    expect_refusal 2 "bad.yaml:1: .*'version: 1'" check bad.yaml
    echo 'version: 2' >bad.yaml
    expect_refusal 2 "bad.yaml:1: version is '2'" serve --config bad.yaml
    expect_refusal 2 'absent.yaml: No such file' check absent.yaml
}

mistakes_of_meaning() {
    local target="disks: [{name: a, ram: 1M}]\ntargets:\n- name: $TARGET\n  portals: [$PORTAL]\n  "
    refused 2 'exactly one of path' 'disks: [{name: a, ram: 1M, path: a}]'
    refused 2 '512 or 4096' 'disks: [{name: a, ram: 1M, block_size: 1024}]'
    refused 2 'a power of two' 'disks: [{name: a, ram: 1M, physical_block_size: 1536}]'
    refused 2 'from the block size' 'disks: [{name: a, ram: 1M, block_size: 4K, physical_block_size: 512}]'
    refused 2 'create needs a size' 'disks: [{name: a, path: a, create: true}]'
    refused 3 'duplicate of the one at .*bad.yaml:2' \
        'disks: [{name: a, ram: 1M, serial: x},\n  {name: b, ram: 1M, serial: x}]'
    local spelling
    for spelling in ./x.img .//./x.img "$PWD/x.img"; do
        refused 3 'duplicate of the one at .*bad.yaml:2' \
            "disks: [{name: a, path: x.img},\n  {name: b, path: $spelling}]"
    done
    refused 2 "'1\\\\x1bG'" 'disks: [{name: a, ram: "1\\eG"}]'
    refused 6 'from 0 to 16383' "${target}luns: [{lun: 16384, disk: a}]"
    refused 6 "disk is 'b'" "${target}luns: [{lun: 0, disk: b}]"
    refused 6 'from is empty' "${target}initiators: [{name: '*', from: []}]"
    refused 6 'tag of a portal' "${target}initiators: [{name: '*', tags: [2]}]"
    refused 6 'put a secret in quotes' "${target}initiators: [{name: '*', chap: {user: u, secret: a,hush}}]"
    expect_no_match "$(cat refusal.err)" hush
    local shared="disks: [{name: a, rbd: p/i}]\ntargets:\n- name: $TARGET\n  portals: [{listen: 127.0.0.1,"
    refused 5 'tag below 256' "$shared tag: 257}]\n  luns: [{lun: 0, disk: a}]"
    refused 5 'tag below 256' \
        "$shared relative_port: 257}]\n  initiators: [{name: '*', luns: [{lun: 0, disk: a}]}]"
    refused 2 'an absolute path' 'exports: [{path: share}]'
}

# shellcheck disable=SC2046 # seq gives printf its repeats
limits_are_enforced() {
    refused 2 'nested more than 16' "disks: $(printf '[%.0s' $(seq 100000))"
    refused '[0-9]+' 'aliases expand' "targets: [&t {name: t, initiators: [&i {names: [a$(printf ',a%.0s' $(seq 200))]}$(
        printf ',*i%.0s' $(seq 200))]}$(printf ',*t%.0s' $(seq 200))]"
    expect_refusal 2 '16 MiB' check /dev/zero
}

include_merges_a_directory() {
    mkdir -p conf.d
    write_config '{name: a, ram: 1M}' '{lun: 0, disk: a}'
    echo 'include: conf.d' >>"$CONFIG"
    printf '%s\n' 'disks: [{name: b, path: ../b.img, size: 2M, create: true}]' \
        "targets: [{name: $TARGET, luns: [{lun: 16383, disk: b}]}]" >conf.d/b.yaml
    echo nonsense | tee conf.d/b.yaml~ >conf.d/.b.yaml
    echo '# nothing yet' >conf.d/empty.yml
    start_server main --config "$CONFIG"
    has_size "$LUN/0" 1048576
    expect_match "$("$PENSTOCK" info --json "$LUN/16383")" 2097152
    [[ -f b.img ]]
    echo 'disks: [{name: a, ram: 1M}]' >conf.d/c.yaml
    expect_refusal 2 'c.yaml:1: .*duplicate of the one at .*penstock.yaml:2' check "$CONFIG"
    echo 'include: .' >conf.d/c.yaml
    expect_refusal 2 'c.yaml:1: .*loop' check "$CONFIG"
}

missing_disk_waits_and_is_never_blank() {
    write_config '{name: a, path: late.img}, {name: b, path: made.img, size: 1M, create: true}' \
        '{lun: 0, disk: a}, {lun: 1, disk: b}'
    start_server main --config "$CONFIG"
    has_size "$LUN/1" 1048576
    expect_match "$(iscsi-readcapacity16 "$LUN/0" 2>&1 || true)" 'NOT READY'
    truncate -s 2M late.new
    mv late.new late.img
    wait_until 30 has_size "$LUN/0" 2097152
    stop_server main
    rm made.img
    start_server main --config "$CONFIG"
    logged 'made.img is missing, and is not created twice'
    [[ ! -e made.img ]]
    rm "$(server_log main | sed -n 's/.*blank disk, remove //p')"
    wait_until 30 has_size "$LUN/1" 1048576
}

sizes_never_cut() {
    truncate -s 4M long.img capped.img
    truncate -s 1M short.img
    write_config '{name: a, path: long.img, size: 2M}, {name: b, path: short.img, size: 2M},
      {name: c, path: capped.img, capacity: 2M}' '{lun: 0, disk: a}, {lun: 1, disk: b}, {lun: 2, disk: c}'
    start_server main --config "$CONFIG"
    expect_equal "$(size_of "$LUN/0") $(size_of "$LUN/1") $(size_of "$LUN/2")" "4194304 2097152 2097152"
    expect_equal "$(stat -c %s long.img capped.img | uniq)" 4194304
    truncate -s 8M capped.img long.img
    wait_until 30 has_size "$LUN/0" 8388608
    has_size "$LUN/2" 2097152
}

identity_and_options_reach_hosts() {
    write_config '{name: a, ram: 1M, block_size: 4096, read_only: true, vendor: ACME, product: Anvil,
        revision: "7", serial: "  beaf11", designators: [{t10: "IET     00010001", bytes: 36},
        {naa: "3000000100000001"}, {naa: "60000000000000000e00000000010001"}]}' '{lun: 0, disk: a}'
    start_server main --config "$CONFIG"
    expect_match "$(iscsi-inq "$LUN/0" | tr -d '\n')" 'Vendor:ACME +Product:Anvil +Revision:7'
    expect_equal "$(serial_of "$LUN/0")" "  beaf11"
    expect_match "$(iscsi-inq -e 1 -c 131 "$LUN/0" | tr -cd '[:print:]')" 'IET     00010001'
    expect_match "$("$PENSTOCK" info "$LUN/0")" 60000000000000000e00000000010001
    expect_match "$(iscsi-readcapacity16 "$LUN/0")" 'LENGTH IN BYTES:4096'
    expect_failure qemu-io -f raw -c 'write 0 4k' "$LUN/0"
}

in_network_of() { # COMMAND...
    nsenter -t "$(process_id main)" -U -n --preserve-credentials "$@"
}

late_addresses_are_retried() {
    write_config '{name: a, ram: 1M}' '{lun: 0, disk: a}' '' '{listen: 192.0.2.1}, {listen: "[2001:db8::1]"}'
    printf '#!/bin/sh\nip link set lo up && exec "$@"\n' >with_loopback
    SERVER_WRAPPER="unshare -rn sh with_loopback" start_server main --config "$CONFIG"
    logged '192.0.2.1:3260 will be retried'
    in_network_of ip address add 192.0.2.1/32 dev lo
    in_network_of ip address add 2001:db8::1/128 dev lo nodad
    wait_until 30 in_network_of iscsi-inq "iscsi://192.0.2.1/$TARGET/0"
    wait_until 30 in_network_of iscsi-inq "iscsi://[2001:db8::1]/$TARGET/0"
}

check "the examples in the manual are valid" examples_in_the_manual_are_valid
check "a byte-order mark, CRLF, aliases and any letter case are read" file_as_people_save_it
check "a mistake of form gets its line and a cure" mistakes_of_form
check "a mistake of meaning gets its line and a cure" mistakes_of_meaning
check "deep nesting, alias expansion and endless files are refused" limits_are_enforced
check "include merges a directory, and refuses duplicates and loops" include_merges_a_directory
check "a missing disk is NOT READY until it comes, and is not created twice" missing_disk_waits_and_is_never_blank
check "size extends, capacity caps, nothing cuts, and growth is noticed" sizes_never_cut
check "identity, block size and read-only reach hosts" identity_and_options_reach_hosts
if unshare -rn true 2>/dev/null; then
    check "IPv4 and IPv6 addresses that come late are served" late_addresses_are_retried
else
    skip "IPv4 and IPv6 addresses that come late are served" "no network namespace can be made"
fi
finish
