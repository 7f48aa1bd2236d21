//! Reads the outboxes of a table's regions as one stream, holding at most one page of each.
//!
//! A region that has passed a barrier waits until all regions have, and so does a region at a truncate. Regions that
//! were sealed at different positions may have a barrier and a truncate in different orders. The truncate then goes
//! first.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use metasrv_catalog::Route;
use metasrv_catalog::job::{Epoch, Lsn, Position, SnapshotStatus};
use metasrv_catalog::region::RegionSchema;
use metasrv_types::StateTableId;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, timeout_at};

use super::{Change, Definition, Offsets, Origin};
use crate::error::{Error, Result};
use crate::limits::{MAX_MERGED_BYTES, MERGE_IDLE_INTERVAL, OUTBOX_WAIT};
use crate::regions::{OutboxChange, OutboxPage, OutboxRecord, Regions, RegionsError, TextRow, TruncateId};

type Read = (usize, Result<OutboxPage, RegionsError>);

/// One cursor on every region, under one epoch.
#[derive(Clone)]
pub(super) struct Cursors {
    pub regions: Arc<dyn Regions>,
    pub id: StateTableId,
    pub epoch: Epoch,
}

impl Cursors {
    /// Reads a page for use, so the region must first vouch for it.
    async fn take(&self, route: Route, after: u64, wait: Duration) -> Result<OutboxPage, RegionsError> {
        let page = self.regions.read(route, self.id, self.epoch, after, wait).await?;
        if !page.records.is_empty() {
            self.regions.acknowledge(route, self.id, self.epoch, 0).await?;
        }
        Ok(page)
    }
}

pub(super) enum Event {
    /// Rows of [`Merge::schema`]. With none, only the offsets have moved.
    Changes(Vec<Change<TextRow>>),
    Truncate(Lsn),
    /// Every region has passed a barrier, and [`Merge::schema`] has changed.
    Schema,
    /// Nothing could be taken for a while.
    Idle,
}

pub(super) struct Merge {
    definition: Arc<Definition>,
    cursors: Cursors,
    inputs: Vec<Input>,
    schema: Arc<RegionSchema>,
    reads: JoinSet<Read>,
    /// The input to take from next, so that a busy one starves no other.
    turn: usize,
}

struct Input {
    route: Route,
    copied_rows: u64,
    vouched: Option<u64>,
    /// The last record taken.
    offset: u64,
    /// Of the record after `offset`.
    schema: Arc<RegionSchema>,
    page: VecDeque<OutboxRecord>,
    page_bytes: u64,
    unread_bytes: u64,
    is_reading: bool,
    /// Truncates that other regions had before their copies were taken. Until they come, records here are void.
    missed: BTreeMap<StateTableId, Position>,
}

impl Merge {
    /// Takes the cursors over from any predecessor. [`Self::seek`] must follow.
    pub async fn open(definition: Arc<Definition>, cursors: Cursors) -> Result<Self> {
        let table = &definition.merge.table;
        let open = |route: &Route| cursors.regions.open_cursor(*route, cursors.id, cursors.epoch);
        let states = try_join_all(table.routes.iter().map(open)).await?;
        let mut truncates: Vec<_> = states.iter().flat_map(|state| state.truncated.iter().copied()).collect();
        truncates.sort();
        let latest: BTreeMap<_, _> = truncates.into_iter().collect();
        let schema = Arc::new(table.region_schema());
        let inputs = table.routes.iter().zip(states).map(|(route, state)| Input {
            route: *route,
            copied_rows: state.copied_rows,
            vouched: state.vouched,
            offset: state.acknowledged,
            schema: schema.clone(),
            page: VecDeque::new(),
            page_bytes: 0,
            unread_bytes: 0,
            is_reading: false,
            missed: latest.clone().into_iter().filter(|truncate| !state.truncated.contains(truncate)).collect(),
        });
        Ok(Self { inputs: inputs.collect(), definition, cursors, schema, reads: JoinSet::new(), turn: 0 })
    }

    /// Only measures the lag.
    pub async fn peek(&mut self) -> Result<()> {
        let Cursors { regions, id, epoch } = &self.cursors;
        for input in &mut self.inputs {
            input.fill(regions.read(input.route, *id, *epoch, input.offset, Duration::ZERO).await?);
        }
        Ok(())
    }

    pub async fn seek(&mut self, offsets: &Offsets, furthest: &Offsets) -> Result<()> {
        for input in &mut self.inputs {
            let (region, acknowledged) = (input.route.region, input.offset);
            input.offset = offsets.get(&region).copied().unwrap_or(0);
            if input.vouched.is_some_and(|vouched| furthest.get(&region).is_some_and(|offset| *offset > vouched)) {
                let table = &self.definition.merge.table.name;
                let cause =
                    format!("region {region} of {table} has gone back in time, and lacks changes that the sink has");
                return Err(self.definition.diverged(cause));
            }
            if input.offset < acknowledged {
                return Err(self.definition.diverged(format!(
                    "the sink's output has gone back to record {} of region {region}, after it had stored {acknowledged}",
                    input.offset
                )));
            }
            if input.offset > 0 {
                input.missed.clear();
            }
        }
        // A region that has never vouched for anything must do so, or a copy of it could not be told to be older.
        let Cursors { regions, id, epoch } = &self.cursors;
        let unvouched: Vec<_> =
            self.inputs.iter().filter(|it| it.vouched.is_none()).map(|it| (it.route, it.offset)).collect();
        try_join_all(unvouched.into_iter().map(|(route, offset)| regions.acknowledge(route, *id, *epoch, offset)))
            .await?;
        self.read(Duration::ZERO);
        while let Some(read) = self.reads.join_next().await {
            self.receive(read)?;
        }
        self.schema = self.oldest_schema().clone();
        Ok(())
    }

    pub fn schema(&self) -> &Arc<RegionSchema> {
        &self.schema
    }

    /// Where to resume, once all events so far have taken effect.
    pub fn offsets(&self) -> Offsets {
        // An input that is still skipping records before a missed truncate stays at offset 0. After a restart, that
        // offset tells the merge to skip them again.
        let inputs = self.inputs.iter().filter(|input| input.missed.is_empty());
        inputs.map(|input| (input.route.region, input.offset)).collect()
    }

    pub async fn next(&mut self) -> Result<Event> {
        let deadline = Instant::now() + MERGE_IDLE_INTERVAL;
        loop {
            while let Some(read) = self.reads.try_join_next() {
                self.receive(read)?;
            }
            let event = self.take()?;
            // The next pages travel while the event is written.
            self.read(OUTBOX_WAIT);
            if let Some(event) = event {
                return Ok(event);
            }
            match timeout_at(deadline, self.reads.join_next()).await {
                Ok(Some(read)) => self.receive(read)?,
                Ok(None) | Err(_) => break,
            }
        }
        tokio::time::sleep_until(deadline).await;
        self.read_again().await?;
        Ok(Event::Idle)
    }

    pub fn lag_bytes(&self) -> u64 {
        self.inputs.iter().map(|input| input.page_bytes + input.unread_bytes).sum()
    }

    /// `None` once the rows that were there before the sink have been taken.
    pub fn copy_status(&self) -> Option<SnapshotStatus> {
        let status = SnapshotStatus {
            splits_done: self.inputs.iter().filter(|input| input.offset >= input.copied_rows).count() as u64,
            splits_total: self.inputs.len() as u64,
            rows_copied: self.inputs.iter().map(|input| input.offset.min(input.copied_rows)).sum(),
        };
        (status.splits_done < status.splits_total).then_some(status)
    }

    /// Why an idle merge leaves records untaken, if it does.
    pub fn waits_for(&self) -> Option<Error> {
        let waiting = self.inputs.iter().find(|input| !input.page.is_empty())?;
        let table = &self.definition.merge.table.name;
        let cause = match self.inputs.iter().find(|input| input.page.is_empty()) {
            Some(late) if waiting.truncate().is_some() => {
                format!("the sink waits for a truncate of {table} to reach region {}", late.route.region)
            }
            _ => format!("the sink waits at a change of the schema of {table}"),
        };
        Some(Error::passing(cause).with_fix("If it lasts, see what holds the table up. Run: metasrv procedure list"))
    }

    fn take(&mut self) -> Result<Option<Event>> {
        let oldest = self.oldest_schema();
        if oldest.version > self.schema.version && self.inputs.iter().all(|input| input.missed.is_empty()) {
            self.schema = oldest.clone();
            return Ok(Some(Event::Schema));
        }
        if self.inputs.iter().all(|input| input.truncate().is_some()) {
            return self.take_truncate().map(Some);
        }
        let version = self.schema.version;
        let is_truncating =
            self.inputs.iter().any(|input| input.schema.version == version && input.truncate().is_some());
        let limits =
            Limits { schema: &self.schema, known_version: self.definition.merge.table.region_version, is_truncating };
        let (mut changes, mut taken_bytes) = (Vec::new(), 0);
        for _ in 0..self.inputs.len() {
            self.turn = (self.turn + 1) % self.inputs.len();
            taken_bytes += self.inputs[self.turn].drain(&limits, &mut changes);
            if taken_bytes >= MAX_MERGED_BYTES {
                break;
            }
        }
        Ok((taken_bytes > 0).then_some(Event::Changes(changes)))
    }

    fn take_truncate(&mut self) -> Result<Event> {
        if self.inputs.windows(2).any(|pair| pair[0].truncate() != pair[1].truncate()) {
            let table = &self.definition.merge.table.name;
            return Err(self.definition.diverged(format!("a truncate of {table} reached only some of its regions")));
        }
        let lsn = self.inputs.iter_mut().filter_map(Input::pop).map(|record| record.lsn).max();
        Ok(Event::Truncate(lsn.unwrap_or_default()))
    }

    fn oldest_schema(&self) -> &Arc<RegionSchema> {
        self.inputs.iter().map(|input| &input.schema).min_by_key(|schema| schema.version).unwrap_or(&self.schema)
    }

    fn read(&mut self, wait: Duration) {
        for (index, input) in self.inputs.iter_mut().enumerate() {
            if input.page.is_empty() && !std::mem::replace(&mut input.is_reading, true) {
                let (cursors, route, after) = (self.cursors.clone(), input.route, input.offset);
                self.reads.spawn(async move { (index, cursors.take(route, after, wait).await) });
            }
        }
    }

    /// An input that waits for the others has no read in flight. Reading its page again updates its lag, and notices if
    /// its cursor is gone.
    async fn read_again(&mut self) -> Result<()> {
        for input in self.inputs.iter_mut().filter(|input| !input.page.is_empty()) {
            input.fill(self.cursors.take(input.route, input.offset, Duration::ZERO).await?);
        }
        Ok(())
    }

    fn receive(&mut self, read: Result<Read, JoinError>) -> Result<()> {
        let (index, page) = read.map_err(super::task_failed)?;
        self.inputs[index].fill(page?);
        Ok(())
    }
}

/// How far an input may be drained.
struct Limits<'a> {
    schema: &'a RegionSchema,
    known_version: u64,
    /// Some input is at a truncate, which the others must reach even if a barrier is in their way.
    is_truncating: bool,
}

impl Input {
    fn fill(&mut self, page: OutboxPage) {
        self.page_bytes = page.records.iter().map(size).sum();
        (self.schema, self.page, self.unread_bytes) = (page.schema, page.records.into(), page.unread_bytes);
        self.is_reading = false;
    }

    fn pop(&mut self) -> Option<OutboxRecord> {
        let record = self.page.pop_front()?;
        self.offset += 1;
        self.page_bytes -= size(&record);
        Some(record)
    }

    fn truncate(&self) -> Option<&TruncateId> {
        match &self.page.front()?.change {
            OutboxChange::Truncate(id) if self.missed.is_empty() => Some(id),
            _ => None,
        }
    }

    fn may_pop(&self, limits: &Limits) -> bool {
        match self.page.front().map(|record| &record.change) {
            Some(OutboxChange::Barrier(schema)) if schema.version > limits.known_version => false,
            _ if !self.missed.is_empty() => true,
            Some(OutboxChange::Truncate(_)) => false,
            _ => self.schema.version == limits.schema.version || limits.is_truncating,
        }
    }

    /// Returns the bytes taken.
    fn drain(&mut self, limits: &Limits, changes: &mut Vec<Change<TextRow>>) -> u64 {
        let bytes_before = self.page_bytes;
        while self.may_pop(limits) {
            let Some(OutboxRecord { change, lsn, snapshot }) = self.pop() else { break };
            let (old, new) = match change {
                OutboxChange::Insert(new) => (None, Some(new)),
                OutboxChange::Update { old, new } => (Some(old), Some(new)),
                OutboxChange::Delete(old) => (Some(old), None),
                OutboxChange::Barrier(schema) => {
                    self.schema = schema;
                    continue;
                }
                OutboxChange::Truncate(id) => {
                    self.missed.retain(|input, position| id != TruncateId::Input(*input, *position));
                    continue;
                }
            };
            if self.missed.is_empty() {
                let origin = Origin { region: self.route.region, offset: self.offset, lsn, snapshot };
                let arrange = |row| arrange(row, &self.schema, limits.schema);
                changes.push(Change { old: old.map(arrange), new: new.map(arrange), origin });
            }
        }
        bytes_before - self.page_bytes
    }
}

/// The schemas differ only for a row that the coming truncate removes, so nulls do for the columns that it lacks.
fn arrange(mut row: TextRow, from: &RegionSchema, to: &RegionSchema) -> TextRow {
    if from.version == to.version {
        return row;
    }
    to.columns.iter().map(|column| row.get_mut(from.position(column.id)?)?.take()).collect()
}

/// Roughly, and never zero.
fn size(record: &OutboxRecord) -> u64 {
    let row_size = |row: &TextRow| row.iter().map(|text| 4 + text.as_ref().map_or(0, String::len)).sum::<usize>();
    let rows = match &record.change {
        OutboxChange::Insert(row) | OutboxChange::Delete(row) => row_size(row),
        OutboxChange::Update { old, new } => row_size(old) + row_size(new),
        OutboxChange::Truncate(_) | OutboxChange::Barrier(_) => 0,
    };
    32 + rows as u64
}
