//! State tables among everything else that happens to a region.

use std::collections::BTreeSet;

use RegionsErrorKind::*;
use tonic::Code;

use super::*;
use crate::rig::assert_has;
use crate::steps::{Direct, alter, insert};

const OTHER_CURSOR: StateTableId = StateTableId(903);

impl Rig {
    fn stored_chunks(&self) -> String {
        let table = if self.is_sqlite() { "_metasrv_chunks" } else { "metasrv_1.chunks" };
        self.behind_its_back(&format!("SELECT count(*) FROM {table}"))
    }
}

on_both_engines!(
    every_change_of_a_region_reaches_its_outbox,
    a_copy_and_the_changes_after_it_give_each_row_once,
    values_and_keys_of_any_type_pass_unchanged,
    a_batch_meets_the_constraints_of_a_plain_table,
    a_table_without_a_key_only_appends,
    a_seal_holds_until_a_later_start,
    late_calls_are_fenced_out,
    the_slowest_sink_holds_up_rows_but_no_barrier_or_detach,
    a_fed_table_refuses_a_clients_rows,
    dropping_a_region_drops_its_state,
    a_staged_change_follows_a_streams_deletes_and_truncates,
    rows_that_a_change_inserts_follow_its_barrier,
);

async fn every_change_of_a_region_reaches_its_outbox(mut rig: Rig) {
    rig.sql(TABLE).await;
    rig.put(&["1|a"]).await;
    let (regions, _folder) = rig.through_peer(NODE).await;
    let mut actor = Actor { regions, ..rig.attach_both().await };
    rig.put(&["1|a", "1|b", "2|c"]).await;
    rig.refused(&["3|d", "x|e"]).await;
    rig.sql("INSERT INTO t VALUES (2, 'skipped'), (4, 'f') ON CONFLICT DO NOTHING").await;
    let truncate = rig.plan("TRUNCATE t");
    rig.apply(&truncate).await.unwrap();
    let alter = rig.plan("ALTER TABLE t ADD b int");
    rig.apply(&alter).await.unwrap();
    rig.apply(&alter).await.unwrap();
    rig.put(&["5|g|6"]).await;
    rig.sql("ALTER TABLE t DROP a").await;
    rig.mend().await.unwrap();

    let truncated = format!("truncate by {}", truncate.id);
    let before = ["copy 1|a", "1|a>1|b", "+2|c", "+4|f", &truncated, "barrier to 2 columns", "barrier to 3 columns"];
    assert_eq!(actor.read().await, [&before[..], &["+5|g|6", "barrier to 2 columns"]].concat());
    for (offset, columns, records) in [(0, 2, 1), (1, 2, 5), (6, 2, 1), (7, 3, 2), (9, 2, 0)] {
        actor.offset = offset;
        actor.acknowledge().await;
        let page = actor.page(Duration::ZERO).await.unwrap();
        assert_eq!((page.schema.columns.len(), page.records.len()), (columns, records));
    }
    assert_eq!(rig.stored_chunks(), "0");
}

async fn a_copy_and_the_changes_after_it_give_each_row_once(mut rig: Rig) {
    rig.sql(TABLE).await;
    rig.attach(INPUT, StateTableKind::Feed).await;
    let mut writer = rig.actor();
    writer.open_input().await.unwrap();
    writer.write(&["truncate"]).await;
    writer.write(&(0..1500).map(|id| format!("+{id}|old")).collect::<Vec<_>>()).await;
    let writing = async {
        for id in 0..20 {
            writer.write(&[format!("+{id}|new"), format!("-{}", 1499 - id), format!("+{}|new", 2000 + id)]).await;
        }
    };
    tokio::join!(writing, rig.attach(CURSOR, StateTableKind::Cursor));
    rig.attach(CURSOR, StateTableKind::Cursor).await;

    let mut reader = rig.actor();
    let state = reader.open_cursor().await.unwrap();
    assert_eq!((state.copied_rows, state.truncated), (1500, vec![(INPUT, Position { lsn: Lsn(1), change: 0 })]));
    let mut lines = reader.read().await;
    lines.truncate(1200);
    Actor { offset: 1200, ..reader }.acknowledge().await;
    rig.restart().await;
    let mut reader = Actor { offset: 1200, ..rig.actor() };
    reader.open_cursor().await.unwrap();
    lines.extend(reader.read().await);

    let mut rows = BTreeSet::new();
    for line in lines {
        let fits = match (line.strip_prefix("copy ").or(line.strip_prefix('+')), line.split_once('>')) {
            (Some(row), _) => rows.insert(row.to_owned()),
            (_, Some((old, new))) => rows.remove(old) && rows.insert(new.to_owned()),
            _ => rows.remove(&line[1..]),
        };
        assert!(fits, "{line}");
    }
    assert_eq!(Vec::from_iter(rows), rig.rows().await);
}

async fn values_and_keys_of_any_type_pass_unchanged(mut rig: Rig) {
    rig.sql(
        "CREATE TYPE mood AS ENUM ('sad', 'glad');
         CREATE TABLE t (n numeric, \"a \"\"Key\" text COLLATE \"C\", m mood, b bool, c char(3), i inet, l int[], j jsonb,
                         y bytea, z timestamptz, f float8, s bit(2), PRIMARY KEY (m, n, \"a \"\"Key\"))",
    )
    .await;
    let mut actor = rig.attach_both().await;
    let row = r#"1.50|it's \|glad|t|x  |10.0.0.1|{1,NULL}|{"k": [1]}|\x00ff|2024-01-02 03:04:05+00|NaN|10"#;
    let (write, nulls) = (format!("+{row}"), format!("2||sad{}", "|~".repeat(9)));
    actor.write(&[write.clone(), format!("+{nulls}")]).await;
    assert_eq!(rig.rows().await, [row, &nulls]);
    actor.write(&[&write, "mark", &write, "sweep", r"-glad|1.5|it's \"]).await;
    assert_eq!(actor.read().await, [write, format!("+{nulls}"), format!("-{nulls}"), format!("-{row}")]);
    assert!(rig.rows().await.is_empty());
}

async fn a_batch_meets_the_constraints_of_a_plain_table(mut rig: Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a text UNIQUE)").await;
    let mut actor = rig.attach_both().await;
    actor.write(&["+1|a", "+2|b"]).await;
    actor.write(&["+1|spare", "+2|a", "+1|b"]).await;
    actor.read().await;
    let error = actor.send(&actor.batch(&["-1", "+3|a"])).await.unwrap_err();
    assert_eq!(error.kind, BadData);
    assert_has(error, "t_a_key");

    let planned = rig.plan("ALTER TABLE t ALTER a SET NOT NULL");
    rig.prepare(&planned).await.unwrap();
    assert_eq!(kind(actor.send(&actor.batch(&["+3|~"])).await), BadData);
    actor.write(&["+3|c"]).await;
    rig.apply(&planned).await.unwrap();
    assert_eq!(actor.read().await, ["+3|c", "barrier to 2 columns"]);
    assert_eq!(rig.rows().await, ["1|b", "2|a", "3|c"]);
}

async fn a_table_without_a_key_only_appends(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int)").await;
    let mut actor = rig.attach_both().await;
    actor.write(&["+1", "+1"]).await;
    rig.put(&["1"]).await;
    assert_has(actor.send(&actor.batch(&["-1"])).await.unwrap_err(), "no primary key");
    assert_eq!(actor.read().await, ["+1"; 3]);
    assert_eq!(rig.rows().await, ["1"; 3]);
}

async fn a_seal_holds_until_a_later_start(mut rig: Rig) {
    rig.sql(TABLE).await;
    let mut old = rig.attach_both().await;
    old.write(&["+1|a"]).await;
    let seal = rig.stream_call(StreamAction::Seal { state: INPUT, regions: vec![rig.region()] });
    let state = InputState {
        region: rig.region(),
        position: old.position,
        progress: "at 0/1+0".into(),
        ..InputState::default()
    };
    assert_eq!(rig.node.stream_state(seal.clone()).await.unwrap(), [state]);
    rig.restart().await;

    let old = Actor { regions: rig.actor().regions, ..old };
    assert_eq!(kind(old.send(&old.batch(&["+2|b"])).await), Superseded);
    assert_eq!(kind(Actor { epoch: Epoch { attempt: 9, ..old.epoch }, ..old }.open_input().await), Superseded);
    let mut new = rig.actor().opened().await;
    rig.node.stream_state(seal).await.unwrap();
    new.write(&["+3|c"]).await;
    assert_eq!(rig.rows().await, ["1|a", "3|c"]);
}

async fn late_calls_are_fenced_out(mut rig: Rig) {
    rig.sql(TABLE).await;
    let attach = StreamAction::Attach { state: CURSOR, kind: StateTableKind::Cursor, regions: vec![rig.region()] };
    let (late, job) = (rig.stream_call(attach.clone()), JobId(900));
    rig.detach(CURSOR).await;
    let call = rig.stream_call(attach);
    drop(rig.node.fence_job(&call, job).await.unwrap());
    rig.restart().await;
    assert_eq!(rig.node.stream_state(late.clone()).await.unwrap_err().kind, RegionErrorKind::StaleFence);
    assert_eq!(rig.node.fence_job(&late, job).await.err().unwrap().kind, RegionErrorKind::StaleFence);
    assert_eq!(kind(rig.actor().open_cursor().await), Gone);
    rig.verify("fencing a job").await;

    let stray = StreamCall { node: NodeId(7), ..call.clone() };
    assert_eq!(rig.node.stream_state(stray).await.unwrap_err().kind, RegionErrorKind::WrongNode);
    rig.node.admit_stream(&StreamCall { fence: Fence { term: 2, sequence: 1 }, ..call.clone() }).await.unwrap();
    assert_eq!(rig.node.stream_state(call).await.unwrap_err().kind, RegionErrorKind::StaleTerm);
}

async fn the_slowest_sink_holds_up_rows_but_no_barrier_or_detach(mut rig: Rig) {
    rig.sql(TABLE).await;
    rig.node.limit_outbox(100);
    let mut actor = rig.attach_both().await;
    rig.attach(OTHER_CURSOR, StateTableKind::Cursor).await;
    actor.write(&[format!("+1|{}", "x".repeat(100))]).await;
    actor.read().await;
    actor.acknowledge().await;

    let status = rig.try_put(&["2|b"]).await.unwrap_err();
    assert_eq!(status.code(), Code::Aborted);
    assert_has(status.message(), "outbox is full");
    let insert = rig.plan("INSERT INTO t VALUES (2, 'b')");
    assert_has(rig.prepare(&insert).await.unwrap_err(), "outbox is full");
    rig.sql("ALTER TABLE t DROP a").await;
    assert_eq!(actor.read().await, ["barrier to 1 columns"]);
    actor.acknowledge().await;

    rig.detach(OTHER_CURSOR).await;
    assert_eq!(rig.stored_chunks(), "0");
    rig.put(&["2"]).await;
    rig.detach(CURSOR).await;
    rig.put(&["3"]).await;
    assert_eq!(rig.stored_chunks(), "0");
    assert_eq!(kind(actor.page(Duration::ZERO).await), Gone);
}

async fn a_fed_table_refuses_a_clients_rows(mut rig: Rig) {
    rig.sql(TABLE).await;
    rig.attach(INPUT, StateTableKind::Feed).await;
    assert_has(rig.refused(&["1|a"]).await, "fed by a source");
    rig.detach(INPUT).await;
    rig.put(&["1|a"]).await;
    rig.verify("detaching").await;
}

async fn dropping_a_region_drops_its_state(mut rig: Rig) {
    rig.sql(TABLE).await;
    let (mut actor, region) = (rig.attach_both().await, rig.region());
    actor.write(&["+1|a", "mark"]).await;
    rig.sql("DROP TABLE t").await;
    assert_eq!(kind(actor.page(Duration::ZERO).await), Gone);
    let detach = rig.stream_call(StreamAction::Detach { state: CURSOR, regions: vec![region] });
    rig.node.stream_state(detach).await.unwrap();
    let seal = rig.stream_call(StreamAction::Seal { state: INPUT, regions: vec![region] });
    assert_eq!(rig.node.stream_state(seal).await.unwrap_err().kind, RegionErrorKind::Failed);
    rig.verify("dropping").await;
    if !rig.is_sqlite() {
        let left = "SELECT (SELECT count(*) FROM metasrv_1.chunks) + (SELECT count(*) FROM metasrv_1.marks)
                         + (SELECT count(ledger) FROM metasrv_1.regions)";
        assert_eq!(rig.behind_its_back(left), "0");
    }
}

#[tokio::test]
async fn a_node_that_is_away_or_replaced_is_worth_a_retry() {
    let mut rig = Rig::sqlite().await;
    rig.sql(TABLE).await;
    let actor = rig.attach_both().await;
    let (regions, _folder) = rig.through_peer(NodeId(3)).await;
    for (node, cause) in [(3, "not node 3"), (4, "node 4 is not registered")] {
        let route = Route { node: NodeId(node), ..actor.route };
        let error = regions.open_input(route, INPUT, actor.epoch).await.unwrap_err();
        assert_eq!(error.kind, Retry);
        assert_has(error, cause);
    }
    let (regions, _folder) = rig.through_peer(NODE).await;
    let remote = Actor { regions, ..actor.clone() }.opened().await;
    rig.stop().await;
    assert_eq!((kind(remote.open_input().await), kind(actor.open_input().await)), (Retry, Retry));
}

async fn a_staged_change_follows_a_streams_deletes_and_truncates(mut rig: Rig) {
    rig.sql(TABLE).await;
    let mut actor = rig.attach_both().await;
    actor.write(&["+1|1", "+2|2"]).await;
    let planned = rig.plan("ALTER TABLE t ALTER a TYPE int USING a::int, ADD UNIQUE (a)");
    rig.prepare(&planned).await.unwrap();
    for writes in [&["-1"][..], &["+3|01"], &["truncate", "+4|1", "+5|2", "+6|3"], &["4>7|1", "-6"]] {
        actor.write(writes).await;
    }
    assert_eq!(kind(actor.send(&actor.batch(&["+8|02"])).await), BadData);
    rig.apply(&planned).await.unwrap();
    assert_eq!(rig.rows().await, ["5|2", "7|1"]);
}

async fn rows_that_a_change_inserts_follow_its_barrier(mut rig: Rig) {
    rig.sql(TABLE).await;
    let mut actor = rig.attach_both().await;
    let mut region = Direct::new(&mut rig);
    let narrowed = alter(region.altered(|schema| schema.columns.truncate(1)));
    let [lost, kept] = [["1|a"], ["2|b"]].map(|rows| insert(&rows, OnConflict::Refuse));
    let change = region.change(vec![lost, RegionStep::Truncate, kept, narrowed]);
    region.prepare(&change).await.unwrap();
    region.apply(&change).await.unwrap();
    assert_eq!(actor.read().await, ["truncate by from 1", "barrier to 1 columns", "+2"]);
    actor.offset = 2;
    assert_eq!(actor.page(Duration::ZERO).await.unwrap().schema.columns.len(), 1);
}
