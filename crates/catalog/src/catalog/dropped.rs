//! Finding the tables that were dropped and are still kept.

use std::sync::Arc;

use imbl::OrdSet;
use metasrv_types::{QualifiedName, TableId};

use super::{Catalog, Direction};
use crate::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct DroppedIndex {
    by_age: OrdSet<(i64, TableId)>,
    by_name: OrdSet<(QualifiedName, i64, TableId)>,
}

impl Catalog {
    /// The oldest first.
    pub fn dropped_tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.dropped.by_age.iter().filter_map(|(_, id)| self.table_by_id(*id))
    }

    pub fn dropped_count(&self) -> usize {
        self.dropped.by_age.len()
    }

    /// Those that had this name, the oldest first.
    pub fn dropped_as<'a>(&'a self, name: &QualifiedName) -> impl Iterator<Item = &'a Arc<Table>> + use<'a> {
        let all = (name.clone(), i64::MIN, TableId(0))..=(name.clone(), i64::MAX, TableId(u64::MAX));
        self.dropped.by_name.range(all).filter_map(|(_, _, id)| self.table_by_id(*id))
    }

    pub(super) fn index_dropped(&mut self, table: &Table, direction: Direction) {
        if let Some(dropped) = &table.dropped {
            direction.member(&mut self.dropped.by_age, (dropped.at_micros, table.id));
            direction.member(&mut self.dropped.by_name, (table.own_name(), dropped.at_micros, table.id));
        }
    }
}
