#!/usr/bin/env bash
# penstock import nvmet. The sample follows the form in which nvmetcli's source saves a target.
. "$(dirname "$0")/lib.sh"

SAMPLES=$ROOT/tests/interop/samples
STORE=nqn.2026-12.com.example:store
HOST1=nqn.2026-12.com.example:host1
SECRET=$(jq -r '.hosts[0].dhchap.key' "$SAMPLES/nvmet.json")
cd "$SCRATCH" || exit
# Import gives a file on tmpfs the block size 4096, wherever the test runs.
DISKS=$(mktemp -d -p /dev/shm penstock-test.XXXXXX)

# Imports the sample as a jq filter changes it. Sets `result`, to the configuration on one line.
import() { # JQ_FILTER [WRAPPER...]
    truncate -s 1M "$DISKS"/{vm1,vm2,open}.img
    sed "s|/srv/|$DISKS/|" "$SAMPLES/nvmet.json" | jq "$1" >saved.json
    "${@:2}" "$PENSTOCK" import nvmet saved.json >result.yaml 2>notes || fail "$(<notes)"
    result=$(grep -v '^#' result.yaml | tr -d '"' | tr -s '\n ' ' ') notes=$(<notes)
    expect_no_match "$notes" 'AAECAwQF|QEFCQ0RF'
    rm "$DISKS"/*
}

after_case() { # STATUS
    rm -rf "${DISKS:?}"/* kernel
}

has() { # TEXT
    [[ $result == *"$1"* ]] || fail "expected '$1' in: $result"
}

write_gpt() { # FILE OFFSET
    printf 'EFI PART' | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

every_identifier_is_kept() {
    import .
    diff "$SAMPLES/nvmet.yaml" <(grep -v '^#' result.yaml | sed "s|$DISKS/|/srv/|")
    "$PENSTOCK" check result.yaml
    expect_no_match "$notes" omitted
    expect_match "$notes" "vm1.img gets the block size 4096, its file system's"
}

block_size_is_never_guessed() {
    import '.subsystems[1].namespaces[0].device.path = "/nowhere/open.img"'
    expect_match "$notes" 'omitted: .*block size of /nowhere/open.img.*blockdev --getss'
    expect_status 2 "$PENSTOCK" check result.yaml 2>refusal
    expect_match "$(<refusal)" "block_size is 'unknown', but must be 512 or 4096"
    write_gpt "$DISKS/vm1.img" 512
    write_gpt "$DISKS/vm2.img" 4096
    import .
    has 'vm1.img block_size: unknown'
    has 'vm2.img block_size: 4096'
    expect_match "$notes" 'vm1.img.*would use 4096 here, but its GPT was written for 512'
}

what_the_file_lacks_is_named() {
    import 'del(.hosts[].dhchap, .subsystems[0].namespaces[0].device.uuid, .subsystems[0].attr)'
    expect_match "$notes" "warning: .*whether the host $HOST1 had secrets"
    expect_match "$notes" "warning: .*namespace 1 of $STORE has no uuid"
    expect_match "$notes" "warning: .*$STORE has no serial"
    has "$STORE model: Linux"
}

access_is_never_widened() {
    local change
    for change in '.treq = "required"' '.tsas = "tls1.3"' '.treq = "perhaps"'; do
        import ".ports[0].addr |= ($change)"
        expect_match "$notes" 'omitted: .*port 0: it requires TLS'
        expect_no_match "$result" '192.0.2.1|testnqn|open.img'
    done
    import '.hosts[0].dhchap.key |= sub("AAEC"; "BAEC") | .subsystems[0].allowed_hosts += ["*"] |
        .subsystems[0].attr.allow_any_host = "1" | del(.subsystems[1])'
    expect_match "$notes" "omitted: .*the host $HOST1: a secret of it does not match"
    expect_no_match "$result" 'host1|\*'
    has host2
}

omissions_are_named() {
    import '.subsystems[0].namespaces[1].enable = 0 | .subsystems[1].passthru[0].enable = 1 |
        .ports[1].addr |= (.trtype = "fc" | .trsvcid = "none") | .ports[0].referrals = [{name: "b"}] |
        .ports += [{portid: 3, addr: {trtype: "loop"}, subsystems: ["testnqn"]}]'
    expect_match "$notes" "namespace 7 of $STORE: it is not enabled"
    expect_match "$notes" "'testnqn': it passes a controller through"
    expect_match "$notes" "port 2: its transport is 'fc'"
    expect_match "$notes" "port 3: its transport is 'loop'"
    expect_match "$notes" 'the referrals of port 0'
    expect_equal "$("$PENSTOCK" check result.yaml)" 'valid: 1 disk, 0 targets, 0 exports, 1 subsystem'
}

conflicts_name_what_the_user_can_find() {
    import '.subsystems[1].namespaces[0].device.path = .subsystems[0].namespaces[0].device.path'
    expect_match "$notes" "namespace 1 of testnqn: an earlier namespace has .*/vm1.img too"
    import '.subsystems[0].namespaces |= (.[1].device.uuid = .[0].device.uuid)'
    expect_match "$notes" 'cannot be served before you edit it.* is a duplicate; change or remove one'
    expect_no_match "$notes" /proc/
    import '.ports[0].addr.traddr = "fe80::1%eth0"'
    expect_match "$notes" "port 0: .*without a zone.*'fe80::1%eth0'"
}

refused() { # MESSAGE_REGEX COMMAND...
    "${@:2}" "$SAMPLES/nvmet.json" >bad.json
    expect_status 2 "$PENSTOCK" import nvmet bad.json >output 2>notes
    expect_match "$(<notes)" "$1"
    expect_no_match "$(<notes)" AAECAwQF
    expect_equal "$(<output)" ""
}

broken_files_are_refused() {
    refused "bad.json:[0-9]+: .*'nvmetcli save' writes" sed '/"key": "DHHC/s/"$//'
    refused 'no subsystems or ports' jq '{targets: []}'
    refused 'allowed_hosts must be a list of names' jq '.subsystems[0].allowed_hosts = "a"'
    refused 'ports\[0\].subsystems must be a list of names' jq '.ports[0].subsystems = [{}]'
    refused 'dhchap must be an object' jq '.hosts[0].dhchap |= .key'
    refused 'key must be text' jq '.hosts[0].dhchap.key |= [.]'
    refused 'allow_any_host must be a number' jq '.subsystems[0].attr.allow_any_host = "maybe"'
    refused 'listed twice' jq '.hosts += [.hosts[0] | del(.dhchap)]'
}

# The folder "kernel" stands in for /sys/kernel.
beside_running_target() { # COMMAND...
    unshare --mount sh -c 'mount --bind kernel /sys/kernel && exec "$@"' sh "$@"
}

set_running() { # ATTRIBUTE VALUE
    install -D /dev/stdin "kernel/config/nvmet/$1" <<<"$2"
}

running_target_fills_the_gaps() {
    local namespace=subsystems/$STORE/namespaces/1
    set_running "$namespace/device_path" "$DISKS/vm1.img"
    set_running "$namespace/device_uuid" 11111111-2222-4333-8444-555555555555
    set_running "subsystems/$STORE/namespaces/7/device_path" /another/file
    set_running "subsystems/$STORE/namespaces/7/device_uuid" 99999999-2222-4333-8444-555555555555
    set_running "subsystems/$STORE/attr_serial" 'abc123              '
    set_running "hosts/$HOST1/dhchap_key" "$SECRET"
    write_gpt "$DISKS/vm1.img" 512
    import 'del(.hosts[].dhchap, .subsystems[0].attr.serial)' beside_running_target
    has 'vm1.img block_size: 4096 uuid: 11111111-'
    has 'uuid: 5b1e6f0a-7c44-4d0e-9a53-0f2d8c6b7a02'
    has 'serial: abc123 model'
    has "$HOST1 dhchap: {secret: $SECRET}"
}

replaced_secret_stays_replaced() {
    local newer
    newer=$(jq -r '.hosts[0].dhchap.ctrl_key' "$SAMPLES/nvmet.json")
    set_running "hosts/$HOST1/dhchap_key" "$newer"
    set_running "hosts/$HOST1/dhchap_ctrl_key" ''
    import . beside_running_target
    has "dhchap: {secret: $newer} mutual_dhchap: {secret: $newer}"
    expect_match "$notes" "the secrets of the host $HOST1 come from the running target"
}

withdrawn_access_stays_withdrawn() {
    set_running "subsystems/$STORE/attr_allow_any_host" 0
    set_running subsystems/testnqn/attr_allow_any_host 0
    mkdir -p "kernel/config/nvmet/subsystems/$STORE/allowed_hosts/$HOST1"
    import . beside_running_target
    has "$HOST1"
    expect_no_match "$result" 'host2|\*'
    expect_match "$notes" "omitted: .*host2 to $STORE, which the running target refuses"
    expect_match "$notes" 'omitted: .*any host to testnqn, which the running target refuses'
}

device_gives_its_size() {
    local namespace=subsystems/testnqn/namespaces/1 change
    truncate -s 1M device.img
    device=$(losetup --find --show device.img)
    trap 'losetup --detach "$device"' EXIT
    change=".subsystems[1].namespaces[0].device.path = \"$device\""
    import "$change"
    has "$device, block_size: 512"
    set_running "$namespace/device_path" "$device"
    set_running "$namespace/buffered_io" 1
    import "$change" beside_running_target
    has "$device, block_size: 4096"
}

check "every identifier, state and secret is kept" every_identifier_is_kept
check "a block size is never guessed" block_size_is_never_guessed
check "what the file lacks is named" what_the_file_lacks_is_named
check "access is never widened" access_is_never_widened
check "omissions are named" omissions_are_named
check "conflicts name what the user can find" conflicts_name_what_the_user_can_find
check "broken files are refused" broken_files_are_refused
if unshare --mount true 2>/dev/null && losetup --find &>/dev/null; then
    check "a running target fills the gaps" running_target_fills_the_gaps
    check "a secret that was replaced after the file was saved stays replaced" replaced_secret_stays_replaced
    check "access that was withdrawn after the file was saved stays withdrawn" withdrawn_access_stays_withdrawn
    check "a device gives its own block size, unless it was buffered" device_gives_its_size
else
    skip "a running target, and a device" "they need root, to mount and to make a loop device"
fi
rmdir "$DISKS"
finish
