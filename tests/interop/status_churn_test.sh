#!/usr/bin/env bash
# threaded
# A worker writes each status and scrape, while disks and configurations come and go.
. "$(dirname "$0")/alerting_lib.sh"

write_disks() { # EXTRA_DISK
    write_config "$(seq -s, -f '{name: r%g, ram: 1M}' 200), $1" '{lun: 0, disk: r1}'
    add_to_config "$METRICS_KEY"
}

# Of the 201 disks in the file, one may be closing. One more is sometimes provisioned.
report_until_done() { # COMMAND...
    local count
    until [[ -e finished ]]; do
        count=$("$@")
        ((count >= 200 && count <= 202)) || fail "a report has $count disks"
    done
}

disks_in_scrape() {
    scrape | grep -c '^penstock_disk_online'
}

reports_are_whole_while_disks_change() {
    local round readers=()
    write_disks '{name: x0, ram: 1M}'
    start_server main --config "$CONFIG" --threads 2
    start_process load "$PENSTOCK" bench "$LUN/0" --depth 1 --seconds 600
    report_until_done disks_in_scrape &
    readers+=($!)
    report_until_done status_of '.disks | length' &
    readers+=($!)
    trap 'touch finished' EXIT
    for round in {1..4}; do
        "$PENSTOCK" disk create d --path "d$round.img" --size 1M --state main.state
        "$PENSTOCK" disk map d --target "$TARGET" --host "$HOST1" --state main.state
        control config >/dev/null
        write_disks "{name: x$round, ram: 1M}"
        control apply "$CONFIG"
        "$PENSTOCK" disk unmap d --target "$TARGET" --host "$HOST1" --state main.state
        "$PENSTOCK" disk delete d --remove-file --state main.state
    done
    touch finished
    wait "${readers[0]}"
    wait "${readers[1]}"
    expect_equal "$(status_of '[.configuration.differs, .disks[0].reads > 0] | tojson')" '[false,true]'
    end_process load || true
    stop_server main
}

check "reports are whole while disks come and go" reports_are_whole_while_disks_change
finish
