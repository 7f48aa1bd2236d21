//! How a table's rows are divided among its regions.

mod cover;
mod ranges;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cover::Cover;
use serde::{Deserialize, Serialize};

use crate::value::error::Result;
use crate::{Columns, DataType, Expr, MAX_PARTITION_COLUMNS, Value, ValueError, quote_identifier, row_hash};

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

    /// The conditions of a range rule.
    pub fn exprs_mut(&mut self) -> &mut [Expr] {
        if let Self::Range { partitions, .. } = self { partitions } else { &mut [] }
    }

    pub fn rename_column(&mut self, old: &str, new: &str) {
        if let Self::Hash { columns, .. } | Self::Range { columns, .. } = self {
            columns.iter_mut().filter(|name| *name == old).for_each(|name| new.clone_into(name));
        }
        self.exprs_mut().iter_mut().for_each(|condition| condition.rename_column(old, new));
    }

    /// Whether every row stays in its region when a partition column is cast from one type to the other.
    pub fn keeps_rows_in_place(&self, from: &DataType, to: &DataType) -> bool {
        use DataType::*;
        fn at_least<T: Ord>(new: Option<T>, old: Option<T>) -> bool {
            new.is_none() || (old.is_some() && new >= old)
        }
        let scale = |modifiers: &Option<(u16, i16)>| modifiers.map(|(_, scale)| scale);
        match (from, to) {
            _ if self.is_single() || from == to => true,
            (SmallInt | Integer | BigInt, SmallInt | Integer | BigInt) | (Varchar(_), Text) => true,
            (Text, Varchar(new)) => new.is_none(),
            (SmallInt | Integer | BigInt, Numeric(new)) => at_least(scale(new), Some(0)),
            (Numeric(old), Numeric(new)) => at_least(scale(new), scale(old)),
            (Varchar(old), Varchar(new)) => at_least(*new, *old),
            (Char(_), Char(_)) => true,
            // A bound such as 0.1 would move.
            (Real, Double) => matches!(self, Self::Hash { .. }),
            (Time(old), Time(new)) | (Timestamp(old), Timestamp(new)) | (TimestampTz(old), TimestampTz(new)) => {
                at_least(*new, *old)
            }
            _ => false,
        }
    }

    /// Checks the rule against all of a table's columns, in row order, and compiles it.
    pub fn router(&self, table: Columns<'_>) -> Result<Router> {
        let positions = self.positions(table)?;
        let method = match self {
            _ if self.region_count() == 0 => return Err(ValueError::invalid("a table needs at least one partition")),
            Self::Single => Method::Hash(1),
            Self::Hash { partitions, .. } => Method::Hash((*partitions).into()),
            Self::Range { partitions, .. } => {
                let columns: Vec<_> = positions.iter().map(|position| table[*position]).collect();
                Method::Range(Cover::new(&columns, ranges::of_partitions(&columns, partitions)?)?)
            }
        };
        Ok(Router { positions, method })
    }

    /// For each partition, the one of `old` that is known to take the same rows.
    pub fn counterparts(&self, old: &Self, table: Columns<'_>) -> Result<Vec<Option<usize>>> {
        let count = self.region_count();
        match (self, old) {
            _ if self == old || (count, old.region_count()) == (1, 1) => Ok((0..count).map(Some).collect()),
            (Self::Range { columns, partitions }, Self::Range { columns: same, partitions: earlier })
                if columns == same =>
            {
                let columns: Vec<_> = self.positions(table)?.into_iter().map(|position| table[position]).collect();
                let bounds = |blocks: Vec<ranges::Block>| {
                    let keys = |block: ranges::Block| block.into_iter().flatten().map(|cut| cut.key).collect();
                    blocks.into_iter().map(keys).collect::<BTreeSet<Vec<_>>>()
                };
                let earlier: BTreeMap<_, _> =
                    ranges::of_partitions(&columns, earlier)?.into_iter().map(bounds).zip(0..).collect();
                let own = ranges::of_partitions(&columns, partitions)?.into_iter();
                Ok(own.map(|blocks| earlier.get(&bounds(blocks)).copied()).collect())
            }
            _ => Ok(vec![None; count]),
        }
    }

    fn positions(&self, table: Columns<'_>) -> Result<Vec<usize>> {
        if !self.is_single() && !(1..=MAX_PARTITION_COLUMNS).contains(&self.columns().len()) {
            return Err(ValueError::invalid(format!("partition on 1 to {MAX_PARTITION_COLUMNS} columns")));
        }
        let mut positions = Vec::new();
        for name in self.columns() {
            let refuse =
                |problem: &str| ValueError::invalid(format!("partition column {} {problem}", quote_identifier(name)));
            let position =
                table.iter().position(|(column, _)| column == name).ok_or_else(|| refuse("does not exist"))?;
            if positions.contains(&position) {
                return Err(refuse("is listed twice"));
            }
            match table[position].1 {
                other @ (DataType::Json | DataType::Jsonb | DataType::Array(_) | DataType::Opaque(_)) => {
                    return Err(refuse(&format!("is of type {other}, which cannot place rows; choose another column")));
                }
                DataType::Enum(_) if matches!(self, Self::Range { .. }) => {
                    return Err(refuse("is an enum, whose order can change; use PARTITION BY HASH"));
                }
                _ => positions.push(position),
            }
        }
        Ok(positions)
    }
}

/// The clause of `CREATE TABLE`, which is empty for a single region.
impl fmt::Display for PartitionRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.columns().iter().map(|name| quote_identifier(name)).collect::<Vec<_>>().join(", ");
        match self {
            Self::Single => Ok(()),
            Self::Hash { partitions, .. } => write!(f, "PARTITION BY HASH ({columns}) PARTITIONS {partitions}"),
            Self::Range { partitions, .. } => {
                let conditions = partitions.iter().map(Expr::to_string).collect::<Vec<_>>().join(", ");
                write!(f, "PARTITION ON COLUMNS ({columns}) ({conditions})")
            }
        }
    }
}

/// A checked rule, which sends every possible row to exactly one partition.
#[derive(Clone, Debug)]
pub struct Router {
    positions: Vec<usize>,
    method: Method,
}

#[derive(Clone, Debug)]
enum Method {
    Hash(u64),
    Range(Cover),
}

impl Router {
    /// The partition of a complete row.
    pub fn route(&self, row: &[Value]) -> usize {
        let values = self.positions.iter().map(|position| row.get(*position).unwrap_or(&Value::Null));
        match &self.method {
            Method::Hash(partitions) => (row_hash(values) % partitions) as usize,
            Method::Range(cover) => cover.find(values),
        }
    }
}
