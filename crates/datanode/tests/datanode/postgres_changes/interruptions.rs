//! Restarts, crashes, upgrades, full disks and vacuums in the middle of a change.

use super::*;

async fn on_a_server_of_its_own() -> Rig {
    let server = Postgres::start();
    let database = server.create_database();
    Rig::on(Storage::Postgres { url: server.url(&database), server: Arc::new(server), database }).await
}

/// Makes `held(n)`, which is true, wait at 2500 for as long as the returned session is open.
async fn hold_midway(rig: &Rig) -> Client {
    rig.behind_its_back(
        "CREATE OR REPLACE FUNCTION held(n bigint) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
         $$ BEGIN IF n = 2500 THEN PERFORM pg_advisory_xact_lock_shared(1); END IF; RETURN true; END $$",
    );
    let holder = connect(rig).await;
    holder.batch_execute("SELECT pg_advisory_lock(1)").await.unwrap();
    holder
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn writes_flow_during_a_build_which_outlives_its_node_and_ends_with_an_undo() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let holder = hold_midway(&rig).await;
    let undone = plan(&mut rig, "ALTER TABLE t ADD c int DEFAULT 1, ADD CHECK (held(a) AND c > 0)");
    assert!(undone.slice(&mut rig).await.unwrap().rows_left.is_some());
    rig.put(&["1|0|during"]).await;
    undone.undo(&mut rig).await;
    assert_clean(&rig, "the undo").await;

    let transaction = plan(&mut rig, "CREATE UNIQUE INDEX i ON t (a) WHERE held(a)");
    assert!(transaction.slice(&mut rig).await.unwrap().rows_left.is_some());
    rig.put(&["2|-2|during"]).await;
    rig.restart().await;
    let pid = texts(&holder, "SELECT pg_backend_pid()").await.unwrap().remove(0);
    let names_the_holder = |error: RegionError| error.kind == Busy && error.message.ends_with(&format!("pid {pid}"));
    until_async(PATIENCE, async || transaction.slice(&mut rig).await.is_err_and(names_the_holder)).await;
    drop(holder);
    until_async(PATIENCE, async || transaction.slice(&mut rig).await.is_ok_and(|done| done.rows_left.is_none())).await;
    assert_has(rig.refused(&["3|-2|x"]).await, "unique constraint \"i\", under a change");
    transaction.apply(&mut rig).await.unwrap();
    assert_clean(&rig, "the swap").await;

    rig.put(&["3|3|during"]).await;
    assert_has(refusal(&mut rig, "ALTER TABLE t ADD UNIQUE (b)").await, "duplicate key");
}

/// Stops a rewrite about halfway through the rows, and returns the change.
async fn half_copied(rig: &mut Rig, script: &str) -> Transaction {
    let _holder = hold_midway(rig).await;
    let transaction = plan(rig, &format!("{script}; ALTER TABLE t ADD CHECK (held(id))"));
    assert_eq!(transaction.prepare(rig).await.unwrap_err().kind, Busy);
    assert_eq!(rig.behind_its_back("SELECT rows BETWEEN 1 AND 2500 FROM metasrv_1.staged{id}_progress"), "t");
    transaction
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_rewrite_loses_no_write_whatever_happens_halfway() {
    let mut rig = on_a_server_of_its_own().await;
    for (options, event) in
        [("", "restart"), ("", "crash"), ("WITH (skip_wal = true)", "crash"), ("", "VACUUM FULL {t}")]
    {
        rig.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id int, a int) {options}")).await;
        rig.behind_its_back("INSERT INTO {t} SELECT n, n FROM generate_series(1, 5000) n");
        let transaction = half_copied(&mut rig, "ALTER TABLE t ALTER a TYPE smallint USING a * 2").await;
        rig.put(&["9000|1", "9000|1"]).await;
        assert_has(rig.refused(&["9001|20000"]).await, "0 a: smallint out of range, under a change");
        rig.behind_its_back("UPDATE {t} SET a = -a WHERE id % 7 = 0; DELETE FROM {t} WHERE id % 11 = 0");
        rig.stop().await;
        match (event, &mut rig.storage) {
            ("crash", Storage::Postgres { server, .. }) => Arc::get_mut(server).unwrap().restart(),
            ("restart", _) => {}
            _ => drop(rig.behind_its_back(event)),
        }
        rig.restart().await;
        rig.put(&["9002|2"]).await;
        let expected = format!("SELECT id, a * 2 FROM metasrv_1.r{}", rig.region());
        let expected = texts(&connect(&rig).await, &expected).await.unwrap();
        transaction.apply(&mut rig).await.unwrap();
        assert_eq!(rig.rows().await, expected, "{options} {event}");
        assert_clean(&rig, event).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_full_disk_refuses_a_change_and_frees_what_it_took() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    rig.behind_its_back(
        "CREATE FUNCTION fits(n bigint) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS
         $$ BEGIN IF n > 4000 THEN RAISE disk_full; END IF; RETURN true; END $$",
    );
    for script in ["ALTER TABLE t ALTER a TYPE bigint, ADD CHECK (fits(a))", "CREATE INDEX ON t (a) WHERE fits(a)"] {
        let error = refusal(&mut rig, script).await;
        assert_eq!(error.kind, Failed);
        assert_has(error, "no space");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_change_that_format_1_left_prepared_binds_writes_and_applies() {
    let mut rig = Rig::postgres().await;
    with_rows(&mut rig).await;
    let transaction = plan(&mut rig, "ALTER TABLE t ADD CONSTRAINT k UNIQUE (a)");
    transaction.prepare(&mut rig).await.unwrap();
    rig.stop().await;
    rig.behind_its_back(
        "DROP INDEX metasrv_1.staged{id}_object1; CREATE TABLE metasrv_1.g{id} AS SELECT id AS k1, a AS c2 FROM {t};
         UPDATE metasrv_1.node SET format = 1",
    );
    rig.restart().await;
    assert_eq!(rig.behind_its_back("SELECT format, to_regclass('metasrv_1.g{id}') FROM metasrv_1.node"), "2|");
    assert_has(rig.refused(&["0|1|x"]).await, "\"k\", under a change");
    transaction.apply(&mut rig).await.unwrap();
    assert_clean(&rig, "the upgrade").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn an_autovacuum_gives_way_to_a_change() {
    let mut rig = on_a_server_of_its_own().await;
    with_rows(&mut rig).await;
    admin(
        &rig,
        "ALTER TABLE {t} SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         UPDATE {t} SET a = 0;
         ALTER SYSTEM SET autovacuum_naptime = 1; ALTER SYSTEM SET deadlock_timeout = 300; SELECT pg_reload_conf()",
    );
    let is_vacuumed = "SELECT count(*) FROM pg_stat_progress_vacuum WHERE relid = '{t}'::regclass";
    until_async(PATIENCE, async || admin(&rig, is_vacuumed) == "1").await;
    run(&mut rig, "ALTER TABLE t ADD c int").await;
}
