#!/usr/bin/env bash
# What `make install` and `make deb` deliver, used while the checkout is hidden.
# timeout: 900
. "$(dirname "$0")/lib.sh"

NAME=iqn.2026-12.local.penstock:example
cd "$SCRATCH" || exit
unset MAKEFLAGS

# shellcheck disable=SC2016
HIDE=(unshare --mount --map-root-user bash -c 'mount -t tmpfs gone "$0" && exec "$@"' "$ROOT")

installed_tree_works() { # PREFIX LIBRARY_DIRECTORY
    local port url page
    port=$(free_port)
    url=iser://127.0.0.1:$port/$NAME/0
    sed "s/127.0.0.1:3260/127.0.0.1:$port/" "$1/share/doc/penstock/examples/penstock.yaml" >example.yaml
    start_process main "${HIDE[@]}" "$1/bin/penstock" serve --config example.yaml --state state
    wait_until 60 server_is_ready_or_gone main
    expect_equal "$(ss -Hltnp | awk "/pid=$(process_id main),/ { print \$4 }")" "127.0.0.1:$port"

    # shellcheck disable=SC2046 # The flags are words.
    "${HIDE[@]}" cc "$1/share/doc/penstock/examples/read_block.c" -o read_block -Wl,-rpath,"$2" \
        $(PKG_CONFIG_PATH=$2/pkgconfig pkg-config --define-variable=prefix="$1" --cflags --libs penstock)
    "${HIDE[@]}" ./read_block "$url"
    expect_equal "$("${HIDE[@]}" nbdkit -U - "$2/nbdkit/plugins/nbdkit-penstock-plugin.so" "$url" \
        --run "nbdinfo --size \$uri")" $((64 << 20))
    stop_server main
    for page in 1/penstock.1 5/penstock.yaml.5 3/libpenstock.3 1/nbdkit-penstock-plugin.1; do
        expect_match "$(zcat -f "$1/share/man/man$page"*)" 'iser|iSER.*\..'
    done
}

make_install_works() {
    flock "$ROOT/Makefile" make -s -C "$ROOT" install PREFIX="$SCRATCH/prefix"
    installed_tree_works "$SCRATCH/prefix" "$SCRATCH/prefix/lib"
}

completions() { # WORD...
    local COMP_WORDS=("$SCRATCH/prefix/bin/penstock" "$@") COMP_CWORD=$# COMPREPLY
    _penstock "${COMP_WORDS[0]}" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[*]}"
}

completion_and_manual_know_the_commands() {
    # shellcheck disable=SC1091
    . prefix/share/bash-completion/completions/penstock
    expect_equal "$(completions imp)" import
    expect_equal "$(completions import t)" 'targetcli tgt'
    expect_equal "$(completions serve --srp)" '--srp-guid --srp-port'
    expect_match "$(<prefix/share/man/man1/penstock.1)" 'Usage: penstock import'
    expect_match "$(<prefix/share/man/man5/penstock.yaml.5)" 'write_cache'
    expect_match "$(<prefix/share/man/man5/penstock.yaml.5)" '^Required\.'
    expect_no_match "$(cat prefix/share/man/man*/*)" 'Default: (required|unset|none|.*default\.)'
}

unit_is_sound() {
    local unit units=prefix/lib/systemd/system
    for unit in "$units"/penstock{,@fast,-srp-attach}.service; do
        expect_equal "$(systemd-analyze verify --man=no "$unit" 2>&1 | grep penstock)" ""
        systemd-analyze security --offline=true --threshold=50 "$unit"
    done
    expect_match "$(<"$units/penstock@.service")" '^ExecStart=.* /etc/penstock/%i.yaml --state /var/lib/penstock-%i'
    prefix/lib/ocf/resource.d/penstock/penstock meta-data >/dev/null
}

packages_work() {
    local package
    flock "$ROOT/Makefile" make -s -C "$ROOT" deb
    for package in "$ROOT"/build/*.deb; do dpkg-deb --extract "$package" root; done
    expect_match "$(dpkg-deb --field "$ROOT"/build/penstock_*.deb Depends)" '^rpcbind, nfs-common, .*librdmacm1'
    expect_match "$(dpkg-deb --field "$ROOT"/build/nbdkit*.deb Depends)" 'libpenstock0'
    expect_match "$(<root/lib/systemd/system/penstock.service)" '^ExecStart=/usr/bin/penstock '
    root/usr/bin/penstock check root/etc/penstock/penstock.yaml
    LD_LIBRARY_PATH=$(echo "$SCRATCH"/root/usr/lib/*-linux-*)
    export LD_LIBRARY_PATH
    installed_tree_works "$SCRATCH/root/usr" "$LD_LIBRARY_PATH"
}

# The scripts of an installation and then an upgrade, on what looks like a systemd machine.
upgrade_never_touches_the_service() {
    dpkg-deb --control "$ROOT"/build/penstock_*.deb control
    printf '#!/bin/sh\necho "$*" >>calls\n' | install -D /dev/stdin mock/systemctl
    PATH=$SCRATCH/mock:$PATH unshare --mount --map-root-user bash -ec '
        mount -t tmpfs run /run && mkdir -p /run/systemd/system
        control/postinst configure
        control/prerm upgrade 9 && control/postrm upgrade 9 && control/postinst configure 0'
    expect_equal "$(sort -u calls)" daemon-reload
}

removal_stops_every_unit() {
    local unit
    PATH=$SCRATCH/mock:$PATH unshare --mount --map-root-user bash -ec '
        mount -t tmpfs run /run && mkdir -p /run/systemd/system
        control/prerm remove'
    for unit in root/lib/systemd/system/*; do
        unit=${unit##*/}
        expect_match "$(<calls)" "^stop.* ${unit/@/@[*]}"
        expect_match "$(<calls)" "^disable.* $unit"
    done
}

lintian_finds_no_error() {
    lintian --no-cfg --no-override --fail-on error "$ROOT"/build/*.deb
}

symbols_match_the_program() {
    local id
    id=$(readelf --notes root/usr/bin/penstock | awk '/Build ID:/ { print $3 }')
    expect_match "$(nm "root/usr/lib/debug/.build-id/${id:0:2}/${id:2}.debug")" ' main$'
}

an_unpackaged_file_is_an_error() {
    local output
    # shellcheck disable=SC2016
    printf '#!/bin/bash\n%s "$@" && touch "${!#}/usr/bin/stray"\n' "$(command -v meson)" |
        install -D /dev/stdin stray/meson
    output=$(PATH=$SCRATCH/stray:$PATH expect_status 1 \
        flock "$ROOT/Makefile" "$ROOT/packaging/build-deb" 2>&1)
    expect_match "$output" 'in no package: ./usr/bin/stray'
}

check "make install: the server, library, plugin and manuals work" make_install_works
check "completion and the manual know the commands" completion_and_manual_know_the_commands
if command -v systemd-analyze >/dev/null; then
    check "systemd accepts the unit, and rates it as hardened" unit_is_sound
else
    skip "systemd accepts the unit, and rates it as hardened" "systemd is not installed"
fi
check "make deb: the packages work" packages_work
check "installing and upgrading never start or stop the service" upgrade_never_touches_the_service
check "removing the package stops and disables each of its units" removal_stops_every_unit
check "penstock-dbg has the program's symbols" symbols_match_the_program
check "lintian finds no error in the packages" lintian_finds_no_error
check "a file that no package takes stops make deb" an_unpackaged_file_is_an_error
finish
