//! Regions in memory, under the same rules as a datanode's, for tests of actors. Misuse panics.
//!
//! The datanode's tests include this file too, to check that its regions and these behave alike.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use metasrv_catalog::Route;
use metasrv_catalog::job::{InputState, StateTableKind};
use metasrv_catalog::region::{Fence, RegionSchema, RegionState};
use metasrv_types::{ColumnId, RegionId, StateTableId, Value, encode_key};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use metasrv_stream::regions::limits::{MARKS_AT_ONCE, MAX_OUTBOX_BYTES, PAGE_BYTES, PAGE_CHUNKS};
use metasrv_stream::regions::state::{Chunk, Log, Mark, StateChange, StateTables, Storage};
use metasrv_stream::regions::{
    Access, RegionsError, RegionsErrorKind, Reply, Request, TextRow, Transport, parse_row, text_row,
};

type Result<T> = std::result::Result<T, RegionsError>;

const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A cheap handle. It enforces types, NOT NULL and the primary key, and ignores a route's node.
#[derive(Clone, Default)]
pub struct MemoryRegions(Arc<Shared>);

#[derive(Default)]
struct Shared {
    regions: Mutex<BTreeMap<RegionId, Region>>,
    max_outbox_bytes: Mutex<Option<u64>>,
    changed: Notify,
}

#[derive(Clone)]
pub struct Region {
    schema: Arc<RegionSchema>,
    ledger: Option<String>,
    rows: BTreeMap<Vec<u8>, Vec<Value>>,
    logs: BTreeMap<Log, BTreeMap<u64, Chunk>>,
    marks: BTreeMap<StateTableId, BTreeMap<Vec<u8>, String>>,
    trouble: Trouble,
}

#[derive(Clone, Default)]
struct Trouble {
    delay: Duration,
    error: Option<RegionsError>,
    lost_replies: usize,
}

impl MemoryRegions {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn create(&self, region: RegionId, schema: Arc<RegionSchema>) {
        let (rows, logs, marks, trouble) = Default::default();
        self.0.regions.lock().insert(region, Region { schema, ledger: None, rows, logs, marks, trouble });
    }

    /// The size at which an outbox is full, for the cursors that are attached from now on.
    #[allow(dead_code, reason = "only the datanode's tests use it")]
    pub fn limit_outbox(&self, bytes: u64) {
        *self.0.max_outbox_bytes.lock() = Some(bytes);
    }

    pub fn attach(&self, region: RegionId, state: StateTableId, kind: StateTableKind) {
        let max_outbox_bytes = self.0.max_outbox_bytes.lock().unwrap_or(MAX_OUTBOX_BYTES);
        self.change(region, state, StateChange::Attach { kind, max_outbox_bytes });
    }

    pub fn seal(&self, region: RegionId, state: StateTableId, fence: Fence) -> InputState {
        self.change(region, state, StateChange::Seal(fence)).expect("a seal has an answer")
    }

    pub fn detach(&self, region: RegionId, state: StateTableId) {
        self.change(region, state, StateChange::Detach);
    }

    /// Columns are matched by id, and added ones are null.
    pub fn alter(&self, id: RegionId, schema: Arc<RegionSchema>) {
        self.with(id, |region| {
            let from = std::mem::replace(&mut region.schema, schema.clone());
            for row in region.rows.values_mut() {
                let value = |id: ColumnId| from.position(id).map_or(Value::Null, |position| row[position].clone());
                *row = schema.columns.iter().map(|column| value(column.id)).collect();
            }
            region.run(id, async |tables| tables.after_apply("", &from, false, Vec::new()).await)
        });
    }

    /// Upserts, as `rows put` does.
    pub fn put(&self, id: RegionId, rows: Vec<TextRow>) {
        self.with(id, |region| {
            let rows: Vec<_> = rows.iter().map(|row| parse_row(&region.schema, row).expect("the row fits")).collect();
            region.run(id, async |tables| tables.before_put(&rows).await)?;
            region.store(&rows);
            Ok(())
        });
    }

    /// In the order of their keys.
    pub fn rows(&self, region: RegionId) -> Vec<TextRow> {
        self.0.regions.lock()[&region].rows.values().map(|row| text_row(row)).collect()
    }

    pub fn outbox_bytes(&self, id: RegionId) -> u64 {
        self.with(id, |region| region.run(id, async |tables| Ok(tables.outbox_bytes())))
    }

    #[allow(dead_code, reason = "the datanode's tests copy real files")]
    pub fn copy(&self, region: RegionId) -> Region {
        self.0.regions.lock()[&region].clone()
    }

    #[allow(dead_code, reason = "the datanode's tests copy real files")]
    pub fn put_back(&self, region: RegionId, copy: Region) {
        self.0.regions.lock().insert(region, copy);
    }

    /// Delays every call of an actor.
    pub fn slow(&self, region: RegionId, delay: Duration) {
        self.trouble(region, |trouble| trouble.delay = delay);
    }

    /// Fails every call of an actor, until it is given `None`.
    pub fn fail(&self, region: RegionId, error: Option<RegionsError>) {
        self.trouble(region, |trouble| trouble.error = error);
    }

    /// The next writes take effect, and then tell their writer to retry.
    pub fn lose_replies(&self, region: RegionId, count: usize) {
        self.trouble(region, |trouble| trouble.lost_replies = count);
    }

    fn trouble(&self, region: RegionId, set: impl FnOnce(&mut Trouble)) {
        self.with(region, |region| {
            set(&mut region.trouble);
            Ok(())
        });
    }

    fn change(&self, id: RegionId, state: StateTableId, change: StateChange) -> Option<InputState> {
        self.with(id, |region| region.run(id, async |tables| tables.change(state, change).await))
    }

    fn with<T>(&self, id: RegionId, work: impl FnOnce(&mut Region) -> Result<T>) -> T {
        let result = work(self.0.regions.lock().get_mut(&id).unwrap_or_else(|| panic!("there is no region {id}")));
        self.0.changed.notify_waiters();
        result.unwrap_or_else(|error| panic!("region {id}: {error}"))
    }

    fn serve(&self, id: RegionId, access: &Access) -> Result<Reply> {
        let mut regions = self.0.regions.lock();
        let region = regions.get_mut(&id).ok_or_else(|| RegionsError::new(RegionsErrorKind::Gone, "it is gone"))?;
        region.trouble.error.clone().map_or(Ok(()), Err)?;
        let reply = region.run(id, async |tables| tables.access(access).await)?;
        if !matches!(access.request, Request::Read { .. }) {
            self.0.changed.notify_waiters();
        }
        if matches!(access.request, Request::Write(_)) && region.trouble.lost_replies > 0 {
            region.trouble.lost_replies -= 1;
            return Err(RegionsError::new(RegionsErrorKind::Retry, "its reply was lost"));
        }
        Ok(reply)
    }
}

#[async_trait]
impl Transport for MemoryRegions {
    async fn access(&self, Route { region, .. }: Route, access: Access) -> Result<Reply> {
        let delay = self.0.regions.lock().get(&region).map(|region| region.trouble.delay);
        match delay.filter(|delay| !delay.is_zero()) {
            Some(delay) => sleep(delay).await,
            None => tokio::task::yield_now().await,
        }
        let deadline = Instant::now() + access.request.wait().min(LONGEST_WAIT);
        loop {
            let changed = self.0.changed.notified();
            let reply = self.serve(region, &access).map_err(|error| error.in_region(region))?;
            if !reply.is_empty_page() || timeout_at(deadline, changed).await.is_err() {
                return Ok(reply);
            }
        }
    }
}

impl Region {
    /// Nothing here fails once it has had an effect, so there is nothing to roll back.
    fn run<T>(&mut self, id: RegionId, work: impl AsyncFnOnce(StateTables<'_, Held<'_>>) -> Result<T>) -> Result<T> {
        let (state, ledger) = (RegionState::new(self.schema.clone()), self.ledger.clone());
        let tables = StateTables::load(Held(self), id, &state, ledger.as_deref())?;
        work(tables).now_or_never().expect("memory never waits")
    }

    fn store(&mut self, rows: &[Vec<Value>]) {
        for row in rows {
            let key = match &self.schema.primary_key {
                Some(key) => encode_key(key.columns.iter().filter_map(|id| Some(&row[self.schema.position(*id)?]))),
                None => self.rows.len().to_be_bytes().to_vec(),
            };
            self.rows.insert(key, row.clone());
        }
    }
}

struct Held<'a>(&'a mut Region);

impl Storage for Held<'_> {
    type Error = RegionsError;

    async fn save(&mut self, ledger: Option<String>) -> Result<()> {
        self.0.ledger = ledger;
        Ok(())
    }

    async fn fetch(&mut self, keys: &[Vec<Value>]) -> Result<Vec<Option<TextRow>>> {
        Ok(keys.iter().map(|key| self.0.rows.get(&encode_key(key)).map(|row| text_row(row))).collect())
    }

    async fn delete(&mut self, keys: &[Vec<Value>]) -> Result<()> {
        keys.iter().for_each(|key| drop(self.0.rows.remove(&encode_key(key))));
        Ok(())
    }

    async fn upsert(&mut self, rows: &[Vec<Value>]) -> Result<()> {
        self.0.store(rows);
        Ok(())
    }

    async fn truncate(&mut self) -> Result<()> {
        self.0.rows.clear();
        Ok(())
    }

    async fn scan(&mut self, _: Option<i64>) -> Result<(Vec<TextRow>, Option<i64>)> {
        Ok((self.0.rows.values().map(|row| text_row(row)).collect(), None))
    }

    async fn append(&mut self, log: Log, chunk: Chunk) -> Result<()> {
        self.0.logs.entry(log).or_default().insert(chunk.last, chunk);
        Ok(())
    }

    async fn chunks(&mut self, log: Log, after: u64) -> Result<Vec<Chunk>> {
        let mut chunks = self.0.logs.entry(log).or_default().range(after + 1..).map(|(_, chunk)| chunk).peekable();
        let end_bytes = chunks.peek().map_or(0, |first| first.start_bytes + PAGE_BYTES);
        Ok(chunks.take(PAGE_CHUNKS).take_while(|chunk| chunk.start_bytes < end_bytes).cloned().collect())
    }

    async fn trim(&mut self, log: Log, through: u64) -> Result<u64> {
        let chunks = self.0.logs.entry(log).or_default();
        let kept = chunks.split_off(&(through + 1));
        Ok(std::mem::replace(chunks, kept).values().map(|chunk| chunk.body.len() as u64).sum())
    }

    async fn mark(&mut self, input: StateTableId, marks: Vec<Mark>) -> Result<()> {
        self.0.marks.entry(input).or_default().extend(marks.into_iter().map(|mark| (mark.key, mark.body)));
        Ok(())
    }

    async fn unmark(&mut self, input: StateTableId, keys: &[&[u8]]) -> Result<()> {
        let marks = self.0.marks.entry(input).or_default();
        keys.iter().for_each(|key| drop(marks.remove(*key)));
        Ok(())
    }

    async fn marks(&mut self, input: StateTableId, after: &[u8]) -> Result<Vec<Mark>> {
        let marks = self.0.marks.entry(input).or_default().range((Excluded(after.to_vec()), Unbounded));
        Ok(marks.take(MARKS_AT_ONCE).map(|(key, body)| Mark { key: key.clone(), body: body.clone() }).collect())
    }

    async fn clear_marks(&mut self, input: StateTableId) -> Result<()> {
        self.0.marks.remove(&input);
        Ok(())
    }
}
