//! Finding the logical tables that live in a physical table's regions.

use std::sync::Arc;

use metasrv_types::{QualifiedName, RegionId};

use super::Catalog;
use crate::{Route, Table};

impl Catalog {
    /// The logical tables on the table of this name, in order of id.
    pub fn logical_tables<'a>(&'a self, physical: &QualifiedName) -> impl Iterator<Item = &'a Arc<Table>> + use<'a> {
        self.logical_tables.get(physical).into_iter().flatten().filter_map(|id| self.table_by_id(*id))
    }

    pub fn logical_table_count(&self, physical: &QualifiedName) -> usize {
        self.logical_tables.get(physical).map_or(0, |tables| tables.len())
    }

    /// The regions that must stay on one node: this one, and then the logical regions that it hosts.
    pub fn region_group(&self, region: RegionId) -> Vec<(&Arc<Table>, Route)> {
        let Some(table) = self.table_by_region(region) else { return Vec::new() };
        let Some(partition) = table.routes.iter().position(|route| route.region == region) else { return Vec::new() };
        let tables = std::iter::once(table).chain(self.logical_tables(&table.name));
        tables.filter_map(|table| Some((table, *table.routes.get(partition)?))).collect()
    }
}
