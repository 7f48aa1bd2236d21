//! RecoverJob starts a job's actor again, on another node if its own is dead. SnapshotJob has it copy its source, or
//! a sink its table, anew. MoveJob takes it off a drained node.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::{ActorState, ActorStatus, FragmentKind, Job};
use metasrv_catalog::region::RegionError;
use metasrv_catalog::{Edit, Object};
use metasrv_plan::{Environment, table_key};
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::{NodeId, QualifiedName, StateTableId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::{self, DUMP_VERSION};
use crate::datanodes;
use crate::state::{LiveEnvironment, TermState};

#[derive(Clone, Copy, PartialEq, strum::EnumIter, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Restart {
    Recover,
    Snapshot,
    Move,
}

impl Restart {
    pub(super) fn type_name(self) -> &'static str {
        match self {
            Self::Recover => "metasrv-procedure::RecoverJob",
            Self::Snapshot => "metasrv-procedure::SnapshotJob",
            Self::Move => "metasrv-procedure::MoveJob",
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(QualifiedName),
    /// A region may have lost its state tables, and a sink gets a new cursor in place of this one.
    AttachState(Arc<Job>, Option<StateTableId>),
    StartActor(Arc<Job>),
}

pub(super) type Actors = Result<Vec<ActorStatus>, RegionError>;

pub(super) fn actor_of<'a>(job: &Job, actors: &'a [ActorStatus]) -> Option<&'a ActorStatus> {
    actors.iter().find(|actor| {
        Some(actor.actor) == job.actor() && actor.version == job.version && actor.state != ActorState::Idle
    })
}

/// A node that is alive but did not answer is given time: its actor may well be running.
pub(super) fn needs_restart(job: &Job, actors: Option<&Actors>, alive: &[NodeId]) -> bool {
    match actors {
        Some(Ok(actors)) => actor_of(job, actors).is_none(),
        _ => !alive.contains(&job.node) && job.is_movable() && !alive.is_empty(),
    }
}

pub(crate) struct RestartJob {
    state: Arc<TermState>,
    reason: Restart,
    step: Step,
}

impl RestartJob {
    pub(crate) fn new(reason: Restart, job: QualifiedName, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), reason, step: Step::Prepare(job) }
    }

    pub(super) fn from_json(reason: Restart, dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), reason, step: dump.read_any(1..=DUMP_VERSION)? })
    }

    fn name(&self) -> &QualifiedName {
        match &self.step {
            Step::Prepare(name) => name,
            Step::AttachState(job, _) | Step::StartActor(job) => &job.name,
        }
    }

    fn place(&self, job: &Job) -> NodeId {
        let near: Vec<_> = job.state_tables().flat_map(|state| state.table.routes.iter().copied()).collect();
        LiveEnvironment::new(&self.state).place_actor(&near).unwrap_or(job.node)
    }

    /// The other node may lack a secret, so the actor is stopped only once that node has shown that it can run it.
    async fn on_prepare_move(&mut self, context: &mut Context, name: QualifiedName) -> Result<Status, StepError> {
        let nodes = &self.state.nodes;
        let stored = self.state.catalog.read().catalog.job(&name).cloned();
        let Some(stored) = stored.filter(|job| job.actor().is_some() && job.is_movable() && nodes.is_drained(job.node))
        else {
            return Ok(Status::done(json!({ "started": false })));
        };
        if let Some(poison) = context.poisons().iter().find(|poison| poison.key == table_key(&name)) {
            return Ok(Status::Partial { cause: poison.to_string() });
        }
        let job = Arc::new(Job { node: self.place(&stored), ..Job::clone(&stored) });
        if nodes.is_drained(job.node) {
            return Ok(Status::Partial { cause: format!("no other node is alive to run job {name}") });
        }
        if let Some(error) = datanodes::try_build(&self.state, context, &job).await? {
            return Ok(Status::Partial { cause: format!("job {name} stays on node {}: {error}", stored.node) });
        }
        datanodes::stop_actors(&self.state, context, &[&*stored]).await?;
        self.state.stage_change(context, vec![Edit::Put(Object::Job(job.clone()))], Vec::new());
        context.pass_point_of_no_return();
        self.step = Step::StartActor(job);
        Ok(Status::next())
    }

    /// The job as it is to run, or `None` if it already does.
    async fn on_prepare(&self, context: &mut Context, name: &QualifiedName) -> Result<Option<Arc<Job>>, StepError> {
        let stored = self.state.catalog.read().catalog.job(name).filter(|job| job.actor().is_some()).cloned();
        let stored =
            stored.ok_or_else(|| StepError::refused(format!("there is no job {name}. See: metasrv job list")))?;
        if let Some(poison) = context.poisons().iter().find(|poison| poison.key == table_key(name)) {
            return Err(StepError::refused(poison));
        }
        let mut job = Job::clone(&stored);
        let alive = self.state.nodes.alive_for_jobs();
        if self.reason == Restart::Snapshot {
            for fragment in &mut job.fragments {
                match &mut fragment.kind {
                    FragmentKind::Source(source) => {
                        source.snapshot_requests += 1;
                        source.operator_request = source.snapshot_requests;
                    }
                    FragmentKind::Merge(merge) => {
                        merge.cursor = StateTableId(LiveEnvironment::new(&self.state).next_id());
                        merge.snapshots += 1;
                    }
                    FragmentKind::Materialize(_) | FragmentKind::Project(_) | FragmentKind::Sink(_) => {}
                }
            }
            job.version += 1;
        } else {
            context.checkpoint().await?;
            let actors =
                if alive.contains(&job.node) { Some(datanodes::actors_on(&self.state, job.node).await) } else { None };
            if !needs_restart(&job, actors.as_ref(), &alive) {
                return Ok(None);
            }
        }
        if job.is_movable() && !alive.contains(&job.node) {
            job.node = self.place(&job);
        }
        let job = Arc::new(job);
        if job != stored {
            self.state.stage_change(context, vec![Edit::Put(Object::Job(job.clone()))], Vec::new());
        }
        Ok(Some(job))
    }
}

#[async_trait]
impl Procedure for RestartJob {
    fn type_name(&self) -> &str {
        self.reason.type_name()
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::AttachState(..) => "AttachState",
            Step::StartActor(_) => "StartActor",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare(name) if self.reason == Restart::Move => {
                let name = name.clone();
                self.on_prepare_move(context, name).await
            }
            Step::Prepare(name) => {
                let cursor = self.state.catalog.read().catalog.job(name).and_then(|job| Some(job.merge()?.cursor));
                let Some(job) = self.on_prepare(context, name).await? else {
                    return Ok(Status::done(json!({ "started": false })));
                };
                context.pass_point_of_no_return();
                let is_snapshot = self.reason == Restart::Snapshot;
                self.step = if is_snapshot { Step::AttachState(job, cursor) } else { Step::StartActor(job) };
                Ok(Status::next())
            }
            Step::AttachState(job, old_cursor) => {
                if let Some((merge, old)) = job.merge().zip(*old_cursor) {
                    datanodes::detach(&self.state, context, old, &merge.table.routes).await?;
                }
                datanodes::attach(&self.state, context, job.state_tables().collect()).await?;
                self.step = Step::StartActor(job.clone());
                Ok(Status::next())
            }
            Step::StartActor(job) => {
                datanodes::start_actors(&self.state, context, vec![job.clone()]).await?;
                Ok(Status::done(json!({ "started": true, "node": job.node })))
            }
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn lock_key(&self) -> LockKey {
        common::lock_key(self.state.table_locks(self.name()))
    }

    fn summary(&self) -> String {
        format!("{} job {}", self.reason, self.name())
    }

    fn subjects(&self) -> Vec<String> {
        vec![self.name().to_string()]
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
