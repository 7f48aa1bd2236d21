//! What a reader stores beside its position: how far its snapshots are, and the shape of the source table.
//!
//! A chunk cannot be read the same way twice, so no region may claim one that another lacks. Progress is therefore
//! stored only after the chunks that it counts are sunk, and a crash repeats a few chunks, which are upserts.

use std::collections::VecDeque;
use std::sync::Arc;

use metasrv_catalog::job::{InputState, ReaderProgress, SnapshotAssignment};
use metasrv_types::FragmentId;
use serde::{Deserialize, Serialize};

use super::status::Status;
use crate::source::{Feed, Shape, malformed};
use crate::{Error, Result};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    format: u32,
    #[serde(flatten)]
    reader: ReaderProgress,
    pub source: Shape,
}

impl Progress {
    /// Where to go on from, if the source table, whose shape is `now`, has not changed in a way that matters.
    pub fn resume(reader: FragmentId, feed: Feed<'_>, opened: &[InputState], now: Shape) -> Result<Self> {
        let mut written: Vec<_> = opened.iter().filter(|input| !input.progress.is_empty()).collect();
        written.sort_by_key(|input| input.position);
        let stored = written.iter().map(|input| Self::parse(&input.progress)).collect::<Result<Vec<_>>>()?;
        let own = stored.iter().find(|progress| progress.reader.reader == reader);
        let snapshot = own.map_or(&feed.source.snapshot, |own| &own.reader.snapshot).clone();
        // A snapshot that has yet to begin will copy the table as it is now.
        if snapshot.request >= feed.source.snapshot_requests
            && let Some(last) = own.or(stored.last())
        {
            last.source.check_same(&now, feed)?;
        }
        Ok(Self { format: FORMAT, reader: ReaderProgress { reader, snapshot }, source: now })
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

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("progress has only string keys")
    }
}

/// Follows a snapshot from what a driver has read to what the regions have stored.
pub(super) struct Tracker<P> {
    /// As it will be once every event so far is sunk.
    pub planned: SnapshotAssignment,
    in_flight: VecDeque<(P, SnapshotAssignment)>,
    pub sunk: Progress,
    is_saved: bool,
    status: Arc<Status>,
}

impl<P: Ord> Tracker<P> {
    pub fn new(sunk: Progress, status: Arc<Status>) -> Self {
        Self { planned: sunk.snapshot().clone(), in_flight: VecDeque::new(), sunk, is_saved: true, status }
    }

    /// What is planned now comes true when `position` is sunk.
    pub fn plan_at(&mut self, position: P) {
        self.in_flight.push_back((position, self.planned.clone()));
    }

    pub fn advance(&mut self, position: P) {
        let sunk = self.in_flight.iter().take_while(|(at, _)| *at <= position).count();
        if let Some((_, snapshot)) = self.in_flight.drain(..sunk).next_back() {
            self.status.copied(&snapshot);
            self.sunk.reader.snapshot = snapshot;
            self.is_saved = false;
        }
    }

    pub fn is_saved(&self) -> bool {
        self.is_saved
    }

    /// The progress to store, if it has changed since the last call.
    pub fn save(&mut self) -> Option<String> {
        (!std::mem::replace(&mut self.is_saved, true)).then(|| self.sunk.to_json())
    }
}
