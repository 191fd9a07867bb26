# shellcheck shell=bash
# Debian's tgt and nfs-ganesha, run on this machine from the cache. Needs servers.sh.
. "$ROOT/tests/support/cache.sh"

TGT_NAME=iqn.2026-12.test:tgt

unpack_peer() { # PACKAGE...
    local names
    update_package_lists
    mapfile -t names < <(packages_needed /var/lib/dpkg/status "$@")
    unpack_packages root "${names[@]}"
}

# Prints the directory that holds those packages, and whatever they need that this machine lacks.
peer_root() { # PACKAGE...
    local directory
    directory=$(cached "$1" "$*" unpack_peer "$@") && echo "$directory/root"
}

ceph_root() {
    peer_root ceph-mon ceph-osd ceph-common ceph-base librados2 librbd1
}

# start_peer NAME PEER_ROOT PROGRAM ARGUMENT...: $PEER_WRAPPER holds words that go before it.
start_peer() {
    local wrapper libraries=$2/usr/lib/x86_64-linux-gnu
    read -ra wrapper <<<"${PEER_WRAPPER:-}"
    start_process "$1" "${wrapper[@]}" env "TGT_IPC_SOCKET=$SCRATCH/$1.socket" \
        "LD_LIBRARY_PATH=$libraries:$libraries/ganesha:$2/usr/lib/ganesha" "$2/$3" "${@:4}"
}

tgt_admin() { # NAME ARGUMENT...
    TGT_IPC_SOCKET=$SCRATCH/$1.socket "$(peer_root tgt)/usr/sbin/tgtadm" --lld iscsi "${@:2}"
}

# start_tgt NAME PORT FILE...: serves the files as LUNs 1, 2, ... of $TGT_NAME (target id 1) on
# 127.0.0.1. tgtd ignores SIGTERM while it has a target: use `end_process NAME KILL`.
start_tgt() {
    local root file lun=1
    root=$(peer_root tgt)
    start_peer "$1" "$root" usr/sbin/tgtd -f --iscsi "portal=127.0.0.1:$2"
    wait_until 30 tgt_admin "$1" --mode system --op show &>/dev/null
    tgt_admin "$1" --tid 1 --mode target --op new -T "$TGT_NAME"
    for file in "${@:3}"; do
        tgt_admin "$1" --tid 1 --mode logicalunit --op new --lun $((lun++)) -b "$file"
    done
    tgt_admin "$1" --tid 1 --mode target --op bind -I ALL
}

ISTGT_NAME=iqn.2026-12.test:istgt

# start_istgt NAME PORT FILE: serves the file as LUN 0 of $ISTGT_NAME on 127.0.0.1.
start_istgt() {
    cat >"$SCRATCH/$1.conf" <<EOF
[Global]
  NodeBase iqn.2026-12.test
  PidFile $SCRATCH/$1.lock
  AuthFile /dev/null
  MediaDirectory $SCRATCH
  DiscoveryAuthMethod None
[UnitControl]
  AuthMethod None
[PortalGroup1]
  Portal DA1 127.0.0.1:$2
[InitiatorGroup1]
  InitiatorName ALL
  Netmask ALL
[LogicalUnit1]
  TargetName $ISTGT_NAME
  Mapping PortalGroup1 InitiatorGroup1
  AuthMethod None
  UnitType Disk
  LUN0 Storage $3 Auto
EOF
    start_peer "$1" "$(peer_root istgt)" usr/sbin/istgt -D -c "$SCRATCH/$1.conf"
    wait_until 30 port_in_use "$2"
}

# enter_private_network "$@": as root, starts the calling script again with a loopback device and
# a /run of its own, where fixed ports are free and rpcbind disturbs nobody.
enter_private_network() {
    if [[ -z ${PRIVATE_NETWORK:-} ]]; then
        rm -rf "$SCRATCH"
        PRIVATE_NETWORK=1 exec unshare --net --mount bash "$0" "$@"
    fi
    ip link set lo up
    mount -t tmpfs run /run
}

start_rpcbind() { # PEER_ROOT
    mkdir -p /run/rpcbind
    { cat /etc/passwd && echo '_rpc:x:199:65534::/run/rpcbind:/bin/false'; } >/run/passwd
    mount --bind /run/passwd /etc/passwd
    start_peer rpcbind "$1" usr/sbin/rpcbind -f
    wait_until 30 test -S /run/rpcbind.sock
}

# start_ganesha NAME NFS_PORT MOUNT_PORT DIRECTORY: exports the directory under its own path, to
# versions 3 and 4. Ganesha needs root and rpcbind, so call enter_private_network first.
# $GANESHA_PSEUDO is another path for version 4, and $GANESHA_OPTIONS adds to the export.
start_ganesha() {
    local root
    [[ -n ${PRIVATE_NETWORK:-} ]] || fail "start_ganesha needs enter_private_network" || return
    root=$(peer_root nfs-ganesha nfs-ganesha-vfs rpcbind)
    [[ -S /run/rpcbind.sock ]] || start_rpcbind "$root"
    cat >"$SCRATCH/$1.conf" <<EOF
NFS_CORE_PARAM {
    NFS_Port = $2; MNT_Port = $3; Protocols = 3, 4;
    Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false;
    Plugins_Dir = "$root/usr/lib/x86_64-linux-gnu/ganesha";
}
NFSv4 {
    Graceless = true; RecoveryRoot = "$SCRATCH/$1.state";
    UseGetpwnam = true; Only_Numeric_Owners = true;
}
NFS_KRB5 { Active_krb5 = false; }
EXPORT {
    Export_Id = 1; Path = "$4"; Pseudo = "${GANESHA_PSEUDO:-$4}"; Access_Type = RW; Squash = No_Root_Squash;
    SecType = sys; ${GANESHA_OPTIONS:-} FSAL { Name = VFS; }
}
EOF
    mkdir -p "$SCRATCH/$1.state"
    start_peer "$1" "$root" usr/bin/ganesha.nfsd -F -f "$SCRATCH/$1.conf" -L STDERR \
        -p "$SCRATCH/$1.lock"
    wait_until 30 grep -q 'NFS SERVER INITIALIZED' "$SCRATCH/$1.log"
}
