# For `promtool test rules`. In each test the alert fires for the server "bad", and stays quiet for
# "good", which comes close. The sample interval is a minute.
rule_files: [../../../packaging/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{instance="bad",job="penstock"}'
        values: 1 0x20
      - series: 'up{instance="good",job="penstock"}'
        values: 1x9 0 1x9
      - series: 'up{instance="good",job="node"}'
        values: 0x20
    alert_rule_test:
      - alertname: PenstockDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, job: penstock, severity: critical}
            exp_annotations:
              summary: "Penstock on bad does not answer."
              description: "Run 'systemctl status penstock' there."
  - interval: 1m
    input_series:
      - series: 'penstock_uptime_seconds{instance="bad"}'
        values: 60 5 65 5 65 5 65+60x9
      - series: 'penstock_uptime_seconds{instance="good"}'
        values: 600 660 5+60x9
    alert_rule_test:
      - alertname: PenstockRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Penstock on bad keeps restarting."
              description: "Run 'journalctl -u penstock' there."
  - interval: 1m
    input_series:
      - series: 'penstock_configuration_fallback{instance="bad"}'
        values: 1x20
      - series: 'penstock_configuration_fallback{instance="good"}'
        values: 1x5 0x15
    alert_rule_test:
      - alertname: PenstockOnFallback
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Penstock on bad runs its last good configuration."
              description: "'penstock status --check' names the mistake. Mend the file, and apply it."
  - interval: 1m
    input_series:
      - series: 'penstock_configuration_unsaved{instance="bad"}'
        values: 1x20
      - series: 'penstock_configuration_unsaved{instance="good"}'
        values: 0x8 1x9
    alert_rule_test:
      - alertname: PenstockFallbackOutOfDate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Penstock on bad could not save its last good configuration."
              description: "Make room in the state directory, and apply the file again."
  - interval: 1m
    input_series:
      - series: 'penstock_configuration_record_problems{instance="bad"}'
        values: 2x20
      - series: 'penstock_configuration_record_problems{instance="good"}'
        values: 0x20
    alert_rule_test:
      - alertname: PenstockRecordsNotServed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "Penstock on bad does not serve all that was provisioned."
              description: "'penstock status --check' names each record."
  - interval: 1m
    input_series:
      - series: 'penstock_listener_open{instance="bad",address="127.0.0.1:3260"}'
        values: 0x20
      - series: 'penstock_listener_open{instance="good",address="127.0.0.1:3260"}'
        values: 1x8 0x1 1x9
    alert_rule_test:
      - alertname: PenstockListenerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, address: "127.0.0.1:3260", severity: critical}
            exp_annotations:
              summary: "127.0.0.1:3260 on bad is not fully served."
              description: "'penstock status --check' says whether the address or an adapter is missing."
  - interval: 1m
    input_series:
      - series: 'penstock_login_failures_total{instance="bad",protocol="iscsi"}'
        values: 0+3x40
      - series: 'penstock_login_failures_total{instance="good",protocol="iscsi"}'
        values: 0x26 9x13
    alert_rule_test:
      - alertname: PenstockLoginsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, protocol: iscsi, severity: warning}
            exp_annotations:
              summary: "bad keeps refusing iscsi hosts."
              description: "The server's log names each host, and the reason."
  - interval: 1m
    input_series:
      - series: 'penstock_logins_refused_total{instance="bad"}'
        values: 0x15 1x9
      - series: 'penstock_logins_refused_total{instance="good"}'
        values: 0 4x30
    alert_rule_test:
      - alertname: PenstockOutOfMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad has no memory or descriptors for more hosts."
              description: "Raise 'memory', or the limit on open files."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_online{instance="bad",disk="a"}'
        values: 0x20
      - series: 'penstock_disk_online{instance="good",disk="a"}'
        values: 0x20
      - series: 'penstock_disk_stalled{instance="bad",disk="a"}'
        values: 0x20
      - series: 'penstock_disk_stalled{instance="good",disk="a"}'
        values: 1x20
    alert_rule_test:
      - alertname: PenstockDiskOffline
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, severity: critical}
            exp_annotations:
              summary: "The disk a on bad is offline."
              description: "'penstock status --check' gives the cause."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_stalled{instance="bad",disk="a"}'
        values: 1x20
      - series: 'penstock_disk_stalled{instance="good",disk="a"}'
        values: 0x9 1 0x9
    alert_rule_test:
      - alertname: PenstockDiskStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, severity: critical}
            exp_annotations:
              summary: "The disk a on bad has stalled."
              description: "Check its device or file system."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_stalls_total{instance="bad",disk="a"}'
        values: 0x15 1x5 2x5 3x20
      - series: 'penstock_disk_stalls_total{instance="good",disk="a"}'
        values: 0x15 1x5 2x30
    alert_rule_test:
      - alertname: PenstockDiskKeepsStalling
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, severity: warning}
            exp_annotations:
              summary: "The disk a on bad keeps stalling."
              description: "Check its device or file system."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_store_failures_total{instance="bad",disk="a",cause="io"}'
        values: 0x15 1x9
      - series: 'penstock_disk_store_failures_total{instance="good",disk="a",cause="io"}'
        values: 0 5x30
      - series: 'penstock_disk_store_failures_total{instance="good",disk="a",cause="no_space"}'
        values: 0+1x30
      - series: 'penstock_disk_errors_total{instance="good",disk="a"}'
        values: 0+9x30
    alert_rule_test:
      - alertname: PenstockDiskFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, cause: io, severity: critical}
            exp_annotations:
              summary: "The disk a on bad has I/O errors."
              description: "Read the server's log and the kernel's."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_store_failures_total{instance="bad",disk="a",cause="no_space"}'
        values: 0x15 1x9
      - series: 'penstock_disk_store_failures_total{instance="good",disk="a",cause="no_space"}'
        values: 0 5x30
      - series: 'penstock_disk_store_failures_total{instance="good",disk="a",cause="io"}'
        values: 0+1x30
    alert_rule_test:
      - alertname: PenstockDiskFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, cause: no_space, severity: critical}
            exp_annotations:
              summary: "The disk a on bad has run out of space."
              description: "Make room in the file system or pool that holds it."
  - interval: 1m
    input_series:
      - series: 'penstock_export_online{instance="bad",export="/tmp"}'
        values: 0x20
      - series: 'penstock_export_online{instance="good",export="/tmp"}'
        values: 0x20
      - series: 'penstock_export_stalled{instance="bad",export="/tmp"}'
        values: 0x20
      - series: 'penstock_export_stalled{instance="good",export="/tmp"}'
        values: 1x20
    alert_rule_test:
      - alertname: PenstockExportOffline
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, export: /tmp, severity: critical}
            exp_annotations:
              summary: "The export /tmp on bad is offline."
              description: "'penstock status --check' gives the cause."
  - interval: 1m
    input_series:
      - series: 'penstock_export_stalled{instance="bad",export="/tmp"}'
        values: 1x20
      - series: 'penstock_export_stalled{instance="good",export="/tmp"}'
        values: 0x9 1 0x9
    alert_rule_test:
      - alertname: PenstockExportStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, export: /tmp, severity: critical}
            exp_annotations:
              summary: "The export /tmp on bad has stalled."
              description: "Check its file system."
  - interval: 1m
    input_series:
      - series: 'penstock_export_stalls_total{instance="bad",export="/tmp"}'
        values: 0x15 1x5 2x5 3x20
      - series: 'penstock_export_stalls_total{instance="good",export="/tmp"}'
        values: 0x15 1x5 2x30
    alert_rule_test:
      - alertname: PenstockExportKeepsStalling
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, export: /tmp, severity: warning}
            exp_annotations:
              summary: "The export /tmp on bad keeps stalling."
              description: "Check its file system."
  - interval: 1m
    input_series:
      - series: 'penstock_export_store_failures_total{instance="bad",export="/tmp",cause="io"}'
        values: 0x15 1x9
      - series: 'penstock_export_store_failures_total{instance="good",export="/tmp",cause="io"}'
        values: 0 5x30
      - series: 'penstock_export_store_failures_total{instance="good",export="/tmp",cause="no_space"}'
        values: 0+1x30
      - series: 'penstock_export_errors_total{instance="good",export="/tmp"}'
        values: 0+9x30
    alert_rule_test:
      - alertname: PenstockExportFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, export: /tmp, cause: io, severity: critical}
            exp_annotations:
              summary: "The export /tmp on bad has I/O errors."
              description: "Read the server's log and the kernel's."
  - interval: 1m
    input_series:
      - series: 'penstock_export_store_failures_total{instance="bad",export="/tmp",cause="no_space"}'
        values: 0x15 1x9
      - series: 'penstock_export_store_failures_total{instance="good",export="/tmp",cause="no_space"}'
        values: 0 5x30
      - series: 'penstock_export_store_failures_total{instance="good",export="/tmp",cause="quota"}'
        values: 0+1x30
    alert_rule_test:
      - alertname: PenstockExportFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, export: /tmp, cause: no_space, severity: critical}
            exp_annotations:
              summary: "The export /tmp on bad has run out of space."
              description: "Make room in its file system."
  - interval: 1m
    input_series:
      - series: 'penstock_disk_limited_seconds_total{instance="bad",disk="a"}'
        values: 0+600x50
      - series: 'penstock_disk_limited_seconds_total{instance="good",disk="a"}'
        values: 0+1x30 600+600x20
    alert_rule_test:
      - alertname: PenstockDiskAtItsLimit
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, disk: a, severity: info}
            exp_annotations:
              summary: "The disk a on bad is held back by its limit."
              description: "If its hosts need more, raise 'max_iops' or 'max_mib_per_s'."
