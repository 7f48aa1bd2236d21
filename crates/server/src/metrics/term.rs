//! The gauges that only the leader has.

use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;

use metasrv_catalog::job::{ActorState, ActorStatus};
use metasrv_ddl::{JobSighting, NodeInfo};
use metasrv_procedure::Stats;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::leadership::LeaderServices;
use crate::limits::MAX_NAMED_JOBS;

type Gauges = Family<[(&'static str, String); 1], Gauge<f64, AtomicU64>>;

/// Registers nothing if the term has ended.
pub(super) fn register(
    LeaderServices { term, leader, .. }: &LeaderServices,
    registry: &mut Registry,
) -> metasrv_ddl::Result<()> {
    let (stats, nodes, jobs) = (leader.procedures().stats()?, leader.nodes()?, leader.jobs_last_seen()?);
    let lost: usize = leader.removed_hosts()?.iter().map(|(_, regions)| regions).sum();
    let faults = ConstGauge::new(leader.known_findings()?.len());
    registry.register(
        "storage_faults",
        "Stores, nodes and regions that are known to be behind, doubled or damaged",
        faults,
    );
    registry.register("leader_term", "The current term, which rises at each election", ConstGauge::new(term.number()));
    let stalled = ConstGauge::new(i64::from(term.trouble().is_some()));
    registry.register("store_stalled", "1 while the leader's commits fail, else 0", stalled);
    register_procedures(&stats, registry);
    register_nodes(&nodes, lost, registry);
    register_jobs(&jobs, registry);
    let fleets = leader.fleets_last_seen()?;
    let shards = || fleets.iter().flat_map(|fleet| &fleet.shards);
    let count = |state| (state, shards().filter(|shard| shard.standing.name() == state).count() as f64);
    let counts = gauges("state", ["current", "behind", "drifted", "unreachable"].map(count));
    registry.register("shards", "The shards of fleets, as they were last seen", counts);
    Ok(())
}

fn register_procedures(stats: &Stats, registry: &mut Registry) {
    let counts = stats.live.iter().map(|live| (live.state, live.count as f64));
    registry.register("procedures", "Procedures that have not ended", gauges("state", counts));
    let ages = stats.live.iter().map(|live| (live.state, live.oldest.map_or(0., |(_, age)| age.as_secs_f64())));
    let help = "How long ago the oldest procedure now in each state was submitted";
    registry.register("procedure_oldest_age_seconds", help, gauges("state", ages));
    let help = "Poisons left by procedures that have ended";
    registry.register("poisons", help, ConstGauge::new(stats.poisons));
    registry.register("history_procedures", "Finished procedures that are kept", ConstGauge::new(stats.history));
}

fn register_nodes(nodes: &[NodeInfo], lost_regions: usize, registry: &mut Registry) {
    let mut counts = [("live", 0.), ("dead", 0.)];
    let mut regions = [("live", 0.), ("dead", 0.), ("lost", lost_regions as f64)];
    for node in nodes {
        counts[usize::from(!node.alive)].1 += 1.;
        regions[usize::from(!node.alive)].1 += node.regions as f64;
    }
    registry.register("nodes", "Datanodes", gauges("state", counts));
    registry.register("regions", "Regions, by the state of their datanode", gauges("state", regions));
}

fn register_jobs(jobs: &[JobSighting], registry: &mut Registry) {
    let state = |(_, actor): &JobSighting| match actor.as_ref().map(|actor| actor.state) {
        Some(ActorState::Snapshotting) => "snapshotting",
        Some(ActorState::Running) => "running",
        _ => "stopped",
    };
    let count = |wanted| (wanted, jobs.iter().filter(|job| state(job) == wanted).count() as f64);
    registry.register("jobs", "Stream jobs", gauges("state", ["snapshotting", "running", "stopped"].map(count)));
    let working = jobs.iter().filter(|job| state(job) != "stopped").filter_map(|(_, actor)| actor.as_ref());
    let held_up = working.filter(|actor| actor.error.is_some()).count();
    registry.register("jobs_held_up", "Jobs that are not stopped, and wait for something", ConstGauge::new(held_up));
    let measured = || jobs.iter().filter_map(|(job, actor)| Some((job, actor.as_ref().filter(|it| !it.is_stale)?)));
    let worst = |bytes: fn(&ActorStatus) -> u64| {
        gauges("name", largest(measured().map(|(job, actor)| (&job.name, bytes(actor)))))
    };
    let help = "How far a job is behind, for the jobs that are furthest";
    registry.register("job_lag_bytes", help, worst(|actor| actor.lag_bytes));
    let help = "The log that a job's slot keeps at its source, for the jobs that keep most";
    registry.register("job_retained_wal_bytes", help, worst(|actor| actor.retained_wal_bytes));
}

/// Bounds a label that users name. Ties go by name, so that idle jobs do not take turns.
fn largest<N: Ord>(values: impl Iterator<Item = (N, u64)>) -> impl Iterator<Item = (N, f64)> {
    let mut values: Vec<_> = values.map(|(name, value)| (Reverse(value), name)).collect();
    values.sort_unstable();
    values.into_iter().take(MAX_NAMED_JOBS).map(|(Reverse(value), name)| (name, value as f64))
}

fn gauges(label: &'static str, values: impl IntoIterator<Item = (impl ToString, f64)>) -> Gauges {
    let family = Gauges::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name.to_string())]).set(value);
    }
    family
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_that_lag_most_are_named() {
        let lags = (0..10 * MAX_NAMED_JOBS).rev().map(|name| (name, if name == 333 { 9 } else { 0 }));
        let named: Vec<_> = largest(lags).collect();
        assert_eq!(named.len(), MAX_NAMED_JOBS);
        assert_eq!(named[..3], [(333, 9.), (0, 0.), (1, 0.)]);
    }
}
