#!/usr/bin/env bash
# `penstock config` prints a file that serves the same, and no more.
. "$(dirname "$0")/server_lib.sh"

umask 077
IDENTITIES='[.disks[] | {name, serial, naa, uuid, nguid, block_bytes, size_bytes}]'

# Stops the server, and serves what it printed from another directory, with a new state directory.
serve_the_output() { # OPTION...
    mkdir -p elsewhere
    control config "$@" >elsewhere/printed.yaml
    stop_server main
    rm -r main.state
    start_server main --config elsewhere/printed.yaml
}

admits() { # HOST [USER%SECRET@]
    iscsi-inq -i "$1" "${LUN/\/\////${2:-}}/0" >/dev/null
}

options_become_a_file() {
    local before urls metrics disk=$'a "b": #\n\e[2Jé.img'
    truncate -s 1M "$disk"
    mkdir share
    metrics=127.0.0.1:$(free_port)
    start_server main "$disk" --port "$PORT" --srp-port "$(free_port)" --nvme-port "$(free_port)" \
        --export share --nfs-port "$(free_port)" --nfs-rdma-port "$(free_port)" --memory 64M \
        --metrics "$metrics"
    before=$(status_of "$IDENTITIES") urls=$(server_output main)
    serve_the_output
    expect_equal "$(status_of "$IDENTITIES")" "$before"
    expect_equal "$(server_output main)" "$urls"
    expect_equal "$(status_of .memory.limit_bytes)" $((64 << 20))
    expect_match "$(<elsewhere/printed.yaml)" "^metrics: \"$metrics\""
    expect_match "$(<elsewhere/printed.yaml)" '^private_exports: true'
    control config | cmp - elsewhere/printed.yaml
}

admits_another_user() {
    setpriv --reuid=2001 iscsi-inq "$LUN/0" >/dev/null
}

other_users_stay_out() {
    start_server main ram:1M --port "$PORT" --name "$TARGET"
    serve_the_output
    admits "$HOST1"
    expect_failure admits_another_user
    sed -i 's/^private_disks: true/private_disks: no/' elsewhere/printed.yaml
    expect_equal "$(control apply elsewhere/printed.yaml)" '~ private_disks: true becomes false'
    admits_another_user
    sed -i 's/^private_disks: no/private_disks: yes/; s/127.0.0.1/192.0.2.1/' elsewhere/printed.yaml
    expect_refusal 2 'private_disks admits only users of this machine' check elsewhere/printed.yaml
}

identities_hold_and_nothing_is_made_blank() {
    local before disks='{name: a, path: a.img, size: 1M, create: true, block_size: 4096},
        {name: b, path: b.img, size: 1M, create: true, designators: [{naa: 5000000000000001}]}'
    rm -rf main.state
    write_config "$disks" '{lun: 0, disk: a}, {lun: 1, disk: b}'
    start_server main --config "$CONFIG"
    write_config "${disks/, block_size: 4096/}" '{lun: 0, disk: a}, {lun: 1, disk: b}'
    control apply "$CONFIG"
    before=$(status_of "$IDENTITIES")
    serve_the_output
    expect_equal "$(status_of "$IDENTITIES")" "$before"
    control offline b
    rm b.img
    serve_the_output
    [[ ! -e b.img ]]
}

applying_the_output_disturbs_no_host() {
    rm -rf main.state ./*.img
    write_config '{name: a, path: a.img, size: 1M, create: true}, {name: b, ram: 1M}' \
        '{lun: 0, disk: a}, {lun: 1, disk: b}'
    start_server main --config "$CONFIG"
    hold host "$HOST1"
    control config >printed.yaml
    expect_no_match "$(control apply printed.yaml)" '^!'
    expect_answers host 'write 0' good
}

secrets_are_withheld_unless_asked_for() {
    echo the-filed-secret >secret
    write_config '{name: a, ram: 1M}' '{lun: 0, disk: a}' \
        "{name: $HOST1, chap: {user: u, secret: the-inline-secret}},
         {name: $HOST2, chap: {user: v, secret_file: secret}}"
    start_server main --config "$CONFIG"
    serve_the_output
    expect_no_match "$(<elsewhere/printed.yaml)" 'the-.*-secret'
    logged 'warning: .*printed.yaml:[0-9]+: this secret is withheld'
    admits "$HOST2" v%the-filed-secret@
    expect_failure admits "$HOST1" u%the-inline-secret@
    expect_failure admits "$HOST1"
    control apply "$CONFIG"
    rm secret
    serve_the_output --secrets
    admits "$HOST1" u%the-inline-secret@
    admits "$HOST2" v%the-filed-secret@
}

luns_of() { # HOST [USER%SECRET@]
    iscsi-ls -s -i "$1" "iscsi://${2:-}127.0.0.1:$PORT" | sed -n 's/^Lun:\([0-9]*\).*/\1/p' | xargs
}

what_commands_provisioned_is_printed() {
    local before
    rm -rf main.state ./*.img
    mkdir -p share
    echo the-mapped-secret >secret
    write_config '{name: a, path: a.img, size: 1M, create: true}' '{lun: 0, disk: a}' "{name: $HOST1}"
    echo "nfs: {port: $(free_port), rdma_port: $(free_port)}" >>"$CONFIG"
    start_server main --config "$CONFIG"
    "$PENSTOCK" disk create b --path b.img --size 2M --state main.state
    "$PENSTOCK" disk map b --target "$TARGET" --host "$HOST1" --lun 4 --state main.state
    "$PENSTOCK" disk map b --target "$TARGET" --host "$HOST2" --lun 5 --chap-user u --chap-secret-file secret --state main.state
    "$PENSTOCK" export add "$SCRATCH/share" --client 127.0.0.1 --listen 127.0.0.1 --state main.state
    before=$(status_of "[$IDENTITIES, .exports[].path]")
    expect_no_match "$(control config)" the-mapped-secret
    expect_no_match "$(<main.state/last-good.yaml)" b.img
    control config --secrets >printed.yaml
    hold host "$HOST1"
    expect_no_match "$(control apply printed.yaml)" '^!'
    control config --secrets | cmp - printed.yaml
    end_process host
    serve_the_output --secrets
    expect_equal "$(status_of "[$IDENTITIES, .exports[].path]")" "$before"
    expect_equal "$(luns_of "$HOST1"), $(luns_of "$HOST2" u%the-mapped-secret@)" '0 4, 5'
    expect_failure iscsi-inq -i "$HOST2" "$LUN/5"
}

a_public_secret_file_earns_a_warning() {
    local warning='warning: .*penstock.yaml:7: every user may read the secret in .*/secret'
    echo the-filed-secret >secret
    write_config '' '' '{name: "*", chap: {user: v, secret_file: secret}}'
    chmod 640 secret
    expect_no_match "$("$PENSTOCK" check "$CONFIG" 2>&1)" warning
    chmod 604 secret
    expect_match "$("$PENSTOCK" check "$CONFIG" 2>&1)" "$warning"
    start_server main --config "$CONFIG"
    logged "$warning"
    expect_match "$(control apply "$CONFIG" 2>&1)" "$warning"
}

failures_are_reported() {
    truncate -s 1M $'\xff.img'
    start_server main $'\xff.img' --port "$PORT"
    expect_refusal 1 'is not UTF-8' config --state main.state
    expect_refusal 2 'takes no operand' config "$CONFIG"
    write_config '' ''
    control apply "$CONFIG"
    expect_status 1 control config >/dev/full
}

applying_the_output_locks_no_host_out() {
    rm -rf main.state
    write_config '' '' ' '
    start_server main --config "$CONFIG"
    (umask 077 && echo the-mapped-secret >mapped.secret)
    "$PENSTOCK" disk create m --path m.img --size 1M --state main.state
    "$PENSTOCK" disk map m --target "$TARGET" --host "$HOST1" --lun 0 --chap-user u \
        --chap-secret-file mapped.secret --state main.state
    control config >printed.yaml
    expect_status 2 control apply printed.yaml 2>message
    expect_match "$(<message)" 'printed.yaml:[0-9]+: .*could not log in again'
    control config --secrets >printed.yaml
    control apply printed.yaml
    control apply "$CONFIG" --json >report
    expect_match "$(jq -r '.warnings[]' report)" "^the disk 'm' is still served.*disk delete"
    expect_match "$(jq -r '.warnings[]' report)" "^the host '$HOST1' is still served.*disk unmap"
    iscsi-inq -i "$HOST1" "${LUN/\/\////u%the-mapped-secret@}/0"
}

check "applying the output locks no host out, and undoing that says what stays" \
    applying_the_output_locks_no_host_out
check "a server started by options prints a file that serves the same" options_become_a_file
if setpriv --reuid=2001 true 2>/dev/null; then
    check "the file keeps other users out as the options did" other_users_stay_out
else
    skip "the file keeps other users out as the options did" "it needs root, to act as another user"
fi
check "identities and block sizes hold, and no missing file is made" \
    identities_hold_and_nothing_is_made_blank
check "applying the output disturbs no host" applying_the_output_disturbs_no_host
check "secrets are withheld unless asked for, and still demanded" secrets_are_withheld_unless_asked_for
check "what commands have provisioned is printed too" what_commands_provisioned_is_printed
check "a secret's file that every user may read earns a warning" a_public_secret_file_earns_a_warning
check "text that is not UTF-8, and a full output, are failures" failures_are_reported
finish
