//! One region while its lock, and that of its host, is held: keeps its file and its manifest record in step.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use metasrv_catalog::job::InputState;
use metasrv_catalog::region::{
    RegionAction, RegionCall, RegionDone, RegionEffect, RegionEntry, RegionErrorKind, RegionReport, RegionState,
    Transition,
};
use metasrv_stream::regions::state::{StateChange, state_table_ids};
use metasrv_stream::regions::{Access, Reply, Request};
use metasrv_types::{RegionId, StateTableId};
use rusqlite::Connection;

use super::change::{self, Pace, Staging};
use super::file::{Durability, RegionFile};
use super::layout::{Layout, side_table};
use super::manifest::Record;
use super::space::{self, DISK_FULL, Usage};
use super::{Storage, logical, mend, rows, state};
use crate::engine::{Batch, Page, TextRow, state_at};
use crate::fault::{Fault, Result};
use crate::limits::{SQLITE_CACHE_KIB, SQLITE_SMALL_APPLY_BYTES, SQLITE_STAGING_CACHE_KIB};
use crate::locks::RegionGuard;
use crate::row_function::RowFunction;
use crate::state::{no_region, no_state_table};

pub(super) struct Region<'a> {
    storage: &'a Storage,
    id: RegionId,
    /// The physical region whose file a logical region uses. "Its file" then means its own tables in that one.
    host: Option<RegionId>,
    entry: Option<Arc<RegionEntry>>,
    contents: Contents,
    /// Its file has had fewer writes than the manifest knows of.
    is_older_copy: bool,
    /// The locks that are held for it.
    pub guards: &'a [RegionGuard],
}

enum Contents {
    /// It has never had a write.
    Empty,
    File(RegionFile),
    /// The manifest knows of a file that is not there.
    Lost,
    /// There is a file, which cannot be read or is another region's.
    Damaged(String),
}

/// Whether an effect on a region without a file must make one. It fails as it would on an empty table.
pub(super) fn needs_file(effect: &RegionEffect) -> Result<bool> {
    match effect {
        RegionEffect::Create(schema) | RegionEffect::Mend(schema) => Layout::check_size(schema).map(|()| false),
        RegionEffect::Prepare { from, change } | RegionEffect::Apply { from, change } => {
            Layout::check_size(&change.target)?;
            RowFunction::new(from, change, &[])?;
            Ok(change.inserted_rows().next().is_some())
        }
        RegionEffect::None | RegionEffect::Drop | RegionEffect::Undo => Ok(false),
    }
}

impl<'a> Region<'a> {
    /// Finishes whatever a crash interrupted between the region's two files.
    pub fn load(storage: &'a Storage, id: RegionId, host: Option<RegionId>) -> Result<Self> {
        let record = storage.manifest.get(id);
        let entry = record.as_ref().map(|record| record.entry.clone());
        let mut region =
            Self { storage, id, host, entry, contents: Contents::Empty, is_older_copy: false, guards: &[] };
        if let Some(record) = record.as_ref().filter(|record| record.is_doomed()) {
            region.delete_file(record.entry.clone())?;
            return Ok(region);
        }
        let noted = record.is_some_and(|record| record.has_file);
        match region.open_file(noted) {
            Ok(Some((file, copy))) => {
                let known = storage.manifest.file_writes(region.file_owner());
                region.is_older_copy = known.is_some_and(|known| file.writes.wrapping_sub(known) < 0);
                region.contents = Contents::File(file);
                region.catch_up(copy, noted)?;
            }
            Ok(None) if noted => region.contents = Contents::Lost,
            Ok(None) => {}
            Err(Fault::Engine(RegionErrorKind::Failed, reason)) => region.contents = Contents::Damaged(reason),
            Err(fault) => return Err(fault),
        }
        Ok(region)
    }

    fn open_file(&self, noted: bool) -> Result<Option<(RegionFile, Option<RegionEntry>)>> {
        let Some(mut file) = self.storage.folder.open(self.file_owner())? else { return Ok(None) };
        file.read_writes()?;
        if let Some(host) = self.host {
            let Some(copy) = logical::entry(&file.connection, self.id)? else {
                self.storage.folder.put_back(host, file);
                return Ok(None);
            };
            return Ok(Some((file, Some(copy))));
        }
        if !noted && file.is_blank()? {
            self.storage.folder.delete(self.id)?;
            return Ok(None);
        }
        let copy = file.entry(self.id)?;
        Ok(Some((file, copy)))
    }

    fn catch_up(&mut self, copy: Option<RegionEntry>, noted: bool) -> Result<()> {
        // A file without a live entry is an orphan, to be reported and not adopted.
        let Some(entry) = self.entry.clone().filter(|entry| entry.state.is_some()) else { return Ok(()) };
        let version = |entry: &RegionEntry| entry.state.as_ref().map(|state| state.schema.version);
        match copy {
            Some(copy) if copy.fence > entry.fence => self.record(Arc::new(copy), true),
            // Another copy of the file was put back. Its rows are of its own version, which a repair brings level.
            Some(copy) if copy.state.is_some() && version(&copy) != version(&entry) => {
                let moving = entry.state.as_ref().and_then(|state| state.moving.clone());
                let state = copy.state.map(|state| RegionState { moving, ..state });
                self.record(Arc::new(RegionEntry { fence: entry.fence, state, host: entry.host }), true)
            }
            _ if !noted => self.record(entry, true),
            _ => Ok(()),
        }
    }

    /// A `Prepare` stages one chunk, and is repeated until no rows are left or its slice ends at `deadline`.
    pub fn execute(
        &mut self,
        call: &RegionCall,
        first_values: &[i64],
        deadline: Option<Instant>,
    ) -> Result<RegionDone> {
        let Transition { entry, effect } =
            self.storage.admission.read().transition(call, self.id, self.entry.as_deref())?;
        let entry = Arc::new(entry);
        if needs_file(&effect)? {
            self.ensure_file()?;
        }
        if matches!(effect, RegionEffect::Mend(_)) && self.host.is_none() {
            self.keep_what_is_left()?;
        }
        // A repeated create has no effect, yet the first may have crashed before it made the table.
        let makes_table = matches!(effect, RegionEffect::Create(_) | RegionEffect::Mend(_))
            || matches!(call.action, RegionAction::Create(_));
        let host_to_join = self.host.filter(|_| makes_table);
        if let (Some(host), Contents::Empty | Contents::Lost) = (host_to_join, &self.contents) {
            let file = self.file_of_host(host)?;
            self.storage.folder.put_back(host, file);
        }
        if !matches!(effect, RegionEffect::None | RegionEffect::Create(_) | RegionEffect::Mend(_)) {
            space::give_back(&self.storage.folder.reserve_path(self.id));
        }
        let is_prepare = matches!(call.action, RegionAction::Prepare(_))
            && entry.state.as_ref().and_then(|state| state.prepared.as_ref()).is_some_and(|it| it.id == call.change_id);
        let (turn, mut done) = (Turn { guards: self.guards, deadline }, RegionDone::default());
        match (&effect, &self.contents) {
            (_, Contents::Empty) => self.record(entry, false)?,
            (RegionEffect::Drop, _) => {
                self.spare_hosted(call)?;
                self.record(entry.clone(), true)?;
                self.delete_file(entry)?;
            }
            (RegionEffect::Create(_), _) => {
                let path = self.path();
                return Err(Fault::failed(format!("{path} is there already, without a manifest entry. Move it away")));
            }
            (RegionEffect::Mend(_), Contents::Lost) => self.delete_file(entry)?,
            (RegionEffect::None, _) if is_prepare => done = self.go_on_staging(entry, turn)?,
            // A tombstone must not claim an orphan's file, which would then be deleted.
            (RegionEffect::None, _) => self.record(entry.clone(), entry.state.is_some())?,
            (RegionEffect::Undo, Contents::Lost | Contents::Damaged(_)) => self.record(entry, true)?,
            (RegionEffect::Undo, _) if self.is_older_copy => self.record(entry, true)?,
            _ => {
                let (storage, id, is_logical) = (self.storage, self.id, self.host.is_some());
                let is_staged = self.has_prepared(call, first_values);
                let file = self.file()?;
                let copy = if is_logical { logical::entry(&file.connection, id)? } else { file.entry(id)? };
                check_table(copy.as_ref(), &entry)?;
                done = file.change(id, &entry, |connection| match &entry.state {
                    Some(state) => {
                        Work { connection, storage, id, state, turn }.perform(&effect, is_staged, first_values)
                    }
                    None => Ok(RegionDone::default()),
                })?;
                if effect == RegionEffect::Undo && storage.reserve.is_low() {
                    // The log keeps the size that the undone change gave it, unless it is cut back.
                    file.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(())).ok();
                }
                self.record(entry, true)?;
            }
        }
        // After the manifest, so that the host's file never has a table which a drop would not find.
        if host_to_join.is_some() {
            self.ensure_file()?;
        }
        Ok(done)
    }

    /// Accepts a file that is an older copy, and salvages one that is damaged.
    fn keep_what_is_left(&mut self) -> Result<()> {
        let Contents::File(file) = &self.contents else { return Ok(()) };
        self.storage.manifest.note_file_writes(self.id, file.writes);
        self.is_older_copy = false;
        if file.find_damage()?.is_some()
            && let Contents::File(damaged) = std::mem::replace(&mut self.contents, Contents::Lost)
        {
            self.contents = Contents::File(self.storage.folder.salvage(self.id, damaged)?);
        }
        Ok(())
    }

    /// Whether `call` applies the very change that is prepared.
    fn has_prepared(&self, call: &RegionCall, first_values: &[i64]) -> bool {
        let prepared = self.entry.as_ref().and_then(|entry| entry.state.as_ref()?.prepared.as_ref());
        let (Some(prepared), RegionAction::Apply(change)) = (prepared, &call.action) else { return false };
        prepared.id == call.change_id && prepared.first_values == first_values && prepared.change == *change
    }

    fn go_on_staging(&mut self, entry: Arc<RegionEntry>, turn: Turn) -> Result<RegionDone> {
        let (storage, id, state) = (self.storage, self.id, entry.state.as_ref().ok_or_else(no_region)?);
        let is_first_chunk_of_call = self.entry.as_ref().is_none_or(|old| old.fence != entry.fence);
        let file = self.file()?;
        let done =
            file.write(Durability::Unsynced, |connection| Work { connection, storage, id, state, turn }.stage_chunk())?;
        if done.rows_left.is_none() {
            // The leader may commit on this answer, so the chunks must be durable. A synced commit makes them so.
            file.change(id, &entry, |_| Ok(()))?;
        }
        if is_first_chunk_of_call {
            self.record(entry, true)?;
        }
        Ok(done)
    }

    pub fn inspect(&mut self) -> Result<Option<RegionReport>> {
        let path = self.path();
        let Some(state) = self.entry.as_ref().and_then(|entry| entry.state.as_ref()) else {
            let drift = vec![format!("{path} has no manifest entry")];
            let orphan = RegionReport::without_entry(self.id, drift);
            return Ok((!matches!(self.contents, Contents::Empty)).then_some(orphan));
        };
        let damaged = |how: String| RegionReport { damaged: true, ..state.report(self.id, vec![how]) };
        let unusable = |reason: &str| damaged(format!("{path} is unusable: {reason}"));
        Ok(Some(match &self.contents {
            Contents::Empty => state.report(self.id, Vec::new()),
            Contents::Lost => state.report(self.id, vec![format!("{path} is missing, and its rows with it")]),
            Contents::Damaged(reason) => unusable(reason),
            Contents::File(file) => match self.inspect_file(file, state) {
                Ok(report) if self.is_older_copy => {
                    RegionReport { drift: vec![older_copy(&path, self.host)], damaged: true, ..report }
                }
                Err(Fault::Engine(RegionErrorKind::Failed, reason)) => unusable(&reason),
                report => report?,
            },
        }))
    }

    fn inspect_file(&self, file: &RegionFile, state: &RegionState) -> Result<RegionReport> {
        let drift = mend::describe_drift(&file.connection, &Layout::new(&state.schema))?;
        let ledger = state::Held::new(&file.connection, state).stored_ledger()?;
        let (state_tables, hosted) = (state_table_ids(ledger.as_deref()), self.hosted()?);
        Ok(RegionReport { state_tables, hosted, ..state.report(self.id, drift) })
    }

    /// The live logical regions in its file.
    fn hosted(&self) -> Result<Vec<RegionId>> {
        let (Contents::File(file), None) = (&self.contents, self.host) else { return Ok(Vec::new()) };
        let mut regions = logical::regions(&file.connection)?;
        regions.retain(|region| self.storage.manifest.get(*region).is_some_and(|record| record.is_live()));
        Ok(regions)
    }

    /// Refuses to delete rows that nobody asked to. It is only busy, since their own drop may be on its way.
    fn spare_hosted(&self, call: &RegionCall) -> Result<()> {
        let hosted = self.hosted()?;
        if hosted.is_empty() {
            return Ok(());
        }
        let named: HashSet<_> = call.regions.iter().map(|target| target.region).collect();
        match hosted.into_iter().find(|region| !named.contains(region)) {
            None => Ok(()),
            Some(region) => Err(Fault::busy(format!(
                "its file holds the rows of logical region {region}. If they may go, run: metasrv region drop {region}"
            ))),
        }
    }

    pub fn put(&mut self, version: u64, texts: Vec<TextRow>) -> Result<()> {
        let entry = self.entry.clone();
        let state = state_at(entry.as_deref(), version)?;
        let Batch { rows, misfit } = Batch::read(state, texts)?;
        if rows.is_empty() {
            return misfit.map_or(Ok(()), Err);
        }
        self.ensure_file()?;
        let (id, file) = (self.id, self.file()?);
        // A sink must never have read what a power cut can take back.
        let is_streamed = state::exists(&file.connection, &state.schema)?;
        let durability =
            if state.schema.wal.skip_wal && !is_streamed { Durability::Unsynced } else { Durability::Synced };
        file.write(durability, |connection| {
            if is_streamed {
                state::before_put(connection, id, state, &rows)?;
            }
            change::put(connection, state, &rows)?;
            misfit.map_or(Ok(()), Err)
        })
    }

    pub fn change_state(
        &mut self,
        call: &RegionCall,
        table: StateTableId,
        change: StateChange,
    ) -> Result<Option<InputState>> {
        let entry = Arc::new(self.storage.admission.read().transition(call, self.id, self.entry.as_deref())?.entry);
        let has_file = entry.state.is_some() && matches!(self.contents, Contents::File(_));
        if matches!(change, StateChange::Detach) && !has_file {
            return self.execute(call, &[], None).map(|_| None);
        }
        let (id, held) = (self.id, entry.state.as_ref().ok_or_else(no_region)?);
        self.ensure_file()?;
        let sealed = self.file()?.change(id, &entry, |connection| {
            state::create(connection, &held.schema)?;
            state::now(state::load(connection, id, held)?.change(table, change))
        })?;
        self.record(entry, true).map(|()| sealed)
    }

    pub fn access(&mut self, access: &Access) -> Result<Reply> {
        let (id, entry) = (self.id, self.entry.clone());
        let held = entry.as_ref().and_then(|entry| entry.state.as_ref()).ok_or_else(no_region)?;
        if matches!(self.contents, Contents::Empty) {
            return Err(no_state_table(access.state));
        }
        // An acknowledgement that is lost only keeps records for longer.
        let may_be_lost = matches!(access.request, Request::Read { .. } | Request::Acknowledge { vouches: false, .. });
        let durability = if may_be_lost { Durability::Unsynced } else { Durability::Synced };
        self.file()?.write(durability, |connection| state::now(state::load(connection, id, held)?.access(access)))
    }

    /// The rows from row id `start` on, and where the next page starts.
    pub fn page(&mut self, version: u64, start: i64) -> Result<(Page, Option<i64>)> {
        let schema = state_at(self.entry.as_deref(), version)?.schema.clone();
        if matches!(self.contents, Contents::Empty) {
            return Ok((Page::default(), None));
        }
        rows::page(&self.file()?.connection, &Layout::new(&schema), start)
    }

    pub fn bytes(&mut self) -> Result<Option<u64>> {
        const SIZE: &str = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let size = self.written_file()?.map(|file| file.connection.query_row(SIZE, [], |row| row.get(0)));
        Ok(size.transpose()?.map(i64::unsigned_abs))
    }

    pub fn entry(&self) -> Option<&RegionEntry> {
        self.entry.as_deref()
    }

    /// `None` if the region has never had a write.
    pub fn written_file(&mut self) -> Result<Option<&mut RegionFile>> {
        if matches!(self.contents, Contents::Empty) { Ok(None) } else { self.file().map(Some) }
    }

    pub fn ensure_file(&mut self) -> Result<()> {
        let (Contents::Empty, Some(entry)) = (&self.contents, self.entry.clone()) else { return Ok(()) };
        let Some(state) = &entry.state else { return Ok(()) };
        let mut file = match self.host {
            Some(host) => self.file_of_host(host)?,
            None => self.storage.folder.create(self.id)?,
        };
        file.change(self.id, &entry, |connection| {
            Ok(connection.execute_batch(&Layout::new(&state.schema).create_all())?)
        })?;
        self.contents = Contents::File(file);
        self.record(entry, true)
    }

    /// Takes the file of a logical region's host, which gets one now if it has never had a write.
    fn file_of_host(&self, id: RegionId) -> Result<RegionFile> {
        let is_physical = |record: Record| record.is_live() && record.entry.host.is_none();
        let remedy = "Run `metasrv repair` on the physical table first";
        if !self.storage.manifest.get(id).is_some_and(is_physical) {
            return Err(Fault::failed(format!("its physical region {id} is not on this node. {remedy}")));
        }
        let mut host = Self::load(self.storage, id, None)?;
        host.ensure_file()?;
        match std::mem::replace(&mut host.contents, Contents::Empty) {
            Contents::File(file) if !host.is_older_copy => Ok(file),
            _ => Err(Fault::failed(format!("{} of its physical region is missing or unusable. {remedy}", host.path()))),
        }
    }

    /// Removes the region's data, and then records `entry` as that of a region with none.
    fn delete_file(&mut self, entry: Arc<RegionEntry>) -> Result<()> {
        match self.host {
            Some(host) => self.leave_file_of(host)?,
            None => self.storage.folder.delete(self.id)?,
        }
        self.contents = Contents::Empty;
        self.record(entry, false)
    }

    fn leave_file_of(&mut self, host: RegionId) -> Result<()> {
        self.put_back_file();
        let remove = || -> Result<()> {
            let Some(mut file) = self.storage.folder.open(host)? else { return Ok(()) };
            file.write(Durability::Synced, |connection| logical::remove(connection, self.id))?;
            self.storage.folder.put_back(host, file);
            Ok(())
        };
        // A damaged file goes with the physical table, which cannot be dropped before this region is.
        remove().or_else(|fault| if fault.is_transient() { Err(fault) } else { Ok(()) })
    }

    fn put_back_file(&mut self) {
        if let Contents::File(file) = std::mem::replace(&mut self.contents, Contents::Empty) {
            if !self.is_older_copy {
                self.storage.manifest.note_file_writes(self.file_owner(), file.writes);
            }
            self.storage.folder.put_back(self.file_owner(), file);
        }
    }

    fn file_owner(&self) -> RegionId {
        self.host.unwrap_or(self.id)
    }

    fn file(&mut self) -> Result<&mut RegionFile> {
        let path = self.path();
        match &mut self.contents {
            Contents::File(_) if self.is_older_copy => Err(Fault::failed(older_copy(&path, self.host))),
            Contents::File(file) => Ok(file),
            Contents::Empty | Contents::Lost => Err(Fault::drifted(format!("{path} is missing"))),
            Contents::Damaged(reason) => Err(Fault::failed(format!(
                "{path} is unusable: {reason}. Restore it, or move it away and run `metasrv repair` on the table"
            ))),
        }
    }

    fn record(&mut self, entry: Arc<RegionEntry>, has_file: bool) -> Result<()> {
        self.storage.manifest.put(vec![(self.id, Record { entry: entry.clone(), has_file })]).wait_blocking()?;
        self.entry = Some(entry);
        Ok(())
    }

    fn path(&self) -> String {
        let part = if self.host.is_some() { "its table in " } else { "" };
        format!("{part}file {}", self.storage.folder.region_path(self.file_owner()).display())
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        self.put_back_file();
    }
}

fn older_copy(path: &str, host: Option<RegionId>) -> String {
    let table = if host.is_some() { "physical table" } else { "table" };
    format!(
        "{path} is an older copy, and lacks later writes. Put the newer file back, or go on from this one with \
         `metasrv repair` on the {table}"
    )
}

/// A repair may adopt an orphan's file, but not one that holds the rows of another table.
fn check_table(copy: Option<&RegionEntry>, entry: &RegionEntry) -> Result<()> {
    let table = |entry: &RegionEntry| entry.state.as_ref().map(|state| state.schema.table);
    match copy.and_then(table) {
        Some(owner) if Some(owner) != table(entry) => Err(Fault::failed(format!("its file belongs to table {owner}"))),
        _ => Ok(()),
    }
}

/// A transaction on a region's file, which will leave the region in `state`.
struct Work<'a> {
    connection: &'a Connection,
    storage: &'a Storage,
    id: RegionId,
    state: &'a RegionState,
    turn: Turn<'a>,
}

/// What limits the time for which staging keeps a region.
#[derive(Clone, Copy)]
struct Turn<'a> {
    guards: &'a [RegionGuard],
    deadline: Option<Instant>,
}

impl Turn<'_> {
    fn is_last(self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

impl Work<'_> {
    /// `is_staged` says that what is staged in the file belongs to the change that `effect` applies.
    fn perform(&self, effect: &RegionEffect, is_staged: bool, first_values: &[i64]) -> Result<RegionDone> {
        let Self { connection, id, state, .. } = *self;
        if !is_staged {
            change::discard(connection, &side_table(&state.schema, ""))?;
        }
        match effect {
            RegionEffect::Prepare { from, change } => {
                mend::require_definition(connection, &Layout::new(from))?;
                if change.inserted_rows().next().is_some() {
                    state::before_insert(connection, id, state)?;
                }
                return self.stage_chunk();
            }
            RegionEffect::Apply { from, change } => {
                mend::require_definition(connection, &Layout::new(from))?;
                let inserted = Staging::new(connection, from, change, first_values)?.apply()?;
                state::after_apply(connection, id, state, from, change.truncates(), &inserted)?;
            }
            RegionEffect::Mend(schema) => {
                mend::mend(connection, &Layout::new(schema)).map_err(Fault::while_mending)?;
                if let Some(staging) = Staging::of(connection, state)? {
                    staging.advance(Pace::ToTheEnd).map_err(Fault::while_mending)?;
                }
            }
            RegionEffect::None | RegionEffect::Create(_) | RegionEffect::Drop | RegionEffect::Undo => {}
        }
        Ok(RegionDone::default())
    }

    /// Until the leader has said where a serial fill starts, this only counts the rows.
    fn stage_chunk(&self) -> Result<RegionDone> {
        let Self { connection, storage, id, state, turn } = *self;
        let (Some(staging), Some(prepared)) = (Staging::of(connection, state)?, &state.prepared) else {
            return Ok(RegionDone { rows: rows::count(connection, &Layout::new(&state.schema))?, rows_left: None });
        };
        let must_yield = &|| turn.is_last() || turn.guards.iter().any(RegionGuard::is_awaited);
        connection.pragma_update(None, "cache_size", -SQLITE_STAGING_CACHE_KIB)?;
        let done = staging.advance(Pace::Chunk { free_bytes: storage.reserve.free_bytes(), must_yield });
        if turn.is_last() || !done.as_ref().is_ok_and(|done| done.rows_left.is_some()) {
            connection.pragma_update(None, "cache_size", -SQLITE_CACHE_KIB)?;
        }
        let done = done?;
        if done.rows_left.is_none() {
            let bytes = Usage::read(connection)?.bytes_to_apply(&prepared.change);
            if bytes > SQLITE_SMALL_APPLY_BYTES {
                let reserved = space::set_aside(&storage.folder.reserve_path(id), bytes);
                reserved.map_err(|fault| if fault.is_busy() { Fault::failed(DISK_FULL) } else { fault })?;
            }
        }
        Ok(done)
    }
}
