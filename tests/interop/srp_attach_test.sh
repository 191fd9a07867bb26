#!/usr/bin/env bash
# How srp-attach reads its file. The lab tests the attaching.
. "$(dirname "$0")/lib.sh"

ATTACH=$ROOT/packaging/srp/srp-attach
TARGET=id_ext=0002c90300a1b2c3,ioc_guid=0002c90300a1b2c3
LINE="mlx5_0-1 $TARGET,dest=192.0.2.1:5555"
cd "$SCRATCH" || exit

the_example_is_valid() {
    expect_equal "$("$ATTACH" --check "$ROOT/packaging/srp/srp-targets.conf" | head -n 1)" "$LINE"
}

untidy_files_read_as_the_clean_one() {
    local text
    for text in "$LINE" "\xef\xbb\xbf$LINE\r\n\r\n" "# caf\xc3\xa9\r$LINE\r" "${LINE^^}\n" \
        "\t srp-${LINE//,/ , } # first path\n" "${LINE//=/ = }," "${LINE//=0002/=0x2}"; do
        printf %b "$text" >targets
        expect_equal "$("$ATTACH" --check targets)" "$LINE"
    done
}

expect_refusal() { # REGEX
    expect_status 2 "$ATTACH" --check targets >said.out 2>said.err
    expect_match "$(<said.err)" "$1"
}

expect_line_refused() { # TEXT REGEX
    printf '%b\n' "$LINE" "$1" >targets
    expect_refusal "^targets:2: .*$2"
    expect_equal "$(<said.out)" "$LINE"
}

a_bad_line_is_named_and_the_rest_kept() {
    expect_line_refused "$TARGET,dest=192.0.2.1:5555" 'must start with an adapter'
    expect_line_refused "mlx5_1-1 $TARGET" 'dest is missing'
    expect_line_refused "mlx5_1-1 $TARGET,dest=server:5555" 'numeric address'
    expect_line_refused "mlx5_1-1 $TARGET,dest=192.0.2.1" 'and a port'
    expect_line_refused "mlx5_1-1 $TARGET,id_ext=1" 'given twice'
    expect_line_refused 'mlx5_1-1 id_ext=0002:c903' 'hexadecimal digits'
    expect_line_refused "mlx5_1-1 a=\$(>ran)" 'not KEY=VALUE'
    expect_line_refused 'mlx5_1-1 \e[31m' 'not plain ASCII'
    expect_line_refused "${LINE/2.1:/2.2:},initiator_ext=0" 'line 1 has this port and target'
    expect_failure test -e ran
}

a_useless_file_is_refused() {
    echo '# nothing' >targets
    expect_refusal 'lists no target'
    iconv -t UTF-16 <<<"$LINE" >targets
    expect_refusal 'save it as UTF-8'
    head -c 65537 /dev/zero | tr '\0' '#' >targets
    expect_refusal 'more than 65536 bytes'
    rm targets
    expect_refusal 'cannot be read'
}

check "the example is valid" the_example_is_valid
check "untidy files read as the clean one" untidy_files_read_as_the_clean_one
check "a bad line is named, and the rest are kept" a_bad_line_is_named_and_the_rest_kept
check "a useless file is refused" a_useless_file_is_refused
finish
