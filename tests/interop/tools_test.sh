#!/usr/bin/env bash
# penstock info and bench, and CHAP from the client's side.
. "$(dirname "$0")/client_lib.sh"

NAME=iqn.2026-12.test:store

info() {
    "$PENSTOCK" info "$@"
}

bench_json() { # JQ_CONDITION ARGUMENT...
    "$PENSTOCK" bench --json --seconds 0.2 "${@:2}" | tee /dev/stderr | jq -e "$1"
}

# Prints "HOST:PORT".
serve_configured() {
    local portal
    portal=127.0.0.1:$(free_port)
    cat >config.yaml <<EOF
version: 1
disks: [{name: a, ram: 8M, block_size: 4096, serial: S1}, {name: b, ram: 1M, read_only: true}]
targets:
  - name: $NAME
    portals: [{listen: "$portal"}]
    luns: [{lun: 0, disk: a}, {lun: 300, disk: b}]
    initiators:
      - name: iqn.2026-12.test:open
      - name: iqn.2026-12.test:guarded
        chap: {user: host, secret: "hush/a@b?c%d:e"}
        mutual_chap: {user: store, secret: hush-the-other-way}
EOF
    start_server main --config config.yaml
    echo "$portal"
}

info_lists_and_describes() { # SCHEME
    local base who='?initiator_name=iqn.2026-12.test:open'
    base=$1://$(serve_configured)
    expect_equal "$(info "$base$who")" "$base/$NAME$who"
    expect_equal "$(info "$base/$NAME/$who" --json | jq -c .urls)" "[\"$base/$NAME/0$who\",\"$base/$NAME/300$who\"]"
    expect_match "$(info "$base/$NAME/0$who")" '^size: 8388608 \(8 MiB\)$'
    info --json "$base/$NAME/0$who" | jq -e '.block_size == 4096 and .serial == "S1" and (.read_only | not)'
    info --json "$base/$NAME/300$who" | jq -e '.size == 1048576 and .read_only'
    expect_refusal 1 'different disk' info "$base/$NAME/0$who" "$base/$NAME/300$who"
    expect_refusal 1 'read-only' bench --rw write "$base/$NAME/300$who"
    expect_refusal 1 'read-only' copy config.yaml "$base/$NAME/300$who"
    expect_refusal 0 'lists nothing' info "$base"
    expect_refusal 1 'login refused.*initiator iqn' info "$base/$NAME/0"
}

chap_works_with_every_hash() { # SCHEME
    local disk hash mutual='target_user=store&target_secret=hush-the-other-way'
    disk="$(serve_configured)/$NAME/0?initiator_name=iqn.2026-12.test:guarded"
    for hash in md5 sha1 sha256 sha3-256; do
        info "$1://host%hush/a@b?c%d:e@$disk&chap_algorithm=$hash"
        info "$1://host%hush/a@b?c%d:e@$disk&chap_algorithm=$hash&$mutual"
        expect_refusal 1 'authentication failed' info "$1://host%hush-wrong@$disk&chap_algorithm=$hash"
        expect_refusal 1 'mutual CHAP failed' \
            info "$1://host%hush/a@b?c%d:e@$disk&chap_algorithm=$hash&${mutual}x"
    done
    printf '\xef\xbb\xbfhush/a@b?c%%d:e\r\n\r\n' >secret
    expect_no_match "$(info "$1://host@$disk&secret_file=secret&$mutual")" hush
    expect_refusal 1 'USER%SECRET@' info "$1://$disk"
}

chap_works_against_tgt() {
    local port disk
    port=$(free_port)
    disk=127.0.0.1:$port/$TGT_NAME/1
    truncate -s 1M tgt.img
    start_tgt tgt "$port" "$WORK/tgt.img"
    expect_equal "$(info "iscsi://127.0.0.1:$port")" "iscsi://${disk%/1}"
    tgt_admin tgt --mode account --op new --user host --password hush-one-way-1
    tgt_admin tgt --mode account --op new --user store --password hush-other-way
    tgt_admin tgt --mode account --op bind --tid 1 --user host
    tgt_admin tgt --mode account --op bind --tid 1 --user store --outgoing
    info "iscsi://host%hush-one-way-1@$disk"
    info "iscsi://host%hush-one-way-1@$disk?target_user=store&target_secret=hush-other-way"
    expect_refusal 1 'login refused' info "iscsi://host%hush-wrong@$disk"
    expect_refusal 1 'mutual CHAP failed' \
        info "iscsi://host%hush-one-way-1@$disk?target_user=store&target_secret=hush-wrong"
    expect_refusal 1 'no such LUN' info "iscsi://host%hush-one-way-1@${disk%/1}/2"
}

bench_reports_each_pattern() { # SCHEME
    local pattern
    start_server main ram:1M --port "$(free_port)"
    for pattern in write randwrite read randread; do
        bench_json '.errors == 0 and .verified_bytes > 0 and .iops > 0 and .p50_us > 0 and
            .p50_us <= .p99_us and .p99_us <= .max_us and (.mib_per_s * 16 / .iops - 1 | fabs) < 0.001' \
            --rw "$pattern" --bs 64k --verify "$(server_url main "$1")"
    done
}

only_a_write_load_warns_and_writes() {
    local url
    serve_file 1M
    url=$(server_url main iscsi)
    expect_refusal 0 'zeros and went unverified' bench --verify --seconds 0.05 "$url"
    expect_no_match "$("$PENSTOCK" bench --seconds 0.05 "$url" 2>&1)" overwrite
    cmp -n 1M disk.img /dev/zero
    expect_refusal 0 'will overwrite the data' bench --rw write --bs 1M --seconds 0.05 "$url"
    bench_json '.errors == 0 and .verified_bytes >= 1048576' --bs 1M --verify "$url"
}

verify_finds_damaged_and_misplaced_data() {
    local url
    serve_file 1M
    url=$(server_url main iser)
    bench_json '.errors == 0' --rw write --bs 1M --verify "$url"
    dd if=disk.img of=disk.img bs=512 skip=3 seek=9 count=1 conv=notrunc status=none
    expect_refusal 1 'byte 4608 belongs at byte 1536' bench --bs 1M --verify "$url"
    printf damage | dd of=disk.img bs=1 seek=1500 conv=notrunc status=none
    expect_refusal 1 'byte 1024 is damaged' bench --bs 1M --verify --json "$url"
    jq -e '.errors > 0' "$SCRATCH/said"
}

# tgt's null store acknowledges writes and keeps nothing.
verify_finds_lost_writes() {
    local port
    port=$(free_port)
    start_tgt tgt "$port"
    tgt_admin tgt --tid 1 --mode logicalunit --op new --lun 1 --bstype null -b nothing
    expect_refusal 1 'verification failed' \
        bench --rw randwrite --verify --seconds 0.05 "iscsi://127.0.0.1:$port/$TGT_NAME/1"
}

mistakes_are_named() {
    local url
    serve_file 1M
    url=$(server_url main iscsi)
    expect_refusal 2 'needs a URL' info
    expect_refusal 2 'bad URL.*iscsi://' info disk.img
    expect_refusal 2 'bad URL.*port' info iscsi://me%hush@127.0.0.1:99999/x/0
    expect_refusal 1 'refused; check that an iSCSI target' info "iscsi://me%hush@127.0.0.1:$(free_port)/x/0"
    expect_refusal 1 'refused' info "iser://127.0.0.1:$(free_port)/x/0" --rdma builtin
    expect_refusal 2 'tiny' info "$url" --rdma-profile large
    expect_refusal 2 'timeout' info "$url" --timeout soon
    expect_refusal 2 'randwrite' bench "$url" --rw sideways
    expect_refusal 2 'multiple of 512' bench "$url" --bs 1000
    expect_refusal 2 'larger than' bench "$url" --bs 2M
    expect_refusal 2 '4 GiB' bench "$url" --bs 1G --depth 5
    expect_refusal 2 '--bs' bench "$url" --bs 0
    expect_refusal 2 '--depth' bench "$url" --depth 0
    expect_refusal 2 '--seconds' bench "$url" --seconds nan
}

bench_mixes_within_a_range() {
    local url pattern
    put_noise disk.img 8
    cp disk.img before
    serve_file 8M
    url=$(server_url main iscsi)
    for pattern in rw randrw; do
        bench_json '.errors == 0 and .verified_bytes > 0 and .reads + .writes == .requests and
            .reads > .writes and .writes > 0' "$url" --rw "$pattern" --rwmixread 75 --offset 2M --size 1M --verify
    done
    cmp -n 2M before disk.img
    cmp -i 3M before disk.img
    expect_refusal 2 'pass the end' bench "$url" --offset 7M --size 2M
    expect_refusal 2 'offset must be a multiple' bench "$url" --offset 100
    expect_refusal 2 'needs --rw rw' bench "$url" --rwmixread 10
}

istgt_is_listed_and_copied_to() {
    local port url
    port=$(free_port)
    put_noise istgt.img 20
    put_noise source 7 11
    truncate -s 20M source
    start_istgt istgt "$port" "$WORK/istgt.img"
    url=$(info "$(info "iscsi://127.0.0.1:$port")")
    expect_equal "$url" "iscsi://127.0.0.1:$port/$ISTGT_NAME/0"
    "$PENSTOCK" copy --verify source "$url"
    cmp source istgt.img
}

for scheme in iscsi iser; do
    check "$scheme: info lists targets and LUNs, and describes a disk" info_lists_and_describes $scheme
    check "$scheme: CHAP and mutual CHAP work with every hash" chap_works_with_every_hash $scheme
    check "$scheme: bench reports each pattern" bench_reports_each_pattern $scheme
done
check "discovery, CHAP and mutual CHAP work against tgt" chap_works_against_tgt
check "only a write load warns, and writes" only_a_write_load_warns_and_writes
check "--verify finds damaged and misplaced data" verify_finds_damaged_and_misplaced_data
check "--verify finds lost writes" verify_finds_lost_writes
check "each mistake is named" mistakes_are_named
check "bench mixes reads and writes within a range" bench_mixes_within_a_range
check "istgt is listed, and copied to" istgt_is_listed_and_copied_to
finish
