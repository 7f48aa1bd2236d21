//! Removing what jobs leave on datanodes and sources, after a drop, a replace or an undo.

use std::sync::Arc;

use metasrv_catalog::Route;
use metasrv_catalog::job::{Job, StreamAction};
use metasrv_procedure::Context;
use metasrv_types::{JobId, NodeId, RegionId, StateTableId};
use serde::{Deserialize, Serialize};

use super::errors::{Answer, CallError};
use super::jobs::{detach, stop_actors, try_all};
use crate::state::TermState;

/// It is stored in dumps and poisons, so that whoever comes next can finish it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Cleanup {
    /// Jobs that go whole: their actors, their state tables, and their hold on the outside.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) dropped: Vec<Arc<Job>>,
    /// The same, for jobs that never came to be. Their output goes too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) undone: Vec<Arc<Job>>,
    /// Jobs whose actors go, with these of their state tables.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) retired: Vec<(Arc<Job>, Vec<StateTableId>)>,
    /// Readers whose slots no successor takes over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) disconnected: Vec<Arc<Job>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) temporary: Vec<JobId>,
}

impl Cleanup {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn extend(&mut self, other: Self) {
        fn add<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
            for item in more {
                if !list.contains(&item) {
                    list.push(item);
                }
            }
        }
        add(&mut self.dropped, other.dropped);
        add(&mut self.undone, other.undone);
        add(&mut self.retired, other.retired);
        add(&mut self.disconnected, other.disconnected);
        add(&mut self.temporary, other.temporary);
    }

    /// Whether it has a state table to remove from this region.
    pub(crate) fn concerns(&self, region: RegionId) -> bool {
        self.state_tables().into_iter().flat_map(|(_, routes)| routes).any(|route| route.region == region)
    }

    fn state_tables(&self) -> Vec<(StateTableId, &[Route])> {
        let whole = self.dropped.iter().chain(&self.undone).flat_map(|job| job.state_tables());
        let lacked =
            self.retired.iter().flat_map(|(job, ids)| job.state_tables().filter(|state| ids.contains(&state.id)));
        whole.chain(lacked).map(|state| (state.id, state.table.routes.as_slice())).collect()
    }
}

/// Does all but remove the temporary jobs. A slot left behind fills the source's disk, so failing to drop one
/// fails the step. If an operator has `given_up` on the slot once already, it is only a warning.
pub(crate) async fn clean_up(state: &TermState, context: &mut Context, cleanup: &Cleanup, given_up: bool) -> Answer {
    let retired = cleanup.retired.iter().map(|(job, _)| job);
    let actors: Vec<&Job> = cleanup.dropped.iter().chain(&cleanup.undone).chain(retired).map(Arc::as_ref).collect();
    stop_actors(state, context, &actors).await?;

    // Neither half waits for the other: a dead node must not keep a slot, nor a lost source an outbox.
    let mut detached = Ok(());
    for (id, routes) in cleanup.state_tables() {
        detached = detached.and(detach(state, context, id, routes).await);
    }
    let dropped = cleanup.dropped.iter().chain(&cleanup.disconnected).map(|job| (job, false));
    let mut released = Ok(());
    for (job, undo) in
        dropped.chain(cleanup.undone.iter().map(|job| (job, true))).filter(|(job, _)| job.actor().is_some())
    {
        let call = (releasing_node(state, job, undo), StreamAction::Release { job: job.clone(), undo });
        let Some(Some(error)) = try_all(state, context, vec![call]).await?.pop() else { continue };
        match job.source().and_then(|source| source.split.as_ref()) {
            Some(_) if !given_up => released = released.and(Err(CallError::from(error))),
            Some(split) => context.warn(format!(
                "job {} may have left a slot and a publication at its source ({error}). Run there: \
                 SELECT pg_drop_replication_slot('{slot}'); DROP PUBLICATION {slot};",
                job.name,
                slot = split.slot
            )),
            None => context.warn(format!("sink {} could not tidy up beside its output: {error}", job.name)),
        }
    }
    released.and(detached)
}

/// A `Provision` call may still be on its way, and only its own node can fence it out. So an undo waits for that node.
fn releasing_node(state: &TermState, job: &Job, undo: bool) -> NodeId {
    let alive = state.nodes.alive_for_jobs();
    let must_stay = !job.is_movable() || (undo && state.nodes.address(job.node).is_some());
    if must_stay || alive.contains(&job.node) { job.node } else { alive.first().copied().unwrap_or(job.node) }
}
