# promtool test rules tests/alerts/cases.yml
rule_files: [../../config/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster, through a move, raises nothing
    interval: 1m
    input_series:
      - { series: 'keyway_machine_up{machine="m1"}', values: 1x30 }
      - { series: 'keyway_machine_up{machine="removed"}', values: NaN NaN NaN NaN }
      - { series: 'keyway_map_epoch{instance="a"}', values: 1+10x30 }
      - { series: 'keyway_map_epoch{instance="b"}', values: 0+10x30 }
      - { series: 'keyway_machine_statements_total{machine="m1"}', values: 0+6000x30 }
      - { series: 'keyway_machine_statements_total{machine="m2"}', values: 0+9000x30 }
      - { series: keyway_statements_total, values: 0+15000x30 }
      - { series: 'keyway_errors_total{class="23"}', values: 0+5000x30 }
    promql_expr_test:
      - { expr: 'ALERTS', eval_time: 2m, exp_samples: [] }
      - { expr: 'ALERTS', eval_time: 30m, exp_samples: [] }
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - { series: 'up{job="keyway", instance="c"}', values: 0x400 }
      - { series: 'keyway_machine_up{machine="m1", instance="a"}', values: 0x400 }
      - { series: 'keyway_machine_up{machine="m1", instance="b"}', values: 1x400 }
      - { series: 'keyway_in_doubt_transactions{machine="m2"}', values: 3x400 }
      - { series: 'keyway_failovers_total{machine="m2"}', values: 0x395 1x5 }
      - { series: 'keyway_replica_lag_seconds{machine="m2", host="h"}', values: 0+60x400 }
      - { series: keyway_pool_timeouts_total, values: 0x400 }
      - { series: keyway_pool_refusals_total, values: 0+5x400 }
      - { series: keyway_statements_total, values: 0+15000x400 }
      - { series: 'keyway_errors_total{class="08"}', values: 0+500x400 }
      - { series: 'keyway_statement_seconds_bucket{strategy="direct", machine="m3", le="0.25"}', values: 0+90x400 }
      - { series: 'keyway_statement_seconds_bucket{strategy="direct", machine="m3", le="1"}', values: 0+100x400 }
      - { series: 'keyway_statement_seconds_bucket{strategy="direct", machine="m3", le="+Inf"}', values: 0+100x400 }
      - { series: 'keyway_machine_statements_total{machine="m1"}', values: 0+6000x400 }
      - { series: 'keyway_machine_statements_total{machine="m2"}', values: 0+6000x400 }
      - { series: 'keyway_machine_statements_total{machine="m3"}', values: 0+13000x400 }
      - { series: 'keyway_map_epoch{instance="a"}', values: 9x400 }
      - { series: 'keyway_map_epoch{instance="b"}', values: 7x400 }
      - { series: keyway_moves_running, values: 1x400 }
      - { series: keyway_config_reload_failed, values: 1x400 }
      - { series: 'keyway_slot_wal_bytes{slot="feed", machine="m1"}', values: 0+20000000x400 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 400m
        exp_samples: [{ labels: '{}', value: 13 }]
      - expr: count by (machine) (ALERTS{alertname="KeywayMachineHot"})
        eval_time: 400m
        exp_samples: [{ labels: '{machine="m3"}', value: 1 }]
