#!/usr/bin/env bash
# libpenstock against our server and tgt, its installed form, and its examples.
. "$(dirname "$0")/client_lib.sh"

library_user() {
    "$BUILD/tests/interop/library_user" "$@"
}

every_call_works() { # SCHEME OPTIONS
    serve_file 64M --srp-port "$(free_port)"
    library_user "$(server_url main "$1")?$2" shapes holes raw misuse own_loop reader
    stop_server main
}

serve_disk_and_file() {
    mkdir share
    truncate -s 64M share/file
    serve_file 64M --export share --no-root-squash --nfs-port "$(free_port)" --nfs-rdma-port "$(free_port)"
}

file_url() { # INDEX: 1 for TCP and 2 for RDMA
    server_url main nfs "$1" | sed 's|?|/file?|'
}

files_have_holes_and_grow() { # INDEX
    serve_disk_and_file
    library_user "$(file_url "$1")" shapes holes reader growth
    library_user "$(file_url "$1")&version=3" growth
    library_user "$(file_url "$1")&version=4.1" growth
    expect_equal "$(stat -c %s share/file)" $((73 << 20))
}

calls_can_be_interrupted() {
    local url
    serve_disk_and_file
    for url in "$(server_url main iscsi)" "$(server_url main iser)" "$(file_url 1)"; do
        SERVER=$(process_id main) library_user "$url" interruption
    done
}

scattered_writes_never_run_dry() { # PROFILE
    start_server main ram:256M --port "$(free_port)" --rdma builtin --rdma-profile "$1"
    library_user "$(server_url main iser)?rdma=builtin&rdma_profile=$1" scatter shapes
    stop_server main
    expect_no_match "$(server_log main)" 'violation|aborts=[1-9]'
}

tgt_round_trips() {
    local port url
    port=$(free_port)
    url=iscsi://127.0.0.1:$port/$TGT_NAME/1
    truncate -s 64M "$SCRATCH/tgt.img"
    start_tgt tgt "$port" "$SCRATCH/tgt.img"
    library_user "$url" shapes raw misuse own_loop
    tgt_admin tgt --tid 1 --mode logicalunit --op update --lun 1 --params thin_provisioning=1
    tgt_admin tgt --tid 1 --mode target --op update -n HeaderDigest -v CRC32C
    tgt_admin tgt --tid 1 --mode target --op update -n DataDigest -v CRC32C
    tgt_admin tgt --tid 1 --mode target --op update -n ImmediateData -v No
    library_user "$url?header_digest=on&data_digest=on" shapes holes
    end_process tgt KILL
}

exports_are_the_header_and_versioned() {
    local declared exported
    declared=$(grep -E '^[a-z]' "$ROOT/include/penstock.h" | grep -v '^typedef' |
        grep -oE 'penstock_[a-z_]+\(' | tr -d '(' | sort)
    exported=$(nm -D --defined-only "$BUILD/libpenstock.so" | awk '$2 != "A" { print $3 }')
    expect_equal "$(sed -n 's/@@PENSTOCK_[0-9.]*$//p' <<<"$exported" | sort)" "$declared"
    expect_equal "$(wc -l <<<"$exported")" "$(wc -l <<<"$declared")"
}

examples_build_against_the_installed_library() {
    local stage=$SCRATCH/stage example flags url
    meson install -C "$BUILD" --no-rebuild --quiet --tags runtime,devel --destdir "$stage"
    PKG_CONFIG_PATH=$(find "$stage" -name pkgconfig)
    export PKG_CONFIG_PATH PKG_CONFIG_SYSROOT_DIR=$stage LD_LIBRARY_PATH=${PKG_CONFIG_PATH%/*}
    read -ra flags < <(pkg-config --cflags --libs penstock)
    for example in read_block poll_loop; do
        cc -std=c99 -Wall -Wextra -Wpedantic -Werror -fsanitize=address,undefined \
            "$ROOT/examples/$example.c" "${flags[@]}" -o "$SCRATCH/$example"
    done
    serve_file 64M
    url=$(server_url main iscsi)
    qemu-io -f raw -c 'write -q -P 3 0 512' -c 'write -q -P 2 63M 1M' "$url"
    expect_equal "$("$SCRATCH/read_block" "$url")" \
        "67108864 bytes, starting with 03 03 03 03 03 03 03 03"
    expect_equal "$("$SCRATCH/poll_loop" "$(server_url main iser)" "$url")" $((3 * 512 + (2 << 20)))
    stop_server main
}

check "every call works over TCP" every_call_works iscsi ""
check "every call works over TCP with digests" every_call_works iscsi "header_digest=on&data_digest=on"
check "every call works over iSER" every_call_works iser ""
check "every call works over SRP" every_call_works srp ""
check "an NFS file has holes and grows, over TCP" files_have_holes_and_grow 1
check "an NFS file has holes and grows, over RDMA" files_have_holes_and_grow 2
check "a signal interrupts a call, but only if the program asks" calls_can_be_interrupted
for profile in tiny x722 mlx5; do
    check "scattered 4 MiB writes at depth 64 never run dry on $profile" \
        scattered_writes_never_run_dry $profile
done
check "data makes the round trip through tgt" tgt_round_trips
check "the library exports the header's functions alone, with versions" \
    exports_are_the_header_and_versioned
check "the examples build against the installed library, and run" \
    examples_build_against_the_installed_library
finish
