use metasrv_procedure::kv::Term;
use metasrv_procedure::testing::{Mishap, Scenario, at_every_write, cancel_at_every_write};
use metasrv_procedure::*;

use crate::support::*;

fn saga(names: &[&str], then: &[Step]) -> Job {
    let children = Step::Spawn(names.iter().map(|name| job(name, [make(name)])).collect(), 1);
    Job { is_saga: true, poisons: vec!["t".into()], ..job("t", [&[children], then].concat()) }
}

struct AllOrNothing(World, Job);

fn all_or_nothing(job: &Job) -> AllOrNothing {
    let world = World::default();
    world.fail("doomed", Fault::Error(StepError::fatal("no room")));
    AllOrNothing(world, job.clone())
}

#[async_trait]
impl Scenario for AllOrNothing {
    type Procedure = Scripted;

    async fn registry(&mut self, _term: &Term) -> Registry {
        self.0.registry()
    }

    fn procedure(&self) -> Scripted {
        self.0.scripted(self.1.clone())
    }

    async fn check(&mut self, outcome: &ProcedureInfo, _term: &Term, mishap: Option<Mishap>) {
        let expected = if outcome.state == State::Done { (State::Done, 3) } else { (State::RolledBack, 0) };
        assert_eq!((outcome.state, self.0.made().len()), expected, "{mishap:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_saga_is_undone_whatever_happens_to_any_write() {
    for job in [saga(&["a", "b", "doomed", "c"], &[]), saga(&["a", "b"], &[make("doomed")])] {
        assert!(at_every_write(|| all_or_nothing(&job)).await > 10);
        cancel_at_every_write(|| all_or_nothing(&job)).await;
    }
    assert!(cancel_at_every_write(|| all_or_nothing(&saga(&["a", "b"], &[Step::Commit, make("c")]))).await > 8);
}

#[tokio::test(start_paused = true)]
async fn only_its_own_point_of_no_return_makes_a_cancel_too_late() {
    for (then, answer, made) in
        [(&[make("c")][..], Cancellation::WillUndo, 0), (&[Step::Commit, make("c")], Cancellation::TooLate, 3)]
    {
        let cluster = Cluster::start().await;
        let id = cluster.hang_at("c", saga(&["a", "b"], then)).await;
        assert_eq!(cluster.manager.cancel(id, "ann").await.unwrap(), answer);
        cluster.world.heal();
        assert_eq!((cluster.end(id).await.state == State::Done, cluster.world.made().len()), (made > 0, made));
    }
}

#[tokio::test(start_paused = true)]
async fn a_compensation_that_fails_pauses_the_saga_until_it_is_resumed() {
    let mut cluster = Cluster::start().await;
    ["c", "undo a"].iter().for_each(|name| cluster.world.fail(name, Fault::Error(StepError::fatal("no room"))));
    let id = cluster.submit(saga(&["a", "b"], &[make("c")])).await;
    let paused = cluster.reaches(id, State::Paused).await;
    assert!(error_of(&paused).starts_with("the rollback failed") && error_of(&paused).ends_with("no room"));
    assert_eq!(cluster.world.made(), ["a"]);
    cluster.crash().await;
    cluster.world.heal();
    cluster.manager.resume(id, "ann").await.unwrap();
    assert_eq!((cluster.end(id).await.state, cluster.world.made().len()), (State::RolledBack, 0));
}

#[tokio::test(start_paused = true)]
async fn a_child_that_leaves_something_in_doubt_makes_the_saga_partial() {
    let broken = Job { is_saga: true, ..job("t", [Step::Spawn(vec![job("a", [Step::GiveUp])], 1)]) };
    assert_eq!(Cluster::start().await.run(broken).await.state, State::Partial);
}
