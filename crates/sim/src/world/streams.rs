//! Simulated stream jobs: state tables, slots and actors, under the real fences.
//!
//! A reader's change is only a position. It takes one each time that its node is polled, and may get it to only some
//! regions, so that a barrier finds them at different positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::Route;
use metasrv_catalog::job::{
    ActorState, ActorStatus, InputState, Job, Position, ReaderProgress, SnapshotAssignment, SourceColumn,
    SourceDescription, SourceTable, StreamAction, StreamCall,
};
use metasrv_catalog::region::{Fence, RegionAction, RegionCall, RegionError, RegionErrorKind, RegionState};
use metasrv_types::{DataType, FragmentId, JobId, NodeId, RegionId, StateTableId};

use super::datanode::listening;
use super::{Effect, State};

#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) states: BTreeMap<(RegionId, StateTableId), Held>,
    pub(crate) actors: BTreeMap<FragmentId, Actor>,
    job_fences: BTreeMap<JobId, Fence>,
}

/// One state table on one region.
#[derive(Clone, Default)]
pub(crate) struct Held {
    /// Actors that started under a lower fence are refused.
    epoch: Fence,
    pub(super) position: u64,
    progress: Option<ReaderProgress>,
}

#[derive(Clone)]
pub(crate) struct Actor {
    pub(crate) job: Arc<Job>,
    /// `None` while it is idle.
    pub(crate) epoch: Option<Fence>,
}

/// The one table of the one source.
pub(super) fn source() -> SourceDescription {
    let column = |name: &str| SourceColumn {
        name: name.into(),
        data_type: DataType::Integer.type_name(),
        not_null: name == "id",
    };
    let table = SourceTable { columns: ["id", "a", "b", "c"].map(column).into(), primary_key: vec!["id".into()] };
    SourceDescription { table: Some(table) }
}

fn slot_of(job: &Job) -> Option<&String> {
    Some(&job.source()?.split.as_ref()?.slot)
}

impl Streams {
    pub(super) fn lose_memory(&mut self) {
        self.actors.clear();
        self.job_fences.clear();
    }

    pub(super) fn statuses(&self) -> Vec<ActorStatus> {
        let status = |(id, actor): (&FragmentId, &Actor)| ActorStatus {
            job: actor.job.id,
            actor: *id,
            version: actor.job.version,
            state: if actor.epoch.is_some() { ActorState::Running } else { ActorState::Idle },
            lag_bytes: 0,
            retained_wal_bytes: 0,
            is_stale: false,
            snapshot: None,
            error: None,
        };
        self.actors.iter().map(status).collect()
    }

    fn admit(&mut self, job: JobId, fence: Fence) -> Result<(), RegionError> {
        let highest = self.job_fences.entry(job).or_default();
        *highest = fence.max(*highest);
        (fence == *highest)
            .then_some(())
            .ok_or_else(|| RegionError::new(RegionErrorKind::StaleFence, "a later call came first"))
    }

    fn seal(&mut self, region: RegionId, state: StateTableId, fence: Fence) -> Result<InputState, RegionError> {
        let missing = || RegionError::new(RegionErrorKind::Failed, "no such state table");
        let held = self.states.get_mut(&(region, state)).ok_or_else(missing)?;
        held.epoch = held.epoch.max(fence);
        let progress =
            held.progress.iter().map(|progress| serde_json::to_string(progress).expect("it serializes")).collect();
        Ok(InputState {
            region,
            position: Position { change: held.position, ..Position::default() },
            progress,
            ..InputState::default()
        })
    }
}

/// A region call that has no effect but to pass the same fences.
fn fence_of(call: &StreamCall) -> RegionCall {
    let regions = match &call.action {
        StreamAction::Attach { regions, .. }
        | StreamAction::Seal { regions, .. }
        | StreamAction::Detach { regions, .. } => regions.clone(),
        StreamAction::Provision(job) | StreamAction::Release { job, .. } => vec![RegionId(job.id.0)],
        StreamAction::Build(_) | StreamAction::Start(_) | StreamAction::Stop { .. } => Vec::new(),
    };
    let StreamCall { cluster_id, node, fence, floor, .. } = call.clone();
    let regions = regions.into_iter().map(Into::into).collect();
    RegionCall {
        cluster_id,
        node,
        fence,
        floor,
        change_id: "a job".into(),
        action: RegionAction::Undo,
        regions,
        in_slices: false,
    }
}

impl State {
    pub(super) fn deliver_stream(&mut self, address: &str, call: &StreamCall) -> Result<Vec<InputState>, RegionError> {
        let Self { nodes, journal, slots, .. } = self;
        let node = listening(nodes, address)?;
        for outcome in node.execute(&fence_of(call), journal)? {
            outcome.result?;
            let serves = node.region(outcome.region).map_or(Ok(()), RegionState::check_serves);
            serves.map_err(|cause| RegionError::new(RegionErrorKind::Failed, cause))?;
        }
        let refuses = node.refusal.is_some_and(|refusal| refusal.effect == Effect::Job);
        let (streams, fence) = (&mut node.streams, call.fence);
        match &call.action {
            StreamAction::Attach { state, regions, .. } => {
                for region in
                    regions.iter().filter(|region| node.entries.get(region).is_some_and(|entry| entry.state.is_some()))
                {
                    streams.states.entry((*region, *state)).or_default();
                }
            }
            StreamAction::Seal { state, regions } => {
                return regions.iter().map(|region| streams.seal(*region, *state, fence)).collect();
            }
            StreamAction::Detach { state, regions } => {
                streams.states.retain(|(on, id), _| id != state || !regions.contains(on))
            }
            StreamAction::Provision(job) => slots.extend(slot_of(job).cloned()),
            StreamAction::Release { job, .. } => slots.retain(|slot| Some(slot) != slot_of(job)),
            StreamAction::Build(_) if refuses => {
                return Err(RegionError::new(RegionErrorKind::BadData, "the actor cannot run"));
            }
            StreamAction::Build(job) | StreamAction::Start(job) => {
                streams.admit(job.id, fence)?;
                let (id, actor) =
                    (job.actor().expect("only jobs with actors are sent"), Actor { job: job.clone(), epoch: None });
                match call.action {
                    StreamAction::Build(_) => _ = streams.actors.entry(id).or_insert(actor),
                    _ => _ = streams.actors.insert(id, Actor { epoch: Some(fence), ..actor }),
                }
            }
            StreamAction::Stop { job, actor } => {
                streams.admit(*job, fence)?;
                streams.actors.remove(actor);
            }
        }
        Ok(Vec::new())
    }

    /// Gives each of the node's actors a turn.
    pub(crate) fn run_actors(&mut self, node: NodeId) {
        for (id, actor) in self.node(node).streams.actors.clone() {
            let Some(epoch) = actor.epoch else { continue };
            match self.open(&actor.job, epoch) {
                None => _ = self.node(node).streams.actors.remove(&id),
                Some(true) => self.read_one_change(&actor.job),
                Some(false) => {}
            }
        }
    }

    /// Installs the epoch on every region. `None` if one refuses it, and otherwise whether all were reached.
    fn open(&mut self, job: &Job, epoch: Fence) -> Option<bool> {
        let mut reached_all = true;
        for state in job.state_tables() {
            for route in &state.table.routes {
                let node = self.node(route.node);
                let is_open = node.up && (node.serves(route.region) || node.region(route.region).is_none());
                reached_all &= is_open;
                if is_open {
                    node.streams.states.get_mut(&(route.region, state.id)).filter(|held| held.epoch <= epoch)?.epoch =
                        epoch;
                }
            }
        }
        Some(reached_all)
    }

    fn read_one_change(&mut self, job: &Job) {
        let (Some(source), Some(state), Some(reader)) = (job.source(), job.state_tables().next(), job.actor()) else {
            return;
        };
        let routes = &state.table.routes;
        if routes.iter().any(|route| self.node(route.node).instance > 0) {
            return;
        }
        let held: Vec<_> = routes.iter().map(|route| self.held(route, state.id).clone()).collect();
        let lowest = held.iter().map(|held| held.position).min().expect("a table has a region");
        let has_written = held.iter().flat_map(|held| &held.progress).any(|progress| progress.reader == reader);
        let boundary = source.split.as_ref().map(|split| split.boundary.change);
        if !has_written && (boundary != Some(lowest) || source.snapshot.rows_copied > lowest) {
            let assigned = (boundary, source.snapshot.rows_copied);
            self.journal.violation(format!("the reader of {} was handed {assigned:?} at {lowest}", job.name));
        }
        let position = lowest + 1;
        let snapshot = SnapshotAssignment { rows_copied: position, ..SnapshotAssignment::default() };
        for route in routes {
            let entry = self.node(route.node).entries.get(&route.region).and_then(|entry| entry.state.as_ref());
            let fits = entry.is_some_and(|region| region.schema.version == state.table.region_version);
            if fits && self.held(route, state.id).position < position && self.random.u32(..4) > 0 {
                let held = self.held(route, state.id);
                (held.position, held.progress) =
                    (position, Some(ReaderProgress { reader, snapshot: snapshot.clone() }));
            }
        }
    }

    fn held(&mut self, route: &Route, state: StateTableId) -> &mut Held {
        self.node(route.node).streams.states.get_mut(&(route.region, state)).expect("the state table was just opened")
    }
}
