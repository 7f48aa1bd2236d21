//! The ways in which an engine's real schema can differ from the manifest's.

use std::fmt;

use crate::fault::{Fault, Result};

/// A column in the engine's own terms.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ColumnFacts {
    pub name: String,
    pub data_type: String,
    pub not_null: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ColumnDrift {
    Missing(ColumnFacts),
    Extra(String),
    Type { expected: ColumnFacts, found: String },
    Nullability(ColumnFacts),
}

/// Order does not count: a column that a repair adds again comes last.
pub(crate) fn compare_columns(expected: &[ColumnFacts], found: &[ColumnFacts]) -> Vec<ColumnDrift> {
    let mut drift = Vec::new();
    for column in expected {
        let Some(real) = found.iter().find(|real| real.name == column.name) else {
            drift.push(ColumnDrift::Missing(column.clone()));
            continue;
        };
        if real.data_type != column.data_type {
            drift.push(ColumnDrift::Type { expected: column.clone(), found: real.data_type.clone() });
        }
        if real.not_null != column.not_null {
            drift.push(ColumnDrift::Nullability(column.clone()));
        }
    }
    let extra = found.iter().filter(|real| expected.iter().all(|column| column.name != real.name));
    drift.extend(extra.map(|real| ColumnDrift::Extra(real.name.clone())));
    drift
}

/// A change is planned against the manifest's columns, and could lose data if the real ones differ.
pub(crate) fn require_none(drift: &[ColumnDrift]) -> Result<()> {
    drift.first().map_or(Ok(()), |difference| Err(Fault::drifted(difference)))
}

/// The refusal to mend away something that holds data.
pub(crate) fn holds_data(kind: &str, name: &str) -> Fault {
    Fault::failed(format!(
        "cannot be mended without losing data: {kind} \"{name}\" is not in the schema and holds data. Rename or drop \
         it in the engine, then repair again"
    ))
}

impl fmt::Display for ColumnDrift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(column) => write!(f, "column \"{}\" is missing, and its values with it", column.name),
            Self::Extra(name) => write!(f, "column \"{name}\" is not in the schema"),
            Self::Type { expected, found } => {
                write!(f, "column \"{}\" has type {found}, not {}", expected.name, expected.data_type)
            }
            Self::Nullability(column) if column.not_null => write!(f, "column \"{}\" has lost NOT NULL", column.name),
            Self::Nullability(column) => write!(f, "column \"{}\" has gained NOT NULL", column.name),
        }
    }
}
