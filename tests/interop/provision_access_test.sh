#!/usr/bin/env bash
# `penstock disk map` and `penstock export add` give a disk or directory to one host, and no other.
. "$(dirname "$0")/provision_lib.sh"

HOST3=iqn.2026-12.com.example:host3
DHCHAP=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
R='{name: r, ram: 1M}' R0='{lun: 0, disk: r}'
AT=(--target "$TARGET" --host "$HOST1")
LUNS_CHANGED=02/06/3f0e
CHAP=(--chap-user u --chap-secret-file chap.secret) WRITTEN_CHAP='chap: {user: u, secret: twelve-or-more}'
echo twelve-or-more >chap.secret

a_new_host_gets_only_its_disk() {
    serve "$R" "$R0" "{name: $HOST2}"
    create a
    expect_equal "$(map a "$HOST1")" 0
    expect_disk_at "$HOST1" 0 a
    expect_disk_at "$HOST2" 0 r
    expect_equal "$(luns_of "$HOST1"); $(luns_of "$HOST2"); $(luns_of "$HOST3")" '0; 0; '
}

a_host_keeps_what_the_file_gives() { # INITIATORS
    serve "$R" "$R0" "$1"
    create a
    expect_equal "$(map a "${HOST1^^}")" 1
    expect_equal "$(luns_of "$HOST1"); $(luns_of "$HOST2")" '0 1; 0'
    expect_field '[.changed, .lun, (.urls | length)]' '[false,0,2]' disk map r "${AT[@]}"
    refuses 1 'the configuration gives the disk' disk unmap r "${AT[@]}"
    write_whole_config "$R" '{lun: 1, disk: r}' "$1"
    refuses 2 "penstock.yaml:6: 'penstock disk map' gave .* the disk 'a' as number 1" apply "$CONFIG" --force
}

the_files_conditions_still_apply() { # NAME
    serve "$R" '' "{name: '$1', $WRITTEN_CHAP}"
    create a
    map a "$HOST1"
    expect_failure serial_seen_by "$HOST1" "$LUN/0"
    serial_seen_by "$HOST1" "iscsi://u%twelve-or-more@${LUN#*//}/0"
    write_whole_config "$R"
    refuses 2 'no longer admits it' apply "$CONFIG" --force
    crash_and_restart
    expect_failure serial_seen_by "$HOST1" "$LUN/0"
    expect_status 1 control status --check
    unmap a "$HOST1"
    control status --check
}

networks_and_secrets_guard_a_host() {
    local chap=(--chap-user u --chap-secret-file secret)
    serve '' '' "{name: $HOST2}"
    create a
    create b
    printf '\xef\xbb\xbfhush-hush-hush-1\r\n\r\n' >secret
    changes disk map a "${AT[@]}" "${chap[@]}" --from 127.0.0.0/8
    changes disk map b "${AT[@]}"
    rm secret
    crash_and_restart
    expect_failure serial_seen_by "$HOST1" "$LUN/1"
    serial_seen_by "$HOST1" "iscsi://u%hush-hush-hush-1@${LUN#*//}/1"
    echo hush-hush-hush-2 >secret
    refuses 1 'add --replace-access' disk map a "${AT[@]}" "${chap[@]}"
    refuses 1 'add --replace-access' disk map a "${AT[@]}" --from 127.0.0.1
    refuses 1 'the configuration admits' disk map a --target "$TARGET" --host "$HOST2" "${chap[@]}"
    changes disk map a "${AT[@]}" "${chap[@]}" --replace-access
    changes disk map a "${AT[@]}" --from 127.0.0.1 --replace-access
    expect_failure serial_seen_by "$HOST1" "$LUN/1"
    serial_seen_by "$HOST1" "iscsi://u%hush-hush-hush-2@${LUN#*//}/1"
    map a "$HOST3" --from 192.0.2.0/24
    expect_failure serial_seen_by "$HOST3" "$LUN/0"
    expect_no_match "$(server_log main; control config; ask disk show; control status --json)" hush
    expect_equal "$(find main.state/provisioned -perm /077)" ""
}

a_host_without_disks_keeps_its_secret() {
    serve
    create a
    map a "$HOST1" "${CHAP[@]}"
    unmap a "$HOST1"
    refuses 1 'add --replace-access' disk map a "${AT[@]}" --from 127.0.0.0/8
    expect_equal "$(map a "$HOST1")" 1
    expect_failure serial_seen_by "$HOST1" "$LUN/1"
}

anyone_does_not_stand_in_for_a_lost_entry() {
    serve '' '' "{name: $HOST1, $WRITTEN_CHAP}, {name: '*'}"
    create a
    map a "$HOST1"
    write_whole_config '' '' "{name: '*'}"
    refuses 2 'no longer admits it' apply "$CONFIG" --force
    crash_and_restart
    expect_failure serial_seen_by "$HOST1" "$LUN/0"
    refuses 1 'add --replace-access' disk map a "${AT[@]}"
    changes disk map a "${AT[@]}" --replace-access
    expect_disk_at "$HOST1" 0 a
}

the_file_cannot_loosen_a_mapping() {
    local entry
    serve
    create a
    map a "$HOST1" "${CHAP[@]}" --from 127.0.0.0/8
    for entry in 'from: [127.0.0.1]' "$WRITTEN_CHAP" "from: [127.0.0.1], $WRITTEN_CHAP, chap_optional: true"; do
        write_whole_config '' '' "{names: [$HOST2, $HOST1], $entry}"
        refuses 2 "penstock.yaml:7: .* admits $HOST1 more freely" apply "$CONFIG" --force
    done
    write_whole_config '' '' "{name: $HOST1, from: [127.0.0.1], chap: {user: v, secret: another-long-one}}"
    control apply "$CONFIG"
    serial_seen_by "$HOST1" "iscsi://v%another-long-one@${LUN#*//}/0"
    changes disk map a "${AT[@]}" --replace-access
    write_whole_config '' '' "{name: $HOST1}"
    control apply "$CONFIG"
    expect_disk_at "$HOST1" 0 a
}

an_earlier_admission_does_not_come_back() {
    serve
    create a
    create b
    map a "$HOST1"
    write_whole_config '' '' "{name: $HOST1, $WRITTEN_CHAP}"
    control apply "$CONFIG"
    expect_field .changed false disk map a "${AT[@]}"
    map b "$HOST1"
    write_whole_config
    refuses 2 'no longer admits it' apply "$CONFIG" --force
}

options_must_hold_for_every_entry() {
    serve '' '' "{name: $HOST1, from: [192.0.2.0/24], $WRITTEN_CHAP}, {name: $HOST1, from: [127.0.0.0/8]}"
    create a
    refuses 1 'the configuration admits' disk map a "${AT[@]}" "${CHAP[@]}"
    refuses 1 'the configuration admits' disk map a "${AT[@]}" --from 192.0.2.0/24
    refuses 1 'the configuration admits' disk map a "${AT[@]}" --from 0.0.0.0/0
    changes disk map a "${AT[@]}" --from 127.0.0.0/8 --from 192.0.2.0/24
}

# The host still has a device for LUN 0, so no other disk may take that number.
leaving_the_entry_for_anyone_needs_consent() { # INITIATORS
    serve "$R" "$R0" "$1"
    create a
    refuses 1 "would lose the disk 'r'.*--replace-access" disk map a "${AT[@]}" "${CHAP[@]}"
    expect_equal "$(map a "$HOST1" "${CHAP[@]}" --replace-access)" 1
    expect_field '[.mappings[].host]' '["*"]' disk show r
}

a_secret_keeps_what_anyone_has() {
    serve "$R" "$R0" "{name: '*', from: [192.0.2.0/24], luns: []}, {name: '*'}"
    create a
    expect_equal "$(map a "$HOST1" "${CHAP[@]}" --from 127.0.0.0/8)" 1
    expect_field '[.mappings[].host]' "[\"*\",\"$HOST1\"]" disk show r
}

the_file_cannot_make_a_mapping_writable() {
    serve "$R" '' "{name: $HOST1}"
    map r "$HOST1" --read-only
    write_whole_config "$R" "$R0" "{name: $HOST1}"
    refuses 2 'as number 0, read-only, which this entry contradicts' apply "$CONFIG" --force
}

the_file_cannot_repeat_a_namespace() {
    serve "$R"
    ask disk map r --target "$NQN" --host "$NVME_HOST"
    sed -i '/^subsystems/s/}]$/, namespaces: [{nsid: 2, disk: r}], hosts: [{name: "*"}]}]/' "$CONFIG"
    refuses 2 "the disk 'r' as number 1, which this entry contradicts" apply "$CONFIG"
}

bad_mappings_change_nothing() {
    serve
    create a
    create b
    map a "$HOST1" --lun 3
    refuses 1 "has the disk 'a' as LUN 3, writable" disk map a "${AT[@]}" --lun 4
    refuses 1 "has the disk 'a' as LUN 3, writable" disk map a "${AT[@]}" --read-only
    refuses 1 'already has another disk as LUN 3' disk map b "${AT[@]}" --lun 3
    refuses 1 'no target or subsystem' disk map b --target iqn.2026-12.x:y --host "$HOST1"
    refuses 1 'there is no disk' disk map c "${AT[@]}"
    refuses 2 'from 0 to 16383' disk map b "${AT[@]}" --lun 16384
    refuses 2 'from 1 to 65535' disk map b --target "$NQN" --host "$NVME_HOST" --lun 0
    refuses 2 'must be an iSCSI name' disk map b --target "$TARGET" --host host1
    refuses 2 "give --host the host's NQN" disk map b --target "$NQN" --host "$HOST1"
    refuses 2 'give both --chap-user and' disk map b --target "$TARGET" --host "$HOST2" --chap-user u
    refuses 2 'name one host' disk map b --target "$TARGET" --host '*'
    refuses 2 'an address or a network' disk map b --target "$TARGET" --host "$HOST2" --from nowhere
}

a_host_that_never_logs_out() {
    serve
    create a
    create b
    map a "$HOST1"
    hold one "$HOST1"
    map b "$HOST1" --read-only
    expect_answers one 'write 0' "$LUNS_CHANGED" good
    expect_answers one 'ready 1' 02/06/2900 good
    expect_answers one 'write 1' 02/07/2700
    refuses 1 'has other disks' disk unmap b "${AT[@]}" --forget-host
    unmap b "$HOST1"
    ask disk delete b
    expect_answers one 'write 0' "$LUNS_CHANGED" good
    unmap a "$HOST1"
    expect_answers one 'write 0' 02/05/2500
    changes disk unmap a "${AT[@]}" --forget-host
    expect_answers one 'ready 0' lost
    expect_match "$(ask disk map a "${AT[@]}" | jq -r '.warnings[]')" "any machine that gives the host's name"
}

a_forgotten_host_does_not_get_its_number_again() {
    serve
    create a
    create b
    echo a-long-enough-secret >secret
    map a "$HOST1" --chap-user old --chap-secret-file secret
    changes disk unmap a "${AT[@]}" --forget-host
    expect_failure grep -r -e a-long-enough-secret main.state/provisioned
    expect_no_match "$(control config)" "$HOST1"
    crash_and_restart
    control status --check
    expect_field '[.lun, .warnings]' '[1,[]]' disk map b "${AT[@]}" --from 127.0.0.1
    expect_equal "$(luns_of "$HOST1")" 1
    expect_match "$(ask disk map a "${AT[@]}" --lun 0 | jq -r '.warnings[]')" 'has had LUN 0 before'
}

gets_the_number_longest_free() {
    local luns='' lun
    for lun in {0..252}; do luns+="{lun: $lun, disk: r}, "; done
    serve "$R" "$luns" "{name: $HOST1}"
    for lun in a b c d; do create "$lun"; done
    expect_equal "$(map a "$HOST1") $(map b "$HOST1")" '253 254'
    unmap b "$HOST1"
    unmap a "$HOST1"
    crash_and_restart
    expect_equal "$(for lun in a b c d; do map "$lun" "$HOST1"; done | xargs)" '255 254 253 256'
}

avoids_a_number_that_apply_took() {
    serve "$R" "$R0, {lun: 1, disk: r}" "{name: $HOST1}"
    hold one "$HOST1"
    write_whole_config "$R" "$R0" "{name: $HOST1}"
    control apply "$CONFIG" --force
    create a
    expect_equal "$(map a "$HOST1")" 2
}

an_nvme_host_gets_a_namespace() {
    local answer url
    serve
    create a
    echo "$DHCHAP" >secret
    answer=$(ask disk map a --target "$NQN" --host "$NVME_HOST" --dhchap-secret-file secret)
    expect_equal "$(jq -c '[.nsid, .lun, (.urls | length)]' <<<"$answer")" '[1,null,2]'
    for url in $(jq -r '.urls[]' <<<"$answer"); do
        "$PENSTOCK" compare "$url?host_nqn=$NVME_HOST&secret_file=secret" a.img
        expect_failure "$PENSTOCK" info "$url?host_nqn=$NVME_HOST"
        expect_failure "$PENSTOCK" info "$url?host_nqn=${NVME_HOST}0&secret_file=secret"
    done
    refuses 2 'takes secrets as --dhchap-secret-file' disk map a --target "$NQN" --host h --chap-user u --chap-secret-file secret
}

read_share() { # DIRECTORY
    timeout 60 nfs-cat "nfs://127.0.0.1$SCRATCH/$1/file?nfsport=$NFS_PORT&mountport=$NFS_PORT"
}

make_share() { # DIRECTORY
    chmod go+x "$SCRATCH"
    mkdir -m 755 "$1"
    echo text >"$1/file"
    chmod 644 "$1/file"
}

an_export_comes_and_goes() {
    local add=(export add share.d/ --client 127.0.0.1 --insecure --listen 127.0.0.1)
    serve
    make_share share.d
    changes "${add[@]}"
    expect_equal "$(read_share share.d)" text
    changes export add share.d --client 192.0.2.0/24 --client 198.51.100.7 --read-only
    refuses 1 'add --replace-access' "${add[@]}" --read-only
    refuses 1 'add --replace-access' "${add[@]}" --no-root-squash
    refuses 1 'its --name differs' "${add[@]}" --name /other
    refuses 1 'cannot export' export add absent.d --client 127.0.0.1
    refuses 2 'must be an address or a network' export add share.d --client 300.1.1.1/99
    changes "${add[@]}" --read-only --replace-access
    crash_and_restart
    expect_field '[.clients[] | [.from, .read_only]]' \
        '[["127.0.0.1/32",true],["192.0.2.0/24",true],["198.51.100.7/32",true]]' export show share.d
    control apply "$CONFIG"
    expect_equal "$(read_share share.d)" text
    changes export remove share.d --client 127.0.0.1/32
    expect_failure read_share share.d
    changes export remove share.d
    expect_field .exports '[]' export show
}

a_client_is_added_to_the_files_export() {
    make_share share.d
    serve '' '' '' "{path: $SCRATCH/share.d, listen: [127.0.0.1], clients: [{from: 192.0.2.1}]}"
    expect_failure read_share share.d
    changes export add share.d --client 127.0.0.1 --insecure
    expect_equal "$(read_share share.d)" text
    expect_field .changed false export add share.d --client 192.0.2.1
    refuses 1 'the configuration exports' export add share.d --client 192.0.2.1 --read-only
    refuses 1 'the configuration exports' export remove share.d
    write_whole_config
    refuses 2 'which the configuration lacks' apply "$CONFIG"
    crash_and_restart
    expect_field .exports '[]' export show
    changes export remove share.d
}

the_file_cannot_widen_an_export() {
    local options
    make_share share.d
    serve
    ask export add share.d --client '*' --listen 127.0.0.1
    for options in 'listen: [0.0.0.0]' 'listen: [127.0.0.1], '{'crossmnt: true','name: /other','fsid: x'}; do
        write_whole_config '' '' '' "{path: $SCRATCH/share.d, $options, clients: [{from: 192.0.2.1}]}"
        refuses 2 "penstock.yaml:10: 'penstock export add' .* with another" apply "$CONFIG"
    done
    write_whole_config '' '' '' "{path: $SCRATCH/share.d, listen: [127.0.0.1], clients: [{from: 192.0.2.1}]}"
    control apply "$CONFIG"
    expect_field '[.clients[].from]' '["192.0.2.1/32","*"]' export show share.d
}

private_exports_stay_on_loopback() {
    make_share share.d
    write_whole_config
    echo 'private_exports: true' >>"$CONFIG"
    start
    refuses 1 'only users of this machine' export add share.d --client 192.0.2.1
    changes export add share.d --client 127.0.0.1 --listen 127.0.0.1
}

a_taken_port_changes_nothing() {
    make_share share.d
    start_server other ram:1M --port "$NFS_PORT"
    serve
    refuses 1 "127.0.0.1:$NFS_PORT" export add share.d --client 127.0.0.1 --listen 127.0.0.1
}

check "a host that the file does not admit gets only its mapped disk" a_new_host_gets_only_its_disk
check "a host in a shared entry gets its disk alone" a_host_keeps_what_the_file_gives "{names: [$HOST1, $HOST2]}"
check "a host that is admitted as anyone gets its disk alone" a_host_keeps_what_the_file_gives "{name: '*'}"
check "a host keeps needing the secret of its own entry" the_files_conditions_still_apply "$HOST1"
check "a host keeps needing the secret of the entry for anyone" the_files_conditions_still_apply '*'
check "networks and secrets guard a host, and are never shown" networks_and_secrets_guard_a_host
check "a host that has no disk left keeps needing its secret" a_host_without_disks_keeps_its_secret
check "the entry for anyone does not get a host's disks when its own entry goes" anyone_does_not_stand_in_for_a_lost_entry
check "the file cannot admit a host to its mapped disks more freely" the_file_cannot_loosen_a_mapping
check "a disk that was mapped under the file's secret is not served without it" an_earlier_admission_does_not_come_back
check "a network or secret must hold for every entry of the host" options_must_hold_for_every_entry
check "a host loses the LUNs behind anyone's secret only by consent, and not their numbers" \
    leaving_the_entry_for_anyone_needs_consent "{name: '*', $WRITTEN_CHAP}"
check "a host does not get the LUNs of an entry for anyone that an earlier one overrules" \
    leaving_the_entry_for_anyone_needs_consent "{name: '*', from: [127.0.0.1], luns: []}, {name: '*'}"
check "a host does not get the LUNs that anyone has at some portals only" \
    leaving_the_entry_for_anyone_needs_consent "{name: '*', tags: [1]}"
check "the file cannot make a read-only mapping writable" the_file_cannot_make_a_mapping_writable
check "the file cannot give a host its mapped disk as a second namespace" the_file_cannot_repeat_a_namespace
check "a host that is given a secret keeps the LUNs that anyone has" a_secret_keeps_what_anyone_has
check "a wrong mapping changes nothing" bad_mappings_change_nothing
check "disks come and go under a host that never logs out" a_host_that_never_logs_out
check "a host gets the number that it has gone longest without, below 256" gets_the_number_longest_free
check "a number that apply took from a connected host is not given out" avoids_a_number_that_apply_took
check "an NVMe host gets a namespace, behind its secret" an_nvme_host_gets_a_namespace
check "an export and its clients come and go, as libnfs sees" an_export_comes_and_goes
check "a client can be added to an export of the file" a_client_is_added_to_the_files_export
check "the file cannot serve a command's clients elsewhere or otherwise" the_file_cannot_widen_an_export
check "a server whose exports are private refuses one for other machines" private_exports_stay_on_loopback
check "an export whose port is taken is not added" a_taken_port_changes_nothing
check "a forgotten host does not get its number again" a_forgotten_host_does_not_get_its_number_again
finish
