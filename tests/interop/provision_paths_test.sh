#!/usr/bin/env bash
# The commands of provisioning, given other names for one file, and files that are not as expected.
. "$(dirname "$0")/provision_lib.sh"

TENANT=iqn.2026-12.com.example:tenant

an_offline_disks_file_is_not_taken_by_another_name() {
    serve '{name: written, path: written.img, size: 1M, create: true}'
    create a
    control offline a
    control offline written
    mkdir names.d
    ln -s .. names.d/link
    ln a.img names.d/hard
    refuses 1 "is the disk 'a'" disk create b --path names.d/link/a.img --size 4M
    refuses 1 "is the disk 'a'" disk create b --path names.d/hard
    refuses 1 "is the disk 'written'" disk create b --path names.d/link/written.img
    truncate -s 1M other.img
    changes disk create b --path other.img
    control online a
}

a_disk_outlasts_the_directory_it_was_made_from() {
    serve
    mkdir -p job.d real.d/inner
    ln -s ../real.d/inner job.d/link
    (cd job.d && "$PENSTOCK" disk create a --path ../a.img --size 4M --state ../main.state)
    changes disk create b --path job.d/link/../b.img --size 4M
    [[ -f real.d/b.img ]]
    rm -r job.d
    crash_and_restart
    expect_field '[.disks[].state]' '["online","online"]' disk show
    expect_field .changed false disk create a --path "$(pwd -P)/a.img"
}

delete_says_whether_it_removed_a_file() {
    serve
    create a
    create b
    create c
    expect_field .file_removed true disk delete a --remove-file
    expect_field .file_removed false disk delete a --remove-file
    expect_field .file_removed false disk delete b
    mv c.img moved.img
    expect_match "$(control disk delete c --remove-file)" 'no file was at its path'
}

an_exports_name_is_not_taken_for_a_path_that_is_not_exported() {
    serve
    mkdir files.d
    ask export add files.d --client 127.0.0.1 --listen 127.0.0.1 --name /public >/dev/null
    refuses 1 'name of the export .*/files.d' export remove /public
    refuses 1 'name of the export .*/files.d' export remove /public --client 127.0.0.1
    refuses 1 'name of the export .*/files.d' export show /public
    changes export remove files.d
}

a_secrets_file_is_checked() {
    local arguments=(disk map a --target "$TARGET" --host "$TENANT" --chap-user tenant
        --chap-secret-file secret)
    serve
    create a
    printf 'a-secret-in-latin-\xe9\n' >secret
    refuses 2 'secret must hold the secret alone, on one line, in UTF-8' "${arguments[@]}"
    echo a-long-enough-secret >secret
    chmod 644 secret
    expect_match "$(control "${arguments[@]}" 2>&1)" 'every user may read the secret in secret'
    chmod 600 secret
    expect_no_match "$(control "${arguments[@]}" 2>&1)" 'every user'
}

a_script_is_told_of_a_missing_server() {
    expect_status 1 ask disk show >answer
    expect_match "$(jq -r .error answer)" 'no server is running'
}

check "an offline disk's file is not taken by another name" an_offline_disks_file_is_not_taken_by_another_name
check "a disk outlasts the directory that it was made from" a_disk_outlasts_the_directory_it_was_made_from
check "delete says whether it removed a file" delete_says_whether_it_removed_a_file
check "an export's name is not taken for a path that is not exported" an_exports_name_is_not_taken_for_a_path_that_is_not_exported
check "a secret's file is checked" a_secrets_file_is_checked
check "a script is told of a missing server" a_script_is_told_of_a_missing_server
finish
