#!/usr/bin/env bash
# The alert rules and the dashboard, against promtool, a real Prometheus and a real server.
. "$(dirname "$0")/alerting_lib.sh"
. "$ROOT/tests/support/peers.sh"

PROGRAMS=$(peer_root prometheus)/usr/bin
ALERTS=$ROOT/packaging/monitoring/alerts.yaml
DASHBOARD=$ROOT/packaging/monitoring/dashboard.json
CASES_FILE=$ROOT/tests/interop/samples/alert_cases.yaml
PROMETHEUS_PORT=$(free_port)

every_alert_fires_and_stays_quiet() {
    "$PROGRAMS/promtool" check rules "$ALERTS"
    "$PROGRAMS/promtool" test rules "$CASES_FILE"
    expect_equal "$(sed -n 's/.*- alertname: //p' "$CASES_FILE" | sort)" \
        "$(sed -n 's/.*- alert: //p' "$ALERTS" | sort)"
}

# A server with a host, and with a disk and an export that have been read and written.
serve() {
    mkdir -p files
    write_config '{name: a, path: a.img, size: 4M, create: true}' '{lun: 0, disk: a}'
    add_export "$SCRATCH/files"
    add_to_config "$METRICS_KEY"
    start_server main --config "$CONFIG"
    qemu-io -f raw -c 'write 0 4k' -c 'read 0 4k' "$LUN/0"
    "$PENSTOCK" copy "$CONFIG" "$(nfs_url "$SCRATCH/files/a")"
    "$PENSTOCK" copy "$(nfs_url "$SCRATCH/files/a")" - >/dev/null
    hold host "$HOST1"
}

# The rules work on the series of their tests, so those must be series that a server really has.
the_rules_name_real_series() {
    local name series
    serve
    scrape >scraped
    "$PROGRAMS/promtool" check metrics <scraped
    grep -oh 'penstock_[a-z_]*' "$ALERTS" "$DASHBOARD" | sort -u >names
    while read -r name; do
        grep -q "^${name}[{ ]" scraped || fail "a scrape has no $name"
    done <names
    sed -nE "s/.*series: '(penstock_.*)'/\1/p" "$CASES_FILE" |
        sed -E "s/instance=\"[a-z]*\",?//; s/\{\}//; s|\"/tmp\"|\"$SCRATCH/files\"|; s/:3260/:$PORT/" >wanted
    [[ -s names && -s wanted ]]
    while read -r series; do
        grep -qF "$series " scraped || fail "a scrape has no $series"
    done <wanted
}

query() { # EXPRESSION
    http_get "$PROMETHEUS_PORT" "/api/v1/query?query=$(jq -rn --arg text "$1" '$text | @uri')"
}

has_result() { # EXPRESSION
    [[ $(query "$1" 2>/dev/null | jq '.data.result | length > 0') == true ]]
}

every_query_of_the_dashboard_has_a_result() {
    local expression legend
    serve
    cat >prometheus.yaml <<END
global: {scrape_interval: 500ms}
rule_files: [$ALERTS]
scrape_configs: [{job_name: penstock, static_configs: [{targets: ["127.0.0.1:$METRICS_PORT"]}]}]
END
    start_process prometheus "$PROGRAMS/prometheus" --config.file prometheus.yaml \
        --storage.tsdb.path samples --web.listen-address "127.0.0.1:$PROMETHEUS_PORT"
    POLL_SECONDS=0.5 wait_until 60 has_result 'up{job="penstock"} == 1'
    expect_answers host 'write 0' good
    "$PENSTOCK" copy "$CONFIG" "$(nfs_url "$SCRATCH/files/b")"
    wait_until 30 has_result 'rate(penstock_export_writes_total[5m]) > 0'
    jq -r '.panels[].targets[]? | [.expr, .legendFormat] | join("\t")' "$DASHBOARD" |
        sed 's/[$]instance/.+/g; s/[$]__rate_interval/5m/g; s/ or vector(0)//' >queries
    jq -r '.templating.list[].query' "$DASHBOARD" |
        sed -nE 's/^label_values\((.*), (.*)\)$/\1\t{{\2}}/p' >>queries
    (($(wc -l <queries) > 30))
    while IFS=$'\t' read -r expression legend; do
        query "$expression" >answer
        # Each label that the legend shows, or that the query groups by, must be in the result.
        jq -e --arg legend "$legend" --arg expression "$expression" '
            ([$legend | scan("{{(.*?)}}")[]] + [$expression | scan("by \\((.*?)\\)")[]] - ["le"])
            as $labels | .data.result | length > 0 and all(.metric | $labels - keys == [])' \
            answer >/dev/null || fail "$expression gave $(<answer)"
    done <queries
    expect_equal "$(jq '[.panels[].id] | length == (unique | length)' "$DASHBOARD")" true
}

check "every alert fires, and stays quiet" every_alert_fires_and_stays_quiet
check "the rules name real series" the_rules_name_real_series
check "every query of the dashboard has a result" every_query_of_the_dashboard_has_a_result
finish
