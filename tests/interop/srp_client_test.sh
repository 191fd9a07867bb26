#!/usr/bin/env bash
# The library and its tools over SRP, on the built-in iWARP.
. "$(dirname "$0")/client_lib.sh"

GUID=0002c90300a1b2c3

serve_srp() { # SIZE ARGUMENT...
    serve_file "$1" --rdma builtin --srp-port "$(free_port)" --srp-guid "$GUID" "${@:2}"
    URL=$(server_url main srp)
}

stop_after_clean_run() {
    stop_server main
    expect_no_match "$(server_log main)" 'violation|aborts=[1-9]'
}

info_lists_and_describes() {
    serve_srp 8M
    expect_equal "$("$PENSTOCK" info "${URL%/0}")" "$URL"
    expect_match "$("$PENSTOCK" info "$URL")" 'SRP on built-in iWARP'
    expect_equal "$("$PENSTOCK" info --json "$URL" | jq -c '[.size, .serial]')" \
        "$("$PENSTOCK" info --json "$(server_url main iscsi)" | jq -c '[8388608, .serial]')"
    "$PENSTOCK" info "$URL" "$(server_url main iser)"
    stop_after_clean_run
    expect_no_match "$(server_log main | grep '^penstock: ib\..*closed' | grep -v 'logged out')" .
}

copy_keeps_data_and_holes() { # OPTION...
    serve_srp 32M "$@"
    truncate -s 32M source
    put_noise source 9 4
    "$PENSTOCK" copy source "$URL" "$@"
    cmp source disk.img
    (($(allocated_kib disk.img) < 12 * 1024))
    "$PENSTOCK" copy "$URL" back "$@"
    cmp source back
    stop_after_clean_run
}

bench_verifies_small_and_large_io() {
    local size
    serve_srp 32M
    for size in 4k 8k 8704 4M; do
        "$PENSTOCK" bench "$URL" --rw randwrite --bs "$size" --depth 8 --seconds 0.1 --verify --json |
            jq -e '.errors == 0 and .verified_bytes > 0'
    done
    stop_after_clean_run
}

# In place, a vector of a few elements takes a descriptor for each.
every_call_works() {
    serve_srp 64M
    "$BUILD/tests/interop/library_user" "$URL" shapes holes raw misuse own_loop
    stop_after_clean_run
    expect_match "$(server_log main)" 'largest_descriptor_count=1[0-6]'
}

mistakes_are_named() {
    local port host=000102030405060708090a0b0c0d0e0f
    serve_srp 1M --allow "ib.$host"
    port=$(server_url main iser | cut -d/ -f3)
    expect_refusal 1 'allow the host ib\.[0-9a-f]{32}' info "$URL"
    "$PENSTOCK" info "$URL?port_id=$host"
    expect_refusal 1 'no target with the GUID 0000000000000001' \
        info "${URL/$GUID/0000000000000001}?port_id=$host"
    expect_refusal 1 'no such LUN' info "${URL%0}7?port_id=$host"
    expect_refusal 1 'not an SRP target' info "srp://$port/$GUID/0"
    expect_refusal 1 'refused' info "srp://127.0.0.1:$(free_port)/$GUID/0"
    expect_refusal 2 'bad URL.*16' info "${URL/$GUID/12}"
}

check "info lists LUNs, and finds the disk that iSCSI and iSER do" info_lists_and_describes
check "copy keeps data and holes" copy_keeps_data_and_holes
check "copy keeps data and holes on the smallest device" \
    copy_keeps_data_and_holes --rdma-profile tiny
check "bench verifies small and large I/O" bench_verifies_small_and_large_io
check "every call works, with lists of descriptors" every_call_works
check "a mistake gets its own message" mistakes_are_named
finish
