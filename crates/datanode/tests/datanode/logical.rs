//! Logical regions: each an engine table of its own, which on SQLite shares the file of its physical region.

use std::fs;

use metasrv_catalog::region::{RegionAction, RegionErrorKind};
use rusqlite::Connection;

use crate::rig::{Rig, assert_has};
use crate::sqlite::manifest;

on_both_engines!(neighbours_keep_their_own_rows_and_schemas, drift_is_found_and_mended_in_its_own_table);

/// The rig reads and writes `t`. Every table has the same keys, so that their engine names would clash if they could.
const TABLES: &str = "
    CREATE TABLE m (id int PRIMARY KEY, v text);
    CREATE TABLE t (id int PRIMARY KEY, v text) WITH (on_physical_table = 'm');
    CREATE TABLE u (id int PRIMARY KEY, v text) WITH (on_physical_table = 'm');
    INSERT INTO m VALUES (1, 'm'); INSERT INTO t VALUES (1, '7'); INSERT INTO u VALUES (1, 'u')";

async fn rows_of(rig: &mut Rig, table: &str) -> Vec<String> {
    rig.sql(&format!("ALTER TABLE t RENAME TO aside; ALTER TABLE {table} RENAME TO t")).await;
    let rows = rig.rows().await;
    rig.sql(&format!("ALTER TABLE t RENAME TO {table}; ALTER TABLE aside RENAME TO t")).await;
    rows
}

async fn neighbours_keep_their_own_rows_and_schemas(mut rig: Rig) {
    rig.sql(TABLES).await;
    // Two prepared changes at once, each with a new key to enforce.
    let (own, other) = (rig.plan("ALTER TABLE t ADD UNIQUE (v)"), rig.plan("ALTER TABLE u ADD UNIQUE (v)"));
    rig.prepare(&own).await.unwrap();
    rig.prepare(&other).await.unwrap();
    rig.apply(&other).await.unwrap();
    assert_has(rig.refused(&["2|7"]).await, "duplicate key");
    rig.apply(&own).await.unwrap();
    rig.put(&["2|8"]).await;

    rig.sql("ALTER TABLE t ALTER v TYPE int USING v::int + 1, ADD n serial; ALTER TABLE m DROP v; TRUNCATE m").await;
    rig.restart().await;
    assert_eq!(rig.rows().await, ["1|8|1", "2|9|2"]);
    assert_eq!(rows_of(&mut rig, "u").await, ["1|u"]);
    assert_eq!(rows_of(&mut rig, "m").await, [""; 0]);
    rig.sql("DROP TABLE u").await;
    assert_eq!(rig.rows().await.len(), 2);
    rig.sql("DROP TABLE t; DROP TABLE m").await;
}

async fn drift_is_found_and_mended_in_its_own_table(mut rig: Rig) {
    rig.sql(TABLES).await;
    rig.behind_its_back("CREATE INDEX stray ON {t} (v); ALTER TABLE {t} ADD extra int");
    let drifted: Vec<_> = rig.inspect().await.into_iter().filter(|report| !report.drift.is_empty()).collect();
    assert_eq!((drifted.len(), drifted[0].region, drifted[0].drift.len()), (1, rig.region(), 2), "{drifted:?}");
    rig.mend().await.unwrap();
    assert_eq!(rig.rows().await, ["1|7"]);

    rig.behind_its_back("DROP TABLE {t}");
    assert_has(&rig.drift().await[0], "missing");
    rig.mend().await.unwrap();
    rig.verify("the mend").await;
    assert_eq!(rows_of(&mut rig, "u").await, ["1|u"]);
}

fn logical_objects(file: &Connection) -> i64 {
    file.query_row("SELECT count(*) FROM sqlite_schema WHERE name GLOB 'logical_*'", [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn the_table_is_made_in_the_physical_file_and_a_drop_leaves_nothing() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE m (a int); CREATE TABLE t (a int UNIQUE) WITH (on_physical_table = m)").await;
    let file = Connection::open(rig.file()).unwrap();
    assert_eq!(logical_objects(&file), 2);
    let files = fs::read_dir(rig.folder().join("regions")).unwrap().map(|file| file.unwrap().path());
    assert_eq!(files.filter(|path| path.extension().unwrap() == "db").count(), 1);

    // The lock stops the drop between its tombstone and its table, where a crash could too.
    file.execute_batch("BEGIN IMMEDIATE").unwrap();
    let drop = rig.plan("DROP TABLE t");
    assert_eq!(rig.apply(&drop).await.unwrap_err().kind, RegionErrorKind::Busy);
    rig.stop().await;
    file.execute_batch("COMMIT").unwrap();
    rig.restart().await;
    assert_eq!(logical_objects(&file), 0);
}

#[tokio::test]
async fn a_create_that_stopped_after_the_manifest_is_finished_by_its_retry() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE m (a int); INSERT INTO m VALUES (1)").await;
    let create = rig.plan("CREATE TABLE t (a int) WITH (on_physical_table = m)");
    rig.commit(&create);
    let file = Connection::open(rig.file()).unwrap();
    file.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(rig.apply(&create).await.unwrap_err().kind, RegionErrorKind::Busy);
    file.execute_batch("COMMIT").unwrap();
    rig.restart().await;
    rig.apply(&create).await.unwrap();
    assert_eq!(logical_objects(&file), 1);
    let without_file = "SELECT count(*) FROM regions WHERE NOT has_file";
    assert_eq!(manifest(&rig).query_row(without_file, [], |row| row.get(0)), Ok(0));
}

#[tokio::test]
async fn a_lost_file_is_missed_by_each_region_and_the_physical_one_is_mended_first() {
    let mut rig = Rig::sqlite().await;
    rig.sql(TABLES).await;
    fs::remove_file(rig.file()).unwrap();
    assert_eq!(rig.drift().await.iter().filter(|line| line.contains("is missing")).count(), 3);
    assert_has(rig.mend().await.unwrap_err(), "on the physical table first");

    let reports = rig.inspect().await;
    for report in reports {
        let call = rig.call("repair", RegionAction::Mend(report.schema.unwrap().into()), &[report.region]);
        rig.send(&[call]).await.unwrap();
    }
    rig.verify("the mends").await;
    rig.put(&["2|x"]).await;
    assert_eq!(rig.rows().await, ["2|x"]);
}

#[tokio::test]
async fn a_create_needs_its_physical_region_on_the_node() {
    let mut rig = Rig::sqlite().await;
    let elsewhere = rig.plan("CREATE TABLE m (a int)");
    rig.commit(&elsewhere);
    let create = rig.plan("CREATE TABLE t (a int) WITH (on_physical_table = m)");
    assert_has(rig.apply(&create).await.unwrap_err(), "is not on this node");
    let mut calls = rig.calls(&create, RegionAction::Apply);
    calls[0].regions[0].host = None;
    assert_has(rig.send(&calls).await.unwrap_err(), "malformed call");
    assert_eq!(rig.inspect().await, []);
}
