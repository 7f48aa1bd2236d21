//! What is particular to the SQLite engine.

use std::fs;

use futures::StreamExt;
use metasrv_catalog::region::{RegionAction, RegionErrorKind};
use metasrv_datanode::Datanode;
use metasrv_proto::v1;
use metasrv_types::NodeId;
use rusqlite::Connection;

use crate::crash::commits;
use crate::rig::{NODE, Rig, assert_has};

pub fn manifest(rig: &Rig) -> Connection {
    Connection::open(rig.folder().join("manifest.db")).unwrap()
}

pub fn count_in_manifest(rig: &Rig, table: &str) -> i64 {
    manifest(rig).query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

#[tokio::test]
async fn a_thousand_empty_regions_cost_one_commit_and_no_file() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE first (a int)").await;
    // The rig leaves the floor where it is: storing it would be one more commit, at a time of the node's choosing.
    let log = rig.folder().join("manifest.db-wal");
    for (sql, regions) in [
        ("CREATE TABLE t (a int) PARTITION BY HASH (a) PARTITIONS 1024", 1024),
        ("ALTER TABLE t ADD b int NOT NULL DEFAULT 1", 1024),
        ("DROP TABLE t", 1024),
    ] {
        let (planned, before) = (rig.plan(sql), commits(&fs::read(&log).unwrap()));
        assert_eq!(planned.regions().len(), regions);
        rig.apply(&planned).await.unwrap();
        assert_eq!(commits(&fs::read(&log).unwrap()), before + 1, "{sql}");
        assert_eq!(count_in_manifest(&rig, "entries"), 2);
        assert_eq!(fs::read_dir(rig.folder().join("regions")).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn only_some_files_stay_open() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a int) PARTITION BY HASH (a) PARTITIONS 40").await;
    for route in &rig.table().routes {
        let request = v1::PutRowsRequest { region_id: route.region.0, ..rig.put_request(&["1"]) };
        assert_eq!(rig.client.put_rows(request).await.unwrap().into_inner().refusal, None);
    }
    let files = fs::read_dir(rig.folder().join("regions")).unwrap().map(|file| file.unwrap().path());
    assert_eq!(files.filter(|path| path.extension().unwrap() == "db-wal").count(), 32);
    assert_eq!(rig.rows().await, ["1"]);
}

#[tokio::test]
async fn a_locked_file_holds_up_no_other_region() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1); CREATE TABLE u (a int); INSERT INTO u VALUES (1)").await;
    let holder = Connection::open(rig.file()).unwrap();
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    let (blocked, free) = (rig.plan("ALTER TABLE t ADD b int"), rig.plan("ALTER TABLE u ADD b int"));
    let calls = [rig.calls(&blocked, RegionAction::Apply), rig.calls(&free, RegionAction::Apply)].concat();
    let request = v1::ExecuteCallsRequest { calls: calls.iter().map(Into::into).collect() };
    let responses: Vec<_> = rig.client.execute(request).await.unwrap().into_inner().collect().await;
    for result in responses.into_iter().flat_map(|response| response.unwrap().results) {
        let expected = (result.call == 0).then_some(RegionErrorKind::Busy);
        assert_eq!(result.into_outcomes().unwrap().remove(0).result.err().map(|error| error.kind), expected);
    }
    assert_eq!(rig.rows().await, ["1"]);
    drop(holder);
    rig.apply(&blocked).await.unwrap();
}

#[tokio::test]
async fn a_deleted_file_is_noticed_even_while_open() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    fs::remove_file(rig.file()).unwrap();
    assert_has(rig.try_put(&["2"]).await.unwrap_err().message(), "is missing");
    assert_has(&rig.drift().await[0], "is missing");
    rig.mend().await.unwrap();
    rig.put(&["2"]).await;
    assert_eq!(rig.rows().await, ["2"]);
}

#[tokio::test]
async fn a_damaged_file_is_kept_until_its_table_is_dropped() {
    let mut rig = Rig::sqlite().await;
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    rig.stop().await;
    let (file, garbage) = (rig.file(), "not a database ".repeat(100));
    fs::write(&file, &garbage).unwrap();
    rig.restart().await;
    assert_has(&rig.drift().await[0], "is unusable");
    assert_has(rig.mend().await.unwrap_err(), "move it away");
    assert_eq!(fs::read_to_string(&file).unwrap(), garbage);
    rig.sql("DROP TABLE t").await;
    assert!(!file.exists());
}

#[tokio::test]
async fn the_folder_of_another_node_or_a_later_release_is_refused() {
    let mut rig = Rig::sqlite().await;
    rig.stop().await;
    let engine = rig.storage.engine();
    assert_has(Datanode::open(NodeId(2), &engine).await.err().unwrap(), "the data of node 1, not node 2");
    manifest(&rig).execute_batch("PRAGMA user_version = 3").unwrap();
    assert_has(Datanode::open(NODE, &engine).await.err().unwrap(), "Upgrade metasrv");
}
