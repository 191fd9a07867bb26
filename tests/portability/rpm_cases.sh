# shellcheck shell=bash
# What `make rpm` delivers. The first case builds the packages for the others.

rpm_of() { # NAME
    echo "$ROOT/build/$1"-[0-9]*.rpm
}

files_of() { # NAME: without the version, the manual, and the links that lead to debugging symbols.
    rpm --query --package --queryformat '[%{FILEMODES:perms} %{FILENAMES}\n]' "$(rpm_of "$1")" |
        awk '!/^d/ && $2 !~ "/doc/penstock/.*/|\\.build-id" { print $2 }' |
        sed -E 's/(-|\.so\.)[0-9]+\.[0-9.]+/\1VERSION/' | LC_ALL=C sort
}

rpms_work() {
    local package
    "$ROOT/packaging/build-rpm" --noclean
    mkdir root
    for package in "$ROOT"/build/*.rpm; do rpm2cpio "$package" | cpio --quiet -idD root; done
    root/usr/bin/penstock selftest 127.0.0.1 --seconds 2
    expect_equal "$(root/usr/bin/penstock --version | cut -d' ' -f2)" \
        "$(rpm --query --package --queryformat '%{VERSION}' "$(rpm_of penstock)")"
    expect_match "$(<root/usr/lib/systemd/system/penstock.service)" '^ExecStart=/usr/bin/penstock '
    expect_match "$(LD_LIBRARY_PATH=root/usr/lib64 nbdkit --dump-plugin \
        root/usr/lib64/nbdkit/plugins/nbdkit-penstock-plugin.so)" '^name=penstock'
}

rpms_have_their_files() {
    local package
    for package in penstock libpenstock libpenstock-devel nbdkit-penstock-plugin; do
        files_of "$package" | sed "s/^/$package /"
    done | diff "$ROOT/tests/portability/rpm_files.txt" -
}

configuration_is_private_and_never_replaced() {
    expect_equal "$(rpm --query --package "$(rpm_of penstock)" \
        --queryformat '[%{FILEMODES:perms} %{FILEFLAGS:fflags} %{FILENAMES}\n]' | grep /etc/penstock/)" \
        '-rw------- cn /etc/penstock/penstock.yaml'
}

spec_requires_what_make_installs() {
    expect_equal "$(rpmspec --query --buildrequires "$ROOT/packaging/penstock.spec" | sort)" \
        "$("$ROOT/scripts/install-packages" --list dnf build | sort)"
}

# It runs on what looks like a systemd machine. COUNT is the number of versions that will remain.
run_scriptlet() { # TAG COUNT
    printf '#!/bin/sh\necho "$*" >>calls\n' | install -D /dev/stdin mock/systemctl
    rpm --query --package --queryformat "%{$1}" "$(rpm_of penstock)" >scriptlet
    # shellcheck disable=SC2016
    PATH=$SCRATCH/mock:$PATH unshare --mount --map-root-user bash -ec '
        mount -t tmpfs run /run && mkdir -p /run/systemd/system
        mount --bind root/usr/libexec /usr/libexec && sh -e scriptlet "$0"' "$2"
}

only_removal_stops_the_units() {
    local unit
    run_scriptlet POSTIN 1
    expect_equal "$(<calls)" daemon-reload
    run_scriptlet POSTIN 2
    run_scriptlet PREUN 1
    run_scriptlet POSTUN 1
    # after-upgrade looks for running servers.
    expect_equal "$(cut -d' ' -f1 calls | sort -u | xargs)" 'daemon-reload list-units'
    run_scriptlet PREUN 0
    for unit in root/usr/lib/systemd/system/*; do
        unit=${unit##*/}
        expect_match "$(<calls)" "^stop.* ${unit/@/@[*]}"
        expect_match "$(<calls)" "^disable.* $unit"
    done
}

rpmlint_finds_no_error() {
    rpmlint --rpmlintrc "$ROOT/tests/portability/rpmlintrc" "$ROOT"/build/*.rpm
}

an_unpackaged_file_is_an_error() {
    local output top=$ROOT/build/rpm
    touch "$(echo "$top"/BUILDROOT/*)/usr/bin/stray"
    output=$(expect_failure rpmbuild -bl --nodeps --define "_topdir $top" \
        "$ROOT/packaging/penstock.spec" 2>&1)
    expect_match "$output" '^ +/usr/bin/stray'
}

check_rpm_cases() {
    check "RPM: the packages build and work" rpms_work
    check "RPM: each package has its files" rpms_have_their_files
    check "RPM: the configuration is private, and an upgrade keeps it" \
        configuration_is_private_and_never_replaced
    check "RPM: the spec requires the packages that make installs" spec_requires_what_make_installs
    check "RPM: an upgrade restarts in place, and only removal stops the units" \
        only_removal_stops_the_units
    check "RPM: rpmlint finds no error" rpmlint_finds_no_error
    check "RPM: a file that no package takes is an error" an_unpackaged_file_is_an_error
}
