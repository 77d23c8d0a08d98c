# Prometheus alerts for Keyway. docs/operations.md says what to do about each.
# The first assumes that the proxies are scraped by a job named keyway.
groups:
  - name: keyway
    rules:
      - alert: KeywayProxyDown
        expr: up{job="keyway"} == 0
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Proxy {{ $labels.instance }} doesn't answer." }
      - alert: KeywayMachineDown
        expr: min by (machine) (keyway_machine_up) == 0
        for: 30s
        labels: { severity: critical }
        annotations: { summary: "A proxy can't reach machine {{ $labels.machine }}." }
      - alert: KeywayTransactionsInDoubt
        expr: max by (machine) (keyway_in_doubt_transactions) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Prepared transactions on {{ $labels.machine }} keep their locks." }
      - alert: KeywayFailover
        expr: max by (machine) (increase(keyway_failovers_total[10m])) > 0
        labels: { severity: warning }
        annotations: { summary: "Machine {{ $labels.machine }} has a new primary." }
      - alert: KeywayReplicaLagging
        expr: min by (machine, host) (keyway_replica_lag_seconds) > 30
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Host {{ $labels.host }} of {{ $labels.machine }} is behind, or is not streaming." }
      - alert: KeywayPoolsExhausted
        expr: rate(keyway_pool_timeouts_total[5m]) + rate(keyway_pool_refusals_total[5m]) > 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "Statements on {{ $labels.instance }} fail for want of a connection." }
      - alert: KeywayServerErrors
        expr: sum(rate(keyway_errors_total{class=~"08|53|58|XX"}[5m])) > 0.01 * sum(rate(keyway_statements_total[5m]))
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Over 1% of statements fail through no fault of their own." }
      - alert: KeywayKeyedQueriesSlow
        expr: histogram_quantile(0.99, sum by (machine, le) (rate(keyway_statement_seconds_bucket{strategy="direct"}[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One in 100 keyed statements on {{ $labels.machine }} takes over 250 ms." }
      - alert: KeywayMachineHot
        expr: >-
          sum by (machine) (rate(keyway_machine_statements_total[5m])) > 10
          > 2 * scalar(quantile(0.5, sum by (machine) (rate(keyway_machine_statements_total[5m]))))
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Machine {{ $labels.machine }} has over twice the median load." }
      - alert: KeywayProxyMapStale
        expr: keyway_map_epoch < scalar(max(keyway_map_epoch offset 1m))
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Proxy {{ $labels.instance }} has an old shard map." }
      - alert: KeywayMoveStuck
        expr: max(keyway_moves_running) > 0 and max(changes(keyway_map_epoch[6h])) == 0
        for: 6h
        labels: { severity: warning }
        annotations: { summary: "A move has stayed at one step for six hours." }
      - alert: KeywaySlotKeepsWal
        expr: max by (slot, machine) (keyway_slot_wal_bytes) > 5e9
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Replication slot {{ $labels.slot }} keeps over 5 GB of WAL on {{ $labels.machine }}." }
      - alert: KeywayReloadFailed
        expr: keyway_config_reload_failed == 1
        labels: { severity: warning }
        annotations: { summary: "Proxy {{ $labels.instance }} refused its configuration, and would not restart." }
