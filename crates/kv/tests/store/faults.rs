//! A term under injected faults, on virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use metasrv_kv::testing::{CallKind, Fault};
use metasrv_kv::{Candidate, Error, Store, WriteBatch};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);

#[tokio::test(start_paused = true)]
async fn the_deadline_counts_from_when_the_renewal_was_sent() {
    let ttl = Duration::from_secs(6);
    let mut faults = vec![Fault::HangBefore; 20];
    faults[0] = Fault::DelayReply(ttl / 2);
    let store = Store::memory();
    let started = Instant::now();
    let term = lead_for(&with_faults(&store, CallKind::Renew, faults), "a", ttl).await;
    term.ended().await;
    assert_eq!(started.elapsed(), ttl / 6 + ttl);
}

#[tokio::test(start_paused = true)]
async fn slow_and_lost_renewals_do_not_end_the_term() {
    let faults = [Fault::HangBefore, Fault::LoseRequest, Fault::DelayReply(SHORT_LEASE / 3), Fault::LoseReply];
    let term = lead_for(&with_faults(&Store::memory(), CallKind::Renew, faults), "a", SHORT_LEASE).await;
    assert!(timeout(SHORT_LEASE * 10, term.ended()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_follower_takes_over_the_moment_that_the_leader_is_gone() {
    let store = Store::memory();
    let first = lead(&store).await;
    let resign = async {
        sleep(100 * MILLISECOND).await;
        first.resign().await;
        Instant::now()
    };
    let (second, resigned) = tokio::join!(lead_for(&store, "b", SHORT_LEASE), resign);
    assert_eq!(resigned.elapsed(), Duration::ZERO);

    second.end();
    lead(&store).await;
    assert_eq!(resigned.elapsed(), SHORT_LEASE);
}

#[tokio::test(start_paused = true)]
async fn an_election_that_is_lost_or_cancelled_frees_the_leader_key() {
    let store = Store::memory();
    let at_election = |fault| with_faults(&store, CallKind::Campaign, [Fault::None, Fault::None, fault]);
    let candidate = Candidate::new("a").lease_ttl(LONG_LEASE);
    assert!(timeout(MILLISECOND, at_election(Fault::HangAfter).campaign(&candidate)).await.is_err());
    assert_eq!(lead(&at_election(Fault::LoseReply)).await.number(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_commit_holds_up_the_rest_and_says_why() {
    let faults = [Fault::HangAfter, Fault::LoseRequest, Fault::HangBefore];
    let term = lead(&with_faults(&Store::memory(), CallKind::Commit, faults)).await;
    let mut first = term.submit(put("a", "")).unwrap();
    assert!(timeout(Duration::from_secs(15), &mut first).await.is_err());
    assert!(term.trouble().unwrap().contains("LoseRequest"));

    let mut second = term.submit(put("b", "")).unwrap();
    assert!(timeout(Duration::from_secs(1), &mut second).await.is_err());
    assert_eq!(term.get("b").await.unwrap(), None);
    first.await.unwrap();
    second.await.unwrap();
    assert_eq!(term.trouble(), None);
}

#[tokio::test(start_paused = true)]
async fn a_callback_that_panics_ends_the_term_and_frees_the_leader_key() {
    let store = Store::memory();
    let term = lead(&store).await;
    let mut batch = WriteBatch::new();
    batch.on_applied(|| panic!("on purpose"));
    assert!(matches!(term.commit(batch).await, Err(Error::TermEnded)));
    soon(term.ended()).await;
    assert_eq!(lead(&store).await.number(), 2);
}

fn random_faults(store: &Store, seed: u64) -> Store {
    let mut random = fastrand::Rng::with_seed(seed);
    wrap(store, move |_| {
        let delay = MILLISECOND * random.u32(..1500);
        let faults =
            [Fault::LoseRequest, Fault::LoseReply, Fault::Duplicate, Fault::Late(delay), Fault::DelayReply(delay)];
        faults.get(random.usize(..20)).copied().unwrap_or(Fault::None)
    })
}

/// Each term writes batches and stops at a random moment. The next must find a prefix of them, with all that were
/// acknowledged.
#[tokio::test(start_paused = true)]
async fn every_term_leaves_a_prefix_of_its_writes() {
    for seed in 0..if metasrv_testing::long() { 2000 } else { 60 } {
        let mut random = fastrand::Rng::with_seed(seed);
        let store = Store::memory();
        let mut possible = vec![BTreeMap::new()];
        for _ in 0..6 {
            let term = lead_for(&random_faults(&store, random.u64(..)), "a", SHORT_LEASE * 3).await;
            let Ok(found) = term.scan("").await else { continue };
            let mut state = BTreeMap::from_iter(found);
            assert!(possible.contains(&state), "seed {seed}");
            possible = vec![state.clone()];
            let mut writes = Vec::new();
            for _ in 0..10 {
                let mut batch = WriteBatch::new();
                for _ in 0..2 {
                    let (key, length) = (random.u8(..4).to_string(), random.choice([1, 9, 70_000, 1_400_000]).unwrap());
                    let value = pattern(random.u8(..), length);
                    batch.put(&key, value.clone());
                    state.insert(key, value);
                }
                possible.push(state.clone());
                writes.extend(term.submit(batch));
                sleep(MILLISECOND * random.u32(..100)).await;
            }
            term.end();
            for write in writes {
                if write.await.is_ok() {
                    possible.remove(0);
                }
            }
        }
    }
}
