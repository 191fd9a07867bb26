#!/usr/bin/env bash
# `serve --fallback`: the last good configuration, and when it must not be trusted.
. "$(dirname "$0")/server_lib.sh"

A='{name: a, path: a.img, size: 1M, create: true}' A0='{lun: 0, disk: a}'
COPY=main.state/last-good.yaml
umask 077

serve() {
    start_server main --config "$CONFIG" --fallback "$@"
}

serve_afresh() { # as write_config
    rm -rf main.state conf.d ./*.img
    write_config "$@"
    serve
}

admits() { # HOST [USER%SECRET@]
    iscsi-inq -i "$1" "${LUN/\/\////${2:-}}/0" >/dev/null
}

expect_no_start() { # REGEX
    expect_status 2 timeout 60 "$PENSTOCK" serve --config "$CONFIG" --fallback --state main.state 2>message
    expect_match "$(<message)" "$1"
}

falls_back_from() { # REGEX
    serve
    logged "error: .*$1"
    logged 'error: FALLBACK: .*last good configuration'
    admits "$HOST1" u%the-first-secret@
    expect_failure admits "$HOST1"
    expect_equal "$(serial_of "${LUN/\/\////u%the-first-secret@}/0")" "$serial"
    kill_server main
}

every_kind_of_mistake_falls_back() {
    local serial
    rm -rf main.state
    mkdir -p conf.d
    echo the-first-secret >secret
    write_config '' "$A0" '{name: "*", chap: {user: u, secret_file: secret}}'
    echo 'include: conf.d' >>"$CONFIG"
    echo "disks: [${A/a.img/$SCRATCH/a.img}]" >conf.d/a.yaml
    serve
    expect_no_match "$(server_log main)" FALLBACK
    serial=$(status_of '.disks[0].serial')
    expect_equal "$(stat -c %a "$COPY")" 600
    kill_server main

    echo "disks: [{name: b, ram: 1M, serial: '$serial'}]" >conf.d/b.yaml
    falls_back_from 'conf.d/b.yaml:1: .*duplicate identity'
    echo 'disks: [{name: b, rma: 1M}]' >conf.d/b.yaml
    expect_refusal 2 'b.yaml:1: unknown key' serve --config "$CONFIG" --state main.state
    falls_back_from "conf.d/b.yaml:1: unknown key 'rma'"
    rm conf.d/b.yaml secret
    falls_back_from 'cannot open .*/secret'
    rm -r "$CONFIG" conf.d
    falls_back_from 'cannot open .*penstock.yaml'
    expect_no_match "$(server_log main)" the-first-secret
}

has_told_systemd() { # REGEX
    grep -qE -- "$1" notify.out
}

has_left_fallback() {
    logged 'the fallback has ended'
}

a_good_apply_or_sighup_ends_it() {
    serve_afresh "$A" "$A0"
    start_process notify socat -u "UNIX-RECV:$SCRATCH/notify" -
    wait_until 30 test -S notify
    for cure in apply sighup; do
        kill_server main
        echo 'oops: 1' >>"$CONFIG"
        NOTIFY_SOCKET=$SCRATCH/notify serve
        wait_until 30 has_told_systemd "STATUS=FALLBACK.*unknown key 'oops'"
        expect_status 2 control apply "$CONFIG"
        write_config "$A" "$A0"
        control apply "$CONFIG" --dry-run
        expect_failure has_left_fallback
        if [[ $cure == apply ]]; then control apply "$CONFIG"; else kill -s HUP "$(process_id main)"; fi
        wait_until 30 has_left_fallback
    done
    wait_until 30 has_told_systemd 'RELOADING=1STATUS=READY=1$'
}

the_copy_follows_each_apply() {
    serve_afresh "$A" "$A0" "{names: [$HOST1, $HOST2]}"
    write_config "$A" "$A0" "{name: $HOST1}"
    control apply "$CONFIG"
    hold host "$HOST1"
    write_config '' '' "{name: $HOST2}"
    control apply "$CONFIG" --dry-run
    write_config '' '' "{names: [$HOST1, $HOST2]}"
    expect_status 1 control apply "$CONFIG"
    end_process host
    kill_server main
    start_server main ram:1M --port "$PORT" # a server without a file leaves the copy alone
    stop_server main
    echo '}' >>"$CONFIG"
    serve
    admits "$HOST1"
    expect_failure admits "$HOST2"
}

provisioned_disks_survive_a_fallback() {
    serve_afresh "$A" "$A0"
    "$PENSTOCK" disk create b --path b.img --size 2M --state main.state
    "$PENSTOCK" disk map b --target "$TARGET" --host "$HOST1" --lun 1 --state main.state
    kill_server main
    write_config "$A, {name: b, ram: 1M}" "$A0"
    serve
    expect_match "$(status_of .configuration.fallback_reason)" "another disk named 'b'"
    expect_status 1 control status --check
    expect_equal "$(iscsi-readcapacity16 -s -i "$HOST1" "$LUN/1")" 2097152
    write_config "$A" "$A0"
    control apply "$CONFIG"
    control status --check
}

a_file_that_strands_a_mapped_disk_falls_back() {
    serve_afresh "$A" "$A0" ' '
    logged 'warning: .*has no initiators'
    "$PENSTOCK" disk create b --path b.img --size 2M --state main.state
    "$PENSTOCK" disk map b --target "$TARGET" --host "$HOST1" --lun 1 --state main.state
    expect_equal "$(control apply "$CONFIG" 2>&1)" 'no difference'
    kill_server main
    sed -i "s/$TARGET/${TARGET}typo/" "$CONFIG"
    for _ in 1 2; do
        serve
        expect_match "$(status_of .configuration.fallback_reason)" "$TARGET"
        expect_equal "$(iscsi-readcapacity16 -s -i "$HOST1" "$LUN/1")" 2097152
        expect_no_match "$(server_log main)" 'has no initiators'
        kill_server main
    done
    start_server main --config "$CONFIG" # which is how to insist on the file
    kill_server main
    serve
    expect_equal "$(status_of '.configuration | [.fallback, (.record_problems | length)] | tojson')" '[false,1]'
}

an_untrustworthy_copy_is_not_started() {
    expect_refusal 2 'needs --config' serve ram:1M --fallback
    serve_afresh "$A" "$A0"
    stop_server main
    echo 'oops: 1' >>"$CONFIG"
    cp "$COPY" whole
    head -n -2 whole >"$COPY"
    "$PENSTOCK" check "$COPY"
    expect_no_start 'last-good.yaml is damaged'
    sed '1s/format 1/format 2/' whole >"$COPY"
    expect_no_start 'written by a later version'
    : >"$COPY"
    expect_no_start 'last-good.yaml is damaged'
    rm "$COPY"
    expect_no_start 'none has been saved'
    expect_match "$(<message)" "penstock.yaml:8: unknown key 'oops'"
}

# A limit on the size of files fails the write as a full disk does, and needs no privilege.
a_copy_that_cannot_be_replaced_is_removed() {
    serve_afresh "$A" "$A0" "{names: [$HOST1, $HOST2]}"
    write_config "$A" "$A0" "{name: $HOST1, from: [$(seq -s, -f 127.0.0.%g 250)]}"
    prlimit --pid "$(process_id main)" --fsize=2000:
    expect_match "$(control apply "$CONFIG")" '^! there is no last good configuration.*cannot write'
    admits "$HOST1"
    [[ ! -e $COPY ]]
    prlimit --pid "$(process_id main)" --fsize=unlimited:
    expect_equal "$(control apply "$CONFIG")" 'no difference'
    expect_no_match "$(<"$COPY")" "$HOST2"

    rm "$COPY"
    mkdir "$COPY"
    expect_match "$(control apply "$CONFIG")" '^! the last good configuration is out of date.*by hand'
    stop_server main
    serve
    logged 'error: the last good configuration is out of date'
}

check "each kind of mistake starts the last good configuration, which needs no other file" \
    every_kind_of_mistake_falls_back
check "systemd is told, and a good apply or SIGHUP ends the fallback" a_good_apply_or_sighup_ends_it
check "the copy follows each apply, and no dry run or refusal" the_copy_follows_each_apply
check "provisioned disks are served in a fallback, and status --check fails" \
    provisioned_disks_survive_a_fallback
check "a file that strands a mapped disk falls back" a_file_that_strands_a_mapped_disk_falls_back
check "a missing, cut or later copy is not started" an_untrustworthy_copy_is_not_started
check "a copy that cannot be replaced is removed, and serving goes on" \
    a_copy_that_cannot_be_replaced_is_removed
finish
