# Alert rules for Prometheus, on what `verbena metrics` serves. They need every host of a job to be
# scraped, at least every 30 s. `run` tells jobs apart, also those that have no name.
groups:
  - name: verbena
    rules:
      - record: verbena:collective_wait:rate2m
        expr: |
          rate(verbena_wait_seconds_sum{kind="collective"}[2m])
            and rate(verbena_wait_seconds_count{kind="collective"}[2m]) > 0

      # The rank that the others wait for is the one that does not wait. The mean must be over a
      # tenth of the time, and this rank's wait under a quarter of the mean.
      - alert: VerbenaStraggler
        expr: |
          (avg by (run) (verbena:collective_wait:rate2m) > 0.1)
            > on (run) group_right () 4 * verbena:collective_wait:rate2m
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds up run {{ $labels.run }}"
          description: >-
            The ranks spend {{ $value | humanizePercentage }} of their time waiting in collectives,
            and this one hardly waits.

      # A receive may be posted long before it is needed, so it counts only if the rank has finished
      # nothing else meanwhile.
      - alert: VerbenaHang
        expr: |
          max by (job_id, run) (
            verbena_oldest_pending_seconds{kind="collective"} > 120
            or (
              verbena_oldest_pending_seconds{kind="message"} > 120
                and ignoring (kind) increase(verbena_operations_total[2m]) == 0
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has been stuck for {{ $value | humanizeDuration }}"
          description: "`verbena status`, on any of its hosts, names the ranks that are waited for."

      - alert: VerbenaRailLost
        expr: max by (host, rail, state) (verbena_rail_state{state!="up"}) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rail }} on {{ $labels.host }} is {{ $labels.state }}"
          description: "Traffic has moved off this port. See `verbena info` and dmesg on that host."

      - alert: VerbenaRailFlapping
        expr: max by (host, rail) (increase(verbena_rail_failures_total[15m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rail }} on {{ $labels.host }} keeps failing"
          description: "It has failed three times or more in 15 minutes. Check its cable and switch port."
