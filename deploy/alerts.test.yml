# promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: the leader is lost
    interval: 1m
    input_series:
      - series: coordinator_leader{job="j",election="e",instance="a"}
        values: 1x4 0x10
      - series: coordinator_leader{job="j",election="e",instance="b"}
        values: 0x15
    promql_expr_test:
      - expr: &noleader count(ALERTS{alertname="CoordinatorNoLeader",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *noleader
        eval_time: 8m
        exp_samples: [{value: 1}]
  - name: every candidate has gone
    interval: 1m
    input_series:
      - series: coordinator_leader{job="j",election="e",instance="a"}
        values: 1x4 stale
    promql_expr_test:
      - expr: &noleader2 count(ALERTS{alertname="CoordinatorNoLeader",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *noleader2
        eval_time: 30m
        exp_samples: [{value: 1}]
  - name: two leaders, for longer than a scrape
    interval: 1m
    input_series:
      - series: coordinator_leader{job="j",election="e",instance="a"}
        values: 1x15
      - series: coordinator_leader{job="j",election="e",instance="b"}
        values: 0 1 0 0 0 1x10
    promql_expr_test:
      - expr: &twoleaders count(ALERTS{alertname="CoordinatorTwoLeaders",alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *twoleaders
        eval_time: 9m
        exp_samples: [{value: 1}]
  - name: the standby goes
    interval: 1m
    input_series:
      - series: coordinator_leader{job="j",election="e",instance="a"}
        values: 1x40
      - series: coordinator_leader{job="j",election="e",instance="b"}
        values: 0x19 stale
    promql_expr_test:
      - expr: &nostandby count(ALERTS{alertname="CoordinatorNoStandby",alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: *nostandby
        eval_time: 39m
        exp_samples: [{value: 1}]
  - name: a term every minute
    interval: 1m
    input_series:
      - series: coordinator_terms_total{job="j",election="e",instance="a"}
        values: 0 1x14 2+1x15
    promql_expr_test:
      - expr: &flapping count(ALERTS{alertname="CoordinatorFlapping",alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: *flapping
        eval_time: 30m
        exp_samples: [{value: 1}]
  - name: a candidate is cut off
    interval: 1m
    input_series:
      - series: coordinator_lease_remaining_seconds{job="j",instance="a"}
        values: 8x4 0x10
      - series: coordinator_leader{job="j",election="e",instance="a"}
        values: 0x15
    promql_expr_test:
      - expr: &nolease count(ALERTS{alertname="CoordinatorNoLease",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *nolease
        eval_time: 9m
        exp_samples: [{value: 1}]
  - name: renewals slow down
    interval: 1m
    input_series:
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="1"}
        values: 0+18x15 270x20
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="2.5"}
        values: 0+18x15 270x20
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="5"}
        values: 0+18x36
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="+Inf"}
        values: 0+18x36
    promql_expr_test:
      - expr: &slowrenewals count(ALERTS{alertname="CoordinatorSlowRenewals",alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: *slowrenewals
        eval_time: 35m
        exp_samples: [{value: 1}]
  - name: a healthy ZooKeeper ensemble takes 1.2 s for every renewal
    interval: 1m
    input_series:
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="1"}
        values: 0x36
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="2.5"}
        values: 0+18x36
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="5"}
        values: 0+18x36
      - series: coordinator_lease_renewal_seconds_bucket{job="j",instance="a",le="+Inf"}
        values: 0+18x36
    promql_expr_test:
      - expr: count(ALERTS{alertname="CoordinatorSlowRenewals"})
        eval_time: 35m
        exp_samples: []
  - name: writes fail once, then for a quarter of an hour, and then work again
    interval: 1m
    input_series:
      - series: coordinator_store_write_failures_total{job="j",instance="a"}
        values: 0x4 20x14 20+12x15 200x10
    promql_expr_test:
      - expr: count(last_over_time(ALERTS{alertname="CoordinatorStoreWritesFailing",alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: []
      - expr: &writesfailing count(ALERTS{alertname="CoordinatorStoreWritesFailing",alertstate="firing"})
        eval_time: 27m
        exp_samples: [{value: 1}]
      - expr: *writesfailing
        eval_time: 40m
        exp_samples: []
  - name: a fence refuses every win
    interval: 1m
    input_series:
      - series: coordinator_fence_failures_total{job="j",election="e",instance="a"}
        values: 0x5 6+6x5
    promql_expr_test:
      - expr: &fencenotraised count(ALERTS{alertname="CoordinatorFenceNotRaised",alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *fencenotraised
        eval_time: 9m
        exp_samples: [{value: 1}]
  - name: one refusal
    interval: 1m
    input_series:
      - series: coordinator_stale_writes_refused_total{job="j",election="e",instance="a"}
        values: 0x5 1x5
    promql_expr_test:
      - expr: &stalewriterefused count(ALERTS{alertname="CoordinatorStaleWriteRefused",alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *stalewriterefused
        eval_time: 8m
        exp_samples: [{value: 1}]
  - name: the first failure alerts, and then clears
    interval: 1m
    input_series:
      - series: coordinator_runs_total{job="j",election="e",task="t",outcome="failed"}
        values: _x5 1x40
    promql_expr_test:
      - expr: &runfailed count(ALERTS{alertname="CoordinatorRunFailed",alertstate="firing"})
        eval_time: 40m
        exp_samples: []
      - expr: *runfailed
        eval_time: 7m
        exp_samples: [{value: 1}]
  - name: the first failed undo alerts, and then clears
    interval: 1m
    input_series:
      - series: coordinator_undo_failures_total{job="j",election="e",task="t"}
        values: _x5 1x90
    promql_expr_test:
      - expr: &undofailed count(ALERTS{alertname="CoordinatorUndoFailed",alertstate="firing"})
        eval_time: 90m
        exp_samples: []
      - expr: *undofailed
        eval_time: 7m
        exp_samples: [{value: 1}]
  - name: the node that last succeeded has gone
    interval: 1m
    input_series:
      - series: coordinator_last_success_timestamp_seconds{job="j",election="e",task="t",instance="a"}
        values: 0 stale
    promql_expr_test:
      - expr: &norecentsuccess count(ALERTS{alertname="CoordinatorNoRecentSuccess",alertstate="firing"})
        eval_time: 25h
        exp_samples: []
      - expr: *norecentsuccess
        eval_time: 27h
        exp_samples: [{value: 1}]
  - name: a manual task last succeeded long ago, as did a daily one
    interval: 1m
    input_series:
      - series: coordinator_last_success_timestamp_seconds{job="j",election="e",task="t"}
        values: 0x1700
      - series: coordinator_task_paused_seconds{job="j",election="e",task="t"}
        values: 0x1700
      - series: coordinator_last_success_timestamp_seconds{job="j",election="e",task="daily"}
        values: 0x1700
      - series: coordinator_task_paused_seconds{job="j",election="e",task="daily"}
        values: 0x1700
      - series: coordinator_task_overdue_seconds{job="j",election="e",task="daily"}
        values: 0x1700
    promql_expr_test:
      - expr: &norecentsuccess2 count(ALERTS{alertname="CoordinatorNoRecentSuccess",alertstate="firing"})
        eval_time: 27h
        exp_samples: [{value: 1}]
  - name: a task that never ran is overdue, through a change of leader, and then starts
    interval: 1m
    input_series:
      - series: coordinator_task_overdue_seconds{job="j",election="e",task="t",instance="a"}
        values: 0+60x9 stale
      - series: coordinator_task_overdue_seconds{job="j",election="e",task="t",instance="b"}
        values: _x10 600+60x9 0x5
    promql_expr_test:
      - expr: &taskoverdue count(ALERTS{alertname="CoordinatorTaskOverdue",alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *taskoverdue
        eval_time: 13m
        exp_samples: [{value: 1}]
      - expr: *taskoverdue
        eval_time: 22m
        exp_samples: []
  - name: a new leader's first scrape shows a missed slot
    interval: 1m
    input_series:
      - series: coordinator_last_outcome_timestamp_seconds{job="j",election="e",task="t",outcome="skipped"}
        values: _x5 290x40
      - series: coordinator_last_outcome_timestamp_seconds{job="j",election="e",task="u",outcome="failed"}
        values: _x5 290x40
    promql_expr_test:
      - expr: &slotsskipped2 count(ALERTS{alertname="CoordinatorSlotsSkipped",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *slotsskipped2
        eval_time: 5m
        exp_samples: [{value: 1}]
      - expr: *slotsskipped2
        eval_time: 21m
        exp_samples: []
  - name: a run is interrupted, and the node that said so goes; an old interruption stays quiet
    interval: 1m
    input_series:
      - series: coordinator_last_outcome_timestamp_seconds{job="j",election="e",task="t",outcome="interrupted"}
        values: _x30 1790 stale
      - series: coordinator_last_outcome_timestamp_seconds{job="j",election="e",task="u",outcome="interrupted"}
        values: _x25 60x30
    promql_expr_test:
      - expr: &runinterrupted count(ALERTS{alertname="CoordinatorRunInterrupted",alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: *runinterrupted
        eval_time: 40m
        exp_samples: [{value: 1}]
      - expr: *runinterrupted
        eval_time: 46m
        exp_samples: []
  - name: a new leader finds a pause that is nearly six hours old, and it is ended later
    interval: 1m
    input_series:
      - series: coordinator_task_paused_seconds{job="j",election="e",task="t"}
        values: 21300+60x10 0x5
    promql_expr_test:
      - expr: &taskleftpaused count(ALERTS{alertname="CoordinatorTaskLeftPaused",alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *taskleftpaused
        eval_time: 7m
        exp_samples: [{value: 1}]
      - expr: *taskleftpaused
        eval_time: 13m
        exp_samples: []
  - name: the store goes back
    interval: 1m
    input_series:
      - series: coordinator_store_rewinds_total{job="j",instance="a"}
        values: 0x90 1x90
    promql_expr_test:
      - expr: &storewentback count(ALERTS{alertname="CoordinatorStoreWentBack",alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: *storewentback
        eval_time: 92m
        exp_samples: [{value: 1}]
      - expr: *storewentback
        eval_time: 160m
        exp_samples: []
  - name: the store went back before the first scrape
    interval: 1m
    input_series:
      - series: coordinator_store_rewinds_total{job="j",instance="a"}
        values: 1x90
    promql_expr_test:
      - expr: &storewentback2 count(ALERTS{alertname="CoordinatorStoreWentBack",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{value: 1}]
      - expr: *storewentback2
        eval_time: 70m
        exp_samples: []
  - name: a queue that falls behind alerts once, however many report it
    interval: 1m
    input_series:
      - series: coordinator_queue_oldest_due_seconds{job="j",queue="q",instance="a"}
        values: 0+60x30
      - series: coordinator_queue_oldest_due_seconds{job="j",queue="q",instance="b"}
        values: 0+60x30
    promql_expr_test:
      - expr: &queuebehind count(ALERTS{alertname="CoordinatorQueueBehind",alertstate="firing"})
        eval_time: 12m
        exp_samples: []
      - expr: *queuebehind
        eval_time: 17m
        exp_samples: [{value: 1}]
  - name: a dead letter alerts until it is dealt with
    interval: 1m
    input_series:
      - series: coordinator_queue_dead_letters{job="j",queue="q"}
        values: 0x5 1x5 0x5
    promql_expr_test:
      - expr: &deadletters count(ALERTS{alertname="CoordinatorDeadLetters",alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: *deadletters
        eval_time: 7m
        exp_samples: [{value: 1}]
  - name: a database that stays away alerts, and a restart does not
    interval: 1m
    input_series:
      - series: coordinator_queue_up{job="j",instance="a"}
        values: 1 0 0 1x5 0x10
    promql_expr_test:
      - expr: &unreadable count(ALERTS{alertname="CoordinatorQueueUnreadable",alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *unreadable
        eval_time: 16m
        exp_samples: [{value: 1}]
