//! How a table's rows are divided among its regions.

use serde::{Deserialize, Serialize};

use crate::Expr;

/// A table's partitioning, as written. Partition `i` is the table's route `i`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartitionRule {
    #[default]
    Single,
    /// `PARTITION BY HASH (columns) PARTITIONS n`.
    Hash { columns: Vec<String>, partitions: u32 },
    /// `PARTITION ON COLUMNS (columns) (condition, ...)`.
    Range { columns: Vec<String>, partitions: Vec<Expr> },
}

impl PartitionRule {
    pub fn is_single(&self) -> bool {
        matches!(self, Self::Single)
    }

    pub fn region_count(&self) -> usize {
        match self {
            Self::Single => 1,
            Self::Hash { partitions, .. } => *partitions as usize,
            Self::Range { partitions, .. } => partitions.len(),
        }
    }

    pub fn columns(&self) -> &[String] {
        match self {
            Self::Single => &[],
            Self::Hash { columns, .. } | Self::Range { columns, .. } => columns,
        }
    }
}
