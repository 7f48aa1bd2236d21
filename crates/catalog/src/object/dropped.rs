//! A table that was dropped and can still be brought back.
//!
//! It stays a table, under another name, so that locks, moves, `verify` and repairs reach it as they do any other. It
//! refers to no other table or sequence, and so keeps nothing from being dropped.

use std::sync::Arc;

use metasrv_types::{ColumnId, Expr, QualifiedName};
use serde::{Deserialize, Serialize};

use super::{Constraint, Edit, Object, Sequence, Table, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    /// The name that it had, in the same schema.
    pub name: String,
    pub at_micros: i64,
    /// The version that the drop gave the table.
    pub version: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub foreign_keys: Vec<Constraint>,
    /// Those that drew on a sequence which is not its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub defaults: Vec<(ColumnId, Expr)>,
}

impl Table {
    /// The name that it has, or had before it was dropped.
    pub fn own_name(&self) -> QualifiedName {
        self.dropped.as_ref().map_or_else(|| self.name.clone(), |dropped| self.name.sibling(&dropped.name))
    }

    /// The names of its indexes and keys, unless it has given them up.
    pub fn taken_index_names(&self) -> impl Iterator<Item = &str> {
        self.index_names().filter(|_| self.dropped.is_none())
    }
}

impl Object {
    pub fn is_dropped(&self) -> bool {
        match self {
            Self::Table(table) => table.dropped.is_some(),
            Self::Sequence(sequence) => sequence.dropped_as.is_some(),
            _ => false,
        }
    }
}

impl Edit {
    /// As a watcher sees it, for whom a dropped table is gone.
    pub fn for_watchers(&self) -> Option<Self> {
        let gone = match self {
            _ if !self.object().is_dropped() => return Some(self.clone()),
            Self::Put(Object::Table(table)) if table.dropped.as_ref()?.version == table.version => {
                Object::Table(Arc::new(Table { name: table.own_name(), dropped: None, ..Table::clone(table) }))
            }
            Self::Put(Object::Sequence(sequence)) => {
                let name = sequence.name.sibling(sequence.dropped_as.as_ref()?);
                Object::Sequence(Arc::new(Sequence { name, dropped_as: None, ..Sequence::clone(sequence) }))
            }
            _ => return None,
        };
        Some(Self::Remove(gone))
    }
}
