//! What a storage engine does for a datanode, and the parts of that which all engines do alike.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::InputState;
use metasrv_catalog::region::{
    Admission, EngineKind, NodeMarks, RegionCall, RegionEntry, RegionOutcome, RegionReport, RegionSchema, RegionState,
};
use metasrv_stream::regions::state::StateChange;
use metasrv_stream::regions::{Access, Reply};
use metasrv_types::{ColumnId, NodeId, RegionId, RowColumn, StateTableId, Value, fit_text_row};
use parking_lot::RwLock;
use tokio::sync::mpsc;

use crate::fault::{Fault, Result};
use crate::limits::{PAGE_BYTES, PAGE_ROWS, SCAN_STALL_TIMEOUT};
use crate::moves::Transfer;

/// The node's admission rule as it stands. An engine asks it for each region's transition.
pub(crate) type SharedAdmission = Arc<RwLock<Admission>>;

/// PostgreSQL's text form of each value of a row.
pub(crate) type TextRow = Vec<Option<String>>;

/// What [`Engine::find`] looks for.
pub(crate) struct Search {
    pub columns: Vec<ColumnId>,
    pub keys: Vec<Vec<Value>>,
    pub is_whole: bool,
}

/// An engine that has just taken hold of its storage.
pub(crate) struct Opened {
    pub engine: Box<dyn Engine>,
    pub admission: SharedAdmission,
    pub instance: String,
}

/// Callers run whatever writes to its end: an engine need not survive their being dropped halfway.
#[async_trait]
pub(crate) trait Engine: Transfer {
    fn kind(&self) -> EngineKind;

    /// Where a region is kept, with `{id}` for its id, or `{host}` for its physical region's if it has one.
    fn location_template(&self) -> String;

    /// Stores the cluster id and the floor, and with them forgets the tombstones that the floor has passed.
    async fn save(&self, admission: &Admission) -> Result<()>;

    /// The marks as the storage has them now.
    async fn marks(&self) -> Result<NodeMarks>;

    async fn save_marks(&self, marks: &NodeMarks) -> Result<()>;

    /// Runs an admitted call whose term is stored, and answers for its regions in any order.
    async fn execute(&self, call: &Arc<RegionCall>) -> Vec<RegionOutcome>;

    /// Succeeds only if the storage is there and is still this node's.
    async fn probe(&self) -> Result<()>;

    /// Every region that has a live entry or data, in any order and perhaps twice.
    async fn regions(&self) -> Result<Vec<RegionId>>;

    async fn inspect(&self, region: RegionId) -> Result<Option<RegionReport>>;

    /// Reads a region's data through, while it takes writes. Returns what is wrong with it.
    async fn find_damage(&self, region: RegionId) -> Result<Option<String>>;

    async fn put(&self, region: RegionId, version: u64, rows: Vec<TextRow>) -> Result<()>;

    async fn scan(&self, region: RegionId, version: u64, pages: &Pages) -> Result<()>;

    /// For each of `keys`, the row that has it, if the region serves at this version. The columns are those of a unique
    /// key, in any order, and the values are of their types and not null. Unless `is_whole`, a row has no cells.
    async fn find(&self, region: RegionId, version: u64, search: Search) -> Result<Vec<Option<TextRow>>>;

    /// The bytes of each region that takes space of its own, with its indexes.
    async fn sizes(&self) -> Result<Vec<(RegionId, u64)>>;

    /// About how many rows the region has.
    async fn estimate_rows(&self, region: RegionId) -> Result<u64>;

    /// Commits a change of a state table together with the fence of `call`, which is admitted and has no effect.
    async fn change_state(
        &self,
        call: &Arc<RegionCall>,
        region: RegionId,
        id: StateTableId,
        change: StateChange,
    ) -> Result<Option<InputState>>;

    /// A read does not wait here.
    async fn access(&self, region: RegionId, access: Arc<Access>) -> Result<Reply>;

    /// Lets go of the storage, so that another process may take it.
    async fn close(&self);
}

/// Refuses storage that another node wrote.
pub(crate) fn check_owner(owner: NodeId, node: NodeId) -> Result<()> {
    if owner != node {
        return Err(Fault::failed(format!(
            "it holds the data of node {owner}, not node {node}. Start it with --id {owner}, or give node {node} \
             its own storage"
        )));
    }
    Ok(())
}

/// Refuses storage that a later release wrote.
pub(crate) fn check_format(format: i64, known_format: i64) -> Result<()> {
    if format > known_format {
        return Err(Fault::failed(format!(
            "its format is version {format}, and this metasrv reads up to version {known_format}. Upgrade metasrv"
        )));
    }
    Ok(())
}

/// The region's state, if it is at the version that a reader or writer of rows expects.
pub(crate) fn state_at(entry: Option<&RegionEntry>, version: u64) -> Result<&RegionState> {
    match entry.and_then(|entry| entry.state.as_ref()) {
        None => Err(Fault::Stale("this node does not hold it".to_owned())),
        Some(state) if state.schema.version == version => Ok(state),
        Some(state) => Err(Fault::Stale(format!("its schema version is {}, not {version}", state.schema.version))),
    }
}

/// Like [`state_at`], and refuses a region that is changing nodes.
pub(crate) fn serving_at(entry: Option<&RegionEntry>, version: u64) -> Result<&RegionState> {
    let state = state_at(entry, version)?;
    state.check_serves().map_err(Fault::Stale).map(|()| state)
}

/// Rows to write, up to the first that does not fit its columns.
pub(crate) struct Batch {
    pub rows: Vec<Vec<Value>>,
    /// Reported only once the rows before it have passed the engine's checks, so that the first bad row is named.
    pub misfit: Option<Fault>,
}

impl Batch {
    pub fn read(state: &RegionState, texts: Vec<TextRow>) -> Result<Self> {
        state.check_serves().map_err(Fault::Stale)?;
        if state.prepared.as_ref().is_some_and(|prepared| prepared.holds_writes()) {
            return Err(Fault::busy("its rows are being numbered for a new column"));
        }
        let columns = row_columns(&state.schema);
        let mut rows = Vec::with_capacity(texts.len());
        for text in texts {
            match fit_text_row(&columns, &text) {
                Ok(row) => rows.push(row),
                Err(error) => return Ok(Self { misfit: Some(Fault::from(error).at_row(rows.len())), rows }),
            }
        }
        Ok(Self { rows, misfit: None })
    }
}

fn row_columns(schema: &RegionSchema) -> Vec<RowColumn<'_>> {
    let columns = schema.columns.iter().map(|column| RowColumn {
        name: &column.name,
        data_type: &column.data_type,
        nullable: !column.not_null,
        default: None,
        generated_always: false,
    });
    columns.collect()
}

/// Rows of a scan, gathered up to the size of one message.
#[derive(Default)]
pub(crate) struct Page {
    pub rows: Vec<TextRow>,
    bytes: usize,
}

impl Page {
    pub fn push(&mut self, row: TextRow) {
        self.bytes += size_of_val(row.as_slice()) + row.iter().flatten().map(String::len).sum::<usize>();
        self.rows.push(row);
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= PAGE_ROWS || self.bytes >= PAGE_BYTES
    }
}

/// The way to a scan's reader.
pub(crate) struct Pages(pub mpsc::Sender<Page>);

impl Pages {
    pub async fn send(&self, page: Page) -> Result<()> {
        if page.rows.is_empty() {
            return Ok(());
        }
        let sent = self.0.send_timeout(page, SCAN_STALL_TIMEOUT).await;
        sent.map_err(|_| Fault::unavailable("the scan was ended because its reader stopped reading"))
    }
}
