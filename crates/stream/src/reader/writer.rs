//! Routes a reader's events to the regions of its table. Each region has a task that keeps one write in flight and
//! merges the batches that gather meanwhile, so a region that is slow to commit gets larger writes.

use std::sync::Arc;

use metasrv_catalog::job::{ChangeEvent, Epoch, EventRow, EventType, InputState, Lsn, Position, SourceFragment};
use metasrv_catalog::{Route, Table};
use metasrv_types::{DataType, Router, StateTableId, Value, quote_identifier};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::driver::SourceEvent;
use super::progress::Progress;
use super::status::Status;
use crate::limits::{OUTBOX_FULL_PAUSE, REGION_WRITE_BYTES};
use crate::regions::{Batch, Regions, RegionsError, RegionsErrorKind, TextRow, Write, WriteOp};
use crate::source::{Feed, malformed};
use crate::{Error, Result};

/// The channels are bounded by the window of whoever drives the writer.
pub(super) struct Writer {
    /// The fragment's two counts of requests.
    snapshot_requests: u64,
    operator_request: u64,
    /// Stored with each batch.
    pub progress: Progress,
    status: Arc<Status>,
    layout: Layout,
    lanes: Vec<Lane>,
    reports: UnboundedReceiver<Report>,
    batches_sent: u64,
    _tasks: JoinSet<()>,
}

/// A region, and the number of the last batch that it has stored.
type Report = Result<(usize, u64), RegionsError>;

struct Lane {
    parts: UnboundedSender<Part>,
    /// Where the region stood when it was opened.
    start: Position,
    stored: u64,
    writes: Vec<Write>,
    bytes: usize,
}

/// One region's share of a batch.
struct Part {
    number: u64,
    position: Position,
    progress: Arc<str>,
    writes: Vec<Write>,
    bytes: usize,
}

/// What every write of one run has in common.
#[derive(Clone)]
pub(super) struct Input {
    pub regions: Arc<dyn Regions>,
    pub state: StateTableId,
    pub epoch: Epoch,
    pub version: u64,
    pub status: Arc<Status>,
}

impl Writer {
    /// `opened` is in the order of the table's routes.
    pub fn new(feed: Feed<'_>, input: &Input, opened: &[InputState], progress: Progress) -> Result<Self> {
        let (reporter, reports) = unbounded_channel();
        let (mut lanes, mut tasks) = (Vec::new(), JoinSet::new());
        for (index, (route, state)) in feed.table.routes.iter().zip(opened).enumerate() {
            let (parts, queue) = unbounded_channel();
            tasks.spawn(input.clone().feed(index, *route, state.position, queue, reporter.clone()));
            lanes.push(Lane { parts, start: state.position, stored: 0, writes: Vec::new(), bytes: 0 });
        }
        let layout = Layout::new(feed.table, feed.key())?;
        // A truncate that a log since given up brought to only some regions must reach the rest, or sinks would wait.
        let truncate = opened.iter().filter_map(|input| input.truncated).max();
        if let Some(truncate) = truncate.filter(|at| at.lsn < progress.history.start) {
            let behind = lanes.iter_mut().filter(|lane| lane.start < truncate);
            behind.for_each(|lane| lane.push(Lsn::default(), WriteOp::Truncate(truncate), false));
        }
        let status = input.status.clone();
        let SourceFragment { snapshot_requests, operator_request, .. } = *feed.source;
        Ok(Self {
            snapshot_requests,
            operator_request,
            progress,
            status,
            layout,
            lanes,
            reports,
            batches_sent: 0,
            _tasks: tasks,
        })
    }

    /// Adds to the next batch. Returns whether the event was a row, an edge or a change of rows.
    pub fn add(&mut self, position: Position, event: SourceEvent) -> Result<bool> {
        let row = match event {
            SourceEvent::Change(change) => return self.add_change(position, change),
            SourceEvent::Row(row) => row,
            SourceEvent::Edge(edge) => edge.into_row(),
            SourceEvent::Mark | SourceEvent::Sweep => {
                let op = if matches!(event, SourceEvent::Mark) { WriteOp::Mark } else { WriteOp::Sweep };
                self.lanes.iter_mut().for_each(|lane| lane.push(position.lsn, op.clone(), true));
                self.progress.operator_request = self.operator_request;
                return Ok(false);
            }
            SourceEvent::Transaction(commit) => {
                self.progress.history.last = self.progress.history.last.max(Some(commit));
                return Ok(false);
            }
            SourceEvent::Requested(requests) => {
                self.progress.own_requests = requests - self.snapshot_requests;
                return Ok(false);
            }
            SourceEvent::Checkpoint => return Ok(false),
        };
        let region = self.layout.region_of(|index| row[index].as_deref())?;
        self.lanes[region].push(position.lsn, WriteOp::Upsert(row), true);
        Ok(true)
    }

    fn add_change(&mut self, position: Position, change: ChangeEvent) -> Result<bool> {
        let (lsn, position) = (position.lsn, self.progress.history.in_regions(position));
        let (old, new) = match change.event_type {
            EventType::Insert { data, .. } => (None, Some(data)),
            EventType::Update { old_data, new_data, .. } => {
                (old_data.filter(|old| !self.layout.has_same_key(old, &new_data)), Some(new_data))
            }
            EventType::Delete { old_data, .. } => (Some(old_data), None),
            EventType::Truncate { .. } => {
                self.lanes.iter_mut().for_each(|lane| lane.push_change(position, lsn, WriteOp::Truncate(position)));
                return Ok(true);
            }
            _ => return Ok(false),
        };
        let old = old.map(|old| self.layout.place_key(old)).transpose()?;
        match (old, new.map(|new| self.layout.place_row(new)).transpose()?) {
            (Some((from, old_key)), Some((to, row))) if from == to => {
                self.lanes[to].push_change(position, lsn, WriteOp::Rekey { old_key, row });
            }
            (old, new) => {
                if let Some((region, key)) = old {
                    self.lanes[region].push_change(position, lsn, WriteOp::Delete(key));
                }
                if let Some((region, row)) = new {
                    self.lanes[region].push_change(position, lsn, WriteOp::Upsert(row));
                }
            }
        }
        Ok(true)
    }

    /// Sends every region its share, even if that is empty. Returns the batch's number and size.
    pub fn send(&mut self, position: Position) -> (u64, usize) {
        self.batches_sent += 1;
        self.progress.history.confirmed = self.status.confirmed();
        let (position, progress) =
            (self.progress.history.in_regions(position), Arc::<str>::from(self.progress.to_json()));
        let (number, mut total) = (self.batches_sent, 0);
        for lane in &mut self.lanes {
            let (writes, bytes) = (std::mem::take(&mut lane.writes), std::mem::take(&mut lane.bytes));
            total += bytes;
            // A task that has ended has reported why.
            lane.parts.send(Part { number, position, progress: progress.clone(), writes, bytes }).ok();
        }
        (number, total)
    }

    /// The number of the last batch that every region has stored.
    pub fn stored(&mut self) -> Result<u64> {
        while let Ok(report) = self.reports.try_recv() {
            self.note(report)?;
        }
        Ok(self.lanes.iter().map(|lane| lane.stored).min().unwrap_or(self.batches_sent))
    }

    /// Waits for some region to store something.
    pub async fn wait(&mut self) -> Result<()> {
        let report =
            self.reports.recv().await.ok_or_else(|| Error::passing("the writers of the regions have ended"))?;
        self.note(report)
    }

    fn note(&mut self, report: Report) -> Result<()> {
        let (index, number) = report?;
        self.lanes[index].stored = number;
        Ok(())
    }
}

impl Lane {
    fn push_change(&mut self, position: Position, lsn: Lsn, op: WriteOp) {
        if position > self.start {
            self.push(lsn, op, false);
        }
    }

    fn push(&mut self, lsn: Lsn, op: WriteOp, snapshot: bool) {
        self.bytes += size_of::<Write>();
        if let WriteOp::Upsert(row) | WriteOp::Rekey { row, .. } | WriteOp::Delete(row) = &op {
            self.bytes += row_bytes(row);
        }
        self.writes.push(Write { op, lsn, snapshot });
    }
}

/// About the memory that a row takes.
pub(super) fn row_bytes(row: &TextRow) -> usize {
    row.iter().map(|text| size_of_val(text) + text.as_ref().map_or(0, |text| text.len().max(16))).sum()
}

impl Input {
    async fn feed(
        self,
        index: usize,
        route: Route,
        mut follows: Position,
        mut queue: UnboundedReceiver<Part>,
        reporter: UnboundedSender<Report>,
    ) {
        while let Some(mut part) = queue.recv().await {
            while part.bytes < REGION_WRITE_BYTES
                && let Ok(mut next) = queue.try_recv()
            {
                part.writes.append(&mut next.writes);
                part = Part { writes: part.writes, bytes: part.bytes + next.bytes, ..next };
            }
            let Part { number, position, progress, writes, .. } = part;
            if position >= follows {
                let batch = Batch { follows, position, version: self.version, progress: progress.to_string(), writes };
                if let Err(error) = self.write(route, &batch).await {
                    reporter.send(Err(error)).ok();
                    return;
                }
                follows = position;
            }
            reporter.send(Ok((index, number))).ok();
        }
    }

    /// A write whose outcome is unknown is not repeated. The reader starts over under a new epoch, and the region then
    /// refuses the old write if it arrives late.
    async fn write(&self, route: Route, batch: &Batch) -> Result<(), RegionsError> {
        let mut _waiting = None;
        loop {
            match self.regions.write(route, self.state, self.epoch, batch).await {
                Err(error) if error.kind == RegionsErrorKind::OutboxFull => {
                    _waiting.get_or_insert_with(|| self.status.waiting_for(route.region, error.into()));
                    sleep(OUTBOX_FULL_PAUSE).await;
                }
                written => return written,
            }
        }
    }
}

/// Where a table's rows have their key, and which region each belongs to.
struct Layout {
    key: Vec<usize>,
    router: Router,
    partition: Vec<(usize, String, DataType)>,
    /// A row of which only the partition columns are filled in.
    scratch: Vec<Value>,
}

impl Layout {
    fn new(table: &Table, key: &[String]) -> Result<Self> {
        let router = table.partition.router(&table.column_types()).map_err(|error| malformed(&error.to_string()))?;
        if table.routes.len() != table.partition.region_count() {
            return Err(malformed("its table lacks a route"));
        }
        let partition = column_indexes(table, table.partition.columns()).into_iter();
        let partition = partition.map(|at| (at, table.columns[at].name.clone(), table.columns[at].data_type.clone()));
        let scratch = vec![Value::Null; table.columns.len()];
        Ok(Self { key: column_indexes(table, key), router, partition: partition.collect(), scratch })
    }

    fn has_same_key(&self, old: &EventRow, new: &EventRow) -> bool {
        self.key.iter().all(|index| old.values[*index] == new.values[*index])
    }

    fn place_row(&mut self, row: EventRow) -> Result<(usize, TextRow)> {
        let row: TextRow = row.values.into_iter().map(into_text).collect();
        Ok((self.region_of(|index| row[index].as_deref())?, row))
    }

    fn place_key(&mut self, row: EventRow) -> Result<(usize, TextRow)> {
        let (region, mut row) = self.place_row(row)?;
        Ok((region, self.key.iter().map(|index| row[*index].take()).collect()))
    }

    fn region_of<'a>(&mut self, text_at: impl Fn(usize) -> Option<&'a str>) -> Result<usize> {
        for (index, name, data_type) in &self.partition {
            let value = text_at(*index).map_or(Ok(Value::Null), |text| Value::parse(data_type, text));
            self.scratch[*index] = value.map_err(|error| {
                let message = format!("column {}: {error}", quote_identifier(name));
                RegionsError::new(RegionsErrorKind::BadData, message)
            })?;
        }
        Ok(self.router.route(&self.scratch))
    }
}

pub(super) fn column_indexes(table: &Table, names: &[impl AsRef<str>]) -> Vec<usize> {
    names.iter().filter_map(|name| table.columns.iter().position(|column| column.name == name.as_ref())).collect()
}

fn into_text(value: Value) -> Option<String> {
    match value {
        Value::Text(text) => Some(text),
        Value::Integer(number) => Some(number.to_string()),
        other => other.to_text(),
    }
}
