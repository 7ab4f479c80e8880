# Cases for `promtool test rules`. In each, the host `bad` must fire the alert and `good` must not.
rule_files: [../../../../configs/prometheus/xoar.rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="xoar-rack4",instance="bad"}', values: 1x15 0x5 }
      - { series: 'up{job="xoar-rack4",instance="good"}', values: 1x18 0x1 }
      - { series: 'up{job="other",instance="good"}', values: 0x20 }
      - { series: 'xoar_host_uptime_seconds{instance="bad"}', values: 9000+60x14 0+60x5 }
      - { series: 'xoar_host_uptime_seconds{instance="good"}', values: 0+60x20 }
      - { series: 'xoar_host_time_seconds{instance="bad"}', values: 90+60x20 }
      - { series: 'xoar_host_time_seconds{instance="good"}', values: 3+60x20 }
      - { series: 'xoar_host_memory_bytes{instance="bad"}', values: 1000x20 }
      - { series: 'xoar_host_memory_bytes{instance="good"}', values: 1000x20 }
      - { series: 'xoar_host_free_memory_bytes{instance="bad"}', values: 20x20 }
      - { series: 'xoar_host_free_memory_bytes{instance="good"}', values: 100x20 }
      - { series: 'xoar_service_up{instance="bad",name="blkback"}', values: 1x10 0x9 }
      # A scrape may well meet a rollback.
      - { series: 'xoar_service_up{instance="good",name="blkback"}', values: 1x19 0 }
      - { series: 'xoar_service_crashes_total{instance="bad",name="netback"}', values: 0x15 1x4 }
      - { series: 'xoar_service_crashes_total{instance="good",name="netback"}', values: 7x20 }

      - { series: 'xoar_audit_up{instance="bad"}', values: 0x20 }
      - { series: 'xoar_audit_up{instance="good"}', values: 1x18 0x1 }
      - { series: 'xoar_audit_database{instance="bad"}', values: 1x20 }
      - { series: 'xoar_audit_backlog_records{instance="bad"}', values: 0+30x20 }
      - { series: 'xoar_audit_spool_capacity_records{instance="bad"}', values: 1000x20 }
      # With no database the spool is where records belong, and a new host has no spool yet.
      - { series: 'xoar_audit_database{instance="good"}', values: 0x20 }
      - { series: 'xoar_audit_backlog_records{instance="good"}', values: 900x20 }
      - { series: 'xoar_audit_spool_capacity_records{instance="good"}', values: 1000x20 }
      - { series: 'xoar_audit_database{instance="new"}', values: 1x20 }
      - { series: 'xoar_audit_backlog_records{instance="new"}', values: 3x20 }
      - { series: 'xoar_audit_spool_capacity_records{instance="new"}', values: 0x20 }
      - { series: 'xoar_audit_dropped_records{instance="bad"}', values: 0+8x20 }
      - { series: 'xoar_audit_dropped_records{instance="good"}', values: 8x20 }

      - { series: 'xoar_pool_size_bytes{instance="bad"}', values: 1000x20 }
      - { series: 'xoar_pool_size_bytes{instance="good"}', values: 1000x20 }
      - { series: 'xoar_pool_free_bytes{instance="bad"}', values: 50x20 }
      - { series: 'xoar_pool_free_bytes{instance="good"}', values: 600x20 }
      - { series: 'xoar_pool_quota_bytes{instance="bad"}', values: 400x20 }
      - { series: 'xoar_pool_quota_bytes{instance="good"}', values: 500x20 }
      - { series: 'xoar_pool_used_bytes{instance="bad"}', values: 390x20 }
      - { series: 'xoar_pool_used_bytes{instance="good"}', values: 400x20 }
      - { series: 'xoar_guest_disk_paused{instance="bad"}', values: 1x20 }
      - { series: 'xoar_guest_disk_paused{instance="good"}', values: 0x20 }

      - { series: 'xoar_uplink_link_up{instance="bad",backend="n",port="0"}', values: 1x15 0x4 }
      - { series: 'xoar_uplink_link_up{instance="bad",backend="n",port="1"}', values: 1x15 0x4 }
      - { series: 'xoar_uplink_link_up{instance="good",backend="n",port="0"}', values: 1x20 }
      - { series: 'xoar_uplink_active{instance="bad",backend="n",port="0"}', values: 0x20 }
      - { series: 'xoar_uplink_active{instance="bad",backend="n",port="1"}', values: 1x20 }
      - { series: 'xoar_uplink_active{instance="good",backend="n",port="0"}', values: 1x20 }
      - { series: 'xoar_uplink_failovers_total{instance="bad",backend="n"}', values: 0x15 1 2 3 3 3 }
      - { series: 'xoar_uplink_failovers_total{instance="good",backend="n"}', values: 4x15 5x4 }
      - { series: 'xoar_guest_network_transmit_drops_total{instance="bad",name="g",vif="0"}', values: 0+1200x20 }
      - { series: 'xoar_guest_network_transmit_drops_total{instance="good",name="g",vif="0"}', values: 0+60x20 }
      - { series: 'xoar_guest_network_receive_drops_total{instance="bad",name="g",vif="0"}', values: 0+9000x20 }
      - { series: 'xoar_guest_network_receive_drops_total{instance="good",name="g",vif="0"}', values: 0x17 90000x2 }
    promql_expr_test:
      - expr: count by (alertname, instance, port) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { value: 1, labels: '{instance="bad",alertname="XoarHostUnreachable"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarHostRebooted"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarClockWrong"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarMemoryLow"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarServiceDown"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarServiceCrashed"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarAuditStalled"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarAuditSpoolFilling"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarAuditRecordsDropped"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarLinkDown",port="0"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarUplinkDown",port="1"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarBondFlapping"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarGuestPacketsRefused"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarGuestPacketsLost"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarPoolFilling"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarQuotaFilling"}' }
          - { value: 1, labels: '{instance="bad",alertname="XoarGuestWaitsForSpace"}' }
