# Alert rules for metasrv. Scrape the servers of one cluster under one job name: the rules aggregate by job, so that an
# alert outlasts a failover. Each runbook is a section of the manual.
groups:
  - name: metasrv-servers
    rules:
      - alert: MetasrvNoLeader
        expr: max by (job) (metasrv_leader) == 0 or absent(metasrv_leader)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "No server leads, or none can be scraped. Run: metasrv leader show"
          runbook: docs/runbook.md#no-leader
      - alert: MetasrvLeaderFlapping
        expr: >-
          max by (job) (max_over_time(metasrv_leader_term[15m]))
          - min by (job) (min_over_time(metasrv_leader_term[15m])) > 5
        labels:
          severity: warning
        annotations:
          summary: "The leader changed {{ $value }} times in 15 minutes"
          runbook: docs/runbook.md#frequent-elections
      - alert: MetasrvStoreStalled
        expr: max by (job) (metasrv_store_stalled) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The leader cannot store any change. Run: metasrv leader show"
          runbook: docs/runbook.md#a-slow-or-stalled-store
      - alert: MetasrvCommitsSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(metasrv_store_commit_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One commit in ten takes {{ $value | humanizeDuration }} or more"
          runbook: docs/runbook.md#a-slow-or-stalled-store

  - name: metasrv-procedures
    rules:
      - alert: MetasrvPoisoned
        expr: max by (job) (metasrv_poisons) > 0
        labels:
          severity: critical
        annotations:
          summary: "Poisoned tables: {{ $value }}. Run: metasrv poison list"
          runbook: docs/runbook.md#poisoned
      - alert: MetasrvProcedurePaused
        expr: max by (job) (metasrv_procedures{state="paused"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Paused procedures: {{ $value }}. Run: metasrv procedure list --state paused"
          runbook: docs/runbook.md#paused-for-a-node
      - alert: MetasrvProcedureQueued
        expr: max by (job) (metasrv_procedure_oldest_age_seconds{state="queued"}) > 600
        labels:
          severity: warning
        annotations:
          summary: "A procedure has waited {{ $value | humanizeDuration }} for locks. Run: metasrv lock list"
          runbook: docs/runbook.md#queued-behind-a-blocker
      - alert: MetasrvProcedureSlow
        expr: max by (job) (metasrv_procedure_oldest_age_seconds{state=~"running|retrying|rolling_back"}) > 1800
        labels:
          severity: warning
        annotations:
          summary: "A procedure has run for {{ $value | humanizeDuration }}. Run: metasrv procedure list"
          runbook: docs/runbook.md#running-for-a-long-time

  - name: metasrv-datanodes
    rules:
      - alert: MetasrvNodeDead
        expr: max by (job) (metasrv_nodes{state="dead"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Dead datanodes: {{ $value }}. Run: metasrv node list"
          runbook: docs/runbook.md#a-dead-or-wiped-node
      - alert: MetasrvRegionsLost
        expr: max by (job) (metasrv_regions{state="lost"}) > 0
        labels:
          severity: critical
        annotations:
          summary: "Regions that were lost with their datanode: {{ $value }}. Run: metasrv verify"
          runbook: docs/runbook.md#a-dead-or-wiped-node
      - alert: MetasrvStorageFault
        expr: max by (job) (metasrv_storage_faults) > 0
        labels:
          severity: critical
        annotations:
          summary: "Storage went back in time, is doubled or is damaged. Run: metasrv verify"
          runbook: docs/runbook.md#a-fault-in-storage
      - alert: MetasrvNodeNotReady
        expr: metasrv_datanode_ready == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Datanode {{ $labels.node }} runs and cannot serve. Its /ready says why"
          runbook: docs/runbook.md#a-datanode-that-is-not-ready

  - name: metasrv-jobs
    rules:
      - alert: MetasrvJobStopped
        expr: max by (job) (metasrv_jobs{state="stopped"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Stopped stream jobs: {{ $value }}. Run: metasrv job list"
          runbook: docs/runbook.md#a-job-is-stopped-or-behind
      - alert: MetasrvJobHeldUp
        expr: max by (job) (metasrv_jobs_held_up) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Stream jobs that wait for something: {{ $value }}. Run: metasrv job list"
          runbook: docs/runbook.md#a-job-is-stopped-or-behind
      - alert: MetasrvJobLagging
        expr: max by (job, name) (metasrv_job_lag_bytes) > 128 * 1024 * 1024
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.name }} is {{ $value | humanize1024 }}B behind"
          runbook: docs/runbook.md#a-job-is-stopped-or-behind
      - alert: MetasrvJobRetainsWal
        expr: max by (job, name) (metasrv_job_retained_wal_bytes) > 4 * 1024 * 1024 * 1024
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.name }} keeps {{ $value | humanize1024 }}B of log at its source"
          runbook: docs/runbook.md#a-job-is-stopped-or-behind
      - alert: MetasrvShardUnreachable
        expr: max by (job) (metasrv_shards{state="unreachable"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Shards that are unreachable: {{ $value }}. Run: metasrv shard list"
          runbook: docs/runbook.md#a-shard-differs
      - alert: MetasrvShardDrifted
        expr: max by (job) (metasrv_shards{state="drifted"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Shards that are drifted: {{ $value }}. Run: metasrv shard list"
          runbook: docs/runbook.md#a-shard-differs
      - alert: MetasrvShardBehind
        expr: max by (job) (metasrv_shards{state="behind"}) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Shards that are behind: {{ $value }}. Run: metasrv shard list"
          runbook: docs/runbook.md#a-shard-differs
