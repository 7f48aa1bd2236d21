//! A snapshot taken while the log flows: a backfill, one that mends what the log does not carry, or one that an
//! operator asked for.
//!
//! The reader writes markers into the source's log. A chunk is read when one marker arrives, and applied when the next
//! does, without the keys that changed in between: the log has newer rows for those.

use std::collections::{BTreeMap, VecDeque};

use metasrv_catalog::job::{ChangeEvent, EventRow, EventType, Lsn, Position};
use tokio_postgres::Client;

use super::chunks::ChunkSource;
use super::driver::SourceEvent;
use super::progress::Tracker;
use crate::Result;
use crate::limits::{BUSY_POLL_WAIT, RECENT_TRANSACTIONS};
use crate::regions::TextRow;

pub(super) struct Recopy<'a> {
    client: &'a Client,
    chunks: ChunkSource<'a>,
    pub tracker: Tracker<Position>,
    requests: u64,
    step: Step,
    /// The last transactions that changed the table.
    recent: VecDeque<u32>,
}

enum Step {
    Idle,
    /// A marker is on its way, with a chunk to apply if one has been read.
    Awaiting {
        marker: Lsn,
        chunk: Option<BTreeMap<Vec<String>, TextRow>>,
    },
    /// A marker has arrived, and nothing after it has been read.
    AtMarker,
}

impl<'a> Recopy<'a> {
    pub fn new(client: &'a Client, chunks: ChunkSource<'a>, tracker: Tracker<Position>, requests: u64) -> Self {
        Self { client, chunks, tracker, requests, step: Step::Idle, recent: VecDeque::new() }
    }

    /// Whether a snapshot has yet to begin, and so will mend whatever the log gets wrong now.
    pub fn is_pending(&self) -> bool {
        self.tracker.planned.request < self.requests
    }

    /// Sees to it that a snapshot has yet to begin. Returns the number of requests, if that has risen.
    pub fn request(&mut self) -> Option<u64> {
        (!self.is_pending()).then(|| {
            self.requests = self.tracker.planned.request + 1;
            self.requests
        })
    }

    fn has_rows_to_copy(&self) -> bool {
        self.is_pending() || !self.tracker.planned.splits.is_empty()
    }

    pub fn is_at_marker(&self) -> bool {
        matches!(self.step, Step::AtMarker)
    }

    /// Sends a marker if a snapshot needs one. The first snapshot is ready when any arrives.
    pub async fn prompt(&mut self) -> Result<()> {
        if matches!(self.step, Step::Idle) && (!self.tracker.planned.ready || self.has_rows_to_copy()) {
            self.step = Step::Awaiting { marker: self.chunks.send_marker().await?, chunk: None };
        }
        Ok(())
    }

    /// Reads the next chunk. Returns whether it is a snapshot's first, ahead of which the regions must mark their rows.
    ///
    /// Everything before the marker must be sunk. Every region then says that the snapshot has not begun, so a crash
    /// cannot leave one with fresh marks and another with the cursor of an earlier try.
    pub async fn read_chunk(&mut self) -> Result<bool> {
        if self.has_unseen_commit().await? {
            tokio::time::sleep(BUSY_POLL_WAIT).await;
            self.step = Step::Idle;
            return Ok(false);
        }
        let begins = self.is_pending();
        if begins {
            self.chunks.divide(&mut self.tracker.planned, self.requests).await?;
        }
        let rows = self.chunks.next(&mut self.tracker.planned).await?;
        let chunk = rows.into_iter().map(|row| (self.chunks.key_of(&row), row)).collect();
        self.step = Step::Awaiting { marker: self.chunks.send_marker().await?, chunk: Some(chunk) };
        Ok(begins)
    }

    pub fn note_transaction(&mut self, id: u32) {
        if self.recent.len() == RECENT_TRANSACTIONS {
            self.recent.pop_front();
        }
        self.recent.push_back(id);
    }

    /// Takes the keys that a change touches out of the chunk that waits.
    pub fn note_change(&mut self, change: &ChangeEvent) {
        let Step::Awaiting { chunk: Some(chunk), .. } = &mut self.step else { return };
        let rows = match &change.event_type {
            EventType::Insert { data: row, .. } | EventType::Delete { old_data: row, .. } => [Some(row), None],
            EventType::Update { old_data, new_data, .. } => [old_data.as_ref(), Some(new_data)],
            _ => return chunk.clear(),
        };
        for EventRow { values, .. } in rows.into_iter().flatten() {
            chunk.remove(&self.chunks.key_indexes.iter().filter_map(|at| values[*at].to_text()).collect::<Vec<_>>());
        }
    }

    /// If the message at `lsn` is the awaited marker, the events that take its `position`.
    pub fn arrive(&mut self, lsn: Lsn, position: Position) -> Option<Vec<SourceEvent>> {
        let chunk = match &mut self.step {
            Step::Awaiting { marker, chunk } if *marker == lsn => chunk.take(),
            _ => return None,
        };
        let ends = chunk.is_some() && self.tracker.planned.splits.is_empty();
        self.tracker.planned.ready = true;
        self.tracker.plan_at(position);
        self.step = if self.has_rows_to_copy() { Step::AtMarker } else { Step::Idle };
        let rows = chunk.unwrap_or_default().into_values().map(SourceEvent::Row);
        Some(rows.chain([if ends { SourceEvent::Sweep } else { SourceEvent::Checkpoint }]).collect())
    }

    /// A transaction reaches the log before queries see it, and long before if it waits for a standby. A chunk that is
    /// read in that gap has the old rows, and applying it would undo the transaction.
    async fn has_unseen_commit(&self) -> Result<bool> {
        let query = "SELECT transactionid::text::int8 FROM pg_locks WHERE locktype = 'transactionid' AND granted";
        let open = self.client.query_typed(query, &[]).await?;
        Ok(open.iter().any(|row| row.try_get::<_, i64>(0).is_ok_and(|id| self.recent.contains(&(id as u32)))))
    }
}
