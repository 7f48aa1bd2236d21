//! What a store remembers of its last restore, and what that restore still waits for.

use std::collections::BTreeSet;
use std::sync::Arc;

use metasrv_catalog::job::Job;
use metasrv_kv::{Store, Term, WriteBatch};
use metasrv_procedure::{Clock, Context, ProcedureId};
use metasrv_types::{JobId, NodeId};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::stored::{self, Cluster};
use super::{Finding, Nodes, TermState};
use crate::limits::{CHANGE_LOG_REVISIONS, RESTORE_ID_GAP};
use crate::{Error, Result};

/// What lies here is about an earlier restore, if a backup has it.
pub(crate) const PREFIX: &str = "ddl/restore/";
/// Present while a restore fills the store.
pub(crate) const UNFINISHED: &str = "ddl/restore/unfinished";
const BACKUP: &str = "ddl/restore/backup";
const COMPARED: &str = "ddl/restore/compared";
/// Present from the moment a leader finds that the store went back in time, until the next has begun the restore.
pub(crate) const DUE: &str = "ddl/restore/due";
/// The finding that says so, until an operator accepts it.
pub(crate) const WENT_BACK: &str = "ddl/restore/went-back";
const SETTLED_TERM: &str = "ddl/restore/settled-term";
const VALUES_SEEN: &str = "ddl/restore/values-seen";
const AWAITED_NODES: &str = "ddl/restore/awaited-node/";
const RESUMED_JOBS: &str = "ddl/restore/resumed-job/";
/// The value of a key that says all by being there.
const MARK: &[u8] = b"true";

/// Tells what came from the backup from what was made since.
#[derive(Serialize, Deserialize)]
pub(crate) struct FromBackup {
    /// The catalog revision that the restore began with.
    pub(crate) revision: u64,
    pub(crate) first_new_id: u64,
    /// How many values its sequences had served.
    #[serde(default)]
    values: u64,
    /// Those that were live, and the owners of poisons.
    pub(crate) procedures: BTreeSet<ProcedureId>,
}

#[derive(Clone)]
pub(crate) struct Outstanding {
    /// The nodes whose ids and actors are not known yet.
    pub(crate) nodes: BTreeSet<NodeId>,
    /// Whether the tables have been compared with their regions.
    pub(crate) compared: bool,
    /// The term in which nodes were last looked at. Their marks from earlier terms may be those of the lost store.
    settled_term: u64,
}

pub(crate) struct Restored {
    pub(crate) backup: FromBackup,
    outstanding: Arc<Mutex<Outstanding>>,
    resumed_jobs: Arc<Mutex<BTreeSet<JobId>>>,
    went_back: Arc<Mutex<Option<Finding>>>,
    /// The most sequence values that a node knows the lost store to have served. Held while it is raised.
    values_seen: tokio::sync::Mutex<u64>,
    /// Why the last look at the nodes failed, if it did.
    pub(crate) trouble: Mutex<Option<String>>,
    /// A sequence takes the one at its id's remainder while its regions are read, so that they are read once.
    pub(crate) raising: [tokio::sync::Mutex<()>; 16],
}

impl Restored {
    /// `None` for a store that was never restored.
    pub(super) async fn load(term: &Term) -> Result<Option<Self>> {
        let (unfinished, backup) = futures::future::join(term.get(UNFINISHED), stored::get(term, BACKUP)).await;
        if unfinished?.is_some() {
            let reason = "a restore into this store did not finish. Run it again: metasrv restore FILE --store STORE";
            return Err(Error::refused(metasrv_plan::PlanErrorKind::InUse, reason));
        }
        let Some(backup) = backup? else { return Ok(None) };
        let nodes = stored::scan::<IgnoredAny>(term, AWAITED_NODES).await?.into_iter().map(|(id, _)| NodeId(id));
        let jobs = stored::scan::<IgnoredAny>(term, RESUMED_JOBS).await?.into_iter().map(|(id, _)| JobId(id));
        let compared = stored::get(term, COMPARED).await?.unwrap_or(false);
        let settled_term = stored::get(term, SETTLED_TERM).await?.unwrap_or(0);
        Ok(Some(Self {
            went_back: Arc::new(Mutex::new(stored::get(term, WENT_BACK).await?)),
            values_seen: stored::get::<u64>(term, VALUES_SEEN).await?.unwrap_or(0).into(),
            backup,
            outstanding: Arc::new(Mutex::new(Outstanding { nodes: nodes.collect(), compared, settled_term })),
            resumed_jobs: Arc::new(Mutex::new(jobs.collect())),
            trouble: Mutex::default(),
            raising: Default::default(),
        }))
    }

    /// `None` once DDL may run.
    pub(crate) fn outstanding(&self) -> Option<Outstanding> {
        let outstanding = self.outstanding.lock();
        (!outstanding.compared || !outstanding.nodes.is_empty()).then(|| outstanding.clone())
    }

    pub(crate) fn awaits(&self, node: NodeId) -> bool {
        self.outstanding.lock().nodes.contains(&node)
    }

    /// Whether the restore explains a mark of this term on this node.
    pub(crate) fn explains(&self, node: NodeId, term: u64) -> bool {
        let outstanding = self.outstanding.lock();
        !outstanding.compared || outstanding.nodes.contains(&node) || term < outstanding.settled_term
    }

    pub(super) fn went_back(&self) -> Option<Finding> {
        self.went_back.lock().clone()
    }

    /// The most values that any one sequence can have served after the backup, as far as the nodes know.
    pub(crate) async fn lost_values(&self) -> u64 {
        self.values_seen.lock().await.saturating_sub(self.backup.values)
    }

    /// Adds a node that the backup does not know.
    pub(super) fn await_node(&self, batch: &mut WriteBatch, node: NodeId) {
        let outstanding = self.outstanding.clone();
        batch.put(stored::key(AWAITED_NODES, node.0), MARK).on_applied(move || {
            outstanding.lock().nodes.insert(node);
        });
    }

    /// Stores that the tables have been compared, and then that these nodes have been looked at.
    pub(crate) async fn settle(&self, term: &Term, nodes: &BTreeSet<NodeId>) -> Result<()> {
        let mut compared = WriteBatch::new();
        compared.put(COMPARED, MARK).put(SETTLED_TERM, stored::encode(&term.number()));
        let seen = nodes.iter().map(|node| {
            let mut batch = WriteBatch::new();
            batch.delete(stored::key(AWAITED_NODES, node.0));
            batch
        });
        let commits = std::iter::once(compared).chain(seen).map(|batch| term.submit(batch));
        futures::future::try_join_all(commits.collect::<Result<Vec<_>, _>>()?).await?;
        let mut outstanding = self.outstanding.lock();
        (outstanding.compared, outstanding.settled_term) = (true, term.number());
        outstanding.nodes.retain(|node| !nodes.contains(node));
        Ok(())
    }
}

impl TermState {
    /// Stores how far the lost store's sequences had come, before the node's mark of that is replaced.
    pub(crate) async fn note_values_seen(&self, values: u64) -> Result<()> {
        let Some(restored) = &self.restored else { return Ok(()) };
        let mut seen = restored.values_seen.lock().await;
        if values > restored.backup.values.max(*seen) {
            let mut batch = WriteBatch::new();
            batch.put(VALUES_SEEN, stored::encode(&values));
            self.sequences.store_values_served(&self.term, batch, values)?.await?;
            *seen = values;
        }
        Ok(())
    }

    /// Has the next leader treat the store as restored from a backup.
    pub(crate) async fn note_store_behind(&self, finding: &Finding) -> Result<()> {
        let mut batch = WriteBatch::new();
        batch.put(DUE, MARK).put(WENT_BACK, stored::encode(finding));
        Ok(self.term.commit(batch).await?)
    }

    /// Ends the finding that the store went back, with the step's checkpoint. Returns whether there was one.
    pub(crate) fn stage_store_acceptance(&self, context: &mut Context) -> bool {
        let Some(restored) = self.restored.as_ref().filter(|it| it.went_back().is_some()) else { return false };
        let (mut batch, went_back) = (WriteBatch::new(), restored.went_back.clone());
        batch.delete(WENT_BACK).on_applied(move || *went_back.lock() = None);
        context.stage(batch);
        true
    }

    /// Whether the procedure's record came from a backup, so that the regions may be ahead of it.
    pub(crate) fn is_from_backup(&self, procedure: ProcedureId) -> bool {
        self.restored.as_ref().is_some_and(|restored| restored.backup.procedures.contains(&procedure))
    }

    pub(crate) fn is_stopped_by_restore(&self, job: JobId) -> bool {
        let is_stopped = |it: &Restored| job.0 < it.backup.first_new_id && !it.resumed_jobs.lock().contains(&job);
        self.restored.as_ref().is_some_and(is_stopped)
    }

    /// From the step's checkpoint on, the supervisor keeps these jobs running.
    pub(crate) fn stage_jobs_resumed(&self, context: &mut Context, jobs: &[Arc<Job>]) {
        let Some(restored) = &self.restored else { return };
        for id in jobs.iter().map(|job| job.id).filter(|id| self.is_stopped_by_restore(*id)) {
            let (mut batch, resumed) = (WriteBatch::new(), restored.resumed_jobs.clone());
            batch.put(stored::key(RESUMED_JOBS, id.0), MARK).on_applied(move || {
                resumed.lock().insert(id);
            });
            context.stage(batch);
        }
    }
}

/// Whether a restore may fill the store. A server makes a cluster in any empty store that it finds, and one to which
/// nothing has happened since is nothing to lose.
pub(crate) async fn holds_nothing(store: &Store) -> metasrv_kv::Result<bool> {
    let of_new_cluster = |key: &String| {
        [
            stored::CLUSTER,
            stored::EPOCHS,
            stored::NEXT_ID,
            stored::REVISION,
            stored::SERVERS,
            &stored::change_log_key(1),
        ]
        .contains(&key.as_str())
            || [1, 2].map(|id| stored::key(stored::OBJECTS, id)).contains(key)
    };
    let is_unfinished = !store.first_keys(UNFINISHED, 1).await?.is_empty();
    Ok(is_unfinished || store.first_keys("", 9).await?.iter().all(of_new_cluster))
}

pub(crate) fn is_table(key: &str, value: &[u8]) -> bool {
    key.starts_with(stored::OBJECTS) && value.starts_with(br#"{"table":"#)
}

/// Checks the one entry that holds the catalog's format.
pub(crate) fn check_format(key: &str, value: &[u8]) -> Option<Result<()>> {
    (key == stored::CLUSTER).then(|| stored::decode::<Cluster>(key, value)?.checked().map(drop))
}

/// The entries that turn a copy of a backup into a restored store.
///
/// Ids and revisions were given out after the backup, and clients may remember them. So ids leave a gap, and the
/// revision moves to the clock's microseconds, where a watcher from before gets a snapshot.
pub(crate) async fn first_state(
    term: &Term,
    procedures: BTreeSet<ProcedureId>,
    clock: &Clock,
) -> Result<Vec<(String, Vec<u8>)>> {
    let revision = stored::get::<u64>(term, stored::REVISION).await?.unwrap_or(0) + CHANGE_LOG_REVISIONS;
    let revision = revision.max(clock.since_epoch().as_micros() as u64);
    let first_new_id = stored::get::<u64>(term, stored::NEXT_ID).await?.unwrap_or(1) + RESTORE_ID_GAP;
    let values = stored::get(term, stored::VALUES_SERVED).await?.unwrap_or(0);
    let mut entries = vec![
        (BACKUP.to_owned(), stored::encode(&FromBackup { revision, first_new_id, values, procedures })),
        (stored::REVISION.to_owned(), stored::encode(&revision)),
        (stored::NEXT_ID.to_owned(), stored::encode(&first_new_id)),
    ];
    for (node, silent) in Nodes::load(term, Default::default()).await?.as_silent() {
        entries.push((stored::key(stored::NODES, node.0), silent));
        entries.push((stored::key(AWAITED_NODES, node.0), MARK.to_vec()));
    }
    Ok(entries)
}
