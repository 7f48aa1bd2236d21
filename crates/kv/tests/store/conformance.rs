//! What every back end must do. The runtime has one thread, so what is submitted without a pause forms one group.

use std::sync::Arc;
use std::time::Duration;

use metasrv_kv::backend::Transaction;
use metasrv_kv::testing::{CallKind, Fault};
use metasrv_kv::{
    Candidate, Error, Leader, MAX_KEY_BYTES, MAX_WRITE_BYTES, MAX_WRITE_KEYS, Store, Watchdog, WriteBatch,
};
use metasrv_testing::{PATIENCE, until_async};
use parking_lot::Mutex;

use crate::support::*;

macro_rules! suite {
    ($($test:ident,)*) => {
        mod memory {$(
            #[tokio::test(start_paused = true)]
            async fn $test() {
                super::$test(metasrv_kv::Store::memory()).await;
            }
        )*}

        mod sqlite {$(
            #[tokio::test]
            async fn $test() {
                let folder = tempfile::tempdir().unwrap();
                super::$test(crate::sqlite::open(&folder.path().join("meta.db")).await.unwrap()).await;
            }
        )*}

        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL: run scripts/test"]
            async fn $test() {
                let postgres = metasrv_testing::Postgres::shared();
                super::$test(metasrv_kv::Store::open(postgres.url(&postgres.create_database())).await.unwrap()).await;
            }
        )*}

        #[cfg(feature = "etcd")]
        mod etcd {$(
            #[tokio::test]
            #[ignore = "needs etcd: run scripts/test"]
            async fn $test() {
                let etcd = metasrv_testing::Etcd::start();
                super::$test(metasrv_kv::Store::open(etcd.url()).await.unwrap()).await;
            }
        )*}
    };
}

suite! {
    keys_are_plain_text_in_bytewise_order,
    gathered_writes_share_a_transaction_and_apply_in_order,
    groups_stay_within_the_limits_of_etcd,
    an_oversized_write_fails_alone,
    pages_show_one_moment,
    large_values_are_joined_and_their_parts_collected,
    a_batch_may_be_large_only_in_sum,
    a_successor_collects_the_parts_of_an_unfinished_write,
    resigning_hands_over_without_waiting_for_the_lease,
    a_lease_is_kept_alive_and_runs_out_after_a_crash,
    a_suspected_leader_loses_its_term_and_can_confirm_no_read,
    a_deposed_leader_can_neither_write_nor_read,
    an_unknown_commit_is_resent_and_its_late_original_does_nothing,
    repeating_an_election_raises_the_term_once,
}

async fn keys_are_plain_text_in_bytewise_order(store: Store) {
    let term = lead(&store).await;
    let keys = ["", "a", "a\0", "a%", "a'; --", "a/../b", "aé", "a\u{10ffff}", "b", "leader", "term"];
    for key in keys.into_iter().rev() {
        term.commit(put(key, key)).await.unwrap();
    }
    let entries = |keys: &[&'static str]| keys.iter().map(|key| (key.to_string(), (*key).into())).collect::<Vec<_>>();
    assert_eq!(term.scan("").await.unwrap(), entries(&keys));
    assert_eq!(term.scan("a").await.unwrap(), entries(&keys[1..8]));
    assert_eq!(term.scan("c").await.unwrap(), []);
    assert_eq!(term.get("").await.unwrap().unwrap(), "");

    term.commit(delete("a")).await.unwrap();
    assert_eq!(term.get("a").await.unwrap(), None);
}

async fn gathered_writes_share_a_transaction_and_apply_in_order(store: Store) {
    let term = lead(&store).await;
    let reads = term.stats().reads;
    let order = Arc::new(Mutex::new(Vec::new()));
    for n in 0..300 {
        let (mut batch, order) = (put("k", n.to_string()), order.clone());
        batch.append(if n % 2 == 0 { put("gone", "x") } else { delete("gone") });
        batch.on_applied(move || order.lock().push(n));
        drop(term.submit(batch).unwrap());
    }
    term.commit(WriteBatch::new()).await.unwrap();

    assert_eq!(*order.lock(), Vec::from_iter(0..300));
    let stats = term.stats();
    assert_eq!((stats.writes, stats.reads), (301, reads));
    assert_eq!(stats.transactions, 1);
    assert_eq!(term.scan("").await.unwrap(), [("k".into(), "299".into())]);
}

async fn groups_stay_within_the_limits_of_etcd(store: Store) {
    let checked = wrap(&store, |call| {
        if let Some(Transaction { ops, .. }) = call.transaction.as_deref() {
            let bytes: usize = ops.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, |v| v.len())).sum();
            assert!(ops.len() < 128 && bytes < 1536 << 10);
        }
        Fault::None
    });
    let term = lead(&checked).await;
    fill(&term, 1270, "small").await;
    assert_eq!(term.stats().transactions, 10);
    fill(&term, 100, pattern(0, 60_000)).await;
    assert_eq!(term.scan("k/").await.unwrap().len(), 1270);
}

async fn an_oversized_write_fails_alone(store: Store) {
    let term = lead(&store).await;
    let before = term.submit(put("before", "")).unwrap();
    let mut many = WriteBatch::new();
    for n in 0..=MAX_WRITE_KEYS {
        many.put(n.to_string(), "");
    }
    for batch in [many, put("k".repeat(MAX_KEY_BYTES + 1), ""), put("k", vec![0; MAX_WRITE_BYTES + 1])] {
        assert!(matches!(term.submit(batch), Err(Error::TooLarge { .. })));
    }
    before.await.unwrap();
    assert_eq!(term.scan("").await.unwrap(), [("before".into(), "".into())]);
}

async fn pages_show_one_moment(store: Store) {
    let term = lead(&store).await;
    fill(&term, 1000, "old").await;
    term.commit(put("k/large", pattern(1, 1 << 20))).await.unwrap();
    let expected = term.scan("k/").await.unwrap();

    let mut pages = term.pages("k/");
    let mut seen = pages.next().await.unwrap().unwrap();
    assert!(seen.len() < 1000);
    fill(&term, 1100, "new").await;
    term.commit(delete("k/large")).await.unwrap();
    term.commit(WriteBatch::new()).await.unwrap();
    while let Some(page) = pages.next().await.unwrap() {
        seen.extend(page);
    }
    assert!(seen == expected && seen.len() == 1001);
}

async fn large_values_are_joined_and_their_parts_collected(store: Store) {
    let mirror = Mirror::default();
    let store = mirror.watch(&store, usize::MAX);
    let term = lead(&store).await;
    let longest = if metasrv_testing::long() { MAX_WRITE_BYTES } else { 5 << 20 };
    for value in [pattern(1, longest), b"\xffblob:1-1-9"[..].into(), pattern(2, 65_537), pattern(3, 1 << 20)] {
        term.commit(put("k", value.clone())).await.unwrap();
        assert!(term.get("k").await.unwrap().unwrap() == value);
        until_async(PATIENCE, async || mirror.part_bytes() == value.len()).await;
    }

    let last = pattern(5, 700_000);
    let overwrites = [put("j", "x"), put("j", pattern(4, 700_000)), put("j", "y"), put("j", last.clone())];
    overwrites.into_iter().for_each(|batch| drop(term.submit(batch).unwrap()));
    term.commit(WriteBatch::new()).await.unwrap();
    until_async(PATIENCE, async || mirror.part_bytes() == (1 << 20) + last.len()).await;
    term.resign().await;

    let term = lead(&store).await;
    assert!(term.scan("").await.unwrap() == [("j".into(), last), ("k".into(), pattern(3, 1 << 20))]);
    term.commit(delete("j")).await.unwrap();
    term.commit(put("k", "small")).await.unwrap();
    until_async(PATIENCE, async || mirror.keys() == ["data/k"]).await;
}

async fn a_batch_may_be_large_only_in_sum(store: Store) {
    let term = lead(&store).await;
    let entry = |n| (format!("{n:0MAX_KEY_BYTES$}"), pattern(n as u8, 30_000 + n));
    let entries: Vec<_> = (0..MAX_WRITE_KEYS).map(entry).collect();
    let mut batch = WriteBatch::new();
    for (key, value) in entries.clone() {
        batch.put(key, value);
    }
    soon(term.commit(batch)).await.unwrap();
    assert!(term.scan("").await.unwrap() == entries);
}

async fn a_successor_collects_the_parts_of_an_unfinished_write(store: Store) {
    let mirror = Mirror::default();
    let first = lead(&mirror.watch(&store, 2)).await;
    let kept = pattern(1, 100_000);
    first.commit(put("k", kept.clone())).await.unwrap();
    let mut batch = put("k", pattern(2, 4 << 20));
    batch.put("beside", "x");
    let unfinished = first.submit(batch).unwrap();
    until_async(PATIENCE, async || first.stats().transactions == 2).await;
    assert!(mirror.part_bytes() > kept.len());
    first.resign().await;
    assert!(matches!(unfinished.await, Err(Error::TermEnded)));

    let second = lead(&mirror.watch(&store, usize::MAX)).await;
    until_async(PATIENCE, async || mirror.part_bytes() == kept.len()).await;
    assert!(second.scan("").await.unwrap() == [("k".into(), kept)]);
}

async fn resigning_hands_over_without_waiting_for_the_lease(store: Store) {
    assert_eq!(store.leader().await.unwrap(), None);
    let first = lead(&store).await;
    first.commit(put("k", "v")).await.unwrap();
    let mut follower = Box::pin(lead_for(&store, "b c", LONG_LEASE));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut follower).await.is_err());
    assert_eq!(store.leader().await.unwrap(), Some(Leader::new("a", 1)));

    first.resign().await;
    assert!(!first.is_current());
    let second = follower.await;
    assert_eq!(store.leader().await.unwrap(), Some(Leader::new("b c", 2)));
    assert_eq!(second.get("k").await.unwrap().unwrap(), "v");

    drop(second);
    assert_eq!(lead(&store).await.number(), 3);
}

async fn a_lease_is_kept_alive_and_runs_out_after_a_crash(store: Store) {
    let ttl = Duration::from_secs(3);
    let first = lead_for(&store, "a", ttl).await;
    assert!(tokio::time::timeout(ttl + ttl / 4, store.campaign(&Candidate::new("b"))).await.is_err());
    assert!(first.is_current());

    first.end();
    assert!(matches!(first.get("k").await, Err(Error::TermEnded)));
    drop(first);
    assert_eq!(store.leader().await.unwrap(), Some(Leader::new("a", 1)));
    assert_eq!(lead(&store).await.number(), 2);
}

async fn a_deposed_leader_can_neither_write_nor_read(store: Store) {
    // Its next renewal is far off, so only the store can stop it.
    let deposed = async |address| {
        let spy = Spy::default();
        let term = lead_for(&spy.watch(&store), address, LONG_LEASE).await;
        store.backend().release(spy.claim().lease).await.unwrap();
        term
    };
    let (writer, reader, idle) = (deposed("a").await, deposed("b").await, deposed("c").await);
    assert!(matches!(idle.commit(WriteBatch::new()).await, Err(Error::TermEnded)));
    let successor = lead(&store).await;

    assert!(writer.is_current() && reader.is_current());
    let mut batch = put("k", "stale");
    let called = Arc::new(Mutex::new(false));
    batch.on_applied({
        let called = called.clone();
        move || *called.lock() = true
    });
    assert!(matches!(writer.commit(batch).await, Err(Error::TermEnded)));
    assert!(matches!(reader.scan("").await, Err(Error::TermEnded)));
    assert!(!writer.is_current() && !reader.is_current() && !*called.lock());
    assert_eq!(successor.scan("").await.unwrap(), []);
}

async fn an_unknown_commit_is_resent_and_its_late_original_does_nothing(store: Store) {
    let spy = Spy::default();
    let faults = [Fault::LoseRequest, Fault::LoseReply, Fault::Duplicate];
    let term = lead(&with_faults(&spy.watch(&store), CallKind::Commit, faults)).await;
    term.commit(put("k", "first")).await.unwrap();
    term.commit(put("k", "second")).await.unwrap();
    let sent = spy.transactions();
    assert_eq!(sent.iter().map(|transaction| transaction.sequence).collect::<Vec<_>>(), [1, 1, 1, 2]);

    store.backend().commit(spy.claim(), &sent[0]).await.unwrap();
    assert_eq!(term.get("k").await.unwrap().unwrap(), "second");

    term.resign().await;
    let next = lead(&store).await;
    assert!(matches!(store.backend().commit(spy.claim(), &sent[0]).await, Err(Error::TermEnded)));
    assert!(matches!(store.backend().renew(spy.claim()).await, Err(Error::TermEnded)));
    assert_eq!(next.get("k").await.unwrap().unwrap(), "second");
}

async fn repeating_an_election_raises_the_term_once(store: Store) {
    let backend = store.backend();
    let (winner, loser) = (backend.grant(LONG_LEASE).await.unwrap().id, backend.grant(LONG_LEASE).await.unwrap().id);
    assert_eq!(backend.elect(winner, "a").await.unwrap(), Some(1));
    assert_eq!(backend.elect(loser, "b").await.unwrap(), None);
    assert_eq!(backend.elect(winner, "a").await.unwrap(), Some(1));

    backend.release(winner).await.unwrap();
    backend.release(winner).await.unwrap();
    assert_eq!(backend.elect(winner, "a").await.unwrap(), None);
    assert_eq!(backend.elect(loser, "b").await.unwrap(), Some(2));
}

async fn a_suspected_leader_loses_its_term_and_can_confirm_no_read(store: Store) {
    let first = lead_for(&store, "a", LONG_LEASE).await;
    let (mut hasty, mut patient) =
        (Watchdog::new(store.clone(), Duration::ZERO), Watchdog::new(store.clone(), LONG_LEASE));
    patient.hear(1);
    assert!(!hasty.suspect(1).await.unwrap() && !patient.suspect(1).await.unwrap());
    first.confirm().await.unwrap();

    hasty.hear(1);
    assert!(hasty.suspect(1).await.unwrap());
    let second = lead_for(&store, "b", LONG_LEASE).await;
    assert!(matches!(first.confirm().await, Err(Error::TermEnded)) && !first.is_current());
    hasty.suspect(1).await.unwrap();
    second.confirm().await.unwrap();
}
