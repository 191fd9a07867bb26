# shellcheck shell=bash
# Two NFS servers side by side in the guest, which serve one /etc/exports: the kernel's, and
# Penstock through `import`. Each has a machine of its own, which is a set of namespaces with its own
# rpcbind and statd, so the guest mounts either with default options. Both machines see what the
# guest mounts under /srv. Source this after lib.sh.

MACHINES=/var/lib/lab-machines
declare -A NETWORK_OF=([kernel]=198.18.1 [penstock]=198.18.2) # the server is .1 and the client .2
declare -A ENTER

on_machine() { # kernel|penstock COMMAND...
    # shellcheck disable=SC2086 # It holds words.
    ${ENTER[$1]} "${@:2}"
}

# siw listens by the index of its link, so no two links with such a device may have the same one.
make_machine() { # kernel|penstock
    local network=${NETWORK_OF[$1]} holder
    unshare --net --uts --mount --propagation slave sleep infinity </dev/null &>/dev/null &
    holder=$!
    disown
    wait_until 30 grep -qx sleep "/proc/$holder/comm"
    ENTER[$1]="nsenter --target $holder --net --uts --mount"
    ip -batch - <<END
link add $1 index $((100 + ${#ENTER[@]})) mtu 9000 type veth peer name lan index 100 mtu 9000 netns $holder
address add $network.2/24 dev $1
link set $1 up
END
    rdma link add "siw-$1" type siw netdev "$1"
    on_machine "$1" bash -e <<END
echo $1 >/proc/sys/kernel/hostname
printf '%s\n' 'link set lo up' 'address add $network.1/24 dev lan' 'link set lan up' | ip -batch -
mount -t tmpfs run /run
mount -t tmpfs state /var/lib/nfs
mkdir /run/rpcbind /var/lib/nfs/{sm,sm.bak,nfsdcld}
END
}

prepare_machines() {
    modprobe -a veth nfsd nfsv3 nfsv4 rpcrdma
    mkdir -p $MACHINES /run/rpcbind /var/lib/nfs/{sm,sm.bak}
    cp /usr/share/nfs-common/conffiles/nfs.conf /etc/ # as Debian's package does
    printf '%s: files\n' passwd group hosts netgroup services protocols rpc >/etc/nsswitch.conf
    printf '%s\n' '_rpc:x:199:65534::/run/rpcbind:/bin/false' \
        'statd:x:198:65534::/var/lib/nfs:/bin/false' >>/etc/passwd
    echo client >/proc/sys/kernel/hostname
    mount --bind /srv /srv
    mount --make-shared /srv
}

# Call this once, outside any case and before any NFS mount.
make_machines() {
    prepare_machines
    use_server penstock
    make_machine kernel
    make_machine penstock
    rpcbind
    rpc.statd --no-notify
}

# Makes the name "server" lead to that machine.
use_server() { # kernel|penstock
    printf '%s\n' "127.0.0.1 localhost" "${NETWORK_OF[$1]}.1 server" \
        "${NETWORK_OF[kernel]}.1 kernel" "${NETWORK_OF[penstock]}.1 penstock" \
        "${NETWORK_OF[kernel]}.2 client.lab.test client" \
        "${NETWORK_OF[penstock]}.2 client.lab.test client" \
        "198.18.3.2 other.lab.test" >/etc/hosts
}

# The kernel's server runs until the script ends. Calling this again makes it read /etc/exports.
serve_exports_with_kernel() {
    if [[ ! -e $MACHINES/kernel-serves ]]; then
        on_machine kernel bash -e <<'END'
: >/var/lib/nfs/etab
mount -t nfsd nfsd /proc/fs/nfsd
rpcbind
rpc.statd --no-notify
rpc.mountd
mount -t rpc_pipefs --mkdir pipefs /run/rpc_pipefs
nfsdcld
rdma link add siw-lan type siw netdev lan
rpc.nfsd --rdma=20049 8
echo Y >/proc/fs/lockd/nlm_end_grace
END
        : >$MACHINES/kernel-serves
    fi
    on_machine kernel exportfs -r
}

# These two last until the case ends.
start_penstocks_rpcbind() {
    # shellcheck disable=SC2086
    start_process rpcbind ${ENTER[penstock]} rpcbind -f
    wait_until 30 on_machine penstock rpcinfo -T tcp 127.0.0.1 portmapper 4 &>/dev/null
}

serve_exports_with_penstock() { # [SERVE_ARGUMENT...]
    on_machine penstock "$PENSTOCK" import exports /etc/exports --strict >"$SCRATCH/main.yaml"
    SERVER_WRAPPER=${ENTER[penstock]} start_server main --config "$SCRATCH/main.yaml" \
        --rdma builtin "$@"
}

# on_both_servers COMMAND...: runs it with "server" being the kernel's and then Penstock, and fails
# if either run fails or they print different text. $SERVER names the one in use. Mounts are
# removed after each run, and the script's `reset_exports` is called before it.
on_both_servers() {
    local SERVER
    serve_exports_with_kernel
    for SERVER in kernel penstock; do
        echo "on the server of: $SERVER"
        reset_exports
        if [[ $SERVER == kernel ]]; then
            withhold_delegations
        else
            echo 1 >/proc/sys/fs/leases-enable
            start_penstocks_rpcbind
            serve_exports_with_penstock
        fi
        use_server "$SERVER"
        "$@" >"$SCRATCH/$SERVER.said"
        unmount_all
    done
    diff "$SCRATCH"/{kernel,penstock}.said | head -n 40
}
