//! The rules of a table that reach beyond one region: which region a row belongs in, and foreign keys.
//!
//! They are no part of a region's schema, because they name other regions, which move. A datanode asks the leader for
//! the [`RowRules`] of a table that is written to. What a transaction demands before its commit travels with its
//! change, as [`StagedReferences`].

use metasrv_types::{ColumnId, NodeId, PartitionRule, QualifiedName, RegionId, TableId};
use serde::{Deserialize, Serialize};

use super::{EngineKind, RegionColumn, is_default};
use crate::{Catalog, Column, Constraint, ForeignKey, Route, Table};

/// A foreign key, with all that it takes to look a parent row up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reference {
    pub name: String,
    pub columns: Vec<ColumnId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub match_full: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_valid: bool,
    pub parent: TableId,
    pub parent_name: QualifiedName,
    /// One for each of `columns`. A unique key contains the partition columns, so these route a lookup.
    pub parent_columns: Vec<RegionColumn>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent_partition: PartitionRule,
    /// Empty if the parent is new, and the transaction gives it no rows.
    pub parent_routes: Vec<Route>,
    /// A lookup fails at any other version of the parent's regions, and so cannot see rows that were truncated since.
    pub parent_version: u64,
    /// Whether the same transaction changes the parent's regions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent_is_staged: bool,
}

/// What holds for the rows that are written at one version of a table's regions.
#[derive(Clone, Debug, PartialEq)]
pub struct RowRules {
    pub table: TableId,
    pub version: u64,
    pub partition: PartitionRule,
    /// One for each partition, in order.
    pub regions: Vec<RegionId>,
    pub references: Vec<Reference>,
    /// The keys that foreign keys refer to, and that replacing a row by its primary key could change.
    pub referenced: Vec<Vec<ColumnId>>,
    /// A foreign key is left out until its parent's datanodes are upgraded, so the rules must not be kept.
    pub is_provisional: bool,
}

/// A region's part in the foreign keys of a transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StagedReferences {
    /// For each step of the change, the number of its statement. A lookup sees its parent as of a statement.
    pub statements: Vec<u32>,
    pub references: Vec<Reference>,
    pub checks: Vec<ReferenceCheck>,
    /// The keys of this table that the transaction looks up.
    pub referenced: Vec<Vec<ColumnId>>,
}

/// Checks the rows that an insert adds, those whose key an update changes, or after an alter all rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReferenceCheck {
    /// A position among the change's steps.
    pub step: u32,
    /// A position in [`StagedReferences::references`].
    pub reference: u32,
    /// Both tables are taken as this later statement leaves them. The highest number is the transaction's end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deferred_to: Option<u32>,
}

impl Reference {
    /// To the parent as it stands.
    pub fn new(table: &Table, constraint: &Constraint, key: &ForeignKey, parent: &Table) -> Self {
        let parent_columns = key.referenced_columns.iter().filter_map(|name| parent.column(name));
        Self {
            name: constraint.name.clone(),
            columns: table.column_ids(&key.columns),
            match_full: key.match_full,
            not_valid: constraint.not_valid,
            parent: parent.id,
            parent_name: parent.name.clone(),
            parent_columns: parent_columns.map(Column::in_region).collect(),
            parent_partition: parent.partition.clone(),
            parent_routes: parent.routes.clone(),
            parent_version: parent.region_version,
            parent_is_staged: false,
        }
    }

    pub fn parent_key(&self) -> Vec<ColumnId> {
        self.parent_columns.iter().map(|column| column.id).collect()
    }
}

impl RowRules {
    /// `takes_part` says whether a node [enforces foreign keys](enforces_foreign_keys).
    pub fn of(table: &Table, catalog: &Catalog, takes_part: impl Fn(NodeId) -> bool) -> Self {
        let references = table.enforced_foreign_keys().filter_map(|(constraint, key)| {
            Some(Reference::new(table, constraint, key, catalog.table(&key.referenced_table)?))
        });
        let (references, left_out): (_, Vec<_>) =
            references.partition(|it| it.parent_routes.iter().all(|route| takes_part(route.node)));
        Self {
            table: table.id,
            version: table.region_version,
            partition: table.partition.clone(),
            regions: table.routes.iter().map(|route| route.region).collect(),
            references,
            referenced: catalog.replaceable_referenced_keys(table),
            is_provisional: !left_out.is_empty(),
        }
    }
}

/// Only metasrv's own datanodes do, from the release that runs steps on.
pub fn enforces_foreign_keys(engine: EngineKind, runs_steps: bool) -> bool {
    engine != EngineKind::Other && runs_steps
}

impl Catalog {
    /// See [`RowRules::referenced`].
    pub fn replaceable_referenced_keys(&self, table: &Table) -> Vec<Vec<ColumnId>> {
        let keys = self.referrers(&table.name).flat_map(|referrer| referrer.enforced_foreign_keys());
        let keys = keys.map(|(_, key)| key).filter(|key| key.referenced_table == table.name);
        let keys = keys.map(|key| &key.referenced_columns).filter(|columns| table.replacing_may_change(columns));
        let mut keys: Vec<_> = keys.map(|columns| table.column_ids(columns)).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

impl Table {
    pub fn enforced_foreign_keys(&self) -> impl Iterator<Item = (&Constraint, &ForeignKey)> {
        self.foreign_keys().filter(|(constraint, _)| !constraint.not_enforced)
    }

    /// Whether a write that replaces a row by its primary key may give it other values in these columns.
    pub fn replacing_may_change(&self, columns: &[String]) -> bool {
        self.primary_key().is_some_and(|key| columns.iter().any(|column| !key.columns.contains(column)))
    }
}
