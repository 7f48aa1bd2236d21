//! Large procedures, a full house, and stored records that are damaged at random.

use std::sync::mpsc;
use std::time::Duration;

use metasrv_procedure::kv::{Candidate, Store, WriteBatch};
use metasrv_procedure::limits::MAX_DUMP_BYTES;
use metasrv_procedure::*;
use metasrv_testing::{Mutator, PATIENCE};

use crate::support::*;

/// Its one step computes until a task that it spawns has run.
struct Busy {
    dump_bytes: usize,
}

#[async_trait]
impl Procedure for Busy {
    fn type_name(&self) -> &str {
        "Busy"
    }

    fn step(&self) -> &str {
        "compute"
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    async fn execute(&mut self, _: &mut Context) -> Result<Status, StepError> {
        let (ran, has_run) = mpsc::channel();
        tokio::spawn(async move { ran.send(()) });
        has_run.recv_timeout(PATIENCE).map_err(StepError::fatal)?;
        Ok(Status::done(()))
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(1, &"x".repeat(self.dump_bytes))
    }
}

async fn submit_busy(dump_bytes: usize) -> Result<State> {
    let term = Store::memory().campaign(&Candidate::new("test").lease_ttl(PATIENCE * 2)).await.unwrap();
    let registry = Registry::new().register("Busy", move |_| Ok(Busy { dump_bytes }));
    let manager = Manager::start(term, registry, Options::default()).await?;
    Ok(manager.wait(manager.submit(Busy { dump_bytes }, Submission::new()).await?).await?.state)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_large_procedure_leaves_the_only_worker_to_other_tasks() {
    assert_eq!(submit_busy(1 << 20).await.unwrap(), State::Done);
}

#[tokio::test]
async fn a_dump_past_the_limit_is_refused() {
    let refusal = submit_busy(MAX_DUMP_BYTES).await.unwrap_err();
    assert!(refusal.to_string().contains("cannot store the procedure"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn running_and_waiting_procedures_are_bounded_apart() {
    let cluster = Cluster::with(|options| (options.max_running, options.max_queued) = (2, 2)).await;
    for key in ["t", "u"] {
        cluster.hang_at("a", job(key, [make("a")])).await;
        cluster.submit(job(key, [])).await;
    }
    for (key, words) in [("v", "2 procedures are running"), ("t", "2 procedures already wait for locks")] {
        let refusal = cluster.try_submit(job(key, []), Submission::new()).await.unwrap_err();
        assert!(matches!(&refusal, Error::Overloaded { message } if message.contains(words)), "{refusal}");
    }
}

/// A term on a store with a live procedure, a finished one, and a poison, of which one key is damaged.
async fn damaged_store(mutator: &mut Mutator) -> (Cluster, [ProcedureId; 2], String) {
    let mut cluster = Cluster::start().await;
    let poisoner = Job { poisons: vec!["p".into()], ..job("p", [make("b"), Step::Commit, Step::GiveUp]) };
    let finished = cluster.try_submit(poisoner, Submission::new().request_id("first")).await.unwrap();
    cluster.end(finished).await;
    let live = cluster.hang_at("a", job("t", [Step::Put("k".into()), make("a")])).await;
    cluster.elect().await;
    cluster.world.heal();
    let mut stored = cluster.term.scan("procedure/").await.unwrap();
    stored.retain(|(key, _)| key != "procedure/counters");
    let (key, intact) = mutator.pick(&stored);
    let damaged = mutator.json(str::from_utf8(intact).unwrap());
    let mut batch = WriteBatch::new();
    batch.put(key, damaged.clone());
    cluster.term.commit(batch).await.unwrap();
    (cluster, [live, finished], format!("{key} = {damaged}"))
}

#[tokio::test(start_paused = true)]
async fn a_damaged_record_is_read_or_named_and_stops_no_other_work() {
    for mut mutator in Mutator::seeds(500) {
        let (mut cluster, ids, case) = damaged_store(&mut mutator).await;
        cluster.manager = match Manager::start(cluster.term.clone(), cluster.world.registry(), Options::default()).await
        {
            Ok(manager) => manager,
            Err(Error::Unreadable { key, .. }) if key.starts_with("procedure/poison/") => continue,
            Err(error) => panic!("{error}: {case}"),
        };
        tokio::time::sleep(Duration::from_millis(100)).await;
        let listed = cluster.manager.list(&Filter::default()).await;
        assert!(matches!(listed, Ok(_) | Err(Error::Unreadable { .. })), "{listed:?}: {case}");
        for id in ids {
            let error = cluster.manager.get(id).await.ok().and_then(|info| info.error.clone());
            assert!(error.is_none_or(|error| !error.contains("panicked")), "{case}");
        }
        assert_eq!(cluster.run(job("other", [])).await.state, State::Done, "{case}");
        cluster.term.end();
    }
}
