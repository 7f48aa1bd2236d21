# Run with: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a failover in a healthy cluster fires nothing
    interval: 1m
    input_series:
      - { series: 'metasrv_leader{job="m", instance="a"}', values: 1x4 0x30 }
      - { series: 'metasrv_leader{job="m", instance="b"}', values: 0x5 1x29 }
      - { series: 'metasrv_leader_term{job="m", instance="a"}', values: 70x4 stale }
      - { series: 'metasrv_leader_term{job="m", instance="b"}', values: _x6 71x29 }
      - { series: 'metasrv_nodes{job="m", instance="b", state="live"}', values: 3x35 }
      - { series: 'metasrv_nodes{job="m", instance="b", state="dead"}', values: 0x4 1 0x30 }
      - { series: 'metasrv_procedures{job="m", instance="b", state="running"}', values: 9x35 }
      - { series: 'metasrv_store_commit_duration_seconds_bucket{job="m", le="0.25"}', values: 0+95x35 }
      - { series: 'metasrv_store_commit_duration_seconds_bucket{job="m", le="+Inf"}', values: 0+100x35 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 35m, exp_samples: [] }

  - name: no leader, and then no server
    interval: 1m
    input_series:
      - { series: 'metasrv_leader{job="m", instance="a"}', values: 1 0x4 stale }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - { labels: 'ALERTS{alertname="MetasrvNoLeader", alertstate="firing", job="m", severity="critical"}', value: 1 }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples:
          - { labels: 'ALERTS{alertname="MetasrvNoLeader", alertstate="firing", severity="critical"}', value: 1 }

  - name: a pause is timed across a failover
    interval: 1m
    input_series:
      - { series: 'metasrv_procedures{job="m", instance="a", state="paused"}', values: 2x2 stale }
      - { series: 'metasrv_procedures{job="m", instance="b", state="paused"}', values: _x3 2x9 }
    alert_rule_test:
      - { alertname: MetasrvProcedurePaused, eval_time: 4m, exp_alerts: [] }
      - alertname: MetasrvProcedurePaused
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: m, severity: warning }
            exp_annotations:
              summary: "Paused procedures: 2. Run: metasrv procedure list --state paused"
              runbook: docs/runbook.md#paused-for-a-node

  - name: every other trouble fires its alert
    interval: 1m
    input_series:
      - { series: 'metasrv_leader{job="m"}', values: 1x20 }
      - { series: 'metasrv_leader_term{job="m"}', values: 1+1x20 }
      - { series: 'metasrv_store_stalled{job="m"}', values: 1x20 }
      - { series: 'metasrv_store_commit_duration_seconds_bucket{job="m", le="0.25"}', values: 0+10x20 }
      - { series: 'metasrv_store_commit_duration_seconds_bucket{job="m", le="1.0"}', values: 0+20x20 }
      - { series: 'metasrv_store_commit_duration_seconds_bucket{job="m", le="+Inf"}', values: 0+20x20 }
      - { series: 'metasrv_poisons{job="m"}', values: 1x20 }
      - { series: 'metasrv_procedure_oldest_age_seconds{job="m", state="queued"}', values: 0+60x20 }
      - { series: 'metasrv_procedure_oldest_age_seconds{job="m", state="running"}', values: 900+60x20 }
      - { series: 'metasrv_nodes{job="m", state="dead"}', values: 1x20 }
      - { series: 'metasrv_regions{job="m", state="lost"}', values: 2x20 }
      - { series: 'metasrv_jobs_held_up{job="m"}', values: 1x20 }
      - { series: 'metasrv_storage_faults{job="m"}', values: 1x20 }
      - { series: 'metasrv_datanode_ready{job="n", node="2"}', values: 0x20 }
      - { series: 'metasrv_jobs{job="m", state="stopped"}', values: 1x20 }
      - { series: 'metasrv_job_lag_bytes{job="m", name="orders"}', values: 268435456x20 }
      - { series: 'metasrv_job_retained_wal_bytes{job="m", name="orders"}', values: 8589934592x20 }
      - { series: 'metasrv_shards{job="m", state="unreachable"}', values: 1x20 }
      - { series: 'metasrv_shards{job="m", state="drifted"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="MetasrvLeaderFlapping"}', value: 1 }
          - { labels: '{alertname="MetasrvStoreStalled"}', value: 1 }
          - { labels: '{alertname="MetasrvCommitsSlow"}', value: 1 }
          - { labels: '{alertname="MetasrvPoisoned"}', value: 1 }
          - { labels: '{alertname="MetasrvProcedureQueued"}', value: 1 }
          - { labels: '{alertname="MetasrvProcedureSlow"}', value: 1 }
          - { labels: '{alertname="MetasrvNodeDead"}', value: 1 }
          - { labels: '{alertname="MetasrvRegionsLost"}', value: 1 }
          - { labels: '{alertname="MetasrvJobHeldUp"}', value: 1 }
          - { labels: '{alertname="MetasrvStorageFault"}', value: 1 }
          - { labels: '{alertname="MetasrvNodeNotReady"}', value: 1 }
          - { labels: '{alertname="MetasrvJobStopped"}', value: 1 }
          - { labels: '{alertname="MetasrvJobLagging"}', value: 1 }
          - { labels: '{alertname="MetasrvJobRetainsWal"}', value: 1 }
          - { labels: '{alertname="MetasrvShardUnreachable"}', value: 1 }
          - { labels: '{alertname="MetasrvShardDrifted"}', value: 1 }
    alert_rule_test:
      - alertname: MetasrvJobLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: m, name: orders, severity: warning }
            exp_annotations:
              summary: Job orders is 256MiB behind
              runbook: docs/runbook.md#a-job-is-stopped-or-behind
