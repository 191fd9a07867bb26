#!/usr/bin/env bash
# What `make` does where packages are missing. It runs without root, on a copy of the build's
# scripts, with a PATH that has only a few tools and stand-ins for the package managers.
. "$(dirname "$0")/lib.sh"

chmod 755 "$SCRATCH"
cd "$SCRATCH" || exit

stand_in() { # NAME [SCRIPT]: it records each call.
    printf '#!/bin/bash\necho "%s $*" >>calls\n%s\n' "$1" "${2:-}" >"bin/$1"
    chmod 755 "bin/$1"
}

enter_machine() { # apt|dnf|none MISSING_PACKAGE...
    local tool
    cd "$(mktemp -d -p "$SCRATCH")"
    mkdir bin scripts
    cp "$ROOT/Makefile" .
    cp "$ROOT/scripts/install-packages" scripts
    for tool in awk bash env grep make sed tr true xargs echo; do ln -s "$(type -P "$tool")" bin; done
    scripts/install-packages --list "$1" build | grep -vxFf <(printf '%s\n' "${@:2}") >installed
    stand_in meson
    stand_in ninja
    case $1 in
    apt) stand_in apt-get && stand_in dpkg-query "sed 's/^/installed /' installed" ;;
    dnf) stand_in dnf && stand_in rpm 'sed "" installed' ;;
    esac
    : >calls
    chmod -R a+rwX .
}

user_make() { # ARGUMENT...
    local as_user=()
    ((EUID != 0)) || as_user=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    "${as_user[@]}" env -i PATH="$PWD/bin" make "$@" &>output
}

expect_no_installation() {
    expect_no_match "$(<calls)" '^(apt-get|dnf) '
    expect_no_match "$(<output)" 'not found'
}

builds_without_optional_packages() { # MANAGER PACKAGE
    enter_machine "$@" scdoc
    user_make
    expect_match "$(<output)" "^  $2 \(optional, for Ceph disks\)"
    expect_match "$(<output)" "^  $1 install $2 scdoc$"
    expect_match "$(<calls)" '^ninja '
    expect_no_installation
}

stops_without_a_required_package() { # MANAGER PACKAGE
    enter_machine "$@" scdoc
    expect_failure user_make
    expect_match "$(<output)" "^  $2$"
    expect_match "$(<output)" "^  $1 install $2 scdoc$"
    expect_no_match "$(<calls)" '^meson '
    expect_no_installation
    user_make INSTALL_PACKAGES=no
    expect_match "$(<calls)" '^ninja '
}

carries_on_when_sudo_refuses() {
    enter_machine apt scdoc
    stand_in sudo 'exit 1'
    user_make
    expect_match "$(<output)" '^  apt install scdoc$'
    expect_no_installation
}

installs_with_sudo() { # MANAGER PROGRAM
    enter_machine "$1" meson
    stand_in sudo 'exec "$@"'
    stand_in "$2" 'echo meson >>installed'
    user_make
    expect_match "$(<calls)" "^$2 .*install .* meson$"
    expect_no_match "$(<output)" missing
}

names_the_repositories_when_dnf_finds_nothing() {
    enter_machine dnf isa-l-devel
    stand_in sudo 'exec "$@"'
    expect_failure user_make
    expect_match "$(<output)" 'CRB and EPEL'
}

gives_debians_names_elsewhere() {
    enter_machine none
    user_make
    expect_match "$(<output)" 'equivalents.* libisal-dev '
    expect_match "$(<calls)" '^ninja '
}

warnings_are_errors_only_for_developers() {
    enter_machine apt
    user_make
    expect_match "$(<calls)" '^meson setup build -Dwerror=false'
    user_make WERROR=true build/build.ninja
    expect_match "$(<calls)" '^meson setup build -Dwerror=true'
    expect_no_match "$(<"$ROOT/meson.build")" '[Ww]error'
}

check "apt: without root, optional packages are listed and done without" \
    builds_without_optional_packages apt librbd-dev
check "dnf: without root, optional packages are listed and done without" \
    builds_without_optional_packages dnf librbd-devel
check "apt: without root, a required package is named" stops_without_a_required_package apt libssl-dev
check "dnf: without root, a required package is named" \
    stops_without_a_required_package dnf openssl-devel
check "a refusal from sudo is like having none" carries_on_when_sudo_refuses
check "apt: sudo installs what is missing" installs_with_sudo apt apt-get
check "dnf: sudo installs what is missing" installs_with_sudo dnf dnf
check "dnf: a package that is not found leads to CRB and EPEL" \
    names_the_repositories_when_dnf_finds_nothing
check "another system gets Debian's names" gives_debians_names_elsewhere
check "warnings are errors only for developers" warnings_are_errors_only_for_developers
finish
