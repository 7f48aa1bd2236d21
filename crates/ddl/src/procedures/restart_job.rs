//! RecoverJob starts a job's actor again, on another node if its own is dead. SnapshotJob has it copy its source anew.
//! MoveJob takes it off a drained node.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::Job;
use metasrv_catalog::{Edit, Object};
use metasrv_plan::{Environment, table_key};
use metasrv_procedure::{Context, Dump, LockKey, Procedure, Status, StepError};
use metasrv_types::{NodeId, QualifiedName};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{DUMP_VERSION, TYPE_PREFIX, doubt, planning, type_name};
use crate::jobs::needs_restart;
use crate::state::{LiveEnvironment, TermState};

const RECOVER: &str = "RecoverJob";
const SNAPSHOT: &str = "SnapshotJob";
const MOVE: &str = "MoveJob";

#[derive(Serialize, Deserialize)]
enum Step {
    Prepare(QualifiedName),
    StartActor(Arc<Job>),
}

pub(crate) struct RestartJob {
    state: Arc<TermState>,
    type_name: String,
    step: Step,
}

impl RestartJob {
    pub(super) const KINDS: [&str; 3] = [RECOVER, SNAPSHOT, MOVE];

    pub(crate) fn recover(job: QualifiedName, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), type_name: type_name(RECOVER), step: Step::Prepare(job) }
    }

    pub(crate) fn snapshot(job: QualifiedName, state: &Arc<TermState>) -> Self {
        Self { type_name: type_name(SNAPSHOT), ..Self::recover(job, state) }
    }

    pub(super) fn move_off(job: QualifiedName, state: &Arc<TermState>) -> Self {
        Self { type_name: type_name(MOVE), ..Self::recover(job, state) }
    }

    pub(super) fn from_json(kind: &str, dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), type_name: type_name(kind), step: dump.read(DUMP_VERSION)? })
    }

    fn name(&self) -> &QualifiedName {
        match &self.step {
            Step::Prepare(name) => name,
            Step::StartActor(job) => &job.name,
        }
    }

    fn place(&self, job: &Job) -> NodeId {
        let near: Vec<_> = job.state_tables().flat_map(|state| state.table.routes.iter().copied()).collect();
        LiveEnvironment::new(&self.state).place_actor(&near).unwrap_or(job.node)
    }

    /// The actor is stopped only once another node has shown that it can run it, as it may lack a secret.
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
        if let Some(error) = self.state.try_build(context, &job).await? {
            return Ok(Status::Partial { cause: format!("job {name} stays on node {}: {error}", stored.node) });
        }
        self.state.stop_actors(context, &[&*stored]).await?;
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
        if self.type_name.ends_with(SNAPSHOT) {
            let no_source =
                || StepError::refused(format!("{name} is a sink, and only a table's job has a source to copy"));
            job.source_mut().ok_or_else(no_source)?.snapshot_requests += 1;
            job.version += 1;
        } else {
            context.checkpoint().await?;
            let actors = if alive.contains(&job.node) { Some(self.state.actors_on(job.node).await) } else { None };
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
        &self.type_name
    }

    fn step(&self) -> &str {
        match self.step {
            Step::Prepare(_) => "Prepare",
            Step::StartActor(_) => "StartActor",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match &self.step {
            Step::Prepare(name) if self.type_name.ends_with(MOVE) => {
                let name = name.clone();
                self.on_prepare_move(context, name).await
            }
            Step::Prepare(name) => {
                let Some(job) = self.on_prepare(context, name).await? else {
                    return Ok(Status::done(json!({ "started": false })));
                };
                context.pass_point_of_no_return();
                self.step = Step::StartActor(job);
                Ok(Status::next())
            }
            Step::StartActor(job) => {
                self.state.start_actors(context, vec![job.clone()]).await?;
                Ok(Status::done(json!({ "started": true, "node": job.node })))
            }
        }
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.step)
    }

    fn lock_key(&self) -> LockKey {
        planning::lock_key(doubt::table_locks(self.name()))
    }

    fn summary(&self) -> String {
        let verb = self.type_name.trim_start_matches(TYPE_PREFIX).trim_end_matches("Job").to_lowercase();
        format!("{verb} job {}", self.name())
    }

    fn subjects(&self) -> Vec<String> {
        vec![self.name().to_string()]
    }

    fn starts_in_memory(&self) -> bool {
        true
    }
}
