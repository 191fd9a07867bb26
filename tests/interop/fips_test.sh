#!/usr/bin/env bash
# The server and the client where OpenSSL withholds algorithms. A mode is one of:
#   usual   OpenSSL's default provider
#   fips    only its FIPS provider, which is Debian 13's
#   empty   a configuration that demands FIPS and loads no such provider, and so allows nothing
. "$(dirname "$0")/server_lib.sh"
. "$ROOT/tests/support/peers.sh"

NQN=nqn.2026-12.test:store
NVME_PORT=$(free_port) NFS_PORT=$(free_port) NFS_RDMA_PORT=$(free_port)
CHAP_URL=iscsi://host%hush-one-way-1@127.0.0.1:$PORT/$TARGET/0
MUTUAL='target_user=store&target_secret=hush-other-way'
NVME_URL="nvme+tcp://127.0.0.1:$NVME_PORT/$NQN/1"
DHCHAP_URL="$NVME_URL?host_nqn=keyed&secret_file=host.key&target_secret_file=store.key"

unpack_fips_provider() {
    # shellcheck disable=SC2016 # apt fills it in.
    echo "deb $(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p) trixie main" >sources
    local apt=(private_apt apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources" -o Dir::Etc::SourceParts=-)
    local PENSTOCK_CACHE=$PWD
    mkdir -p apt/{lists,archives}/partial
    "${apt[@]}" update
    "${apt[@]}" download openssl-provider-fips
    dpkg-deb -x ./*.deb root
    mv root/usr/lib/*/ossl-modules/fips.so .
    rm -r apt root ./*.deb
}

write_modes() {
    local directory
    : >usual.cnf
    printf '%s\n' 'openssl_conf = main' '[main]' 'alg_section = algorithms' \
        '[algorithms]' 'default_properties = fips=yes' >empty.cnf
    directory=$(cached fips-provider trixie unpack_fips_provider) &&
        openssl fipsinstall -quiet -module "$directory/fips.so" -section_name fips -out module.cnf &&
        cat empty.cnf module.cnf - >fips.cnf <<EOF
module = $directory/fips.so
[main]
providers = providers
[providers]
fips = fips
base = base
[base]
activate = 1
EOF
}

in_mode() { # MODE COMMAND...
    OPENSSL_CONF=$SCRATCH/$1.cnf "${@:2}"
}

serve_in() { # MODE
    mkdir -p export
    touch export/file
    truncate -s 8M a.img
    (
        umask 077
        echo DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR: >host.key
        echo DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==: >store.key
        cat >"$CONFIG" <<EOF
version: 1
disks: [{name: a, path: a.img}]
targets:
  - name: $TARGET
    portals: [$PORTAL]
    luns: [{lun: 0, disk: a}]
    initiators:
      - name: "*"
        chap: {user: host, secret: hush-one-way-1}
        mutual_chap: {user: store, secret: hush-other-way}
subsystems:
  - name: $NQN
    portals: [{listen: "127.0.0.1:$NVME_PORT"}]
    namespaces: [{nsid: 1, disk: a}]
    hosts:
      - {name: keyed, dhchap: {secret_file: host.key}, mutual_dhchap: {secret_file: store.key}}
      - {name: "*"}
nfs: {port: $NFS_PORT, rdma_port: $NFS_RDMA_PORT}
exports: [{path: $SCRATCH/export, listen: [127.0.0.1], clients: [{from: 127.0.0.1, secure: false}]}]
EOF
    )
    in_mode "$1" start_server main --config "$CONFIG"
}

opens() { # MODE URL
    in_mode "$1" "$PENSTOCK" compare a.img "$2"
}

nfs() { # CALL ARGUMENT...
    "$BUILD/tests/interop/by_handle" "$NFS_PORT" "$@"
}

# What hosts store: a file's handle, and the identities of a subsystem and its namespace.
stored_names() {
    nfs lookup "$(nfs mount "$SCRATCH/export")" file | grep -E '^[0-9a-f]{64,}$'
    "$PENSTOCK" info "$NVME_URL" | grep -iE 'serial|uuid|nguid'
}

names_stay() { # MODE
    local before
    serve_in usual
    before=$(stored_names)
    stop_server main
    serve_in "$1"
    expect_equal "$(stored_names)" "$before"
    opens "$1" "$NVME_URL"
}

the_mode_is_real() {
    expect_match "$(in_mode fips openssl list -providers)" 'OpenSSL FIPS Provider'
    expect_failure in_mode fips openssl md5 /dev/null
}

hosts_authenticate() { # SERVER_MODE CLIENT_MODE
    local hash
    serve_in "$1"
    opens "$2" "$CHAP_URL?$MUTUAL"
    for hash in sha1 sha256 sha3-256; do opens "$2" "$CHAP_URL?$MUTUAL&chap_algorithm=$hash"; done
    opens "$2" "$DHCHAP_URL"
}

# Sends the first two requests of a login, and prints the text of the answers.
offer_hashes() { # LIST
    python3 - "$PORT" "InitiatorName=$HOST1 TargetName=$TARGET AuthMethod=CHAP" "CHAP_A=$1" <<'EOF'
import socket, sys
link = socket.create_connection(("127.0.0.1", int(sys.argv[1])), 60).makefile("rwb")
for keys in sys.argv[2:]:
    text = (keys + " ").replace(" ", "\0").encode()
    header = b"\x43\0\0\0" + len(text).to_bytes(4, "big") + b"\x80"
    link.write(header.ljust(48, b"\0") + text + bytes(-len(text) % 4))
    link.flush()
    length = int.from_bytes(link.read(48)[5:8], "big")
    print(link.read(length + -length % 4).decode().replace("\0", "\n"))
EOF
}

the_target_passes_over_md5() {
    serve_in fips
    expect_match "$(offer_hashes 5,7,6)" '^CHAP_A=7$'
    expect_failure iscsi-inq "$CHAP_URL" # libiscsi has only MD5
    logged 'OpenSSL allows no CHAP hash that it offered.*have it offer SHA-256'
    expect_refusal 1 'none of the offered hashes; .*chap_algorithm' info "$CHAP_URL?chap_algorithm=md5"
    expect_no_match "$(server_log main)" 'secret is wrong'
}

the_client_does_not_offer_md5() {
    local port url
    serve_in usual
    in_mode fips expect_refusal 1 'does not allow the hash in chap_algorithm.*choose sha256' \
        info "$CHAP_URL?chap_algorithm=md5"
    port=$(free_port)
    cp a.img tgt.img
    start_tgt tgt "$port" "$SCRATCH/tgt.img"
    tgt_admin tgt --mode account --op new --user host --password hush-one-way-1
    tgt_admin tgt --mode account --op bind --tid 1 --user host
    url=iscsi://host%hush-one-way-1@127.0.0.1:$port/$TGT_NAME/1
    opens usual "$url"
    in_mode fips expect_refusal 1 'like tgt; such a target needs MD5' info "$url"
    end_process tgt KILL
}

a_target_without_hashes_says_so() {
    serve_in empty
    expect_refusal 1 'none of the offered hashes' info "$CHAP_URL"
    logged "OpenSSL allows none of CHAP's hashes; check openssl.cnf"
    expect_refusal 1 'accepts none of our hashes' info "$DHCHAP_URL"
    logged 'OpenSSL allows no HMAC that it offered; check openssl.cnf'
    expect_no_match "$(server_log main)" 'secret is wrong'
}

a_client_without_hashes_says_so() {
    serve_in usual
    in_mode empty expect_refusal 1 "allows none of CHAP's hashes; check openssl.cnf" info "$CHAP_URL"
    in_mode empty expect_refusal 1 'allows no hash of DH-HMAC-CHAP; check openssl.cnf' info "$DHCHAP_URL"
}

a_client_in_fips_mode_names_md5() {
    serve_in empty
    in_mode fips expect_refusal 1 'it may have only MD5, which .* does not allow' info "$CHAP_URL"
}

doctor_in() { # MODE
    in_mode "$1" "$PENSTOCK" doctor | grep OpenSSL || true
}

doctor_names_what_is_withheld() {
    expect_match "$(doctor_in usual)" '^ok '
    expect_match "$(doctor_in fips)" '^warning +OpenSSL does not allow MD5.*SHA-256'
    expect_match "$(doctor_in empty)" '^warning +OpenSSL does not allow SHA-256.*openssl.cnf'
}

check_fips() { # NAME COMMAND...
    if [[ -s fips.cnf ]]; then
        check "$@"
    else
        skip "$1" "Debian 13's openssl-provider-fips could not be fetched or loaded"
    fi
}

write_modes
check_fips "the FIPS provider is loaded, and refuses MD5" the_mode_is_real
check_fips "handles and identities are the same in FIPS mode" names_stay fips
check "handles and identities are the same where OpenSSL allows nothing" names_stay empty
check_fips "a server in FIPS mode authenticates hosts" hosts_authenticate fips usual
check_fips "a client in FIPS mode authenticates" hosts_authenticate usual fips
check_fips "a server in FIPS mode passes over MD5, and does not blame the secret" the_target_passes_over_md5
check_fips "a client in FIPS mode refuses MD5, and says that tgt needs it" the_client_does_not_offer_md5
check "a server whose OpenSSL allows nothing names that cause" a_target_without_hashes_says_so
check "a client whose OpenSSL allows nothing names that cause" a_client_without_hashes_says_so
check_fips "a client in FIPS mode explains a refusal of its hashes" a_client_in_fips_mode_names_md5
check_fips "doctor names the hashes that OpenSSL withholds" doctor_names_what_is_withheld
finish
