#!/usr/bin/env bash
# What nvme-cli and Linux's NVMe host do besides reading and writing.
# timeout: 600
# routine: ^tcp: |^rxe: (discovery|mutual)|^siw: (nvme-cli's|a reset)
. "$ROOT/tests/lab/nvme_cases.sh"

OTHER_HOST=nqn.2026-12.test:other
ONE_DISK=('[{name: a, ram: 16M}]' '[{nsid: 1, disk: a}]')

serve_three_subsystems() {
    local portals="[{listen: \"$ADDRESS:4420\", protocols: [$TRANSPORT]}]"
    serve_config <<EOF
version: 1
disks: [{name: a, ram: 1M}, {name: b, ram: 2M}, {name: c, ram: 3M}]
subsystems:
  - {name: "$SUBSYSTEM-a", portals: $portals, namespaces: [{nsid: 1, disk: a}],
     hosts: [{name: "$NVME_HOST_NQN"}]}
  - {name: "$SUBSYSTEM-b", portals: $portals, namespaces: [{nsid: 1, disk: b}],
     hosts: [{name: "*"}]}
  - {name: "$SUBSYSTEM-c", portals: $portals, namespaces: [{nsid: 1, disk: c}],
     hosts: [{name: "$OTHER_HOST"}, {name: "$NVME_HOST_NQN", from: [10.0.0.0/8]}]}
EOF
}

# Prints the last letter of each subsystem that is listed with the address that was dialled.
discovered() { # [OPTION...]
    nvme_fabrics discover "$TRANSPORT" "$ADDRESS:4420" --output-format=json "$@" | jq -j "
        [.records[] | select(.subtype == \"nvme subsystem\" and .trtype == \"$TRANSPORT\" and
            .traddr == \"$ADDRESS\" and .trsvcid == \"4420\") | .subnqn[-1:]] | sort[]"
}

size_is() { # DISK MIB
    [[ $(blockdev --getsize64 "$1") == $(($2 << 20)) ]]
}

discovery_shows_what_admits() { # FABRIC
    use_nvme_fabric "$1"
    serve_three_subsystems
    expect_equal "$(discovered)" ab
    expect_equal "$(NVME_HOST_NQN=$OTHER_HOST discovered)" bc
    expect_failure nvme_connect "$TRANSPORT" "$ADDRESS:4420" "$SUBSYSTEM-c"
    kernel_said 'is not allowed'
    expect_failure nvme_connect "$TRANSPORT" "$ADDRESS:4420" "$SUBSYSTEM-d"
    nvme_fabrics connect-all "$TRANSPORT" "$ADDRESS:4420"
    size_is "$(find_namespace 1 "$SUBSYSTEM-a")" 1
    size_is "$(find_namespace 1 "$SUBSYSTEM-b")" 2
    expect_equal "$(cat /sys/class/nvme/*/subsysnqn | wc -l)" 2
}

has_discovery_events() { # COUNT
    (($(grep -c NVME_AEN=0x70f002 "$SCRATCH/events.out") >= $1))
}

persistent_discovery_hears_of_changes() { # FABRIC
    use_nvme_fabric "$1"
    serve_three_subsystems
    start_process events stdbuf -oL udevadm monitor --kernel --property --subsystem-match=nvme
    wait_until 30 grep -q KERNEL "$SCRATCH/events.out"
    expect_equal "$(discovered --persistent)" ab
    controller_is nvme0 live
    expect_failure has_discovery_events 1
    change_config 's|10.0.0.0/8|0.0.0.0/0|'
    wait_until 30 has_discovery_events 1
    expect_equal "$(discovered --device=nvme0 --persistent)" abc
    change_config 's|0.0.0.0/0|10.0.0.0/8|'
    wait_until 30 has_discovery_events 2
    expect_equal "$(discovered --device=nvme0 --persistent)" ab
}

is_read_only() { # DISK
    [[ $(blockdev --getro "$1") == 1 ]]
}

namespaces_change_under_a_host() { # FABRIC
    local first added
    use_nvme_fabric "$1"
    serve_subsystem "[{name: a, ram: 8M}, {name: b, path: $SCRATCH/b, size: 4M, create: true}]" \
        '[{nsid: 1, disk: a}]'
    connect
    first=$(find_namespace 1)
    start_load "$first" 4m
    expect_writes "$first"

    change_config 's/disk: a\}/&, {nsid: 7, disk: b}/'
    added=$(find_namespace 7)
    size_is "$added" 4
    change_config 's/size: 4M/size: 6M/'
    wait_until 30 size_is "$added" 6
    write_random "$added" 6
    change_config 's/disk: b/&, read_only: true/'
    wait_until 30 is_read_only "$added"
    expect_content "$added" 6
    expect_status 1 change_config 's/, \{nsid: 7[^}]*\}//'
    change_config '' --force
    wait_until 30 test ! -e "$added"

    expect_writes "$first"
    finish_load
    expect_no_kernel_message "error, dev ${first##*/}|[Rr]econnect"
}

hosts_have_their_own_namespaces() { # FABRIC
    local disk
    use_nvme_fabric "$1"
    serve_subsystem '[{name: a, ram: 1M}, {name: b, ram: 2M}]' '[{nsid: 1, disk: a}]' \
        "[{name: \"$NVME_HOST_NQN\", namespaces: [{nsid: 2, disk: b, read_only: true}]}]"
    connect
    disk=$(find_namespace 2)
    size_is "$disk" 2
    is_read_only "$disk"
    expect_json '[.nsid_list[].nsid] == [2]' list-ns /dev/nvme0
    expect_nvme_status 'Write Protected' write-zeroes "$disk" --start-block=0 --block-count=0
}

identify_and_logs() { # FABRIC
    local disk queue
    use_nvme_fabric "$1"
    serve_subsystem '[{name: a, ram: 16M, physical_block_size: 4096},
        {name: b, ram: 8M, block_size: 4096}]' '[{nsid: 1, disk: a}, {nsid: 2, disk: b}]'
    connect
    disk=$(find_namespace 1) queue=/sys/block/${disk##*/}/queue
    expect_equal "$(cat "$queue"/{logical_block_size,physical_block_size,write_cache,fua} | xargs)" \
        '512 4096 write back 1'
    expect_equal "$(blockdev --getss "$(find_namespace 2)")" 4096
    expect_match "$(<"/sys/block/${disk##*/}/wwid")" '^(uuid|eui)\.'
    expect_json ".subnqn == \"$SUBSYSTEM\" and .mdts == 10" id-ctrl /dev/nvme0
    expect_json '.nsze == 32768 and .ncap == 32768' id-ns "$disk"
    expect_json '[.nsid_list[].nsid] == [1, 2]' list-ns /dev/nvme0
    expect_json '[.Devices[].PhysicalSize] | sort == [8388608, 16777216]' list
    expect_match "$(nvme ns-descs "$disk")" '^(uuid|nguid) *: [0-9a-f]'

    # A data unit is 1,000 blocks of 512 bytes, and the count is rounded up.
    write_random "$disk" 4
    expect_json '.critical_warning == 0 and (.data_units_written | tonumber) == 9' \
        smart-log /dev/nvme0
    expect_json '.errors | length > 0' error-log /dev/nvme0
    expect_match "$(nvme fw-log /dev/nvme0)" '^afi *: 0x1'
    expect_match "$(nvme effects-log /dev/nvme0 --csi=0)" 'IOCS1 .*Write'
    expect_json '[.["ANA DESC LIST "][].NSIDS[].nsid] | sort == [1, 2]' ana-log /dev/nvme0
    nvme changed-ns-list-log /dev/nvme0
    expect_match "$(nvme get-feature /dev/nvme0 --feature-id=0xf)" 'value:0x0*7530'
    expect_nvme_status 'Invalid (Log Page|Field)' get-log /dev/nvme0 --log-id=0xc7 --log-len=512
    expect_nvme_status 'Invalid Command Opcode' admin-passthru /dev/nvme0 --opcode=0xc7
    controller_is nvme0 live
}

zero_content() { # FIRST_BLOCK COUNT
    dd if=/dev/zero of="$SCRATCH/content" seek="$1" count="$2" conv=notrunc status=none
}

commands_beyond_read_and_write() { # FABRIC
    local disk block=(--start-block=0 --block-count=7 --data-size=4096 --data="$SCRATCH/block")
    use_nvme_fabric "$1"
    at_server truncate -s 8M "$SCRATCH/disk"
    serve_nvme "$SCRATCH/disk"
    connect
    disk=$(find_namespace 1)
    write_random "$disk" 8

    head -c 4096 "$SCRATCH/content" >"$SCRATCH/block"
    nvme compare "$disk" "${block[@]}"
    head -c 4096 /dev/urandom >"$SCRATCH/block"
    expect_nvme_status 'Compare Failure' compare "$disk" "${block[@]}"
    nvme write "$disk" "${block[@]}" --force-unit-access
    nvme compare "$disk" "${block[@]}"
    nvme flush "$disk"
    dd if="$SCRATCH/block" of="$SCRATCH/content" conv=notrunc status=none

    nvme write-zeroes "$disk" --start-block=9 --block-count=2
    zero_content 9 3
    blkdiscard --force --zeroout --offset 1M --length 1M "$disk"
    zero_content 2048 2048
    nvme dsm "$disk" --ad --slbs=4096,8192 --blocks=2048,2048
    zero_content 4096 2048
    zero_content 8192 2048
    blkdiscard --force --offset 6M --length 2M "$disk"
    zero_content 12288 4096
    expect_content "$disk" 8
    (($(allocated_mib "$SCRATCH/disk") <= 4))
    expect_nvme_status 'LBA Out of Range' read "$disk" --start-block=16384 --data-size=512
    stop_after_clean_nvme_run
}

reset_under_load() { # FABRIC
    local disk
    use_nvme_fabric "$1"
    serve_subsystem "${ONE_DISK[@]}"
    connect
    disk=$(find_namespace 1)
    start_load "$disk" 4m
    expect_writes "$disk"
    nvme reset /dev/nvme0
    expect_writes "$disk"
    control disconnect "$NVME_HOST_NQN"
    wait_until 60 kernel_said 'Successfully reconnected'
    expect_writes "$disk"
    finish_load
}

# Each end drops the controller if the other misses its part.
idle_controller_is_kept_alive() { # FABRIC
    use_nvme_fabric "$1"
    serve_subsystem "${ONE_DISK[@]}"
    connect --keep-alive-tmo=5
    sleep 16
    write_random "$(find_namespace 1)" 1
    stop_after_clean_nvme_run
}

# Linux holds I/O while no path is accessible.
offline_and_online() { # FABRIC
    local disk
    use_nvme_fabric "$1"
    serve_subsystem "${ONE_DISK[@]}"
    connect
    disk=$(find_namespace 1)
    start_load "$disk" 4m
    expect_writes "$disk"
    control offline a
    wait_until 30 ana_state_is "$(path_of nvme0)" inaccessible
    wait_until 30 kernel_said 'no usable path'
    control online a
    expect_writes "$disk"
    finish_load
    expect_no_kernel_message '[Rr]econnect|error, dev'
}

new_secret() { # OWNER_NQN HMAC
    nvme gen-dhchap-key --nqn="$1" --hmac="$2"
}

authenticated_times() { # COUNT
    (($(dmesg | grep -c 'qid 0: authenticated with') >= $1))
}

# Linux authenticates again, on every queue, when it is given a new secret.
one_way_authentication() { # FABRIC HMAC
    local secret next disk
    use_nvme_fabric "$1"
    secret=$(new_secret "$NVME_HOST_NQN" "$2") next=$(new_secret "$NVME_HOST_NQN" "$2")
    serve_subsystem "${ONE_DISK[@]}" "[{name: \"$NVME_HOST_NQN\", dhchap: {secret: \"$secret\"}}]"
    expect_failure connect
    expect_failure connect --dhchap-secret="$next"
    connect --dhchap-secret="$secret"
    disk=$(find_namespace 1)
    start_load "$disk" 4m
    expect_writes "$disk"

    change_config "s|DHHC-1[^\"]*|$next|"
    echo "$next" >/sys/class/nvme/nvme0/dhchap_secret
    wait_until 60 authenticated_times 2
    expect_writes "$disk"
    finish_load
    expect_no_kernel_message 're-authenticat.*fail|[Rr]econnect|error, dev'
    expect_no_match "$(at_server server_log main)$(control status --json)" DHHC-1
}

# After a change of secret, the server gives each queue a minute to authenticate again.
only_the_new_secret_keeps_a_controller() { # FABRIC
    local secret next
    use_nvme_fabric "$1"
    secret=$(new_secret "$NVME_HOST_NQN" 1) next=$(new_secret "$NVME_HOST_NQN" 1)
    serve_subsystem "${ONE_DISK[@]}" "[{name: \"$NVME_HOST_NQN\", dhchap: {secret: \"$secret\"}}]"
    connect --dhchap-secret="$secret"
    TRANSPORT=tcp connect --dhchap-secret="$secret"
    change_config "s|DHHC-1[^\"]*|$next|"
    echo "$next" >/sys/class/nvme/nvme0/dhchap_secret
    wait_until 120 test ! -e /sys/class/nvme/nvme1
    write_random "$(find_namespace 1)" 1
    expect_no_kernel_message 'nvme0: .*(recovery|[Rr]econnect)'
}

mutual_authentication() { # FABRIC HMAC
    local secret ours disk
    use_nvme_fabric "$1"
    secret=$(new_secret "$NVME_HOST_NQN" "$2") ours=$(new_secret "$SUBSYSTEM" "$2")
    serve_subsystem "${ONE_DISK[@]}" "[{name: \"$NVME_HOST_NQN\", dhchap: {secret: \"$secret\"},
        mutual_dhchap: {secret: \"$ours\"}}]"
    expect_failure connect --dhchap-secret="$secret" \
        --dhchap-ctrl-secret="$(new_secret "$SUBSYSTEM" "$2")"
    kernel_said 'controller authentication failed'
    connect --dhchap-secret="$secret" --dhchap-ctrl-secret="$ours"
    kernel_said 'qid 0: controller authenticated'
    disk=$(find_namespace 1)
    write_random "$disk" 2
    nvme reset /dev/nvme0
    expect_content "$disk" 2
}

declare -A hmac=([tcp]=0 [siw]=1 [rxe]=3)

for fabric in tcp siw rxe; do
    check "$fabric: discovery shows a host only what admits it" discovery_shows_what_admits $fabric
    check "$fabric: persistent discovery hears of changes" \
        persistent_discovery_hears_of_changes $fabric
    check "$fabric: a namespace comes, grows, becomes read-only and goes under a writing host" \
        namespaces_change_under_a_host $fabric
    check "$fabric: identify data and log pages" identify_and_logs $fabric
    check "$fabric: nvme-cli's compare, write-zeroes, dsm and flush" \
        commands_beyond_read_and_write $fabric
    check "$fabric: a reset and a disconnection under verified I/O" reset_under_load $fabric
    check "$fabric: one-way authentication, and a new secret under verified I/O" \
        one_way_authentication $fabric "${hmac[$fabric]}"
    check "$fabric: mutual authentication" mutual_authentication $fabric "${hmac[$fabric]}"
done
check "tcp: a host has its own namespaces" hosts_have_their_own_namespaces tcp
check "tcp: a disk goes offline and comes back under verified I/O" offline_and_online tcp
check "siw: only the new secret keeps a controller" only_the_new_secret_keeps_a_controller siw
check "siw: keep-alive holds an idle controller" idle_controller_is_kept_alive siw
finish
