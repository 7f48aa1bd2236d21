use std::time::Duration;

use metasrv_procedure::*;

use crate::support::*;

async fn listed(cluster: &Cluster, adjust: impl FnOnce(&mut Filter)) -> Vec<ProcedureId> {
    let mut filter = Filter::default();
    adjust(&mut filter);
    cluster.manager.list(&filter).await.unwrap().iter().map(|info| info.id).collect()
}

#[tokio::test(start_paused = true)]
async fn a_request_id_names_one_procedure_while_live_finished_and_after_a_crash() {
    let mut cluster = Cluster::start().await;
    let request = || Submission::new().request_id("r/1");
    cluster.world.fail("a", Fault::Hang);
    let id = cluster.try_submit(job("t", [make("a")]), request()).await.unwrap();
    for stage in 0..4 {
        assert_eq!(cluster.try_submit(job("t", [make("a")]), request()).await.unwrap(), id);
        assert!(matches!(
            cluster.try_submit(job("t", [make("b")]), request()).await,
            Err(Error::RequestIdReused { .. })
        ));
        if stage == 1 {
            cluster.world.heal();
            cluster.end(id).await;
        } else {
            cluster.crash().await;
        }
    }
    assert_eq!(cluster.world.log(), ["a"]);
    assert!(matches!(
        cluster.try_submit(job("t", []), Submission::new().request_id("")).await,
        Err(Error::Invalid { .. })
    ));
}

#[tokio::test(start_paused = true)]
async fn lists_are_newest_first_filtered_and_paged() {
    let mut cluster = Cluster::start().await;
    let first = cluster.run(job("t", [])).await.id;
    let live = cluster.hang_at("a", job("u", [make("a")])).await;
    cluster.crash().await;
    let failed = cluster.run(job("t", [Step::Put("refuse".into())])).await;
    assert_eq!(listed(&cluster, |_| {}).await, [failed.id, live, first]);
    assert_eq!(listed(&cluster, |filter| filter.subject = Some("t".into())).await, [failed.id, first]);
    assert_eq!(listed(&cluster, |filter| filter.state = Some(State::Done)).await, [first]);
    assert_eq!(listed(&cluster, |filter| (filter.before, filter.limit) = (Some(failed.sequence), 1)).await, [live]);
}

#[tokio::test(start_paused = true)]
async fn history_is_bounded_by_count_and_by_age() {
    let cluster =
        Cluster::with(|options| (options.history_count, options.history_age) = (3, Duration::from_secs(60))).await;
    let mut ids = Vec::new();
    for number in 0..120 {
        ids.push(cluster.try_submit(job("", []), Submission::new().request_id(number.to_string())).await.unwrap());
        cluster.end(ids[number]).await;
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(listed(&cluster, |_| {}).await, [ids[119], ids[118], ids[117]]);
    tokio::time::sleep(Duration::from_secs(60)).await;
    let keys: Vec<_> = cluster.term.scan("procedure/").await.unwrap().into_iter().map(|(key, _)| key).collect();
    assert_eq!(keys, ["procedure/counters"]);
}

#[tokio::test(start_paused = true)]
async fn events_are_bounded_and_an_operators_outlast_retries() {
    let cluster =
        Cluster::with(|options| (options.max_attempts, options.max_backoff) = (200, options.min_backoff)).await;
    let id = cluster.hang_at("a", job("t", [make("a")])).await;
    cluster.manager.pause(id, "ann").await.unwrap();
    cluster.world.fail("a", Fault::Error(StepError::retry("busy")));
    cluster.manager.resume(id, "ann").await.unwrap();
    let info = cluster.reaches(id, State::Paused).await;
    assert_eq!(event_kinds(&info).len(), limits::MAX_EVENTS);
    assert_eq!(event_kinds(&info)[..4], ["submitted", "paused", "resumed", "retry"]);
    assert!(info.detail.as_ref().unwrap().dropped_events > 100);
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumed_in_another_term_or_left_behind_sees_each_end_once() {
    let mut cluster = Cluster::start().await;
    cluster.run(job("", [])).await;
    let cursor = cluster.manager.watch(None).await.unwrap().cursor();
    let mut ended = vec![cluster.run(job("", [])).await.id];
    cluster.crash().await;
    let mut watch = cluster.manager.watch(Some(cursor)).await.unwrap();
    // More updates than a watcher's buffer holds.
    for _ in 0..2_500 {
        ended.push(cluster.run(job("", [])).await.id);
    }
    let mut seen = Vec::new();
    while let Ok(update) = tokio::time::timeout(Duration::from_secs(1), watch.next()).await {
        seen.extend(Some(update.unwrap().procedure).filter(|info| info.state.is_finished()).map(|info| info.id));
    }
    assert_eq!(seen, ended);
}

#[tokio::test(start_paused = true)]
async fn history_is_bounded_by_size() {
    let cluster = Cluster::with(|options| options.history_bytes = 250_000).await;
    let mut ids = Vec::new();
    for _ in 0..4 {
        ids.push(cluster.run(job("", [Step::Lift("x".repeat(100_000))])).await.id);
    }
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(listed(&cluster, |_| {}).await, [ids[3], ids[2]]);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_result_is_listed_with_its_state() {
    let mut cluster = Cluster::start().await;
    let id = cluster.run(job("", [])).await.id;
    let mut batch = kv::WriteBatch::new();
    batch.put(format!("procedure/finished/{id}"), "garbage");
    cluster.term.commit(batch).await.unwrap();
    cluster.crash().await;
    let listed = cluster.manager.list(&Filter::default()).await.unwrap();
    assert_eq!((listed[0].id, listed[0].state), (id, State::Done));
    assert!(error_of(&listed[0]).contains("cannot read"));
}
