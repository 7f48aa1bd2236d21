//! A source or a region whose history forks. The job stays stopped until an operator asks for a snapshot.

use std::time::Duration;

use metasrv_catalog::job::ActorState;
use metasrv_stream::regions::{OutboxChange, RegionsError, RegionsErrorKind};
use metasrv_stream::source;
use metasrv_testing::{PATIENCE, until, until_async};

use super::rig::{REGIONS, Rig};

const FORKED: &str = "it was restored, or a standby that lagged was promoted";
const GROW_LOG: &str = "CREATE TABLE other AS SELECT repeat('x', 100) FROM generate_series(1, 20000)";

/// The job must store nothing until the snapshot, and be equal after it.
async fn stops_until_a_snapshot(rig: &mut Rig, cause: &str) {
    let before = rig.rows();
    // An added column asks for a snapshot too, but it is no operator's word.
    for _ in 0..2 {
        assert!(rig.start().until_stopped_by(cause).await.fix.ends_with("metasrv job snapshot default.public.t"));
        rig.source.snapshot_requests += 1;
    }
    assert_eq!(rig.rows(), before);
    rig.order_snapshot();
    let running = rig.run().await;
    rig.sql("UPDATE t SET n = n + 1").await;
    rig.until_equal(&running).await;
    running.stop().await;
    rig.reassign();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_restored_source_is_noticed_however_far_its_log_has_grown() {
    let mut rig = Rig::three_rows().await;
    rig.run().await.stop().await;
    for (lost, meanwhile, later) in [
        ("INSERT INTO t SELECT generate_series(1000, 1999), 0", "", GROW_LOG),
        ("DELETE FROM t WHERE id = 1", "CREATE TABLE more AS TABLE other", ""),
        (
            "CREATE TABLE lost AS TABLE other",
            "BEGIN; DELETE FROM t WHERE id = 2; COMMIT; CREATE TABLE most AS TABLE more UNION ALL TABLE more",
            "",
        ),
    ] {
        rig.server.back_up();
        rig.reconnect().await;
        rig.sql(lost).await;
        let (running, end) = (rig.run().await, rig.value("SELECT pg_current_wal_lsn()").await);
        let has_passed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
        until_async(PATIENCE, async || rig.value(&has_passed).await == "t").await;
        running.stop().await;

        rig.server.restore();
        rig.reconnect().await;
        rig.sql(meanwhile).await;
        rig.start().until_stopped_by(FORKED).await;
        rig.sql(later).await;
        stops_until_a_snapshot(&mut rig, FORKED).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_switchover_keeps_the_slot_from_version_17_and_needs_a_snapshot_before() {
    let mut rig = Rig::three_rows().await;
    let (standby, has_failover_slots) = (rig.server.standby(), rig.server.version() >= 17);
    let running = rig.run().await;
    rig.server.admin_sql(&rig.database, "UPDATE t SET n = n + 1");
    // A standby keeps its copy only once the slot has caught up with it, so no further transaction may start.
    until(PATIENCE, || {
        rig.server.admin_sql(&rig.database, "CHECKPOINT; SELECT pg_sleep(1.5)");
        let sync = "SELECT pg_sync_replication_slots(); SELECT count(*) FROM pg_replication_slots WHERE NOT temporary";
        !has_failover_slots || standby.admin_sql("postgres", sync).ends_with('1')
    });
    rig.until_equal(&running).await;
    running.stop().await;
    let end = rig.value("SELECT pg_current_wal_flush_lsn()").await;
    until(PATIENCE, || standby.admin_sql("postgres", &format!("SELECT pg_last_wal_replay_lsn() >= '{end}'")) == "t");
    standby.admin_sql("postgres", "SELECT pg_promote()");
    rig.source.connection.url = standby.url(&rig.database);
    rig.server = standby;
    rig.reconnect().await;
    rig.sql("DELETE FROM t WHERE id = 1").await;
    if has_failover_slots {
        rig.run().await;
    } else {
        stops_until_a_snapshot(&mut rig, "is missing at the source").await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_lost_slot_is_named_with_its_reason() {
    let mut rig = Rig::three_rows().await;
    rig.run().await.stop().await;
    source::release(&rig.job(), None).await.unwrap();
    rig.sql("INSERT INTO t VALUES (4, 4)").await;
    rig.start().until_stopped_by("replication slot metasrv_test is missing").await;
    rig.provision().await.unwrap();
    stops_until_a_snapshot(&mut rig, "was recreated").await;

    let mut losses = vec![("max_slot_wal_keep_size", "'1MB'")];
    losses.extend((rig.server.version() >= 18).then_some(("idle_replication_slot_timeout", "'1s'")));
    for (setting, value) in losses {
        rig.server.admin_sql("postgres", &format!("ALTER SYSTEM SET {setting} = {value}; SELECT pg_reload_conf()"));
        let lose = "SELECT FROM pg_logical_emit_message(true, '', ''), pg_switch_wal(); CHECKPOINT;
                    SELECT wal_status FROM pg_replication_slots";
        until(PATIENCE, || rig.server.admin_sql("postgres", lose).ends_with("lost"));
        rig.server.admin_sql("postgres", &format!("ALTER SYSTEM RESET {setting}; SELECT pg_reload_conf()"));
        stops_until_a_snapshot(&mut rig, setting).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_region_that_went_back_is_filled_again() {
    let mut rig = Rig::new(&format!("{}; INSERT INTO t SELECT generate_series(1, 30), 0", super::rig::COUNTERS)).await;
    let blank = rig.regions.copy(REGIONS[0]);
    rig.run().await.stop().await;
    for older in [rig.regions.copy(REGIONS[0]), blank] {
        rig.sql("UPDATE t SET n = n + 1").await;
        let (running, end) = (rig.run().await, rig.value("SELECT pg_current_wal_lsn()").await);
        let has_passed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
        until_async(PATIENCE, async || rig.value(&has_passed).await == "t").await;
        running.stop().await;
        rig.regions.put_back(REGIONS[0], older);
        stops_until_a_snapshot(&mut rig, "region").await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_truncate_that_reached_only_some_regions_reaches_the_rest_with_a_new_slot() {
    let mut rig = Rig::three_rows().await;
    let running = rig.run().await;
    rig.record();
    rig.regions.fail(REGIONS[0], Some(RegionsError::new(RegionsErrorKind::OutboxFull, "held")));
    rig.sql("TRUNCATE t").await;
    until(PATIENCE, || rig.rows() == rig.regions.rows(REGIONS[0]) && rig.regions.outbox_bytes(REGIONS[1]) > 0);
    drop(running);
    tokio::time::sleep(Duration::from_millis(200)).await;
    rig.regions.fail(REGIONS[0], None);
    source::release(&rig.job(), None).await.unwrap();
    rig.order_snapshot();
    assert_eq!(rig.run().await.reader.status().state, ActorState::Running);
    let truncates = rig.recorded().await.into_values().map(|records| records[0].change.clone());
    let truncates: Vec<_> = truncates.collect();
    assert!(matches!(truncates[0], OutboxChange::Truncate(_)) && truncates.iter().all(|it| *it == truncates[0]));
}
