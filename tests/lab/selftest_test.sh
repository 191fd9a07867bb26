#!/usr/bin/env bash
# `penstock selftest` on both soft adapters.
# timeout: 700
# routine: ^rxe.*root|^siw.*ordinary|cure
. "$ROOT/tests/lab/lib.sh"

# The program is copied, because the build directory may be private to its owner.
as_ordinary_user() { # LOCKED_MIB ARGUMENT...
    install "$PENSTOCK" "$SCRATCH/penstock"
    env --chdir=/ prlimit --memlock=$(($1 << 20)) setpriv --reuid=nobody --regid=nogroup \
        --clear-groups "$SCRATCH/penstock" "${@:2}"
}

as_root() { # LOCKED_MIB ARGUMENT...
    "$PENSTOCK" "${@:2}"
}

passes() { # AS_WHOM FABRIC LOCKED_MEMORY
    local report
    use_fabric "$2"
    report=$("$1" 8 selftest "$ADDRESS" --seconds 1) || fail "$report"
    echo "$report"
    expect_match "$report" "^PASSED on $RDMA_DEVICE,"
    expect_match "$report" "^locked memory: +$3\$"
    expect_match "$report" "^driver: +.*${RDMA_DEVICE%0}"
    expect_match "$report" '^rdma-core: +[0-9]+\.[0-9]+$'
    expect_equal "$(grep -c "^  ok  *connect .* on $RDMA_DEVICE\$" <<<"$report")" 5
    expect_equal "$(grep -c '^  ok  *.*iB verified$' <<<"$report")" 42
    expect_equal "$(grep -c '^  granted: ' <<<"$report")" 12
    expect_no_match "$report" 'NO ADAPTER|server:'
    expect_equal "$(ls -A /dev/shm)" ""
}

mistakes_get_a_cure() {
    use_fabric rxe
    expect_status 2 "$PENSTOCK" selftest "$HOST" 2>"$SCRATCH/message"
    expect_match "$(<"$SCRATCH/message")" "not an address of this machine.* $ADDRESS \\(rxe0\\)"
    expect_status 1 as_ordinary_user 1 selftest "$ADDRESS" 2>"$SCRATCH/message"
    expect_match "$(<"$SCRATCH/message")" "limit is 1 MiB, and the test needs 8 MiB.*ulimit -l"
}

check "rxe: it passes for an ordinary user who may lock 8 MiB" passes as_ordinary_user rxe "8 MiB"
check "siw: it passes for an ordinary user who may lock 8 MiB" \
    passes as_ordinary_user siw-inside "8 MiB"
check "rxe: it passes for root" passes as_root rxe unlimited
check "siw: it passes for root" passes as_root siw-inside unlimited
check "a wrong address and a low limit get a cure" mistakes_get_a_cure
finish
