# shellcheck shell=bash
# Compilers, C libraries and Mesons of other ages, unpacked into the cache. Needs cache.sh.

conda_packages() { # NAME PACKAGE...: prints the prefix that holds them.
    local directory
    directory=$(cached "$1" "${*:2}" install_conda_packages "${@:2}") && echo "$directory/prefix"
}

install_conda_packages() { # PACKAGE...
    micromamba create --quiet --yes --root-prefix "$PWD/downloads" --prefix "$PWD/prefix" \
        --override-channels --channel conda-forge "$@"
    rm -r downloads
}

# debian_packages SUITE PACKAGES [PACKAGES_WITH_DEPENDENCIES]: prints the root that holds them.
debian_packages() {
    local directory
    directory=$(cached "$1" "${*:2}" unpack_from_suite "$@") && echo "$directory/root"
}

# The packages come from the mirror that this machine uses for its own suite.
unpack_from_suite() { # SUITE PACKAGES [PACKAGES_WITH_DEPENDENCIES]
    local mirror
    local -x PENSTOCK_CACHE=$PWD
    # shellcheck disable=SC2016 # That is apt's own syntax.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' |
        awk -v own="$(. /etc/os-release && echo "$VERSION_CODENAME")" \
            '$2 == own && !found++ { print $1 }')
    echo "deb $mirror $1 main" >sources.list
    printf 'Dir::%s "%s";\n' Etc::SourceList "$PWD/sources.list" Etc::SourceParts - \
        State::status /dev/null >apt.conf
    export APT_CONFIG=$PWD/apt.conf
    update_package_lists
    # shellcheck disable=SC2046,SC2086 # The lists are words.
    unpack_packages "$PWD/root" $2 $(packages_needed /dev/null ${3:-})
    rm -r apt
}

meson_from() { # SUITE: prints a command.
    local root
    root=$(debian_packages "$1" meson) &&
        echo "env PYTHONPATH=$root/usr/lib/python3/dist-packages /usr/bin/python3 $root/usr/bin/meson"
}

# Each use_ function sets the variables that Meson reads, and MESON.

# RHEL 9's own C library and kernel headers, with a Meson that is older than its 0.63. The other
# libraries are this machine's, of which only libmicrohttpd is newer than RHEL's and needs an older
# header. Their headers are copied, so that /usr/include is never searched.
use_rhel_9() {
    local prefix headers=$SCRATCH/headers libraries older
    prefix=$(conda_packages rhel-9 gcc_impl_linux-64=11.4 sysroot_linux-64=2.34 \
        kernel-headers_linux-64=5.14)
    MESON=$(meson_from bullseye)
    mkdir -p "$headers"
    "$ROOT/scripts/install-packages" --list apt build test | grep -e '-dev$' | grep -vx libc6-dev |
        xargs dpkg-query --listfiles librados-dev | grep '^/usr/include/.*\.h$' |
        xargs cp --parents -t "$headers"
    older=$(debian_packages bullseye libmicrohttpd-dev)
    cp "$older/usr/include/microhttpd.h" "$headers/usr/include"
    libraries=$prefix/x86_64-conda-linux-gnu/sysroot/usr/lib64
    export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc
    export CPPFLAGS="-isystem $headers/usr/include -isystem $headers/usr/include/x86_64-linux-gnu"
    export LDFLAGS="-L$libraries -L/usr/lib/x86_64-linux-gnu -Wl,--allow-shlib-undefined"
}

# The next Debian's C library, kernel headers, other libraries and Meson. Programs run on them too.
use_newest() {
    local prefix root libraries
    prefix=$(conda_packages gcc-16 gcc_impl_linux-64=16.2)
    MESON=$(meson_from forky)
    root=$(debian_packages forky \
        'libiscsi-dev libnfs-dev librados-dev librbd-dev nbdkit-plugin-dev' \
        "libc6-dev libcmocka-dev libibverbs-dev libisal-dev libjansson-dev libmicrohttpd-dev
        librdmacm-dev libssl-dev libsystemd-dev liburing-dev libyaml-dev")
    libraries=$root/usr/lib/x86_64-linux-gnu
    export CC="$prefix/bin/x86_64-conda-linux-gnu-gcc --sysroot=$root"
    export CPPFLAGS="-isystem $root/usr/include/x86_64-linux-gnu"
    export LDFLAGS="-B$libraries -Wl,--dynamic-linker=$libraries/ld-linux-x86-64.so.2"
    LDFLAGS+=" -Wl,--disable-new-dtags,-rpath,$libraries,-rpath-link,$libraries"
    export PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$libraries/pkgconfig:$root/usr/share/pkgconfig
}

use_clang() {
    export CC=clang MESON=meson
}
