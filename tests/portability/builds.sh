#!/usr/bin/env bash
# Penstock builds without a warning, and works, with other compilers, C libraries and Mesons.
. "$(dirname "$0")/../interop/lib.sh"
. "$ROOT/tests/support/cache.sh"
. "$ROOT/tests/portability/toolchains.sh"
. "$ROOT/tests/portability/rpm_cases.sh"

cd "$SCRATCH" || exit
unset MAKEFLAGS

# Debugging information would make each build slower, and changes no code.
configure() { # DIRECTORY OPTION...
    $MESON setup "$1" "$ROOT" --fatal-meson-warnings -Dwerror=true -Ddebug=false \
        -Dauto_features=enabled "${@:2}"
}

builds_and_works() { # TOOLCHAIN COMPILER_REGEX
    "use_$1"
    configure "$1" | tee "$1.txt"
    expect_match "$(<"$1.txt")" "^C compiler for the host.*\($2"
    ninja -C "$1" -j "$(nproc)" -k 0 --quiet
    "$1/penstock" selftest 127.0.0.1 --seconds 2
}

macro_value() { # HEADER MACRO
    # shellcheck disable=SC2086 # The compiler and its flags are words.
    $CC $CPPFLAGS -E -P -include "$1" - <<<"$2" | tail -n 1
}

builds_as_on_rhel_9() {
    builds_and_works rhel_9 'gcc 11\.'
    expect_equal "$(macro_value linux/version.h RHEL_MAJOR)" 9
    expect_equal "$(macro_value features.h __GLIBC_MINOR__)" 34
    expect_match "$($MESON --version)" '^0\.56\.'
}

builds_with_the_newest() {
    builds_and_works newest 'gcc 16\.'
    (($(macro_value features.h __GLIBC_MINOR__) >= 43))
}

# C23 adds names to stdlib.h, which a library's header may or may not bring with it.
tests_compile_with_the_newest() {
    use_newest
    configure tests -Dtests=true
    jq -j '.[] | select(.output | startswith("tests/")) | .command, "\u0000"' \
        tests/compile_commands.json | sed -z 's/ -MD .* -c / -fsyntax-only /' >commands
    expect_match "$(tr '\0' '\n' <commands)" 'rpc_tcp_test\.c$'
    cd tests
    xargs -0 -P "$(nproc)" -I {} sh -c '{} -include stdlib.h' <../commands
}

# A mirror drops a suite some time after its support ends.
check_with_toolchain() { # NAME DEBIAN_SUITE COMMAND...
    case_selected "$1" || return 0
    if ! command -v micromamba >/dev/null; then
        skip "$1" "micromamba is not installed"
    elif [[ $(uname -m) != x86_64 ]]; then
        skip "$1" "the compilers are for x86-64"
    elif ! meson_from "$2" >/dev/null; then
        skip "$1" "the mirror does not offer Debian $2"
    else
        check "$1" "${@:3}"
    fi
}

check "Clang builds a program that works" builds_and_works clang clang
check_with_toolchain "GCC 11, RHEL 9's headers and Meson 0.56 build a program that works" \
    bullseye builds_as_on_rhel_9
check_with_toolchain "GCC 16 and the next Debian's libraries build a program that works" \
    forky builds_with_the_newest
check_with_toolchain "the tests compile with GCC 16 and the next Debian's headers" \
    forky tests_compile_with_the_newest
check_rpm_cases
finish
