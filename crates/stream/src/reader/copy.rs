//! The drivers of a table's first snapshot. They copy it while the slot holds the log back; replaying that log
//! afterwards, as upserts, mends whatever changed during the copy.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::job::{Position, SnapshotAssignment};
use tokio_util::sync::CancellationToken;

use super::chunks::ChunkSource;
use super::driver::{PositionedEvent, SourceDriver, SourceEvent, StopReason, Window};
use super::edge::EdgeType;
use super::progress::Tracker;
use crate::Result;
use crate::regions::TextRow;

/// The regions stand at the slot's start throughout the copy, so chunks are told apart by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkPosition {
    start: Position,
    chunk: u64,
}

impl From<ChunkPosition> for Position {
    fn from(position: ChunkPosition) -> Self {
        position.start
    }
}

/// What the rows of a chunk become.
pub(super) trait ChunkForm: Send {
    fn event(&self, row: TextRow) -> SourceEvent;
}

pub(super) struct Rows;

impl ChunkForm for Rows {
    fn event(&self, row: TextRow) -> SourceEvent {
        SourceEvent::Row(row)
    }
}

impl ChunkForm for Arc<EdgeType> {
    fn event(&self, row: TextRow) -> SourceEvent {
        SourceEvent::Edge(Box::new(self.edge(row)))
    }
}

/// Copies a table as rows.
pub(super) type RowChunkDriver<'a> = ChunkDriver<'a, Rows>;
/// Copies a join table as edges.
pub(super) type RelationChunkDriver<'a> = ChunkDriver<'a, Arc<EdgeType>>;

pub(super) struct ChunkDriver<'a, F> {
    source: ChunkSource<'a>,
    form: F,
    tracker: Tracker<ChunkPosition>,
    position: ChunkPosition,
    sunk_count: u64,
    stop: &'a CancellationToken,
}

impl<'a, F> ChunkDriver<'a, F> {
    pub fn new(
        source: ChunkSource<'a>,
        form: F,
        tracker: Tracker<ChunkPosition>,
        start: Position,
        stop: &'a CancellationToken,
    ) -> Self {
        Self { source, form, tracker, position: ChunkPosition { start, chunk: 0 }, sunk_count: 0, stop }
    }

    /// The rows or edges that this driver has read and every region has stored.
    pub fn sunk_count(&self) -> u64 {
        self.sunk_count
    }

    pub fn into_snapshot(self) -> SnapshotAssignment {
        self.tracker.sunk
    }
}

#[async_trait]
impl<F: ChunkForm> SourceDriver for ChunkDriver<'_, F> {
    type Position = ChunkPosition;

    async fn poll_work(&mut self) -> Result<Vec<PositionedEvent<ChunkPosition>>> {
        // A later request may add a column that the log to replay does not have yet. So this snapshot serves only the
        // first request.
        if self.tracker.planned.request == 0 {
            self.source.divide(&mut self.tracker.planned, 1).await?;
        }
        let rows = self.source.next(&mut self.tracker.planned).await?;
        // With synchronous_commit off, a query sees commits that a crash would take back. The marker flushes them.
        self.source.send_marker().await?;
        self.position.chunk += 1;
        self.tracker.plan_at(self.position);
        let events = rows.into_iter().map(|row| self.form.event(row)).chain([SourceEvent::Checkpoint]);
        Ok(events.map(|event| PositionedEvent { position: self.position, event }).collect())
    }

    fn note_sunk_events(&mut self, count: u64) {
        self.sunk_count += count;
    }

    fn advance_watermark(&mut self, position: ChunkPosition) {
        self.tracker.advance(position);
    }

    fn persist_checkpoint(&mut self, position: ChunkPosition, window: &mut Window<'_, ChunkPosition>) {
        if let Some(snapshot) = self.tracker.save() {
            window.checkpoint(position, Some(snapshot));
        }
    }

    fn stop_reason(&self) -> Option<StopReason> {
        self.stop.is_cancelled().then_some(StopReason::Requested)
    }

    /// Every region must know that the copy is over before any region is sent the log. So the driver polls at least
    /// once.
    fn is_finished(&self) -> bool {
        self.position.chunk > 0 && self.tracker.planned.splits.is_empty()
    }
}
