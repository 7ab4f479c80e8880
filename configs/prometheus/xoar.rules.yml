# Alerts for Xoar hosts whose Prometheus jobs have names that start with `xoar`.
# docs/monitoring.md explains them.
groups:
  - name: xoar-host
    rules:
      - alert: XoarHostUnreachable
        expr: up{job=~"xoar.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: The host or its network is down, or Prometheus's certificate has expired. Try the serial line.
      - alert: XoarHostRebooted
        expr: resets(xoar_host_uptime_seconds[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has booted again"
          description: The audit log says whether the last boot ended in order.
      - alert: XoarClockWrong
        expr: abs(xoar_host_time_seconds - timestamp(xoar_host_time_seconds)) > 60
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }} is off by {{ $value | humanizeDuration }}"
          description: Audit records and certificates depend on it. Run `xoar host set-clock`.
      - alert: XoarMemoryLow
        expr: xoar_host_free_memory_bytes / xoar_host_memory_bytes < 0.03
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory free"
          description: New guests may be refused. Running ones are not affected.
      - alert: XoarServiceDown
        expr: xoar_service_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} is not serving"
          description: It is held, or has not come back from a restart. See `xoar service status`.
      - alert: XoarServiceCrashed
        expr: increase(xoar_service_crashes_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} has crashed or hung"
          description: It was rolled back. A guest may be attacking it; see `xoar service logs`.

  - name: xoar-audit
    rules:
      - alert: XoarAuditStalled
        expr: xoar_audit_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The audit records of {{ $labels.instance }} do not reach their database or spool"
          description: "`xoar info` gives the cause."
      - alert: XoarAuditSpoolFilling
        expr: >
          xoar_audit_backlog_records / (xoar_audit_spool_capacity_records > 0) > 0.5
          and xoar_audit_database == 1
        labels: { severity: critical }
        annotations:
          summary: "The audit spool of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Once the spool and Xen's ring are full, the host creates no guests. Bring the database back.
      - alert: XoarAuditRecordsDropped
        expr: delta(xoar_audit_dropped_records[1h]) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} is overwriting its oldest audit records"
          description: It has no audit database, and its spool is full.

  - name: xoar-storage
    rules:
      - alert: XoarPoolFilling
        expr: xoar_pool_free_bytes / xoar_pool_size_bytes < 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The pool of {{ $labels.backend }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} free"
          description: Guests' writes wait once it is full. Delete volumes or snapshots, or add a disk.
      - alert: XoarQuotaFilling
        expr: xoar_pool_used_bytes / (xoar_pool_quota_bytes < xoar_pool_size_bytes) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its quota on {{ $labels.backend }}"
          description: Its guests' writes wait once the quota is used up. See `xoar volume df`.
      - alert: XoarGuestWaitsForSpace
        expr: xoar_guest_disk_paused == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} cannot write to {{ $labels.vdev }}"
          description: The pool or the quota is full. The guest goes on by itself once there is room.

  - name: xoar-network
    rules:
      - alert: XoarLinkDown
        expr: xoar_uplink_link_up == 0 and xoar_uplink_active == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Port {{ $labels.port }} of {{ $labels.backend }} on {{ $labels.instance }} has no link"
          description: The bond uses another port. `xoar uplinks` shows this one's MAC.
      - alert: XoarUplinkDown
        expr: xoar_uplink_link_up == 0 and xoar_uplink_active == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.backend }} on {{ $labels.instance }} has no link at all"
          description: Its guests reach only each other.
      - alert: XoarBondFlapping
        expr: changes(xoar_uplink_failovers_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "The bond of {{ $labels.backend }} on {{ $labels.instance }} keeps changing ports"
          description: Check the cables and the switches. `xoar events --past` has each change.
      - alert: XoarGuestPacketsRefused
        expr: rate(xoar_guest_network_transmit_drops_total[5m]) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "NetBack drops {{ $value | humanize }} packets a second from {{ $labels.name }} on {{ $labels.instance }}"
          description: The guest is misconfigured, spoofs or floods. NetBack's log in `xoar service logs` says why.
      - alert: XoarGuestPacketsLost
        expr: rate(xoar_guest_network_receive_drops_total[5m]) > 100
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} misses {{ $value | humanize }} packets a second"
          description: It is paused, short of CPU or being flooded, or the packets exceed its vif's MTU.
