//! What an actor sees, which is the same in memory and, over gRPC, on both engines.

use RegionsErrorKind::*;

use super::memory::MemoryRegions;
use super::*;
use crate::rig::assert_has;

const MAX_OUTBOX_BYTES: u64 = 1 << 20;

/// Declares each test once for each kind of region. Its actor has opened the input and the cursor of an empty `TABLE`.
macro_rules! on_every_kind {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn memory() {
                $name(in_memory().await).await;
            }

            #[tokio::test]
            async fn sqlite() {
                over_grpc(Rig::sqlite().await, $name).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            async fn postgres() {
                over_grpc(Rig::postgres().await, $name).await;
            }
        }
    )*};
}

async fn in_memory() -> Actor {
    let (mut rig, memory) = (Rig::sqlite().await, MemoryRegions::new());
    rig.sql(TABLE).await;
    memory.limit_outbox(MAX_OUTBOX_BYTES);
    memory.create(rig.region(), rig.table().region_schema().into());
    memory.attach(rig.region(), INPUT, StateTableKind::Input);
    memory.attach(rig.region(), CURSOR, StateTableKind::Cursor);
    Actor { regions: Arc::new(memory), ..rig.actor() }.opened().await
}

async fn over_grpc(mut rig: Rig, run: impl AsyncFnOnce(Actor)) {
    rig.sql(TABLE).await;
    rig.node.limit_outbox(MAX_OUTBOX_BYTES);
    let (regions, _folder) = rig.through_peer(NODE).await;
    run(Actor { regions, ..rig.attach_both().await }).await;
    rig.verify("streaming").await;
}

on_every_kind!(
    the_outbox_tells_what_each_write_changed,
    a_batch_takes_effect_once_and_in_order,
    a_bad_row_leaves_nothing_of_its_batch,
    a_higher_epoch_shuts_out_a_lower,
    an_offset_means_the_same_record_until_it_is_acknowledged,
    a_waiting_read_gets_the_next_write,
    a_full_outbox_takes_no_rows_until_it_is_read,
    a_sweep_deletes_the_rows_that_no_write_confirmed,
);

async fn the_outbox_tells_what_each_write_changed(mut actor: Actor) {
    actor.write(&["+1|a", "+2|~", "+1|b", "+01|b", "-7", "+3|line\nbreak", "-3"]).await;
    assert_eq!(actor.read().await, ["+1|a", "+2|~", "1|a>1|b", "+3|line\nbreak", "-3|line\nbreak"]);
    actor.write(&["+2|~", "1>4|b", "4>2|c", "9>5|d", "5>5|e"]).await;
    assert_eq!(actor.read().await, ["1|b>4|b", "-4|b", "2|~>2|c", "+5|d", "5|d>5|e"]);
    actor.write(&["-1", "-4", "-5", "truncate", "+2|f"]).await;
    assert_eq!(actor.page(Duration::ZERO).await.unwrap().records[0].lsn, Lsn(3));
    assert_eq!(actor.read().await, ["-5|e", "truncate by 901 at 0/3+0", "+2|f"]);
}

async fn a_batch_takes_effect_once_and_in_order(mut actor: Actor) {
    let first = actor.batch(&["+1|a"]);
    actor.write(&["+1|a"]).await;
    actor.send(&first).await.unwrap();
    actor.write(&["+1|b"]).await;
    actor.send(&first).await.unwrap();

    let (next, beyond) = (actor.batch(&["+2|c"]), Position { lsn: Lsn(9), change: 1 });
    assert_eq!(kind(actor.send(&Batch { follows: next.position, position: beyond, ..next.clone() }).await), Gap);
    assert_eq!(kind(actor.send(&Batch { follows: first.position, ..next.clone() }).await), Gap);
    assert_eq!(kind(actor.send(&Batch { position: first.position, ..next.clone() }).await), Gap);
    assert_eq!(kind(actor.send(&Batch { version: 9, ..next.clone() }).await), SchemaVersion);
    actor.send(&Batch { position: next.follows, progress: "copying".into(), ..next }).await.unwrap();

    let state = actor.open_input().await.unwrap();
    assert_eq!((state.position, state.progress.as_str()), (actor.position, "copying"));
    assert_eq!(actor.read().await, ["+1|a", "1|a>1|b", "+2|c"]);
}

async fn a_bad_row_leaves_nothing_of_its_batch(mut actor: Actor) {
    for (bad, cause) in [("+x|a", "key (x)"), ("+~|a", "\"id\""), ("+1", "2"), ("-1|2", "a key"), ("-x", "a key")] {
        let error = actor.send(&actor.batch(&["+1|a", "truncate", bad])).await.unwrap_err();
        assert_eq!(error.kind, BadData, "{bad}");
        assert_has(error, cause);
    }
    assert_eq!(actor.open_input().await.unwrap().position, Position::default());
    assert!(actor.read().await.is_empty());
}

async fn a_higher_epoch_shuts_out_a_lower(old: Actor) {
    let new = Actor { epoch: Epoch { attempt: 1, ..old.epoch }, ..old.clone() };
    assert_eq!(kind(new.send(&new.batch(&["+1|a"])).await), Retry);
    new.opened().await.write(&["+1|a"]).await;
    assert_eq!(kind(old.open_input().await), Superseded);
    assert_eq!(kind(old.send(&old.batch(&["+1|b"])).await), Superseded);
    assert_eq!(kind(old.open_cursor().await), Superseded);
    assert_eq!(kind(old.page(Duration::ZERO).await), Superseded);
    assert_eq!(kind(old.regions.acknowledge(old.route, CURSOR, old.epoch, 1).await), Superseded);
    assert_eq!(kind(Actor { cursor: INPUT, ..old.clone() }.open_cursor().await), Gone);
    assert_eq!(kind(Actor { route: Route { region: RegionId(77), ..old.route }, ..old }.open_input().await), Gone);
}

async fn an_offset_means_the_same_record_until_it_is_acknowledged(mut actor: Actor) {
    actor.write(&["+1|a", "+2|b", "+3|c"]).await;
    actor.offset = 1;
    actor.acknowledge().await;
    assert_eq!(actor.clone().read().await, ["+2|b", "+3|c"]);
    assert_eq!(Actor { offset: 2, ..actor.clone() }.read().await, ["+3|c"]);
    Actor { offset: 0, ..actor.clone() }.acknowledge().await;
    assert_eq!(actor.open_cursor().await.unwrap().acknowledged, 1);
    for offset in [0, 4, u64::MAX] {
        assert_eq!(kind(Actor { offset, ..actor.clone() }.page(Duration::ZERO).await), Gap);
    }
    assert_eq!(kind(actor.regions.acknowledge(actor.route, CURSOR, actor.epoch, 4).await), Gap);
}

async fn a_waiting_read_gets_the_next_write(mut actor: Actor) {
    assert!(actor.page(Duration::from_millis(10)).await.unwrap().records.is_empty());
    let reader = actor.clone();
    let waiting = async {
        loop {
            if let Some(record) = reader.page(Duration::MAX).await.unwrap().records.first() {
                return line(record);
            }
        }
    };
    assert_eq!(tokio::join!(waiting, actor.write(&["+1|a"])).0, "+1|a");
}

async fn a_full_outbox_takes_no_rows_until_it_is_read(mut actor: Actor) {
    let writes: Vec<_> = (0..300).map(|id| format!("+{id}|{}", "x".repeat(4000))).collect();
    actor.write(&writes).await;
    assert_eq!(kind(actor.send(&actor.batch(&["-1"])).await), OutboxFull);
    actor.write(&[""; 0]).await;
    let page = actor.page(Duration::ZERO).await.unwrap();
    assert!(page.records.len() < writes.len() && page.unread_bytes > 0);
    assert!(actor.read().await == writes);
    actor.acknowledge().await;
    actor.write(&["-1"]).await;
}

async fn a_sweep_deletes_the_rows_that_no_write_confirmed(mut actor: Actor) {
    actor.write(&(0..1100).map(|id| format!("+{id}|a")).collect::<Vec<_>>()).await;
    actor.write(&["sweep", "mark"]).await;
    assert_eq!(actor.read().await.len(), 1100);
    actor.write(&["+0|a", "+1|b", "2>2000|a", "+2001|a"]).await;
    actor.read().await;
    actor.write(&["sweep"]).await;
    assert_eq!(actor.read().await, (3..1100).map(|id| format!("-{id}|a")).collect::<Vec<_>>());
    actor.write(&["sweep"]).await;
    assert!(actor.read().await.is_empty());
}
