//! The leader of one term: what a server calls.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use metasrv_catalog::{Catalog, Change};
use metasrv_kv::Term;
use metasrv_plan::PlanErrorKind;
use metasrv_procedure::{Filter, Manager, Procedure, ProcedureId};
use metasrv_types::{NodeId, QualifiedName, RegionId, SequenceId};

use crate::check::Checked;
use crate::jobs::{JobSighting, Supervisor};
use crate::limits::MAX_STATEMENTS;
use crate::procedures::{
    self, ClearPoison, DrainNode, MigrateRegion, RemoveNode, Repair, RestartJob, Script, UndrainNode, doubt,
};
use crate::state::{TermState, node_of_resource, node_resource};
use crate::{
    CatalogWatch, Datanodes, Error, Finding, Heartbeat, JobInfo, NodeInfo, Options, Origin, Request, Result, Statement,
};

const NODE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A cheap handle on all that one term owns. Once the term ends, every call fails with [`Error::TermEnded`].
///
/// Every call may be dropped midway: a procedure that was submitted goes on.
#[derive(Clone)]
pub struct Leader {
    pub(crate) state: Arc<TermState>,
    pub(crate) procedures: Manager,
}

impl Leader {
    /// Loads the catalog and resumes the live procedures. It runs until the term is ended.
    pub async fn start(term: Term, datanodes: Arc<dyn Datanodes>, options: Options) -> Result<Self> {
        let state = TermState::load(term.clone(), datanodes, options).await?;
        state.nodes.start_listening();
        let procedures = Manager::start(term, procedures::registry(&state), state.options.procedures.clone()).await?;
        let leader = Self { state, procedures };
        tokio::spawn(leader.clone().watch_datanodes());
        Ok(leader)
    }

    pub fn term(&self) -> &Term {
        &self.state.term
    }

    pub fn cluster_id(&self) -> &str {
        &self.state.cluster_id
    }

    /// For reading and controlling procedures.
    pub fn procedures(&self) -> &Manager {
        &self.procedures
    }

    /// Starts the request's procedure, and returns its id once it is durable.
    pub async fn submit(&self, request: Request) -> Result<ProcedureId> {
        let Request { statements, origin, source, warnings } = request;
        let submission = origin.submission().warnings(warnings);
        let statements = match <[Statement; 1]>::try_from(statements) {
            Ok([statement]) => {
                let procedure = procedures::for_statement(&self.state, statement.task.into());
                return Ok(self.procedures.submit_boxed(procedure, submission).await?);
            }
            Err(statements) => statements,
        };
        let tasks: Vec<_> = statements.iter().map(|statement| &statement.task).collect();
        let submission = submission.fingerprint(&serde_json::to_vec(&tasks).expect("tasks serialize"));
        let after = match self.check(&statements).await {
            Ok(checked) => checked.after,
            // A resend finds what its first sending has already done, and must get that procedure back.
            Err(refusal) => return self.procedures.find(&submission).await?.ok_or(refusal),
        };
        Ok(self.procedures.submit(Script::new(source, statements, after, &self.state), submission).await?)
    }

    /// What each statement would do, or every problem. It copies the catalog and plans all, so it can take a while.
    pub async fn dry_run(&self, statements: &[Statement]) -> Result<Vec<Change>> {
        Ok(self.check(statements).await?.changes)
    }

    async fn check(&self, statements: &[Statement]) -> Result<Checked> {
        if statements.len() > MAX_STATEMENTS {
            let message =
                format!("the request has {} statements, and the limit is {MAX_STATEMENTS}. Split it", statements.len());
            return Err(Error::refused(PlanErrorKind::TooLarge, message));
        }
        // The poison of a live procedure goes when it ends, and each statement is checked again under its locks.
        let mut poisons = self.procedures.poisons()?;
        if !poisons.is_empty() {
            let locks = self.procedures.locks()?;
            poisons.retain(|poison| !locks.iter().any(|lock| lock.procedure_id == poison.procedure_id));
        }
        self.state.check(statements, poisons).await
    }

    pub async fn repair(&self, table: QualifiedName, origin: Origin) -> Result<ProcedureId> {
        let submission = origin.submission().fingerprint(format!("repair {table}").as_bytes());
        Ok(self.procedures.submit(Repair::new(table, &self.procedures.poisons()?, &self.state), submission).await?)
    }

    /// `key` is as poisons are listed, or a table's name.
    pub async fn clear_poison(&self, key: &str, force: bool, origin: Origin) -> Result<ProcedureId> {
        let table = QualifiedName::parse_in(doubt::table_of_key(key).unwrap_or(key), "default").map_err(|error| {
            Error::refused(
                PlanErrorKind::Invalid,
                format!("{key:?} is not a poison key ({error}). See: metasrv poison list"),
            )
        })?;
        Ok(self.procedures.submit(ClearPoison::new(table, force, &self.state), origin.submission()).await?)
    }

    pub async fn remove_node(&self, node: NodeId, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(RemoveNode::new(node, &self.state), origin.submission()).await?)
    }

    pub async fn migrate_region(&self, region: RegionId, to: NodeId, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(MigrateRegion::new(region, to, &self.state), origin.submission()).await?)
    }

    pub async fn drain_node(&self, node: NodeId, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(DrainNode::new(node, &self.state), origin.submission()).await?)
    }

    /// Cancels any drain of the node that is under way, and lifts its mark.
    pub async fn undrain_node(&self, node: NodeId, origin: Origin) -> Result<ProcedureId> {
        let by = origin.requester.clone();
        let submission = origin.submission().fingerprint(format!("undrain {node}").as_bytes());
        // A resend must leave a later drain alone.
        if let Some(id) = self.procedures.find(&submission).await? {
            return Ok(id);
        }
        let (mut live, drain) = (Filter::default(), DrainNode::new(node, &self.state).summary());
        (live.live_only, live.limit) = (true, usize::MAX);
        for info in self.procedures.list(&live).await? {
            if info.type_name == DrainNode::TYPE_NAME && info.summary == drain && info.cancellable {
                self.procedures.cancel(info.id, &by).await?;
            }
        }
        Ok(self.procedures.submit(UndrainNode::new(node, &self.state), submission).await?)
    }

    /// Has a table's job copy its source again, while it runs.
    pub async fn snapshot_job(&self, job: QualifiedName, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(RestartJob::snapshot(job, &self.state), origin.submission()).await?)
    }

    /// Every job that has an actor, by name, with what its datanode says of it now.
    pub async fn jobs(&self) -> Result<Vec<JobInfo>> {
        self.state.jobs(&self.procedures).await
    }

    /// The jobs as the supervisor last saw them, a moment ago. It asks no datanode.
    pub fn jobs_last_seen(&self) -> Result<Vec<JobSighting>> {
        self.state.if_current(self.state.jobs_last_seen.lock().clone())
    }

    /// Reads the catalog at its revision. Commits wait meanwhile: copy what takes long, and call no other method.
    pub fn read<T>(&self, read: impl FnOnce(&Catalog, u64) -> T) -> Result<T> {
        let cached = self.state.catalog.read();
        self.state.if_current(read(&cached.catalog, cached.revision))
    }

    /// Every change after the revision `after`. Without one, or with one too old, it starts with a snapshot.
    pub fn watch_catalog(&self, after: Option<u64>) -> Result<CatalogWatch> {
        self.state.if_current(CatalogWatch::new(self.state.clone(), after))
    }

    /// Registers the node if need be, and notes that it is alive.
    pub async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<()> {
        let node = heartbeat.node;
        if self.state.heartbeat(heartbeat).await? {
            self.procedures.wake(&node_resource(node));
        }
        Ok(())
    }

    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.read(|catalog, _| self.state.nodes.list(catalog.region_counts()))
    }

    /// Takes up to `count` values for good: fewer if the sequence runs out, and an error if it has none.
    pub async fn reserve_values(&self, sequence: &QualifiedName, count: usize) -> Result<Vec<i64>> {
        let missing = || Error::refused(PlanErrorKind::NotFound, format!("sequence {sequence} does not exist"));
        let sequence = self.read(|catalog, _| catalog.sequence(sequence).cloned())?.ok_or_else(missing)?;
        if self.state.sequences.is_held(sequence.id) {
            let raised = self.state.raise_if_held(&sequence, &self.procedures.poisons()?).await;
            self.state.if_current(raised)?.map_err(|message| Error::refused(PlanErrorKind::InUse, message))?;
        }
        let mut values = vec![self.state.sequences.take(&sequence)?];
        values.extend((1..count).map_while(|_| self.state.sequences.take(&sequence).ok()));
        self.state.sequences.store(&self.state.term, sequence.id)?.await?;
        Ok(values)
    }

    /// The next value of each sequence that has served one or been set.
    pub fn sequence_positions(&self) -> Result<BTreeMap<SequenceId, i64>> {
        self.read(|catalog, _| self.state.sequences.next_values(catalog))
    }

    /// Every difference between the catalog and the datanodes, except on regions that live procedures are changing.
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        self.state.verify(&self.procedures).await
    }

    async fn watch_datanodes(self) {
        let note_silence = async {
            while self.state.note_silent_nodes().await.is_ok() {
                tokio::time::sleep(NODE_CHECK_INTERVAL).await;
            }
        };
        let resume_waiters = async {
            loop {
                tokio::time::sleep(NODE_CHECK_INTERVAL).await;
                join_all(self.procedures.awaited().into_iter().map(|resource| self.wake_if_back(resource))).await;
            }
        };
        let supervise = Supervisor::new(self.state.clone(), self.procedures.clone()).run();
        tokio::select! {
            biased;
            () = self.state.term.ended() => {}
            _ = self.reconcile_restore() => {}
            _ = futures::future::join3(note_silence, resume_waiters, supervise) => {}
        }
    }

    /// A heartbeat shows only that the node reaches the leader, so the way back is probed.
    async fn wake_if_back(&self, resource: String) {
        let Some(node) = node_of_resource(&resource) else { return };
        if self.state.nodes.address(node).is_none() || self.state.answers_probe(node).await {
            self.procedures.wake(&resource);
        }
    }
}
