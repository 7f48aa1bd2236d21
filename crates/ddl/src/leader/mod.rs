//! The leader of one term: what a server calls.

mod capacity;
mod fleet;
mod restore;
mod servers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use metasrv_catalog::Catalog;
use metasrv_catalog::region::{Mark, RowRules, StoreMark, enforces_foreign_keys};
use metasrv_kv::Term;
use metasrv_plan::{Effect, PlanErrorKind};
use metasrv_procedure::{Manager, Procedure, ProcedureId, Submission};
use metasrv_types::{NodeId, QualifiedName, RegionId, SequenceId};
use tokio::time::Instant;

use crate::change::{self, ChangeProcedure, Checked, LogMark, Script};
use crate::limits::{CONCURRENT_CALLS, WITNESS_GAP};
use crate::operations::{
    self, AcceptStorage, ClearPoison, DrainNode, LiftPoison, MigrateRegion, RemoveNode, Repair, Restart, RestartJob,
    Supervisor, UndrainNode,
};
use crate::state::{Arrival, TermState, node_of_resource, node_resource};
use crate::{
    CatalogWatch, Datanodes, Error, Finding, Heartbeat, JobInfo, JobSighting, NodeInfo, Options, Origin, Replica,
    Request, Result, Transaction, datanodes, poison, upgrade, verify,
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
    pub async fn start(term: Term, datanodes: Arc<dyn Datanodes>, options: Options, replica: Replica) -> Result<Self> {
        crate::backup::restore_in_place_if_due(&term, &options.procedures.clock).await?;
        let state = TermState::load(term.clone(), datanodes, options, replica, &crate::restore::Hook).await?;
        if state.needs_upgrade {
            upgrade::run(&state).await?;
        }
        crate::restore::ask_witnesses(&state).await?;
        state.nodes.start_listening();
        let registers = [change::register, crate::fleet::register, operations::register, crate::restore::register];
        let registry = registers
            .iter()
            .fold(state.options.extensions.registry.clone(), |registry, register| register(registry, &state));
        let procedures = Manager::start(term, registry, state.options.procedures.clone()).await?;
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
        let fingerprint = request.origin.request_id.as_ref().map(|_| request.fingerprint()).unwrap_or_default();
        let Request { mut transactions, origin, source, warnings, migration } = request;
        let by = origin.requester.clone();
        let submission = origin.submission().fingerprint(&fingerprint).warnings(warnings);
        if !self.passes_freeze(&transactions)?
            && let Some(earlier) = self.stop_if_frozen(&submission).await?
        {
            return Ok(earlier);
        }
        if let Some((database, migration)) = migration {
            return self
                .migrate(LogMark::all(&database, &migration, &by, &transactions), transactions, submission)
                .await;
        }
        let count: usize = transactions.iter().map(|transaction| transaction.statements.len()).sum();
        if let [Transaction { statements, .. }] = &mut transactions[..]
            && let [lone] = &mut statements[..]
        {
            // A statement that is typed on one line needs no line number in its errors.
            lone.line *= u32::from(lone.line > 1);
            let summary = lone.task.summary();
            return Ok(self
                .procedures
                .submit(ChangeProcedure::new(transactions.remove(0), summary, &self.state), submission)
                .await?);
        }
        let locks = match self.check(&transactions, false).await {
            Ok(checked) => checked.locks,
            // A resend finds what its first sending has already done, and must get that procedure back.
            Err(refusal) => return self.procedures.find(&submission).await?.ok_or(refusal),
        };
        let summary =
            if source.is_empty() { format!("{count} statements") } else { format!("{count} statements from {source}") };
        let procedure: Box<dyn Procedure> = match transactions.len() {
            0 | 1 => Box::new(
                ChangeProcedure::new(transactions.pop().unwrap_or_default(), summary, &self.state).locking(locks),
            ),
            _ => Box::new(Script::new(transactions, summary, &self.state)),
        };
        Ok(self.procedures.submit_boxed(procedure, submission).await?)
    }

    /// Starts a procedure of a type that the program has added.
    pub async fn submit_own(&self, type_name: &str, input: serde_json::Value, origin: Origin) -> Result<ProcedureId> {
        let submission = origin.submission().fingerprint(format!("submit {type_name:?} {input}").as_bytes());
        if let Some(earlier) = self.stop_if_frozen(&submission).await? {
            return Ok(earlier);
        }
        match self.state.options.extensions.start(type_name, &input) {
            Ok(procedure) => Ok(self.procedures.submit_boxed(procedure, submission).await?),
            // An earlier build may have taken it.
            Err(refusal) => self.procedures.find(&submission).await?.ok_or(refusal),
        }
    }

    /// Submits the transactions of a migration that are not yet done. Another `migrate` may be running the same file.
    async fn migrate(
        &self,
        mut marks: Vec<LogMark>,
        mut transactions: Vec<Transaction>,
        submission: Submission,
    ) -> Result<ProcedureId> {
        let due = |marks: &[LogMark]| marks.iter().position(|mark| !matches!(mark.is_due(&self.state), Ok(false)));
        let first = due(&marks).unwrap_or(marks.len() - 1);
        // A file that waits for an earlier one is checked only under its locks.
        if matches!(marks[first].is_due(&self.state), Ok(true))
            && let Err(refusal) = self.check(&transactions[first..], false).await
            && due(&marks) == Some(first)
        {
            let skipped: usize = transactions[..first].iter().map(|it| it.statements.len()).sum();
            return self.procedures.find(&submission).await?.ok_or(refusal.after_statements(skipped));
        }
        let summary = marks[first].migration.summary();
        let (mut transactions, mut marks) = (transactions.split_off(first), marks.split_off(first));
        let procedure: Box<dyn Procedure> = match transactions.len() {
            1 => Box::new(ChangeProcedure::new(transactions.remove(0), summary, &self.state).marked(marks.pop())),
            _ => Box::new(Script::new(transactions, summary, &self.state).marked(marks)),
        };
        Ok(self.procedures.submit_boxed(procedure, submission).await?)
    }

    /// What each statement would do, or every problem.
    pub async fn dry_run(&self, transactions: &[Transaction]) -> Result<Vec<Effect>> {
        Ok(self.check(transactions, true).await?.effects)
    }

    async fn check(&self, transactions: &[Transaction], is_dry_run: bool) -> Result<Checked> {
        change::check(&self.state, transactions, &self.procedures.poisons()?, is_dry_run).await
    }

    /// With `lose_data`, a region whose rows do not fit the changes that it has missed is emptied.
    pub async fn repair(&self, table: QualifiedName, lose_data: bool, origin: Origin) -> Result<ProcedureId> {
        let flag = if lose_data { " --lose-data" } else { "" };
        let submission = origin.submission().fingerprint(format!("repair {table}{flag}").as_bytes());
        let repair = Repair::new(table, &self.procedures.poisons()?, &self.state).losing_data(lose_data);
        Ok(self.procedures.submit(repair, submission).await?)
    }

    /// `key` is as poisons are listed, or a table's name.
    pub async fn clear_poison(&self, key: &str, force: bool, origin: Origin) -> Result<ProcedureId> {
        if let Some(fleet) = self.fleets()?.into_iter().find(|fleet| crate::fleet::key(fleet) == key) {
            return self.operate(fleet, crate::fleet::Goal::ClearFleetPoison { force }, origin).await;
        }
        if poison::table_of_key(key).is_none() {
            let submission = origin.clone().submission().fingerprint(format!("lift {force} {key}").as_bytes());
            if self.procedures.poisons()?.iter().any(|poison| poison.key == key) {
                return Ok(self.procedures.submit(LiftPoison { key: key.into(), force }, submission).await?);
            }
            if let Ok(Some(id)) = self.procedures.find(&submission).await {
                return Ok(id);
            }
        }
        let table =
            poison::table_of_key(key).map_or_else(|| QualifiedName::parse_in(key, "default"), Ok).map_err(|error| {
                Error::refused(
                    PlanErrorKind::Invalid,
                    format!("{key:?} is not a poison key ({error}). See: metasrv poison list"),
                )
            })?;
        Ok(self.procedures.submit(ClearPoison::new(table, force, &self.state), origin.submission()).await?)
    }

    /// A node that holds regions is removed only with `lose_data`.
    pub async fn remove_node(&self, node: NodeId, lose_data: bool, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(RemoveNode::new(node, lose_data, &self.state), origin.submission()).await?)
    }

    /// Takes a node's storage as it is now, or without a node the store.
    pub async fn accept_storage(&self, node: Option<NodeId>, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(AcceptStorage::new(node, &self.state), origin.submission()).await?)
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
        if let Some(drain) = self.state.nodes.drained_by(node) {
            match self.procedures.cancel(drain, &by).await {
                Ok(_)
                | Err(metasrv_procedure::Error::NotFound { .. } | metasrv_procedure::Error::WrongState { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.procedures.submit(UndrainNode::new(node, &self.state), submission).await?)
    }

    /// Has a table's job copy its source again, or a sink its table.
    pub async fn snapshot_job(&self, job: QualifiedName, origin: Origin) -> Result<ProcedureId> {
        Ok(self.procedures.submit(RestartJob::new(Restart::Snapshot, job, &self.state), origin.submission()).await?)
    }

    /// Every job that has an actor, by name, with what its datanode says of it now.
    pub async fn jobs(&self) -> Result<Vec<JobInfo>> {
        operations::jobs(&self.state, &self.procedures).await
    }

    /// The jobs as the supervisor last saw them, a moment ago. It asks no datanode.
    pub fn jobs_last_seen(&self) -> Result<Vec<JobSighting>> {
        self.state.if_current(operations::jobs_last_seen(&self.state))
    }

    /// Reads the catalog at its revision. Commits wait meanwhile: for long work clone it, which copies nothing.
    pub fn read<T>(&self, read: impl FnOnce(&Catalog, u64) -> T) -> Result<T> {
        let cached = self.state.catalog.read();
        self.state.if_current(read(&cached.catalog, cached.revision))
    }

    /// What a datanode must enforce on the rows of this region's table, if a table has the region.
    pub fn row_rules(&self, region: RegionId) -> Result<Option<RowRules>> {
        let (catalog, nodes) = (self.state.catalog.snapshot(), &self.state.nodes);
        // A lookup on a removed node fails, as it must.
        let takes_part =
            |node| nodes.address(node).is_none() || enforces_foreign_keys(nodes.engine(node), nodes.runs_steps(node));
        self.state.if_current(catalog.table_by_region(region).map(|table| RowRules::of(table, &catalog, takes_part)))
    }

    /// Every change after the revision `after`. Without one, or with one too old, it starts with a snapshot.
    pub fn watch_catalog(&self, after: Option<u64>) -> Result<CatalogWatch> {
        self.state.if_current(CatalogWatch::new(self.state.clone(), after))
    }

    /// Registers the node if need be, and notes that it is alive. Returns the store's mark for the node to keep, and
    /// the furthest that the node's own run was seen to come.
    pub async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<(Option<StoreMark>, Option<Mark>)> {
        let (state, node) = (&self.state, heartbeat.node);
        state.check_heartbeat(&heartbeat)?;
        crate::restore::judge_heartbeat(state, &heartbeat).await?;
        crate::restore::move_past_term(state, &heartbeat).await?;
        let arrival = state.heartbeat(heartbeat).await?;
        state.progress.confirm_by(node);
        if arrival != Arrival::None {
            self.procedures.wake(&node_resource(node));
        }
        if arrival == Arrival::OnOtherStorage {
            // So that the console shows what the storage lacks before anyone has run `verify`.
            let Self { state, procedures } = self.clone();
            tokio::spawn(async move { verify::verify_nodes(&state, &procedures, [node].into()).await });
        }
        Ok((state.progress.mark(), state.nodes.run(node)))
    }

    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.read(|catalog, _| self.state.nodes.list(catalog.region_counts()))
    }

    /// The nodes that were removed while tables route to them, each with the number of those regions.
    pub fn removed_hosts(&self) -> Result<Vec<(NodeId, usize)>> {
        self.read(|catalog, _| {
            let counts = catalog.region_counts().iter().map(|(node, regions)| (*node, *regions));
            counts.filter(|(node, _)| self.state.nodes.address(*node).is_none()).collect()
        })
    }

    /// The nodes that count as alive and fail a call just now, each with the error.
    pub async fn unreachable_nodes(&self) -> Vec<(NodeId, String)> {
        let probe = |node| async move {
            datanodes::inspect_node(&self.state, node, Some(&[])).await.err().map(|error| (node, error.to_string()))
        };
        let probes = futures::stream::iter(self.state.nodes.alive()).map(probe).buffered(CONCURRENT_CALLS);
        probes.filter_map(std::future::ready).collect().await
    }

    /// Takes up to `count` values for good: fewer if the sequence runs out, and an error if it has none.
    pub async fn reserve_values(&self, name: &QualifiedName, count: usize) -> Result<Vec<i64>> {
        let missing = || Error::refused(PlanErrorKind::NotFound, format!("sequence {name} does not exist"));
        let sequence = self.read(|catalog, _| catalog.sequence(name).cloned())?.ok_or_else(missing)?;
        let asked = Instant::now();
        while let Some((_, message)) = crate::restore::awaited_witness(&self.state) {
            if asked.elapsed() > self.state.options.node_timeout {
                return Err(Error::refused(PlanErrorKind::NoDatanode, message));
            }
            self.state.if_current(tokio::time::sleep(WITNESS_GAP))?.await;
        }
        if self.state.sequences.is_held(sequence.id) {
            let raised = crate::restore::raise_if_held(&self.state, &sequence, &self.procedures.poisons()?).await;
            self.state.if_current(raised)?.map_err(|message| Error::refused(PlanErrorKind::InUse, message))?;
        }
        // A sequence that was dropped during those waits has lost its position, and would start over.
        let values = self.read(|catalog, _| {
            let current = catalog.sequence_by_id(sequence.id).ok_or_else(missing)?;
            let mut values = vec![self.state.sequences.take(current, 1)?.first];
            values.extend((1..count).map_while(|_| Some(self.state.sequences.take(current, 1).ok()?.first)));
            Ok::<_, Error>(values)
        })??;
        self.state.sequences.store(&self.state.term, sequence.id)?.await?;
        crate::restore::tell_witnesses(&self.state).await;
        Ok(values)
    }

    /// The next value of each sequence that has served one or been set.
    pub fn sequence_positions(&self) -> Result<BTreeMap<SequenceId, i64>> {
        self.read(|catalog, _| self.state.sequences.next_values(catalog))
    }

    /// Every difference between the catalog and the datanodes, except on regions that live procedures are changing.
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        verify::verify(&self.state, &self.procedures).await
    }

    /// What is known to be wrong with storage, from heartbeats and from the last `verify`. It asks no datanode.
    pub fn known_findings(&self) -> Result<Vec<Finding>> {
        self.state.if_current([self.state.storage_findings(), self.state.region_findings()].concat())
    }

    /// The nodes of other clusters that have sent heartbeats lately, and their addresses.
    pub fn foreign_nodes(&self) -> Vec<(NodeId, String)> {
        self.state.nodes.foreigners()
    }

    async fn watch_datanodes(self) {
        let note_silence = async {
            while self.state.note_silent_nodes().await.is_ok() && self.state.note_node_marks().await.is_ok() {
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
        let purge = operations::purge_expired(&self.state, &self.procedures);
        tokio::select! {
            biased;
            () = self.state.term.ended() => {}
            _ = crate::restore::run(&self.state, &self.procedures) => {}
            _ = futures::future::join5(note_silence, resume_waiters, supervise, purge, self.watch_fleets()) => {}
        }
    }

    /// A heartbeat shows only that the node reaches the leader, so the way back is probed.
    async fn wake_if_back(&self, resource: String) {
        let Some(node) = node_of_resource(&resource) else { return };
        if self.state.nodes.address(node).is_none() || datanodes::answers_probe(&self.state, node).await {
            self.procedures.wake(&resource);
        }
    }
}
