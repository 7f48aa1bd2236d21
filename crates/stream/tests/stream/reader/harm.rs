//! A job never keeps the source's applications from writing.

use metasrv_testing::{PATIENCE, until};

use super::rig::Rig;

const UPDATE: &str = "UPDATE t SET n = n + 1";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_publication_that_would_block_updates_sends_nothing_until_the_table_is_mended() {
    let rig = Rig::three_rows().await;
    let running = rig.run().await;
    let mut changes = vec![
        ("REPLICA IDENTITY NOTHING", "whole old rows", "REPLICA IDENTITY FULL"),
        (
            "REPLICA IDENTITY DEFAULT, DROP CONSTRAINT t_pkey",
            "no primary key",
            "REPLICA IDENTITY FULL, ADD PRIMARY KEY (id)",
        ),
    ];
    if rig.server.version() >= 18 {
        changes.push(("ADD twice int GENERATED ALWAYS AS (n * 2) VIRTUAL", "virtual generated", "DROP twice"));
    }
    for (change, cause, undo) in changes {
        rig.sql(&format!("ALTER TABLE t {change}")).await;
        running.until_stopped_by(cause).await;
        until(PATIENCE, || rig.server.try_sql(&rig.database, UPDATE).is_ok());
        rig.sql(&format!("ALTER TABLE t {undo}")).await;
        rig.until_equal(&running).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_stored_generated_column_blocks_no_update() {
    let rig = Rig::three_rows().await;
    rig.sql("ALTER TABLE t ADD twice int GENERATED ALWAYS AS (n * 2) STORED").await;
    rig.sql(UPDATE).await;
    rig.run().await.stop().await;
    if rig.server.version() >= 18 {
        // As the publications of the last release are.
        rig.sql("ALTER PUBLICATION metasrv_test SET (publish_generated_columns = none)").await;
    }
    let running = rig.run().await;
    rig.sql(UPDATE).await;
    rig.until_equal(&running).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_job_is_never_the_synchronous_standby() {
    let rig = Rig::three_rows().await;
    let running = rig.run().await;
    let name_standbys = |names: &str| {
        let script = format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'; SELECT pg_reload_conf()");
        rig.server.admin_sql("postgres", &script);
    };
    for names in ["*", "ANY 1 (east, \"MetaSrv\")"] {
        name_standbys(names);
        running.until_stopped_by("synchronous_standby_names").await;
        until(PATIENCE, || rig.server.admin_sql("postgres", "SELECT count(*) FROM pg_stat_replication") == "0");
        assert!(rig.describe().await.unwrap_err().cause.contains("synchronous_standby_names"));
        name_standbys("east");
        rig.sql(UPDATE).await;
        rig.until_equal(&running).await;
    }
}
