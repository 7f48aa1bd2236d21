use metasrv_procedure::*;
use serde_json::json;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn steps_run_in_order_and_the_result_is_stored() {
    let mut cluster = Cluster::start().await;
    let id = cluster.run(job("t", [make("a"), Step::Put("key".into()), make("b")])).await.id;
    cluster.crash().await;
    let info = cluster.manager.get(id).await.unwrap();
    assert_eq!((info.state, &info.output, info.requester.as_str()), (State::Done, &json!(3), "tester"));
    assert_eq!(cluster.world.log(), ["a", "b"]);
    assert_eq!(cluster.term.get("key").await.unwrap().unwrap(), "set");
    assert_eq!(event_kinds(&info), ["submitted", "step", "step", "step", "done"]);
    assert!(
        info.detail.as_ref().unwrap().events.iter().all(|event| event.user_metadata == Some(json!({ "steps": 3 })))
    );
}

#[tokio::test(start_paused = true)]
async fn a_refusal_before_any_effect_fails_and_a_later_one_rolls_back() {
    let cluster = Cluster::start().await;
    assert_eq!(cluster.run(job("t", [Step::Put("refuse".into())])).await.state, State::Failed);
    let late = cluster.run(job("t", [make("a"), Step::Put("refuse".into())])).await;
    assert_eq!((late.state, error_of(&late)), (State::RolledBack, "not allowed"));
    assert_eq!(cluster.world.log(), ["a", "undo a"]);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_covers_the_failed_step_under_higher_fences() {
    let cluster = Cluster::start().await;
    cluster.world.fail("b", Fault::Error(StepError::fatal("no room")));
    assert_eq!(cluster.run(job("t", [make("a"), make("b"), make("c")])).await.state, State::RolledBack);
    assert_eq!(cluster.world.log(), ["a", "undo b", "undo a"]);
    let fences: Vec<_> = cluster.world.0.lock().fences.iter().map(|fence| (fence.sequence, fence.floor)).collect();
    assert_eq!(fences, [(1, 1), (2, 2), (3, 3), (4, 3)]);
}

#[tokio::test(start_paused = true)]
async fn the_floor_stays_at_a_call_that_is_still_out() {
    let cluster = Cluster::start().await;
    cluster.hang_at("slow", job("a", [make("slow")])).await;
    cluster.run(job("b", [make("quick")])).await;
    let last = *cluster.world.0.lock().fences.last().unwrap();
    assert_eq!((last.sequence, last.floor), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn retries_run_out_into_a_pause_that_the_resource_ends() {
    let cluster = Cluster::start().await;
    cluster.world.fail("a", Fault::Error(StepError::unreachable("node 1", "down")));
    let id = cluster.submit(job("t", [make("a")])).await;
    assert!(cluster.reaches(id, State::Retrying).await.next_attempt_ms.is_some());
    let paused = cluster.reaches(id, State::Paused).await;
    assert_eq!((paused.attempts, error_of(&paused)), (3, "down (tried 3 times)"));
    assert_eq!(Vec::from_iter(cluster.manager.awaited()), ["node 1"]);

    cluster.world.heal();
    cluster.manager.wake("node 1");
    assert_eq!(cluster.end(id).await.state, State::Done);
    assert_eq!(cluster.world.log(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_outlasts_its_time_out_is_tried_again() {
    let cluster = Cluster::start().await;
    let id = cluster.hang_at("a", job("t", [make("a")])).await;
    assert!(error_of(&*cluster.reaches(id, State::Retrying).await).contains("within 30s"));
    cluster.world.heal();
    assert_eq!(cluster.end(id).await.state, State::Done);
}

#[tokio::test(start_paused = true)]
async fn a_panic_stops_that_procedure_alone() {
    let cluster = Cluster::start().await;
    cluster.world.fail("a", Fault::Panic);
    let id = cluster.submit(job("t", [make("a")])).await;
    assert_eq!(error_of(&*cluster.reaches(id, State::Paused).await), "it panicked: a blew up");
    assert_eq!(cluster.run(job("u", [make("b")])).await.state, State::Done);
    cluster.world.heal();
    cluster.manager.resume(id, "ann").await.unwrap();
    cluster.end(id).await;
    assert_eq!(cluster.world.log(), ["b", "a"]);
}

#[tokio::test(start_paused = true)]
async fn a_fatal_error_with_no_way_back_pauses() {
    let cluster = Cluster::start().await;
    cluster.world.fail("b", Fault::Error(StepError::fatal("no")));
    let committed = cluster.submit(job("t", [make("a"), Step::Commit, make("b")])).await;
    let irreversible = cluster.submit(Job { irreversible: true, ..job("u", [make("b")]) }).await;
    assert!(!cluster.reaches(committed, State::Paused).await.cancellable);
    assert!(!cluster.reaches(irreversible, State::Paused).await.cancellable);
    assert_eq!(cluster.world.log(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_undo_pauses_and_resumes_as_an_undo() {
    let mut cluster = Cluster::start().await;
    cluster.world.fail("b", Fault::Error(StepError::fatal("no")));
    cluster.world.fail("undo a", Fault::Error(StepError::fatal("stuck")));
    let id = cluster.submit(job("t", [make("a"), make("b")])).await;
    assert_eq!(error_of(&*cluster.reaches(id, State::Paused).await), "the rollback failed: stuck");
    cluster.crash().await;
    cluster.world.heal();
    cluster.manager.resume(id, "ann").await.unwrap();
    let info = cluster.end(id).await;
    assert_eq!((info.state, error_of(&info)), (State::RolledBack, "no"));
    assert!(cluster.world.made().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_writes_are_too_large_fails_alone_and_writes_nothing() {
    let cluster = Cluster::start().await;
    let keys: Vec<_> = (0..200).map(|number| format!("key{number}")).collect();
    let info = cluster.run(job("t", [make("a"), Step::Put(keys.join(" ")), make("b")])).await;
    assert_eq!(info.state, State::RolledBack);
    assert!(error_of(&info).contains("too large"));
    assert_eq!(cluster.world.log(), ["a", "undo a"]);
    assert!(cluster.term.scan("key").await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn news_of_a_later_leader_ends_the_term_and_undoes_nothing() {
    let mut cluster = Cluster::start().await;
    cluster.world.fail("b", Fault::Error(StepError::superseded("term 1 is over")));
    let id = cluster.submit(job("t", [make("a"), make("b")])).await;
    assert!(matches!(cluster.manager.wait(id).await, Err(Error::TermEnded)));
    assert!(matches!(cluster.manager.get(id).await, Err(Error::TermEnded)));
    cluster.world.heal();
    cluster.crash().await;
    assert_eq!(cluster.end(id).await.state, State::Done);
    assert_eq!(cluster.world.log(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_procedure_that_starts_in_memory_and_ends_there_costs_one_commit() {
    let cluster = Cluster::start().await;
    let before = cluster.term.stats();
    cluster.run(Job { in_memory: true, ..job("t", []) }).await;
    let after = cluster.term.stats();
    assert_eq!((after.transactions - before.transactions, after.reads - before.reads), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_type_without_a_loader_is_refused() {
    let mut cluster = Cluster::start().await;
    cluster.elect().await;
    cluster.resume_with(Registry::new()).await;
    assert!(matches!(cluster.try_submit(job("t", []), Submission::new()).await, Err(Error::Invalid { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_procedure_goes_on_as_another_type_if_that_has_a_loader() {
    let mut cluster = Cluster::start().await;
    let id = cluster.hang_at("a", job("t", [Step::Become("Successor".into()), make("a")])).await;
    cluster.crash().await;
    cluster.world.heal();
    let info = cluster.end(id).await;
    assert_eq!((info.state, info.type_name.as_str()), (State::Done, "Successor"));
    assert_eq!(cluster.run(job("t", [Step::Become("Stranger".into())])).await.state, State::RolledBack);
}
