//! One seed: a storm of requests and faults, then healing, then the checks, and last a fault of storage.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{join, join_all, join4};
use tokio::time::{sleep, timeout};

use crate::workload::Workload;
use crate::world::Weather;
use crate::{Cluster, Followers, Sabotage, Setup, check, storage};

const CLIENTS: usize = 4;
const REQUESTS_PER_CLIENT: usize = 8;
/// The storm ends when the clients are through, or after this long.
const LONGEST_STORM: Duration = Duration::from_secs(60);
/// Some seeds keep dropped tables only this long, so that purges run in the storm.
const BRIEFLY: Duration = Duration::from_secs(3);
/// Every call that was held has arrived by then, and every call that hangs has timed out.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(11);

pub struct Report {
    /// Empty if the seed passes.
    pub violations: Vec<String>,
    /// Empty unless it was asked for.
    pub trace: Vec<String>,
    /// How often each noteworthy thing happened.
    pub coverage: BTreeMap<String, u64>,
}

/// Runs one seed, which decides everything. Give each call a runtime of its own.
pub async fn simulate(seed: u64, sabotage: Option<Sabotage>, traced: bool) -> Report {
    let mut setup = Setup { seed, sabotage, traced, ..Setup::default() };
    setup.options.keep_dropped = [Duration::ZERO, BRIEFLY, Duration::from_secs(86_400)][seed as usize % 3];
    let cluster = Cluster::start_with(setup).await;
    let workload = Workload::new(&cluster);
    cluster
        .set_followers(Followers { keep_catalog: !seed.is_multiple_of(4), suspicions: [0, 30][seed as usize / 4 % 2] });
    let run = async {
        storm(&cluster, &workload).await;
        if cluster.violations().is_empty() {
            calm(&cluster, &workload).await;
            workload.heal().await?;
            // A new leader tries every purge again.
            cluster.fail_over().await;
            sleep(2 * BRIEFLY).await;
            workload.resume_all().await?;
            check::everything(&cluster, &workload.history).await;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        biased;
        outcome = run => outcome,
        () = workload.watch_catalog() => Err("the watcher stopped".to_owned()),
    };
    let is_sound = outcome.is_ok() && sabotage.is_none() && cluster.violations().is_empty();
    let outcome = if is_sound { storage::befall(&cluster).await } else { outcome };
    report(&cluster, outcome)
}

pub(crate) fn report(cluster: &Cluster, outcome: Result<(), String>) -> Report {
    let journal = &mut cluster.world.lock().journal;
    outcome.unwrap_or_else(|failure| journal.violation(failure));
    Report {
        violations: std::mem::take(&mut journal.violations),
        trace: journal.trace.take().unwrap_or_default(),
        coverage: std::mem::take(&mut journal.coverage),
    }
}

async fn storm(cluster: &Cluster, workload: &Workload<'_>) {
    workload.furnish().await;
    let weather = Weather::random(&mut cluster.world.lock().random);
    cluster.world.lock().weather = weather;
    cluster.world.lock().journal.note(format_args!("{weather:?}"));
    let clients = join_all((0..CLIENTS).map(|_| workload.client(REQUESTS_PER_CLIENT)));
    tokio::select! {
        biased;
        _ = timeout(LONGEST_STORM, clients) => {}
        _ = join(workload.read_revisions(), join4(workload.nemesis(), workload.operator(), workload.mover(), workload.take_sequence_values())) => {}
    }
}

pub(crate) async fn calm(cluster: &Cluster, workload: &Workload<'_>) {
    cluster.set_latency(0);
    cluster.world.lock().followers.suspicions = 0;
    workload.restore_nodes();
    sleep(LONGEST_DELAY).await;
}
