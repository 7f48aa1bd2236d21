//! What a reader stores beside its position: how far its snapshots are, and the source table's shape and history.
//!
//! A chunk cannot be read the same way twice, so no region may claim one that another lacks. Progress is therefore
//! stored only after the chunks that it counts are sunk, and a crash repeats a few chunks, which are upserts.

use std::collections::VecDeque;
use std::sync::Arc;

use metasrv_catalog::job::{InputState, ReaderProgress, SnapshotAssignment};
use metasrv_types::FragmentId;
use serde::{Deserialize, Serialize};

use super::history::History;
use super::status::Status;
use crate::source::{Feed, Shape, malformed};
use crate::{Error, Result};

const FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    format: u32,
    #[serde(flatten)]
    reader: ReaderProgress,
    pub source: Option<Shape>,
    /// The snapshots that the reader has asked for itself. They count on top of its fragment's.
    #[serde(default)]
    pub own_requests: u64,
    /// The last of the operator's requests for which a snapshot has begun.
    #[serde(default)]
    pub operator_request: u64,
    #[serde(default)]
    pub history: History,
}

impl Progress {
    /// Where to go on from: the snapshot as the region furthest behind has it, and the source as the furthest ahead does.
    pub fn resume(reader: FragmentId, feed: Feed<'_>, opened: &[InputState]) -> Result<Self> {
        let written = opened.iter().filter(|input| !input.progress.is_empty());
        let stored = written.map(|input| Ok((input.position, Self::parse(&input.progress)?)));
        let mut stored = stored.collect::<Result<Vec<_>>>()?;
        stored.sort_by_key(|(at, it)| (*at, it.history.has_forked, it.snapshot().request, it.snapshot().rows_copied));
        let all = || stored.iter().map(|(_, progress)| progress);
        let own = all().find(|progress| progress.reader.reader == reader);
        let mut progress = Self {
            format: FORMAT,
            reader: ReaderProgress { reader, snapshot: own.map_or(&feed.source.snapshot, Self::snapshot).clone() },
            source: all().next_back().and_then(|last| last.source.clone()),
            own_requests: all().map(|progress| progress.own_requests).max().unwrap_or(0),
            operator_request: all().map(|progress| progress.operator_request).min().unwrap_or(0),
            history: all().next_back().map(|last| last.history.clone()).unwrap_or_default(),
        };
        if let Some((position, Self { format: 1, .. })) = stored.last() {
            progress.history.known_from = position.lsn;
        }
        if progress.is_ordered(feed) {
            progress.request_snapshot(feed);
        }
        Ok(progress)
    }

    /// Whether an operator has asked for a snapshot that has yet to begin.
    pub fn is_ordered(&self, feed: Feed<'_>) -> bool {
        self.operator_request != feed.source.operator_request
    }

    pub fn requests(&self, feed: Feed<'_>) -> u64 {
        feed.source.snapshot_requests + self.own_requests
    }

    /// Sees to it that a snapshot is yet to begin, and that it is not the first, which would trust the log before it.
    pub fn request_snapshot(&mut self, feed: Feed<'_>) {
        let lacking = (self.snapshot().request + 1).saturating_sub(self.requests(feed));
        self.own_requests = (self.own_requests + lacking).max(1);
    }

    /// Whether the first copy is worth going on with. Its key ranges may mean nothing once the source has changed.
    pub fn is_in_first_copy(&self, feed: Feed<'_>) -> bool {
        !self.snapshot().ready && self.own_requests == 0 && feed.source.operator_request == 0
    }

    fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        if let Ok(Version { format }) = serde_json::from_str(json)
            && format > FORMAT
        {
            let cause = format!("the job's progress is in format {format}, and this metasrv reads up to {FORMAT}");
            return Err(Error::refused(cause, "Upgrade this datanode"));
        }
        serde_json::from_str(json).map_err(|error| malformed(&format!("its progress cannot be read: {error}")))
    }

    pub fn snapshot(&self) -> &SnapshotAssignment {
        &self.reader.snapshot
    }

    pub fn set_snapshot(&mut self, snapshot: SnapshotAssignment) {
        self.reader.snapshot = snapshot;
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("progress has only string keys")
    }
}

/// Follows a snapshot from what a driver has read to what the regions have stored.
pub(super) struct Tracker<P> {
    /// As it will be once every event so far is sunk.
    pub planned: SnapshotAssignment,
    in_flight: VecDeque<(P, SnapshotAssignment)>,
    pub sunk: SnapshotAssignment,
    is_saved: bool,
    status: Arc<Status>,
}

impl<P: Ord> Tracker<P> {
    pub fn new(sunk: SnapshotAssignment, status: Arc<Status>) -> Self {
        Self { planned: sunk.clone(), in_flight: VecDeque::new(), sunk, is_saved: true, status }
    }

    /// What is planned now comes true when `position` is sunk.
    pub fn plan_at(&mut self, position: P) {
        self.in_flight.push_back((position, self.planned.clone()));
    }

    pub fn advance(&mut self, position: P) {
        let sunk = self.in_flight.iter().take_while(|(at, _)| *at <= position).count();
        if let Some((_, snapshot)) = self.in_flight.drain(..sunk).next_back() {
            self.status.copied(&snapshot);
            self.sunk = snapshot;
            self.is_saved = false;
        }
    }

    pub fn is_saved(&self) -> bool {
        self.is_saved
    }

    /// The snapshot to store, if it has changed since the last call.
    pub fn save(&mut self) -> Option<SnapshotAssignment> {
        (!std::mem::replace(&mut self.is_saved, true)).then(|| self.sunk.clone())
    }
}
