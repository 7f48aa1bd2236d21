//! A sequence's definition and its stepping rule. Its current value is not part of the catalog.

use metasrv_types::{ColumnId, DataType, QualifiedName, SequenceId, TableId};
use serde::{Deserialize, Serialize};

use super::is_default;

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

    pub fn is_identity(&self) -> bool {
        self.owner.is_some_and(|owner| owner.identity)
    }
}
