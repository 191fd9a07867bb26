# shellcheck shell=bash
# Linux's NVMe host and its target, nvmet, in the guest.

NVME_HOST_NQN=nqn.2026-12.test:guest
NVMET_NQN=nqn.2026-12.test:nvmet
NVMET=/sys/kernel/config/nvmet

# Linux lets a host id go with one NQN only, so each NQN gets an id that is derived from it.
nvme_host_id() { # NQN
    local sum
    sum=$(cksum <<<"$1")
    printf '%08x-0000-4000-8000-000000000001\n' "${sum%% *}"
}

# nvme_fabrics connect|discover|connect-all rdma|tcp ADDRESS:PORT [OPTION...]: runs that command of
# nvme-cli as the host $NVME_HOST_NQN.
nvme_fabrics() {
    [[ -d /sys/module/nvme_$2 ]] || modprobe "nvme_$2"
    timeout 100 nvme "$1" --transport="$2" --traddr="${3%:*}" --trsvcid="${3##*:}" \
        --hostnqn="$NVME_HOST_NQN" --hostid="$(nvme_host_id "$NVME_HOST_NQN")" "${@:4}"
}

# nvme_connect rdma|tcp ADDRESS:PORT NQN [OPTION...]: prints the new controller, such as nvme0.
# An emulated guest on a busy machine needs a patient keep-alive.
nvme_connect() {
    local reply
    reply=$(nvme_fabrics connect "$1" "$2" --nqn="$3" --keep-alive-tmo=30 --reconnect-delay=1 \
        --output-format=json "${@:4}") || return
    [[ $reply =~ nvme[0-9]+ ]] && echo "${BASH_REMATCH[0]}"
}

namespace_ready() { # NSID NQN
    local path
    for path in /sys/block/nvme*n*; do
        [[ -b /dev/${path##*/} && $(<"$path/nsid") == "$1" ]] || continue
        [[ -z $2 || $(<"$path/device/subsysnqn") == "$2" ]] || continue
        { : <"/dev/${path##*/}"; } && echo "/dev/${path##*/}" && return
    done 2>/dev/null
    return 1
}

# find_namespace NSID [NQN]: waits for the namespace's disk, and prints it.
find_namespace() {
    wait_until 30 namespace_ready "$1" "${2:-}"
}

controller_is() { # CONTROLLER live|connecting
    [[ $(<"/sys/class/nvme/$1/state") == "$2" ]]
}

no_nvme_controllers() {
    ! compgen -G '/sys/class/nvme/*' >/dev/null
}

nvme_disconnect_all() {
    local file
    for file in /sys/class/nvme/*/delete_controller; do
        [[ ! -e $file ]] || echo 1 >"$file"
    done
    wait_until 60 no_nvme_controllers
}

# nvmet_add_subsystem NQN PATH...: open to any host, with the paths as namespaces 1, 2 and so on.
nvmet_add_subsystem() {
    local subsystem=$NVMET/subsystems/$1 nsid=0 path
    [[ -d /sys/module/nvmet_rdma ]] || modprobe -a nvmet_tcp nvmet_rdma
    mkdir "$subsystem"
    echo 1 >"$subsystem/attr_allow_any_host"
    for path in "${@:2}"; do
        mkdir "$subsystem/namespaces/$((++nsid))"
        echo -n "$path" >"$subsystem/namespaces/$nsid/device_path"
        echo 1 >"$subsystem/namespaces/$nsid/enable"
    done
}

nvmet_add_port() { # ID rdma|tcp ADDRESS:PORT NQN
    local port=$NVMET/ports/$1
    mkdir "$port"
    echo ipv4 >"$port/addr_adrfam"
    echo "$2" >"$port/addr_trtype"
    echo "${3%:*}" >"$port/addr_traddr"
    echo "${3##*:}" >"$port/addr_trsvcid"
    ln -s "$NVMET/subsystems/$4" "$port/subsystems/"
}

# nvmet_admit NQN HOST_NQN [SECRET [CONTROLLER_SECRET]]: closes the subsystem to other hosts.
nvmet_admit() {
    mkdir -p "$NVMET/hosts/$2"
    [[ -z ${3:-} ]] || echo "$3" >"$NVMET/hosts/$2/dhchap_key"
    [[ -z ${4:-} ]] || echo "$4" >"$NVMET/hosts/$2/dhchap_ctrl_key"
    echo 0 >"$NVMET/subsystems/$1/attr_allow_any_host"
    ln -s "$NVMET/hosts/$2" "$NVMET/subsystems/$1/allowed_hosts/"
}

# Namespaces 1 and 2 of $NVMET_NQN, which are 256 MiB RAM disks: RDMA and TCP on $ROCE, and TCP on
# $GUEST. RDMA on siw takes a TCP port, so on $GUEST it has the next one.
start_nvmet() { # [PORT]
    local port=${1:-4420}
    load_brd
    nvmet_add_subsystem "$NVMET_NQN" /dev/ram2 /dev/ram3
    nvmet_add_port 1 rdma "$ROCE:$port" "$NVMET_NQN"
    nvmet_add_port 2 tcp "$ROCE:$port" "$NVMET_NQN"
    nvmet_add_port 3 tcp "$GUEST:$port" "$NVMET_NQN"
    nvmet_add_port 4 rdma "$GUEST:$((port + 1))" "$NVMET_NQN"
}

stop_nvmet() {
    local entry
    [[ -d $NVMET ]] || return 0
    rm -f "$NVMET"/ports/*/subsystems/* "$NVMET"/subsystems/*/allowed_hosts/*
    for entry in "$NVMET"/subsystems/*/namespaces/* "$NVMET"/{ports,subsystems,hosts}/*; do
        [[ ! -d $entry ]] || rmdir "$entry" || return
    done
}
