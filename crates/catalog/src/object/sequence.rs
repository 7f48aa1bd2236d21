//! A sequence's definition and its stepping rule. Its current value is not part of the catalog.

use metasrv_types::{ColumnId, DataType, QualifiedName, SequenceId, TableId};
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::region::SerialFill;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub id: SequenceId,
    pub name: QualifiedName,
    /// `smallint`, `integer` or `bigint`.
    pub data_type: DataType,
    /// The first value served.
    pub start: i64,
    pub increment: i64,
    pub min: i64,
    pub max: i64,
    pub cache: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cycle: bool,
    /// The column with which the sequence is dropped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub owner: Option<SequenceOwner>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub comment: Option<String>,
    /// The name that it had, while its table is [dropped](super::Dropped).
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped_as: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SequenceOwner {
    pub table: TableId,
    pub column: ColumnId,
    /// The sequence is part of an identity column, and no object of its own in a dump.
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity: bool,
}

impl Sequence {
    /// The value that follows `value`, or `None` if the sequence is used up.
    pub fn after(&self, value: i64) -> Option<i64> {
        match value.checked_add(self.increment).filter(|next| (self.min..=self.max).contains(next)) {
            None if self.cycle => Some(if self.increment > 0 { self.min } else { self.max }),
            next => next,
        }
    }

    /// How it numbers the rows that a table has when it gains `column`.
    pub fn fill(&self, column: ColumnId) -> SerialFill {
        let cycle = self.cycle.then_some((self.min, self.max));
        SerialFill { column, sequence: self.id, increment: self.increment, cycle }
    }

    pub fn is_identity(&self) -> bool {
        self.owner.is_some_and(|owner| owner.identity)
    }
}

/// Where a sequence stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SequencePosition {
    /// It serves this value next. A value outside its bounds means that it is used up.
    Next(i64),
    After {
        served: i64,
    },
}

impl SequencePosition {
    pub fn value(self) -> i64 {
        let (Self::Next(value) | Self::After { served: value }) = self;
        value
    }

    /// `None` if the sequence is used up.
    pub fn next(self, sequence: &Sequence) -> Option<i64> {
        match self {
            Self::Next(value) => Some(value).filter(|value| (sequence.min..=sequence.max).contains(value)),
            Self::After { served } => sequence.after(served),
        }
    }

    /// The next value, or one outside the bounds if the sequence is used up.
    pub fn next_or_beyond(self, sequence: &Sequence) -> i64 {
        self.next(sequence).unwrap_or(match self {
            Self::Next(value) => value,
            Self::After { served } => served.saturating_add(sequence.increment),
        })
    }

    /// Moves past `count` values, at least one, and returns the first. It stays put if the sequence has fewer.
    pub fn take(&mut self, sequence: &Sequence, count: u64) -> Option<i64> {
        let first = self.next(sequence)?;
        let last = i64::try_from(sequence.fill(ColumnId(0)).number(first, count - 1)).ok()?;
        *self = Self::After { served: Self::Next(last).next(sequence)? };
        Some(first)
    }
}
