//! What the planner remembers from one statement of a transaction to the next, besides the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::{Catalog, Enum, Sequence, SequencePosition, Settings, Table};
use metasrv_types::{EnumId, EnumRef, QualifiedName, SequenceId, TableId};
use parking_lot::Mutex;

use crate::deferral::Deferrals;
use crate::error::Result;
use crate::{Environment, PlanError};

#[derive(Default)]
pub(super) struct Memory {
    /// The catalog as the transaction found it.
    pub base: Catalog,
    /// Whether the transaction has only one statement.
    pub is_lone: bool,
    /// Each new table whose regions the transaction must make midway, as it was then. Until a new table gets rows, it
    /// needs no steps: its regions are simply created with its last schema.
    pub filled: BTreeMap<TableId, Arc<Table>>,
    /// Those of the statement that is being planned.
    pub settings: Arc<Settings>,
    pub deferrals: Deferrals,
    pub positions: Positions,
    /// Why each poisoned name is refused.
    pub poisoned: BTreeMap<QualifiedName, String>,
    /// Where the search for each generated name left off, so that many alike do not take quadratic time.
    pub name_numbers: BTreeMap<QualifiedName, u32>,
    enums: Mutex<BTreeMap<EnumId, Embedded>>,
}

/// A definition, and the copy of it that columns share.
type Embedded = (Arc<Enum>, Arc<EnumRef>);

impl Memory {
    pub fn new(base: Catalog, statements: usize) -> Self {
        Self { base, is_lone: statements == 1, ..Self::default() }
    }

    /// Whether the table has regions by now, which its statements must then reach as steps.
    pub fn has_regions(&self, table: TableId) -> bool {
        self.base.table_by_id(table).is_some() || self.filled.contains_key(&table)
    }

    /// The version of a table that the transaction edits. It rises once, however many statements edit the table.
    pub fn next_version(&self, table: TableId) -> u64 {
        self.base.table_by_id(table).map_or(1, |table| table.version + 1)
    }

    pub fn next_region_version(&self, table: TableId) -> u64 {
        self.base.table_by_id(table).or(self.filled.get(&table)).map_or(1, |table| table.region_version + 1)
    }

    /// The enum as a column embeds it. Columns share one copy, since its labels can take most of a megabyte.
    pub fn embed(&self, definition: &Arc<Enum>) -> Arc<EnumRef> {
        let mut enums = self.enums.lock();
        if !enums.get(&definition.id).is_some_and(|(known, _)| Arc::ptr_eq(known, definition)) {
            enums.insert(definition.id, (definition.clone(), definition.reference()));
        }
        enums[&definition.id].1.clone()
    }
}

/// The sequences that the transaction has created or restarted. Nobody else sees them before it commits, so their
/// positions travel with its change.
#[derive(Default)]
pub(super) struct Positions(pub BTreeMap<SequenceId, SequencePosition>);

impl Positions {
    /// Takes `count` values, at least one, and returns the first.
    pub fn take(&mut self, sequence: &Sequence, count: u64, environment: &mut dyn Environment) -> Result<i64> {
        match self.0.get_mut(&sequence.id) {
            Some(position) => position.take(sequence, count).ok_or_else(|| PlanError::used_up(sequence)),
            None => environment.take_values(sequence, count),
        }
    }
}
