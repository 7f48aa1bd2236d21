//! What may happen to a source behind a job's back. The job stops with a cause, and the fix that it names works.

use super::rig::{COUNTERS, Rig};

async fn three_rows() -> Rig {
    Rig::new(&format!("{COUNTERS}; INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_missing_or_recreated_slot_is_named() {
    let rig = three_rows().await;
    rig.run().await.stop().await;
    let before = rig.rows();
    metasrv_stream::source::release(&rig.job(), None).await.unwrap();
    rig.sql("INSERT INTO t VALUES (4, 4)").await;
    let running = rig.start();
    running.until_stopped_by("replication slot metasrv_test is missing").await;

    rig.provision().await.unwrap();
    rig.sql("INSERT INTO t VALUES (5, 5)").await;
    assert!(running.until_stopped_by("it was recreated").await.fix.contains("create it again"));
    assert_eq!(rig.rows(), before);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_that_hides_rows_from_the_log_stops_the_job_until_a_snapshot() {
    let mut rig = three_rows().await;
    for (change, cause) in [
        ("ALTER TABLE t ALTER n TYPE bigint USING n * 2", "column n of source table public.t changed its type"),
        ("ALTER TABLE t DROP n, ADD n bigint DEFAULT 7", "was dropped and added again"),
        (
            "ALTER TABLE t ALTER n TYPE text USING 'x'; UPDATE t SET n = 'y'; ALTER TABLE t ALTER n TYPE bigint USING 8",
            "while column n had another type",
        ),
        (
            "ALTER TABLE t REPLICA IDENTITY DEFAULT; DELETE FROM t WHERE id = 1; ALTER TABLE t REPLICA IDENTITY FULL",
            "while its replica identity was not FULL",
        ),
        (
            "ALTER PUBLICATION metasrv_test DROP TABLE t; DELETE FROM t WHERE id = 2;
          ALTER PUBLICATION metasrv_test ADD TABLE t",
            "left its publication",
        ),
        (
            "DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (9, 9);
          ALTER TABLE t REPLICA IDENTITY FULL; ALTER PUBLICATION metasrv_test ADD TABLE t",
            "replaced by another",
        ),
    ] {
        let running = rig.run().await;
        let before = rig.rows();
        running.stop().await;
        rig.sql(change).await;
        rig.sql("INSERT INTO t SELECT max(id) + 1, 0 FROM t").await;
        assert!(rig.start().until_stopped_by(cause).await.fix.contains("metasrv job snapshot"));
        assert_eq!(rig.rows(), before);
        rig.source.snapshot_requests += 1;
    }
    rig.run().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_idle_job_notices_a_change_and_goes_on_once_it_is_undone() {
    let rig = three_rows().await;
    let running = rig.run().await;
    for (change, cause, undo) in [
        ("ALTER TABLE t REPLICA IDENTITY DEFAULT", "whole old rows", "ALTER TABLE t REPLICA IDENTITY FULL"),
        ("ALTER TABLE t RENAME TO u", "table public.t does not exist", "ALTER TABLE u RENAME TO t"),
        (
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n)",
            "is (id, n), not (id)",
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)",
        ),
    ] {
        rig.sql(change).await;
        running.until_stopped_by(cause).await;
        rig.sql(undo).await;
        rig.sql("UPDATE t SET n = n + 1").await;
        rig.until_equal(&running).await;
    }
    rig.sql("ALTER PUBLICATION metasrv_test DROP TABLE t").await;
    let error = running.until_stopped_by("does not send every change").await;
    assert!(error.fix.contains("ALTER PUBLICATION metasrv_test SET TABLE ONLY public.t;"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_dropped_column_stops_the_job_until_it_is_dropped_here_too() {
    let mut rig = three_rows().await;
    let running = rig.run().await;
    let before = rig.rows();
    rig.sql("ALTER TABLE t DROP n; INSERT INTO t VALUES (4)").await;
    let error = running.until_stopped_by("column n of source table public.t does not exist").await;
    assert!(error.fix.contains("DROP COLUMN n;"));
    assert_eq!(rig.rows(), before);
    drop(running);
    rig.replace(|rig| rig.table.columns.truncate(1));
    rig.run().await;
}
