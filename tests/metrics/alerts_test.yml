# For `promtool test rules`. Each case is a run of its own, and only some of them may fire.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 15s
    input_series:
      - {series: 'verbena_wait_seconds_sum{run="slow",rank="0",kind="collective"}', values: 0+6x40}
      - {series: 'verbena_wait_seconds_sum{run="slow",rank="1",kind="collective"}', values: 0+0.15x40}
      - {series: 'verbena_wait_seconds_sum{run="even",rank="0",kind="collective"}', values: 0+6x40}
      - {series: 'verbena_wait_seconds_sum{run="even",rank="1",kind="collective"}', values: 0+3x40}
      - {series: 'verbena_wait_seconds_sum{run="even",rank="2",kind="collective"}', values: 0+0x40}
      - {series: 'verbena_wait_seconds_sum{run="quick",rank="0",kind="collective"}', values: 0+1x40}
      - {series: 'verbena_wait_seconds_sum{run="quick",rank="1",kind="collective"}', values: 0+0x40}
      - {series: 'verbena_wait_seconds_count{run="slow",rank="0",kind="collective"}', values: 0+9x40}
      - {series: 'verbena_wait_seconds_count{run="slow",rank="1",kind="collective"}', values: 0+9x40}
      - {series: 'verbena_wait_seconds_count{run="even",rank="0",kind="collective"}', values: 0+9x40}
      - {series: 'verbena_wait_seconds_count{run="even",rank="1",kind="collective"}', values: 0+9x40}
      # This rank takes part in no collective.
      - {series: 'verbena_wait_seconds_count{run="even",rank="2",kind="collective"}', values: 0+0x40}
      - {series: 'verbena_wait_seconds_count{run="quick",rank="0",kind="collective"}', values: 0+9x40}
      - {series: 'verbena_wait_seconds_count{run="quick",rank="1",kind="collective"}', values: 0+9x40}
    promql_expr_test:
      - expr: count by (run, rank) (ALERTS{alertname="VerbenaStraggler", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{run="slow",rank="1"}', value: 1}]

  - interval: 15s
    input_series:
      - {series: 'verbena_oldest_pending_seconds{run="stuck",kind="collective"}', values: 0+15x40}
      - {series: 'verbena_oldest_pending_seconds{run="starved",kind="message"}', values: 0+15x40}
      - {series: 'verbena_operations_total{run="starved"}', values: 7+0x40}
      - {series: 'verbena_oldest_pending_seconds{run="listens",kind="message"}', values: 0+15x40}
      - {series: 'verbena_operations_total{run="listens"}', values: 7+1x40}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 2m
        exp_samples: []
      - expr: count by (run) (ALERTS{alertname="VerbenaHang", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{run="stuck"}', value: 1}, {labels: '{run="starved"}', value: 1}]

  - interval: 15s
    input_series:
      - {series: 'verbena_rail_state{rank="0",rail="lost",state="down"}', values: 0 0 1+0x40}
      - {series: 'verbena_rail_state{rank="1",rail="lost",state="down"}', values: 0 0 1+0x40}
      - {series: 'verbena_rail_state{rank="0",rail="good",state="up"}', values: 1+0x40}
      - {series: 'verbena_rail_state{rank="0",rail="good",state="down"}', values: 0+0x40}
      - {series: 'verbena_rail_failures_total{rank="0",rail="lost"}', values: 0 0 1+0x40}
      - {series: 'verbena_rail_failures_total{rank="0",rail="flaps"}', values: 0 1 1 2 2 3 4+0x40}
    promql_expr_test:
      - expr: count by (alertname, rail) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="VerbenaRailLost",rail="lost"}', value: 1}
          - {labels: '{alertname="VerbenaRailFlapping",rail="flaps"}', value: 1}
