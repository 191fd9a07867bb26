#!/usr/bin/env bash
# timeout: 400
# routine: ^rxe: data|^siw: data|^tcp: data|^tcp: DH
# Our NVMe client against Linux's target, nvmet.
. "$ROOT/tests/lab/lib.sh"

CLIENT=nqn.2026-12.test:client
HOST_SECRET=DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:
CONTROLLER_SECRET=DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:
WRONG_SECRET=${HOST_SECRET/:01:/:00:}
LIBRARY_USER=(env LIGHT_LOAD=1 "$BUILD/tests/interop/library_user")
NAMESPACES=$NVMET/subsystems/$NVMET_NQN/namespaces

# An emulated guest on a busy machine needs a patient keep-alive.
PATIENT=keep_alive=30

portal_url() { # tcp|rxe|siw
    case $1 in
    tcp) echo "nvme+tcp://$GUEST:4420" ;;
    rxe) echo "nvme+rdma://$ROCE:4420" ;;
    siw) echo "nvme+rdma://$GUEST:4421" ;;
    esac
}

namespace_url() { # tcp|rxe|siw [NSID]
    echo "$(portal_url "$1")/$NVMET_NQN/${2:-1}"
}

# The store is read directly too, so that a mistake made in both directions shows.
copy_round_trip() { # URL STORE
    head -c 2M /dev/urandom >"$SCRATCH/content"
    "$PENSTOCK" copy "$SCRATCH/content" "$1"
    read_direct "$2" 2 | cmp - "$SCRATCH/content"
}

expect_refused() { # URL EXTENDED_REGEX
    expect_status 1 "$PENSTOCK" info "$1" 2>"$SCRATCH/complaint"
    expect_match "$(<"$SCRATCH/complaint")" "$2"
}

expect_nvmet_saw_no_fault() {
    expect_no_kernel_message 'fatal|keep-alive|bad nvme-tcp|digest error|failed with status|invalid '
}

data_makes_the_round_trip() { # tcp|rxe|siw OPTIONS
    local url
    url="$(namespace_url "$1")?$PATIENT&$2"
    start_nvmet
    expect_equal "$("$PENSTOCK" info "$(portal_url "$1")")" "$(portal_url "$1")/$NVMET_NQN"
    copy_round_trip "$url" /dev/ram2
    "${LIBRARY_USER[@]}" "$url" shapes own_loop
    expect_nvmet_saw_no_fault
}

namespaces_are_described() {
    local report
    start_nvmet
    expect_equal "$("$PENSTOCK" info "$(portal_url tcp)/$NVMET_NQN")" \
        "$(namespace_url tcp 1 && namespace_url tcp 2)"
    report=$("$PENSTOCK" info "$(namespace_url tcp 2)" "$(namespace_url rxe 2)")
    expect_match "$report" "^identity: uuid.$(<"$NAMESPACES/2/device_uuid")$"
    expect_match "$report" '^size: 268435456 '
    expect_match "$report" '^product: Linux$'
    expect_refused "$(namespace_url tcp 3)" 'no such namespace'
    expect_refused "$(portal_url rxe)/nqn.2026-12.test:other/1" 'no such subsystem'
    expect_status 1 "$PENSTOCK" info "$(namespace_url tcp 1)" "$(namespace_url rxe 2)"
}

authentication_works() { # tcp|rxe|siw
    local url host=$NVMET/hosts/$CLIENT
    url="$(namespace_url "$1")?$PATIENT&host_nqn=$CLIENT"
    start_nvmet
    expect_refused "$url&secret=$HOST_SECRET&target_secret=$CONTROLLER_SECRET" 'did not offer'
    nvmet_admit "$NVMET_NQN" "$CLIENT" "$HOST_SECRET" "$CONTROLLER_SECRET"
    expect_refused "$(namespace_url "$1")" 'does not admit the host'
    expect_refused "$url" 'requires DH-HMAC-CHAP'
    expect_refused "$url&secret=$WRONG_SECRET" 'DH-HMAC-CHAP failed'
    expect_refused "$url&secret=$HOST_SECRET&target_secret=$WRONG_SECRET" 'DH-HMAC-CHAP failed'
    copy_round_trip "$url&secret=$HOST_SECRET" /dev/ram2
    echo ffdhe2048 >"$host/dhchap_dhgroup"
    echo 'hmac(sha512)' >"$host/dhchap_hash"
    copy_round_trip "$url&secret=$HOST_SECRET&target_secret=$CONTROLLER_SECRET" /dev/ram2
}

the_builtin_iwarp_reaches_siw() {
    start_nvmet
    host "$BUILD/tests/interop/library_user" "$(namespace_url siw)?$PATIENT&rdma=builtin" own_loop
    host "$PENSTOCK" bench --rw randwrite --verify --bs 128k --depth 4 --size 2M --seconds 1 \
        "$(namespace_url siw)?$PATIENT&rdma=builtin"
    expect_nvmet_saw_no_fault
}

start_verified_load() { # SECONDS [OPTION...] URL...
    local before
    before=$(cksum <<<"$(read_direct /dev/ram2 1 | od -N 64)")
    start_process load "$PENSTOCK" bench --rw randwrite --verify --bs 16k --depth 8 --size 1M \
        --timeout 60 --seconds "$@"
    wait_until 60 has_changed_from "$before"
}

has_changed_from() { # CHECKSUM
    [[ $(cksum <<<"$(read_direct /dev/ram2 1 | od -N 64)") != "$1" ]]
}

expect_load_passes() { # EXTENDED_REGEX
    wait_until 120 process_ended load
    expect_equal "$(end_process load)" 0
    expect_match "$(<"$SCRATCH/load.log")" "$1"
}

# The path's other commands are answered before it is left, so nothing has to be fenced.
writes_follow_ana() {
    start_nvmet
    start_verified_load 6 "$(namespace_url tcp)?$PATIENT" "$(namespace_url rxe)?$PATIENT"
    echo inaccessible >"$NVMET/ports/3/ana_groups/1/ana_state"
    expect_load_passes 'reconnected to nvme\+rdma'
    expect_no_match "$(<"$SCRATCH/load.log")" waiting
    expect_match "$("$PENSTOCK" info "$(namespace_url tcp)" "$(namespace_url rxe)")" '^url: nvme\+rdma'
}

# The load only reads between its passes, so the first pass must outlast the cut.
lost_writes_wait_for_their_controller() {
    start_nvmet
    start_verified_load 6 --rw write --bs 512 --size 64M \
        "$(namespace_url tcp)?keep_alive=3" "$(namespace_url rxe)?$PATIENT"
    rm "$NVMET/ports/3/subsystems/$NVMET_NQN"
    expect_load_passes 'reconnected to nvme\+rdma'
    expect_match "$(<"$SCRATCH/load.log")" '^penstock: waiting [0-9.]+ s, until no lost write'
}

growth_is_seen() {
    truncate -s 8M "$SCRATCH/file"
    nvmet_add_subsystem "$NVMET_NQN"
    mkdir "$NAMESPACES/1"
    echo -n "$SCRATCH/file" >"$NAMESPACES/1/device_path"
    echo 1 >"$NAMESPACES/1/buffered_io"
    echo 1 >"$NAMESPACES/1/enable"
    nvmet_add_port 1 tcp "$GUEST:4420" "$NVMET_NQN"
    start_process user "$BUILD/tests/interop/nvme_user" "$(namespace_url tcp)?$PATIENT" growth
    wait_until 60 grep -q open "$SCRATCH/user.out"
    truncate -s 16M "$SCRATCH/file"
    echo 1 >"$NAMESPACES/1/revalidate_size"
    wait_until 60 process_ended user
    expect_equal "$(end_process user)" 0
}

check "tcp: data makes the round trip, with both digests" \
    data_makes_the_round_trip tcp 'header_digest=on&data_digest=on'
check "rxe: data makes the round trip" data_makes_the_round_trip rxe rdma=verbs
check "siw: data makes the round trip" data_makes_the_round_trip siw rdma=verbs
check "tcp: without digests too" data_makes_the_round_trip tcp header_digest=off
for profile in tiny cxgb4; do
    check "rxe: on $profile too" data_makes_the_round_trip rxe "rdma=verbs&rdma_profile=$profile"
done
for fabric in tcp rxe siw; do
    check "$fabric: DH-HMAC-CHAP works one-way and mutually" authentication_works $fabric
done
check "the built-in iWARP reaches nvmet on siw" the_builtin_iwarp_reaches_siw
check "namespaces are listed and described, and mistakes get a cure" namespaces_are_described
check "writes leave a path that ANA makes inaccessible" writes_follow_ana
check "writes that were lost wait for their controller to expire" \
    lost_writes_wait_for_their_controller
check "a namespace that grows is seen to" growth_is_seen
finish
