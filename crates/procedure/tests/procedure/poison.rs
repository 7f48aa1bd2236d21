use std::time::Duration;

use metasrv_procedure::*;

use crate::support::*;

fn touching(keys: &[&str], steps: impl IntoIterator<Item = Step>) -> Job {
    Job { poisons: keys.iter().map(ToString::to_string).collect(), ..job("t", steps) }
}

#[tokio::test(start_paused = true)]
async fn a_poison_is_set_with_the_point_of_no_return_and_cleared_with_the_end() {
    let mut cluster = Cluster::start().await;
    let id = cluster.hang_at("a", touching(&["t"], [Step::Commit, make("a")])).await;
    cluster.crash().await;
    assert_eq!(cluster.manager.poisons().unwrap()[0].procedure_id, id);
    cluster.world.heal();
    cluster.end(id).await;
    cluster.crash().await;
    assert!(cluster.manager.poisons().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_poison_refuses_others_and_keeps_its_procedure_until_it_is_lifted() {
    let mut cluster = Cluster::with(|options| options.history_count = 0).await;
    let poisoner = cluster.run(touching(&["t", "u"], [Step::Commit, Step::GiveUp])).await;
    assert_eq!(poisoner.state, State::Poisoned);
    cluster.crash().await;

    cluster.run(job("t", [Step::Lift("t".into())])).await;
    assert_eq!(cluster.run(touching(&["t"], [])).await.state, State::Done);
    let refused = cluster.run(touching(&["u"], [make("a")])).await;
    assert_eq!(refused.state, State::Failed);
    assert_eq!(error_of(&refused), format!("u is poisoned by procedure {}: it broke. Lift it", poisoner.id));

    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(cluster.manager.list(&Filter::default()).await.unwrap().len(), 1);
    cluster.run(job("t", [Step::Lift("u".into())])).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert!(matches!(cluster.manager.get(poisoner.id).await, Err(Error::NotFound { .. })));
}
