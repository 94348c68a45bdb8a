# Prometheus alert rules. See docs/monitoring.md. They expect one `job` for each namespace.
# After a change: promtool test rules deploy/alerts.test.yml
groups:
  - name: coordinator
    rules:
      - alert: CoordinatorNoLeader
        # The second half keeps an election in sight when all of its candidates have gone.
        expr: |
          (max by (job, election) (coordinator_leader)
            or 0 * max by (job, election) (last_over_time(coordinator_leader[1d]))) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nobody leads {{ $labels.election }}. Run `coordinator doctor`."

      - alert: CoordinatorTwoLeaders
        # Scrapes are not simultaneous, so one change of leader can briefly look like two leaders.
        expr: sum by (job, election) (coordinator_leader) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Several nodes lead {{ $labels.election }}. Compare their store URLs."

      - alert: CoordinatorNoStandby
        expr: count by (job, election) (coordinator_leader) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.election }} has one candidate. Start another."

      - alert: CoordinatorFlapping
        expr: sum by (job, election) (increase(coordinator_terms_total[15m])) > 6
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.election }} keeps changing leader. `coordinator history` says why."

      - alert: CoordinatorNoLease
        expr: coordinator_lease_remaining_seconds == 0 and on (job, instance) coordinator_leader
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store. Run `coordinator doctor` there."

      - alert: CoordinatorSlowRenewals
        # A tenth of the default TTL.
        expr: histogram_quantile(0.9, rate(coordinator_lease_renewal_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} renews slowly. Check the store, or raise the TTL."

      - alert: CoordinatorFenceNotRaised
        expr: sum by (job, election) (increase(coordinator_fence_failures_total[5m])) > 2
        labels: {severity: critical}
        annotations:
          summary: "A fence of {{ $labels.election }} is down or refuses us. The log names the fix."

      - alert: CoordinatorStaleWriteRefused
        expr: increase(coordinator_stale_writes_refused_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A fence stopped {{ $labels.instance }}. Find out why it was paused or cut off."

      - alert: CoordinatorRunFailed
        # The second half catches the first failure, with which the series begins.
        expr: |
          increase(coordinator_runs_total{outcome="failed"}[15m]) > 0
            or (coordinator_runs_total{outcome="failed"}
              unless last_over_time(coordinator_runs_total{outcome="failed"}[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} failed. See `coordinator history {{ $labels.election }}`."

      - alert: CoordinatorUndoFailed
        expr: |
          increase(coordinator_undo_failures_total[1h]) > 0
            or (coordinator_undo_failures_total
              unless last_over_time(coordinator_undo_failures_total[1h] offset 1h))
        labels: {severity: critical}
        annotations:
          summary: "A step of {{ $labels.task }} was not undone. Repair it by hand."

      - alert: CoordinatorNoRecentSuccess
        # For tasks that run at least daily. Copy it with a `task` matcher for other schedules.
        expr: |
          time() - max by (job, election, task)
            (max_over_time(coordinator_last_success_timestamp_seconds[3d])) > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} has not succeeded for a day. See `coordinator status`."
