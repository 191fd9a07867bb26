#!/usr/bin/env bash
# Ansible runs the playbook in examples/ansible, and QEMU's initiator uses the disk.
. "$(dirname "$0")/server_lib.sh"

DISK="$SCRATCH/a disk; \"quoted\".img"

serve() {
    rm -rf main.state "$DISK"
    (umask 077 && echo hush-the-first-one >host1.secret)
    printf '%s\n' 'version: 1' "targets: [{name: '$TARGET', portals: [$PORTAL]}]" >"$CONFIG"
    start_server main --config "$CONFIG"
    jq -n --arg program "$PENSTOCK" --arg path "$DISK" --arg scratch "$SCRATCH" '{
        ansible_become: false, ansible_pipelining: true, ansible_python_interpreter: "/usr/bin/python3",
        penstock_program: $program, penstock_state: "\($scratch)/main.state",
        disk_path: $path, disk_size: "8M", host_network: "127.0.0.1",
        chap_secret_file: "\($scratch)/host1.secret"}' >here.json
}

run_playbook() { # ARGUMENT...
    local examples=$ROOT/examples/ansible status=0
    HOME=$SCRATCH ANSIBLE_REMOTE_TMP=$SCRATCH/ansible ANSIBLE_NO_TARGET_SYSLOG=1 LC_ALL=C.UTF-8 \
        ansible-playbook -vvv -i localhost, -c local "$examples/disk.yml" \
        -e "@$examples/vm1.yml" -e @here.json "$@" </dev/null &>playbook.log || status=$?
    expect_no_match "$(cat playbook.log && server_log main)" hush- || return 99
    return "$status"
}

expect_changes() { # COUNT ARGUMENT...
    run_playbook "${@:2}"
    expect_match "$(grep '^localhost *:' playbook.log)" " changed=$1 .* failed=0 "
}

# Runs qemu-io as the host, on the LUN that the playbook last reported.
use_disk() { # SECRET ARGUMENT...
    local lun
    lun=$(sed -n 's/.*"msg": "LUN \([0-9]*\),.*/\1/p' playbook.log)
    qemu-io --object "secret,id=chap,data=$1" "${@:2}" --image-opts \
        "driver=iscsi,transport=tcp,portal=127.0.0.1:$PORT,target=$TARGET,lun=$lun,initiator-name=$HOST1,user=host1,password-secret=chap"
}

a_disk_is_provided_and_grown() {
    serve
    expect_changes 0 --check
    expect_changes 2
    expect_changes 0
    expect_match "$(<playbook.log)" "wwn-0x$(status_of '.disks[0].naa'), $LUN/[0-9]+ "
    use_disk hush-the-first-one -c 'write -P 90 7M 1M' -c 'read -P 90 7M 1M'
    expect_equal "$(tail -c 1M "$DISK" | tr -d Z | wc -c)" 0
    expect_failure use_disk another-secret -c length

    echo hush-the-second-one >host1.secret
    expect_changes 2 -e disk_size=16M
    use_disk hush-the-second-one -c 'read -P 90 7M 1M' -c 'write 15M 1M'
    expect_failure use_disk hush-the-first-one -c length

    expect_status 2 run_playbook
    expect_match "$(<playbook.log)" 'never shrunk'
}

a_disk_is_taken_away() {
    serve
    expect_changes 2 -e host_network=192.0.2.0/24
    expect_failure use_disk hush-the-first-one -c length
    expect_changes 2 -e state=absent
    expect_changes 0 -e state=absent
    expect_equal "$(status_of '.disks | length')" 0
    "$PENSTOCK" disk create vm1 --path "$DISK" --state main.state # so the file was kept
    expect_changes 1 -e state=absent -e remove_file=true
    [[ ! -e $DISK ]]
}

check "the playbook provides and grows a disk, and changes nothing the second time" a_disk_is_provided_and_grown
check "the playbook takes a disk away, and removes its file only if told to" a_disk_is_taken_away
finish
