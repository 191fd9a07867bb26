#!/usr/bin/env bash
# libiscsi's conformance suite, over two paths to a file. Each test runs in a process of its own,
# because the suite reports a skipped test as passed. docs/reference/scsi.md explains each skip.
. "$(dirname "$0")/lib.sh"

runners=4 # many tests only sleep, and those that reset a target need one to themselves
passes_min=195
target=iqn.2026-12.com.example:runner
faulty_test=iSCSITMF.LUNResetSimpleAsync
first_port=$(free_port)
second_port=$first_port
while ((second_port == first_port)); do second_port=$(free_port); done

skip_reason() { # TEST
    case $1 in
    PreventAllow.* | StartStopUnit.Simple) echo "the disk is not removable" ;;
    Sanitize.*) echo "SANITIZE is not offered" ;;
    WriteAtomic16.*) echo "WRITE ATOMIC is not offered" ;;
    ReadOnly.ReadOnlySBC) echo "it needs a read-only disk, and runs on one below" ;;
    WriteSame1?.ZeroBlocks) echo "WRITE SAME needs a count" ;;
    *.InvalidDataOutSize | *.UnmapUnaligned) echo "a file has no physical blocks" ;;
    "$faulty_test") echo "it checks for an answer before it has sent the request" ;;
    esac
}

write_configuration() {
    local runner
    echo "version: 1"
    echo "disks:"
    for ((runner = 0; runner < runners; runner++)); do
        echo "  - {name: disk$runner, path: $SCRATCH/disk$runner, size: 64M, create: true}"
    done
    echo "targets:"
    for ((runner = 0; runner < runners; runner++)); do
        cat <<END
  - name: $target$runner
    portals:
      - {listen: "127.0.0.1:$first_port", protocols: [iscsi], tag: 1}
      - {listen: "127.0.0.1:$second_port", protocols: [iscsi], tag: 2}
    initiators:
      - {name: "*", luns: [{lun: 0, disk: disk$runner}]}
      - {name: "$target:reader", luns: [{lun: 0, disk: disk$runner, read_only: true}]}
END
    done
}

# Each starts on a blank disk: one of them uses a block more than it clears.
run_test() { # RUNNER TEST [OPTION...]
    fallocate --punch-hole --length 64M "$SCRATCH/disk$1"
    timeout 120 stdbuf -oL iscsi-test-cu --dataloss --test "ALL.$2" "${@:3}" \
        "iscsi://127.0.0.1:$first_port/$target$1/0" "iscsi://127.0.0.1:$second_port/$target$1/0"
}

# Each runner takes the next test that no other has claimed.
run_tests_on() { # RUNNER
    local test
    for test in "${tests[@]}"; do
        if [[ $test != "$faulty_test" ]] && (set -C && : >"$SCRATCH/$test.result") 2>/dev/null; then
            run_test "$1" "$test" &>>"$SCRATCH/$test.result"
        fi
    done
}

run_suite() {
    local runner
    write_configuration >"$SCRATCH/penstock.yaml"
    start_server main --config "$SCRATCH/penstock.yaml" --threads 2
    for ((runner = 0; runner < runners; runner++)); do (run_tests_on "$runner" || true) & done
    wait
}

outcome() { # TEST
    if ! grep -qE '^ +tests +1 +1 +1 +0' "$SCRATCH/$1.result"; then
        echo failed
    elif [[ $(sed -n '/^ *Test: /,/passed/p' "$SCRATCH/$1.result") == *SKIPPED* ]]; then
        echo skipped
    else
        echo passed
    fi
}

expect_pass() { # TEST
    [[ $(outcome "$1") == passed ]] || fail "$(cat "$SCRATCH/$1.result")"
    echo "$1" >>"$SCRATCH/passes"
}

enough_pass() {
    (($(wc -l <"$SCRATCH/passes") >= passes_min))
}

read_only_host_cannot_write() {
    run_test 0 ReadOnly.ReadOnlySBC --initiator-name "$target:reader" \
        --initiator-name-2 "$target:reader" &>"$SCRATCH/reader.result"
    # It notes each command that the disk lacks as skipped, and goes on.
    expect_no_match "$(cat "$SCRATCH/reader.result")" "not write-protected"
    expect_match "$(cat "$SCRATCH/reader.result")" '^ +tests +1 +1 +1 +0'
}

mapfile -t tests < <(iscsi-test-cu --list | sed -nE 's/^ALL\.([^.]+\.[^.]+)$/\1/p')
check "the suite runs" run_suite
for test in "${tests[@]}"; do
    reason=$(skip_reason "$test")
    if [[ $test == "$faulty_test" || ($reason && $(outcome "$test") == skipped) ]]; then
        skip "$test" "$reason"
    else
        check "$test" expect_pass "$test"
    fi
done
check "at least $passes_min pass without a skip" enough_pass
check "a read-only host cannot write" read_only_host_cannot_write
check "the server stops cleanly" stop_server main
finish
