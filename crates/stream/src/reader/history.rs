//! Which history of the source the regions hold.
//!
//! A source that was restored, or a standby that was promoted while it lagged, writes other transactions at positions
//! that the regions have passed. Its identity need not change, and once its log has grown no position gives it away. But
//! its slot has gone back with it, so the log can be read again: it must have the last transaction that the regions
//! took, and no change of the table between that and where they stand.

use metasrv_catalog::job::{EventType, Lsn, Position};
use serde::{Deserialize, Serialize};

use super::replication::{ChangeStream, Received};
use crate::source::Slot;
use crate::{Obstacle, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// When the server started on which the reader last ran.
    pub server: String,
    /// Where the slot was last seen.
    pub confirmed: Lsn,
    pub last: Option<Commit>,
    /// Nothing is known of the log before this.
    pub known_from: Lsn,
    /// A region's position never goes back, and a new slot's may be lower. So regions count this far ahead of the source.
    shift: u64,
    /// Where the slot began, as regions count. A region that is further back has yet to hear of this slot.
    pub start: Lsn,
    /// The source no longer has this history. That stands until an operator asks for a snapshot.
    pub has_forked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Commit {
    pub lsn: Lsn,
    pub time_micros: i64,
}

impl History {
    /// That of a new slot, for regions of which the furthest is at `highest`.
    pub fn after(highest: Lsn, slot: Slot) -> Self {
        let shift = (highest.0 + 1).saturating_sub(slot.confirmed.0);
        Self { shift, start: Lsn(slot.confirmed.0 + shift), known_from: slot.confirmed, ..Self::default() }
    }

    pub fn in_regions(&self, position: Position) -> Position {
        Position { lsn: Lsn(position.lsn.0 + self.shift), ..position }
    }

    /// Where in the source's log a region stands.
    pub fn in_source(&self, position: Position) -> Lsn {
        Lsn(position.lsn.max(self.start).0 - self.shift)
    }

    /// Where to read from to see whether the source still has this history, if there is any doubt.
    pub fn doubt(&self, server: &str, slot: Slot, highest: Lsn) -> Option<Lsn> {
        let from = slot.confirmed.max(self.known_from);
        let has_restarted = self.server != server || slot.confirmed < self.confirmed;
        (has_restarted && (from < highest || self.last.is_some_and(|last| last.lsn >= from))).then_some(from)
    }

    /// Reads a stream that starts at `from`, as far as `highest`.
    pub async fn is_in(&self, mut stream: ChangeStream, from: Lsn, highest: Lsn) -> Result<bool> {
        let last = self.last.map_or(Lsn::default(), |last| last.lsn);
        let (mut is_found, mut reading) = (last < from, from);
        loop {
            let event = match stream.next().await {
                Ok(Received::Event(event, _)) => event.event_type,
                Ok(Received::Reached(lsn)) if lsn >= highest && lsn > last => return Ok(is_found),
                Ok(Received::Incomplete) if reading > last => return Ok(false),
                Ok(_) => continue,
                Err(error) if error.obstacle == Some(Obstacle::Log) => return Ok(is_found),
                Err(error) => return Err(error),
            };
            match event {
                EventType::Begin { final_lsn: lsn, commit_time_micros: time_micros, .. } => {
                    (is_found, reading) = (is_found || self.last == Some(Commit { lsn, time_micros }), lsn);
                    if lsn >= highest {
                        return Ok(is_found);
                    }
                }
                EventType::Insert { .. }
                | EventType::Update { .. }
                | EventType::Delete { .. }
                | EventType::Truncate { .. }
                    if reading > last =>
                {
                    return Ok(false);
                }
                _ => {}
            }
        }
    }
}
