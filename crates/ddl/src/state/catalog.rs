//! The stored catalog and its cache. The leader is the only writer, so it reads the store once, at election.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metasrv_catalog::{Catalog, Edit, Object, SequencePosition};
use metasrv_kv::{Pages, Term, WriteBatch};
use metasrv_procedure::Context;
use metasrv_types::{JobId, SequenceId};
use parking_lot::{RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

use super::large_changes::LargeChanges;
use super::packed::{Packed, object_writes};
use super::progress::{Counter, Progress};
use super::replica::Replica;
use super::sequences::Sequences;
use super::{TermState, stored};
use crate::limits::{MAX_CHANGE_KEYS, MAX_UNPACKED_BYTES, WATCH_BUFFER_CHANGES};
use crate::{Error, Result};

pub(crate) struct Cached {
    pub(crate) catalog: Catalog,
    /// Rises by one with each change.
    pub(crate) revision: u64,
}

/// One entry of the change log.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Logged {
    pub(super) revision: u64,
    pub(super) edits: Arc<[Edit]>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) restarts: Vec<(SequenceId, SequencePosition)>,
}

impl Logged {
    /// `None` if the log no longer has it.
    pub(super) async fn read(term: &Term, revision: u64) -> Result<Option<Self>> {
        Ok(stored::get::<Self>(term, &stored::change_log_key(revision)).await?.filter(|it| it.revision == revision))
    }
}

pub(crate) struct CatalogCache {
    cached: RwLock<Cached>,
    /// The revision of the last change sent to the store, applied or not.
    sent_revision: AtomicU64,
    next_id: AtomicU64,
    pub(super) packed: Packed,
    large_changes: LargeChanges,
    pub(super) changes: broadcast::Sender<Logged>,
}

impl CatalogCache {
    pub(super) async fn load(term: &Term, progress: &Progress, replica: Replica) -> Result<Self> {
        let (revision, next_id) = (progress.counter(Counter::Revisions), progress.counter(Counter::Ids).max(1));
        let (packed, large_changes, warm) =
            tokio::try_join!(Packed::load(term), LargeChanges::load(term), replica.catch_up(term, progress, revision))?;
        let catalog = match warm {
            Some(catalog) => catalog,
            None => {
                let mut catalog = load_objects(term).await?;
                packed.change().iter().flat_map(|change| &*change.edits).for_each(|edit| catalog.apply(edit));
                catalog
            }
        };
        Ok(Self {
            cached: RwLock::new(Cached { catalog, revision }),
            sent_revision: revision.into(),
            next_id: next_id.into(),
            packed,
            large_changes,
            changes: broadcast::Sender::new(WATCH_BUFFER_CHANGES),
        })
    }

    /// Commits wait for the guard, so hold it briefly and never twice.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Cached> {
        self.cached.read()
    }

    /// For work that takes longer. It copies nothing.
    pub(crate) fn snapshot(&self) -> Catalog {
        self.read().catalog.clone()
    }

    /// The counter is stored with the checkpoint that first records the id, and no id is used before that.
    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn first_free_id(&self) -> u64 {
        self.next_id.load(Relaxed)
    }

    pub(crate) fn skip_ids_below(&self, id: u64) {
        self.next_id.fetch_max(id, Relaxed);
    }

    fn apply(&self, change: Logged) {
        let mut cached = self.cached.write();
        change.edits.iter().for_each(|edit| cached.catalog.apply(edit));
        cached.revision = change.revision;
        let _ = self.changes.send(change);
    }
}

/// Freeing a million tables takes a second, which would hold up whatever lets go of the term last: a call, or the handover.
impl Drop for CatalogCache {
    fn drop(&mut self) {
        let catalog = std::mem::take(&mut self.cached.get_mut().catalog);
        // If no thread can be started, it is freed here.
        let _ = std::thread::Builder::new().spawn(move || drop(catalog));
    }
}

/// Each page is fetched while the one before it is decoded.
async fn load_objects(term: &Term) -> Result<Catalog> {
    let fetch = |mut pages: Pages| tokio::spawn(async move { (pages.next().await, pages) });
    let (mut catalog, mut fetching) = (Catalog::default(), fetch(term.pages(stored::OBJECTS)));
    loop {
        let (page, rest) = fetching.await.map_err(|error| Error::unreadable(stored::OBJECTS, error))?;
        let Some(page) = page? else { return Ok(catalog) };
        fetching = fetch(rest);
        for (key, bytes) in page {
            catalog.apply(&Edit::Put(stored::decode(&key, &bytes)?));
        }
    }
}

impl TermState {
    /// The edits that remove those of a replacement's temporary jobs that are stored.
    pub(crate) fn removals_of(&self, temporary: &[JobId]) -> Vec<Edit> {
        let cached = self.catalog.read();
        temporary
            .iter()
            .filter_map(|id| cached.catalog.job_by_id(*id))
            .map(|job| Edit::Remove(Object::Job(job.clone())))
            .collect()
    }

    fn write_next_id(&self, batch: &mut WriteBatch) {
        self.progress.write(batch, Counter::Ids, self.catalog.first_free_id());
    }

    /// Stores the id counter with the step's checkpoint.
    pub(crate) fn stage_ids(self: &Arc<Self>, context: &mut Context) {
        let state = self.clone();
        context.stage_in_order(move |batch| state.write_next_id(batch));
    }

    /// Commits catalog edits and sequence restarts with the step's checkpoint.
    pub(crate) fn stage_change(
        self: &Arc<Self>,
        context: &mut Context,
        edits: Vec<Edit>,
        mut restarts: Vec<(SequenceId, SequencePosition)>,
    ) {
        // A plan from a backup knows nothing of the values served since, so its sequences are raised like the others.
        if self.is_from_backup(context.procedure_id()) {
            restarts.clear();
        }
        if !edits.is_empty() || !restarts.is_empty() {
            context.stage_in_order(self.change_writer(edits, restarts));
        }
    }

    /// The returned function must run in commit order, since it takes the next revision.
    pub(crate) fn change_writer(
        self: &Arc<Self>,
        edits: Vec<Edit>,
        restarts: Vec<(SequenceId, SequencePosition)>,
    ) -> impl FnOnce(&mut WriteBatch) + Send + 'static {
        let objects = (edits.len() + restarts.len() <= MAX_CHANGE_KEYS).then(|| object_writes(&edits));
        let state = self.clone();
        move |batch| {
            let revision = state.catalog.sent_revision.fetch_add(1, Relaxed) + 1;
            let change = Logged { revision, edits: edits.into(), restarts };
            state.catalog.packed.unpack(&state.term);
            let entry = stored::encode(&change);
            match objects.filter(|_| entry.len() <= MAX_UNPACKED_BYTES) {
                Some(objects) => {
                    batch.append(objects).append(Sequences::restart_writes(&change.restarts, revision));
                }
                None => state.catalog.packed.pack(&change, batch),
            }
            let tables = || state.catalog.read().catalog.table_count();
            state.catalog.large_changes.admit(&state.term, batch, revision, entry.len(), tables);
            batch.put(stored::change_log_key(revision), entry);
            state.progress.write(batch, Counter::Revisions, revision);
            state.write_next_id(batch);
            batch.on_applied(move || {
                state.sequences.restart(&change.restarts, revision);
                state.catalog.apply(change.clone());
                for edit in change.edits.iter() {
                    match edit {
                        Edit::Remove(Object::Sequence(sequence)) => state.sequences.forget(&state.term, sequence.id),
                        Edit::Remove(Object::Database(_)) => state.forget_dropped_logs(),
                        _ => {}
                    }
                }
            });
        }
    }
}
