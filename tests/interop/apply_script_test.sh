#!/usr/bin/env bash
# What scripts need of `apply`: forcing one disk, JSON, and a disk that is made again.
. "$(dirname "$0")/server_lib.sh"

A='{name: a, path: a.img, size: 1M, create: true}' B='{name: b, ram: 1M}' C='{name: "-c d", ram: 1M}'
A0='{lun: 0, disk: a}' B1='{lun: 1, disk: b}' C2='{lun: 2, disk: "-c d"}'

serve_to_a_host() {
    rm -rf main.state ./*.img
    write_config "$A, $B, $C" "$A0, $B1, $C2"
    start_server main --config "$CONFIG"
    hold host "$HOST1"
}

forced_by() { # ARGUMENT...
    control apply --dry-run --json "$@" | jq -r '[.in_use[] | select(.forced) | .disk] | join(",")'
}

force_takes_disks_or_everything() {
    serve_to_a_host
    write_config '' ''
    expect_equal "$(forced_by "$CONFIG")" ''
    expect_equal "$(forced_by "$CONFIG" --force)" 'a,b,-c d'
    expect_equal "$(forced_by --force "$CONFIG")" 'a,b,-c d'
    expect_equal "$(forced_by --force -- "$CONFIG")" 'a,b,-c d'
    expect_equal "$(forced_by "$CONFIG" --force b)" b
    expect_equal "$(forced_by --force a.img "$CONFIG")" a
    expect_equal "$(forced_by --force b "$CONFIG" --force='-c d')" 'b,-c d'
    expect_equal "$(forced_by --force a --force b "$CONFIG")" a,b
    expect_equal "$(forced_by "$CONFIG" --force typo)" ''
    cp "$CONFIG" b
    expect_equal "$(forced_by --force b b)" b
    expect_refusal 2 'lacks its disk' apply "$CONFIG" --force=
    expect_refusal 2 'lacks its disk' apply "$CONFIG" --force ''
    expect_refusal 2 'lacks its disk' apply "$CONFIG" --force a --force
    expect_refusal 2 'takes one FILE' apply --force=a --force "$CONFIG"
    expect_refusal 2 'takes one FILE' apply "$CONFIG" --force a b
    expect_refusal 2 'limit of 16 KiB' apply "$CONFIG" --force={1..1000}

    write_config "$C" "$C2"
    expect_status 1 control apply "$CONFIG" --force a 2>message
    expect_match "$(<message)" "would remove the disk 'b'.*apply --force b"
    expect_answers host 'write 0' good
    control apply "$CONFIG" --force a --force b
    expect_equal "$(status_of '.disks | length')" 1
    expect_match "$(control apply "$CONFIG" --force a)" "^! warning: there is no disk 'a' to force"
}

# reports STATUS JQ_CONDITION OPTION...
reports() {
    expect_status "$1" control apply "$CONFIG" --json "${@:3}" >report
    jq -e "$2" report || fail "not $2: $(<report)"
    expect_equal "$(jq -c keys report)" \
        '["applied","changed","changes","dry_run","error","in_use","problems","refusal","warnings"]'
}

json_reports_every_outcome() {
    serve_to_a_host
    reports 0 '.applied and (.changed | not) and .changes == [] and .error == null'
    write_config "$A, $B, {name: \"\\e\\\"\", path: missing.img}" "$A0, $B1"
    reports 0 '(.applied or .changed | not) and .dry_run and (.refusal | test("in use"))' --dry-run
    reports 1 "(.applied or .changed | not) and .error == .refusal and
        .in_use == [{disk: \"-c d\", change: \"remove\", hosts: [\"$HOST1\"], forced: false}]"
    reports 0 '.applied and .changed and (.changes | length) == 3 and .refusal == null and
        (.problems[0] | test("offline.*missing.img"))' --force='-c d'
    write_config "$A, $B" '{lun: 0, disk: b}'
    reports 0 '.warnings[0] | test("another disk")' --dry-run
    stop_server main
    reports 1 '(.applied | not) and .error != null'
    echo 'oops: 1' >>"$CONFIG"
    reports 2 '(.applied | not) and (.error | test("penstock.yaml:8: unknown key"))'
}

remove_a() {
    write_config '' ''
    control apply "$CONFIG" --force a
}

refuses_to_add() { # DISK REGEX OPTION...
    write_config "$1" "$A0"
    expect_status 1 control apply "$CONFIG" "${@:3}" 2>message
    expect_match "$(<message)" "$2"
    expect_equal "$(status_of '.disks | length')" 0
    [[ ! -e a.img && ! -e other.img ]]
}

a_deleted_disk_is_made_again_only_as_a_new_one() {
    local new=${A/size/serial: second, size}
    rm -rf main.state ./*.img
    write_config "$A" "$A0"
    start_server main --config "$CONFIG"
    remove_a
    write_config "$A" "$A0"
    expect_no_match "$(control apply "$CONFIG" --force a)" '^!' # its file is still there
    hold host "$HOST1"
    rm a.img
    wait_until 30 logged "the disk 'a' is offline"
    remove_a
    refuses_to_add "$A" 'a.img is missing; mount or restore it.*new serial'
    refuses_to_add "$A" 'new serial' --force a
    refuses_to_add "${A/a.img/other.img}" 'new serial' --force a
    refuses_to_add "$new" "blank disk, add '--force a'"
    refuses_to_add "$new" "blank disk, add '--force a'" --force
    expect_match "$(control apply "$CONFIG" --force a --dry-run)" 'is made again, and is blank'
    refuses_to_add "$new" "blank disk, add '--force a'"
    control apply "$CONFIG" --force a
    expect_equal "$(serial_of "$LUN/0")" second
    has_size "$LUN/0" 1048576

    # While the disk stays in the file, no force makes it blank.
    stop_server main
    rm a.img
    start_server main --config "$CONFIG"
    expect_match "$(control apply "$CONFIG" --force a)" '^! .*not created twice'
    [[ ! -e a.img ]]
}

check "--force takes single disks, or else everything" force_takes_disks_or_everything
check "--json reports every outcome with the same fields" json_reports_every_outcome
check "a deleted disk is made again only on request, and as a new one" \
    a_deleted_disk_is_made_again_only_as_a_new_one
finish
