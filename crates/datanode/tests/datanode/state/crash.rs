//! Crashes an engine in the middle of each thing that writes a state table.

use super::*;
use crate::crash::{copy, file_then_manifest, growing, recover, region_log};

const WRITES: [&str; 3] = ["+1|b", "-2", "+3|c"];
const RECORDS: [&str; 3] = ["1|a>1|b", "-2|a", "+3|c"];

/// The actor has read the cursor's copy.
async fn with_rows(mut rig: Rig) -> (Rig, Actor) {
    rig.sql(TABLE).await;
    rig.put(&["1|a", "2|a"]).await;
    let actor = Actor { offset: 2, ..rig.attach_both().await };
    (rig, actor)
}

async fn resume(rig: &mut Rig) -> Actor {
    Actor { offset: 2, ..rig.actor() }.opened().await
}

/// Whether the batch had survived. Either way it has now taken effect once.
async fn finish_batch(rig: &mut Rig, batch: &Batch) -> bool {
    let mut actor = resume(rig).await;
    let survived = actor.position == batch.position;
    assert_eq!(rig.rows().await, if survived { ["1|b", "3|c"] } else { ["1|a", "2|a"] });
    assert_eq!(actor.clone().read().await.is_empty(), !survived);
    actor.send(batch).await.unwrap();
    assert_eq!(actor.read().await, RECORDS);
    survived
}

#[tokio::test]
async fn sqlite_keeps_rows_outbox_and_position_together() {
    let (rig, actor) = with_rows(Rig::sqlite().await).await;
    let (before, batch) = (copy(&rig), actor.batch(&WRITES));
    actor.send(&batch).await.unwrap();
    let mut outcomes = Vec::new();
    for disk in growing(&before, &copy(&rig), &region_log(&rig)) {
        outcomes.push(finish_batch(&mut recover(&disk, &rig.leader).await, &batch).await);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[tokio::test]
async fn sqlite_publishes_an_apply_once() {
    for (sql, record) in
        [("ALTER TABLE t ADD b int", "barrier to 3 columns"), ("INSERT INTO t VALUES (3, 'c')", "+3|c")]
    {
        let (mut rig, _) = with_rows(Rig::sqlite().await).await;
        let (before, planned) = (copy(&rig), rig.plan(sql));
        let calls = rig.calls(&planned, RegionAction::Apply);
        rig.send(&calls).await.unwrap();
        for disk in file_then_manifest(&before, &copy(&rig), &region_log(&rig)) {
            let mut rig = recover(&disk, &rig.leader).await;
            rig.apply(&planned).await.unwrap();
            assert_eq!(resume(&mut rig).await.read().await, [record]);
        }
    }
}

#[tokio::test]
async fn sqlite_attaches_and_detaches_together_with_the_fence() {
    let mut rig = Rig::sqlite().await;
    rig.sql(TABLE).await;
    rig.put(&["1|a"]).await;
    let (state, regions) = (CURSOR, vec![rig.region()]);
    let attach = StreamAction::Attach { state, kind: StateTableKind::Cursor, regions: regions.clone() };
    for (action, attaches) in [(attach, true), (StreamAction::Detach { state, regions }, false)] {
        let late = [rig.call("late", RegionAction::Undo, &[rig.region()])];
        let (before, call) = (copy(&rig), rig.stream_call(action));
        rig.node.stream_state(call.clone()).await.unwrap();
        for disk in file_then_manifest(&before, &copy(&rig), &region_log(&rig)) {
            let mut rig = recover(&disk, &rig.leader).await;
            let mut actor = rig.actor();
            let survived = actor.open_cursor().await.is_ok() == attaches;
            assert_eq!(rig.send(&late).await.is_err(), survived);
            rig.node.stream_state(call.clone()).await.unwrap();
            rig.verify("a crash").await;
            assert_eq!(actor.open_cursor().await.is_ok(), attaches);
            if attaches {
                assert_eq!(actor.read().await, ["copy 1|a"]);
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn postgres_loses_all_of_a_transaction_whose_backend_dies() {
    for (event, table, time) in [
        ("INSERT", "metasrv_1.chunks", "IMMEDIATE"),
        ("DELETE", "{t}", "IMMEDIATE"),
        ("INSERT", "{t}", "IMMEDIATE"),
        ("UPDATE OF ledger", "metasrv_1.regions", "IMMEDIATE"),
        ("UPDATE OF ledger", "metasrv_1.regions", "DEFERRED"),
    ] {
        let (mut rig, actor) = with_rows(Rig::postgres().await).await;
        rig.behind_its_back(&format!(
            "CREATE FUNCTION metasrv_1.die() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); RETURN NULL; END';
             CREATE CONSTRAINT TRIGGER die AFTER {event} ON {table} INITIALLY {time}
                 FOR EACH ROW EXECUTE FUNCTION metasrv_1.die()"
        ));
        let batch = actor.batch(&WRITES);
        assert_eq!(kind(actor.send(&batch).await), RegionsErrorKind::Retry, "{event} on {table}");
        if table != "{t}" {
            let planned = rig.plan("ALTER TABLE t ADD b int");
            assert_eq!(rig.apply(&planned).await.unwrap_err().kind, RegionErrorKind::Unavailable);
        }
        rig.behind_its_back("DROP FUNCTION metasrv_1.die CASCADE");
        rig.verify("a crash").await;
        assert!(!finish_batch(&mut rig, &batch).await);
        rig.restart().await;
        assert!(finish_batch(&mut rig, &batch).await);
    }
}
