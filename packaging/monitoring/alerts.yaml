# Prometheus's alerting rules for Penstock. PenstockDown needs the scrape job to be named "penstock".
groups:
  - name: penstock-server
    rules:
      - alert: PenstockDown
        expr: up{job="penstock"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Penstock on {{ $labels.instance }} does not answer."
          description: "Run 'systemctl status penstock' there."
      - alert: PenstockRestarting
        expr: resets(penstock_uptime_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Penstock on {{ $labels.instance }} keeps restarting."
          description: "Run 'journalctl -u penstock' there."
      - alert: PenstockOnFallback
        expr: penstock_configuration_fallback == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Penstock on {{ $labels.instance }} runs its last good configuration."
          description: "'penstock status --check' names the mistake. Mend the file, and apply it."
      - alert: PenstockFallbackOutOfDate
        expr: penstock_configuration_unsaved == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Penstock on {{ $labels.instance }} could not save its last good configuration."
          description: "Make room in the state directory, and apply the file again."
      - alert: PenstockRecordsNotServed
        expr: penstock_configuration_record_problems > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Penstock on {{ $labels.instance }} does not serve all that was provisioned."
          description: "'penstock status --check' names each record."
      - alert: PenstockListenerDown
        expr: penstock_listener_open == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.instance }} is not fully served."
          description: "'penstock status --check' says whether the address or an adapter is missing."
      - alert: PenstockLoginsFailing
        expr: increase(penstock_login_failures_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing {{ $labels.protocol }} hosts."
          description: "The server's log names each host, and the reason."
      - alert: PenstockOutOfMemory
        expr: increase(penstock_logins_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no memory or descriptors for more hosts."
          description: "Raise 'memory', or the limit on open files."

  - name: penstock-disks
    rules:
      - alert: PenstockDiskOffline
        expr: penstock_disk_online == 0 unless penstock_disk_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} is offline."
          description: "'penstock status --check' gives the cause."
      - alert: PenstockDiskStalled
        expr: penstock_disk_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} has stalled."
          description: "Check its device or file system."
      - alert: PenstockDiskKeepsStalling
        expr: increase(penstock_disk_stalls_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} keeps stalling."
          description: "Check its device or file system."
      - alert: PenstockDiskFailing
        expr: increase(penstock_disk_store_failures_total{cause="io"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} has I/O errors."
          description: "Read the server's log and the kernel's."
      - alert: PenstockDiskFull
        expr: increase(penstock_disk_store_failures_total{cause="no_space"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} has run out of space."
          description: "Make room in the file system or pool that holds it."
      - alert: PenstockDiskAtItsLimit
        expr: rate(penstock_disk_limited_seconds_total[5m]) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The disk {{ $labels.disk }} on {{ $labels.instance }} is held back by its limit."
          description: "If its hosts need more, raise 'max_iops' or 'max_mib_per_s'."

  - name: penstock-exports
    rules:
      - alert: PenstockExportOffline
        expr: penstock_export_online == 0 unless penstock_export_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The export {{ $labels.export }} on {{ $labels.instance }} is offline."
          description: "'penstock status --check' gives the cause."
      - alert: PenstockExportStalled
        expr: penstock_export_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The export {{ $labels.export }} on {{ $labels.instance }} has stalled."
          description: "Check its file system."
      - alert: PenstockExportKeepsStalling
        expr: increase(penstock_export_stalls_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The export {{ $labels.export }} on {{ $labels.instance }} keeps stalling."
          description: "Check its file system."
      - alert: PenstockExportFailing
        expr: increase(penstock_export_store_failures_total{cause="io"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The export {{ $labels.export }} on {{ $labels.instance }} has I/O errors."
          description: "Read the server's log and the kernel's."
      - alert: PenstockExportFull
        expr: increase(penstock_export_store_failures_total{cause="no_space"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The export {{ $labels.export }} on {{ $labels.instance }} has run out of space."
          description: "Make room in its file system."
