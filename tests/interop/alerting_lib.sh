# shellcheck shell=bash
# What the tests of `status --check`, the metrics and the alerts share.
. "$(dirname "${BASH_SOURCE[0]}")/server_lib.sh"

METRICS_PORT=$(free_port)
NFS_PORT=$(free_port)
NFS_RDMA_PORT=$(free_port)
export METRICS_KEY="metrics: '127.0.0.1:$METRICS_PORT'"

add_to_config() { # LINE...
    printf '%s\n' "$@" >>"$CONFIG"
}

add_export() { # PATH [CLIENT]
    add_to_config "nfs: {port: $NFS_PORT, rdma_port: $NFS_RDMA_PORT}" \
        "exports: [{path: $1, listen: [127.0.0.1], clients: [{from: ${2:-127.0.0.1}, secure: false, root_squash: false}]}]"
}

nfs_url() { # PATH [VERSION [PROTO]]
    local port=$NFS_PORT
    [[ ${3:-tcp} == tcp ]] || port=$NFS_RDMA_PORT
    echo "nfs://127.0.0.1:$port$1?version=${2:-4.1}&proto=${3:-tcp}&mountport=$NFS_PORT"
}

http_get() { # PORT PATH
    local socket
    exec {socket}<>"/dev/tcp/127.0.0.1/$1" || return
    printf 'GET %s HTTP/1.0\r\n\r\n' "$2" >&"$socket"
    timeout 30 sed '1,/^\r$/d' <&"$socket"
    exec {socket}>&-
}

scrape() { # [PORT]
    http_get "${1:-$METRICS_PORT}" /metrics
}

# Prints the value of a series, which is given without "penstock_".
metric() { # SERIES
    scrape | SERIES=penstock_$1 awk '$1 == ENVIRON["SERIES"] { print $2 }'
}

metric_is() { # SERIES VALUE
    [[ $(metric "$1") == "$2" ]]
}

# expect_problems KINDS REGEX...: the check fails for exactly those kinds, as text and as JSON.
expect_problems() {
    local regex
    expect_status 1 control status --check --json >check.json
    expect_equal "$(jq -r '[.problems[].kind] | join(" ")' check.json)" "$1"
    expect_status 1 control status --check >check.txt
    expect_equal "$(wc -l <check.txt)" "$(jq '.problems | length' check.json)"
    for regex in "${@:2}"; do
        expect_match "$(<check.txt)" "$regex"
    done
}

expect_no_problem() {
    control status --check >check.txt || fail "$(<check.txt)"
    expect_match "$(<check.txt)" '^ok: '
}
