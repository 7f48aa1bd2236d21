//! Keeping every job's actor running. Actors live in memory, so the leader looks at them and restarts what is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use metasrv_catalog::Route;
use metasrv_catalog::job::{ActorState, ActorStatus, Job, JobError};
use metasrv_plan::table_key;
use metasrv_procedure::{Manager, Submission};
use metasrv_types::{JobId, NodeId};
use tokio::time::Instant;

use super::restart_job::{Actors, Restart, RestartJob, actor_of, needs_restart};
use crate::common::shell_word;
use crate::limits::CONCURRENT_CALLS;
use crate::state::{JobSighting, TermState};
use crate::{Result, datanodes};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// Keeps a job that will not start from flooding history.
const RESTART_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct JobInfo {
    pub job: Arc<Job>,
    /// What its actor says, or why there is none.
    pub status: Result<ActorStatus, JobError>,
}

/// An actor with nothing to write does not notice that a region is gone, so the leader adds what it knows.
fn reported_actor(
    state: &TermState,
    job: &Job,
    by_node: &BTreeMap<NodeId, Actors>,
    alive: &BTreeSet<NodeId>,
) -> Option<ActorStatus> {
    let mut actor = actor_of(job, by_node.get(&job.node)?.as_ref().ok()?)?.clone();
    let mut routes = job.state_tables().flat_map(|it| it.table.routes.iter().map(move |route| (it.table, route)));
    if let Some((table, Route { region, node })) = routes.find(|(_, route)| !alive.contains(&route.node)) {
        let (fate, fix) = match state.nodes.address(*node) {
            Some(_) => ("is down", "Start that node, and the job goes on by itself"),
            None => ("was removed", "The region is lost. Run: metasrv verify"),
        };
        let cause = format!("region {region} of {} is on node {node}, which {fate}", table.name);
        (actor.state, actor.error) = (ActorState::Stopped, Some(JobError { cause, fix: fix.into() }));
        // A sink's lag lies in its regions, and a reader's at its source.
        actor.is_stale |= job.sink().is_some();
    }
    Some(actor)
}

/// Every job, with its actor if the supervisor has seen one lately. The supervisor waits while the store does.
pub(crate) fn jobs_last_seen(state: &TermState) -> Vec<JobSighting> {
    let (jobs, seen) = (state.jobs_with_actors(), state.actors_last_seen.lock());
    let is_recent = |at: &Instant| at.elapsed() < 2 * (state.options.node_timeout + LOOK_INTERVAL);
    let actor = |job: &Job| seen.as_ref().filter(|(at, _)| is_recent(at))?.1.get(&job.id).cloned();
    jobs.into_iter().map(|job| (job.clone(), actor(&job))).collect()
}

/// Asks the live nodes that should run these jobs.
async fn look_at(state: &TermState, jobs: &[Arc<Job>]) -> BTreeMap<NodeId, Actors> {
    let alive = state.nodes.alive_for_jobs();
    let nodes: BTreeSet<NodeId> = jobs.iter().map(|job| job.node).filter(|node| alive.contains(node)).collect();
    let looks = futures::stream::iter(nodes).map(|node| async move { (node, datanodes::actors_on(state, node).await) });
    looks.buffered(CONCURRENT_CALLS).collect().await
}

pub(crate) async fn jobs(state: &TermState, procedures: &Manager) -> Result<Vec<JobInfo>> {
    let mut jobs = state.jobs_with_actors();
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    let actors = look_at(state, &jobs).await;
    let (locks, poisons) = (procedures.locks()?, procedures.poisons()?);
    let absence = |job: &Job| {
        let (key, node) = (table_key(&job.name), job.node);
        let (cause, fix) = if let Some(lock) = locks.iter().find(|lock| lock.key == key && lock.held && lock.exclusive)
        {
            (
                format!("procedure {} is changing it", lock.procedure_id),
                format!("See: metasrv procedure show {}", lock.procedure_id),
            )
        } else if let Some(poison) = poisons.iter().find(|poison| poison.key == key) {
            (format!("its table is poisoned: {}", poison.cause), poison.remedy.clone())
        } else if state.is_stopped_by_restore(job.id) {
            let name = shell_word(&job.name.to_string());
            ("it was restored from a backup".into(), format!("Run: metasrv job resume {name}"))
        } else if let Some(Ok(_)) = actors.get(&node) {
            (format!("its actor is not running on node {node}"), "Wait: it is being started".into())
        } else if job.is_movable() {
            (
                format!("node {node} does not answer"),
                "Start that node, or wait until the job moves to a live one".into(),
            )
        } else {
            (format!("node {node}, which has its file, does not answer"), "Start that node, or drop the sink".into())
        };
        JobError { cause, fix }
    };
    let alive = BTreeSet::from_iter(state.nodes.alive());
    let describe = |job: Arc<Job>| {
        let status = reported_actor(state, &job, &actors, &alive);
        JobInfo { status: status.ok_or_else(|| absence(&job)), job }
    };
    Ok(jobs.into_iter().map(describe).collect())
}

pub(crate) struct Supervisor {
    state: Arc<TermState>,
    procedures: Manager,
    restarted: BTreeMap<JobId, Instant>,
}

impl Supervisor {
    pub(crate) fn new(state: Arc<TermState>, procedures: Manager) -> Self {
        Self { state, procedures, restarted: BTreeMap::new() }
    }

    /// Runs for as long as it is polled.
    pub(crate) async fn run(mut self) {
        loop {
            if let Err(error) = self.restart_missing().await {
                tracing::debug!(%error, "cannot supervise jobs just now");
            }
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
    }

    async fn restart_missing(&mut self) -> Result<()> {
        self.restarted.retain(|_, at| at.elapsed() < RESTART_INTERVAL);
        let mut jobs = self.state.jobs_with_actors();
        let actors = look_at(&self.state, &jobs).await;
        let alive = BTreeSet::from_iter(self.state.nodes.alive());
        let seen = jobs.iter().filter_map(|job| Some((job.id, reported_actor(&self.state, job, &actors, &alive)?)));
        *self.state.actors_last_seen.lock() = Some((Instant::now(), seen.collect()));
        jobs.retain(|job| !self.state.is_stopped_by_restore(job.id));
        let alive = self.state.nodes.alive_for_jobs();
        jobs.retain(|job| !self.restarted.contains_key(&job.id) && needs_restart(job, actors.get(&job.node), &alive));
        if jobs.is_empty() {
            return Ok(());
        }
        // Whoever has the job locked may have stopped it on purpose, and a poisoned one waits for its repair.
        let locked = self.procedures.locks()?.into_iter().filter(|lock| lock.exclusive).map(|lock| lock.key);
        let busy: BTreeSet<String> =
            locked.chain(self.procedures.poisons()?.into_iter().map(|poison| poison.key)).collect();
        jobs.retain(|job| {
            !busy.contains(&table_key(&job.name)) && self.state.catalog.read().catalog.job_by_id(job.id) == Some(job)
        });
        self.restarted.extend(jobs.iter().map(|job| (job.id, Instant::now())));
        let restart = |job: &Arc<Job>| {
            self.procedures.submit(
                RestartJob::new(Restart::Recover, job.name.clone(), &self.state),
                Submission::new().requester("the supervisor"),
            )
        };
        futures::future::try_join_all(jobs.iter().map(restart)).await?;
        Ok(())
    }
}
