//! Following the log: each change once, through stops, crashes and slow regions.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::job::{ActorState, Epoch, InputState, Lsn};
use metasrv_stream::reader::Reader;
use metasrv_stream::regions::{Batch, CursorState, OutboxChange, OutboxPage, Regions, RegionsError, RegionsErrorKind};
use metasrv_stream::{ErrorKind, source};
use metasrv_testing::{PATIENCE, long, until_async};
use metasrv_types::StateTableId;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::rig::{COUNTERS, INPUT, REGIONS, Rig};
use crate::memory::MemoryRegions;

async fn acknowledged(rig: &Rig) -> Lsn {
    rig.value("SELECT confirmed_flush_lsn FROM pg_replication_slots").await.parse().unwrap()
}

async fn log_end(rig: &Rig) -> Lsn {
    rig.value("SELECT pg_current_wal_lsn()").await.parse().unwrap()
}

/// The rows of `t` only ever count up by one, so a change that is lost or repeated shows as another step.
async fn count_steps(rig: &Rig) -> u64 {
    let mut steps = 0;
    for record in rig.recorded().await.into_values().flatten() {
        let OutboxChange::Update { old, new } = &record.change else { panic!("{record:?} is no update") };
        let [old, new] = [old, new].map(|row| row[1].as_ref().unwrap().parse::<u64>().unwrap());
        assert_eq!(new, old + 1);
        steps += 1;
    }
    steps
}

async fn ten_counters() -> Rig {
    let rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t SELECT generate_series(1, 10), 0")).await;
    rig.run().await.stop().await;
    rig.record();
    rig
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn values_arrive_unchanged_whatever_the_role_prefers() {
    let rig = Rig::new(
        r#"CREATE DOMAIN price AS numeric(8, 2);
        CREATE TABLE t (id int PRIMARY KEY, "it's" text, at timestamptz, day date, span interval, x float8, raw bytea,
                        cost price, tags text[], doc jsonb, yes bool, big text);
        ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        ALTER ROLE app SET DateStyle = 'SQL, DMY'; ALTER ROLE app SET TimeZone = 'Asia/Kolkata';
        ALTER ROLE app SET IntervalStyle = sql_standard; ALTER ROLE app SET extra_float_digits = -5;
        ALTER ROLE app SET bytea_output = escape;
        INSERT INTO t VALUES (1, E'a\\b''\n☃', '2020-01-02 03:04+00', '2020-01-02', '-1 day -2 hours', 0.1::float8 + 0.2,
                              '\x00ff', 1.5, '{a,"b c",NULL}', '{"a": 1}', true, repeat('toast', 9000))"#,
    )
    .await;
    let running = rig.run().await;
    for change in [
        "INSERT INTO t SELECT (jsonb_populate_record(t, jsonb_build_object('id', i))).* FROM t, generate_series(2, 9) i",
        "UPDATE t SET yes = false",
        "UPDATE t SET id = id + 100",
        "DELETE FROM t WHERE id % 2 = 0",
        "TRUNCATE t; INSERT INTO t (id) VALUES (7)",
    ] {
        rig.sql(change).await;
        rig.until_equal(&running).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn each_commit_arrives_once_across_stops_and_in_commit_order() {
    let rig = ten_counters().await;
    for _ in 0..3 {
        rig.sql("UPDATE t SET n = n + 1 WHERE id = 1").await;
        rig.run().await.stop().await;
    }
    let early = source::connect(&rig.source.connection, None).await.unwrap();
    early.batch_execute("BEGIN; UPDATE t SET n = n + 1 WHERE id = 2").await.unwrap();
    rig.sql("UPDATE t SET n = n + 1 WHERE id = 3").await;
    let (running, end) = (rig.run().await, log_end(&rig).await);
    until_async(PATIENCE, async || acknowledged(&rig).await >= end).await;
    running.stop().await;
    early.batch_execute("COMMIT").await.unwrap();
    rig.run().await;
    assert_eq!(count_steps(&rig).await, 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn each_change_arrives_once_through_crashes_lost_replies_and_replacements() {
    let mut rig = ten_counters().await;
    let load = rig.load("UPDATE t SET n = n + 1; UPDATE t SET n = n + 1").await;
    for round in 0..9 {
        let (before, running) = (rig.rows(), rig.start());
        rig.regions.slow(REGIONS[round % 3], Duration::from_millis(30));
        rig.regions.lose_replies(REGIONS[(round + 1) % 3], round % 2);
        until_async(PATIENCE, async || rig.rows() != before).await;
        drop(running);
        rig.regions.slow(REGIONS[round % 3], Duration::ZERO);
        if round == 4 {
            rig.reassign();
        }
    }
    let transactions = load.await;
    rig.run().await;
    assert_eq!(count_steps(&rig).await, 20 * transactions);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_crash_of_the_source_loses_and_repeats_nothing() {
    let mut rig = ten_counters().await;
    let running = rig.start();
    rig.sql("UPDATE t SET n = n + 1; UPDATE t SET n = n + 1").await;
    rig.until_equal(&running).await;
    rig.server.restart();
    rig.reconnect().await;
    rig.sql("UPDATE t SET n = n + 1").await;
    rig.until_equal(&running).await;
    assert_eq!(count_steps(&rig).await, 30);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_slot_advances_when_only_other_tables_change_but_never_past_a_region() {
    let rig = Rig::new(COUNTERS).await;
    let running = rig.run().await;
    rig.sql("CREATE TABLE other AS SELECT generate_series(1, 1000)").await;
    let end = log_end(&rig).await;
    until_async(PATIENCE, async || acknowledged(&rig).await >= end).await;
    running.until(|status| status.lag_bytes == 0 && status.retained_wal_bytes > 0).await;

    rig.regions.fail(REGIONS[0], Some(RegionsError::new(RegionsErrorKind::OutboxFull, "the outbox is full")));
    rig.sql("INSERT INTO t SELECT generate_series(1, 10); DROP TABLE other").await;
    let committed = log_end(&rig).await;
    running.until(|status| status.error.is_some() && status.lag_bytes > 0).await;
    assert_eq!(running.reader.status().state, ActorState::Running);
    let now = rig.value("SELECT now() + '500 ms'").await;
    let has_answered = format!("SELECT reply_time > '{now}' FROM pg_stat_replication");
    until_async(PATIENCE, async || rig.server.admin_sql("postgres", &has_answered) == "t").await;
    assert!(acknowledged(&rig).await < committed);
    rig.regions.fail(REGIONS[0], None);
    rig.until_equal(&running).await;
    running.stop().await;
    let (slot, fence) = (acknowledged(&rig).await, rig.fence());
    assert!(REGIONS.iter().all(|region| rig.regions.seal(*region, INPUT, fence).position.lsn >= slot));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_new_reader_takes_the_slot_and_the_old_one_ends() {
    let rig = Rig::new(COUNTERS).await;
    let old = rig.run().await;
    let new = rig.run().await;
    rig.sql("INSERT INTO t VALUES (1, 1)").await;
    rig.until_equal(&new).await;
    old.until(|status| status.state == ActorState::Stopped).await;

    let late = Reader::new(Arc::new(rig.job()), Arc::new(rig.regions.clone()), None);
    assert_eq!(late.run(Epoch::default(), &CancellationToken::new()).await.unwrap_err().kind, ErrorKind::Ended);
}

/// Counts writes and keeps none, so that the process holds only what the reader does.
struct Drain {
    inner: MemoryRegions,
    writes: AtomicUsize,
    /// While this is held, the first region takes no rows.
    stall: Mutex<()>,
}

#[async_trait]
impl Regions for Drain {
    async fn open_input(&self, route: Route, input: StateTableId, epoch: Epoch) -> Result<InputState, RegionsError> {
        self.inner.open_input(route, input, epoch).await
    }

    async fn write(&self, route: Route, input: StateTableId, epoch: Epoch, batch: &Batch) -> Result<(), RegionsError> {
        if route.region == REGIONS[0] && !batch.writes.is_empty() {
            drop(self.stall.lock().await);
        }
        let empty = Batch { writes: Vec::new(), progress: batch.progress.clone(), ..*batch };
        self.inner.write(route, input, epoch, &empty).await?;
        self.writes.fetch_add(batch.writes.len(), Ordering::Relaxed);
        Ok(())
    }

    async fn open_cursor(&self, route: Route, cursor: StateTableId, epoch: Epoch) -> Result<CursorState, RegionsError> {
        self.inner.open_cursor(route, cursor, epoch).await
    }

    async fn read(
        &self,
        route: Route,
        cursor: StateTableId,
        epoch: Epoch,
        after: u64,
        wait: Duration,
    ) -> Result<OutboxPage, RegionsError> {
        self.inner.read(route, cursor, epoch, after, wait).await
    }

    async fn acknowledge(&self, route: Route, id: StateTableId, epoch: Epoch, to: u64) -> Result<(), RegionsError> {
        self.inner.acknowledge(route, id, epoch, to).await
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_mass_delete_outlasts_a_stalled_region_and_the_sender_timeout_in_bounded_memory() {
    let rows = if long() { 1_000_000 } else { 120_000 };
    let rig = Rig::new(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, pad text); ALTER ROLE app SET wal_sender_timeout = '2s';
         INSERT INTO t SELECT generate_series(1, {rows}), repeat('x', 200)"
    ))
    .await;
    let drain = Arc::new(Drain { inner: rig.regions.clone(), writes: AtomicUsize::new(0), stall: Mutex::new(()) });
    let running = rig.start_on(drain.clone());
    running.until(|status| status.state == ActorState::Running).await;
    let sender = "SELECT active_pid FROM pg_replication_slots";
    let first_sender = rig.value(sender).await;

    let stall = drain.stall.lock().await;
    rig.sql("DELETE FROM t").await;
    let blocked = format!("SELECT wait_event = 'WalSenderWriteData' FROM pg_stat_activity WHERE pid = {first_sender}");
    until_async(PATIENCE, async || drain.writes.load(Ordering::Relaxed) > rows && rig.value(&blocked).await == "t")
        .await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(drain.writes.load(Ordering::Relaxed) < rows + 70_000, "the reader ran ahead of the stalled region");

    drop(stall);
    until_async(PATIENCE, async || drain.writes.load(Ordering::Relaxed) == 2 * rows).await;
    assert_eq!(rig.value(sender).await, first_sender);
}
