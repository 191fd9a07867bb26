#!/usr/bin/env bash
# penstock import beside the real exportfs and tgt-admin, on files that are generated from a seed.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "import beside exportfs and tgt-admin" "they need root"
    finish
fi
peer_root tgt >/dev/null && peer_root nfs-kernel-server >/dev/null # while there is still a network
enter_private_network "$@"
cd "$SCRATCH" || exit

after_case() { # STATUS
    (($1 == 0)) || cat generated notes
    stop_all_servers
}

# Sets `picked`, and so needs no subshell, which would lose the seed.
pick() { # WORD...
    picked=${*:1 + RANDOM % $#:1}
}

put() { # WORD...
    pick "$@"
    printf %s "$picked"
}

put_options() {
    local count
    put rw ro
    for ((count = RANDOM % 4; count > 0; count--)); do
        put ,rw ,ro ,no_root_squash ,root_squash ,all_squash ,no_all_squash ,insecure ,secure \
            ,anonuid=1500 ,anongid=1600 ,sync ,no_subtree_check ,sec=sys
    done
}

put_gap() {
    put ' ' ' ' $'\t' $' \\\n\t' $'\\\n\t' $'\\\n' '  '
}

generate_exports() {
    local number client
    for number in 1 2 3 4; do
        put '' '' $'\n' $'# a comment\n' $'  # "another\n'
        put "$SCRATCH/d$number" "\"$SCRATCH/d$number\"" "\"$SCRATCH/d $number\"" "$SCRATCH/d\\040$number"
        ((RANDOM % 3)) || { put_gap && printf - && put_options; }
        for client in 192.0.2.7 198.51.100.0/24 2001:db8::/32 '*'; do
            ((RANDOM % 3)) || continue
            put_gap
            put "$client" "$client" "\"$client\""
            ((RANDOM % 5 == 0)) || { printf '(' && put_options && printf ')'; }
        done
        put $'\n' $'\n' $' \n' $' # the end\n'
    done
}

# One line for each path and client: read-only, root squash, all squash, secure, user and group.
rights_in_etab() {
    awk -F '\t' '{
        split($2, part, /[()]/); all = "," part[2] ","; own = all; sub(/.*,sec=sys/, "", own)
        match(all, /anonuid=[0-9]+/); user = substr(all, RSTART + 8, RLENGTH - 8)
        match(all, /anongid=[0-9]+/); group = substr(all, RSTART + 8, RLENGTH - 8)
        gsub(/\\040/, " ", $1)
        print $1, part[1] == "" ? "*" : part[1], own ~ /,ro,/, own ~ /,root_squash,/,
            own ~ /,all_squash,/, all ~ /,secure,/, user, group
    }' /var/lib/nfs/etab | sort
}

# A long entry has a line for each key, so those are joined first.
rights_in_import() {
    tr -d '"' | sed -z 's/\n    \([a-z]\)/, \1/g' | awk '
        function number(key) {
            return match($0, key ": [0-9]+") ? substr($0, RSTART + 9, RLENGTH - 9) : 65534
        }
        /^- path: / { path = substr($0, 9) }
        /^  - \{?from: / {
            sub(/,$/, "", $3)
            print path, $3, /read_only: true/, /root_squash: true/, /all_squash: true/,
                !/secure: false/, number("anonuid"), number("anongid")
        }' | sort
}

exportfs_agrees() {
    local root seed
    root=$(peer_root nfs-kernel-server)
    mkdir -p d{,\ }{1,2,3,4} layers/{etc,lib,etc.work,lib.work}
    mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/layers/etc,workdir=$PWD/layers/etc.work" none /etc
    mount -t overlay -o "lowerdir=/var/lib,upperdir=$PWD/layers/lib,workdir=$PWD/layers/lib.work" none /var/lib
    rm -rf /etc/exports.d /var/lib/nfs
    mkdir /var/lib/nfs
    for seed in {1..60}; do
        RANDOM=$seed
        generate_exports >generated
        cp generated /etc/exports
        : >/var/lib/nfs/etab
        # It fails where the kernel has no NFS server, after it has written its table.
        LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu \
            "$root/usr/sbin/exportfs" -r 2>notes || true
        "$PENSTOCK" import exports generated 2>>notes >result.yaml
        test -s /var/lib/nfs/etab
        diff <(rights_in_etab) <(rights_in_import <result.yaml)
    done
    umount /etc /var/lib
}

put_disk_options() {
    local option
    for option in "scsi_sn SN$RANDOM" "scsi_id ID$RANDOM" 'vendor_id ACME' 'product_id "Big Disk"' \
        'block-size 4096' 'write-cache off' 'readonly 1' 'lbppbe 1'; do
        ((RANDOM % 3)) || echo "    $option"
    done
}

generate_targets() {
    local name disk
    for name in b a; do
        echo "<target iqn.2026-12.com.example:$name>"
        ((RANDOM % 2)) || echo "  controller_tid $((RANDOM % 9 + 16#$name * 10))"
        ((RANDOM % 3)) || echo '  product_rev 0009'
        pick lines blocks
        for disk in z m; do
            truncate -s $((RANDOM % 9 + 1))M "$name$disk.img"
            if [[ $picked == lines ]]; then
                echo "  backing-store $SCRATCH/$name$disk.img"
                continue
            fi
            echo "  <backing-store $SCRATCH/$name$disk.img>"
            [[ $disk == m ]] || ((RANDOM % 2)) || echo "    lun $((RANDOM % 5 + 1))"
            put_disk_options
            echo '  </backing-store>'
        done
        echo '</target>'
    done
}

what_hosts_see() {
    local url
    for url in iscsi://127.0.0.1/iqn.2026-12.com.example:{a,b}/{1..5}; do
        iscsi-readcapacity16 "$url" 2>/dev/null | grep -oE 'LENGTH.*|EXPONENT:[0-9]+$|Total.*' || continue
        echo "$url"
        iscsi-inq "$url" | grep -E '^(Vendor|Product|Revision)'
        iscsi-inq -e 1 -c 128 "$url"
        "$PENSTOCK" info --json "$url" | jq -c '[.id, .naa, .read_only]'
    done
}

tgt_admin_agrees() {
    local root seed
    root=$(peer_root tgt)
    for seed in {1..6}; do
        RANDOM=$seed
        generate_targets >generated
        start_peer tgt "$root" usr/sbin/tgtd -f
        wait_until 30 tgt_admin tgt --mode system --op show &>/dev/null
        PATH=$root/usr/sbin:$PATH PERL5LIB=$root/usr/share/perl5 TGT_IPC_SOCKET=$SCRATCH/tgt.socket \
            tgt-admin --execute --conf generated
        what_hosts_see >theirs
        end_process tgt KILL
        expect_equal "$(grep -c ^iscsi theirs)" 4
        "$PENSTOCK" import tgt generated >result.yaml 2>notes
        start_server main --config result.yaml --state "$seed.state"
        what_hosts_see | diff theirs -
        stop_server main
    done
}

check "exportfs gives each client the same rights" exportfs_agrees
check "tgt-admin gives hosts the same disks" tgt_admin_agrees
finish
