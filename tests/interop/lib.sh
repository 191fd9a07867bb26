# shellcheck shell=bash
# Every interop script sources this first. docs/internals/testing.md describes what it provides.
set -u

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
BUILD=${BUILD:-$ROOT/build/asan}
PENSTOCK=${PENSTOCK:-$BUILD/penstock}
# /var/tmp is on a disk, so holes and direct I/O work there.
SCRATCH=$(mktemp -d -p "${TMPDIR:-/var/tmp}" penstock-test.XXXXXX)
export XDG_STATE_HOME=$SCRATCH/state

. "$ROOT/tests/support/cases.sh"
. "$ROOT/tests/support/servers.sh"

clean_up() {
    local status=$?
    stop_all_servers || status=1
    ((status == 0)) || show_logs
    rm -rf "$SCRATCH"
    exit "$status"
}
trap clean_up EXIT
trap 'exit 143' TERM INT
