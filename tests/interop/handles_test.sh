#!/usr/bin/env bash
# An NFS handle names one file for ever, inside its export: the file systems that make that hard.
. "$(dirname "$0")/lib.sh"
. "$ROOT/tests/support/peers.sh"
. "$ROOT/tests/support/file_systems.sh"

if ! unshare --net --mount true 2>/dev/null; then
    skip "handles on Btrfs, overlayfs and FUSE" "they need root, to mount"
    finish
fi
enter_private_network "$@"
cd "$SCRATCH" || exit
chmod 755 .
cp "$PENSTOCK" penstock # other users may be unable to reach the build directory
PENSTOCK=$SCRATCH/penstock
TOP=$SCRATCH/fs/export

after_case() { # STATUS
    (($1 == 0)) || show_logs
    stop_all_servers && remove_file_system "$SCRATCH/fs" && rm -rf main.state
}

nfs() { # CALL ARGUMENT...
    "$BUILD/tests/interop/by_handle" 2049 "$@"
}

handle_of() { # NAME...
    local handle name
    handle=$(nfs mount "$TOP")
    for name; do handle=$(nfs lookup "$handle" "$name"); done
    echo "$handle"
}

serve_as() { # USER ARGUMENT...
    install -d -m 700 -o "$1" main.state
    SERVER_WRAPPER="setpriv --reuid=$1 --regid=$1 --clear-groups" \
        start_server main --no-root-squash --export "$TOP" "${@:2}"
}

restart_as() { # USER
    stop_server main
    serve_as "$1"
}

answers() { # REGEX CALL ARGUMENT...
    [[ $(nfs "${@:2}") =~ $1 ]]
}

an_inner_export_cannot_be_turned_elsewhere() {
    mkdir -p "$TOP/middle/inner" fs/secret
    serve_as 0 --export "$TOP/middle/inner"
    answers ACCES rename "$(handle_of middle)" inner
    answers ACCES rename "$(handle_of)" middle
    rmdir "$TOP/middle/inner"
    ln -s "$SCRATCH/fs/secret" "$TOP/middle/inner"
    expect_failure nfs mount "$TOP/middle/inner"
    has_logged main 'symbolic link inside the export .*give the real path'
    stop_server main
    serve_as 0 --export "$TOP/middle/inner"
    expect_failure nfs mount "$TOP/middle/inner"
}

an_inner_export_may_be_spelt_otherwise() {
    mkdir -p "$TOP/inner"
    ln -s export fs/link
    serve_as 0 --export "$SCRATCH/fs/link/inner"
    answers ACCES rename "$(handle_of)" inner
    expect_equal "$(handle_of inner)" "$(nfs mount "$SCRATCH/fs/link/inner")"
}

an_offline_export_says_why() {
    mkdir -p "$TOP"
    serve_as 0
    rmdir "$TOP"
    expect_failure nfs mount "$TOP"
    expect_match "$("$PENSTOCK" status --state main.state)" 'cannot open .*No such file'
}

an_administrators_link_is_followed() {
    mkdir -p fs/real/export
    ln -s ../fs/./real/export "$TOP"
    echo found >"$TOP/file"
    serve_as 0
    answers found read "$(handle_of file)"
}

fuse_is_read_only_unless_trusted() {
    make_file_system bindfs "$SCRATCH/fs" 32M
    mkdir "$TOP"
    echo old >"$TOP/file"
    serve_as 0
    answers ROFS write "$(handle_of file)" new
    answers old read "$(handle_of file)"
    expect_match "$("$PENSTOCK" status --state main.state)" 'read-only: .*trust_inode_numbers'
    stop_server main
    echo "{version: 1, exports: [{path: $TOP, trust_inode_numbers: true,
        clients: [{from: '*', root_squash: false}]}]}" >config.yaml
    start_server main --config config.yaml
    nfs write "$(handle_of file)" new
    expect_equal "$(<"$TOP/file")" new
}

a_lower_file_keeps_its_handle() { # USER
    make_file_system overlay "$SCRATCH/fs" 32M
    mkdir fs.under/lower/export
    echo old >fs.under/lower/export/file
    chown -R "$1" fs.under/lower/export
    sleep 0.1 # for the copies to get another birth time
    mount -o remount fs
    serve_as "$1"
    local file
    file=$(handle_of file)
    nfs write "$file" new
    expect_equal "$(handle_of file)" "$file"
    restart_as "$1"
    answers new read "$file"
}

a_write_reaches_no_other_hard_link() {
    make_file_system overlay "$SCRATCH/fs" 32M
    mkdir fs.under/lower/export
    echo old >fs.under/lower/export/first
    ln fs.under/lower/export/{first,second}
    mount -o remount fs
    serve_as 0
    local first
    first=$(handle_of first)
    handle_of second
    for _ in 1 2 3; do
        nfs write "$first" new && break
        first=$(handle_of first)
    done
    answers new read "$first"
    expect_equal "$(<"$TOP/first")" new
    # With the option "index" they are still one file.
    [[ $TOP/first -ef $TOP/second ]] || expect_equal "$(<"$TOP/second")" old
}

layers_may_lie_on_two_file_systems() {
    make_file_system ext4 "$SCRATCH/fs.under" 32M
    mkdir -p fs /run/layers/{upper,work} fs.under/export
    echo old >fs.under/export/file
    mount -t overlay -o lowerdir=fs.under,upperdir=/run/layers/upper,workdir=/run/layers/work none fs
    serve_as 0
    local file
    file=$(handle_of file)
    nfs write "$file" new
    restart_as 0
    answers new read "$file"
}

make_subvolume() { # USER
    make_file_system btrfs "$SCRATCH/fs"
    btrfs -q subvolume create "$TOP"
    btrfs -q subvolume create "$TOP/volume"
    mkdir "$TOP/folder"
    echo outer >"$TOP/outer"
    echo inner >"$TOP/volume/file"
    chown -R "$1" "$TOP"
    serve_as "$1"
}

a_subvolume_that_left_the_export_is_stale() { # USER
    make_subvolume "$1"
    local file volume
    volume=$(handle_of volume) file=$(handle_of volume file)
    answers inner read "$file"
    mv "$TOP/volume" fs/outside
    answers STALE lookup "$volume" file
    wait_until 10 answers STALE read "$file"
}

has_no_deleted_subvolume() {
    btrfs filesystem sync fs
    [[ -z $(btrfs subvolume list -d fs) ]]
}

a_deleted_subvolume_frees_its_space() { # USER
    make_subvolume "$1"
    local file
    file=$(handle_of volume file)
    btrfs -q subvolume delete "$TOP/volume"
    wait_until 30 has_no_deleted_subvolume
    btrfs -q subvolume create "$TOP/volume"
    echo newer >"$TOP/volume/file"
    answers STALE read "$file"
    answers newer read "$(handle_of volume file)"
}

a_renamed_subvolume_keeps_its_handles() { # USER
    make_subvolume "$1"
    local file volume
    volume=$(handle_of volume) file=$(handle_of volume file)
    mv "$TOP/volume" "$TOP/folder/moved"
    answers inner read "$file"
    restart_as "$1"
    answers inner read "$file"
    expect_equal "$(handle_of folder moved file)" "$file"
    expect_equal "$(nfs lookup "$volume" ..)" "$(handle_of folder)"
}

a_new_snapshot_is_served() { # USER
    make_subvolume "$1"
    local name outer
    outer=$(handle_of outer)
    for name in a b c d; do
        btrfs -q subvolume snapshot -r "$TOP/volume" "$TOP/$name"
        answers inner read "$(handle_of "$name" file)"
    done
    btrfs -q subvolume snapshot "$TOP" "$TOP/whole"
    answers outer read "$(handle_of whole outer)"
    restart_as "$1"
    answers outer read "$outer"
}

check_on() { # KIND NAME FUNCTION ARGUMENT...
    if can_mount "$1"; then check "${@:2}"; else skip "$2" "this kernel cannot mount $1"; fi
}

check "an inner export cannot be turned elsewhere" an_inner_export_cannot_be_turned_elsewhere
check "a symbolic link outside every export is followed" an_administrators_link_is_followed
check_on bindfs "FUSE is read-only unless it is trusted" fuse_is_read_only_unless_trusted
check "an inner export may be spelt otherwise" an_inner_export_may_be_spelt_otherwise
check "an offline export says why" an_offline_export_says_why
check_on overlay "a write reaches no other hard link" a_write_reaches_no_other_hard_link
check_on overlay "layers may lie on two file systems" layers_may_lie_on_two_file_systems
for user in 0 2000; do
    check_on overlay "user $user: a lower file keeps its handle" a_lower_file_keeps_its_handle $user
    check_on btrfs "user $user: a subvolume that left the export is stale" \
        a_subvolume_that_left_the_export_is_stale $user
    check_on btrfs "user $user: a deleted subvolume frees its space" \
        a_deleted_subvolume_frees_its_space $user
    check_on btrfs "user $user: a renamed subvolume keeps its handles" \
        a_renamed_subvolume_keeps_its_handles $user
    check_on btrfs "user $user: a new snapshot is served" a_new_snapshot_is_served $user
done
finish
