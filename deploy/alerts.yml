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
        # A quarter of the default TTL. On a ZooKeeper ensemble with the usual tick, a healthy
        # renewal takes 1.2 s, and the histogram cannot tell that from 2.5 s.
        expr: histogram_quantile(0.9, rate(coordinator_lease_renewal_seconds_bucket[5m])) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} renews slowly. Check the store, or raise the TTL."

      - alert: CoordinatorStoreWritesFailing
        # A full store still renews leases, so the leader looks healthy while no slot is claimed.
        # One burst of failures, as at a restart of the store, leaves the window before this fires.
        expr: increase(coordinator_store_write_failures_total[3m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to the store. Its log names the cause."

      - alert: CoordinatorStoreWentBack
        # The second half catches a node that saw it before its first scrape.
        expr: |
          increase(coordinator_store_rewinds_total[1h]) > 0
            or (coordinator_store_rewinds_total > 0
              unless last_over_time(coordinator_store_rewinds_total[1h] offset 1h))
        labels: {severity: critical}
        annotations:
          summary: "The store lost data, so slots may run again. See `coordinator history`."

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
          summary: "{{ $labels.task }} failed. `coordinator logs` has its output."

      # The next four rest on what the leader reads from the store. So they need no earlier success,
      # and a new leader knows what the last one left.
      - alert: CoordinatorTaskOverdue
        expr: max by (job, election, task) (coordinator_task_overdue_seconds) > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} is due and has not started. See `coordinator status`."

      - alert: CoordinatorSlotsSkipped
        expr: |
          time() - max by (job, election, task) (max_over_time(
            coordinator_last_outcome_timestamp_seconds{outcome="skipped"}[1h])) < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} missed a slot. `coordinator trigger --slot` runs it."

      - alert: CoordinatorRunInterrupted
        expr: |
          time() - max by (job, election, task) (max_over_time(
            coordinator_last_outcome_timestamp_seconds{outcome="interrupted"}[1h])) < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} was cut short. `coordinator history` shows if it ran again."

      - alert: CoordinatorTaskLeftPaused
        expr: max by (job, election, task) (coordinator_task_paused_seconds) > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} is still paused. Resume it, or use `pause --for`."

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
        # The last half leaves out tasks that have no due times.
        expr: |
          time() - max by (job, election, task)
            (max_over_time(coordinator_last_success_timestamp_seconds[3d])) > 26 * 3600
            unless on (job, election, task)
              (coordinator_task_paused_seconds unless coordinator_task_overdue_seconds)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} has not succeeded for a day. See `coordinator status`."

      - alert: CoordinatorQueueBehind
        # Several processes may report one queue. Let one of them be other than its workers.
        expr: max by (job, queue) (coordinator_queue_oldest_due_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Messages of {{ $labels.queue }} have waited 10 minutes. Check its workers."

      - alert: CoordinatorDeadLetters
        expr: max by (job, queue) (coordinator_queue_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages have failed for good. See `coordinator queue {{ $labels.queue }}`."

      - alert: CoordinatorQueueUnreadable
        expr: coordinator_queue_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its queues' database. Its log says why."
