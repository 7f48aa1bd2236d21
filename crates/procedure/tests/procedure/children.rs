use std::time::Duration;

use metasrv_procedure::*;

use crate::support::*;

fn parent(lock: &str, names: &[&str], concurrency: usize) -> Job {
    job(lock, [Step::Spawn(names.iter().map(|name| job(name, [make(name)])).collect(), concurrency)])
}

async fn hang_in_child(cluster: &Cluster, name: &str, done: usize, job: Job) -> ProcedureId {
    cluster.world.fail(name, Fault::Hang);
    let id = cluster.submit(job).await;
    cluster.until(id, |info| info.children_done == done && child_states(info).contains(&Some(State::Running))).await;
    id
}

#[tokio::test(start_paused = true)]
async fn children_resume_after_a_crash_and_none_runs_twice() {
    let mut cluster = Cluster::with(|options| options.history_count = 0).await;
    let id = hang_in_child(&cluster, "b", 1, parent("", &["a", "b", "c"], 1)).await;
    // History would have dropped the first child by now, were its parent not live.
    tokio::time::sleep(Duration::from_secs(5)).await;
    cluster.crash().await;
    cluster.world.heal();
    assert_eq!(cluster.end(id).await.children_done, 3);
    assert_eq!(cluster.world.log(), ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn children_run_under_their_parents_lock_or_queue_like_roots() {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.run(parent("a", &["a", "a"], 2)).await.state, State::Done);
    let holder = cluster.hang_at("held", job("a", [make("held")])).await;
    let lockless = cluster.submit(parent("", &["a"], 1)).await;
    cluster.until(lockless, |info| info.blocked_by == [holder]).await;
    cluster.world.heal();
    assert_eq!(cluster.end(lockless).await.state, State::Done);
}

#[tokio::test(start_paused = true)]
async fn a_failed_child_stops_the_rest_and_is_named() {
    let cluster = Cluster::start().await;
    cluster.world.fail("b", Fault::Error(StepError::fatal("no room")));
    let info = cluster.run(parent("", &["a", "b", "c"], 1)).await;
    assert_eq!(info.state, State::Partial);
    assert_eq!(child_states(&info), [Some(State::Done), Some(State::RolledBack), None]);
    assert!(error_of(&info).ends_with("rolled_back): no room"), "{info:?}");
    assert_eq!(cluster.world.made(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_says_whether_anything_stays_done() {
    for (hung, done, answer, state) in
        [("a", 0, Cancellation::WillUndo, State::RolledBack), ("b", 1, Cancellation::StopsPartway, State::Partial)]
    {
        let cluster = Cluster::start().await;
        let id = hang_in_child(&cluster, hung, done, parent("", &["a", "b", "c"], 1)).await;
        assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), answer);
        let info = cluster.end(id).await;
        assert_eq!((info.state, error_of(&info)), (state, "cancelled by ann"));
        assert_eq!(cluster.world.made().len(), done);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancel_that_is_too_late_for_the_last_child_lets_the_parent_finish() {
    let cluster = Cluster::start().await;
    let id =
        hang_in_child(&cluster, "a", 0, job("", [Step::Spawn(vec![job("a", [Step::Commit, make("a")])], 1)])).await;
    assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), Cancellation::TooLate);
    cluster.world.heal();
    assert_eq!(cluster.end(id).await.state, State::Done);
}

#[tokio::test(start_paused = true)]
async fn a_paused_parent_starts_no_more_children() {
    let cluster = Cluster::start().await;
    let id = hang_in_child(&cluster, "a", 0, parent("", &["a", "b"], 1)).await;
    cluster.manager.pause(id, "ann").await.unwrap();
    cluster.world.heal();
    assert_eq!(child_states(&*cluster.until(id, |info| info.children_done == 1).await), [Some(State::Done), None]);
    cluster.manager.resume(id, "ann").await.unwrap();
    assert_eq!(cluster.end(id).await.children_done, 2);
}

#[tokio::test(start_paused = true)]
async fn abandoning_a_parent_abandons_its_live_children() {
    let cluster = Cluster::start().await;
    let id = hang_in_child(&cluster, "b", 1, parent("schema", &["a", "b", "c"], 1)).await;
    cluster.manager.abandon(id, "ann", "hopeless").await.unwrap();
    assert_eq!(child_states(&*cluster.end(id).await), [Some(State::Done), Some(State::Abandoned), None]);
    assert!(cluster.manager.locks().unwrap().is_empty());
}
