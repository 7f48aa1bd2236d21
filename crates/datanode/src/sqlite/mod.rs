//! The SQLite engine: one manifest for the node, and one file for each region that has had a write.
//!
//! ```text
//! DIR/lock             held by the one process that serves the folder
//! DIR/manifest.db      the node's identity, floor and marks, and every region's entry
//! DIR/reserve          disk space that is set aside; so is DIR/regions/ID.reserve, for a large prepared change
//! DIR/regions/ID.db    table `data`, a copy of the region's entry, its state tables, and what is staged
//! ```
//!
//! A logical region has no file of its own. Its table `logical_TABLEID`, and the copy of its entry, are in the file of
//! its physical region. They are made when it is created, by the same steps as a first write takes.
//!
//! No transaction spans two files, so every action has one commit that decides it:
//!
//! - On a region without a file it is the manifest's, and there is no other.
//! - Prepare, Apply, Undo and Mend commit the new entry to the file with the effect, then to the manifest. After a
//!   crash in between, the region's next use finds the higher fence in the file and brings the manifest up to it.
//!   Attach, Seal and Detach do the same.
//! - Drop commits a tombstone which says that a file remains. If it still does, the next start deletes it.
//! - A first write commits an empty file, then notes it in the manifest, and only then writes rows. So a file with rows
//!   is always missed if it is lost.
//!
//! A file counts its synced commits, and the manifest notes the count a moment later. A file with a lower count is an
//! older copy, and serves nothing until a Mend accepts it.

mod cell;
mod change;
mod file;
mod find;
mod folder;
mod keys;
mod layout;
mod logical;
mod manifest;
mod mend;
mod region;
mod rows;
mod salvage;
mod space;
mod state;
mod transfer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use metasrv_catalog::job::InputState;
use metasrv_catalog::region::{
    Admission, EngineKind, MoveStep, NodeMarks, RegionAction, RegionCall, RegionDone, RegionEntry, RegionErrorKind,
    RegionOutcome, RegionReport, RegionTarget,
};
use metasrv_stream::regions::state::StateChange;
use metasrv_stream::regions::{Access, Reply, Request};
use metasrv_types::{NodeId, RegionId, StateTableId};
use parking_lot::RwLock;
use rusqlite::ErrorCode;
use tokio::sync::Semaphore;

use self::file::RegionFile;
use self::folder::{DAMAGED, Folder};
use self::manifest::{Manifest, Record};
use self::region::Region;
use self::space::{DISK_FULL, Reserve};
use crate::engine::{Engine, Opened, Pages, Search, SharedAdmission, TextRow};
use crate::error::Error;
use crate::fault::{Fault, Result};
use crate::limits::{PREPARE_SLICE, REGIONS_AT_ONCE, SQLITE_BUSY_FILES};
use crate::locks::{RegionGuard, RegionLocks};

/// The version of the manifest and of region files. Version 2 added steps, staged changes and dropped columns.
const FORMAT: i64 = 2;

struct Sqlite {
    storage: Arc<Storage>,
    locks: RegionLocks,
    workers: Arc<Semaphore>,
}

struct Storage {
    admission: SharedAdmission,
    // Dropped before the folder, which holds the lock.
    manifest: Manifest,
    folder: Folder,
    reserve: Reserve,
}

impl Storage {
    fn host_of(&self, region: RegionId) -> Option<RegionId> {
        self.manifest.get(region)?.entry.host
    }
}

pub(crate) async fn open(node: NodeId, path: PathBuf) -> Result<Opened, Error> {
    let storage = format!("folder {}", path.display());
    let opened = tokio::task::spawn_blocking(move || open_blocking(node, path)).await;
    let opened = opened.unwrap_or_else(|error| Err(error.into()));
    opened.map_err(|fault| Error::Storage { storage, reason: fault.to_string() })
}

fn open_blocking(node: NodeId, path: PathBuf) -> Result<Opened> {
    let folder = Folder::lock(path)?;
    let reserve = Reserve::new(folder.root());
    drop(reserve.spend_if_short());
    let (manifest, admission, instance) = Manifest::open(&folder.manifest_path(), node)?;
    folder.sync_root()?;
    folder.probe()?;
    let admission = Arc::new(RwLock::new(admission));
    let storage = Arc::new(Storage { admission: admission.clone(), manifest, folder, reserve });
    for region in storage.manifest.regions(Record::is_doomed) {
        Region::load(&storage, region, storage.host_of(region))?;
    }
    let workers = Arc::new(Semaphore::new(SQLITE_BUSY_FILES));
    Ok(Opened { engine: Box::new(Sqlite { storage, locks: RegionLocks::default(), workers }), admission, instance })
}

/// The regions of a call that need only the manifest, and so share one commit.
#[derive(Default)]
struct Fileless {
    records: Vec<(RegionId, Record)>,
    guards: Vec<RegionGuard>,
    /// The last entry seen and what the call makes of it. A table's regions share theirs, and go on sharing
    /// unless each has first values of its own.
    last: Option<(Option<Arc<RegionEntry>>, Arc<RegionEntry>)>,
}

impl Sqlite {
    /// Runs `work` on a blocking thread, with the region to itself.
    async fn with_region<T: Send + 'static>(
        &self,
        id: RegionId,
        work: impl FnOnce(&mut Region) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_region_in(id, None, work).await
    }

    /// Like [`Self::with_region`], for a call that names the host of a region which the manifest may not know.
    async fn with_region_in<T: Send + 'static>(
        &self,
        id: RegionId,
        host: Option<RegionId>,
        work: impl FnOnce(&mut Region) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let guard = self.locks.lock(id).await?;
        let host = self.storage.host_of(id).or(host);
        let host_guard = match host {
            Some(host) => Some(self.locks.lock(host).await?),
            None => None,
        };
        let worker = self.workers.clone().acquire_owned().await.map_err(|_| stopped())?;
        let storage = self.storage.clone();
        let task = tokio::task::spawn_blocking(move || {
            let (guards, _worker) = (Vec::from_iter([guard].into_iter().chain(host_guard)), worker);
            let mut region = Region::load(&storage, id, host)?;
            region.guards = &guards;
            work(&mut region)
        });
        task.await?
    }

    /// Adds a region to `batch` if it is free, is not logical, has no file, needs none, and accepts the call. The steps
    /// of a move that writers wait for touch no file, so they take any region, and a whole group needs one commit.
    fn add_fileless(&self, batch: &mut Fileless, call: &RegionCall, target: &RegionTarget) -> Option<()> {
        let region = target.region;
        let guard = self.locks.try_lock(region)?;
        let record = self.storage.manifest.get(region);
        let has_file = record.as_ref().is_some_and(|record| record.has_file);
        let is_logical = target.host.or_else(|| self.storage.host_of(region)).is_some();
        let is_switch =
            matches!(call.action, RegionAction::Move(MoveStep::Seal | MoveStep::Complete | MoveStep::Activate));
        if !is_switch && (is_logical || has_file || self.storage.folder.holds(region)) {
            return None;
        }
        let old = record.map(|record| record.entry);
        let entry = match &batch.last {
            Some((seen, next))
                if seen.as_ref().map(Arc::as_ptr) == old.as_ref().map(Arc::as_ptr)
                    && target.first_values.is_empty() =>
            {
                next.clone()
            }
            _ => {
                let transition = self.storage.admission.read().transition(call, region, old.as_deref()).ok()?;
                if region::needs_file(&transition.effect).ok()? {
                    return None;
                }
                let entry = Arc::new(transition.entry);
                batch.last = target.first_values.is_empty().then(|| (old, entry.clone()));
                entry
            }
        };
        batch.records.push((region, Record { entry, has_file }));
        batch.guards.push(guard);
        Some(())
    }

    async fn commit(&self, Fileless { records, guards, .. }: Fileless) -> Vec<RegionOutcome> {
        let regions: Vec<_> = records.iter().map(|(region, _)| *region).collect();
        let committed = if records.is_empty() { Ok(()) } else { self.storage.manifest.put(records).wait().await };
        drop(guards);
        regions.into_iter().map(|region| outcome(region, committed.clone().map(|()| RegionDone::default()))).collect()
    }

    /// The region is free between the chunks of a `Prepare`, and its lock is fair, so a write waits for one at most.
    async fn execute_one(
        &self,
        call: Arc<RegionCall>,
        target: RegionTarget,
        deadline: Option<Instant>,
    ) -> RegionOutcome {
        let RegionTarget { region: id, first_values, host } = target;
        loop {
            let (call, first_values) = (call.clone(), first_values.clone());
            let result =
                self.with_region_in(id, host, move |region| region.execute(&call, &first_values, deadline)).await;
            let is_unfinished = result.as_ref().is_ok_and(|done| done.rows_left.is_some());
            if !is_unfinished || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return outcome(id, result);
            }
            if !self.storage.reserve.has_room() {
                return outcome(id, Err(Fault::failed(DISK_FULL)));
            }
        }
    }
}

#[async_trait]
impl Engine for Sqlite {
    fn kind(&self) -> EngineKind {
        EngineKind::Sqlite
    }

    fn location_template(&self) -> String {
        self.storage.folder.region_path("{host}").display().to_string()
    }

    async fn save(&self, admission: &Admission) -> Result<()> {
        let _spending = self.storage.reserve.spend_if_short();
        self.storage.manifest.save(admission.clone()).wait().await
    }

    async fn marks(&self) -> Result<NodeMarks> {
        self.storage.folder.probe().map(|()| self.storage.manifest.marks())
    }

    async fn save_marks(&self, marks: &NodeMarks) -> Result<()> {
        let _spending = self.storage.reserve.spend_if_short();
        self.storage.manifest.save_marks(marks.clone()).wait().await
    }

    async fn execute(&self, call: &Arc<RegionCall>) -> Vec<RegionOutcome> {
        let is_refusable = matches!(call.action, RegionAction::Create(_) | RegionAction::Prepare(_));
        if is_refusable && !self.storage.reserve.has_room() {
            return call.regions.iter().map(|target| outcome(target.region, Err(Fault::failed(DISK_FULL)))).collect();
        }
        let _spending = if is_refusable { None } else { self.storage.reserve.spend_if_short() };
        let deadline = call.in_slices.then(|| Instant::now() + PREPARE_SLICE);
        let mut batch = Fileless::default();
        let rest = call.regions.iter().filter(|target| self.add_fileless(&mut batch, call, target).is_none());
        let rest = stream::iter(rest.cloned().collect::<Vec<_>>())
            .map(|target| self.execute_one(call.clone(), target, deadline));
        let (mut outcomes, rest) =
            tokio::join!(self.commit(batch), rest.buffer_unordered(REGIONS_AT_ONCE).collect::<Vec<_>>());
        outcomes.extend(rest);
        // A write that fills the disk fails as any other might. Repeating it would not help, and an undo will.
        if is_refusable && !self.storage.reserve.has_room() {
            let is_unknown = |it: &&mut RegionOutcome| {
                it.result.as_ref().is_err_and(|error| error.kind == RegionErrorKind::Unavailable)
            };
            outcomes
                .iter_mut()
                .filter(is_unknown)
                .for_each(|it| *it = outcome(it.region, Err(Fault::failed(DISK_FULL))));
        }
        outcomes
    }

    async fn probe(&self) -> Result<()> {
        if self.workers.is_closed() { Err(stopped()) } else { self.storage.folder.probe() }
    }

    async fn regions(&self) -> Result<Vec<RegionId>> {
        let storage = self.storage.clone();
        let list = move || Ok([storage.folder.regions()?, storage.manifest.regions(Record::is_live)].concat());
        tokio::task::spawn_blocking(list).await?
    }

    async fn inspect(&self, region: RegionId) -> Result<Option<RegionReport>> {
        let _spending = self.storage.reserve.spend_if_short();
        self.with_region(region, |region| region.inspect()).await
    }

    /// A logical region's pages are read with those of its host.
    async fn find_damage(&self, region: RegionId) -> Result<Option<String>> {
        if self.storage.manifest.get(region).is_none_or(|record| !record.has_file || record.entry.host.is_some()) {
            return Ok(None);
        }
        let path = self.storage.folder.region_path(region);
        let name = path.display().to_string();
        // A connection of its own holds up no writer. A file that does not open is for `inspect` to report.
        let open = move |_: &mut Region| Ok(RegionFile::open(&path).ok());
        let Some(file) = self.with_region(region, open).await? else { return Ok(None) };
        let damage = tokio::task::spawn_blocking(move || file.find_damage()).await??;
        Ok(damage.map(|damage| {
            format!(
                "file {name} is damaged ({damage}). A repair keeps the rows that can be read, and leaves the file as \
                 {region}.db{DAMAGED}"
            )
        }))
    }

    async fn put(&self, region: RegionId, version: u64, rows: Vec<TextRow>) -> Result<()> {
        self.storage.reserve.hold()?;
        self.with_region(region, move |region| region.put(version, rows)).await
    }

    /// The region is free between pages, so a slow reader holds up no writer and pins no log.
    async fn scan(&self, region: RegionId, version: u64, pages: &Pages) -> Result<()> {
        // Opening a file takes space for the index of its log.
        drop(self.storage.reserve.spend_if_short());
        let mut next = Some(i64::MIN);
        while let Some(start) = next {
            let (page, rest) = self.with_region(region, move |region| region.page(version, start)).await?;
            pages.send(page).await?;
            next = rest;
        }
        Ok(())
    }

    async fn find(&self, region: RegionId, version: u64, search: Search) -> Result<Vec<Option<TextRow>>> {
        drop(self.storage.reserve.spend_if_short());
        self.with_region(region, move |region| region.find(version, search)).await
    }

    async fn sizes(&self) -> Result<Vec<(RegionId, u64)>> {
        let storage = self.storage.clone();
        let mut sizes = Vec::new();
        for (region, bytes, has_log) in tokio::task::spawn_blocking(move || storage.folder.file_sizes()).await?? {
            // A log holds both new pages and copies of old ones, so only SQLite knows how large the file will be.
            let with_log =
                if has_log { self.with_region(region, |region| region.bytes()).await.ok().flatten() } else { None };
            sizes.push((region, with_log.unwrap_or(bytes)));
        }
        Ok(sizes)
    }

    async fn estimate_rows(&self, region: RegionId) -> Result<u64> {
        self.with_region(region, |region| region.estimate_rows()).await
    }

    async fn change_state(
        &self,
        call: &Arc<RegionCall>,
        region: RegionId,
        id: StateTableId,
        change: StateChange,
    ) -> Result<Option<InputState>> {
        let (call, _spending) = (call.clone(), self.storage.reserve.spend_if_short());
        self.with_region(region, move |region| region.change_state(&call, id, change)).await
    }

    async fn access(&self, region: RegionId, access: Arc<Access>) -> Result<Reply> {
        if matches!(access.request, Request::Write(_)) {
            self.storage.reserve.hold()?;
        }
        self.with_region(region, move |region| region.access(&access)).await
    }

    async fn close(&self) {
        let idle = self.workers.acquire_many(SQLITE_BUSY_FILES as u32).await;
        self.workers.close();
        drop(idle);
        let storage = self.storage.clone();
        let close = move || {
            storage.manifest.close();
            storage.folder.close();
        };
        tokio::task::spawn_blocking(close).await.ok();
    }
}

fn outcome(region: RegionId, result: Result<RegionDone>) -> RegionOutcome {
    RegionOutcome { region, result: result.map_err(|fault| fault.in_region(region)) }
}

fn stopped() -> Fault {
    Fault::unavailable("the node has stopped")
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                Self::busy("another process holds a lock on its SQLite file")
            }
            // A commit that fails in these ways may yet be found in the log.
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::OutOfMemory | ErrorCode::CannotOpen) => {
                Self::unavailable(format!("SQLite: {error}"))
            }
            _ => match error {
                rusqlite::Error::SqlInputError { msg, .. } => Self::failed(format!("SQLite: {msg}")),
                other => Self::failed(format!("SQLite: {other}")),
            },
        }
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(error)
    }
}
