use std::time::Duration;

use metasrv_procedure::*;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_cancel_interrupts_the_step_and_outlives_a_crash() {
    let mut cluster = Cluster::start().await;
    cluster.world.fail("undo b", Fault::Hang);
    let id = cluster.hang_at("b", job("t", [make("a"), make("b")])).await;
    assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), Cancellation::WillUndo);
    cluster.crash().await;
    cluster.world.heal();
    let info = cluster.end(id).await;
    assert_eq!((info.state, error_of(&info)), (State::RolledBack, "cancelled by ann"));
    assert!(cluster.world.made().is_empty());
    assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), Cancellation::WillUndo);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_after_the_point_of_no_return_is_too_late_in_any_term() {
    let mut cluster = Cluster::start().await;
    let id = cluster.hang_at("b", job("t", [Step::Commit, make("b")])).await;
    assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), Cancellation::TooLate);
    cluster.crash().await;
    assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), Cancellation::TooLate);
    cluster.world.heal();
    assert_eq!(cluster.end(id).await.state, State::Done);
}

#[tokio::test(start_paused = true)]
async fn a_queued_procedure_is_cancelled_with_no_rollback() {
    let cluster = Cluster::start().await;
    cluster.hang_at("a", job("t", [make("a")])).await;
    let queued = cluster.submit(Job { irreversible: true, ..job("t", [make("b")]) }).await;
    assert_eq!(cluster.manager.cancel(queued, "ann").await.unwrap(), Cancellation::WillUndo);
    assert_eq!(cluster.end(queued).await.state, State::RolledBack);
    assert!(cluster.world.log().is_empty());
}

#[tokio::test(start_paused = true)]
async fn retry_skips_the_back_off() {
    let cluster = Cluster::with(|options| {
        (options.min_backoff, options.max_backoff) = (Duration::from_secs(9_999), Duration::from_secs(9_999))
    })
    .await;
    cluster.world.fail("a", Fault::Error(StepError::retry("busy")));
    let id = cluster.submit(job("t", [make("a")])).await;
    cluster.reaches(id, State::Retrying).await;
    cluster.world.heal();
    cluster.manager.retry(id, "ann").await.unwrap();
    assert_eq!(event_kinds(&*cluster.end(id).await), ["submitted", "retry", "retry_requested", "step", "done"]);
}

#[tokio::test(start_paused = true)]
async fn an_operators_pause_outlasts_a_crash_and_a_wake() {
    let mut cluster = Cluster::start().await;
    cluster.world.fail("a", Fault::Error(StepError::unreachable("node 1", "down")));
    let id = cluster.submit(job("t", [make("a")])).await;
    cluster.reaches(id, State::Paused).await;
    cluster.manager.pause(id, "ann").await.unwrap();
    cluster.world.heal();
    cluster.crash().await;
    let waiter = cluster.submit(job("t", [make("b")])).await;
    cluster.manager.wake("node 1");
    assert_eq!(error_of(&*cluster.reaches(id, State::Paused).await), "paused by ann");
    assert_eq!(cluster.reaches(waiter, State::Queued).await.blocked_by, [id]);

    cluster.manager.resume(id, "ann").await.unwrap();
    cluster.end(waiter).await;
    assert_eq!(cluster.world.log(), ["a", "b"]);
    assert!(matches!(cluster.manager.pause(id, "ann").await, Err(Error::WrongState { .. })));
}

#[tokio::test(start_paused = true)]
async fn abandon_frees_the_locks_and_poisons_only_what_may_be_touched() {
    let cluster = Cluster::start().await;
    let started = cluster.hang_at("a", Job { poisons: vec!["t".into()], ..job("t", [make("a")]) }).await;
    let queued = cluster.submit(Job { poisons: vec!["u".into()], ..job("t", [make("b")]) }).await;
    assert!(matches!(cluster.manager.abandon(started, "ann", " ").await, Err(Error::Invalid { .. })));
    for id in [queued, started, started] {
        cluster.manager.abandon(id, "ann", "hopeless").await.unwrap();
        assert_eq!(cluster.end(id).await.state, State::Abandoned);
    }
    let poisons: Vec<_> = cluster.manager.poisons().unwrap().iter().map(ToString::to_string).collect();
    assert_eq!(
        poisons,
        [format!("t is poisoned by procedure {started}: abandoned at step a by ann: hopeless. Lift it")]
    );
    assert!(cluster.manager.locks().unwrap().is_empty());
}
