//! Seeded damage to what a SQLite node stores. Each call is answered or refused, and none panics.

use metasrv_testing::Mutator;
use rusqlite::Connection;

use super::*;
use crate::sqlite::manifest;

/// A node turns the panic of a call into an error.
#[track_caller]
fn assert_no_panic(answers: impl std::fmt::Debug, input: &str) {
    let answers = format!("{answers:?}");
    assert!(!answers.contains("panicked"), "{answers:.500} for {input:.2000}");
}

/// Every text in a column, with its row id.
fn texts(file: &Connection, table: &str, column: &str) -> Vec<(i64, String)> {
    let mut select = file.prepare(&format!("SELECT _rowid_, {column} FROM {table}")).unwrap();
    select.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap().map(Result::unwrap).collect()
}

#[tokio::test]
async fn a_damaged_ledger_or_outbox_is_read_or_refused() {
    let mut rig = Rig::sqlite().await;
    rig.sql(&format!("{TABLE}; INSERT INTO t VALUES (1, 'copied')")).await;
    let mut actor = rig.attach_both().await;
    actor.write(&["+2|a", "+2|b", "-1", "truncate"]).await;
    rig.sql("CREATE INDEX ON t (a)").await;
    actor.version += 1;
    let file = Connection::open(rig.file()).unwrap();
    file.execute_batch(
        "PRAGMA synchronous = off;
         CREATE TEMP TABLE ledger AS SELECT * FROM _metasrv_ledger;
         CREATE TEMP TABLE chunks AS SELECT * FROM _metasrv_chunks",
    )
    .unwrap();
    let mut refused = 0;
    for mut mutator in Mutator::seeds(300) {
        file.execute_batch(
            "DELETE FROM _metasrv_ledger; INSERT INTO _metasrv_ledger SELECT * FROM ledger;
             DELETE FROM _metasrv_chunks; INSERT INTO _metasrv_chunks SELECT * FROM chunks",
        )
        .unwrap();
        let (table, column) = *mutator.pick(&[("_metasrv_ledger", "ledger"), ("_metasrv_chunks", "body")]);
        let (row, intact) = mutator.pick(&texts(&file, table, column)).clone();
        let damaged = mutator.json(intact.trim_end());
        file.execute(&format!("UPDATE {table} SET {column} = ? WHERE _rowid_ = ?"), (&damaged, row)).unwrap();

        let (copy, changes) = (actor.page(Duration::ZERO).await, Actor { offset: 1, ..actor.clone() });
        let changes = changes.page(Duration::ZERO).await;
        refused += usize::from(copy.is_err() || changes.is_err());
        let written = actor.send(&actor.batch(&["+3|c"])).await;
        let acknowledged = actor.regions.acknowledge(actor.route, CURSOR, actor.epoch, 2).await;
        assert_no_panic((copy.err(), changes.err(), written, acknowledged), &damaged);
    }
    assert!(refused > 30, "only {refused} were noticed");
}

#[tokio::test]
async fn a_damaged_manifest_is_read_or_refused() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (id numeric PRIMARY KEY, a text UNIQUE, CHECK (id > 0)); CREATE INDEX ON t (a DESC)").await;
    rig.put(&["1|7"]).await;
    let pending = rig.plan("ALTER TABLE t ALTER a TYPE int USING a::int + 1");
    rig.prepare(&pending).await.unwrap();
    rig.stop().await;
    let (engine, file) = (rig.storage.engine(), manifest(&rig));
    file.execute_batch("PRAGMA synchronous = off").unwrap();
    let (row, intact) = texts(&file, "entries", "entry").remove(0);
    let mut opened = 0;
    for mut mutator in Mutator::seeds(150) {
        let damaged = mutator.json(&intact);
        file.execute("UPDATE entries SET entry = ? WHERE _rowid_ = ?", (&damaged, row)).unwrap();
        match Datanode::open(NODE, &engine).await {
            Ok(node) => {
                opened += 1;
                assert_no_panic(node.inspect(CLUSTER, NODE, None).await.err(), &damaged);
                node.close().await;
            }
            Err(error) => {
                assert!(error.to_string().contains("unreadable manifest entry"), "{error} for {damaged:.2000}")
            }
        }
        // The node may have mended the entry from the copy in the region's file.
        file.execute_batch(&format!("DELETE FROM entries; UPDATE regions SET entry = {row}")).unwrap();
        file.execute("INSERT INTO entries VALUES (?, ?)", (row, &intact)).unwrap();
    }
    assert!(opened > 15, "only {opened} were read");
}
