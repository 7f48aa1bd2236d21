//! First and later snapshots, under writes and crashes.

use std::time::Duration;

use metasrv_catalog::job::{ActorState, SnapshotStatus};
use metasrv_stream::regions::{OutboxChange, RegionsError, RegionsErrorKind};
use metasrv_stream::source;
use metasrv_testing::{PATIENCE, until_async};
use metasrv_types::DataType;

use super::rig::{COUNTERS, REGIONS, Rig, Running};

/// Keys whose order is not that of their bytes, on enough pages for several splits.
const WORDS: &str = r#"CREATE TABLE t (word text COLLATE "en-x-icu", n int, v int, PRIMARY KEY (word, n))
                           WITH (fillfactor = 10);
    INSERT INTO t SELECT (ARRAY['a', 'B', 'ä', '_', 'Z''', '\'])[i % 6 + 1] || i % 97, i, 0 FROM generate_series(1, 12000) i;
    CREATE INDEX ON t (n)"#;
const CHURN: &str = "UPDATE t SET v = v + 1 WHERE n = {i} * 7919 % 12000;
    UPDATE t SET word = upper(reverse(word)) WHERE n = {i} * 104729::int8 % 12000;
    DELETE FROM t WHERE n = {i} * 31 % 12000;
    INSERT INTO t VALUES ('new{i}', -{i}, 0)";

/// Crashes the reader, with one region behind the others, each time it has got further.
async fn crash_until_running(rig: &Rig) -> Running {
    let mut copied = 0;
    for slow in REGIONS {
        rig.regions.slow(slow, Duration::from_millis(60));
        let running = rig.start();
        // Until its first chunk, a later snapshot shows the totals of the one before.
        let is_further = |at: SnapshotStatus| at.rows_copied > copied && at.splits_done < at.splits_total;
        running.until(|status| status.state == ActorState::Running || status.snapshot.is_some_and(is_further)).await;
        copied = running.rows_copied();
        drop(running);
        rig.regions.slow(slow, Duration::ZERO);
    }
    let running = rig.start();
    running.until(|status| status.state == ActorState::Running).await;
    running
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn collated_keys_that_change_during_a_first_snapshot_that_crashes_end_equal() {
    let rig = Rig::new(WORDS).await;
    let load = rig.load(CHURN).await;
    let running = crash_until_running(&rig).await;
    load.await;
    rig.until_equal(&running).await;
    let snapshot = running.reader.status().snapshot.unwrap();
    assert!(snapshot.splits_total > 1 && snapshot.splits_done == snapshot.splits_total, "{snapshot:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_later_snapshot_that_crashes_under_writes_mends_every_row() {
    let mut rig = Rig::new(WORDS).await;
    rig.run().await.stop().await;
    // Behind the publication's back, so that only a snapshot can tell.
    let publish = |actions| format!("ALTER PUBLICATION metasrv_test SET (publish = '{actions}')");
    rig.sql(&publish("truncate")).await;
    rig.sql("UPDATE t SET v = 9 WHERE n % 5 = 0; DELETE FROM t WHERE n % 50 = 1; INSERT INTO t VALUES ('', 0, 0)")
        .await;
    rig.sql(&publish("insert, update, delete, truncate")).await;

    rig.source.snapshot_requests += 1;
    let load = rig.load(CHURN).await;
    let running = crash_until_running(&rig).await;
    load.await;
    rig.until_equal(&running).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_later_snapshot_of_an_equal_table_neither_repeats_nor_undoes_a_change() {
    let mut rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t SELECT generate_series(1, 600), 0")).await;
    rig.run().await.stop().await;
    rig.record();
    let load = rig.load("UPDATE t SET n = n + 1 WHERE id % 100 = 0").await;
    for _ in 0..5 {
        rig.source.snapshot_requests += 1;
        let running = rig.start();
        running.until(|status| status.state == ActorState::Running).await;
        running.stop().await;
    }
    let transactions = load.await;
    rig.run().await;
    let records: Vec<_> = rig.recorded().await.into_values().flatten().collect();
    assert!(records.iter().all(|record| !record.snapshot && matches!(record.change, OutboxChange::Update { .. })));
    assert_eq!(records.len() as u64, 6 * transactions);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_replacement_finishes_the_first_snapshot_from_its_cursor() {
    let mut rig = Rig::new(WORDS).await;
    while rig.source.snapshot.rows_copied == 0 {
        let running = rig.start();
        running.until(|status| status.snapshot.is_some_and(|snapshot| snapshot.rows_copied > 0)).await;
        running.stop().await;
        rig.reassign();
    }

    // A row that is copied again would lose this mark.
    for region in REGIONS {
        let marked = rig.regions.rows(region).into_iter().map(|row| [&row[..2], &[Some("1".into())]].concat());
        rig.regions.put(region, marked.collect());
    }
    let running = rig.start();
    running.until(|status| status.state == ActorState::Running).await;
    let rows = rig.rows();
    assert_eq!((rows.len(), running.rows_copied()), (12_000, 12_000));
    let kept = rows.iter().filter(|row| row[2].as_deref() == Some("1")).count() as u64;
    assert!(kept >= rig.source.snapshot.rows_copied, "{kept} rows were kept");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_column_added_during_the_first_snapshot_is_backfilled() {
    let mut rig = Rig::new(WORDS).await;
    rig.regions.slow(REGIONS[0], Duration::from_millis(20));
    let running = rig.start();
    running.until(|status| status.snapshot.is_some_and(|snapshot| snapshot.rows_copied > 0)).await;
    running.stop().await;
    rig.sql("UPDATE t SET v = 1 WHERE n < 100; ALTER TABLE t ADD note text DEFAULT 'old'").await;
    rig.replace(|rig| {
        rig.add_column("note", DataType::Text);
        rig.source.snapshot_requests += 1;
    });
    rig.run().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_column_added_at_the_source_is_ignored_until_it_is_added_here_and_backfilled() {
    let mut rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t SELECT generate_series(1, 500), 0")).await;
    let running = rig.run().await;
    rig.sql("ALTER TABLE t ADD note text DEFAULT 'old'; INSERT INTO t VALUES (501, 0, 'new')").await;
    rig.until_equal(&running).await;
    running.stop().await;

    // The unread log has rows from before the second column.
    rig.sql("UPDATE t SET n = 1 WHERE id < 9").await;
    rig.sql("ALTER TABLE t ADD luck float8 DEFAULT random()").await;
    rig.replace(|rig| {
        rig.add_column("luck", DataType::Double);
        rig.add_column("note", DataType::Text);
        rig.source.snapshot_requests += 1;
    });
    rig.run().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_job_made_under_writes_and_crashes_has_one_slot_and_none_once_undone() {
    let mut rig = Rig::empty().await;
    rig.define(COUNTERS).await;
    let load = rig.load("INSERT INTO t VALUES ({i}, 0); UPDATE t SET n = n + 1 WHERE id = {i} / 2").await;
    let made = "SELECT (SELECT count(*) FROM pg_replication_slots) || ' ' || (SELECT count(*) FROM pg_publication)";
    for millis in [1, 4, 8, 16, 32] {
        tokio::time::timeout(Duration::from_millis(millis), rig.provision()).await.ok();
        source::release(&rig.job(), None).await.unwrap();
        assert_eq!(rig.value(made).await, "0 0");
    }
    // A crash between the publication and the slot, and then two retries at once.
    rig.sql("CREATE PUBLICATION metasrv_test FOR TABLE t").await;
    tokio::try_join!(rig.provision(), rig.provision()).unwrap();
    source::check(&rig.job(), None).await.unwrap();

    // A crash when only two regions have had their first write.
    rig.regions.slow(REGIONS[0], Duration::from_millis(200));
    let running = rig.start();
    until_async(PATIENCE, async || !rig.rows().is_empty()).await;
    rig.regions.fail(REGIONS[0], Some(RegionsError::new(RegionsErrorKind::Retry, "down")));
    drop(running);
    rig.regions.slow(REGIONS[0], Duration::ZERO);
    rig.regions.fail(REGIONS[0], None);
    let running = rig.start();
    running.until(|status| status.state == ActorState::Running).await;
    load.await;
    rig.until_equal(&running).await;
    assert_eq!(rig.value(made).await, "1 1");

    source::release(&rig.job(), None).await.unwrap();
    assert_eq!(rig.value(made).await, "0 0");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_join_table_is_copied_as_edges_and_any_other_is_refused() {
    let mut rig = Rig::empty().await;
    rig.source.relation = true;
    rig.define(
        "CREATE TABLE users AS SELECT generate_series(1, 30) id; ALTER TABLE users ADD PRIMARY KEY (id);
         CREATE TABLE t (since date, fan int REFERENCES users, star int, PRIMARY KEY (star, fan));
         INSERT INTO t SELECT '2020-01-01'::date + a.id, a.id, b.id FROM users a, users b",
    )
    .await;
    assert_eq!(rig.provision().await.unwrap_err().cause, "a relation needs 2 foreign keys, and public.t has 1");
    rig.sql("ALTER TABLE t ADD FOREIGN KEY (star) REFERENCES users").await;
    rig.provision().await.unwrap();
    let running = rig.run().await;
    assert_eq!(running.rows_copied(), 900);
    rig.sql("DELETE FROM t WHERE fan = star").await;
    rig.until_equal(&running).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_key_is_compared_by_its_own_operators_wherever_they_lie() {
    let mut rig = Rig::empty().await;
    rig.define(
        "CREATE SCHEMA hidden; CREATE EXTENSION citext SCHEMA hidden; CREATE EXTENSION ltree SCHEMA hidden;
         CREATE TYPE pair AS (a int, b text);
         CREATE TABLE t (name hidden.citext, path hidden.ltree, pair pair, code char(3), v \"char\",
                         PRIMARY KEY (name, path, pair, code));
         INSERT INTO t SELECT CASE WHEN i % 10 = 3 THEN 'User' ELSE 'user' END || i / 200, ('a.' || i / 50)::hidden.ltree,
                              (i / 20, 'x y')::pair, i % 20, '' FROM generate_series(1, 6000) i",
    )
    .await;
    rig.provision().await.unwrap();
    rig.run().await.stop().await;
    assert_eq!(rig.rows().len(), 6000);
    rig.order_snapshot();
    rig.run().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_first_copy_keeps_no_row_that_a_crash_of_the_source_takes_back() {
    let mut rig = Rig::new(&format!("{COUNTERS}; INSERT INTO t SELECT generate_series(1, 20000), 0")).await;
    rig.server.admin_sql("postgres", "ALTER SYSTEM SET wal_writer_delay = '10s'; SELECT pg_reload_conf()");
    rig.sql("BEGIN; SET LOCAL synchronous_commit = off; INSERT INTO t VALUES (0, 0); COMMIT").await;
    let committed = rig.value("SELECT pg_current_wal_insert_lsn()").await;
    rig.regions.slow(REGIONS[0], Duration::from_millis(300));
    let running = rig.start();
    until_async(PATIENCE, async || !rig.rows().is_empty()).await;
    assert_eq!(rig.value(&format!("SELECT pg_current_wal_flush_lsn() >= '{committed}'")).await, "t");
    rig.server.restart();
    rig.reconnect().await;
    rig.regions.slow(REGIONS[0], Duration::ZERO);
    rig.until_equal(&running).await;
}
