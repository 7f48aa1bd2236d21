use metasrv_procedure::kv::Term;
use metasrv_procedure::testing::{Mishap, Scenario, at_every_write};
use metasrv_procedure::*;

use crate::support::*;

struct Expect {
    world: World,
    job: Job,
    state: State,
    made: Vec<&'static str>,
    /// The most times that any effect may happen.
    repeats: usize,
}

fn expect(job: Job, state: State, made: &[&'static str]) -> Expect {
    let world = World::default();
    world.fail("doomed", Fault::Error(StepError::fatal("no")));
    Expect { world, job, state, made: made.to_vec(), repeats: 2 }
}

#[async_trait]
impl Scenario for Expect {
    type Procedure = Scripted;

    async fn registry(&mut self, _term: &Term) -> Registry {
        self.world.registry()
    }

    fn procedure(&self) -> Scripted {
        self.world.scripted(self.job.clone())
    }

    async fn check(&mut self, outcome: &ProcedureInfo, term: &Term, mishap: Option<Mishap>) {
        assert_eq!(outcome.state, self.state, "{mishap:?}");
        assert_eq!(self.world.made(), self.made, "{mishap:?}");
        let log = self.world.log();
        assert!(log.iter().all(|effect| log.iter().filter(|e| *e == effect).count() <= self.repeats), "a step repeats");
        assert!(term.scan("procedure/live/").await.unwrap().is_empty());
        assert!(term.scan("procedure/poison/").await.unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_procedure_finishes_whatever_happens_to_any_write() {
    for (in_memory, writes) in [(false, 6), (true, 5)] {
        let job = Job { in_memory, poisons: vec!["t".into()], ..job("t", [make("a"), Step::Commit, make("b")]) };
        assert_eq!(at_every_write(|| expect(job.clone(), State::Done, &["a", "b"])).await, writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_finishes_whatever_happens_to_any_write() {
    assert_eq!(at_every_write(|| expect(job("t", [make("a"), make("doomed")]), State::RolledBack, &[])).await, 5);
}

#[tokio::test(start_paused = true)]
async fn children_finish_whatever_happens_to_any_write() {
    let child = |name| Job { in_memory: true, ..job(name, [make(name)]) };
    let family = job("t", [Step::Spawn(vec![child("a"), child("b"), child("c")], 2), Step::Spawn(vec![child("d")], 1)]);
    assert!(at_every_write(|| expect(family.clone(), State::Done, &["a", "b", "c", "d"])).await > 8);
    let stopped = job("", [Step::Spawn(vec![child("a"), child("doomed"), child("c")], 1)]);
    assert!(at_every_write(|| expect(stopped.clone(), State::Partial, &["a"])).await > 8);
}

#[tokio::test(start_paused = true)]
#[should_panic(expected = "a step repeats")]
async fn the_kit_exposes_a_step_that_must_not_run_twice() {
    at_every_write(|| Expect { repeats: 1, ..expect(job("t", [make("a")]), State::Done, &["a"]) }).await;
}
