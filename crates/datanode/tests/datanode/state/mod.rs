//! Inputs and outboxes, as a leader and its actors use them.

mod crash;
mod damaged;
mod engines;
#[allow(dead_code, reason = "the tests of actors use the rest")]
#[path = "../../../../stream/tests/stream/memory.rs"]
mod memory;
mod moves;
mod rules;

use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::job::*;
use metasrv_catalog::region::*;
use metasrv_catalog::*;
use metasrv_datanode::Datanode;
use metasrv_stream::regions::*;
use metasrv_types::*;
use tempfile::TempDir;

use crate::rig::{CLUSTER, NODE, Rig};

const INPUT: StateTableId = StateTableId(901);
const CURSOR: StateTableId = StateTableId(902);
const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a text)";

impl Rig {
    fn stream_call(&mut self, action: StreamAction) -> StreamCall {
        self.leader.fence.sequence += 1;
        StreamCall {
            cluster_id: CLUSTER.into(),
            node: NODE,
            fence: self.leader.fence,
            floor: self.leader.floor,
            action,
        }
    }

    async fn attach(&mut self, state: StateTableId, kind: StateTableKind) {
        let call = self.stream_call(StreamAction::Attach { state, kind, regions: vec![self.region()] });
        self.node.stream_state(call).await.unwrap();
    }

    async fn detach(&mut self, state: StateTableId) {
        let call = self.stream_call(StreamAction::Detach { state, regions: vec![self.region()] });
        self.node.stream_state(call).await.unwrap();
    }

    async fn attach_both(&mut self) -> Actor {
        self.attach(INPUT, StateTableKind::Input).await;
        self.attach(CURSOR, StateTableKind::Cursor).await;
        self.actor().opened().await
    }

    /// One on the region's own node, started under the next fence.
    fn actor(&mut self) -> Actor {
        self.leader.fence.sequence += 1;
        Actor {
            regions: self.node.regions_at(Vec::new()),
            route: self.table().routes[0],
            version: self.table().region_schema().version,
            epoch: Epoch { fence: self.leader.fence, attempt: 0 },
            position: Position::default(),
            cursor: CURSOR,
            offset: 0,
        }
    }

    /// The way to this node from another, over gRPC.
    async fn through_peer(&self, address_of: NodeId) -> (Arc<dyn Regions>, TempDir) {
        let folder = TempDir::new().unwrap();
        let peer = Datanode::open(NodeId(2), &format!("sqlite:{}", folder.path().display())).await.unwrap();
        peer.join(CLUSTER).await.unwrap();
        (peer.regions_at(vec![(address_of, self.address.clone())]), folder)
    }
}

/// Writes to `INPUT` and reads a cursor, remembering where it stands in each.
#[derive(Clone)]
struct Actor {
    regions: Arc<dyn Regions>,
    route: Route,
    version: u64,
    epoch: Epoch,
    position: Position,
    cursor: StateTableId,
    offset: u64,
}

impl Actor {
    async fn opened(mut self) -> Self {
        self.position = self.open_input().await.unwrap().position;
        self.open_cursor().await.unwrap();
        self
    }

    async fn open_input(&self) -> Result<InputState, RegionsError> {
        self.regions.open_input(self.route, INPUT, self.epoch).await
    }

    async fn open_cursor(&self) -> Result<CursorState, RegionsError> {
        self.regions.open_cursor(self.route, self.cursor, self.epoch).await
    }

    /// A write is `+ROW`, `-KEY`, `KEY>ROW`, `truncate`, `mark` or `sweep`.
    fn batch(&self, writes: &[impl AsRef<str>]) -> Batch {
        let position = Position { lsn: Lsn(self.position.lsn.0 + 1), change: 0 };
        let op = |text: &str| match (text, text.split_at(1), text.split_once('>')) {
            ("truncate", ..) => WriteOp::Truncate(position),
            ("mark", ..) => WriteOp::Mark,
            ("sweep", ..) => WriteOp::Sweep,
            (_, ("+", cells), _) => WriteOp::Upsert(row(cells)),
            (_, ("-", cells), _) => WriteOp::Delete(row(cells)),
            (.., Some((key, cells))) => WriteOp::Rekey { old_key: row(key), row: row(cells) },
            _ => panic!("{text} is no write"),
        };
        let writes = writes.iter().map(|text| Write { op: op(text.as_ref()), lsn: position.lsn, snapshot: false });
        let progress = format!("at {position}");
        Batch { follows: self.position, position, version: self.version, progress, writes: writes.collect() }
    }

    async fn send(&self, batch: &Batch) -> Result<(), RegionsError> {
        self.regions.write(self.route, INPUT, self.epoch, batch).await
    }

    async fn write(&mut self, writes: &[impl AsRef<str>]) {
        let batch = self.batch(writes);
        self.send(&batch).await.unwrap();
        self.position = batch.position;
    }

    async fn page(&self, wait: Duration) -> Result<OutboxPage, RegionsError> {
        self.regions.read(self.route, self.cursor, self.epoch, self.offset, wait).await
    }

    /// Every record that it has yet to read.
    async fn read(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            let page = self.page(Duration::ZERO).await.unwrap();
            self.offset += page.records.len() as u64;
            lines.extend(page.records.iter().map(line));
            if page.unread_bytes == 0 {
                return lines;
            }
        }
    }

    async fn acknowledge(&self) {
        self.regions.acknowledge(self.route, self.cursor, self.epoch, self.offset).await.unwrap();
    }
}

fn row(cells: &str) -> TextRow {
    cells.split('|').map(|cell| (cell != "~").then(|| cell.to_owned())).collect()
}

fn line(record: &OutboxRecord) -> String {
    let cells = |row: &TextRow| row.iter().map(|cell| cell.as_deref().unwrap_or("~")).collect::<Vec<_>>().join("|");
    match &record.change {
        OutboxChange::Insert(row) if record.snapshot => format!("copy {}", cells(row)),
        OutboxChange::Insert(row) => format!("+{}", cells(row)),
        OutboxChange::Update { old, new } => format!("{}>{}", cells(old), cells(new)),
        OutboxChange::Delete(row) => format!("-{}", cells(row)),
        OutboxChange::Truncate(TruncateId::Statement(id)) => format!("truncate by {id}"),
        OutboxChange::Truncate(TruncateId::Input(input, position)) => format!("truncate by {input} at {position}"),
        OutboxChange::Barrier(schema) => format!("barrier to {} columns", schema.columns.len()),
    }
}

#[track_caller]
fn kind<T: std::fmt::Debug>(result: Result<T, RegionsError>) -> RegionsErrorKind {
    result.unwrap_err().kind
}
