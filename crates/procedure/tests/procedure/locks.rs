use metasrv_procedure::*;

use crate::support::*;

fn locking(locks: LockKey, name: &str) -> Job {
    Job { locks, ..job("", [make(name)]) }
}

#[tokio::test(start_paused = true)]
async fn waiters_keep_their_order_across_a_crash() {
    let mut cluster = Cluster::start().await;
    cluster.hang_at("0", job("t", [make("0")])).await;
    for name in ["1", "2", "3"] {
        cluster.submit(job("t", [make(name)])).await;
    }
    cluster.crash().await;
    let last = cluster.submit(job("t", [make("4")])).await;
    cluster.world.heal();
    cluster.end(last).await;
    assert_eq!(cluster.world.log(), ["0", "1", "2", "3", "4"]);
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_passed_an_earlier_waiter_gets_its_lock_back_first() {
    let mut cluster = Cluster::start().await;
    let stuck = cluster.hang_at("stuck", locking(LockKey::new().shared("schema"), "stuck")).await;
    let whole = cluster.submit(locking(LockKey::new().exclusive_yielding("schema"), "whole")).await;
    cluster.manager.pause(stuck, "ann").await.unwrap();
    let passer = cluster.hang_at("passer", locking(LockKey::new().shared("schema"), "passer")).await;
    cluster.manager.abandon(stuck, "ann", "hopeless").await.unwrap();
    cluster.crash().await;
    assert_eq!(cluster.reaches(whole, State::Queued).await.blocked_by, [passer]);
    cluster.world.heal();
    cluster.end(whole).await;
    assert_eq!(cluster.world.log(), ["passer", "whole"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_never_has_enough_locks_is_undone() {
    let cluster = Cluster::start().await;
    let ended = cluster.run(job("t", [make("a"), Step::Crave])).await;
    assert_eq!((ended.state, error_of(&ended)), (State::RolledBack, "it still needs other locks after 100 tries"));
    assert_eq!(cluster.world.log(), ["a", "undo a"]);
}

#[tokio::test(start_paused = true)]
async fn a_lock_set_that_grew_while_it_waited_queues_again() {
    let cluster = Cluster::start().await;
    let first = cluster.hang_at("first", job("t", [make("first")])).await;
    let other = cluster.hang_at("other", job("u", [make("other")])).await;
    let grower = cluster.submit(job("t", [make("grower")])).await;
    cluster.world.0.lock().extra_locks.push("u".into());
    cluster.manager.cancel(first, "ann").await.unwrap();
    cluster.until(grower, |info| info.blocked_by == [other]).await;
    cluster.world.heal();
    cluster.end(grower).await;
    assert_eq!(cluster.world.log(), ["undo first", "other", "grower"]);
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_one_key_is_refused_and_leaves_room_for_other_keys() {
    let cluster = Cluster::with(|options| (options.max_queued_per_key, options.max_queued) = (2, 2)).await;
    let holder = cluster.hang_at("a", job("t", [make("a")])).await;
    cluster.submit(job("t", [])).await;
    cluster.submit(job("t", [])).await;
    let Err(Error::Overloaded { message }) = cluster.try_submit(job("t", []), Submission::new()).await else {
        panic!()
    };
    assert_eq!(
        message,
        format!("2 procedures already wait for t, which is the limit: deal with procedure {holder}, or try later")
    );
    assert_eq!(cluster.run(job("u", [])).await.state, State::Done);
    assert_eq!(cluster.manager.locks().unwrap().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn yielding_waiters_behind_a_paused_procedure_are_bounded() {
    let cluster = Cluster::start().await;
    let stuck = cluster.hang_at("stuck", locking(LockKey::new().shared("schema"), "stuck")).await;
    cluster.manager.pause(stuck, "ann").await.unwrap();
    let whole = || locking(LockKey::new().exclusive_yielding("schema"), "whole");
    for _ in 0..limits::MAX_PASSED_WAITERS {
        cluster.submit(whole()).await;
    }
    assert!(matches!(cluster.try_submit(whole(), Submission::new()).await, Err(Error::Overloaded { .. })));
    assert_eq!(cluster.run(locking(LockKey::new().shared("schema"), "passer")).await.state, State::Done);
}
