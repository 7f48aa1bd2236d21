use std::sync::Arc;
use std::time::Duration;

use metasrv_procedure::*;
use parking_lot::Mutex;

use crate::support::*;

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Heard {
    ends: Mutex<Vec<(ProcedureId, State, u64)>>,
    from_history: Mutex<Vec<State>>,
    waits_minutes: Mutex<Vec<u64>>,
}

impl Observer for Heard {
    fn ended(&self, procedure: &ProcedureInfo, took: Duration) {
        self.ends.lock().push((procedure.id, procedure.state, took.as_secs() / 60));
    }

    fn found_in_history(&self, state: State, _finished_ms: u64) {
        self.from_history.lock().push(state);
    }

    fn waited_for_locks(&self, waited: Duration) {
        self.waits_minutes.lock().push(waited.as_secs() / 60);
    }
}

fn live(cluster: &Cluster) -> Vec<(State, usize, ProcedureId)> {
    let stats = cluster.manager.stats().unwrap();
    stats.live.iter().filter_map(|live| Some((live.state, live.count, live.oldest?.0))).collect()
}

#[tokio::test(start_paused = true)]
async fn the_observer_hears_each_end_and_only_real_waits() {
    let heard = Arc::new(Heard::default());
    let cluster = Cluster::with(|options| options.observer = heard.clone()).await;
    let holder = cluster.hang_at("a", job("t", [make("a")])).await;
    cluster.manager.pause(holder, "ann").await.unwrap();
    let waiter = cluster.submit(job("t", [make("b")])).await;
    tokio::time::sleep(2 * MINUTE + MINUTE / 2).await;
    cluster.manager.abandon(holder, "ann", "hopeless").await.unwrap();
    cluster.end(waiter).await;
    assert_eq!(*heard.ends.lock(), [(holder, State::Abandoned, 2), (waiter, State::Done, 2)]);
    assert_eq!(*heard.waits_minutes.lock(), [2]);
}

#[tokio::test(start_paused = true)]
async fn stats_follow_states_across_a_crash_and_count_only_poisons_left_behind() {
    let mut cluster = Cluster::start().await;
    let poisoner = Job { poisons: vec!["t".into()], ..job("t", [Step::Commit, make("a")]) };
    let holder = cluster.hang_at("a", poisoner).await;
    let waiters = [cluster.submit(job("t", [make("b")])).await, cluster.submit(job("t", [make("c")])).await];
    assert_eq!(live(&cluster), [(State::Queued, 2, waiters[0]), (State::Running, 1, holder)]);
    assert_eq!(cluster.manager.stats().unwrap().poisons, 0);

    cluster.manager.pause(holder, "ann").await.unwrap();
    cluster.crash().await;
    tokio::time::sleep(MINUTE).await;
    assert_eq!(live(&cluster), [(State::Queued, 2, waiters[0]), (State::Paused, 1, holder)]);
    assert!(cluster.manager.stats().unwrap().live[0].oldest.unwrap().1 >= MINUTE);

    cluster.manager.abandon(holder, "ann", "hopeless").await.unwrap();
    cluster.end(waiters[1]).await;
    let stats = cluster.manager.stats().unwrap();
    assert_eq!((live(&cluster), stats.poisons, stats.history), (vec![], 1, 3));
}

#[tokio::test(start_paused = true)]
async fn a_scan_gives_each_procedure_once_and_reads_history_in_ranges() {
    let mut cluster = Cluster::start().await;
    let mut expected = Vec::new();
    for number in 0..300 {
        expected.push(cluster.run(job("t", [make(&number.to_string())])).await.id);
    }
    cluster.crash().await;
    let ending = cluster.hang_at("a", job("t", [make("a")])).await;
    expected.push(ending);

    let mut scan = cluster.manager.scan().await.unwrap();
    cluster.manager.abandon(ending, "ann", "hopeless").await.unwrap();
    let (reads, mut found) = (cluster.term.stats().reads, Vec::new());
    while let Some(procedure) = scan.next().await.unwrap() {
        assert_eq!(event_kinds(&procedure)[0], "submitted");
        found.push(procedure.id);
    }
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
    // Two pages, and a few reads that look past the last key under ever shorter prefixes.
    assert!(cluster.term.stats().reads - reads < 10);
}

#[tokio::test(start_paused = true)]
async fn the_observer_hears_of_earlier_terms_from_history() {
    let heard = Arc::new(Heard::default());
    let mut cluster = Cluster::with(|options| options.observer = heard.clone()).await;
    cluster.run(job("t", [Step::GiveUp])).await;
    cluster.crash().await;
    cluster.run(job("u", [make("a")])).await;
    cluster.manager.list(&Filter::default()).await.unwrap();
    assert_eq!(*heard.from_history.lock(), [State::Poisoned]);
}

#[tokio::test(start_paused = true)]
async fn sql_outlasts_a_crash_though_no_dump_holds_it_and_lists_cut_it() {
    let mut cluster = Cluster::start().await;
    let long = "é".repeat(limits::MAX_TEXT_BYTES);
    let child = |name: &str| Job { sql: format!("DROP {name}"), ..job("", [make(name)]) };
    cluster.world.fail("a", Fault::Hang);
    let id = cluster.submit(Job { sql: long.clone(), ..job("", [Step::Spawn(vec![child("a"), child("b")], 1)]) }).await;
    cluster.until(id, |info| info.children_total == 2).await;
    cluster.crash().await;
    cluster.world.heal();
    assert_eq!(*cluster.end(id).await.detail.as_ref().unwrap().sql, long);

    cluster.crash().await;
    let listed = cluster.manager.list(&Filter::default()).await.unwrap();
    let texts: Vec<_> = listed.iter().map(|info| info.sql.as_str()).collect();
    assert_eq!(texts, ["DROP b", "DROP a", &format!("{}…", &long[..limits::MAX_TEXT_BYTES])]);
}

#[tokio::test(start_paused = true)]
async fn progress_shows_only_while_its_step_runs() {
    let cluster = Cluster::start().await;
    let mut watch = cluster.manager.watch(None).await.unwrap();
    cluster.world.fail("a", Fault::Hang);
    let id = cluster.submit(job("t", [Step::Report("a".into(), 3, 10), make("b")])).await;
    let reported = Some(Progress { done: 3, total: 10 });
    while watch.next().await.unwrap().procedure.progress != reported {}
    assert_eq!(cluster.manager.get(id).await.unwrap().progress, reported);
    assert_eq!(cluster.manager.list(&Filter::default()).await.unwrap()[0].progress, reported);

    cluster.world.heal();
    cluster.world.fail("b", Fault::Hang);
    assert_eq!(cluster.until(id, |info| info.step == "b").await.progress, None);
}
