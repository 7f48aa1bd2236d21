//! How the SQLite engine stages a change: in chunks, among writes, across crashes, and without needless copies.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use metasrv_catalog::region::{RegionAction, RegionErrorKind};

use crate::crash::{commits, copy, growing, recover, region_log};
use crate::rig::{CLUSTER, NODE, Rig, assert_has};

const ROOT_PAGES: &str = "SELECT group_concat(rootpage) FROM sqlite_schema WHERE name IN ('data', 'unique_1')";
const INTEGRITY: &str = "SELECT * FROM pragma_integrity_check";

async fn with_rows(count: i64) -> Rig {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int)").await;
    rig.put(&(0..count).map(|id| format!("{id}|{id}")).collect::<Vec<_>>()).await;
    rig
}

#[tokio::test]
async fn only_a_change_of_values_copies_the_table() {
    let mut rig = with_rows(2).await;
    let before = rig.behind_its_back(ROOT_PAGES);
    for (sql, visited, rows) in [
        ("ALTER TABLE t ADD b float8 NOT NULL DEFAULT -0.1, ADD c text", 0, ["0|0|-0.1|~", "1|1|-0.1|~"]),
        ("ALTER TABLE t ALTER a TYPE bigint, DROP c", 0, ["0|0|-0.1", "1|1|-0.1"]),
        ("ALTER TABLE t ADD CHECK (a >= 0)", 2, ["0|0|-0.1", "1|1|-0.1"]),
        ("ALTER TABLE t ALTER a SET NOT NULL", 2, ["0|0|-0.1", "1|1|-0.1"]),
        ("CREATE UNIQUE INDEX ON t (a DESC)", 2, ["0|0|-0.1", "1|1|-0.1"]),
        ("CREATE INDEX ON t (b, a)", 2, ["0|0|-0.1", "1|1|-0.1"]),
        ("ALTER TABLE t DROP a, ADD a int DEFAULT 7", 0, ["0|-0.1|7", "1|-0.1|7"]),
    ] {
        let planned = rig.plan(sql);
        assert_eq!(rig.prepare(&planned).await, Ok(visited), "{sql}");
        rig.apply(&planned).await.unwrap();
        rig.verify(sql).await;
        assert_eq!(rig.rows().await, rows, "{sql}");
        assert_eq!(
            (rig.behind_its_back(ROOT_PAGES), rig.behind_its_back(INTEGRITY)),
            (before.clone(), "ok".to_owned())
        );
    }
    rig.sql("ALTER TABLE t ALTER a TYPE text").await;
    assert_ne!(rig.behind_its_back(ROOT_PAGES), before);
    assert_eq!(rig.behind_its_back("SELECT group_concat(name) FROM pragma_table_info('data')"), "id,b,a");
}

#[tokio::test]
async fn an_apply_takes_over_what_was_staged() {
    for (sql, name) in [("CREATE INDEX ON t (a)", "index_2"), ("ALTER TABLE t ALTER a TYPE text", "unique_1")] {
        let mut rig = with_rows(3).await;
        let planned = rig.plan(sql);
        rig.prepare(&planned).await.unwrap();
        let root_page = |name: &str| format!("SELECT rootpage FROM sqlite_schema WHERE name = '{name}'");
        let staged = rig.behind_its_back(&root_page(&format!("_metasrv_staged_0_{name}")));
        rig.apply(&planned).await.unwrap();
        assert_eq!(rig.behind_its_back(&root_page(name)), staged, "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writes_go_on_while_rows_are_staged_and_none_is_lost() {
    for (sql, suffix) in
        [("ALTER TABLE t ALTER a TYPE numeric(9,1), ADD UNIQUE (a)", ".0"), ("CREATE INDEX ON t (a)", "")]
    {
        let mut rig = with_rows(20_000).await;
        let planned = rig.plan(sql);
        let mut calls = rig.calls(&planned, RegionAction::Prepare);
        calls[0].in_slices = true;
        let is_staged = AtomicBool::new(false);
        let staging = async {
            while rig.node.execute(calls[0].clone()).await.unwrap()[0].result.clone().unwrap().rows_left.is_some() {}
            is_staged.store(true, Ordering::Relaxed);
        };
        let writing = async {
            let mut expected: BTreeMap<_, _> = (0..20_000).map(|id| (id, id)).collect();
            let (mut random, mut writes) = (Rng::with_seed(1), 0);
            while !is_staged.load(Ordering::Relaxed) {
                let (id, value) = (random.i64(0..25_000), 100_000 + writes);
                rig.put(&[format!("{id}|{value}")]).await;
                expected.insert(id, value);
                writes += 1;
            }
            (expected, writes)
        };
        let ((), (expected, writes)) = tokio::join!(staging, writing);
        assert!(writes > 2, "only {writes} writes passed while {sql} was staged");
        rig.apply(&planned).await.unwrap();
        let mut expected: Vec<_> = expected.iter().map(|(id, value)| format!("{id}|{value}{suffix}")).collect();
        expected.sort();
        assert!(rig.rows().await == expected, "{sql}");
        assert_eq!(rig.behind_its_back(INTEGRITY), "ok");
    }
}

#[tokio::test]
async fn staging_goes_on_from_wherever_a_crash_stops_it() {
    let mut rig = with_rows(3000).await;
    let (planned, before) = (rig.plan("ALTER TABLE t ALTER a TYPE text USING a + 1, ADD UNIQUE (a)"), copy(&rig));
    // A reader that keeps asking for the region keeps the chunks short.
    let calls = rig.calls(&planned, RegionAction::Prepare);
    let reading = async {
        loop {
            rig.node.inspect(CLUSTER, NODE, Some(&planned.regions())).await.unwrap();
        }
    };
    tokio::select! { staged = rig.send(&calls) => assert_eq!(staged, Ok(3000)), () = reading => {} }
    let (after, log) = (copy(&rig), region_log(&rig));
    assert!(commits(&after[&log]) > commits(&before[&log]) + 2, "the rows were staged in one chunk");
    let mut expected: Vec<_> = (1..2999).map(|id| format!("{id}|{}", id + 1)).collect();
    expected.extend(["0|5001", "2999|5002", "4000|1"].map(str::to_owned));
    expected.sort();
    let disks = growing(&before, &after, &log);
    for (number, disk) in disks.iter().step_by(disks.len() / 7).enumerate() {
        let mut rig = recover(disk, &rig.leader).await;
        rig.put(&["0|5000", "2999|5001", "4000|0"]).await;
        if number % 2 == 0 {
            rig.prepare(&planned).await.unwrap();
        }
        rig.apply(&planned).await.unwrap();
        rig.verify("a crash").await;
        assert!(rig.rows().await == expected, "crash {number}");
        assert_eq!(rig.behind_its_back(INTEGRITY), "ok");
    }
}

#[tokio::test]
async fn a_bad_row_in_a_late_chunk_refuses_the_change() {
    let mut rig = with_rows(5000).await;
    rig.put(&["5000|0"]).await;
    let (planned, objects) = (rig.plan("ALTER TABLE t ADD UNIQUE (a)"), "SELECT count(*) FROM sqlite_schema");
    let before = rig.behind_its_back(objects);
    for _attempt in 0..2 {
        assert_eq!(rig.prepare(&planned).await.unwrap_err().kind, RegionErrorKind::BadData);
    }
    rig.undo(&planned).await;
    rig.verify("undo").await;
    assert_eq!(rig.behind_its_back(objects), before);
}

#[tokio::test]
async fn a_change_that_was_prepared_in_format_1_checks_writes_and_applies() {
    let mut rig = with_rows(2).await;
    let planned = rig.plan("ALTER TABLE t ADD UNIQUE (a)");
    rig.prepare(&planned).await.unwrap();
    rig.stop().await;
    rig.behind_its_back(
        "DROP TABLE _metasrv_staged; DROP TABLE _metasrv_staged_0; DROP TABLE IF EXISTS _metasrv_staged_queue;
         PRAGMA user_version = 1;
         CREATE TABLE _metasrv_pending_keys (row_id, key, value, PRIMARY KEY (row_id, key), UNIQUE (key, value))",
    );
    rig.restart().await;
    assert_eq!(rig.drift().await, [""; 0]);
    assert_has(rig.refused(&["2|1"]).await, "duplicate key");
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.behind_its_back("SELECT count(*) FROM sqlite_schema WHERE name GLOB '*pending*'"), "0");
    assert_eq!(rig.behind_its_back("SELECT * FROM pragma_user_version"), "2");
}

#[tokio::test]
async fn any_name_can_be_added_renamed_and_dropped() {
    let mut rig = with_rows(1).await;
    for name in ["oid", "rowid", "_rowid_", "\"OID\"", "\"_ROWID_\"", "\"A\"", "_metasrv_dropped_2", "_metasrv_filler"]
    {
        rig.sql(&format!("ALTER TABLE t ADD {name} int DEFAULT 5 UNIQUE")).await;
        rig.sql(&format!("ALTER TABLE t RENAME {name} TO aside; ALTER TABLE t RENAME a TO {name}")).await;
        rig.put(&["0|0|6"]).await;
        rig.sql(&format!("ALTER TABLE t DROP aside; ALTER TABLE t RENAME {name} TO a")).await;
        assert_eq!(rig.rows().await, ["0|0"], "{name}");
    }
}

#[tokio::test]
async fn dropped_columns_never_pass_the_limit_of_sqlite() {
    let mut rig = Rig::sqlite().await;
    let columns = |numbers: std::ops::Range<usize>, form: &str| {
        numbers.map(|number| form.replace('#', &number.to_string())).collect::<Vec<_>>().join(", ")
    };
    // Each unique numeric takes two of SQLite's 2,000 columns.
    rig.sql(&format!("CREATE TABLE t (a int, {})", columns(0..700, "c# numeric UNIQUE"))).await;
    rig.put(&[format!("1{}", "|~".repeat(700))]).await;
    rig.sql(&format!("ALTER TABLE t {}", columns(0..700, "DROP c#"))).await;
    rig.sql(&format!("ALTER TABLE t {}", columns(700..1400, "ADD c# int"))).await;
    assert_eq!(rig.rows().await, [format!("1{}", "|~".repeat(700))]);
}

#[tokio::test]
async fn a_stray_index_on_a_dropped_column_leaves_the_file_readable() {
    let mut rig = with_rows(1).await;
    rig.behind_its_back("CREATE INDEX stray ON data (a); CREATE VIEW v AS SELECT a FROM data");
    rig.sql("ALTER TABLE t DROP a").await;
    rig.restart().await;
    assert_eq!(rig.rows().await, ["0"]);
}

#[tokio::test]
async fn text_that_is_not_utf8_is_an_error() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a text); INSERT INTO t VALUES ('x')").await;
    rig.behind_its_back("UPDATE data SET a = CAST(x'ff' AS TEXT)");
    assert_has(rig.pages().await.unwrap_err().message(), "column \"a\" holds text that is not UTF-8");
}
