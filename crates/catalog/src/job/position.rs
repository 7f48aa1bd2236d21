//! Where a reader stands in its source: in the log, and in a snapshot.

use std::fmt;
use std::str::FromStr;

use metasrv_types::{FragmentId, ValueError};
use serde::{Deserialize, Serialize};

use crate::region::Fence;

/// A place in PostgreSQL's write-ahead log. Its text form is PostgreSQL's, as in `0/16B3748`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let half = |half| u32::from_str_radix(half, 16).ok().map(u64::from);
        let parsed = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        parsed.map(Self).ok_or_else(|| ValueError::invalid(format!("{text:?} is not an LSN such as 0/16B3748")))
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        text.parse()
    }
}

/// Orders a writer's changes. The rows of a transaction share its commit LSN, so they are numbered within it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub lsn: Lsn,
    pub change: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.lsn, self.change)
    }
}

/// One run of an actor. It installs its epoch on every region before it reads, and regions refuse lower ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    /// The fence of the call that started the actor.
    pub fence: Fence,
    /// Rises each time the actor starts over by itself.
    pub attempt: u64,
}

/// A reader's share of a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SplitAssignment {
    /// The name of the slot, and of the publication.
    pub slot: String,
    /// Every region holds the changes up to here.
    pub boundary: Position,
}

/// What is left of the snapshots that were asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotAssignment {
    /// The last request that has been divided into splits. With 0, the first snapshot has not begun.
    pub request: u64,
    /// Its unfinished key ranges.
    pub splits: Vec<SnapshotSplit>,
    pub splits_total: u64,
    pub rows_copied: u64,
    /// The first snapshot is copied, and the log has been replayed past its end.
    pub ready: bool,
}

/// A range of the source table's primary key, in text form. Only the source compares keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotSplit {
    /// The cursor: the keys up to here are copied, or belong to another split.
    pub after: Option<Vec<String>>,
    pub through: Option<Vec<String>>,
}

/// What a reader stores, as JSON, with each position on each region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReaderProgress {
    /// The source fragment that wrote it. A replacement goes by its own assignment, not by its predecessor's progress.
    pub reader: FragmentId,
    pub snapshot: SnapshotAssignment,
}
