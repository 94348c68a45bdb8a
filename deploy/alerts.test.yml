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
