//! Calls that come twice, late, from an old leader, or to the wrong node.

use metasrv_catalog::region::RegionErrorKind::{Failed, StaleFence, StaleTerm, Unavailable, WrongNode};
use metasrv_catalog::region::{Fence, RegionAction, RegionCall, RegionKey, RegionSchema};
use metasrv_datanode::Datanode;
use metasrv_types::{ColumnId, NodeId, RegionId};

use crate::rig::{CLUSTER, NODE, Rig, assert_has};

on_both_engines!(
    duplicates_take_effect_once,
    a_repeated_truncate_spares_later_rows,
    a_late_create_cannot_follow_its_rollback,
    a_late_prepare_cannot_follow_its_undo,
    the_floor_replaces_the_tombstones_below_it,
    an_old_leader_changes_nothing,
    a_call_for_another_node_is_refused,
    a_malformed_call_fails_alone,
    storage_serves_one_process_and_one_cluster,
    a_drop_leaves_nothing,
);

async fn duplicates_take_effect_once(mut rig: Rig) {
    for sql in ["CREATE TABLE t (a int)", "INSERT INTO t VALUES (1)", "ALTER TABLE t ALTER a TYPE int USING a + 1"] {
        let planned = rig.plan(sql);
        for phase in [RegionAction::Prepare, RegionAction::Apply, RegionAction::Apply] {
            let call = rig.calls(&planned, phase).remove(0);
            rig.send(&[call.clone(), call.clone()]).await.unwrap();
            rig.restart().await;
            rig.send(&[call]).await.unwrap();
        }
        rig.commit(&planned);
    }
    assert_eq!(rig.rows().await, ["2"]);
}

async fn a_repeated_truncate_spares_later_rows(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    let truncate = rig.plan("TRUNCATE t");
    rig.apply(&truncate).await.unwrap();
    rig.put(&["2"]).await;
    rig.apply(&truncate).await.unwrap();
    assert_eq!(rig.rows().await, ["2"]);
}

async fn a_late_create_cannot_follow_its_rollback(mut rig: Rig) {
    for rollback in [RegionAction::Drop, RegionAction::Undo] {
        let planned = rig.plan("CREATE TABLE t (a int)");
        let late = rig.calls(&planned, RegionAction::Apply);
        let rollback = rig.call(&planned.id, rollback, &planned.regions());
        rig.send(&[rollback]).await.unwrap();
        rig.restart().await;
        assert_eq!(rig.send(&late).await.unwrap_err().kind, StaleFence);
        assert_eq!(rig.inspect().await, []);
    }
}

async fn a_late_prepare_cannot_follow_its_undo(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)").await;
    let planned = rig.plan("ALTER TABLE t ALTER a SET NOT NULL");
    let late = rig.calls(&planned, RegionAction::Prepare);
    rig.undo(&planned).await;
    assert_eq!(rig.send(&late).await.unwrap_err().kind, StaleFence);
    rig.put(&["~"]).await;
}

async fn the_floor_replaces_the_tombstones_below_it(mut rig: Rig) {
    let planned = rig.plan("CREATE TABLE t (a int)");
    let late = rig.calls(&planned, RegionAction::Apply);
    let rollback = rig.call(&planned.id, RegionAction::Drop, &planned.regions());
    rig.send(&[rollback]).await.unwrap();
    rig.leader.floor = rig.leader.fence;
    rig.sql("CREATE TABLE u (a int)").await;
    rig.restart().await;
    assert_eq!(rig.send(&late).await.unwrap_err().kind, StaleFence);
    let entries = match rig.is_sqlite() {
        true => crate::sqlite::count_in_manifest(&rig, "regions").to_string(),
        false => rig.behind_its_back("SELECT count(*) FROM metasrv_1.regions"),
    };
    assert_eq!(entries, "1");
}

async fn an_old_leader_changes_nothing(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int)").await;
    let planned = rig.plan("DROP TABLE t");
    let late = rig.calls(&planned, RegionAction::Apply);
    rig.leader.fence = Fence { term: 2, sequence: 0 };
    rig.sql("CREATE TABLE u (a int)").await;
    rig.restart().await;
    assert_eq!(rig.send(&late).await.unwrap_err().kind, StaleTerm);
    rig.verify("a stale drop").await;
}

async fn a_call_for_another_node_is_refused(mut rig: Rig) {
    let planned = rig.plan("CREATE TABLE t (a int)");
    let call = rig.calls(&planned, RegionAction::Apply).remove(0);
    let call = RegionCall { fence: Fence { term: 9, sequence: 1 }, ..call };
    for call in [RegionCall { node: NodeId(2), ..call.clone() }, RegionCall { cluster_id: "other".into(), ..call }] {
        assert_eq!(rig.send(&[call]).await.unwrap_err().kind, WrongNode);
    }
    rig.sql("CREATE TABLE u (a int)").await;
}

async fn a_malformed_call_fails_alone(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int)").await;
    let key = RegionKey { name: "k".into(), columns: vec![ColumnId(99)], ..Default::default() };
    let schema = RegionSchema { unique_keys: vec![key], ..rig.table().region_schema() };
    let planned = rig.plan("CREATE TABLE u (a int)");
    let mut calls = rig.calls(&planned, RegionAction::Apply);
    calls.push(rig.call("bad", RegionAction::Create(schema.into()), &[RegionId(999)]));
    let error = rig.send(&calls).await.unwrap_err();
    assert_eq!((error.kind, error.message.as_str()), (Failed, "malformed call: there is no column with id 99"));
    rig.commit(&planned);
    rig.verify("a malformed call").await;
}

async fn storage_serves_one_process_and_one_cluster(mut rig: Rig) {
    let engine = rig.storage.engine();
    assert_has(Datanode::open(NODE, &engine).await.err().unwrap(), "another datanode");
    rig.stop().await;
    let node = Datanode::open(NODE, &engine).await.unwrap();
    assert_has(node.join("other").await.unwrap_err(), "belongs to cluster test");
}

async fn a_drop_leaves_nothing(mut rig: Rig) {
    rig.sql("CREATE TYPE e AS ENUM ('x'); CREATE TABLE t (a e); INSERT INTO t VALUES ('x')").await;
    let planned = rig.plan("ALTER TABLE t ADD UNIQUE (a)");
    rig.prepare(&planned).await.unwrap();
    rig.sql("DROP TABLE t").await;
    if rig.is_sqlite() {
        assert_eq!(std::fs::read_dir(rig.folder().join("regions")).unwrap().count(), 0);
    } else {
        let types = "SELECT typname FROM pg_type WHERE typnamespace = 'metasrv_1'::regnamespace AND typelem = 0";
        assert_eq!(
            rig.behind_its_back(&format!("{types} ORDER BY 1")),
            "chunks\ndisplaced\nmarks\nnode\nprogress\nregions"
        );
    }
}

#[tokio::test]
async fn a_node_takes_no_calls_of_a_cluster_until_it_has_joined() {
    let folder = tempfile::tempdir().unwrap();
    let node = Datanode::open(NODE, &format!("sqlite:{}", folder.path().display())).await.unwrap();
    assert_eq!(node.inspect(CLUSTER, NODE, None).await.unwrap_err().kind, Unavailable);
    node.join(CLUSTER).await.unwrap();
    assert_eq!(node.inspect(CLUSTER, NODE, None).await, Ok(Vec::new()));
}
